"""Reads the records of a JSON or JSON Lines file."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

from ...utils.formatting import format_list
from .header import count_name_matches

MIN_RECORD_MATCHES = 3  # An object with so many expected columns is one record, and no wrapper with metadata.

Record = dict[str, object]
# An item's number, its key if it is a value of a top-level object, and the item.
_Item = tuple[int, str | None, object]


def iter_json_records(
    path: Path, encoding: str, expected_columns: Collection[str], notes: list[str]
) -> Iterator[tuple[int, Record]]:
    """Yield `(row_number, record)` for each record.

    The file has one record a line, an array of records, an object whose keys are the records' ids, or an object that
    wraps an array of records with metadata. An array in place of a record is a conversation, whose records get the
    columns `conversation` and `turn`.

    Args:
        path: The file.
        encoding: Its text encoding.
        expected_columns: Names that the records may have as keys.
        notes: Receives a sentence that names the metadata keys that are not read.

    Raises:
        ValueError: If the file is empty or invalid, or it is ambiguous which values are the records.
    """
    row_number = 0
    for item_number, key, item in _iter_items(path, encoding, expected_columns, notes):
        if isinstance(item, dict):
            records = [item if key is None else {"id": key} | item]
        elif isinstance(item, list) and _is_record_array(item):
            conversation = item_number if key is None else key
            records = [{"conversation": conversation, "turn": turn} | record for turn, record in enumerate(item)]
        else:
            raise ValueError(f'{path}, row {item_number} is not an object. Write each row as {{"column": value, ...}}.')
        for record in records:
            row_number = max(item_number, row_number + 1)
            yield row_number, record
    if not row_number:
        raise ValueError(f"{path} is empty. Pass a table with at least one row.")


def _iter_items(path: Path, encoding: str, expected_columns: Collection[str], notes: list[str]) -> Iterator[_Item]:
    """Detect JSON Lines by content, since `datasets` and pandas also give it the suffix `.json`."""
    decoder = json.JSONDecoder(object_pairs_hook=partial(_create_object, path=path))
    line_number = 0
    with path.open(encoding=encoding) as file:
        lines = ((index + 1, line) for index, line in enumerate(file) if line.strip())
        head = list(islice(lines, 2))
        try:
            if not head or (len(head) == 2 and _is_valid_json(head[0][1])):
                for line_number, line in chain(head, lines):
                    yield line_number, None, decoder.decode(line)
                return
            file.seek(0)
            document = decoder.decode(file.read())
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {line_number or error.lineno} is not valid JSON ({error.msg}). "
                "Write one object a line, or one array of objects."
            ) from None
    if isinstance(document, dict):
        yield from _iter_object_items(document, path, expected_columns, notes)
    else:
        for item_number, item in enumerate(document if isinstance(document, list) else [document], 1):
            yield item_number, None, item


def _iter_object_items(
    document: Record, path: Path, expected_columns: Collection[str], notes: list[str]
) -> Iterator[_Item]:
    """Read a top-level object as records or conversations by id, as a wrapper, or as a single record."""
    arrays = {key: value for key, value in document.items() if isinstance(value, list) and _is_record_array(value)}
    objects = {key: value for key, value in document.items() if isinstance(value, dict)}
    if len(objects) == len(document) and any(value and all(map(str.isdecimal, value)) for value in objects.values()):
        raise ValueError(f'{path} is stored column by column. Save it with `to_json(orient="records")`.')

    if len(document) in (len(arrays), len(objects)):
        key_sets = [set(value) for value in objects.values()] + [set().union(*value) for value in arrays.values()]
        key_counts = Counter(chain.from_iterable(key_sets))
        filled_key_sets = list(filter(None, key_sets))
        if len(filled_key_sets) < 2 or all(any(key_counts[key] > 1 for key in keys) for keys in filled_key_sets):
            yield from ((index + 1, key, item) for index, (key, item) in enumerate(document.items()))
            return
    else:
        array_keys = [key for key, value in arrays.items() if value]
        match_count = count_name_matches(list(document.keys() - {"id", *array_keys}), expected_columns)
        is_record = match_count > 0
        if not array_keys or match_count >= MIN_RECORD_MATCHES or (is_record and path.suffix.lower() != ".json"):
            yield 1, None, document
            return
        if len(array_keys) == 1 and not is_record:
            metadata_keys = format_list(key for key in document if key != array_keys[0])
            notes.append(f"Reading the rows under {array_keys[0]!r} in {path.name}, and not {metadata_keys}.")
            yield from ((index + 1, None, item) for index, item in enumerate(arrays[array_keys[0]]))
            return
    raise ValueError(
        f"It is unclear which values of {path} are rows: it is an object with the keys {format_list(document, 10)}. "
        "Save the rows as one array of objects."
    )


def _is_record_array(items: list[object]) -> bool:
    return all(isinstance(item, dict) for item in items)


def _is_valid_json(line: str) -> bool:
    try:
        json.loads(line)
    except json.JSONDecodeError:
        return False
    return True


def _create_object(pairs: list[tuple[str, object]], path: Path) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"{path} has the key {key!r} twice in one object, so a value would be lost. Rename one.")
    return record
