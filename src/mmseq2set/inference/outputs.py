"""Writes predictions as a table with a row for each input or utterance, or as subtitles."""

import html
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..data.strings import format_cell
from ..data.tables.writing import WRITABLE_SUFFIXES, write_table
from ..model.configuration_mms2s import MMS2SConfig
from ..utils.files import check_not_an_input, check_output_path, write_atomically
from ..utils.formatting import replace_control_characters
from .formatting import get_supporting_words, sort_labels
from .rows import Prediction

OUTPUT_SUFFIXES = (*WRITABLE_SUFFIXES, ".vtt")
DECIMAL_PLACES = 4
# The columns of a prediction in a spreadsheet, in order. They follow the input's columns and precede the probabilities.
PREDICTION_COLUMNS = (
    "start",
    "end",
    "speaker",
    "transcript",
    "labels",
    "confidence",
    "words",
    "voice",
    "recording_labels",
    "key_words",
    "notes",
    "skipped",
    "out_of_fold",
    "in_sample",
)


def check_output_file(path: Path, input_paths: Iterable[Path], overwrite: bool) -> None:
    """Check an output path before any work is done.

    Args:
        path: The file to write.
        input_paths: The files that the command reads, which are never replaced.
        overwrite: Whether another existing file may be replaced.

    Raises:
        ValueError: If `path` is an input, or `check_output_path` rejects it.
    """
    check_not_an_input(path, input_paths)
    check_output_path(path, overwrite=overwrite)


def write_predictions(path: Path, predictions: Iterable[Prediction], config: MMS2SConfig, *, overwrite: bool) -> None:
    """Write predictions atomically, in the format that the suffix of `path` names.

    Args:
        path: A path with one of the `OUTPUT_SUFFIXES`.
        predictions: The pipeline's predictions, with their `columns`. A `.vtt` file takes exactly one.
        config: The model's config, which has the order of its labels and families.
        overwrite: Whether an existing file may be replaced.

    Raises:
        ValueError: If the file may not be replaced, or the format cannot store a value.
    """
    suffix = path.suffix.lower()
    if suffix == ".vtt":
        (prediction,) = predictions
        cues = map(_format_subtitle_cue, prediction.get("timeline", []))
        with write_atomically(path, overwrite=overwrite) as temporary_path:
            temporary_path.write_text("\n".join(["WEBVTT\n", *cues]), "utf-8")
    elif suffix == ".jsonl":
        records = (_merge_columns(columns, prediction) for columns, prediction in _expand_timelines(predictions))
        write_table(path, records, overwrite=overwrite)
    else:
        column_names = [*PREDICTION_COLUMNS, *map(_get_probability_column, config.labels)]
        family_start = column_names.index("labels") + 1
        column_names[family_start:family_start] = map(_get_family_column, config.label_families)
        column_ranks = {name: rank for rank, name in enumerate(column_names, 1)}
        records = (
            _merge_columns(columns, _build_cells(prediction, columns))
            for columns, prediction in _expand_timelines(predictions)
        )
        write_table(path, records, overwrite=overwrite, get_rank=lambda name: column_ranks.get(name, 0))


def _expand_timelines(predictions: Iterable[Prediction]) -> Iterator[tuple[dict[str, object], Prediction]]:
    """Yield each input's columns with its prediction, or with the prediction of each of its utterances."""
    for prediction in predictions:
        columns = prediction.pop("columns", {})
        if not prediction.get("timeline"):
            yield columns, prediction
            continue
        recording_fields = {"recording_labels": sort_labels(prediction)}
        recording_fields |= {name: prediction[name] for name in ("notes", "skipped") if name in prediction}
        for utterance in prediction["timeline"]:
            yield columns, {"id": prediction["id"]} | utterance | recording_fields


def _build_cells(prediction: Prediction, columns: Mapping[str, object]) -> dict[str, object]:
    cells: dict[str, object] = {} if prediction["id"] == columns.get("file") else {"id": prediction["id"]}
    cells |= {name: prediction[name] for name in PREDICTION_COLUMNS if name in prediction}
    cells["labels"] = sort_labels(prediction)
    for family, labels in prediction.get("families", {}).items():
        cells[_get_family_column(family)] = sort_labels(prediction, labels)
    cells["confidence"] = round(prediction["confidence"], DECIMAL_PLACES)
    cells |= {name: sort_labels(prediction[name]) for name in ("words", "voice") if name in prediction}
    if "notes" in prediction:
        cells["notes"] = " ".join(prediction["notes"])
    if "explanations" in prediction:
        cells["key_words"] = ", ".join(
            f"{label}: {word['word']}"
            for label, explanation in prediction["explanations"].items()
            for word in get_supporting_words(explanation)[:1]
        )
    for label, probability in prediction["probabilities"].items():
        cells[_get_probability_column(label)] = round(probability, DECIMAL_PLACES)
    return cells


def _get_family_column(family: str) -> str:
    name = f"{family}_labels"
    return f"{family}_family_labels" if name in PREDICTION_COLUMNS else name


def _get_probability_column(label: str) -> str:
    return f"{label}_probability" if label.casefold() in ("id", *PREDICTION_COLUMNS) else label


def _merge_columns(columns: Mapping[str, object], cells: Mapping[str, object]) -> dict[str, object]:
    """Return the input's columns followed by the prediction's cells.

    An input column with a reserved name gets the prefix `input_`, so that references are never read as predictions.
    """
    reserved_names = {name.casefold() for name in (*cells, *PREDICTION_COLUMNS)}
    record = {"id": cells["id"]} if "id" in cells else {}
    for name, value in columns.items():
        if name.casefold() == "id" and format_cell(value) == cells.get("id"):
            record["id"] = value  # The input's cell has the user's type.
            continue
        while name.casefold() in reserved_names:
            name = f"input_{name}"
        reserved_names.add(name.casefold())
        record[name] = value
    return record | {name: value for name, value in cells.items() if name != "id"}


def _format_subtitle_cue(utterance: Prediction) -> str:
    speaker = utterance.get("speaker")
    speaker_name = f"Speaker {speaker}" if isinstance(speaker, int) else speaker
    voice_tag = f"<v {html.escape(replace_control_characters(speaker_name), quote=False)}>" if speaker_name else ""
    text = f"[{', '.join(sort_labels(utterance)) or 'no label'}] {utterance['transcript']}".strip()
    time_range = f"{_format_subtitle_time(utterance['start'])} --> {_format_subtitle_time(utterance['end'])}"
    return f"{time_range}\n{voice_tag}{html.escape(replace_control_characters(text), quote=False)}\n"


def _format_subtitle_time(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
