"""Sets up Accelerate: processes, threads and mixed precision."""

import atexit
import os
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import KwargsHandler, broadcast_object_list, parse_flag_from_env

from ..inference.distributed import PROCESS_GROUP_TIMEOUT, destroy_process_group, restore_thread_count
from ..model.configuration_mms2s import MMS2SConfig
from ..model.cpu_kernels import supports_bfloat16
from ..model.errors import check_choice
from ..model.precision import has_wide_layers
from ..model.registry import FUSIONS, HEADS
from .arguments import TrainingConfig

UNSUPPORTED_ENGINES = ("FSDP", "DeepSpeed", "Megatron_LM")


def create_accelerator(args: TrainingConfig, config: MMS2SConfig, has_custom_loss: bool = False) -> Accelerator:
    """Create the accelerator of a run. Settings in `args` take precedence over those of `accelerate launch`.

    Args:
        args: The run's settings.
        config: The model's config, which determines the default precision.
        has_custom_loss: Whether the loss is the user's, and so may not depend on every parameter.

    Raises:
        ImportError: If a tracker in `args.report_to` is not installed.
        ValueError: If the launcher uses an unsupported engine, or `fp16` is set without a GPU.
    """
    for tracker in args.report_to:
        check_choice("tracker in report_to:", tracker, LOGGER_TYPE_TO_CLASS)
        if tracker not in map(str, get_available_trackers()):
            raise ImportError(f"report_to names {tracker}, which is not installed. Run `pip install {tracker}`.")
    for engine in UNSUPPORTED_ENGINES:
        if parse_flag_from_env(f"ACCELERATE_USE_{engine.upper()}"):
            raise ValueError(
                f"The launcher is set to use {engine}, which is not supported. Launch with --multi_gpu, or run "
                "`accelerate config` and choose multi-GPU."
            )
    use_cpu = args.use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    if args.fp16 and use_cpu:
        raise ValueError("fp16 needs a GPU. Omit it, or use bf16.")

    AcceleratorState._reset_state(reset_partial_state=False)  # The singleton would keep an earlier run's precision.
    restore_thread_count()
    handlers: list[KwargsHandler] = []
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:  # A single process crashes if it gets these handlers.
        atexit.register(destroy_process_group)
        # The built-in modules keep every parameter in the graph when a batch lacks a modality. Others may not.
        is_tuned = any(modality.is_tuned for modality in config.modalities)
        is_custom = has_custom_loss or config.fusion in FUSIONS or config.decoder in HEADS
        handlers = [
            InitProcessGroupKwargs(backend="gloo" if use_cpu else None, timeout=PROCESS_GROUP_TIMEOUT),
            DistributedDataParallelKwargs(find_unused_parameters=is_tuned or is_custom, broadcast_buffers=False),
        ]
    return Accelerator(
        cpu=use_cpu,
        mixed_precision=_select_mixed_precision(args, config, use_cpu),
        log_with=args.report_to or None,
        project_dir="runs",  # TensorBoard requires one here. The run sets `logging_dir` before anything is written.
        kwargs_handlers=handlers,
    )


def _select_mixed_precision(args: TrainingConfig, config: MMS2SConfig, use_cpu: bool) -> str:
    if args.fp16:
        return "fp16"
    if args.bf16 is not None:
        return "bf16" if args.bf16 else "no"
    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launcher_precision and not _is_launcher_default(launcher_precision):
        return launcher_precision
    if use_cpu:
        is_faster = has_wide_layers(config) and supports_bfloat16("cpu")
    else:
        is_faster = torch.cuda.is_available() and supports_bfloat16("cuda")
    return "bf16" if is_faster else "no"


def _is_launcher_default(precision: str) -> bool:
    """Return whether `accelerate launch` set `precision` to "no" without a flag or a config file."""
    from accelerate.commands.config import default_config_file

    launcher = psutil.Process().parent()
    words = [word.replace("-", "_") for word in launcher.cmdline()] if launcher else []
    is_launched = any("accelerate" in word for word in words) and any(word.endswith("launch") for word in words)
    has_flag = any(word.startswith(("__mixed_precision", "__config_file")) for word in words)
    return precision == "no" and is_launched and not has_flag and not Path(default_config_file).is_file()


def get_device_memory(device: torch.device) -> int:
    """Return the bytes of memory of a CUDA device, or else of the host."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def run_on_main_process[Result](accelerator: Accelerator, function: Callable[[], Result]) -> Result:
    """Call `function` on the main process. Every process returns its result or raises its exception."""
    result = None
    exception = None
    if accelerator.is_main_process:
        try:
            result = function()
        except Exception as error:
            exception = error
    outcome = broadcast_object_list([result, exception])
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
