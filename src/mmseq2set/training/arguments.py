"""The settings of a training run and their YAML recipes. The CLI imports this module, so it must not import torch."""

import difflib
import math
import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, cast, get_args, get_origin

import yaml

type Settings = dict[str, Any]

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
SCHEDULER_TYPES = ("constant", "constant_with_warmup", "cosine", "linear", "inverse_sqrt")
ENCODER_SIZES = ("small", "base", "large")
STRATEGIES = ("auto", "probe", "network")

_TYPE_DESCRIPTIONS: dict[object, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list of strings",
    dict: "NAME=VALUE settings",
}


def _define_option(
    default: object,
    help_text: str,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    choices: Sequence[str] | None = None,
) -> Any:
    metadata = {"help": help_text, "range": (minimum, maximum), "choices": choices}
    if isinstance(default, dict | list):
        return field(default_factory=type(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(kw_only=True)
class TrainingConfig:
    """Every setting of `train`. Each is also a flag and a recipe key, mostly named as in `TrainingArguments`.

    >>> TrainingConfig.from_recipe("paper", dataset="mosei", seed=1).learning_rate
    0.001

    Raises:
        ValueError: If a value has the wrong type, is out of range, or conflicts with another setting.
    """

    dataset: str | list[str] = _define_option(
        "generated", "prepared directories or Hub ids; by default the built-in generated data set"
    )
    dataset_config: str | None = _define_option(None, "one of the data set's configs")
    output_dir: str | None = _define_option(None, "directory of the best checkpoint; by default a new one in runs/")
    overwrite_output_dir: bool = _define_option(False, "replace an earlier run in output_dir")
    resume_from_checkpoint: str | None = _define_option(None, "the output_dir of a run to resume")
    init_from: str | None = _define_option(None, "a checkpoint to start from: a directory, a Hub id, or `starter`")
    use_starter: bool = _define_option(True, "let a linear probe without init_from build on the starter, if it suits")
    skip_bad_media: bool = _define_option(False, "treat unreadable media files as absent, and count them")
    strategy: str = _define_option(
        "auto", "fit a linear probe or train a neural network; auto may compare or combine them", choices=STRATEGIES
    )

    preset: str = _define_option("default", "the model's preset", choices=("default", "paper"))
    decoder: str | None = _define_option(None, "set, sequence, sigmoid, probe or a registered head; by default set")
    model: dict[str, Any] = _define_option({}, "other fields of the model's config, as NAME=VALUE")
    modalities: list[str] = _define_option([], "the modalities to use, comma-separated; by default all")
    text_encoder: str | None = _define_option(None, "Hub id or directory; by default chosen by language and emoji")
    encoder_size: str = _define_option(
        "small", "size of the default text encoder: MiniLM, or a base or large RoBERTa", choices=ENCODER_SIZES
    )
    audio_encoder: str | None = _define_option(None, "Hub id or directory of the audio encoder")
    image_encoder: str | None = _define_option(None, "Hub id or directory of the image encoder")
    video_encoder: str | None = _define_option(None, "Hub id or directory of the video frame encoder")
    encoders: dict[str, Any] = _define_option({}, "other encoder settings, as KIND.NAME=VALUE: text.layers=[4,6]")
    tuned_layers: int | Literal["all"] = _define_option(
        0, "top encoder layers to fine-tune, or `all`; of the text encoder if there is one", 0
    )
    lora_rank: int = _define_option(0, "fine-tune with LoRA of this rank, on tuned_layers or else on every layer", 0)
    encoder_learning_rate: float | None = _define_option(
        None, "learning rate of the fine-tuned layers; by default 1e-5 to 3e-4, by their number and width", 0
    )

    learning_rate: float | None = _define_option(None, "by default 0.001 up to hidden_size 128, and lower above", 0)
    weight_decay: float = _define_option(0.1, "AdamW weight decay, applied to matrices only", 0)
    adam_beta1: float = _define_option(0.9, "Adam's beta1", 0, 0.99999)
    adam_beta2: float = _define_option(0.98, "Adam's beta2", 0, 0.99999)
    adam_epsilon: float = _define_option(1e-8, "Adam's epsilon", 0)
    max_grad_norm: float = _define_option(1.0, "clip gradients to this norm; 0 disables clipping", 0)
    lr_scheduler_type: str = _define_option("constant_with_warmup", "learning rate schedule", choices=SCHEDULER_TYPES)
    warmup_steps: float = _define_option(50, "warm-up steps, or below 1 a fraction of all steps", 0)
    num_train_epochs: float | None = _define_option(
        None, "by default 20 or 3,000 steps, whichever is more; 4 to 20 when fine-tuning at a decaying rate", 1e-9
    )
    max_steps: int = _define_option(-1, "if above 0, overrides num_train_epochs", -1)
    per_device_train_batch_size: int | None = _define_option(None, "by default 64, or 32 when fine-tuning", 1)
    per_device_eval_batch_size: int | None = _define_option(None, "by default sized for the device", 1)
    gradient_accumulation_steps: int | None = _define_option(
        None, "batches per optimizer step; by default the launcher's value, or 1", 1
    )
    averaging_epochs: float = _define_option(1.0, "span of the weights' moving average, in epochs; 0 disables it", 0)
    modality_dropout: float = _define_option(0.5, "probability of dropping a modality, never a row's last", 0, 1)
    step_dropout: float = _define_option(0.0, "probability of dropping a token or frame, never the last one", 0, 1)
    bf16: bool | None = _define_option(
        None, "bfloat16 mixed precision; by default the launcher's setting, or else on where it is faster"
    )
    fp16: bool = _define_option(False, "float16 mixed precision, on a GPU")
    gradient_checkpointing: bool | None = _define_option(
        None, "recompute the tuned layers' activations; by default for batches that need it to fit in memory"
    )
    torch_compile: bool = _define_option(False, "compile a tuned text encoder on a GPU, with CUDA graphs")
    use_cpu: bool = _define_option(False, "train on the CPU even if there is a GPU")
    seed: int = _define_option(42, "seed of the initial weights, the row order and dropout", 0, 2**32 - 1)

    eval_steps: int | None = _define_option(None, "steps between validations; by default an epoch, within 50 to 250", 1)
    eval_strategy: str = _define_option(
        "steps", "validate every eval_steps, or every epoch", choices=("steps", "epoch")
    )
    metric_for_best_model: str = _define_option(
        "brier_loss", "selects the checkpoint: brier_loss, calibrated_brier_loss, loss, or a score such as macro_f1"
    )
    early_stopping_patience: int | None = _define_option(
        None, "validations without improvement before stopping, by default 4; 0 disables early stopping", 0
    )
    decision_metric: str = _define_option("micro_f1", "the score that the stored decision rule maximizes")
    calibrate: bool = _define_option(True, "calibrate the probabilities on held-out rows")

    save_steps: int = _define_option(500, "steps between resumable states; each validation also saves one", 1)
    logging_steps: int = _define_option(10, "steps between reports to trackers", 1)
    report_to: list[str] = _define_option([], "Accelerate trackers, comma-separated, such as tensorboard or wandb")
    estimate_time: bool = _define_option(False, "time a few trial steps, and log the expected duration before training")
    disable_tqdm: bool = _define_option(False, "show no progress bar")
    push_to_hub: bool = _define_option(False, "push the final checkpoint to the Hub")
    hub_model_id: str | None = _define_option(None, "the Hub repo; by default named after output_dir")
    hub_private_repo: bool = _define_option(True, "a new repo is private unless this is false")

    def __post_init__(self) -> None:
        if isinstance(self.dataset, list | tuple):
            dataset_names = [os.fspath(name) for name in self.dataset]
            self.dataset = dataset_names[0] if len(dataset_names) == 1 else dataset_names
        for option in fields(self):
            setattr(self, option.name, _parse_value(option, getattr(self, option.name)))
        self.model = {name: _parse_number(value) for name, value in self.model.items()}
        if self.report_to == ["none"]:
            self.report_to = []

        if not self.datasets:
            raise ValueError("dataset is an empty list. Give at least one data set.")
        if self.bf16 and self.fp16:
            raise ValueError("bf16 and fp16 are mutually exclusive, and both are set.")
        if self.resume_from_checkpoint:
            self.output_dir = self.output_dir or self.resume_from_checkpoint
            if Path(self.output_dir).resolve() != Path(self.resume_from_checkpoint).resolve():
                raise ValueError(
                    f"A run resumes in its own directory, but resume_from_checkpoint={self.resume_from_checkpoint} "
                    f"and output_dir={self.output_dir}. Omit output_dir."
                )

    @property
    def datasets(self) -> list[str]:
        """`dataset` as a list."""
        return [self.dataset] if isinstance(self.dataset, str) else self.dataset

    @classmethod
    def from_recipe(cls, recipe: str | Path | None = None, **overrides: object) -> Self:
        """Create the settings from a recipe.

        Args:
            recipe: A YAML file or the name of a built-in recipe.
            overrides: Settings that replace the recipe's. Nested settings are merged.

        Returns:
            The validated settings.

        Raises:
            ValueError: If the recipe cannot be read, or a setting is unknown or invalid.
        """
        settings = merge_settings(read_recipe(recipe) if recipe else {}, overrides)
        option_names = [option.name for option in fields(cls)]
        for name in settings:
            if name not in option_names:
                matches = difflib.get_close_matches(str(name), option_names, 1)
                hint = f"Did you mean {matches[0]!r}?" if matches else "`mmseq2set train --help` lists them."
                raise ValueError(f"Unknown training setting {name!r}. {hint}")
        return cls(**settings)


def _parse_value(option: Field[Any], raw_value: object) -> object:
    """Convert `raw_value` to the option's type and check its range. Flags are strings, and so is `1e-3` in YAML."""
    from pydantic import TypeAdapter, ValidationError

    value = os.fspath(raw_value) if isinstance(raw_value, os.PathLike) else raw_value
    if option.type == list[str] and isinstance(value, str | list):
        comma_separated = value if isinstance(value, str) else ",".join(map(str, value))
        value = [name.strip() for name in comma_separated.split(",") if name.strip()]
    try:
        value = TypeAdapter(cast(type, option.type), config={"coerce_numbers_to_str": True}).validate_python(value)
    except ValidationError:
        raise ValueError(f"{option.name} must be {_describe_type(option.type)}, not {raw_value!r}.") from None

    choices = option.metadata["choices"]
    if choices and value not in choices:
        raise ValueError(f"{option.name} must be one of {', '.join(choices)}, not {value!r}.")
    minimum, maximum = option.metadata["range"]
    if isinstance(value, int | float) and not (minimum <= value <= maximum and math.isfinite(value)):
        bounds = f"at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:.10g}"
        raise ValueError(f"{option.name} must be {bounds}, not {value}.")
    return value


def _describe_type(annotation: object) -> str:
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return " or ".join(_describe_type(member) for member in get_args(annotation) if member is not NoneType)
    if origin is Literal:
        return " or ".join(map(repr, get_args(annotation)))
    return _TYPE_DESCRIPTIONS[origin or annotation]


def _parse_number(value: object) -> object:
    """Return `value` as a number if it is a string that holds one, and otherwise unchanged."""
    from pydantic import TypeAdapter, ValidationError

    if isinstance(value, str):
        with suppress(ValidationError):
            return TypeAdapter(int | float).validate_strings(value)
    return value


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects a repeated key, of which PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        key_lines: dict[str, int] = {}
        for key_node, _ in node.value:
            key = str(key_node.value)
            line_number = key_node.start_mark.line + 1
            if key in key_lines:
                raise yaml.YAMLError(
                    f"the key {key!r} is repeated, on lines {key_lines[key]} and {line_number}. Merge the two entries."
                )
            key_lines[key] = line_number
        return super().construct_mapping(node, deep)


def read_recipe(recipe: str | Path) -> Settings:
    """Read the settings of a YAML file or a built-in recipe, without validating them.

    The key `extends` names a built-in recipe that supplies the settings that this one omits.

    Raises:
        ValueError: If there is no such recipe, or it is not a YAML mapping with unique keys.
    """
    built_in_paths = {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.yaml"))}
    path = Path(recipe) if Path(recipe).is_file() else built_in_paths.get(str(recipe).removesuffix(".yaml"))
    if path is None:
        raise ValueError(f"There is no recipe {recipe}. Give a YAML file, or one of: {', '.join(built_in_paths)}.")
    try:
        settings = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"The recipe {recipe} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"The recipe {recipe} must be a mapping of settings, such as `learning_rate: 0.001`.")
    if "extends" not in settings:
        return settings
    base_name = str(settings.pop("extends"))
    if base_name not in built_in_paths:
        raise ValueError(f"The recipe {recipe} extends {base_name}. Name one of: {', '.join(built_in_paths)}.")
    return merge_settings(read_recipe(built_in_paths[base_name]), settings)


def expand_dotted_key(key: str, value: object) -> Settings:
    """Convert a dotted key and its value to nested settings.

    >>> expand_dotted_key("text.layers", [4])
    {'text': {'layers': [4]}}
    """
    name, separator, remainder = key.partition(".")
    return {name: expand_dotted_key(remainder, value) if separator else value}


def merge_settings(base: Settings, overrides: Settings) -> Settings:
    """Return `base` updated with `overrides`, recursively."""
    settings = dict(base)
    for name, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(name), dict)
        settings[name] = merge_settings(base[name], value) if is_nested else value
    return settings
