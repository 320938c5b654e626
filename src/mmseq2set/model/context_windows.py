"""Context inside the text encoder: a window of a conversation is encoded once, and each row reads its own tokens.

A row holds its own text and speaker, and the turns before and after it. Its window is computed from that row alone,
so its features do not depend on the batch. Rows whose windows are equal share one pass of the encoder. In a model that
reads only the past, a turn attends to no later turn, so a window also serves the rows whose windows are its prefixes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from .encoders import EncoderRegistry
from .errors import RowError, remap_row_errors
from .layers import to_device
from .padding import MaskedTensor, RowArray
from .text_encoder import TextEncoder

TEXT = "text"
CONTEXT = "context"
SPEAKER = "speaker"
CONTEXT_WINDOW = "context_window"
MARGIN_DIVISOR = 8  # consecutive windows overlap, so that a turn has this fraction of a window on each side


class Windows(NamedTuple):
    """The encoder's input for each row."""

    input_ids: Tensor  # [rows, length]
    mask: Tensor  # [rows, length], left-aligned
    offsets: Tensor  # [rows, 1]: the number of tokens between the special tokens at the start and the row's text


def get_context_values(rows: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Return each row's `context_window`, or else its `context`."""
    return [row.get(CONTEXT_WINDOW) or row.get(CONTEXT) for row in rows]


def tokenize_conversation(encoders: EncoderRegistry, name: str, values: Sequence[Any]) -> list[RowArray]:
    """Return each row's tokens of the modality `name`, which is `CONTEXT` or `SPEAKER`, or None where it is absent."""
    encoder = cast(TextEncoder, encoders[name])
    if name == SPEAKER:
        return _tokenize_speakers(encoder, values)
    return _tokenize_context(encoder, values, SPEAKER in encoders.modalities)


def _tokenize_speakers(encoder: TextEncoder, values: Sequence[Any]) -> list[RowArray]:
    """Return, for each name or list of one name, a list with the tokens that precede that speaker's text, or None."""
    names = [next(iter(_to_texts(value, row_index, SPEAKER)), None) for row_index, value in enumerate(values)]
    tokens = _tokenize_distinct(encoder, [[_format_speaker(name)] for name in names], keep_suffix=False)
    return [[tokens[_format_speaker(name)]] if _format_speaker(name) else None for name in names]


def _tokenize_context(encoder: TextEncoder, values: Sequence[Any], has_speakers: bool) -> list[RowArray]:
    """Return, for each row, a list with the tokens before its own turn and those after it, or None.

    Args:
        encoder: The text's encoder.
        values: For each row, a list of the preceding texts, or a dict with the `texts` and `speakers` of the other
            turns and the `index` at which the row belongs among them.
        has_speakers: Whether the model reads speakers' names.

    Raises:
        RowError: If a value has neither form.
    """
    contexts = [_parse_context(value, row_index) for row_index, value in enumerate(values)]
    text_tokens = _tokenize_distinct(encoder, [texts for texts, _, _ in contexts], keep_suffix=True)
    speaker_tokens = _tokenize_distinct(encoder, [speakers for _, speakers, _ in contexts], keep_suffix=False)

    def join_turns(texts: list[str], speakers: list[str]) -> np.ndarray:
        arrays = [np.zeros(0, np.int32)]
        for text, speaker in zip(texts, speakers, strict=True):
            if len(text_tokens[text]):
                arrays += [speaker_tokens[speaker], text_tokens[text]] if has_speakers else [text_tokens[text]]
        return np.concatenate(arrays)

    rows: list[RowArray] = []
    for texts, speakers, index in contexts:
        stop = index if encoder.settings.context_window == "past" else len(texts)
        sides = [join_turns(texts[:index], speakers[:index]), join_turns(texts[index:stop], speakers[index:stop])]
        rows.append(sides if any(map(len, sides)) else None)
    return rows


def _parse_context(value: Any, row_index: int) -> tuple[list[str], list[str], int]:
    """Return the texts of the other turns, their formatted speakers, and the number of turns before the row's."""
    window = value if isinstance(value, Mapping) else {"texts": value}
    texts = _to_texts(window.get("texts"), row_index, CONTEXT)
    speakers = _to_texts(window.get("speakers"), row_index, SPEAKER) or [""] * len(texts)
    index = window.get("index", len(texts))
    is_valid = window.keys() <= {"texts", "speakers", "index"} and len(speakers) == len(texts)
    if not is_valid or index not in range(len(texts) + 1):
        message = f"{CONTEXT_WINDOW} takes `texts`, as many `speakers`, and an `index` from 0 to their number."
        raise RowError(row_index, message)
    return texts, list(map(_format_speaker, speakers)), int(index)


def _to_texts(value: Any, row_index: int, name: str) -> list[str]:
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return []
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    if not all(isinstance(item, str | None) for item in items):
        raise RowError(row_index, f"{name} must be a list of texts.")
    return [item or "" for item in items]


def _format_speaker(name: str | None) -> str:
    return f"{name.strip()}:" if name and name.strip() else ""


def _tokenize_distinct(encoder: TextEncoder, rows: list[list[str]], keep_suffix: bool) -> dict[str, np.ndarray]:
    """Return the first segment of each distinct text, without the special tokens at its start."""
    first_rows = {text: row_index for row_index, texts in reversed(list(enumerate(rows))) for text in texts}
    with remap_row_errors(list(first_rows.values())):
        arrays = encoder.preprocess_rows(list(first_rows))
    prefix_length, suffix_length = encoder.special_token_counts
    stop = None if keep_suffix else -suffix_length
    return {
        text: np.array([] if array is None else array[: encoder.segment_length][prefix_length:stop], np.int32)
        for text, array in zip(first_rows, arrays, strict=True)
    }


def build_windows(
    encoder: TextEncoder, text: MaskedTensor, context: MaskedTensor | None, speaker: MaskedTensor | None
) -> Windows:
    """Insert each row's turn into its context, and crop the result to one segment of the encoder.

    A text that fills a segment by itself is read without context and speaker, in as many segments as it needs.

    Args:
        encoder: The text's encoder.
        text: [rows, length] token ids with their special tokens. All masks are left-aligned.
        context: [rows, 2, length], the tokens before and after the turn.
        speaker: [rows, 1, length], the tokens of the name.
    """
    prefix_length, _ = encoder.special_token_counts
    capacity = encoder.segment_length - prefix_length
    margin = capacity // MARGIN_DIVISOR
    stride = capacity - 2 * margin

    def select_part(modality: MaskedTensor | None, index: int) -> MaskedTensor:
        if modality is None:
            return text[0][:, :1], torch.zeros_like(text[1][:, :1])
        return modality[0][:, index], modality[1][:, index]

    before, name, after = select_part(context, 0), select_part(speaker, 0), select_part(context, 1)
    text_length = text[1].sum(1, keepdim=True)
    name_length = name[1].sum(1, keepdim=True)
    has_window = (text_length > 0) & (text_length + name_length <= encoder.segment_length)
    name_length = name_length * has_window
    turn_start = before[1].sum(1, keepdim=True) * has_window
    text_start = turn_start + name_length
    text_stop = text_start + text_length - prefix_length
    total_length = text_stop + after[1].sum(1, keepdim=True) * has_window

    # Windows start at multiples of `stride`, unless that would cut off the end of the row's own turn.
    last_window_index = (total_length - capacity + stride - 1).clamp_min(0) // stride
    window_index = ((turn_start - margin).clamp_min(0) // stride).minimum(last_window_index)
    start = (window_index * stride).maximum(text_stop - capacity) * has_window
    window_length = torch.where(has_window, (total_length - start).clamp_max(capacity) + prefix_length, text_length)

    parts = [text[0], before[0], name[0], after[0]]
    part_starts = [sum(part.shape[1] for part in parts[:count]) for count in range(len(parts) + 1)]
    width = torch.sym_min(part_starts[-1], torch.sym_max(part_starts[1], encoder.segment_length))
    positions = torch.arange(width, device=text_length.device)
    source = positions - prefix_length + start
    indices = torch.where(source < text_stop, source - text_start + prefix_length, source - text_stop + part_starts[3])
    indices = torch.where(source < text_start, source - turn_start + part_starts[2], indices)
    indices = torch.where(source < turn_start, source + part_starts[1], indices)
    indices = torch.where(positions < prefix_length, positions, indices)
    mask = positions < window_length
    input_ids = torch.cat([part.long() for part in parts], 1).gather(1, indices * mask)
    return Windows(input_ids, mask, text_start - start)


def get_text_positions(encoder: TextEncoder, windows: Windows, text_mask: Tensor) -> Tensor:
    """Return, for each of the [rows, length] tokens of the rows' own texts, its position in the row's window."""
    positions = torch.arange(text_mask.shape[1], device=text_mask.device)
    return (positions + windows.offsets * (positions >= encoder.special_token_counts[0])) * text_mask


def serialize_windows(windows: Windows) -> list[bytes]:
    """Return the tokens of each row's window as bytes."""
    lengths = windows.mask.sum(1).tolist()
    return [row[:length].tobytes() for row, length in zip(windows.input_ids.int().numpy(), lengths, strict=True)]


def find_shared_windows(encoder: TextEncoder, keys: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows whose windows must be encoded, longest first, and for each row the index of its own among them.

    `keys` is the result of `serialize_windows`.
    """
    owners = np.zeros(len(keys), np.int64)
    owner = None
    for row_index in sorted(range(len(keys)), key=keys.__getitem__, reverse=True):
        key = keys[row_index]
        is_prefix = owner is not None and bool(key) and encoder.has_causal_windows and keys[owner].startswith(key)
        if owner is None or not (is_prefix or key == keys[owner]):
            owner = row_index
        owners[row_index] = owner
    distinct_owners, inverse = np.unique(owners, return_inverse=True)
    order = np.argsort([-len(keys[row_index]) for row_index in distinct_owners], kind="stable")
    return distinct_owners[order], order.argsort()[inverse]


def encode_windows(encoder: TextEncoder, windows: Windows, text_mask: Tensor, tuned: nn.Module | None) -> MaskedTensor:
    """Return the [rows, steps, size] features of each row's own text, and their mask. The arguments are on the host."""
    owners, window_ids = map(torch.from_numpy, find_shared_windows(encoder, serialize_windows(windows)))
    length = int(windows.mask[owners[0]].sum())
    states, _ = encoder.encode_tokens(windows.input_ids[owners, :length], windows.mask[owners, :length], tuned)
    indices = window_ids[:, None] * states.shape[1] + get_text_positions(encoder, windows, text_mask)
    features = states.flatten(0, 1).index_select(0, to_device(indices.flatten(), states.device))
    return encoder.pool_rows(features.view(*text_mask.shape, -1), to_device(text_mask, states.device))
