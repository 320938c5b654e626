"""The row format of prepared data: `id`, `labels` and one column for each modality, `None` where it is absent."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    from datasets import Features

ModalityKind = Literal["features", "text", "context", "audio", "image", "video"]

FORMAT_VERSION = 3
IGNORE_INDEX = -100  # the target of a label that is not rated for a row
# `unrated` holds the ids of a row's unrated labels, `shares` its soft labels, and `group` the name that it has in
# common with the rows that are not independent of it. `context_window` is a `context.ContextWindow`.
OPTIONAL_COLUMNS = ("unrated", "shares", "group", "context_window")
SPLITS = ("train", "validation", "test")
MEDIA_KINDS: tuple[ModalityKind, ...] = ("audio", "image", "video")

_SPLIT_ALIASES = {
    "training": "train",
    "dev": "validation",
    "val": "validation",
    "valid": "validation",
    "publictest": "validation",  # Kaggle competitions, such as FER2013
    "privatetest": "test",
    "testing": "test",
}


def normalize_split_name(name: str) -> str | None:
    """Return the member of `SPLITS` for which `name` is an alias, ignoring case, or None."""
    name = name.strip().lower()
    return name if name in SPLITS else _SPLIT_ALIASES.get(name)


def find_split_in_name(name: str) -> str | None:
    """Return the split in a file name such as `dev_new_update`, or None unless there is exactly one."""
    splits = {normalize_split_name(word) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)} - {None}
    return splits.pop() if len(splits) == 1 else None


@dataclass
class Modality:
    """One input column.

    | kind             | value in a row                                              |
    |------------------|-------------------------------------------------------------|
    | `features`       | a [length, size] array; a single vector has length 1        |
    | `text`           | a string                                                    |
    | `context`        | a list of strings: the neighbouring utterances              |
    | `audio`, `video` | a path, with an optional time range `#t=START,END` (seconds) |
    | `image`          | a list of paths                                             |

    Paths are absolute, or relative to the data set's directory.

    Attributes:
        size: The feature dimension, for the kind `features`.
        columns: The columns of the source table, which prediction looks for in other tables. For the kind `context`,
            a serialized `ContextRule`.
    """

    name: str
    kind: ModalityKind
    size: int | None = None
    columns: list[str] = field(default_factory=list)


@dataclass
class Schema:
    """The columns, labels and terms of use of a data set. The field names are keys in its card.

    Attributes:
        labels: The label names, by label id.
        groups: The label names of each single-label group.
        extras: String columns that are not model inputs, such as CMU-MOSEI's transcripts.
        credit: The attribution of the data, in Markdown. Data set cards and model cards repeat it.
        redistributable: False if the source grants no right to share the rows.
        optional: The members of `OPTIONAL_COLUMNS` that the rows have. Format 1 has none.
        descriptions: A sentence for some of the labels.
        has_drawn_test: Whether the test split is a random split by `prepare`, and not the source's own.
        families: The label names of each family, such as MINE's intentions and emotions.
        numeric_extras: Float columns that are not model inputs, such as CMU-MOSEI's sentiment.

    Raises:
        ValueError: If a label or column name is repeated, or there is no label or no modality.
    """

    labels: list[str]
    modalities: list[Modality]
    groups: dict[str, list[str]] = field(default_factory=dict)
    extras: list[str] = field(default_factory=list)
    credit: str = ""
    redistributable: bool = True
    optional: list[str] = field(default_factory=list)
    descriptions: dict[str, str] = field(default_factory=dict)
    has_drawn_test: bool = False
    families: dict[str, list[str]] = field(default_factory=dict)
    numeric_extras: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for category, names in (("label", self.labels), ("column", self.column_names)):
            for name, count in Counter(names).items():
                if count > 1:
                    raise ValueError(f"The {category} name {name!r} is used twice. Rename one.")
        if not self.labels or not self.modalities:
            raise ValueError("A data set needs at least one label and one modality.")

    @property
    def column_names(self) -> list[str]:
        modality_names = [modality.name for modality in self.modalities]
        return ["id", "labels", *modality_names, *self.extras, *self.numeric_extras, *self.optional]

    def to_features(self) -> "Features":
        """Return the column types for the `datasets` library."""
        from datasets import ClassLabel, Features, List, Value

        label_ids = List(ClassLabel(names=self.labels))
        features = {"id": Value("string"), "labels": label_ids}
        for modality in self.modalities:
            if modality.kind == "features":
                features[modality.name] = List(List(Value("float32"), length=modality.size))
            elif modality.kind in ("context", "image"):
                features[modality.name] = List(Value("string"))
            else:
                features[modality.name] = Value("string")
        features |= {name: Value("string") for name in self.extras}
        features |= {name: Value("float32") for name in self.numeric_extras}
        optional_features = {"unrated": label_ids, "shares": List(Value("float32")), "group": Value("string")}
        strings = List(Value("string"))
        optional_features["context_window"] = {"texts": strings, "speakers": strings, "index": Value("int32")}
        return Features(features | {name: optional_features[name] for name in self.optional})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        modalities = [Modality(**modality) for modality in fields["modalities"]]
        return cls(modalities=modalities, **{name: value for name, value in fields.items() if name != "modalities"})


def merge_families(schemas: Iterable[Schema], labels: Sequence[str]) -> dict[str, list[str]]:
    """Return the members of `labels` in each family of `schemas`. A label belongs to the first family that has it."""
    family_by_label: dict[str, str] = {}
    for schema in schemas:
        for name, members in schema.families.items():
            family_by_label = dict.fromkeys(members, name) | family_by_label
    families: dict[str, list[str]] = {}
    for label in labels:
        if label in family_by_label:
            families.setdefault(family_by_label[label], []).append(label)
    return families
