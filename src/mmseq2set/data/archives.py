"""Extracts zip and tar archives into a directory, and never outside it."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, cast

_ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)

_MemberOpener = Callable[[], IO[bytes]]


def extract_archive(archive: Path, directory: Path, should_extract: Callable[[Path], bool]) -> list[Path]:
    """Extract some files of a zip or tar archive.

    Args:
        archive: The archive, whose format is detected from its content.
        directory: The directory to extract into.
        should_extract: Whether to extract a member, given its relative path.

    Returns:
        The relative paths of the members that were not extracted.

    Raises:
        ValueError: If the archive is damaged, exceeds the free disk space, or holds a link or a path that leaves
            `directory`.
    """
    skipped_paths = []
    try:
        for name, size, open_member in _iterate_members(archive):
            windows_path = PureWindowsPath(name)  # accepts both separators, and recognizes drives
            if windows_path.anchor or ".." in windows_path.parts:
                raise ValueError(
                    f"{archive.name} holds the path {name!r}, which leaves its directory. Do not unpack it."
                )
            relative_path = Path(*windows_path.parts)
            if not should_extract(relative_path):
                skipped_paths.append(relative_path)
                continue
            if size > shutil.disk_usage(directory).free:
                raise ValueError(f"{name!r} in {archive.name} takes {size:,} bytes, more than the disk has free.")
            path = directory / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_member() as source, path.open("wb") as target:
                shutil.copyfileobj(source, target, 1 << 20)
    except _ARCHIVE_ERRORS as error:
        raise ValueError(f"{archive.name} cannot be unpacked ({error}). Download it again, or unpack it.") from error
    return skipped_paths


def _iterate_members(archive: Path) -> Iterator[tuple[str, int, _MemberOpener]]:
    """Yield the name, uncompressed size and opener of each regular file."""
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(archive) as zip_file:
            for info in zip_file.infolist():
                if not info.is_dir():
                    yield info.filename, info.file_size, partial(zip_file.open, info)
        return
    with tarfile.open(archive) as tar_file:
        for member in tar_file:
            if member.isfile():
                yield member.name, member.size, cast(_MemberOpener, partial(tar_file.extractfile, member))
            elif not member.isdir():
                raise ValueError(f"{archive.name} holds the link or device {member.name!r}. Pack regular files only.")
