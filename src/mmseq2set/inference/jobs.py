"""Prediction jobs that write an output file and resume after an interruption.

Finished predictions are stored in a journal, an SQLite file beside the output. The output itself appears only when the
job is complete.
"""

import hashlib
import json
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .. import __version__
from ..data.schema import MEDIA_KINDS
from ..data.tables.writing import check_xlsx_row
from ..features.runner import get_precision
from ..media.files import get_file_version, parse_fragment
from .inputs import InputFiles
from .outputs import OUTPUT_SUFFIXES, write_predictions
from .pipeline import DECISION_OPTIONS, LabelSetPipeline, PredictionOptions
from .rows import COLUMNS_KEY, RECORDING_KEYS, Row, get_media_kind, is_single_input, list_media_values

logger = logging.getLogger(__name__)

JOURNAL_APPLICATION_ID = 0x6D6D7332  # Identifies an SQLite file as a journal.
COMMIT_INTERVAL_SECONDS = 0.5
# The options that change the prediction of a given row. The others only determine which rows are read.
RESULT_OPTIONS = (
    *DECISION_OPTIONS,
    "family",
    "top_k",
    "explain",
    "transcribe",
    "language",
    "timeline",
    "split_channels",
    "encoding",
)


def run_prediction_job(
    classify: LabelSetPipeline, inputs: object, output_path: Path, *, overwrite: bool, **call_options: Any
) -> None:
    """Predict `inputs` and write the result, reusing the predictions of an interrupted job with the same output.

    Args:
        classify: The pipeline.
        inputs: Any input of the pipeline.
        output_path: A path with one of the `OUTPUT_SUFFIXES`.
        overwrite: Whether an existing output may be replaced.
        **call_options: The keyword arguments of the pipeline's call.

    Raises:
        ValueError: If the output format cannot store the input, another job has the same output, or a row is invalid.
        OSError: If the journal cannot be written.
    """
    suffix = output_path.suffix.lower()
    if suffix not in OUTPUT_SUFFIXES:
        raise ValueError(f"Cannot write {output_path.name}. End its name with one of {', '.join(OUTPUT_SUFFIXES)}.")
    media_kinds = list(map(get_media_kind, inputs)) if isinstance(inputs, InputFiles) else []
    if suffix == ".vtt":
        speech_kinds = (*RECORDING_KEYS, "transcript")
        is_recording_file = len(media_kinds) == 1 and media_kinds[0] in speech_kinds
        is_recording_row = isinstance(inputs, dict) and not inputs.keys().isdisjoint(speech_kinds)
        if not (is_recording_file or is_recording_row):
            raise ValueError("Subtitles are for one recording. Give exactly one, or write .csv, .xlsx or .jsonl.")
        call_options["timeline"] = True
    batch_size = call_options.pop("batch_size", None)
    options = classify.resolve_options(keep_columns=True, **call_options)
    if suffix == ".xlsx":
        _check_xlsx_limits(classify, inputs, options)

    journal_path = output_path.with_name(f"{output_path.name}.partial")
    with open_journal(journal_path, _compute_job_digest(classify, options)) as journal:
        result = classify(inputs, batch_size=batch_size, keep_columns=True, journal=journal, **call_options)
        predictions = [result] if is_single_input(inputs) else result
        row_count = len(media_kinds) if media_kinds and all(media_kinds) else None
        progress_bar = tqdm(
            predictions, total=row_count, unit=" rows", delay=2, mininterval=1, disable=row_count == 1, leave=False
        )
        with progress_bar:
            write_predictions(output_path, progress_bar, classify.model.config, overwrite=overwrite)
    logger.info("Wrote %s.", output_path)


def _check_xlsx_limits(classify: LabelSetPipeline, inputs: object, options: PredictionOptions) -> None:
    """Read the whole input once, so that a cell that xlsx cannot store is reported before any prediction."""
    logging.disable(logging.WARNING)  # The job reads the input again, and logs the reader's warnings then.
    try:
        rows, _ = classify.read_rows(inputs, options)
        for row in rows:
            check_xlsx_row(row[COLUMNS_KEY], f"Row {row['id']}")
    finally:
        logging.disable(logging.NOTSET)


def _compute_job_digest(classify: LabelSetPipeline, options: PredictionOptions) -> str:
    """Return a hash of everything except the row that determines a prediction."""
    model = classify.model
    option_values = [getattr(options, name) for name in RESULT_OPTIONS]
    settings = [__version__, model.config.to_json_string(), get_precision(model), classify.transcriber_name]
    digest = hashlib.sha256(json.dumps([settings, option_values]).encode())
    for weights in model.state_dict().values():
        digest.update(weights.cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


class Journal:
    """JSON results keyed by the job's digest, the step, the row's values and the versions of its files."""

    def __init__(self, database: sqlite3.Connection, job_digest: str) -> None:
        self.database = database
        self.job_digest = job_digest
        self.last_commit_time = 0.0

    def memoize(self, step: str, rows: Sequence[Row], compute: Callable[[list[Row]], Iterable[Any]]) -> Iterator[Any]:
        """Yield the result of a step for each row, from the journal where it has one.

        Args:
            step: The name of the step.
            rows: The rows.
            compute: Returns the results of the rows that the journal lacks, which are then stored.

        Returns:
            An iterator of the results, in the order of `rows`.
        """
        keys = [self._compute_key(step, row) for row in rows]
        records = [self.database.execute("SELECT result FROM results WHERE key = ?", [key]).fetchone() for key in keys]
        missing_rows = [row for row, record in zip(rows, records, strict=True) if record is None]
        computed_results = iter(compute(missing_rows) if missing_rows else ())
        for row_index, (key, record) in enumerate(zip(keys, records, strict=True)):
            if record is None:
                result = next(computed_results)
                self.database.execute("REPLACE INTO results VALUES (?, ?)", [key, json.dumps(result)])
            else:
                result = json.loads(record[0])
            if row_index == len(rows) - 1 or time.monotonic() > self.last_commit_time + COMMIT_INTERVAL_SECONDS:
                self.database.commit()
                self.last_commit_time = time.monotonic()
            yield result

    def _compute_key(self, step: str, row: Row) -> str:
        file_versions = []
        for name in (*MEDIA_KINDS, "transcript"):
            for value in list_media_values(row, name):
                if isinstance(value, str | os.PathLike):
                    with suppress(ValueError):  # The file does not exist.
                        file_versions.append(get_file_version(parse_fragment(value).path))
        serialized_row = json.dumps([self.job_digest, step, row, file_versions], default=_serialize_value)
        return hashlib.sha256(serialized_row.encode()).hexdigest()


def _serialize_value(value: object) -> str:
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else str(value)


@contextmanager
def open_journal(path: Path, job_digest: str) -> Iterator[Journal]:
    """Open a journal exclusively. It is deleted if the block succeeds, or if it is empty.

    Args:
        path: The journal's file.
        job_digest: The hash of the job's settings. Results that were stored under another one are not used.

    Raises:
        ValueError: If another job has the journal, or `path` is some other file.
        OSError: If the journal cannot be written.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)  # It contains transcripts, and the output that it becomes may be private.
    should_delete = False
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            _initialize_journal(database, path)
            try:
                yield Journal(database, job_digest)
                should_delete = True
            finally:
                database.commit()
                should_delete = should_delete or not database.execute("SELECT 1 FROM results").fetchone()
                if not should_delete:
                    logger.warning("Finished predictions are kept in %s. Use the same --output to resume.", path)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise ValueError(f"Another job is writing {path.with_suffix('')}. Wait, or change --output.") from None
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            raise _make_foreign_file_error(path) from None
        raise OSError(f"Cannot write the journal {path} ({error}). Delete it, or free disk space.") from error
    finally:
        if should_delete:
            path.unlink()


def _initialize_journal(database: sqlite3.Connection, path: Path) -> None:
    is_new = path.stat().st_size == 0
    database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
    if not is_new:
        if database.execute("PRAGMA application_id").fetchone() != (JOURNAL_APPLICATION_ID,):
            raise _make_foreign_file_error(path)
        logger.info("Resuming from %s.", path)
    database.execute(f"PRAGMA application_id = {JOURNAL_APPLICATION_ID}")
    database.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, result TEXT)")
    database.commit()


def _make_foreign_file_error(path: Path) -> ValueError:
    return ValueError(f"{path} exists and is not an mmseq2set journal. Delete it or change --output.")
