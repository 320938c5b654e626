"""Scores data in which `neutral` is a sentiment with a model in which it is an emotion, such as the starter."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..model.labels import NEUTRAL_LABEL

SENTIMENT_FAMILY = "sentiment"


def find_polar_sentiments(label_families: Mapping[str, Sequence[str]], data_labels: Collection[str]) -> list[str]:
    """Return the sentiments whose absence the data's `neutral` means, or none if it means what the model's does.

    The meanings differ if the data has sentiments, and no other label of the family of the model's `neutral`.
    """
    neutral_family = next((members for members in label_families.values() if NEUTRAL_LABEL in members), ())
    if {label for label in neutral_family if label in data_labels} != {NEUTRAL_LABEL}:
        return []
    sentiments = label_families.get(SENTIMENT_FAMILY, ())
    return [label for label in sentiments if label in data_labels and label not in neutral_family]


def predict_neutral_sentiment(
    sets: np.ndarray, probabilities: np.ndarray, sentiment_ids: list[int], is_group: bool
) -> None:
    """Make the last of `sentiment_ids` the absence of the others, in place in the `[rows, labels]` arrays.

    With `is_group`, the probabilities are conditioned on exactly one of those labels being true.
    """
    *polar_ids, neutral_id = sentiment_ids
    sets[:, neutral_id] = ~sets[:, polar_ids].any(1)
    polar_probabilities = probabilities[:, polar_ids]
    if is_group:
        odds = np.pad(polar_probabilities / (1 - polar_probabilities).clip(1e-7), [(0, 0), (0, 1)], constant_values=1)
        probabilities[:, sentiment_ids] = odds / odds.sum(1, keepdims=True)
    else:
        probabilities[:, neutral_id] = (1 - polar_probabilities).prod(1)
