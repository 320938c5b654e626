"""The plots of a report, for its HTML page and as files."""

import io
import json
import logging
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..model.errors import check_choice
from ..utils.files import check_output_path, write_atomically
from ..utils.formatting import replace_control_characters
from .confusion import get_confusion_table
from .formatting import METRIC_TITLES
from .ground_truth import Report

try:
    from matplotlib import style
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage
except ImportError as error:
    raise ImportError("The HTML report and figures need matplotlib. Run `pip install 'mmseq2set[plots]'`.") from error

logger = logging.getLogger(__name__)

# Draws a report on a figure, and returns the caption.
type PlotFunction = Callable[[Figure, Report], str]

# Each format with its metadata, which omits the date so that the same report gives the same bytes.
FORMAT_METADATA = {
    "pdf": {"CreationDate": None},
    "png": {},
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
}
FILE_STEM_PATTERNS = (
    "label_f1",
    "confusion_*",
    "calibration",
    "confidence",
    "cooccurrence",
    "withheld",
    "missing_rate",
)
MAX_CONFUSION_LABELS = 40
PLOT_STYLE = {
    "text.parse_math": False,  # a label such as $x^$ stays text
    "svg.fonttype": "none",  # the browser renders the text, so every writing system has its glyphs
    "pdf.fonttype": 42,  # publishers reject matplotlib's default, Type 3
    "savefig.dpi": 200,
    "svg.hashsalt": "mmseq2set",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
BLUE = "#2b6cb0"
GRAY = "#6b7280"
ORANGE = "#c05621"
MAX_TICK_LABEL_LENGTH = 28
MAX_ANNOTATED_COLUMNS = 13  # a wider heatmap shows no numbers


class Plot(NamedTuple):
    """A rendered plot. `content` is the file, and `stem` its name."""

    stem: str
    title: str
    caption: str
    content: bytes


def check_figure_directory(directory: Path, figure_format: str, *, overwrite: bool) -> None:
    """Raise a `ValueError` if `write_figures` might not write to `directory`, whatever the report."""
    check_choice("figure_format", figure_format, FORMAT_METADATA)
    if directory.suffix.lower().removeprefix(".") in FORMAT_METADATA and not directory.is_dir():
        raise ValueError(f"`figures` is a directory, which gets one file for each plot; got {directory}.")
    for pattern in FILE_STEM_PATTERNS:
        name = f"{pattern}.{figure_format}"
        for path in (directory / name, *directory.glob(name)):
            check_output_path(path, overwrite=overwrite)


def write_figures(report: Report, directory: Path, figure_format: str, *, overwrite: bool) -> None:
    """Write each plot of `report` as a file in `directory`."""
    file_names = []
    for plot in render_plots(report, figure_format):
        file_names.append(f"{plot.stem}.{figure_format}")
        with write_atomically(directory / file_names[-1], overwrite=overwrite) as temporary_path:
            temporary_path.write_bytes(plot.content)
    logger.info("Wrote %s in %s.", ", ".join(file_names), directory)


def render_plots(report: Report, figure_format: str) -> Iterator[Plot]:
    """Yield each plot that `report` has the data for, in one of the formats of `FORMAT_METADATA`."""
    plot_style = dict(PLOT_STYLE)
    if figure_format != "svg":
        from ..inference.plotting import find_font_families

        names = [list(report[key]) for key in ("by_label", "by_group", "withheld") if key in report]
        plot_style["font.family"] = find_font_families(json.dumps(names, ensure_ascii=False))
    for stem, title, draw_plot in _iterate_plot_functions(report):
        content = io.BytesIO()
        with style.context(["default", plot_style]), warnings.catch_warnings():
            if figure_format == "svg":
                warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            figure = Figure()
            caption = draw_plot(figure, report)
            figure.savefig(content, format=figure_format, metadata=FORMAT_METADATA[figure_format])
        yield Plot(stem, title, caption, content.getvalue())


def _iterate_plot_functions(report: Report) -> Iterator[tuple[str, str, PlotFunction]]:
    """Yield the file stem, title and function of each plot whose key is in `report`."""
    stems = set()
    for group_index, group in enumerate(report.get("confusion", {}), 1):
        stem = "confusion_" + re.sub(r"\W+", "_", group.lower())[:MAX_TICK_LABEL_LENGTH]
        stem = f"{stem}-{group_index}" if stem in stems else stem
        stems.add(stem)
        yield stem, f"Confusion in {group}", partial(_plot_confusion, group=group)
    plots = (
        ("by_label", "label_f1", "F1 by label", _plot_label_f1),
        ("calibration", "calibration", "Calibration", _plot_calibration),
        ("by_confidence", "confidence", "Score against the fraction of rows retained", _plot_confidence),
        ("cooccurrence", "cooccurrence", "Co-occurrence", _plot_cooccurrence),
        ("by_missing_rate", "missing_rate", "Score against the missing rate", _plot_missing_rates),
        ("withheld", "withheld", "Modality use by label", _plot_ablations),
    )
    for key, stem, title, draw_plot in plots:
        if report.get(key):
            yield stem, title, draw_plot


def _describe_plotted_labels(report: Report) -> str:
    label_count = len(report["cooccurrence"]["labels"])
    return f" The {label_count} most frequent labels are shown." if label_count < len(report["by_label"]) else ""


def _plot_confusion(figure: Figure, report: Report, group: str) -> str:
    matrix = report["confusion"][group]
    column_names, counts = get_confusion_table(matrix)
    support = counts.sum(1)
    row_indices = np.sort(np.argsort(-support, kind="stable")[:MAX_CONFUSION_LABELS])
    column_indices = [*row_indices, *range(len(support), len(column_names))]
    fractions = (counts / np.where(support, support, np.nan)[:, None])[np.ix_(row_indices, column_indices)]
    side_length = 2.2 + min(0.35 * len(row_indices), 3 + 0.1 * len(row_indices))
    figure.set_size_inches(side_length + 1, side_length)
    axes = figure.subplots()
    true_names = [column_names[index] for index in row_indices]
    predicted_names = [column_names[index] for index in column_indices]
    figure.colorbar(_draw_heatmap(axes, fractions, true_names, predicted_names, "Blues", minimum=0, maximum=1))
    axes.set(xlabel="predicted", ylabel="true")
    caption = "Of the rows with the true label on the left, the fraction that got the label below."
    if len(row_indices) < len(support):
        caption += f" The {len(row_indices)} most frequent labels are shown."
    return caption


def _plot_missing_rates(figure: Figure, report: Report) -> str:
    sections = report["by_missing_rate"]
    rates = [section["missing_rate"] for section in sections]
    figure.set_size_inches(4.5, 3.4)
    axes = figure.subplots()
    for metric, color in (("micro_f1", BLUE), ("macro_f1", ORANGE), ("exact_match", GRAY)):
        axes.plot(rates, [section[metric] for section in sections], "o-", color=color, label=METRIC_TITLES[metric])
    axes.set(ylim=(0, 1.02), xlabel="missing rate", ylabel="score")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return "That fraction of the rows' modalities is dropped at random. Every row keeps at least one."


def _plot_label_f1(figure: Figure, report: Report) -> str:
    labels = sorted(report["cooccurrence"]["labels"], key=lambda label: report["by_label"][label]["support"])
    rows = [report["by_label"][label] for label in labels]
    positions = range(len(labels))
    figure.set_size_inches(7, 1.2 + 0.25 * len(labels))
    axes = figure.subplots()
    axes.barh(positions, [row["f1"] for row in rows], color=BLUE, alpha=0.55, label="system")
    if report["resamples"]:
        lows, highs = np.transpose([row["f1_interval"] for row in rows])
        axes.hlines(positions, lows, highs, color="black", label="95% interval")
    axes.plot([row["constant_f1"] for row in rows], positions, "D", color=ORANGE, ms=4, label="always this label")
    axes.set(xlim=(0, 1), ylim=(-0.6, len(labels) - 0.4), xlabel="F1")
    axes.set_yticks(positions, _format_tick_labels(labels))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return "The most frequent label is at the top." + _describe_plotted_labels(report)


def _plot_calibration(figure: Figure, report: Report) -> str:
    curve = report["calibration"]
    figure.set_size_inches(4.5, 4.8)
    curve_axes, histogram_axes = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    curve_axes.plot([0, 1], [0, 1], "--", color=GRAY, linewidth=1)
    curve_axes.plot(curve["probability"], curve["frequency"], "o-", color=BLUE)
    curve_axes.set(ylabel="observed frequency")
    histogram_axes.bar(curve["probability"], curve["cells"], 0.03, color=GRAY, log=True)
    histogram_axes.set(xlabel="predicted probability", ylabel="cells", ylim=(1, None))
    histogram_axes.yaxis.set_major_formatter("{x:,.0f}")  # the default formatter writes mathtext
    histogram_axes.minorticks_off()
    return "Every row and label, in ten bins. Points below the line are probabilities that are too high."


def _plot_confidence(figure: Figure, report: Report) -> str:
    sections = report["by_confidence"]
    fractions = [section["share"] for section in sections]
    figure.set_size_inches(4.5, 3.4)
    axes = figure.subplots()
    for metric, title, color in (("micro_f1", "micro-F1", BLUE), ("exact_match", "exact match", GRAY)):
        axes.plot(fractions, [section[metric] for section in sections], "o-", color=color, label=title)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel="fraction of rows retained", ylabel="score on those rows")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return "The rows with the highest confidence are retained."


def _plot_cooccurrence(figure: Figure, report: Report) -> str:
    counts = report["cooccurrence"]
    labels = counts["labels"]
    side_length = 3 + 0.1 * len(labels)
    figure.set_size_inches(2 * side_length, side_length)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, name in zip(panels, ("true", "predicted"), strict=True):
        fractions = np.array(counts[name]) / np.maximum(counts[f"{name}_rated"], 1)
        np.fill_diagonal(fractions, np.nan)
        image = _draw_heatmap(axes, fractions, labels, labels, "Blues", minimum=0, maximum=1)
        axes.set_title(name)
    figure.colorbar(image, ax=panels, shrink=0.8)
    return (
        "Of the rows with the label on the left, the fraction that also has the label below."
        + _describe_plotted_labels(report)
    )


def _plot_ablations(figure: Figure, report: Report) -> str:
    labels = report["cooccurrence"]["labels"]
    ablations = report["withheld"]
    f1_losses = -np.array(
        [[section["f1_change_by_label"][label] for section in ablations.values()] for label in labels]
    )
    figure.set_size_inches(3.5 + 0.6 * len(ablations), 1.5 + 0.25 * len(labels))
    limit = max(abs(f1_losses).max(), 0.05)
    image = _draw_heatmap(figure.subplots(), f1_losses, labels, list(ablations), "RdBu", minimum=-limit, maximum=limit)
    figure.colorbar(image, label="F1 lost")
    return (
        "The F1 that a label loses when a modality is withheld from the rows that have it."
        + _describe_plotted_labels(report)
    )


def _draw_heatmap(
    axes: Axes,
    values: np.ndarray,
    row_names: list[str],
    column_names: list[str],
    colormap: str,
    minimum: float,
    maximum: float,
) -> AxesImage:
    image = axes.imshow(values, aspect="auto", interpolation="none", cmap=colormap, vmin=minimum, vmax=maximum)
    axes.set_yticks(range(len(row_names)), _format_tick_labels(row_names))
    axes.set_xticks(
        range(len(column_names)), _format_tick_labels(column_names), rotation=60, ha="right", rotation_mode="anchor"
    )
    if len(column_names) <= MAX_ANNOTATED_COLUMNS:
        for row_index, column_index in np.argwhere(~np.isnan(values)).tolist():
            value = values[row_index, column_index]
            color = "white" if abs(value) > 0.6 * maximum else "black"
            axes.text(column_index, row_index, f"{value:z.2f}", ha="center", va="center", color=color, size=8)
    return image


def _format_tick_labels(names: list[str]) -> list[str]:
    """Elide the middle of long names. Names that would then be equal are wrapped instead."""
    names = [replace_control_characters(name) for name in names]
    half_length = MAX_TICK_LABEL_LENGTH // 2
    short_names = [
        name if len(name) <= MAX_TICK_LABEL_LENGTH else f"{name[: half_length - 1]}…{name[-half_length:]}"
        for name in names
    ]
    counts = Counter(short_names)
    return [
        short_name if counts[short_name] == 1 else textwrap.fill(name, 40)
        for short_name, name in zip(short_names, names, strict=True)
    ]
