"""The encoder of texts, and of the neighboring texts that are a row's context."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForTextEncoding,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers.utils import cached_file

from .configuration_mms2s import EncoderConfig
from .cpu_kernels import is_plain_bert, run_packed_bert_layers
from .encoders import ENCODER_CLASSES, PretrainedEncoder
from .errors import RowError, check_choice
from .padding import MaskedTensor, is_eager_cpu_tensor
from .pretrained import get_model_dtype
from .segments import Segments

MAX_CHARACTERS = 100_000
DEFAULT_WINDOW_TOKENS = 512
EMOJI_CODE_POINTS = (range(0x2190, 0x2C00), range(0x1F000, 0x1FB00))  # the Unicode blocks of symbols and pictographs
# The architectures that apply position information only in a submodule `embeddings` or inside each layer.
SPLITTABLE_MODEL_TYPES = (
    "bert",
    "camembert",
    "deberta-v2",
    "distilbert",
    "modernbert",
    "mpnet",
    "roberta",
    "xlm-roberta",
)


class PassthroughEmbeddings(nn.Module):
    """The `embeddings` of a tuned part, whose `inputs_embeds` are the hidden states of the frozen part."""

    def forward(
        self, input_ids: None = None, inputs_embeds: Tensor | None = None, *args: object, **kwargs: object
    ) -> Tensor | None:
        return inputs_embeds


class TextEncoder(PretrainedEncoder):
    """Gives a step for each token, or one for the text with `pooling`. A long text is read in windows."""

    input_name = "input_ids"
    default_settings: ClassVar[dict[str, Any]] = {
        "model": "sentence-transformers/all-MiniLM-L6-v2",
        "pooling": "none",
        "max_length": None,
        "prefix": None,
        "name_emoji": None,
        "context_window": None,
    }
    # On a CPU, few enough tokens for the activations to stay in its cache.
    max_batch_length: ClassVar[dict[str, int]] = {"cpu": 1024, "accelerator": 131_072}
    cache_chunk_size = 1024

    def resolve_kind_settings(self) -> EncoderConfig:
        settings = self.settings
        check_choice("pooling", settings.pooling, ("none", "mean", "cls", "last"))
        if settings.context_window is not None:
            check_choice("context_window", settings.context_window, ("both", "past"))
            if not self.supports_context_windows:
                raise ValueError(
                    "context_window needs tuned_layers, pooling `none` or `mean`, and a tokenizer that ends each text "
                    "with a special token."
                )
        prefix = settings.prefix
        if prefix is None:
            is_e5 = re.search(r"(^|[-_])e5([-_]|$)", Path(settings.model).name)
            prefix = "query: " if is_e5 else ""  # the E5 models were trained with this prefix
        if not isinstance(prefix, str):
            raise ValueError(f"prefix must be a string; got {prefix!r}. Put it in quotation marks.")
        max_length = settings.max_length
        if max_length is None:
            max_length = min(self._read_training_length(), DEFAULT_WINDOW_TOKENS, self.max_positions)
        if type(max_length) is not int or not 8 <= max_length <= self.max_positions:
            raise ValueError(f"max_length must be a number from 8 to {self.max_positions}; got {max_length!r}.")
        # The first token of a causal model attends only to itself.
        pooling = "last" if settings.pooling == "cls" and self._is_causal() else settings.pooling
        return replace(settings, prefix=prefix, max_length=max_length, pooling=pooling)

    def get_default_layers(self) -> list[int]:
        """Return the layers at each third of the depth. Lower layers keep more lexical information than the last."""
        return sorted({math.ceil(self.depth * third / 3) for third in (1, 2, 3)})

    def _read_training_length(self) -> int:
        """Return the sequence length that a sentence-transformers model was trained for."""
        path = self._find_sentence_config()
        length = json.loads(Path(path).read_bytes()).get("max_seq_length") if path else None
        return length or DEFAULT_WINDOW_TOKENS

    @property
    def is_sentence_encoder(self) -> bool:
        """Whether this is a sentence-transformers model, whose tokens were trained to represent its whole input."""
        return self._find_sentence_config() is not None

    def _find_sentence_config(self) -> str | None:
        return cached_file(
            self.settings.model,
            "sentence_bert_config.json",
            revision=self.pretrained_arguments.get("revision"),
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub_arguments,
        )

    @property
    def max_positions(self) -> int:
        """The longest window that the model accepts."""
        positions = getattr(self.config, "max_position_embeddings", -1)  # XLNet has -1 for no limit
        return min(self.tokenizer.model_max_length, positions if positions > 0 else MAX_CHARACTERS)

    @torch.no_grad()
    def _is_causal(self) -> bool:
        model = self._load_truncated_model(self.top_layer)
        input_ids = torch.tensor([self.tokenizer("We won the game today!")["input_ids"]], device="cpu")
        with_suffix = self.run_model(model, [self.top_layer], input_ids=input_ids)
        without_suffix = self.run_model(model, [self.top_layer], input_ids=input_ids[:, :1])
        return torch.allclose(with_suffix[:, :1], without_suffix, rtol=1e-3, atol=1e-4)

    def load_config(self) -> PreTrainedConfig:
        config = super().load_config()
        config = getattr(config, "text_config", config)  # the text tower of models such as CLIP
        if not hasattr(config, "vocab_size") or hasattr(config, "num_mel_bins") or hasattr(config, "conv_stride"):
            raise ValueError(f"{self.settings.model} cannot encode text. Choose a model such as BERT or T5.")
        return config

    def load_model(self, config: PreTrainedConfig, dtype: torch.dtype, auto_class: type = AutoModel) -> nn.Module:
        if type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING:
            auto_class = AutoModelForTextEncoding  # it loads T5 without its decoder
        return super().load_model(config, dtype, auto_class)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer of the pretrained model."""
        return self.load_pretrained(AutoTokenizer)

    @cached_property
    def segment_length(self) -> int:
        return self.settings.max_length or min(DEFAULT_WINDOW_TOKENS, self.max_positions)

    @cached_property
    def is_splittable(self) -> bool:
        has_convolution = getattr(self.config, "conv_kernel_size", 0)  # some DeBERTa models, after their first layer
        return self.config.model_type in SPLITTABLE_MODEL_TYPES and not has_convolution

    @property
    def final_norm_name(self) -> str | None:
        return "final_norm" if self.config.model_type == "modernbert" else None

    @property
    def uses_packed_kernel(self) -> bool:
        return self.device.type == "cpu" and self._is_plain_bert and not self.has_causal_windows

    @property
    def supports_context_windows(self) -> bool:
        """Whether the encoder can learn to read a conversation, and its tokenizer marks the end of each turn."""
        has_token_states = self.settings.pooling in ("none", "mean")
        return bool(self.settings.tuned_layers and has_token_states and self.special_token_counts[1])

    @property
    def has_causal_windows(self) -> bool:
        """Whether a turn attends to no later turn. Other architectures get no later turn, in a pass for each row."""
        return self.settings.context_window == "past" and self._is_plain_bert

    @cached_property
    def _is_plain_bert(self) -> bool:
        return is_plain_bert(self.config)

    # Tokenization

    def compute_cache_key(self, value: str) -> bytes:
        return unicodedata.normalize("NFC", value.strip()).encode("utf-8", "replace")

    def normalize_text(self, text: str) -> str:
        """Return the text as the tokenizer receives it: stripped, in NFC, prefixed, and without lone surrogates."""
        text = self.compute_cache_key(text).decode()
        if self.settings.name_emoji and not text.isascii():
            text = text.translate(self.emoji_names).strip()
        return (self.settings.prefix or "") + text

    @cached_property
    def emoji_names(self) -> dict[int, str]:
        """By code point, the Unicode name of each emoji that the tokenizer does not know, between spaces."""
        symbols = [symbol for block in EMOJI_CODE_POINTS for symbol in map(chr, block) if unicodedata.name(symbol, "")]
        return {ord(symbol): f" {unicodedata.name(symbol).lower()} " for symbol in self._select_unknown(symbols)}

    def _select_unknown(self, characters: list[str]) -> list[str]:
        encodings = self._get_backend_tokenizer().encode_batch_fast(characters, add_special_tokens=False)
        unknown_id = self.tokenizer.unk_token_id
        return [char for char, encoding in zip(characters, encodings, strict=True) if unknown_id in encoding.ids]

    @cached_property
    def special_token_counts(self) -> tuple[int, int]:
        """The numbers of special tokens that the tokenizer adds before and after a text."""
        is_special = self.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return is_special.index(0), is_special[::-1].index(0)

    def _get_backend_tokenizer(self) -> Any:
        backend = self.tokenizer.backend_tokenizer
        if backend.truncation or backend.padding:  # from tokenizer.json, or from a call with these arguments
            backend.no_truncation()
            backend.no_padding()
        return backend

    def _split_into_windows[T](self, tokens: list[T]) -> list[list[T]]:
        """Split the tokens of one text into windows of `segment_length`, each with the text's special tokens."""
        if len(tokens) <= self.segment_length:
            return [tokens]
        start, suffix_length = self.special_token_counts
        stop = len(tokens) - suffix_length
        stride = self.segment_length - start - suffix_length
        return [
            tokens[:start] + tokens[offset : min(offset + stride, stop)] + tokens[stop:]
            for offset in range(start, stop, stride)
        ]

    def preprocess(self, values: Sequence[str]) -> Segments:
        for row_index, text in enumerate(values):
            if not isinstance(text, str):
                raise RowError(row_index, f"a text must be a string, not {type(text).__name__}.")
            if len(text) > MAX_CHARACTERS:
                message = f"the text has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}. Split it."
                raise RowError(row_index, message)
        encodings = self._get_backend_tokenizer().encode_batch_fast([self.normalize_text(text) for text in values])
        return [
            (row_index, np.array(window, np.int64))
            for row_index, encoding in enumerate(encodings)
            if len(encoding) > sum(self.special_token_counts) and values[row_index].strip()
            for window in self._split_into_windows(encoding.ids)
        ]

    def find_unknown_characters(self, texts: Sequence[str]) -> list[str]:
        """Return, for each text, the distinct characters that the tokenizer maps to its unknown token."""
        if self.tokenizer.unk_token in (None, self.tokenizer.eos_token):  # byte-level tokenizers represent everything
            return [""] * len(texts)
        characters = list(
            {character for text in texts if not text.isascii() for character in self.normalize_text(text)}
        )
        unknown = set(self._select_unknown(characters))
        return ["".join(dict.fromkeys(filter(unknown.__contains__, text))) if unknown else "" for text in texts]

    def get_step_names(self, value: str, step_count: int) -> list[str]:
        """Return each token's substring. Special tokens have the empty name."""
        if self.settings.pooling != "none":
            return [value] * step_count
        text = self.normalize_text(value)
        offsets = self._get_backend_tokenizer().encode(text).offsets
        return [text[start:end] for window in self._split_into_windows(offsets) for start, end in window]

    def group_tokens_by_word(self, text: str) -> tuple[list[str], np.ndarray]:
        """Return the words of a text, and each token's index into them. Special tokens are the word ""."""
        text = self.normalize_text(text)
        encoding = self._get_backend_tokenizer().encode(text)
        word_ids = [-1 if word_id is None else word_id for word_id in encoding.word_ids]
        offsets: dict[int, list[int]] = defaultdict(list)
        for word_id, token_offsets in zip(word_ids, encoding.offsets, strict=True):
            offsets[word_id] += token_offsets
        distinct_ids, word_indices = np.unique(np.concatenate(self._split_into_windows(word_ids)), return_inverse=True)
        words = [text[min(offsets[word_id]) : max(offsets[word_id])].strip() for word_id in distinct_ids.tolist()]
        return words, word_indices

    # Encoding

    def encode_tokens(self, input_ids: Tensor, mask: Tensor, tuned: nn.Module | None) -> MaskedTensor:
        """Return the [rows, length, size] states of padded token ids, and their mask, before `pool_rows`."""
        batcher = self._create_batcher(partial(self.encode_segments, tuned=tuned), is_raw=True)
        return batcher.map_rows(input_ids, mask, self.segment_length, self.size)

    def encode_segments(self, segments: Tensor, mask: Tensor, tuned: nn.Module | None) -> MaskedTensor:
        if tuned is None or not self.has_causal_windows:
            return super().encode_segments(segments, mask, tuned)
        if cast(PreTrainedConfig, tuned.config)._attn_implementation not in ("sdpa", "eager"):
            raise ValueError(
                "context_window='past' needs an attention mask. Use attn_implementation 'sdpa' or 'eager'."
            )
        inputs = {"input_ids": segments.long().masked_fill(~mask, self.tokenizer.pad_token_id or 0)}
        is_turn_end = (inputs["input_ids"] == self._turn_end_id).long()
        turn_ids = is_turn_end.cumsum(1) - is_turn_end
        is_attended = (turn_ids[:, :, None] >= turn_ids[:, None]) & _unmask_first_position(mask)[:, None]

        def run_part(model: nn.Module, layers: Sequence[int], **part_inputs: Tensor) -> Tensor:
            dtype = get_model_dtype(model)
            bias = torch.zeros_like(is_attended, dtype=dtype).masked_fill(~is_attended, torch.finfo(dtype).min)
            return self.run_model(model, layers, **part_inputs, attention_mask=bias[:, None])

        if self.has_frozen_part:
            with torch.no_grad(), torch.autocast(segments.device.type, enabled=False):
                states = run_part(self.frozen_model, self.frozen_layers, **inputs)
            inputs = {"inputs_embeds": states.to(get_model_dtype(tuned))}
        return run_part(tuned, self.settings.layers, **inputs).float(), mask

    @cached_property
    def _turn_end_id(self) -> int:
        return self.tokenizer("a")["input_ids"][-1]

    def compute_states(self, model: Any, segments: Tensor, mask: Tensor, layers: Sequence[int]) -> MaskedTensor:
        input_ids = segments.long().masked_fill(~mask, self.tokenizer.pad_token_id or 0)
        if self._can_pack_tokens(model, mask):
            embeddings = model.embeddings(input_ids=input_ids)
            return run_packed_bert_layers(list(model.encoder.layer), embeddings, mask, layers), mask
        attention_mask = self._create_attention_mask(model, mask)
        return self.run_model(model, layers, input_ids=input_ids, attention_mask=attention_mask), mask

    def _can_pack_tokens(self, model: Any, mask: Tensor) -> bool:
        """Return whether the CPU kernel applies. It has one attention implementation, and no gradient checkpointing."""
        if not (self._is_plain_bert and is_eager_cpu_tensor(mask) and model.config._attn_implementation == "sdpa"):
            return False
        return not any(layer.training and layer.gradient_checkpointing for layer in model.encoder.layer)

    def remove_embeddings(self, model: nn.Module) -> None:
        model.embeddings = PassthroughEmbeddings()

    def run_upper_layers(self, model: Any, states: Tensor, mask: Tensor) -> Tensor:
        states = states.to(get_model_dtype(model))
        if self._can_pack_tokens(model, mask):
            layers = list(model.encoder.layer)
            return run_packed_bert_layers(layers, states, mask, [len(layers)])
        states = states.where(mask[..., None], 0)
        return model(inputs_embeds=states, attention_mask=self._create_attention_mask(model, mask)).last_hidden_state

    def _create_attention_mask(self, model: Any, mask: Tensor) -> Tensor:
        """Return the model's `attention_mask`."""
        mask = _unmask_first_position(mask)
        if self._is_plain_bert and model.config._attn_implementation == "sdpa":
            return mask[:, None, None]  # given a 2-D mask, transformers waits for the device to inspect it
        return mask.long()

    def pool_segments(self, states: Tensor, mask: Tensor) -> MaskedTensor:
        if self.settings.pooling == "cls":
            return states[:, :1], mask[:, :1]
        if self.settings.pooling == "last":
            last_positions = (mask.sum(1) - 1).clamp_min(0)
            return states.gather(1, last_positions[:, None, None].expand(-1, 1, states.shape[2])), mask[:, :1]
        return states, mask


def _unmask_first_position(mask: Tensor) -> Tensor:
    """Let an empty text attend to its first position, which avoids NaN."""
    return mask | (torch.arange(mask.shape[1], device=mask.device) == 0)


ENCODER_CLASSES["text"] = lambda: TextEncoder
ENCODER_CLASSES["context"] = lambda: TextEncoder


@dataclass
class ContextIndex:
    """The context of some rows. Neighbors repeat from row to row, so each distinct text is listed once.

    Attributes:
        texts: The distinct texts.
        first_rows: For each text, the index of the first row that has it.
        text_indices: For each row, the indices of its neighbors in `texts`.
    """

    texts: list[str]
    first_rows: list[int]
    text_indices: list[list[int]]

    @classmethod
    def from_values(cls, values: Sequence[Any]) -> Self:
        """Index a list of texts for each row. A single text is one neighbor, and blank texts are omitted."""
        index_by_text: dict[str, int] = {}
        first_rows: list[int] = []
        text_indices = []
        for row_index, value in enumerate(values):
            neighbors = [value] if isinstance(value, str | None) else value
            if not all(isinstance(text, str | None) for text in neighbors):
                raise RowError(row_index, "context must be a list of texts.")
            texts = [text for text in neighbors if text and text.strip()]
            text_indices.append([index_by_text.setdefault(text, len(index_by_text)) for text in texts])
            first_rows += [row_index] * (len(index_by_text) - len(first_rows))
        return cls(list(index_by_text), first_rows, text_indices)
