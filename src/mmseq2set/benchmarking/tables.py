"""Writes a benchmark's table as Markdown, CSV, LaTeX and JSON."""

import hashlib
import json
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

from ..data.tables.writing import write_table
from ..evaluation.formatting import (
    METRIC_TITLES,
    ReportTable,
    build_comparison_tables,
    build_confusion_table,
    build_mean_records,
    build_test_record,
    describe_tests,
    format_score,
)
from ..evaluation.ground_truth import Report
from ..utils.files import check_output_path, write_directory_atomically
from ..utils.formatting import escape_markdown, format_markdown_table

COST_TITLES = {"weights": "weights", "train_rows_a_second": "train rows/s", "predict_rows_a_second": "predict rows/s"}
TABLE_SUFFIXES = ("md", "csv", "tex")
CHECKSUMS_KEY = "file_checksums"  # in the JSON file; identifies the files that a later benchmark may replace


def build_benchmark_table(result: Report) -> ReportTable:
    """Return one line for each system: its scores, its difference from the first system, its costs and settings."""
    reference_name = next(iter(result["systems"]))
    first_metric = result["scores"][0]
    records = build_mean_records(result, result["scores"])
    for record, (name, system) in zip(records, result["systems"].items(), strict=False):  # the baseline is last
        test = dict.fromkeys(("difference", "p over runs", "p over rows"), "")
        if "difference" in system.get(first_metric, {}):
            test = build_test_record(system[first_metric])
        record[f"{METRIC_TITLES[first_metric]} minus {reference_name}'s"] = test.pop("difference")
        record |= test
        if name in result["runs"]:
            run = result["runs"][name]
            record |= {title: "" if run[key] is None else f"{run[key]:,.0f}" for key, title in COST_TITLES.items()}
            record |= _format_choice(result, name)
    means = build_comparison_tables(result, result["scores"])[0]
    test_notes = describe_tests(result) if len(result["systems"]) > 1 else []
    title = f"{means.title}, pooled over {len(result['by_fold'])} folds" if result["by_fold"] else means.title
    return ReportTable.from_records(title, records, [*means.notes, *test_notes, *_iterate_notes(result)])


def build_fold_tables(result: Report) -> list[ReportTable]:
    """Return the first metric in each fold, and each system's pooled confusion matrices, if there are folds."""
    if not result["by_fold"]:
        return []
    metric = result["scores"][0]
    sections = result["by_fold"].values()
    columns = [
        [section["systems"][name].get(metric, {}).get("mean") for section in sections] for name in result["systems"]
    ]
    lines = [["group" if result["leave_one_group_out"] else "fold", "rows", *result["systems"]]]
    for (name, section), *scores in zip(result["by_fold"].items(), *columns, strict=True):
        lines.append([name, f"{section['rows']:,}", *map(format_score, scores)])
    lines.append(["mean over folds", "", *map(_format_fold_mean, columns)])
    tables = [ReportTable(f"{METRIC_TITLES[metric]} by fold", lines)]
    for name, matrices in result["confusion"].items():
        run_count = len(result["systems"][name]["micro_f1"]["runs"])
        subject = name if run_count == 1 else f"{name}, summed over {run_count} runs"
        tables += [build_confusion_table(f"{group} for {subject}", matrix) for group, matrix in matrices.items()]
    return [table for table in tables if len(table.lines) > 1]


def _format_fold_mean(scores: Sequence[float | None]) -> str:
    values = [score for score in scores if score is not None]
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""


def _format_choice(result: Report, system: str) -> dict[str, str]:
    """Return the value of each tuned setting, or each value with the number of folds that chose it."""
    choice = result["runs"].get(system, {}).get("choice", {})
    if not result["by_fold"]:
        return {setting: str(value) for setting, value in choice.items()}
    return {
        setting: ", ".join(f"{value} in {count}" for value, count in Counter(map(str, values)).most_common())
        for setting, values in choice.items()
    }


def _iterate_notes(result: Report) -> Iterator[str]:
    precision_modes = " or ".join(dict.fromkeys(run["precision_mode"] for run in result["runs"].values()))
    yield (
        f"Speeds are on {result['device']}, for one system at a time, with prediction in {precision_modes}. "
        "Frozen encoders are not counted."
    )
    if result["settings"]:
        yield f"Settings that override every recipe's: {', '.join(_format_settings(result['settings']))}."
    if result["tune"]:
        grid = " and ".join(_format_settings(result["tune"]))
        metric = METRIC_TITLES[result["scores"][0]]
        yield f"Each system tried {grid} with seed 1, and kept the values with the best {metric} on validation."
    if result["by_fold"]:
        held_out = "one group" if result["leave_one_group_out"] else "some rows, with all others of their group"
        yield f"Each fold holds out {held_out}. Its model is trained, tuned and calibrated on the remaining rows alone."
    if row_count := sum(section["excluded_rows"] for section in result["by_fold"].values()):
        yield f"Duplicates of held-out rows were left out of training, in all folds together: {row_count:,}."
    for failure in result["failures"]:
        yield f"Failed: {failure}"


def _format_settings(settings: Mapping[str, object]) -> Iterator[str]:
    """Yield each setting as `NAME=VALUE`, as on the command line."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from (f"{name}.{setting}" for setting in _format_settings(value))
        elif isinstance(value, list | tuple):
            yield f"{name}={','.join(map(str, value))}"
        else:
            yield f"{name}={value}"


def check_table_paths(directory: Path, name: str, *, overwrite: bool) -> None:
    """Raise a `ValueError` if `write_tables` would replace a file, other than the unedited output of a benchmark."""
    json_path = directory / f"{name}.json"
    try:
        checksums = json.loads(json_path.read_bytes())[CHECKSUMS_KEY]
    except (OSError, ValueError, KeyError, TypeError):
        checksums = {}
    check_output_path(json_path, overwrite=overwrite or bool(checksums))
    for suffix in TABLE_SUFFIXES:
        path = directory / f"{name}.{suffix}"
        is_unedited = path.is_file() and _compute_checksum(path) == checksums.get(suffix)
        check_output_path(path, overwrite=overwrite or is_unedited)


def write_tables(directory: Path, name: str, result: Report, *, overwrite: bool) -> None:
    """Write the result of `benchmark` to `name.md`, `name.csv`, `name.tex` and `name.json` in `directory`."""
    check_table_paths(directory, name, overwrite=overwrite)
    table = build_benchmark_table(result)
    header, *rows = table.lines
    paragraphs = []
    for title, lines, notes in (table, *build_fold_tables(result)):
        paragraphs += [f"{escape_markdown(title)}.", format_markdown_table(lines[0], lines[1:])]
        paragraphs += map(escape_markdown, notes)
    latex = tabulate(rows, header, "latex_booktabs", disable_numparse=True).replace("±", r"$\pm$")
    latex = latex.replace("\n [", "\n {}[")  # LaTeX would read a bracket after a line break as its length argument
    csv_rows = [_build_csv_row(result, system) for system in result["systems"]]
    with write_directory_atomically(directory, commit_last=f"{name}.json") as staging:
        (staging / f"{name}.md").write_text("\n\n".join(paragraphs) + "\n", "utf-8")
        (staging / f"{name}.tex").write_text(latex + "\n", "utf-8")
        write_table(staging / f"{name}.csv", csv_rows, overwrite=False)
        checksums = {suffix: _compute_checksum(staging / f"{name}.{suffix}") for suffix in TABLE_SUFFIXES}
        content = json.dumps(result | {CHECKSUMS_KEY: checksums}, indent=1, default=str)
        (staging / f"{name}.json").write_text(content + "\n", "utf-8")


def _compute_checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _build_csv_row(result: Report, system: str) -> dict[str, object]:
    summaries = result["systems"][system]
    run = result["runs"].get(system, {})
    row: dict[str, object] = {"system": system, "runs": len(summaries["micro_f1"]["runs"])}
    for metric in result["scores"]:
        summary = summaries.get(metric, {})  # a system without probabilities has no ranking metric
        low, high = summary.get("interval") or (None, None)
        summary = summary | {"low": low, "high": high}
        row[metric] = summary.get("mean")
        for key in ("spread", "difference", "low", "high", "p_over_runs", "p_over_rows"):
            row[f"{metric}_{key}"] = summary.get(key)
    row |= {key: run.get(key) for key in COST_TITLES}
    return row | _format_choice(result, system)
