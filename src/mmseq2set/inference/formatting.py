"""Formats predictions as text for the terminal."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..utils.formatting import format_speaker, replace_control_characters
from .rows import Prediction

if TYPE_CHECKING:
    from .explanations import Explanation, WordChange

MIN_PROBABILITY_CHANGE = 0.02  # A word with a smaller effect is not listed.
MAX_LISTED_ITEMS = 4
MAX_LABEL_COLUMN_WIDTH = 36


def format_prediction(prediction: Prediction, *, detailed: bool = True) -> str:
    """Format a prediction for the terminal.

    Args:
        prediction: One prediction of the pipeline.
        detailed: Whether to add the timeline, or the confidence, alternatives and explanations, on further lines.

    Returns:
        Text without control characters. The first line has the labels, the transcript and the notes.
    """
    timeline = prediction.get("timeline")
    summary = _format_predicted_labels(prediction)
    if prediction.get("transcript") and not timeline:
        summary += f'  (transcribed: "{prediction["transcript"]}")'
    if prediction.get("out_of_fold"):
        summary += "  (out of fold)"
    summary += "".join(f"  ({note})" for note in prediction.get("notes", []))
    lines = [summary]
    if detailed:
        lines += (
            f"{format_speaker(speaker['speaker'])}: {', '.join(speaker['labels']) or 'no label'}"
            for speaker in prediction.get("speakers", [])
        )
        lines += _format_timeline(timeline) if timeline else _format_details(prediction)
    return "\n  ".join(map(replace_control_characters, lines))


def sort_labels(prediction: Prediction, labels: Iterable[str] | None = None) -> list[str]:
    """Return `labels`, by default the predicted ones, in descending order of probability."""
    return sorted(
        prediction["labels"] if labels is None else labels, key=lambda label: -prediction["probabilities"][label]
    )


def get_supporting_words(explanation: "Explanation") -> list["WordChange"]:
    """Return the words whose removal lowers the label's probability, largest change first."""
    words = [word for word in explanation.get("words", []) if word["change"] <= -MIN_PROBABILITY_CHANGE]
    return sorted(words, key=lambda word: word["change"])


def format_timestamp(seconds: float) -> str:
    """Return `seconds` as minutes, seconds and tenths, such as `1:02.5`."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def _format_labels(prediction: Prediction, labels: Iterable[str]) -> str:
    return ", ".join(f"{label} {prediction['probabilities'][label]:.2f}" for label in labels)


def _format_predicted_labels(prediction: Prediction) -> str:
    """Return the predicted labels, with ` | ` between those of different families."""
    families = list(prediction.get("families", {}).values())
    other_labels = [label for label in prediction["labels"] if not any(label in family for family in families)]
    groups = [_format_labels(prediction, sort_labels(prediction, labels)) for labels in (*families, other_labels)]
    return " | ".join(filter(None, groups)) or "no label"


def _format_timeline(utterances: list[Prediction]) -> Iterator[str]:
    label_texts = [_format_predicted_labels(utterance) for utterance in utterances]
    label_width = min(MAX_LABEL_COLUMN_WIDTH, max(map(len, label_texts)))
    speaker_names = [format_speaker(utterance.get("speaker", "")) for utterance in utterances]
    speaker_width = max(map(len, speaker_names))
    for utterance, speaker_name, label_text in zip(utterances, speaker_names, label_texts, strict=True):
        speaker = f"  {speaker_name:{speaker_width}}" if speaker_width else ""
        start = format_timestamp(utterance["start"])
        yield f"{start:>7}{speaker}  {label_text:{label_width}}  {utterance['transcript']}".rstrip()
        yield from (f"{'':9}{line}" for line in _format_explanations(utterance))


def _format_details(prediction: Prediction) -> Iterator[str]:
    if not any(prediction["probabilities"].values()):  # The row has no input.
        return
    yield f"confidence: {prediction['confidence']:.2f}"
    if "words" in prediction:
        yield f"the words alone: {_format_predicted_labels(prediction['words'])}"
        yield f"the voice alone: {_format_predicted_labels(prediction['voice'])}"
    other_labels = [label for label in prediction["probabilities"] if label not in prediction["labels"]]
    if other_labels:
        yield f"next labels: {_format_labels(prediction, sort_labels(prediction, other_labels)[:MAX_LISTED_ITEMS])}"
    if prediction["top_sets"]:
        yield "likeliest sets: " + ", ".join(
            f"{' + '.join(label_set['labels']) or 'no label'} {label_set['probability']:.2f}"
            for label_set in prediction["top_sets"]
        )
    for sentence in prediction.get("sentences", []):
        yield f"characters {sentence['start']} to {sentence['end']}: {_format_predicted_labels(sentence)}"
    yield from _format_explanations(prediction)


def _format_explanations(prediction: Prediction) -> Iterator[str]:
    for label, explanation in prediction.get("explanations", {}).items():
        probability = prediction["probabilities"][label]
        words = get_supporting_words(explanation)[:MAX_LISTED_ITEMS]
        changes = [(f'"{word["word"]}"', word["change"]) for word in words]
        changes += [(f"the {name}", change) for name, change in explanation["change_without"].items()]
        ablations = ", ".join(f"{max(0, probability + change):.2f} without {name}" for name, change in changes)
        yield f"{label} is {probability:.2f}, and {ablations}"
        for name, steps in explanation["steps"].items():
            weights = steps["weights"]
            has_word_changes = name == "text" and "words" in explanation
            if len(weights) > 1 and not has_word_changes:
                top_indices = np.argsort(weights)[::-1][:MAX_LISTED_ITEMS]
                top_steps = ", ".join(f"{steps['names'][index]} {weights[index]:.0%}" for index in top_indices)
                yield f"  in the {name} it attends to {top_steps}"
