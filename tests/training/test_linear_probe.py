"""The probe strategy: stacking, cross-validation, its estimate, and prior knowledge of the labels."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from mock_gpu import MockGpu
from sklearn.linear_model import Ridge
from tiny import WORDS
from tiny_data import train_tiny_model, write_features, write_texts
from transformers import AutoModel

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.features.runner import predict_dataset
from mmseq2set.model.labels import LabelSpace
from mmseq2set.training import fold_networks, probe_fitting, probe_parent, stacking
from mmseq2set.training.linear_probe import LinearProbeTrainer


def create_text_table(row_count=60, seed=0):
    rng = np.random.default_rng(seed)
    word_lists = [rng.choice(WORDS, 4) for _ in range(row_count)]
    labels = [";".join(sorted({"won", "lost"}.intersection(words))) or "game" for words in word_lists]
    return pd.DataFrame({"text": [" ".join(words) for words in word_lists], "labels": labels})


def train_on_features(directory, features, labels):
    table = pd.DataFrame(features).add_prefix("x").assign(label=labels)
    mmseq2set.prepare_table(table, directory / "data", features={"x": "x*"}, one_of="label")
    return mmseq2set.train(directory / "data", output_dir=directory / "run", use_cpu=True)


def compute_accuracy(model, features, labels):
    label_sets = model.generate_set(x=torch.tensor(features).float()).labels
    return np.mean([label_set == [label] for label_set, label in zip(label_sets, labels, strict=True)])


@pytest.fixture(scope="module")
def text_run(tmp_path_factory, text_encoder):
    """A directory with the data set `posts` and the probe `run`."""
    directory = tmp_path_factory.mktemp("probe")
    descriptions = {"Won": "we won", "wow": "wow !"}
    mmseq2set.prepare_table(create_text_table(), directory / "posts", label_descriptions=descriptions)
    mmseq2set.train(directory / "posts", output_dir=directory / "run", text_encoder=text_encoder)
    return directory


@pytest.mark.parametrize("size", [3, 40])
def test_held_out_ridge_scores_match_refitting(size):
    rng = np.random.default_rng(size)
    view = rng.normal(size=(20, size))
    view -= view.mean(0)
    targets = rng.integers(0, 2, (20, 2))
    group_ids = rng.integers(0, 12, 20)
    weights, scores = stacking.fit_ridge(torch.tensor(view).float(), torch.tensor(targets).float(), group_ids, 0.5)
    ridge = Ridge(0.5 * np.square(view).sum() / 20)
    np.testing.assert_allclose(weights, ridge.fit(view, targets).coef_.T, atol=1e-5)
    for group_id in set(group_ids):
        is_train = group_ids != group_id
        expected = ridge.fit(view[is_train], targets[is_train]).predict(view[~is_train]) - targets[is_train].mean(0)
        np.testing.assert_allclose(scores[~is_train], expected, atol=1e-4)


def test_folds_keep_groups_together_and_are_balanced():
    group_ids = np.random.default_rng(0).integers(0, 40, 100)
    folds = stacking.assign_folds(group_ids, 5, seed=0)
    assert all(len(set(folds[group_ids == group_id])) == 1 for group_id in group_ids)
    assert np.ptp(np.bincount(folds)) <= 1


def test_probe_uses_all_rows_and_reports_interval(text_run):
    config = AutoModel.from_pretrained(text_run / "run").config
    assert (config.decoder, config.run["rows"]["train"]) == ("probe", 60)
    low, high = config.run["cross_validation"]["micro_f1_interval"]
    assert 0.6 < low < config.run["validation"]["micro_f1"] <= high
    assert f"{low:.3f} to {high:.3f}" in (text_run / "run/README.md").read_text()
    assert "won" not in (text_run / "run/out_of_fold.json").read_text()


@pytest.mark.parametrize("size", [24, 64])  # Below 32 dimensions, only the weights' lower bound prevents inversion.
def test_near_duplicates_with_opposite_labels_do_not_invert_probe(tmp_path, size):
    rng = np.random.default_rng(0)
    direction = rng.normal(0, 0.05, size)

    def sample_features():
        return np.repeat(rng.normal(size=(15, size)), 2, 0) + np.tile([direction, -direction], (15, 1))

    features = sample_features()
    labels = ["a", "b"] * 15
    result = train_on_features(tmp_path, features, labels)
    accuracy = compute_accuracy(result.model, features, labels)
    assert accuracy >= 0.5
    assert result.scores["micro_f1"] <= accuracy


def test_near_duplicates_do_not_inflate_estimate(tmp_path):
    rng = np.random.default_rng(0)
    features = np.repeat(rng.normal(size=(50, 64)), 3, 0) + rng.normal(0, 0.1, (150, 64))
    labels = np.repeat(rng.choice(["a", "b"], 50), 3)  # Random, so the accuracy on new rows is 0.5.
    result = train_on_features(tmp_path, features, labels)
    assert result.scores["micro_f1"] < 0.7
    assert compute_accuracy(result.model, features, labels) > 0.7


def test_texts_that_differ_by_one_word_share_a_group():
    texts = [
        "the bus was late",
        "we baked a cake",
        "RT the bus was late",
        "Well, we baked a cake!!",
        "the cake was late",
    ]
    words = [re.findall(r"\w+", text.lower()) for text in texts]
    group_ids = stacking.merge_near_duplicate_groups(np.arange(5), [], np.eye(5), words)
    assert group_ids.tolist() == [0, 1, 0, 1, 4]


def test_rows_that_a_probe_trained_on_neither_calibrate_it_nor_validate_its_child(tmp_path):
    features = np.random.default_rng(0).normal(size=(60, 4))
    result = train_on_features(tmp_path, features, np.where(features[:, 0] > 0, "a", "b"))
    with pytest.raises(ValueError, match="cannot calibrate it"):
        mmseq2set.fit_decision_rule(result.model, tmp_path / "data")
    with pytest.raises(ValueError, match="would be too high"):
        mmseq2set.train(tmp_path / "data", output_dir=tmp_path / "child", init_from=result.output_dir, max_steps=2)


def test_label_whose_rows_are_all_near_duplicates_is_learned(tmp_path):
    rng = np.random.default_rng(0)
    centers = np.repeat(rng.normal(size=(8, 64)), 6, 0)
    labels = np.repeat(list("abcdefgh"), 6)
    result = train_on_features(tmp_path, rng.normal(centers, 0.1), labels)
    assert compute_accuracy(result.model, rng.normal(centers, 0.1), labels) == 1
    low, high = result.model.config.run["cross_validation"]["micro_f1_interval"]
    assert low < result.scores["micro_f1"] == high == 1


@pytest.mark.parametrize(("row_count", "repeats_descriptions"), [(5, False), (24, True)])
def test_too_few_independent_rows_give_no_estimate(tmp_path, text_encoder, caplog, row_count, repeats_descriptions):
    table = create_text_table(row_count).drop_duplicates("text")
    table["labels"] = [f"label{index}" for index in range(len(table))]
    descriptions = dict(zip(table["labels"], table["text"], strict=True)) if repeats_descriptions else None
    mmseq2set.prepare_table(table, tmp_path / "data", label_descriptions=descriptions)
    result = mmseq2set.train(tmp_path / "data", output_dir=tmp_path / "run", text_encoder=text_encoder)
    assert result.scores == {}
    assert "Too few rows for an estimate" in caplog.text
    assert "95%" not in (tmp_path / "run/README.md").read_text()


def test_label_without_rows_is_predicted_from_its_name(text_run):
    model = AutoModel.from_pretrained(text_run / "run")
    assert mmseq2set.open_dataset(text_run / "posts").schema.descriptions == {"won": "we won", "wow": "wow !"}
    output = model.generate_set(**model.processor(text=["wow wow the game", "so so the game"]))
    with_keyword, without_keyword = output.probabilities[:, model.config.labels.index("wow")]
    assert with_keyword > 1.5 * without_keyword


def test_random_labels_get_chance_level_scores(tmp_path):
    rng = np.random.default_rng(0)
    result = train_on_features(tmp_path, rng.normal(size=(120, 150)), rng.choice(["a", "b"], 120))
    continued = mmseq2set.train(tmp_path / "data", output_dir=tmp_path / "continued", init_from=tmp_path / "run")
    assert result.scores["micro_f1"] < 0.65
    assert continued.scores["micro_f1"] < 0.65

    data = mmseq2set.open_dataset(tmp_path / "data")
    out_of_fold = json.loads((tmp_path / "run/out_of_fold.json").read_text())
    predictions = np.argmax([out_of_fold[key] for key in data.compute_duplicate_keys("test")], 1)
    report = mmseq2set.evaluate(tmp_path / "run", data)
    assert report["out_of_fold_rows"] == report["rows"]
    assert report["log_likelihood"] is None
    assert report["micro_f1"] == pytest.approx((predictions == np.ravel(data.split("test")["labels"])).mean())
    shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("out_of_fold.json"))
    for model in (tmp_path / "copy", mmseq2set.average([tmp_path / "run"] * 2)):
        with pytest.raises(ValueError, match="the test split"):
            mmseq2set.evaluate(model, data)


@pytest.mark.parametrize(("decoder", "ancestor_count"), [(None, 0), ("set", 1), ("set", 2), ("union", 1), ("union", 2)])
def test_saved_weights_reproduce_stacked_model(feature_data, tmp_path, monkeypatch, decoder, ancestor_count):
    monkeypatch.setattr(probe_fitting, "HIDDEN_LAYER_MIN_ROWS", 5)
    monkeypatch.setattr(probe_fitting, "RANDOM_LAYER_SIZE", 16)
    monkeypatch.setattr(fold_networks, "MAX_STEPS", 10)
    data = mmseq2set.open_dataset(feature_data)
    parent = train_tiny_model(data, tmp_path / "first", decoder=decoder, max_steps=2).model if ancestor_count else None
    if ancestor_count == 2:
        other_data = write_features(tmp_path / "other", seed=1, labels=("c", "a", "b", "d"))
        parent = mmseq2set.train(other_data, output_dir=tmp_path / "second", init_from=tmp_path / "first").model
    with MockGpu() as gpu:  # The probe is fitted on the CPU, wherever its parent is.
        probe = LinearProbeTrainer(data, ["train"], mmseq2set.TrainingConfig(), parent and gpu.move(parent.cpu())).probe
    row_indices = np.arange(len(probe.dataset))
    expected = probe.predict_rows(row_indices, row_indices)
    probe.fit_model().save_pretrained(tmp_path / "probe")
    model = AutoModel.from_pretrained(tmp_path / "probe")
    assert bool(model.head.network) == (decoder == "set")
    # Each probe adds a random layer for both modalities, and a trained one for `rare`, which has one step.
    assert len(model.head.hidden_layers) == 3 * max(1, ancestor_count) + 2 * (decoder == "union")
    np.testing.assert_allclose(predict_dataset(model, probe.dataset).probabilities, expected, atol=1e-4)
    with MockGpu() as gpu:
        np.testing.assert_allclose(predict_dataset(gpu.move(model), probe.dataset).probabilities, expected, atol=1e-3)


def test_probe_learns_nonlinear_table(tmp_path):
    features = np.random.default_rng(0).normal(size=(1200, 8))
    labels = np.where(features[:, 0] * features[:, 1] > 0, "a", "b")
    result = train_on_features(tmp_path, features[:200], labels[:200])
    accuracy = compute_accuracy(result.model, features[200:], labels[200:])
    assert accuracy > 0.85
    assert result.scores["micro_f1"] == pytest.approx(accuracy, abs=0.07)


def test_fold_network_does_not_see_its_held_out_labels(monkeypatch):
    monkeypatch.setattr(fold_networks, "MAX_STEPS", 10)
    features = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
    folds = np.arange(40) % 4
    targets = (features[:, :2] > 0).float().numpy()
    shuffled_targets = targets.copy()
    shuffled_targets[folds == 0] = targets[folds == 0][::-1]
    logits, shuffled_logits = (
        fold_networks.train_fold_networks(features, labels, folds, LabelSpace.from_groups(2, []), seed=0)[1]
        for labels in (targets, shuffled_targets)
    )
    torch.testing.assert_close(logits[folds == 0], shuffled_logits[folds == 0])
    assert not torch.allclose(logits[folds == 1], shuffled_logits[folds == 1], atol=1e-3)


def test_each_label_group_weighs_its_own_view():
    rng = np.random.default_rng(0)
    class_ids = rng.integers(0, 4, (2, 100))
    views = [
        stacking.RowFeatures(torch.tensor(rng.normal(np.eye(8)[ids], 0.5)).float(), torch.ones(100, dtype=torch.bool))
        for ids in class_ids
    ]
    targets = np.hstack(np.eye(4)[class_ids])
    label_space = LabelSpace.from_groups(8, [range(4), range(4, 8)])
    inputs = stacking.StackingInputs(views, [0.5, 0.5], [])
    model = stacking.fit_stacked_model(inputs, targets, np.arange(100), label_space, torch.arange(100))
    for term, own_labels, other_labels in zip(model.views, np.s_[:4, 4:], np.s_[4:, :4], strict=True):
        assert term.weight[:, own_labels].norm() > 6 * term.weight[:, other_labels].norm()


def test_probe_keeps_fine_tuned_layers_of_union_parent(text_encoder, tmp_path):
    data = write_texts(tmp_path / "data")
    mmseq2set.prepare_table(create_text_table(), tmp_path / "posts")
    settings = {"decoder": "union", "text_encoder": text_encoder, "tuned_layers": 2, "encoder_learning_rate": 0.01}
    parent = train_tiny_model(tmp_path / "posts", tmp_path / "parent", max_steps=4, **settings).model
    result = mmseq2set.train(data, output_dir=tmp_path / "probe", init_from=tmp_path / "parent")
    assert result.model.config.decoder == "probe"
    assert result.scores["micro_f1"] > 0.8
    inputs = parent.processor(text=["we won today"])
    hidden_layer = result.model.head.hidden_layers[0]
    expected = parent(**inputs, output_hidden_states=True).pooler_output
    torch.testing.assert_close(hidden_layer(result.model.encode(**inputs).states)[0], expected)


def test_user_defined_test_split_stays_held_out(feature_data, tmp_path):
    config = mmseq2set.train(feature_data, output_dir=tmp_path).model.config
    assert config.run["cross_validation"]["splits"] == ["train", "validation"]
    assert mmseq2set.evaluate(tmp_path, feature_data, brief=True)["out_of_fold_rows"] == 0
    with pytest.raises(ValueError, match="used seed=42, not 1"):
        mmseq2set.train(feature_data, resume_from_checkpoint=tmp_path, seed=1)
    network = mmseq2set.train(feature_data, output_dir=tmp_path, max_steps=1, overwrite_output_dir=True).model
    assert network.config.decoder == "set"
    assert not (tmp_path / "out_of_fold.json").exists()


def test_relabelled_probe_keeps_weights_of_shared_labels(text_run):
    model = AutoModel.from_pretrained(text_run / "run")
    relabelled = AutoModel.from_pretrained(
        text_run / "run", id2label={0: "new", 1: "won"}, ignore_mismatched_sizes=True
    )
    inputs = model.processor(text=["we won today"])
    expected = model(**inputs).logits[0, model.config.labels.index("won")]
    torch.testing.assert_close(relabelled(**inputs).logits[0, 1], expected)


def test_parent_probe_improves_probe_on_few_rows(text_run, text_encoder, tmp_path):
    data = tmp_path / "data"
    mmseq2set.prepare_table({"train": create_text_table(12, seed=1), "test": create_text_table(seed=2)}, data)
    baseline = mmseq2set.train(data, output_dir=tmp_path / "baseline", text_encoder=text_encoder).model
    continued = mmseq2set.train(data, output_dir=tmp_path / "continued", init_from=text_run / "run").model
    baseline_score = mmseq2set.evaluate(baseline, data, brief=True)["log_likelihood"]
    assert mmseq2set.evaluate(continued, data, brief=True)["log_likelihood"] > baseline_score


def test_unsuitable_starter_is_not_loaded(text_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(probe_parent, "load_model", lambda *_: pytest.fail("The starter was loaded."))
    mmseq2set.prepare_table(create_text_table(12), tmp_path / "data")
    model = mmseq2set.train(tmp_path / "data", output_dir=tmp_path / "run", text_encoder=text_encoder).model
    assert not model.config.run.get("parents")


def test_emotion_labels_start_from_starter(tmp_path):
    templates = {"Joyful": "What a lovely day, number {}!", "angry": "I hate this stupid form {}."}
    rows = [{"text": text.format(index), "labels": label} for label, text in templates.items() for index in range(4)]
    mmseq2set.prepare_table(pd.DataFrame(rows), tmp_path / "posts", label_descriptions={"scared": "", "angry": ""})
    model = mmseq2set.train(tmp_path / "posts", output_dir=tmp_path / "run").model
    assert model.config.run["parents"][0]["name"] == "starter"
    output = model.generate_set(**model.processor(text=["Estoy furioso", "This terrifies me", "We are so happy"]))
    best_rows = dict(zip(model.config.labels, output.probabilities.argmax(0).tolist(), strict=True))
    assert best_rows == {"angry": 0, "scared": 1, "Joyful": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,description\nwon,a\nWON,b\n", "two descriptions"),
        ("label,description\n,a\n", "empty"),
        ("label,description\nother,a\n", "but the labels are"),
        ("label,text\nwon,a\n", "description"),
    ],
)
def test_ambiguous_descriptions_are_rejected(tmp_path, content, message):
    create_text_table().to_csv(tmp_path / "posts.csv", index=False)
    (tmp_path / "labels.csv").write_text(content)
    flags = [f"--output={tmp_path}/posts", f"--label-descriptions={tmp_path}/labels.csv"]
    with pytest.raises(SystemExit, match=message):
        main(["prepare", "table", f"{tmp_path}/posts.csv", *flags])
