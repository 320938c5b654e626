"""Reads cells that list their row's labels, by name or by id."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ..schema import IGNORE_INDEX
from ..strings import NA_MARKERS, normalize_name
from .blocks import AMBIGUOUS_BLANK_MESSAGE, MAX_LABELS, NOT_ONE_LABEL_MESSAGE, ErrorFactory, LabelBlock, LabelOptions
from .cells import ParsedCell, contains_syntax, is_number

RATING_WORDS = ("yes", "no", "true", "false", "present", "absent", "low", "high")

ParsedColumns = Sequence[list[ParsedCell]]


def read_label_lists(
    columns: ParsedColumns,
    options: LabelOptions,
    group: str | None,
    make_error: ErrorFactory,
    *,
    is_class_label: bool = False,
) -> LabelBlock:
    """Read the labels that the cells of `columns` list. Spellings that differ in letter case are one label.

    Args:
        columns: The parsed cells of each column. A row has the labels of all its cells.
        options: The label options. Without `options.names`, the names are collected from the cells.
        group: The name of the single-label group, if every rated row has exactly one label.
        make_error: Builds the error for a cell.
        is_class_label: Whether the cells hold `ClassLabel` ids, so that `2` is an id even if a label is named `2`.

    Raises:
        ValueError: For the first cell that is invalid or ambiguous.
    """
    token_counts = Counter(token for cells in columns for cell in cells for token in cell or ())
    unrated_markers = {str(IGNORE_INDEX)}
    if _is_minus_one_unrated(columns, token_counts, options, group, make_error, is_class_label):
        unrated_markers.add("-1")

    names = options.names
    if not names:
        name_counts = {token: count for token, count in token_counts.items() if token not in unrated_markers}
        names = _collect_names(columns, name_counts, make_error)
        if not group:
            _check_collected_names(columns, names, options, make_error)
    id_by_name = {normalize_name(name): label_id for label_id, name in enumerate(names)}
    id_by_digits = {str(label_id): label_id for label_id in range(len(options.names or ()))}
    id_by_key = id_by_name | id_by_digits if is_class_label else id_by_digits | id_by_name
    id_by_token = {token: id_by_key.get(normalize_name(token)) for token in token_counts}
    declared_names = set(map(normalize_name, [*(options.names or ()), *options.rename]))
    invalid_tokens = {
        token
        for token in token_counts
        if normalize_name(token) not in declared_names and _is_invalid_name(token, group)
    }

    def get_label_ids(cell: ParsedCell, row_index: int, column_index: int) -> list[int]:
        tokens = cell or []
        is_invalid = isinstance(cell, dict) or not invalid_tokens.isdisjoint(tokens)
        if group and (is_invalid or len(tokens) != 1):
            raise make_error(row_index, column_index, NOT_ONE_LABEL_MESSAGE)
        if is_invalid:
            raise make_error(row_index, column_index, "does not name labels, as other cells do. Correct it")
        if len(set(tokens)) < len(tokens) and all(map(is_number, tokens)):
            message = (
                "repeats a label number. If it has a rating for each label, pass --label-threshold, and make all "
                "such lists equally long"
            )
            raise make_error(row_index, column_index, message)
        label_ids = [id_by_token[token] for token in tokens]
        if None in label_ids:
            message = f"is not among the {len(names)} label names, numbered from 0. Correct it, or --label-names"
            raise make_error(row_index, column_index, message)
        return [label_id for label_id in label_ids if label_id is not None]

    block = LabelBlock(list(names), [], [], {group: list(names)} if group else {})
    all_ids = list(range(len(names)))
    for row_index, cells in enumerate(zip(*columns, strict=True)):
        is_blank = all(cell is None for cell in cells)
        if is_blank and options.blank != "unknown" and (group or not options.blank):
            raise make_error(row_index, 0, NOT_ONE_LABEL_MESSAGE if group else AMBIGUOUS_BLANK_MESSAGE)
        is_marked_unrated = all(cell and len(cell) == 1 and unrated_markers.issuperset(cell) for cell in cells)
        is_unrated = is_marked_unrated or (is_blank and options.blank == "unknown")
        positive_ids = []
        if not is_unrated:
            for column_index, cell in enumerate(cells):
                positive_ids += get_label_ids(cell, row_index, column_index)
        block.positive_ids.append(positive_ids)
        block.unrated_ids.append(all_ids if is_unrated else [])
    return block


def _is_minus_one_unrated(
    columns: ParsedColumns,
    tokens: Collection[str],
    options: LabelOptions,
    group: str | None,
    make_error: ErrorFactory,
    is_class_label: bool,
) -> bool:
    """Return whether `-1` marks an unrated row, as opposed to being a label. Raise if it may be either."""
    names = options.names or []
    if "-1" not in tokens:
        return False
    is_polarity = group and not names and set(tokens) <= {"-1", "0", "1"}
    if is_polarity or "-2" in tokens or "-1" in names or "-1" in options.rename:
        return False
    # If the ids from 0 upwards use up all the names, none is left for -1.
    are_names_exhausted = names and str(len(names) - 1) in tokens and len(tokens) > 2
    if is_class_label or are_names_exhausted or options.blank == "unknown":
        return True
    message = "may be a label, or mean unrated. Pass --blank-labels unknown, or write the label's name"
    raise make_error(*_locate_token(columns, "-1"), message)


def _is_invalid_name(token: str, group: str | None) -> bool:
    if contains_syntax(token) or token.lower() in NA_MARKERS:
        return True
    if group:
        return bool(re.search(r"\S[,;|]\s*\S", token))  # several labels
    return bool(re.fullmatch(r"-\d+", token))  # padding


def _collect_names(columns: ParsedColumns, token_counts: Mapping[str, int], make_error: ErrorFactory) -> list[str]:
    """Return the most frequent spelling of each label, sorted."""
    spellings: dict[str, str] = {}
    for token in sorted(token_counts, key=lambda token: (-token_counts[token], len(token), token.swapcase())):
        spellings.setdefault(normalize_name(token), " ".join(token.split()))
    if len(spellings) > MAX_LABELS:
        message = (
            f"is one of {len(spellings)} different labels, and at most {MAX_LABELS} are supported. Check that it is "
            "the label column"
        )
        raise make_error(*_locate_token(columns, next(iter(token_counts))), message)
    if all(re.fullmatch(r"-?\d+", token) for token in token_counts):
        return sorted(spellings.values(), key=int)
    return sorted(spellings.values(), key=normalize_name)


def _check_collected_names(
    columns: ParsedColumns, names: list[str], options: LabelOptions, make_error: ErrorFactory
) -> None:
    """Raise if a collected name is more likely a rating, or several labels."""
    if len(columns) > 1:
        # Survey exports have a column for each option, whose cells hold the option's name or nothing.
        distinct_counts = [len({token for cell in cells for token in cell or ()}) for cells in columns]
        is_one_name_per_column = max(distinct_counts) == 1 and sum(distinct_counts) == len(names) > 1
        ratings = [name for name in names if normalize_name(name) in RATING_WORDS]
        if len(names) <= 2 and not is_one_name_per_column:
            ratings = names
        if ratings:
            message = "is not a number. Write 1 where a label is present and 0 where it is not, or pass --label-names"
            raise make_error(*_locate_token(columns, ratings[0]), message)
    if options.separator:
        return
    renamed = set(map(normalize_name, options.rename))
    compound = _find_compound_name([name for name in names if normalize_name(name) not in renamed])
    if compound:
        name, separator = compound
        message = f"may be several labels. Pass --label-separator {separator!r} if it is, or else --label-separator ';'"
        raise make_error(*_locate_token(columns, name), message)


def _find_compound_name(names: Collection[str]) -> tuple[str, str] | None:
    """Return a name such as `A:N` that appears to join other `names`, and its separator."""
    normalized_names = set(map(normalize_name, names))
    for name in names:
        if re.fullmatch(r"(#|__label__)\S+( \1\S+)+", name):  # hashtags, or fastText's labels
            return name, " "
        for separator in dict.fromkeys(re.findall(r"[^\w\s]|_| and ", name) + re.findall(r"\s", name)):
            is_label = [normalize_name(part) in normalized_names for part in name.split(separator) if part.strip()]
            if len(is_label) > 1 and (all(is_label) or (any(is_label) and separator in ":/+&")):
                return name, separator
    return None


def _locate_token(columns: ParsedColumns, token: str) -> tuple[int, int]:
    """Return the row index and the column index of a cell that has `token`."""
    return next(
        (row_index, column_index)
        for column_index, cells in enumerate(columns)
        for row_index, cell in enumerate(cells)
        if normalize_name(token) in map(normalize_name, cell or ())
    )
