"""Times the starter from raw input to prediction, beside plain transformers pipelines, all with default settings.

    python benchmarks/answering.py GOEMOTIONS/dev.tsv CREMA_D/clips.csv [--parts texts timeline start_up]

The texts are the first column of the first file. The recording is a concatenation of the second file's test clips,
with pauses of 0.5 to 2 seconds. The plain text models have an untrained output layer, which costs the same time.
"""

import argparse
import csv
import itertools
import re
import statistics
import subprocess
import sys
import time
import wave
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import transformers
from transformers import pipeline

import mmseq2set
from mmseq2set.media.recordings import read_audio

TASK = "label-set-prediction"
BASELINE_ENCODERS = ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"]
BASELINE_BATCH_SIZE = 32
ROUND_COUNT = 3
SINGLE_TEXT_COUNT = 100
SAMPLING_RATE = 16_000


def measure_call(function, *arguments, **options):
    """Return the seconds that the call takes, and its result."""
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start_time, result


def read_texts(path, row_count):
    with path.open(encoding="utf-8", newline="") as file:
        return [row[0] for row in itertools.islice(csv.reader(file, delimiter="\t"), row_count)]


def load_pipeline(model, **options):
    return pipeline(TASK, model=mmseq2set.STARTER if model == "starter" else model, **options)


def load_baseline(encoder):
    return pipeline("text-classification", encoder, model_kwargs={"num_labels": 28}, top_k=None, truncation=True)


def measure_texts(options):
    texts = read_texts(options.texts, options.rows)
    small_name, large_name = options.plain
    small_baseline = load_baseline(small_name)
    classify = load_pipeline(options.model)
    our_systems = {"ours": classify, "ours, top_k=0": partial(classify, top_k=0)}
    systems = {
        small_name: partial(small_baseline, batch_size=BASELINE_BATCH_SIZE),
        large_name: partial(load_baseline(large_name), batch_size=BASELINE_BATCH_SIZE),
        **our_systems,
    }

    durations = {name: [] for name in systems}
    for round_index in range(ROUND_COUNT):
        for name, system in systems.items():
            system(texts[:2])
            if round_index == 0 or name != large_name:  # that one takes longer than all the others together
                durations[name].append(measure_call(system, texts)[0])
    medians = {name: statistics.median(seconds) for name, seconds in durations.items()}
    for name, seconds in medians.items():
        ratios = ", ".join(f"{medians[baseline] / seconds:.2f}x {baseline}" for baseline in options.plain)
        print(f"{len(texts):,} texts, {name}: {len(texts) / seconds:.1f} a second, {ratios}")

    latencies = {
        name: statistics.median(measure_call(system, text)[0] for text in texts[:SINGLE_TEXT_COUNT])
        for name, system in {small_name: small_baseline, **our_systems}.items()
    }
    for name, seconds in latencies.items():
        print(f"One text, {name}: {1000 * seconds:.1f} ms, {latencies[small_name] / seconds:.2f}x")


def concatenate_clips(clip_paths, max_seconds, output_path):
    """Write clips, each after a pause, until the recording reaches `max_seconds`. Return the number of clips."""
    generator = np.random.default_rng(0)
    with wave.open(str(output_path), "wb") as file:
        file.setparams((1, 2, SAMPLING_RATE, 0, "NONE", ""))
        for clip_count, clip_path in enumerate(clip_paths):
            file.writeframes(bytes(2 * int(SAMPLING_RATE * generator.uniform(0.5, 2))))
            if file.tell() / SAMPLING_RATE >= max_seconds:
                return clip_count
            waveform = read_audio(clip_path, SAMPLING_RATE)
            file.writeframes((waveform.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())
    return len(clip_paths)


def split_words(text):
    return re.sub(r"[^\w ]", "", text.lower()).split()


def measure_timeline(options):
    clips = pd.read_csv(options.clips).query("split == 'test'").sample(frac=1, random_state=0)
    clip_paths = [options.clips.parent / name for name in clips["audio"]]
    classify = load_pipeline(options.model, transcriber=options.whisper)
    transcribe = pipeline("automatic-speech-recognition", options.whisper)
    baseline = load_baseline(options.plain[0])

    def run_baseline(path):
        inputs = {"raw": read_audio(path, SAMPLING_RATE), "sampling_rate": SAMPLING_RATE}
        transcription = transcribe(inputs, return_timestamps=True)
        baseline([chunk["text"] for chunk in transcription["chunks"]], batch_size=BASELINE_BATCH_SIZE)
        return transcription["text"]

    def run_timeline(path):
        return classify(path, timeline=True)["transcript"]

    with TemporaryDirectory() as directory:
        recording_path = Path(directory, "recording.wav")
        clip_count = concatenate_clips(clip_paths, 60 * options.minutes, recording_path)
        expected_words = split_words(" ".join(clips["sentence"][:clip_count]))
        durations = {}
        for name, system in (("plain", run_baseline), ("ours", run_timeline)):
            system(clip_paths[0])
            durations[name], transcript = measure_call(system, recording_path)
            similarity = SequenceMatcher(None, expected_words, split_words(transcript), autojunk=False).ratio()
            print(
                f"Timeline of {clip_count} clips, {name}: {durations[name]:.1f} s, "
                f"{durations['plain'] / durations[name]:.2f}x, words matched {similarity:.3f}"
            )


def measure_start_up(options):
    script = f"from transformers import pipeline; pipeline('text-classification', {options.plain[0]!r})('Thanks!')"
    with TemporaryDirectory() as directory:
        texts_path = Path(directory, "texts.txt")
        texts_path.write_text("\n".join(read_texts(options.texts, options.rows)), "utf-8")
        commands = {
            "--help": ["-m", "mmseq2set", "--help"],
            "plain pipeline, one text": ["-c", script],
            "predict, one text": ["-m", "mmseq2set", "predict", options.model, "--text", "Thanks!"],
            f"predict, {options.rows:,} texts": ["-m", "mmseq2set", "predict", options.model, texts_path, "--json"],
        }
        for name, command in commands.items():
            run_process = partial(subprocess.run, [sys.executable, *command], capture_output=True, check=True)
            print(f"A new process, {name}: {min(measure_call(run_process)[0] for _ in range(2)):.2f} s")


def main(arguments=None):
    measurements = {"texts": measure_texts, "timeline": measure_timeline, "start_up": measure_start_up}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path)
    parser.add_argument("clips", type=Path, help="a table with the columns audio, sentence and split")
    parser.add_argument("--parts", nargs="+", choices=measurements, default=list(measurements))
    parser.add_argument("--model", default="starter")
    parser.add_argument("--plain", nargs=2, default=BASELINE_ENCODERS, metavar="ENCODER")
    parser.add_argument("--whisper", default="openai/whisper-base")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args(arguments)
    for name in options.parts:
        measurements[name](options)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    main()
