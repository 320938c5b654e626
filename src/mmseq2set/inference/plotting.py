"""Plots a prediction with its explanations or its timeline."""

import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..utils.files import write_atomically
from ..utils.formatting import replace_control_characters
from .formatting import format_timestamp, sort_labels
from .rows import Prediction

try:
    from matplotlib import font_manager, rc_context
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("Figures need matplotlib. Install it with `pip install 'mmseq2set[plots]'`.") from error

MAX_LABELS = 8
MAX_HEATMAP_COLUMNS = 20
MAX_TICK_CHARACTERS = 24
SELECTED_COLOR = "#2563a8"
UNSELECTED_COLOR = "#c3cad4"
UNSELECTED_UTTERANCE_COLOR = "#eef0f4"
# Math parsing is off, so that a label or a word that contains `$` stays text.
RC_PARAMS: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "axes.titlelocation": "left"}


class Heatmap(NamedTuple):
    """[labels, columns] `values`: signed probability changes, or attention weights."""

    title: str
    column_names: Sequence[str]
    values: np.ndarray
    is_signed: bool


def plot_answer(answer: Prediction) -> Figure:
    """Plot the most probable labels of a prediction, with its timeline or its explanations.

    >>> mmseq2set.plot_answer(classify("Thanks, that made me laugh!", explain=True)).savefig("prediction.png")

    Args:
        answer: The pipeline's prediction for one input.

    Returns:
        A matplotlib figure.

    Raises:
        ValueError: If `answer` is not a prediction.
    """
    if not isinstance(answer, dict) or "probabilities" not in answer:
        raise ValueError("`answer` must be the dict that the pipeline returns for one input.")
    font_families = find_font_families(json.dumps(answer, ensure_ascii=False, default=str))
    with rc_context(RC_PARAMS | {"font.family": font_families}):
        return _plot_timeline(answer) if answer.get("timeline") else _plot_explanations(answer)


def check_figure_suffix(path: Path) -> None:
    """Raise a ValueError unless matplotlib can write the format that the suffix of `path` names."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"Cannot write {path.name} as a figure. End its name with .png, .svg or .pdf.")


def write_figure(path: Path, prediction: Prediction, *, overwrite: bool) -> None:
    """Write the figure of `plot_answer` atomically."""
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        plot_answer(prediction).savefig(temporary_path)


def _get_top_labels(prediction: Prediction) -> list[str]:
    return sort_labels(prediction, prediction["probabilities"])[:MAX_LABELS]


def _plot_timeline(prediction: Prediction) -> Figure:
    labels = sort_labels(prediction) or _get_top_labels(prediction)
    utterances = prediction["timeline"]
    figure = Figure((9, 0.9 + 0.3 * len(labels)), dpi=110, layout="constrained")
    bar_axes, timeline_axes = figure.subplots(1, 2, width_ratios=[1, 4], sharey=True)
    _draw_probabilities(bar_axes, labels, prediction, "Highest probability")
    spans = [(utterance["start"], utterance["end"] - utterance["start"]) for utterance in utterances]
    for row_index, label in enumerate(labels):
        colors = [
            SELECTED_COLOR if label in utterance["labels"] else UNSELECTED_UTTERANCE_COLOR for utterance in utterances
        ]
        timeline_axes.broken_barh(spans, (row_index - 0.4, 0.8), facecolors=colors)
    timeline_axes.xaxis.set_major_formatter(lambda seconds, _: format_timestamp(seconds).removesuffix(".0"))
    timeline_axes.set_xlim(left=max(0, timeline_axes.get_xlim()[0]))
    _style_axes(timeline_axes, "Utterances (those with the label are in blue)")
    return figure


def _plot_explanations(prediction: Prediction) -> Figure:
    explained_labels = sort_labels(prediction, prediction.get("explanations", {}))[:MAX_LABELS]
    modality_heatmap, step_heatmaps = _build_heatmaps(prediction, explained_labels)
    labels = _get_top_labels(prediction)
    heights = [0.7 + 0.26 * len(labels)] + [0.95 + 0.3 * len(explained_labels)] * len(step_heatmaps)
    figure = Figure((8, sum(heights)), dpi=110, layout="constrained")
    top_panel, *step_panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if modality_heatmap:
        width_ratios = [1.6, 0.6 + 0.25 * len(modality_heatmap.column_names)]
        bar_axes, modality_axes = top_panel.subplots(1, 2, width_ratios=width_ratios)
        _draw_heatmap(modality_axes, modality_heatmap, explained_labels)
    else:
        bar_axes = top_panel.subplots()
    _draw_probabilities(bar_axes, labels, prediction, "Probability (predicted labels are in blue)")
    for panel, heatmap in zip(step_panels, step_heatmaps, strict=True):
        _draw_heatmap(panel.subplots(), _keep_largest_columns(heatmap), explained_labels)
    return figure


def _build_heatmaps(prediction: Prediction, labels: Sequence[str]) -> tuple[Heatmap | None, list[Heatmap]]:
    """Return the heatmap of the modality ablations, and those of the word ablations and the attention weights."""
    if not labels:
        return None, []
    explanations = [prediction["explanations"][label] for label in labels]
    words = [word["word"] for word in explanations[0].get("words", [])]
    step_heatmaps = []
    if words:
        changes = np.array([[word["change"] for word in explanation["words"]] for explanation in explanations])
        step_heatmaps.append(Heatmap("Change in probability without each word", words, changes, is_signed=True))
    for name, steps in explanations[0]["steps"].items():
        if len(steps["names"]) > 1 and not (name == "text" and words):
            weights = np.array([explanation["steps"][name]["weights"] for explanation in explanations])
            step_heatmaps.append(Heatmap(f"Attention within {name}", steps["names"], weights, is_signed=False))
    modality_names = list(explanations[0]["change_without"])
    if modality_names == ["text"] and words:
        return None, step_heatmaps
    changes = np.array([list(explanation["change_without"].values()) for explanation in explanations])
    return Heatmap("Change without each input", modality_names, changes, is_signed=True), step_heatmaps


def _keep_largest_columns(heatmap: Heatmap) -> Heatmap:
    column_count = len(heatmap.column_names)
    if column_count <= MAX_HEATMAP_COLUMNS:
        return heatmap
    column_indices = np.sort(np.argsort(-np.abs(heatmap.values).max(axis=0))[:MAX_HEATMAP_COLUMNS])
    return heatmap._replace(
        title=f"{heatmap.title} (the largest {MAX_HEATMAP_COLUMNS} of {column_count:,})",
        column_names=[heatmap.column_names[index] for index in column_indices],
        values=heatmap.values[:, column_indices],
    )


def _draw_probabilities(axes: Axes, labels: list[str], prediction: Prediction, title: str) -> None:
    colors = [SELECTED_COLOR if label in prediction["labels"] else UNSELECTED_COLOR for label in labels]
    bars = axes.barh(range(len(labels)), [prediction["probabilities"][label] for label in labels], color=colors)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_yticks(range(len(labels)), map(_wrap_label, labels))
    axes.set(xlim=(0, 1.15), xticks=[], ylim=(len(labels) - 0.5, -0.5))
    _style_axes(axes, title)


def _draw_heatmap(axes: Axes, heatmap: Heatmap, labels: Sequence[str]) -> None:
    if heatmap.is_signed:
        color_limit = 1.3
        number_format = "+.2f"
        axes.imshow(heatmap.values, "PuOr", vmin=-color_limit, vmax=color_limit, aspect="auto")
    else:
        color_limit = 1.15 * heatmap.values.max()
        number_format = ".0%"
        axes.imshow(heatmap.values, "Blues", vmin=0, vmax=color_limit, aspect="auto")
    tick_labels = list(map(_truncate_text, heatmap.column_names))
    if len(tick_labels) > 3 and max(map(len, tick_labels)) > 3:
        axes.set_xticks(range(len(tick_labels)), tick_labels, rotation=40, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(range(len(tick_labels)), tick_labels)
    axes.set_yticks(range(len(labels)), map(_wrap_label, labels))
    for (row_index, column_index), value in np.ndenumerate(heatmap.values):
        text_color = "white" if abs(value) > 0.55 * color_limit else "black"
        text = format(value, number_format)
        axes.text(column_index, row_index, text, ha="center", va="center", color=text_color, fontsize=8)
    _style_axes(axes, heatmap.title)


def _style_axes(axes: Axes, title: str) -> None:
    axes.set_title(replace_control_characters(title), fontsize=10)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _truncate_text(text: str) -> str:
    if len(text) > MAX_TICK_CHARACTERS:
        text = text[: MAX_TICK_CHARACTERS - 1] + "…"
    return replace_control_characters(text)


def _wrap_label(label: str) -> str:
    """Wrap `label` instead of truncating it, since two labels may differ only at the end."""
    return textwrap.fill(replace_control_characters(label), 2 * MAX_TICK_CHARACTERS)


def find_font_families(text: str) -> list[str]:
    """Return matplotlib's default font, followed by installed fonts for the characters of `text` that it lacks."""
    families = ["DejaVu Sans"]
    missing_code_points = set(map(ord, replace_control_characters(text)))
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name not in families):
        if not missing_code_points:
            break
        if "Last Resort" in font.name:
            continue
        covered_code_points = missing_code_points & font_manager.get_font(font.fname).get_charmap().keys()
        if covered_code_points:
            families.append(font.name)
            missing_code_points -= covered_code_points
    return families
