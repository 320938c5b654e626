"""Assigns each row to a group, by the value or the period in one column."""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..data.strings import normalize_name
from ..data.tables.reading import ReadOptions
from ..data.tables.table import Table
from ..utils.formatting import format_list
from .dates import AmbiguousDateError, read_periods
from .reading import PredictionSource, PredictionTable, read_predictions

PERIOD_FREQUENCIES = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}
PERIODS = tuple(PERIOD_FREQUENCIES)
IDENTIFIER_COLUMNS = ("id", "file")  # `a.wav` and `A.wav` are different recordings
MAX_SUGGESTED_GROUP_COUNT = 200

_DATE_COLUMN_NAME = re.compile(r"dat[eu]|time|day|created|posted|_at$", re.IGNORECASE)


@dataclass(frozen=True)
class Grouping:
    """The groups of one column.

    Attributes:
        column: The column's name.
        values: The groups' names in ascending order. The group of blank cells is `""`, and comes last.
        codes: Each row's index into `values`.
        period: One of `PERIODS`. `values` then has every period from the first to the last, also one without rows.
    """

    column: str
    values: list[str]
    codes: np.ndarray
    period: str | None = None

    def select_rows(self, rows: np.ndarray) -> "Grouping":
        """Return the grouping of the rows that a mask or an array of indices selects."""
        return replace(self, codes=self.codes[rows])


def parse_grouping(predictions: PredictionTable, specification: str) -> tuple[str, str | None]:
    """Return the column and the period in `COLUMN` or `COLUMN:PERIOD`. A column's own name may contain a colon.

    Raises:
        ValueError: If the column does not exist, or the period is unknown.
    """
    find_column = predictions.find_input_column
    table = predictions.table
    if column := find_column(specification):
        return column, None
    name, _, period = specification.rpartition(":")
    period = period.strip().lower()
    if period in PERIODS:
        return find_column(name) or table.require_column(name), period
    if name and find_column(name):
        raise ValueError(
            f"--by {specification!r} has the unknown period {period!r}. Use one of {format_list(PERIODS)}."
        )
    return table.require_column(specification), None


def find_group_columns(predictions: PredictionSource) -> dict[str, bool]:
    """List the columns that suit `by`, for a user interface to offer.

    Args:
        predictions: As in `summarize`.

    Returns:
        For each column of dates or of a few recurring values, whether it holds dates.

    Raises:
        ValueError: If `predictions` holds none.
    """
    rows = read_predictions(predictions, ReadOptions())
    table = rows.table
    columns = {}
    for column in rows.input_columns:
        texts = table.get_texts(column)
        group_count = len(group_by_value(column, texts).values)
        # A number such as a postal code would pass for an Excel serial number.
        may_be_dates = _DATE_COLUMN_NAME.search(column) or not "".join(texts).replace(".", "").isdecimal()
        if may_be_dates and _has_dates(table, column):
            columns[column] = True
        elif 1 < group_count <= min(MAX_SUGGESTED_GROUP_COUNT, len(texts) / 2):
            columns[column] = False
    if rows.is_utterance.any():
        names = filter(None, [rows.name_column, table.find_column("speaker")])
        columns |= dict.fromkeys(names, False)
    return columns


def _has_dates(table: Table, column: str) -> bool:
    try:
        read_periods(table, column, PERIOD_FREQUENCIES["year"])
    except ValueError as error:
        return isinstance(error, AmbiguousDateError)
    return True


def group_by_value(column: str, texts: list[str]) -> Grouping:
    """Group texts that differ only in letter case or whitespace, under their most frequent spelling."""
    is_identifier = normalize_name(column) in IDENTIFIER_COLUMNS
    spellings: dict[str, str] = {}
    value_by_text = {}
    # On a tie, a capitalized spelling wins over `acme` and `ACME`, whatever the order of the rows.
    for text, _ in sorted(Counter(texts).items(), key=lambda item: (-item[1], _get_spelling_rank(item[0]))):
        key = text if is_identifier else normalize_name(text) or text
        value_by_text[text] = spellings.setdefault(key, text if is_identifier else " ".join(text.split()))
    values = sorted(spellings.values(), key=_get_sort_key)
    codes_by_value = {value: code for code, value in enumerate(values)}
    return Grouping(column, values, np.array([codes_by_value[value_by_text[text]] for text in texts]))


def group_by_period(table: Table, column: str, period: str, date_order: str | None, time_zone: str | None) -> Grouping:
    """Group rows by the period of their date. A week runs from Monday, and is named by that day. See `read_periods`."""
    periods = read_periods(table, column, PERIOD_FREQUENCIES[period], date_order, time_zone)
    calendar = pd.period_range(periods.min(), periods.max())
    names = calendar.start_time.strftime("%Y-%m-%d") if period == "week" else calendar.astype(str)
    codes = np.where(periods.isna(), len(calendar), calendar.get_indexer(periods))
    return Grouping(column, [*names, ""], codes, period)


def _get_spelling_rank(text: str) -> tuple[bool, str]:
    return text.islower() or text.isupper(), text


def _get_sort_key(value: str) -> tuple[bool, float, list[str], str]:
    """Numbers sort by value, and `call 2` precedes `call 10`."""
    numeric_value = float(value) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value) else np.inf
    parts = [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", value.casefold())]
    return not value, numeric_value, parts, value
