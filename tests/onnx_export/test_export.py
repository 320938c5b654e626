"""An export gives the predictions of its model, in any batch and at any length."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mock_gpu import MockGpu
from PIL import Image
from recordings import write_wav
from tiny import WORDS, create_tiny_batch, create_tiny_model
from tiny_data import write_texts
from tiny_encoders import get_tiny_encoder
from tokenizers import Tokenizer
from torch import nn
from transformers import pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.media.recordings import read_audio
from mmseq2set.model.registry import FUSIONS
from mmseq2set.onnx_export import export
from mmseq2set.onnx_export.predict import ExportedModel

GROUPS = {"mood": ["l2", "l0"]}
EXAMPLE_SCRIPT = Path(__file__).parents[2] / "examples" / "predict_onnx.py"
# Runs a script without the package and its dependencies, and fails if ONNX Runtime is imported with telemetry on.
ISOLATED_RUNNER = """
import os, runpy, sys

class TelemetryCheck:
    def find_spec(self, name, *arguments):
        assert name != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"

sys.meta_path.insert(0, TelemetryCheck())
sys.modules.update(torch=None, transformers=None, mmseq2set=None)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def create_exportable_model(decoder="set", **fields):
    defaults = {"marginal_head": True, "decision": "threshold", "threshold": 0.4}
    return create_tiny_model(decoder, **defaults | {"encoder_layers": 1, "decoder_layers": 1} | fields)


def create_union_model(**fields):
    """Return a model with the smallest graph, which converts several times as fast as a set decoder."""
    return create_exportable_model("union", marginal_head=False, **fields)


def describe_raw_modality(name, family, **settings):
    return {"name": name, "encoder": {"model": get_tiny_encoder(family)} | settings}


def generate_texts(count):
    """Return an empty text, texts around the tiny encoders' window length, and short texts."""
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, length)) for length in [0, 29, 30, 31, 61, *rng.integers(1, 20, count - 5)]]


def predict_rows(model, rows, **options):
    return pipeline("label-set-prediction", model=model, device="cpu")(rows, **options)


def assert_same_predictions(predictions, expected_predictions):
    for prediction, expected in zip(predictions, expected_predictions, strict=True):
        assert prediction["probabilities"] == pytest.approx(expected["probabilities"], abs=2e-3)
        assert prediction["labels"] == expected["labels"]


def run_graph(directory, batch):
    session = ExportedModel(directory).get_session("model.onnx")
    return session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})[0]


@pytest.mark.parametrize("decoder", ["set", "sigmoid"])
def test_features_match_in_any_batch_with_masked_steps(decoder, tmp_path):
    calibration = {"scale": [0.5, 1, 2, 1], "bias": [0, 1, 0, -1]}
    model = create_exportable_model(decoder, label_groups=GROUPS, calibration=calibration)
    mmseq2set.export_model(model, tmp_path)
    for row_count, length in ((1, 1), (40, 70)):
        batch = create_tiny_batch(row_count, absent=0.5, longest=length)
        batch["text_mask"] &= torch.rand(row_count, length) < 0.7
        batch["text"][~batch["text_mask"]] = torch.nan
        probabilities = run_graph(tmp_path, batch)
        expected = model.generate_set(**batch)
        np.testing.assert_allclose(probabilities, expected.probabilities, atol=1e-5)
        assert np.array_equal(list(map(ExportedModel(tmp_path).apply_thresholds, probabilities)), expected.multi_hot)
    assert expected.no_input.any()


@pytest.mark.parametrize(
    ("family", "settings", "names"),
    [
        ("bert", {"tuned_layers": 1}, ["text", "context"]),
        ("modernbert", {"pooling": "cls", "prefix": "so "}, ["text"]),
        ("gpt2", {"pooling": "last"}, ["text"]),
    ],
)
def test_text_of_any_length_matches_with_and_without_context(family, settings, names, tmp_path):
    modalities = [describe_raw_modality(name, family, **settings) for name in names]
    families = {"mood": ["l0", "l1"], "goal": ["l2", "l3"]}
    model = create_union_model(modalities=modalities, label_families=families)
    mmseq2set.export_model(model, tmp_path)
    assert json.loads((tmp_path / "export.json").read_text())["families"] == families
    texts = generate_texts(12)
    rows = [{"text": text, "context": texts[index : index + index % 3]} for index, text in enumerate(texts)]
    rows = [{name: row[name] for name in names} for row in rows]
    assert_same_predictions(ExportedModel(tmp_path)(rows), predict_rows(model, rows))

    encodings = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(texts)
    batch = {
        "input_ids": torch.tensor([encoding.ids for encoding in encodings]),
        "attention_mask": torch.tensor([encoding.attention_mask for encoding in encodings]),
    }
    expected = model.generate_set(**model.processor(text=texts)).probabilities
    np.testing.assert_allclose(run_graph(tmp_path, batch), expected, atol=2e-3)


@pytest.mark.parametrize(("audio_family", "image_family"), [("whisper", "dinov2"), ("wav2vec2", "resnet")])
def test_audio_and_images_match(audio_family, image_family, tmp_path):
    modalities = [
        describe_raw_modality("audio", audio_family, tuned_layers=1),
        describe_raw_modality("image", image_family, pooling="mean"),
    ]
    model = create_union_model(modalities=modalities)
    mmseq2set.export_model(model, tmp_path / "export")
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (20, 30, 3), np.uint8)) for _ in range(3)]
    rows = [
        {"audio": write_wav(tmp_path / f"{seconds}.wav", rng.normal(0, 0.1, int(16_000 * seconds))), "image": image}
        for seconds, image in [(0.4, images[0]), (1, None), (30.3, images)]
    ]
    predictions = ExportedModel(tmp_path / "export")([row | {"audio": read_audio(row["audio"])} for row in rows])
    assert_same_predictions(predictions, predict_rows(model, rows, timeline=False))


def test_int8_is_smaller_close_and_independent_of_batch(tmp_path):
    model = create_exportable_model(modalities=[{"name": "text", "size": 1000}], hidden_size=64)
    mmseq2set.export_model(model, tmp_path, int8=True)
    exported_model = ExportedModel(tmp_path)
    rng = np.random.default_rng(0)
    rows = [{"text": rng.normal(size=(1 + index, 1000)) * 10 ** (index % 2)} for index in range(8)]
    encoded_rows = [exported_model.encode_row(row) for row in rows]
    probabilities = exported_model.compute_probabilities(encoded_rows)
    expected = model.generate_set(**model.processor(text=[row["text"] for row in rows])).probabilities.numpy()
    assert 1e-5 < np.abs(probabilities - expected).max() < 0.02
    assert (tmp_path / "model.onnx_data").stat().st_size < 4 * model.num_parameters() - 2.8 * 1000 * 64
    single_probabilities = [exported_model.compute_probabilities([row])[0] for row in encoded_rows]
    np.testing.assert_allclose(single_probabilities, probabilities, atol=1e-5)


@pytest.fixture(scope="module", name="text_export")
def export_text_model(tmp_path_factory, text_encoder):
    """Return a text model whose run records credits, its export, and the agreement on a data set."""
    directory = tmp_path_factory.mktemp("text_export")
    run = {"credit": "Texts by Alice.", "parents": [{"name": "base", "credit": "Voices by Bob."}]}
    modalities = [{"name": "text", "encoder": {"model": text_encoder, "name_emoji": True}}]
    model = create_exportable_model(modalities=modalities, label_groups=GROUPS, run=run)
    data_path = write_texts(directory / "data")
    return (
        model,
        directory / "export",
        mmseq2set.export_model(model, directory / "export", check=data_path, threshold=0.3),
    )


def test_check_compares_validation_rows(text_export):
    _, _, agreement = text_export
    assert agreement.rows == 23
    assert agreement.same_labels == 1
    assert agreement.largest_difference < 2e-3


def test_export_has_credits_and_no_local_path(text_export, text_encoder):
    _, directory, _ = text_export
    credit_text = (directory / "CREDITS.md").read_text()
    assert "Texts by Alice." in credit_text
    assert "Voices by Bob." in credit_text
    for path in directory.iterdir():
        for local_path in (text_encoder, str(Path(mmseq2set.__file__).parent), str(Path(torch.__file__).parent)):
            assert local_path.encode() not in path.read_bytes(), path


def test_export_repairs_text_as_pipeline_does(text_export):
    model, directory, _ = text_export
    texts = ["we\x92won \x93so\x94 very", "wow\x85", "we lost \ud83d", "so e\u0301", " ", "\x81", "we\N{GAME DIE}"]
    rows = [{"text": text} for text in texts]
    assert_same_predictions(ExportedModel(directory)(rows), predict_rows(model, rows, threshold=0.3))


@pytest.mark.parametrize("is_example", [False, True])
def test_scripts_run_without_torch_and_telemetry(text_export, is_example):
    model, directory, _ = text_export
    texts = [*generate_texts(8)[1:], "the \N{GAME DIE}"]
    script_arguments = [EXAMPLE_SCRIPT, directory] if is_example else [directory / "predict.py"]
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    output = subprocess.check_output(
        [sys.executable, "-c", ISOLATED_RUNNER, *script_arguments, *texts], env=environment
    )
    assert_same_predictions(map(json.loads, output.splitlines()), predict_rows(model, texts, threshold=0.3))


def test_probe_with_keywords_and_parent_network_matches(text_encoder, tmp_path):
    head_options = {"network": ["text"], "hidden_layers": [{"modality_name": "text", "size": 8}]}
    modalities = [{"name": "text", "encoder": {"model": text_encoder}}, {"name": "face", "size": 3}]
    model = create_exportable_model("probe", modalities=modalities, head_options=head_options, marginal_head=False)
    for tensor in (model.head.keywords, model.head.keyword_weights, model.head.prior_logits):
        tensor.detach().normal_(0, 0.3)
    mmseq2set.export_model(model, tmp_path)
    rows = [
        {"text": text, "face": np.full((index, 3), index - 4.0, np.float32) if index % 2 else None}
        for index, text in enumerate(generate_texts(9))
    ]
    assert_same_predictions(ExportedModel(tmp_path)(rows), predict_rows(model, rows))


def test_command_exports_ensemble_with_registered_fusion(tmp_path, capsys):
    members = [create_exportable_model(fusion=fusion).config.get_member_fields() for fusion in ("early", "attention")]
    model = create_exportable_model(members=members)
    model.save_pretrained(tmp_path / "run")
    main(["export", str(tmp_path / "run"), "--output", str(tmp_path / "export")])
    assert "generated rows, 100.0% get the original's labels" in capsys.readouterr().out
    batch = create_tiny_batch(9)
    np.testing.assert_allclose(
        run_graph(tmp_path / "export", batch), model.generate_set(**batch).probabilities, atol=1e-5
    )


def test_raven_matches(tmp_path):
    modalities = [{"name": "text", "size": 7}, {"name": "audio", "size": 5}]
    model = create_exportable_model("linear", fusion="raven", marginal_head=False, modalities=modalities)
    mmseq2set.export_model(model, tmp_path)
    batch = {name: tensor for name, tensor in create_tiny_batch(9).items() if not name.startswith("video")}
    np.testing.assert_allclose(run_graph(tmp_path, batch), model.generate_set(**batch).probabilities, atol=1e-5)


def test_lstm_baseline_matches(tmp_path):
    model = create_exportable_model(
        "lsan", fusion="early", marginal_head=False, modalities=[{"name": "text", "size": 7}]
    )
    mmseq2set.export_model(model, tmp_path)
    batch = {name: tensor for name, tensor in create_tiny_batch(9).items() if name.startswith("text")}
    np.testing.assert_allclose(run_graph(tmp_path, batch), model.generate_set(**batch).probabilities, atol=1e-5)


def test_recall_uses_threshold_of_each_rows_modalities(tmp_path):
    model = create_union_model(
        modalities=[{"name": "face", "size": 3}, {"name": "voice", "size": 2}],
        recall_thresholds=[0.5] * 99,
        recall_thresholds_by_modalities={"face": [0.001] * 99, "voice": [0.999] * 99},
    )
    mmseq2set.export_model(model, tmp_path, recall=0.9)
    rows = [{"face": np.ones((2, 3))}, {"voice": np.ones((2, 2))}]
    predictions = ExportedModel(tmp_path)(rows)
    assert [len(prediction["labels"]) for prediction in predictions] == [4, 0]
    assert_same_predictions(predictions, predict_rows(model, rows, recall=0.9))
    with pytest.raises(ValueError, match=r"face\+voice"):
        ExportedModel(tmp_path)([rows[0] | rows[1]])


def test_model_on_gpu_is_verified_on_cpu_in_float32(text_encoder, tmp_path, monkeypatch):
    model = create_union_model(modalities=[{"name": "text", "encoder": {"model": text_encoder, "int8": True}}])
    with MockGpu() as gpu:
        gpu.move(model)
        model.encoders["text"].device = model.device
        copy = export._copy_to_cpu(model)
    assert model.encoders["text"].device.type != "cpu"
    assert {copy.device.type, copy.encoders["text"].device.type} == {"cpu"}
    monkeypatch.setenv("MMSEQ2SET_PRECISION", "bfloat16")
    with torch.autocast("cpu", torch.bfloat16):
        assert mmseq2set.export_model(copy, tmp_path).largest_difference < 1e-3


class ShapeDependentFusion(nn.Module):
    def __init__(self, config):
        super().__init__()

    def forward(self, inputs):
        return {name: (states if states.shape[1] < 9 else -states, mask) for name, (states, mask) in inputs.items()}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"marginal_head": False}, "marginal_head=true"),
        ({"decision": "expected_f1"}, "--decision threshold"),
        ({"fusion": "shape_dependent", "modalities": [{"name": "face", "size": 3}]}, "probabilities are off by"),
    ],
)
def test_unexportable_model_is_rejected_and_nothing_is_written(tmp_path, monkeypatch, fields, message):
    monkeypatch.setitem(FUSIONS, "shape_dependent", ShapeDependentFusion)
    with pytest.raises(ValueError, match=message):
        mmseq2set.export_model(create_exportable_model(**fields), tmp_path / "export")
    assert not any(tmp_path.iterdir())


def test_nonempty_directory_is_rejected(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SystemExit, match="not an empty directory"):
        main(["export", "starter", "--output", str(tmp_path)])


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be handled")
@pytest.mark.parametrize("output_name", [".", "new"])
def test_sigterm_leaves_no_temporary_files(tmp_path, monkeypatch, output_name):
    monkeypatch.setattr(export, "convert_to_onnx", lambda *arguments: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        mmseq2set.export_model(create_exportable_model(), tmp_path / output_name)
    assert not any(tmp_path.iterdir())
