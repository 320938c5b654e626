"""Merges the predictions of a recording's utterances into those of its speakers and of the recording.

A model errs on some fraction of utterances, so a long recording has every label somewhere. A speaker therefore gets a
label only if a run of their consecutive utterances has enough evidence for it. This is a scan statistic: the best score
that chance produces grows with the logarithm of the duration, and so does the score that is required.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from ..data.context import CONVERSATION_MODALITIES
from ..model.configuration_mms2s import MMS2SConfig
from ..model.labels import find_neutral_label
from .rows import Prediction
from .utterances import Utterance

# Scores are in seconds of speech.
BACKGROUND_RATE = 0.25  # the cost of each second, so that a run gains only where more of its speech has the label
MAX_CONFIDENCE_BONUS = 6  # for an utterance whose label has the probability 1; there is none at 0.5
REQUIRED_SCORE_SCALE = 5
REQUIRED_SCORE_SECONDS = 30
MIN_UTTERANCE_SECONDS = 0.1  # a transcript's cue can have no duration
INTENTION_FAMILY = "intention"
MIN_STATED_INTENTION_PROBABILITY = 0.8  # an intention, such as a cancellation, need only be stated once


def merge_predictions(
    predictions: Sequence[Prediction],
    utterances: Sequence[Utterance],
    other_inputs_prediction: Prediction,
    config: MMS2SConfig,
    top_k: int,
) -> Prediction:
    """Merge the predictions of a row's utterances with the prediction of its other inputs, such as a text.

    Args:
        predictions: One for each utterance.
        utterances: At least one, in order of time.
        other_inputs_prediction: That of the row without its recording. All its labels are kept.
        config: The model's configuration.
        top_k: The number of label sets in `top_sets`.

    Returns:
        The recording's prediction. Set probabilities and the confidence are means over the spoken time.
    """
    has_other_inputs = bool(set(other_inputs_prediction["modalities"]) - set(CONVERSATION_MODALITIES))
    segments = [*predictions, other_inputs_prediction] if has_other_inputs else predictions
    merged = {"id": predictions[0]["id"]} | merge_labels(predictions, utterances, config)
    speakers = merged.pop("speakers", None)
    if has_other_inputs:
        labels = {*merged["labels"], *other_inputs_prediction["labels"]}
        merged["labels"] = [label for label in merged["probabilities"] if label in labels]
        for label, probability in other_inputs_prediction["probabilities"].items():
            merged["probabilities"][label] = max(merged["probabilities"][label], probability)
        merged |= _build_families_field(merged["labels"], predictions[0], config)

    durations = _get_durations(utterances)
    weights = (durations / durations.sum()).tolist()
    set_probabilities: Counter[tuple[str, ...]] = Counter()
    for prediction, weight in zip(predictions, weights, strict=True):
        for label_set in prediction["top_sets"]:
            set_probabilities[tuple(label_set["labels"])] += weight * label_set["probability"]
    merged |= {
        "confidence": float(np.average([prediction["confidence"] for prediction in predictions], weights=weights)),
        "top_sets": [
            {"labels": list(labels), "probability": probability}
            for labels, probability in set_probabilities.most_common(top_k)
        ],
        "coverage": min(segment["coverage"] for segment in segments),
        "modalities": list(dict.fromkeys(name for segment in segments for name in segment["modalities"])),
    }
    for field in ("words", "voice"):
        has_field = [field in prediction for prediction in predictions]
        if any(has_field):
            field_predictions = [prediction[field] for prediction in compress(predictions, has_field)]
            merged[field] = merge_labels(field_predictions, list(compress(utterances, has_field)), config)
    if speakers:
        merged["speakers"] = speakers
    if has_other_inputs and "notes" in other_inputs_prediction:
        merged["notes"] = other_inputs_prediction["notes"]
    if "skipped" in other_inputs_prediction:
        merged["skipped"] = other_inputs_prediction["skipped"]
    if "explanations" in segments[0]:
        merged["explanations"] = {}
        for label in merged["labels"]:
            peak_segment = max(segments, key=lambda segment: segment["probabilities"][label])
            if label in peak_segment["explanations"]:
                merged["explanations"][label] = peak_segment["explanations"][label]
    return merged


def merge_labels(predictions: Sequence[Prediction], utterances: Sequence[Utterance], config: MMS2SConfig) -> Prediction:
    """Return the labels that any speaker of a recording sustains, or all of them together.

    Args:
        predictions: The `labels` and `probabilities` of each utterance.
        utterances: At least one, in order of time. Those without a `speaker` count as one speaker's.
        config: The model's configuration.

    Returns:
        `labels`, and `probabilities`, which are the maximum for those labels and the mean over the spoken time for the
        others. If any speaker is known, `speakers` has each one's `speaker`, `seconds` and `labels`.
    """
    labels = list(predictions[0]["probabilities"])
    probabilities = np.array([[prediction["probabilities"][label] for label in labels] for prediction in predictions])
    multi_hot = np.array([[label in prediction["labels"] for label in labels] for prediction in predictions])
    durations = _get_durations(utterances)
    label_seconds = multi_hot * durations[:, None]
    confidence_bonuses = multi_hot * MAX_CONFIDENCE_BONUS * (2 * probabilities - 1).clip(0) ** 2
    scores = label_seconds + confidence_bonuses - BACKGROUND_RATE * durations[:, None]
    required_score = REQUIRED_SCORE_SCALE * math.log1p(durations.sum() / REQUIRED_SCORE_SECONDS)
    is_intention = np.isin(labels, config.label_families.get(INTENTION_FAMILY, []))
    is_stated = multi_hot & is_intention & (probabilities >= MIN_STATED_INTENTION_PROBABILITY)

    def get_labels(is_sustained: np.ndarray, seconds: np.ndarray) -> list[str]:
        seconds_by_label = dict(zip(labels, seconds.tolist(), strict=True))
        return _apply_label_constraints(set(compress(labels, is_sustained)), seconds_by_label, config)

    indices_by_speaker = defaultdict(list)
    for index, utterance in enumerate(utterances):
        indices_by_speaker[utterance.speaker].append(index)
    speakers = []
    is_sustained_by_any = compute_best_run_scores(scores) >= required_score  # all speakers together
    for speaker, indices in indices_by_speaker.items():
        is_sustained = (compute_best_run_scores(scores[indices]) >= required_score) | is_stated[indices].any(0)
        is_sustained_by_any |= is_sustained
        if speaker:
            speaker_labels = get_labels(is_sustained, label_seconds[indices].sum(0))
            seconds = round(sum(utterances[index].duration for index in indices), 3)
            speakers.append({"speaker": speaker, "seconds": seconds, "labels": speaker_labels})

    merged_labels = get_labels(is_sustained_by_any, label_seconds.sum(0))
    mean_probabilities = np.average(probabilities, axis=0, weights=durations)
    merged_probabilities = np.where(np.isin(labels, merged_labels), probabilities.max(0), mean_probabilities)
    merged = {"labels": merged_labels, "probabilities": dict(zip(labels, merged_probabilities.tolist(), strict=True))}
    merged |= _build_families_field(merged_labels, predictions[0], config)
    return merged | ({"speakers": speakers} if speakers else {})


def compute_best_run_scores(scores: np.ndarray) -> np.ndarray:
    """Return the largest sum of consecutive rows for each column of `scores`, which is 0 for the empty run."""
    prefix_sums = np.pad(scores.cumsum(0), ((1, 0), (0, 0)))
    return (prefix_sums - np.minimum.accumulate(prefix_sums)).max(0)


def _build_families_field(labels: Sequence[str], template: Prediction, config: MMS2SConfig) -> Prediction:
    """Return `labels` grouped under `families` by the families that `template` has, if it has any."""
    families = {
        family: [label for label in labels if label in config.label_families[family]]
        for family in template.get("families", ())
    }
    return {"families": families} if families else {}


def _get_durations(utterances: Sequence[Utterance]) -> np.ndarray:
    return np.array([max(utterance.duration, MIN_UTTERANCE_SECONDS) for utterance in utterances])


def _apply_label_constraints(labels: set[str], seconds_by_label: Mapping[str, float], config: MMS2SConfig) -> list[str]:
    """Return `labels` in the model's order, with one for each single-label group, and `neutral` only if it is alone."""
    for group in config.label_groups.values():
        candidates = [label for label in group if label in seconds_by_label]
        if candidates and labels.isdisjoint(candidates):
            labels.add(max(candidates, key=seconds_by_label.__getitem__))
    families = [*config.label_groups.values(), *config.label_families.values()]
    neutral_label = find_neutral_label(seconds_by_label)
    alternatives = next((family for family in families if neutral_label in family), seconds_by_label)
    if neutral_label and len(labels.intersection(alternatives)) > 1:
        labels.discard(neutral_label)
    return [label for label in seconds_by_label if label in labels]
