"""transformers' arguments `padding`, `truncation`, `max_length` and `pad_to_multiple_of`, for the processor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from .configuration_mms2s import ModalityConfig
from .encoders import PretrainedEncoder
from .errors import check_choice
from .padding import RowArray, pad_arrays
from .text_encoder import TextEncoder


@dataclass(frozen=True)
class LengthOptions:
    """The validated arguments. `MMS2SProcessor.__call__` describes them."""

    padding: str
    truncation: bool
    max_length: int | None
    pad_to_multiple_of: int

    @classmethod
    def from_arguments(
        cls, padding: bool | str, truncation: bool | str | None, max_length: int | None, pad_to_multiple_of: int | None
    ) -> Self:
        """Resolve the booleans and defaults as a tokenizer does. Raises a `ValueError` for an invalid value."""
        if isinstance(padding, bool):
            padding = "longest" if padding else "do_not_pad"
        check_choice("padding", padding, ("longest", "max_length", "do_not_pad"))
        if truncation is None:
            truncation = max_length is not None and padding != "max_length"
        elif not isinstance(truncation, bool):
            check_choice("truncation", truncation, ("longest_first", "only_first", "do_not_truncate"))
            truncation = truncation != "do_not_truncate"
        for name, value in (("max_length", max_length), ("pad_to_multiple_of", pad_to_multiple_of)):
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise ValueError(f"{name} must be a positive integer; got {value!r}.")
        return cls(padding, truncation, max_length, pad_to_multiple_of or 1)

    def pad_rows(
        self, rows: Sequence[RowArray], modality: ModalityConfig, encoder: PretrainedEncoder | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `pad_arrays` at the requested length. `encoder` is None for features."""
        max_length = self.max_length or (encoder.segment_length if encoder else None)
        if max_length is None and self.padding == "max_length":
            raise ValueError(f"padding='max_length' needs `max_length` for the features {modality.name!r}.")
        if self.truncation and max_length:
            rows = [_truncate_row(row, max_length, encoder) if isinstance(row, np.ndarray) else row for row in rows]
        values, mask = pad_arrays(rows, modality.size)
        if self.padding == "do_not_pad" and not mask[mask.any(-1)].all():
            raise ValueError(f"The rows of {modality.name} differ in length, so they need padding=True.")
        length = max(mask.shape[1], max_length or 0) if self.padding == "max_length" else mask.shape[1]
        extra_length = length + -length % self.pad_to_multiple_of - mask.shape[1]
        if not extra_length:
            return values, mask
        widths = [(0, 0), (0, extra_length), *[(0, 0)] * (values.ndim - 2)]
        return np.pad(values, widths), np.pad(mask, widths[: mask.ndim])


def _truncate_row(row: np.ndarray, max_length: int, encoder: PretrainedEncoder | None) -> np.ndarray:
    """A text keeps its closing special tokens, and gets no window that would hold only special tokens."""
    if len(row) <= max_length or not isinstance(encoder, TextEncoder):
        return row[:max_length]
    prefix_length, suffix_length = encoder.special_token_counts
    if max_length <= prefix_length + suffix_length:
        raise ValueError(f"max_length={max_length} leaves room only for the text's special tokens. Raise it.")
    if max_length % encoder.segment_length <= prefix_length + suffix_length:
        max_length -= max_length % encoder.segment_length
    return np.concatenate([row[: max_length - suffix_length], row[len(row) - suffix_length :]])
