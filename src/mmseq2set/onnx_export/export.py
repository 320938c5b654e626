"""Writes the files of an export, verifies its predictions, and only then moves it to the output directory."""

import json
import logging
import re
import shutil
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import cast

import numpy as np
import onnx
import torch
from tokenizers import Tokenizer, normalizers

from .. import STARTER
from ..checkpoints import load_model
from ..data.dataset import PreparedData
from ..data.strings import CP1252_PUNCTUATION
from ..hub.card import is_local_encoder
from ..media.audio_encoder import AudioEncoder
from ..media.vision_encoder import VisionEncoder
from ..model.configuration_mms2s import MMS2SConfig, ModalityConfig
from ..model.cpu_kernels import disable_int8
from ..model.decision_rules import DecisionRule, get_recall_threshold
from ..model.head import EnsembleHead
from ..model.modeling_mms2s import MMS2SModel
from ..model.text_encoder import TextEncoder
from ..utils.arguments import name_arguments_in_errors
from ..utils.files import is_empty_directory, write_directory_atomically
from . import predict
from .graphs import TOKENIZED_KINDS, EncoderGraph, ModelGraph, replace_lstms
from .predict import ExportedModel
from .serialization import convert_to_onnx, quantize_weights, remove_other_inputs, save_graph
from .verification import EXAMPLE_TEXTS, Agreement, generate_rows, measure_agreement, read_validation_rows

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST_FILE_NAME = "export.json"
MAIN_GRAPH_FILE_NAME = "model.onnx"
TEXT_INPUT_NAMES = ("input_ids", "attention_mask")
FLOAT32_TOLERANCE = 0.003
INT8_TOLERANCE = 0.15


@name_arguments_in_errors()
def export_model(
    model: str | Path | MMS2SModel,
    output: str | Path,
    *,
    int8: bool = False,
    check: str | Path | PreparedData | None = None,
    decision: str | None = None,
    recall: float | None = None,
    threshold: float | None = None,
    overwrite: bool = False,
) -> Agreement:
    """Write a model as ONNX graphs, with a script that runs them without PyTorch.

    Args:
        model: A model, a training run's directory, a Hub id or "starter".
        output: The directory to write.
        int8: Whether to quantize the large weights to 8 bits.
        check: A prepared data set, on whose validation rows to compare the export with the model. They are always
            compared on generated rows.
        decision: The name of a threshold rule to store instead of the model's own rule.
        recall: Store the thresholds that find this fraction of the true labels.
        threshold: Store this threshold for every label.
        overwrite: Whether to write into a directory that is not empty. Only files of the same names are replaced.

    Returns:
        The agreement on the validation rows of `check`, or else on the generated rows.

    Raises:
        ValueError: If `output` is not empty, the model or its rule cannot be exported, or the export's probabilities
            differ from the model's. Nothing is written then.
    """
    output = Path(output)
    if output.exists() and not (is_empty_directory(output) or overwrite):
        raise ValueError(f"{output} is not an empty directory. Choose another, or write into it with --overwrite.")
    reference_model = _copy_to_cpu(load_model(model, "cpu"))
    rule = reference_model.config.get_decision_rule(decision, recall, threshold)
    _check_exportable(reference_model, rule)
    replace_lstms(reference_model)
    validation_rows = None if check is None else read_validation_rows(reference_model, check)
    with (
        write_directory_atomically(output, commit_last=MANIFEST_FILE_NAME) as directory,
        disable_int8(),
        torch.autocast("cpu", enabled=False),
    ):
        _write_manifest(reference_model, rule, directory)
        shutil.copyfile(predict.__file__, directory / "predict.py")
        (directory / "CREDITS.md").write_text(_format_credits(reference_model.config), "utf-8")
        agreement = _write_verified_graphs(reference_model, directory, int8)
        if validation_rows is not None:
            agreement = measure_agreement(reference_model, ExportedModel(directory), validation_rows)
    return agreement


def _copy_to_cpu(model: MMS2SModel) -> MMS2SModel:
    """Return a float32 copy of `model` on the CPU. It shares no encoder with `model`, which may be on a GPU."""
    copy = MMS2SModel(deepcopy(model.config))
    copy.load_state_dict(model.state_dict())
    for modality in copy.config.modalities:
        if modality.encoder:
            copy.encoders[modality.name].device = torch.device("cpu")
    return copy.eval()


def _check_exportable(model: MMS2SModel, rule: DecisionRule) -> None:
    is_ensemble = isinstance(model.head, EnsembleHead)
    heads = model.head.member_heads if isinstance(model.head, EnsembleHead) else [model.head]
    if not all(head.has_direct_marginals for head in heads):
        raise ValueError(
            "This model computes its probabilities by a search over sets, which a static graph cannot express. "
            "Train it, or continue from it with --init_from, with `--model marginal_head=true`."
        )
    if rule.get_thresholds is None:
        raise ValueError(
            f"An export predicts by thresholds, but the decision rule is {rule.description}. "
            "Pass `--decision threshold` or `--decision label_thresholds`."
        )
    for modality in model.config.modalities:
        if is_ensemble and modality.is_tuned and modality.kind not in TOKENIZED_KINDS:
            raise ValueError(f"Each member of this ensemble has its own {modality.name} encoder. Export one member.")


def _format_credits(config: MMS2SConfig) -> str:
    """Return the attribution of the training data and of the encoders, whose weights the export contains."""
    run = config.run or {}
    runs = [record for member in run.get("members", [run]) for record in (member, *member.get("parents", ()))]
    paragraphs = ["# Credits"]
    if config.name_or_path == STARTER:
        paragraphs.append("This is the starter model of mmseq2set, which is licensed under CC BY 4.0.")
    paragraphs += [record["credit"] for record in runs if record.get("credit")]
    for modality in config.modalities:
        encoder = modality.encoder
        if encoder and is_local_encoder(encoder):
            paragraphs.append(f"The encoder of {modality.kind} has the weights of a local pretrained model.")
        elif encoder:
            link = f"[{encoder.model}](https://huggingface.co/{encoder.model})"
            paragraphs.append(f"The encoder of {modality.kind} has the weights of {link} at {encoder.revision}.")
    paragraphs.append("The terms of the model, of its data and of its encoders also apply to this export.")
    return "\n\n".join(dict.fromkeys(paragraphs)) + "\n"


def _write_manifest(model: MMS2SModel, rule: DecisionRule, directory: Path) -> None:
    """Write export.json, which `ExportedModel` reads, and the tokenizers that it names."""
    config = model.config
    text_name = next((modality.name for modality in config.modalities if modality.kind == "text"), None)
    descriptions = {modality.name: _describe_modality(model, modality) for modality in config.modalities}
    tokenizer_file_names: dict[str, str] = {}
    for modality in sorted(config.modalities, key=lambda modality: modality.name != text_name):
        if modality.kind in TOKENIZED_KINDS:
            encoder = cast(TextEncoder, model.encoders[modality.name])
            content = _build_tokenizer(encoder).to_str()
            file_name = f"{_get_file_stem(modality)}_tokenizer.json" if tokenizer_file_names else "tokenizer.json"
            file_name = tokenizer_file_names.setdefault(content, file_name)
            (directory / file_name).write_text(content, "utf-8")
            descriptions[modality.name]["tokenizer"] = file_name
            if encoder.settings.name_emoji:  # As normalizers of the tokenizer, each would cost a pass over the text.
                names = {chr(code_point): name for code_point, name in encoder.emoji_names.items()}
                descriptions[modality.name]["emoji_names"] = names
    if text_name:
        descriptions[text_name]["inputs"] = list(TEXT_INPUT_NAMES)
    manifest = {
        "format_version": FORMAT_VERSION,
        "labels": config.labels,
        **_describe_thresholds(config, rule, text_name),
        "groups": {
            group: [label for label in config.labels if label in members]
            for group, members in config.label_groups.items()
        },
        "families": config.label_families,
        "thresholds_apply_in_groups": rule.thresholds_apply_in_groups,
        "graph": "multimodal.onnx" if text_name and len(descriptions) > 1 else MAIN_GRAPH_FILE_NAME,
        "modalities": descriptions,
    }
    (directory / MANIFEST_FILE_NAME).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")


def _describe_thresholds(config: MMS2SConfig, rule: DecisionRule, text_name: str | None) -> dict[str, object]:
    """Return the thresholds of the manifest. A recall has one for each combination of modalities, if it was fitted."""
    assert rule.get_thresholds
    thresholds = rule.get_thresholds(config)
    description: dict[str, object] = {}
    if rule.recall is not None and config.recall_thresholds_by_modalities:
        thresholds_by_modalities = {}
        for key in config.recall_thresholds_by_modalities:
            with suppress(ValueError):  # This combination had too few validation rows for the recall.
                thresholds_by_modalities[key] = get_recall_threshold(rule.recall, config, key.split("+"))
        description["thresholds_by_modalities"] = thresholds_by_modalities
        thresholds = thresholds_by_modalities.get(text_name or "", thresholds)  # model.onnx reads only the text.
    return {"thresholds": np.full(len(config.labels), thresholds).tolist()} | description


def _get_file_stem(modality: ModalityConfig) -> str:
    return re.sub(r"\W", "_", modality.name)


def _describe_modality(model: MMS2SModel, modality: ModalityConfig) -> dict[str, object]:
    name = modality.name
    values_name = f"{name}_input_ids" if modality.kind in TOKENIZED_KINDS else name
    description = {"kind": modality.kind, "inputs": [values_name, f"{name}_mask"], "size": modality.size}
    encoder = model.encoders[name] if modality.encoder else None
    if modality.is_in_context_window:
        text_encoder = cast(TextEncoder, encoder)
        return description | {
            "context_window": text_encoder.settings.context_window,
            "special_tokens": text_encoder.special_token_counts,
            "max_length": text_encoder.segment_length,
        }
    if isinstance(encoder, AudioEncoder):
        description |= {"sampling_rate": encoder.sampling_rate, "window": encoder.segment_length}
    elif isinstance(encoder, VisionEncoder):
        width, height = encoder.image_size
        description |= {"width": width, "height": height, "resample": int(encoder.image_processor.resample)}
        settings = encoder.settings.to_dict()
        description |= {key: settings[key] for key in ("pooling", "steps_per_second") if key in settings}
    else:
        return description
    return description | {"graph": f"{_get_file_stem(modality)}_encoder.onnx"}


def _build_tokenizer(encoder: TextEncoder) -> Tokenizer:
    """Return a tokenizer that normalizes a text as the pipeline and the encoder do. It pads, and never truncates."""
    tokenizer = Tokenizer.from_str(encoder.tokenizer.backend_tokenizer.to_str())
    steps: list[normalizers.Normalizer] = [
        normalizers.Replace(chr(code_point), punctuation) for code_point, punctuation in CP1252_PUNCTUATION.items()
    ]
    steps += [normalizers.Strip(), normalizers.NFC()]
    if encoder.settings.prefix:
        steps.append(normalizers.Prepend(encoder.settings.prefix))
    if tokenizer.normalizer is not None:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.no_truncation()
    tokenizer.enable_padding(pad_id=encoder.tokenizer.pad_token_id or 0)
    return tokenizer


def _write_verified_graphs(model: MMS2SModel, directory: Path, int8: bool) -> Agreement:
    """Write every graph, and compare the export with the model on generated rows."""
    exported_model = ExportedModel(directory)
    rows = generate_rows(model)
    try:
        for name, description in exported_model.modalities.items():
            if "graph" in description:
                logger.info("Converting the encoder of %s.", name)
                _write_graph(_convert_encoder(model, name, rows[3][name]), directory / description["graph"], int8)
        logger.info("Converting the model.")
        graph = _convert_model(model, exported_model)
        _write_graph(graph, directory / MAIN_GRAPH_FILE_NAME, int8)
        if exported_model.config["graph"] != MAIN_GRAPH_FILE_NAME:  # The two graphs share one file of weights.
            (directory / MAIN_GRAPH_FILE_NAME).rename(directory / exported_model.config["graph"])
            remove_other_inputs(graph, TEXT_INPUT_NAMES)
            onnx.save(graph, directory / MAIN_GRAPH_FILE_NAME)
        agreement = measure_agreement(model, exported_model, rows)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The exporter and the runtime have no common exception class.
        raise ValueError(f"This model cannot be exported to ONNX: {str(error.__cause__ or error)[:400]}") from error
    if not agreement.largest_difference <= (INT8_TOLERANCE if int8 else FLOAT32_TOLERANCE):
        advice = "Omit --int8." if int8 else "One of its modules may branch on the shape of its input."
        raise ValueError(
            f"The export's probabilities are off by {agreement.largest_difference:.3f}, so it was discarded. {advice}"
        )
    return agreement


def _convert_encoder(model: MMS2SModel, name: str, example: np.ndarray) -> onnx.ModelProto:
    tuned = model.get_tuned_model(name) if model.config.get_modality(name).is_tuned else None
    graph = EncoderGraph(model.encoders[name], tuned)
    if isinstance(graph.encoder, AudioEncoder):
        inputs = {"input_values": torch.from_numpy(example)}
        return convert_to_onnx(graph, inputs, "features", {"input_values": ["samples"]})
    return convert_to_onnx(graph, {"pixel_values": torch.from_numpy(example[0])}, "features", {})


def _convert_model(model: MMS2SModel, exported_model: ExportedModel) -> onnx.ModelProto:
    example_row = {}
    dynamic_axes: dict[str, list[str | None]] = {}
    for modality in model.config.modalities:
        name = modality.name
        axis_names: list[str | None] = ["rows", f"{name}_steps"]
        if modality.is_in_context_window:
            example_row[name] = exported_model.tokenize_conversation(name, EXAMPLE_TEXTS[1])
        elif modality.kind in TOKENIZED_KINDS:
            # The text spans several windows, since the exporter would fix a dimension of size 1.
            text = EXAMPLE_TEXTS[1] * (model.encoders[name].segment_length // 4)
            value = [text] * 2 if modality.kind == "context" else text
            example_row[name] = exported_model.tokenize_texts(name, value)
        else:
            example_row[name] = (np.zeros((5, modality.size), np.float32), np.ones(5, bool))
        if modality.kind == "context":
            axis_names.insert(1, None if modality.is_in_context_window else f"{name}_neighbours")
        dynamic_axes |= dict.fromkeys(exported_model.modalities[name]["inputs"], axis_names)
    inputs = {name: torch.from_numpy(array) for name, array in exported_model.collate_rows([example_row] * 3).items()}
    return convert_to_onnx(ModelGraph(model), inputs, "probabilities", dynamic_axes)


def _write_graph(graph: onnx.ModelProto, path: Path, int8: bool) -> None:
    if int8:
        quantize_weights(graph)
    save_graph(graph, path)
