"""Explains predictions by ablation of words and modalities, and by the decoder's attention weights."""

import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np
import regex
import torch

from ..features.dataset import EncodedDataset
from ..features.extraction import encode_rows
from ..features.runner import Predictions, iterate_batches, predict_dataset
from ..model.fusion import TransformerFusion
from ..model.modeling_mms2s import MMS2SModel
from ..model.set_decoders import Decoder
from ..model.text_encoder import ContextIndex, TextEncoder
from .revision import list_texts, revise_long_texts
from .rows import Row

# The model runs once for each ablated span, so a long text is ablated in runs of words.
MAX_ABLATIONS = 64
MIN_ABLATIONS = 4
MAX_ABLATED_CHARACTERS = 200_000  # In all the ablated copies of one text.

_UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTERS = rf"[\w--{_UNSPACED_SCRIPT}]+"
_WORD_PATTERN = regex.compile(
    rf"(?={_UNSPACED_SCRIPT}|\p{{So}})\X|{_LETTERS}(?:['\u2019-]{_LETTERS})*|[!?]+|[:;]-?[()DP](?!\w)", regex.VERSION1
)


class WordChange(TypedDict):
    """The change in a label's probability when `text[start:end]` is removed."""

    word: str
    start: int
    end: int
    change: float


class StepWeights(TypedDict):
    """The attention weights of a modality's words, time ranges, images, neighbours or numbered steps."""

    names: list[str]
    weights: list[float]


class Explanation(TypedDict):
    """The explanation of one label. Each dict is keyed by modality name."""

    modality_attention: dict[str, float] | None
    change_without: dict[str, float]
    steps: dict[str, StepWeights]
    words: NotRequired[list[WordChange]]


# For each row, the explanations by label id.
ExplanationsById = list[dict[int, Explanation]]


def explain_predictions(
    model: MMS2SModel, rows: Sequence[Row], dataset: EncodedDataset, predictions: Predictions
) -> list[dict[str, Explanation]]:
    """Explain each predicted label, or the most probable label of a row whose predicted set is empty.

    Args:
        model: The model.
        rows: The raw rows.
        dataset: Their encoding.
        predictions: The model's predictions for them.

    Returns:
        For each row, the explanations by label. A row without input has none.
    """
    explanations: ExplanationsById = []
    for multi_hot, probabilities, lengths in zip(
        predictions.sets, predictions.probabilities, dataset.lengths, strict=True
    ):
        label_ids = np.flatnonzero(multi_hot).tolist() or [int(probabilities.argmax())]
        explanations.append(
            {
                label_id: {"modality_attention": None, "change_without": {}, "steps": {}}
                for label_id in (label_ids if lengths.any() else [])
            }
        )
    _add_modality_changes(explanations, model, rows, dataset, predictions)
    if model.config.has_raw_modality("text"):
        _add_word_changes(explanations, model, rows, dataset, predictions)
    # After any other fusion, the positions that the decoder attends to are not the input's own steps.
    if isinstance(model.head, Decoder) and isinstance(model.fusion, TransformerFusion):
        _add_attention_weights(explanations, model, model.head, rows, dataset, predictions)
    labels = model.config.labels
    return [{labels[label_id]: explanation for label_id, explanation in by_id.items()} for by_id in explanations]


def find_word_spans(text: str) -> list[tuple[int, int]]:
    """Return the `(start, end)` of each word, emoji, emoticon and run of `!` or `?`.

    In a script without spaces, each character is a word. A long text gives runs of words, to bound the work.
    """
    spans = [match.span() for match in _WORD_PATTERN.finditer(text)]
    if not spans:
        return []
    span_count = max(MIN_ABLATIONS, min(MAX_ABLATIONS, MAX_ABLATED_CHARACTERS // len(text)))
    run_length = math.ceil(len(spans) / span_count)
    runs = (spans[start : start + run_length] for start in range(0, len(spans), run_length))
    return [(run[0][0], run[-1][1]) for run in runs]


def _add_modality_changes(
    explanations: ExplanationsById,
    model: MMS2SModel,
    rows: Sequence[Row],
    dataset: EncodedDataset,
    predictions: Predictions,
) -> None:
    for name, lengths in zip(dataset.columns, dataset.lengths.T, strict=True):
        row_indices = np.flatnonzero(lengths)
        ablated = predict_dataset(model, dataset, row_indices=row_indices, dropped_modalities=[name])
        if name != "text":
            revise_long_texts(model, list_texts([rows[row_index] for row_index in row_indices.tolist()]), ablated)
        changes = ablated.probabilities - predictions.probabilities[row_indices]
        for row_index, row_changes in zip(row_indices, changes.tolist(), strict=True):
            for label_id, explanation in explanations[row_index].items():
                explanation["change_without"][name] = row_changes[label_id]


def _add_word_changes(
    explanations: ExplanationsById,
    model: MMS2SModel,
    rows: Sequence[Row],
    dataset: EncodedDataset,
    predictions: Predictions,
) -> None:
    for row_index, row in enumerate(rows):
        text = row.get("text")
        if not (explanations[row_index] and isinstance(text, str)):
            continue
        spans = find_word_spans(text)
        ablated_rows = [{"text": (text[:start] + text[end:]).replace("  ", " ").strip()} for start, end in spans]
        text_column = encode_rows(model, ablated_rows).columns["text"]
        ablated_dataset = dataset.select_rows(np.full(len(spans), row_index)).replace_column("text", text_column)
        ablated = predict_dataset(model, ablated_dataset)
        revise_long_texts(model, list_texts([row | ablated_row for ablated_row in ablated_rows]), ablated)
        changes = ablated.probabilities - predictions.probabilities[row_index]
        for label_id, explanation in explanations[row_index].items():
            explanation["words"] = [
                {"word": text[start:end], "start": start, "end": end, "change": change}
                for (start, end), change in zip(spans, changes[:, label_id].tolist(), strict=True)
            ]


@torch.no_grad()
def _add_attention_weights(
    explanations: ExplanationsById,
    model: MMS2SModel,
    decoder: Decoder,
    rows: Sequence[Row],
    dataset: EncodedDataset,
    predictions: Predictions,
) -> None:
    """Add the attention of the decoder step that would emit each label after the row's other predicted labels."""
    for row_indices, inputs in iterate_batches(model, dataset):
        query_count = max(1, *(len(explanations[row_index]) for row_index in row_indices))
        other_labels = np.repeat(predictions.sets[row_indices, None], query_count, axis=1)  # [rows, queries, labels]
        for batch_index, row_index in enumerate(row_indices):
            label_ids = list(explanations[row_index])
            other_labels[batch_index, range(len(label_ids)), label_ids] = False
        encoder_output = model.encode(**inputs)
        modality_weights, position_weights = decoder.compute_attention_weights(
            encoder_output, torch.from_numpy(other_labels).to(model.device)
        )
        modality_weights = modality_weights.float().cpu()
        for modality_index, (name, (_, mask)) in enumerate(encoder_output.states.items()):
            weights = position_weights[modality_index].float().cpu().numpy()  # [rows, queries, positions]
            for batch_index, (row_index, step_count) in enumerate(zip(row_indices, mask.sum(1).tolist(), strict=True)):
                if not step_count:
                    continue
                group_names, group_ids = _group_steps(model, name, rows[row_index][name], step_count)
                for query_index, explanation in enumerate(explanations[row_index].values()):
                    group_weights = np.bincount(group_ids, weights[batch_index, query_index, :step_count])
                    explanation["steps"][name] = {"names": group_names, "weights": group_weights.tolist()}
                    if model.config.fusion == "attention":
                        weight = float(modality_weights[batch_index, query_index, modality_index])
                        explanation["modality_attention"] = (explanation["modality_attention"] or {}) | {name: weight}


def _group_steps(model: MMS2SModel, name: str, value: object, step_count: int) -> tuple[list[str], np.ndarray]:
    """Return the names of a value's words, time ranges, neighbours or steps, and each step's index into the names."""
    modality = model.config.get_modality(name)
    step_indices = np.arange(step_count)
    if modality.encoder is None:
        return list(map(str, step_indices)), step_indices
    if modality.kind == "context":
        context = ContextIndex.from_values([value])
        return [context.texts[text_index] for text_index in context.text_indices[0]], step_indices
    encoder = model.encoders[name]
    if isinstance(encoder, TextEncoder) and modality.encoder.pooling == "none":
        return encoder.group_tokens_by_word(str(value))
    return encoder.get_step_names(value, step_count), step_indices
