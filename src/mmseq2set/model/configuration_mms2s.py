"""`MMS2SConfig`, the configs of its modalities and encoders, and their validation."""

import copy
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Literal, Self

from transformers import PreTrainedConfig

from .decision_rules import DECISIONS, DecisionRule, create_recall_rule, create_threshold_rule
from .errors import check_choice
from .registry import FUSIONS, HEADS
from .saving import check_save_directory

FORMAT_VERSION = 2
MAX_LABELS = 10_000
MAX_SEARCH_WIDTH = 100_000
# The fields that are fitted on held-out rows, with their values before fitting.
HELD_OUT_FIELDS = {
    "calibration": None,
    "threshold": 0.5,
    "label_thresholds": None,
    "recall_thresholds": None,
    "recall_thresholds_by_modalities": None,
}
# The fields that all members of an ensemble have in common.
SHARED_FIELDS = ("modalities", "id2label", "label_groups")

DECODERS = ("set", "sequence", "sigmoid")
BUILT_IN_HEADS = (*DECODERS, "probe", "union")
BUILT_IN_FUSIONS = ("attention", "concatenation")
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    # The paper specifies the width, the attention heads and the beam size. It leaves the other values open.
    "paper": {
        "decoder": "sequence",
        "hidden_size": 512,
        "num_attention_heads": 8,
        "intermediate_size": 2048,
        "encoder_layers": 3,
        "decoder_layers": 3,
        "dropout": 0.1,
        "input_dropout": 0.0,
    },
}

_INTEGER_RANGES = {
    "hidden_size": (2, 16_384),
    "num_attention_heads": (1, 256),
    "intermediate_size": (1, 65_536),
    "encoder_layers": (0, 64),
    "decoder_layers": (1, 64),
    "beam_size": (1, MAX_SEARCH_WIDTH),
    "search_width": (1, MAX_SEARCH_WIDTH),
    "exact_labels": (6, 12),
}
_FLOAT_UPPER_BOUNDS = {
    "dropout": 1,
    "input_dropout": 1,
    "step_dropout": 1,
    "search_floor": 1,
    "threshold": 1,
    "negative_gamma": 10,
}
# Keyword arguments of the model and the processor, which would collide with a modality's name.
_RESERVED_NAMES = (
    "id",
    "labels",
    "decision",
    "recall",
    "threshold",
    "top_k",
    "num_beams",
    "return_dict",
    "return_tensors",
    "output_hidden_states",
    "output_attentions",
)
_MODALITY_EXAMPLE = "{'name': 'text', 'size': 300}"


@dataclass(frozen=True)
class EncoderConfig:
    """Everything that the features of a pretrained encoder depend on.

    `None` selects a default that depends on the model; `resolve_modality` fills those in.

    Attributes:
        model: A Hub id or a directory.
        revision: A commit on the Hub, or `sha256:` and a digest of the directory's files.
        layers: The layers whose hidden states are concatenated. 0 is the embeddings.
        int8: Whether inference multiplies in int8 on an x86 CPU.
        tuned_layers: The number of trained layers, or "all" for the whole encoder with its embeddings.
        lora_rank: If positive, only low-rank updates of the tuned layers are trained.
        pooling: How the tokens of a text, or the images of a row, are reduced to one step.
        max_length: The number of tokens in one window of a long text.
        prefix: A string that is prepended to each text.
        name_emoji: Whether an emoji that the tokenizer does not know is read as its Unicode name.
        context_window: "both" or "past" if a text is encoded inside a window of its conversation, which has the turns
            on both sides or only earlier ones. Otherwise each neighbor is encoded alone and averaged to one step.
        steps_per_second: The feature rate of audio or video.
        trim: Whether Whisper's input is padded to the next half second instead of 30 seconds.
        token: "cls" or "mean": how the patches of an image are reduced to one step.
        grid: If positive, an image also yields `grid * grid` regional steps.
        final_norm: Whether the model's final normalization is applied to an inner layer, as in format 1.
        across_windows: Whether the tuned layers attend to all windows of a text at once, as in format 1.
    """

    model: str = ""
    revision: str | None = None
    layers: list[int] = field(default_factory=list)
    int8: bool | None = None
    tuned_layers: int | Literal["all"] = 0
    lora_rank: int = 0
    pooling: str | None = None
    max_length: int | None = None
    prefix: str | None = None
    name_emoji: bool | None = None
    context_window: str | None = None
    steps_per_second: float | None = None
    trim: bool | None = None
    token: str | None = None
    grid: int = 0
    final_norm: bool = False
    across_windows: bool = False

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        """Build the config from its JSON form, in which `None` is the same as an omitted key."""
        for name in settings:
            check_choice("encoder setting", name, [setting.name for setting in fields(cls)])
        values = {name: value for name, value in settings.items() if value is not None}
        if "model" in values:
            values["model"] = str(values["model"])
        if "layers" in values:
            layers = values["layers"]
            values["layers"] = list(layers) if isinstance(layers, list | tuple) else [layers]
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, which omits the settings that have their default value."""
        defaults = asdict(type(self)())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}


@dataclass(frozen=True)
class ModalityConfig:
    """One input of the model.

    Attributes:
        name: The keyword under which the processor and the model receive it.
        size: The width of one feature vector. 0 until the encoder is resolved.
        kind: "features" for arrays, or "text", "context", "audio", "image" or "video" for raw input.
        columns: The columns of the training table that held it.
        encoder: The pretrained encoder of raw input.
    """

    name: str
    size: int = 0
    kind: str = "features"
    columns: list[str] = field(default_factory=list)
    encoder: EncoderConfig | None = None

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        """Build the config from its JSON form. With an `encoder`, `kind` defaults to `name`.

        Raises:
            ValueError: If a key is unknown or a value is invalid.
        """
        name = settings.get("name")
        if not isinstance(name, str) or not name:
            raise ValueError(f"Each of modalities needs a name and a size, as in {_MODALITY_EXAMPLE}; got {settings}.")
        for key in settings:
            check_choice(f"setting of the modality {name!r}:", key, [setting.name for setting in fields(cls)])
        encoder = settings.get("encoder")
        size = settings.get("size")
        is_size_inferred = encoder is not None and size is None
        if not is_size_inferred and (type(size) is not int or size < 1):
            raise ValueError(f"The size of the modality {name!r} must be a positive integer; got {size!r}.")
        if not isinstance(encoder, dict | None):
            raise ValueError(f"The encoder of {name!r} must hold settings, such as {{'model': {encoder!r}}}.")
        return cls(
            name=name,
            size=size or 0,
            kind=settings.get("kind", "features" if encoder is None else name),
            columns=list(settings.get("columns") or ()),
            encoder=None if encoder is None else EncoderConfig.from_dict(encoder),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form."""
        settings: dict[str, Any] = {"name": self.name, "kind": self.kind}
        if self.columns:
            settings["columns"] = list(self.columns)
        if self.size:
            settings["size"] = self.size
        if self.encoder is not None:
            settings["encoder"] = self.encoder.to_dict()
        return settings

    @property
    def is_tuned(self) -> bool:
        """Whether part of the modality's encoder is trained."""
        return self.encoder is not None and bool(self.encoder.tuned_layers)

    @property
    def is_in_context_window(self) -> bool:
        """Whether this is context or a speaker that the text's encoder reads, and so has no features of its own."""
        return self.kind == "context" and self.encoder is not None and bool(self.encoder.context_window)


def parse_modalities(modalities: Sequence[ModalityConfig | dict[str, Any]]) -> list[ModalityConfig]:
    """Convert the entries of `modalities` that are dicts to `ModalityConfig`."""
    is_list = isinstance(modalities, list | tuple)
    # Remote code loads the config and the model as separate modules, so `isinstance` cannot identify the class.
    if not is_list or not all(isinstance(entry, dict) or hasattr(entry, "is_tuned") for entry in modalities):
        raise ValueError(f"modalities must be a list of entries such as {_MODALITY_EXAMPLE}; got {modalities!r}.")
    return [ModalityConfig.from_dict(entry) if isinstance(entry, dict) else entry for entry in modalities]


def migrate_modality(modality: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON of a modality from format 1 to format 2, without changing its features."""
    if "encoder" not in modality:
        return modality
    modality = dict(modality)
    # Format 1 truncated the encoder at its highest layer, so the final normalization applied to that layer.
    encoder = modality["encoder"] | {"final_norm": True}
    tuned = modality.pop("tuned", None)
    if tuned:
        encoder["layers"] = [encoder["layers"][0] + tuned["layers"]]
        encoder["tuned_layers"] = tuned["layers"]
        encoder["across_windows"] = True
    return modality | {"encoder": encoder}


class MMS2SConfig(PreTrainedConfig):
    """Everything about an `MMS2SModel` except its weights.

    >>> config = MMS2SConfig.from_preset("paper", modalities=[{"name": "text", "size": 300}], id2label={0: "happy"})
    >>> config.decoder, config.hidden_size
    ('sequence', 512)

    Attributes:
        modalities: The inputs, as `ModalityConfig` or dicts. It is a list because saving sorts the keys of a dict.
        label_groups: The labels of each single-label group, by group name.
        label_families: The labels of each family, such as "emotion" or "intention". Families only organize the output.
        decoder: "set", "sequence", "sigmoid", "probe", "union", or the name of a registered head.
        fusion: "attention", "concatenation" (the paper's "w/o M"), or the name of a registered fusion.
        fusion_options: Keyword arguments of a registered fusion.
        head_options: Keyword arguments of a registered head.
        marginal_head: Whether a linear layer predicts the marginals beside a "set" or "sequence" decoder.
        hidden_size: The width of the fusion and the head.
        num_attention_heads: The number of attention heads.
        intermediate_size: The inner width of the feed-forward layers.
        encoder_layers: The number of Transformer layers for each modality.
        decoder_layers: The number of decoder layers.
        dropout: The dropout probability after each sublayer.
        input_dropout: The dropout probability of the standardized features.
        step_dropout: The probability of masking a token or a frame in training.
        negative_gamma: The focusing exponent for absent labels in the asymmetric loss of "sigmoid".
        beam_size: The paper's K.
        exact_labels: The largest set whose orders the "set" decoder sums exactly.
        search_width: The maximum number of sets at one level of the search.
        search_floor: The probability below which the search samples a set instead of keeping it.
        decision: The name of the default decision rule.
        threshold: The threshold of the rule "threshold".
        label_thresholds: Each label's threshold for the rule "label_thresholds".
        recall_thresholds: The thresholds for a recall of 0.01, 0.02 and so on.
        recall_thresholds_by_modalities: The same for each combination of present modalities, such as "text+audio".
        calibration: Each label's `scale` and `bias`.
        transcribe: Whether a missing text is transcribed from the audio even though the model reads audio.
        split_sentences: Whether the pipeline reads a long text sentence by sentence. It suits a model that was trained
            on short texts.
        max_recording_seconds: The duration of the longest training recording.
        members: For an ensemble, the result of `get_member_fields` for each member.
        run: The record of the training run.
        format_version: The version of the checkpoint format.
        mmseq2set_version: The release that saved the checkpoint.
    """

    model_type = "mms2s"
    keys_to_ignore_at_inference = ["probabilities"]  # noqa: RUF012  (so that `Trainer` predicts the logits)
    # Set when the package is imported. A checkpoint's remote code keeps the version that it was saved with.
    package_version: ClassVar[str | None] = None

    modalities: list[ModalityConfig] = field(default_factory=lambda: [ModalityConfig("text", 300)])
    label_groups: dict[str, list[str]] = field(default_factory=dict)
    label_families: dict[str, list[str]] = field(default_factory=dict)

    decoder: str = "set"
    fusion: str = "attention"
    fusion_options: dict[str, Any] = field(default_factory=dict)
    head_options: dict[str, Any] = field(default_factory=dict)
    marginal_head: bool = False
    hidden_size: int = 96
    num_attention_heads: int = 4
    intermediate_size: int = 192
    encoder_layers: int = 1
    decoder_layers: int = 1
    dropout: float = 0.1
    input_dropout: float = 0.2
    step_dropout: float = 0.0
    negative_gamma: float = 0.0

    beam_size: int = 5
    exact_labels: int = 8
    search_width: int = 128
    search_floor: float = 1e-3

    decision: str = "most_probable"
    threshold: float = 0.5
    label_thresholds: list[float] | None = None
    recall_thresholds: list[float] | None = None
    recall_thresholds_by_modalities: dict[str, list[float]] | None = None
    calibration: dict[str, list[float]] | None = None
    transcribe: bool = False
    split_sentences: bool = False
    max_recording_seconds: float | None = None

    members: list[dict[str, Any]] | None = None
    run: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION
    mmseq2set_version: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        # A saved config may hold keys that some release of transformers added. Typed keywords may not.
        if self.transformers_version is None:
            field_names = [config_field.name for config_field in fields(self)]
            for name in kwargs:
                check_choice(
                    "config field", name, [*field_names, "num_labels", "torch_dtype", "attn_implementation", "auto_map"]
                )
        super().__post_init__(**kwargs)
        self.check_fields()
        self.label2id = {label: label_id for label_id, label in enumerate(self.labels)}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "modalities":
            value = parse_modalities(value)
        if name == "format_version":
            _check_format_version(value)
        if name == "id2label" and vars(self).get("label2id") and isinstance(value, dict):
            value = {int(label_id): label for label_id, label in value.items()}
            if value != {int(label_id): label for label_id, label in (self.id2label or {}).items()}:
                self._reset_label_fields(value)
        super().__setattr__(name, value)

    def _reset_label_fields(self, id2label: dict[int, str]) -> None:
        """Discard what was fitted and recorded for the previous labels."""
        labels = set(id2label.values())
        self.update(HELD_OUT_FIELDS)
        self.run = None
        self.label_groups = {name: group for name, group in self.label_groups.items() if labels.issuperset(group)}
        self.label_families = restrict_label_families(self.label_families, list(id2label.values()))
        self.label2id = {label: label_id for label_id, label in id2label.items()}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Build the config from the contents of a config.json of any released format."""
        _check_format_version(config_dict.get("format_version", FORMAT_VERSION))
        if config_dict.get("format_version") == 1:
            modalities = [migrate_modality(modality) for modality in config_dict["modalities"]]
            config_dict = config_dict | {"modalities": modalities, "format_version": FORMAT_VERSION}
        label_count = kwargs.pop("num_labels", None)
        if label_count not in (None, len(config_dict.get("id2label") or ())):
            kwargs.setdefault("id2label", {label_id: f"LABEL_{label_id}" for label_id in range(label_count)})
        if "id2label" in kwargs:
            # Setting it resets the groups and thresholds, so it must precede any that are passed with it.
            kwargs = {"id2label": kwargs["id2label"]} | kwargs
        return super().from_dict(config_dict, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of config.json."""
        config_dict = super().to_dict()
        config_dict["modalities"] = [modality.to_dict() for modality in self.modalities]
        config_dict["mmseq2set_version"] = self.package_version or self.mmseq2set_version
        return config_dict

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the config and its code, or raise a `FileExistsError` if that would replace an unrelated file."""
        check_save_directory(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def from_preset(cls, preset: str = "default", **overrides: Any) -> Self:
        """Build the config of a preset.

        Args:
            preset: "default" or "paper".
            **overrides: Values of any fields.

        Returns:
            The config.

        Raises:
            ValueError: If the preset or a field is unknown, or a value is invalid.
        """
        check_choice("preset", preset, PRESETS)
        return cls(**PRESETS[preset] | overrides)

    @property
    def labels(self) -> list[str]:
        """The label names, in the order of the model's outputs."""
        return [label for _, label in sorted((self.id2label or {}).items())]

    @property
    def modality_names(self) -> list[str]:
        """The modalities' names, in the order of the backbones."""
        return [modality.name for modality in self.modalities]

    @property
    def has_context_windows(self) -> bool:
        """Whether the text is encoded inside a window of its conversation."""
        return any(modality.is_in_context_window for modality in self.modalities)

    def get_modality(self, name: str) -> ModalityConfig:
        """Return the modality called `name`, or raise a `ValueError` that suggests the closest name."""
        check_choice("modality", name, self.modality_names)
        return self.modalities[self.modality_names.index(name)]

    def has_raw_modality(self, name: str) -> bool:
        """Return whether there is a modality whose name and kind are both `name`, such as "text" or "audio"."""
        return any(modality.name == modality.kind == name for modality in self.modalities)

    def get_decision_rule(
        self, decision: str | None = None, recall: float | None = None, threshold: float | None = None
    ) -> DecisionRule:
        """Return the rule that one of the arguments selects, or else the stored rule.

        Args:
            decision: The name of a rule.
            recall: The fraction of the true labels that the predictions should contain, on average.
            threshold: The probability above which a label is predicted.

        Raises:
            ValueError: If more than one argument is set, or its value is invalid.
        """
        arguments = {"decision": decision, "recall": recall, "threshold": threshold}
        assignments = [f"{name}={value!r}" for name, value in arguments.items() if value is not None]
        if len(assignments) > 1:
            raise ValueError(
                f"`decision`, `recall` and `threshold` are mutually exclusive; got {' and '.join(assignments)}."
            )
        if recall is not None:
            return create_recall_rule(recall, self.recall_thresholds)
        if threshold is not None:
            return create_threshold_rule(threshold)
        decision = decision or self.decision
        check_choice("decision", decision, DECISIONS)
        return DECISIONS[decision]

    def get_member_fields(self) -> dict[str, Any]:
        """Return the fields that an ensemble stores for this model."""
        excluded = {config_field.name for config_field in fields(PreTrainedConfig)}
        excluded |= {*SHARED_FIELDS, "members", "run", "format_version", "mmseq2set_version"}
        names = [config_field.name for config_field in fields(self)]
        return {name: copy.deepcopy(getattr(self, name)) for name in names if name not in excluded}

    def get_member_configs(self) -> list[Self]:
        """Return the config of each member of an ensemble."""
        shared_fields = {name: getattr(self, name) for name in SHARED_FIELDS}
        shared_fields["attn_implementation"] = self._attn_implementation
        return [type(self)(**member_fields, **shared_fields) for member_fields in self.members or ()]

    def check_fields(self) -> None:
        """Raise a `ValueError` that names the first field with an invalid value."""
        self._check_architecture()
        self._check_modalities()
        self._check_labels()

    def _check_architecture(self) -> None:
        try:
            check_choice("decoder", self.decoder, [*BUILT_IN_HEADS, *HEADS])
            check_choice("fusion", self.fusion, [*BUILT_IN_FUSIONS, *FUSIONS])
        except ValueError as error:
            raise ValueError(
                f"{error} A custom module must be registered before it is used or loaded. If you trust a checkpoint, "
                "`mmseq2set.load_custom_modules(checkpoint)` runs the code that it carries."
            ) from None
        check_choice("decision", self.decision, DECISIONS)
        for name, (minimum, maximum) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if type(value) is not int or not minimum <= value <= maximum:
                raise ValueError(f"{name} must be an integer from {minimum} to {maximum}; got {value!r}.")
        for name, upper_bound in _FLOAT_UPPER_BOUNDS.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < upper_bound:
                raise ValueError(f"{name} must be a number from 0 to below {upper_bound}; got {value!r}.")
        if self.hidden_size % self.num_attention_heads or self.hidden_size % 2:
            raise ValueError(f"hidden_size ({self.hidden_size}) must be even and a multiple of num_attention_heads.")
        if self.negative_gamma and self.decoder in ("set", "sequence"):
            raise ValueError(f"negative_gamma requires decoder='sigmoid'; got decoder={self.decoder!r}.")
        if self.decoder in ("probe", "union") and self.fusion != "attention":
            raise ValueError(f"decoder={self.decoder!r} reads the backbones and takes no fusion; got {self.fusion!r}.")
        if self.members is not None and (not isinstance(self.members, list) or set(map(type, self.members)) != {dict}):
            raise ValueError("members must list the fields of each member, as `mmseq2set average` writes it.")

    def _check_modalities(self) -> None:
        if not self.modalities:
            raise ValueError(f"modalities must be a list with at least one entry, such as {_MODALITY_EXAMPLE}.")
        for name in self.modality_names:
            if name in _RESERVED_NAMES or name.endswith("_mask"):
                raise ValueError(f"A modality cannot be named {name!r}, which is an argument of the model. Rename it.")
        _check_unique("modalities", self.modality_names)
        window_names = {modality.name for modality in self.modalities if modality.is_in_context_window}
        if window_names and not (self.has_raw_modality("text") and window_names <= {"context", "speaker"}):
            raise ValueError("context_window needs the modality `text`, and applies only to `context` and `speaker`.")

    def _check_labels(self) -> None:
        labels = self.labels
        has_consecutive_ids = sorted(self.id2label or {}) == list(range(len(labels)))
        if not has_consecutive_ids or not all(isinstance(label, str) for label in labels):
            raise ValueError("id2label must map the ids 0, 1, 2 and so on to names.")
        if not 0 < len(labels) <= MAX_LABELS:
            raise ValueError(f"id2label has {len(labels):,} labels. A model takes 1 to {MAX_LABELS:,}.")
        _check_unique("id2label", labels)

        _check_disjoint_subsets("label_groups", self.label_groups, labels)
        _check_disjoint_subsets("label_families", self.label_families, labels)
        self._check_problem_type()

        if self.label_thresholds is not None:
            _check_length("label_thresholds", self.label_thresholds, len(labels))
        if self.calibration is not None:
            calibration = self.calibration if isinstance(self.calibration, dict) else {}
            for name in ("scale", "bias"):
                _check_length(f"calibration's {name}", calibration.get(name), len(labels))

    def _check_problem_type(self) -> None:
        """Reject a value of transformers' `problem_type` that the label groups contradict."""
        if self.problem_type == "regression":
            raise ValueError("problem_type='regression' is not supported: the model predicts sets of labels.")
        is_single_label = [len(group) for group in self.label_groups.values()] == [len(self.labels)]
        if self.problem_type == "single_label_classification" and not is_single_label:
            raise ValueError(
                "problem_type='single_label_classification' requires one group of all labels: "
                "set label_groups={'label': [...]}."
            )


def restrict_label_families(families: dict[str, list[str]], labels: Sequence[str]) -> dict[str, list[str]]:
    """Return `families` with only the members that `labels` has, in any letter case, and without empty families."""
    family_by_label = {label.casefold(): name for name, members in families.items() for label in members}
    family_by_label |= {label: name for name, members in families.items() for label in members}
    restricted: dict[str, list[str]] = {name: [] for name in families}
    for label in labels:
        name = family_by_label.get(label, family_by_label.get(label.casefold()))
        if name is not None:
            restricted[name].append(label)
    return {name: members for name, members in restricted.items() if members}


def _check_disjoint_subsets(parameter: str, subsets: object, labels: list[str]) -> None:
    if not isinstance(subsets, dict) or not all(isinstance(x, list | tuple) and x for x in subsets.values()):
        raise ValueError(f"{parameter} must map each name to a non-empty list of labels.")
    members = [label for subset in subsets.values() for label in subset]
    for label in members:
        check_choice(f"label in {parameter}:", label, labels)
    _check_unique(parameter, members)


def _check_format_version(format_version: object) -> None:
    if format_version not in range(FORMAT_VERSION + 1):
        raise ValueError(
            f"This checkpoint has format {format_version}, newer than this release reads. Upgrade mmseq2set."
        )


def _check_length(parameter: str, values: object, label_count: int) -> None:
    if not isinstance(values, list | tuple) or len(values) != label_count:
        raise ValueError(f"{parameter} must hold one number for each of the {label_count} labels.")


def _check_unique(parameter: str, names: list[str]) -> None:
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise ValueError(f"{duplicates[0]!r} occurs twice in {parameter}.")
