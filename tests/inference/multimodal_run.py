"""A tiny model that is trained once on generated texts, images and videos, with tiny local encoders."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image
from recordings import SAMPLING_RATE, create_tone
from tiny_data import train_tiny_model

import mmseq2set

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "we", "won", "lost", "wow", "secret", "un", "##real", "!"]
ENCODER_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@dataclass
class MultimodalRun:
    """The paths of the run's files, and the encoder settings that it was trained with."""

    temporary_directory: tempfile.TemporaryDirectory
    root: Path
    table: Path
    data: Path
    model: Path
    encoders: dict


def write_recording(path, frequency=440, seconds=1.0, has_video=False, has_audio=True):
    with av.open(str(path), "w") as container:
        if has_audio:
            audio_stream = container.add_stream("aac" if has_video else "pcm_s16le", SAMPLING_RATE, layout="mono")
        if has_video:
            video_stream = container.add_stream("h264", 2, width=32, height=32)
            for frame_index in range(int(2 * seconds)):
                pixels = np.full((32, 32, 3), (frequency + 40 * frame_index) % 256, np.uint8)
                container.mux(video_stream.encode(av.VideoFrame.from_ndarray(pixels)))
            container.mux(video_stream.encode())
        if has_audio:
            frame = av.AudioFrame.from_ndarray(create_tone(seconds, frequency)[None], "flt", "mono")
            frame.sample_rate = SAMPLING_RATE
            container.mux([*audio_stream.encode(frame), *audio_stream.encode()])
    return str(path)


def write_encoders(root):
    """Save a random encoder of each kind under `root`, and return the training settings that name them."""
    torch.manual_seed(0)
    convolutions = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (20, 16)}
    encoders = {
        "text": (
            transformers.BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=16, **ENCODER_SIZES),
            transformers.BertTokenizer(vocab={token: token_id for token_id, token in enumerate(VOCABULARY)}),
        ),
        "audio": (
            transformers.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **convolutions, **ENCODER_SIZES),
            transformers.Wav2Vec2FeatureExtractor(),
        ),
        "image": (
            transformers.ViTConfig(image_size=16, patch_size=8, **ENCODER_SIZES),
            transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}),
        ),
    }
    for kind, (config, preprocessor) in encoders.items():
        transformers.AutoModel.from_config(config).save_pretrained(root / kind)
        preprocessor.save_pretrained(root / kind)
    return {f"{kind}_encoder": str(root / kind) for kind in encoders} | {"video_encoder": str(root / "image")}


@cache
def get_multimodal_run():
    temporary_directory = tempfile.TemporaryDirectory(prefix="mmseq2set-multimodal-run-")
    root = Path(temporary_directory.name).resolve()
    run = MultimodalRun(
        temporary_directory, root, root / "posts.csv", root / "posts", root / "model", write_encoders(root)
    )
    rng = np.random.default_rng(0)
    rows = []
    for index in range(18):
        is_happy = index % 2 == 1
        is_surprised = index % 3 == 0
        Image.fromarray(rng.integers(0, 256, (20, 30, 3), np.uint8)).save(root / f"{index}.png")
        frequency = (500 if is_happy else 200) + index
        write_recording(root / f"{index}.mp4", frequency, 1 + index % 2, has_video=True, has_audio=index % 5 > 0)
        words = [
            "secret",
            "we",
            "won" if is_happy else "lost",
            *(["wow"] if is_surprised else []),
            *["!"] * (index // 2),
        ]
        rows.append(
            {
                "id": f"r{index}",
                "said": "" if index % 4 == 1 else " ".join(words),
                "clip": "" if index % 6 == 2 else f"{index}.mp4",
                "photo": "" if index % 3 == 1 else f"{index}.png",
                "happy": int(is_happy),
                "surprise": int(is_surprised),
                "split": ["train", "validation", "test"][index // 6],
            }
        )
    pd.DataFrame(rows).to_csv(run.table, index=False)
    mmseq2set.prepare_table(
        run.table, output=run.data, labels="happy,surprise", text="said", video="clip", image="photo"
    )
    train_tiny_model(str(run.data), str(run.model), max_steps=4, **run.encoders)
    return run


def build_submodel(run, *modality_names):
    """Return a random model with a subset of the run's modalities."""
    config = mmseq2set.MMS2SConfig.from_pretrained(run.model)
    config.modalities = [modality for modality in config.modalities if modality.name in modality_names]
    torch.manual_seed(0)
    return mmseq2set.MMS2SModel(config).eval()
