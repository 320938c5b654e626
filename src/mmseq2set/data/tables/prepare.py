"""Prepares a user's table as a data set: assigns the columns, reads labels and inputs, splits the rows and writes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Literal

from ...utils.arguments import name_arguments_in_errors
from ...utils.formatting import format_list
from ..context import CONTEXT_WINDOW, ContextRule
from ..duplicates import find_duplicates, get_group_column, get_split_units
from ..labels.blocks import LabelBlock, LabelOptions
from ..schema import Schema
from ..splits import complete_splits, count_train_overlap
from ..strings import normalize_rating
from ..writer import DatasetSummary, check_output_directory, write_dataset
from .columns import UNRATED_MARKERS, ColumnOptions, ColumnRoles, ColumnSpec, assign_column_roles
from .labels import (
    check_annotation_verdicts,
    check_label_columns_filled,
    count_label_conflicts,
    is_single_label_column,
    match_descriptions,
    read_descriptions,
    read_label_names,
    read_labels,
)
from .modalities import (
    ARRAY_FILE_SPEC,
    ModalityReader,
    create_array_file_reader,
    create_column_feature_reader,
    create_context_readers,
    create_raw_readers,
)
from .reading import ReadOptions, Source
from .sources import TableCollection, open_tables, read_source_splits
from .values import build_context_windows


@name_arguments_in_errors()
def prepare_table(
    source: Source | Mapping[str, Source],
    output: str | Path,
    *,
    labels: ColumnSpec = None,
    one_of: ColumnSpec = None,
    sign_of: ColumnSpec = None,
    label_names: str | Path | Sequence[str] | None = None,
    label_descriptions: Source | Mapping[str, str] | None = None,
    label_threshold: float | None = None,
    label_separator: str | None = None,
    blank_labels: str | None = None,
    soft_labels: bool = False,
    rename: Mapping[str, str | None] | None = None,
    text: ColumnSpec = None,
    audio: str | int | None = None,
    image: ColumnSpec = None,
    video: str | int | None = None,
    video_audio: bool = True,
    skip_bad_media: bool = False,
    features: Mapping[str, ColumnSpec | Path] | Literal["auto"] | None = None,
    key: str | int | None = None,
    context: int = 0,
    conversation: ColumnSpec = None,
    order: str | int | None = None,
    past_only: bool = False,
    speaker: str | int | None = None,
    id: str | int | None = None,
    split_column: str | int | None = None,
    group: ColumnSpec = None,
    resplit: bool = False,
    seed: int = 0,
    header: bool | None = None,
    header_rows: int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    config: str | None = None,
    credit: str = "",
) -> DatasetSummary:
    """Write a table as a prepared data set.

    >>> prepare_table("clips.csv", "clips", audio="audio", features={"face": "AU*"}, one_of="emotion").rows
    Counter({'train': 840, 'test': 360, 'validation': 240})

    The options are the flags of `mmseq2set prepare table`. A column is given by its name or position, and several as
    a list, as `"a,b"` or as a glob pattern. Label and input columns that are unambiguous are inferred.

    Args:
        source: A table file, a directory of splits, a Hub id, a data frame, a `datasets` object, or a mapping from
            split name to table.
        output: The directory to write.
        labels: A rating column for each label, or columns that list labels. A scalar `ClassLabel` is read as `one_of`.
        one_of: Columns with exactly one label a row.
        sign_of: Numeric columns, each read as one of `negative`, `neutral` and `positive`.
        label_names: The names of the label ids 0, 1, ..., or a file with one name a line.
        label_descriptions: Each label's meaning, as a mapping or a table with the columns `label` and `description`.
        label_threshold: A rating above this value means that the label is present. The default is 0.
        label_separator: The text between the labels in a cell. The default is any of `,`, `;` and `|`.
        blank_labels: `"none"` if a blank means that the label is absent, or `"unknown"` if it is unrated.
        soft_labels: Whether to keep ratings from 0 to 1 as training targets.
        rename: New label names by old name. Equal new names merge labels, and None drops a label.
        text: The text columns, which are joined by line breaks.
        audio: The column of audio paths, or a path template such as `"clips/{id}.wav"`.
        image: The columns of image paths, or a path template.
        video: The column of video paths, or a path template.
        video_audio: Whether the videos' audio tracks are the modality `audio` if `audio` is not given.
        skip_bad_media: Whether a missing or damaged media file counts as absent.
        features: For each modality name, numeric columns, a column of arrays, or `FILE.npy` or `FILE.npz[:ARRAY]`.
            "auto" makes each column of float arrays a modality.
        key: The column that joins rows to the vectors of an `.npz` file.
        context: The number of neighbouring texts on each side to add as the modality `context`.
        conversation: The columns that identify a conversation. `context` requires them.
        order: The column of numbers, clock times or ISO 8601 dates that orders a conversation.
        past_only: Whether context has only preceding rows.
        speaker: The column that names the speaker.
        id: The column of row ids. The default is the column `id`, or else the row index.
        split_column: The column of split names.
        group: The columns, such as a speaker, whose rows stay together in a random split.
        resplit: Whether to replace the source's splits by random ones.
        seed: The seed of random splits.
        header: Whether a delimited file or worksheet has a header. By default this is detected.
        header_rows: The number of header rows, for survey exports that have several.
        sheet: The worksheet to read, if a workbook has several tables.
        encoding: The encoding of text files, if it is not UTF-8.
        config: The config of a Hub data set.
        credit: Who made the data. The cards of the data set and of its models repeat it.

    Returns:
        The counts of rows, modalities and labels in each split, and the notes that were logged.

    Raises:
        ValueError: If the table is invalid or ambiguous, or `output` holds something other than a prepared data set.
    """
    check_output_directory(Path(output))
    _check_context_options(context, conversation, order, past_only)
    label_options = LabelOptions(
        names=None if label_names is None else read_label_names(label_names, encoding),
        threshold=label_threshold,
        blank=blank_labels,
        soft=soft_labels,
        separator=label_separator,
        rename=rename or {},
    )
    named_features = {} if features is None or features == "auto" else features
    feature_specs = {name: str(spec) if isinstance(spec, Path) else spec for name, spec in named_features.items()}
    column_options = ColumnOptions(
        labels=labels,
        one_of=one_of,
        sign_of=sign_of,
        inputs={"text": text, "audio": audio, "image": image, "video": video},
        features={name: spec for name, spec in feature_specs.items() if not ARRAY_FILE_SPEC.fullmatch(str(spec))},
        key=key,
        conversation=conversation,
        order=order,
        speaker=speaker,
        id=id,
        split_column=split_column,
        group=group,
        infer_features=features == "auto",
    )
    has_array_files = len(column_options.features) < len(feature_specs)

    read_options = ReadOptions(encoding, header, header_rows, sheet)
    collection = open_tables(source, column_options.expected_columns, read_options, config)
    roles = assign_column_roles(collection.tables, column_options, collection.notes, has_array_files=has_array_files)
    feature_specs |= {name: name for name in roles.features if name not in feature_specs}
    collection = _drop_unlabeled_test_split(collection, roles.label_columns)
    label_block = _read_label_block(collection, roles, label_options)
    descriptions = {} if label_descriptions is None else read_descriptions(label_descriptions, encoding)
    descriptions = match_descriptions(label_block, descriptions, label_options.rename, roles.labels, collection.notes)

    if video_audio and not roles.inputs["audio"] and "audio" not in feature_specs:
        roles.inputs["audio"] = roles.inputs["video"]
    card_notes: list[str] = []
    raw_readers = create_raw_readers(collection, roles.inputs, skip_bad_media, card_notes)
    feature_readers = [_create_feature_reader(collection, roles, name, spec) for name, spec in feature_specs.items()]

    # Duplicates are found with context on both sides and without the speaker. With only the preceding rows, all the
    # conversations that start with "Hello" would be duplicates, and end up in one split.
    source_splits = read_source_splits(collection, roles.split_columns, strict=not resplit)
    context_readers = create_context_readers(collection, roles, context, source_splits, use_speaker=False)
    rows = _identify_rows(collection, roles, raw_readers + context_readers + feature_readers, has_array_files)
    check_annotation_verdicts(collection, roles.unused, label_block, rows.duplicate_keys)
    if roles.conversation and not (roles.group or resplit):
        rows.groups = _qualify_conversations(rows.groups, source_splits)
    splits = _assign_splits(rows, [None] * len(collection) if resplit else source_splits, label_block, seed, card_notes)

    # Neighbours share both the source's split and the assigned one.
    split_pairs = list(zip(source_splits, splits, strict=True))
    window = -context if past_only else context
    context_readers = create_context_readers(collection, roles, window, split_pairs, use_speaker=True)
    readers = raw_readers + context_readers + feature_readers

    group_column = get_group_column(rows.duplicate_keys, rows.groups)
    schema = Schema(
        label_block.names,
        [reader.modality for reader in readers],
        label_block.groups,
        credit=credit,
        optional=label_block.optional_columns + (["group"] if any(group_column) else []),
        descriptions=descriptions,
        has_drawn_test=resplit or source_splits[0] is None,
    )
    other_columns: dict[str, Sequence[object]] = {"id": rows.ids, "group": group_column}
    if roles.conversation:
        rule = ContextRule(roles.inputs["text"], "", roles.order or "", window, roles.speaker or "")
        other_columns[CONTEXT_WINDOW] = build_context_windows(collection, rule, roles.conversation, split_pairs)
        schema.optional.append(CONTEXT_WINDOW)
    records = zip(splits, _iter_records(other_columns, readers, label_block), strict=True)
    private_notes = [*collection.notes, *_list_warnings(rows, label_block, splits)]
    return write_dataset(output, schema, records, notes=card_notes, private_notes=private_notes)


@dataclass
class _RowKeys:
    """For each row, its id, its group or "", and the key that it shares with its duplicates."""

    ids: list[str]
    groups: list[str]
    duplicate_keys: list[str]


def _check_context_options(context: int, conversation: ColumnSpec, order: ColumnSpec, past_only: bool) -> None:
    has_context_options = conversation is not None or order is not None or past_only
    if context < 0 or (context and conversation is None) or (not context and has_context_options):
        raise ValueError(
            "Context needs both --context N, with N above 0, and --conversation COL. Pass both, or else neither "
            "these nor --order and --past-only."
        )


def _drop_unlabeled_test_split(collection: TableCollection, label_columns: list[str]) -> TableCollection:
    """Drop a test table whose label cells are all blank, or hold a marker such as NONE that no other table has."""
    value_sets = [
        {normalize_rating(text) for name in filter(table.find_column, label_columns) for text in table.get_texts(name)}
        for table in collection.tables
    ]
    is_test = [split == "test" for split in collection.splits]
    other_value_sets = [values for values, split in zip(value_sets, collection.splits, strict=True) if split != "test"]
    markers = {"", *{"?", *UNRATED_MARKERS}.difference(*other_value_sets)}
    mask = [
        not (is_test_table and values <= markers) for is_test_table, values in zip(is_test, value_sets, strict=True)
    ]
    if all(mask) or not any(mask):
        return collection
    collection.notes.append(
        f"The test split has no labels in {format_list(label_columns)}, so it is left out. `predict` reads it."
    )
    return TableCollection(
        list(compress(collection.tables, mask)), list(compress(collection.splits, mask)), collection.notes
    )


def _read_label_block(collection: TableCollection, roles: ColumnRoles, options: LabelOptions) -> LabelBlock:
    """Read the labels. A scalar `ClassLabel` column moves from `roles.labels` to `roles.one_of`."""
    check_label_columns_filled(collection, roles.label_columns, options)
    if len(roles.labels) == 1 and is_single_label_column(collection, roles.labels[0], options):
        collection.notes.append(f"The column {roles.labels[0]!r} is a ClassLabel, so each row has exactly one label.")
        roles.one_of = roles.labels + roles.one_of
        roles.labels = []
    return read_labels(collection, roles.labels, roles.one_of, roles.sign_of, options)


def _create_feature_reader(
    collection: TableCollection, roles: ColumnRoles, name: str, spec: ColumnSpec
) -> ModalityReader:
    match = ARRAY_FILE_SPEC.fullmatch(str(spec))
    if match:
        return create_array_file_reader(collection, name, match[1], match[2], roles.key)
    return create_column_feature_reader(collection, name, roles.features[name])


def _identify_rows(
    collection: TableCollection, roles: ColumnRoles, readers: list[ModalityReader], has_array_files: bool
) -> _RowKeys:
    id_cells = collection.join_columns([roles.id] if roles.id else [])
    ids = [cell or str(row_index) for row_index, cell in enumerate(id_cells)]
    key_columns = [roles.key] if roles.key and has_array_files else []
    groups = collection.join_columns(roles.group or roles.conversation or key_columns)
    duplicate_keys = find_duplicates([(reader.modality, reader.read_values()) for reader in readers], row_ids=ids)
    return _RowKeys(ids, groups, duplicate_keys)


def _qualify_conversations(conversations: list[str], source_splits: list[str | None]) -> list[str]:
    """Prefix the split to the conversations outside train, since each split may number its own."""
    return [
        f"{split} {name}" if name and split not in (None, "train") else name
        for name, split in zip(conversations, source_splits, strict=True)
    ]


def _assign_splits(
    rows: _RowKeys, source_splits: list[str | None], labels: LabelBlock, seed: int, notes: list[str]
) -> list[str]:
    is_rated = [len(unrated_ids) < len(labels.names) for unrated_ids in labels.unrated_ids]
    splits = complete_splits(source_splits, get_split_units(rows.duplicate_keys, rows.groups), seed, notes, is_rated)
    overlap_count = count_train_overlap(splits, rows.duplicate_keys, rows.groups)
    if overlap_count:
        notes.append(
            f"Validation or test rows that share their input or group with a train row in the source: {overlap_count}."
        )
    return splits


def _iter_records(
    other_columns: Mapping[str, Sequence[object]], readers: list[ModalityReader], labels: LabelBlock
) -> Iterator[dict[str, object]]:
    names = [*other_columns, *(reader.modality.name for reader in readers)]
    columns = [*other_columns.values(), *(reader.read_values() for reader in readers)]
    for row_index, values in enumerate(zip(*columns, strict=True)):
        yield {**dict(zip(names, values, strict=True)), **labels.get_row(row_index)}


def _list_warnings(rows: _RowKeys, labels: LabelBlock, splits: list[str]) -> Iterator[str]:
    train_label_ids = set(chain.from_iterable(compress(labels.positive_ids, (split == "train" for split in splits))))
    untrained_labels = [name for label_id, name in enumerate(labels.names) if label_id not in train_label_ids]
    if untrained_labels:
        yield f"Labels that are kept although no train row has them: {format_list(untrained_labels)}."
    id_counts = Counter(zip(rows.ids, splits, strict=True))
    repeated_ids = [row_id for (row_id, _), count in id_counts.items() if count > 1]
    if repeated_ids:
        yield f"Ids that occur twice in a split: {format_list(repeated_ids, 5)}."
    conflict_count = count_label_conflicts(labels, rows.duplicate_keys)
    if conflict_count:
        yield f"Rows that have a duplicate input with contradicting labels: {conflict_count:,}."
