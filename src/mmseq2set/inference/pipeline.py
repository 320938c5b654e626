"""The `label-set-prediction` pipeline, which the command line, the server and the web page all call.

`__call__` converts its input to rows and splits them into windows. Each window is one batch through three steps:

- `preprocess` transcribes recordings and encodes the rows, with `features.encode_rows`.
- `_forward` runs `MMS2SModel.generate_set` on them, with `features.predict_dataset`.
- `postprocess` builds a prediction dict for each row from the resulting arrays.

This module is loaded together with transformers, so the modules for tables, recordings and explanations are imported
only by the calls that need them.
"""

# The base class declares its steps for dicts of tensors, and its `_load_*` flags as None.
# mypy: disable-error-code="override, assignment"

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, groupby
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from transformers import AutoProcessor, Pipeline

from ..data.context import CONTEXT_WINDOW, CONVERSATION_MODALITIES, OWN_CONTEXT
from ..features.dataset import EncodedDataset
from ..features.extraction import encode_rows
from ..features.runner import Predictions, iterate_batches, predict_dataset
from ..model.configuration_mms2s import MMS2SConfig
from ..model.decision_rules import DecisionRule, get_recall_threshold
from ..model.errors import RowError, check_choice
from ..model.labels import build_label_fields, check_family
from ..model.layers import masked_mean
from ..model.modeling_mms2s import MMS2SModel
from ..model.pipeline_mms2s import IGNORED_OPTIONS
from ..model.processing_mms2s import MMS2SProcessor
from ..model.sentences import LongText
from ..model.text_encoder import TextEncoder
from .revision import list_texts, replace_probabilities, revise_long_texts, select_family
from .rows import (
    COLUMNS_KEY,
    IN_SAMPLE_KEY,
    NO_INPUT_NOTE,
    NOTES_KEY,
    OUT_OF_FOLD_KEY,
    PREPARED_KEY,
    PRIOR_NOTE,
    RECORDING_KEYS,
    SKIPPED_KEY,
    TRANSCRIPT_KEY,
    Prediction,
    Row,
    build_rows,
    convert_series_row,
    drop_bad_files,
    drop_unreadable_files,
    get_input_kinds,
    is_recording,
    is_single_input,
    split_into_windows,
)

if TYPE_CHECKING:
    from ..media.transcription import Transcriber
    from .explanations import Explanation
    from .jobs import Journal
    from .timelines import ProgressCallback

logger = logging.getLogger(__name__)

TASK = "label-set-prediction"
DEFAULT_WINDOW_ROWS = 1024
DECISION_OPTIONS = ("decision", "recall", "threshold")
UNKNOWN_CHARACTERS_NOTE = "The text has characters that the encoder cannot represent"
WORDS_AND_VOICE = {"words": "text", "voice": "audio"}


@dataclass(frozen=True)
class PredictionOptions:
    """The keyword arguments of `pipeline(...)` and of a call.

    Attributes:
        decision: The name of a decision rule to use instead of the stored one.
        recall: Predict sets that contain this fraction of a row's true labels, on average.
        threshold: Predict the labels whose probability exceeds this.
        family: The only family of labels to report, such as `emotion`. The default is all labels.
        top_k: The number of most probable sets to list.
        explain: Whether to add `explanations`.
        embed: Whether to add `embedding`, the mean standardized features of each modality.
        transcribe: Whether to transcribe a recording for a missing text. By default the model's config decides.
        language: The spoken language, which is detected by default.
        sampling_rate: The rate of audio arrays that state none, outside tables. The default is 16 kHz.
        timeline: Whether to predict each utterance of a recording. By default its duration decides.
        split_channels: Whether the two channels of a recording are two speakers. It implies `timeline`.
        skip_bad_media: Whether an unreadable media file counts as absent instead of raising an error.
        split: The split of a data set. The default is `test`, or the only split.
        out_of_fold: Whether the rows of a held-out split that the model trained on get their cross-validation
            predictions, so that scoring them is valid.
        keep_columns: Whether to add `columns`, with the row's input cells or its file name.
        text_column: The table column that contains the text.
        encoding: The character encoding of a table or a transcript.
        header: Whether a table has a header row, which is detected by default.
        header_rows: The number of header rows of a table.
        sheet: The worksheet of a workbook.
        read_cache: Whether to read the feature cache. By default only a prepared data set does.
        progress: A callback `(step, completed, total)` for timelines.
        journal: The store of finished predictions of a resumable job.
    """

    decision: str | None = None
    recall: float | None = None
    threshold: float | None = None
    family: str | None = None
    top_k: int = 5
    explain: bool = False
    embed: bool = False
    transcribe: bool | None = None
    language: str | None = None
    sampling_rate: int | None = None
    timeline: bool | None = None
    split_channels: bool = False
    skip_bad_media: bool = False
    split: str | None = None
    out_of_fold: bool = True
    keep_columns: bool = False
    text_column: str | None = None
    encoding: str | None = None
    header: bool | None = None
    header_rows: int | None = None
    sheet: str | None = None
    read_cache: bool | None = None
    progress: "ProgressCallback | None" = None
    journal: "Journal | None" = None


@dataclass
class ModelInputs:
    """The result of `preprocess`: a batch of rows and their encoding."""

    rows: list[Row]
    dataset: EncodedDataset


@dataclass
class ModelOutputs:
    """The result of `_forward`.

    Attributes:
        inputs: The batch.
        predictions: The arrays of all its rows.
        rule: The decision rule that selected their sets.
        family: The only family of labels to report, or None for all labels.
        long_texts: The sentences of each long text, by row index.
        words_and_voice_rows: The indices of the rows that have both raw text and raw audio.
        words_and_voice: The arrays of those rows from the text alone and from the audio alone, by field name.
        explanations: For each row, the explanations by label, if requested.
        embeddings: The [rows, size] mean standardized features by modality, if requested.
    """

    inputs: ModelInputs
    predictions: Predictions
    rule: DecisionRule
    family: str | None = None
    long_texts: Mapping[int, LongText] = field(default_factory=dict)
    words_and_voice_rows: list[int] = field(default_factory=list)
    words_and_voice: dict[str, Predictions] = field(default_factory=dict)
    explanations: "list[dict[str, Explanation]] | None" = None
    embeddings: dict[str, np.ndarray] | None = None


class LabelSetPipeline(Pipeline):
    """Predicts a set of labels for each input.

    >>> classify = pipeline("label-set-prediction", model=mmseq2set.STARTER)
    >>> classify("Thank you so much!")["labels"]
    ['gratitude']

    Args:
        model: The model.
        processor: The model's processor or its path. It is only checked, since the model has its own.
        feature_extractor: transformers' other name for `processor`.
        transcriber: The Hub id or directory of a Whisper model.
        **kwargs: The arguments of `transformers.Pipeline`, and default values for the `PredictionOptions`.

    Raises:
        ValueError: If `model` is not an mmseq2set model, or `processor` does not match it.
    """

    _load_processor = False
    _load_feature_extractor = False
    _load_tokenizer = False
    _load_image_processor = False
    _load_video_processor = False

    model: MMS2SModel
    process_count = 1  # The number of processes that share each window.

    def __init__(
        self,
        model: MMS2SModel,
        processor: MMS2SProcessor | str | os.PathLike | None = None,
        feature_extractor: MMS2SProcessor | None = None,
        transcriber: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(model, MMS2SModel):
            raise ValueError(f"The {TASK} pipeline needs an mmseq2set model; got a {type(model).__name__}.")
        processor = processor or feature_extractor or model.processor
        if isinstance(processor, str | os.PathLike):
            processor = AutoProcessor.from_pretrained(processor, trust_remote_code=False)
        if getattr(processor, "modalities", None) != model.processor.modalities:
            raise ValueError("`processor` has other modalities or encoders than the model. Omit that argument.")
        self.default_options = PredictionOptions()
        self.transcriber_name = transcriber
        self._transcribers: dict[str | None, Transcriber] = {}
        super().__init__(model, processor=cast(Any, processor), task=kwargs.pop("task", TASK), **kwargs)
        self.default_options = self._forward_params["options"]

    def __call__(self, inputs: Any = None, *, batch_size: int | None = None, **kwargs: Any) -> Any:
        """Predict the labels of one input or of many.

        Args:
            inputs: A text, a dict by modality or the `Path` of a media file; an iterable of those; a `datasets` object
                or a data frame; or the `Path` of a table, a directory or a prepared data set.
            batch_size: The maximum number of rows to read before predicting them.
            **kwargs: `PredictionOptions`. Without `inputs`, also one row's values by modality.

        Returns:
            A prediction dict for one input, a list for a list or tuple, and otherwise an iterator.

        Raises:
            ValueError: If an option or a row is invalid. For a list, the error's `answers` attribute has the
                predictions of the preceding rows.
        """
        if inputs is None:
            names = list(get_input_kinds(self.model.config))
            names += [CONTEXT_WINDOW, OWN_CONTEXT] if self.model.config.has_context_windows else []
            inputs = {name: kwargs.pop(name) for name in names if name in kwargs}
        inputs = convert_series_row(inputs, self.model.config)
        kwargs.pop("num_workers", None)  # Media decoding has its own threads.
        if batch_size is None:
            batch_size = self._batch_size or DEFAULT_WINDOW_ROWS
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1; got {batch_size}.")
        rows, options = self.read_rows(inputs, self.resolve_options(**kwargs))
        predictions = self._stream_predictions(rows, batch_size, options)
        if is_single_input(inputs):
            (prediction,) = predictions
            return prediction
        if not isinstance(inputs, list | tuple):
            return predictions
        finished: list[Prediction] = []
        try:
            finished.extend(predictions)
        except (ValueError, OSError) as error:
            vars(error)["answers"] = finished
            raise
        return finished

    def preprocess(self, input_: Any, options: PredictionOptions | None = None) -> ModelInputs:
        """Transcribe and encode a batch.

        Args:
            input_: A list of rows or inputs, or one input.
            options: The call's options. The default is the pipeline's.

        Returns:
            The rows with their transcripts and notes, and their encoding.

        Raises:
            RowError: If a row is invalid. Its `row` is the index in the batch.
        """
        options = options or self.default_options
        rows = [input_] if is_single_input(input_) else input_
        if not all(isinstance(row, dict) and "id" in row for row in rows):  # The caller is not `__call__`.
            rows = list(build_rows(rows, self.model.config, options.sampling_rate))
        if any(map(_has_speech_file, rows)):
            from .speech import preprocess_speech

            transcriber = self._get_transcriber(options.language)
            updates = preprocess_speech(rows, self.model.config, transcriber, options.transcribe, options.encoding)
            rows = [row | update for row, update in zip(rows, updates, strict=True)]
        return self._encode_batch(rows, options)

    def _encode_batch(self, rows: list[Row], options: PredictionOptions) -> ModelInputs:
        dataset = encode_rows(self.model, rows, cache="read" if options.read_cache else "off")
        return ModelInputs(_add_unknown_character_notes(self.model, rows), dataset)

    def _forward(self, input_tensors: ModelInputs, options: PredictionOptions | None = None) -> ModelOutputs:
        """Run the model on the result of `preprocess`."""
        options = options or self.default_options
        model = self.model
        dataset = input_tensors.dataset
        rule = model.config.get_decision_rule(options.decision, options.recall, options.threshold)
        predictions = predict_dataset(model, dataset, rule, top_k=0 if options.family else options.top_k)
        outputs = ModelOutputs(input_tensors, predictions, rule, options.family)
        outputs.long_texts = revise_long_texts(model, list_texts(input_tensors.rows), predictions, rule, options.top_k)
        if options.family:
            select_family(predictions, options.family, model.config, options.top_k)
        if all(map(model.config.has_raw_modality, WORDS_AND_VOICE.values())):
            self._predict_words_and_voice(outputs, rule)
        if options.explain:
            from .explanations import explain_predictions

            outputs.explanations = explain_predictions(model, input_tensors.rows, dataset, predictions)
        if options.embed:
            outputs.embeddings = compute_embeddings(model, dataset)
        self._substitute_out_of_fold(outputs, options.top_k)
        return outputs

    def postprocess(self, model_outputs: ModelOutputs) -> list[Prediction]:
        """Build the prediction dicts of a batch.

        Args:
            model_outputs: The result of `_forward`.

        Returns:
            A prediction for each row, in order.
        """
        config = self.model.config
        family = model_outputs.family
        arrays = model_outputs.predictions
        dataset = model_outputs.inputs.dataset
        modality_names = list(dataset.columns)
        predictions = []
        for row, label_fields, confidence, top_sets, coverage, is_present in zip(
            model_outputs.inputs.rows,
            build_label_fields(arrays.sets, arrays.probabilities, config, family),
            arrays.confidence.tolist(),
            arrays.top_sets,
            arrays.coverage.tolist(),
            (dataset.lengths > 0).tolist(),
            strict=True,
        ):
            prediction: Prediction = {
                "id": row["id"],
                **label_fields,
                "confidence": confidence,
                "top_sets": [{"labels": list(labels), "probability": probability} for labels, probability in top_sets],
                "coverage": coverage,
                "modalities": list(compress(modality_names, is_present)),
            }
            predictions.append(prediction | _build_metadata_fields(row))

        for field_name, field_arrays in model_outputs.words_and_voice.items():
            field_values = build_label_fields(field_arrays.sets, field_arrays.probabilities, config, family)
            for row_index, label_fields in zip(model_outputs.words_and_voice_rows, field_values, strict=True):
                predictions[row_index][field_name] = label_fields

        for row_index, long_text in model_outputs.long_texts.items():
            predictions[row_index]["sentences"] = long_text.build_sentence_fields(model_outputs.rule, config, family)

        # Neighbouring turns and a speaker's name qualify a row's input, and are not an input on their own.
        input_names = set(modality_names).difference(CONVERSATION_MODALITIES) or set(modality_names)
        for row_index, prediction in enumerate(predictions):
            if model_outputs.explanations is not None:
                prediction["explanations"] = model_outputs.explanations[row_index]
            if model_outputs.embeddings is not None:
                embeddings = model_outputs.embeddings
                prediction["embedding"] = {
                    name: embeddings[name][row_index].tolist() for name in prediction["modalities"]
                }
            if PREPARED_KEY in model_outputs.inputs.rows[row_index]:
                if not prediction["modalities"]:
                    prediction.setdefault("notes", []).append(PRIOR_NOTE)
            elif input_names.isdisjoint(prediction["modalities"]):
                _clear_labels(prediction)
        return predictions

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, object], dict[str, object], dict[str, object]]:
        options = self.resolve_options(**kwargs)
        return {"options": options}, {"options": options}, {}

    def resolve_options(self, **kwargs: Any) -> PredictionOptions:
        """Merge a call's options into the pipeline's, and validate the result against the model.

        Args:
            **kwargs: Fields of `PredictionOptions`. `top_k=None` is the default. The `padding` and `truncation` of
                transformers' pipelines have no effect, since every token is read.

        Returns:
            The options of the call.

        Raises:
            ValueError: If a name is unknown, or the model does not support a value.
        """
        kwargs = {name: value for name, value in kwargs.items() if name not in IGNORED_OPTIONS}
        if kwargs.get("top_k") is None:
            kwargs.pop("top_k", None)
        for name in kwargs:
            check_choice("option", name, PredictionOptions.__dataclass_fields__)
        if any(kwargs.get(name) is not None for name in DECISION_OPTIONS):
            kwargs = dict.fromkeys(DECISION_OPTIONS) | kwargs
        options = replace(self.default_options, **kwargs)
        config = self.model.config
        config.get_decision_rule(options.decision, options.recall, options.threshold)
        check_family(options.family, config)
        if options.language:
            self._get_transcriber(options.language)  # The constructor validates the language.
        if options.split_channels and options.timeline is False:
            raise ValueError("`split_channels` requires a timeline; got timeline=False. Omit one of the two options.")
        if options.timeline or options.split_channels:
            from .timelines import supports_timelines

            if not supports_timelines(config):
                raise ValueError("A timeline needs a model that reads raw text or audio. Omit the option.")
            if options.transcribe is False and not any(map(config.has_raw_modality, RECORDING_KEYS)):
                raise ValueError("This model reads only text, so its timeline needs transcripts; got transcribe=False.")
        return options

    def read_rows(self, inputs: object, options: PredictionOptions) -> tuple[Iterator[Row], PredictionOptions]:
        """Convert the input of a call to rows.

        Args:
            inputs: As for a call.
            options: The call's options.

        Returns:
            The rows, and `options` with the defaults that depend on the input.

        Raises:
            ValueError: If an option does not apply to this type of input.
        """
        is_python_value = is_single_input(inputs) or isinstance(inputs, list | tuple | Iterator)
        if is_python_value and not (options.keep_columns or options.split or options.text_column):
            items: Any = [inputs] if is_single_input(inputs) else inputs
            return build_rows(items, self.model.config, options.sampling_rate), options

        from .inputs import is_prepared_dataset, read_rows

        if is_prepared_dataset(inputs):  # Its rows are predicted as in training and evaluation.
            options = replace(options, timeline=bool(options.timeline), read_cache=options.read_cache is not False)
        return read_rows(inputs, self.model, options), options

    def _stream_predictions(
        self, rows: Iterable[Row], max_rows: int, options: PredictionOptions
    ) -> Iterator[Prediction]:
        """Yield a prediction for each row, one window at a time, and finally log how many rows have each warning."""
        row_count = 0
        warning_counts: Counter[str] = Counter()
        predict_window = partial(self._predict_window, options=options)
        for window in split_into_windows(rows, max_rows, self.process_count):
            input_columns = [row.pop(COLUMNS_KEY, None) for row in window]
            if options.journal:
                predictions = options.journal.memoize("predict", window, predict_window)
            else:
                predictions = predict_window(window)
            for row, columns, prediction in zip(window, input_columns, predictions, strict=True):
                row_count += 1
                warning_counts.update(self._collect_warnings(row, prediction))
                if columns is not None:
                    prediction["columns"] = columns
                yield prediction
        for warning, count in warning_counts.items():
            if row_count > 1:
                logger.warning("%s of %s rows: %s", f"{count:,}", f"{row_count:,}", warning)
            elif "notes" not in prediction:
                logger.warning("Note: %s", warning)

    def _predict_window(self, rows: list[Row], options: PredictionOptions) -> Iterator[Prediction]:
        """Yield a prediction for each row. A recording that gets a timeline is a batch of its own."""
        if options.skip_bad_media:
            rows = drop_unreadable_files(rows, self.model.config)
        for has_timeline, consecutive_rows in groupby(rows, partial(self._needs_timeline, options=options)):
            group = list(consecutive_rows)
            batches = [[row] for row in group] if has_timeline else [group]
            for batch in batches:
                yield from self._predict_until_error(batch, options)

    def _predict_until_error(self, rows: list[Row], options: PredictionOptions) -> Iterator[Prediction]:
        """Yield the predictions of a batch. Those before an invalid row precede the error, which names the row's id."""
        try:
            predictions = self._predict_batch(rows, options) if rows else []
        except RowError as error:
            row_index = int(error.row)
            row = rows[row_index]
            yield from self._predict_until_error(rows[:row_index], options)
            repaired_row = row
            if options.skip_bad_media:
                repaired_row = drop_bad_files(row, self.model.config, partial(self._find_decoding_error, options))
            if repaired_row is row:
                raise RowError(row["id"], error.message) from error
            yield from self._predict_until_error([repaired_row], options)
            yield from self._predict_until_error(rows[row_index + 1 :], options)
        else:
            yield from predictions

    def _predict_batch(self, rows: list[Row], options: PredictionOptions) -> list[Prediction]:
        if self._needs_timeline(rows[0], options):
            return [self._predict_timeline(rows[0], options)]
        return self.postprocess(self.forward(self.preprocess(rows, options), options=options))

    def _find_decoding_error(self, options: PredictionOptions, name: str, value: object) -> str | None:
        """Return the error of predicting one file alone. This finds damage that only a full decode detects."""
        try:
            self._predict_batch([{"id": name, name: value}], options)
        except RowError as error:
            return error.message
        return None

    def _needs_timeline(self, row: Row, options: PredictionOptions) -> bool:
        if not _has_speech_file(row):
            return False

        from .timelines import needs_timeline

        return needs_timeline(row, self.model.config, options.split_channels or options.timeline, options.transcribe)

    def _predict_timeline(self, row: Row, options: PredictionOptions) -> Prediction:
        from .timelines import predict_timeline

        return predict_timeline(
            row,
            self.model.config,
            transcriber=self._get_transcriber(options.language),
            predict=lambda rows: self.postprocess(self.forward(self._encode_batch(rows, options), options=options)),
            transcribe=options.transcribe,
            split_channels=options.split_channels,
            top_k=options.top_k,
            progress=options.progress,
            memoize=options.journal.memoize if options.journal else None,
            encoding=options.encoding,
        )

    def _get_transcriber(self, language: str | None) -> "Transcriber":
        from ..media.transcription import DEFAULT_MODEL, Transcriber

        if language not in self._transcribers:
            self._transcribers[language] = Transcriber(self.transcriber_name or DEFAULT_MODEL, self.device, language)
        return self._transcribers[language]

    def _predict_words_and_voice(self, outputs: ModelOutputs, rule: DecisionRule) -> None:
        """Predict the rows that have both raw text and raw audio from each of the two alone."""
        dataset = outputs.inputs.dataset
        lengths = dataset.lengths[:, dataset.get_modality_mask(WORDS_AND_VOICE.values())]
        row_indices = np.flatnonzero(lengths.all(axis=1))
        if not len(row_indices):
            return
        outputs.words_and_voice_rows = row_indices.tolist()
        for field_name, modality_name in WORDS_AND_VOICE.items():
            other_names = dataset.columns.keys() - {modality_name}
            modality_rule = rule if _supports_modality(rule, self.model.config, modality_name) else None
            predictions = predict_dataset(
                self.model, dataset, modality_rule, row_indices=row_indices, dropped_modalities=other_names
            )
            if modality_name == "text":
                texts = list_texts([outputs.inputs.rows[row_index] for row_index in row_indices])
                revise_long_texts(self.model, texts, predictions, modality_rule)
            outputs.words_and_voice[field_name] = predictions

    def _substitute_out_of_fold(self, outputs: ModelOutputs, top_k: int) -> None:
        """Replace the predictions of the rows that the model trained on by those of its cross-validation."""
        rows = outputs.inputs.rows
        row_indices = [row_index for row_index, row in enumerate(rows) if row.get(OUT_OF_FOLD_KEY)]
        if not row_indices:
            return
        config = self.model.config
        probabilities = np.array([rows[row_index][OUT_OF_FOLD_KEY] for row_index in row_indices], np.float32)
        replace_probabilities(outputs.predictions, row_indices, probabilities, outputs.rule, config)
        if outputs.family:
            select_family(outputs.predictions, outputs.family, config, top_k)

    def _collect_warnings(self, row: Row, prediction: Prediction) -> list[str]:
        """Return the row's warnings for the summary, in wording that is the same for all rows."""
        if "skipped" in prediction:
            return ["A media file is unreadable and counts as absent. The prediction's `notes` give the cause."]
        if IN_SAMPLE_KEY in row:
            return ["The model trained on this row, so its prediction says nothing about accuracy."]
        if "notes" in prediction:
            notes = prediction["notes"]
            return [
                f"{UNKNOWN_CHARACTERS_NOTE}." if note.startswith(UNKNOWN_CHARACTERS_NOTE) else note for note in notes
            ]
        if (
            _has_recording(row)
            and "text" not in prediction["modalities"]
            and self.model.config.has_raw_modality("text")
        ):
            return ["The model was given no text. The option `transcribe` would take it from the speech."]
        return []

    def save_pretrained(self, save_directory: str | os.PathLike, **kwargs: Any) -> None:
        """Save the checkpoint. The base class would add a copy of this file, which then needs `trust_remote_code`."""
        self.model.save_pretrained(save_directory, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> str:
        """Publish the checkpoint with `MMS2SModel.push_to_hub`."""
        return self.model.push_to_hub(*args, **kwargs)


@torch.no_grad()
def compute_embeddings(model: MMS2SModel, dataset: EncodedDataset) -> dict[str, np.ndarray]:
    """Return the [rows, size] mean standardized features of each modality, which are zero where it is absent."""
    embeddings = {
        modality.name: np.zeros((len(dataset), modality.size), np.float32) for modality in model.config.modalities
    }
    for row_indices, inputs in iterate_batches(model, dataset):
        for name, (features, mask) in model.extract_features(inputs, standardize=True).items():
            embeddings[name][row_indices] = masked_mean(features.float(), mask).cpu().numpy()
    return embeddings


def _add_unknown_character_notes(model: MMS2SModel, rows: list[Row]) -> list[Row]:
    """Add a note to each row whose text has characters, such as emoji, that the tokenizer does not know."""
    rows = list(rows)
    for modality in model.config.modalities:
        row_indices = [row_index for row_index, row in enumerate(rows) if isinstance(row.get(modality.name), str)]
        if modality.kind != "text" or not row_indices:
            continue
        encoder = cast(TextEncoder, model.encoders[modality.name])
        texts = [rows[row_index][modality.name] for row_index in row_indices]
        for row_index, characters in zip(row_indices, encoder.find_unknown_characters(texts), strict=True):
            if characters:
                notes = [*rows[row_index].get(NOTES_KEY, []), f"{UNKNOWN_CHARACTERS_NOTE}: {characters[:20]}"]
                rows[row_index] = rows[row_index] | {NOTES_KEY: notes}
    return rows


def _supports_modality(rule: DecisionRule, config: MMS2SConfig, modality_name: str) -> bool:
    """Return whether `rule` applies to rows with only this modality. A recall needs a threshold fitted on such rows."""
    try:
        if rule.recall is not None:
            get_recall_threshold(rule.recall, config, [modality_name])
    except ValueError:
        return False
    return True


def _has_recording(row: Row) -> bool:
    return any(is_recording(row.get(name)) and row[name] for name in RECORDING_KEYS)


def _has_speech_file(row: Row) -> bool:
    return _has_recording(row) or row.get("transcript") is not None


def _build_metadata_fields(row: Row) -> Prediction:
    metadata: Prediction = {}
    if TRANSCRIPT_KEY in row:
        metadata["transcript"] = row[TRANSCRIPT_KEY]
    if NOTES_KEY in row:
        metadata["notes"] = list(row[NOTES_KEY])
    if SKIPPED_KEY in row:
        metadata["skipped"] = " ".join(row[SKIPPED_KEY])
        metadata["notes"] = [*metadata.get("notes", []), *(f"Skipped: {error}" for error in row[SKIPPED_KEY])]
    if OUT_OF_FOLD_KEY in row:
        metadata["out_of_fold"] = row[OUT_OF_FOLD_KEY] is not None
    if IN_SAMPLE_KEY in row:
        metadata["in_sample"] = True
    return metadata


def _clear_labels(prediction: Prediction) -> None:
    """Remove the model's prior from a row without input, where it would be mistaken for a prediction."""
    prediction["labels"] = []
    if "families" in prediction:
        prediction["families"] = {family: [] for family in prediction["families"]}
    prediction["probabilities"] = dict.fromkeys(prediction["probabilities"], 0.0)
    prediction["confidence"] = 0.0
    prediction["top_sets"] = []
    prediction.setdefault("notes", [NO_INPUT_NOTE])
    for name in prediction.keys() & {"explanations", "embedding"}:
        prediction[name] = {}
