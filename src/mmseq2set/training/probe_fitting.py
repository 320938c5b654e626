"""`LinearProbe`: pools a data set's features once, fits them by stacking, and writes the result into a `probe` head."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..features.dataset import EncodedDataset
from ..features.runner import iterate_batches
from ..model.configuration_mms2s import MMS2SConfig
from ..model.conversion import match_labels
from ..model.encoders import EncoderRegistry
from ..model.errors import remap_row_errors
from ..model.labels import get_label_space
from ..model.linear_probe import KEYWORDS_PER_LABEL, LinearProbeHead, pool_features
from ..model.modeling_mms2s import MMS2SModel
from ..model.text_encoder import TextEncoder
from . import fold_networks
from .calibration import compute_probabilities
from .fitting import fit_feature_statistics, fit_prior
from .fold_networks import NetworkWeights, train_fold_networks
from .probe_parent import (
    build_inherited_head_options,
    center_labels,
    get_label_words,
    get_shared_modality_names,
    project_parent_labels,
    transfer_parent_weights,
)
from .stacking import (
    RIDGE_PENALTY,
    RowFeatures,
    StackedModel,
    StackingInputs,
    assign_folds,
    fit_stacked_model,
    merge_near_duplicate_groups,
    select_ridge_penalty,
)

TEN_FOLD_MAX_ROWS = 500  # Above it, cross-validation has 5 folds.
NETWORK_FOLD_COUNT = 5
LABEL_TEXT_BATCH_SIZE = 64

# A modality of features gets hidden layers if this many rows have it, and it is no wider than an embedding.
HIDDEN_LAYER_MIN_ROWS = 100
HIDDEN_LAYER_MAX_INPUT_SIZE = 512
RANDOM_LAYER_SIZE = 1024
RANDOM_BIAS_STD = 0.5


class ViewProjection(NamedTuple):
    """A score that is a linear function of a view. Its weight is later merged into that view's weights."""

    view_index: int
    matrix: Tensor  # [view size, labels]


class TrainedNetwork(NamedTuple):
    """The network of one table of features, and its logits for all rows of the data set."""

    weights: NetworkWeights
    held_out_logits: RowFeatures  # out of fold for the rows that it was trained on
    logits: RowFeatures


class LinearProbe:
    """A model with the `probe` head, and the pooled features of `dataset`, on any subset of which it fits quickly.

    The views are each modality's mean and maximum, then the hidden layers at `view_layer_indices`, then the pooled
    state of the parent's decoder. The scores are the `projections`, then the logits of a parent probe, then the text's
    two keyword similarities, then the logits of the network of each of `table_names`.

    Args:
        config: The model's config, with `decoder="probe"`.
        dataset: The rows.
        group_ids: The group of each row. Near-duplicates are added to each other's group.
        descriptions: A sentence about some of the labels, by label name.
        parent: A network, whose states become further views, or a probe, whose logits become one more score.
        encoders: Loaded encoders to reuse.
        parent_probabilities: For each row that a parent probe was trained on, its out-of-fold probabilities.
        words: The words of each row, by which near-duplicate texts are recognized.
        seed: The seed of the folds and of the networks.
    """

    @torch.no_grad()
    def __init__(
        self,
        config: MMS2SConfig,
        dataset: EncodedDataset,
        group_ids: np.ndarray,
        descriptions: Mapping[str, str],
        parent: MMS2SModel | None = None,
        encoders: EncoderRegistry | None = None,
        parent_probabilities: Sequence[list[float] | None] = (),
        words: Sequence[tuple[str, ...]] = (),
        seed: int = 0,
    ) -> None:
        self.dataset = dataset
        self.seed = seed
        self.label_space = get_label_space(config)
        self.has_probe_parent = parent is not None and parent.config.decoder == "probe"
        self.model = self._create_model(config, parent, encoders)
        self.projections: list[ViewProjection] = []
        if self.head.text_name:
            self._encode_label_texts(self.head.text_name, descriptions)

        views, parent_scores, keyword_scores = self._pool_features()
        if parent and self.has_probe_parent:
            label_ids = match_labels(parent.config, config)
            for row_index, probabilities in enumerate(parent_probabilities):
                if probabilities:
                    logits = torch.tensor(probabilities).logit(1e-6)
                    parent_scores[0].values[row_index, list(label_ids)] = logits[list(label_ids.values())]
        elif parent:
            self._add_parent_projections(parent, views)
        projected_scores = [
            RowFeatures(views[view_index].values @ matrix, views[view_index].is_present)
            for view_index, matrix in self.projections
        ]

        mean_views = [
            views[2 * index] for index, modality in enumerate(config.modalities) if modality.kind != "context"
        ]
        self.group_ids = merge_near_duplicate_groups(group_ids, mean_views, dataset.labels, words)
        self.folds = assign_folds(self.group_ids, 10 if len(dataset) <= TEN_FOLD_MAX_ROWS else 5, seed)
        scores = projected_scores + parent_scores + keyword_scores
        self.inputs = StackingInputs(views, self._select_penalties(views), scores)

    def _create_model(
        self, config: MMS2SConfig, parent: MMS2SModel | None, encoders: EncoderRegistry | None
    ) -> MMS2SModel:
        """Create the model, with the parent's weights if it is a probe, and otherwise with zero logits."""
        columns = self.dataset.columns
        self.nonlinear_names = [
            modality.name
            for modality in config.modalities
            if modality.kind == "features"
            and modality.size <= HIDDEN_LAYER_MAX_INPUT_SIZE
            and np.count_nonzero(columns[modality.name].lengths) >= HIDDEN_LAYER_MIN_ROWS
        ]
        self.table_names = [name for name in self.nonlinear_names if columns[name].lengths.max() == 1]
        inherited_options = build_inherited_head_options(parent, config) if parent else {}
        layers = inherited_options.pop("hidden_layers", [])
        inherited_count = len(layers)
        layers += [{"modality_name": name, "size": RANDOM_LAYER_SIZE} for name in self.nonlinear_names]
        # A parent probe may have trained its layers on these rows, so they count only through its logits.
        self.view_layer_indices = range(inherited_count if self.has_probe_parent else 0, len(layers))
        layers += [{"modality_name": name, "size": fold_networks.HIDDEN_SIZE} for name in self.table_names]
        config.head_options = inherited_options | ({"hidden_layers": layers} if layers else {})

        model = MMS2SModel(config, encoders).eval()
        assert isinstance(model.head, LinearProbeHead)
        self.head = model.head
        for weight in self.get_label_weights():
            weight.zero_()
        for index in range(inherited_count, self.view_layer_indices.stop):
            random_layer = cast(nn.Linear, self.head.hidden_layers[index].projection)
            random_layer.weight.normal_(std=random_layer.in_features**-0.5)
            random_layer.bias.normal_(std=RANDOM_BIAS_STD)
        unfitted_names = set(config.modality_names)
        if parent:
            transfer_parent_weights(parent, model)
            unfitted_names.difference_update(get_shared_modality_names(parent, config))
        fit_feature_statistics(model, self.dataset, unfitted_names)
        return model

    def get_label_weights(self) -> list[Tensor]:
        """Return the weights in which the logits are linear. The first dimension of each is the label."""
        head = self.head
        weights: list[Tensor] = [*head.parameters(recurse=False), *head.readouts.parameters(), *head.out.parameters()]
        if head.network:
            decoder = head.network.decoder
            # Their last row is that of the stop token.
            weights += [weight[:-1] for weight in (*decoder.out.parameters(), *decoder.prior.parameters())]
        return weights

    def _encode_label_texts(self, text_name: str, descriptions: Mapping[str, str]) -> None:
        """Store the labels' names as the head's keywords, and add a projection onto their descriptions."""
        config = self.model.config
        encoder = cast(TextEncoder, self.model.encoders[text_name])

        def encode_texts(texts: list[str]) -> list[Tensor]:
            text_features = []
            for start in range(0, len(texts), LABEL_TEXT_BATCH_SIZE):
                rows = [{text_name: text} for text in texts[start : start + LABEL_TEXT_BATCH_SIZE]]
                features, mask = self.model.extract_features(self.model.processor(rows), standardize=True)[text_name]
                text_features += features[mask].split(mask.sum(1).tolist())
            return text_features

        label_names = [get_label_words(label) for label in config.labels]
        prefix_length = len(encoder.tokenizer.tokenize(encoder.settings.prefix or ""))
        for keywords, name, features in zip(self.head.keywords, label_names, encode_texts(label_names), strict=True):
            positions = [index for index, token in enumerate(encoder.get_step_names(name, len(features))) if token]
            tokens = F.normalize(features[positions[prefix_length:] or positions], dim=1)
            if len(tokens):
                keywords[0] = F.normalize(tokens.mean(0), dim=0)
                keywords[1:] = tokens[torch.arange(KEYWORDS_PER_LABEL - 1) % len(tokens)]

        sentences = [descriptions.get(label) or name for label, name in zip(config.labels, label_names, strict=True)]
        means = torch.stack([features.sum(0) / max(1, len(features)) for features in encode_texts(sentences)])
        view_index = 2 * config.modality_names.index(text_name)
        self.projections.append(ViewProjection(view_index, F.normalize(center_labels(means), dim=1).T))

    def _add_parent_projections(self, parent: MMS2SModel, views: list[RowFeatures]) -> None:
        """Add the predictions of a parent network, as projections of the views that hold its states."""
        config = self.model.config
        first_index = 2 * len(config.modalities)
        view_indices = range(first_index, len(views) - len(self.nonlinear_names))
        if self.head.network:
            view_indices = range(len(views) - 1, len(views))
        if view_indices:
            matrices = project_parent_labels(parent, config, [views[index] for index in view_indices])
            self.projections += map(ViewProjection, view_indices, matrices)

    def _pool_features(self) -> list[list[RowFeatures]]:
        """Return the views, the parent probe's logits and the keyword similarities. The last two may be empty."""
        batch_indices = []
        batches = []
        for row_indices, inputs in iterate_batches(self.model, self.dataset):
            batch_indices.append(row_indices)
            with remap_row_errors(self.dataset.ids), remap_row_errors(row_indices):
                batches.append(self._pool_batch(inputs))
        order = np.concatenate(batch_indices).argsort()

        def concatenate_batches(*parts: RowFeatures) -> RowFeatures:
            values = torch.cat([part.values for part in parts])
            return RowFeatures(values[order], torch.cat([part.is_present for part in parts])[order])

        return [list(map(concatenate_batches, *feature_lists)) for feature_lists in zip(*batches, strict=True)]

    def _pool_batch(self, inputs: dict[str, Tensor]) -> tuple[list[RowFeatures], ...]:
        head = self.head
        encoder_output = self.model.encode(**inputs)
        views = [
            RowFeatures(pooled, mask.any(1))
            for states, mask in encoder_output.states.values()
            for pooled in pool_features(states, mask).chunk(2, 1)
        ]
        views += [RowFeatures(*head.hidden_layers[index](encoder_output.states)) for index in self.view_layer_indices]
        if head.network:
            network_output = head.network(encoder_output.states)
            pooled = head.network.decoder.compute_pooled_output(network_output)
            views.append(RowFeatures(pooled, ~network_output.no_input))
        parent_scores = []
        if self.has_probe_parent:
            parent_scores.append(RowFeatures(head.compute_logits(encoder_output), ~encoder_output.no_input))
        keyword_scores = []
        if head.text_name:
            states, mask = encoder_output.states[head.text_name]
            similarities = head.compute_keyword_similarities(states, mask)
            keyword_scores = [RowFeatures(similarity, mask.any(1)) for similarity in similarities.unbind(-1)]
        return views, parent_scores, keyword_scores

    def _select_penalties(self, views: list[RowFeatures]) -> list[float]:
        """Return each view's ridge penalty. The noise level of given features is unknown, so theirs is selected."""
        view_names = [name for name in self.model.config.modality_names for _ in range(2)]
        view_names += [cast(str, self.head.hidden_layers[index].modality_name) for index in self.view_layer_indices]
        penalties = [RIDGE_PENALTY] * len(views)
        for index, name in enumerate(view_names):
            if name in self.nonlinear_names:
                penalties[index] = select_ridge_penalty(views[index], self.dataset.targets, self.group_ids)
        return penalties

    def _train_networks(self, row_indices: np.ndarray) -> list[TrainedNetwork]:
        """Train the network of each of `table_names` on those of the rows `row_indices` that have the modality."""
        networks = []
        for name in self.table_names:
            # The maximum over a row's only step is that step.
            features, is_present = self.inputs.views[2 * self.model.config.modality_names.index(name) + 1]
            has_modality = is_present.numpy()[row_indices]
            train_indices = row_indices[has_modality] if has_modality.any() else row_indices
            weights, out_of_fold_logits = train_fold_networks(
                features[train_indices],
                self.dataset.targets[train_indices],
                assign_folds(self.group_ids, NETWORK_FOLD_COUNT, self.seed)[train_indices],
                self.label_space,
                self.seed,
            )
            logits = weights.compute_logits(features)
            held_out_logits = logits.index_copy(0, torch.from_numpy(train_indices), out_of_fold_logits)
            networks.append(
                TrainedNetwork(weights, RowFeatures(held_out_logits, is_present), RowFeatures(logits, is_present))
            )
        return networks

    @cached_property
    def networks(self) -> list[TrainedNetwork]:
        """The networks that are trained on all rows."""
        return self._train_networks(np.arange(len(self.dataset)))

    def _extend_inputs(self, scores: list[RowFeatures]) -> StackingInputs:
        return replace(self.inputs, scores=self.inputs.scores + scores)

    def _fit_rows(self, row_indices: np.ndarray, networks: list[TrainedNetwork]) -> StackedModel:
        inputs = self._extend_inputs([network.held_out_logits for network in networks])
        targets = self.dataset.targets
        return fit_stacked_model(inputs, targets, self.group_ids, self.label_space, torch.from_numpy(row_indices))

    def predict_rows(self, train_indices: np.ndarray, test_indices: np.ndarray) -> np.ndarray:
        """Return the uncalibrated probabilities of the rows `test_indices`, after fitting on `train_indices`."""
        networks = self._train_networks(train_indices)
        inputs = self._extend_inputs([network.logits for network in networks])
        logits = self._fit_rows(train_indices, networks).compute_logits(inputs, torch.from_numpy(test_indices))
        return compute_probabilities(logits, self.label_space)

    def predict_out_of_fold(self) -> np.ndarray:
        """Return each row's uncalibrated probabilities from a probe that is fitted without the row's fold.

        The networks are not trained again for each fold: their out-of-fold logits are used.
        """
        inputs = self._extend_inputs([network.held_out_logits for network in self.networks])
        logits = torch.zeros(self.dataset.labels.shape)
        for fold in np.unique(self.folds):
            test_indices = torch.from_numpy(np.flatnonzero(self.folds == fold))
            stacked_model = self._fit_rows(np.flatnonzero(self.folds != fold), self.networks)
            logits[test_indices] = stacked_model.compute_logits(inputs, test_indices)
        return compute_probabilities(logits, self.label_space)

    @torch.no_grad()
    def fit_model(self) -> MMS2SModel:
        """Fit on all rows, write the result into the head's weights, and return the model. Call it only once."""
        head = self.head
        stacked_model = self._fit_rows(np.arange(len(self.dataset)), self.networks)
        score_terms = iter(stacked_model.scores)
        weights = [term.weight for term in stacked_model.views]
        for view_index, matrix in self.projections:
            weights[view_index] = weights[view_index] + matrix * next(score_terms).weight
        biases = [-term.mean @ weight for term, weight in zip(stacked_model.views, weights, strict=True)]

        if self.has_probe_parent:  # The head holds the parent's weights, so scaling them scales the parent's logits.
            parent_term = next(score_terms)
            head.bias.sub_(parent_term.mean)
            for weight in self.get_label_weights():
                weight.movedim(0, -1).mul_(parent_term.weight)
        head.bias.add_(stacked_model.bias)
        modality_names = self.model.config.modality_names
        for index, name in enumerate(modality_names):
            readout = cast(nn.Linear, head.readouts[index])
            readout.weight.add_(torch.cat(weights[2 * index : 2 * index + 2]).T)
            readout.bias.add_(biases[2 * index] + biases[2 * index + 1])
            if name == head.text_name:
                keyword_terms = [next(score_terms), next(score_terms)]
                head.keyword_weights.add_(torch.stack([term.weight for term in keyword_terms], 1))
                readout.bias.sub_(sum(term.weight * term.mean for term in keyword_terms))
        for view_index, layer_index in enumerate(self.view_layer_indices, 2 * len(modality_names)):
            _set_linear_weights(head.out[layer_index], weights[view_index], biases[view_index])
        network_terms = zip(self.networks, score_terms, strict=True)
        for layer_index, (network, term) in enumerate(network_terms, self.view_layer_indices.stop):
            hidden_weight, hidden_bias, output_weight, output_bias = network.weights
            _set_linear_weights(
                head.hidden_layers[layer_index].get_submodule("projection"), hidden_weight, hidden_bias[0]
            )
            output_bias = (output_bias[0] - term.mean) * term.weight
            _set_linear_weights(head.out[layer_index], output_weight * term.weight, output_bias)
        if head.network:
            head.network.decoder.out.weight[:-1] += weights[-1].T
            head.network.decoder.out.bias[:-1] += biases[-1]
        fit_prior(self.model, self.dataset.targets)
        return self.model


def _set_linear_weights(layer: nn.Module, weight: Tensor, bias: Tensor) -> None:
    """Copy an [inputs, outputs] `weight` and its `bias` into a linear layer."""
    layer.load_state_dict({"weight": weight.T, "bias": bias})
