"""Predicts each utterance of a recording or a transcript as a row, and merges the results into one prediction."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from ..data.context import (
    CONVERSATION_MODALITIES,
    OWN_CONTEXT,
    SPEAKER,
    ContextRule,
    get_context_texts,
    get_context_windows,
)
from ..media.reading import attribute_errors_to_row
from ..media.recordings import get_duration
from ..media.subtitles import read_transcript
from ..model.configuration_mms2s import MMS2SConfig
from ..model.errors import remap_row_errors
from . import speech
from .aggregation import merge_predictions
from .rows import NOTES_KEY, Prediction, Row
from .utterances import DecodedRecording, ProgressCallback, Utterance

if TYPE_CHECKING:
    from ..media.transcription import Transcriber

type BatchFunction = Callable[[list[Row]], Iterable[Any]]
type Memoizer = Callable[[str, list[Row], BatchFunction], Iterable[Any]]

MIN_TIMELINE_SECONDS = 30
DEFAULT_CONTEXT_WINDOW = 3
UTTERANCE_FIELDS = ("labels", "families", "probabilities", "confidence", "words", "voice", "explanations", "embedding")


def supports_timelines(config: MMS2SConfig) -> bool:
    """Return whether the model reads raw text or raw audio."""
    return config.has_raw_modality("text") or config.has_raw_modality("audio")


def get_timeline_threshold(config: MMS2SConfig) -> float:
    """Return the seconds above which a recording gets a timeline by default.

    A model that was trained on long recordings reads similar ones whole, as in evaluation.
    """
    max_training_seconds = config.max_recording_seconds or 0
    return 2 * max_training_seconds if max_training_seconds > MIN_TIMELINE_SECONDS else MIN_TIMELINE_SECONDS


def needs_timeline(row: Row, config: MMS2SConfig, timeline: bool | None, transcribe: bool | None) -> bool:
    """Return whether to predict a timeline for `row`: by default, if it has a transcript or long audio that is used."""
    if timeline is not False and speech.get_transcript_path(row, config):
        return True
    if timeline is False or not speech.get_recordings(row):
        return False
    if not (timeline or config.has_raw_modality("audio") or speech.uses_transcript(row, config, transcribe)):
        return False
    try:
        return get_duration(speech.get_audio_input(row)) > (0 if timeline else get_timeline_threshold(config))
    except (ValueError, OSError):  # the error is raised again when the row is decoded
        return False


def predict_timeline(
    row: Row,
    config: MMS2SConfig,
    *,
    transcriber: "Transcriber",
    predict: Callable[[list[Row]], Iterable[Prediction]],
    transcribe: bool | None,
    split_channels: bool,
    top_k: int,
    progress: ProgressCallback | None = None,
    memoize: Memoizer | None = None,
    encoding: str | None = None,
) -> Prediction:
    """Predict each utterance of the row's recording or transcript, and the recording as a whole.

    Args:
        row: A row with a recording, a transcript file or both.
        config: The model's configuration.
        transcriber: Transcribes the utterances unless the row has a transcript or `transcribe` is False. Its
            `batch_size` and `device` are used throughout.
        predict: Runs the model on rows whose speech is already preprocessed.
        transcribe: The pipeline's option of that name.
        split_channels: Whether each of two channels is one speaker.
        top_k: The number of label sets in `top_sets`.
        progress: By default, a progress bar on standard error.
        memoize: Called as `memoize(step, rows, compute)` to reuse the results of an interrupted job.
        encoding: The character encoding of the transcript file.

    Returns:
        A prediction whose `timeline` lists the utterances in order of time.

    Raises:
        RowError: With the index 0, if a file cannot be read or the recording's channels cannot be split.
    """
    recordings = speech.get_recordings(row)
    transcript_path = speech.get_transcript_path(row, config)
    uses_transcriber = transcribe is not False and not transcript_path
    with ExitStack() as stack:
        progress = progress or stack.enter_context(_ProgressBar())
        with attribute_errors_to_row(0):
            recording = DecodedRecording(row, config, split_channels, stack) if recordings else None
            if recording and not transcript_path:
                utterances = recording.detect_utterances(progress, transcriber.device)
                if not utterances and uses_transcriber and not split_channels:
                    utterances = recording.get_fallback_utterances()
            else:
                utterances = _read_utterances(row, config, recording, progress, encoding)

        def run_step(step: str, descriptors: list[Row], compute: BatchFunction) -> Iterator[Any]:
            for index, batch in enumerate(batched(descriptors, transcriber.batch_size)):
                progress(step, index * transcriber.batch_size, len(descriptors))
                with remap_row_errors([0] * len(batch)):
                    if memoize and (recording is None or recording.source):
                        yield from memoize(step, list(batch), compute)
                    else:
                        yield from compute(list(batch))

        def create_descriptor(utterance: Utterance) -> Row:
            """Return a JSON-serializable row that identifies `utterance` and its files, for memoization."""
            return {key: str(value) for key, value in recordings.items()} | {"utterance": utterance}

        def transcribe_batch(descriptors: list[Row]) -> list[str | None]:
            assert recording
            return transcriber([recording.read_waveform(descriptor["utterance"]) for descriptor in descriptors])

        def predict_batch(descriptors: list[Row]) -> Iterable[Prediction]:
            if recording is None:
                return predict([item["inputs"] for item in descriptors])
            return predict([item["inputs"] | recording.get_media_inputs(item["utterance"]) for item in descriptors])

        if uses_transcriber:
            texts = list(run_step("Transcribing", list(map(create_descriptor, utterances)), transcribe_batch))
            utterances = [item._replace(text=text) for item, text in zip(utterances, texts, strict=True) if text]
        if not utterances:
            if recording and not transcript_path:
                update = speech.create_no_speech_update(row, config, recording.track_info)
            else:
                update = dict.fromkeys(recordings) | {NOTES_KEY: [speech.EMPTY_TRANSCRIPT_NOTE]}
            (prediction,) = predict([row | update])
            return prediction | {"timeline": []}

        reads_text = speech.uses_transcript(recordings, config, transcribe)
        inputs = _create_text_inputs(row, config, utterances, reads_text or bool(transcript_path))
        descriptors = [
            create_descriptor(utterance) | {"inputs": text_inputs}
            for utterance, text_inputs in zip(utterances, inputs, strict=True)
        ]
        predictions = list(run_step("Predicting", descriptors, predict_batch))

    (other_inputs_prediction,) = predict([row | dict.fromkeys(recordings)])
    merged = merge_predictions(predictions, utterances, other_inputs_prediction, config, top_k)
    if recording:
        notes = speech.get_recording_notes(row, config, None if split_channels else recording.track_info)
        if transcript_path:
            notes += _describe_unused_audio(recording, utterances)
        if notes:
            merged["notes"] = merged.get("notes", []) + notes
    if uses_transcriber or transcript_path:
        merged["transcript"] = " ".join(utterance.text or "" for utterance in utterances)
    start_time = recording.start_time if recording else 0.0
    merged["duration"] = round(recording.duration if recording else max(item.end for item in utterances), 3)
    merged["timeline"] = [
        utterance.get_position(start_time)
        | {"transcript": utterance.text or ""}
        | {field: prediction[field] for field in UTTERANCE_FIELDS if field in prediction}
        for utterance, prediction in zip(utterances, predictions, strict=True)
    ]
    return merged


def _read_utterances(
    row: Row, config: MMS2SConfig, recording: DecodedRecording | None, progress: ProgressCallback, encoding: str | None
) -> list[Utterance]:
    """Return the utterances of the row's transcript file."""
    path = speech.get_transcript_path(row, config)
    assert path
    if recording is None and not config.has_raw_modality("text"):
        raise ValueError(f"this model reads no text, so it needs the recording of {path} too. Give both files.")
    cues = read_transcript(path, encoding)
    utterances = [Utterance(cue.start, cue.end, None, speaker=cue.speaker, text=cue.text) for cue in cues]
    return recording.align_utterances(utterances, progress) if recording else utterances


def _describe_unused_audio(recording: DecodedRecording, utterances: Sequence[Utterance]) -> list[str]:
    """Return a note if some of a transcript's utterances were predicted without their audio."""
    if not recording.reads_audio:
        return ["The sound was not used, as there is a transcript and this model does not listen."]
    if not recording.track_info.has_audio:
        return ["The recording has no sound."]
    if utterances[-1].start >= recording.duration:
        return ["The transcript continues after the end of the recording, so its last utterances have no audio."]
    return []


class _ProgressBar:
    """A `ProgressCallback` that shows a bar on standard error once a step has taken two seconds."""

    def __init__(self) -> None:
        self.step: str | None = None
        self.bar: tqdm | None = None

    def __call__(self, step: str, completed: float, total: float) -> None:
        if self.bar is None or step != self.step:
            self.__exit__()
            self.step = step
            self.bar = tqdm(desc=step, total=total, unit="", leave=False, delay=2, mininterval=1)
        self.bar.update(min(completed, total) - self.bar.n)

    def __enter__(self) -> ProgressCallback:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self.bar is not None:
            self.bar.close()


def _create_text_inputs(row: Row, config: MMS2SConfig, utterances: Sequence[Utterance], reads_text: bool) -> list[Row]:
    """Return each utterance's id, text and conversation modalities, which are built as in training.

    The row's `speaker` is one name for the whole recording, or with split channels one name for each. It takes
    precedence over the names in a transcript.
    """
    transcripts = [utterance.text for utterance in utterances]
    columns: dict[str, Sequence[object]] = {"id": [row["id"]] * len(utterances)}
    if reads_text and config.has_raw_modality("text"):
        columns["text"] = transcripts

    speaker_names = [row[SPEAKER]] if isinstance(row.get(SPEAKER), str) else list(row.get(SPEAKER) or ())
    channel_keys = (1, 2) if len(speaker_names) == 2 else (None,)
    names_by_channel = dict(zip(channel_keys, speaker_names, strict=False))
    speaker_ids = [utterance.speaker or names_by_channel.get(None) for utterance in utterances]
    names = [
        names_by_channel.get(utterance.channel, utterance.speaker if isinstance(utterance.speaker, str) else None)
        for utterance in utterances
    ]
    for modality in config.modalities:
        if modality.kind != "context" or modality.name not in CONVERSATION_MODALITIES:
            continue
        if modality.name == SPEAKER:
            columns[SPEAKER] = names
            continue
        window = DEFAULT_CONTEXT_WINDOW
        if modality.columns:
            window = ContextRule.from_columns(modality.name, modality.columns).window
        if modality.is_in_context_window:
            columns[modality.name] = get_context_windows(transcripts, window, names)
            continue
        speakers = speaker_ids if modality.name == OWN_CONTEXT else None
        columns[modality.name] = get_context_texts(transcripts, window, speakers)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
