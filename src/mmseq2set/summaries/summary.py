"""`summarize`, and the `Summary` that it returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from ..data.strings import normalize_name
from ..data.tables.reading import ReadOptions
from ..data.tables.writing import write_table
from ..utils.arguments import name_arguments_in_errors
from ..utils.files import check_output_path, write_atomically
from ..utils.formatting import format_list
from .aggregation import Aggregate, Observations, aggregate_labels
from .dates import DATE_ORDERS
from .examples import Example, Timeline, read_example_texts, select_examples, select_timelines
from .grouping import Grouping, group_by_period, group_by_value, parse_grouping
from .reading import PredictionSource, PredictionTable, read_predictions

SUMMARY_SUFFIXES = (".csv", ".xlsx", ".html")
UNITS = ("rows", "seconds")
STATISTIC_COLUMNS = ("label", "row_count", "fraction", "low", "high", "seconds")
MAX_EXAMPLE_COUNT = 100


@dataclass(eq=False, repr=False)
class Summary:
    """How often each label occurs in each group. `summarize` creates it.

    Attributes:
        title: The heading of a report.
        labels: The labels by family, and within one by decreasing frequency. Those that no row has come last.
        families: The labels of each family that some row has. It is empty if the predictions have no families.
        groupings: The groups of each `by` column.
        observations: The rows that are counted.
        examples: The most confident rows of each label.
        timelines: The first recordings that have one.
        timeline_count: The number of all such recordings.
        notes: Sentences about the rows that are not counted, or are counted in a particular way.
    """

    title: str
    labels: list[str]
    families: dict[str, list[str]]
    groupings: list[Grouping]
    observations: Observations
    examples: dict[str, list[Example]]
    timelines: list[Timeline]
    timeline_count: int
    notes: list[str]

    @property
    def unit(self) -> str:
        """What the fractions are fractions of: `"rows"` or `"seconds"`."""
        return "rows" if self.observations.durations is None else "seconds"

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each group and label: the `by` columns, `label`, `row_count`, `fraction`, `low` and `high`.

        `row_count` is the number of rows with the label, and `low` to `high` is the 95% interval of `fraction`. If
        the unit is seconds, the last column is `seconds`. A group or a period without rows is absent.
        """
        aggregate = self.aggregate_labels(self.groupings)
        columns: dict[str, object] = {}
        for grouping, codes in zip(self.groupings, aggregate.codes.T, strict=True):
            name = grouping.column
            while name.casefold() in STATISTIC_COLUMNS or name in columns:
                name = f"input_{name}"
            columns[name] = np.array(grouping.values, object)[codes.repeat(len(self.labels))]
        columns["label"] = self.labels * len(aggregate.keys)
        columns["row_count"] = aggregate.row_counts.ravel()
        columns["fraction"] = aggregate.fractions.ravel()
        columns["low"] = aggregate.low.ravel()
        columns["high"] = aggregate.high.ravel()
        if self.unit == "seconds":
            columns["seconds"] = aggregate.amounts.ravel().round(3)
        return pd.DataFrame(columns)

    def aggregate_labels(self, groupings: Sequence[Grouping] = ()) -> Aggregate:
        """Return the statistics by some of `self.groupings`, or by default those of all rows together."""
        return aggregate_labels(self.observations, groupings)

    def to_html(self) -> str:
        """Return the report as one HTML page, which has no script and loads no other file."""
        from .html_report import render_report

        return render_report(self)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the summary atomically.

        Args:
            path: A `.csv` file for `table`, an `.xlsx` file for `table` with charts, or an `.html` file for the report.
            overwrite: Whether an existing file may be replaced.

        Raises:
            ValueError: If the suffix is unsupported, the file exists without `overwrite`, or xlsx cannot hold `table`.
        """
        path = Path(path)
        check_summary_path(path, overwrite=overwrite)
        suffix = path.suffix.lower()
        if suffix == ".csv":
            columns = list(self.table)
            rows = (dict(zip(columns, row, strict=True)) for row in self.table.itertuples(index=False, name=None))
            write_table(path, rows, overwrite=overwrite)
            return
        with write_atomically(path, overwrite=overwrite) as temporary_path:
            if suffix == ".html":
                temporary_path.write_text(self.to_html(), "utf-8")
            else:
                from .workbook import write_workbook  # imports openpyxl, which is slow

                write_workbook(self, temporary_path)

    def __repr__(self) -> str:
        return repr(self.table)


def check_summary_path(path: Path, *, overwrite: bool) -> None:
    """Raise `ValueError` if `Summary.save` would not write to `path`."""
    if path.suffix.lower() not in SUMMARY_SUFFIXES:
        raise ValueError(f"Cannot write {path.name}. End its name with one of {', '.join(SUMMARY_SUFFIXES)}.")
    check_output_path(path, overwrite=overwrite)


@name_arguments_in_errors()
def summarize(
    predictions: PredictionSource,
    by: str | Sequence[str] = (),
    *,
    family: str | None = None,
    labels: str | Sequence[str] = (),
    unit: str | None = None,
    date_order: str | None = None,
    time_zone: str | None = None,
    text_column: str | None = None,
    example_count: int = 3,
    title: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Summary:
    """Compute the fraction of rows, or of seconds, with each label, by group and by period.

    >>> summary = summarize("predictions.xlsx", by=["product", "date:month"])
    >>> summary.table.query("label == 'anger'")
    >>> summary.save("summary.html")

    Args:
        predictions: A file that `mmseq2set predict` wrote, a data frame of one, or predictions of the pipeline.
        by: Columns to group by. `COLUMN:day`, `:week`, `:month`, `:quarter` or `:year` groups dates. The default for
            timelines is the recording and the speaker.
        family: The only family of labels to include.
        labels: The only labels to include.
        unit: `"seconds"` weights each utterance by its duration. `"rows"` counts each input once, a recording with its
            own labels. The default is seconds if every row is an utterance, or if `by` has `speaker`.
        date_order: `"dmy"`, `"mdy"` or `"ymd"`, for dates such as 01/02/2024. By default it is inferred.
        time_zone: A zone such as `"Europe/Berlin"`, to which times with a UTC offset are converted. By default, each
            time counts on the date that it shows.
        text_column: The column that examples quote. By default it is inferred.
        example_count: The number of examples of each label. With 0, a report quotes no text.
        title: The heading of a report. By default it names the file.
        encoding: The encoding of a text file, if it is not UTF-8.
        sheet: The worksheet to read, if a workbook has several tables.

    Returns:
        The summary. A row in which the model had nothing to read, such as a blank text, is not counted.

    Raises:
        AmbiguousDateError: A `ValueError`, if the periods depend on a `date_order` that is not given.
        ValueError: If `predictions` holds none, or a column, label, date or option is invalid.
    """
    for name, value, choices in (("unit", unit, UNITS), ("date_order", date_order, DATE_ORDERS)):
        if value not in (None, *choices):
            raise ValueError(f"{name} must be one of {format_list(choices)}; got {value!r}.")
    if not 0 <= example_count <= MAX_EXAMPLE_COUNT:
        raise ValueError(f"The number of examples must be from 0 to {MAX_EXAMPLE_COUNT}; got {example_count}.")
    all_rows = read_predictions(predictions, ReadOptions(encoding=encoding, sheet=sheet))
    try:
        periods = _resolve_columns(all_rows, [by] if isinstance(by, str) else by)
    except ValueError as error:
        if all_rows.input_columns or isinstance(predictions, str | os.PathLike):
            raise
        raise ValueError(f"{error} The pipeline keeps the input's columns with `keep_columns=True`.") from None
    rows, unit, notes = _select_rows(all_rows, unit, "speaker" in map(normalize_name, periods))

    groupings = [
        group_by_period(rows.table, column, period, date_order, time_zone)
        if period
        else group_by_value(column, rows.table.get_texts(column))
        for column, period in periods.items()
    ]
    if unit == "seconds":
        groupings = groupings or _group_by_speaker(rows)
        counted_rows = np.arange(len(rows.table))
        sets = rows.sets
        durations = np.diff(rows.time_ranges)[:, 0]
    else:
        counted_rows = _find_first_rows(rows, groupings)
        sets = rows.get_input_sets()
        durations = None
    amounts = sets[counted_rows].sum(axis=0) if durations is None else durations @ sets
    label_ids, families = _select_labels(rows, amounts, family, [labels] if isinstance(labels, str) else labels)

    texts = read_example_texts(rows, text_column, periods)
    examples = {
        rows.labels[label_id]: select_examples(
            rows, texts, periods, label_id, sets[:, label_id] & rows.sets[:, label_id], example_count
        )
        for label_id in label_ids
    }
    file_name = Path(predictions).name if isinstance(predictions, str | os.PathLike) else "the predictions"
    return Summary(
        title=title or f"Summary of {file_name}",
        labels=[rows.labels[label_id] for label_id in label_ids],
        families=families,
        groupings=[grouping.select_rows(counted_rows) for grouping in groupings],
        observations=Observations(sets[np.ix_(counted_rows, label_ids)], durations, rows.input_indices[counted_rows]),
        examples=examples,
        timelines=select_timelines(rows, label_ids),
        timeline_count=len(np.unique(rows.input_indices[rows.is_utterance])),
        notes=notes,
    )


def _resolve_columns(predictions: PredictionTable, specifications: Sequence[str]) -> dict[str, str | None]:
    """Return the period, or None, of each column in `by`."""
    periods: dict[str, str | None] = {}
    for specification in specifications:
        column, period = parse_grouping(predictions, specification)
        if column in periods:
            raise ValueError(f"--by names the column {column!r} twice. Pass it once.")
        periods[column] = period
    return periods


def _select_rows(
    predictions: PredictionTable, unit: str | None, is_by_speaker: bool
) -> tuple[PredictionTable, str, list[str]]:
    """Return the rows to count, the unit, and notes on the other rows."""
    source = predictions.table.source
    notes = []
    has_input = predictions.has_input | predictions.is_utterance
    if not has_input.any():
        raise ValueError(f"No row of {source} had an input for the model. Run `predict` with the right --text-column.")
    if not has_input.all():
        notes.append(f"Rows with nothing to read, such as a blank text, are not counted: {(~has_input).sum():,}.")
        predictions = predictions.select_rows(has_input)

    is_utterance = predictions.is_utterance
    unit = unit or ("seconds" if is_utterance.all() or (is_by_speaker and is_utterance.any()) else "rows")
    if unit == "rows":
        if is_utterance.any():
            notes.append("Each recording counts once, with the labels of the whole recording.")
        return predictions, unit, notes
    has_duration = np.diff(predictions.time_ranges)[:, 0] > 0
    if not has_duration.any():
        raise ValueError(f"{source} has no timeline, so it has no seconds to count. Run `predict` with --timeline.")
    if not is_utterance.all():
        count = (~is_utterance).sum()
        notes.append(f"Rows without a timeline are not counted: {count:,}. `predict --timeline` gives each one.")
    return predictions.select_rows(has_duration), unit, notes


def _group_by_speaker(predictions: PredictionTable) -> list[Grouping]:
    """Group by recording too, since speaker 1 is another person in each."""
    groupings = []
    if predictions.name_column:
        groupings.append(group_by_value(predictions.name_column, predictions.input_names))
    speakers = predictions.get_texts("speaker")
    if any(speakers):
        groupings.append(group_by_value("speaker", speakers))
    return groupings


def _find_first_rows(predictions: PredictionTable, groupings: Sequence[Grouping]) -> np.ndarray:
    """Return the index of each input's first row."""
    first_rows = np.unique(predictions.input_indices, return_index=True)[1]
    for grouping in groupings:
        if (grouping.codes != grouping.codes[first_rows][predictions.input_indices]).any():
            raise ValueError(
                f"The column {grouping.column!r} varies within a recording, so recordings cannot be counted by it. "
                "Pass --unit 'seconds'."
            )
    return first_rows


def _select_labels(
    predictions: PredictionTable, amounts: np.ndarray, family: str | None, requested_labels: Sequence[str]
) -> tuple[list[int], dict[str, list[str]]]:
    """Return the ids of the labels to include, in the order of `Summary.labels`, and their families."""
    labels = predictions.labels
    family_by_label = {label: name for name, members in predictions.families.items() for label in members}
    label_ids = list(range(len(labels)))
    if family is not None:
        family = _match_name(family, list(predictions.families), "family", predictions)
        label_ids = [label_id for label_id in label_ids if family_by_label.get(labels[label_id]) == family]
        if not label_ids:
            raise ValueError(f"No row of {predictions.table.source} has a label of the family {family!r}.")
    if requested_labels:
        available_labels = [labels[label_id] for label_id in label_ids]
        selected_labels = {_match_name(label, available_labels, "label", predictions) for label in requested_labels}
        label_ids = [label_id for label_id in label_ids if labels[label_id] in selected_labels]

    family_ranks: dict[str | None, int] = {name: rank for rank, name in enumerate(predictions.families)}

    def get_sort_key(label_id: int) -> tuple[bool, int, float]:
        family_rank = family_ranks.get(family_by_label.get(labels[label_id]), len(family_ranks))
        return not amounts[label_id], family_rank, -amounts[label_id]

    label_ids.sort(key=get_sort_key)
    families: dict[str, list[str]] = {}
    for label_id in label_ids:
        if amounts[label_id] and labels[label_id] in family_by_label:
            families.setdefault(family_by_label[labels[label_id]], []).append(labels[label_id])
    return label_ids, families


def _match_name(name: str, available_names: list[str], kind: str, predictions: PredictionTable) -> str:
    for available_name in available_names:
        if normalize_name(available_name) == normalize_name(name):
            return available_name
    remedy = f"It has {format_list(available_names, 100)}" if available_names else f"Omit --{kind}"
    raise ValueError(f"{predictions.table.source} has no {kind} {name!r}. {remedy}.")
