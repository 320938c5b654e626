"""`MMS2SModel`, which predicts a set of labels from any number of modalities.

A batch is padded tensors with masks from start to end, and an absent modality is a mask that is all False. Each
modality has a `Backbone`: its pretrained encoder if it has one, then standardization and a projection to the model's
width. The fusion (by default one Transformer encoder for each modality) transforms those states. The `Head` reads them
and defines a probability distribution over label sets; the built-in heads are decoders that weigh the modalities by
attention. Three things are kept apart: the probability of a set (`forward`, `set_log_prob`), the search for probable
sets, and the decision rule that selects one set for a given metric (both in `generate_set`). A checkpoint holds the
trained weights and only names the frozen ones.

Every checkpoint carries a copy of this directory, so its files import only torch, numpy, transformers and each other.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.utils import CONFIG_NAME, ModelOutput

from .backbone import Backbone, find_tuned_model_owner, parse_inputs
from .configuration_mms2s import MAX_SEARCH_WIDTH, MMS2SConfig
from .conversion import load_saved_weights, migrate_weights, transfer_calibration, transfer_weights
from .decision_rules import DecisionRule
from .encoders import EncoderRegistry, resolve_modality
from .errors import RowError
from .fusion import ModalityStates, TransformerFusion
from .head import EncoderOutput, EnsembleHead, Head, ModuleHead
from .labels import Targets, get_label_space
from .linear_probe import LinearProbeHead
from .pretrained import ENCODER_HUB_ARGUMENTS, HubArguments
from .processing_mms2s import MMS2SProcessor, check_can_push, to_tensor
from .registry import FUSIONS, HEADS
from .saving import CUSTOM_CODE_FILE, LEGACY_CODE_FILES, check_save_directory, find_code_files, save_remote_code
from .set_decoders import Decoder, SequenceDecoder, SetDecoder, SigmoidDecoder
from .union_head import UnionHead

_BUILT_IN_HEADS = {
    "set": SetDecoder,
    "sequence": SequenceDecoder,
    "sigmoid": SigmoidDecoder,
    "probe": LinearProbeHead,
    "union": UnionHead,
}
_CHECKPOINT_HUB_ARGUMENTS = (*ENCODER_HUB_ARGUMENTS, "force_download", "revision", "subfolder")
_PUSH_ARGUMENTS = ("private", "token", "commit_message", "create_pr", "overwrite", "allow_training_data_exposure")


@dataclass
class MMS2SOutput(ModelOutput):
    """The output of `MMS2SModel.forward`.

    Attributes:
        loss: The training loss, if `labels` were passed.
        logits: [rows, labels], each label's log-odds. A custom loss can train on them.
        probabilities: [rows, labels], the sigmoid of `logits`. A `set` or `sequence` decoder without a marginal head
            needs a search for them. A training step with `labels` skips it, so `logits` are then an approximation.
        pooler_output: [rows, hidden_size], one embedding for each row, with `output_hidden_states=True`.
        hidden_states: The fusion's [rows, steps, hidden_size] states for each modality, with the same option.
        attentions: For each modality, the [rows, steps] weights of the decoder's first step, averaged over its heads
            and layers, with `output_attentions=True`.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    probabilities: Tensor | None = None
    pooler_output: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


@dataclass
class SetOutput(ModelOutput):
    """The output of `MMS2SModel.generate_set`.

    Attributes:
        probabilities: [rows, labels], each label's marginal probability.
        labels: The names of each row's predicted labels.
        multi_hot: [rows, labels], the same prediction as booleans.
        top_sets: The label names of each row's most probable sets, in descending order of probability.
        top_set_probabilities: Their probabilities.
        coverage: [rows], the probability mass that the search accounted for exactly. It is 1 if nothing was pruned.
        no_input: [rows], True where a row had no modality and got the prior.
        confidence: [rows], from 0 to 1: about the expected F1 of the prediction.
        log_probs: [rows], the log probability of the reference `labels`, if they were passed.
        modality_mask: [rows, modalities], True where a row has a modality of the config.
    """

    probabilities: Tensor
    labels: list[list[str]] | None = None
    multi_hot: Tensor | None = None
    top_sets: list[list[list[str]]] | None = None
    top_set_probabilities: list[list[float]] | None = None
    coverage: Tensor | None = None
    no_input: Tensor | None = None
    confidence: Tensor | None = None
    log_probs: Tensor | None = None
    modality_mask: Tensor | None = None


class MMS2SModel(PreTrainedModel):
    """Predicts a set of labels from any number of modalities.

    >>> model = AutoModel.from_pretrained(mmseq2set.STARTER)
    >>> processor = AutoProcessor.from_pretrained(mmseq2set.STARTER)
    >>> model.generate_set(**processor(text=["Thank you so much!"])).labels
    [['gratitude']]

    The `inputs` of each method are the processor's output, or each modality by name as [rows, steps, size] features
    with an optional [rows, steps] `<name>_mask`. They may be on any device. A modality that is omitted, or masked
    throughout a row, is absent there.

    Args:
        config: The model's config.
        encoders: The registry of frozen encoders to share with another model.
        encoder_hub_arguments: Arguments such as `token` for downloading the encoders.
    """

    config_class = MMS2SConfig
    config: MMS2SConfig
    base_model_prefix = "mms2s"
    _keep_in_fp32_modules_strict = ["mean", "scale", "tuned"]  # noqa: RUF012  (a rounded mean shifts every feature)
    supports_gradient_checkpointing = True  # in the tuned encoders, which are submodules
    accepts_loss_kwargs = False  # otherwise `Trainer` takes `**inputs` as permission to pass its own arguments

    # The package replaces these when it is imported. Remote code saves in place, and pushes without a model card.
    push_model: ClassVar[Callable[..., str] | None] = None
    stage_directory: ClassVar[Callable[..., AbstractContextManager[Path]] | None] = None

    def __init__(
        self,
        config: MMS2SConfig,
        encoders: EncoderRegistry | None = None,
        encoder_hub_arguments: HubArguments | None = None,
    ) -> None:
        config.check_fields()  # `from_pretrained` applies its overrides after the config has validated itself
        config.modalities = [resolve_modality(modality, encoder_hub_arguments) for modality in config.modalities]
        super().__init__(config)
        self.encoders = encoders or EncoderRegistry(config.modalities, encoder_hub_arguments)
        self._unsaved_buffers: dict[str, Tensor] = {}
        self.head: Head
        if config.members:
            members = [type(self)(member_config, self.encoders) for member_config in config.get_member_configs()]
            self.head = EnsembleHead(config, members)
        else:
            self._create_modules(config)
        if torch.get_default_device().type == "meta":
            # `from_pretrained` replaces non-persistent buffers with uninitialized memory, so it restores these.
            self._unsaved_buffers = dict(self.named_non_persistent_buffers())
        self.post_init()

    def _create_modules(self, config: MMS2SConfig) -> None:
        backbones = [Backbone(config, modality, self.encoders) for modality in config.modalities]
        self.backbones: Any = nn.ModuleList(backbones)
        for backbone in backbones:
            if backbone.tuned is not None:
                _mark_initialized(backbone.tuned)

        self.fusion: nn.Module
        if config.fusion in FUSIONS:
            self.fusion = _create_custom_module(FUSIONS[config.fusion], config, config.fusion_options)
        else:
            self.fusion = nn.Identity() if config.decoder in ("probe", "union") else TransformerFusion(config)
        self.fused_names = list(getattr(self.fusion, "output_names", config.modality_names))

        if config.decoder in HEADS:
            head = _create_custom_module(HEADS[config.decoder], config, config.head_options)
            self.head = head if isinstance(head, Head) else ModuleHead(config, head)
        else:
            self.head = _BUILT_IN_HEADS[config.decoder](config, len(self.fused_names))

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.Linear):
            init.uniform_(module.weight, -(module.in_features**-0.5), module.in_features**-0.5)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight)
        elif isinstance(module, Backbone):
            init.zeros_(module.mean)
            init.ones_(module.scale)
        elif isinstance(module, LinearProbeHead | ModuleHead | UnionHead):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                init.zeros_(tensor)

        output_layers = [getattr(self.head, name, None) for name in ("out", "prior", "marginal")]
        if isinstance(self.head, UnionHead):
            output_layers += self.head.readouts
        if isinstance(module, nn.Linear) and module in output_layers:
            # Start from sets of about two labels, however many labels there are. The last output is the stop token.
            label_count = len(self.config.labels)
            bias = torch.tensor([-math.log(max(1, label_count / 2))] * label_count + [0.0])
            init.copy_(module.bias, bias[: module.out_features])
            if module is getattr(self.head, "prior", None):
                init.zeros_(module.weight)

    def _check_and_adjust_attn_implementation(self, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave the choice and its validation to the tuned encoders, the only modules that it applies to."""
        return attn_implementation

    def _set_gradient_checkpointing(self, enable: bool = True, *args: Any, **kwargs: Any) -> None:
        """Checkpoint without reentrancy, which would lose the gradients of layers above a frozen part."""
        kwargs["gradient_checkpointing_func"] = partial(checkpoint, use_reentrant=False)
        if any(hasattr(module, "gradient_checkpointing") for module in self.modules()):  # frozen encoders need none
            super()._set_gradient_checkpointing(enable, **kwargs)

    def enable_input_require_grads(self) -> None:
        """Do nothing: gradient checkpointing does not need it here, and a tuned part may have no embeddings."""

    @property
    def processor(self) -> MMS2SProcessor:
        """This model's processor, which shares its tokenizers."""
        processor = MMS2SProcessor.from_config(self.config)
        processor.encoders = self.encoders
        return processor

    def get_tuned_model(self, name: str) -> nn.Module | None:
        """Return the trained part of the encoder of the modality `name`, if it has one. Context uses the text's."""
        owner = find_tuned_model_owner(self.config, self.config.get_modality(name))
        return self.backbones[self.config.modality_names.index(owner.name)].tuned

    def extract_features(self, inputs: Mapping[str, object], standardize: bool = False) -> ModalityStates:
        """Run only the pretrained encoders. An ensemble uses those of its first member.

        Args:
            inputs: The keyword inputs of `forward`, as a dict.
            standardize: Whether to return z-scores.

        Returns:
            For each modality, its [rows, steps, size] float32 features, with zeros at the padding, and their mask.
        """
        if isinstance(self.head, EnsembleHead):
            return cast(Self, self.head.members[0]).extract_features(inputs, standardize)
        outputs = {}
        for backbone, modality_input in zip(self.backbones, parse_inputs(inputs, self.encoders), strict=True):
            features, mask = backbone.extract_features(modality_input, self.get_tuned_model(backbone.name))
            features = backbone.standardize_features(features) if standardize else features.float()
            outputs[backbone.name] = (features.where(mask[..., None], 0), mask)
        return outputs

    def encode(self, **inputs: object) -> EncoderOutput:
        """Run the backbones and the fusion, and return the input of the head."""
        if isinstance(self.head, EnsembleHead):
            return self.head.combine_outputs([cast(Self, member).encode(**inputs) for member in self.head.members])
        states = {
            backbone.name: backbone(modality_input, self.get_tuned_model(backbone.name))
            for backbone, modality_input in zip(self.backbones, parse_inputs(inputs, self.encoders), strict=True)
        }
        return self.fuse_states(states)

    def fuse_states(self, states: ModalityStates) -> EncoderOutput:
        """Run the fusion on the output of the backbones."""
        modality_mask = torch.stack([mask[:, 0] for _, mask in states.values()], 1)
        output = self.fusion(states)
        fused_states, auxiliary_loss = output if isinstance(output, tuple) else (output, 0.0)
        if not isinstance(fused_states, dict) or set(fused_states) != set(self.fused_names):
            raise ValueError(
                f"The fusion must return a dict of (states, mask) with the keys {self.fused_names}. "
                "To return other keys, list them in its attribute `output_names`."
            )
        return EncoderOutput({name: fused_states[name] for name in self.fused_names}, modality_mask, auxiliary_loss)

    def forward(
        self,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **inputs: object,
    ) -> MMS2SOutput | tuple[Tensor, ...]:
        """Compute each label's log-odds, and the loss.

        Args:
            labels: [rows, labels]. Each is 0, 1, a soft label between them, or -100 where it is unrated.
            output_hidden_states: Whether to return `pooler_output` and `hidden_states`.
            output_attentions: Whether to return `attentions`.
            return_dict: Whether to return an `MMS2SOutput` instead of a tuple.
            **inputs: The modalities.

        Returns:
            An `MMS2SOutput`.

        Raises:
            ValueError: If an input has the wrong name or shape, or a row has invalid features or labels.
        """
        config = self.config
        # Labels on a device are read before any work is queued there, so that the host does not wait for it.
        targets = None if labels is None else self._parse_labels(labels)
        encoder_output = self.encode(**inputs)
        loss = None
        if targets is not None:
            _check_label_rows(targets, encoder_output)
            if targets.invalid_groups.any():
                row_index, group_index = targets.invalid_groups.nonzero()[0].tolist()
                raise RowError(
                    row_index, f"the group {sorted(config.label_groups)[group_index]!r} takes exactly one label."
                )
            loss = -self.head.compute_objective(encoder_output, targets).mean()
        logits, probabilities = self.head.compute_outputs(encoder_output, search=loss is None or not self.training)
        if loss is not None:
            loss = loss + encoder_output.auxiliary_loss

        pooler_output = None
        hidden_states = None
        if config.output_hidden_states if output_hidden_states is None else output_hidden_states:
            pooler_output = self.head.compute_pooled_output(encoder_output)
            hidden_states = tuple(states for states, _ in encoder_output.states.values())
        attentions = None
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        if output_attentions and isinstance(self.head, Decoder):
            _, position_weights = self.head.compute_attention_weights(encoder_output)
            attentions = tuple(weights[:, 0] for weights in position_weights)
        output = MMS2SOutput(loss, logits, probabilities, pooler_output, hidden_states, attentions)
        return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def set_log_prob(self, labels: Tensor, **inputs: object) -> Tensor:
        """Compute the log probability of a label set for each row.

        Args:
            labels: [rows, labels], as in `forward`.
            **inputs: The modalities.

        Returns:
            [rows]. It is exact for sets of up to 6 labels at least, and a lower bound for larger ones.
        """
        return self._compute_log_probs(self.encode(**inputs), labels)

    def _parse_labels(self, labels: object) -> Targets:
        return Targets.from_labels(to_tensor("labels", labels), get_label_space(self.config))

    def _compute_log_probs(self, encoder_output: EncoderOutput, labels: object) -> Tensor:
        targets = self._parse_labels(labels)
        _check_label_rows(targets, encoder_output)
        return self.head.compute_log_prob(encoder_output, targets)

    @torch.no_grad()
    def generate_set(
        self,
        decision: str | DecisionRule | None = None,
        top_k: int = 5,
        *,
        recall: float | None = None,
        threshold: float | None = None,
        labels: Tensor | None = None,
        num_beams: int | None = None,
        **inputs: object,
    ) -> SetOutput:
        """Predict a set of labels for each row, without dropout.

        Args:
            decision: The name of a decision rule. The default is the rule stored in the config.
            top_k: The number of most probable sets to list. With 0, threshold rules need no search.
            recall: Predict sets that contain this fraction of a row's true labels, on average.
            threshold: Predict the labels whose probability is above this value.
            labels: [rows, labels] reference labels, whose log probability is then returned too.
            num_beams: The width of the search for this call: the paper's K (`config.beam_size`) for the "sequence"
                decoder, and `config.search_width` for the others.
            **inputs: The modalities.

        Returns:
            A `SetOutput`.

        Raises:
            ValueError: If more than one of `decision`, `recall` and `threshold` is set, or an argument is invalid.
        """
        # Remote code has a separate copy of `DecisionRule` for the config, so `isinstance` cannot test for that class.
        rule = (
            self.config.get_decision_rule(decision, recall, threshold) if isinstance(decision, str | None) else decision
        )
        with ExitStack() as stack:
            if num_beams is not None:
                stack.enter_context(self._override_search_width(num_beams))
            if self.training:
                stack.callback(self.train)
                self.eval()
            encoder_output = self.encode(**inputs)
            prediction = self.head.predict_sets(encoder_output, rule, top_k)
            log_probs = None if labels is None else self._compute_log_probs(encoder_output, labels)

        sets = torch.cat([prediction.multi_hot[:, None], prediction.top_sets], 1)
        names = self.get_label_names(sets.flatten(0, 1))
        row_starts = range(0, len(names), sets.shape[1])
        top_set_probabilities = [
            [probability for probability in row if probability > 0] for row in prediction.top_set_probabilities.tolist()
        ]
        top_sets = [
            names[start + 1 : start + 1 + len(probabilities)]
            for start, probabilities in zip(row_starts, top_set_probabilities, strict=True)
        ]
        return SetOutput(
            probabilities=prediction.probabilities,
            labels=[names[start] for start in row_starts],
            multi_hot=prediction.multi_hot,
            top_sets=top_sets,
            top_set_probabilities=top_set_probabilities,
            coverage=prediction.coverage,
            no_input=encoder_output.no_input,
            confidence=prediction.confidence,
            log_probs=log_probs,
            modality_mask=encoder_output.modality_mask,
        )

    @contextmanager
    def _override_search_width(self, num_beams: int) -> Iterator[None]:
        """Set the width of the search in the config of each head, including an ensemble's members."""
        if type(num_beams) is not int or not 1 <= num_beams <= MAX_SEARCH_WIDTH:
            raise ValueError(f"num_beams must be an integer from 1 to {MAX_SEARCH_WIDTH}; got {num_beams!r}.")
        configs = [module.config for module in self.modules() if isinstance(module, Head)]
        saved_fields = [{"beam_size": config.beam_size, "search_width": config.search_width} for config in configs]
        try:
            for config in configs:
                config.update({"beam_size": num_beams, "search_width": num_beams})
            yield
        finally:
            for config, config_fields in zip(configs, saved_fields, strict=True):
                config.update(config_fields)

    def get_label_names(self, sets: Tensor) -> list[list[str]]:
        """Convert [n, labels] booleans to n lists of label names."""
        set_indices, label_ids = sets.cpu().numpy().nonzero()
        names = np.array(self.config.labels, object)[label_ids].tolist()
        offsets = np.searchsorted(set_indices, np.arange(len(sets) + 1)).tolist()
        return [names[start:stop] for start, stop in pairwise(offsets)]

    def _replicate_for_data_parallel(self) -> Self:
        raise RuntimeError(
            "MMS2SModel does not support nn.DataParallel, which `Trainer` selects when one process sees several GPUs. "
            "Start the script with `accelerate launch`, or set CUDA_VISIBLE_DEVICES to one GPU."
        )

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint of any released format.

        Args:
            pretrained_model_name_or_path: A directory or a Hub id.
            *args: As in transformers.
            **kwargs: As in transformers. `token`, `cache_dir` and `local_files_only` also apply to the encoders. With
                another `id2label` and `ignore_mismatched_sizes=True`, labels of the same name keep their weights.

        Returns:
            The model, in evaluation mode.
        """
        name = pretrained_model_name_or_path
        hub_arguments = {key: kwargs[key] for key in _CHECKPOINT_HUB_ARGUMENTS if key in kwargs}
        encoder_hub_arguments = {key: kwargs[key] for key in ENCODER_HUB_ARGUMENTS if key in kwargs}
        saved_config = {} if name is None else cls.config_class.get_config_dict(name, **hub_arguments)[0]
        is_format_1 = saved_config.get("format_version") == 1
        weights = None
        if is_format_1 or (saved_config and kwargs.get("ignore_mismatched_sizes")):
            source_config = cls.config_class.from_dict(saved_config)
            config = kwargs.pop("config", None)
            if not isinstance(config, PreTrainedConfig):
                config, kwargs = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **kwargs)
            has_new_labels = kwargs.get("ignore_mismatched_sizes") and config.labels != source_config.labels
            encoders = EncoderRegistry(source_config.modalities, encoder_hub_arguments)
            if is_format_1 or has_new_labels:
                weights = load_saved_weights(str(name), hub_arguments)
                weights = migrate_weights(weights, encoders) if is_format_1 else weights
                if has_new_labels:
                    new_model = cls(config, encoder_hub_arguments=encoder_hub_arguments)
                    transfer_weights(weights, source_config, new_model, config)
                    weights = new_model.state_dict()
                    config.calibration = transfer_calibration(source_config, config)
                kwargs["state_dict"] = weights
            kwargs |= hub_arguments | {"config": config}

        kwargs.setdefault("use_kernels", False)  # no layer of this model has a kernel on the Hub
        result = super().from_pretrained(
            name if weights is None else None, *args, encoder_hub_arguments=encoder_hub_arguments, **kwargs
        )
        model = result[0] if isinstance(result, tuple) else result
        if weights is not None:
            model.name_or_path = str(name)
            model.config.name_or_path = str(name)
        model._restore_unsaved_buffers()
        return result

    def _restore_unsaved_buffers(self) -> None:
        for key, buffer in self._unsaved_buffers.items():
            module_name, _, buffer_name = key.rpartition(".")
            if not buffer.is_meta:
                setattr(self.get_submodule(module_name), buffer_name, buffer.to(self.get_buffer(key).device))
        for module in self.modules():
            if isinstance(module, MMS2SModel):
                module._unsaved_buffers = {}

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save a complete checkpoint: the trained weights, the config, the processor and the code.

        Args:
            save_directory: A new directory, an earlier checkpoint, or a directory with no file of the same name.
            *args: As in transformers.
            **kwargs: As in transformers. With `push_to_hub=True`, the arguments of `push_to_hub` apply.

        Raises:
            FileExistsError: If saving would replace a file that is not part of an mmseq2set checkpoint.
        """
        if not kwargs.get("is_main_process", True):
            return
        check_save_directory(save_directory)
        push_to_hub = kwargs.pop("push_to_hub", False)  # the base class would create a public repo
        push_arguments = {name: kwargs.pop(name) for name in _PUSH_ARGUMENTS if name in kwargs}
        repo_id = kwargs.pop("repo_id", None) or Path(save_directory).resolve().name
        # Custom modules may share weights, which safetensors stores only as copies.
        weights = kwargs.pop("state_dict", None) or self.state_dict()
        weights = {key: weight if key.startswith("backbones.") else weight.clone() for key, weight in weights.items()}
        kwargs["state_dict"] = weights
        kwargs.setdefault("save_original_format", False)  # it would rename the weights of some tuned encoders

        previous_code_files = find_code_files(save_directory)
        stage_directory = MMS2SModel.stage_directory
        staging = stage_directory(save_directory, commit_last=CONFIG_NAME) if stage_directory else None
        with staging or nullcontext(Path(save_directory)) as directory:
            self.processor.save_pretrained(directory)
            super().save_pretrained(directory, *args, **kwargs)
            save_remote_code(directory, [self.config, *self.config.get_member_configs()])
        replaced_files = previous_code_files & {*LEGACY_CODE_FILES, CUSTOM_CODE_FILE}
        for file_name in replaced_files - find_code_files(save_directory):
            Path(save_directory, file_name).unlink()
        if push_to_hub:
            self.push_to_hub(repo_id, **push_arguments)

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **kwargs: Any) -> str:
        """Publish a complete checkpoint.

        Args:
            repo_id: The repo on the Hub.
            private: Only False publishes to a public repo.
            **kwargs: The further arguments of `mmseq2set.push_model`.

        Returns:
            The URL of the repo.
        """
        if MMS2SModel.push_model:
            return MMS2SModel.push_model(self, repo_id, private=private is not False, **kwargs)
        configs = [self.config, *self.config.get_member_configs()]
        if private is False and any(config.decoder == "probe" for config in configs):
            raise ValueError("A linear probe's weights reveal its training rows. Import mmseq2set to publish it.")
        check_can_push(self.config.modalities, repo_id, private, kwargs.get("token"))
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)


def _check_label_rows(targets: Targets, encoder_output: EncoderOutput) -> None:
    shape = list(targets.soft_labels.shape)
    if shape[0] != encoder_output.row_count:
        raise ValueError(f"labels must be multi-hot, of shape {[encoder_output.row_count, shape[1]]}, not {shape}.")


def _mark_initialized(module: nn.Module) -> None:
    """Make transformers' weight initialization skip `module`, which keeps the values that it was built with."""
    for submodule in module.modules():
        vars(submodule)["_is_hf_initialized"] = True


def _create_custom_module(factory: Callable[..., nn.Module], config: MMS2SConfig, options: dict[str, Any]) -> nn.Module:
    """Build a registered module with real tensors, since a checkpoint holds only those in its state dict."""
    with torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext():
        module = factory(config, **options)
    _mark_initialized(module)
    return module
