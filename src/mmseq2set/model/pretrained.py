"""Loading of pretrained transformers models: pinned revisions, Hub errors, freezing and LoRA."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file, logging

# The arguments of `from_pretrained` that also apply to the encoders that a checkpoint names.
ENCODER_HUB_ARGUMENTS = ("cache_dir", "local_files_only", "proxies", "token")
DIRECTORY_REVISION_PREFIX = "sha256:"
_HASHED_SUFFIXES = (".bin", ".json", ".model", ".safetensors", ".txt")

type HubArguments = Mapping[str, Any]


def resolve_device(device: torch.device | str | None = None) -> torch.device:
    """Return `device`, or by default the accelerator if there is one and else the CPU."""
    if device is None and torch.accelerator.is_available():
        device = torch.accelerator.current_accelerator()
    return torch.device(device or "cpu")


def resolve_revision(model: str, revision: str | None = None, hub_arguments: HubArguments | None = None) -> str:
    """Return the commit of a Hub model, or a digest of the files in a model directory.

    Raises:
        OSError: If the model can be found neither on the Hub nor in its cache.
    """
    if Path(model).is_dir():
        # An existing digest is kept, so that a modified directory is rejected when it loads.
        return revision if revision and revision.startswith(DIRECTORY_REVISION_PREFIX) else _hash_directory(model)
    hub_arguments = hub_arguments or {}
    try:
        with explain_hub_errors(model):
            return Path(str(cached_file(model, "config.json", revision=revision, **hub_arguments))).parent.name
    except OSError:
        # A model that was downloaded by its commit is in the cache, but not under the reference `main`.
        cache_directory = Path(hub_arguments.get("cache_dir") or constants.HF_HUB_CACHE)
        configs = list(cache_directory.glob(f"models--{model.replace('/', '--')}/snapshots/*/config.json"))
        if revision is not None or not configs:
            raise
        return max(configs, key=lambda config: config.lstat().st_mtime).parent.name


def _hash_directory(directory: str) -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(directory).iterdir()):
        if path.suffix in _HASHED_SUFFIXES:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return DIRECTORY_REVISION_PREFIX + digest.hexdigest()


@contextmanager
def explain_hub_errors(model: str) -> Iterator[None]:
    """Re-raise a failed download as an `OSError` that names `model`, the cause and the remedy."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = _describe_hub_error(error)
        if cause is None:
            raise
        raise OSError(f"The pretrained model {model!r} {cause}") from error


def _describe_hub_error(error: BaseException) -> str | None:
    causes: list[BaseException] = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    status_codes = [cause.response.status_code for cause in causes if isinstance(cause, HfHubHTTPError)]
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return "is gated. Request access on its Hub page, then run `hf auth login` or pass `token`."
    if 429 in status_codes:
        return "cannot be downloaded, because the Hub's rate limit is exceeded. Retry later, or run `hf auth login`."
    if {401, 403, 404}.intersection(status_codes) or any("Repo id must" in str(cause) for cause in causes):
        return "is neither a directory nor an accessible model and revision on the Hub."
    if any(isinstance(cause, LocalEntryNotFoundError | OfflineModeIsEnabled) for cause in causes):
        return (
            "is not in the Hub cache, and the Hub is unreachable or offline mode is on. "
            "With network access, run `mmseq2set download MODEL` once."
        )
    return None


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Silence transformers' progress bars, and its reports of the weights that truncation leaves unused."""
    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def find_layer_stack(model: nn.Module, layer_count: int) -> nn.ModuleList | None:
    """Return the model's largest `ModuleList` of `layer_count` layers. ALBERT, Swin and ResNet have none."""
    if hasattr(getattr(model, "config", None), "depths"):
        return None
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == layer_count]
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=None)


def get_model_dtype(model: nn.Module) -> torch.dtype:
    """Return the dtype of the model's first floating-point parameter or buffer."""
    return next(tensor.dtype for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())


def freeze_as_buffers(model: nn.Module, trained_parameters: Collection[nn.Parameter]) -> None:
    """Turn every tensor except `trained_parameters` into a non-persistent buffer.

    The model's `parameters()` and `state_dict()` then hold exactly the trained weights, while `to` still moves all.
    """
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in trained_parameters:
                parameter.requires_grad_()
            else:
                delattr(module, name)
                module.register_buffer(name, parameter.detach(), persistent=False)
        for name, buffer in list(module.named_buffers(recurse=False)):
            module.register_buffer(name, buffer, persistent=False)


def add_lora(model: nn.Module, layers: Sequence[nn.Module], rank: int) -> None:
    """Add a low-rank update, initialized to zero, to every projection in `layers`."""
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError as error:
        raise ImportError("LoRA needs peft. Install it with `pip install 'mmseq2set[lora]'`.") from error

    projections = {module for layer in layers for module in layer.modules() if isinstance(module, nn.Linear | Conv1D)}
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[name for name, module in model.named_modules() if module in projections],
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in projections),
    )
    inject_adapter_in_model(config, model)
