"""Finds the utterances in audio with Silero VAD."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from .recordings import SAMPLING_RATE, TimeRange, Waveform, stream_audio

FRAME_SAMPLES = 512  # the network outputs one probability for each frame
CONTEXT_SAMPLES = 64  # it also reads this many samples before the frame
FRAME_SECONDS = FRAME_SAMPLES / SAMPLING_RATE
BATCH_FRAMES = 128
DELAY_FRAMES = 2  # the probabilities lag the audio by this much

MAX_UTTERANCE_SECONDS = 20
MIN_PAUSE_MS = 400
MIN_SPEECH_MS = 150
PADDING_MS = 200

# The onset threshold is low, so that soft speech is detected in full. Music reaches it too, so an utterance also needs
# `MIN_CONFIDENT_FRAMES` frames above `CONFIDENT_THRESHOLD`.
ONSET_THRESHOLD = 0.3
CONFIDENT_THRESHOLD = 0.8
MIN_CONFIDENT_FRAMES = 3

# The network misses very quiet speech, so its input is amplified to this peak amplitude.
TARGET_PEAK = 0.1
MAX_GAIN = 30
PEAK_DECAY = 0.9  # for each block


class VoiceActivityDetector:
    """Streaming voice activity detection on one channel. It keeps two numbers for each frame, and no samples.

    >>> detector = VoiceActivityDetector()
    >>> for block in stream_audio("call.wav"):
    ...     detector.process_block(block[:, 0])
    >>> detector.get_utterances()[0]
    TimeRange(start=0.736, end=4.256)

    Attributes:
        loudness: The root mean square of each frame.
    """

    def __init__(self) -> None:
        self.loudness: list[float] = []
        self._probabilities: list[float] = []
        self._remainder = np.zeros(0, np.float32)
        self._pending_frames: list[np.ndarray] = []
        self._context = np.zeros(CONTEXT_SAMPLES, np.float32)
        self._lstm_state: tuple[Tensor, Tensor] | None = None
        self._peak = 0.0

    def process_block(self, samples: np.ndarray) -> None:
        """Process the next block of about half a second at `SAMPLING_RATE`."""
        self._peak = max(PEAK_DECAY * self._peak, float(np.abs(samples).max(initial=0)), TARGET_PEAK / MAX_GAIN)
        buffer = np.concatenate([self._remainder, samples])
        framed_length = len(buffer) // FRAME_SAMPLES * FRAME_SAMPLES
        frames = buffer[:framed_length].reshape(-1, FRAME_SAMPLES)
        self._remainder = buffer[framed_length:]
        self.loudness.extend(frames.std(1).tolist())
        self._pending_frames.extend(frames * max(1, TARGET_PEAK / self._peak))
        if len(self._pending_frames) >= BATCH_FRAMES:
            self._run_network()

    def get_probabilities(self) -> list[float]:
        """Return the speech probability of each frame."""
        if self._pending_frames:
            self._run_network()
        return self._probabilities

    def get_utterances(self) -> list[TimeRange]:
        """Return the padded speech ranges in seconds. One over `MAX_UTTERANCE_SECONDS` is split at a pause."""
        probabilities = self.get_probabilities()
        timestamps = _import_silero().get_speech_timestamps_from_probs(
            probabilities,
            threshold=ONSET_THRESHOLD,
            min_speech_duration_ms=MIN_SPEECH_MS,
            max_speech_duration_s=MAX_UTTERANCE_SECONDS,
            min_silence_duration_ms=MIN_PAUSE_MS,
            speech_pad_ms=PADDING_MS,
        )
        utterances = []
        for timestamp in timestamps:
            start_frame = max(0, round(timestamp["start"] / FRAME_SAMPLES) - DELAY_FRAMES)
            end_frame = round(timestamp["end"] / FRAME_SAMPLES)
            if end_frame < len(probabilities):
                end_frame -= DELAY_FRAMES
            confident_count = sum(value > CONFIDENT_THRESHOLD for value in probabilities[start_frame:end_frame])
            if confident_count >= MIN_CONFIDENT_FRAMES:
                utterances.append(TimeRange(round(start_frame * FRAME_SECONDS, 3), round(end_frame * FRAME_SECONDS, 3)))
        return utterances

    def get_loudness(self, time_range: TimeRange) -> np.ndarray:
        """Return the root mean square of each frame in `time_range`."""
        return np.array(self.loudness[round(time_range.start / FRAME_SECONDS) : round(time_range.end / FRAME_SECONDS)])

    @torch.no_grad()
    def _run_network(self) -> None:
        """Run Silero's network on all pending frames at once. Its package requires TorchScript or ONNX for that."""
        weights, lstm = _load_network()
        samples = torch.from_numpy(np.concatenate([self._context, *self._pending_frames]))
        self._context = self._pending_frames[-1][-CONTEXT_SAMPLES:]
        self._pending_frames = []
        with torch.autocast("cpu", enabled=False):
            frames = samples.unfold(0, CONTEXT_SAMPLES + FRAME_SAMPLES, FRAME_SAMPLES)
            stft_windows = F.pad(frames, (0, CONTEXT_SAMPLES), "reflect").unfold(1, 256, 128)
            spectrum = F.linear(stft_windows.contiguous(), weights["stft_conv.weight"][:, 0]).mT
            hidden_states = torch.hypot(*spectrum.chunk(2, 1))  # [frames, frequencies, windows]
            for layer, stride in enumerate((1, 2, 2, 1), 1):
                weight = weights[f"conv{layer}.weight"]
                hidden_states = F.conv1d(hidden_states, weight, weights[f"conv{layer}.bias"], stride, 1).relu()
            hidden_states, self._lstm_state = lstm(hidden_states[..., 0], self._lstm_state)
            logits = hidden_states.relu() @ weights["final_conv.weight"].flatten() + weights["final_conv.bias"]
        self._probabilities.extend(logits.sigmoid().tolist())


def detect_voice_activity(waveform: Waveform) -> Waveform:
    """Return `waveform` with its `speech_ranges`. Detection is skipped if it already has them."""
    if waveform.speech_ranges is not None:
        return waveform
    detector = VoiceActivityDetector()
    for block in stream_audio(waveform):
        detector.process_block(block[:, 0])
    return replace(waveform, speech_ranges=tuple(detector.get_utterances()))


@cache
def _import_silero() -> ModuleType:
    thread_count = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(thread_count)  # the import sets it to 1 for the whole process
    return silero_vad


@cache
def _load_network() -> tuple[dict[str, Tensor], nn.LSTM]:
    with torch.inference_mode(False):
        weights = load_file(Path(_import_silero().__path__[0]) / "data" / "silero_vad_16k.safetensors")
        lstm = nn.LSTM(128, 128, device="meta")
        state_dict = {name: weights[f"lstm_cell.{name.removesuffix('_l0')}"] for name in lstm.state_dict()}
        lstm.load_state_dict(state_dict, assign=True)
    return weights, lstm
