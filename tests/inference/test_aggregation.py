from types import SimpleNamespace

import numpy as np
import pytest

from mmseq2set.inference.aggregation import compute_best_run_scores, merge_labels
from mmseq2set.inference.utterances import Utterance

LABELS = ["anger", "joy", "neutral", "question"]


def merge_turns(turns, groups=None, families=None):
    """Merge `(speaker, seconds, label, probability)` turns."""
    utterances = []
    predictions = []
    start = 0
    for speaker, seconds, label, probability in turns:
        utterances.append(Utterance(start, start + seconds, None, speaker=speaker))
        predictions.append({"labels": [label], "probabilities": dict.fromkeys(LABELS, 0.0) | {label: probability}})
        start += seconds
    config = SimpleNamespace(label_groups=groups or {}, label_families=families or {})
    return merge_labels(predictions, utterances, config)


def create_calm_turns(seconds):
    return [(1 + index % 2, 3, "neutral", 0.9) for index in range(seconds // 3)]


def test_best_run_scores_match_enumeration():
    scores = np.random.default_rng(0).normal(-0.3, 1, (12, 30))
    expected = np.max([scores[start:end].sum(0) for start in range(13) for end in range(start, 13)], axis=0)
    np.testing.assert_allclose(compute_best_run_scores(scores), expected, atol=1e-12)


@pytest.mark.parametrize("speaker", [1, "Only once"])
def test_one_false_alarm_in_an_hour_gives_no_label(speaker):
    merged = merge_turns([*create_calm_turns(1500), (speaker, 20, "anger", 0.99), *create_calm_turns(1500)])
    assert merged["labels"] == ["neutral"]
    assert merged["probabilities"]["anger"] == pytest.approx(0.99 * 20 / 3020)


@pytest.mark.parametrize(("probability", "expected_labels"), [(0.9, ["neutral", "question"]), (0.6, ["neutral"])])
def test_clear_intention_needs_only_one_utterance(probability, expected_labels):
    turns = [*create_calm_turns(600), (2, 3, "question", probability), (1, 3, "anger", 0.99), *create_calm_turns(600)]
    merged = merge_turns(turns, families={"emotion": LABELS[:3], "intention": ["question"]})
    assert merged["labels"] == expected_labels
    assert [speaker["labels"] for speaker in merged["speakers"]] == [["neutral"], expected_labels]


def test_angry_minute_in_an_hour_labels_its_speaker():
    angry_minute = [(2, 4, "anger", 0.8), (1, 2, "neutral", 0.9)] * 10
    merged = merge_turns([*create_calm_turns(1800), *angry_minute, *create_calm_turns(1800)])
    assert merged["labels"] == ["anger"]
    assert merged["probabilities"]["anger"] == 0.8
    assert merged["speakers"] == [
        {"speaker": 1, "seconds": 1820, "labels": ["neutral"]},
        {"speaker": 2, "seconds": 1840, "labels": ["anger"]},
    ]


@pytest.mark.parametrize(("probability", "expected"), [(0.95, ["anger"]), (0.55, ["neutral"])])
def test_one_utterance_labels_a_short_call_only_if_it_is_clear(probability, expected):
    assert merge_turns([*create_calm_turns(45), (2, 3, "anger", probability)])["labels"] == expected


@pytest.mark.parametrize("seconds", [600, 3600, 14400])
def test_false_alarms_do_not_accumulate(seconds):
    generator = np.random.default_rng(0)
    false_label_count = 0
    for _ in range(10):
        turns = [
            (turn[0], 3, "anger", generator.uniform(0.4, 0.9)) if generator.random() < 0.03 else turn
            for turn in create_calm_turns(seconds)
        ]
        false_label_count += "anger" in merge_turns(turns)["labels"]
    assert false_label_count <= 1


@pytest.mark.parametrize(("count", "seconds"), [(1, 0), (1, 0.3), (1, 20), (40, 1)])
def test_label_of_every_utterance_is_kept(count, seconds):
    assert merge_turns([(index, seconds, "joy", 0.1) for index in range(count)])["labels"] == ["joy"]


def test_single_label_group_gets_its_longest_label():
    turns = [(None, 1 + 0.1 * (label == "joy"), label, 0.4) for label in LABELS * 5]
    assert merge_turns(turns)["labels"] == []
    assert merge_turns(turns, groups={"label": LABELS})["labels"] == ["joy"]


def test_neutral_is_dropped_only_for_a_label_of_its_family():
    turns = [(None, 10, "neutral", 0.9), (None, 10, "question", 0.9)]
    assert merge_turns(turns)["labels"] == ["question"]
    assert merge_turns(turns, families={"emotion": LABELS[:3]})["labels"] == ["neutral", "question"]
