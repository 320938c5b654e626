import threading
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from serving.live_server import TIMEOUT_SECONDS, GatedPipeline, wait_until

from mmseq2set.serving.scheduler import MAX_CONCURRENT_LONG_JOBS, Job, Scheduler


class EndlessPipeline:
    """Returns its rows, but calls a module forever for the id "endless". It fails if two threads run it at once."""

    def __init__(self):
        self.module = torch.nn.Identity()
        self.lock = threading.Lock()
        self.endless_call_count = 0

    def __call__(self, rows, **options):
        if rows[0]["id"] != "endless":
            self.compute()
            return rows
        self.endless_call_count += 1
        try:
            while True:
                self.compute()
        finally:
            self.endless_call_count -= 1

    def compute(self):
        self.module(None)
        assert self.lock.acquire(blocking=False)
        time.sleep(0.001)
        self.lock.release()


def test_queued_jobs_are_batched_by_options_and_errors_are_isolated():
    def classify(rows, **options):
        if any(row["id"] == 4 for row in rows):
            raise ValueError("row 4 is invalid")
        return [row | options for row in rows]

    pipeline = GatedPipeline(Mock(side_effect=classify))
    jobs = [Job([{"id": index}], {"top_k": 1} if index == 2 else {}) for index in range(7)]
    with Scheduler(pipeline) as scheduler:
        scheduler.submit(jobs[0])
        wait_until(lambda: pipeline.calls)
        for job in jobs[1:]:
            scheduler.submit(job)
        jobs.pop().future.cancel()
        pipeline.gate.set()
        with pytest.raises(ValueError, match="row 4"):
            jobs.pop(4).future.result(TIMEOUT_SECONDS)
        for job in jobs:
            assert job.future.result(TIMEOUT_SECONDS) == [job.rows[0] | job.options]
    assert pipeline.calls[1] == [1, 3, 4, 5]


@pytest.mark.parametrize(
    ("inputs", "options", "has_files"),
    [
        ({"text": "a" * 50_000}, {}, False),
        ({"text": "word " * 200}, {"explain": True}, False),
        ({"context": ["a" * 500] * 100}, {}, False),
        ({"audio": Path("call.wav")}, {}, True),
    ],
)
def test_long_job_is_preempted_and_cancellable(inputs, options, has_files):
    pipeline = EndlessPipeline()
    with Scheduler(pipeline) as scheduler:
        endless_future = scheduler.submit(Job([inputs | {"id": "endless"}], options, has_files))
        wait_until(lambda: pipeline.endless_call_count)
        for job in (Job([{"id": "short"}], {}), Job([inputs | {"id": "long"}], options, has_files)):
            assert scheduler.submit(job).result(TIMEOUT_SECONDS) == job.rows
        assert not endless_future.done()
        endless_future.cancel()
        wait_until(lambda: not pipeline.endless_call_count)


def test_exit_cancels_running_and_queued_jobs():
    pipeline = EndlessPipeline()
    with Scheduler(pipeline) as scheduler:
        futures = [scheduler.submit(Job([{"id": "endless"}], {}, True)) for _ in range(MAX_CONCURRENT_LONG_JOBS + 1)]
        wait_until(lambda: pipeline.endless_call_count == MAX_CONCURRENT_LONG_JOBS)
        assert scheduler.submit(Job([{"id": "short"}], {})).result(TIMEOUT_SECONDS) == [{"id": "short"}]
    assert all(future.cancelled() for future in futures)
    assert not torch.nn.modules.module._global_forward_pre_hooks
