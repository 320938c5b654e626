"""Saving and loading checkpoints, with the package and as remote code."""

import json
import subprocess
import sys

import pytest
import torch
from tiny import create_tiny_batch, create_tiny_model
from transformers import AutoModel

from mmseq2set.checkpoints import load_model
from mmseq2set.model.configuration_mms2s import BUILT_IN_HEADS

REMOTE_CODE_SCRIPT = """
import json, sys
sys.modules["mmseq2set"] = None
from transformers import AutoModel, AutoProcessor
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
processor = AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)
output = model.generate_set(**processor(**json.loads(sys.argv[2]), return_tensors="pt"))
model.save_pretrained(sys.argv[3])
print(json.dumps([type(model).__module__, output.labels, output.probabilities.tolist()]))
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("decoder", BUILT_IN_HEADS)
def test_saved_model_gives_the_same_predictions(decoder, tmp_path):
    model = create_tiny_model(decoder, 12, label_groups={"z": ["l0", "l11"], "a": ["l2", "l10"]})
    model.backbones[1].mean += 0.5
    model.config.update({"decision": "threshold", "threshold": 0.2})
    model.save_pretrained(tmp_path)
    batch = create_tiny_batch()
    expected = model.generate_set(**batch)
    output = AutoModel.from_pretrained(tmp_path).generate_set(**batch)
    assert output.labels == expected.labels
    torch.testing.assert_close(output.probabilities, expected.probabilities)


def test_checkpoint_runs_as_remote_code(text_encoder, tmp_path):
    encoder = {"model": text_encoder, "tuned_layers": 1}
    model = create_tiny_model(modalities=[{"name": name, "encoder": encoder} for name in ("text", "context")])
    model.save_pretrained(tmp_path / "model")
    inputs = {"text": ["we won wow", None], "context": [None, ["we lost"]]}
    expected = model.generate_set(**model.processor(**inputs))
    command = [sys.executable, "-c", REMOTE_CODE_SCRIPT, tmp_path / "model", json.dumps(inputs), tmp_path / "copy"]
    module, labels, probabilities = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert module.startswith("transformers_modules.")
    assert labels == expected.labels
    torch.testing.assert_close(torch.tensor(probabilities), expected.probabilities)
    assert load_model(tmp_path / "copy").config.modalities == model.config.modalities


@pytest.mark.parametrize("part", ["model", "config", "processor"])
@pytest.mark.parametrize("file_name", ["layers.py", "errors.py", "config.json"])
def test_saving_never_replaces_an_unrelated_file(part, file_name, tmp_path):
    model = create_tiny_model()
    (tmp_path / file_name).write_text("{}")
    with pytest.raises(FileExistsError, match=f"{file_name} exists and is not part of"):
        getattr(model, part, model).save_pretrained(tmp_path)
    assert read_files(tmp_path) == {file_name: b"{}"}


def test_saving_keeps_other_files_and_replaces_an_earlier_checkpoint(tmp_path):
    user_files = {"config.py": b"mine", "text.py": b"mine", "README.md": b"mine"}
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    create_tiny_model(labels=3).save_pretrained(tmp_path)
    with (tmp_path / "head.py").open("a") as file:
        file.write("# from another release\n")
    create_tiny_model(labels=5).save_pretrained(tmp_path)
    assert load_model(tmp_path).config.num_labels == 5
    assert user_files.items() <= read_files(tmp_path).items()


def test_failed_save_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError("No space left on device")

    create_tiny_model(labels=3).save_pretrained(tmp_path)
    expected = read_files(tmp_path)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        create_tiny_model(labels=5).save_pretrained(tmp_path)
    assert read_files(tmp_path) == expected


def test_loading_in_half_precision_keeps_the_normalization(text_encoder, tmp_path):
    model = create_tiny_model(modalities=[{"name": "text", "encoder": {"model": text_encoder, "tuned_layers": "all"}}])
    model.backbones[0].mean += 1001.9
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.backbones[0].mean.equal(model.backbones[0].mean)
    assert loaded(**loaded.processor(text="we won")).logits.isfinite().all()


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("model.safetensors", lambda content: content[:200], "damaged"),
        ("config.json", lambda content: content.replace(b'"format_version": 2', b'"format_version": 7'), "format 7"),
        ("config.json", lambda content: content.replace(b'"hidden_size": 16', b'"hidden_size": 32'), "do not fit"),
        ("config.json", lambda content: b'{"model_type": "bert"}', "not an mmseq2set model"),
    ],
)
def test_corrupt_checkpoint_is_rejected(tmp_path, file_name, corrupt, message):
    create_tiny_model().save_pretrained(tmp_path)
    (tmp_path / file_name).write_bytes(corrupt((tmp_path / file_name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)
