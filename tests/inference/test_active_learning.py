"""`predict --to-label`."""

import json

import numpy as np
import pandas as pd
import pytest
from tiny import WORDS
from tiny_data import train_tiny_model

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.data.tables.reading import read_table
from mmseq2set.inference import active_learning
from mmseq2set.inference.active_learning import select_diverse_uncertain_rows


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_selection_matches_naive_greedy_search():
    rng = np.random.default_rng(0)
    pool_vectors = normalize_rows(rng.normal(size=(60, 8)))
    labelled_vectors = normalize_rows(rng.normal(size=(5, 8)))
    probabilities = rng.random((60, 3))
    uncertainty = (probabilities * (1 - probabilities)).sum(axis=1)

    def compute_coverage(row_indices):
        similarity = np.vstack([labelled_vectors, pool_vectors[row_indices]]) @ pool_vectors.T
        return uncertainty @ similarity.max(axis=0).clip(0)

    expected = []
    for _ in range(10):
        gains = [compute_coverage([*expected, row_index]) - compute_coverage(expected) for row_index in range(60)]
        expected.append(int(np.argmax(uncertainty * gains)))
    assert select_diverse_uncertain_rows(probabilities, pool_vectors, labelled_vectors, 10) == expected


def test_selection_covers_each_uncertain_cluster():
    cluster_ids = np.repeat(range(4), [50, 10, 10, 10])
    vectors = normalize_rows(np.eye(16)[cluster_ids] + np.random.default_rng(0).normal(0, 0.05, (80, 16)))
    probabilities = np.array([0.5, 0.3, 0.3, 0.001])[cluster_ids, None]
    assert sorted(cluster_ids[select_diverse_uncertain_rows(probabilities, vectors, vectors[:0], 3)]) == [0, 1, 2]


@pytest.fixture(scope="module", name="labelling_round")
def train_first_round(tmp_path_factory, text_encoder):
    """Return a table of 40 distinct texts, the prepared data of the 24 that have labels, and a model of those."""
    directory = tmp_path_factory.mktemp("active_learning")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, 6)) for _ in range(40)]
    table = pd.DataFrame({"text": texts, "intents": ["ask; thank", "ask", "thank"] * 8 + [None] * 16})
    mmseq2set.prepare_table(table[:24], directory / "data", text="text", labels="intents")
    train_tiny_model(directory / "data", directory / "run", text_encoder=text_encoder, max_steps=2)
    return table, str(directory / "data"), str(directory / "run")


@pytest.mark.parametrize("has_label_column", [True, False])
def test_labelled_duplicate_and_blank_rows_are_excluded(labelling_round, has_label_column, tmp_path):
    table, data_path, run_path = labelling_round
    pool = pd.concat([table, table[20:30].assign(intents=None), pd.DataFrame({"text": [None], "note": ["=1+1"]})])
    flags = ["--to-label", "30", "--output", f"{tmp_path}/next.csv"]
    if not has_label_column:
        pool = pool.drop(columns="intents")
        flags += ["--labelled", data_path]
    pool.to_csv(tmp_path / "pool.csv", index=False)
    main(["predict", run_path, f"{tmp_path}/pool.csv", *flags])
    selection = pd.read_csv(tmp_path / "next.csv")
    assert sorted(selection["text"]) == sorted(table["text"][24:])
    assert selection["labels"].isna().all()
    assert "model_guess" in selection


def test_text_column_named_like_a_label_marks_no_row_as_labelled(labelling_round, tmp_path):
    table, _, run_path = labelling_round
    label = mmseq2set.MMS2SConfig.from_pretrained(run_path).labels[0]
    remarks = ["see the ticket", "yes", "0", None]
    pd.DataFrame({"text": table["text"][-4:], label: remarks}).to_csv(tmp_path / "pool.csv", index=False)
    main(["predict", run_path, f"{tmp_path}/pool.csv", "--to-label", "4", f"--output={tmp_path}/next.csv"])
    assert sorted(pd.read_csv(tmp_path / "next.csv")["text"]) == sorted(table["text"].iloc[[-4, -1]])


def test_selected_texts_read_back_unchanged(labelling_round, tmp_path):
    texts = ["@bank we lost", "-we won today", "=wow so very", "'@the game"]
    pd.DataFrame({"text": texts}).to_json(tmp_path / "pool.jsonl", orient="records", lines=True)
    main(["predict", labelling_round[2], f"{tmp_path}/pool.jsonl", "--to-label", "4", f"--output={tmp_path}/next.csv"])
    assert sorted(read_table(tmp_path / "next.csv").get_texts("text")) == sorted(texts)


def test_large_pool_is_sampled(labelling_round, tmp_path, capsys, monkeypatch):
    table, _, run_path = labelling_round
    monkeypatch.setattr(active_learning, "MAX_POOL_ROWS", 10)
    table[["text"]].to_csv(tmp_path / "pool.csv", index=False)
    main(["predict", run_path, f"{tmp_path}/pool.csv", "--to-label", "8", "--json"])
    captured = capsys.readouterr()
    row_ids = {int(json.loads(line)["id"]) for line in captured.out.splitlines()}
    assert len(row_ids) == 8
    assert max(row_ids) > 10
    assert "a random 10 of the 40 rows" in captured.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("{data} --to-label 0", "from 1 to 1,000"),
        ("{data} --labelled {data}", "goes with --to-label"),
        ("{data} --to-label 3 --labelled {data}", "Every row is among the labelled"),
        ("{data} --to-label 3 --output next.vtt", "Cannot write next.vtt"),
        ("--text wow --to-label 3", "Give a table or a directory"),
    ],
)
def test_invalid_selection_is_rejected(labelling_round, flags, message):
    _, data_path, run_path = labelling_round
    with pytest.raises(SystemExit, match=message):
        main(["predict", run_path, *flags.format(data=data_path).split()])
