"""Runs one request of the web page, and records its progress and the warnings that the command line would print."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from ..inference.pipeline import LabelSetPipeline
from ..inference.rows import RECORDING_KEYS, Prediction, get_media_kind
from ..media.recordings import get_duration
from ..utils.arguments import keep_flag_names
from .forms import Form
from .page_inputs import RECORDING_FIELD, PageInput, parse_row, read_files
from .page_results import Result
from .schemas import RowSchema

MAX_LISTED_ROWS = 200
# Explanations take several predictions for each word, so only a short input gets them.
MAX_EXPLAINED_CHARACTERS = 1_000
MAX_EXPLAINED_SECONDS = 300
MAX_EXPLAINED_TRANSCRIPT_BYTES = 10_000


class PageJob:
    """Predicts a form into a `Result`. Another thread may call `get_progress` meanwhile.

    Args:
        classify: The pipeline.
        row_schema: Validates the fields of a row.
        form: The request's form, whose files must exist until `predict_form` returns.
        options: The request's pipeline options.

    Raises:
        ValueError: If a field of the form is invalid.
    """

    def __init__(self, classify: LabelSetPipeline, row_schema: RowSchema, form: Form, options: dict[str, Any]) -> None:
        self.classify = classify
        self.row_input = parse_row(form, row_schema)
        self.form = form
        self.options = options
        self.result = Result(classify.model.config)
        self.row_count: int | None = None
        self._step: dict[str, object] | None = None
        self._listed_rows: list[dict[str, object]] = []
        self._has_timeline = False

    def predict_form(self, check_preemption: Callable[[], None]) -> dict[str, object]:
        """Fill `result`, and return its description for the page. This is a task of the scheduler."""

        def report_step(name: str, completed: float, total: float) -> None:
            self._step = {"name": name, "completed": completed, "total": total}
            check_preemption()

        # The page replaces each flag in a message by the label of its control.
        with keep_flag_names(), _capture_warnings() as warnings:
            durations = self._get_durations()
            paths = [upload.path for upload in self.form.uploads]
            page_input = self.row_input or read_files(paths, self.classify, self.options, check_preemption)
            self.row_count = len(page_input.rows)
            explain = self._should_explain(page_input, durations)
            options = self.options | page_input.options
            predictions = self.classify(
                page_input.source, keep_columns=True, explain=explain, progress=report_step, **options
            )
            self.result.store_predictions(self._process_predictions(predictions, page_input, check_preemption))
        return {
            "rowCount": self.result.row_count,
            "rows": self._listed_rows,
            "fileNames": [upload.client_name for upload in self.form.uploads],
            "textColumn": self.options.get("text_column"),
            "hasTable": page_input.has_table,
            "hasTimeline": self._has_timeline,
            "durations": durations,
            "notes": [self.form.restore_file_names(warning) for warning in dict.fromkeys(warnings)],
        }

    def get_progress(self) -> dict[str, object]:
        """Return the counts of finished and all rows, the step within a recording, and any model download."""
        return {
            "completedRowCount": self.result.row_count,
            "rowCount": self.row_count,
            "step": self._step,
            "download": get_active_download(),
        }

    def _get_durations(self) -> dict[str, float]:
        """Return the seconds of each readable recording by the client's file name."""
        durations = {}
        for upload in self.form.uploads:
            if upload.field == RECORDING_FIELD or get_media_kind(upload.path) in RECORDING_KEYS:
                try:
                    durations[upload.client_name] = get_duration(upload.path)
                except (ValueError, OSError):  # the pipeline reports the error
                    continue
        return durations

    def _should_explain(self, page_input: PageInput, durations: dict[str, float]) -> bool:
        if page_input.has_table or len(page_input.rows) != 1:
            return False
        transcript_paths = [upload.path for upload in self.form.uploads if get_media_kind(upload.path) == "transcript"]
        return (
            len(page_input.rows[0].text or "") <= MAX_EXPLAINED_CHARACTERS
            and sum(durations.values()) <= MAX_EXPLAINED_SECONDS
            and sum(path.stat().st_size for path in transcript_paths) <= MAX_EXPLAINED_TRANSCRIPT_BYTES
        )

    def _process_predictions(
        self, predictions: Iterable[Prediction], page_input: PageInput, check_preemption: Callable[[], None]
    ) -> Iterator[Prediction]:
        """Yield the predictions with the client's file names, and record the first ones for the page's list."""
        for prediction, (text, recording_path) in zip(predictions, page_input.rows, strict=True):
            check_preemption()
            self._step = None
            self._has_timeline |= bool(prediction.get("timeline"))
            if self.form.uploads:
                directory = f"{self.form.uploads[0].path.parent}{os.sep}"
                for name in prediction.keys() & {"id", "notes", "skipped", "columns"}:
                    prediction[name] = self._restore_file_names(prediction[name], directory)
            if len(self._listed_rows) < MAX_LISTED_ROWS:
                probabilities = {label: prediction["probabilities"][label] for label in prediction["labels"]}
                self._listed_rows.append(
                    {
                        "id": prediction["id"],
                        "text": text,
                        "recording": recording_path and self.form.restore_file_names(recording_path),
                        "labels": prediction["labels"],
                        "probabilities": probabilities,
                        "notes": prediction.get("notes", []),
                    }
                )
            yield prediction

    def _restore_file_names(self, value: Any, directory: str) -> Any:
        if isinstance(value, str):
            return self.form.restore_file_names(value) if directory in value else value
        if isinstance(value, list):
            return [self._restore_file_names(item, directory) for item in value]
        if isinstance(value, dict):
            return {name: self._restore_file_names(item, directory) for name, item in value.items()}
        return value


def get_active_download() -> dict[str, object] | None:
    """Return the repo and the received bytes of a Hub download by this process, or None if there is none.

    The encoders load inside transformers, which takes no progress callback, so this inspects the Hub cache's files.
    """
    for open_file in psutil.Process().open_files():
        path = Path(open_file.path)
        repo_directories = [name for name in path.parts if name.startswith("models--")]
        if path.suffix == ".incomplete" and repo_directories:
            try:
                byte_count = path.stat().st_size
            except FileNotFoundError:  # the download has just finished
                continue
            return {"name": repo_directories[-1].removeprefix("models--").replace("--", "/"), "byteCount": byte_count}
    return None


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the warnings that the package logs on this thread."""
    messages: list[str] = []
    thread_id = threading.get_ident()

    class ListHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread_id:
                messages.append(record.getMessage())

    handler = ListHandler(logging.WARNING)
    logger = logging.getLogger("mmseq2set")
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
