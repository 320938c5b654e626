"""Sends SIGKILL at random times to a job that prepares, encodes and trains, and compares it with an uninterrupted job.

python tests/kills.py 40
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path


def run_kill_trials(kill_count):
    """Run the trials in a new interpreter, in which forking is safe. Return the number of killed jobs."""
    return int(subprocess.check_output([sys.executable, __file__, str(kill_count)]).split()[0])


def run_in_child(job, timeout=None):
    """Run `job` in a forked process, which is killed after `timeout` seconds. Return whether it finished."""
    child_pid = os.fork()
    if not child_pid:
        job()
        os._exit(0)
    if timeout is not None:
        time.sleep(timeout)
        os.kill(child_pid, signal.SIGKILL)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL), "The job failed."
    return exit_code == 0


def main(min_kill_count, root):
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": f"{root}/datasets", "TQDM_DISABLE": "1"}
    import datasets  # noqa: F401  (Import before forking, so that the kills interrupt the work.)
    from tiny import save_tiny_bert
    from tiny_data import train_tiny_model, write_texts

    import mmseq2set.training.trainer  # noqa: F401
    from mmseq2set.checkpoints import load_model

    def run_job(directory):
        os.environ["MMSEQ2SET_CACHE"] = str(directory / "cache")
        if (directory / "run/config.json").exists():
            load_model(directory / "run")  # The checkpoint must load after any kill.
        train_tiny_model(
            write_texts(directory / "data"),
            None,
            resume_from_checkpoint=directory / "run",
            text_encoder=root / "bert",
            tuned_layers=1,
            max_steps=40,
            save_steps=1,
            early_stopping_patience=0,
        )

    run_in_child(partial(save_tiny_bert, root / "bert"))
    start_time = time.perf_counter()
    run_in_child(partial(run_job, root / "uninterrupted"))
    max_timeout = 0.6 * (time.perf_counter() - start_time)

    rng = random.Random(0)
    kill_count = 0
    run_count = 0
    while kill_count < min_kill_count:
        run_count += 1
        directory = root / str(run_count)
        job = partial(run_job, directory)
        while not run_in_child(job, rng.uniform(0, max_timeout) if kill_count < min_kill_count else None):
            kill_count += 1
        for name in ("model.safetensors", "config.json"):
            expected = (root / "uninterrupted/run" / name).read_bytes()
            assert (directory / "run" / name).read_bytes() == expected, f"{name} differs."
    print(f"{kill_count} kills in {run_count} runs. Each run ended with the same bytes as the uninterrupted one.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(int(sys.argv[1]), Path(temporary_directory))
