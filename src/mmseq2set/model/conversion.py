"""Converts saved weights: from format 1 to the current format, and to a model with other labels or modalities."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from .configuration_mms2s import MMS2SConfig, ModalityConfig
from .encoders import EncoderRegistry
from .pretrained import HubArguments

# Format 1 stored tuned layers under names of its own. These are the names in BERT and in DistilBERT.
_FORMAT_1_TUNED_NAMES = {
    "query": ("attention.self.query", "attention.q_lin"),
    "key": ("attention.self.key", "attention.k_lin"),
    "value": ("attention.self.value", "attention.v_lin"),
    "out": ("attention.output.dense", "attention.out_lin"),
    "norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "feed_forward.widen": ("intermediate.dense", "ffn.lin1"),
    "feed_forward.narrow": ("output.dense", "ffn.lin2"),
    "feed_forward.norm": ("output.LayerNorm", "output_layer_norm"),
}
_FORMAT_1_TUNED_KEY = re.compile(r"encoders\.(\d+)\.tuned\.(\d+)\.(.+)\.(weight|bias)")
# The keys that contain a modality's index.
_MODALITY_KEY = re.compile(
    r"(backbones|fusion\.encoders|head\.readouts|head\.layers\.\d+\.(?:queries|keys_values|outputs|merge))\.(\d+)\.(.+)"
)
# The keys of tensors with a row for each label, which in some is followed by a row for the stop token.
_LABEL_KEY = re.compile(
    r"head\.(network\.decoder\.)?(embed|out|prior|marginal|prior_logits|readouts|bias|keywords|keyword_weights)\b.*"
)


def load_saved_weights(checkpoint: str, hub_arguments: HubArguments) -> dict[str, Tensor]:
    """Return the state dict of a directory or a Hub repo, from one file or from shards."""
    index = cached_file(
        checkpoint, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False, **hub_arguments
    )
    file_names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {SAFE_WEIGHTS_NAME}
    weights: dict[str, Tensor] = {}
    for file_name in file_names:
        path = cached_file(checkpoint, file_name, **hub_arguments)
        if path is None:
            raise OSError(f"{checkpoint} has no {file_name}")
        weights |= load_state_dict(path)
    return weights


def migrate_weights(weights: Mapping[str, Tensor], encoders: EncoderRegistry) -> dict[str, Tensor]:
    """Rename the weights of a format-1 checkpoint. `encoders` are those of its migrated config."""
    migrated = {}
    for key, weight in weights.items():
        match = _FORMAT_1_TUNED_KEY.fullmatch(key)
        if not match:
            key = re.sub(r"^encoders\.(\d+)\.layers\.", r"fusion.encoders.\1.", key).replace(".reads.", ".outputs.")
            key = re.sub(r"^encoders\.", "backbones.", key)
            migrated[re.sub(r"^decoder\.", "head.", key)] = weight
            continue
        modality_index, tuned_index, module_name, parameter_name = match.groups()
        encoder = encoders[list(encoders.modalities)[int(modality_index)]]
        is_distilbert = encoder.config.model_type == "distilbert"
        stack_name = "transformer.layer" if is_distilbert else "encoder.layer"
        prefix = f"backbones.{modality_index}.tuned.{stack_name}.{encoder.frozen_layers[0] + int(tuned_index)}"
        module_names = ("query", "key", "value") if module_name == "qkv" else (module_name,)
        for name, chunk in zip(module_names, weight.chunk(len(module_names)), strict=True):
            migrated[f"{prefix}.{_FORMAT_1_TUNED_NAMES[name][is_distilbert]}.{parameter_name}"] = chunk.clone()
    return migrated


def check_not_ensemble(config: MMS2SConfig) -> None:
    """Raise a `ValueError` if `config` is that of an ensemble, which cannot be trained further."""
    if config.members:
        raise ValueError("An ensemble cannot be trained further. Continue from each of its runs, and average those.")


def match_modalities(source: MMS2SConfig, target: MMS2SConfig) -> dict[int, int]:
    """Map the index of each modality of `target` to that of the modality of `source` with the same features."""

    def describe_features(modality: ModalityConfig) -> tuple[object, ...]:
        encoder = modality.encoder
        settings = (encoder.model, *encoder.layers, encoder.pooling, encoder.token) if encoder else ()
        return modality.name, modality.size, *settings

    source_indices = {describe_features(modality): index for index, modality in enumerate(source.modalities)}
    descriptions = enumerate(map(describe_features, target.modalities))
    return {index: source_indices[description] for index, description in descriptions if description in source_indices}


def match_labels(source: MMS2SConfig, target: MMS2SConfig) -> dict[int, int]:
    """Map the id of each label of `target` to that of the label of `source` with the same name, in any letter case."""
    source_ids = {label.casefold(): label_id for label_id, label in enumerate(source.labels)}
    source_ids |= {label: label_id for label_id, label in enumerate(source.labels)}
    matches = (source_ids.get(label, source_ids.get(label.casefold())) for label in target.labels)
    return {label_id: source_id for label_id, source_id in enumerate(matches) if source_id is not None}


def transfer_calibration(source: MMS2SConfig, target: MMS2SConfig) -> dict[str, list[float]] | None:
    """Return the calibration under which the labels that `target` shares with `source` keep their probabilities."""
    if not source.calibration:
        return None
    label_count = len(target.labels)
    calibration = {"scale": [1.0] * label_count, "bias": [0.0] * label_count}
    for target_id, source_id in match_labels(source, target).items():
        for name, values in calibration.items():
            values[target_id] = source.calibration[name][source_id]
    return calibration


@torch.no_grad()
def transfer_weights(weights: Mapping[str, Tensor], source: MMS2SConfig, model: nn.Module, target: MMS2SConfig) -> None:
    """Copy into `model` those `weights` of a model with the config `source` that have the same meaning in `target`."""
    check_not_ensemble(source)
    modality_indices = match_modalities(source, target)
    label_ids = match_labels(source, target)
    target_ids = list(label_ids)
    source_ids = list(label_ids.values())
    weights = _derive_marginal_weights(weights, source) | dict(weights)
    for key, weight in model.state_dict().items():
        match = _MODALITY_KEY.fullmatch(key)
        source_key = f"{match[1]}.{modality_indices.get(int(match[2]))}.{match[3]}" if match else key
        if source_key not in weights:
            continue
        source_weight = weights[source_key].to(weight)
        if key in ("head.prior.weight", "head.network.decoder.prior.weight"):  # its columns are labels too
            columns = source_weight[:, source_ids]
            source_weight = source_weight.new_zeros(len(source_weight), weight.shape[1])
            source_weight[:, target_ids] = columns
        # In a custom head, any tensor with as many rows as there are labels is taken to have a row for each label.
        has_label_count = source_weight.shape[:1] == (source.num_labels,) and weight.shape[:1] == (target.num_labels,)
        has_label_rows = _LABEL_KEY.fullmatch(key) or (key.startswith("head.module.") and has_label_count)
        if has_label_rows and source_weight.shape[1:] == weight.shape[1:]:
            weight[target_ids] = source_weight[source_ids]
            weight[target.num_labels :] = source_weight[source.num_labels :]
        elif source_weight.shape == weight.shape:
            weight.copy_(source_weight)


def _derive_marginal_weights(weights: Mapping[str, Tensor], config: MMS2SConfig) -> dict[str, Tensor]:
    """Return the initial weights of a marginal head: the log-odds that the decoder's first step gives each label."""
    marginal_weights = {}
    for name in ("weight", "bias"):
        output = weights.get(f"head.out.{name}")
        if output is not None:
            stop_token = 0 if config.decoder == "sigmoid" else output[-1:]
            marginal_weights[f"head.marginal.{name}"] = output[:-1] - stop_token
    return marginal_weights


@torch.no_grad()
def transfer_network(source: Any, probe: Any) -> None:
    """Copy the `MMS2SModel` `source` into the parent network of `probe`, with its feature normalization."""
    network = probe.head.network
    modality_indices = match_modalities(source.config, probe.config)
    for projection, (probe_index, source_index) in zip(network.projections, modality_indices.items(), strict=True):
        source_backbone = source.backbones[source_index]
        projection.load_state_dict(source_backbone.project.state_dict())
        probe.backbones[probe_index].mean.copy_(source_backbone.mean)
        probe.backbones[probe_index].scale.copy_(source_backbone.scale)
    modules = nn.ModuleDict({"fusion": network.fusion, "head": network.decoder})
    transfer_weights(source.state_dict(), source.config, modules, network.decoder.config)
    for weight in (*network.decoder.out.parameters(), *network.decoder.prior.parameters()):
        weight.zero_()
