"""Builds the config and the initial weights of a run's model, from its data, its settings and any parent checkpoint."""

import copy
import logging
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from ..data.context import CONTEXT, CONTEXT_WINDOW, OWN_CONTEXT, SPEAKER, ContextRule
from ..data.dataset import PreparedData
from ..data.schema import Modality, Schema
from ..features.dataset import EncodedDataset
from ..model.configuration_mms2s import PRESETS, EncoderConfig, MMS2SConfig, ModalityConfig, restrict_label_families
from ..model.conversion import match_labels, match_modalities, transfer_weights
from ..model.encoders import ENCODER_CLASSES, resolve_modality
from ..model.errors import check_choice
from ..model.modeling_mms2s import MMS2SModel
from ..model.pretrained import resolve_device, resolve_revision
from ..model.text_encoder import TextEncoder
from .accelerator import get_device_memory
from .arguments import Settings, TrainingConfig
from .calibration import get_decision_rule_name
from .fitting import fit_feature_statistics, fit_prior

logger = logging.getLogger(__name__)

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# For each `encoder_size` above "small", the English encoder and the multilingual one.
SIZED_ENCODERS = {
    "base": ("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"),
    "large": ("FacebookAI/roberta-large", "FacebookAI/xlm-roberta-large"),
}
MIN_LARGE_ENCODER_BYTES = 20 << 30  # Fine-tuning holds up to six copies of its 560 million weights, and activations.
OTHER_FAMILY = "other"
TEXT_SAMPLE_SIZE = 500
MAX_SAMPLE_CHARACTERS = 400
MAX_ENGLISH_PROBABILITY = 1e-3  # Below it, a text counts as not English. Short texts are ambiguous, and stay above it.
MIN_MULTILINGUAL_FRACTION = 0.05  # From this fraction of texts, the English encoder is not the default.

# The config fields that a model inherits from `init_from`, since the weights depend on them.
ARCHITECTURE_FIELDS = (
    "decoder",
    "fusion",
    "fusion_options",
    "head_options",
    "hidden_size",
    "num_attention_heads",
    "intermediate_size",
    "encoder_layers",
    "decoder_layers",
    "dropout",
    "input_dropout",
)


def build_model_config(
    args: TrainingConfig, schema: Schema, sources: Collection[PreparedData], parent_config: MMS2SConfig | None = None
) -> MMS2SConfig:
    """Build the config of the model to train.

    Args:
        args: The run's settings.
        schema: The labels and modalities of the data.
        sources: The data sets, whose texts choose the default text encoder.
        parent_config: The config of `init_from`, which supplies the architecture and the encoders.

    Raises:
        ValueError: If a setting is invalid, or conflicts with the data or with `parent_config`.
    """
    available_names = [modality.name for modality in schema.modalities]
    for name in args.modalities:
        check_choice("modality", name, available_names)
    modalities = [modality for modality in schema.modalities if modality.name in (args.modalities or available_names)]
    for name in ("modalities", "id2label"):
        if name in args.model:
            raise ValueError(f"model.{name} comes from the data set, and cannot be set.")

    overrides = dict(PRESETS[args.preset])
    if parent_config:
        overrides = {name: getattr(parent_config, name) for name in ARCHITECTURE_FIELDS}
    if args.decoder:
        overrides["decoder"] = args.decoder
    overrides |= args.model
    defaults: Settings = {
        "id2label": dict(enumerate(schema.labels)),
        "label_groups": schema.groups,
        "label_families": _select_label_families(schema, parent_config),
        "decision": get_decision_rule_name(args.decision_metric),
        "step_dropout": args.step_dropout,
        "marginal_head": args.preset == "default" and overrides.get("decoder", "set") in ("set", "sequence"),
    }
    config = MMS2SConfig(**defaults | overrides)  # This rejects an invalid field before any encoder is downloaded.
    for name in ("hidden_size", "num_attention_heads", "intermediate_size"):
        if parent_config and getattr(parent_config, name) != getattr(config, name):
            setting = f"{name}={getattr(parent_config, name)}"
            raise ValueError(f"The weights of init_from have {setting}. Set --model {setting}, or omit init_from.")

    encoder_settings = _collect_encoder_settings(args, modalities, parent_config)
    if "text" in encoder_settings and "model" not in encoder_settings["text"]:
        encoder_settings["text"]["model"] = select_text_encoder(sources, limit_encoder_size(args))
    resolved_kinds = {
        kind: resolve_modality(ModalityConfig.from_dict({"name": kind, "encoder": settings}))
        for kind, settings in encoder_settings.items()
    }
    if "text" in resolved_kinds and "context_window" not in encoder_settings["text"]:
        resolved_kinds["text"] = _enable_context_windows(resolved_kinds["text"], modalities, sources)
    if "text" in resolved_kinds and cast(EncoderConfig, resolved_kinds["text"].encoder).context_window:
        modalities = [modality for modality in modalities if (modality.name, modality.kind) != (OWN_CONTEXT, "context")]
    config.modalities = [_build_modality_config(modality, resolved_kinds) for modality in modalities]
    if all(modality.is_tuned for modality in config.modalities) and "encoder_layers" not in overrides:
        config.encoder_layers = 0  # New layers on top of fine-tuned ones only overfit.
    config.check_fields()
    return config


def _enable_context_windows(
    text: ModalityConfig, modalities: list[Modality], sources: Collection[PreparedData]
) -> ModalityConfig:
    """Return `text` with the setting `context_window`, if both its encoder and the data support that."""
    kinds = {modality.name: modality.kind for modality in modalities}
    has_other_context = any(
        kind == "context" and name not in (CONTEXT, OWN_CONTEXT, SPEAKER) for name, kind in kinds.items()
    )
    if kinds.get(CONTEXT) != "context" or kinds.get("text") != "text" or has_other_context:
        return text
    settings = cast(EncoderConfig, text.encoder)
    encoder = TextEncoder(settings)
    if not (settings.tuned_layers and encoder.supports_context_windows):
        return text
    if encoder.is_sentence_encoder:
        logger.info(
            "%s would blend the turns of a context window, so each neighbor is encoded alone. "
            "With --encoder_size base, the encoder reads the conversation.",
            settings.model,
        )
        return text
    windows = []
    for data in sources:
        for modality in data.schema.modalities:
            if modality.name != CONTEXT:
                continue
            if CONTEXT_WINDOW not in data.schema.optional or not modality.columns:
                logger.info(
                    "The data has no %s, so each neighbor is encoded alone. A new `prepare table --context` adds it.",
                    CONTEXT_WINDOW,
                )
                return text
            windows.append(ContextRule.from_columns(CONTEXT, modality.columns).window)
    return replace(text, encoder=replace(settings, context_window="past" if min(windows, default=0) < 0 else "both"))


def _select_label_families(schema: Schema, parent_config: MMS2SConfig | None) -> dict[str, list[str]]:
    """Return the families of the data, or else of the parent. The labels outside them are the family `OTHER_FAMILY`."""
    families = dict(schema.families or schema.groups)
    # If each has labels that the other lacks, a synonym of the parent's label would be put in another family.
    if not families and parent_config and _is_either_subset(schema.labels, parent_config.labels):
        families = restrict_label_families(parent_config.label_families, schema.labels)
    assigned_labels = {label for members in families.values() for label in members}
    other_labels = [label for label in schema.labels if label not in assigned_labels]
    if other_labels:
        families[OTHER_FAMILY] = [*families.get(OTHER_FAMILY, ()), *other_labels]
    return families if len(families) > 1 else {}


def _is_either_subset(labels: Collection[str], other_labels: Collection[str]) -> bool:
    return set(labels) <= set(other_labels) or set(labels) >= set(other_labels)


def _build_modality_config(modality: Modality, resolved_kinds: dict[str, ModalityConfig]) -> ModalityConfig:
    resolved = resolved_kinds.get(_get_encoder_kind(modality))
    return ModalityConfig(
        name=modality.name,
        kind=modality.kind,
        columns=modality.columns,
        size=resolved.size if resolved else modality.size or 0,
        encoder=resolved.encoder if resolved else None,
    )


def _get_encoder_kind(modality: Modality) -> str:
    return "text" if modality.kind == "context" else modality.kind


def _collect_encoder_settings(
    args: TrainingConfig, modalities: list[Modality], parent_config: MMS2SConfig | None
) -> dict[str, Settings]:
    """Return the encoder settings of each kind of raw modality, from `args` or else from `parent_config`."""
    for kind, settings in args.encoders.items():
        check_choice("kind of encoder", kind, ENCODER_CLASSES.keys() - {"context"})
        if not isinstance(settings, dict):
            raise ValueError(f"encoders.{kind} must hold settings, such as {kind}.model=NAME.")
    kinds = list(dict.fromkeys(_get_encoder_kind(modality) for modality in modalities if modality.kind != "features"))
    for kind in ENCODER_CLASSES:
        if getattr(args, f"{kind}_encoder", None) and kind not in kinds:
            raise ValueError(f"{kind}_encoder is set, but none of the modalities holds raw {kind}. Omit it.")

    tuning_settings = {name: getattr(args, name) for name in ("tuned_layers", "lora_rank") if getattr(args, name)}
    has_text = any(modality.kind == "text" for modality in modalities)
    tuned_kinds = ["text"] if has_text else [kind for kind in kinds if kind != "text"]
    if tuning_settings and not tuned_kinds:
        raise ValueError(f"{next(iter(tuning_settings))} is set, but no modality holds raw text or media. Omit it.")

    settings_by_kind = {}
    for kind in kinds:
        requested = dict(tuning_settings) if kind in tuned_kinds else {}
        requested |= args.encoders.get(kind, {})
        if getattr(args, f"{kind}_encoder"):
            requested["model"] = getattr(args, f"{kind}_encoder")
        settings_by_kind[kind] = _inherit_encoder_settings(parent_config, kind, requested) | requested
    return settings_by_kind


def _inherit_encoder_settings(parent_config: MMS2SConfig | None, kind: str, requested: Settings) -> Settings:
    """Return the parent's settings for the encoder of `kind`, unless `requested` names another model."""
    parent_modalities = parent_config.modalities if parent_config else []
    encoder = next((modality.encoder for modality in parent_modalities if modality.kind == kind), None)
    if encoder is None or Path(requested.get("model", encoder.model)).resolve() != Path(encoder.model).resolve():
        return {}
    settings = replace(encoder, context_window=None).to_dict()  # The new data determines that setting.
    if requested.keys() & {"tuned_layers", "lora_rank"}:
        settings["layers"] = [max(encoder.layers)]  # A fine-tuned encoder has one output layer.
        layer_count = requested.get("tuned_layers", "all")
        has_fewer_layers = layer_count != "all" and (
            encoder.tuned_layers == "all" or layer_count < encoder.tuned_layers
        )
        has_other_rank = requested.get("lora_rank", encoder.lora_rank) != encoder.lora_rank
        if encoder.tuned_layers and (has_fewer_layers or has_other_rank):
            raise ValueError(
                f"The {kind} encoder of init_from has tuned_layers={encoder.tuned_layers} and "
                f"lora_rank={encoder.lora_rank}. Other values would discard trained weights: omit them."
            )
    return settings


def limit_encoder_size(args: TrainingConfig) -> str:
    """Return `args.encoder_size`, or "base" if the device lacks the memory to fine-tune all of a large encoder."""
    if args.encoder_size != "large" or args.tuned_layers != "all" or args.lora_rank:
        return args.encoder_size
    memory = get_device_memory(resolve_device("cpu" if args.use_cpu else None))
    if memory >= MIN_LARGE_ENCODER_BYTES:
        return "large"
    logger.info("The device has only %d GiB of memory, so the text encoder has the size `base`.", memory >> 30)
    return "base"


def select_text_encoder(sources: Iterable[PreparedData], size: str = "small") -> str:
    """Return the English encoder of `size`, unless it cannot represent a significant fraction of some data's texts."""
    samples = [_sample_texts(data) for data in sources]
    fraction = max(map(compute_non_english_fraction, samples))
    if size in SIZED_ENCODERS:  # Their tokenizers represent emoji.
        encoder_name = SIZED_ENCODERS[size][fraction >= MIN_MULTILINGUAL_FRACTION]
        logger.info("%.0f%% of the texts are not English, so the text encoder is %s.", 100 * fraction, encoder_name)
        return encoder_name
    if fraction >= MIN_MULTILINGUAL_FRACTION:
        logger.info(
            "%.0f%% of the texts are not English, so the text encoder is %s.", 100 * fraction, MULTILINGUAL_ENCODER
        )
        return MULTILINGUAL_ENCODER

    english_encoder = TextEncoder.default_settings["model"]
    if not is_model_available(english_encoder):
        if not is_model_available(MULTILINGUAL_ENCODER):
            return english_encoder  # Loading it raises an error that names the cause.
        logger.warning("%s cannot be downloaded, so the text encoder is %s.", english_encoder, MULTILINGUAL_ENCODER)
        return MULTILINGUAL_ENCODER

    encoder = TextEncoder(EncoderConfig(model=english_encoder, revision=resolve_revision(english_encoder)))
    fraction = max(sum(map(bool, encoder.find_unknown_characters(texts))) / max(1, len(texts)) for texts in samples)
    if fraction >= MIN_MULTILINGUAL_FRACTION and is_model_available(MULTILINGUAL_ENCODER):
        logger.info(
            "%.0f%% of the texts have emoji or other characters that %s cannot represent, so the text encoder is %s.",
            100 * fraction,
            english_encoder,
            MULTILINGUAL_ENCODER,
        )
        return MULTILINGUAL_ENCODER
    return english_encoder


def compute_non_english_fraction(texts: list[str]) -> float:
    """Return the fraction of `texts` that are clearly not English."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    if not texts:
        return 0.0
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    probabilities = [dict(identifier.rank(text[:MAX_SAMPLE_CHARACTERS].lower()))["en"] for text in texts]
    return float(np.mean(np.less(probabilities, MAX_ENGLISH_PROBABILITY)))


def warn_about_unknown_characters(model: MMS2SModel, sources: Iterable[PreparedData]) -> None:
    """Log a warning if the model's text encoder cannot represent some characters of the training texts."""
    text_name = next((modality.name for modality in model.config.modalities if modality.kind == "text"), None)
    if text_name is None:
        return
    encoder = cast(TextEncoder, model.encoders[text_name])
    texts = [text for data in sources for text in _sample_texts(data)]
    unknown_characters = [characters for characters in encoder.find_unknown_characters(texts) if characters]
    if unknown_characters:
        character_counts = Counter("".join(unknown_characters))
        logger.warning(
            "%d of %d sampled training texts have characters that %s cannot represent or tell apart, such as %s. "
            "If they matter, choose another --text_encoder.",
            len(unknown_characters),
            len(texts),
            encoder.settings.model,
            ", ".join(repr(character) for character, _ in character_counts.most_common(5)),
        )


def _sample_texts(data: PreparedData) -> list[str]:
    rows = data.split("train")
    row_indices = np.random.default_rng(0).permutation(len(rows))[:TEXT_SAMPLE_SIZE]
    names = [modality.name for modality in data.schema.modalities if modality.kind == "text"]
    return [text for name in names for text in rows.select_columns(name)[row_indices][name] if text]


def is_model_available(model_name: str) -> bool:
    """Return whether a pretrained model is in the cache or can be downloaded."""
    try:
        return bool(resolve_revision(model_name))
    except OSError:
        return False


def find_present_modalities(config: MMS2SConfig, datasets: Collection[EncodedDataset]) -> list[str]:
    """Return the names of the modalities that at least one row of `datasets` has.

    Raises:
        ValueError: If there is none.
    """
    present_names = [
        name
        for name in config.modality_names
        if any(name in dataset.columns and dataset.columns[name].lengths.any() for dataset in datasets)
    ]
    if not present_names:
        raise ValueError(
            f"No training row has {' or '.join(config.modality_names)}. Check the data with `mmseq2set inspect`."
        )
    return present_names


def remove_absent_modalities(config: MMS2SConfig, present_names: Collection[str]) -> None:
    """Remove the other modalities from `config`, since their weights would stay random and corrupt predictions."""
    for name in config.modality_names:
        if name not in present_names:
            logger.warning("No training row has %s, so the model omits it.", name)
    config.modalities = [modality for modality in config.modalities if modality.name in present_names]


def create_model(config: MMS2SConfig, parent: MMS2SModel | None) -> MMS2SModel:
    """Create a model of `config`, with the weights of `parent` for the labels and modalities that both have."""
    model = MMS2SModel(config)
    if parent is None:
        return model
    transfer_weights(parent.state_dict(), parent.config, model, config)
    transferred_names = [config.modality_names[index] for index in match_modalities(parent.config, config)]
    new_names = [name for name in config.modality_names if name not in transferred_names]
    logger.info(
        "%d of %d labels keep their weights. Modalities that keep theirs: %s. New modalities: %s.",
        len(match_labels(parent.config, config)),
        config.num_labels,
        ", ".join(transferred_names) or "none",
        ", ".join(new_names) or "none",
    )
    removed_names = [name for name in parent.config.modality_names if name not in config.modality_names]
    if removed_names:
        logger.warning("The data has no %s, so the new model omits that.", " or ".join(removed_names))
    return model


def copy_model(model: MMS2SModel, args: TrainingConfig) -> MMS2SModel:
    """Return a copy of the user's model, with the config fields that `args` determines."""
    model = copy.deepcopy(model)
    model.config.decision = get_decision_rule_name(args.decision_metric)
    model.config.step_dropout = args.step_dropout or model.config.step_dropout
    return model


def initialize_from_data(model: MMS2SModel, dataset: EncodedDataset) -> None:
    """Fit the prior, and the feature statistics that are not fitted yet. Trained weights need to keep theirs."""
    unfitted_names = [
        backbone.name
        for backbone in model.backbones
        if backbone.name in dataset.columns and not backbone.mean.any() and torch.all(backbone.scale == 1)
    ]
    fit_feature_statistics(model, dataset, unfitted_names)
    fit_prior(model, dataset.targets)
