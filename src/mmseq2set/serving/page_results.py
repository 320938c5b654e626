"""Keeps the page's predictions for downloads and summaries, which are written by the command line's own functions."""

import pickle
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

from starlette.exceptions import HTTPException

from ..data.tables.reading import read_chunks
from ..inference.outputs import write_predictions
from ..inference.rows import Prediction
from ..model.configuration_mms2s import MMS2SConfig
from ..summaries import Summary, find_group_columns, summarize

SUMMARY_SOURCE_SUFFIX = ".csv"
DELETED_MESSAGE = "The server no longer has this result. Predict again."
MAX_STORED_RESULTS = 16  # a page deletes its result when it closes, unless the browser crashes


class Result:
    """The predictions of one request, in a private temporary directory, so that memory does not grow with them.

    Args:
        config: The model's configuration.
    """

    def __init__(self, config: MMS2SConfig) -> None:
        self.config = config
        self.row_count = 0
        self._temporary_directory = TemporaryDirectory(prefix="mmseq2set-result-", ignore_cleanup_errors=True)
        self.directory = Path(self._temporary_directory.name)
        self._spool_path = self.directory / "predictions.pickle"  # it keeps the types of a table's cells
        self._export_lock = Lock()
        self._is_closed = False
        self._summary_options: dict[str, Any] | None = None
        self._summary: Summary | None = None

    def store_predictions(self, predictions: Iterable[Prediction]) -> None:
        """Consume `predictions`."""
        with self._spool_path.open("wb") as file:
            for prediction in predictions:
                pickle.dump(prediction, file)
                self.row_count += 1

    def iterate_predictions(self) -> Iterator[Prediction]:
        """Yield the stored predictions in order."""
        with self._spool_path.open("rb") as file:
            for _ in range(self.row_count):
                yield pickle.load(file)

    def get_prediction(self, row_index: int) -> Prediction:
        """Return one prediction.

        Raises:
            ValueError: If there is no such row.
        """
        if not 0 <= row_index < self.row_count:
            raise ValueError(f"row_index must be from 0 to {self.row_count - 1}; got {row_index}.")
        return next(islice(self.iterate_predictions(), row_index, None))

    def export_predictions(self, suffix: str) -> Path:
        """Return the file that `mmseq2set predict --output` writes for `suffix`. It is written on first use.

        Raises:
            ValueError: If the format cannot store the predictions.
        """
        if suffix == ".vtt" and self.row_count != 1:
            raise ValueError(f"Subtitles are for one recording; got {self.row_count} rows.")
        path = self.directory / f"predictions{suffix}"
        with self._lock_directory():
            if not path.exists():
                predictions = map(_remove_explanations, self.iterate_predictions())
                write_predictions(path, predictions, self.config, overwrite=False)
        return path

    def find_group_columns(self) -> dict[str, bool]:
        """Return, for each column that a summary can be grouped by, whether it has dates."""
        source = self.export_predictions(SUMMARY_SOURCE_SUFFIX)
        with self._lock_directory():
            return find_group_columns(source)

    def export_summary(self, suffix: str, options: dict[str, Any]) -> bytes:
        """Return the content of the file that `mmseq2set summarize --output` writes for `suffix`.

        Args:
            suffix: One of `SUMMARY_SUFFIXES`.
            options: The keyword arguments of `summarize`. The latest summary is reused if they are unchanged.

        Raises:
            ValueError: If the predictions cannot be summarized with `options`.
        """
        source = self.export_predictions(SUMMARY_SOURCE_SUFFIX)
        path = self.directory / f"summary{suffix}"
        with self._lock_directory():
            if self._summary is None or options != self._summary_options:
                arguments = dict(options)
                arguments["text_column"] = _find_input_column(source, options.get("text_column"))
                self._summary = summarize(source, **arguments)
                self._summary_options = options
            self._summary.save(path, overwrite=True)
            return path.read_bytes()

    def close(self) -> None:
        """Delete the files now, or as soon as the running export ends. It never blocks."""
        self._is_closed = True
        if self._export_lock.acquire(blocking=False):
            self._temporary_directory.cleanup()
            self._export_lock.release()

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        """Serialize exports and defer `close`, since a writer would recreate a deleted directory and leave its file."""
        try:
            with self._export_lock:
                if self._is_closed:
                    raise HTTPException(404, DELETED_MESSAGE)
                yield
        finally:
            if self._is_closed:
                self.close()


class ResultStore:
    """The latest results by an unguessable id. Only the event loop's thread uses it."""

    def __init__(self) -> None:
        self._results: dict[str, Result] = {}

    def add_result(self, result: Result) -> str:
        """Store `result`, delete the oldest one if there are too many, and return the new id."""
        result_id = secrets.token_urlsafe()
        self._results[result_id] = result
        if len(self._results) > MAX_STORED_RESULTS:
            self.delete_result(next(iter(self._results)))
        return result_id

    def get_result(self, result_id: str) -> Result:
        """Return a result.

        Raises:
            HTTPException: With status 404, if it was deleted.
        """
        if result_id not in self._results:
            raise HTTPException(404, DELETED_MESSAGE)
        return self._results[result_id]

    def delete_result(self, result_id: str) -> None:
        """Delete a result, if it exists."""
        if result_id in self._results:
            self._results.pop(result_id).close()

    def close(self) -> None:
        """Delete all results."""
        for result_id in list(self._results):
            self.delete_result(result_id)


def _find_input_column(predictions_path: Path, name: str | None) -> str | None:
    """Return the name that an input's column has among the predictions, where a reserved name gets a prefix."""
    return next(read_chunks(predictions_path)).find_column(f"input_{name}", name) if name else None


def _remove_explanations(prediction: Prediction) -> Prediction:
    """The page requests explanations for its display, while `predict` writes none by default."""
    for segment in (prediction, *prediction.get("timeline", []), *prediction.get("sentences", [])):
        segment.pop("explanations", None)
    return prediction
