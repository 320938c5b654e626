"""The views of a summary that the HTML report and the workbook both chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..data.strings import normalize_name
from ..utils.formatting import format_speaker
from .aggregation import Aggregate
from .grouping import Grouping

if TYPE_CHECKING:
    from .summary import Summary

BLANK_GROUP_NAME = "(blank)"


@dataclass
class Breakdowns:
    """A summary over all rows, by group, and by period.

    The first `by` column with a period is the time axis, and a group is a combination of the other columns' values.
    """

    summary: "Summary"

    @cached_property
    def time_axis(self) -> Grouping | None:
        return next((grouping for grouping in self.summary.groupings if grouping.period), None)

    @cached_property
    def group_axes(self) -> list[Grouping]:
        return [grouping for grouping in self.summary.groupings if grouping is not self.time_axis]

    @cached_property
    def overall(self) -> Aggregate:
        return self.summary.aggregate_labels()

    @cached_property
    def by_group(self) -> Aggregate:
        return self.summary.aggregate_labels(self.group_axes)

    @cached_property
    def by_period(self) -> Aggregate:
        return self.summary.aggregate_labels([self.time_axis] if self.time_axis else [])

    @cached_property
    def period_names(self) -> list[str]:
        """Every period of the time axis. Their indices are the codes of `by_period`, except that of blank dates."""
        return self.time_axis.values[:-1] if self.time_axis else []

    @cached_property
    def group_names(self) -> list[str]:
        """The name of each group of `by_group`."""
        return [" · ".join(map(_format_group_value, self.group_axes, key)) for key in self.by_group.keys]

    @property
    def group_title(self) -> str:
        return " and ".join(grouping.column for grouping in self.group_axes)

    @cached_property
    def label_ids_by_family(self) -> dict[str, list[int]]:
        """The labels that some row has. Those without a family are under `""`."""
        family_by_label = {label: name for name, labels in self.summary.families.items() for label in labels}
        label_ids: dict[str, list[int]] = {}
        for label_id in np.flatnonzero(self.overall.row_counts[0]).tolist():
            label_ids.setdefault(family_by_label.get(self.summary.labels[label_id], ""), []).append(label_id)
        return label_ids

    def get_largest_groups(self, max_count: int) -> Sequence[int]:
        """Return the indices in `by_group` of the `max_count` largest groups, in ascending order."""
        return sorted(np.argsort(-self.by_group.totals, stable=True)[:max_count].tolist())

    def get_notes(self) -> list[str]:
        """Return the summary's notes, and what a reader needs to know about the charts."""
        notes = list(self.summary.notes)
        if self.time_axis:
            undated_count = np.count_nonzero(self.time_axis.codes == len(self.period_names))
            if undated_count:
                notes.append(f"Rows without a date are in no chart over time: {undated_count:,}.")
            if self.time_axis.period == "week":
                notes.append("A week is named by its Monday.")
        noun = "rows" if self.summary.unit == "rows" else "seconds of speech"
        notes.append(
            f"Each percentage is of the {noun} in its group or period. Percentages need not add up to 100, since "
            "several labels can apply at once."
        )
        notes.append(
            "The labels are a model's predictions. A 95% interval shows the uncertainty that is due to the amount of "
            "data, and does not cover the model's errors."
        )
        return notes


def _format_group_value(grouping: Grouping, value: str) -> str:
    if not value:
        return BLANK_GROUP_NAME
    return format_speaker(value) if normalize_name(grouping.column) == "speaker" else value
