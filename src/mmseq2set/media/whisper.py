"""Batched Whisper inference whose cost is proportional to the duration of the speech.

Whisper was trained on windows padded with silence to 30 seconds, and makes more errors without that padding. So
`SILENCE_FRAMES` evenly spaced frames represent all of it, and an attention bias weights each of them by the number of
frames that it represents.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration, WhisperProcessor

from .audio_encoder import VariableLengthWhisperEncoder

MARGIN_FRAMES = 25  # the minimum of real silence after the speech; a frame is 20 ms
SILENCE_FRAMES = 96
MAX_CPU_PADDING_RATIO = 1.1  # of the longest to the shortest window in an encoder batch

# The token limit exceeds any real speech rate, even in a script that takes three tokens for a letter.
MAX_TOKENS_PER_FRAME = 0.6
MIN_TOKEN_LIMIT = 24

# The defaults of OpenAI's `whisper.transcribe`.
NO_SPEECH_THRESHOLD = 0.6
LOG_PROBABILITY_THRESHOLD = -1.0
COMPRESSION_RATIO_THRESHOLD = 2.4
FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


class EncodedWindow(NamedTuple):
    hidden_states: Tensor  # [positions, hidden_size]
    attention_bias: Tensor  # [positions], the log of the number of frames that each position represents
    speech_frame_count: int


@dataclass(frozen=True)
class Hypothesis:
    """One decoding of one window."""

    token_ids: list[int]
    text: str
    language_id: int | None
    mean_log_probability: float
    no_speech_probability: float

    @property
    def compression_ratio(self) -> float:
        content = self.text.encode()
        return len(content) / len(zlib.compress(content))

    @property
    def is_silence(self) -> bool:
        is_improbable = self.mean_log_probability < LOG_PROBABILITY_THRESHOLD
        return is_improbable and self.no_speech_probability > NO_SPEECH_THRESHOLD

    @property
    def is_confident(self) -> bool:
        is_probable = self.mean_log_probability >= LOG_PROBABILITY_THRESHOLD
        return is_probable and self.no_speech_probability <= NO_SPEECH_THRESHOLD

    @property
    def is_repetition_loop(self) -> bool:
        return self.compression_ratio > COMPRESSION_RATIO_THRESHOLD and not self.is_silence


class Whisper:
    """Transcribes windows of at most 30 seconds. A window's result does not depend on other recordings in the batch."""

    def __init__(self, model: WhisperForConditionalGeneration, processor: WhisperProcessor) -> None:
        self.model: Any = model
        self.processor: Any = processor
        self.generation_config: Any = self.model.generation_config
        self.encoder = VariableLengthWhisperEncoder(self.model.get_encoder())
        self.samples_per_frame = 2 * self.processor.feature_extractor.hop_length

    @torch.no_grad()
    def transcribe_windows(
        self, windows: Sequence[np.ndarray], recording_ids: Sequence[int], language: str | None = None
    ) -> list[Hypothesis]:
        """Decode greedily, then sample at increasing temperatures wherever the result is a repetition loop.

        Args:
            windows: Samples at 16 kHz.
            recording_ids: The recording of each window. Language detection uses its other windows as a prior.
            language: A Whisper language code. By default, it is detected for each window.

        Raises:
            ValueError: If the model does not support `language`.
        """
        encoded_windows = self.encode_windows(windows)
        hypotheses = self.decode_windows(encoded_windows, recording_ids, language)
        for temperature in FALLBACK_TEMPERATURES:
            indices = [index for index, hypothesis in enumerate(hypotheses) if hypothesis.is_repetition_loop]
            if not indices:
                break
            state = _DecoderState(self.model, [encoded_windows[index] for index in indices])
            no_speech_probabilities, _ = self._decode_start_token(state)
            language_ids = [hypotheses[index].language_id for index in indices]
            candidates = self._generate_hypotheses(state, language_ids, no_speech_probabilities, temperature)
            for index, candidate in zip(indices, candidates, strict=True):
                if candidate.compression_ratio < hypotheses[index].compression_ratio:
                    hypotheses[index] = candidate
        return hypotheses

    def encode_windows(self, windows: Sequence[np.ndarray]) -> list[EncodedWindow]:
        """Run the encoder on batches of windows of similar length."""
        encoded_windows: dict[int, EncodedWindow] = {}
        for indices in self._batch_by_length(windows):
            encoded_windows.update(zip(indices, self._encode_batch([windows[index] for index in indices]), strict=True))
        return [encoded_windows[index] for index in range(len(windows))]

    def decode_windows(
        self, windows: Sequence[EncodedWindow], recording_ids: Sequence[int], language: str | None
    ) -> list[Hypothesis]:
        """Decode greedily. The arguments are those of `transcribe_windows`."""
        state = _DecoderState(self.model, windows)
        no_speech_probabilities, logits = self._decode_start_token(state)
        language_ids: Sequence[int | None]
        if not getattr(self.generation_config, "is_multilingual", False):
            language_ids = [None] * len(windows)
        elif not language:
            language_ids = self._detect_languages(logits, windows, recording_ids)
        elif f"<|{language}|>" in self.generation_config.lang_to_id:
            language_ids = [self.generation_config.lang_to_id[f"<|{language}|>"]] * len(windows)
        else:
            raise ValueError(f"This Whisper model does not support the language {language!r}. Choose a later one.")
        return self._generate_hypotheses(state, language_ids, no_speech_probabilities, temperature=0)

    def _count_speech_frames(self, window: np.ndarray) -> int:
        """Return the number of leading frames that are encoded individually, including the margin."""
        frame_count = (len(window) // self.samples_per_frame // MARGIN_FRAMES + 2) * MARGIN_FRAMES
        max_frames: int = self.model.config.max_source_positions
        return frame_count if frame_count + SILENCE_FRAMES < max_frames else max_frames

    def _batch_by_length(self, windows: Sequence[np.ndarray]) -> Iterator[list[int]]:
        max_ratio = MAX_CPU_PADDING_RATIO if self.model.device.type == "cpu" else math.inf
        lengths = [self._count_speech_frames(window) + SILENCE_FRAMES for window in windows]
        batch: list[int] = []
        for index in sorted(range(len(windows)), key=lengths.__getitem__):
            if batch and lengths[index] > max_ratio * lengths[batch[0]]:
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _encode_batch(self, windows: Sequence[np.ndarray]) -> list[EncodedWindow]:
        device = self.model.device
        max_frames = self.model.config.max_source_positions
        frame_counts = [self._count_speech_frames(window) for window in windows]
        positions, biases = zip(*(_select_positions(count, max_frames) for count in frame_counts), strict=True)
        position_ids = pad_sequence(list(positions), batch_first=True).to(device)
        attention_bias = pad_sequence(list(biases), batch_first=True, padding_value=-math.inf).to(device)

        # The convolutions give every silent frame except the last the same state, so three silent frames suffice.
        input_frames = min(max(frame_counts) + 3, max_frames)
        frame_indices = position_ids
        if input_frames < max_frames:
            frame_indices = position_ids.clamp_max(input_frames - 3).where(position_ids < max_frames - 1, -1)
        extractor = self.processor.feature_extractor
        inputs = extractor(
            list(windows),
            sampling_rate=extractor.sampling_rate,
            max_length=input_frames * self.samples_per_frame,
            return_tensors="pt",
        )
        hidden_states = self.encoder.embed_features(inputs["input_features"].to(device))
        hidden_states = hidden_states[torch.arange(len(windows), device=device)[:, None], frame_indices]
        hidden_states = hidden_states + self.model.get_encoder().embed_positions.weight[position_ids]
        hidden_states = self.encoder.run_layers(hidden_states, bias=attention_bias[:, None, None])
        return [
            EncodedWindow(hidden_states[index, : len(bias)], attention_bias[index, : len(bias)], frame_count)
            for index, (bias, frame_count) in enumerate(zip(biases, frame_counts, strict=True))
        ]

    def _decode_start_token(self, state: "_DecoderState") -> tuple[list[float], Tensor]:
        """Return each window's no-speech probability, and the logits that also predict its language."""
        hidden_states = state.decode_tokens([self.generation_config.decoder_start_token_id])
        logits = self.model.get_output_embeddings()(hidden_states)
        no_speech_token_id = self.generation_config.no_timestamps_token_id - 1
        return logits.softmax(-1)[:, no_speech_token_id].tolist(), logits

    def _detect_languages(
        self, logits: Tensor, windows: Sequence[EncodedWindow], recording_ids: Sequence[int]
    ) -> list[int]:
        """Return each window's language token. The recording's mean resolves windows that are too short to tell."""
        token_ids = list(self.generation_config.lang_to_id.values())
        probabilities = logits[:, token_ids].softmax(-1).cpu().numpy()
        is_same_recording = np.equal.outer(recording_ids, recording_ids)
        priors = (is_same_recording * [window.speech_frame_count for window in windows]) @ probabilities
        return [token_ids[index] for index in (probabilities * priors).argmax(1)]

    def _generate_hypotheses(
        self,
        state: "_DecoderState",
        language_ids: Sequence[int | None],
        no_speech_probabilities: Sequence[float],
        temperature: float,
    ) -> list[Hypothesis]:
        config = self.generation_config
        if language_ids[0] is not None:
            state.decode_tokens(language_ids)
            state.decode_tokens([config.task_to_id["transcribe"]])
        max_tokens = self.model.config.max_target_positions - state.position - 1
        token_limits = [
            min(max_tokens, MIN_TOKEN_LIMIT + int(MAX_TOKENS_PER_FRAME * window.speech_frame_count))
            for window in state.windows
        ]
        vocabulary_size = config.no_timestamps_token_id  # the later tokens are timestamps
        suppression_bias = torch.zeros(2, vocabulary_size)  # for the first token, and for the others
        suppression_bias[:, config.suppress_tokens or []] = -math.inf
        suppression_bias[0, config.begin_suppress_tokens or []] = -math.inf
        suppression_bias = suppression_bias.to(self.model.device)
        generator = torch.Generator().manual_seed(round(100 * temperature))

        sequences: list[list[int]] = [[] for _ in state.windows]
        log_probability_sums = [0.0 for _ in state.windows]
        token_ids = [config.no_timestamps_token_id]
        for step in range(max_tokens):
            logits = self.model.get_output_embeddings()(state.decode_tokens(token_ids))[:, :vocabulary_size]
            log_probabilities = (logits + suppression_bias[min(step, 1)]).log_softmax(-1)
            token_ids, token_log_probabilities = _select_tokens(log_probabilities, temperature, generator)
            unfinished_rows = []
            for row, index in enumerate(state.active_indices):
                log_probability_sums[index] += token_log_probabilities[row]
                if token_ids[row] != config.eos_token_id:
                    sequences[index].append(token_ids[row])
                    if len(sequences[index]) < token_limits[index]:
                        unfinished_rows.append(row)
            if not unfinished_rows:
                break
            if len(unfinished_rows) < len(token_ids):
                state.select_rows(unfinished_rows)
                token_ids = [token_ids[row] for row in unfinished_rows]

        return [
            Hypothesis(
                token_ids=sequence,
                text=self.processor.tokenizer.decode(
                    sequence, skip_special_tokens=True, clean_up_tokenization_spaces=False
                ).strip(),
                language_id=language_ids[index],
                mean_log_probability=log_probability_sums[index] / (len(sequence) + 1),
                no_speech_probability=no_speech_probabilities[index],
            )
            for index, sequence in enumerate(sequences)
        ]


class _DecoderState:
    """The decoder's key-value cache for a batch of windows, from which finished windows are removed."""

    def __init__(self, model: WhisperForConditionalGeneration, windows: Sequence[EncodedWindow]) -> None:
        self.decoder: Any = model.get_decoder()
        self.windows = windows
        self.active_indices = list(range(len(windows)))
        self.position = 0
        self.cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self.encoder_states = pad_sequence([window.hidden_states for window in windows], batch_first=True)
        biases = [window.attention_bias for window in windows]
        self.attention_bias = pad_sequence(biases, batch_first=True, padding_value=-math.inf)[:, None, None]

    def decode_tokens(self, token_ids: Sequence[int | None]) -> Tensor:
        """Append one token for each active window, or the same for all. Return `[windows, hidden_size]` states."""
        embeddings = self.decoder.embed_tokens(torch.tensor(token_ids, device=self.encoder_states.device))
        embeddings = embeddings + self.decoder.embed_positions.weight[self.position]
        hidden_states = embeddings.expand(len(self.active_indices), -1)[:, None]
        self.position += 1
        for layer in self.decoder.layers:
            # The arguments are positional, because the cache's keyword differs between transformers versions.
            hidden_states = layer(hidden_states, None, self.encoder_states, self.attention_bias, self.cache)
        return self.decoder.layer_norm(hidden_states[:, 0])

    def select_rows(self, rows: list[int]) -> None:
        indices = torch.tensor(rows, device=self.encoder_states.device)
        self.cache.batch_select_indices(indices)
        self.encoder_states = self.encoder_states[indices]
        self.attention_bias = self.attention_bias[indices]
        self.active_indices = [self.active_indices[row] for row in rows]


def _select_positions(speech_frame_count: int, max_frames: int) -> tuple[Tensor, Tensor]:
    """Return the positions to encode for one window, and the attention bias of each."""
    positions = torch.arange(speech_frame_count)
    if speech_frame_count == max_frames:
        return positions, torch.zeros(max_frames)
    silent_positions = torch.linspace(speech_frame_count, max_frames - 1, SILENCE_FRAMES).round().long()
    positions = torch.cat([positions, silent_positions])
    return positions, (positions >= speech_frame_count) * math.log((max_frames - speech_frame_count) / SILENCE_FRAMES)


def _select_tokens(
    log_probabilities: Tensor, temperature: float, generator: torch.Generator
) -> tuple[list[int], list[float]]:
    """Return the next token of each row and its log probability."""
    scores = log_probabilities
    if temperature:
        # Gumbel-max sampling with the same noise for every row makes a row's token independent of its batch.
        gumbel_noise = -torch.empty(scores.shape[1]).exponential_(generator=generator).log()
        scores = scores / temperature + gumbel_noise.to(scores.device)
    token_ids = scores.argmax(1)
    return token_ids.tolist(), log_probabilities.gather(1, token_ids[:, None])[:, 0].tolist()
