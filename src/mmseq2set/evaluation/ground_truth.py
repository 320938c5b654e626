"""The labels, groups and modalities of the split that systems are scored on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.dataset import PreparedData, get_group_ids, get_row_ids, get_targets
from ..data.generated import GENERATED_SCHEMA
from ..data.schema import IGNORE_INDEX, normalize_split_name
from .constant_baseline import ConstantBaseline
from .metrics import get_annotated_row_mask
from .pooling import POOLED_SPLIT

type RowSelection = np.ndarray | slice
type Report = dict[str, Any]  # a JSON object

ALL_ROWS = slice(None)
MULTI_LABEL_SECTION_NAME = "free labels"
NO_INPUT_PATTERN_NAME = "no input"
PATTERN_BATCH_SIZE = 4096


@dataclass
class GroundTruth:
    """The true label sets of one split, over the dataset's labels.

    Attributes:
        references: `[rows, labels]` of 1, 0 and `IGNORE_INDEX`.
        group_ids: `[rows]`. Intervals and tests treat the rows of one group as a cluster.
        label_groups: The labels of each single-label group.
        label_families: The labels of each family, such as emotion or intention.
        baseline_split: The split on which the constant baseline is chosen, or `None` if there is no other split.
        baseline_references: The references of `baseline_split`.
    """

    split: str
    ids: list[str]
    labels: list[str]
    references: np.ndarray
    group_ids: np.ndarray
    label_groups: dict[str, list[str]]
    label_families: dict[str, list[str]]
    baseline_split: str | None
    baseline_references: np.ndarray | None

    @classmethod
    def from_dataset(cls, dataset: PreparedData, split: str) -> Self:
        """Read the ground truth of `split`. Raises a `ValueError` if it is missing or has no annotated cell."""
        split = normalize_split_name(split) or split
        labels = dataset.schema.labels
        rows = dataset.split(split)
        references = get_targets(rows, len(labels)).astype(np.int8)
        if not get_annotated_row_mask(references).any():
            raise ValueError(f"No label is annotated in the {split} split. Choose another --split or --dataset_config.")
        # A dataset with a train split always has a validation split, since one is drawn if need be.
        candidates = ("train", "validation") if "train" in dataset.splits else dataset.splits.keys() & {"validation"}
        baseline_split = next((name for name in candidates if name != split), None)
        if split == POOLED_SPLIT:
            baseline_split = split
        baseline_references = None
        if baseline_split:
            baseline_references = get_targets(dataset.split(baseline_split), len(labels)).astype(np.int8)
        return cls(
            split=split,
            ids=get_row_ids(rows),
            labels=labels,
            references=references,
            group_ids=get_group_ids(rows),
            label_groups=dataset.schema.groups,
            label_families=dataset.schema.families,
            baseline_split=baseline_split,
            baseline_references=baseline_references,
        )

    @cached_property
    def constant_baseline(self) -> ConstantBaseline | None:
        if self.baseline_references is None:
            return None
        groups = [self.get_label_ids(labels) for labels in self.label_groups.values()]
        return ConstantBaseline.from_references(self.baseline_references, groups)

    def compute_constant_scores(self, row_indices: RowSelection = ALL_ROWS) -> dict[str, float] | None:
        """Return the constant baseline's scores on `row_indices`, or `None` if there is no baseline."""
        if self.constant_baseline is None:
            return None
        return self.constant_baseline.compute_scores(self.references[row_indices])

    def count_annotated_rows(self, row_indices: RowSelection = ALL_ROWS) -> int:
        return int(get_annotated_row_mask(self.references[row_indices]).sum())

    def get_label_ids(self, labels: list[str]) -> np.ndarray:
        return np.flatnonzero(np.isin(self.labels, labels))

    def get_label_sections(self) -> dict[str, dict[str, tuple[np.ndarray, Self]]]:
        """Return the label ids and ground truth of each annotated subset of the labels that has its own scores.

        `by_group` has each single-label group and the remaining labels, and `by_family` each label family.
        """
        groups = dict(self.label_groups)
        grouped_labels = {label for labels in self.label_groups.values() for label in labels}
        if grouped_labels:
            groups[MULTI_LABEL_SECTION_NAME] = [label for label in self.labels if label not in grouped_labels]
        return {"by_group": self._split_labels(groups), "by_family": self._split_labels(self.label_families)}

    def _split_labels(self, sections: dict[str, list[str]]) -> dict[str, tuple[np.ndarray, Self]]:
        subsets = {}
        for name, labels in sections.items():
            label_ids = self.get_label_ids(labels)
            subset = replace(
                self,
                labels=[self.labels[label_id] for label_id in label_ids],
                references=self.references[:, label_ids],
                label_groups={
                    group: members for group, members in self.label_groups.items() if set(members) <= set(labels)
                },
                baseline_references=(
                    None if self.baseline_references is None else self.baseline_references[:, label_ids]
                ),
            )
            if subset.count_annotated_rows():
                subsets[name] = (label_ids, subset)
        return subsets


def describe_split(dataset: PreparedData, ground_truth: GroundTruth) -> Report:
    """Return the report keys that depend on the split alone."""
    label_names = np.array(ground_truth.labels)
    unannotated = ground_truth.references == IGNORE_INDEX
    baseline = ground_truth.constant_baseline
    constant_sets = None
    if baseline is not None:
        constant_sets = {
            metric: label_names[baseline.label_sets[index]].tolist() for metric, index in baseline.set_indices.items()
        }
    return {
        "split": ground_truth.split,
        "generated": dataset.schema is GENERATED_SCHEMA,
        "row_groups": len(np.unique(ground_truth.group_ids[~unannotated.all(1)])),
        "unrated_cells": int(unannotated.sum()),
        "unrated_labels": label_names[unannotated.all(0)].tolist(),
        "constant_split": ground_truth.baseline_split,
        "constant_answers": constant_sets,
    }


def group_rows_by_modalities(dataset: PreparedData, ground_truth: GroundTruth) -> dict[str, np.ndarray]:
    """Return the row indices of each annotated combination of present modalities, the most frequent first.

    These are the dataset's modalities and not a model's, so systems that read different ones share the patterns.
    """
    names = np.array([modality.name for modality in dataset.schema.modalities])
    columns = dataset.split(ground_truth.split).select_columns(names.tolist()).with_format("arrow")
    presence = np.concatenate(
        [np.stack([_get_presence_mask(batch[name]) for name in names], 1) for batch in columns.iter(PATTERN_BATCH_SIZE)]
    )
    patterns, pattern_indices, counts = np.unique(presence, axis=0, return_inverse=True, return_counts=True)
    rows_by_pattern = np.split(np.argsort(pattern_indices.ravel(), kind="stable"), counts.cumsum()[:-1])
    return {
        "+".join(names[patterns[index]]) or NO_INPUT_PATTERN_NAME: rows_by_pattern[index]
        for index in np.argsort(-counts, kind="stable")
        if ground_truth.count_annotated_rows(rows_by_pattern[index])
    }


def _get_presence_mask(column: pa.ChunkedArray) -> np.ndarray:
    column = pa.chunked_array(getattr(chunk, "storage", chunk) for chunk in column.chunks)
    if pa.types.is_nested(column.type):
        lengths = pc.list_value_length(column)
    else:
        lengths = pc.utf8_length(pc.utf8_trim_whitespace(column))
    return lengths.fill_null(0).to_numpy() > 0


def get_display_inputs(dataset: PreparedData, split: str) -> list[dict[str, object]]:
    """Return what a person needs to judge each row of `split`: its texts and the paths of its media."""
    names = [modality.name for modality in dataset.schema.modalities if modality.kind not in ("features", "context")]
    names += dataset.schema.extras
    rows = dataset.split(split)
    return rows.select_columns(names).to_list() if names else [{}] * len(rows)
