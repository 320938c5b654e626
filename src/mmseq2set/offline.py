"""Fills the Hub cache with all that a model needs in order to run without a network."""

import logging
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from .checkpoints import load_model, resolve_checkpoint
from .media import speaker_changes
from .media.transcription import DEFAULT_MODEL, Transcriber, load_whisper
from .model.pretrained import explain_hub_errors
from .utils.arguments import name_arguments_in_errors

logger = logging.getLogger(__name__)

# The attribute of an encoder that loads its preprocessor, by the kind of modality.
PREPROCESSOR_ATTRIBUTES = {
    "text": "tokenizer",
    "context": "tokenizer",
    "audio": "feature_extractor",
    "image": "image_processor",
    "video": "image_processor",
}


@name_arguments_in_errors()
def download_model(model: str | Path, *, transcriber: str | None = None, text_only: bool = False) -> list[str]:
    """Download a checkpoint and every pretrained model that predicting with it can load.

    Each is loaded as in prediction. That fetches only the files that are read, and shows that they are usable.

    Args:
        model: A directory, a Hub id or "starter".
        transcriber: The Whisper model that predictions will name, if it is not the default.
        text_only: Whether to leave out what only recordings and images need.

    Returns:
        The Hub id of each model that is now in the cache, or the directory of one that is local.

    Raises:
        ValueError: If `model` is not an mmseq2set checkpoint, or `transcriber` is passed with `text_only`.
        OSError: If a download fails. What has arrived stays in the cache.
    """
    if transcriber and text_only:
        raise ValueError(f"--text-only downloads no transcriber; got --transcriber {transcriber}. Omit one of them.")
    device = torch.device("cpu")
    checkpoint = resolve_checkpoint(model)
    loaded_model = load_model(checkpoint, device)
    config = loaded_model.config
    names = []
    if not Path(checkpoint).is_dir():
        with explain_hub_errors(checkpoint):
            snapshot_download(checkpoint)  # also the processor, which `AutoProcessor` and `pipeline` read
        names.append(checkpoint)

    for modality in config.modalities:
        if modality.encoder is None or (text_only and PREPROCESSOR_ATTRIBUTES[modality.kind] != "tokenizer"):
            continue
        logger.info("Fetching the %s encoder, %s.", modality.name, modality.encoder.model)
        encoder = loaded_model.encoders[modality.name]
        getattr(encoder, PREPROCESSOR_ATTRIBUTES[modality.kind])
        if encoder.has_frozen_part:  # Otherwise the checkpoint has loaded the whole encoder.
            _ = encoder.frozen_model
        names.append(modality.encoder.model)

    if not text_only and (config.has_raw_modality("text") or config.has_raw_modality("audio")):
        whisper = Transcriber(transcriber or DEFAULT_MODEL, device)
        logger.info("Fetching the models for recordings, %s and %s.", whisper.name, speaker_changes.MODEL_NAME)
        load_whisper(whisper.name, whisper.revision, device)
        speaker_changes.download_weights()
        names += [whisper.name, speaker_changes.MODEL_NAME]
    return list(dict.fromkeys(map(str, names)))
