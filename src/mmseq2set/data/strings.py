"""Normalization of the names and cell values in users' tables."""

import math
import re
import unicodedata

NUMBER_PATTERN = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)"
NA_MARKERS = ("na", "n/a", "#n/a", "<na>", "nan", "null")
MISSING_VALUE_MARKERS = ("", "none", *NA_MARKERS)
BOOLEAN_DIGITS = dict.fromkeys(("true", "yes", "y", "x"), "1") | dict.fromkeys(("false", "no", "n"), "0")

# cp1252 punctuation that was once decoded as Latin-1 survives as C1 control characters, also in valid UTF-8.
CP1252_PUNCTUATION = {code: bytes([code]).decode("cp1252", "ignore") for code in range(0x80, 0xA0)}
_SURROGATE = re.compile("[\ud800-\udfff]")


def normalize_name(name: object) -> str:
    """Return a comparison key that ignores letter case, Unicode form, repeated whitespace and a trailing period."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold().removesuffix(".")


def is_null(cell: object) -> bool:
    """Return whether `cell` is None, NaN or one of pandas' null values."""
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")  # by name, since importing pandas is slow


def format_cell(cell: object) -> str:
    """Return a cell as stripped text: `""` for a null, and `"7"` for 7.0.

    An unpaired surrogate, which remains when a text is truncated inside an emoji, becomes U+FFFD. It cannot be
    encoded as UTF-8, so neither Parquet nor a tokenizer would accept it.
    """
    if is_null(cell):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    text = str(cell).strip()
    return text if text.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def normalize_rating(text: str) -> str:
    """Return `text` in lower case, with one spelling for each integer: `1` for `1.00`, `+1` and `1e0`."""
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    if not text.isdecimal() and re.fullmatch(NUMBER_PATTERN, text) and float(text).is_integer():
        return format_cell(float(text))
    return text


def repair_punctuation(text: str) -> str:
    """Replace C1 control characters by their cp1252 punctuation, such as U+0092 by an apostrophe."""
    return text if text.isascii() else text.translate(CP1252_PUNCTUATION)
