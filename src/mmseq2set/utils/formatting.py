"""Formats user-supplied values for error messages, terminals and Markdown."""

import re
from collections.abc import Iterable, Sequence

MAX_ITEM_LENGTH = 40


def format_list(items: Iterable[object], max_items: int = 20) -> str:
    """Return the first `max_items` items, quoted and truncated, and the count of the remaining ones.

    >>> format_list("abc", max_items=2)
    "'a', 'b' and 1 more"
    """
    quoted_items = [repr(str(item)[:MAX_ITEM_LENGTH]) for item in items]
    text = ", ".join(quoted_items[:max_items])
    if len(quoted_items) > max_items:
        return f"{text} and {len(quoted_items) - max_items} more"
    return text


def replace_control_characters(text: str) -> str:
    """Return `text` with a space for each unprintable character, which a terminal would interpret and SVG forbids."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def format_speaker(speaker: int | str) -> str:
    """Return a speaker's name, or `speaker 1` for the number of a channel."""
    return f"speaker {speaker}" if str(speaker).isdecimal() else str(speaker)


def escape_markdown(value: object) -> str:
    """Return Markdown that renders `value` literally, on one line."""
    return re.sub(r"([\\`*_{}\[\]()<>#|!~&$:])", r"\\\1", " ".join(str(value).split()))


def format_markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table whose cells render literally."""
    header_line, *lines = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in (header, *rows))
    return "\n".join([header_line, "|---" * len(header) + "|", *lines])
