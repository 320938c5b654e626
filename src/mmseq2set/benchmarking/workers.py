"""Runs the trials of a benchmark, in this process or in a pool of worker processes."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, Self

import torch

from .trials import Trial

logger = logging.getLogger(__name__)


class RunFailure(NamedTuple):
    """The result of a run that raised an error."""

    message: str


class WorkerPool:
    """A context manager that runs `jobs` tasks at a time. With one job, it starts no process."""

    def __init__(self, jobs: int) -> None:
        self.executor = None
        if jobs > 1:
            context = multiprocessing.get_context("spawn")
            # The pipe closes when this process ends, even by SIGKILL, which tells the workers to stop.
            worker_connection, self.parent_connection = context.Pipe(duplex=False)
            thread_count = max(1, torch.get_num_threads() // jobs)
            self.executor = ProcessPoolExecutor(jobs, context, _initialize_worker, (thread_count, worker_connection))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.executor is None:
            return
        if error_type is None:
            self.executor.shutdown()
        self.parent_connection.close()
        self.executor.shutdown(cancel_futures=True)

    def map_runs[Result](
        self, task: Callable[[Trial, int], Result], runs: Sequence[tuple[Trial, int]]
    ) -> list[Result | RunFailure]:
        """Return `task(trial, seed)` for each of `runs`, in order. A failed run does not stop the others."""
        if self.executor is None:
            return [_run_task(task, run) for run in runs]
        results = []
        try:
            worker_results = self.executor.map(partial(_run_task_in_worker, task), runs)
            for (trial, seed), result in zip(runs, worker_results, strict=True):
                logger.info("%s: %s", trial.describe_run(seed), "failed" if isinstance(result, RunFailure) else "done")
                results.append(result)
        except BrokenExecutor:
            raise OSError("A worker was killed, perhaps for lack of memory. Run again with fewer --jobs.") from None
        return results


def _initialize_worker(thread_count: int, connection: Connection) -> None:
    def stop_when_parent_exits() -> None:
        wait([connection])
        signal.raise_signal(signal.SIGTERM)  # a run in progress saves its state

    torch.set_num_threads(thread_count)
    threading.Thread(target=stop_when_parent_exits, daemon=True).start()


def _run_task_in_worker[Result](task: Callable[[Trial, int], Result], run: tuple[Trial, int]) -> Result | RunFailure:
    try:
        return _run_task(task, run)
    except (KeyboardInterrupt, SystemExit):
        os._exit(130)  # otherwise the executor would send this worker the next run


def _run_task[Result](task: Callable[[Trial, int], Result], run: tuple[Trial, int]) -> Result | RunFailure:
    trial, seed = run
    try:
        return task(trial, seed)
    except (ValueError, RuntimeError) as error:  # such as a non-finite loss, or a GPU that is out of memory
        logger.warning("%s failed: %s", trial.describe_run(seed), error)
        return RunFailure(f"{trial.describe_run(seed)}: {error}")
