"""Reads CSV, TSV, JSON Lines, JSON, Parquet, xlsx, data frames and `datasets` objects as tables."""

import codecs
import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..files import READABLE_SUFFIXES
from .header import MAX_HEADER_ROWS, SAMPLE_ROWS, GridRow, count_name_matches, iter_grid_tables
from .json_records import iter_json_records
from .table import Table
from .writing import unescape_formula

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

CHUNK_ROWS = 1024
MAX_TITLE_ROWS = 30
MAX_CELL_CHARACTERS = 1 << 24
# In order of preference. If every row has a comma and another of these, the comma is likely in a text or a number.
SEPARATORS = ("\t", ";", ",", "|")

type Source = str | Path | Dataset | IterableDataset | pd.DataFrame


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table file.

    Attributes:
        encoding: The encoding of a text file, if it is not UTF-8.
        header: Whether a delimited file or worksheet has a header. By default it has one, unless its first row looks
            like data.
        header_rows: The number of header rows. Above 1, it is the number of the last header row as a spreadsheet
            program counts them, so it includes a title. By default, a header of several rows is an error.
        sheet: The worksheet to read. By default, several sheets with a table are an error.
    """

    encoding: str | None = None
    header: bool | None = None
    header_rows: int | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.header_rows is None:
            return
        if not 0 <= self.header_rows <= MAX_HEADER_ROWS:
            raise ValueError(f"--header-rows must be from 0 to {MAX_HEADER_ROWS}, not {self.header_rows}.")
        if self.header is not None and self.header != bool(self.header_rows):
            flag = "--header" if self.header else "--no-header"
            raise ValueError(f"--header-rows {self.header_rows} contradicts {flag}. Pass only one of them.")

    @property
    def has_header(self) -> bool | None:
        """Whether the options say that there is a header, or None if it is to be detected."""
        return self.header if self.header_rows is None else self.header_rows > 0


DEFAULT_READ_OPTIONS = ReadOptions()


def read_table(
    source: Source, expected_columns: Collection[str] = (), options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Table:
    """Read a whole table. No cell of a delimited file is converted, so ids keep their zeros and `NA` stays a text.

    Args:
        source: A file, a data frame or a `datasets` object.
        expected_columns: Names or patterns that help to find the header and the worksheet. None is required.
        options: How to read a file.

    Raises:
        FileNotFoundError: If the file does not exist.
        ValueError: If the file is invalid or ambiguous.
    """
    chunks = list(read_chunks(source, expected_columns, options))
    return replace(chunks[0], frame=pd.concat([chunk.frame for chunk in chunks]))


def read_chunks(
    source: Source, expected_columns: Collection[str] = (), options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Iterator[Table]:
    """Like `read_table`, but yield one or more chunks of bounded size."""
    if isinstance(source, str | Path):
        with _translate_errors(Path(source), options.encoding):
            yield from _iter_file_tables(Path(source), expected_columns, options)
    elif isinstance(source, pd.DataFrame):
        yield Table(source.rename(columns=str).set_axis(range(1, len(source) + 1)), "The data frame")
    elif hasattr(source, "with_format"):
        reject_transform(source)
        features = source.features.to_dict() if source.features else {}
        yield from _iter_arrow_tables(source.with_format("arrow").iter(CHUNK_ROWS), features, "The data set", Path())
    else:
        raise TypeError(f"A table must be a path, a DataFrame or a Dataset, not {type(source).__name__}.")


def reject_transform(dataset: Any) -> None:
    """Raise a `ValueError` if `dataset` has a lazy transform, which reading its stored columns would skip."""
    if getattr(dataset, "format", {}).get("type") == "custom":
        raise ValueError(
            "The Dataset has a function from `with_transform` or `set_transform`, which is not applied to its stored "
            "columns. Apply it with `map(function, batched=True)`, or remove it with `with_format(None)`."
        )


def read_lines(path: Path, column: str, encoding: str | None = None) -> Iterator[Table]:
    """Yield a text file in chunks, as the one column `column` with a row for each non-empty line."""
    with _translate_errors(path, encoding), path.open(encoding=_get_codec(encoding)) as file:
        lines = ((line_number, line.strip()) for line_number, line in enumerate(file, 1) if line.strip())
        for chunk in _chunk_rows(lines):
            yield Table(pd.DataFrame({column: chunk}), str(path))


def _chunk_rows[Row](numbered_rows: Iterator[tuple[int, Row]]) -> Iterator[dict[int, Row]]:
    """Yield dicts of `CHUNK_ROWS` rows. The first is yielded even if it is empty."""
    yield dict(islice(numbered_rows, CHUNK_ROWS))
    while chunk := dict(islice(numbered_rows, CHUNK_ROWS)):
        yield chunk


def _get_codec(encoding: str | None) -> str:
    name = codecs.lookup(encoding or "utf-8").name
    return "utf-8-sig" if name == "utf-8" else name


@contextmanager
def _translate_errors(path: Path, encoding: str | None) -> Iterator[None]:
    """Convert the errors of codecs and file format libraries into a `ValueError` that names the file."""
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f'{path} is not {encoding or "UTF-8"} text. Save it as UTF-8 ("CSV UTF-8" in Excel), or pass its encoding '
            "to `inspect`, `prepare table` or `predict`, such as --encoding cp1252 or --encoding utf-16."
        ) from None
    except csv.Error as error:
        raise ValueError(f"{path} has a cell that cannot be read ({error}). Shorten it, or close its quotes.") from None
    except (pa.ArrowInvalid, BadZipFile, KeyError, IndexError, SyntaxError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid {path.suffix} file ({error}). Save or download it again.") from None
    except LookupError as error:
        raise ValueError(f"{path} cannot be read ({error}). Pass an encoding such as cp1252 or utf-16.") from None


def _iter_file_tables(path: Path, expected_columns: Collection[str], options: ReadOptions) -> Iterator[Table]:
    suffix = path.suffix.lower()
    directory = path.absolute().parent
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    if suffix not in READABLE_SUFFIXES:
        raise ValueError(
            f"{path} is not in a supported table format. Save it as one of {', '.join(READABLE_SUFFIXES)}."
        )

    if suffix == ".parquet":
        with pq.ParquetFile(path) as file:
            metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = metadata.get("info", {}).get("features") or {}
            yield from _iter_arrow_tables(file.iter_batches(CHUNK_ROWS), features, str(path), directory)
        return

    codec = _get_codec(options.encoding)
    notes: list[str] = []
    if "json" in suffix:
        for chunk in _chunk_rows(iter_json_records(path, codec, expected_columns, notes)):
            yield Table(
                pd.DataFrame(list(chunk.values()), list(chunk), dtype=object), str(path), directory, notes=notes
            )
        return

    separator = None
    if suffix == ".xlsx":
        from .workbooks import iter_worksheet_rows  # imports openpyxl, which is slow

        rows = iter_worksheet_rows(path, expected_columns, options.sheet, options.header_rows, notes)
    else:
        separator = _detect_separator(path, expected_columns, codec)
        rows = _iter_delimited_rows(path, separator, codec)
    tables = iter_grid_tables(
        rows,
        path,
        expected_columns,
        header=options.has_header,
        header_rows=options.header_rows,
        is_worksheet=suffix == ".xlsx",
    )
    for table in tables:
        yield replace(table, directory=directory, decimal_comma=separator == ";", notes=notes + table.notes)


def _iter_arrow_tables(
    batches: Iterable[pa.Table], features: Mapping[str, Any], source: str, directory: Path
) -> Iterator[Table]:
    """`features` is a `datasets.Features` in its JSON form."""
    class_names = {}
    media_kinds = {}
    for column, feature in features.items():
        element = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(element, dict) and element.get("_type") == "ClassLabel":
            class_names[column] = element["names"]
        elif isinstance(element, dict) and element.get("_type") in ("Audio", "Image", "Video"):
            media_kinds[column] = element["_type"].lower()
    row_count = 0
    for batch in batches:
        frame = batch.to_pandas(integer_object_nulls=True, ignore_metadata=True)
        frame.index += row_count + 1
        row_count += len(frame)
        frame_class_names = {name: class_names[name] for name in frame if name in class_names}
        yield Table(frame, source, directory, frame_class_names, media_kinds)
    if not row_count:
        yield Table(pd.DataFrame(), source, directory)


def _detect_separator(path: Path, expected_columns: Collection[str], encoding: str) -> str:
    """Return the separator that gives the most expected column names, and then the most rows of equal width."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with path.open(encoding=encoding) as file:
        lines = list(islice(filter(str.strip, file), SAMPLE_ROWS))

    def score_separator(separator: str) -> tuple[int, int]:
        rows = [cells for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True) if len(cells) > 1]
        width_counts = Counter(map(len, rows))
        if separator == "\t":  # tab-separated files may be unquoted
            width_counts |= Counter(line.count("\t") + 1 for line in lines if "\t" in line)
        match_count = max((count_name_matches(cells, expected_columns) for cells in rows[:MAX_TITLE_ROWS]), default=0)
        return match_count, max(width_counts.values(), default=0)

    scores = {separator: score_separator(separator) for separator in SEPARATORS}
    best_separator = max(scores, key=scores.__getitem__)
    match_count, row_count = scores[best_separator]
    is_single_column = not row_count or (
        not match_count and count_name_matches([lines[0].strip('"\n')], expected_columns)
    )
    if is_single_column:
        return "," if path.suffix.lower() == ".csv" else "\t"
    return best_separator


def _iter_delimited_rows(path: Path, separator: str, encoding: str) -> Iterator[GridRow]:
    is_quoted = separator != "\t" or _is_quoted_tsv(path, encoding)
    with path.open(encoding=encoding) as file:
        reader = csv.reader(
            file,
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        line_number = 1
        try:
            for position, cells in enumerate(reader, 1):
                texts = [unescape_formula(cell.strip()).strip() for cell in cells]
                if any(texts):
                    yield GridRow(line_number, position, texts, texts)
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{path}, row {line_number} cannot be read ({error}). Check its quotation marks."
            ) from None


def _is_quoted_tsv(path: Path, encoding: str) -> bool:
    """Return whether the quotation marks in a tab-separated file delimit cells, as opposed to being part of them."""
    widths: set[int] = set()
    has_unbalanced_quotes = False
    with path.open(encoding=encoding) as file:
        for line in filter(str.strip, file):
            cells = line.split("\t")
            is_unbalanced = any('"' in cell and not re.fullmatch(r'"(?:[^"]|"")*+"', cell.strip()) for cell in cells)
            is_title = not widths and len(cells) == 1 and not (is_unbalanced and line.startswith('"'))
            if not is_title:
                widths.add(len(cells))
                has_unbalanced_quotes |= is_unbalanced
    # With unequal widths, the unbalanced quotes enclose tabs or line breaks inside a cell.
    return not has_unbalanced_quotes or len(widths) > 1
