import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mmseq2set.utils.files import (
    acquire_lock,
    check_output_path,
    exit_on_sigterm,
    is_empty_directory,
    write_atomically,
    write_directory_atomically,
)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_names(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def test_existing_file_requires_overwrite(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("old")
    with pytest.raises(ValueError, match=r"labels\.csv exists.*--overwrite"), write_atomically(path, overwrite=False):
        pytest.fail("The block must not run.")
    assert path.read_text() == "old"


def test_file_created_during_write_is_not_replaced(tmp_path):
    path = tmp_path / "out.csv"
    with pytest.raises(ValueError, match="exists"), write_atomically(path, overwrite=False) as temporary_path:
        temporary_path.write_text("new")
        path.write_text("concurrent")
    assert path.read_text() == "concurrent"


def test_invalid_output_paths_are_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a directory"):
        check_output_path(tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="file is not a writable directory"):
        check_output_path(tmp_path / "file" / "out.csv", overwrite=True)


def test_overwrite_preserves_mode_and_symlink(tmp_path):
    target = tmp_path / "target"
    target.write_text("old")
    target.chmod(0o640)
    link = tmp_path / "link.csv"
    link.symlink_to(target)
    with write_atomically(link, overwrite=True) as temporary_path:
        assert temporary_path.suffix == ".csv"
        temporary_path.write_text("new")
        assert target.read_text() == "old"
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert get_mode(target) == 0o640
    assert list_names(tmp_path) == ["link.csv", "target"]


def test_new_outputs_get_default_mode(tmp_path):
    (tmp_path / "reference").mkdir()
    (tmp_path / "reference" / "file").touch()
    with write_atomically(tmp_path / "a" / "file", overwrite=False) as temporary_path:
        temporary_path.touch(mode=0o600)
    with write_directory_atomically(tmp_path / "b") as directory:
        (directory / "file").touch(mode=0o600)
    assert len({get_mode(tmp_path / name) for name in ("reference", "a", "b")}) == 1
    assert len({get_mode(tmp_path / name / "file") for name in ("reference", "a", "b")}) == 1


def test_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with write_atomically(tmp_path / "pipe", overwrite=False) as path:
        assert path == tmp_path / "pipe"
    assert path.is_fifo()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_preserves_old_files_and_removes_temporary_files(tmp_path, signal_number):
    (tmp_path / "file").write_text("old")
    code = f"""
import signal
from mmseq2set.utils.files import write_atomically, write_directory_atomically
signal.signal(signal.SIGINT, signal.default_int_handler)
with write_atomically("file", overwrite=True) as path, write_directory_atomically("directory") as directory:
    path.write_text("new")
    (directory / "file").write_text("new")
    signal.raise_signal({int(signal_number)})
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert process.returncode in (-signal_number, 128 + signal_number)
    assert list_names(tmp_path) == ["file"]
    assert (tmp_path / "file").read_text() == "old"


def test_exit_on_sigterm_preserves_custom_handler():
    received_signals = []
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: received_signals.append(signal_number))
    try:
        with exit_on_sigterm():
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert received_signals == [signal.SIGTERM]


def test_directory_write_merges_into_existing_directory(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("user")
    (tmp_path / "config.json").touch(mode=0o600)
    moved_names = []
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda path, target: moved_names.append(replace(path, target).name))
    with write_directory_atomically(tmp_path, commit_last="config.json") as directory:
        (directory / "data").mkdir()
        (directory / "data" / "rows").write_text("new")
        (directory / "config.json").write_text("new")
    assert moved_names == ["rows", "config.json"]
    assert list_names(tmp_path) == ["config.json", "data", "data/rows", "notes.txt"]
    assert get_mode(tmp_path / "config.json") == 0o600


def test_concurrent_directory_write_is_rejected(tmp_path):
    with write_directory_atomically(tmp_path) as directory:
        (directory / "file").touch()
        assert is_empty_directory(tmp_path)
        with pytest.raises(ValueError, match="Another job is writing"), write_directory_atomically(tmp_path):
            pass
    assert list_names(tmp_path) == ["file"]
    assert not is_empty_directory(tmp_path)


@pytest.fixture(params=["native", "windows"])
def lock_path(request, tmp_path, monkeypatch):
    """The path of a lock. Windows cannot remove an open file."""
    unlink = os.unlink

    def unlink_closed_file(path, **options):
        if str(Path(path).resolve()) in (file.path for file in psutil.Process().open_files()):
            raise PermissionError(13, "The process cannot access the file because it is being used by another process")
        unlink(path, **options)

    if request.param == "windows":
        monkeypatch.setattr(os, "unlink", unlink_closed_file)
    return tmp_path / "job.lock"


def test_lock_is_exclusive_and_removed(lock_path):
    for _ in range(2):
        with acquire_lock(lock_path), pytest.raises(ValueError, match="second"), acquire_lock(lock_path, "second"):
            pass
        assert not lock_path.exists()


def test_lock_propagates_errors(lock_path):
    with pytest.raises(PermissionError, match="from the block"), acquire_lock(lock_path):
        raise PermissionError("from the block")
    assert not lock_path.exists()
