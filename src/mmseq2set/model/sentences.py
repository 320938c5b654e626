"""Reads a long text sentence by sentence, for a model that was trained on short texts.

Lengths are in UTF-8 bytes, which are closer to proportional to tokens across scripts than characters or words are.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from .configuration_mms2s import MMS2SConfig
from .decision_rules import DecisionRule
from .head import apply_decision_rule
from .labels import build_label_fields, find_neutral_label, get_label_space

MAX_SHORT_TEXT_BYTES = 200  # also the longest sentence that is not subdivided
MAX_PASSAGE_BYTES = 400
CONTEXT_WEIGHT = 0.3  # of a passage's log-odds in those of its sentences
SENTENCE_COUNT_WEIGHT = 0.3  # of log(sentence count), which is subtracted from the log-odds of the clearest sentence

_ABBREVIATIONS = ("Mr", "Mrs", "Ms", "Dr", "Prof", "St", "No", "Nr", "Sr", "Sra", "vs", "e.g", "i.e", "z.B", "[A-HJ-Z]")
_NOT_ABBREVIATION = "".join(rf"(?<!\b{abbreviation}\.)" for abbreviation in _ABBREVIATIONS)
# A terminator keeps the quotation marks and emoji that follow it.
_SENTENCE_END = re.compile(
    rf"(?:[.!?\u2026\u061f\u0964]{_NOT_ABBREVIATION}[\"')\]\u201d\u2019\u00bb]{{0,3}}(?=\s)|[\u3002\uff01\uff1f]+|\n)"
    r"(?:[^\S\n]{0,3}[\u2600-\u27bf\U0001f000-\U0001faff\ufe0f\u200d]){0,20}"
)
_CLAUSE_END = re.compile(r"[,;:](?=\s)|[\u3001\uff0c\uff1b\u060c]")
_WORD_END = re.compile(r"\s")

type Span = tuple[int, int]


class LongText(NamedTuple):
    """The result of reading one text by sentences."""

    spans: list[Span]  # each sentence's start and end, in characters
    sentence_probabilities: np.ndarray  # [sentences, labels]
    probabilities: np.ndarray  # [labels], of the whole text

    def build_sentence_fields(
        self, rule: DecisionRule, config: MMS2SConfig, family: str | None = None
    ) -> list[dict[str, Any]]:
        """Return the `sentences` of a prediction, with the labels of `family` or else all."""
        sets = apply_decision_rule(torch.from_numpy(self.sentence_probabilities), rule, config).numpy()
        label_fields = build_label_fields(sets, self.sentence_probabilities, config, family)
        return [
            {"start": start, "end": end, **fields}
            for (start, end), fields in zip(self.spans, label_fields, strict=True)
        ]


def _count_bytes(text: str) -> int:
    return len(text.encode("utf-8", "replace"))


def split_sentences(text: str) -> list[Span]:
    """Return the spans of the sentences of `text`, without surrounding whitespace. Long sentences are subdivided."""
    boundaries = [0, *(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]
    return [span for start, end in pairwise(boundaries) for span in _subdivide_span(text, start, end)]


def _subdivide_span(text: str, start: int, end: int) -> Iterator[Span]:
    """Halve a span until its parts are short: at a clause near its middle, else at a word, else anywhere."""
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    part = part.strip()
    end = start + len(part)
    if _count_bytes(part) <= MAX_SHORT_TEXT_BYTES:
        if part:
            yield start, end
        return
    middle = (start + end) // 2
    margin = len(part) // 4
    for pattern in (_CLAUSE_END, _WORD_END):
        positions = [match.end() for match in pattern.finditer(text, start + margin, end - margin)]
        if positions:
            middle = positions[np.abs(np.array(positions) - middle).argmin()]
            break
    yield from _subdivide_span(text, start, middle)
    yield from _subdivide_span(text, middle, end)


def _group_into_passages(sentences: Sequence[str]) -> np.ndarray:
    """Return each sentence's passage index. Passages are runs of sentences of about equal length."""
    lengths = np.array([_count_bytes(sentence) for sentence in sentences])
    passage_count = math.ceil(lengths.sum() / MAX_PASSAGE_BYTES)
    midpoints = lengths.cumsum() - lengths / 2
    return np.unique((midpoints / lengths.sum() * passage_count).astype(int), return_inverse=True)[1]


def read_long_texts(
    texts: Sequence[object],
    probabilities: np.ndarray,
    config: MMS2SConfig,
    predict: Callable[[list[str]], np.ndarray],
) -> Mapping[int, LongText]:
    """Predict each sentence of the long texts, alone and within its passage.

    Args:
        texts: Each row's text. Anything but a string is no text.
        probabilities: The `[rows, labels]` probabilities of the whole rows.
        config: The model's config. Without its `split_sentences`, no text is long.
        predict: Returns the `[texts, labels]` probabilities of short texts. It is called at most once.

    Returns:
        The result for each long text, by row index.
    """
    indices_by_text: dict[str, int] = {}
    plans = {}
    for row_index, text in enumerate(texts if config.split_sentences else ()):
        if not isinstance(text, str) or _count_bytes(text.strip()) <= MAX_SHORT_TEXT_BYTES:
            continue
        spans = split_sentences(text)
        sentences = [text[start:end] for start, end in spans]
        passage_indices = _group_into_passages(sentences)
        passage_starts = np.searchsorted(passage_indices, range(passage_indices[-1] + 2))
        passages = [text[spans[first][0] : spans[stop - 1][1]] for first, stop in pairwise(passage_starts)]
        parts = sentences + passages if len(passages) > 1 else sentences  # the whole row is its only passage
        part_indices = [indices_by_text.setdefault(part, len(indices_by_text)) for part in parts]
        plans[row_index] = (spans, part_indices, passage_indices)
    if not plans:
        return {}

    part_probabilities = predict(list(indices_by_text))
    # `neutral` is negated, since its absence from one sentence is what counts for the text.
    signs = np.where(np.array(config.labels) == find_neutral_label(config.labels), -1, 1).astype(np.float32)
    results = {}
    for row_index, (spans, part_indices, passage_indices) in plans.items():
        row_logits = _compute_logits(probabilities[row_index])
        sentence_logits, passage_logits = np.split(_compute_logits(part_probabilities[part_indices]), [len(spans)])
        context_logits = passage_logits[passage_indices] if len(passage_logits) else row_logits
        sentence_logits += CONTEXT_WEIGHT * (context_logits - sentence_logits)
        clearest_logits = (sentence_logits * signs).max(0) - SENTENCE_COUNT_WEIGHT * math.log(len(spans))
        text_logits = np.maximum(clearest_logits, row_logits * signs) * signs
        sentence_probabilities = _compute_marginals(sentence_logits, config)
        results[row_index] = LongText(spans, sentence_probabilities, _compute_marginals(text_logits, config))
    return results


def _compute_logits(probabilities: np.ndarray) -> np.ndarray:
    return torch.from_numpy(probabilities).logit(1e-6).numpy()


def _compute_marginals(log_odds: np.ndarray, config: MMS2SConfig) -> np.ndarray:
    """Return the sigmoid of `[..., labels]` log-odds, normalized within each single-label group."""
    label_space = get_label_space(config)
    marginals = torch.from_numpy(log_odds).sigmoid()
    group_sums = label_space.expand_groups(label_space.sum_by_group(marginals))
    return marginals.where(label_space.multi_label_mask, marginals / group_sums).numpy()
