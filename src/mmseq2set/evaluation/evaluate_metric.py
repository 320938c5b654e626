"""`set_scores` as a metric of the `evaluate` library. `evaluate.load` copies this file, so its imports are absolute."""

import operator
from collections.abc import Iterable, Sequence

import datasets
import evaluate
import numpy as np
from numpy.typing import ArrayLike

from mmseq2set.data.schema import IGNORE_INDEX
from mmseq2set.evaluation.metrics import compute_calibration, set_scores

type LabelSet = Iterable[str | int]

INPUTS_DESCRIPTION = """
Args:
    predictions: For each row, the names or ids of its predicted labels.
    references: For each row, the names or ids of its true labels.
    labels: All labels, or their number. The macro scores and the Hamming loss average over them. Defaults to the
        labels that occur.
    unrated: For each row, its unannotated labels, which count in no score of that row.
    probabilities: `[rows, labels]`, in the order of `labels`. Adds `calibration_error`.
"""


class SetScores(evaluate.Metric):
    """Multi-label metrics for lists of label names or ids.

    >>> SetScores().compute(predictions=[["happy", "sad"]], references=[["happy"]])["precision"]
    0.5
    """

    def _info(self) -> evaluate.MetricInfo:
        label_set = datasets.List(datasets.Value("string"))
        features = datasets.Features({"predictions": label_set, "references": label_set})
        return evaluate.MetricInfo("Scores for sets of labels.", "", features, inputs_description=INPUTS_DESCRIPTION)

    def add_batch(self, *, predictions: Iterable[LabelSet] = (), references: Iterable[LabelSet] = ()) -> None:
        """Add the predicted and the true label sets of several rows."""
        super().add_batch(
            predictions=[_convert_to_names(row) for row in predictions],
            references=[_convert_to_names(row) for row in references],
        )

    def add(self, *, prediction: LabelSet, reference: LabelSet) -> None:
        """Add the predicted and the true label set of one row."""
        self.add_batch(predictions=[prediction], references=[reference])

    def _compute(
        self,
        *,
        predictions: Sequence[list[str]],
        references: Sequence[list[str]],
        labels: int | LabelSet | None = None,
        unrated: Sequence[LabelSet] | None = None,
        probabilities: ArrayLike | None = None,
    ) -> dict[str, float]:
        if unrated is None:
            unrated = [[]] * len(references)
        if len(unrated) != len(references):
            raise ValueError(f"`unrated` needs a list for each of the {len(references):,} rows; got {len(unrated):,}.")
        columns = [list(predictions), list(references), [_convert_to_names(row) for row in unrated]]
        if labels is None:
            label_names = sorted({name for column in columns for row in column for name in row})
        else:
            label_names = _convert_to_names(range(labels) if isinstance(labels, int) else labels)
        predicted, positive, ignored = (_encode_multi_hot(column, label_names) for column in columns)
        if (positive & ignored).any():
            raise ValueError("A label is in both `references` and `unrated` of one row. Keep it in only one of them.")
        targets = np.where(ignored, IGNORE_INDEX, positive)
        scores = set_scores(predictions=predicted, references=targets)
        if probabilities is not None:
            if labels is None or np.shape(probabilities) != targets.shape:
                raise ValueError(
                    "`probabilities` must have the shape [rows, labels], and needs `labels` for its order."
                )
            error, _ = compute_calibration(probabilities=np.asarray(probabilities), references=targets)
            scores["calibration_error"] = error
        return scores


def _encode_multi_hot(rows: Sequence[list[str]], label_names: list[str]) -> np.ndarray:
    label_ids = {name: label_id for label_id, name in enumerate(label_names)}
    multi_hot = np.zeros((len(rows), max(1, len(label_names))), bool)
    for row_index, row in enumerate(rows):
        for name in row:
            if name not in label_ids:
                raise ValueError(f"The label {name!r} is not in `labels`. Add it there.")
            multi_hot[row_index, label_ids[name]] = True
    return multi_hot


def _convert_to_names(row: LabelSet) -> list[str]:
    """Return a row's labels as strings. `evaluate` would truncate 0.9 to label 0, and read a 0/1 vector as ids."""
    message = f"{row!r} is not a list of distinct label names or ids. For multi-hot rows, use `set_scores`."
    try:
        names = [label if isinstance(label, str) else str(operator.index(label)) for label in row]
    except TypeError:
        raise ValueError(message) from None
    if isinstance(row, str) or len(set(names)) < len(names):
        raise ValueError(message)
    return names
