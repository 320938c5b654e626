"""The parser of label cells, for tables, MINE's annotations and prediction files."""

import ast
import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

import numpy as np

from ..strings import BOOLEAN_DIGITS, NA_MARKERS, NUMBER_PATTERN, format_cell, normalize_name

# A list of label names or numbers, a value for each label name, or None for a blank.
ParsedCell = list[str] | dict[str, str] | None

LABEL_SEPARATORS = (
    ",;|\n\N{FULLWIDTH COMMA}\N{FULLWIDTH SEMICOLON}\N{IDEOGRAPHIC COMMA}\N{ARABIC COMMA}\N{ARABIC SEMICOLON}"
)
BLANK_MARKERS = ("", "?", "-", *NA_MARKERS)

_NOT_LABELS_MESSAGE = (
    'is not a label or a list of labels. Write joy;anger, ["joy", "anger"], [1, 1, 0] or {"joy": 1}. If a label '
    "really has such a name, list it in --label-names or change it with --rename"
)
_SEQUENCE_TYPES = (list, tuple, set, np.ndarray)
_STRING_LITERAL = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_NUMERIC_TOKEN = re.compile("|".join([NUMBER_PATTERN, *NA_MARKERS, "true", "false"]), re.IGNORECASE)
_SYNTAX = re.compile(
    r"""
    [\[\]{}] | ^[('"] | \w\( | \([^)]*$ | ^[^(]*\)  # brackets, a function call, or a part of either
    | ^[-+]?(\d*[./]\d[\d.e-]*%?|\d+%)$             # a fraction
    | [:=(]\s*(-?[\d./]+%?|True|False)\)?$          # a name with a score
    | >\s*<                                         # consecutive tags
    | ^=\w | ^\#[A-Z/0]+[!?]$                       # a spreadsheet formula or error
    """,
    re.VERBOSE,
)


def parse_cell(cell: object, separators: Iterable[str] = LABEL_SEPARATORS, names: Collection[str] = ()) -> ParsedCell:
    """Parse a label cell.

    >>> parse_cell("joy; anger"), parse_cell("[1. 0.]"), parse_cell('{"joy": true}'), parse_cell("")
    (['joy', 'anger'], ['1', '0'], {'joy': 'True'}, None)

    Args:
        cell: A text, a number, a sequence or a dict.
        separators: The strings that separate labels in a plain text.
        names: Known label names, normalized with `normalize_name`. They may contain separators and brackets.

    Raises:
        ValueError: With a message that continues a sentence whose subject is the cell.
    """
    if not isinstance(cell, (*_SEQUENCE_TYPES, dict)):
        text = format_cell(cell)
        if normalize_name(text) in names:
            return [text]
        if text.lower() in BLANK_MARKERS:
            return None
        cell = _parse_text(text, list(separators), names)
    if isinstance(cell, dict) and list(cell) == ["choices"]:  # Label Studio
        cell = [cell["choices"]] if isinstance(cell["choices"], str) else cell["choices"]
    if isinstance(cell, dict):
        ratings = {_to_token(name, names): _to_token(value, names, allow_number=True) for name, value in cell.items()}
        return ratings or []
    if not isinstance(cell, _SEQUENCE_TYPES):
        raise ValueError(_NOT_LABELS_MESSAGE)
    tokens = []
    for item in cell:
        token = _to_token(item, names, allow_number=True)
        if token or not isinstance(item, str):
            tokens.append(token or "nan")  # a null keeps its position in a vector of ratings
    return tokens


def is_number(token: str) -> bool:
    """Return whether `token` can be an element of a vector of ratings."""
    return bool(_NUMERIC_TOKEN.fullmatch(token))


def parse_number(token: str) -> float:
    """Return the value of a token for which `is_number` holds."""
    return np.nan if token.lower() in NA_MARKERS else float(BOOLEAN_DIGITS.get(token.lower(), token))


def contains_syntax(token: str) -> bool:
    """Return whether `token` looks like a part of a serialized structure, and not like a label name."""
    return bool(_SYNTAX.search(token))


def _parse_text(text: str, separators: list[str], names: Collection[str]) -> object:
    if text == "set()":
        return []
    if text[0] + text[-1] in ("[]", "{}", "()"):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        if text[0] == "{" and ":" in re.sub(_STRING_LITERAL, "", text):
            return _parse_literal(text)
        text = text[1:-1]
        separators = [*separators, ","]
    # Python would parse NumPy's `['joy' 'anger']` as one string, so each literal is parsed separately.
    if re.fullmatch(rf"(?:[\s,;]*+(?:{_STRING_LITERAL}))++[\s,;]*", text):
        return [_parse_literal(literal) for literal in re.findall(_STRING_LITERAL, text)]
    items = _split_labels(text, separators, names) if separators else [text]
    tokens = " ".join(items).split()
    return tokens if all(map(is_number, tokens)) else items


def _split_labels(text: str, separators: list[str], names: Collection[str]) -> list[str]:
    """Split `text` at `separators`, except inside one of `names`. The longest name at each position wins."""
    separator_pattern = re.compile(f"({'|'.join(map(re.escape, separators))})")
    pieces = separator_pattern.split(text)  # item, separator, item, ...
    max_piece_count = max((len(separator_pattern.split(name)) for name in names), default=1)
    items = []
    start = 0
    while start < len(pieces):
        piece_counts = range(min(max_piece_count, len(pieces) - start), 1, -2)
        matches = (count for count in piece_counts if normalize_name("".join(pieces[start : start + count])) in names)
        end = start + next(matches, 1)
        items.append("".join(pieces[start:end]))
        start = end + 1
    return items


def _parse_literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(_NOT_LABELS_MESSAGE) from None


def _to_token(item: object, names: Collection[str], *, allow_number: bool = False) -> str:
    if isinstance(item, (*_SEQUENCE_TYPES, dict)):
        raise ValueError(_NOT_LABELS_MESSAGE)
    token = re.sub(r"^(-?\d+)\.0*$", r"\1", format_cell(item))
    if contains_syntax(token) and normalize_name(token) not in names and not (allow_number and is_number(token)):
        raise ValueError(_NOT_LABELS_MESSAGE)
    return token
