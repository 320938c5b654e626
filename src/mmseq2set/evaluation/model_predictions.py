"""Runs a model on a split, with all of its modalities or without some."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..checkpoints import load_model
from ..data.dataset import PreparedData
from ..features.extraction import encode_split
from ..features.runner import Predictions, get_precision, predict_dataset
from ..model.configuration_mms2s import restrict_label_families
from ..model.decision_rules import compute_confidence
from ..model.errors import check_choice
from ..model.head import apply_decision_rule
from ..model.labels import NEUTRAL_LABEL, LabelSpace
from ..model.modeling_mms2s import MMS2SModel
from .ground_truth import GroundTruth, Report
from .missing_rates import sample_dropped_inputs
from .neutral_sentiment import SENTIMENT_FAMILY, find_polar_sentiments, predict_neutral_sentiment
from .out_of_fold import get_out_of_fold_probabilities
from .predictions import SplitPredictions, compute_array_confidence


class SplitPredictor:
    """A model and the encoded rows of one split. Its predictions cover the dataset's labels, not all of the model's.

    Attributes:
        label_groups: The model's single-label groups whose labels the dataset has.
        label_families: The model's label families, with only the labels that the dataset has.
        unscored_labels: The model's labels that the dataset lacks.
        out_of_fold_probabilities: By row index, those of the rows that the model was trained on.
    """

    def __init__(
        self,
        model: str | Path | MMS2SModel,
        dataset: PreparedData,
        ground_truth: GroundTruth,
        *,
        decision: str | None = None,
        recall: float | None = None,
        threshold: float | None = None,
    ) -> None:
        self.model = load_model(model)
        config = self.model.config
        run = config.run or {}
        self.rule = config.get_decision_rule(decision, recall, threshold)
        self.rule_description: Report = {"decision": decision or config.decision}
        for name, value in (("recall", recall), ("threshold", threshold)):
            if value is not None:
                self.rule_description = {"decision": name, f"asked_{name}": float(value)}
        self.out_of_fold_probabilities = get_out_of_fold_probabilities(self.model, dataset, ground_truth.split)
        self.encoded = encode_split(
            dataset,
            ground_truth.split,
            config,
            encoders=self.model.encoders,
            skip_bad_media=run.get("settings", {}).get("skip_bad_media", False),  # as in the model's training
        )

        # A label that the model lacks is in no row, or `encode_split` would have failed. It reads a column of zeros.
        model_label_ids = {label: label_id for label_id, label in enumerate(config.labels)}
        self.label_ids = [model_label_ids.get(label, -1) for label in ground_truth.labels]
        dataset_labels = set(ground_truth.labels)
        self.unscored_labels = [label for label in config.labels if label not in dataset_labels]
        self.label_groups = {
            name: labels for name, labels in config.label_groups.items() if dataset_labels.issuperset(labels)
        }
        self.label_families = restrict_label_families(config.label_families, ground_truth.labels)
        # Training on several datasets may merge or drop their groups. Each dataset is still scored with its own.
        self.unenforced_groups = [
            ground_truth.get_label_ids(labels).tolist()
            for labels in ground_truth.label_groups.values()
            if "datasets" in run and labels not in self.label_groups.values()
        ]
        self.revise_neutral = None
        if polar_labels := find_polar_sentiments(config.label_families, dataset_labels):
            sentiments = [*polar_labels, NEUTRAL_LABEL]
            sentiment_ids = [ground_truth.labels.index(label) for label in sentiments]
            is_group = bool(np.all((ground_truth.references[:, sentiment_ids] == 1).sum(1) <= 1))
            if is_group:
                self.unenforced_groups.append(sentiment_ids)
            self.revise_neutral = partial(predict_neutral_sentiment, sentiment_ids=sentiment_ids, is_group=is_group)
            families = {name: labels for name, labels in self.label_families.items() if NEUTRAL_LABEL not in labels}
            self.label_families = families | {SENTIMENT_FAMILY: sentiments}

    def get_default_ablations(self) -> list[list[str]]:
        """Return each modality as a list of its own, if the model can be scored without it."""
        if len(self.encoded.columns) == 1 or self.out_of_fold_probabilities:
            return []
        return [[name] for name in self.encoded.columns]

    def find_ablation_rows(self, modalities: Collection[str]) -> np.ndarray:
        """Return the indices of the rows that have any of `modalities`."""
        for name in modalities:
            check_choice("modality to withhold:", name, self.encoded.columns)
        if self.out_of_fold_probabilities:
            raise ValueError("--withhold needs rows that the model was not trained on. Evaluate it on other data.")
        return np.flatnonzero(self.encoded.lengths[:, self.encoded.get_modality_mask(modalities)].any(1))

    def predict_split(self, with_log_probs: bool = False) -> SplitPredictions:
        """Predict every row. With `with_log_probs`, also report the likelihood of the true sets, where it is valid."""
        with_log_probs = with_log_probs and not self.unscored_labels and not self.out_of_fold_probabilities
        # `top_k=1` runs the search, whose coverage is reported.
        output = predict_dataset(
            self.model, self.encoded, self.rule, top_k=int(with_log_probs), with_log_probs=with_log_probs
        )
        if self.out_of_fold_probabilities:
            row_indices = list(self.out_of_fold_probabilities)
            probabilities = torch.tensor(list(self.out_of_fold_probabilities.values()))
            modality_mask = torch.from_numpy(output.modality_mask[row_indices])
            sets = apply_decision_rule(probabilities, self.rule, self.model.config, modality_mask)
            output.probabilities[row_indices] = probabilities
            output.sets[row_indices] = sets
            output.confidence[row_indices] = compute_confidence(sets, probabilities)

        log_likelihood = float(output.log_probs.mean(dtype=float))
        is_bounded = (self.encoded.labels == 1).sum(1) > self.model.head.exact_labels
        metadata = self.rule_description | {
            "precision_mode": get_precision(self.model),
            "training_dataset": _get_training_dataset(self.model.config.run or {}),
            "rows_without_input": int((~self.encoded.lengths.any(1)).sum()),
            "out_of_fold_rows": len(self.out_of_fold_probabilities),
            "label_families": self.label_families,
            "unscored_labels": self.unscored_labels,
            "log_likelihood": log_likelihood if np.isfinite(log_likelihood) else None,
            "rows_with_bounded_likelihood": int(is_bounded.sum()) if with_log_probs else 0,
            "coverage": float(output.coverage.mean()),
        }
        return replace(self._select_dataset_labels(output), metadata=metadata)

    def predict_without(self, modalities: Collection[str], row_indices: np.ndarray) -> SplitPredictions:
        """Predict `row_indices` as if `modalities` were absent."""
        output = predict_dataset(
            self.model, self.encoded, self.rule, row_indices=row_indices, dropped_modalities=modalities
        )
        return self._select_dataset_labels(output)

    def iterate_missing_rates(self, predictions: SplitPredictions) -> Iterator[tuple[float, SplitPredictions]]:
        """Yield each missing rate with the predictions for all rows. `predictions` are those without dropping.

        A row is predicted again only when it loses a modality, so the cost does not grow with the number of rates.
        """
        names = np.array(list(self.encoded.columns))
        contexts = [modality.name for modality in self.model.config.modalities if modality.kind == "context"]
        is_present = (self.encoded.lengths > 0) & ~self.encoded.get_modality_mask(contexts)
        assert predictions.probabilities is not None
        sets = predictions.sets.copy()
        probabilities = predictions.probabilities.copy()
        was_dropped = np.zeros_like(is_present)
        for is_dropped in sample_dropped_inputs(is_present):
            is_changed = (is_dropped != was_dropped).any(1)
            for pattern in np.unique(is_dropped[is_changed], axis=0):
                row_indices = np.flatnonzero(is_changed & (is_dropped == pattern).all(1))
                update = self.predict_without(names[pattern].tolist(), row_indices)
                sets[row_indices] = update.sets
                probabilities[row_indices] = update.probabilities
            was_dropped = is_dropped
            yield float(is_dropped.sum() / is_present.sum()), SplitPredictions(sets.copy(), probabilities.copy())

    def _select_dataset_labels(self, output: Predictions) -> SplitPredictions:
        sets = np.pad(output.sets, [(0, 0), (0, 1)])[:, self.label_ids]
        probabilities = np.pad(output.probabilities, [(0, 0), (0, 1)])[:, self.label_ids]
        if not np.isfinite(probabilities).all():
            raise ValueError("The model's probabilities are not finite, so its weights are damaged. Train it again.")
        if self.revise_neutral:
            self.revise_neutral(sets, probabilities)
        if self.unenforced_groups and not self.rule.thresholds_apply_in_groups:
            label_space = LabelSpace.from_groups(len(self.label_ids), self.unenforced_groups)
            sets = label_space.select_best_in_groups(torch.from_numpy(sets), torch.from_numpy(probabilities)).numpy()
        confidence = compute_array_confidence(sets, probabilities) if self.unscored_labels else output.confidence
        return SplitPredictions(sets, probabilities, confidence)


def _get_training_dataset(run: Report) -> str | None:
    """Return the name of the data that a model, or the members of an ensemble, were trained on."""
    names = dict.fromkeys(member["dataset"] for member in run.get("members", [run]) if member.get("dataset"))
    return " + ".join(names) or None
