"""A system's predictions for a split, and the files that store them."""

import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ..data.strings import format_cell, normalize_name
from ..data.tables.labels import read_label_column
from ..data.tables.reading import READABLE_SUFFIXES, read_table
from ..data.tables.table import Table, is_list
from ..utils.files import write_atomically
from ..utils.formatting import format_list
from .ground_truth import ALL_ROWS, GroundTruth, Report, RowSelection
from .metrics import set_scores
from .ranking import compute_ranking_scores

logger = logging.getLogger(__name__)

LABEL_COLUMN_NAMES = ("labels", "label", "predictions", "prediction", "predicted")
MAX_PROBABILITY = 1 + 1e-4  # a float32 sum may round to slightly more than 1


@dataclass
class SplitPredictions:
    """Predictions whose rows and labels are in the order of a `GroundTruth`.

    Attributes:
        sets: `[rows, labels]` booleans.
        probabilities: `[rows, labels]`, if the system gives them.
        confidence: `[rows]`, if the system gives it.
        metadata: Keys that are copied into the report.
    """

    sets: np.ndarray
    probabilities: np.ndarray | None = None
    confidence: np.ndarray | None = None
    metadata: Report = field(default_factory=dict)

    def select_cells(
        self, row_indices: RowSelection = ALL_ROWS, label_ids: np.ndarray | slice = slice(None)
    ) -> "SplitPredictions":
        """Return the sets and probabilities of some rows and labels."""
        probabilities = None if self.probabilities is None else self.probabilities[row_indices][:, label_ids]
        return SplitPredictions(self.sets[row_indices][:, label_ids], probabilities)

    def compute_scores(self, references: np.ndarray) -> dict[str, float]:
        """Return the metrics of `set_scores`, and the ranking metrics if there are probabilities."""
        scores = set_scores(predictions=self.sets, references=references)
        return scores | compute_ranking_scores(probabilities=self.probabilities, references=references)


def is_prediction_file(source: object) -> bool:
    """Return whether `source` is a table of predictions, as opposed to a model."""
    if not isinstance(source, str | Path):
        return isinstance(source, pd.DataFrame)
    path = Path(source)
    return path.is_file() or (path.suffix.lower() in READABLE_SUFFIXES and not path.is_dir())


def write_predictions(path: Path, predictions: SplitPredictions, ground_truth: GroundTruth, *, overwrite: bool) -> None:
    """Write `predictions` as JSON Lines that `read_predictions` accepts. No number is rounded."""
    label_names = np.array(ground_truth.labels)
    with (
        write_atomically(path, overwrite=overwrite) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        for row_index, row_id in enumerate(ground_truth.ids):
            record: Report = {"id": row_id, "labels": label_names[predictions.sets[row_index]].tolist()}
            if predictions.confidence is not None:
                record["confidence"] = float(predictions.confidence[row_index])
            if predictions.probabilities is not None:
                probabilities = predictions.probabilities[row_index].tolist()
                record["probabilities"] = dict(zip(ground_truth.labels, probabilities, strict=True))
            file.write(json.dumps(record) + "\n")


def compute_array_confidence(sets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the `[rows]` confidence of `sets` as a model with only these labels would give it."""
    import torch

    from ..model.decision_rules import compute_confidence

    return compute_confidence(torch.tensor(sets), torch.tensor(probabilities)).numpy()


def read_predictions(source: str | Path | pd.DataFrame, ground_truth: GroundTruth) -> SplitPredictions:
    """Read a table of predictions.

    Args:
        source: A table with a column `id`, and either a column `labels` or a 0/1 column for each label. Probabilities
            and `confidence` are optional.
        ground_truth: The split whose rows the table must have, in any order.

    Raises:
        ValueError: If an id is missing, unknown or repeated, a cell is invalid, or a held-out row is `in_sample`.
    """
    labels = ground_truth.labels
    table = read_table(source, ["id", *LABEL_COLUMN_NAMES])
    row_order = _match_row_ids(table, ground_truth)
    in_sample_count = _count_flagged_rows(table, "in_sample", labels)
    if in_sample_count and ground_truth.split != "train":
        raise ValueError(
            f"{table.source} marks {in_sample_count:,} rows as `in_sample`: the model was trained on them, so they are "
            f"not held-out. Run `mmseq2set predict MODEL DATASET --split {ground_truth.split}` on the prepared "
            "dataset, which gives their out-of-fold predictions, or evaluate the model itself."
        )
    label_column = _find_label_column(table, labels)
    probability_table = _expand_probability_column(table)
    flat_columns = [_get_probability_column(table, label) for label in labels]

    probabilities = None
    extra_labels = []
    # A system that has more labels than the dataset shows so by their probabilities. Otherwise they are errors.
    if probability_table is not None:
        probabilities = _read_probabilities(probability_table, labels)[row_order]
        extra_labels = _exclude_names(probability_table.columns, labels)
    elif label_column is not None and _has_probability_columns(table, flat_columns):
        probabilities = _read_probabilities(table, flat_columns)[row_order]
        extra_labels = _exclude_names(_find_predicted_columns(table, label_column), labels)

    if label_column is None:
        sets = _read_indicator_columns(table, labels)
    else:
        sets = _read_label_sets(table, label_column, [*labels, *extra_labels])[:, : len(labels)]

    is_confidence_a_label = probability_table is None and "confidence" in map(normalize_name, flat_columns)
    confidence = None if is_confidence_a_label else _read_confidence(table)
    if confidence is not None:
        confidence = confidence[row_order]
        if extra_labels and probabilities is not None:
            confidence = compute_array_confidence(sets[row_order], probabilities)
    metadata: Report = {"unscored_labels": extra_labels}
    if out_of_fold_count := _count_flagged_rows(table, "out_of_fold", labels):
        metadata["out_of_fold_rows"] = out_of_fold_count
    return SplitPredictions(sets[row_order], probabilities, confidence, metadata)


def _match_row_ids(table: Table, ground_truth: GroundTruth) -> np.ndarray:
    """Return the index in `table` of each row of the split."""
    table_ids = table.get_texts("id")
    expected_ids = [row_id.strip() for row_id in ground_truth.ids]
    for source, row_ids in ((table.source, table_ids), (f"The {ground_truth.split} split", expected_ids)):
        duplicate_ids = [row_id for row_id, count in Counter(row_ids).items() if count > 1]
        if duplicate_ids:
            raise ValueError(f"{source} repeats the ids {format_list(duplicate_ids, 3)}. Give each row a unique id.")
    row_order = pd.Index(table_ids).get_indexer(expected_ids)
    missing_ids = [expected_ids[index] for index in np.flatnonzero(row_order < 0)]
    extra_ids = [table_ids[index] for index in np.setdiff1d(np.arange(len(table_ids)), row_order)]
    mismatches = []
    if missing_ids:
        mismatches.append(f"lacks the ids {format_list(missing_ids, 3)}")
    if extra_ids:
        mismatches.append(f"has the extra ids {format_list(extra_ids, 3)}")
    if mismatches:
        raise ValueError(
            f"{table.source} {', and '.join(mismatches)}. It needs exactly the {len(expected_ids):,} rows of the "
            f"{ground_truth.split} split: correct it, or choose another --split."
        )
    return row_order


def _count_flagged_rows(table: Table, column: str, labels: list[str]) -> int:
    """Count the true cells of a boolean column that `predict` writes. A label of the same name does not count."""
    if not table.find_column(column) or normalize_name(column) in map(normalize_name, labels):
        return 0
    return int((table.get_numbers(column) == 1).sum())


def _find_label_column(table: Table, labels: list[str]) -> str | None:
    """Return the column of predicted label sets, or `None`. A column that is named after a label does not count."""
    label_keys = set(map(normalize_name, labels))
    matches = [table.find_column(name) for name in LABEL_COLUMN_NAMES if normalize_name(name) not in label_keys]
    columns = [column for column in matches if column]
    if len(columns) > 1:
        raise ValueError(
            f"{table.source} has the columns {format_list(columns)}. Keep only the one with the predictions."
        )
    return columns[0] if columns else None


def _read_indicator_columns(table: Table, labels: list[str]) -> np.ndarray:
    missing_labels = [label for label in labels if not table.find_column(label)]
    if missing_labels:
        raise ValueError(
            f"{table.source} needs a column `labels`, or a 0/1 column for each label, and has none for "
            f"{format_list(missing_labels, 5)}. It has {table.describe_columns()}."
        )
    indicators = table.get_matrix(labels)
    if not (indicators == 0).any():  # a table that never has 0 uses an empty cell for it
        indicators = np.nan_to_num(indicators)
    _check_cells(table, labels, np.isin(indicators, (0, 1)), "is not 0 or 1. Correct it, or add a column `labels`")
    return indicators > 0


def _read_label_sets(table: Table, column: str, labels: list[str]) -> np.ndarray:
    """Return `[rows, labels]` booleans from a column of label names or ids."""
    cells = table.get_cells(column)
    blank_rows = [index for index, cell in enumerate(cells) if not is_list(cell) and not format_cell(cell)]
    if blank_rows and any(map(is_list, cells)):
        raise table.make_error(blank_rows[0], column, "is not a prediction. Write [] for the empty set")
    stored_names = table.class_names.get(column, labels)  # a `ClassLabel` column has its own order of names
    try:
        block = read_label_column(table, column, stored_names)
    except ValueError as error:
        message = str(error).replace("Correct it, or --label-names", f"The labels are {format_list(stored_names)}")
        raise ValueError(message) from None
    unannotated_rows = [index for index, label_ids in enumerate(block.unrated_ids) if label_ids]
    if unannotated_rows:
        message = "is not a prediction. Write the labels, or [] for the empty set"
        raise table.make_error(unannotated_rows[0], column, message)
    label_ids = {normalize_name(label): label_id for label_id, label in enumerate(labels)}
    unknown_labels = [name for name in block.names if normalize_name(name) not in label_ids]
    if unknown_labels:
        raise ValueError(
            f"{table.source} has the unknown labels {format_list(unknown_labels)}. "
            f"The dataset's are {format_list(labels)}."
        )
    columns = np.array([label_ids[normalize_name(name)] for name in block.names])
    sets = np.zeros((len(table), len(labels)), bool)
    for row, positive_ids in zip(sets, block.positive_ids, strict=True):
        row[columns[positive_ids]] = True
    return sets


def _expand_probability_column(table: Table) -> Table | None:
    """Return the column `probabilities` as a table with one column for each label, or `None` if it is absent."""
    if not table.find_column("probabilities") or not any(table.get_texts("probabilities")):
        return None
    records = []
    for row_index, cell in enumerate(table.get_cells("probabilities")):
        try:
            records.append({**(json.loads(cell) if isinstance(cell, str) else cell)})
        except (ValueError, TypeError, RecursionError):
            message = 'is not of the form {"label": 0.5, ...}. Correct it'
            raise table.make_error(row_index, "probabilities", message) from None
    return Table(pd.DataFrame(records, table.frame.index).rename(columns=str), f"`probabilities` in {table.source}")


def _get_probability_column(table: Table, label: str) -> str:
    """`predict` writes the probability of a label such as `confidence` under a longer name."""
    return table.find_column(f"{label}_probability") or label


def _find_predicted_columns(table: Table, label_column: str) -> list[str]:
    """Return the labels that occur in `label_column` and have a column of their own."""
    predicted_text = normalize_name(" ".join(set(table.get_texts(label_column))))
    names = [column.removesuffix("_probability") for column in table.columns]
    return [name for name in names if re.search(rf"(?<!\w){re.escape(normalize_name(name))}(?!\w)", predicted_text)]


def _exclude_names(names: Sequence[str], excluded_names: Sequence[str]) -> list[str]:
    """Return the distinct `names` that are not in `excluded_names`, as compared by `normalize_name`."""
    excluded_keys = set(map(normalize_name, excluded_names))
    names_by_key = {normalize_name(name): name for name in names}
    return [name for key, name in names_by_key.items() if key not in excluded_keys]


def _has_probability_columns(table: Table, columns: list[str]) -> bool:
    """Return whether `columns` exist and have fractions. Integers alone are predicted or true labels."""
    return all(map(table.find_column, columns)) and bool((np.modf(table.get_matrix(columns))[0] > 0).any())


def _read_probabilities(table: Table, columns: list[str]) -> np.ndarray:
    probabilities = table.get_matrix(columns)
    is_valid = (probabilities >= 0) & (probabilities <= MAX_PROBABILITY)
    _check_cells(table, columns, is_valid, "is not a probability. Give numbers from 0 to 1, or no probabilities")
    return probabilities


def _read_confidence(table: Table) -> np.ndarray | None:
    """Return the column `confidence`, if it exists and has a number in every row."""
    if not table.find_column("confidence"):
        return None
    try:
        confidence = table.get_numbers("confidence")
        _check_cells(table, ["confidence"], np.isfinite(confidence)[:, None], "is not a finite number")
    except ValueError as error:
        logger.warning("The report has no scores by confidence. %s", error)
        return None
    return confidence


def _check_cells(table: Table, columns: Sequence[str], is_valid: np.ndarray, error_message: str) -> None:
    if not is_valid.all():
        row_index, column_index = np.argwhere(~is_valid)[0].tolist()
        raise table.make_error(row_index, columns[column_index], error_message)
