"""Resolves the media paths in table cells, and validates the files before a data set is written."""

import hashlib
import io
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from numbers import Number
from pathlib import Path
from typing import Any

from ..media.files import split_fragment
from ..media.values import convert_media_value, detect_media_kind, get_file_content, list_media_items
from ..utils.files import get_cache_directory, write_atomically
from .schema import MEDIA_KINDS, ModalityKind
from .strings import MISSING_VALUE_MARKERS, format_cell, is_null

MAX_LISTED_ERRORS = 20  # applies only if every file is bad, which has a single cause such as a wrong directory

# A comma separates paths unless it is the one in `#t=START,END`.
_PATH_SEPARATOR = re.compile(r"[;|\n]|,(?![\d.]*(?:$|[;|]))")


def resolve_media_paths(value: object, directory: Path, *, allow_multiple: bool = False) -> list[str]:
    """Return the absolute paths that a cell refers to. The files need not exist.

    Args:
        value: A path, or a list such as `a.png; b.png`.
        directory: The base directory of relative paths.
        allow_multiple: If False, a text with a separator is one path unless one of its parts exists.
    """
    text = format_cell(value)
    unsplit_path = _make_absolute(directory, text)
    if is_existing_file(unsplit_path):
        return [unsplit_path]
    names = [name.strip(" '\"") for name in _PATH_SEPARATOR.split(text.strip("[]"))]
    paths = [_make_absolute(directory, name) for name in names if name.lower() not in MISSING_VALUE_MARKERS]
    if allow_multiple or len(paths) < 2 or any(map(is_existing_file, paths)):
        return paths
    return [unsplit_path]


def store_media(cell: object, kind: str, sampling_rate: int | None = None) -> list[object]:
    """Return the items of a media cell, with each one that is held in memory replaced by a file in the cache.

    Args:
        cell: A path, any form that `convert_media_value` takes, or a list of those.
        kind: "audio", "image" or "video".
        sampling_rate: The rate of an audio array that states none.

    Raises:
        ValueError: If an item is no media of this kind.
    """
    items = []
    for item in list_media_items(cell):
        content = get_file_content(item)
        if content is None and not is_null(item) and not isinstance(item, Number):
            item = convert_media_value(item, kind, sampling_rate)
            content = _encode_media(item)
        items.append(_write_to_cache(*content) if content else item)
    return items


def _encode_media(value: Any) -> tuple[bytes, str] | None:
    """Return a waveform or a PIL image as a lossless file with its suffix, or None for a path."""
    file = io.BytesIO()
    kind = detect_media_kind(value)
    if kind == "audio":
        from scipy.io import wavfile

        wavfile.write(file, value.sampling_rate, value.samples)
        return file.getvalue(), ".wav"
    if kind == "image":
        from ..media.images import read_image

        read_image(value).save(file, "PNG", compress_level=1)
        return file.getvalue(), ".png"
    return None


def is_existing_file(path: str) -> bool:
    """Return whether `path`, without any `#t=` time range, is a file."""
    # Unlike `Path.is_file`, this returns False for a name that is too long, such as a text in the wrong column.
    return os.path.isfile(_strip_time_range(path))  # noqa: PTH113


def drop_bad_media(rows: Sequence[dict[str, Any]], skip: bool, notes: list[str], private_notes: list[str]) -> None:
    """Open every media file, and remove from `rows` the paths that cannot be used.

    A video without an audio track is no error: it is only removed from `audio`. The same holds for a missing video
    track and `video`.

    Args:
        rows: Dicts from a media kind to its path or paths. They are modified in place.
        skip: Whether to remove missing and damaged files instead of raising.
        notes: Receives counts, for the data set's card.
        private_notes: Receives the errors of skipped files, which contain local paths.

    Raises:
        ValueError: Without `skip`, listing all the bad files at once.
    """
    paths = {kind: [path for row in rows for path in _to_list(row.get(kind))] for kind in MEDIA_KINDS}
    if not any(paths.values()):
        return
    errors, trackless_paths = _validate_media(paths)

    error_by_path = {path: error for kind_errors in errors.values() for path, error in kind_errors.items()}
    messages = list(dict.fromkeys(error_by_path.values()))
    are_all_bad = len(error_by_path) == len({path for kind_paths in paths.values() for path in kind_paths})
    listed_messages = messages[:MAX_LISTED_ERRORS] if are_all_bad else messages
    if messages and not skip:
        qualifier = ", which is all of them" if are_all_bad else ""
        listing = "\n".join(f"({index}) {message}" for index, message in enumerate(listed_messages, 1))
        raise ValueError(
            f"Bad media files: {len(messages):,}{qualifier}. Repair them, or pass --skip-bad-media to treat them as "
            f"absent. {listing}"
        )
    if messages:
        notes.append(f"Bad media files that are treated as absent: {len(messages):,}.")
        private_notes.extend(f"Skipped: {message}" for message in listed_messages)

    for kind in MEDIA_KINDS:
        trackless_count = len(trackless_paths[kind] - errors[kind].keys())
        if trackless_count:
            notes.append(f"Clips that have no {kind} track, and so no {kind}: {trackless_count:,}.")
        dropped_paths = trackless_paths[kind] | errors[kind].keys()
        for row in rows:
            row_paths = _to_list(row.get(kind))
            if not dropped_paths.isdisjoint(row_paths):
                row[kind] = [path for path in row_paths if path not in dropped_paths] or None
    notes.extend(_describe_audio_tracks([path for row in rows for path in _to_list(row.get("audio"))]))


def _describe_audio_tracks(paths: Sequence[str]) -> list[str]:
    """Return the notes on files with several audio tracks, each with its number of files."""
    from ..media.recordings import describe_audio_tracks

    files = {_strip_time_range(path) for path in paths if "channel=" not in split_fragment(path)[1]}
    counts = Counter(note for file in sorted(files) for note in describe_audio_tracks(file))
    return [f"{note} Files: {count:,}." for note, count in counts.items()]


def _validate_media(
    paths: dict[ModalityKind, list[str]],
) -> tuple[dict[ModalityKind, dict[str, str]], dict[ModalityKind, set[str]]]:
    """Return, by media kind, the error of each bad path, and the paths that have no track of that kind."""
    from ..media.recordings import has_audio_track, has_video_track
    from ..media.validation import find_media_errors

    errors = {kind: find_media_errors(kind_paths, kind) for kind, kind_paths in paths.items()}
    trackless_paths: dict[ModalityKind, set[str]] = {"image": set()}
    for kind in ("audio", "video"):
        has_track = cache(has_audio_track if kind == "audio" else has_video_track)
        readable_paths = (path for path in paths[kind] if path not in errors[kind])
        trackless_paths[kind] = {path for path in readable_paths if not has_track(_strip_time_range(path))}
    video_files = set(map(_strip_time_range, paths["video"]))
    for path in paths["audio"]:
        if path in trackless_paths["audio"] and _strip_time_range(path) not in video_files:
            errors["audio"][path] = f"{_strip_time_range(path)} has no audio track."
    return errors, trackless_paths


def _make_absolute(directory: Path, name: str) -> str:
    file_name, fragment = split_fragment(name)
    for spelling in (file_name, file_name.replace("\\", "/")):
        path = directory / os.path.expanduser(spelling)  # noqa: PTH111
        if is_existing_file(str(path)):
            return f"{path.parent.resolve() / path.name}{fragment}"
    return f"{path.absolute()}{fragment}"


def _write_to_cache(content: bytes, suffix: str) -> str:
    """Write `content` to the package's cache, and return its path."""
    path = get_cache_directory("media") / (hashlib.sha256(content).hexdigest() + suffix)
    if not path.exists():
        with write_atomically(path, overwrite=True) as temporary_path:
            temporary_path.write_bytes(content)
    return str(path)


def _to_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _strip_time_range(path: str) -> str:
    return split_fragment(path)[0]
