"""Makes an error name the arguments of the Python function that was called, or the flags of the command that was run.

Messages are written with flags. Each flag of a command has the name of a parameter of the function that it calls.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps

# A quoted command or cell matches as a whole, so the flags inside it stay. A flag's value is a quoted text, a constant,
# or a token such as `3`, `COL`, `cp1252` or `runs/first`, which no word of a sentence resembles.
_FLAG_PATTERN = re.compile(
    r"`[^`]*`|(?<!\w)'[^']*'|(?<![^\s(])--(?P<name>[a-z][\w-]*)"
    r"(?: (?P<value>'[^']*'|(?:none|unknown|true|false)\b|(?!--)(?=[\w.-]*(?:[A-Z\d/]|,\w))\S*[\w/](?:,\.\.\.)?))?"
)
_is_command_line = ContextVar("is_command_line", default=False)


@contextmanager
def keep_flag_names() -> Iterator[None]:
    """Leave the flags in the errors of the block as they are. The command line runs inside it."""
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def name_arguments_in_errors[**P, R](
    *option_sources: Callable[..., object],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that runs a public function inside `translate_flags`.

    Args:
        *option_sources: The functions or dataclasses that declare the function's `**kwargs`.
    """

    def decorate_function(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
            with translate_flags(*option_sources, function):
                return function(*args, **kwargs)

        return call_function

    return decorate_function


@contextmanager
def translate_flags(*functions: Callable[..., object]) -> Iterator[None]:
    """Apply `replace_flags` to the message of a `ValueError` or `OSError` of the block, outside the command line."""
    try:
        yield
    except (ValueError, OSError) as error:
        if not _is_command_line.get() and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (replace_flags(error.args[0], *functions),)
        raise


def replace_flags(message: str, *functions: Callable[..., object]) -> str:
    """Write each flag in `message` that is a parameter of one of `functions` as a keyword argument.

    >>> replace_flags("Pass --blank-labels unknown or --no-header.", prepare_table)
    "Pass `blank_labels='unknown'` or `header=False`."
    """
    parameters = {name: value for function in functions for name, value in _get_parameters(function).items()}

    def replace_flag(match: re.Match[str]) -> str:
        flag_name = (match["name"] or "").replace("-", "_")
        name = flag_name if flag_name in parameters else flag_name.removeprefix("no_")
        if name not in parameters:
            return match[0]
        value = match["value"]
        if value in ("true", "false"):
            return f"`{name}={value.title()}`"
        if re.match(r"(<class ')?bool\b", str(parameters[name].annotation)):
            return f"`{name}={name == flag_name}`" + (f" {value}" if value else "")
        if value is None:
            return f"`{name}`"
        is_literal = value.isdecimal() or value.isupper() or value.startswith("'")
        return f"`{name}={value if is_literal else repr(value)}`"

    return _FLAG_PATTERN.sub(replace_flag, message)


def _get_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    if sys.version_info < (3, 14):
        return inspect.signature(function).parameters
    from annotationlib import Format

    # Annotations may name types that are imported only for type checking.
    return inspect.signature(function, annotation_format=Format.STRING).parameters
