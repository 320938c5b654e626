"""Atomic writes and inter-process locks. Every file that the package writes goes through this module."""

import os
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

TEMPORARY_PREFIX = ".mmseq2set-"


def check_output_path(path: str | Path, *, overwrite: bool) -> None:
    """Check that `write_atomically` may write `path`. Call this before long work.

    Args:
        path: The output file. Its parent directories need not exist.
        overwrite: Whether an existing file may be replaced.

    Raises:
        ValueError: If `path` is a directory, is an existing file and `overwrite` is false, or is not writable.
    """
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"{path} is a directory. Give the path of a file.")
    if _is_stream(path):
        return
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists. Pass --overwrite to replace it, or choose another path.")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only. Change its permissions, or choose another path.")
    ancestor = next(parent for parent in path.resolve().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise ValueError(f"Cannot write {path}: {ancestor} is not a writable directory. Choose another path.")


def check_not_an_input(path: Path, input_paths: Iterable[Path]) -> None:
    """Raise `ValueError` if the output `path` is one of the files that a command reads."""
    if path.is_file() and any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise ValueError(f"{path} is an input, and would be lost. Choose another output path.")


@contextmanager
def write_atomically(path: str | Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path with the same file name as `path`, and rename it to `path` if the block succeeds.

    A replaced file keeps its mode, a symbolic link keeps pointing at it, and missing parent directories are created.
    A device or pipe, such as /dev/stdout, is yielded as it is.

    Args:
        path: The output file.
        overwrite: Whether an existing file may be replaced.

    Raises:
        ValueError: If `check_output_path` fails, before or after the block.
    """
    path = Path(path)
    check_output_path(path, overwrite=overwrite)
    if _is_stream(path):
        yield path
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with exit_on_sigterm(), TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=target.parent) as private_directory:
        staging_directory = Path(private_directory, "staging")
        staging_directory.mkdir()
        temporary_path = staging_directory / path.name
        yield temporary_path
        _finalize_file(temporary_path, target)
        check_output_path(path, overwrite=overwrite)
        temporary_path.replace(target)


@contextmanager
def write_directory_atomically(path: str | Path, *, commit_last: str | None = None) -> Iterator[Path]:
    """Yield an empty directory, and move its files into `path` if the block succeeds.

    A new directory appears in one rename. In an existing one, files of the same name are replaced and keep their
    mode, and all other files stay. The caller checks beforehand that it may replace them.

    Args:
        path: The output directory.
        commit_last: The name of a file that refers to the others, and is therefore moved last.

    Raises:
        ValueError: If `path` is a file, or another process is writing it.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_dir():
        raise ValueError(f"{path} is a file. Give the path of a directory.")
    # An existing directory may be a mount point, or have a read-only parent. The names are fixed so that the next
    # writer removes what a killed one left.
    parent = target if target.exists() else target.parent
    private_directory = parent / f"{TEMPORARY_PREFIX}{target.name}.partial"
    lock_path = parent / f"{TEMPORARY_PREFIX}{target.name}.lock"
    error_message = f"Another job is writing {path}. Wait for it, or choose another output directory."
    with exit_on_sigterm(), acquire_lock(lock_path, error_message):
        try:
            shutil.rmtree(private_directory, ignore_errors=True)
            private_directory.mkdir(mode=0o700)
            staging_directory = private_directory / "staging"
            staging_directory.mkdir()
            yield staging_directory
            _commit_directory(staging_directory, target, commit_last)
        finally:
            shutil.rmtree(private_directory, ignore_errors=True)


def is_empty_directory(path: Path) -> bool:
    """Return whether `path` is a directory that holds nothing but the temporary files of this module."""
    return path.is_dir() and all(child.name.startswith(TEMPORARY_PREFIX) for child in path.iterdir())


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of the package's cache. It is created with mode 0700, since it holds user data."""
    from huggingface_hub.constants import HF_HOME

    directory = Path(os.environ.get("MMSEQ2SET_CACHE") or Path(HF_HOME, "mmseq2set"), name)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `SystemExit(143)`, so that `finally` blocks remove temporary files.

    This has no effect outside the main thread, or if the program has its own handler.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def acquire_lock(path: str | Path, error_message: str | None = None) -> Iterator[None]:
    """Hold an inter-process lock for the block, and remove the lock file afterwards.

    Args:
        path: The lock file.
        error_message: The message of the error, instead of one that names `path`.

    Raises:
        ValueError: At once, if the lock is held elsewhere.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise ValueError(error_message or f"Another process holds the lock {path}. Wait for it to finish.") from None
    try:
        yield
    finally:
        try:
            with lock:  # after the release, the file could already belong to another process
                path.unlink(missing_ok=True)
        except PermissionError:
            # Windows cannot remove an open file. There, removal after the release fails if another process has it.
            with suppress(PermissionError):
                path.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def _finalize_file(temporary_path: Path, target: Path) -> None:
    """Flush `temporary_path` to disk, and give it the mode of `target`, or else the default mode of a new file."""
    with temporary_path.open("r+b") as file:
        os.fsync(file.fileno())
    # The staging directory's mode reflects the umask. safetensors ignores the umask and writes mode 0600.
    mode = target.stat().st_mode if target.exists() else temporary_path.parent.stat().st_mode & 0o666
    temporary_path.chmod(stat.S_IMODE(mode))


def _commit_directory(staging_directory: Path, target: Path, commit_last: str | None) -> None:
    names = [file.relative_to(staging_directory) for file in sorted(staging_directory.rglob("*")) if file.is_file()]
    for name in names:
        _finalize_file(staging_directory / name, target / name)
    if not target.exists():
        staging_directory.rename(target)
        return
    for name in sorted(names, key=lambda name: str(name) == commit_last):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / name).replace(target / name)
