"""Training and prediction throughput on generated MOSEI-shaped rows, relative to `plain_mms2s.py` and to MulT.

    python benchmarks/speed.py [--batch_size 64] [--rounds 3] [--models MulT default]

`yardstick` is the reference implementation in `plain_mms2s.py`. Each model runs in its own process, so that its peak
memory can be measured. The models take turns on the same rows.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from plain_mms2s import MOSEI_WIDTHS, PlainMMS2S, mosei_shaped_batch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCHES_PER_ROUND = 2
MIN_ROUND_SECONDS = 2  # a fast model repeats its batches for this long
REFERENCE_NAME = "yardstick"

# The paper's recipe, at the reference implementation's learning rate. Only the last system drops modalities.
PAPER_SETTINGS = {"recipe": "paper", "learning_rate": 1e-4, "lr_scheduler_type": "constant"}
SYSTEMS = {
    "paper, float32": PAPER_SETTINGS | {"bf16": False},
    "paper, bfloat16": PAPER_SETTINGS | {"bf16": True},
    "MulT": {"recipe": "mult"},
    "default": {"modality_dropout": 0},
    "default, hiding modalities and listing sets": {"top_k": 5},
}


class ReferenceSystem:
    def __init__(self):
        self.model = PlainMMS2S().to(DEVICE)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-4)

    def load_batches(self, batches):
        self.batches = [
            ({name: tensor.to(DEVICE) for name, tensor in features.items()}, mask.to(DEVICE), labels.to(DEVICE))
            for features, mask, labels in batches
        ]

    def train_batches(self):
        self.model.train()
        for batch in self.batches:
            self.optimizer.zero_grad()
            self.model.loss(*batch).backward()
            self.optimizer.step()

    def predict_batches(self):
        self.model.eval()
        for features, mask, _ in self.batches:
            self.model.predict(features, mask).tolist()


class PackageSystem:
    """The model that `train` builds, with the training loop's own step and the public `generate_set`.

    A step includes batching, gradient clipping and weight averaging.
    """

    def __init__(self, top_k=0, **settings):
        from mmseq2set import MMS2SModel, TrainingConfig
        from mmseq2set.data.schema import Modality, Schema
        from mmseq2set.training.accelerator import create_accelerator
        from mmseq2set.training.model_setup import build_model_config

        self.top_k = top_k
        self.args = TrainingConfig.from_recipe(**settings)
        modalities = [Modality(name, "features", size) for name, size in MOSEI_WIDTHS.items()]
        config = build_model_config(self.args, Schema(list("abcdef"), modalities), [])
        self.accelerator = create_accelerator(self.args, config)
        self.model = MMS2SModel(config).to(DEVICE)
        self.runner = None
        self.step = 0

    def load_batches(self, batches):
        from mmseq2set.features.extraction import encode_rows
        from mmseq2set.training.step import StepRunner

        rows = [
            {name: tensor[row_index, row_mask].numpy() for name, tensor in features.items()}
            for features, mask, _ in batches
            for row_index, row_mask in enumerate(mask)
        ]
        labels = torch.cat([labels for _, _, labels in batches]).float().numpy()
        dataset = replace(encode_rows(self.model, rows), labels=labels)
        if self.runner is None:
            self.runner = StepRunner(self.model, dataset, self.args, self.accelerator)
        self.runner.dataset = dataset
        self.inputs = []
        for features, mask, _ in batches:
            inputs = features | {f"{name}_mask": mask for name in features}
            self.inputs.append({name: tensor.to(DEVICE) for name, tensor in inputs.items()})

    def train_batches(self):
        for _ in range(BATCHES_PER_ROUND):
            self.runner.run_step(self.step)
            self.step += 1

    def predict_batches(self):
        self.model.eval()
        with self.accelerator.autocast():
            for inputs in self.inputs:
                self.model.generate_set(**inputs, top_k=self.top_k)


def initialize_worker(name, batch_size):
    global worker_system
    torch.manual_seed(0)
    if name == REFERENCE_NAME:
        worker_system = ReferenceSystem()
    else:
        worker_system = PackageSystem(**SYSTEMS[name], per_device_train_batch_size=batch_size)


def measure_throughput(task, seed, batch_size, min_seconds):
    """Return the rows per second of `task`, which is "train" or "predict", for this worker's system."""
    generator = np.random.default_rng(seed)
    worker_system.load_batches([mosei_shaped_batch(batch_size, generator) for _ in range(BATCHES_PER_ROUND)])
    run_batches = worker_system.train_batches if task == "train" else worker_system.predict_batches
    row_count = 0
    start_time = time.perf_counter()
    while row_count == 0 or time.perf_counter() - start_time < min_seconds:
        run_batches()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        row_count += BATCHES_PER_ROUND * batch_size
    return row_count / (time.perf_counter() - start_time)


def get_peak_gigabytes():
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e9


def print_table(throughputs, peak_gigabytes):
    """Print Markdown. `throughputs[task, name]` has one value for each round, and ratios are paired by round."""
    reference_names = [name for name in (REFERENCE_NAME, "MulT") if name in peak_gigabytes]
    header = ["Model"]
    for task in ("Train", "Predict"):
        header += [f"{task}, rows/s", *(f"/ {name}" for name in reference_names)]
    header.append("Peak memory, GB")
    print(f"| {' | '.join(header)} |")
    print("|---" * len(header) + "|")
    for name, gigabytes in peak_gigabytes.items():
        cells = [name]
        for task in ("train", "predict"):
            cells.append(f"{statistics.median(throughputs[task, name]):.1f}")
            for reference_name in reference_names:
                ratios = np.divide(throughputs[task, name], throughputs[task, reference_name])
                cells.append(f"{np.median(ratios):.3g}x")
        print(f"| {' | '.join(cells)} | {gigabytes:.2f} |")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm_up_rounds", type=int, default=3, help="of training, so that the searches are realistic")
    parser.add_argument("--models", nargs="+", choices=[REFERENCE_NAME, *SYSTEMS], help="(default: all that run here)")
    options = parser.parse_args(arguments)
    batch_size = options.batch_size

    supports_bfloat16 = DEVICE.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    available_names = [name for name in SYSTEMS if supports_bfloat16 or "bfloat16" not in name]
    names = options.models or [REFERENCE_NAME, *available_names]
    context = multiprocessing.get_context("spawn")
    workers = {name: ProcessPoolExecutor(1, context, initialize_worker, (name, batch_size)) for name in names}
    for worker in workers.values():
        for seed in range(options.warm_up_rounds):
            worker.submit(measure_throughput, "train", 1000 + seed, batch_size, 0).result()
    throughputs = {(task, name): [] for task in ("predict", "train") for name in names}
    for seed in range(options.rounds):
        for (task, name), values in throughputs.items():
            values.append(workers[name].submit(measure_throughput, task, seed, batch_size, MIN_ROUND_SECONDS).result())
    peak_gigabytes = {name: worker.submit(get_peak_gigabytes).result() for name, worker in workers.items()}
    for worker in workers.values():
        worker.shutdown()

    thread_count = torch.get_num_threads()
    print(f"{DEVICE.type}, {thread_count} threads, batches of {batch_size}, medians of {options.rounds} rounds")
    print_table(throughputs, peak_gigabytes)


if __name__ == "__main__":
    main()
