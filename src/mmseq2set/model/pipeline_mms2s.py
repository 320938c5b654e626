"""The pipeline that a checkpoint carries, for `pipeline(model=..., trust_remote_code=True)` without the package.

It predicts texts and feature arrays. Files, recordings and explanations need the package's `LabelSetPipeline`.
"""

# The base class declares its steps for one input at a time, and its `_load_*` flags as None.
# mypy: disable-error-code="override, assignment"

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any

import numpy as np
import torch
from transformers import Pipeline

from .decision_rules import DecisionRule
from .errors import check_choice, remap_row_errors
from .head import apply_decision_rule
from .labels import build_label_fields, check_family
from .precision import use_prediction_precision
from .processing_mms2s import repair_texts
from .sentences import read_long_texts

DEFAULT_BATCH_SIZE = 32
OPTIONS = ("decision", "recall", "threshold", "family")
IGNORED_OPTIONS = ("padding", "truncation")  # transformers' pipelines need them, while these read every token

type Row = dict[str, Any]


class StandalonePipeline(Pipeline):
    """Gives the `labels`, `families`, `probabilities` and `sentences` of the package's pipeline.

    The options `decision`, `recall`, `threshold` and `family` are as there.
    """

    _load_processor = False
    _load_feature_extractor = False
    _load_tokenizer = False
    _load_image_processor = False
    _load_video_processor = False

    model: Any

    def __call__(self, inputs: Any, *, batch_size: int | None = None, **options: Any) -> Any:
        """Predict the labels of one input or of many.

        Args:
            inputs: A text or a dict by modality, or an iterable of those.
            batch_size: The number of rows in a batch.
            **options: Any of `OPTIONS`.

        Returns:
            A prediction dict for one input, a list for a list or tuple, and otherwise an iterator.

        Raises:
            ValueError: If an option or a row is invalid.
        """
        options = self._sanitize_parameters(**options)[1] or self._forward_params
        is_single_input = isinstance(inputs, str | Mapping)
        batch_size = batch_size or self._batch_size or DEFAULT_BATCH_SIZE
        predictions = self._stream_predictions([inputs] if is_single_input else inputs, batch_size, options)
        if is_single_input:
            return next(predictions)
        return list(predictions) if isinstance(inputs, list | tuple) else predictions

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        options = {name: value for name, value in options.items() if name not in IGNORED_OPTIONS}
        for name in options:
            check_choice("option (the others need `import mmseq2set`)", name, OPTIONS)
        check_family(options.get("family"), self.model.config)
        return {}, options, {}

    def preprocess(self, input_: Iterable[Any]) -> list[Row]:
        """Return a batch of inputs as dicts by modality."""
        modalities = self.model.config.modalities
        text_name = next((modality.name for modality in modalities if modality.kind == "text"), "text")
        rows = [item if isinstance(item, Mapping) else {text_name: item} for item in input_]
        return [{name: repair_texts(row[name]) for name in row.keys() - {"labels", "label"}} for row in rows]

    def _forward(self, input_tensors: list[Row], rule: DecisionRule | None = None) -> Any:
        with torch.no_grad(), use_prediction_precision(self.model):
            return self.model.generate_set(rule, top_k=0, **self.model.processor(input_tensors))

    def postprocess(self, model_outputs: Any, rows: list[Row], rule: DecisionRule, family: str | None) -> list[Row]:
        """Return the prediction of each row, after reading the long texts by sentences."""
        config = self.model.config
        probabilities = model_outputs.probabilities.float().cpu().numpy().copy()
        sets = model_outputs.multi_hot.cpu().numpy().copy()
        long_texts = read_long_texts([row.get("text") for row in rows], probabilities, config, self._predict_texts)
        for row_index, long_text in long_texts.items():
            probabilities[row_index] = long_text.probabilities
            marginals = torch.from_numpy(long_text.probabilities[None])
            sets[row_index] = apply_decision_rule(marginals, rule, config, model_outputs.modality_mask[[row_index]])[0]
        has_no_input = model_outputs.no_input.cpu().numpy()  # such a row would get the prior
        probabilities[has_no_input] = 0
        sets[has_no_input] = False
        predictions = build_label_fields(sets, probabilities, config, family)
        for row_index, long_text in long_texts.items():
            predictions[row_index]["sentences"] = long_text.build_sentence_fields(rule, config, family)
        return predictions

    def _stream_predictions(self, inputs: Iterable[Any], batch_size: int, options: dict[str, Any]) -> Iterator[Row]:
        rule_options = {name: value for name, value in options.items() if name != "family"}
        rule = self.model.config.get_decision_rule(**rule_options)
        for batch in batched(enumerate(inputs), batch_size):
            row_indices, items = zip(*batch, strict=True)
            rows = self.preprocess(items)
            with remap_row_errors(row_indices):
                model_outputs = self._forward(rows, rule)
            yield from self.postprocess(model_outputs, rows, rule, options.get("family"))

    def _predict_texts(self, texts: list[str]) -> np.ndarray:
        outputs = (self._forward([{"text": text} for text in batch]) for batch in batched(texts, DEFAULT_BATCH_SIZE))
        return torch.cat([output.probabilities for output in outputs]).float().cpu().numpy()
