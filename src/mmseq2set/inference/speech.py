"""Converts a row's recording into model inputs: a transcript, a waveform, or a note on why it gives neither."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from ..media.container import open_container
from ..media.files import MediaPath
from ..media.reading import attribute_errors_to_row, prefetch_values
from ..media.recordings import AudioInput, Waveform, describe_audio_tracks, has_audio_track, read_waveform
from ..media.subtitles import read_transcript
from ..media.voice_activity import detect_voice_activity
from ..model.configuration_mms2s import MMS2SConfig
from ..model.errors import remap_row_errors
from ..model.segments import buffer_by_size
from .rows import NOTES_KEY, RECORDING_KEYS, TRANSCRIPT_KEY, Row

if TYPE_CHECKING:
    from ..media.transcription import Transcriber

MAX_BUFFERED_SECONDS = 600  # of decoded audio that awaits transcription
MAX_RETAINED_SECONDS = 60  # a longer waveform is replaced by its path, which bounds the memory of a batch of rows
EMPTY_TRANSCRIPT_NOTE = "The transcript has no speech."


class TrackInfo(NamedTuple):
    has_audio: bool
    notes: list[str]


class _DecodedRecording(NamedTuple):
    row_index: int
    waveform: Waveform
    track_info: TrackInfo


def preprocess_speech(
    rows: Sequence[Row],
    config: MMS2SConfig,
    transcriber: "Transcriber",
    transcribe: bool | None,
    encoding: str | None = None,
) -> list[Row]:
    """Decode, detect and transcribe the speech in each row's recording, as far as the model requires.

    Args:
        rows: Input rows, which need not have a recording.
        config: The model's configuration.
        transcriber: Called only where a transcript is required, or where voice activity detection finds nothing.
        transcribe: The pipeline's option of that name.
        encoding: The character encoding of transcript files, whose words become the text of their rows.

    Returns:
        For each row, the values to update it with: `text`, `audio`, `TRANSCRIPT_KEY` and `NOTES_KEY`.

    Raises:
        RowError: With the index of a row whose recording cannot be read.
    """
    updates: list[Row] = []
    for row_index, row in enumerate(rows):
        with attribute_errors_to_row(row_index):
            updates.append(_create_transcript_update(row, config, encoding))
    rows = [row | update for row, update in zip(rows, updates, strict=True)]
    inputs_to_decode = []
    for row_index, row in enumerate(rows):
        if not get_recordings(row):
            continue
        if uses_transcript(row, config, transcribe) or _requires_speech(config):
            inputs_to_decode.append((row_index, get_audio_input(row)))
        else:
            with attribute_errors_to_row(row_index):
                updates[row_index] |= _create_undecoded_update(row, config)

    for recordings in _decode_recordings(inputs_to_decode):
        waveforms = {
            row_index: waveform
            for row_index, waveform, _ in recordings
            if uses_transcript(rows[row_index], config, transcribe)
            or (transcribe is not False and not waveform.speech_ranges)
        }
        with remap_row_errors(list(waveforms)):
            texts = transcriber(list(waveforms.values())) if waveforms else []
        transcripts = dict(zip(waveforms, texts, strict=True))
        for row_index, waveform, track_info in recordings:
            row = rows[row_index]
            has_speech = bool(transcripts.get(row_index, waveform.speech_ranges))
            update = updates[row_index]
            transcript = None
            if uses_transcript(row, config, transcribe):
                transcript = transcripts[row_index]
                update[TRANSCRIPT_KEY] = transcript or ""
            if has_speech:
                update |= _create_speech_update(row, config, waveform, transcript)
                add_notes(update, get_recording_notes(row, config, track_info))
            else:
                update |= create_no_speech_update(row, config, track_info)
    return updates


def get_recordings(row: Row) -> dict[str, AudioInput]:
    """Return the row's audio and video values by key."""
    return {
        key: row[key] for key in RECORDING_KEYS if isinstance(row.get(key), str | os.PathLike | Waveform) and row[key]
    }


def get_transcript_path(row: Row, config: MMS2SConfig) -> MediaPath | None:
    """Return the row's WebVTT or SRT file. A modality that is named `transcript` takes precedence."""
    return None if "transcript" in config.modality_names else row.get("transcript") or None


def get_audio_input(row: Row) -> AudioInput:
    """Return the recording whose audio is used, which is `audio` if the row has both."""
    return next(iter(get_recordings(row).values()))


def uses_transcript(row: Row, config: MMS2SConfig, transcribe: bool | None) -> bool:
    """Return whether the row's text is to be the transcript of its recording.

    Unless `config.transcribe` is set, that is the default only if the model cannot read the recording itself.
    Otherwise the prediction would differ from that of the same row in training and evaluation.
    """
    recordings = get_recordings(row)
    if not recordings or not config.has_raw_modality("text") or _has_text(row):
        return False
    if transcribe is not None:
        return transcribe
    audio_input = get_audio_input(row)
    is_model_input = any(config.has_raw_modality(key) and value == audio_input for key, value in recordings.items())
    return config.transcribe or not is_model_input


def open_audio_input(value: AudioInput) -> AbstractContextManager[AudioInput]:
    """Return a context whose value replaces `value` in several calls, so that its file is opened once."""
    return nullcontext(value) if isinstance(value, Waveform) else open_container(value)


def get_track_info(value: AudioInput) -> TrackInfo:
    return TrackInfo(has_audio_track(value), describe_audio_tracks(value))


def get_recording_notes(row: Row, config: MMS2SConfig, track_info: TrackInfo | None = None) -> list[str]:
    """Return a note for each audio track or video of the row that is not used."""
    notes = list(track_info.notes) if track_info else []
    if len(set(map(str, get_recordings(row).values()))) > 1 and not config.has_raw_modality("video"):
        notes.append("The video was not used, as there is audio and this model reads no frames.")
    return notes


def create_no_speech_update(row: Row, config: MMS2SConfig, track_info: TrackInfo) -> Row:
    """Return the update for a row whose recording has no speech. A speech model is not given music or noise."""
    if track_info.has_audio:
        note = "No speech was heard in this recording."
    elif get_audio_input(row) == get_recordings(row).get("video"):
        note = "This video has no sound."
    else:
        note = "This file has no sound."
    update: Row = {NOTES_KEY: [note, *get_recording_notes(row, config, track_info)]}
    if _requires_speech(config):
        update["audio"] = None
    return update


def add_notes(update: Row, notes: list[str]) -> Row:
    """Set `NOTES_KEY` unless `notes` is empty, and return `update`."""
    if notes:
        update[NOTES_KEY] = notes
    return update


def _requires_speech(config: MMS2SConfig) -> bool:
    """Return whether the model reads audio and was trained on speech alone."""
    return config.transcribe and config.has_raw_modality("audio")


def _has_text(row: Row) -> bool:
    return row.get("text") is not None and bool(str(row["text"]).strip())


def _decode_recordings(inputs: Sequence[tuple[int, AudioInput]]) -> Iterator[list[_DecodedRecording]]:
    """Yield lists of recordings with their speech ranges, of about `MAX_BUFFERED_SECONDS` each."""

    def read_recording(value: AudioInput) -> tuple[Waveform, TrackInfo]:
        with open_audio_input(value) as audio_input:
            track_info = get_track_info(audio_input)
            return read_waveform(audio_input), track_info

    recordings = (
        _DecodedRecording(row_index, detect_voice_activity(waveform), track_info)
        for row_index, (waveform, track_info) in prefetch_values(read_recording, inputs)
    )
    yield from buffer_by_size(recordings, lambda recording: recording.waveform.duration, MAX_BUFFERED_SECONDS)


def _create_transcript_update(row: Row, config: MMS2SConfig, encoding: str | None) -> Row:
    """Return the update for a row whose transcript file is read as one text, after any text of its own."""
    path = get_transcript_path(row, config)
    if not path or not config.has_raw_modality("text"):
        return {}
    transcript = " ".join(cue.text for cue in read_transcript(path, encoding))
    if not transcript:
        return {NOTES_KEY: [EMPTY_TRANSCRIPT_NOTE]}
    return {"text": f"{row['text']}\n{transcript}" if _has_text(row) else transcript, TRANSCRIPT_KEY: transcript}


def _create_speech_update(row: Row, config: MMS2SConfig, waveform: Waveform, transcript: str | None) -> Row:
    update: Row = {"text": transcript} if transcript else {}
    is_retained = waveform.duration <= MAX_RETAINED_SECONDS
    if transcript and _requires_speech(config):
        # Cropping to the speech makes the prediction independent of the silence around it.
        if waveform.speech_ranges:
            waveform = waveform.crop(waveform.speech_ranges[0].start, waveform.speech_ranges[-1].end)
    elif not config.has_raw_modality("audio") or "audio" not in get_recordings(row):
        return update
    is_file = not isinstance(get_audio_input(row), Waveform)
    update["audio"] = str(waveform.source) if is_file and not is_retained else waveform
    return update


def _create_undecoded_update(row: Row, config: MMS2SConfig) -> Row:
    """Return the update for a row whose recording is passed to the model unchanged, or is not used."""
    if config.has_raw_modality("audio"):
        with open_audio_input(get_audio_input(row)) as audio_input:
            track_info = get_track_info(audio_input)
        if not track_info.has_audio:
            return create_no_speech_update(row, config, track_info)
        return add_notes({}, get_recording_notes(row, config, track_info))
    notes = get_recording_notes(row, config)
    if "audio" in get_recordings(row) or not config.has_raw_modality("video"):
        reason = "there is a text" if _has_text(row) else "transcribing is off"
        notes.insert(0, f"The sound was not used, as {reason} and this model does not listen.")
    return add_notes({}, notes)
