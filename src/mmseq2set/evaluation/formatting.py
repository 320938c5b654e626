"""Formats a report or a comparison as titled tables, for the terminal and for HTML."""

from collections.abc import Iterator, Sequence
from textwrap import indent
from typing import NamedTuple, Self

import numpy as np
from tabulate import tabulate

from ..utils.formatting import replace_control_characters
from .confusion import get_confusion_table
from .ground_truth import Report
from .pooling import POOLED_SPLIT

type Record = dict[str, str]  # one row of a table, by column name

METRIC_TITLES = {
    "micro_f1": "micro-F1",
    "macro_f1": "macro-F1",
    "weighted_f1": "weighted F1",
    "samples_f1": "samples-F1",
    "jaccard": "Acc (Jaccard)",
    "weighted_accuracy": "weighted accuracy",
    "hamming_loss": "Hamming loss",
    "exact_match": "exact match",
    "precision": "micro precision",
    "recall": "micro recall",
    "macro_precision": "macro precision",
    "macro_recall": "macro recall",
    "mean_recall": "mean recall",
    "roc_auc": "ROC-AUC",
    "mean_average_precision": "mAP",
}
COMPARISON_METRICS = (
    "micro_f1",
    "macro_f1",
    "weighted_f1",
    "samples_f1",
    "jaccard",
    "hamming_loss",
    "exact_match",
    "roc_auc",
    "mean_average_precision",
)
COLUMN_SUFFIX_SEPARATOR = "\0"  # the text after it makes a column's key unique, and is not displayed
MAX_LISTED_LABELS = 6
MAX_PRINTED_MATRIX_LABELS = 12  # a larger group's table lists its most frequent confusions
LISTED_CONFUSION_COUNT = 15


class ReportTable(NamedTuple):
    """A titled table.

    Attributes:
        lines: The header, followed by the rows.
        notes: Sentences to display below the table.
    """

    title: str
    lines: list[list[str]]
    notes: Sequence[str] = ()

    @classmethod
    def from_records(cls, title: str, records: list[Record], notes: Sequence[str] = ()) -> Self:
        """Build a table from `records`, without the columns that are empty in all of them."""
        all_keys = dict.fromkeys(key for record in records for key in record)
        keys = [key for key in all_keys if any(record.get(key) for record in records)]
        header = [key.partition(COLUMN_SUFFIX_SEPARATOR)[0] for key in keys]
        rows = [[record.get(key, "") for key in keys] for record in records]
        return cls(title, [header, *rows], notes)

    def format_lines(self, table_format: str) -> str:
        """Return `lines` in one of `tabulate`'s formats."""
        header, *rows = ([replace_control_characters(cell) for cell in line] for line in self.lines)
        return tabulate(rows, header, table_format, disable_numparse=True)


def format_tables(tables: Sequence[ReportTable]) -> str:
    """Return `tables` as plain text."""
    paragraphs = []
    for table in tables:
        title = replace_control_characters(table.title)
        notes = map(replace_control_characters, table.notes)
        paragraphs.append("\n".join([title, indent(table.format_lines("plain"), "  "), *notes]))
    return "\n\n".join(paragraphs)


def build_report_tables(report: Report) -> list[ReportTable]:
    """Return the non-empty tables of a report from `evaluate`, starting with the overall scores."""
    summary = ReportTable.from_records(
        _format_title(report), list(_iterate_summary_records(report)), list(_iterate_summary_notes(report))
    )
    if "by_label" not in report:
        return [summary]
    patterns = report["by_pattern"] if len(report["by_pattern"]) > 1 else {}
    families = report["by_family"] if len(report["by_family"]) > 1 else {}
    tables = [
        summary,
        ReportTable.from_records("By label family", _build_section_records("family", families, "exact_match")),
        ReportTable.from_records(
            "By label",
            [_build_label_record(label, report) for label in report["by_label"]],
            ["Here, constant is the F1 of predicting the label for every row."],
        ),
        ReportTable.from_records(
            "By label group",
            _build_section_records("group", report["by_group"], "exact_match"),
            ["In a single-label group, exact match is the accuracy."],
        ),
        *(build_confusion_table(group, matrix) for group, matrix in report["confusion"].items()),
        ReportTable.from_records("By pattern of modalities", _build_section_records("present", patterns, "jaccard")),
        ReportTable.from_records(
            "With modalities withheld",
            _build_section_records("without", report["withheld"], "jaccard"),
            ["Each line covers the rows that have the modality."],
        ),
        ReportTable.from_records(
            "By missing rate",
            [_build_missing_rate_record(section) for section in report["by_missing_rate"]],
            ["Each line drops that fraction of the rows' modalities at random. Every row keeps at least one."],
        ),
        ReportTable.from_records(
            "By confidence",
            [_build_confidence_record(section) for section in report["by_confidence"]],
            ["Each line scores only the rows whose confidence reaches the threshold."],
        ),
        ReportTable.from_records(
            "The worst rows",
            [
                {"id": row["id"]} | {name: ", ".join(row[name]) or "(no label)" for name in ("true", "predicted")}
                for row in report["worst_rows"]
            ],
            ["`mmseq2set evaluate --errors FILE.csv` lists every misclassified row, with its text."],
        ),
    ]
    return [table for table in tables if len(table.lines) > 1]


def build_confusion_table(subject: str, matrix: Report) -> ReportTable:
    """Return one of the matrices of `compute_confusion_matrices`, or its largest errors if it has many labels."""
    column_names, counts = get_confusion_table(matrix)
    labels = matrix["labels"]
    if len(labels) <= MAX_PRINTED_MATRIX_LABELS:
        rows = [[label, *(f"{count:,}" for count in row)] for label, row in zip(labels, counts, strict=True)]
        notes = ["Each line is a true label, and each column a predicted one."]
        return ReportTable(f"Confusion matrix of {subject}", [["true", *column_names], *rows], notes)
    np.fill_diagonal(counts, 0)
    largest_cells = np.argsort(-counts, axis=None, kind="stable")[:LISTED_CONFUSION_COUNT]
    rows = [
        [labels[true_index], column_names[predicted_index], f"{counts[true_index, predicted_index]:,}"]
        for true_index, predicted_index in zip(*np.unravel_index(largest_cells, counts.shape), strict=True)
        if counts[true_index, predicted_index]
    ]
    return ReportTable(f"The most frequent confusions of {subject}", [["true", "predicted", "rows"], *rows])


def build_comparison_tables(result: Report, metrics: Sequence[str] = COMPARISON_METRICS) -> list[ReportTable]:
    """Return the tables of `metrics` for a result of `compare`, starting with the mean scores."""
    notes = ["Mean ± standard deviation over runs.", *describe_constant_baseline(result)]
    tables = [ReportTable.from_records(_format_title(result), build_mean_records(result, metrics), notes)]
    reference_name, *other_names = result["systems"]
    if other_names:
        records = [
            {"system": name, "score": METRIC_TITLES[metric]} | build_test_record(result["systems"][name][metric])
            for name in other_names
            for metric in metrics
            if "difference" in result["systems"][name].get(metric, {})
        ]
        tables.append(ReportTable.from_records(f"Each system minus {reference_name}", records, describe_tests(result)))
    for prefix, key in (("Label family", "by_family"), ("Label group", "by_group"), ("Present", "by_pattern")):
        sections = result[key]
        if len(sections) > 1:
            for name, section in sections.items():
                title = f"{prefix}: {name} ({section['rows']:,} rows)"
                tables.append(ReportTable.from_records(title, build_mean_records(section, metrics)))
    return tables


def build_mean_records(section: Report, metrics: Sequence[str]) -> list[Record]:
    """Return the mean and standard deviation of `metrics` for each system, and then for the constant baseline."""
    records = []
    for name, system in section["systems"].items():
        record = {"system": name, "runs": str(len(system["micro_f1"]["runs"]))}
        record |= {METRIC_TITLES[metric]: _format_mean(system.get(metric)) for metric in metrics}
        records.append(record)
    if section["constant"]:
        scores = {METRIC_TITLES[metric]: format_score(section["constant"].get(metric)) for metric in metrics}
        records.append({"system": "best constant"} | scores)
    return records


def build_test_record(summary: Report) -> Record:
    """Return the difference and the p-values in `summary`, which `compare` gives for one system and metric."""
    return {
        "difference": format_score(summary["difference"], summary["interval"], sign="+"),
        "p over runs": _format_p_value(summary["p_over_runs"]),
        "p over rows": _format_p_value(summary["p_over_rows"]),
    }


def describe_tests(result: Report) -> list[str]:
    """Return the notes for a table with the columns of `build_test_record`."""
    return [*_describe_intervals(result), "p is from two-sided paired t-tests, uncorrected for multiple comparisons."]


def describe_constant_baseline(report: Report) -> list[str]:
    """Return the notes for a table that has the constant baseline's scores."""
    if not report["constant"]:
        return ["There is no constant baseline, since the dataset has no other split to choose it on."]
    labels = _format_labels(report["constant_answers"]["micro_f1"])
    split = "these rows" if report["constant_split"] == POOLED_SPLIT else report["constant_split"]
    return [
        "The constant baseline predicts the same labels for every row. A useful system must beat it.",
        f"Each score has the set that was best on {split}. For micro-F1 that is: {labels}.",
        "Precision and recall have the set that was chosen for their F1.",
    ]


def _describe_intervals(report: Report) -> list[str]:
    if not report["resamples"]:
        return []
    group_count = report["row_groups"]
    if group_count == 1:
        return ["All rows are in one group, so the intervals cannot estimate the variance between groups."]
    units = f"{group_count:,} groups of rows" if group_count < report["rows"] else "rows"
    return [f"Brackets hold 95% intervals from {report['resamples']:,} resamples of the {units}."]


def _iterate_summary_records(report: Report) -> Iterator[Record]:
    entries = [(title, report, metric) for metric, title in METRIC_TITLES.items() if metric in report]
    for name in report["group_accuracy"]:
        entries.append((f"accuracy of {name}", report["by_group"][name], "exact_match"))
        entries.append((f"mean recall of {name}", report["by_group"][name], "mean_recall"))
    for title, section, metric in entries:
        yield {
            "score": title,
            "system": format_score(section[metric], _get_metric(section, "intervals", metric)),
            "constant": format_score(_get_metric(section, "constant", metric)),
            "system minus constant": _format_interval(_get_metric(section, "over_constant", metric), sign="+"),
        }
    for metric in ("log_likelihood", "calibration_error", "coverage"):
        if report.get(metric) is not None:
            yield {"score": metric.replace("_", " "), "system": format_score(report[metric])}


def _iterate_summary_notes(report: Report) -> Iterator[str]:
    if report.get("training_dataset"):
        yield f"The model was trained on the dataset {report['training_dataset']}."
        if report["split"] == POOLED_SPLIT:
            yield "Every split is scored. If the model was trained on some of these rows, the scores are too high."
    if "precision_mode" in report:
        yield f"The model ran in {report['precision_mode']}."
    if "asked_recall" in report:
        yield (
            f"The requested recall is {report['asked_recall']:g}. On average, the predictions contain "
            f"{report['row_recall']:.3f} of a row's true labels, and have {report['labels_per_answer']:.1f} labels."
        )
        yield "Micro recall differs from that, since it gives more weight to rows with more labels."
    elif "asked_threshold" in report:
        yield f"The predictions are the labels whose probability is above {report['asked_threshold']:g}."
    elif "decision" in report:
        yield f"The decision rule is {report['decision']}."
    yield from describe_constant_baseline(report)
    yield from _describe_intervals(report)
    if report["unrated_cells"]:
        yield f"Unannotated label cells count in no score: {report['unrated_cells']:,}."
    if report["unrated_labels"]:
        yield f"Labels that are annotated in no row are omitted: {_format_labels(report['unrated_labels'])}."
    if report["unscored_labels"]:
        yield f"Labels that the dataset lacks are not scored: {_format_labels(report['unscored_labels'])}."
    if row_count := report.get("rows_with_bounded_likelihood"):
        yield f"The log likelihood is a lower bound, since {row_count:,} true sets are too large to sum exactly."
    if row_count := report.get("out_of_fold_rows"):
        yield f"The model was trained on {row_count:,} of these rows, so their out-of-fold predictions are scored."
    if row_count := report.get("rows_without_input"):
        yield f"{row_count:,} rows have no modality that the model reads, and got its prior."


def _build_label_record(label: str, report: Report) -> Record:
    scores = report["by_label"][label]
    return {
        "label": label,
        "rows": f"{scores['support']:,}",
        "predicted": f"{scores['predicted']:,}",
        "F1": format_score(scores["f1"], scores.get("f1_interval")),
        "constant": format_score(scores["constant_f1"]),
        "precision": format_score(scores["precision"]),
        "recall": format_score(scores["recall"]),
        "ROC-AUC": format_score(scores.get("roc_auc")),
        "AP": format_score(scores.get("average_precision")),
        "calibration error": format_score(scores.get("calibration_error")),
        "annotated": f"{scores['rated']:,}" if report["unrated_cells"] else "",
    }


def _build_confidence_record(section: Report) -> Record:
    record = {"rows retained": f"{section['share']:.0%}", "minimum confidence": format_score(section["confidence"])}
    for metric in ("micro_f1", "precision", "recall", "exact_match"):
        record[METRIC_TITLES[metric]] = format_score(section[metric])
    return record


def _build_missing_rate_record(section: Report) -> Record:
    record = {"missing rate": f"{section['missing_rate']:.0%}"}
    for metric in ("micro_f1", "macro_f1", "weighted_f1", "jaccard", "roc_auc"):
        record[METRIC_TITLES[metric]] = format_score(section.get(metric))
    return record | _build_accuracy_record(section)


def _build_accuracy_record(section: Report) -> Record:
    return {f"accuracy of {group}": format_score(accuracy) for group, accuracy in section["group_accuracy"].items()}


def _build_section_records(name_column: str, sections: dict[str, Report], last_metric: str) -> list[Record]:
    """Return one record for each of `sections`, with its micro-F1, macro-F1 and `last_metric`."""
    records = []
    for name, section in sections.items():
        record = {name_column: name, "rows": f"{section['rows']:,}"}
        for metric in ("micro_f1", "macro_f1", last_metric):
            interval = _get_metric(section, "intervals", metric) if metric == "micro_f1" else None
            record[METRIC_TITLES[metric]] = format_score(section[metric], interval)
            record[f"constant{COLUMN_SUFFIX_SEPARATOR}{metric}"] = format_score(
                _get_metric(section, "constant", metric)
            )
            if metric == "micro_f1" and "change" in section:
                change_interval = _get_metric(section, "change_intervals", metric)
                record["change"] = format_score(section["change"][metric], change_interval, sign="+")
        if name_column in ("present", "without"):
            record |= _build_accuracy_record(section)
        else:
            record[METRIC_TITLES["roc_auc"]] = format_score(section.get("roc_auc"))
        records.append(record)
    return records


def _get_metric[Value](section: dict[str, dict[str, Value] | None], key: str, metric: str) -> Value | None:
    """Return `section[key][metric]`, or `None` if `section[key]` is missing or `None`."""
    return (section.get(key) or {}).get(metric)


def _format_title(report: Report) -> str:
    row_count = f"{report['rows']:,}"
    rows = f"all {row_count} rows" if report["split"] == POOLED_SPLIT else f"{row_count} {report['split']} rows"
    return f"Scores on {rows} of generated data" if report["generated"] else f"Scores on {rows}"


def _format_labels(labels: list[str]) -> str:
    text = ", ".join(labels[:MAX_LISTED_LABELS]) or "no label"
    return f"{text}, ..." if len(labels) > MAX_LISTED_LABELS else text


def format_score(value: float | None, interval: Sequence[float] | None = None, sign: str = "") -> str:
    """Return `value` to three decimals with its `interval`, or "" for `None`."""
    if value is None:
        return ""
    return f"{value:{sign}.3f} {_format_interval(interval, sign)}".rstrip()


def _format_mean(summary: Report | None) -> str:
    if summary is None:
        return ""
    return f"{summary['mean']:.3f}" + ("" if summary["spread"] is None else f" ± {summary['spread']:.3f}")


def _format_interval(interval: Sequence[float] | None, sign: str) -> str:
    return f"[{interval[0]:{sign}.3f}, {interval[1]:{sign}.3f}]" if interval else ""


def _format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return ""
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"
