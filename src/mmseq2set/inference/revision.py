"""Revises the arrays of `predict_dataset`: for long texts, for one family of labels, and with other probabilities."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
import torch

from ..features.extraction import encode_rows
from ..features.runner import Predictions, predict_dataset
from ..model.configuration_mms2s import MMS2SConfig
from ..model.decision_rules import DecisionRule, compute_confidence
from ..model.head import apply_decision_rule, find_independent_sets
from ..model.labels import get_family_mask, get_label_space
from ..model.modeling_mms2s import MMS2SModel
from ..model.sentences import LongText, read_long_texts
from .rows import PREPARED_KEY, Row


def list_texts(rows: Sequence[Row]) -> list[object]:
    """Return each row's text for `revise_long_texts`. Prepared rows have none, since `evaluate` reads them whole."""
    return [None if PREPARED_KEY in row else row.get("text") for row in rows]


def revise_long_texts(
    model: MMS2SModel,
    texts: Sequence[object],
    predictions: Predictions,
    rule: DecisionRule | None = None,
    top_k: int = 0,
) -> Mapping[int, LongText]:
    """Read the long texts by sentences, if the model has `split_sentences`, and update their rows of `predictions`.

    Args:
        model: The model.
        texts: The text of each row of `predictions`.
        predictions: The predictions of the whole rows.
        rule: The decision rule. The default is the model's.
        top_k: The number of most probable sets to list.

    Returns:
        The sentences of each long text, by row index.
    """

    def predict_texts(short_texts: list[str]) -> np.ndarray:
        return predict_dataset(model, encode_rows(model, [{"text": text} for text in short_texts])).probabilities

    long_texts = read_long_texts(texts, predictions.probabilities, model.config, predict_texts)
    if long_texts:
        probabilities = np.stack([long_text.probabilities for long_text in long_texts.values()])
        rule = rule or model.config.get_decision_rule()
        replace_probabilities(predictions, list(long_texts), probabilities, rule, model.config, top_k)
    return long_texts


def replace_probabilities(
    predictions: Predictions,
    row_indices: list[int],
    probabilities: np.ndarray,
    rule: DecisionRule,
    config: MMS2SConfig,
    top_k: int = 0,
) -> None:
    """Give the rows `row_indices` new `[rows, labels]` probabilities, and the sets that follow from them."""
    marginals = torch.from_numpy(probabilities)
    sets = apply_decision_rule(marginals, rule, config, torch.from_numpy(predictions.modality_mask[row_indices]))
    predictions.probabilities[row_indices] = probabilities
    predictions.sets[row_indices] = sets.numpy()
    predictions.confidence[row_indices] = compute_confidence(sets, marginals).numpy()
    predictions.top_sets[row_indices] = _list_top_sets(probabilities, config, top_k)


def select_family(predictions: Predictions, family: str, config: MMS2SConfig, top_k: int) -> None:
    """Remove the labels outside `family` from `predictions`. Their probabilities become 0."""
    label_mask = get_family_mask(config, family)
    predictions.probabilities[:, ~label_mask] = 0
    predictions.sets[:, ~label_mask] = False
    confidence = compute_confidence(torch.from_numpy(predictions.sets), torch.from_numpy(predictions.probabilities))
    predictions.confidence = confidence.numpy()
    predictions.top_sets = _list_top_sets(predictions.probabilities, config, top_k, family)


def _list_top_sets(probabilities: np.ndarray, config: MMS2SConfig, top_k: int, family: str | None = None) -> np.ndarray:
    """Return `Predictions.top_sets` for the labels of `family`, or all, taking labels and groups as independent."""
    if not top_k:
        return np.fromiter(([] for _ in probabilities), object)
    label_mask = get_family_mask(config, family)
    labels = list(compress(config.labels, label_mask))
    label_space = get_label_space(config).select_labels(torch.from_numpy(label_mask))
    marginals = torch.from_numpy(probabilities[:, label_mask]).clamp(1e-7, 1 - 1e-7)
    distribution = find_independent_sets(label_space.convert_to_logits(marginals), label_space, top_k)
    top_sets = (
        [(list(compress(labels, multi_hot)), value) for multi_hot, value in zip(sets, values, strict=True) if value > 0]
        for sets, values in zip(distribution.sets.tolist(), distribution.probabilities.tolist(), strict=True)
    )
    return np.fromiter(top_sets, object)
