"""Converts a numeric rating for each row and label into positive, negative and unrated labels."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ..schema import IGNORE_INDEX
from ..strings import normalize_name
from .blocks import AMBIGUOUS_BLANK_MESSAGE, MAX_LABELS, NOT_ONE_LABEL_MESSAGE, ErrorFactory, LabelBlock, LabelOptions
from .cells import ParsedCell, is_number, parse_number

MISSING_VALUE_CODES = (99, 999, 9999)
SOFT_LABEL_SUM_TOLERANCE = 0.11  # 0.3, 0.3 and 0.3 are rounded thirds
MIN_SCALE_FRACTION = 0.15  # if a smaller fraction of the nonzero ratings differs from 1, they are outliers


def read_rating_matrix(
    names: list[str],
    ratings: np.ndarray,
    blank_mask: np.ndarray,
    options: LabelOptions,
    make_error: ErrorFactory,
    empty_row_mask: np.ndarray | bool = False,
) -> LabelBlock:
    """Threshold a matrix of ratings.

    Args:
        names: The label of each column.
        ratings: [rows, labels], with NaN where a cell is blank or `NA`.
        blank_mask: [rows, labels], True where a cell is blank.
        options: The label options.
        make_error: Builds the error for a cell.
        empty_row_mask: [rows, 1], True for the rows that are known to have no label.

    Raises:
        ValueError: For the first cell that is invalid or ambiguous.
    """

    def reject_cells(mask: np.ndarray, message: str) -> None:
        if mask.any():
            row_index, label_id = np.argwhere(mask)[0].tolist()
            raise make_error(row_index, label_id, message)

    if np.isin(ratings[ratings < 0], (-1, IGNORE_INDEX)).all():  # on a signed scale, these are ordinary values
        ambiguous_mask = (ratings == -1) & ~((ratings >= 0) & (ratings != 1)).any(axis=0)
        if options.blank is None:
            reject_cells(ambiguous_mask, f"in a column of only 1 and -1 {AMBIGUOUS_BLANK_MESSAGE}")
        ratings = np.where(ratings < 0, np.nan, ratings)
        if options.blank == "none":
            ratings[ambiguous_mask] = 0

    # If a table marks only positive labels, a row with a mark was rated, so its blanks are negative labels.
    is_marked_row = (ratings > 0).any(axis=1, keepdims=True) & (not (ratings == 0).any())
    negative_mask = blank_mask & (empty_row_mask | is_marked_row)
    if options.blank is None:
        reject_cells(blank_mask & ~negative_mask, AMBIGUOUS_BLANK_MESSAGE)
    ratings = np.where(blank_mask if options.blank == "none" else negative_mask, 0, ratings)

    threshold = options.threshold or 0
    _check_threshold(names, ratings, threshold)
    message = "looks like a code for a missing value. Write NA if nobody rated the label, or correct it"
    reject_cells(_find_missing_value_codes(ratings), message)
    if options.soft:
        reject_cells((ratings < 0) | (ratings > 1), "is not from 0 to 1, as --soft-labels requires. Scale the values")
    elif options.threshold is None:
        message = "is unlike the other ratings. Correct it, or pass --label-threshold 0 if it is an intensity"
        reject_cells(_find_outliers(ratings), message)
    soft_labels = np.nan_to_num(ratings) if options.soft else None
    return LabelBlock(names, _to_id_lists(ratings > threshold), _to_id_lists(np.isnan(ratings)), {}, soft_labels)


def read_rating_cells(
    cells: Sequence[ParsedCell], options: LabelOptions, group: str | None, make_error: ErrorFactory
) -> LabelBlock | None:
    """Read a column whose cells rate every label, as `[1, 0]` and `{"joy": 1}` do.

    Args:
        cells: The parsed cells.
        options: The label options.
        group: The name of the single-label group, if every rated row has exactly one label.
        make_error: Builds the error for a cell.

    Returns:
        The labels, or None if the cells list labels instead of rating them.

    Raises:
        ValueError: For the first cell that is invalid or ambiguous.
    """
    if any(isinstance(cell, dict) for cell in cells):
        all_names = options.names or [name for cell in cells if isinstance(cell, dict) for name in cell]
        spellings = {normalize_name(name): name for name in all_names}
        names = list(spellings.values())
        rows = (_convert_dict_cell(cell, spellings, row_index, make_error) for row_index, cell in enumerate(cells))
    else:
        vectors = _parse_vectors(cells, options)
        if not vectors:
            return None
        size = max(map(len, vectors))
        names = options.names or [str(label_id) for label_id in range(size)]
        if len(names) != size:
            row_index = next(index for index, vector in enumerate(vectors) if vector)
            message = f"rates {size} labels, but there are {len(names)} names. Correct --label-names"
            raise make_error(row_index, 0, message)
        rows = (vector or [""] * size for vector in vectors)
    if len(names) > MAX_LABELS:
        message = f"rates some of {len(names)} labels, and at most {MAX_LABELS} are supported. Check the column"
        raise make_error(0, 0, message)

    ratings = np.empty((len(cells), len(names)))
    blank_mask = np.empty(ratings.shape, bool)
    for row_index, tokens in enumerate(rows):
        ratings[row_index] = [parse_number(token or "nan") for token in tokens]
        blank_mask[row_index] = [not token for token in tokens]
    empty_row_mask = np.array([cell == [] for cell in cells])[:, None]
    if group and options.soft:
        # The argmax decides a group. This threshold only keeps `_check_threshold` from rejecting a frequent label.
        options = replace(options, threshold=0.5)
    block = read_rating_matrix(
        names, ratings, blank_mask, options, lambda index, _, message: make_error(index, 0, message), empty_row_mask
    )
    if group:
        _make_single_label(block, group, make_error)
    return block


def _make_single_label(block: LabelBlock, group: str, make_error: ErrorFactory) -> None:
    block.groups = {group: block.names}
    if block.soft_labels is not None:
        totals = block.soft_labels.sum(axis=1)
        is_invalid = (totals > 0) & (abs(totals - 1) > SOFT_LABEL_SUM_TOLERANCE)
        if is_invalid.any():
            message = "has soft labels that do not add up to 1. Correct it, or use --labels for this column"
            raise make_error(int(is_invalid.argmax()), 0, message)
        block.normalize_soft_labels()
    for row_index, (positive_ids, unrated_ids) in enumerate(zip(block.positive_ids, block.unrated_ids, strict=True)):
        if (len(positive_ids), len(unrated_ids)) not in ((1, 0), (0, len(block.names))):
            raise make_error(row_index, 0, NOT_ONE_LABEL_MESSAGE)


def _check_threshold(names: list[str], ratings: np.ndarray, threshold: float) -> None:
    for name, column in zip(names, ratings.T, strict=True):
        values = column[~np.isnan(column)]
        if (values > threshold).all() and (values != 1).any():
            raise ValueError(
                f"The label {name!r} runs from {values.min():g} to {values.max():g}, so every row would have it. "
                f"Set --label-threshold to the highest value that means absent (it is {threshold:g})."
            )


def _convert_dict_cell(cell: ParsedCell, names: Collection[str], row_index: int, make_error: ErrorFactory) -> list[str]:
    """Return the cell's rating for each of the normalized `names`, with "" where it has none."""
    if not cell:
        return [""] * len(names)
    if not isinstance(cell, dict) or not all(is_number(value) or not value for value in cell.values()):
        message = 'does not give a number for each label. Write every cell like {"joy": 1, "anger": 0}'
        raise make_error(row_index, 0, message)
    ratings = {normalize_name(name): value for name, value in cell.items()}
    for name in ratings:
        if name not in names:
            message = f"rates {name!r}, which is not among the label names. Correct it, or --label-names"
            raise make_error(row_index, 0, message)
    return [ratings.get(name, "") for name in names]


def _parse_vectors(cells: Sequence[ParsedCell], options: LabelOptions) -> list[list[str]] | None:
    """Return the cells as vectors of ratings, or None if they list labels. A blank is an empty vector."""
    vectors = [list(cell or ()) for cell in cells]
    tokens = set(chain.from_iterable(vectors))
    are_bit_strings = all(re.fullmatch("[01]{2,}", token) for token in tokens)
    if are_bit_strings and any(token.startswith("0") for token in tokens):
        vectors = [list("".join(vector)) for vector in vectors]
        tokens = {"0", "1"}
    lengths = {len(vector) for vector, cell in zip(vectors, cells, strict=True) if cell is not None}
    if len(lengths) != 1 or lengths.pop() < 2 or not all(map(is_number, tokens)):
        return None
    values = np.nan_to_num(list(map(parse_number, tokens)))
    # Read as label ids, equally long lists of 0 and 1 would give every row the same labels.
    are_ratings = np.isin(values, (0, 1, -1, IGNORE_INDEX)).all() or (values % 1).any()
    return vectors if are_ratings or options.threshold is not None else None


def _find_missing_value_codes(ratings: np.ndarray) -> np.ndarray:
    """Return the mask of values such as 99 that lie far above all other ratings."""
    magnitudes = np.nan_to_num(np.abs(ratings))
    code_mask = np.isin(magnitudes, MISSING_VALUE_CODES)
    return code_mask & (magnitudes > 5 * magnitudes[~code_mask].max(initial=1))


def _find_outliers(ratings: np.ndarray) -> np.ndarray:
    """Return the mask of values other than 0 and 1 that form no scale, or that lie beyond a wide gap in a scale."""
    magnitudes = np.nan_to_num(np.abs(ratings))
    nonbinary_mask = (magnitudes != 0) & (ratings != 1)
    are_rare = nonbinary_mask.sum() < max(3, MIN_SCALE_FRACTION * np.count_nonzero(magnitudes))
    values = set(ratings[nonbinary_mask].tolist())
    are_codes = (len(values) == 1 and values != {2}) or all(value <= -1 for value in values)  # 0.5 may mean "unsure"
    if (ratings == 1).any() and (are_rare or are_codes):
        return nonbinary_mask
    levels = np.unique(magnitudes[magnitudes >= 1])
    levels_after_gap = levels[1:][levels[1:] / 3 >= levels[:-1]]
    return magnitudes >= levels_after_gap.min(initial=np.inf)


def _to_id_lists(mask: np.ndarray) -> list[list[int]]:
    id_lists: list[list[int]] = [[] for _ in mask]
    for row_index, label_id in np.argwhere(mask).tolist():
        id_lists[row_index].append(label_id)
    return id_lists
