import json
import stat

import pandas as pd
import pytest
from mock_gpu import DEVICE, use_mock_accelerator
from tiny_data import QUICK, train_tiny_model, write_features

import mmseq2set
from mmseq2set.benchmarking import trials
from mmseq2set.cli import main
from mmseq2set.training import fitting, loop

SETTINGS = QUICK | {"max_steps": 8, "eval_steps": 8, "model": QUICK["model"] | {"encoder_layers": 1}}
TABLE_FILES = ("table.md", "table.csv", "table.tex", "table.json")


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "MEASUREMENT_SECONDS", 0)
    monkeypatch.setattr(fitting, "PRIOR_STEPS", 1)
    return write_features(tmp_path / "dataset")


def test_command_tunes_on_validation_and_writes_every_format(dataset, tmp_path, capsys):
    recipe = tmp_path / "my_50% idea.yaml"
    recipe.write_text("decoder: sigmoid")
    output = tmp_path / "output"
    flags = "--seeds 2 --tune learning_rate=0,0.03 --settings strategy=network max_steps=8 warmup_steps=1"
    flags += " model.hidden_size=16"
    main(["benchmark", dataset, "--recipes", "default", str(recipe), "--output", str(output), *flags.split()])
    table = pd.read_csv(output / "table.csv", index_col="system")
    latex = (output / "table.tex").read_text("utf-8")
    texts = [capsys.readouterr().out, (output / "table.md").read_text("utf-8"), latex.replace(r"$\pm$", "±")]
    assert table.index.tolist() == ["default", "my_50% idea"]
    assert table["learning_rate"].tolist() == [0.03, 0.03]
    assert table["micro_f1_difference"].iloc[1] == pytest.approx(table["micro_f1"].diff().iloc[1])
    assert r"my\_50\% idea" in latex
    for name, run in json.loads((output / "table.json").read_text())["runs"].items():
        models = [mmseq2set.MMS2SModel.from_pretrained(directory) for directory in run["folders"]]
        assert [model.config.run["settings"]["seed"] for model in models] == [1, 2]
        scores = pd.Series([mmseq2set.evaluate(model, dataset, brief=True)["micro_f1"] for model in models])
        expected = [scores.mean(), scores.std(), models[0].num_parameters()]
        assert table.loc[name, ["micro_f1", "micro_f1_spread", "weights"]].tolist() == pytest.approx(expected)
        assert run["train_rows_a_second"] > 0
        first_trial, second_trial = run["trials"]
        assert first_trial["validation"] < second_trial["validation"]
        assert all(f"{scores.mean():.3f} ± {scores.std():.3f}" in text for text in texts)
        assert f"prediction in {run['precision_mode']}" in texts[0]


def test_every_metric_can_be_tuned_and_tabulated_for_a_probe(dataset, tmp_path):
    metrics = list(reversed(mmseq2set.set_scores(predictions=[[1]], references=[[1]])))
    assert metrics[0] == "mean_recall"
    flags = ["--recipes", "default", "--seeds", "1", "--tune", "calibrate=true,false", "--scores", *metrics]
    main(["benchmark", dataset, "--output", str(tmp_path / "output"), *flags])
    (run,) = json.loads((tmp_path / "output/table.json").read_text())["runs"].values()
    assert run["train_rows_a_second"] is None
    report = mmseq2set.evaluate(run["folders"][0], dataset, brief=True)
    row = pd.read_csv(tmp_path / "output/table.csv").iloc[0]
    assert row[metrics].tolist() == pytest.approx([report[metric] for metric in metrics])


def test_interrupted_benchmark_resumes_and_rejects_other_settings(dataset, tmp_path, monkeypatch):
    def run_benchmark(name, **overrides):
        result = mmseq2set.benchmark(dataset, ["default"], tmp_path / name, seeds=2, settings=SETTINGS | overrides)
        return result["systems"]

    expected = run_benchmark("uninterrupted")
    original_run = loop.TrainingLoop.run
    started_seeds = []

    def interrupt_second_run(self):
        started_seeds.append(self.args.seed)
        if len(started_seeds) == 2:
            raise KeyboardInterrupt
        return original_run(self)

    monkeypatch.setattr(loop.TrainingLoop, "run", interrupt_second_run)
    with pytest.raises(KeyboardInterrupt):
        run_benchmark("interrupted")
    assert run_benchmark("interrupted") == expected
    assert started_seeds == [1, 2, 2]
    with pytest.raises(ValueError, match="max_steps=8"):
        run_benchmark("interrupted", max_steps=9)


@pytest.mark.parametrize("name", [*TABLE_FILES, "default/seed1-test.jsonl"])
def test_foreign_file_is_rejected_before_training(name, dataset, tmp_path):
    path = tmp_path / "output" / name
    path.parent.mkdir(parents=True)
    path.write_text("user content")
    with pytest.raises(SystemExit, match=f"{path.name} exists.*--overwrite"):
        main(["benchmark", dataset, "--recipes", "default", "--output", str(tmp_path / "output")])
    assert path.read_text() == "user content"
    assert [file for file in (tmp_path / "output").rglob("*") if file.is_file()] == [path]


def test_own_table_is_updated_unless_it_was_edited(dataset, tmp_path):
    def run_benchmark(seeds, **options):
        mmseq2set.benchmark(dataset, ["default"], tmp_path / "output", seeds=seeds, settings=SETTINGS, **options)
        return pd.read_csv(tmp_path / "output/table.csv")["runs"].item()

    assert run_benchmark(1) == 1
    assert run_benchmark(2) == 2
    path = tmp_path / "output/table.tex"
    path.write_text("edited for a paper")
    path.chmod(0o600)
    with pytest.raises(ValueError, match=r"table\.tex exists"):
        run_benchmark(1)
    assert path.read_text() == "edited for a paper"
    assert run_benchmark(1, overwrite=True) == 1
    assert "toprule" in path.read_text("utf-8")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_failed_system_does_not_affect_the_others(dataset, tmp_path):
    systems = {"diverging": {"loss": lambda output, _: output.loss * float("nan")}, "../stable": "default"}
    with pytest.raises(ValueError, match=r"no result for diverging\..*finite"):
        mmseq2set.benchmark(dataset, systems, tmp_path / "output", seeds=1, settings=SETTINGS)
    assert list(json.loads((tmp_path / "output/table.json").read_text())["systems"]) == ["../stable"]
    assert "Failed" in (tmp_path / "output/table.md").read_text("utf-8")
    assert not (tmp_path / "stable").exists()


def test_costs_of_a_cpu_model_are_measured_on_the_training_device(dataset, tmp_path):
    model = train_tiny_model(dataset, tmp_path / "run", max_steps=1).model
    with use_mock_accelerator():
        costs = trials.measure_costs(model, mmseq2set.open_dataset(dataset), mmseq2set.TrainingConfig(max_steps=4))
        assert model.device == DEVICE
    assert costs["train_rows_a_second"] > 0


def test_baseline_recipe_keeps_its_own_size(dataset, tmp_path):
    main(["train", "--recipe", "mult", "--dataset", dataset, "--output_dir", f"{tmp_path}/run", "--max_steps", "1"])
    config = mmseq2set.MMS2SConfig.from_pretrained(tmp_path / "run")
    assert (config.fusion, config.hidden_size, config.encoder_layers) == ("mult", 40, 4)


def test_parallel_jobs_give_the_same_scores(dataset, tmp_path):
    serial = mmseq2set.benchmark(dataset, ["ac"], tmp_path / "serial", seeds=1, settings=SETTINGS)
    parallel = mmseq2set.benchmark(dataset, ["ac"], tmp_path / "parallel", seeds=1, settings=SETTINGS, jobs=2)
    assert parallel["systems"] == serial["systems"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipes default mutl", "mutl"),
        ("--recipes mult mult", "unique name"),
        ("--recipes mult --tune learning_rat=1,2", "Did you mean 'learning_rate'"),
        ("--recipes mult --tune learning_rate=1,1", "distinct values"),
        ("--recipes mult --tune learning_rate=1 learning_rate=2", "twice"),
        ("--recipes mult --settings seed=3", "sets `seed` for each run"),
        ("--recipes mult --scores f1", "Unknown score"),
        ("--recipes mult --seeds 0", "`seeds` must be"),
        ("--recipes mult --split tset", "no split"),
    ],
)
def test_invalid_option_is_rejected_before_training(flags, message, dataset, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(["benchmark", dataset, "--output", f"{tmp_path}/output", *flags.split()])
    assert not (tmp_path / "output").exists()
