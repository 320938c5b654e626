"""Renders a summary as one HTML page with inline CSS and SVG. The template escapes every value."""

from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from ..utils.formatting import format_speaker
from . import charts
from .aggregation import Aggregate
from .breakdowns import Breakdowns
from .charts import TrendAxes, get_axis_limit, get_timeline_path
from .examples import Timeline, format_duration

if TYPE_CHECKING:
    from .summary import Summary

MAX_LABELS_PER_FAMILY = 100
MAX_BAR_GROUPS = 10
MAX_TABLE_GROUPS = 24
MAX_TABLE_CELLS = 400
MAX_LINE_GROUPS = 6
MIN_RELIABLE_TOTAL = 10  # rows or seconds; a colour or a line without an interval would emphasize the noise in fewer
MIN_EMPHASIZED_ROW_COUNT = 5  # Among hundreds of cells, some with fewer exceed the overall fraction by chance.
MIN_CHARTED_ROW_COUNT = 10  # A label that is below both of these gets only its examples.
MIN_CHARTED_FRACTION = 0.01


class Cell(NamedTuple):
    """The statistics of one label in one group."""

    amount: str  # such as "12 of 340"
    fraction: float
    low: float
    high: float
    is_reliable: bool
    is_above_overall: bool


@dataclass
class _ReportData(Breakdowns):
    """What the template reads."""

    @cached_property
    def shown_label_ids(self) -> dict[str, list[int]]:
        return {name: label_ids[:MAX_LABELS_PER_FAMILY] for name, label_ids in self.label_ids_by_family.items()}

    @property
    def absent_labels(self) -> list[str]:
        return [self.summary.labels[label_id] for label_id in np.flatnonzero(self.overall.row_counts[0] == 0)]

    @cached_property
    def table_groups(self) -> list[int]:
        return list(self.get_largest_groups(MAX_TABLE_GROUPS))

    @cached_property
    def by_group_and_period(self) -> Aggregate:
        return self.summary.aggregate_labels([*self.group_axes, *filter(None, [self.time_axis])])

    @cached_property
    def cell_indices(self) -> dict[int, dict[int, int]]:
        """The indices in `by_group_and_period`, by the index in `by_group` and then by the period's code."""
        group_indices = {key: index for index, key in enumerate(self.by_group.keys)}
        indices: dict[int, dict[int, int]] = {}
        for index, key in enumerate(self.by_group_and_period.keys):
            indices.setdefault(group_indices[key[:-1]], {})[int(self.by_group_and_period.codes[index, -1])] = index
        return indices

    @cached_property
    def line_cell_indices(self) -> dict[int, list[int]]:
        """For each of the largest groups, the indices in `by_group_and_period` of the periods with enough data."""
        totals = self.by_group_and_period.totals
        indices_by_group = {}
        for group in self.get_largest_groups(MAX_LINE_GROUPS):
            dated_indices = [index for code, index in self.cell_indices[group].items() if code < len(self.period_names)]
            if indices := [index for index in dated_indices if totals[index] >= MIN_RELIABLE_TOTAL]:
                indices_by_group[group] = indices
        return indices_by_group

    @property
    def min_reliable_total(self) -> str:
        return f"{MIN_RELIABLE_TOTAL} {self.summary.unit}"

    @property
    def has_period_table(self) -> bool:
        return len(self.by_period.keys) * (len(self.table_groups) + 1) <= MAX_TABLE_CELLS

    def is_rare(self, label_id: int) -> bool:
        has_few_rows = self.overall.row_counts[0, label_id] < MIN_CHARTED_ROW_COUNT
        return has_few_rows and self.overall.fractions[0, label_id] < MIN_CHARTED_FRACTION

    def format_amount(self, amount: float) -> str:
        return f"{amount:,}" if self.summary.unit == "rows" else format_duration(round(amount))

    def get_cell(self, aggregate: Aggregate, index: int, label_id: int) -> Cell:
        total = aggregate.totals[index]
        is_above_overall = (
            aggregate.low[index, label_id] > self.overall.fractions[0, label_id]
            and aggregate.row_counts[index, label_id] >= MIN_EMPHASIZED_ROW_COUNT
        )
        return Cell(
            f"{self.format_amount(aggregate.amounts[index, label_id])} of {self.format_amount(total)}",
            aggregate.fractions[index, label_id],
            aggregate.low[index, label_id],
            aggregate.high[index, label_id],
            total >= MIN_RELIABLE_TOTAL,
            is_above_overall,
        )

    def get_top_groups(self, label_id: int) -> list[tuple[str, Cell]]:
        """Return the groups to show as bars. They are selected by the lower bound, so 1 of 1 does not displace any."""
        indices = np.argsort(-self.by_group.low[:, label_id], stable=True)[:MAX_BAR_GROUPS]
        bars = [(self.group_names[index], self.get_cell(self.by_group, index, label_id)) for index in indices]
        return sorted(bars, key=lambda bar: -bar[1].fraction)

    def get_trend(self, label_id: int) -> dict[str, Any]:
        """Return the chart of all rows over time, with a band for the interval."""
        aggregate = self.by_period
        indices = np.flatnonzero(aggregate.codes[:, 0] < len(self.period_names))
        periods = aggregate.codes[indices, 0]
        fractions, low, high = (
            values[indices, label_id] for values in (aggregate.fractions, aggregate.low, aggregate.high)
        )
        axes = TrendAxes(self.period_names, get_axis_limit(max(fractions.max(), np.quantile(high, 0.9))))
        lines = [(axes.get_line_path(periods, fractions), axes.get_marker_path(periods, fractions))]
        return {"axes": axes, "band": axes.get_band_path(periods, low, high), "lines": lines, "names": []}

    def get_group_trends(self, label_id: int) -> dict[str, Any]:
        """Return the chart with a line for each group of `line_cell_indices`."""
        fractions = self.by_group_and_period.fractions[:, label_id]
        periods = self.by_group_and_period.codes[:, -1]
        series = [(periods[indices], fractions[indices]) for indices in self.line_cell_indices.values()]
        axes = TrendAxes(self.period_names, get_axis_limit(max(values.max() for _, values in series)))
        lines = [(axes.get_line_path(*points), axes.get_marker_path(*points)) for points in series]
        names = [self.group_names[group] for group in self.line_cell_indices]
        return {"axes": axes, "band": "", "lines": lines, "names": names}

    def get_lanes(self, timeline: Timeline) -> dict[str, list[tuple[str, str, str]]]:
        """Return the name, duration and path of each speaker's lanes: all speech, and then each label that occurs."""
        durations = np.diff(timeline.time_ranges)[:, 0]
        lanes = {}
        for speaker in sorted(set(timeline.speakers)):
            is_speaker = timeline.speakers == speaker
            masks = [(format_speaker(speaker) or "speech", is_speaker)]
            for label_id in np.flatnonzero(timeline.sets[is_speaker].any(axis=0)):
                masks.append((self.summary.labels[label_id], is_speaker & timeline.sets[:, label_id]))
            lanes[speaker] = [
                (
                    name,
                    format_duration(round(durations[mask].sum())),
                    get_timeline_path(timeline.time_ranges[mask], timeline.time_ranges.max() or 1),
                )
                for name, mask in masks
            ]
        return lanes


def render_report(summary: "Summary") -> str:
    """Return the HTML page of `summary`."""
    resources = files(__package__)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"percent": _format_percentage, "duration": format_duration, "axis_limit": get_axis_limit}
    template = environment.from_string(resources.joinpath("report.html.jinja").read_text("utf-8"))
    stylesheet = Markup(resources.joinpath("report.css").read_text("utf-8"))
    page = template.render(summary=summary, report=_ReportData(summary), charts=charts, stylesheet=stylesheet)
    return page.encode(errors="replace").decode()  # A title or a label may hold an unpaired surrogate.


def _format_percentage(fraction: float) -> str:
    """Only exact values are shown as 0% and 100%."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    if fraction < 0.0005:
        return "<0.1%"
    return f"{fraction:.1%}" if fraction < 0.9995 else ">99.9%"
