"""A table whose columns are found by name and read as texts or numbers, with errors that name the cell."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...utils.formatting import format_list
from ..strings import BOOLEAN_DIGITS, MISSING_VALUE_MARKERS, NUMBER_PATTERN, format_cell, normalize_name

STRING_DTYPE = pd.StringDtype("pyarrow")
TEMPLATE_FIELD = re.compile(r"\{([^{}:]+)(?::0(\d{1,2})d?)?\}")  # {turn}, or {turn:03} for leading zeros


def is_list(cell: object) -> bool:
    """Return whether a cell holds a sequence of values."""
    return isinstance(cell, list | tuple | np.ndarray)


def get_template_fields(template: object) -> list[str]:
    """Return the column names in a path template such as `dia{dialogue}_utt{turn}.mp4`."""
    return [column for column, _ in TEMPLATE_FIELD.findall(str(template))]


@dataclass
class Table:
    """The rows of one file, data frame or data set.

    >>> table = read_table("labels.csv", ["video_id", "happy"])
    >>> table.get_texts("Video_ID"), table.get_numbers("happy") > 0

    Attributes:
        frame: The cells, indexed by their row number in the source. Delimited files give only strings.
        source: The source's name in messages.
        directory: The base directory of relative paths in cells. It is absolute if the source is a file.
        class_names: The label names of each `ClassLabel` column.
        media_kinds: The kind of each `Audio`, `Image` and `Video` column.
        decimal_comma: Whether the source's format implies that `1,234` has a decimal comma.
        column_aliases: The columns under each cell of a header with several rows, by the cell's normalized text.
        is_header_ambiguous: Whether the first row was read as the header although it may be data.
        notes: Sentences for the log about the parts of the source that were not read.
    """

    frame: pd.DataFrame
    source: str
    directory: Path = Path()
    class_names: dict[str, list[str]] = field(default_factory=dict)
    media_kinds: dict[str, str] = field(default_factory=dict)
    decimal_comma: bool = False
    column_aliases: dict[str, list[str]] = field(default_factory=dict)
    is_header_ambiguous: bool = False
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def columns(self) -> list[str]:
        """The column names. An unnamed column has its position, counted from 1."""
        return list(self.frame.columns)

    @property
    def is_headerless(self) -> bool:
        """Whether no column has a name."""
        return all(name == str(position) or get_template_fields(name) for position, name in enumerate(self.columns, 1))

    def find_column(self, *names: str) -> str | None:
        """Return the column for the first of `names` that exists, compared with `normalize_name`, or None.

        Raises:
            ValueError: If a name matches several columns.
        """
        for name in names:
            if name in self.frame:
                return name
            matches = [column for column in self.columns if normalize_name(column) == normalize_name(name)]
            if len(matches) > 1:
                raise ValueError(
                    f"{self.source} has the columns {format_list(matches)}, so {name!r} is ambiguous. Rename one."
                )
            if matches:
                return matches[0]
        return None

    def require_column(self, name: str) -> str:
        """Like `find_column`, but raise `ValueError` if the column does not exist."""
        column = self.find_column(name)
        if column is None:
            hint = " Add a header, or refer to columns by position." if self.is_headerless else ""
            raise ValueError(f"{self.source} has no column {name!r}. It has {self.describe_columns()}.{hint}")
        return column

    def check_header(self) -> None:
        """Raise `ValueError` if the header may be a data row. Call this before using a column other than by name."""
        if self.is_header_ambiguous:
            raise ValueError(
                f"It is unclear whether the first row of {self.source} ({format_list(self.columns, 5)}) is a header or "
                "data. Pass --header or --no-header."
            )

    def describe_columns(self) -> str:
        """Return a phrase for messages that lists the columns."""
        if self.is_headerless:
            return f"no header, and {len(self.columns)} columns"
        return f"the columns {format_list(self.columns)}"

    def get_cells(self, name: str) -> list[Any]:
        """Return a column's cells with their stored types."""
        return self.frame[self.require_column(name)].tolist()

    def get_texts(self, name: str) -> list[str]:
        """Return a column as stripped strings, with `""` for an empty cell."""
        return [format_cell(cell) for cell in self.get_cells(name)]

    def get_numbers(self, name: str) -> np.ndarray:
        """Return a column as floats. See `get_matrix`."""
        return self.get_matrix([name])[:, 0]

    def get_matrix(self, names: Sequence[str]) -> np.ndarray:
        """Return columns as floats of shape [rows, columns]. Blanks and `NA` are NaN; `true`, `yes` and `x` are 1.

        Raises:
            ValueError: If a cell is not a number, or its comma may be a decimal or a thousands separator.
        """
        frame = self.frame[[self.require_column(name) for name in names]]
        if all(map(pd.api.types.is_numeric_dtype, frame.dtypes)):
            return frame.to_numpy(float, na_value=np.nan)

        def make_first_error(mask: pd.Series, message: str) -> ValueError:
            column_index, row_index = divmod(int(mask.argmax()), len(self))
            return self.make_error(row_index, names[column_index], message)

        columns = [
            cells if cells.dtype == STRING_DTYPE else cells.map(format_cell).astype(STRING_DTYPE)
            for _, cells in frame.items()
        ]
        texts = pd.concat(columns, ignore_index=True).str.strip().str.lower().fillna("")
        has_comma = texts.str.contains(",", regex=False)
        if not self.decimal_comma and has_comma.any() and texts[has_comma].str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all():
            raise make_first_error(has_comma, "may have a decimal or a thousands comma. Write it without one")
        texts = texts.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
        is_boolean = texts.isin(BOOLEAN_DIGITS)
        if is_boolean.any():
            texts[is_boolean] = texts[is_boolean].map(BOOLEAN_DIGITS)
        is_number = texts.str.fullmatch(NUMBER_PATTERN)
        is_invalid = ~is_number & ~texts.isin(MISSING_VALUE_MARKERS)
        if is_invalid.any():
            raise make_first_error(is_invalid, "is not a number. Correct it, or choose another column")
        values = texts.where(is_number).astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        return values.reshape(len(names), len(self)).T

    def add_template_columns(self, names: Iterable[str]) -> None:
        """Add a column for each path template among `names`. It is empty in the rows where one of its fields is."""
        for template in filter(get_template_fields, names):
            prefix, *pieces = TEMPLATE_FIELD.split(template)
            paths = pd.Series(prefix, self.frame.index, STRING_DTYPE)
            for column, width, literal in zip(pieces[0::3], pieces[1::3], pieces[2::3], strict=True):
                cells = pd.Series([text or None for text in self.get_texts(column)], self.frame.index, STRING_DTYPE)
                paths += cells.str.zfill(int(width or 0)) + literal
            self.frame = self.frame.assign(**{template: paths})

    def remap_class_ids(self, column: str, class_names: Sequence[str]) -> None:
        """Renumber a `ClassLabel` column so that its ids index `class_names`, which must include all its names."""
        id_by_name = {normalize_name(name): class_id for class_id, name in enumerate(class_names)}
        new_ids = [id_by_name[normalize_name(name)] for name in self.class_names[column]]

        def remap_cell(cell: Any, row_index: int) -> object:
            if is_list(cell):
                return [remap_cell(item, row_index) for item in cell]
            if not isinstance(cell, Integral) or int(cell) < 0:
                return cell
            if int(cell) >= len(new_ids):
                raise self.make_error(row_index, column, f"is not among the {len(new_ids)} ClassLabel ids. Correct it")
            return new_ids[int(cell)]

        cells = [remap_cell(cell, row_index) for row_index, cell in enumerate(self.get_cells(column))]
        self.frame[column] = pd.Series(cells, self.frame.index, object)
        self.class_names = self.class_names | {column: list(class_names)}

    def make_error(self, row_index: int, name: str, message: str) -> ValueError:
        """Return an error about one cell. `message` continues a sentence whose subject is the cell's value."""
        column = self.require_column(name)
        text = format_cell(self.frame[column].iloc[row_index])
        subject = repr(text[:200]) if text else "the empty cell"
        return ValueError(f"{self.source}, row {self.frame.index[row_index]}, column {column!r}: {subject} {message}.")
