"""Collects the files in a user's directories and archives, and detects their kind."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from ..utils.files import exit_on_sigterm
from .archives import extract_archive
from .card import read_card_metadata
from .pickles import load_pickle

Sources = str | Path | Sequence[str | Path]

READABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
MEDIA_KIND_BY_SUFFIX = {
    **dict.fromkeys((".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff"), "audio"),
    **dict.fromkeys((".oga", ".wma", ".amr", ".caf", ".mka", ".weba", ".sph"), "audio"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"), "image"),
    **dict.fromkeys((".heic", ".heif", ".avif", ".jfif"), "image"),
    **dict.fromkeys((".mp4", ".mov", ".mkv", ".webm", ".avi", ".flv", ".m4v", ".wmv"), "video"),
    **dict.fromkeys((".mpg", ".mpeg", ".3gp", ".mts", ".ogv"), "video"),
}
_KIND_BY_SUFFIX = {
    **MEDIA_KIND_BY_SUFFIX,
    **dict.fromkeys(READABLE_SUFFIXES, "table"),
    **dict.fromkeys((".mat", ".npz"), "other"),
}
_SIGNATURES = {
    "csd": (b"\x89HDF",),
    "pickle": (b"\x93NUMPY", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
    "archive": (b"PK", b"\x1f\x8b", b"BZh", b"\xfd7zXZ"),
}
# For files without a signature: the oldest pickle protocols, and failed downloads, which are then reported as damaged.
_FALLBACK_KIND_BY_SUFFIX = {
    ".csd": "csd",
    **dict.fromkeys((".zip", ".tar"), "archive"),
    **dict.fromkeys((".pkl", ".pt", ".npy"), "pickle"),
}
_TAR_SIGNATURE_OFFSET = 257


class DataFile:
    """A file of a source.

    Attributes:
        kind: `csd`, `pickle` (including torch and `.npy` files), `table`, `archive`, `other`, or a media kind.
        is_archived: Whether it is a media file inside an archive. Those are listed, but never extracted.
    """

    def __init__(self, path: Path, *, is_archived: bool = False) -> None:
        self.path = path.absolute()
        self.name = path.name
        self.is_archived = is_archived
        self.kind = _KIND_BY_SUFFIX.get(path.suffix.lower()) or _detect_kind(path)

    @cached_property
    def content(self) -> Any:
        """The deserialized content of a file of the kind `pickle`."""
        return load_pickle(self.path)

    def read_text(self) -> str:
        """Return the content as text. Raises `ValueError` unless it is UTF-8."""
        try:
            return self.path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def collect_files(sources: Sources, near: Path | None = None) -> Iterator[list[DataFile]]:
    """Collect every file in `sources`. Archives are extracted for the duration of the context.

    An archive inside a directory is extracted only if the directory has no arrays or media, since those usually came
    from it.

    Args:
        sources: Files, directories and archives.
        near: A path on the file system to extract to. The default temporary directory may be held in memory.

    Raises:
        FileNotFoundError: If a source does not exist.
    """
    parent = near and next(directory for directory in near.absolute().parents if directory.is_dir())
    with (
        exit_on_sigterm(),
        TemporaryDirectory(prefix=".mmseq2set-unpacked-", dir=parent, ignore_cleanup_errors=True) as temporary_name,
    ):
        files_by_path: dict[Path, DataFile] = {}
        for source in to_paths(sources):
            if not source.exists():
                raise FileNotFoundError(f"There is no file or directory {source}. Check the path.")
            files = _walk_directory(source.resolve()) if source.is_dir() else [DataFile(source)]
            if not any(file.kind in ("csd", "pickle") or _is_media(file) for file in files):
                files = [member for file in files for member in _expand_archive(file, Path(temporary_name))]
            files_by_path |= {file.path: file for file in files}
        yield list(files_by_path.values())


def to_paths(sources: Sources) -> list[Path]:
    """Return one source or several as a list of paths."""
    return [Path(sources)] if isinstance(sources, str | Path) else list(map(Path, sources))


def require_unpacked(files: Sequence[DataFile]) -> None:
    """Raise `ValueError` if the media files are still inside an archive, where no row can refer to them."""
    has_media = any(map(_is_media, files))
    if any(file.is_archived or (file.kind == "archive" and not has_media) for file in files):
        raise ValueError(
            "Rows of raw data refer to media files, and these are in an archive. Unpack the archive first."
        )


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is that of a hidden file, an Office lock file or macOS archive metadata."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def _is_media(file: DataFile) -> bool:
    return file.kind in MEDIA_KIND_BY_SUFFIX.values()


def _detect_kind(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(_TAR_SIGNATURE_OFFSET + len(b"ustar"))
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if {"data.pkl", "version"} <= {name.partition("/")[2] for name in archive.namelist()}:  # torch's format
                return "pickle"
    if head[_TAR_SIGNATURE_OFFSET:] == b"ustar":
        return "archive"
    for kind, signatures in _SIGNATURES.items():
        if head.startswith(signatures):
            return kind
    return _FALLBACK_KIND_BY_SUFFIX.get(path.suffix.lower(), "other")


def _walk_directory(root: Path) -> list[DataFile]:
    files = []
    visited = set()
    for directory_name, subdirectory_names, file_names in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        # Skip symlink cycles, and prepared data sets, which are outputs.
        if directory.resolve() in visited or ("data" in subdirectory_names and read_card_metadata(directory)):
            subdirectory_names.clear()
            continue
        visited.add(directory.resolve())
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not is_ignored_name(name))
        paths = (directory / name for name in sorted(file_names) if not is_ignored_name(name))
        files += [DataFile(path) for path in paths if path.is_file()]
    return files


def _expand_archive(file: DataFile, temporary_directory: Path) -> list[DataFile]:
    """Return the members of an archive, or `[file]` for any other file."""
    if file.kind != "archive":
        return [file]
    directory = Path(mkdtemp(dir=temporary_directory))
    skipped_suffixes = (*MEDIA_KIND_BY_SUFFIX, ".mat")
    skipped_members = extract_archive(file.path, directory, lambda name: name.suffix.lower() not in skipped_suffixes)
    media_files = [
        DataFile(directory / member, is_archived=True)
        for member in skipped_members
        if member.suffix.lower() in MEDIA_KIND_BY_SUFFIX and not any(map(is_ignored_name, member.parts))
    ]
    return _walk_directory(directory) + media_files
