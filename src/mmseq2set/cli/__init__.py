"""The command line, which only parses arguments and dispatches.

Each command is a module with a function `add_parser(subparsers)`, which sets the default `run` to the command's
function. A command imports its dependencies inside that function, so that `--help` returns immediately.
"""

import atexit
import errno
import gc
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import NoReturn

from .. import __version__
from ..utils.arguments import keep_flag_names
from ..utils.files import exit_on_sigterm
from .flags import CommandParser

COMMANDS = (
    "inspect",
    "prepare",
    "audit",
    "train",
    "evaluate",
    "compare",
    "benchmark",
    "average",
    "predict",
    "summarize",
    "app",
    "serve",
    "download",
    "export",
    "push",
)
STARTUP_GC_THRESHOLD = 1_500_000
# torch on a CPU, safetensors, the dynamic loader and `threading` have no exception class for a failed allocation.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"can(?:'t|not) allocate memory|out of memory|bad_alloc|failed to map segment|can't start new thread", re.IGNORECASE
)
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command.

    Args:
        arguments: The command and its flags. Defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: With a one-line message after invalid input, unless `MMSEQ2SET_DEBUG` is set.
    """
    options = build_parser().parse_args(arguments)
    run_command = vars(options).pop("run")
    logger = logging.getLogger("mmseq2set")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        with exit_on_sigterm(), keep_flag_names():
            run_command(options)
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        message = _format_user_error(error)
        if message is None or os.environ.get("MMSEQ2SET_DEBUG"):
            raise
        sys.exit(f"mmseq2set: error: {' '.join(message.split())}")


def run_program() -> NoReturn:
    """Run `main` as a process of its own, and exit without freeing its objects, which takes over a second."""
    _defer_first_garbage_collection()
    main()
    atexit._run_exitfuncs()  # it has no public equivalent
    sys.stdout.flush()
    os._exit(0)


def build_parser() -> CommandParser:
    """Return the parser of all commands."""
    parser = CommandParser(prog="mmseq2set", description="Predict sets of emotions and intentions.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        import_module(f"{__name__}.{name}").add_parser(subparsers)
    return parser


def _defer_first_garbage_collection() -> None:
    """Importing torch and transformers creates a million permanent objects, which the collector would scan often."""
    default_thresholds = gc.get_threshold()

    def restore_thresholds(phase: str, _info: object) -> None:
        if phase == "stop":
            gc.set_threshold(*default_thresholds)
            gc.callbacks.remove(restore_thresholds)

    gc.set_threshold(STARTUP_GC_THRESHOLD)
    gc.callbacks.append(restore_thresholds)


def _format_user_error(error: Exception) -> str | None:
    """Return the message for an error that the user can correct, or `None` for a bug."""
    if any(map(_is_out_of_memory, _iterate_causes(error))):
        return "There is not enough memory. Use a smaller batch, model or input, or raise the process's memory limit."
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return f"The disk is full ({error}). Free space, and run the command again."
    return str(error) if isinstance(error, ValueError | OSError | ImportError) else None


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the errors that it wraps. Libraries report a failed allocation as a failed load or import."""
    while error is not None:
        yield error
        error = error.__cause__


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    # The message of a `ValueError` may quote the user's text.
    return not isinstance(error, ValueError) and bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
