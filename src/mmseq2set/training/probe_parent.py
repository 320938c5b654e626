"""What a linear probe takes from a parent checkpoint, and when the starter is that parent."""

import logging
import re
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import STARTER
from ..checkpoints import load_model
from ..model.configuration_mms2s import MMS2SConfig, ModalityConfig
from ..model.conversion import match_labels, match_modalities, transfer_network, transfer_weights
from ..model.fusion import TransformerFusion
from ..model.linear_probe import LinearProbeHead
from ..model.modeling_mms2s import MMS2SModel
from ..model.set_decoders import SetDecoder, SigmoidDecoder
from ..model.union_head import UnionHead
from .arguments import TrainingConfig
from .model_setup import is_model_available
from .stacking import RowFeatures

logger = logging.getLogger(__name__)

# The prefixes of English words for emotions and sentiments.
EMOTION_PREFIXES = (
    *("admir", "afraid", "amuse", "anger", "angry", "annoy", "anticip", "anxi", "bored", "calm", "confus", "contempt"),
    *("curio", "delight", "disappoint", "disgust", "embarrass", "excite", "fear", "frustrat", "grateful", "gratitude"),
    *("grief", "guilt", "happ", "hate", "hope", "irritat", "joy", "love", "negative", "nervous", "neutral", "optimis"),
    *("pessimis", "positive", "pride", "proud", "relie", "remorse", "sad", "scare", "shame", "surpris", "worr"),
)
_HIDDEN_LAYER_KEY = re.compile(r"(head\.(?:hidden_layers|out))\.(\d+)\.(.+)")


def get_label_words(label: str) -> str:
    """Convert a label's name to lowercase words.

    >>> get_label_words("intent:lostOrStolen_card")
    'lost or stolen card'
    """
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label.rpartition(":")[2])
    return " ".join(re.split(r"[\s_/|.-]+", name)).strip().lower() or label


def load_starter_if_suitable(args: TrainingConfig, config: MMS2SConfig) -> MMS2SModel | None:
    """Return the starter if `config` has its frozen encoders, or else if it knows a third of the labels.

    It knows its own labels, and any English word for an emotion. It never replaces an encoder that `args` names.
    """
    if not args.use_starter or args.encoders or not _get_raw_modalities(config):
        return None
    starter_config = MMS2SConfig.from_pretrained(STARTER)
    starter_modalities = _get_raw_modalities(starter_config)
    selected_modalities = _get_raw_modalities(config)
    shared_keys = starter_modalities.keys() & selected_modalities.keys()
    if not shared_keys:
        return None
    matched_ids = match_labels(starter_config, config)
    known_label_count = sum(
        label_id in matched_ids or any(word.startswith(EMOTION_PREFIXES) for word in get_label_words(label).split())
        for label_id, label in enumerate(config.labels)
    )
    knows_labels = 3 * known_label_count >= len(config.labels)
    for name, kind in shared_keys:
        starter_modality = starter_modalities[name, kind]
        model_name = _get_encoder_model(starter_modality)
        if model_name == _get_encoder_model(selected_modalities[name, kind]) and not starter_modality.is_tuned:
            continue
        is_chosen_by_user = getattr(args, f"{kind}_encoder") or (kind == "text" and args.encoder_size != "small")
        if not knows_labels or is_chosen_by_user:
            return None
    # A tuned encoder is loaded with the starter, even if the data lacks its modality.
    needed_modalities = [value for key, value in starter_modalities.items() if key in shared_keys or value.is_tuned]
    selected_models = set(map(_get_encoder_model, selected_modalities.values()))
    if not all(map(is_model_available, set(map(_get_encoder_model, needed_modalities)) - selected_models)):
        return None
    logger.info("The probe uses the starter's encoders, and its predictions as additional features.")
    return load_model("starter", "cpu")


def _get_raw_modalities(config: MMS2SConfig) -> dict[tuple[str, str], ModalityConfig]:
    return {(modality.name, modality.kind): modality for modality in config.modalities if modality.encoder}


def _get_encoder_model(modality: ModalityConfig) -> str:
    assert modality.encoder
    return modality.encoder.model


def is_supported_parent(parent: MMS2SModel) -> bool:
    """Return whether a linear probe can hold the weights of `parent`."""
    is_decoder = type(parent.head) in (SetDecoder, SigmoidDecoder) and type(parent.fusion) is TransformerFusion
    return is_decoder or type(parent.head) in (LinearProbeHead, UnionHead)


def get_shared_modality_names(parent: MMS2SModel, config: MMS2SConfig) -> list[str]:
    """Return the names of the modalities of `config` that have the same features in `parent`."""
    return [config.modality_names[index] for index in match_modalities(parent.config, config)]


def build_inherited_head_options(parent: MMS2SModel, config: MMS2SConfig) -> dict[str, Any]:
    """Return the `head_options` of the modules that a probe with `config` copies from `parent`."""
    shared_names = get_shared_modality_names(parent, config)
    if isinstance(parent.head, UnionHead):
        return {"hidden_layers": [{"modality_name": name, "size": parent.config.hidden_size} for name in shared_names]}
    if not isinstance(parent.head, LinearProbeHead):
        return {"network": shared_names} if shared_names else {}
    parent_options = parent.config.head_options
    layers = [layer for layer in parent_options.get("hidden_layers", []) if layer["modality_name"] in shared_names]
    options: dict[str, Any] = {"hidden_layers": layers}
    if "network" in parent_options and set(parent_options["network"]) <= set(shared_names):
        options["network"] = parent_options["network"]
    return options


@torch.no_grad()
def transfer_parent_weights(parent: MMS2SModel, model: MMS2SModel) -> None:
    """Copy the weights of `parent` into the probe `model`. Only those of a parent probe change its logits."""
    head = cast(LinearProbeHead, model.head)
    weights = parent.state_dict()
    if isinstance(parent.head, LinearProbeHead):
        shared_names = get_shared_modality_names(parent, model.config)
        layer_indices = [
            index for index, layer in enumerate(parent.head.hidden_layers) if layer.modality_name in shared_names
        ]
        transfer_weights(_select_hidden_layers(weights, layer_indices), parent.config, model, model.config)
        return

    backbone_weights = {key: weight for key, weight in weights.items() if key.startswith("backbones.")}
    transfer_weights(backbone_weights, parent.config, model, model.config)
    if isinstance(parent.head, UnionHead):
        parent_indices = match_modalities(parent.config, model.config).values()
        for hidden_layer, parent_index in zip(head.hidden_layers, parent_indices, strict=False):
            projection = hidden_layer.get_submodule("projection")
            projection.load_state_dict(parent.backbones[parent_index].project.state_dict())
    elif head.network:
        transfer_network(parent, model)


def _select_hidden_layers(weights: dict[str, Tensor], layer_indices: list[int]) -> dict[str, Tensor]:
    """Return a probe's state dict with only the hidden layers at `layer_indices`, renumbered from 0."""
    selected_weights = {}
    for key, weight in weights.items():
        match = _HIDDEN_LAYER_KEY.fullmatch(key)
        if not match:
            selected_weights[key] = weight
        elif int(match[2]) in layer_indices:
            selected_weights[f"{match[1]}.{layer_indices.index(int(match[2]))}.{match[3]}"] = weight
    return selected_weights


def project_parent_labels(parent: MMS2SModel, config: MMS2SConfig, states: Sequence[RowFeatures]) -> list[Tensor]:
    """Return the [hidden_size, labels] matrices from the states of the network `parent` to scores for `config.labels`.

    A label that the parent has gets the parent's logit. Any other gets a mixture of the parent's logits, weighted by
    the probabilities that the parent predicts for the label's name.

    Args:
        parent: The parent network.
        config: The probe's config.
        states: The input of a decoder's output layer, or for a `union` head that of each shared modality's readout.
    """
    if isinstance(parent.head, UnionHead):
        output_layers = [parent.head.readouts[index] for index in match_modalities(parent.config, config).values()]
    else:
        output_layers = [parent.head.get_submodule("marginal" if hasattr(parent.head, "marginal") else "out")]
    parent_label_count = len(parent.config.labels)
    parent_label_ids = match_labels(parent.config, config)
    text_name = next((modality.name for modality in parent.config.modalities if modality.kind == "text"), None)
    mixtures = torch.zeros(len(config.labels), parent_label_count)
    if text_name and len(parent_label_ids) < len(config.labels):
        inputs = parent.processor([{text_name: get_label_words(label)} for label in config.labels])
        mixtures = F.normalize(parent.generate_set(top_k=0, **inputs).probabilities.cpu(), 1, dim=1)
    mixtures[list(parent_label_ids)] = torch.eye(parent_label_count)[list(parent_label_ids.values())]

    matrices = []
    for output_layer, state in zip(output_layers, states, strict=True):
        weight = cast(nn.Linear, output_layer).weight[:parent_label_count].T.cpu()
        logit_std = (state.values[state.is_present] @ weight).std(0, correction=0).nan_to_num().clamp_min(1e-3)
        matrices.append((weight / logit_std) @ center_labels(mixtures).T)
    return matrices


def center_labels(vectors: Tensor) -> Tensor:
    """Subtract what the labels' vectors have in common. The divisor lets a single label keep its direction."""
    return vectors - vectors.sum(0) / (len(vectors) + 1)
