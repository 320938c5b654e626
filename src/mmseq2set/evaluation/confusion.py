"""The confusion matrices of single-label groups."""

import numpy as np

from .ground_truth import GroundTruth, Report


def compute_confusion_matrices(runs: np.ndarray, ground_truth: GroundTruth) -> dict[str, Report]:
    """Count each single-label group's rows by true and predicted label.

    Args:
        runs: `[runs, rows, labels]` predictions. The counts are summed over the runs.
        ground_truth: Only its rows with exactly one true label of a group count for that group.

    Returns:
        For each annotated group its `labels`, the `counts[true][predicted]`, and for each true label the number of rows
        whose prediction has `none_or_several` labels of the group.
    """
    matrices = {}
    for name, labels in ground_truth.label_groups.items():
        label_ids = ground_truth.get_label_ids(labels)
        positive = ground_truth.references[:, label_ids] == 1
        is_counted = positive.sum(1) == 1
        if not is_counted.any():
            continue
        sets = runs[..., label_ids][:, is_counted]
        predicted_indices = np.where(sets.sum(2) == 1, sets.argmax(2), len(label_ids))
        counts = np.zeros((len(label_ids), len(label_ids) + 1), int)
        np.add.at(counts, (positive[is_counted].argmax(1), predicted_indices), 1)
        matrices[name] = {
            "labels": [ground_truth.labels[label_id] for label_id in label_ids],
            "counts": counts[:, :-1].tolist(),
            "none_or_several": counts[:, -1].tolist(),
        }
    return matrices


def get_confusion_table(matrix: Report) -> tuple[list[str], np.ndarray]:
    """Return the column names and counts of a matrix, with `none_or_several` as the last column unless it is zero."""
    if not any(matrix["none_or_several"]):
        return matrix["labels"], np.array(matrix["counts"])
    return [*matrix["labels"], "(none or several)"], np.column_stack([matrix["counts"], matrix["none_or_several"]])
