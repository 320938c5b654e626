"""Shares one pipeline among concurrent requests.

Short jobs are batched on one thread. Each long job has its own thread. Only the thread that holds the model lock runs,
so the pipeline need not be thread-safe. Before each module call, a long job checks whether it was cancelled, and
releases the lock if its time slice has elapsed.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

import numpy as np
from torch.nn.modules.module import register_module_forward_pre_hook

from ..inference.explanations import MAX_ABLATED_CHARACTERS, MAX_ABLATIONS, MIN_ABLATIONS
from ..inference.rows import Prediction, Row

# A task calls its argument regularly. That call lets other jobs run, and raises `JobCancelled` after a cancellation.
type Task[Result] = Callable[[Callable[[], None]], Result]

# A cost is an estimate of computation, in characters of text.
ROW_COST = 32
ARRAY_STEP_COST = 4
MEAN_WORD_LENGTH = 6
MAX_SHORT_JOB_COST = 8_192
MAX_BATCH_COST = 65_536
MAX_JOB_COST = 20_000_000  # above that of the largest request without `explain`
MAX_BATCH_ROWS = 256

TIME_SLICE_SECONDS = 0.05
MAX_CONCURRENT_LONG_JOBS = 4  # with files, and as many without
MAX_BATCH_DELAY_SECONDS = 0.02
MAX_BATCH_DELAY_FRACTION = 0.5  # of the previous batch's duration


class JobCancelled(BaseException):
    """Unwinds a cancelled job. It is no `Exception`, so that the pipeline's error handling does not catch it."""


@dataclass(eq=False)
class Job:
    """The rows and pipeline options of one request. Cancelling `future` stops the job."""

    rows: list[Row]
    options: dict[str, object]
    has_files: bool = False
    future: Future[list[Prediction]] = field(default_factory=Future)

    @cached_property
    def cost(self) -> int:
        return sum(_estimate_row_cost(row, explain=bool(self.options.get("explain"))) for row in self.rows)


class Scheduler:
    """Runs jobs while it is entered as a context manager. Leaving it cancels the unfinished ones.

    >>> with Scheduler(classify) as scheduler:
    ...     scheduler.submit(Job([{"text": "Thank you so much!"}], {})).result()[0]["labels"]
    ['gratitude']
    """

    def __init__(self, classify: Callable[..., list[Prediction]]) -> None:
        self.classify = classify
        self._model_lock = _FairLock()
        self._is_closed = False
        self._short_jobs: list[Job] = []
        self._queue_changed = threading.Condition()
        self._wakeup_job_count = 1
        self._batch_thread = threading.Thread(target=self._run_batches, name="mmseq2set-batches")
        self._text_executor = ThreadPoolExecutor(MAX_CONCURRENT_LONG_JOBS, "mmseq2set-texts")
        self._file_executor = ThreadPoolExecutor(MAX_CONCURRENT_LONG_JOBS, "mmseq2set-files")

    def __enter__(self) -> Self:
        self._batch_thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        with self._queue_changed:
            self._is_closed = True
            self._queue_changed.notify()
        self._batch_thread.join()
        for job in self._short_jobs:
            job.future.cancel()
        self._text_executor.shutdown()
        self._file_executor.shutdown()

    def submit(self, job: Job) -> Future[list[Prediction]]:
        """Queue `job` and return its future.

        Raises:
            ValueError: If the job's cost exceeds `MAX_JOB_COST`.
        """
        if job.cost > MAX_JOB_COST:
            raise ValueError("The request has too much text for explain=true. Send fewer rows in each request.")
        if job.has_files or job.cost > MAX_SHORT_JOB_COST:
            self.submit_task(partial(self._predict_long_job, job), job.future, has_files=job.has_files)
        else:
            with self._queue_changed:
                self._short_jobs.append(job)
                if len(self._short_jobs) >= self._wakeup_job_count:
                    self._queue_changed.notify()
        return job.future

    def submit_task[Result](self, task: Task[Result], future: Future[Result], *, has_files: bool) -> None:
        """Run `task` as a long job, with exclusive use of the pipeline. Cancelling `future` stops it."""
        executor = self._file_executor if has_files else self._text_executor
        executor.submit(self._run_task, task, future)

    def _run_batches(self) -> None:
        while self._wait_for_jobs(1):
            with self._model_lock:
                start_time = time.monotonic()
                batch = self._pop_batch()
                results = self._predict_batch(batch) if batch else []
            backlog_size = len(self._short_jobs)
            for job, result in zip(batch, results, strict=True):
                _set_result(job.future, result)
            # Clients usually send their next request at once. Without this delay, they would split into small
            # alternating batches. A single client's next request ends the delay, so it never waits.
            timeout = min(MAX_BATCH_DELAY_SECONDS, MAX_BATCH_DELAY_FRACTION * (time.monotonic() - start_time))
            self._wait_for_jobs(min(len(batch) + backlog_size, MAX_BATCH_ROWS), timeout)

    def _wait_for_jobs(self, job_count: int, timeout: float | None = None) -> bool:
        """Wait until `job_count` short jobs are queued. Return False if the scheduler is closed."""
        with self._queue_changed:
            self._wakeup_job_count = job_count
            self._queue_changed.wait_for(lambda: len(self._short_jobs) >= job_count or self._is_closed, timeout)
            return not self._is_closed

    def _pop_batch(self) -> list[Job]:
        """Remove the oldest job and later ones with the same options from the queue, up to the batch limits."""
        batch: list[Job] = []
        remaining_jobs = []
        row_count = 0
        cost = 0
        with self._queue_changed:
            for job in self._short_jobs:
                if job.future.cancelled():
                    continue
                fits = row_count + len(job.rows) <= MAX_BATCH_ROWS and cost + job.cost <= MAX_BATCH_COST
                if not batch or (fits and job.options == batch[0].options):
                    batch.append(job)
                    row_count += len(job.rows)
                    cost += job.cost
                else:
                    remaining_jobs.append(job)
            self._short_jobs = remaining_jobs
        return batch

    def _predict_batch(self, batch: list[Job]) -> list[list[Prediction] | Exception]:
        """Return each job's predictions or error. Bisection isolates the jobs that fail."""
        try:
            predictions = iter(self.classify([row for job in batch for row in job.rows], **batch[0].options))
        except Exception as error:
            if len(batch) == 1:
                return [error]
        else:
            return [list(islice(predictions, len(job.rows))) for job in batch]
        middle = len(batch) // 2
        return self._predict_batch(batch[:middle]) + self._predict_batch(batch[middle:])

    def _predict_long_job(self, job: Job, check_preemption: Callable[[], None]) -> list[Prediction]:
        return self.classify(job.rows, progress=lambda *_: check_preemption(), **job.options)

    def _run_task[Result](self, task: Task[Result], future: Future[Result]) -> None:
        job_thread = threading.current_thread()
        slice_end = 0.0

        def check_preemption(*hook_arguments: object) -> None:
            nonlocal slice_end
            if threading.current_thread() is not job_thread:  # the hook is global
                return
            if time.monotonic() > slice_end:
                self._model_lock.release()
                self._model_lock.acquire()
                slice_end = time.monotonic() + TIME_SLICE_SECONDS
            if future.cancelled() or self._is_closed:
                raise JobCancelled

        try:
            with self._model_lock, register_module_forward_pre_hook(check_preemption):
                check_preemption()
                _set_result(future, task(check_preemption))
        except JobCancelled:
            future.cancel()
        except Exception as error:
            _set_result(future, error)


class _FairLock:
    """A lock that threads acquire in the order of their requests, which `threading.Lock` does not guarantee."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._thread_ids: deque[int] = deque()

    def acquire(self) -> None:
        thread_id = threading.get_ident()
        with self._condition:
            self._thread_ids.append(thread_id)
            self._condition.wait_for(lambda: self._thread_ids[0] == thread_id)

    def release(self) -> None:
        with self._condition:
            self._thread_ids.popleft()
            self._condition.notify_all()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception_info: object) -> None:
        self.release()


def _set_result(future: Future[Any], result: object) -> None:
    with suppress(InvalidStateError):  # the job was cancelled
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)


def _estimate_row_cost(row: Row, explain: bool) -> int:
    cost = ROW_COST + sum(_estimate_value_cost(value) for name, value in row.items() if name != "id")
    if not explain:
        return cost
    # An explanation repeats the prediction without each modality, and without each span of the text.
    text_length = len(row["text"]) if isinstance(row.get("text"), str) else 0
    max_span_count = min(MAX_ABLATIONS, max(MIN_ABLATIONS, MAX_ABLATED_CHARACTERS // max(1, text_length)))
    span_count = min(max_span_count, text_length // MEAN_WORD_LENGTH)
    return cost * (len(row) + 1 + span_count)


def _estimate_value_cost(value: object) -> int:
    if isinstance(value, np.ndarray):
        return ARRAY_STEP_COST * len(value)
    if isinstance(value, list):
        return sum(ROW_COST + _estimate_value_cost(item) for item in value)
    return len(value) if isinstance(value, str) else 0
