"""Runs every command that takes a checkpoint, with each of its options, on every kind of checkpoint.

`COMMANDS` maps a command line to the function that checks its result. The expected values come from the model's own
`generate_set`. A new flag needs a line there, or `test_every_flag_has_a_command_line` fails.
"""

import argparse
import copy
import json
import runpy
import shlex
import signal
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import uvicorn
from fastapi.testclient import TestClient
from hub.conftest import hub  # noqa: F401
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from sklearn.metrics import f1_score
from transformers import AutoModel

import mmseq2set
from mmseq2set.cli import build_parser, main
from mmseq2set.media.recordings import read_audio
from mmseq2set.onnx_export import export, serialization

KINDS = ("network", "probe", "fine_tuned", "ensemble")
SPLIT_SIZES = {"train": 48, "validation": 24, "test": 12}
MODEL_FIELDS = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "encoder_layers": 0}
TOLERANCE = 5e-3
SAMPLING_RATE = 16_000
REQUEST_ROW = {"text": "we won wow", "face": [[1.0, 0.5]]}
SPEECH_FLAGS = "--transcriber openai/whisper-tiny --language en"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, text_encoder):
    """A directory with a table, its prepared dataset, a two-channel recording and one checkpoint of each kind."""
    directory = tmp_path_factory.mktemp("kinds")
    generator = np.random.default_rng(0)
    rows = []
    for split, row_count in SPLIT_SIZES.items():
        for _ in range(row_count):
            is_happy, is_surprised, is_loud = generator.random(3) < 0.5
            padding = " ".join(generator.choice(["the", "game", "today", "so", "very"], 5))
            rows.append(
                {
                    "id": f"row{len(rows)}",
                    "split": split,
                    "text": f"we {'won' if is_happy else 'lost'} {padding} {'wow' if is_surprised else '!'}",
                    "face_0": generator.normal(is_loud, 0.5),
                    "face_1": generator.normal(is_happy, 1),
                    "mood": "up" if is_happy else "down",
                    "labels": ";".join(np.array(["novel", "loud"])[[is_surprised, is_loud]]),
                }
            )
    table = pd.DataFrame(rows)
    dataset = directory / "dataset"
    mmseq2set.prepare_table(
        table, dataset, text="text", features={"face": "face_*"}, one_of="mood", labels="labels", blank_labels="none"
    )
    inputs = table.loc[table["split"] == "test", ["id", "text", "face_0", "face_1"]]
    inputs.to_csv(directory / "inputs.csv", index=False)
    with pd.ExcelWriter(directory / "sheets.xlsx") as workbook:
        inputs[:2].to_excel(workbook, sheet_name="other", index=False)
        inputs.rename(columns={"text": "message"}).to_excel(workbook, sheet_name="inputs", index=False)

    speech = read_audio(f"{next(Path(mmseq2set.__file__).parent.rglob('call.ogg'))}#t=0,3", SAMPLING_RATE)
    with wave.open(str(directory / "call.wav"), "wb") as file:
        file.setparams((2, 2, SAMPLING_RATE, 0, "NONE", ""))
        file.writeframes((np.stack([speech, np.zeros_like(speech)], 1) * 32767).astype(np.int16).tobytes())

    def train_checkpoint(name, **settings):
        return mmseq2set.train(dataset, output_dir=directory / name, text_encoder=text_encoder, **settings).output_dir

    network = {"model": MODEL_FIELDS, "max_steps": 8, "learning_rate": 0.01, "warmup_steps": 1, "strategy": "network"}
    members = [train_checkpoint("network", **network), train_checkpoint("second_seed", seed=1, **network)]
    train_checkpoint("probe", decoder="probe")
    train_checkpoint("fine_tuned", tuned_layers=1, **network)
    mmseq2set.average(members, directory / "ensemble")
    return directory


@dataclass
class Checkpoint:
    kind: str
    workspace: Path
    model: object
    test_rows: dict
    onnx_graph: object = None

    def convert_once(self, *arguments):
        """Stand in for `convert_to_onnx`, which takes seconds and does not depend on the options of `export`."""
        if self.onnx_graph is None:
            self.onnx_graph = serialization.convert_to_onnx(*arguments)
        return copy.deepcopy(self.onnx_graph)

    def generate_sets(self, inputs=None, **rule):
        inputs = inputs or {name: self.test_rows[name] for name in ("text", "face")}
        return self.model.generate_set(**self.model.processor(**inputs), **rule)

    def compute_micro_f1(self, **rule):
        references = [np.isin(range(4), label_ids) for label_ids in self.test_rows["labels"]]
        return f1_score(references, self.generate_sets(**rule).multi_hot.cpu(), average="micro")

    def run_command(self, command):
        paths = {"model": self.workspace / self.kind, "data": self.workspace / "dataset", "files": self.workspace}
        main([word.format(**paths) for word in shlex.split(command)])


@pytest.fixture(scope="module", params=KINDS)
def checkpoint(request, workspace):
    test_rows = mmseq2set.open_dataset(workspace / "dataset").split("test")[:]
    return Checkpoint(request.param, workspace, AutoModel.from_pretrained(workspace / request.param), test_rows)


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_predictions_match(predictions, expected):
    assert [sorted(prediction["labels"]) for prediction in predictions] == [sorted(row) for row in expected.labels]
    probabilities = [list(prediction["probabilities"].values()) for prediction in predictions]
    np.testing.assert_allclose(probabilities, expected.probabilities.cpu(), atol=TOLERANCE)


def check_predictions(**rule):
    return lambda checkpoint, output: assert_predictions_match(
        parse_json_lines(output), checkpoint.generate_sets(**rule)
    )


def check_text_prediction(checkpoint, output):
    assert_predictions_match(parse_json_lines(output), checkpoint.generate_sets({"text": ["we won wow"]}))


def check_top_sets(checkpoint, output):
    for prediction in parse_json_lines(output):
        assert len(prediction["top_sets"]) == 2
        best = prediction["top_sets"][0]
        assert all(best["probability"] <= prediction["probabilities"][label] + TOLERANCE for label in best["labels"])


def check_explanation(checkpoint, output):
    (prediction,) = parse_json_lines(output)
    label, explanation = next(iter(prediction["explanations"].items()))
    assert [word["word"] for word in explanation["words"]] == ["we", "won", "wow"]
    without_last = checkpoint.generate_sets({"text": ["we won"]}).probabilities[0]
    expected = without_last[checkpoint.model.config.label2id[label]].item() - prediction["probabilities"][label]
    assert explanation["words"][-1]["change"] == pytest.approx(expected, abs=TOLERANCE)
    assert Path("figure.svg").read_text("utf-8").count("<svg") == 1


def check_transcribed_prediction(checkpoint, output):
    (prediction,) = parse_json_lines(output)
    assert prediction["transcript"]
    assert_predictions_match([prediction], checkpoint.generate_sets({"text": [prediction["transcript"]]}))


def check_timeline(checkpoint, output):
    utterances = parse_json_lines(output)[0]["timeline"]
    assert {utterance["speaker"] for utterance in utterances} == {1}
    transcripts = [utterance["transcript"] for utterance in utterances]
    assert_predictions_match(utterances, checkpoint.generate_sets({"text": transcripts}))


def check_unused_recording(checkpoint, output):
    check_text_prediction(checkpoint, output)
    assert "transcript" not in parse_json_lines(output)[0]


def check_prediction_file(name, split):
    def check_scores(checkpoint, output):
        dataset = checkpoint.workspace / "dataset"
        from_file = mmseq2set.evaluate(name, dataset, split, brief=True)
        from_model = mmseq2set.evaluate(checkpoint.workspace / checkpoint.kind, dataset, split, brief=True)
        assert from_file["micro_f1"] == from_model["micro_f1"]
        assert from_file["calibration_error"] == pytest.approx(from_model["calibration_error"], abs=0.02)
        assert from_file.get("out_of_fold_rows", 0) == from_model["out_of_fold_rows"]

    return check_scores


def check_rows_to_label(checkpoint, output):
    row_ids = set(pd.read_csv("next.csv")["id"])
    assert len(row_ids) == 3
    assert row_ids <= set(checkpoint.test_rows["id"])


def check_report(**rule):
    def check_micro_f1(checkpoint, output):
        assert json.loads(output)["micro_f1"] == pytest.approx(checkpoint.compute_micro_f1(**rule))

    return check_micro_f1


def check_report_files(checkpoint, output):
    report = json.loads(output)
    assert list(report["withheld"]) == ["face"]
    assert len(pd.read_csv("errors.csv")) == round(report["rows"] * (1 - report["exact_match"]))
    assert f"{report['micro_f1']:.3f}" in Path("report.html").read_text("utf-8")


def check_comparison(**rule):
    def check_mean(checkpoint, output):
        mean = json.loads(output)["systems"]["second"]["micro_f1"]["mean"]
        assert mean == pytest.approx(checkpoint.compute_micro_f1(**rule))

    return check_mean


def check_average(checkpoint, output):
    average = AutoModel.from_pretrained("average")
    inputs = average.processor(text=checkpoint.test_rows["text"], face=checkpoint.test_rows["face"])
    expected = checkpoint.generate_sets().probabilities.cpu()
    np.testing.assert_allclose(average.generate_set(**inputs).probabilities.cpu(), expected, atol=TOLERANCE)


def check_export(tolerance=TOLERANCE, **rule):
    def check_exported_model(checkpoint, output):
        script = runpy.run_path(str(Path("exported/predict.py").resolve()))
        inputs = zip(checkpoint.test_rows["text"], checkpoint.test_rows["face"], strict=True)
        predictions = script["ExportedModel"]()([{"text": text, "face": face} for text, face in inputs])
        expected = checkpoint.generate_sets(**rule)
        if tolerance == TOLERANCE:
            assert_predictions_match(predictions, expected)
        probabilities = [list(prediction["probabilities"].values()) for prediction in predictions]
        np.testing.assert_allclose(probabilities, expected.probabilities.cpu(), atol=tolerance)

    return check_exported_model


def check_pushed_model(expected_text):
    def check_repo(checkpoint, output):
        directory = Path(snapshot_download("me/model", local_dir="download"))
        assert expected_text in (directory / "README.md").read_text("utf-8")
        assert not (directory / "out_of_fold.json").exists()
        expected_weights = load_file(checkpoint.workspace / checkpoint.kind / "model.safetensors")
        np.testing.assert_equal(load_file(directory / "model.safetensors"), expected_weights)

    return check_repo


def check_server(**rule):
    def check_response(checkpoint, output):
        expected = checkpoint.generate_sets({name: [value] for name, value in REQUEST_ROW.items()}, **rule)
        assert_predictions_match(json.loads(output.splitlines()[-1]), expected)

    return check_response


def check_child_run(checkpoint, output):
    child = AutoModel.from_pretrained("child")
    assert child.config.run["parents"][0]["name"].endswith(checkpoint.kind)
    assert mmseq2set.evaluate(child, checkpoint.workspace / "dataset", brief=True)["micro_f1"] > 0


def check_unchanged_run(checkpoint, output):
    checkpoint.run_command("predict {model} {data} --output resumed.jsonl")
    assert_predictions_match(parse_json_lines(Path("resumed.jsonl").read_text("utf-8")), checkpoint.generate_sets())


SERVER_FLAGS = f"--port 0 --transcribe --timeline --split-channels {SPEECH_FLAGS}"
CHILD_COMMAND = "train --dataset {data} --init_from {model} --output_dir child"
COMMANDS = {
    "predict {model} {data} --json --skip-bad-media --batch_size 5": check_predictions(),
    "predict {model} {data} --json --decision majority": check_predictions(decision="majority"),
    "predict {model} {data} --json --decision expected_f1": check_predictions(decision="expected_f1"),
    "predict {model} {data} --json --threshold 0.3": check_predictions(threshold=0.3),
    "predict {model} {data} --json --recall 0.8": check_predictions(recall=0.8),
    "predict {model} {data} --json --top_k 2": check_top_sets,
    "predict {model} {files}/inputs.csv --json --encoding utf-8 --header --header-rows 1": check_predictions(),
    "predict {model} {files}/sheets.xlsx --json --sheet inputs --text-column message": check_predictions(),
    "predict {model} --text 'we won wow' --json": check_text_prediction,
    "predict {model} --text 'we won wow' --json --explain --figure figure.svg": check_explanation,
    "predict {model} --text 'we won wow' --json --video {files}/call.wav --no-transcribe": check_unused_recording,
    f"predict {{model}} --audio {{files}}/call.wav --json {SPEECH_FLAGS}": check_transcribed_prediction,
    f"predict {{model}} {{files}}/call.wav --json --timeline --split-channels {SPEECH_FLAGS}": check_timeline,
    "predict {model} {data} --output out.xlsx": check_prediction_file("out.xlsx", "test"),
    "predict {model} {data} --split validation --output old.csv --overwrite": check_prediction_file(
        "old.csv", "validation"
    ),
    "predict {model} {files}/inputs.csv --to-label 3 --output next.csv": check_rows_to_label,
    "evaluate {model} {data} --json --brief --split test --dataset_config default": check_report(),
    "evaluate {model} {data} --json --brief --decision most_probable": check_report(decision="most_probable"),
    "evaluate {model} {data} --json --brief --threshold 0.3": check_report(threshold=0.3),
    "evaluate {model} {data} --json --brief --recall 0.8": check_report(recall=0.8),
    "evaluate {model} {data} --json --withhold face --resamples 100 --errors errors.csv --html report.html "
    "--overwrite": check_report_files,
    "compare {data} --system first {files}/network --system second {model} --json --resamples 100 --split test "
    "--dataset_config default": check_comparison(),
    "compare {data} --system second {model} --json --decision majority": check_comparison(decision="majority"),
    "compare {data} --system second {model} --json --threshold 0.3": check_comparison(threshold=0.3),
    "compare {data} --system second {model} --json --recall 0.8": check_comparison(recall=0.8),
    "average {model} {model} --output average": check_average,
    "export {model} --output exported --check {data} --threshold 0.3": check_export(threshold=0.3),
    "export {model} --output exported --int8 --overwrite --decision majority": check_export(0.15, decision="majority"),
    "export {model} --output exported --recall 0.8": check_export(recall=0.8),
    "push {model} me/model --evaluate {data} --split test --dataset_config default --license mit": (
        check_pushed_model("license: mit")
    ),
    "push {model} me/model --card card.md --overwrite --public --allow-training-data-exposure": (
        check_pushed_model("A card of one's own")
    ),
    f"serve {{model}} --host 127.0.0.1 --max_requests 4 --threshold 0.3 {SERVER_FLAGS}": check_server(threshold=0.3),
    "serve {model} --port 0 --decision majority": check_server(decision="majority"),
    "serve {model} --port 0 --recall 0.8": check_server(recall=0.8),
    f"app {{model}} --threshold 0.3 {SERVER_FLAGS}": check_server(threshold=0.3),
    "app {model} --port 0 --decision majority": check_server(decision="majority"),
    "app {model} --port 0 --recall 0.8": check_server(recall=0.8),
    f"{CHILD_COMMAND} --max_steps 2 --strategy network": check_child_run,
    f"{CHILD_COMMAND} --strategy probe": check_child_run,
    "train --resume_from_checkpoint {model}": check_unchanged_run,
}
# (kind, part of a command line): the error that the documentation promises.
EXPECTED_ERRORS = {
    ("probe", "--strategy network"): "would be too high",
    ("ensemble", "--recall"): "fit_decision_rule",
    ("ensemble", "--init_from"): "ensemble",
    ("ensemble", "--resume_from_checkpoint"): "ensemble",
}
# Flags that do not depend on the checkpoint. The tests of their commands cover them.
UNRELATED_FLAGS = {
    "predict": {"--image", "--labelled", "--family", "--transcript"},
    "evaluate": {"--figures", "--figure-format"},
    "serve": {"--family", "--access-log"},
    "app": {"--family"},
    "push": {"--original-media", "--keep-speaker-names", "--redistribution-permitted"},
}


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Run in a temporary directory, and let a server handle one request in place of listening."""
    monkeypatch.chdir(tmp_path)
    Path("old.csv").write_text("An earlier output")
    Path("card.md").write_text("A card of one's own")

    def serve_one_request(server, sockets=None):
        with TestClient(server.config.app, base_url="http://127.0.0.1", client=("127.0.0.1", 1)) as client:
            print(client.post("/predict", json={"inputs": [REQUEST_ROW]}).text)

    monkeypatch.setattr(uvicorn.Server, "run", serve_one_request)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, sigterm_handler)  # the servers install their own


def format_test_id(command):
    name, *words = command.split()
    return name + "".join(word for word in words if word.startswith("--") and word != "--json")[:60]


@pytest.mark.parametrize("command", COMMANDS, ids=format_test_id)
def test_command_works_on_checkpoint(checkpoint, command, request, monkeypatch, capsys):
    monkeypatch.setattr(export, "convert_to_onnx", checkpoint.convert_once)
    if command.startswith("push"):
        request.getfixturevalue("hub")
    errors = [error for (kind, flag), error in EXPECTED_ERRORS.items() if kind == checkpoint.kind and flag in command]
    capsys.readouterr()
    if errors:
        with pytest.raises(SystemExit, match=errors[0]):
            checkpoint.run_command(command)
    else:
        checkpoint.run_command(command)
        COMMANDS[command](checkpoint, capsys.readouterr().out)


@pytest.mark.parametrize("name", ["predict", "evaluate", "compare", "average", "export", "push", "serve", "app"])
def test_every_flag_has_a_command_line(name):
    (subparsers,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    covered_flags = {word for command in COMMANDS if command.startswith(name) for word in command.split()}
    covered_flags |= {"--help", *UNRELATED_FLAGS.get(name, ())}
    flags = [action.option_strings for action in subparsers.choices[name]._actions if action.option_strings]
    assert [aliases for aliases in flags if covered_flags.isdisjoint(aliases)] == []
