"""The label sets of all rows, and how the sets from several columns are renamed and concatenated."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...utils.formatting import format_list
from ..strings import normalize_name

MAX_LABELS = 1000
AMBIGUOUS_BLANK_MESSAGE = (
    "may mean that there is no such label, or that nobody rated it. Pass --blank-labels none or --blank-labels unknown"
)
NOT_ONE_LABEL_MESSAGE = (
    "is not exactly one label. Correct it, use --labels for this column, or pass --blank-labels unknown if it is blank "
    "because nobody rated it"
)

# Builds the error for `(row_index, column_index, message)`. The message continues a sentence whose subject is the cell.
ErrorFactory = Callable[[int, int, str], ValueError]


@dataclass(frozen=True)
class LabelOptions:
    """The options of `prepare_table` that control how labels are read."""

    names: list[str] | None = None
    threshold: float | None = None
    blank: str | None = None
    soft: bool = False
    separator: str | None = None
    rename: Mapping[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.blank not in (None, "none", "unknown"):
            raise ValueError(f"--blank-labels is {self.blank!r}. Pass none (no such label) or unknown (not rated).")


@dataclass
class LabelBlock:
    """The labels of one or more columns, for every row. A label id is an index into `names`.

    Attributes:
        positive_ids: For each row, the ids of its labels.
        unrated_ids: For each row, the ids of the labels that nobody rated.
        groups: The label names of each single-label group.
        soft_labels: Values from 0 to 1 of shape [rows, labels], if they are kept.
    """

    names: list[str]
    positive_ids: list[list[int]]
    unrated_ids: list[list[int]]
    groups: dict[str, list[str]] = field(default_factory=dict)
    soft_labels: np.ndarray | None = None

    @property
    def optional_columns(self) -> list[str]:
        """The label columns that the prepared rows need beside `labels`."""
        columns = []
        if any(0 < len(label_ids) < len(self.names) for label_ids in self.unrated_ids):
            columns.append("unrated")
        if self.soft_labels is not None:
            columns.append("shares")
        return columns

    def normalize_soft_labels(self) -> None:
        """For a block of one single-label group, scale each row to a sum of 1 and make its argmax the label."""
        if self.soft_labels is None or not self.names:
            return
        totals = self.soft_labels.sum(axis=1, keepdims=True)
        self.soft_labels = self.soft_labels / np.where(totals, totals, 1)
        self.positive_ids = [
            [int(values.argmax())] if values.any() and not unrated_ids else []
            for values, unrated_ids in zip(self.soft_labels, self.unrated_ids, strict=True)
        ]

    def add_labels(self, names: Sequence[str]) -> None:
        """Append labels that no row has. They join the single-label group, if the block is one."""
        new_ids = range(len(self.names), len(self.names) + len(names))
        self.unrated_ids = [
            [*label_ids, *new_ids] if len(label_ids) == len(self.names) else label_ids for label_ids in self.unrated_ids
        ]
        self.names = [*self.names, *names]
        self.groups = dict.fromkeys(self.groups, self.names)
        if self.soft_labels is not None:
            self.soft_labels = np.pad(self.soft_labels, [(0, 0), (0, len(names))])

    def get_row(self, row_index: int) -> dict[str, list[int] | list[float]]:
        """Return one row's label columns, as `write_dataset` takes them."""
        row: dict[str, list[int] | list[float]] = {
            "labels": self.positive_ids[row_index],
            "unrated": self.unrated_ids[row_index],
        }
        if self.soft_labels is not None:
            row["shares"] = self.soft_labels[row_index].tolist()
        return row


def concatenate_blocks(blocks: Sequence[LabelBlock], rename: Mapping[str, str | None]) -> LabelBlock:
    """Concatenate blocks along the label axis. A name that two blocks share becomes `group:name` in a group.

    Args:
        blocks: Blocks with the same rows, each with at most one group.
        rename: New names by old name. Labels with the same new name are merged, and an empty one drops the label.

    Raises:
        ValueError: If `rename` has a name that is no label.
    """
    all_names = {normalize_name(name): name for block in blocks for name in block.names}
    unknown_names = [name for name in rename if normalize_name(name) not in all_names]
    if unknown_names:
        raise ValueError(
            f"--rename names {format_list(unknown_names)}, but the labels are {format_list(all_names.values())}. "
            "Correct or remove it."
        )
    if rename:
        new_names = {normalize_name(old_name): new_name for old_name, new_name in rename.items()}
        blocks = [_rename_labels(block, new_names) for block in blocks]

    name_counts = Counter(normalize_name(name) for block in blocks for name in block.names)
    row_indices = range(len(blocks[0].positive_ids))
    result = LabelBlock([], [[] for _ in row_indices], [[] for _ in row_indices])
    for block in blocks:
        offset = len(result.names)
        for row_index in row_indices:
            result.positive_ids[row_index] += [offset + label_id for label_id in block.positive_ids[row_index]]
            result.unrated_ids[row_index] += [offset + label_id for label_id in block.unrated_ids[row_index]]
        group = next(iter(block.groups), None)
        names = [f"{group}:{name}" if group and name_counts[normalize_name(name)] > 1 else name for name in block.names]
        result.names += names
        if group and names:
            result.groups[group] = names
    if any(block.soft_labels is not None for block in blocks):
        result.soft_labels = np.hstack([_get_soft_labels(block) for block in blocks])
    return result


def _rename_labels(block: LabelBlock, new_names: Mapping[str, str | None]) -> LabelBlock:
    """A merged label is positive where any of its parts is. A group whose positive label is dropped is unrated."""
    target_names = [new_names.get(normalize_name(name), name) for name in block.names]
    spellings = {normalize_name(name): name for name in target_names if name}
    id_by_name = {name: label_id for label_id, name in enumerate(spellings)}
    id_map = {old_id: id_by_name[normalize_name(name)] for old_id, name in enumerate(target_names) if name}
    names = list(spellings.values())

    result = LabelBlock(names, [], [], dict.fromkeys(block.groups, names))
    for old_positive_ids, old_unrated_ids in zip(block.positive_ids, block.unrated_ids, strict=True):
        positive_ids = {id_map[old_id] for old_id in old_positive_ids if old_id in id_map}
        unrated_ids = {id_map[old_id] for old_id in old_unrated_ids if old_id in id_map} - positive_ids
        if block.groups and not positive_ids:
            unrated_ids = set(range(len(names)))
        result.positive_ids.append(sorted(positive_ids))
        result.unrated_ids.append(sorted(unrated_ids))

    if block.soft_labels is not None:
        result.soft_labels = np.zeros((len(block.soft_labels), len(names)))
        merge = np.add if block.groups else np.maximum  # within a group, no rater chose both labels
        for old_id, new_id in id_map.items():
            result.soft_labels[:, new_id] = merge(result.soft_labels[:, new_id], block.soft_labels[:, old_id])
        if block.groups:
            result.normalize_soft_labels()
    return result


def _get_soft_labels(block: LabelBlock) -> np.ndarray:
    if block.soft_labels is not None:
        return block.soft_labels
    soft_labels = np.zeros((len(block.positive_ids), len(block.names)))
    for row_index, label_ids in enumerate(block.positive_ids):
        soft_labels[row_index, label_ids] = 1
    return soft_labels
