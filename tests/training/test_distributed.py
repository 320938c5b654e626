"""Two gloo processes on the CPU, compared with one process."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file
from tiny_data import QUICK, train_tiny_model, write_texts

TRAIN_SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"
# Dropout differs between processes, and a large epsilon keeps Adam from amplifying rounding errors.
SETTINGS = {"model": QUICK["model"] | {"dropout": 0.0, "input_dropout": 0.0}, "adam_epsilon": 1e-3, "max_steps": 8}


@pytest.fixture(autouse=True)
def restrict_to_loopback_and_cpu(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Else `--multi_gpu` would need two GPUs.


def launch_two_processes(tmp_path, script=TRAIN_SCRIPT, **settings):
    batch_sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 5}
    (tmp_path / "recipe.yaml").write_text(json.dumps(QUICK | SETTINGS | batch_sizes | settings))
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = str(unused_socket.getsockname()[1])
    launcher = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", port]
    flags = ["--recipe", tmp_path / "recipe.yaml", "--output_dir", tmp_path / "distributed"]
    subprocess.run([sys.executable, "-m", *launcher, script, *flags], check=True, timeout=280)
    run = json.loads((tmp_path / "distributed/config.json").read_text())["run"]
    assert run["settings"]["processes"] == 2
    return run


def test_two_processes_match_one_when_batches_lack_a_modality(feature_data, tmp_path):
    run = launch_two_processes(tmp_path, dataset=feature_data)  # Most batches of four rows lack the modality `rare`.
    expected = train_tiny_model(feature_data, tmp_path / "single", **SETTINGS)
    actual_weights = load_file(tmp_path / "distributed/model.safetensors")
    torch.testing.assert_close(actual_weights, load_file(tmp_path / "single/model.safetensors"))
    assert run["validation"] == pytest.approx(expected.scores, abs=1e-5)
    assert run["history"][-1] == pytest.approx(expected.model.config.run["history"][-1], abs=1e-5)


def test_two_processes_shard_encoding_and_fine_tune_twice(tmp_path, text_encoder, monkeypatch):
    monkeypatch.setenv("MMSEQ2SET_CACHE", str(tmp_path / "cache"))
    script = tmp_path / "train_twice.py"
    script.write_text("import sys\nfrom mmseq2set.cli import main\nfor _ in range(2): main(['train', *sys.argv[1:]])")
    settings = {"text_encoder": text_encoder, "tuned_layers": 1, "overwrite_output_dir": True}
    launch_two_processes(tmp_path, script, dataset=write_texts(tmp_path / "data"), **settings)
    shards = [pa.ipc.open_file(path).read_all()["key"].to_pylist() for path in (tmp_path / "cache").rglob("*.arrow")]
    keys = [key for shard in shards for key in shard]
    assert len(keys) == len(set(keys))
    assert {frozenset(key[0] % 2 for key in shard) for shard in shards} == {frozenset([0]), frozenset([1])}
