"""The probe strategy, for few rows: a linear head on frozen features, with cross-validation as its held-out data."""

import copy
import logging
import re
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from ..data.dataset import PreparedData, get_group_ids
from ..data.schema import IGNORE_INDEX
from ..evaluation.metrics import get_annotated_row_mask
from ..evaluation.out_of_fold import OutOfFoldPredictions
from ..evaluation.significance import compute_score_intervals
from ..features.dataset import EncodedDataset
from ..features.extraction import encode_split
from ..hub.card import MIN_VALIDATION_ROWS
from ..model.configuration_mms2s import HELD_OUT_FIELDS, MMS2SConfig
from ..model.encoders import EncoderRegistry
from ..model.modeling_mms2s import MMS2SModel
from .arguments import TrainingConfig, merge_settings
from .calibration import HeldOutResult, HeldOutSplit
from .model_setup import ARCHITECTURE_FIELDS, build_model_config, find_present_modalities, remove_absent_modalities
from .probe_fitting import LinearProbe
from .probe_parent import get_label_words, load_starter_if_suitable

logger = logging.getLogger(__name__)

MIN_ESTIMATE_GROUPS = 5


class LinearProbeTrainer:
    """Encodes the concatenated `splits` of a data set, and fits and cross-validates a `LinearProbe` on them.

    Args:
        data: The data set.
        splits: The splits to train on.
        args: The run's settings.
        parent: The model of `init_from`. Without one, the starter is used if it suits the labels or the encoders.
        config: The network's config for the same `args`, if it is built already.
    """

    def __init__(
        self,
        data: PreparedData,
        splits: list[str],
        args: TrainingConfig,
        parent: MMS2SModel | None = None,
        config: MMS2SConfig | None = None,
    ) -> None:
        from datasets import concatenate_datasets

        self.data = data
        self.splits = splits
        self.rows = concatenate_datasets([data.split(split) for split in splits])
        self.held_out_indices = np.arange(len(self.rows))
        joined_data = replace(data, splits={"train": self.rows, "validation": self.rows})
        args = replace(args, decoder="probe")
        if config is None:
            config = build_model_config(args, data.schema, [joined_data], parent.config if parent else None)
        self.parent = parent or load_starter_if_suitable(args, config)
        if self.parent:
            # The parent's architecture replaces the one in `args`, which the probe does not use. Its fine-tuned layers
            # stay as they are, so they cannot learn to read context windows.
            args = replace(
                args,
                model={name: value for name, value in args.model.items() if name not in ARCHITECTURE_FIELDS},
                encoders=merge_settings(args.encoders, {"text": {"context_window": None}}),
            )
            config = build_model_config(args, data.schema, [joined_data], self.parent.config)
        config = copy.deepcopy(config)
        config.decoder = "probe"
        config.marginal_head = False
        config.update(HELD_OUT_FIELDS)

        encoders = EncoderRegistry(config.modalities)
        if self.parent:
            encoders.share_encoders(self.parent.encoders)
        for modality in config.modalities:
            if args.use_cpu and modality.encoder:
                encoders[modality.name].device = torch.device("cpu")
        dataset = encode_split(joined_data, "train", config, encoders=encoders, skip_bad_media=args.skip_bad_media)
        present_names = find_present_modalities(config, [dataset])
        remove_absent_modalities(config, present_names)
        self.dataset = dataset.select_modalities(present_names)
        model_encoders = EncoderRegistry(config.modalities)
        model_encoders.share_encoders(encoders)

        self.row_keys = [key for split in splits for key in data.compute_duplicate_keys(split)]
        parent_out_of_fold = OutOfFoldPredictions.load(parent.name_or_path) if parent else None
        parent_probabilities = []
        if parent_out_of_fold:
            parent_probabilities = [parent_out_of_fold.probabilities.get(key) for key in self.row_keys]
        torch.manual_seed(args.seed)
        self.probe = LinearProbe(
            config,
            self.dataset,
            get_group_ids(self.rows),
            data.schema.descriptions,
            self.parent,
            model_encoders,
            parent_probabilities,
            self._get_row_words(config),
            args.seed,
        )

    def _get_row_words(self, config: MMS2SConfig) -> list[tuple[str, ...]]:
        """Return each row's words, unless another modality distinguishes rows with the same text."""
        modalities = [modality for modality in config.modalities if modality.kind != "context"]
        if [modality.kind for modality in modalities] != ["text"]:
            return []
        name = modalities[0].name
        return [_split_words(text or "") for text in self.rows.select_columns(name)[:][name]]

    @cached_property
    def validation_probabilities(self) -> np.ndarray:
        """The uncalibrated probabilities of the validation split, from a probe that is fitted on the train split."""
        train_indices, validation_indices = np.split(np.arange(len(self.dataset)), [len(self.data.split("train"))])
        return self.probe.predict_rows(train_indices, validation_indices)

    def fit_model(self) -> MMS2SModel:
        """Fit on all rows and return the model. Call it only once."""
        return self.probe.fit_model()

    def cross_validate(self) -> HeldOutSplit:
        """Return the out-of-fold probabilities of all rows."""
        return HeldOutSplit(self.build_held_out_dataset(), self.probe.predict_out_of_fold())

    def build_held_out_dataset(self) -> EncodedDataset:
        """Return the rows at `held_out_indices`.

        A row whose text is a label's name or description has no labels in the result. The probe reads those texts in
        every fold, so such a row is never held out.
        """
        dataset = self.dataset
        is_leaked = self._find_label_text_rows()[:, None]
        return replace(
            dataset,
            labels=np.where(is_leaked, IGNORE_INDEX, dataset.labels),
            soft_labels=np.where(is_leaked, IGNORE_INDEX, dataset.targets),
        ).select_rows(self.held_out_indices)

    def _find_label_text_rows(self) -> np.ndarray:
        text_name = self.probe.head.text_name
        if not text_name:
            return np.zeros(len(self.dataset), bool)
        schema = self.data.schema
        label_texts = {
            _split_words(text) for text in [*map(get_label_words, schema.labels), *schema.descriptions.values()]
        }
        texts = self.rows.select_columns(text_name)[:][text_name]
        return np.array([_split_words(text or "") in label_texts - {()} for text in texts])

    def summarize_cross_validation(self, split: HeldOutSplit, result: HeldOutResult) -> dict[str, object]:
        """Log the cross-validation's estimate, and return its part of the run record. Too few rows give no scores."""
        labels = split.dataset.labels
        group_ids = self.probe.group_ids[self.held_out_indices]
        is_scored = get_annotated_row_mask(labels)
        group_count = len(np.unique(group_ids[is_scored]))
        is_cross_validated = len(labels) == len(self.dataset)
        fold_count = len(np.unique(self.probe.folds))
        logger.info(
            "A linear probe was fitted on all %s rows of %s.", f"{len(self.dataset):,}", " + ".join(self.splits)
        )

        scores = {}
        interval = None
        if is_scored.sum() >= MIN_VALIDATION_ROWS and group_count >= MIN_ESTIMATE_GROUPS:
            scores = result.scores
            interval = compute_score_intervals(result.sets, labels, group_ids)["micro_f1"]
            logger.info(
                "%s: micro-F1 %.3f (95%% interval %.3f to %.3f), macro-F1 %.3f.",
                f"Cross-validation in {fold_count} folds" if is_cross_validated else "Validation",
                scores["micro_f1"],
                *interval,
                scores["macro_f1"],
            )
        else:
            logger.warning(
                "Too few rows for an estimate of the model's score: it needs %d labelled rows in %d independent "
                "groups, and there are %d in %d. Near-duplicates are one group, and a row that repeats a label's name "
                "or description does not count.",
                MIN_VALIDATION_ROWS,
                MIN_ESTIMATE_GROUPS,
                is_scored.sum(),
                group_count,
            )
        return {
            "validation": scores,
            "cross_validation": {"folds": fold_count, "splits": self.splits, "micro_f1_interval": interval},
        }

    def collect_out_of_fold(self, result: HeldOutResult) -> OutOfFoldPredictions:
        """Return the calibrated out-of-fold probabilities by row hash, which `evaluate` uses for these rows."""
        return OutOfFoldPredictions(dict(zip(self.row_keys, result.probabilities.tolist(), strict=True)))


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))
