"""Distributes a prediction job over the processes that `accelerate launch` or `torchrun` has started.

Only the main process reads the input, keeps the journal and writes the output. It scatters each window of rows
round-robin, so no row is predicted twice or out of order, and a job can resume with any number of processes.
"""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

import psutil
import torch
from torch import distributed

from .pipeline import LabelSetPipeline, PredictionOptions
from .rows import Prediction, Row

PROCESS_GROUP_TIMEOUT = timedelta(hours=6)  # One process may wait for another's feature extraction.

Shard = tuple[list[Row], PredictionOptions]


class DistributedPipeline(LabelSetPipeline):
    """A pipeline that the main process calls as usual, while the other processes are in `run_worker`."""

    def _predict_window(self, rows: list[Row], options: PredictionOptions) -> Iterator[Prediction]:
        process_count = self.process_count
        worker_options = replace(options, journal=None, progress=None)
        local_shard = _scatter_shards([(rows[rank::process_count], worker_options) for rank in range(process_count)])
        assert local_shard is not None
        shard_results: list[list[Prediction | Exception]] = [[] for _ in range(process_count)]
        distributed.gather_object(self._predict_shard(*local_shard), shard_results)
        for row_index in range(len(rows)):
            result = shard_results[row_index % process_count][row_index // process_count]
            if isinstance(result, Exception):
                raise result
            yield result

    def run_worker(self) -> None:
        """Predict the shards that the main process sends, until it sends None."""
        while (shard := _scatter_shards(None)) is not None:
            distributed.gather_object(self._predict_shard(*shard))

    def _predict_shard(self, rows: list[Row], options: PredictionOptions) -> list[Prediction | Exception]:
        """Return the rows' predictions. The error of an invalid row takes its position and ends the list."""
        results: list[Prediction | Exception] = []
        try:
            results.extend(super()._predict_window(rows, options))
        except (ValueError, OSError) as error:
            results.append(error)
        return results


def run_distributed_job(
    load_pipeline: Callable[[], DistributedPipeline], run_job: Callable[[LabelSetPipeline], None]
) -> None:
    """Load a pipeline in every process, and run a job with it in the main process.

    Args:
        load_pipeline: Loads the pipeline on the current device.
        run_job: Calls the pipeline, in the main process only.
    """
    restore_thread_count()
    if torch.accelerator.is_available():
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    classify = load_pipeline()
    if not distributed.is_initialized():  # A second group could read the first one's addresses from the launcher.
        distributed.init_process_group("gloo", timeout=PROCESS_GROUP_TIMEOUT)  # Only Python objects are sent.
        atexit.register(destroy_process_group)
    classify.process_count = distributed.get_world_size()
    if distributed.get_rank() > 0:
        classify.run_worker()
        return
    stop_messages = [None] * classify.process_count
    try:
        run_job(classify)
    except (ValueError, OSError):
        _scatter_shards(stop_messages)  # After any other error, the launcher terminates the workers.
        raise
    _scatter_shards(stop_messages)


def destroy_process_group() -> None:
    """Destroy the default process group, if there is one."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


def restore_thread_count() -> None:
    """Give each process its share of the cores if `accelerate launch` has applied its default of one thread."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return
    launcher = psutil.Process(os.getppid())
    launcher_arguments = " ".join(launcher.cmdline()).replace("-", "_")
    if "OMP_NUM_THREADS" in launcher.environ() or "num_cpu_threads" in launcher_arguments:
        return
    available_cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    core_count = min(available_cpus, psutil.cpu_count(logical=False) or available_cpus)
    torch.set_num_threads(max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


def _scatter_shards(shards: Sequence[Shard | None] | None) -> Shard | None:
    """Return this process's element of the main process's `shards`. The other processes pass None."""
    received: list[Shard | None] = [None]
    distributed.scatter_object_list(received, None if shards is None else list(shards))
    return received[0]
