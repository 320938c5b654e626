"""Media paths: the `#t=START,END&channel=N` fragment syntax, file identity, and errors for undecodable files."""

import hashlib
import math
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

type MediaPath = str | os.PathLike[str]
type FileVersion = tuple[int, int, int]

FRAGMENT_PREFIX = "#t="
LFS_POINTER_PREFIX = b"version https://git-lfs"
MAX_QUOTED_PATH_LENGTH = 300
_FRAGMENT_PATTERN = re.compile(r"#t=(?P<start>[^,&]*)(?:,(?P<end>[^,&]*))?(?:&channel=(?P<channel>[1-9]\d?))?")


@dataclass(frozen=True)
class MediaFragment:
    """A time range of a media file, in seconds, and optionally one audio channel, counted from 1.

    >>> str(MediaFragment(Path("call.wav"), 1.5, 4, channel=2))
    'call.wav#t=1.500,4.000&channel=2'
    """

    path: Path
    start: float = 0.0
    end: float = math.inf
    channel: int | None = None

    @property
    def has_time_range(self) -> bool:
        return self.start > 0 or self.end < math.inf

    def __str__(self) -> str:
        if not self.has_time_range and not self.channel:
            return str(self.path)
        end = f",{self.end:.3f}" if self.end < math.inf else ""
        channel = f"&channel={self.channel}" if self.channel else ""
        return f"{self.path}{FRAGMENT_PREFIX}{self.start:.3f}{end}{channel}"


def split_fragment(value: object) -> tuple[str, str]:
    """Split a media path into its file name and its `#t=...` suffix. The file need not exist.

    Returns:
        The file name and the suffix. The suffix is empty if there is none, or if all of `value` names a file.
    """
    text = str(value)
    file_name, prefix, parameters = text.rpartition(FRAGMENT_PREFIX)
    if not prefix or _is_file(text):
        return text, ""
    return file_name, prefix + parameters


def parse_fragment(value: object) -> MediaFragment:
    """Parse a path that may end in `#t=START,END` or `#t=START,END&channel=N`. Either time may be omitted.

    Raises:
        ValueError: If the file does not exist or the time range is invalid.
    """
    file_name, suffix = split_fragment(_get_path_string(value))
    if not suffix:
        return MediaFragment(resolve_file_path(file_name))
    error = ValueError(f"{value} has an invalid time range. Write #t=START,END in seconds, with START first.")
    match = _FRAGMENT_PATTERN.fullmatch(suffix)
    if match is None:
        raise error
    try:
        start = float(match["start"] or 0)
        end = float(match["end"] or math.inf)
    except ValueError:
        raise error from None
    if not 0 <= start < end:
        raise error
    channel = int(match["channel"]) if match["channel"] else None
    return MediaFragment(resolve_file_path(file_name), start, end, channel)


def resolve_file_path(value: object) -> Path:
    """Return `value` as a path, with `~` expanded.

    Raises:
        ValueError: If `value` is not the path of an existing file.
    """
    path = _get_path_string(value)
    if not _is_file(path):
        raise ValueError(f"there is no file {path[:MAX_QUOTED_PATH_LENGTH]}. Give the path of a local file.")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def create_decode_error(path: Path, default_cause: str) -> ValueError:
    """Create the error for a file that a decoder rejected, with `default_cause` unless it is empty or in Git LFS."""
    with path.open("rb") as file:
        header = file.read(len(LFS_POINTER_PREFIX))
    if header == LFS_POINTER_PREFIX:
        return ValueError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if not header:
        return ValueError(f"{path} is empty. Copy or export it again.")
    return ValueError(f"{path} {default_cause}")


def get_file_version(path: Path) -> FileVersion:
    """Return the file's size and timestamps, which change whenever its content does."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_file_digest(path: Path) -> bytes:
    """Return the SHA-256 digest of the file. It is cached until the file changes, since rows often share a file."""
    return _hash_file(path.absolute(), get_file_version(path))


@lru_cache(1 << 16)
def _hash_file(path: Path, version: FileVersion) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _get_path_string(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"a path is needed, not {type(value).__name__}.")
    return os.fspath(value)


def _is_file(path: str) -> bool:
    # `Path.is_file` raises for an overlong name, and `Path.expanduser` for an unknown user. A text may be either.
    return os.path.isfile(os.path.expanduser(path))  # noqa: PTH111, PTH113
