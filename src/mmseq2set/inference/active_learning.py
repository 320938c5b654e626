"""Selects the unlabelled rows whose labels would improve a model most."""

import logging
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..data.dataset import PreparedData
from ..data.labels.cells import BLANK_MARKERS, LABEL_SEPARATORS, is_number
from ..data.labels.lists import RATING_WORDS
from ..data.strings import BOOLEAN_DIGITS, format_cell, normalize_name
from .formatting import sort_labels
from .pipeline import LabelSetPipeline
from .rows import Prediction

logger = logging.getLogger(__name__)

MAX_SELECTED_ROWS = 1000
MAX_POOL_ROWS = 5000  # The selection compares every pair of rows.
DUPLICATE_SIMILARITY = 0.999
BIAS_FEATURE = 0.3  # A constant coordinate, which makes cosine similarity sensitive to the distance from the mean.
GUESS_COLUMN = "model_guess"
LABEL_COLUMNS = ("label", "labels")
RATING_CELLS = frozenset([*BLANK_MARKERS, *BOOLEAN_DIGITS, *RATING_WORDS])
TABLE_OPTIONS = ("text_column", "encoding", "header", "header_rows", "sheet")

Embedding = Mapping[str, np.ndarray]


def select_rows_to_label(
    classify: LabelSetPipeline,
    inputs: object,
    row_count: int,
    labelled_data: PreparedData | None = None,
    **call_options: Any,
) -> list[Prediction]:
    """Select rows that the model is uncertain about and that differ from each other and from the labelled rows.

    Args:
        classify: The pipeline.
        inputs: Any source of rows. A table's rows whose cells contain labels are excluded, unless all do.
        row_count: The number of rows to select.
        labelled_data: Rows that already have labels.
        **call_options: The keyword arguments of the pipeline's call.

    Returns:
        The predictions of the selected rows with their `columns`, most useful first.

    Raises:
        ValueError: If `row_count` is out of range, or no row can be selected.
    """
    if not 1 <= row_count <= MAX_SELECTED_ROWS:
        raise ValueError(
            f"--to-label takes from 1 to {MAX_SELECTED_ROWS:,} rows; got {row_count:,}. Label them in several rounds."
        )
    call_options |= {"embed": True, "top_k": 0, "timeline": False, "out_of_fold": False}
    label_names = set(map(normalize_name, classify.model.config.labels))
    unlabelled_sample = ReservoirSample()
    labelled_sample = ReservoirSample()
    for prediction in _filter_embedded(classify(inputs, keep_columns=True, **call_options)):
        sample = labelled_sample if _has_labels(prediction["columns"], label_names) else unlabelled_sample
        sample.add_prediction(prediction)

    pool = unlabelled_sample if unlabelled_sample.total_count else labelled_sample
    if not pool.total_count:
        raise ValueError("No row has an input that the model reads, so there is nothing to label.")
    labelled_embeddings: list[Embedding] = []
    if pool is unlabelled_sample and labelled_sample.total_count:
        logger.info("%s rows already have labels, and are excluded.", f"{labelled_sample.total_count:,}")
        labelled_embeddings += [prediction["embedding"] for prediction in labelled_sample.predictions]
    if pool.total_count > MAX_POOL_ROWS:
        logger.info("Selecting among a random %s of the %s rows.", f"{MAX_POOL_ROWS:,}", f"{pool.total_count:,}")
    if labelled_data is not None:
        for split in labelled_data.splits:
            split_options: dict[str, Any] = (
                call_options | dict.fromkeys(TABLE_OPTIONS) | {"split": split, "explain": False}
            )
            predictions = _filter_embedded(classify(labelled_data, **split_options))
            labelled_embeddings += [prediction["embedding"] for prediction in predictions]

    pool_embeddings = [prediction.pop("embedding") for prediction in pool.predictions]
    pool_vectors, labelled_vectors = np.split(
        normalize_embeddings(pool_embeddings + labelled_embeddings), [len(pool_embeddings)]
    )
    probabilities = np.array([list(prediction["probabilities"].values()) for prediction in pool.predictions])
    selected_indices = select_diverse_uncertain_rows(probabilities, pool_vectors, labelled_vectors, row_count)
    if not selected_indices:
        raise ValueError("Every row is among the labelled ones. Give other rows, or omit --labelled.")
    if len(selected_indices) < row_count:
        logger.warning("Only %s rows are neither labelled nor duplicates.", f"{len(selected_indices):,}")
    return [pool.predictions[row_index] for row_index in selected_indices]


def select_diverse_uncertain_rows(
    probabilities: np.ndarray, pool_vectors: np.ndarray, labelled_vectors: np.ndarray, row_count: int
) -> list[int]:
    """Run greedy facility location, weighted by uncertainty.

    A pool row's coverage is its highest similarity to a labelled or selected row. Each step selects the row with the
    largest product of its own uncertainty and the uncertainty-weighted coverage that it adds.

    Args:
        probabilities: [pool rows, labels].
        pool_vectors: [pool rows, size], of unit length.
        labelled_vectors: [labelled rows, size], of unit length.
        row_count: The maximum number of rows to select.

    Returns:
        Indices into the pool, in the order of selection. Duplicates of labelled or selected rows are never included.
    """
    uncertainty = (probabilities * (1 - probabilities)).sum(axis=1) + 1e-6
    similarity = pool_vectors @ pool_vectors.T
    coverage = np.zeros(len(pool_vectors), pool_vectors.dtype)
    for start in range(0, len(labelled_vectors), MAX_POOL_ROWS):
        labelled_similarity = labelled_vectors[start : start + MAX_POOL_ROWS] @ pool_vectors.T
        coverage = np.maximum(coverage, labelled_similarity.max(axis=0))

    def compute_gains(row_indices: np.ndarray) -> np.ndarray:
        """Return the weighted coverage that each candidate would add to the rows at `row_indices`."""
        return uncertainty[row_indices] @ np.maximum(similarity[row_indices] - coverage[row_indices, None], 0)

    gains = compute_gains(np.arange(len(pool_vectors)))
    selected_indices: list[int] = []
    for _ in range(row_count):
        is_candidate = coverage < DUPLICATE_SIMILARITY
        if not is_candidate.any():
            break
        best_index = int(np.where(is_candidate, uncertainty * gains, -np.inf).argmax())
        selected_indices.append(best_index)
        improved_indices = np.flatnonzero(similarity[best_index] > coverage)
        gains -= compute_gains(improved_indices)
        coverage[improved_indices] = similarity[best_index, improved_indices]
        gains += compute_gains(improved_indices)
    return selected_indices


def normalize_embeddings(embeddings: Sequence[Embedding]) -> np.ndarray:
    """Return centered [rows, size] unit vectors, in which each present modality has the same weight."""
    blocks = [np.full((len(embeddings), 1), BIAS_FEATURE, np.float32)]
    for name in dict.fromkeys(name for embedding in embeddings for name in embedding):
        row_indices = [row_index for row_index, embedding in enumerate(embeddings) if name in embedding]
        values = np.array([embeddings[row_index][name] for row_index in row_indices], np.float32)
        values -= values.mean(axis=0)
        block = np.zeros((len(embeddings), values.shape[1]), np.float32)
        block[row_indices] = values / np.sqrt(np.square(values).sum(axis=1).mean() + 1e-6)
        blocks.append(block)
    vectors = np.hstack(blocks)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def build_labelling_records(predictions: Iterable[Prediction], labels: Sequence[str]) -> Iterator[dict[str, object]]:
    """Yield each row's input columns, an empty `labels` column if it has none, and the prediction as `model_guess`."""
    label_names = set(map(normalize_name, labels))
    for prediction in predictions:
        columns = prediction["columns"]
        column_names = set(map(normalize_name, columns))
        record: dict[str, object] = {}
        if column_names.isdisjoint(("id", "file")):
            record["source_row"] = prediction["id"]
        record |= columns
        if not any(_is_label_column(name, format_cell(cell), label_names) for name, cell in columns.items()):
            record["labels"] = None
        record[GUESS_COLUMN] = sort_labels(prediction)
        yield record


class ReservoirSample:
    """A seeded uniform sample of up to `MAX_POOL_ROWS` predictions from a stream."""

    def __init__(self) -> None:
        self.predictions: list[Prediction] = []
        self.total_count = 0
        self.random_generator = random.Random(0)

    def add_prediction(self, prediction: Prediction) -> None:
        self.total_count += 1
        if self.total_count <= MAX_POOL_ROWS:
            self.predictions.append(prediction)
            return
        index = self.random_generator.randrange(self.total_count)
        if index < MAX_POOL_ROWS:
            self.predictions[index] = prediction


def _filter_embedded(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    """Yield the predictions of the rows that have an input, with their embeddings as compact arrays."""
    for prediction in predictions:
        embedding = {name: np.array(vector, np.float32) for name, vector in prediction["embedding"].items()}
        if embedding:
            yield prediction | {"embedding": embedding}


def _is_label_column(column_name: str, text: str, label_names: set[str]) -> bool:
    """Return whether the cell `text` is in a column of labels. A column such as `question` may hold other text."""
    name = normalize_name(column_name)
    is_rating = is_number(text) or text.lower() in RATING_CELLS
    return name in LABEL_COLUMNS or (name in label_names and is_rating)


def _has_labels(columns: Mapping[str, object], label_names: set[str]) -> bool:
    """Return whether a cell contains only label names, or is a filled cell of a label column."""
    for column_name, cell in columns.items():
        text = format_cell(cell)
        if text.lower() in BLANK_MARKERS or column_name == GUESS_COLUMN:
            continue
        if _is_label_column(column_name, text, label_names):
            return True
        tokens = {normalize_name(token.strip("[]'\" ")) for token in re.split(f"[{LABEL_SEPARATORS}]", text)}
        if tokens <= label_names and not any(map(is_number, tokens)):
            return True
    return False
