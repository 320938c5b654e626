"""Request and response types. The same types validate a request and describe it in the OpenAPI schema."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    with_config,
)
from typing_extensions import TypedDict

from ..data.schema import MEDIA_KINDS
from ..inference.rows import Row, get_input_kinds
from ..model.configuration_mms2s import MMS2SConfig, ModalityConfig
from ..model.decision_rules import DECISIONS
from ..model.text_encoder import MAX_CHARACTERS
from .forms import Form

type JsonSchema = dict[str, Any]

MAX_ROWS = 1024
MAX_ARRAY_STEPS = 10_000
MAX_CONTEXT_TEXTS = 100
MAX_TOP_K = 100
FILE_KINDS = (*MEDIA_KINDS, "transcript")  # the kinds of inputs whose value is a path

Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]
RowId = Annotated[str, Field(max_length=1000)] | int


@with_config(ConfigDict(extra="forbid"))
class Options(TypedDict, total=False):
    """The pipeline options that a request may set in its query string."""

    top_k: Annotated[int, Field(ge=0, le=MAX_TOP_K, description="The number of most probable label sets to list")]
    explain: Annotated[bool, Field(description="Report how each label changes without a word or a modality")]
    decision: Annotated[Literal[*DECISIONS], Field(description="The decision rule")]  # type: ignore[valid-type]
    recall: Annotated[float, Field(description="Predict sets with this mean recall of a row's true labels")]
    threshold: Annotated[float, Field(description="Predict the labels whose probability exceeds this")]
    family: Annotated[str, Field(description="Report only this family of labels, such as emotion")]
    timeline: Annotated[bool, Field(description="Predict each utterance; by default for a long recording")]
    split_channels: Annotated[bool, Field(description="Read two channels as two speakers")]


@with_config(ConfigDict(extra="forbid"))
class PageOptions(TypedDict, total=False):
    """The pipeline options that the web page may set."""

    timeline: bool
    split_channels: bool
    language: str
    text_column: str
    encoding: str
    header_rows: int
    sheet: str


@with_config(ConfigDict(extra="forbid"))
class SummaryOptions(TypedDict, total=False):
    """The arguments of `summarize` that the web page may set. `group` and `period` are items of `by`."""

    group: str
    period: str
    date_order: str
    text_column: str
    title: str


class LabelSet(TypedDict):
    labels: list[str]
    probability: float


class Sentence(TypedDict):
    """The prediction for `text[start:end]`, with offsets in Unicode code points."""

    start: int
    end: int
    labels: list[str]
    probabilities: dict[str, float]
    families: NotRequired[dict[str, list[str]]]


class PredictionResponse(TypedDict):
    """The pipeline's prediction. Options and recordings add further fields."""

    id: str
    labels: list[str]
    probabilities: dict[str, float]
    confidence: float
    top_sets: list[LabelSet]
    coverage: float
    modalities: list[str]
    families: NotRequired[Annotated[dict[str, list[str]], Field(description="The predicted labels of each family")]]
    sentences: NotRequired[Annotated[list[Sentence], Field(description="The sentences of a long text")]]
    transcript: NotRequired[str]
    notes: NotRequired[list[str]]
    timeline: NotRequired[list[dict[str, Any]]]
    speakers: NotRequired[list[dict[str, Any]]]
    explanations: NotRequired[dict[str, Any]]


class ErrorResponse(TypedDict):
    error: str


OPTIONS_ADAPTER = TypeAdapter(Options)
PAGE_OPTIONS_ADAPTER = TypeAdapter(PageOptions)
SUMMARY_OPTIONS_ADAPTER = TypeAdapter(SummaryOptions)


class RowSchema:
    """Validates the rows of one model. No field accepts a path: media arrive only as uploaded files."""

    def __init__(self, config: MMS2SConfig) -> None:
        self.kinds = get_input_kinds(config)
        self.media_names = [name for name, kind in self.kinds.items() if kind in FILE_KINDS]
        field_types: dict[str, object] = {"id": RowId | None}
        for modality in config.modalities:
            if modality.name not in self.media_names:
                field_types[modality.name] = _create_value_type(modality) | None
        row_type = _create_strict_dict("Row", field_types, total=False)
        rows_type = Annotated[list[row_type], Field(max_length=MAX_ROWS, fail_fast=True)]  # type: ignore[valid-type]
        self.row_adapter: TypeAdapter[Row] = TypeAdapter(row_type)
        self.body_adapter: TypeAdapter[object] = TypeAdapter(
            _create_strict_dict("Body", {"inputs": rows_type}, total=True)
        )

    def parse_json(self, content: bytes) -> list[Row]:
        """Return the rows of `{"inputs": [...]}`. A row's default `id` is its index.

        Raises:
            ValueError: With the location and cause of the first error.
        """
        rows = self._validate_value(self.body_adapter, _load_json(content, "The request"))["inputs"]
        return [row if row.get("id") is not None else row | {"id": index} for index, row in enumerate(rows)]

    def parse_form(self, form: Form) -> Row:
        """Return the row of a form, in which an array is JSON, and context and images are repeated fields.

        Raises:
            ValueError: With the field and cause of the first error.
        """
        fields: dict[str, object] = {}
        for name, values in form.texts.items():
            kind = self.kinds.get(name)
            if kind == "context":
                fields[name] = values
            elif len(values) > 1:
                raise ValueError(f"{name} is given twice, but a form is one row. Keep one.")
            else:
                fields[name] = _load_json(values[0], name) if kind == "features" else values[0]
        row: Row = self._validate_value(self.row_adapter, fields)
        for name, _, path in form.uploads:
            if name not in self.media_names:
                raise ValueError(f"{name} takes no file. Those that do are: {', '.join(self.media_names) or 'none'}.")
            if self.kinds[name] == "image":
                row.setdefault(name, []).append(path)
            elif name in row:
                raise ValueError(f"{name} takes one file. Send each recording in a request of its own.")
            else:
                row[name] = path
        if not row.keys() - {"id"}:
            raise ValueError(f"The form is empty. Send any of: {', '.join(self.kinds)}.")
        return row

    def get_json_schema(self) -> JsonSchema:
        schema = self.body_adapter.json_schema()
        schema["properties"]["inputs"]["items"] = schema.pop("$defs")["Row"]
        example_row = {name: "Thank you so much!" for name, kind in self.kinds.items() if kind == "text"}
        return schema | {"examples": [{"inputs": [example_row]}]}

    def get_form_schema(self) -> JsonSchema:
        text_schema = {"type": "string", "default": ""}
        file_schema = {"type": "string", "format": "binary"}
        schemas_by_kind = {
            "text": text_schema,
            "context": {"type": "array", "items": text_schema},
            "features": text_schema | {"description": "An array, as JSON"},
            "image": {"type": "array", "items": file_schema},
        }
        properties = {name: schemas_by_kind.get(kind, file_schema) for name, kind in self.kinds.items()}
        return {"type": "object", "properties": {"id": text_schema} | properties, "additionalProperties": False}

    def _validate_value(self, adapter: TypeAdapter[Any], value: object) -> Any:
        try:
            return adapter.validate_python(value)
        except ValidationError as validation_error:
            error = validation_error.errors(include_input=False)[0]
        location = error["loc"]
        message = error["msg"].removeprefix("Value error, ")
        if adapter is self.body_adapter and len(location) < 3 and error["type"] != "too_long":
            message += '. Send {"inputs": [{"text": "..."}, ...]}, with any options in the URL'
        elif error["type"] == "extra_forbidden" and location[-1] in self.media_names:
            message = "The server reads no paths or URLs. Send the file itself to /upload"
        elif error["type"] == "extra_forbidden":
            message = f"This model takes {', '.join(self.kinds)}"
        raise _create_error(location, message)


def parse_options(adapter: TypeAdapter[Any], query_parameters: Mapping[str, str]) -> dict[str, object]:
    """Return the options in a query string.

    Raises:
        ValueError: With the name and cause of the first invalid option.
    """
    try:
        return adapter.validate_python(dict(query_parameters))
    except ValidationError as validation_error:
        error = validation_error.errors(include_input=False)[0]
    if error["type"] == "extra_forbidden":
        raise _create_error(error["loc"], f"The options are {', '.join(adapter.json_schema()['properties'])}")
    raise _create_error(error["loc"], error["msg"])


def _create_error(location: tuple[int | str, ...], message: str) -> ValueError:
    field_path = ".".join(str(component)[:100] for component in location)
    return ValueError(f"{field_path or 'The request'}: {message}.")


def _create_strict_dict(name: str, field_types: dict[str, object], total: bool) -> type:
    """Create a TypedDict, which unlike a pydantic model accepts any modality name as a key."""
    dict_type = TypedDict(name, field_types, total=total)  # type: ignore[misc]
    return with_config(ConfigDict(extra="forbid", strict=True))(dict_type)


def _create_value_type(modality: ModalityConfig) -> Any:
    if modality.kind == "text":
        return Text
    if modality.kind == "context":
        texts = Annotated[list[Text], Field(max_length=MAX_CONTEXT_TEXTS, fail_fast=True)]
        return Annotated[texts, BeforeValidator(_wrap_text, json_schema_input_type=texts | Text)]
    step = Annotated[list[FiniteFloat], Field(min_length=modality.size, max_length=modality.size, fail_fast=True)]
    steps = Annotated[list[step], Field(max_length=MAX_ARRAY_STEPS, fail_fast=True)]
    wrap_vector = BeforeValidator(_wrap_vector, json_schema_input_type=steps | step)
    return Annotated[steps, wrap_vector, AfterValidator(_convert_to_array)]


def _wrap_text(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _wrap_vector(value: object) -> object:
    """Convert a vector to a sequence of one step."""
    return [value] if isinstance(value, list) and value and not isinstance(value[0], list) else value


def _convert_to_array(steps: list[list[float]]) -> np.ndarray | None:
    """Reduce a queued request's memory eightfold. The model rejects values that overflow float32."""
    with np.errstate(over="ignore"):
        return np.array(steps, np.float32) if steps else None


def _load_json(content: str | bytes, name: str) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON in UTF-8 ({error}).") from None
