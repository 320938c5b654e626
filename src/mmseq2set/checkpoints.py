"""Locates and loads a checkpoint, with errors that name what is wrong with it."""

from pathlib import Path

import torch
from safetensors import SafetensorError

from . import STARTER
from .model.configuration_mms2s import MMS2SConfig
from .model.modeling_mms2s import MMS2SModel
from .model.pretrained import resolve_device, suppress_transformers_logging


def resolve_checkpoint(source: str | Path) -> str:
    """Return the directory or Hub id that `source` names. "starter" is the model that ships with the package."""
    path = Path(source)
    if (path / "config.json").is_file():
        return str(source)
    if source == "starter":
        return STARTER
    if path.exists() or str(source).count("/") != 1 or path.parent.exists():
        raise ValueError(
            f"{source} holds no model. Give the output directory of a training run, a Hub id, or `starter`."
        )
    return str(source)


def load_model(source: str | Path | MMS2SModel, device: str | torch.device | None = None) -> MMS2SModel:
    """Load a model with the installed code. A checkpoint's own code never runs.

    Args:
        source: A directory, a Hub id or "starter". A model is returned unchanged.
        device: The default is the accelerator, if there is one.

    Raises:
        ValueError: If `source` is not an mmseq2set checkpoint, or its weights are damaged or do not fit its config.
        OSError: If its files are missing or cannot be downloaded.
    """
    if isinstance(source, MMS2SModel):
        return source
    checkpoint = resolve_checkpoint(source)
    try:
        if _read_model_type(checkpoint) != MMS2SConfig.model_type:
            raise ValueError(f"{source} is not an mmseq2set model. Give the output directory of a training run.")
        with suppress_transformers_logging():
            model, report = MMS2SModel.from_pretrained(
                checkpoint, output_loading_info=True, ignore_mismatched_sizes=True
            )
    except SafetensorError as error:
        raise ValueError(f"The weights of {source} are damaged ({error}). Copy or train the model again.") from error
    except OSError as error:
        # Errors of the operating system, the Hub and the pretrained encoders already name their cause.
        if error.errno or not Path(checkpoint).is_dir() or str(error).startswith("The pretrained model"):
            raise
        raise OSError(f"{source} is incomplete or damaged ({error}). Copy or train the model again.") from error
    if report["missing_keys"] or report["mismatched_keys"] or report["unexpected_keys"]:
        raise ValueError(f"The weights of {source} do not fit its config.json. Restore both from the same run.")
    return model.to(resolve_device(device))


def _read_model_type(checkpoint: str) -> str | None:
    try:
        return MMS2SConfig.get_config_dict(checkpoint)[0].get("model_type")
    except (TypeError, AttributeError):  # config.json holds no JSON object
        return None
