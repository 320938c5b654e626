"""Writes a summary as an xlsx workbook with native charts, which a user can restyle and copy into slides."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.chart import BarChart, LineChart, Reference
from openpyxl.chart.data_source import AxDataSource, NumDataSource, NumRef, StrRef
from openpyxl.chart.error_bar import ErrorBars
from openpyxl.chart.shapes import GraphicalProperties
from openpyxl.drawing.line import LineProperties
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._write_only import WriteOnlyWorksheet
from openpyxl.worksheet.properties import PageSetupProperties

from ..data.tables.writing import MAX_XLSX_CHARACTERS, MAX_XLSX_ROWS, create_xlsx_cell
from ..utils.formatting import replace_control_characters
from .breakdowns import Breakdowns
from .charts import get_axis_limit

if TYPE_CHECKING:
    from .summary import Summary

MAX_BAR_LABELS = 15
MAX_SERIES_LABELS = 6
MAX_CHART_GROUPS = 12
MAX_CHARTED_FAMILIES = 20
CHART_WIDTH_CM = 17
CHART_HEIGHT_CM = 10
CHART_COLUMN_COUNT = 10  # the worksheet columns and rows that a chart and its margin take
CHART_ROW_COUNT = 21
SERIES_COLORS = ("2B6CB0", "E69F00", "009E73", "CC79A7", "D55E00", "888888")
GRID_COLOR = "E2E5EA"
FIRST_LABEL_COLUMN = 3  # in the sheets by group and by period


def write_workbook(summary: "Summary", path: Path) -> None:
    """Write the sheets Summary, Charts, Labels, By group, By period, Examples and Notes, as far as they apply.

    Raises:
        ValueError: If `summary.table` has more rows than a worksheet.
    """
    table = summary.table
    if len(table) > MAX_XLSX_ROWS:
        raise ValueError(f"An xlsx file holds at most {MAX_XLSX_ROWS:,} rows; got {len(table):,}. Write a .csv file.")
    breakdowns = Breakdowns(summary)
    workbook = Workbook(write_only=True)
    with ExitStack() as stack:

        def add_sheet(title: str) -> WriteOnlyWorksheet:
            return stack.enter_context(closing(workbook.create_sheet(title)))

        percent_columns = [table.columns.get_loc(name) for name in ("fraction", "low", "high")]
        _write_rows(add_sheet("Summary"), list(table), table.itertuples(index=False, name=None), percent_columns)
        chart_sheet = add_sheet("Charts")
        chart_sheet.sheet_view.showGridLines = False
        chart_sheet.sheet_properties.pageSetUpPr = PageSetupProperties(fitToPage=True)
        chart_sheet.page_setup.orientation = "landscape"
        chart_columns = [_write_labels(add_sheet("Labels"), breakdowns)]
        if len(breakdowns.group_names) > 1:
            chart_columns.append(_write_groups(add_sheet("By group"), breakdowns))
        if breakdowns.time_axis:
            chart_columns.append(_write_periods(add_sheet("By period"), breakdowns))
        for column_index, charts in enumerate(chart_columns):
            column = get_column_letter(1 + column_index * CHART_COLUMN_COUNT)
            for row_index, chart in enumerate(charts[:MAX_CHARTED_FAMILIES]):
                chart_sheet.add_chart(chart, f"{column}{1 + row_index * CHART_ROW_COUNT}")
        if any(summary.examples.values()):
            _write_examples(add_sheet("Examples"), summary)
        _write_rows(add_sheet("Notes"), [summary.title], ([note] for note in breakdowns.get_notes()))
    workbook.save(path)


def _write_rows(
    sheet: WriteOnlyWorksheet, header: list[str], rows: Iterable[Sequence[Any]], percent_columns: Sequence[int] = ()
) -> None:
    sheet.freeze_panes = "A2"
    header_cells: list[Any] = [create_xlsx_cell(sheet, name) for name in header]
    for column_number, (name, cell) in enumerate(zip(header, header_cells, strict=True), 1):
        width = 70 if name == "text" else 20 if column_number <= 2 else len(name) + 4
        sheet.column_dimensions[get_column_letter(column_number)].width = max(width, 12)
        cell.font = Font(bold=True)
    sheet.append(header_cells)
    for row in rows:
        cells: list[Any] = [
            create_xlsx_cell(sheet, value[:MAX_XLSX_CHARACTERS] if isinstance(value, str) else value) for value in row
        ]
        for index in percent_columns:
            if index < len(cells):
                cells[index] = WriteOnlyCell(sheet, cells[index])
                cells[index].number_format = "0.0%"
        sheet.append(cells)


def _write_labels(sheet: WriteOnlyWorksheet, breakdowns: Breakdowns) -> list[BarChart]:
    """Write each label's statistics over all rows, and return a bar chart for each family."""
    summary = breakdowns.summary
    overall = breakdowns.overall
    family_by_label = {label: name for name, labels in summary.families.items() for label in labels}
    rows = []
    for label_id, label in enumerate(summary.labels):
        fraction, low, high = (float(values[0, label_id]) for values in (overall.fractions, overall.low, overall.high))
        amount = round(overall.amounts[0, label_id].item(), 3)
        rows.append([label, family_by_label.get(label), amount, fraction, low, high, fraction - low, high - fraction])
    header = ["label", "family", summary.unit, "fraction", "low", "high", "error_minus", "error_plus"]
    _write_rows(sheet, header, rows, range(3, 8))

    charts = []
    for family, label_ids in breakdowns.label_ids_by_family.items():
        shown_ids = label_ids[:MAX_BAR_LABELS]  # A family's labels are consecutive, and so are their rows.
        names, fractions, minus, plus = (
            Reference(sheet, column, shown_ids[0] + 2, column, shown_ids[-1] + 2) for column in (1, 4, 7, 8)
        )
        chart = BarChart(barDir="bar", gapWidth=40)
        chart.add_data(fractions)
        chart.series[0].errBars = ErrorBars(
            errValType="cust", minus=NumDataSource(NumRef(str(minus))), plus=NumDataSource(NumRef(str(plus)))
        )
        qualifier = f": the {len(shown_ids)} most frequent" if shown_ids != label_ids else ""
        _format_chart(chart, f"{family or 'labels'}{qualifier}", names)
        chart.legend = None
        chart.y_axis.scaling.max = get_axis_limit(overall.high[0, shown_ids].max())
        chart.y_axis.majorUnit = chart.y_axis.scaling.max / 2
        chart.y_axis.number_format = "0.0%"
        chart.x_axis.scaling.orientation = "maxMin"
        charts.append(chart)
    return charts


def _write_groups(sheet: WriteOnlyWorksheet, breakdowns: Breakdowns) -> list[BarChart]:
    """Write a row of fractions for each group, with the charted groups first, and return a chart for each family."""
    aggregate = breakdowns.by_group
    charted_indices = breakdowns.get_largest_groups(MAX_CHART_GROUPS)
    rows = (
        [breakdowns.group_names[index], round(aggregate.totals[index].item(), 3), *aggregate.fractions[index].tolist()]
        for index in dict.fromkeys([*charted_indices, *range(len(aggregate.keys))])
    )
    _write_fractions(sheet, breakdowns, breakdowns.group_title, rows)
    qualifier = f": the {MAX_CHART_GROUPS} largest" if len(aggregate.keys) > MAX_CHART_GROUPS else ""
    title = f"by {breakdowns.group_title}{qualifier}"
    return _create_series_charts(BarChart, sheet, breakdowns, len(charted_indices), title)


def _write_periods(sheet: WriteOnlyWorksheet, breakdowns: Breakdowns) -> list[LineChart]:
    """Write a row for each period, whose fractions are empty if it has no rows, and return a chart for each family."""
    assert breakdowns.time_axis is not None
    aggregate = breakdowns.by_period
    rows: list[list[object]] = [[name, 0] for name in breakdowns.period_names]
    for index, code in enumerate(aggregate.codes[:, 0].tolist()):
        if code < len(rows):
            rows[code][1:] = [round(aggregate.totals[index].item(), 3), *aggregate.fractions[index].tolist()]
    _write_fractions(sheet, breakdowns, breakdowns.time_axis.column, rows)
    return _create_series_charts(LineChart, sheet, breakdowns, len(rows), f"by {breakdowns.time_axis.period}")


def _write_fractions(
    sheet: WriteOnlyWorksheet, breakdowns: Breakdowns, name: str, rows: Iterable[Sequence[object]]
) -> None:
    header = [name, breakdowns.summary.unit, *breakdowns.summary.labels]
    _write_rows(sheet, header, rows, range(FIRST_LABEL_COLUMN - 1, len(header)))


def _write_examples(sheet: WriteOnlyWorksheet, summary: "Summary") -> None:
    rows = (
        [
            label,
            None if math.isnan(example.probability) else round(example.probability, 4),
            example.text,
            example.origin,
        ]
        for label, examples in summary.examples.items()
        for example in examples
    )
    _write_rows(sheet, ["label", "probability", "text", "origin"], rows)


def _create_series_charts[Chart: (BarChart, LineChart)](
    chart_class: type[Chart], sheet: WriteOnlyWorksheet, breakdowns: Breakdowns, row_count: int, title: str
) -> list[Chart]:
    """Return a chart for each family, with a series for each of its most frequent labels."""
    charts = []
    for family, label_ids in breakdowns.label_ids_by_family.items():
        chart = chart_class()
        for label_id in label_ids[:MAX_SERIES_LABELS]:
            column = FIRST_LABEL_COLUMN + label_id
            chart.add_data(Reference(sheet, column, 1, column, row_count + 1), titles_from_data=True)
        _format_chart(chart, f"{family or 'labels'} {title}", Reference(sheet, 1, 2, 1, row_count + 1))
        chart.legend.position = "b"
        charts.append(chart)
    return charts


def _format_chart(chart: BarChart | LineChart, title: str, categories: Reference) -> None:
    chart.title = replace_control_characters(title)
    chart.title.overlay = False
    chart.width = CHART_WIDTH_CM
    chart.height = CHART_HEIGHT_CM
    chart.varyColors = False
    chart.roundedCorners = False
    chart.display_blanks = "gap"
    chart.x_axis.delete = False  # Without this, Excel hides the axes that openpyxl writes.
    chart.y_axis.delete = False
    chart.y_axis.number_format = "0%"
    chart.y_axis.scaling.min = 0
    chart.y_axis.majorGridlines.spPr = GraphicalProperties(ln=LineProperties(solidFill=GRID_COLOR))
    for series, color in zip(chart.series, SERIES_COLORS, strict=False):
        series.cat = AxDataSource(strRef=StrRef(str(categories)))
        if isinstance(chart, BarChart):
            series.graphicalProperties.solidFill = color
            continue
        series.smooth = False
        series.graphicalProperties.line = LineProperties(solidFill=color, w=19_050)
        series.marker.symbol = "circle"  # A period between two gaps has no line.
        series.marker.size = 4
        series.marker.graphicalProperties = GraphicalProperties(solidFill=color, ln=LineProperties(noFill=True))
