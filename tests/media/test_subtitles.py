from pathlib import Path

import pytest

from mmseq2set.media import subtitles
from mmseq2set.media.subtitles import Cue, match_recordings, read_cues, read_transcript

EXPECTED = [
    Cue(1.0, 3.5, "Doe, Jane", "Note: R&D is <5 days late."),
    Cue(3661.0, 3662.25, "Bob (he/him)", "Thanks!"),
]
EXPORTS = {
    "zoom": """WEBVTT

1
00:00:01.000 --> 00:00:03.500
Doe, Jane: Note: R&D is <5 days late.

2
01:01:01.000 --> 01:01:02.250
Bob (he/him): Thanks!
""",
    "teams": """WEBVTT

NOTE duration:"01:01:03"

9f2c/17-0
01:01:01.000 --> 01:01:02.250
<v Bob (he/him)>Thanks!</v>

9f2c/12-0
0:0:1.0 --> 0:0:2.0
<v Doe, Jane>Note: R&amp;D is
&lt;5</v>

9f2c/12-1
00:00:02.000 --> 00:00:03.500
<v Doe, Jane>days late.</v>
""",
    "webex": """WEBVTT

1 "Doe, Jane" (123)
00:00:01.000 --> 00:00:03.500
Note: R&D is <5 days late.
\x20
2
00:00:04.000 --> 00:00:05.000

3 "Bob (he/him)" (456)
01:01:01.000 --> 01:01:02.250
Thanks!""",
    "meet": """
1
00:00:01,000 --> 00:00:03,500
(Doe, Jane)
Note: R&D is <5 days late.

2
00:00:04,000 --> 00:00:05,000

3
01:01:01,000 --> 01:01:02,250
(Bob (he/him))
Thanks!
""",
    "whisperx": """1
00:00:01,000 --> 00:00:03,500 X1:40 X2:600
{\\an8}[Doe, Jane]: <i>Note:</i> <font color="red">R&amp;D</font> is <5 days late.

2
01:01:01.000 --> 01:01:02.250
[Bob (he/him)]: [laughs] Thanks!
""",
}


def read_texts(tmp_path, *texts):
    path = tmp_path / "a.vtt"
    cues = (f"00:{index:02}.000 --> 00:{index + 1:02}.000\n{text}" for index, text in enumerate(texts))
    path.write_text("\n\n".join(["WEBVTT", *cues]), "utf-8")
    return read_transcript(path)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
@pytest.mark.parametrize("application", EXPORTS)
def test_exports_give_the_same_utterances(tmp_path, application, encoding, newline):
    path = tmp_path / "meeting.vtt"
    path.write_text(EXPORTS[application], encoding, newline=newline)
    assert read_transcript(path) == EXPECTED
    assert read_transcript(f"{path}#t=60") == EXPECTED[1:]


def test_other_encoding_needs_the_option(tmp_path):
    path = tmp_path / "a.srt"
    path.write_text("1\n00:00:01,000 --> 00:00:02,000\nÄrgerlich!\n", "cp1252")
    with pytest.raises(ValueError, match=r"not UTF-8 text.*--encoding"):
        read_transcript(path)
    assert read_transcript(path, "cp1252")[0].text == "Ärgerlich!"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["One thing: no.", "At 10:30.", "Yes."], [(None, "One thing: no."), (None, "At 10:30."), (None, "Yes.")]),
        (["JOHN: No.", "[door slams]", "(sighs)", "Go.", "Why?"], [("JOHN", "No."), (None, "Go."), (None, "Why?")]),
        (["I am not", "happy.", "ok"], [(None, "I am not happy."), (None, "ok")]),
        (["Well,", "I am.", "Are you", "- yes."], [(None, "Well, I am."), (None, "Are you"), (None, "yes.")]),
        (["hello there", "hi"], [(None, "hello there"), (None, "hi")]),
        (["Ann: I was", "Bob: not now."], [("Ann", "I was"), ("Bob", "not now.")]),
        (["No.", "No.", "-5 now."], [(None, "No."), (None, "No."), (None, "-5 now.")]),
        (["<v.loud Ann>Hi.</v>\n<v Bob>Hello."], [("Ann", "Hi."), ("Bob", "Hello.")]),
        (["Rene\u0301e\xa0Doe: Hi.", "Renée Doe:  Ho. "], [("Renée Doe", "Hi."), ("Renée Doe", "Ho.")]),
        (["张伟\uff1a你好"], [("张伟", "你好")]),
        (["Ann [Acme]: No.", "[SPEAKER_00] Yes."], [("Ann [Acme]", "No."), ("SPEAKER_00", "Yes.")]),
        (["Ann: Hi.\nBob: No.", "Bob: Go.\nNote: now."], [("Ann", "Hi."), ("Bob", "No."), ("Bob", "Go. Note: now.")]),
        (["Ann: A.", "B.", "Bob: C.", "- D."], [("Ann", "A."), ("Ann", "B."), ("Bob", "C."), (None, "D.")]),
        (["Ann: A.", "B.", "Bob: C.", "Bob: D."], [("Ann", "A."), (None, "B."), ("Bob", "C."), ("Bob", "D.")]),
        (["ANN: A.", "B.", ">> BOB: C.", "D."], [("ANN", "A."), (None, "B."), ("BOB", "C."), ("BOB", "D.")]),
        (
            [" \nhi<00:00:00.500><c> there</c>", "hi there\n ", "hi there\nall<c> of you</c>", "all of you\n "],
            [(None, "hi there"), (None, "all of you")],
        ),
    ],
)
def test_speakers_and_sentences(tmp_path, texts, expected):
    assert [(cue.speaker, cue.text) for cue in read_texts(tmp_path, *texts)] == expected


def test_dialogue_cue_is_divided_by_length(tmp_path):
    assert read_texts(tmp_path, "- Is it so?\n- No.") == [Cue(0, 0.75, None, "Is it so?"), Cue(0.75, 1, None, "No.")]


def test_read_cues_keeps_brackets(tmp_path):
    assert read_texts(tmp_path, "<v Speaker 1>[joy, pride] We won") == [Cue(0, 1, "Speaker 1", "We won")]
    assert read_cues(tmp_path / "a.vtt") == [Cue(0, 1, "Speaker 1", "[joy, pride] We won")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("Ann: Hello.", "starts neither with `WEBVTT` nor"),
        ("WEBVTT\n\n00:01.000 -> 00:02.000\nHi", "near line 3 that is not a cue: '00:01.000 -> 00:02.000'"),
        ("WEBVTT\n\n00:03.000 --> 00:02.000\nHi", "from 00:00:03.000 back to 00:00:02.000"),
        ("1\n00:00:01,000 --> 00:00:02,000\nHi\n\n2\n00:00:0x,000 --> 00:00:04,000\nHo", "near line 5"),
        ("WEBVTT\n" * 20, "the limit for a transcript"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(subtitles, "MAX_FILE_BYTES", 100)
    (tmp_path / "a.srt").write_text(content)
    with pytest.raises(ValueError, match=rf"a\.srt .*{message}"):
        read_transcript(tmp_path / "a.srt")


@pytest.mark.parametrize(
    ("transcript", "expected"),
    [
        ("GMT1_Recording.transcript.vtt", ["GMT1_Recording.m4a", "GMT1_Recording_1920x1080.mp4"]),
        ("TALK.en-GB.srt", ["talk.mkv"]),
        ("talk-en-US.vtt", ["talk.mkv"]),
        ("talk.de.vtt", ["talk.de.wav"]),
        ("talk.2.vtt", None),
        ("other/talk.vtt", None),
    ],
)
def test_recordings_are_matched_by_name(transcript, expected):
    names = ["GMT1_Recording.m4a", "GMT1_Recording_1920x1080.mp4", "talk.mkv", "talk.de.wav"]
    matches = match_recordings([Path(transcript)], map(Path, names))
    assert matches == ({Path(transcript): list(map(Path, expected))} if expected else {})
