"""Directories with tiny encoders of many architectures, with random weights."""

import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from tiny import VOCABULARY

from mmseq2set.model.pretrained import suppress_transformers_logging

SHAPE = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
TOKENS = {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
TEXT = SHAPE | TOKENS | {"max_position_embeddings": 32, "initializer_range": 0.2}
OFFSET_TEXT = TEXT | {"max_position_embeddings": 34}  # for models whose positions start after the padding index
AUDIO = SHAPE | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
IMAGE = SHAPE | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2}
WHISPER = {
    "d_model": 16,
    "encoder_layers": 3,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 8,
    "init_std": 0.2,
}
CLIP = {"text_config": TEXT, "vision_config": IMAGE}

# For each family: its kind, its model class, and its config.
FAMILIES = {
    "bert": ("text", "BertModel", TEXT),
    "roberta": ("text", "RobertaModel", OFFSET_TEXT),
    "distilbert": ("text", "DistilBertModel", TOKENS | {"dim": 16, "n_layers": 3, "n_heads": 2, "hidden_dim": 24}),
    "mpnet": ("text", "MPNetModel", OFFSET_TEXT),
    "modernbert": ("text", "ModernBertModel", TEXT | {"cls_token_id": 2, "sep_token_id": 3, "local_attention": 8}),
    "deberta": ("text", "DebertaV2Model", TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "t5": ("text", "T5Model", T5),
    "t5-encoder": ("text", "T5EncoderModel", T5),
    "gpt2": ("text", "GPT2Model", TOKENS | {"n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 32}),
    "llama": ("text", "LlamaModel", TEXT),
    "albert": ("text", "AlbertModel", TEXT | {"embedding_size": 8}),
    "xlnet": ("text", "XLNetModel", TOKENS | {"d_model": 16, "n_layer": 3, "n_head": 2, "d_inner": 24}),
    "clip-text": ("text", "CLIPModel", CLIP),
    "whisper": ("audio", "WhisperModel", WHISPER),
    "wav2vec2": ("audio", "Wav2Vec2Model", AUDIO),
    "hubert": ("audio", "HubertModel", AUDIO | {"do_stable_layer_norm": True}),
    "wavlm": ("audio", "WavLMModel", AUDIO | {"do_stable_layer_norm": True}),
    "vit": ("image", "ViTModel", IMAGE),
    "vit-mae": ("image", "ViTMAEModel", IMAGE),
    "dinov2": ("image", "Dinov2Model", IMAGE),
    "clip": ("image", "CLIPModel", CLIP),
    "swin": (
        "image",
        "SwinModel",
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
    ),
    "resnet": ("image", "ResNetModel", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}
_root_directory = tempfile.TemporaryDirectory(prefix="mmseq2set-encoders-")


def _create_preprocessor(family):
    kind = FAMILIES[family][0]
    if kind == "text":
        return transformers.BertTokenizer(vocab=VOCABULARY, model_max_length=32)
    if kind == "image":
        return transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return transformers.WhisperFeatureExtractor() if family == "whisper" else transformers.Wav2Vec2FeatureExtractor()


@cache
def get_tiny_encoder(family):
    """Return the directory of one of `FAMILIES`. The vocabulary of a text encoder is `tiny.VOCABULARY`."""
    _, class_name, settings = FAMILIES[family]
    model_class = getattr(transformers, class_name)
    directory = Path(_root_directory.name) / family
    with suppress_transformers_logging(), torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**settings))
        for name, weight in model.named_parameters():
            if "norm" in name.lower() or "ln_" in name:
                weight += 0.2 * torch.randn_like(weight)  # so that a misplaced normalization changes the output
        model.save_pretrained(directory)
        _create_preprocessor(family).save_pretrained(directory)
    return str(directory)
