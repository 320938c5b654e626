"""The scripts in benchmarks/, at a tiny size and on generated data."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from evaluation.synthetic import generate_rows, write_feature_dataset
from inference.spoken import read_sentence
from recordings import write_wav
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sources import mine_files
from tiny import WORDS, create_tiny_model
from tiny_data import write_texts

import mmseq2set
from mmseq2set.benchmarking import run, tables
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import write_dataset
from mmseq2set.training import fitting, loop, step

CLASSICAL_BASELINES = ["BR", "CC", "RAkEL"]
SMALL_SETTINGS = {
    "max_steps": 2,
    "per_device_train_batch_size": 8,
    "model": {
        "hidden_size": 8,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "search_width": 8,
        "encoder_layers": 0,
        "decoder_layers": 1,
        "beam_size": 2,
    },
}


@pytest.fixture(autouse=True)
def script_environment(monkeypatch, tmp_path):
    """Make the scripts importable, run them in a temporary directory, and shorten their training."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    costs = dict.fromkeys(tables.COST_TITLES, 1) | {"precision_mode": "float32"}
    monkeypatch.setattr(run, "measure_costs", lambda *_: costs)
    monkeypatch.setattr(fitting, "PRIOR_STEPS", 1)
    monkeypatch.setattr(step, "DEFAULT_STEPS", 1)
    monkeypatch.setattr(step, "DEFAULT_EPOCHS", 0)


def run_experiment(script, dataset, *flags, **settings):
    """Run a script that writes tables into runs/, and return their JSON by name."""
    Path("settings.yaml").write_text(json.dumps(SMALL_SETTINGS | settings))
    import_module(script).main([str(dataset), "--output=runs", "--settings=settings.yaml", "--seeds=1", *flags])
    return {path.stem: json.loads(path.read_text()) for path in Path("runs").glob("*.json")}


def load_run_config(name):
    return mmseq2set.MMS2SConfig.from_pretrained(Path("runs", name, "seed1"))


def test_mms2s_tables_train_the_systems_of_the_paper(tmp_path, monkeypatch, capsys):
    rows = generate_rows()
    dataset = write_feature_dataset(tmp_path / "dataset", rows)
    results = run_experiment("mms2s_tables", dataset)
    drs2s_systems = ["DRS2S", "DRS2S, order 1", "DRS2S, order 2"]
    neural_baselines = ["AC", "LSAN", "DRS2S", "GMFN", "RAVEN", "MulT"]
    assert {name: list(result["systems"]) for name, result in results.items()} == {
        "table2": ["MMS2S", "MMS2S w/o M", "MMS2S w/o L", *neural_baselines, *CLASSICAL_BASELINES],
        "table3": ["MMS2S", "MMS2S, order 1", "MMS2S, order 2", *drs2s_systems],
        "table3-drs2s": drs2s_systems,
        "table4": ["MMS2S", "SMS2S, text", "SMS2S, video", "SMS2S, audio"],
    }
    output = capsys.readouterr().out
    assert Path("runs/table2.txt").read_text("utf-8") in output
    first_label_count = sum(0 in row["labels"] for split_rows in rows.values() for row in split_rows)
    assert re.search(rf"\| l0 +\| +{first_label_count} \|", Path("runs/table1.md").read_text())

    full = load_run_config("mms2s")
    assert (full.decoder, full.decision, full.fusion) == ("sequence", "most_probable", "attention")
    assert load_run_config("without-m").fusion == "concatenation"
    assert load_run_config("without-l").decoder == "sigmoid"
    assert load_run_config("only-audio").modality_names == ["audio"]
    shuffled = load_run_config("order-2")
    assert shuffled.labels != full.labels
    supports = [dict(zip(config.labels, config.run["support"], strict=True)) for config in (shuffled, full)]
    assert supports[0] == supports[1]
    drs2s = load_run_config("drs2s-order-2")
    assert (drs2s.labels, drs2s.head_options) == (shuffled.labels, {"by_frequency": False})
    mult = load_run_config("mult")
    assert (mult.fusion, mult.decision, mult.run["settings"]["num_train_epochs"]) == ("mult", "most_probable", 50)

    monkeypatch.setattr(loop.TrainingLoop, "run", lambda _: pytest.fail("A finished run was trained again."))
    assert run_experiment("mms2s_tables", dataset, "--tables=4") == results
    with pytest.raises(ValueError, match="max_steps=2"):
        run_experiment("mms2s_tables", dataset, "--tables=4", max_steps=3)


def test_mine_protocol_trains_the_systems_of_the_paper(tmp_path, capsys):
    dataset = tmp_path / "mine"
    mmseq2set.prepare_mine(mine_files.write_arrays(tmp_path / "download", mine_files.generate_posts(20)), dataset)
    results = run_experiment("mine_protocol", dataset)
    output = capsys.readouterr().out
    for name in ("counts", "fractions"):
        assert Path(f"runs/{name}.md").read_text("utf-8") in output
    assert sorted(results) == ["emotion", "intention"]
    for result in results.values():
        assert list(result["systems"]) == ["joint", "separate", "official setting", "MulT", "MISA", "MMIN"]
    joint = load_run_config("joint")
    assert (joint.num_labels, joint.run["settings"]["metric_for_best_model"]) == (32, "macro_f1")
    official = load_run_config("emotion-official")
    assert (official.num_labels, official.label_groups) == (11, {})
    assert (official.decoder, official.negative_gamma, official.decision) == ("sigmoid", 2, "majority")
    misa = load_run_config("emotion-misa")
    assert (misa.fusion, misa.decoder, misa.negative_gamma, misa.label_groups) == ("misa", "linear", 2, {})
    accuracy = mmseq2set.evaluate("runs/joint/seed1", dataset, brief=True)["group_accuracy"]["emotion"]
    assert results["emotion"]["systems"]["joint"]["exact_match"]["runs"] == [accuracy]

    intentions, emotions = (mmseq2set.open_dataset(dataset, task) for task in ("intention", "emotion"))
    counts = import_module("mine_protocol").count_intentions_by_emotion(intentions, emotions)
    expected_total = sum(len(row["labels"]) for rows in intentions.splits.values() for row in rows)
    assert (counts.shape, counts.to_numpy().sum()) == ((21, 11), expected_total)  # each post has one emotion


def test_mosei_transcripts_scores_its_runs(text_encoder):
    script = import_module("mosei_transcripts")
    generator = np.random.default_rng(0)
    Path("tables").mkdir()
    for split in ("train", "valid", "test"):
        table = pd.DataFrame(generator.integers(0, 2, (24, 6)), columns=script.EMOTIONS)
        table["id"] = [f"{split}{index}" for index in range(24)]
        table["video_id"] = [f"{split}{index // 4}" for index in range(24)]
        table["start"] = range(24)
        table["text"] = [" ".join(generator.choice(WORDS, 5)) for _ in range(24)]
        table.to_csv(f"tables/{split}.csv", index=False)
    settings = {"text_encoder": text_encoder, "encoders": {"text": {"layers": [2]}}}
    (result,) = run_experiment("mosei_transcripts", "tables", **settings).values()
    assert load_run_config(".").modality_names == ["text", "context"]
    expected = mmseq2set.evaluate("runs/seed1", "runs/data", brief=True)["jaccard"]
    assert result["systems"]["mosei_transcripts"]["jaccard"]["runs"] == [expected]


def test_mosi_comparison_removes_the_padding_and_trains_the_ablations():
    generator = np.random.default_rng(0)
    arrays = {}
    for split in ("train", "valid", "test"):
        arrays[f"{split}_sentiment"] = np.arange(12) % 3 - 1.0
        for name in ("text", "audio", "video"):
            arrays[f"{split}_{name}"] = generator.normal(size=(12, 4, 2)) * (np.arange(4) > 0)[:, None]
    arrays["test_text"][:, 1] = 0  # a word without a vector is no padding
    np.savez("mosi.npz", **arrays)
    systems = ["only-audio", "without-modality-attention", "without-set-decoder"]
    assert list(run_experiment("mosi_aligned", ".", "--systems", *systems)["test"]["systems"]) == systems
    rows = mmseq2set.open_dataset("runs/data").split("test")
    assert rows[:3]["labels"] == [[0], [1], [1]]
    np.testing.assert_allclose(rows[:]["text"], arrays["test_text"][:, 1:], atol=1e-6)
    audio_only, concatenated, sigmoid = map(load_run_config, systems)
    assert (audio_only.modality_names, concatenated.fusion, sigmoid.decoder) == (["audio"], "concatenation", "sigmoid")


def test_mosei_faces_are_joined_by_id():
    script = import_module("mosei_faces")
    for name in ("mosei", "mosei_faces"):
        Path(name).mkdir()
    for split in ("train", "valid", "test"):
        table = pd.DataFrame(np.eye(2, 6) / 3, columns=script.EMOTIONS)
        table = table.assign(id=[f"{split}0", f"{split}1"], video_id="007", text=["None", "we won"])
        table.to_csv(f"mosei/{split}.csv", index=False)
    values = np.arange(6.0).reshape(3, 2)
    np.savez("mosei_faces/sequences.npz", id=["train0", "test1"], values=values, offsets=[0, 1, 3])
    script.prepare_dataset(Path(), Path("data"))
    rows = mmseq2set.open_dataset("data").split("test")[:]
    assert (rows["labels"], rows["text"], rows["group"]) == ([[0], [1]], ["None", "we won"], ["007", "007"])
    assert rows["face"] == [None, values[1:].tolist()]


def test_binary_relevance_and_chain_match_scikit_learn():
    baselines = import_module("classical_baselines")
    generator = np.random.default_rng(0)
    features, queries = generator.normal(size=(2, 80, 4))
    references = features @ generator.normal(size=(4, 5)) + 2 * generator.normal(size=(80, 1)) > 0
    estimators = {
        "BR": MultiOutputClassifier(LogisticRegression()),
        "CC": ClassifierChain(LogisticRegression(), order=np.random.default_rng(3).permutation(5)),
    }
    classify = partial(baselines.predict_logistic, 1.0)
    for name, estimator in estimators.items():
        predictions = baselines.BASELINES[name](classify, features, references, queries, 3)
        np.testing.assert_array_equal(predictions, estimator.fit(features, references).predict(queries))


@pytest.mark.parametrize("name", CLASSICAL_BASELINES)
def test_classical_baseline_ignores_unannotated_cells(name):
    baselines = import_module("classical_baselines")
    generator = np.random.default_rng(0)
    sets = generator.random((400, 6)) < 0.5
    features = generator.normal(8 * sets)
    references = np.where(generator.random(sets.shape) < 0.55, -100, sets).astype(np.float32)
    references[:, 5] = -100
    predictions = baselines.BASELINES[name](partial(baselines.predict_logistic, 1.0), features, references, features, 0)
    assert (predictions == sets)[:, :5].mean() > 0.95
    assert not predictions[:, 5].any()


def test_classical_baselines_handle_absent_modalities_and_an_unused_label():
    generator = np.random.default_rng(0)
    sets = generator.random((360, 5)) < [0.5, 0.5, 0.5, 0.5, 0]
    rows = []
    for index, row in enumerate(sets):
        features = {"dense": generator.normal(8 * row, size=(2, 5)), "absent": None}
        features["sparse"] = generator.normal(size=(1, 5)) if index % 10 == 0 else None
        split = ("train", "validation", "test")[index // 120]
        rows.append((split, {"id": index, "labels": np.flatnonzero(row).tolist(), **features}))
    write_dataset("dataset", Schema(list("abcde"), [Modality(name, "features", 5) for name in features]), rows)
    trainer = import_module("classical_baselines").BaselineTrainer(mmseq2set.open_dataset("dataset"))
    for name in CLASSICAL_BASELINES:
        assert (trainer.predict_test_split(name, seed=0) == sets[240:]).mean() > 0.98


def test_ravdess_reports_each_choice_of_modalities(capsys):
    splits = ["train", "validation", "test"] * 8
    table = pd.DataFrame({"x": range(24), "y": [0, 1, 2, 3] * 6, "mood": ["a", "b"] * 12, "split": splits})
    mmseq2set.prepare_table(table, "clips", features={"audio": "x", "face": "y"}, one_of="mood")
    import_module("ravdess").main(["clips", "--split=test"])
    names = re.findall(r"^  (\S.*?) +[01]\.\d{3} ", capsys.readouterr().out, re.MULTILINE)
    assert names == ["both", "both, without audio", "both, without face", "audio", "face"]


def test_small_data_reports_the_test_scores(text_encoder, capsys):
    generator = np.random.default_rng(0)
    Path("brighter").mkdir()
    for split in ("train", "test"):
        has_won = generator.random(40) < 0.5
        texts = [f"{'won' if flag else 'lost'} {' '.join(generator.choice(WORDS[3:], 4))}" for flag in has_won]
        table = pd.DataFrame({"id": range(40), "text": texts, "up": has_won * 1, "down": ~has_won * 1})
        table.to_csv(f"brighter/{split}.csv", index=False)
    import_module("small_data").main([".", "brighter", "--output=runs", "--draws=0", f"--encoder={text_encoder}"])
    expected = mmseq2set.evaluate("runs/brighter-0/run", "runs/brighter-0/data", brief=True)["micro_f1"]
    assert re.search(rf"\| mean +\| +{expected:.3f} \|", capsys.readouterr().out)


def test_finetuning_speed_times_both_trainers(text_encoder, capsys):
    import_module("finetuning_speed").main([write_texts("texts"), f"--encoder={text_encoder}", "--epochs=1"])
    assert re.search(r"1 epochs: mmseq2set [\d.]+ s, Trainer [\d.]+ s", capsys.readouterr().out)


def test_answering_times_texts_and_timeline(text_encoder, monkeypatch, capsys):
    script = import_module("answering")
    monkeypatch.setattr(script, "SINGLE_TEXT_COUNT", 2)
    create_tiny_model(modalities=[{"name": "text", "encoder": {"model": text_encoder}}]).save_pretrained("run")
    write_wav("clip.wav", read_sentence(3))
    Path("texts.tsv").write_text("we won\t1\nwe lost\t2\n")
    Path("clips.csv").write_text("audio,sentence,split\nclip.wav,Thanks,test\n")
    models = ["--model=run", "--whisper=openai/whisper-tiny", "--plain", text_encoder, text_encoder]
    script.main(["texts.tsv", "clips.csv", *models, "--parts", "texts", "timeline"])
    names = re.findall(r"^(.*?): [\d.]+ ", capsys.readouterr().out, re.MULTILINE)
    assert {"2 texts, ours", "One text, ours, top_k=0", "Timeline of 1 clips, ours"} <= set(names)


@pytest.mark.parametrize("name", ["yardstick", "MulT", "default"])
def test_speed_reports_positive_throughput(name, monkeypatch, capsys):
    script = import_module("speed")
    monkeypatch.setattr(
        script, "ProcessPoolExecutor", lambda count, _, *initializer: ThreadPoolExecutor(count, "", *initializer)
    )
    monkeypatch.setattr(script, "BATCHES_PER_ROUND", 1)
    monkeypatch.setattr(script, "MIN_ROUND_SECONDS", 0)
    script.main(["--batch_size=1", "--rounds=1", "--warm_up_rounds=0", "--models", name])
    cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert cells[0] == name
    assert float(cells[1]) > 0
