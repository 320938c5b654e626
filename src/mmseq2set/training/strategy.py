"""Chooses between a linear probe and a neural network."""

import logging
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..data.dataset import PreparedData
from ..evaluation.out_of_fold import get_out_of_fold_probabilities
from ..model.configuration_mms2s import MMS2SConfig
from ..model.modeling_mms2s import MMS2SModel
from .arguments import TrainingConfig
from .model_setup import ARCHITECTURE_FIELDS
from .probe_parent import is_supported_parent

logger = logging.getLogger(__name__)

PROBE_ONLY_MAX_ROWS = 500
PROBE_MAX_ROWS = 3000
PROBE_MAX_LABELS = 1000

# The settings that define a network or its optimization. Under `auto`, a value other than the default selects the
# network. No other setting affects the strategy: not the batch size, precision, validation, calibration or logging.
NETWORK_SETTINGS = (
    "preset",
    "encoder_learning_rate",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "lr_scheduler_type",
    "warmup_steps",
    "num_train_epochs",
    "max_steps",
    "averaging_epochs",
    "modality_dropout",
    "step_dropout",
)
NETWORK_CONFIG_FIELDS = {*ARCHITECTURE_FIELDS, "marginal_head", "negative_gamma", "step_dropout"} - {"decoder"}


class Strategy(NamedTuple):
    """`compare` trains both models, and selects one of them or their combination on the validation split."""

    name: Literal["probe", "network", "compare"]
    reason: str


def select_strategy(
    args: TrainingConfig,
    sources: Mapping[str, PreparedData],
    config: MMS2SConfig,
    parent: MMS2SModel | None,
    loop_arguments: list[str],
) -> Strategy:
    """Resolve `args.strategy`.

    Args:
        args: The run's settings.
        sources: The run's data sets.
        config: The model's config.
        parent: The model of `init_from`.
        loop_arguments: The names of those arguments of `train` that only the training loop can use.

    Raises:
        ValueError: If the probe is requested together with something that needs the network.
    """
    decoder = args.model.get("decoder", args.decoder)
    if args.strategy == "network":
        if decoder == "probe":
            raise ValueError("strategy=network and decoder=probe are mutually exclusive. Omit one of them.")
        return Strategy("network", "strategy=network")

    requirement = _find_network_requirement(args, sources, config, parent, loop_arguments)
    defaults = TrainingConfig()
    network_settings = [name for name in NETWORK_SETTINGS if getattr(args, name) != getattr(defaults, name)]
    network_settings += [f"model.{name}" for name in args.model if name in NETWORK_CONFIG_FIELDS]
    if "probe" in (args.strategy, decoder):
        setting = "strategy=probe" if args.strategy == "probe" else "decoder=probe"
        if requirement:
            raise ValueError(f"{setting} is set, but a linear probe does not support {requirement}.")
        if network_settings:
            logger.warning("A linear probe does not use %s.", ", ".join(network_settings))
        return Strategy("probe", setting)

    if requirement:
        return Strategy("network", f"a linear probe does not support {requirement}")
    if network_settings:
        return Strategy("network", f"only the network uses {', '.join(network_settings)}")
    if config.decoder == "probe":
        return Strategy("probe", "init_from is a linear probe")
    if len(config.labels) > PROBE_MAX_LABELS:
        return Strategy("network", f"{len(config.labels):,} labels are more than {PROBE_MAX_LABELS:,}")
    row_count = _count_rows(next(iter(sources.values())))
    rows = f"{row_count:,} train and validation rows"
    if row_count <= PROBE_ONLY_MAX_ROWS:
        return Strategy("probe", f"{rows} are at most {PROBE_ONLY_MAX_ROWS:,}")
    if row_count <= PROBE_MAX_ROWS:
        return Strategy("compare", f"{rows} are between {PROBE_ONLY_MAX_ROWS:,} and {PROBE_MAX_ROWS:,}")
    return Strategy("network", f"{rows} are more than {PROBE_MAX_ROWS:,}")


def check_held_out_splits(parent: MMS2SModel, sources: Mapping[str, PreparedData]) -> None:
    """Raise a `ValueError` if a network that starts from `parent` would be scored on rows that `parent` trained on."""
    for name, data in sources.items():
        for split in sorted(data.splits.keys() - {"train"}):
            if get_out_of_fold_probabilities(parent, data, split):
                raise ValueError(
                    f"The initial model is a linear probe that was trained on rows of the {split} split of {name}, "
                    "so a network's scores there would be too high. Omit init_from, or set strategy=probe."
                )


def _find_network_requirement(
    args: TrainingConfig,
    sources: Mapping[str, PreparedData],
    config: MMS2SConfig,
    parent: MMS2SModel | None,
    loop_arguments: list[str],
) -> str | None:
    """Return a description of something in the run that a linear probe cannot do, if there is any."""
    if loop_arguments:
        return f"the argument {loop_arguments[0]}"
    decoder = args.model.get("decoder", args.decoder)
    if decoder not in (None, "probe"):
        return f"decoder={decoder}"
    # A probe keeps the fine-tuned layers of its parent as they are.
    tuning_settings = [vars(args), *args.encoders.values()]
    if any(settings.get("tuned_layers") or settings.get("lora_rank") for settings in tuning_settings):
        return "fine-tuned encoder layers"
    if len(sources) > 1:
        return "several data sets"
    if parent and parent.config.has_context_windows:
        return "init_from with context windows"
    if parent and not is_supported_parent(parent):
        return f"init_from with decoder={parent.config.decoder} and fusion={parent.config.fusion}"
    if config.fusion != "attention" and not parent:
        return f"fusion={config.fusion}"
    return None


def select_probe_splits(data: PreparedData) -> list[str]:
    """Return the splits that a linear probe is trained on."""
    # A few dozen test rows estimate the score worse than cross-validation. A test split that the user defined stays.
    if _count_rows(data) <= PROBE_ONLY_MAX_ROWS and data.schema.has_drawn_test and "test" in data.splits:
        return ["train", "validation", "test"]
    return ["train", "validation"]


def _count_rows(data: PreparedData) -> int:
    return len(data.split("train")) + len(data.split("validation"))
