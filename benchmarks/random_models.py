"""Models with the configs of real ones and random weights, and generated texts, for benchmarks without downloads."""

import string
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

import mmseq2set
from mmseq2set.model.configuration_mms2s import EncoderConfig
from mmseq2set.model.encoders import resolve_modality

WORD_COUNT = 20_000
MEAN_TEXT_WORDS = 15  # about the number of tokens in a GoEmotions comment
MAX_TEXT_WORDS = 60
WHISPER_WORD_TOKENS = 50_257
WHISPER_TIMESTAMP_TOKENS = 1501
WHISPER_PROMPT_LENGTH = 4  # the start, language, task and no-timestamps tokens

ROBERTA_BASE = {"vocab_size": 50_265, "max_position_embeddings": 514, "type_vocab_size": 1, "pad_token_id": 0}
MULTILINGUAL_MINILM = {"vocab_size": 250_037, "hidden_size": 384, "intermediate_size": 1536}
WHISPER_SIZES = {"base": (512, 6, 8), "small": (768, 12, 12), "tiny": (16, 8, 2)}  # width, layers, attention heads
TINY_BERT = {"vocab_size": WORD_COUNT + 5, "hidden_size": 24, "intermediate_size": 24}


def generate_words(count):
    """Return distinct strings of four lowercase letters."""
    codes = np.random.default_rng(0).permutation(26**4)[:count].tolist()
    return ["".join(string.ascii_lowercase[code // 26**digit % 26] for digit in range(4)) for code in codes]


def generate_texts(count, seed=0):
    """Return texts of random words, each of which is one token. Their lengths have a gamma distribution."""
    rng = np.random.default_rng(seed)
    words = np.array(generate_words(WORD_COUNT))
    lengths = rng.gamma(4, MEAN_TEXT_WORDS / 4, count).round().clip(1, MAX_TEXT_WORDS).astype(int)
    return [" ".join(rng.choice(words, length)) for length in lengths]


def save_text_encoder(directory, config):
    """Save a randomly initialized model of `config`, with a tokenizer for `generate_texts`."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *generate_words(WORD_COUNT)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=512).save_pretrained(directory)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    return str(directory)


def save_roberta(directory, is_tiny):
    """Save a model with the config of roberta-base."""
    return save_text_encoder(directory, transformers.RobertaConfig(**ROBERTA_BASE | (TINY_BERT if is_tiny else {})))


def save_whisper(directory, size, transcript_length):
    """Save a Whisper model that transcribes any window as the same `transcript_length` tokens.

    Each decoder position embedding is a large multiple of the embedding of the token to emit there. Decoding then does
    all its usual arithmetic and ends after a known number of steps, which random weights alone would not.
    """
    words = [f"\u0120{word}" for word in generate_words(WHISPER_WORD_TOKENS)]
    languages = [f"<|{code}|>" for code in LANGUAGES][:99]
    tasks = ["translate", "transcribe", "startoflm", "startofprev", "nocaptions", "notimestamps"]
    special_tokens = ["<|endoftext|>", "<|startoftranscript|>", *languages, *(f"<|{task}|>" for task in tasks)]
    token_ids = {token: index for index, token in enumerate(words + special_tokens)}
    end_id = token_ids["<|endoftext|>"]
    boundary_ids = {
        "bos_token_id": end_id,
        "eos_token_id": end_id,
        "pad_token_id": end_id,
        "decoder_start_token_id": token_ids["<|startoftranscript|>"],
    }
    width, layer_count, head_count = WHISPER_SIZES[size]
    config = transformers.WhisperConfig(
        vocab_size=len(token_ids) + WHISPER_TIMESTAMP_TOKENS,
        d_model=width,
        **{f"{part}_layers": layer_count for part in ("encoder", "decoder")},
        **{f"{part}_attention_heads": head_count for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 4 * width for part in ("encoder", "decoder")},
        **boundary_ids,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    decoder = model.get_decoder()
    script = [token_ids["<|en|>"]] * (WHISPER_PROMPT_LENGTH - 1) + list(range(transcript_length))
    script += [end_id] * (config.max_target_positions - len(script))
    with torch.no_grad():
        embeddings = decoder.embed_tokens.weight.normal_()
        embeddings -= embeddings.mean(1, keepdim=True)
        embeddings /= embeddings.std(1, keepdim=True)
        decoder.embed_positions.weight.copy_(100 * embeddings[script])
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={language: token_ids[language] for language in languages},
        task_to_id={task: token_ids[f"<|{task}|>"] for task in ("translate", "transcribe")},
        no_timestamps_token_id=token_ids["<|notimestamps|>"],
        max_length=config.max_target_positions,
        **boundary_ids,
    )
    model.save_pretrained(directory)
    tokenizer = transformers.WhisperTokenizer(vocab=token_ids, merges=[], pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"additional_special_tokens": special_tokens})
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(directory)
    return str(directory)


def create_starter(directory, is_tiny):
    """Return the starter with random encoders of its encoders' configs. Unless `is_tiny`, its own weights are real."""
    directory = Path(directory)
    text_config = transformers.BertConfig(**MULTILINGUAL_MINILM | (TINY_BERT if is_tiny else {}))
    encoder_directories = {
        "text": save_text_encoder(directory / "text", text_config),
        "audio": save_whisper(directory / "audio", "tiny" if is_tiny else "small", transcript_length=0),
    }
    starter = transformers.AutoModel.from_pretrained(mmseq2set.STARTER)
    modalities = []
    for modality in starter.config.modalities:
        settings = modality.encoder.to_dict() | {"model": encoder_directories[modality.kind], "revision": None}
        modalities.append(resolve_modality(replace(modality, encoder=EncoderConfig.from_dict(settings))))
    starter.config.modalities = modalities
    model = mmseq2set.MMS2SModel(starter.config).eval()
    if not is_tiny:
        model.load_state_dict(starter.state_dict())
    with torch.no_grad():
        features, mask = model.extract_features(model.processor(text=generate_texts(64)))["text"]
        model.backbones[0].mean.copy_(features[mask].mean(0))
        model.backbones[0].scale.copy_(1 / features[mask].std(0))
    return model
