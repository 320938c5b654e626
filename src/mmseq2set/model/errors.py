"""Input validation errors that name the row or the parameter at fault."""

import difflib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np


class RowError(ValueError):
    """Invalid input in one row.

    Attributes:
        row: The row's index or id. A caller that knows the rows' ids substitutes them with `remap_row_errors`.
        message: The cause, without the row.
    """

    def __init__(self, row: int | str, message: str) -> None:
        super().__init__(row, message)
        self.row = row
        self.message = message

    def __str__(self) -> str:
        return f"Row {self.row}: {self.message}"


@contextmanager
def remap_row_errors(row_names: Sequence[int] | Sequence[str] | np.ndarray) -> Iterator[None]:
    """Re-raise a `RowError` about row `i` as one about `row_names[i]`: an id, or an index into a longer list."""
    try:
        yield
    except RowError as error:
        raise RowError(row_names[int(error.row)], error.message) from error


def check_choice(parameter: str, value: object, choices: Collection[str]) -> None:
    """Raise a `ValueError` that names `parameter` and the closest choice, unless `value` is in `choices`."""
    if value in list(choices):
        return
    matches = difflib.get_close_matches(str(value), list(choices), 1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(choices)}."
    raise ValueError(f"Unknown {parameter} {value!r}. {hint}")
