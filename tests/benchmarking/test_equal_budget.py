"""benchmarks/equal_budget.py, at a tiny size and on generated data."""

import json
import re
from importlib import import_module
from pathlib import Path

from tiny_data import write_features

import mmseq2set
from mmseq2set.benchmarking import run, tables
from mmseq2set.training import fitting


def test_table_has_each_difference_from_default(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    costs = dict.fromkeys(tables.COST_TITLES, 1) | {"precision_mode": "float32"}
    monkeypatch.setattr(run, "measure_costs", lambda *_: costs)
    monkeypatch.setattr(fitting, "PRIOR_STEPS", 1)
    write_features("data")
    Path("settings.yaml").write_text("max_steps: 1")
    flags = ["--output=runs", "--seeds=1", "--systems=network", "--settings=settings.yaml"]
    import_module("equal_budget").main(["data:micro_f1", *flags])

    tuned_run = json.loads(Path("runs/data/tuned.json").read_text())["runs"]["network"]
    assert [trial["learning_rate"] for trial in tuned_run["trials"]] == [0.0005, 0.002]
    default_score, network_score = (
        mmseq2set.evaluate(directory, "data", brief=True)["micro_f1"]
        for directory in ("runs/data/default/seed1", tuned_run["folders"][0])
    )
    cell = f"{network_score:.3f}, {network_score - default_score:+.3f} ["
    assert re.search(rf"network +\| {re.escape(cell)}", Path("runs/equal_budget.md").read_text())
