"""Reads MINE's labels from its JSON files, or from tables whose columns the user names.

The labels are integer ids, and the authors have not published their names.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...utils.formatting import format_list
from ..files import DataFile
from ..labels.cells import parse_cell
from ..schema import SPLITS, find_split_in_name, normalize_split_name
from ..strings import normalize_name
from ..tables.reading import ReadOptions, read_table
from ..tables.table import Table

LABEL_COUNTS = {"intention": 21, "emotion": 11}

# The rows of Table B in the paper's supplement. Nothing shows that the label ids follow this order.
PAPER_LABEL_NAMES = {
    "intention": [
        "Flaunt", "Competition", "Comfort", "Advise", "Introduce", "Turn to", "Have fun", "Social life", "Celebrating",
        "Harmonize", "Question", "Help", "Criticize", "Inspiring", "Thank", "Teach", "Inform", "Taunt", "Agree/Support",
        "Disagree/Oppose",
    ],
    "emotion": [
        "Surprised", "Excited", "Happy", "Proud", "Calm", "Neutral", "Bored", "Disgust", "Fear", "Anger", "Sad",
    ],
}  # fmt: skip

_TASK_ALIASES = {"intentions": "intention", "goal": "intention", "emotions": "emotion"}


class AnnotationColumns(NamedTuple):
    id: str = "id"
    intention: str = "goal"
    emotion: str = "emotion"


class Post(NamedTuple):
    """An annotated post. `labels` index the intentions followed by the emotions."""

    id: str
    split: str
    labels: list[int]


@dataclass
class Annotations:
    """The annotated posts, and the label names of each task."""

    posts: list[Post]
    names: dict[str, list[str]]


def read_label_names(source: str | Path | None) -> dict[str, dict[int, str]]:
    """Return label names by task and label id.

    Args:
        source: "paper", a JSON file, or None for no names.

    Raises:
        ValueError: If the file is not a valid map of names.
    """
    if source is None:
        return {}
    if source == "paper":
        return {task: dict(enumerate(names)) for task, names in PAPER_LABEL_NAMES.items()}
    error = ValueError(
        f'{source} is not a map of label names. Write it as JSON: {{"intention": [...], "emotion": [...]}}, with at '
        f"most {LABEL_COUNTS['intention']} and {LABEL_COUNTS['emotion']} names in the order of their ids, from 0."
    )
    names_by_task = {}
    try:
        for key, names in json.loads(Path(source).read_bytes()).items():
            task = _TASK_ALIASES.get(normalize_name(key), normalize_name(key))
            pairs = enumerate(names) if isinstance(names, list) else names.items()
            names_by_task[task] = {int(label_id): name.strip() for label_id, name in pairs}
    except json.JSONDecodeError as json_error:
        raise ValueError(f"{source} is not valid JSON: {json_error}.") from None
    except (ValueError, TypeError, AttributeError):
        raise error from None
    if not names_by_task or not names_by_task.keys() <= LABEL_COUNTS.keys():
        raise error
    for task, names in names_by_task.items():
        if not all(0 <= label_id < LABEL_COUNTS[task] and name for label_id, name in names.items()):
            raise error
    return names_by_task


def read_annotations(
    files: Sequence[DataFile], columns: AnnotationColumns, label_names: Mapping[str, dict[int, str]]
) -> Annotations:
    """Read the label tables among `files`.

    Args:
        files: All files of the source.
        columns: The names of the tables' columns.
        label_names: The result of `read_label_names`.

    Returns:
        The posts in the order of `SPLITS`, and the label names.

    Raises:
        ValueError: If there is no label table, a cell is invalid, or the ids restart in each split.
    """
    tables = []
    posts = []
    for table, splits in _read_label_tables(files, columns):
        tables.append(table)
        posts += [Post(*pair, []) for pair in zip(read_post_ids(table, columns.id), splits, strict=True)]
    names: dict[str, list[str]] = {}
    for task in LABEL_COUNTS:
        offset = sum(map(len, names.values()))
        names[task], label_ids = _read_task_labels(tables, getattr(columns, task), task, label_names.get(task))
        for post, post_label_ids in zip(posts, label_ids, strict=True):
            post.labels.extend(offset + label_id for label_id in post_label_ids)
    _check_unique_ids(posts)
    return Annotations(posts, names)


def read_post_ids(table: Table, column: str) -> list[str]:
    """Return a column of ids, with `007` and `7.0` normalized to `7`.

    Raises:
        ValueError: If a cell is empty.
    """
    post_ids = [re.sub(r"^0*(\d+)(\.0*)?$", r"\1", text) for text in table.get_texts(column)]
    if "" in post_ids:
        raise table.make_error(post_ids.index(""), column, "is not an id. Fill it in, or remove the row")
    return post_ids


def _check_unique_ids(posts: Sequence[Post]) -> None:
    post_ids = {split: {post.id for post in posts if post.split == split} for split in SPLITS}
    for split in ("validation", "test"):
        if len(post_ids[split] & post_ids["train"]) > max(1, len(post_ids[split]) / 2):
            raise ValueError(
                f"Most ids of the {split} split are in train too, so they do not identify a post. Give files whose "
                "ids are unique across splits, or choose another --id-column."
            )


def _read_label_tables(files: Sequence[DataFile], columns: AnnotationColumns) -> list[tuple[Table, list[str]]]:
    """Return the tables that have `columns`, each with the split of every row."""
    paths = [file.path for file in files if file.kind == "table" and file.path.suffix.lower() != ".txt"]
    paths = [path for path in paths if find_split_in_name(path.stem)] or paths
    if not paths:
        raise ValueError(
            "MINE's labels were not found. Add train_new_update.json, dev_new_update.json and test_new_update.json, or "
            "the tables train, dev and test."
        )
    options = ReadOptions(header=True)
    tables = [(find_split_in_name(path.stem), read_table(path, (*columns, "split"), options)) for path in paths]
    label_tables = [(split, table) for split, table in tables if all(map(table.find_column, columns))]
    for split, table in tables:
        if not len(table):
            raise ValueError(f"{table.source} has no rows. Fill it, or remove it.")
        sources = [label_table.source for label_split, label_table in label_tables if label_split == split]
        if not sources:
            missing_columns = [name for name in columns if not table.find_column(name)]
            raise ValueError(
                f"{table.source} lacks {format_list(missing_columns)}; its columns are {format_list(table.columns)}. "
                "Name them with --id-column, --intention-column and --emotion-column."
            )
        if split and len(sources) > 1:
            raise ValueError(f"Both {sources[0]} and {sources[1]} hold the {split} split. Name only the files to use.")
    label_tables.sort(key=lambda pair: SPLITS.index(pair[0] or "train"))
    return [(table, [split] * len(table) if split else _read_split_column(table)) for split, table in label_tables]


def _read_split_column(table: Table) -> list[str]:
    if not table.find_column("split"):
        raise ValueError(f"{table.source} names no split. Put train, dev or test in its name, or add a column `split`.")
    splits = [normalize_split_name(text) or "" for text in table.get_texts("split")]
    if "" in splits:
        raise table.make_error(splits.index(""), "split", "is not a split. Write train, dev or test")
    return splits


def _parse_label_cells(table: Table, column: str, known_names: Collection[str]) -> Iterator[list[str]]:
    """Yield the tokens of each cell, such as `[3, 16]`, `3 16` or `Comfort; Have fun`."""
    message = "is not a list of labels. Write it like [3, 16] or Comfort; Have fun"
    for row_index, cell in enumerate(table.get_cells(column)):
        try:
            tokens = parse_cell(cell, names=known_names)
        except ValueError:
            raise table.make_error(row_index, column, message) from None
        if isinstance(tokens, dict):
            raise table.make_error(row_index, column, message)
        yield tokens or []


def _read_task_labels(
    tables: Sequence[Table], column: str, task: str, user_names: dict[int, str] | None
) -> tuple[list[str], list[list[int]]]:
    """Return the label names of one task, and the label ids of each row."""
    known_names = {normalize_name(name) for name in (user_names or {}).values()}
    cells = [
        (table, row_index, tokens)
        for table in tables
        for row_index, tokens in enumerate(_parse_label_cells(table, column, known_names))
    ]
    all_tokens = [token for _, _, tokens in cells for token in tokens]
    if user_names is None and all_tokens and all(token[:1].isalpha() for token in all_tokens):
        first_spellings = {normalize_name(token): token for token in reversed(all_tokens)}
        names = [first_spellings[key] for key in sorted(first_spellings)]
        id_by_token = {}
    else:
        names = [(user_names or {}).get(label_id, f"{task}_{label_id}") for label_id in range(LABEL_COUNTS[task])]
        id_by_token = {str(label_id): label_id for label_id in range(len(names))}
    id_by_token |= {normalize_name(name): label_id for label_id, name in enumerate(names)}

    rows = []
    for table, row_index, tokens in cells:
        keys = {normalize_name(token) for token in tokens}
        if not keys <= id_by_token.keys():
            raise table.make_error(row_index, column, f"is no {task} of MINE. Use the ids 0 to {len(names) - 1}")
        label_ids = sorted({id_by_token[key] for key in keys})
        if task == "emotion" and len(label_ids) != 1:
            raise table.make_error(row_index, column, "is not one emotion. Give each post exactly one")
        rows.append(label_ids)
    return names, rows
