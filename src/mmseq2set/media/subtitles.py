"""Reads WebVTT and SRT transcripts, as meeting software and subtitle editors write them. It imports no torch."""

import html
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..data.strings import repair_punctuation
from .files import MediaPath, create_decode_error, parse_fragment

if TYPE_CHECKING:
    from webvtt import Caption, WebVTT

SUBTITLE_SUFFIXES = (".vtt", ".srt")
MAX_FILE_BYTES = 32 << 20  # over 200 hours of speech
MAX_SENTENCE_GAP_SECONDS = 1.5
MAX_SENTENCE_SECONDS = 20
MAX_NAME_WORDS = 8  # of a name that occurs once

_VOICE_TAG = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")
_MARKUP = re.compile(r"</?(?:[biusvc]|ruby|lang|font|span|br)\b[^<>]*>|<rt>[^<>]*</rt>|<[\d:.]+>|\{\\[^{}]*\}", re.I)
_TRAILING_IDENTIFIER = re.compile(r"\n[ \t]+\n.*\Z")  # WebVTT does not end a cue at a line of spaces
_WEBEX_IDENTIFIER = re.compile(r'\d+ "(.+)" \(\d+\)')
_TURN_MARKER = re.compile(r"^ *(?:[-\u2013\u2014](?![\d-])|>>+) *", re.MULTILINE)
# `Name: text` from Zoom, `[Name]: text` from WhisperX, and `(Name)` on a line of its own from Google Meet.
_NAME_PREFIX = re.compile(
    r"\[([^\[\]\n]{1,80}(?=\]:)|(?i:speaker)[ _]?\w{1,3})\]:?|\((.{1,80})\)\n"
    r"|(?!\[)([^\n:\uff1a]{1,80})(?::(?:\s|$)|\uff1a)"
)
_SOUND_DESCRIPTION = re.compile(r"\[[^\[\]]*\]:?|^\([^()]*\)$|[\u266a\u266b]")
_SENTENCE_END = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u0964][\"'\u201d\u2019)]*$")
# What follows a recording's name in that of its transcript, or in that of Zoom's videos.
_TRANSCRIPT_NAME_SUFFIX = re.compile(r"(?:[._ -]transcript|\.cc|\.[a-z]{2,3}(?:-\w{2,4})?|-[a-z]{2}-[a-z]{2})$")
_VIDEO_NAME_SUFFIX = re.compile(r"_\d{3,4}x\d{3,4}$")


class Cue(NamedTuple):
    """A text and its time range, in seconds from the start of the recording."""

    start: float
    end: float
    speaker: str | None
    text: str


type Turn = tuple[Cue, bool]  # with whether a dash or `>>` marks a change of speaker


def read_cues(path: Path, encoding: str | None = None) -> list[Cue]:
    """Read the cues of a WebVTT or SRT file, without their markup. A cue with several `<v>` tags gives one for each.

    Args:
        path: The file. Its content decides the format.
        encoding: Its encoding, unless it is UTF-8 or has a byte order mark.

    Returns:
        The cues in order of time. `speaker` is set only where the format itself names one.

    Raises:
        ValueError: If the file has neither format, or a block or a time range is invalid.
    """
    cues = []
    captions, file_format = _parse_file(path, encoding)
    for caption in captions.captions:
        if caption.end_in_milliseconds < caption.start_in_milliseconds:
            raise ValueError(f"{path} has a cue from {caption.start} back to {caption.end}. Correct its times.")
        cues += _split_voices(caption, file_format)
    return sorted(cues, key=lambda cue: cue.start)


def read_transcript(value: MediaPath, encoding: str | None = None) -> list[Cue]:
    """Read the utterances of a WebVTT or SRT file.

    Speakers' names and dialogue dashes are taken out of the texts, descriptions such as `[music]` are dropped, and
    the cues of one sentence are joined.

    Args:
        value: The file's path, which may end in `#t=START,END`.
        encoding: Its encoding, unless it is UTF-8 or has a byte order mark.

    Returns:
        The utterances in order of time.

    Raises:
        ValueError: If the file does not exist, or `read_cues` rejects it.
    """
    fragment = parse_fragment(value)
    cues = _drop_repeated_lines(read_cues(fragment.path, encoding))
    turns = [turn for cue in cues for turn in _split_turns(cue)]
    utterances = []
    is_turn_start = []
    for cue, has_marker in _propagate_speakers(_extract_names(turns)):
        text = " ".join(_SOUND_DESCRIPTION.sub(" ", cue.text.strip()).split())
        if text and fragment.start <= (cue.start + cue.end) / 2 <= fragment.end:
            utterances.append(cue._replace(text=repair_punctuation(text)))
            is_turn_start.append(has_marker)
    return _join_sentences(utterances, is_turn_start)


def match_recordings(transcript_paths: Iterable[Path], recording_paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return the recordings of each transcript that has any: those in its directory with its name.

    >>> match_recordings([Path("talk.en.srt")], [Path("talk.mp4"), Path("other.mp4")])
    {PosixPath('talk.en.srt'): [PosixPath('talk.mp4')]}
    """
    recordings_by_name = defaultdict(list)
    for path in recording_paths:
        name = path.stem.casefold()
        for key in {name, _VIDEO_NAME_SUFFIX.sub("", name)}:
            recordings_by_name[path.parent, key].append(path)
    matches: dict[Path, list[Path]] = {}
    for path in transcript_paths:
        name = path.stem.casefold()
        for key in (name, _TRANSCRIPT_NAME_SUFFIX.sub("", name)):
            if (path.parent, key) in recordings_by_name:
                matches.setdefault(path, recordings_by_name[path.parent, key])
    return matches


def _parse_file(path: Path, encoding: str | None) -> tuple["WebVTT", str]:
    import webvtt

    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, the limit for a transcript. Split it.")
    content = path.read_bytes().lstrip()
    for file_format in ("vtt", "srt"):
        try:
            with suppress(webvtt.MalformedFileError):
                captions = webvtt.from_buffer(io.BytesIO(content), file_format, encoding=encoding)
                break
        except (UnicodeError, LookupError):
            raise ValueError(
                f"{path} is not {encoding or 'UTF-8'} text. "
                "Save it as UTF-8, or pass its encoding, such as --encoding cp1252."
            ) from None
        except webvtt.MalformedCaptionError as error:
            raise ValueError(f"{path} has an invalid cue ({error}). Correct its times.") from None
    else:
        raise create_decode_error(
            path, "starts neither with `WEBVTT` nor with an SRT cue's number and times. Export the transcript again."
        )
    for issue in captions.parse_issues:
        lines = [line.strip() for line in issue.lines if not line.strip().isdecimal()]
        if lines and not issue.message.startswith("Cue without text"):
            raise ValueError(
                f"{path} has a block near line {issue.line} that is not a cue: {lines[0][:80]!r}. Correct or remove it."
            )
    return captions, file_format


def _split_voices(caption: "Caption", file_format: str) -> list[Cue]:
    identifier_match = _WEBEX_IDENTIFIER.fullmatch(caption.identifier or "")
    content = _TRAILING_IDENTIFIER.sub("", caption.raw_text.strip())
    if file_format == "srt":  # The library escapes the tags that SRT lacks, such as `<v>`, and any entities.
        content = html.unescape(content)
    pieces = _VOICE_TAG.split(content)
    names = [identifier_match[1] if identifier_match else "", *map(html.unescape, pieces[1::2])]
    texts = [html.unescape(_MARKUP.sub("", piece.replace("<br", " <br"))) for piece in pieces[::2]]
    turns = zip(map(_normalize_spaces, names), map(_normalize_spaces, texts), strict=True)
    cue = Cue(caption.start_in_milliseconds / 1000, caption.end_in_milliseconds / 1000, None, "")
    return _divide_cue(cue, [(name or None, text) for name, text in turns if text])


def _normalize_spaces(text: str) -> str:
    """Return `text` in Unicode's composed form, without empty lines, and with single spaces between words."""
    lines = unicodedata.normalize("NFC", text).splitlines()
    return "\n".join(" ".join(line.split()) for line in lines if line.strip())


def _divide_cue(cue: Cue, turns: Sequence[tuple[str | None, str]]) -> list[Cue]:
    """Return a cue for each `(speaker, text)`, with a part of the time range that is proportional to its length."""
    total_length = sum(len(text) for _, text in turns)
    cues: list[Cue] = []
    length = 0
    for speaker, text in turns:
        length += len(text)
        end = round(cue.start + (cue.end - cue.start) * length / total_length, 3)
        cues.append(Cue(cues[-1].end if cues else cue.start, end, speaker, text))
    return cues


def _drop_repeated_lines(cues: Sequence[Cue]) -> list[Cue]:
    """Keep each line of roll-up captions once. Those, such as YouTube's, start a cue with the previous cue's end."""
    is_repetition = [
        cue.text.partition("\n")[0] == previous.text.rpartition("\n")[2] for previous, cue in pairwise(cues)
    ]
    if 2 * sum(is_repetition) <= len(is_repetition) or not any("\n" in cue.text for cue in cues):
        return list(cues)
    remaining_cues = [
        cue._replace(text=cue.text.partition("\n")[2]) if is_repeated else cue
        for cue, is_repeated in zip(cues, [False, *is_repetition], strict=True)
    ]
    return [cue for cue in remaining_cues if cue.text]


def _split_turns(cue: Cue) -> Iterator[Turn]:
    """Yield the cue's turns, each with whether a dash or `>>` at the start of its line marks a change of speaker."""
    if cue.speaker:
        yield cue, False
        return
    first_text, *other_texts = (text.strip() for text in _TURN_MARKER.split(cue.text))
    turns = _divide_cue(cue, [(None, text) for text in (first_text, *other_texts) if text])
    for index, turn in enumerate(turns):
        yield turn, index > 0 or not first_text


def _extract_names(turns: Sequence[Turn]) -> list[Turn]:
    """Move the speakers' names from the texts to `speaker`, and split a cue at each line that starts with one.

    A prefix such as `Ann:` cannot be told from `One thing:` by itself. It is a name if at least half the cues have a
    prefix, if it is in capitals or brackets, or if it recurs with a capital in each word. On a later line of a cue,
    it must be in capitals or brackets, recur with a capital in each word, or also start a cue.
    """
    if any(cue.speaker for cue, _ in turns):
        return list(turns)
    prefixes = [_find_prefixes(cue.text) for cue, _ in turns]
    counts = Counter(_get_name(match) for matches in prefixes for match in matches)
    first_names = [_get_name(matches[0]) for matches in prefixes if matches and matches[0].start() == 0]
    first_names = [name for name in first_names if len(name.split()) <= MAX_NAME_WORDS or counts[name] > 1]
    names = set(first_names) if 2 * len(first_names) >= len(turns) else set()

    def is_name(match: re.Match[str]) -> bool:
        name = _get_name(match)
        is_evident = match[1] or (match[3] and name.isupper()) or (name.istitle() and counts[name] > 1)
        return name in names or bool(is_evident and len(name.split()) <= MAX_NAME_WORDS)

    named_turns = []
    for (cue, has_marker), matches in zip(turns, prefixes, strict=True):
        matches = list(filter(is_name, matches))
        ends = [*(match.start() for match in matches), len(cue.text)]
        parts: list[tuple[str | None, str]] = [(None, cue.text[: ends[0]])] if ends[0] else []
        # A part keeps at least one character, so that a name alone in a cue has a time range.
        parts += [
            (_get_name(match), cue.text[match.end() : end] or " ") for match, end in zip(matches, ends[1:], strict=True)
        ]
        named_turns += [(part, has_marker) for part in _divide_cue(cue, parts)]
    return named_turns


def _find_prefixes(text: str) -> list[re.Match[str]]:
    """Return the match of `_NAME_PREFIX` at each line start that has one."""
    line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
    matches = (_NAME_PREFIX.match(text, start) for start in line_starts)
    return [match for match in matches if match and _get_name(match)]


def _get_name(match: re.Match[str]) -> str:
    return match[match.lastindex or 0].strip()


def _propagate_speakers(turns: Sequence[Turn]) -> list[Turn]:
    """Give a cue without a name the previous cue's speaker, if the file names a speaker only where it changes.

    Such a file has several names, and more cues without one than cues that repeat the previous cue's. A name in
    capitals without `>>` applies only to its own cue, since film subtitles name only speakers who are off screen.
    """
    speakers = [cue.speaker for cue, _ in turns]
    repetition_count = sum(speaker == previous for previous, speaker in pairwise(speakers) if speaker)
    if len(set(filter(None, speakers))) < 2 or speakers.count(None) <= repetition_count:
        return list(turns)
    propagated_turns = []
    speaker = None
    for cue, has_marker in turns:
        if cue.speaker or has_marker:
            speaker = cue.speaker if has_marker or not str(cue.speaker).isupper() else None
        propagated_turns.append((cue._replace(speaker=cue.speaker or speaker), has_marker))
    return propagated_turns


def _join_sentences(cues: Sequence[Cue], is_turn_start: Sequence[bool]) -> list[Cue]:
    """Join each cue to the previous one if it continues its sentence. Without punctuation, none is known to."""
    if not any(_SENTENCE_END.search(cue.text[-8:]) for cue in cues):
        return list(cues)
    sentences: list[Cue] = []
    for cue, has_marker in zip(cues, is_turn_start, strict=True):
        if sentences and not has_marker and _continues_sentence(sentences[-1], cue):
            previous = sentences.pop()
            cue = previous._replace(end=max(previous.end, cue.end), text=f"{previous.text} {cue.text}")
        sentences.append(cue)
    return sentences


def _continues_sentence(previous: Cue, cue: Cue) -> bool:
    is_adjacent = cue.start - previous.end <= MAX_SENTENCE_GAP_SECONDS
    is_short = cue.end - previous.start <= MAX_SENTENCE_SECONDS
    is_unfinished = previous.text.endswith((",", "\uff0c", "\u3001")) or (
        cue.text[0].islower() and not _SENTENCE_END.search(previous.text[-8:])
    )
    return cue.speaker in (None, previous.speaker) and is_adjacent and is_short and is_unfinished
