"""Every release opens what earlier ones wrote. The fixtures are never rebuilt: a new format gets a new directory."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from datasets import load_dataset
from tiny_data import train_tiny_model
from transformers import AutoModel, AutoProcessor, pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.data import schema
from mmseq2set.data.dataset import get_group_ids, get_targets
from mmseq2set.model import configuration_mms2s
from mmseq2set.model.saving import LEGACY_CODE_FILES

FIXTURES = Path(__file__).parent / "fixtures"
FORMAT_1 = FIXTURES / "format-1"
FORMAT_2 = FIXTURES / "format-2"
FORMAT_1_COMMIT = "aacc320"
FORMAT_2_COMMIT = "980c0eb"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())
EXPECTED_FORMAT_2 = json.loads((FORMAT_2 / "expected.json").read_text())
INPUTS = {name: [row[name] for row in EXPECTED["rows"]] for name in ("face", "voice")}
REMOTE_CODE_SCRIPT = """
import json, sys
sys.modules["mmseq2set"] = None
from transformers import AutoModel, AutoProcessor
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
processor = AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)
print(json.dumps(model.generate_set(**processor(**json.loads(sys.argv[2]))).probabilities.tolist()))
"""


def copy_released_files(commit, source_directory, file_names, directory):
    for name in file_names:
        command = ["git", "show", f"{commit}:src/mmseq2set/{source_directory}/{name}"]
        process = subprocess.run(command, capture_output=True, cwd=FIXTURES)
        if process.returncode:
            pytest.skip("this checkout has no history")
        (directory / name).write_bytes(process.stdout)


@pytest.fixture
def checkpoint_with_legacy_code(tmp_path):
    """A checkpoint with the 38 code files that format 2 was released with."""
    directory = shutil.copytree(FORMAT_2 / "set", tmp_path / "checkpoint")
    copy_released_files(FORMAT_2_COMMIT, "model", LEGACY_CODE_FILES, directory)
    return directory


def test_current_formats_have_fixtures():
    assert (FIXTURES / f"format-{schema.FORMAT_VERSION}" / "data").is_dir()
    for head in configuration_mms2s.BUILT_IN_HEADS:
        assert (FIXTURES / f"format-{configuration_mms2s.FORMAT_VERSION}" / head).is_dir()


def test_format_1_data_gives_its_rows_and_trains(tmp_path):
    data = mmseq2set.open_dataset(FORMAT_1 / "data")
    assert data.split("test").to_list() == load_dataset(str(FORMAT_1 / "data"))["test"].to_list() == EXPECTED["rows"]
    config = train_tiny_model(data, tmp_path, max_steps=2).model.config
    assert config.labels == ["joy", "anger", "ask", "thank"]
    assert config.label_groups == {"emotion": ["joy", "anger"]}


def test_format_2_data_gives_its_unrated_labels_soft_labels_and_groups():
    rows = mmseq2set.open_dataset(FORMAT_2 / "data").split("test")
    assert get_targets(rows, 4).tolist() == [[1, 0, 1, -100], [-100, -100, 0, 0], [0, 1, 0, 1]]
    assert get_targets(rows, 4, soft=True).tolist() == [[1, 0, 0.75, -100], [-100, -100, 0.25, 0], [0, 1, 0, 1]]
    assert get_group_ids(rows).tolist() == [0, 0, 1]


def test_format_3_data_gives_its_families_and_numeric_columns():
    data = mmseq2set.open_dataset(FIXTURES / "format-3" / "data")
    assert data.schema.families == {"emotion": ["joy", "anger"], "intention": ["ask"]}
    assert data.split("test").to_list() == [{"id": "0", "labels": [0, 2], "text": "we won", "sentiment": 1.5}]


@pytest.mark.parametrize("decoder", EXPECTED["answers"])
def test_format_1_checkpoint_gives_its_predictions(decoder, capsys):
    main(["predict", str(FORMAT_1 / decoder), str(FORMAT_1 / "data"), "--json"])
    predictions = map(json.loads, capsys.readouterr().out.splitlines())
    processor = AutoProcessor.from_pretrained(FORMAT_1 / decoder)
    output = AutoModel.from_pretrained(FORMAT_1 / decoder).generate_set(**processor(**INPUTS))
    for index, (prediction, expected) in enumerate(zip(predictions, EXPECTED["answers"][decoder], strict=True)):
        assert prediction["labels"] == output.labels[index] == expected["labels"]
        assert prediction["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
        np.testing.assert_allclose(output.probabilities[index], list(expected["probabilities"].values()), atol=1e-4)
    assert "emotion" in mmseq2set.model_card(FORMAT_1 / decoder)


@pytest.mark.parametrize("name", ["tuned", "inner-layer"])
def test_format_1_text_checkpoint_gives_its_predictions_also_after_saving(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_1 / "text")  # the checkpoints name their encoders relative to it
    expected = json.loads(Path("expected.json").read_text())
    AutoModel.from_pretrained(name).save_pretrained(tmp_path)
    for directory in (name, tmp_path):
        inputs = AutoProcessor.from_pretrained(directory)(**expected["inputs"])
        output = AutoModel.from_pretrained(directory).generate_set(**inputs)
        np.testing.assert_allclose(output.probabilities, expected["probabilities"][name], atol=1e-4)
    assert ("tuned\\_layers 2" in mmseq2set.model_card(name)) == (name == "tuned")


def test_format_1_starter_gives_its_predictions(tmp_path):
    file_names = ("config.json", "preprocessor_config.json", "model.safetensors")
    copy_released_files(FORMAT_1_COMMIT, "starter", file_names, tmp_path)
    expected = json.loads((FORMAT_1 / "text" / "expected.json").read_text())["starter"]
    predictions = pipeline("label-set-prediction", model=tmp_path)(expected["texts"])
    assert [prediction["labels"] for prediction in predictions] == expected["labels"]
    probabilities = [list(prediction["probabilities"].values()) for prediction in predictions]
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-3)


@pytest.mark.parametrize("decoder", configuration_mms2s.BUILT_IN_HEADS)
def test_format_2_checkpoint_gives_its_predictions(decoder):
    model = AutoModel.from_pretrained(FORMAT_2 / decoder)
    output = model(**model.processor(**INPUTS))
    np.testing.assert_allclose(output.probabilities.detach(), EXPECTED_FORMAT_2[decoder], atol=1e-4)


def test_checkpoint_with_legacy_code_loads_as_remote_code(checkpoint_with_legacy_code, tmp_path):
    command = [sys.executable, "-c", REMOTE_CODE_SCRIPT, checkpoint_with_legacy_code, json.dumps(INPUTS)]
    probabilities = json.loads(subprocess.check_output(command, cwd=tmp_path))
    np.testing.assert_allclose(probabilities, EXPECTED_FORMAT_2["set"], atol=1e-4)


def test_saving_over_a_legacy_checkpoint_removes_its_code(checkpoint_with_legacy_code, tmp_path):
    (checkpoint_with_legacy_code / "notes.py").write_text("# the user's file")
    model = AutoModel.from_pretrained(checkpoint_with_legacy_code)
    model.save_pretrained(checkpoint_with_legacy_code)
    model.save_pretrained(tmp_path / "new")
    expected_names = {path.name for path in (tmp_path / "new").iterdir()} | {"notes.py"}
    assert {path.name for path in checkpoint_with_legacy_code.iterdir()} == expected_names
