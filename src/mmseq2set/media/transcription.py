"""Speech to text with Whisper, one utterance at a time, so that a recording may mix languages."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ..model.cpu_kernels import enable_cpu_kernels
from ..model.pretrained import (
    DIRECTORY_REVISION_PREFIX,
    explain_hub_errors,
    resolve_device,
    resolve_revision,
    suppress_transformers_logging,
)
from .reading import prefetch_values
from .recordings import AudioInput, Waveform, read_waveform
from .values import convert_media_value
from .voice_activity import detect_voice_activity
from .whisper import Hypothesis, Whisper

DEFAULT_MODEL = "openai/whisper-base"
DEFAULT_REVISION = "e37978b90ca9030d5170a5c07aadb050351a65bb"
WINDOW_SECONDS = 30
CPU_BATCH_SIZE = 16
ACCELERATOR_BATCH_SIZE = 64
MIN_AUDIBLE_AMPLITUDE = 1e-3


class _Window(NamedTuple):
    row_index: int
    samples: np.ndarray
    has_voice_activity: bool


class Transcriber:
    """Transcribes the speech in audio files, video files and waveforms. The model is loaded on first use.

    >>> Transcriber()(["talk.mp4#t=10,12", "mute.mp4"])
    ["Don't forget a jacket.", None]

    Args:
        model: The Hub id or directory of a Whisper model.
        device: By default, an accelerator if there is one.
        language: A language code or English name. By default, it is detected for each utterance.
        revision: The model's Hub revision. The default model is pinned to `DEFAULT_REVISION`.

    Raises:
        ValueError: If Whisper does not support `language`.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        device: torch.device | str | None = None,
        language: str | None = None,
        revision: str | None = None,
    ) -> None:
        self.name = str(model)
        self.device = resolve_device(device)
        self.language = get_language_code(language) if language else None
        self.batch_size = CPU_BATCH_SIZE if self.device.type == "cpu" else ACCELERATOR_BATCH_SIZE
        self._requested_revision = revision

    @cached_property
    def revision(self) -> str:
        """The model's commit hash, or a digest of its directory."""
        if self.name == DEFAULT_MODEL and self._requested_revision is None:
            return DEFAULT_REVISION
        return resolve_revision(self.name, self._requested_revision)

    def __call__(self, values: Sequence[AudioInput | None]) -> list[str | None]:
        """Transcribe each value.

        Returns:
            A transcript for each value, or None where it is None or has no audio track or no speech.

        Raises:
            RowError: With the index of a file that cannot be read.
        """
        indexed_values = ((row_index, value) for row_index, value in enumerate(values) if value is not None)
        phrases: list[list[str]] = [[] for _ in values]
        for batch in self._batch_windows(prefetch_values(_read_value, indexed_values)):
            for window, hypothesis in zip(batch, self._transcribe_batch(batch), strict=True):
                if _contains_speech(hypothesis, window.has_voice_activity):
                    phrases[window.row_index].append(hypothesis.text)
        return [" ".join(texts) or None for texts in phrases]

    def _batch_windows(self, waveforms: Iterable[tuple[int, Waveform]]) -> Iterator[list[_Window]]:
        """Yield batches in which the division of a recording does not depend on the other recordings."""
        batch: list[_Window] = []
        for row_index, waveform in waveforms:
            for windows in batched(_split_windows(row_index, waveform), CPU_BATCH_SIZE):
                if len(batch) + len(windows) > self.batch_size:
                    yield batch
                    batch = []
                batch.extend(windows)
        if batch:
            yield batch

    def _transcribe_batch(self, windows: Sequence[_Window]) -> list[Hypothesis]:
        whisper = load_whisper(self.name, self.revision, self.device)
        with torch.autocast(self.device.type, enabled=False):
            samples = [window.samples for window in windows]
            return whisper.transcribe_windows(samples, [window.row_index for window in windows], self.language)


@lru_cache(1)
def load_whisper(name: str, revision: str, device: torch.device) -> Whisper:
    """Load a Whisper model for inference.

    Raises:
        ValueError: If `name` is another kind of model.
    """
    options: dict[str, Any] = {} if revision.startswith(DIRECTORY_REVISION_PREFIX) else {"revision": revision}
    with suppress_transformers_logging(), explain_hub_errors(name):
        if AutoConfig.from_pretrained(name, trust_remote_code=False, **options).model_type != "whisper":
            raise ValueError(f"{name} is not a Whisper model. Choose one such as {DEFAULT_MODEL}.")
        model: Any = WhisperForConditionalGeneration.from_pretrained(
            name, dtype=torch.float32, use_kernels=False, **options
        )
        processor = WhisperProcessor.from_pretrained(name, **options)
    for module in (model.get_encoder(), model.get_output_embeddings()):
        enable_cpu_kernels(module, int8=True)
    enable_cpu_kernels(model)  # int8 in the decoder would amplify the rounding differences between batches
    return Whisper(model.to(device).eval(), processor)


def get_language_code(language: str) -> str:
    """Return Whisper's code for a language written as `de`, `de-AT` or `German`.

    Raises:
        ValueError: If Whisper does not support `language`.
    """
    name = str(language).strip().lower().replace("_", "-").partition("-")[0]
    code = TO_LANGUAGE_CODE.get(name, name)
    if code not in LANGUAGES:
        raise ValueError(f"Whisper has no language {language!r}. Give a code such as de, or a name such as German.")
    return code


def _split_windows(row_index: int, waveform: Waveform) -> list[_Window]:
    """Return a window for each utterance. Short audio without any is one window, since detection can miss speech."""
    speech_ranges = detect_voice_activity(waveform).speech_ranges
    if speech_ranges:
        # A view would keep the whole recording in memory.
        return [_Window(row_index, waveform.crop(*time_range).samples.copy(), True) for time_range in speech_ranges]
    if waveform.duration <= WINDOW_SECONDS and np.abs(waveform.samples).max(initial=0) > MIN_AUDIBLE_AMPLITUDE:
        return [_Window(row_index, waveform.samples, False)]
    return []


def _contains_speech(hypothesis: Hypothesis, has_voice_activity: bool) -> bool:
    if hypothesis.is_silence or not any(character.isalnum() for character in hypothesis.text):
        return False
    # Whisper hallucinates words for noise and music, so only a confident result overrules voice activity detection.
    return has_voice_activity or hypothesis.is_confident


def _read_value(value: object) -> Waveform:
    """Decode a path, or audio in any form of `media.values`. An empty value has no samples."""
    return read_waveform(convert_media_value(value, "audio") or Waveform(np.zeros(0, np.float32)))
