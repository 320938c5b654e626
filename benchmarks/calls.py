"""Print the tables of timelines on real calls, as in docs/reference/results.md.

    python benchmarks/calls.py DATA WORK --split test

DATA has the subdirectories `harper_valley` (`calls/*.ogg` with the agent on channel 1 and the caller on channel 2, and
`segments.csv`) and `crema_d` (`clips.csv` and its audio). In order of id, the calls 51 to 70 are the validation split
and 71 to 100 the test split. The generated audio and the predictions are kept in WORK, and a second run reuses them, so
give each model its own directory.
"""

import argparse
import json
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import resample_poly

from mmseq2set.checkpoints import load_model
from mmseq2set.inference.aggregation import merge_labels
from mmseq2set.inference.pipeline import LabelSetPipeline
from mmseq2set.inference.rows import Prediction
from mmseq2set.inference.utterances import Utterance
from mmseq2set.media.recordings import read_audio, stream_audio
from mmseq2set.model.configuration_mms2s import MMS2SConfig
from mmseq2set.utils.files import write_atomically
from mmseq2set.utils.formatting import format_markdown_table

CALL_SPLITS = {"validation": slice(50, 70), "test": slice(70, 100)}
CHANNELS = {"agent": 1, "caller": 2}
CALL_RATE = 8000
ANGER_SECONDS = 20
FRAME_SAMPLES = 400
OVERLAP_TOLERANCES = (0, 0.25)
NEGATIVE_LABELS = {"anger", "annoyance", "disappointment", "disapproval", "disgust", "fear", "sadness", "negative"}


class Benchmark:
    """The calls of one split, and their predictions."""

    def __init__(self, data_directory: Path, work_directory: Path, split: str, model: str) -> None:
        self.call_paths = sorted((data_directory / "harper_valley" / "calls").glob("*.ogg"))[CALL_SPLITS[split]]
        segments = pd.read_csv(data_directory / "harper_valley" / "segments.csv", keep_default_na=False)
        segments["start"] = segments.start_ms / 1000
        segments["end"] = segments.start + segments.duration_ms / 1000
        has_words = segments.text.str.replace(r"\[.*?\]|<unk>", "", regex=True).str.strip() != ""
        self.segments = dict(list(segments[has_words].groupby("call")))
        clips = pd.read_csv(data_directory / "crema_d" / "clips.csv")
        angry_clips = clips[(clips.split == split) & (clips.acted == "anger")]
        self.clip_paths_by_actor = [
            [data_directory / "crema_d" / path for path in rows.audio] for _, rows in angry_clips.groupby("actor")
        ]
        self.work_directory = work_directory
        self.classify = LabelSetPipeline(load_model(model), language="en", timeline=True)

    def predict_call(self, name: str, path: Path, split_channels: bool) -> Prediction:
        """Return the timeline of `path`, which is cached under `name`."""
        cache_path = self.work_directory / f"{name}.json"
        if not cache_path.exists():
            prediction = self.classify(audio=path, split_channels=split_channels)
            with write_atomically(cache_path, overwrite=True) as temporary_path:
                temporary_path.write_text(json.dumps(prediction))
        return json.loads(cache_path.read_text())

    def predict_angry_calls(self) -> Iterator[tuple[Prediction, int]]:
        """Yield the prediction of each call with anger spliced in, and the angry channel. Roles and actors rotate."""
        for index, call_path in enumerate(self.call_paths):
            role = list(CHANNELS)[index % 2]
            clip_paths = self.clip_paths_by_actor[index % len(self.clip_paths_by_actor)]
            shuffled_paths = [clip_paths[item] for item in np.random.default_rng(index).permutation(len(clip_paths))]
            path = self.work_directory / f"angry-{call_path.stem}.wav"
            write_call(path, splice_clips(call_path, self.segments[call_path.stem], role, shuffled_paths))
            yield self.predict_call(path.stem, path, split_channels=True), CHANNELS[role]


def splice_clips(call_path: Path, segments: pd.DataFrame, role: str, clip_paths: list[Path]) -> np.ndarray:
    """Return a call with `ANGER_SECONDS` of clips inserted into the pause nearest to its middle.

    The clips get the call's bandwidth, and the speech level and the noise of the role's channel.
    """
    samples = np.concatenate(list(stream_audio(call_path, CALL_RATE, channels=(1, 2))))
    frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES, 2)
    frame_times = (np.arange(len(frames))[:, None] + 0.5) * FRAME_SAMPLES / CALL_RATE
    is_in_segment = (segments.start.to_numpy() - 0.3 < frame_times) & (frame_times < segments.end.to_numpy() + 0.3)
    sample_count = ANGER_SECONDS * CALL_RATE
    inserted_samples = np.zeros((sample_count, 2), np.float32)
    for channel_role, channel in CHANNELS.items():
        is_speech = is_in_segment[:, segments.role == channel_role].any(1)
        noise = frames[~is_speech, :, channel - 1]
        noise_levels = noise.std(1)
        inserted_samples[:, channel - 1] = np.resize(
            noise[noise_levels <= np.quantile(noise_levels, 0.9)], sample_count
        )
        if channel_role == role:
            speech = resample_poly(np.concatenate([read_audio(path) for path in clip_paths]), 1, 2)[:sample_count]
            gain = frames[is_speech, :, channel - 1].std() / speech.std()
            inserted_samples[: len(speech), channel - 1] += gain * speech
    pause_frames = np.flatnonzero(~is_in_segment.any(1))
    offset = FRAME_SAMPLES * pause_frames[np.abs(pause_frames - len(frames) / 2).argmin()]
    return np.concatenate([samples[:offset], inserted_samples, samples[offset:]])


def write_call(path: Path, samples: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, CALL_RATE, 0, "NONE", ""))
        file.writeframes((32767 * samples.clip(-1, 1)).astype("<i2").tobytes())


def get_voice(prediction: Prediction) -> Prediction:
    """Return the prediction from the voice alone, which is all of it for a model that reads no text."""
    return prediction.get("voice", prediction)


def merge_voices(predictions: list[Prediction], config: MMS2SConfig) -> Prediction:
    """Return the labels from the voice alone of the calls, as if they were one recording."""
    items = [item for prediction in predictions for item in prediction["timeline"]]
    utterances = [Utterance(item["start"], item["end"], None, speaker=item["speaker"]) for item in items]
    return merge_labels([get_voice(item) for item in items], utterances, config)


def score_labels(benchmark: Benchmark) -> list[list[str]]:
    """Return the rows of the table of recordings' labels."""
    config = benchmark.classify.model.config
    calm_calls = [benchmark.predict_call(f"calm-{path.stem}", path, True) for path in benchmark.call_paths]
    angry_calls = list(benchmark.predict_angry_calls())

    def has_negative_label(prediction: Prediction) -> bool:
        return not NEGATIVE_LABELS.isdisjoint(prediction["labels"])

    def list_angry_speakers(prediction: Prediction) -> list[int]:
        return [speaker["speaker"] for speaker in prediction["speakers"] if "anger" in speaker["labels"]]

    calm_utterances = [item for call in calm_calls for item in call["timeline"]]
    outcomes = {
        "Calm utterances with a negative label from the voice": [
            has_negative_label(get_voice(item)) for item in calm_utterances
        ],
        "Calm calls in which any utterance has one": [
            any(has_negative_label(get_voice(item)) for item in call["timeline"]) for call in calm_calls
        ],
        "Calm calls with a negative label from the voice": [has_negative_label(get_voice(call)) for call in calm_calls],
        "Calm calls with a negative label from the words or the voice": list(map(has_negative_label, calm_calls)),
        "The calm calls as one recording, with a negative label from the voice": [
            has_negative_label(merge_voices(calm_calls, config))
        ],
        "Spliced calls with anger for the right speaker alone": [
            list_angry_speakers(call) == [channel] for call, channel in angry_calls
        ],
        "The calm calls and one spliced call as one recording, with anger from the voice": [
            "anger" in merge_voices([*calm_calls, call], config)["labels"] for call, _ in angry_calls
        ],
    }
    return [format_row(name, values) for name, values in outcomes.items()]


def score_mono(benchmark: Benchmark) -> list[list[str]]:
    """Return the rows of the table of utterances in the calls mixed to mono. Those without words are left out."""
    minority_seconds = []
    is_segment_found = []
    for path in benchmark.call_paths:
        segments = benchmark.segments[path.stem]
        timeline = benchmark.predict_call(f"mono-{path.stem}", path, split_channels=False)["timeline"]
        starts, ends = np.array([[item["start"], item["end"]] for item in timeline]).T[..., None]
        overlaps = (np.minimum(ends, segments.end.to_numpy()) - np.maximum(starts, segments.start.to_numpy())).clip(0)
        role_seconds = np.stack([overlaps[:, segments.role == role].sum(1) for role in CHANNELS])
        minority_seconds += role_seconds.min(0)[role_seconds.any(0)].tolist()
        is_segment_found += (overlaps.max(0) > 0.5 * (segments.end - segments.start)).tolist()
    rows = [
        format_row(
            f"Utterances with at most {tolerance} s of a second speaker",
            [seconds <= tolerance for seconds in minority_seconds],
        )
        for tolerance in OVERLAP_TOLERANCES
    ]
    return [*rows, format_row("Reference turns of which one utterance holds over half", is_segment_found)]


def format_row(name: str, outcomes: list[bool]) -> list[str]:
    return [name, f"{sum(outcomes)} of {len(outcomes)}", f"{np.mean(outcomes):.1%}"]


def main() -> None:
    scorers = {"mono": score_mono, "labels": score_labels}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("work_directory", type=Path, metavar="WORK")
    parser.add_argument("--split", choices=CALL_SPLITS, default="validation")
    parser.add_argument("--model", default="starter", help="a model that reads audio, and has the label anger")
    parser.add_argument("--tables", nargs="+", choices=scorers, default=list(scorers))
    arguments = parser.parse_args()
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(arguments.data_directory, arguments.work_directory, arguments.split, arguments.model)
    for name in arguments.tables:
        print(format_markdown_table([name, "Count", "Fraction"], scorers[name](benchmark)), end="\n\n")


if __name__ == "__main__":
    main()
