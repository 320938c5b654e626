"""Reads a column of dates in the forms that spreadsheets and exports give them."""

import re
import unicodedata
import warnings
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from dateutil import parser

from ..data.labels.cells import BLANK_MARKERS
from ..data.tables.table import Table

DATE_ORDERS = ("dmy", "mdy", "ymd")
MIN_YEAR = 1900
MAX_YEAR = 2200
EXCEL_EPOCH = datetime(1899, 12, 30)
MAX_DATE_LENGTH = 64
MIN_SWAPPED_DATE_COUNT = 10  # By chance, so many distinct dates all have a day up to 12 in 1 of 10,000 columns.

_NUMBER = re.compile(r"(\d+)([.,]\d+)?")
_TIME_SUFFIX = r"(?:(?:[,T ]\s*|(?<=\.))(?P<time>\d.*))?"
_YEAR_FIRST_DATE = re.compile(
    r"(\d{4}) ?[-/.年년] ?(\d\d?)(?: ?[-/.月월] ?(\d\d?)[.日일]?" + _TIME_SUFFIX + "|[月월])?"
)
_NUMERIC_DATE = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)\.?" + _TIME_SUFFIX)
_MONTH_AND_YEAR = re.compile(r"(\d\d?)[-/.](\d{4})")
_TIME = re.compile(r"\d\d?[:.h]\d\d.*|\d\d? ?[AP]M.*|\d{4,6}(Z|[+-].*)?", re.IGNORECASE)


class AmbiguousDateError(ValueError):
    """A column's dates are valid both day-first and month-first, and the two readings give different periods."""


class _Candidates(NamedTuple):
    """The valid readings of a cell.

    Attributes:
        dates: The date under each of `DATE_ORDERS` for which it exists.
        is_order_dependent: Whether the cell has a form such as 01/02/2024.
        has_day: False for a month, which is read as its first day.
    """

    dates: dict[str, date]
    is_order_dependent: bool = False
    has_day: bool = True


def read_periods(
    table: Table, column: str, frequency: str, date_order: str | None = None, time_zone: str | None = None
) -> pd.PeriodIndex:
    """Return the period of each row's date, or NaT where the cell is blank.

    Args:
        table: The rows.
        column: A column of dates, Excel serial numbers, Unix times or date texts.
        frequency: A pandas period frequency.
        date_order: One of `DATE_ORDERS`. By default, it is inferred from the whole column.
        time_zone: The zone to which times with a UTC offset are converted. By default, each has the date that it shows.

    Raises:
        AmbiguousDateError: If the periods depend on a `date_order` that is not given.
        ValueError: If a cell is not a date, or the cells have different orders.
    """
    zone = _get_zone(time_zone) if time_zone else None
    codes, texts = pd.factorize(np.array(table.get_texts(column), object))
    first_rows = np.unique(codes, return_index=True)[1].tolist()
    candidates_by_row = {}
    for row_index, text in zip(first_rows, texts, strict=True):
        if text.lower() in (*BLANK_MARKERS, "none", "nat"):
            continue
        candidates = _parse_date(text, zone)
        if not candidates.dates:
            raise table.make_error(row_index, column, "is not a date. Write it like 2025-03-21, or clear it")
        if not candidates.has_day and frequency in ("D", "W"):
            raise table.make_error(row_index, column, f"has no day. Pass --by '{column}:month'")
        candidates_by_row[row_index] = candidates
    if not candidates_by_row:
        raise ValueError(f"{table.source} has no date in the column {column!r}. Choose another column.")

    readings = []
    for order in _find_orders(table, column, candidates_by_row, date_order):
        dates = [candidates_by_row[row].dates[order] if row in candidates_by_row else None for row in first_rows]
        readings.append(pd.to_datetime(dates).to_period(frequency))
    differing_indices = np.flatnonzero(readings[0].asi8 != readings[-1].asi8)
    if differing_indices.size:
        message = (
            "may have the day or the month first, and no date in the column shows which. Pass --date-order 'dmy' "
            "or --date-order 'mdy'"
        )
        raise AmbiguousDateError(*table.make_error(first_rows[differing_indices[0]], column, message).args)
    return readings[0][codes]


def _get_zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"--time-zone {name!r} is unknown. Pass a name such as UTC or Europe/Berlin.") from None


def _find_orders(
    table: Table, column: str, candidates_by_row: dict[int, _Candidates], date_order: str | None
) -> list[str]:
    """Return the orders under which every cell is a date. Year-first with a two-digit year must be requested."""
    orders = [date_order] if date_order else ["dmy", "mdy"]
    reason = f"the order {date_order}" if date_order else "day-first or month-first order"
    for row_index, candidates in candidates_by_row.items():
        remaining_orders = [order for order in orders if order in candidates.dates]
        if not remaining_orders:
            message = f"is not a date in {reason}. Write all dates in one order, such as 2025-03-21"
            raise table.make_error(row_index, column, message)
        if remaining_orders != orders:
            first_field = "day" if remaining_orders == ["dmy"] else "month"
            reason = f"the {first_field}-first order of row {table.frame.index[row_index]}"
            orders = remaining_orders
    _reject_swapped_dates(table, column, candidates_by_row, orders[0])
    return orders


def _reject_swapped_dates(table: Table, column: str, candidates_by_row: dict[int, _Candidates], order: str) -> None:
    """Detect a column that a spreadsheet program imported in the wrong order.

    It then swaps day and month in each date with a day up to 12, and keeps the other dates as text.
    """
    text_dates = {item.dates[order] for item in candidates_by_row.values() if item.is_order_dependent}
    typed_dates = {item.dates[order]: row for row, item in candidates_by_row.items() if not item.is_order_dependent}
    if min(len(text_dates), len(typed_dates)) < MIN_SWAPPED_DATE_COUNT:
        return
    if all(value.day > 12 for value in text_dates) and all(value.day <= 12 for value in typed_dates):
        message = (
            "may have its day and month swapped: a spreadsheet program converted only the dates with a day up to 12, "
            "and left the others as text. Import the original file again with its own date order"
        )
        raise table.make_error(min(typed_dates.values()), column, message)


def _parse_date(text: str, zone: tzinfo | None) -> _Candidates:
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if len(text) > MAX_DATE_LENGTH:
        return _Candidates({})
    if match := _NUMERIC_DATE.fullmatch(text):
        return _parse_numeric_date(match, zone)
    try:
        value, has_day = _parse_unambiguous_date(text)
        return _Candidates(dict.fromkeys(DATE_ORDERS, _to_date(value, zone)), has_day=has_day)
    except (ValueError, OverflowError):
        return _Candidates({})


def _parse_numeric_date(match: re.Match[str], zone: tzinfo | None) -> _Candidates:
    first, _, second, third = match.groups()[:4]
    fields_by_order = {"dmy": (third, second, first), "mdy": (third, first, second), "ymd": (first, second, third)}
    dates = {}
    for order, (year, month, day) in fields_by_order.items():
        with suppress(ValueError, OverflowError):
            full_year = int(year) if len(year) == 4 else datetime.strptime(year, "%y").year
            dates[order] = _to_date(_add_time(date(full_year, int(month), int(day)), match["time"]), zone)
    return _Candidates(dates, is_order_dependent=True)


def _parse_unambiguous_date(text: str) -> tuple[datetime, bool]:
    """Return the date and time in `text`, and whether it has a day."""
    if match := _YEAR_FIRST_DATE.fullmatch(text):
        year, month, day = match.groups()[:3]
        return _add_time(date(int(year), int(month), int(day or 1)), match["time"]), day is not None
    if match := _MONTH_AND_YEAR.fullmatch(text):
        return datetime(int(match[2]), int(match[1]), 1), False
    if match := _NUMBER.fullmatch(text):
        return _parse_number(match[1]), True
    with suppress(ValueError):
        return datetime.fromisoformat(text), True

    # dateutil fills in a missing field from `default`, so two defaults show which fields the text has.
    month_names = parser.parserinfo()
    if not any(month_names.month(word) for word in re.findall(r"[A-Za-z]+", text)):
        raise ValueError(f"{text!r} has no month name.")
    first, second = (_parse_with_dateutil(text, default) for default in (datetime(2000, 1, 1), datetime(2004, 1, 2)))
    if first.year != second.year:
        raise ValueError(f"{text!r} has no year.")
    return first, first.day == second.day


def _parse_number(digits: str) -> datetime:
    """The number of digits distinguishes an Excel serial number, YYYYMMDD, and Unix time in any unit."""
    if len(digits) == 5:
        return EXCEL_EPOCH + timedelta(days=int(digits))
    if len(digits) in (8, 14):
        return datetime.strptime(digits[:8], "%Y%m%d")
    if len(digits) in (10, 13, 16, 19):
        return datetime.fromtimestamp(int(digits[:10]), UTC)
    raise ValueError(f"{digits} is not a date.")


def _add_time(day: date, time_text: str | None) -> datetime:
    """A time of day matters only with a UTC offset, so one in an unknown format is ignored."""
    midnight = datetime.combine(day, time())
    if not time_text:
        return midnight
    if not _TIME.fullmatch(time_text):
        raise ValueError(f"{time_text!r} is not a time of day.")
    with suppress(ValueError):
        return datetime.combine(day, time.fromisoformat(time_text))
    with suppress(ValueError):
        return datetime.combine(day, _parse_with_dateutil(time_text, midnight).timetz())
    return midnight


def _parse_with_dateutil(text: str, default: datetime) -> datetime:
    # dateutil reads JavaScript's `GMT+0100` with the POSIX sign, which is the opposite.
    text = re.sub(r"(?:GMT|UTC)(?=[+-]\d)| \(.*\)$", " ", text)
    with warnings.catch_warnings(action="ignore"):  # an abbreviation such as PST is left out
        return parser.parse(text, default=default)


def _to_date(value: datetime, zone: tzinfo | None) -> date:
    if not MIN_YEAR <= value.year <= MAX_YEAR:
        raise ValueError(f"The year {value.year} is not from {MIN_YEAR} to {MAX_YEAR}.")
    return (value.astimezone(zone) if zone and value.tzinfo else value).date()
