"""Every command that runs a model, and the cost of a fine-tuning step, on the mock GPU."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import uvicorn
from fastapi.testclient import TestClient
from mock_gpu import DEVICE, use_mock_accelerator
from tiny import VOCABULARY, WORDS
from tiny_data import write_texts

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.features.extraction import encode_rows
from mmseq2set.training.accelerator import create_accelerator
from mmseq2set.training.model_setup import build_model_config
from mmseq2set.training.step import StepRunner

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")

EXAMPLE_CALL = Path(mmseq2set.__file__).parent / "serving" / "static" / "call.ogg"
NETWORK_FLAGS = "--strategy network --max_steps 3 --model hidden_size=16 num_attention_heads=2"
TRAINING_FLAGS = {
    "network": NETWORK_FLAGS,
    "fine_tuned": f"{NETWORK_FLAGS} --tuned_layers 1",
    "probe": "--strategy probe",
}


def run_command(command):
    main(shlex.split(command))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, text_encoder):
    """A directory with a data set, and checkpoints that were trained on the mock device."""
    directory = tmp_path_factory.mktemp("mock-device")
    dataset = write_texts(directory / "dataset")
    with use_mock_accelerator() as gpu:
        for name, flags in TRAINING_FLAGS.items():
            gpu.reset_counts()
            run_command(
                f"train --dataset {dataset} --text_encoder {text_encoder} --output_dir {directory / name} {flags}"
            )
            assert gpu.operator_calls
        run_command(f"average {directory / 'network'} {directory / 'network'} --output {directory / 'ensemble'}")
    return directory


@pytest.mark.parametrize("kind", [*TRAINING_FLAGS, "ensemble"])
def test_predictions_and_scores_match_those_of_the_cpu(workspace, kind, capsys):
    def run_commands():
        run_command(f"predict {workspace / kind} {workspace / 'dataset'} --json")
        run_command(f"predict {workspace / kind} --text 'we won wow' --json --explain")
        predictions = map(json.loads, capsys.readouterr().out.splitlines())
        probabilities = [list(prediction["probabilities"].values()) for prediction in predictions]
        run_command(f"evaluate {workspace / kind} {workspace / 'dataset'} --json --resamples 100")
        return probabilities, json.loads(capsys.readouterr().out)

    capsys.readouterr()
    expected_probabilities, expected_report = run_commands()
    with use_mock_accelerator() as gpu:
        probabilities, report = run_commands()
    assert gpu.operator_calls
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=0.1)
    assert report["calibration_error"] == pytest.approx(expected_report["calibration_error"], abs=0.05)


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("train --dataset {data} --init_from {model} --strategy probe --output_dir child", "child/config.json"),
        (
            "train --dataset {data} --init_from {model} --max_steps 1 --strategy network --output_dir child",
            "child/config.json",
        ),
        ("audit {data} --text_encoder {encoder} --output audit.csv", "audit.csv"),
        ("compare {data} --system a {model} --system b {model} --resamples 100", None),
        ("predict {model} {data} --to-label 2 --output next.csv", "next.csv"),
        ("predict {model} {call}#t=0,9 --timeline --transcriber openai/whisper-tiny --output call.vtt", "call.vtt"),
        ("export {model} --output exported", "exported/model.onnx"),
        ("serve {model} --port 0", None),
        (
            "benchmark {data} --recipes default --seeds 1 --output table "
            "--settings max_steps=2 strategy=network text_encoder={encoder}",
            "table/table.csv",
        ),
    ],
    ids=lambda value: (value or "").partition(" ")[0],
)
def test_command_runs_on_the_device(workspace, text_encoder, command, output, tmp_path, monkeypatch):
    def serve_one_request(server, sockets=None):
        with TestClient(server.config.app, base_url="http://127.0.0.1", client=("127.0.0.1", 1)) as client:
            client.post("/predict", json={"inputs": [{"text": "we won wow"}]}).raise_for_status()

    monkeypatch.setattr(uvicorn.Server, "run", serve_one_request)
    monkeypatch.chdir(tmp_path)
    paths = {"model": workspace / "network", "data": workspace / "dataset", "encoder": text_encoder}
    with use_mock_accelerator() as gpu:
        run_command(command.format(**paths, call=EXAMPLE_CALL))
    assert gpu.operator_calls or command.startswith("export")
    assert output is None or Path(output).stat().st_size


@pytest.mark.parametrize("tuned_layers", ["all", 6])
def test_fine_tuning_step_costs_little_more_than_a_plain_one(tuned_layers, tmp_path):
    """The encoder has the depth of roberta-base, which is what the number of operator calls depends on."""
    config = transformers.RobertaConfig(
        vocab_size=len(VOCABULARY), hidden_size=24, intermediate_size=24, pad_token_id=0, num_labels=28
    )
    transformers.RobertaModel(config).save_pretrained(tmp_path)
    tokenizer = transformers.BertTokenizer(vocab=VOCABULARY)
    tokenizer.save_pretrained(tmp_path)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, rng.integers(3, 30))) for _ in range(32)]
    labels = (rng.random((32, 28)) < 0.05).astype(np.float32)
    args = mmseq2set.TrainingConfig(text_encoder=str(tmp_path), tuned_layers=tuned_layers)
    schema = Schema([f"label_{label_id}" for label_id in range(28)], [Modality("text", "text")])
    model = mmseq2set.MMS2SModel(build_model_config(args, schema, []))
    plain_model = transformers.AutoModelForSequenceClassification.from_config(config)

    with use_mock_accelerator() as gpu:
        dataset = replace(encode_rows(model, [{"text": text} for text in texts]), labels=labels)
        runner = StepRunner(model, dataset, args, create_accelerator(args, model.config))
        for step in range(2):
            gpu.reset_counts()
            with torch.autocast(DEVICE.type, torch.bfloat16):
                runner.run_step(step)
        call_count = len(gpu.operator_calls)
        assert len(gpu.waits) <= 1

        optimizer = torch.optim.AdamW(plain_model.to(DEVICE).train().parameters(), fused=True)
        for _ in range(2):
            gpu.reset_counts()
            inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = plain_model(**inputs, labels=torch.from_numpy(labels).to(DEVICE)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(plain_model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        plain_call_count = len(gpu.operator_calls)
    print(f"{call_count} operator calls, and {plain_call_count} in the plain step")
    assert call_count <= 1.3 * plain_call_count
