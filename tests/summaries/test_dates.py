from datetime import date, datetime

import pandas as pd
import pytest

from mmseq2set.data.tables.table import Table
from mmseq2set.summaries import AmbiguousDateError, summarize
from mmseq2set.summaries.dates import read_periods


def read_dates(cells, frequency="D", **options):
    table = Table(pd.DataFrame({"date": cells}, range(2, len(cells) + 2), dtype=object), "t.csv")
    return list(map(str, read_periods(table, "date", frequency, **options)))


def test_each_form_gives_the_date_that_it_shows():
    cells = [
        *(date(2025, 3, 21), datetime(2025, 3, 21, 23, 59), pd.Timestamp("2025-03-21 23:30", tz="America/Denver")),
        *(45737, 45737.99, "45737,5", 20250321, "20250321235900", 1742558400, 1742558400123),
        *("2025-03-21", " 2025/3/21 ", "2025.03.21.", "2025年3月21日", "2025년 3월 21일", "20250321T235900Z"),
        *("2025-03-21T23:30:00-08:00", "2025-03-21T00:10:00.123456789+09:00", "2025-03-21 10:00:00 UTC"),
        *("21/03/2025", "21.3.25", "21. 3. 2025", "21-03-2025 16:05", "21/03/2025, 4:05 PM", "21.03.2025 16.05"),
        *("March 21, 2025", "21 Mar 2025", "21-Mar-25", "Friday, March 21st, 2025 at 4:05 PM PST"),
        *("Fri Mar 21 23:19:24 +0000 2025", "Fri, 21 Mar 2025 00:19:24 GMT", "2025/03/21 4:05:00 PM GMT+1"),
    ]
    for cell in cells:
        assert read_dates([cell]) == ["2025-03-21"], cell


def test_time_zone_converts_only_times_with_an_offset():
    cells = [
        *("2025-03-31T23:30:00Z", "2025-04-01T01:30:00+09:00", "2025-03-31 23:30", 1743463800),
        "Mon Mar 31 2025 18:30:00 GMT-0500 (Central Daylight Time)",
    ]
    assert read_dates(cells, "M") == ["2025-03", "2025-04", "2025-03", "2025-03", "2025-03"]
    assert read_dates(cells, "M", time_zone="Europe/Berlin") == ["2025-04", "2025-03", "2025-03", "2025-04", "2025-04"]


def test_one_date_decides_the_order_of_the_column():
    assert read_dates(["01/02/2025", "13/02/2025", "", "n/a"]) == ["2025-02-01", "2025-02-13", "NaT", "NaT"]
    assert read_dates(["01/02/2025", "2/13/25", "2025-03-04"]) == ["2025-01-02", "2025-02-13", "2025-03-04"]


def test_order_is_an_error_only_if_it_changes_a_period():
    cells = ["01/01/2025", "01/02/2025"]
    with pytest.raises(
        AmbiguousDateError, match=r"t.csv, row 3, column 'date': '01/02/2025' may .* --date-order 'dmy'"
    ):
        read_dates(cells, "M")
    assert read_dates(cells, "Q") == ["2025Q1", "2025Q1"]
    assert read_dates(cells, "M", date_order="dmy") == ["2025-01", "2025-02"]
    assert read_dates(cells, "M", date_order="mdy") == ["2025-01", "2025-01"]
    assert read_dates(["25/03/21"], date_order="ymd") == ["2025-03-21"]


def test_months_are_read_only_for_long_periods():
    assert read_dates(["2025-03", "3/2025", "March 2025", "2025年3月"], "M") == ["2025-03"] * 4
    with pytest.raises(ValueError, match="has no day"):
        read_dates(["March 2025"], "W")


@pytest.mark.parametrize(
    "cell", ["soon", "5", "2025", "March 21", "16:05", "Friday", "31/02/2025", "2025-02-30", "0001-01-01", "9" * 99]
)
def test_other_cells_are_no_dates(cell):
    with pytest.raises(ValueError, match=r"row 3, column 'date'.* is not a date"):
        read_dates(["2025-03-21", cell])


def test_mixed_orders_name_both_rows():
    with pytest.raises(ValueError, match=r"row 4.*'02/14/2025' is not a date in the day-first order of row 3"):
        read_dates(["01/02/2025", "13/02/2025", "02/14/2025"])
    with pytest.raises(ValueError, match="is not a date in the order mdy"):
        read_dates(["13/02/2025"], date_order="mdy")


def test_dates_that_a_spreadsheet_has_partly_swapped_are_refused():
    cells = [datetime(2025, day, 3) if day <= 12 else f"{day}/03/2025" for day in range(1, 32)]
    with pytest.raises(ValueError, match="day and month swapped"):
        read_dates(cells)


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ("day", ["2024-12-29", "2024-12-30", "2025-01-05", "2025-04-01"]),
        ("week", ["2024-12-23", "2024-12-30", "2025-03-31"]),
        ("month", ["2024-12", "2025-01", "2025-04"]),
        ("quarter", ["2024Q4", "2025Q1", "2025Q2"]),
        ("year", ["2024", "2025"]),
    ],
)
def test_periods_with_rows_are_listed_in_order(period, expected):
    frame = pd.DataFrame({"date": ["2025-04-01", "", "2025-01-05", "2024-12-30", "2024-12-29"], "labels": "joy"})
    assert summarize(frame, f"date:{period}").table["date"].tolist() == [*expected, ""]
