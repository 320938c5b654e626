"""Pins the documented interface and the predictions of released checkpoints.

`fixtures/public_api.json` lists the names, flags and keys that the documentation of version 0.1.0 shows, and the
state-dict keys and predictions of its checkpoints. Additional names, flags and keys are allowed. Removing one breaks
users' programs, so neither this file nor that fixture changes in a refactoring.
"""

import csv
import inspect
import json
import os
import pkgutil
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from transformers import AutoModel, AutoProcessor, pipeline

import mmseq2set
from mmseq2set.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
PINNED = json.loads((FIXTURES / "public_api.json").read_text("utf-8"))
FEATURE_MODEL = FIXTURES / "format-2" / "set"
FEATURE_ROW = {"face": [[1.0, 0.5, -0.5]], "voice": [[0.25, -1.0]]}
RELEASE_COMMIT = "980c0eb"
TASK = "label-set-prediction"
TOLERANCE = 2e-3


def assert_has_keys(mapping, name):
    assert set(PINNED["keys"][name]) - set(mapping) == set(), f"documented keys of {name} are missing"


def assert_has_attributes(instance, name):
    assert [attribute for attribute in PINNED["attributes"][name] if not hasattr(instance, attribute)] == []


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def extract_released_file(source, destination):
    """Copy the package file `source`, as it was in `RELEASE_COMMIT`, to `destination`."""
    command = ["git", "show", f"{RELEASE_COMMIT}:src/mmseq2set/{source}"]
    process = subprocess.run(command, capture_output=True, cwd=FIXTURES)
    if process.returncode:
        pytest.skip(f"this checkout does not contain commit {RELEASE_COMMIT}")
    destination.write_bytes(process.stdout)


def assert_matches_checkpoint(directory, expected):
    model = AutoModel.from_pretrained(directory)
    processor = AutoProcessor.from_pretrained(directory)
    output = model.generate_set(**processor(**PINNED["inputs"][expected["inputs"]]))
    assert output.labels == expected["labels"]
    np.testing.assert_allclose(output.probabilities.cpu(), expected["probabilities"], atol=TOLERANCE)
    assert set(expected["state_dict_keys"]) - set(model.state_dict()) == set()
    return model


def assert_saves_keys(model, directory, expected):
    model.save_pretrained(directory)
    with safe_open(directory / "model.safetensors", "pt") as weights:
        assert set(expected["state_dict_keys"]) - set(weights.keys()) == set()


@pytest.fixture(scope="module", autouse=True)
def float32_environment():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MMSEQ2SET_PRECISION", "float32")
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(scope="module")
def released_starter(tmp_path_factory):
    directory = tmp_path_factory.mktemp("starter")
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        extract_released_file(f"starter/{name}", directory / name)
    return directory


@pytest.fixture(scope="module")
def starter_pipeline(released_starter):
    return pipeline(TASK, model=str(released_starter), device="cpu")


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """A prepared dataset with two feature modalities, a single-label group and two multi-label labels."""
    directory = tmp_path_factory.mktemp("table")
    generator = np.random.default_rng(0)
    with (directory / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "split", "face_0", "face_1", "voice_0", "voice_1", "emotion", "labels"])
        for index, split in enumerate(["train"] * 60 + ["validation"] * 30 + ["test"] * 30):
            features = generator.normal(size=4)
            noisy_features = features + generator.normal(size=4)
            emotion = "joy" if noisy_features[0] > 0 else "anger"
            intention = "ask" if noisy_features[2] > 0 else "ask; thank" if noisy_features[3] > 0 else "thank"
            writer.writerow([f"row{index}", split, *features.round(3), emotion, intention])
    mmseq2set.prepare_table(
        directory / "rows.csv",
        directory / "dataset",
        features={"face": "face_*", "voice": "voice_*"},
        one_of="emotion",
        labels="labels",
    )
    return directory / "dataset"


@pytest.fixture(scope="module")
def training_result(dataset_directory, tmp_path_factory):
    return mmseq2set.train(dataset_directory, output_dir=str(tmp_path_factory.mktemp("run") / "run"), max_steps=2)


@pytest.mark.parametrize("name", PINNED["names"])
def test_documented_name_is_importable(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", PINNED["keywords"])
def test_function_accepts_documented_keywords(name):
    keywords = dict.fromkeys(PINNED["keywords"][name])
    inspect.signature(pkgutil.resolve_name(name)).bind_partial(**keywords)  # TypeError for an unknown keyword


@pytest.mark.parametrize("command", PINNED["flags"])
def test_command_has_documented_flags(command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main([*command.split(), "--help"])
    assert exit_info.value.code == 0
    flags = re.findall(r"--\w[\w-]*", capsys.readouterr().out)
    assert set(PINNED["flags"][command]) - set(flags) == set()


def test_documented_recipes_are_available():
    with pytest.raises((ValueError, OSError)) as error_info:
        mmseq2set.train("generated", recipe="no_such_recipe")
    assert set(PINNED["recipes"]) - set(re.findall(r"\w+", str(error_info.value))) == set()


@pytest.mark.parametrize("name", PINNED["checkpoints"])
def test_fixture_checkpoint_keeps_predictions_and_state_dict_keys(name, tmp_path, monkeypatch):
    monkeypatch.chdir((FIXTURES / name).parent)  # Text checkpoints name their encoders by relative path.
    expected = PINNED["checkpoints"][name]
    model = assert_matches_checkpoint(FIXTURES / name, expected)
    assert_saves_keys(model, tmp_path, expected)


def test_released_starter_keeps_predictions_and_state_dict_keys(released_starter, starter_pipeline, tmp_path):
    expected = PINNED["starter"]
    model = assert_matches_checkpoint(released_starter, expected)
    assert_saves_keys(model, tmp_path, expected)
    predictions = starter_pipeline(PINNED["inputs"]["texts"]["text"])
    assert [prediction["labels"] for prediction in predictions] == expected["labels"]
    probabilities = [[row["probabilities"][label] for label in expected["label_names"]] for row in predictions]
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=TOLERANCE)


def test_bundled_starter_keeps_label_names():
    config = json.loads(Path(mmseq2set.STARTER, "config.json").read_text("utf-8"))
    assert set(PINNED["starter"]["label_names"]) - set(config["id2label"].values()) == set()


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_config_has_documented_fields(preset):
    config = mmseq2set.MMS2SConfig.from_preset(
        preset, modalities=[{"name": "text", "size": 3}], id2label={0: "calm", 1: "angry"}
    )
    assert_has_attributes(config, "config")


def test_model_outputs_have_documented_fields():
    config = mmseq2set.MMS2SConfig(
        modalities=[{"name": "text", "size": 3}, {"name": "audio", "size": 2}],
        id2label={0: "calm", 1: "angry", 2: "ask"},
        label_groups={"emotion": ["calm", "angry"]},
        marginal_head=True,
    )
    model = AutoModel.from_config(config)
    inputs = {"text": torch.randn(2, 4, 3), "text_mask": torch.ones(2, 4)}
    labels = torch.tensor([[1, 0, 0], [0, 1, 1]])
    assert_has_attributes(model, "model")
    assert_has_attributes(model(**inputs, labels=labels, output_hidden_states=True, output_attentions=True), "forward")
    assert isinstance(model(**inputs, return_dict=False), tuple)
    assert model.set_log_prob(**inputs, labels=labels).shape == (2,)
    assert_has_attributes(model.generate_set(**inputs, threshold=0.2), "generate_set")


def test_processor_returns_documented_tensor_names(released_starter):
    assert "text_input_ids" in AutoProcessor.from_pretrained(released_starter)(text=["Thank you!"])
    assert {"face", "face_mask"} <= set(AutoProcessor.from_pretrained(FEATURE_MODEL)(face=[FEATURE_ROW["face"]]))


def test_prediction_has_documented_keys(starter_pipeline):
    prediction = starter_pipeline({"text": "Thank you!"}, explain=True, embed=True, keep_columns=True, top_k=2)
    assert_has_keys(prediction, "prediction")
    assert_has_keys(prediction["top_sets"][0], "top_set")
    explanation = prediction["explanations"]["gratitude"]
    assert_has_keys(explanation, "explanation")
    assert_has_keys(explanation["words"][0], "explanation_word")
    assert_has_keys(explanation["steps"]["text"], "explanation_steps")


def test_pipeline_accepts_documented_options(starter_pipeline):
    for options in PINNED["pipeline_options"]:
        assert "gratitude" in starter_pipeline("Thank you!", **options)["labels"], options


def test_timeline_has_documented_keys(starter_pipeline, tmp_path):
    extract_released_file("deploy/static/call.ogg", tmp_path / "call.ogg")
    prediction = starter_pipeline(audio=f"{tmp_path / 'call.ogg'}#t=0,5", timeline=True, language="en")
    assert_has_keys(prediction, "recording")
    utterance = prediction["timeline"][0]
    assert_has_keys(utterance, "utterance")
    assert {"labels", "probabilities"} <= set(utterance["words"]) & set(utterance["voice"])


def test_recording_without_speech_is_reported_in_notes(starter_pipeline, tmp_path):
    with wave.open(str(tmp_path / "silence.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(32000))
    assert starter_pipeline({"audio": str(tmp_path / "silence.wav")})["notes"]


def test_training_result_has_documented_fields(training_result):
    assert_has_attributes(training_result, "training_result")
    assert "micro_f1" in training_result.scores
    assert_has_keys(json.loads(Path(training_result.output_dir, "config.json").read_text("utf-8")), "config_json")


def test_open_dataset_has_documented_attributes(dataset_directory):
    dataset = mmseq2set.open_dataset(dataset_directory)
    assert set(dataset.schema.labels) == {"joy", "anger", "ask", "thank"}
    assert {"id", "labels", "face", "voice"} <= set(dataset.split("train")[0])


def test_report_has_documented_keys(training_result, dataset_directory, tmp_path):
    errors_path = tmp_path / "errors.csv"
    report = mmseq2set.evaluate(training_result.output_dir, dataset_directory, resamples=100, errors=errors_path)
    assert_has_keys(report, "report")
    for section in (report["by_group"]["free labels"], report["by_pattern"]["face+voice"], report["withheld"]["face"]):
        assert_has_keys(section, "report_section")
    assert "change" in report["withheld"]["face"]
    assert "share" in report["by_confidence"][0]
    assert_has_keys(read_csv_rows(errors_path)[0], "errors_row")
    for option in ("recall", "threshold"):
        report = mmseq2set.evaluate(training_result.model, dataset_directory, brief=True, **{option: 0.5})
        assert report[f"asked_{option}"] == 0.5


def test_metrics_have_documented_keys():
    assert_has_keys(mmseq2set.set_scores(predictions=[[1, 1, 0]], references=[[1, 0, -100]]), "scores")
    scores = mmseq2set.SetScores().compute(
        predictions=[["happy", "sad"]], references=[["happy"]], labels=["happy", "sad", "fear"], unrated=[["fear"]]
    )
    assert_has_keys(scores, "scores")


def test_benchmark_and_comparison_have_documented_keys(dataset_directory, tmp_path):
    systems = {"ours": "default", "idea": {"decoder": "sigmoid"}}
    result = mmseq2set.benchmark(dataset_directory, systems, tmp_path, seeds=1, settings={"max_steps": 2})
    assert result["systems"]["idea"]["micro_f1"]["mean"] >= 0
    assert result["runs"]["idea"]["weights"] > 0
    assert_has_keys([path.name for path in tmp_path.iterdir()], "benchmark_files")
    runs = {name: [tmp_path / name / "seed1"] for name in systems}
    comparison = mmseq2set.compare(runs, dataset_directory, resamples=100)
    assert_has_keys(re.findall(r'"(\w+)":', json.dumps(comparison)), "comparison")


def test_audit_rows_have_documented_keys(dataset_directory):
    assert_has_keys(mmseq2set.audit(dataset_directory)[0], "audit_row")


def test_probe_run_stores_out_of_fold_predictions(dataset_directory, tmp_path):
    mmseq2set.train(dataset_directory, output_dir=str(tmp_path), decoder="probe")
    assert (tmp_path / "out_of_fold.json").is_file()


def test_prediction_table_has_documented_columns(training_result, dataset_directory, tmp_path):
    main(["predict", str(training_result.output_dir), str(dataset_directory), "--output", str(tmp_path / "out.csv")])
    assert {"id", "labels", "confidence", "joy"} <= set(read_csv_rows(tmp_path / "out.csv")[0])


def test_export_has_documented_files_and_keys(training_result, tmp_path):
    main(["export", str(training_result.output_dir), "--output", str(tmp_path / "export")])
    assert_has_keys([path.name for path in (tmp_path / "export").iterdir()], "export_files")
    assert_has_keys(json.loads((tmp_path / "export" / "export.json").read_text("utf-8")), "export_json")
    assert "class ExportedModel" in (tmp_path / "export" / "predict.py").read_text("utf-8")


@pytest.fixture
def server_url():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "mmseq2set", "serve", str(FEATURE_MODEL), "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if name != "MMSEQ2SET_TOKEN"}
    with subprocess.Popen(command, env=environment) as process:
        try:
            wait_until_listening(process, port)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def wait_until_listening(process, port, timeout=300):
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    pytest.fail(f"the server did not listen on port {port}")


def request_json(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=120) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return json.load(error)


def test_server_has_documented_routes_and_keys(server_url):
    assert request_json(f"{server_url}/health")["status"] == "ok"
    routes = request_json(f"{server_url}/openapi.json")["paths"]
    assert {"/predict", "/upload"} <= set(routes)
    assert_has_keys([parameter["name"] for parameter in routes["/upload"]["post"]["parameters"]], "server_options")
    (prediction,) = request_json(f"{server_url}/predict?top_k=1", {"inputs": [{"id": "first", **FEATURE_ROW}]})
    assert prediction["id"] == "first"
    assert {"labels", "probabilities", "confidence", "top_sets"} <= set(prediction)
    assert "error" in request_json(f"{server_url}/predict", {"inputs": [{"unknown": 1}]})
