"""Finds duplicate rows, and the units of rows that must share a split. No result depends on the row order."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..media.files import MediaFragment, parse_fragment
from .schema import Modality
from .strings import normalize_name

# A vector with fewer distinct non-integer values, such as an age and a sex, can equal another one by chance.
MIN_DISTINCT_FRACTIONS = 3
FINGERPRINT_BYTES = 1 << 20


def find_duplicates(
    inputs: Sequence[tuple[Modality, Iterable[Any]]], directory: Path = Path(), row_ids: Sequence[str] | None = None
) -> list[str]:
    """Return a content hash for each row that it shares with its duplicates.

    Rows are duplicates if all their inputs are equal apart from letter case, whitespace and file names, or if they
    share an image, a measurement vector or an overlapping time range of a recording.

    Args:
        inputs: Each modality with its value for every row.
        directory: The base directory of relative media paths.
        row_ids: Hashed in place of the content of rows that have no input. Defaults to the row indices.
    """
    identify_media = cache(lambda name: _identify_media(directory / name))
    content_hashes = []
    link_keys = []
    time_ranges = defaultdict(list)
    for row_index, values in enumerate(zip(*(values for _, values in inputs), strict=True)):
        texts = []
        files = []
        vector_hashes = []
        measurement_hashes = []
        for (modality, _), value in zip(inputs, values, strict=True):
            if value is None or not len(value):
                continue
            items = [value] if isinstance(value, str) else value
            if modality.kind == "features":
                features = np.nan_to_num(np.asarray(value, np.float32)) + 0  # -0.0 becomes 0.0
                vector_hashes.append(hashlib.sha256(features.tobytes()).hexdigest())
                if len(np.unique(features[features % 1 != 0][:64])) >= MIN_DISTINCT_FRACTIONS:
                    measurement_hashes.append(vector_hashes[-1])
            elif modality.kind in ("text", "context"):
                texts.append(["".join(normalize_name(text).split()) for text in items])
            else:
                for fragment, fingerprint in map(identify_media, items):
                    files.append((fingerprint, fragment.start, fragment.end))
                    time_ranges[fragment.path].append((fragment.start, fragment.end, row_index))
        # A reposted text is a duplicate even if metadata features, such as a like count, differ.
        content = [*texts, *files, *(measurement_hashes if texts and not files else vector_hashes)]
        row_id = row_ids[row_index] if row_ids else str(row_index)
        serialized = ascii(content) if content else row_id
        content_hashes.append(hashlib.sha256(serialized.encode()).hexdigest()[:16])
        link_keys.append([content_hashes[-1], *measurement_hashes])
    for row_index, overlap_key in _find_overlaps(time_ranges):
        link_keys[row_index].append(overlap_key)
    return _name_components(link_keys, content_hashes)


def get_split_units(duplicate_keys: Sequence[str], groups: Sequence[str | None]) -> list[str]:
    """Return a name for each row that it shares with all rows that groups and duplicates connect to it.

    Args:
        duplicate_keys: The result of `find_duplicates`.
        groups: Each row's group, if it has one.
    """
    names = [
        f"group {normalize_name(group)}" if group else duplicate_key
        for duplicate_key, group in zip(duplicate_keys, groups, strict=True)
    ]
    return _name_components(list(zip(duplicate_keys, names, strict=True)), names)


def get_group_column(duplicate_keys: Sequence[str], groups: Sequence[str]) -> list[str | None]:
    """Return the stored `group` column: a row's group, else a name that it shares with its duplicates, else None."""
    duplicate_counts = Counter(duplicate_keys)
    spellings = {normalize_name(group): group for group in sorted(set(groups), reverse=True)}
    column: list[str | None] = []
    for duplicate_key, group in zip(duplicate_keys, groups, strict=True):
        if group:
            column.append(spellings[normalize_name(group)])
        else:
            column.append(f"copies {duplicate_key}" if duplicate_counts[duplicate_key] > 1 else None)
    return column


def compute_file_fingerprint(path: Path) -> bytes:
    """Return a hash of a file's size and its first `FINGERPRINT_BYTES` bytes."""
    with path.open("rb") as file:
        return hashlib.sha256(b"%d " % path.stat().st_size + file.read(FINGERPRINT_BYTES)).digest()


def _identify_media(path: Path) -> tuple[MediaFragment, bytes]:
    try:
        fragment = parse_fragment(path)
    except ValueError:  # training reports or skips a missing file
        return MediaFragment(path), path.name.encode(errors="replace")
    return fragment, compute_file_fingerprint(fragment.path)


def _find_overlaps(time_ranges: dict[Path, list[tuple[float, float, int]]]) -> Iterator[tuple[int, str]]:
    """Yield `(row_index, key)`, with one key for each chain of overlapping `(start, end, row_index)` in a file."""
    for path, file_ranges in time_ranges.items():
        overlap_key = ""
        max_end = 0.0
        for start, end, row_index in sorted(file_ranges):
            if start >= max_end:
                overlap_key = f"{path} {start}"
            max_end = max(max_end, end)
            yield row_index, overlap_key


def _name_components(link_keys: Sequence[Iterable[Hashable]], names: Sequence[str]) -> list[str]:
    """Connect the rows that share a link key, and give each row the smallest name in its connected component.

    Shorter names sort first. Ids tend to increase as a table grows, so a component tends to keep its name, and with
    it its split.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first_rows: dict[Hashable, int] = {}
    edges = [(index, first_rows.setdefault(key, index)) for index, keys in enumerate(link_keys) for key in keys]
    sources, targets = np.array(edges).T
    graph = coo_array((np.ones(len(edges)), (sources, targets)), shape=(len(names), len(names)))
    components = connected_components(graph)[1].tolist()
    component_names: dict[int, str] = {}
    for index in sorted(range(len(names)), key=lambda index: (len(names[index]), names[index])):
        component_names.setdefault(components[index], names[index])
    return [component_names[component] for component in components]
