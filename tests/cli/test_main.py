import errno
import signal
import subprocess
import sys

import pytest

import mmseq2set
from mmseq2set.cli import evaluate, main


def test_version_flag_prints_the_package_version(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["--version"])
    assert exit_info.value.code == 0
    assert capsys.readouterr().out.strip() == mmseq2set.__version__


@pytest.mark.parametrize(
    "command", ["evaluate a b", "compare a --system b c", "benchmark a", "predict a", "push a", "audit a"]
)
def test_single_value_flag_rejects_two_values(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--split", "test", "--split", "train"])
    assert "--split: is given twice, but takes one value; got test and train" in capsys.readouterr().err


def wrap_error(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "not enough memory"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "not enough memory"),
        (RuntimeError("unable to mmap 1024 bytes from file <a>: Cannot allocate memory (12)"), "not enough memory"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "not enough memory"),
        (ImportError("libtorch_cpu.so: failed to map segment from shared object"), "not enough memory"),
        (wrap_error(OSError("The model is damaged."), MemoryError()), "not enough memory"),
        (ValueError("Unknown label 'out of memory'."), "Unknown label"),
        (OSError(errno.ENOSPC, "No space left on device"), "disk is full"),
    ],
)
def test_resource_error_gives_one_clear_line(error, message, monkeypatch):
    def raise_error(options):
        raise error

    monkeypatch.setattr(evaluate, "run_command", raise_error)
    with pytest.raises(SystemExit, match=f"^mmseq2set: error: .*{message}"):
        main(["evaluate", "model", "dataset"])


def test_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(evaluate, "run_command", lambda options: {}["missing"])
    with pytest.raises(KeyError):
        main(["evaluate", "model", "dataset"])


def test_program_flushes_output_and_runs_exit_handlers():
    script = """
import atexit, sys
from mmseq2set.cli import evaluate, run_program

def run_command(options):
    atexit.register(print, "handler", file=sys.stderr)
    print("buffered")

evaluate.run_command = run_command
run_program()
"""
    process = subprocess.run([sys.executable, "-c", script, "evaluate", "a", "b"], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "buffered\n", "handler\n")


def test_sigterm_removes_temporary_files(tmp_path):
    script = f"""
import signal, tempfile
from mmseq2set.cli import evaluate, main

def run_command(options):
    with tempfile.TemporaryDirectory(dir={str(tmp_path)!r}):
        signal.raise_signal(signal.SIGTERM)

evaluate.run_command = run_command
main(["evaluate", "model", "dataset"])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == []
