"""Checks the package on a GPU, and times it beside plain transformers. It downloads nothing.

    python benchmarks/gpu.py [--parts agreement resume step texts timeline paper] [--tiny]

The encoders have the configs of the real ones and random weights, and the texts are generated. In the timeline, Whisper
is scripted to emit 24 tokens for each utterance, and 90 for each of the plain pipeline's 30-second chunks. `--tiny`
shrinks everything, so that it runs on a CPU; its ratios mean nothing.
"""

import argparse
import copy
import json
import os
import signal
import statistics
import subprocess
import sys
import time
import wave
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import random_models
import speed
import torch
import transformers

import mmseq2set
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.features.extraction import encode_rows
from mmseq2set.features.runner import get_precision, predict_dataset
from mmseq2set.media.recordings import SAMPLING_RATE, read_audio
from mmseq2set.model.cpu_kernels import disable_int8
from mmseq2set.model.pretrained import resolve_device
from mmseq2set.training.accelerator import create_accelerator
from mmseq2set.training.model_setup import build_model_config
from mmseq2set.training.step import StepRunner

DEVICE = resolve_device()
PLAIN_DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
TRAIN_SCRIPT = Path(__file__).parents[1] / "examples" / "train.py"
EXAMPLE_CALL = Path(mmseq2set.__file__).parent / "serving" / "static" / "call.ogg"
LABEL_COUNT = 28
STEP_BATCH_SIZE = 32
MAX_DISAGREEMENT = 0.05  # between a probability on the device and on the CPU


@dataclass
class Workspace:
    """The random models, which are created on first use."""

    directory: Path
    is_tiny: bool

    @cached_property
    def roberta(self):
        return random_models.save_roberta(self.directory / "roberta", self.is_tiny)

    @cached_property
    def starter(self):
        return random_models.create_starter(self.directory / "starter", self.is_tiny)

    def create_pipeline(self, **options):
        model = copy.deepcopy(self.starter)
        return transformers.pipeline("label-set-prediction", model=model, device=DEVICE, **options)


def synchronize_device():
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()


def measure_seconds(functions, repetitions):
    """Return the median duration of each function. They take turns, after one untimed call each."""
    durations = [[] for _ in functions]
    for _ in range(repetitions + 1):
        for function, values in zip(functions, durations, strict=True):
            start_time = time.perf_counter()
            function()
            synchronize_device()
            values.append(time.perf_counter() - start_time)
    return [statistics.median(values[1:]) for values in durations]


def print_ratio(job, seconds, baseline, baseline_seconds):
    ratio = baseline_seconds / seconds
    print(f"| {job} | {1000 * seconds:,.1f} ms | {baseline} | {1000 * baseline_seconds:,.1f} ms | {ratio:.2f}x |")


def check_agreement(workspace):
    """Compare the starter's probabilities on the device with those on the CPU in float32, and across batch sizes."""
    rows = [{"text": text} for text in random_models.generate_texts(128, seed=1)]
    rows += [{"audio": f"{EXAMPLE_CALL}#t={start},{start + duration}"} for start, duration in ((0, 3), (5, 1.3))]
    for row in rows[-2:]:
        row["text"] = rows[0]["text"]
    cpu_model = workspace.starter
    with disable_int8():
        expected = cpu_model.generate_set(**cpu_model.processor(rows)).probabilities.numpy()
    model = copy.deepcopy(cpu_model).to(DEVICE)
    dataset = encode_rows(model, rows)
    probabilities = predict_dataset(model, dataset).probabilities
    device_difference = np.abs(probabilities - expected).max()
    batch_difference = np.abs(probabilities - predict_dataset(model, dataset, batch_size=1).probabilities).max()
    print(
        f"Largest change of a probability in {get_precision(model)}: {device_difference:.4f} from the CPU, and "
        f"{batch_difference:.4f} from batches of one row."
    )
    if max(device_difference, batch_difference) > MAX_DISAGREEMENT:
        raise SystemExit(f"The device disagrees with the CPU by more than {MAX_DISAGREEMENT}.")


def check_resume(workspace):
    """Terminate `accelerate launch` after it has saved its state, and resume it."""
    output_directory = workspace.directory / "run"
    step_count = 60 if workspace.is_tiny else 400
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", str(TRAIN_SCRIPT)]
    settings = f"--dataset generated --max_steps {step_count} --eval_steps {step_count // 10} --save_steps 5"
    with subprocess.Popen(
        [*command, *settings.split(), "--output_dir", output_directory], start_new_session=True
    ) as run:
        while run.poll() is None and not any(output_directory.rglob("training_state.pt")):
            time.sleep(0.02)
        os.killpg(run.pid, signal.SIGKILL)
    if not any(output_directory.rglob("training_state.pt")):
        raise SystemExit("The first run left no state to resume from.")
    subprocess.run([*command, "--resume_from_checkpoint", output_directory], check=True)
    record = json.loads((output_directory / "config.json").read_text())["run"]
    if not record["finished"]:
        raise SystemExit("The resumed run did not finish.")
    print(f"A killed run resumed and reached a validation micro-F1 of {record['validation']['micro_f1']:.3f}.")


class StepTimer(transformers.TrainerCallback):
    """Records the time at the end of two steps."""

    def __init__(self, steps):
        self.steps = steps
        self.times = []

    def on_step_end(self, args, state, control, **kwargs):
        self.record_time(state.global_step)

    def record_time(self, completed_steps):
        if completed_steps in self.steps:
            synchronize_device()
            self.times.append(time.perf_counter())

    @property
    def seconds_per_step(self):
        return (self.times[1] - self.times[0]) / (self.steps[1] - self.steps[0])


def time_training_step(workspace):
    """Time a step through all of roberta-base, with batching, clipping and the optimizer."""
    steps = (1, 2) if workspace.is_tiny else (60, 260)
    texts = random_models.generate_texts(STEP_BATCH_SIZE * steps[1])
    labels = (np.random.default_rng(0).random((len(texts), LABEL_COUNT)) < 1.2 / LABEL_COUNT).astype(np.float32)

    args = mmseq2set.TrainingConfig(text_encoder=workspace.roberta, tuned_layers="all", max_steps=steps[1])
    schema = Schema([f"label_{label_id}" for label_id in range(LABEL_COUNT)], [Modality("text", "text")])
    model = mmseq2set.MMS2SModel(build_model_config(args, schema, []))
    dataset = replace(encode_rows(model, [{"text": text} for text in texts]), labels=labels)
    runner = StepRunner(model, dataset, args, create_accelerator(args, model.config))
    timer = StepTimer(steps)
    for step in range(steps[1]):
        runner.run_step(step)
        timer.record_time(step + 1)

    tokenizer = transformers.AutoTokenizer.from_pretrained(workspace.roberta)
    plain_model = transformers.AutoModelForSequenceClassification.from_pretrained(
        workspace.roberta, num_labels=LABEL_COUNT, problem_type="multi_label_classification"
    )
    pairs = zip(tokenizer(texts)["input_ids"], labels.tolist(), strict=True)
    rows = [{"input_ids": input_ids, "labels": row_labels} for input_ids, row_labels in pairs]
    plain_args = transformers.TrainingArguments(
        workspace.directory / "trainer",
        per_device_train_batch_size=STEP_BATCH_SIZE,
        max_steps=steps[1],
        bf16=runner.accelerator.mixed_precision == "bf16",
        use_cpu=DEVICE.type == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    plain_timer = StepTimer(steps)
    trainer = transformers.Trainer(
        plain_model, plain_args, None, rows, processing_class=tokenizer, callbacks=[plain_timer]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    job = f"A step through roberta-base, {STEP_BATCH_SIZE} texts"
    print_ratio(job, timer.seconds_per_step, "`Trainer`", plain_timer.seconds_per_step)


def time_texts(workspace):
    """Time the starter's pipeline, with its default options, from strings to dicts."""
    texts = random_models.generate_texts(32 if workspace.is_tiny else 16_000, seed=2)
    classify = workspace.create_pipeline()
    plain_model = transformers.AutoModelForSequenceClassification.from_pretrained(
        workspace.roberta, num_labels=LABEL_COUNT, problem_type="multi_label_classification", dtype=PLAIN_DTYPE
    )
    classify_plain = transformers.pipeline(
        "text-classification", model=plain_model, tokenizer=workspace.roberta, device=DEVICE, top_k=None
    )
    baseline = "`text-classification` on roberta-base"
    seconds = measure_seconds([lambda: classify(texts), lambda: classify_plain(texts, batch_size=256)], 3)
    print_ratio(f"The starter on {len(texts):,} texts", seconds[0], f"{baseline}, batches of 256", seconds[1])
    single_texts = texts[: 2 if workspace.is_tiny else 100]
    seconds = measure_seconds(
        [lambda: list(map(classify, single_texts)), lambda: list(map(classify_plain, single_texts))], 3
    )
    print_ratio("The starter on one text", seconds[0] / len(single_texts), baseline, seconds[1] / len(single_texts))


def time_timeline(workspace):
    """Time a timeline, with words, voice and labels, beside a plain transcription of the same recording."""
    duration = 20 if workspace.is_tiny else 600
    samples = np.resize(read_audio(EXAMPLE_CALL), duration * SAMPLING_RATE)
    path = workspace.directory / "call.wav"
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLING_RATE, 0, "NONE", ""))
        file.writeframes((samples * 32_767).astype("<i2").tobytes())
    size = "tiny" if workspace.is_tiny else "base"
    classify = workspace.create_pipeline(
        transcriber=random_models.save_whisper(workspace.directory / "short", size, 24)
    )
    plain_whisper = random_models.save_whisper(workspace.directory / "long", size, 90)
    transcribe = transformers.pipeline("automatic-speech-recognition", plain_whisper, device=DEVICE, dtype=PLAIN_DTYPE)
    utterance_counts = []

    def predict_timeline():
        utterance_counts.append(len(classify({"audio": str(path)}, timeline=True)["timeline"]))

    def transcribe_plain():
        transcribe(read_audio(path), chunk_length_s=30, batch_size=32, generate_kwargs={"num_beams": 1})

    seconds = measure_seconds([predict_timeline, transcribe_plain], 1 if workspace.is_tiny else 3)
    job = f"A timeline of {duration} s, {utterance_counts[0]} utterances"
    print_ratio(job, seconds[0], "The batched speech pipeline", seconds[1])


def time_paper_preset(workspace):
    """Time the `paper` preset beside the reference implementation."""
    options = ["--batch_size", "1", "--rounds", "1", "--warm_up_rounds", "0"] if workspace.is_tiny else []
    precision = "float32" if DEVICE.type == "cpu" else "bfloat16"
    print()
    speed.main([*options, "--models", speed.REFERENCE_NAME, f"paper, {precision}"])


PARTS = {
    "agreement": check_agreement,
    "resume": check_resume,
    "step": time_training_step,
    "texts": time_texts,
    "timeline": time_timeline,
    "paper": time_paper_preset,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tiny", action="store_true", default=DEVICE.type == "cpu", help="(default on a CPU)")
    options = parser.parse_args(arguments)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    device_name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else DEVICE.type
    print(f"{device_name}, torch {torch.__version__}, transformers {transformers.__version__}")
    with TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory), options.tiny)
        for part in options.parts:
            PARTS[part](workspace)


if __name__ == "__main__":
    main()
