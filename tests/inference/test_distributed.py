"""A prediction job on two real processes."""

import json
import socket
import subprocess
import sys

import pandas as pd
import pytest

from mmseq2set.cli import main
from mmseq2set.inference.pipeline import LabelSetPipeline

# Each process logs its shards to a file named by its rank. The first job succeeds, and the second has an invalid row.
SCRIPT = """
import os
import sys
from mmseq2set.cli import main
from mmseq2set.inference.pipeline import LabelSetPipeline

predict_window = LabelSetPipeline._predict_window

def log_shard(self, rows, options):
    with open(os.environ["RANK"], "a") as log_file:
        print(*(row["id"] for row in rows), file=log_file)
    return predict_window(self, rows, options)

LabelSetPipeline._predict_window = log_shard
for name in ("valid", "invalid"):
    main(["predict", sys.argv[1], f"{name}.csv", "--output", f"{name}.jsonl", "--batch_size", "2"])
"""


def test_two_processes_keep_row_order_and_one_process_resumes(run, classify, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.chdir(tmp_path)
    rows = [{"id": f"r{index}", "text": "we won" + " wow" * (index % 5) + " !" * (index // 5)} for index in range(11)]
    pd.DataFrame(rows).to_csv("valid.csv", index=False)
    pd.DataFrame([*rows[:7], rows[7] | {"text": "a" * 100_001}, *rows[8:]]).to_csv("invalid.csv", index=False)
    (tmp_path / "jobs.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    result = subprocess.run(
        [sys.executable, *launcher, "jobs.py", run.model], capture_output=True, text=True, timeout=280
    )
    assert result.returncode != 0
    assert result.stderr.count("mmseq2set: error: Row r7: the text has 100,001") == 1, result.stderr
    shards = [(tmp_path / rank).read_text().splitlines()[:3] for rank in "01"]
    assert shards == [["r0 r2", "r4 r6", "r8 r10"], ["r1 r3", "r5 r7", "r9"]]

    expected = classify(rows)
    recomputed_ids = []
    preprocess = LabelSetPipeline.preprocess

    def log_rows(self, rows, options):
        recomputed_ids.extend(row["id"] for row in rows)
        return preprocess(self, rows, options)

    monkeypatch.setattr(LabelSetPipeline, "preprocess", log_rows)
    main(["predict", str(run.model), "valid.csv", "--output", "invalid.jsonl"])
    assert recomputed_ids == ["r7", "r8", "r9", "r10"]
    for name in ("valid", "invalid"):
        predictions = [json.loads(line) for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]
        assert [prediction["id"] for prediction in predictions] == [row["id"] for row in rows]
        for prediction, expected_prediction in zip(predictions, expected, strict=True):
            assert prediction["probabilities"] == pytest.approx(expected_prediction["probabilities"], abs=1e-4)
