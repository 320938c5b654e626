"""Converts a `Dataset`, a `DatasetDict` or a data frame to prepared data.

Rows that have the prepared row format are used in place. Any other table goes through `prepare_table`, so it gives the
same data as that table in a file.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..utils.formatting import format_list
from .card import parse_description, read_card_metadata
from .columns import (
    convert_media_columns,
    find_optional_columns,
    flatten_lists,
    get_column,
    get_label_names,
    normalize_splits,
)
from .schema import Modality, Schema, merge_families
from .strings import normalize_name
from .tables.columns import TEXT_COLUMNS, ColumnSelector, find_split_columns
from .tables.prepare import prepare_table
from .tables.reading import read_chunks, reject_transform

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

MAX_SAMPLED_ROWS = 100

type Splits = dict[str, Dataset]


def check_tables(tables: Mapping[str, object]) -> None:
    """Raise a `ValueError` unless `tables` has at least one table, and only tables."""
    from datasets import Dataset, IterableDataset

    for table in tables.values():
        if not isinstance(table, Dataset | IterableDataset | pd.DataFrame):
            raise ValueError(
                "`dataset` must be a prepared directory, a Hub id, a Dataset, a DataFrame, or a dict from split name "
                f"to Dataset or DataFrame; got the type {type(table).__name__}."
            )
        reject_transform(table)
    if not tables:
        raise ValueError("The data set has no rows.")


def check_no_label_vectors(modalities: Sequence[Modality], label_count: int, rows: "Dataset") -> None:
    """Raise a `ValueError` if one of the inferred `modalities` may be the labels as one-hot or soft vectors."""
    for modality in modalities:
        if modality.kind != "features" or modality.size != label_count:
            continue
        cells = get_column(rows.take(min(len(rows), MAX_SAMPLED_ROWS)), modality.name).to_pylist()
        vectors = [np.ravel(cell) for cell in cells if cell]
        if vectors and all(len(vector) == label_count and 0 <= min(vector) <= max(vector) <= 1 for vector in vectors):
            raise ValueError(
                f"The column {modality.name!r} has a value from 0 to 1 for each of the {label_count} labels, so it may "
                "be the labels and not an input. Remove it, or name it in `mmseq2set.prepare_table(features=...)`."
            )


def prepare_tables(source: Any, directory: str) -> bool:
    """Write a table, or a mapping from split name to table, to `directory` with inferred columns.

    Returns:
        Whether the labels are only those that the cells list, as opposed to a `ClassLabel` or a column for each.
    """
    table = next(read_chunks(next(iter(source.values())) if isinstance(source, Mapping) else source))
    try:
        summary = prepare_table(source, directory, features="auto", group=table.find_column("group"))
    except ValueError as error:
        advice = "`mmseq2set.prepare_table(table, directory, ...)` takes options for reading a table."
        raise ValueError(f"{error} {advice}") from error
    for note in summary.notes:
        if note.startswith("Columns not used"):
            logger.warning("%s `mmseq2set.prepare_table` chooses the labels and inputs.", note)
        elif "left out" in note.lower():
            logger.warning("%s", note)
    declared_names = set(map(normalize_name, [*table.columns, *chain(*table.class_names.values())]))
    return declared_names.isdisjoint(map(normalize_name, summary.schema.labels))


def has_row_format(rows: Any, is_single_table: bool) -> bool:
    """Return whether `rows` has label ids with names, and no column that only `prepare_table` can interpret."""
    from datasets import Dataset

    if not isinstance(rows, Dataset) or get_label_names(rows) is None:
        return False
    if _get_card_schemas(rows) or {"unrated", "shares"}.intersection(find_optional_columns(rows)):
        return True
    kinds = {name: modality.kind for name in rows.column_names if (modality := _infer_modality(rows, name, None))}
    table = next(read_chunks(rows))
    media_columns = ColumnSelector(table).find_media_columns()
    has_untyped_media = any(kinds.get(name) != kind for kind, names in media_columns.items() for name in names)
    has_other_text_column = "text" not in kinds and table.find_column(*TEXT_COLUMNS) not in (None, *kinds)
    has_split_column = is_single_table and find_split_columns(table, table.columns)
    return bool(kinds) and not (has_untyped_media or has_other_text_column or has_split_column)


def complete_labels(schema: Schema, splits: Splits, labels: Sequence[str]) -> tuple[Schema, Splits]:
    """Give a table that only lists its rows' labels the spelling of `labels`, and those of them that no row has.

    Otherwise a prediction of such a label would not be scored as a false positive.
    """
    from datasets import ClassLabel, List

    spellings = {normalize_name(label): label for label in labels}
    names = [spellings.get(normalize_name(label), label) for label in schema.labels]
    absent_names = [label for label in labels if label not in names]
    if absent_names:
        logger.warning("No row has the labels %s, so predicting one counts as an error.", format_list(absent_names))
    schema = replace(schema, labels=names + absent_names)
    for column in {"labels", *schema.optional} & {"labels", "unrated"}:
        feature = List(ClassLabel(names=schema.labels))
        splits = {
            split: rows.remove_columns(column).add_column(column, get_column(rows, column), feature=feature)
            for split, rows in splits.items()
        }
    return schema, splits


def convert_row_format(dataset: Mapping[str, "Dataset"], directory: Path) -> tuple[Schema, Splits, Path, str | None]:
    """Return the fields of `PreparedData`. The schema follows from the columns, and from any card of the rows."""
    splits = normalize_splits(dataset)
    rows = splits.get("train", next(iter(splits.values())))
    labels = get_label_names(rows)
    if labels is None:
        raise ValueError("The data set has no `labels` column of type List(ClassLabel). Run `mmseq2set prepare table`.")
    for split, split_rows in splits.items():
        if get_label_names(split_rows) != labels:
            raise ValueError(f"The `labels` of the {split} split have other names than {format_list(labels)}.")

    card_schemas = _get_card_schemas(rows)
    if not card_schemas and rows.info.builder_name == "parquet":
        logger.warning(
            "The DatasetDict carries no mmseq2set schema, so it has no single-label groups and no credit. If an "
            "earlier release prepared it, pass its directory instead."
        )
    declared_modalities = {modality.name: modality for schema in card_schemas for modality in schema.modalities}
    optional_columns = find_optional_columns(rows)
    extras = [name for name in rows.column_names if any(name in schema.extras for schema in card_schemas)]
    numeric_extras = [
        name for name in rows.column_names if any(name in schema.numeric_extras for schema in card_schemas)
    ]
    modalities = []
    unused_columns = []
    for name in rows.column_names:
        if name in ("id", "labels", *optional_columns, *extras, *numeric_extras):
            continue
        modality = _infer_modality(rows, name, declared_modalities.get(name))
        if modality is None:
            unused_columns.append(name)
        else:
            modalities.append(modality)
    if unused_columns:
        logger.warning(
            "Columns not used: %s. The inputs are a column `text`, and Audio, Image, Video and float vector columns.",
            format_list(unused_columns),
        )
    inferred_modalities = [modality for modality in modalities if modality.name not in declared_modalities]
    check_no_label_vectors(inferred_modalities, len(labels), rows)
    splits = {split: convert_media_columns(part, modalities, directory) for split, part in splits.items()}

    schema = Schema(list(labels), modalities, extras=extras, optional=optional_columns, numeric_extras=numeric_extras)
    if card_schemas:
        schema = _apply_card_schemas(schema, card_schemas, splits)
    return schema, splits, directory, rows.info.dataset_name if card_schemas else None


def _get_card_schemas(rows: "Dataset") -> list[Schema]:
    """Return the schemas that `rows` carries or, for a card without `dataset_info`, that of the directory it names."""
    schemas = parse_description(rows.info.description)
    if schemas or not rows.info.dataset_name:
        return schemas
    metadata = read_card_metadata(Path(rows.info.dataset_name))
    schema = metadata.schemas.get(rows.info.config_name) if metadata else None
    return [schema] if schema and schema.labels == get_label_names(rows) else []


def _infer_modality(rows: "Dataset", name: str, declared_modality: Modality | None) -> Modality | None:
    """Return the modality in the column `name`, or None if it is not an input."""
    from datasets import Audio, Image, Value, Video

    feature = rows.features[name]
    item_feature = getattr(feature, "feature", feature)
    dtype = str(getattr(getattr(item_feature, "feature", item_feature), "dtype", ""))
    columns = declared_modality.columns if declared_modality else []
    if isinstance(item_feature, Image):
        return Modality(name, "image", None, columns)
    if isinstance(feature, Audio | Video):
        return Modality(name, "audio" if isinstance(feature, Audio) else "video", None, columns)
    if dtype.endswith("string") and declared_modality and declared_modality.kind != "features":
        return declared_modality
    if isinstance(feature, Value):
        return Modality(name, "text") if name == "text" and dtype.endswith("string") else None
    if not dtype.startswith("float"):
        return None
    size = getattr(item_feature, "length", -1)
    if size < 0:
        example = next((row[name] for row in rows.select_columns(name) if row[name]), None)
        size = np.shape(example)[-1] if example else -1
    return Modality(name, "features", size, columns) if size > 0 else None


def _apply_card_schemas(schema: Schema, card_schemas: Sequence[Schema], splits: Mapping[str, "Dataset"]) -> Schema:
    """Add the fields that only a card holds. Those that the user's changes to the rows contradict are omitted."""
    groups = {name: members for card_schema in card_schemas for name, members in card_schema.groups.items()}
    for name, members in list(groups.items()):
        if not all(_is_single_label(rows, schema.labels, members) for rows in splits.values()):
            logger.warning("Not every row has exactly one label of the group %r, so it is now multi-label.", name)
            del groups[name]
    descriptions = {label: text for card_schema in card_schemas for label, text in card_schema.descriptions.items()}
    is_original_test = "test" in splits and str(splits["test"].split) == "test"
    return replace(
        schema,
        groups=groups,
        families=merge_families(card_schemas, schema.labels),
        credit="\n\n".join(dict.fromkeys(card_schema.credit for card_schema in card_schemas if card_schema.credit)),
        redistributable=all(card_schema.redistributable for card_schema in card_schemas),
        descriptions={label: text for label, text in descriptions.items() if label in schema.labels},
        has_drawn_test=is_original_test and all(card_schema.has_drawn_test for card_schema in card_schemas),
    )


def _is_single_label(rows: "Dataset", labels: list[str], members: Sequence[str]) -> bool:
    if not set(members) <= set(labels):
        return False
    row_indices, label_ids = flatten_lists(get_column(rows, "labels"))
    is_member = np.isin(label_ids, [labels.index(label) for label in members])
    counts = np.bincount(row_indices[is_member], minlength=len(rows))
    # A row with no label of the group may have the group unrated.
    return int(counts.max()) <= 1 and (int(counts.min()) == 1 or "unrated" in find_optional_columns(rows))
