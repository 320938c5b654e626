"""Print the starter's score tables, as in docs/reference/results.md.

    python benchmarks/starter.py DATA WORK --split test

DATA is the directory that examples/build_starter.py reads, with RAVDESS's speech clips in the subdirectory `ravdess`.
Generated audio is written to WORK. The table `flat_voice` requires `pip install piper-tts`.
"""

import argparse
import shutil
import subprocess
import sys
import wave
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from huggingface_hub import hf_hub_download
from sklearn.metrics import f1_score, recall_score, roc_auc_score

from mmseq2set import MMS2SModel
from mmseq2set.checkpoints import load_model
from mmseq2set.media.recordings import read_audio
from mmseq2set.utils.formatting import format_markdown_table

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from starter_data import augmentation, corpora
from starter_data.clips import create_rng, write_waveform
from starter_data.tables import encode_multi_hot, is_neutral, predict_table
from starter_data.translations import align_translations

CHECKS = pd.read_csv(Path(__file__).with_name("starter_checks.tsv"), sep="\t", keep_default_na=False)
ENGLISH_PLAIN_STATEMENT_COUNT = 5  # they precede those in other languages
XED_SHARED_LABELS = ["anger", "disgust", "fear", "joy", "sadness", "surprise"]
MAX_LINES_PER_LANGUAGE = 2000
MAX_DEGRADED_CLIPS = 240
MAX_CLI_CLIPS_PER_LABEL = 6
RAVDESS_PATTERN = r"03-01-(?P<emotion>\d\d)-\d\d-(?P<sentence>\d\d)-\d\d-(?P<speaker>\d\d)"
RAVDESS_SPLITS = dict.fromkeys(range(15, 19), "validation") | dict.fromkeys(range(19, 25), "test")
RAVDESS_EMOTIONS = dict(zip(["05", "07", "06", "03", "01", "04"], corpora.VOICE_LABELS, strict=True))
RAVDESS_SENTENCES = {"01": "Kids are talking by the door.", "02": "Dogs are sitting by the door."}
RAVDESS_FEMALE_SPEAKERS = range(2, 25, 2)
EMODB_FEMALE_SPEAKERS = [8, 9, 13, 14, 16]
PIPER_VOICES = {
    "validation": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "test": "en/en_US/john/medium/en_US-john-medium.onnx",
}
DEGRADATIONS = {
    "as recorded": lambda waveform, rng: waveform,
    "telephone": lambda waveform, rng: augmentation.apply_telephone_channel(waveform),
    "noise at 10 dB": lambda waveform, rng: augmentation.add_noise(waveform, 10, rng),
    "Opus at 8 kb/s": lambda waveform, rng: augmentation.apply_opus_codec(waveform, 8000),
}

type Cell = str | int | float
type TableRows = Iterator[list[Cell]]  # the header first


@dataclass(frozen=True)
class Benchmark:
    model: MMS2SModel
    data_directory: Path
    work_directory: Path
    split: str


class LabelFrames(NamedTuple):
    """Predictions with the index of their inputs and a column for each label."""

    probabilities: pd.DataFrame
    sets: pd.DataFrame


def predict_in_process(model: MMS2SModel, table: pd.DataFrame) -> LabelFrames:
    predictions = predict_table(model, table)
    probabilities = pd.DataFrame(predictions.probabilities, table.index, model.config.labels)
    return LabelFrames(probabilities, pd.DataFrame(predictions.sets, table.index, model.config.labels))


def predict_with_cli(model: MMS2SModel, audio_paths: pd.Series, input_directory: Path) -> LabelFrames:
    """Copy the recordings to `input_directory` and run `mmseq2set predict`, which transcribes them."""
    shutil.rmtree(input_directory, ignore_errors=True)
    input_directory.mkdir(parents=True)
    for index, path in enumerate(audio_paths):
        shutil.copyfile(path, input_directory / f"{index:05}{Path(path).suffix}")
    output_path = input_directory.with_suffix(".jsonl")
    arguments = ["predict", model.name_or_path, input_directory, "--output", output_path, "--overwrite"]
    subprocess.run([sys.executable, "-m", "mmseq2set", *arguments], check=True)
    predictions = pd.read_json(output_path, lines=True)
    labels = model.config.labels
    probabilities = pd.DataFrame(list(predictions["probabilities"]), audio_paths.index, labels).fillna(0)
    sets = pd.DataFrame(encode_multi_hot(predictions, labels) > 0, audio_paths.index, labels)
    return LabelFrames(probabilities, sets)


def sample_rows(table: pd.DataFrame, max_rows: int) -> pd.DataFrame:
    return table.sample(min(max_rows, len(table)), random_state=0)


def get_top_voice_labels(probabilities: pd.DataFrame) -> pd.Series:
    return probabilities[corpora.VOICE_LABELS].idxmax(axis=1)


def compute_mean_recall(clips: pd.DataFrame, probabilities: pd.DataFrame) -> float:
    return recall_score(clips["labels"].str[0], get_top_voice_labels(probabilities), average="macro")


def compute_mean_auc(model: MMS2SModel, subtitles: pd.DataFrame, text_column: str) -> float:
    probabilities = predict_in_process(model, subtitles[text_column].to_frame("text")).probabilities
    return roc_auc_score(encode_multi_hot(subtitles, XED_SHARED_LABELS), probabilities[XED_SHARED_LABELS])


def count_passed_cases(cases: pd.DataFrame, sets: pd.DataFrame) -> int:
    """Count the cases whose prediction has an `expected` label, if any is listed, and no `forbidden` label."""
    passed_count = 0
    for case in cases.itertuples():
        prediction = sets.loc[case.Index]
        has_expected_label = not case.expected or prediction[case.expected.split()].any()
        if has_expected_label and not prediction[case.forbidden.split()].any():
            passed_count += 1
    return passed_count


def read_voice_corpora(benchmark: Benchmark) -> dict[str, pd.DataFrame]:
    """Return the clips of each corpus that has the benchmark's split, with the column `is_female`."""
    directory = benchmark.data_directory
    actors = pd.read_csv(corpora.find_file(directory / "crema_d", "VideoDemographics.csv", "clips.csv"))
    actors = actors.rename(columns={"ActorID": "actor", "Sex": "sex"})
    ravdess_clips = corpora.read_clips(
        directory / "ravdess", RAVDESS_PATTERN, RAVDESS_SPLITS, RAVDESS_SENTENCES, RAVDESS_EMOTIONS
    )
    sources = [
        (
            "CREMA-D",
            corpora.read_crema_d(directory / "crema_d"),
            actors["actor"][actors["sex"].str.lower() == "female"],
        ),
        ("EmoDB", corpora.read_emodb(directory / "emodb"), EMODB_FEMALE_SPEAKERS),
        ("RAVDESS", ravdess_clips, RAVDESS_FEMALE_SPEAKERS),
    ]
    clips_by_corpus = {}
    for name, clips, female_speakers in sources:
        split_clips = clips[clips["split"] == benchmark.split]
        if len(split_clips):
            clips_by_corpus[name] = split_clips.assign(is_female=split_clips["speaker"].isin(female_speakers))
    return clips_by_corpus


def score_goemotions(benchmark: Benchmark) -> TableRows:
    comments = corpora.read_goemotions(benchmark.data_directory / "goemotions")
    comments = comments[comments["split"] == benchmark.split]
    references = encode_multi_hot(comments, benchmark.model.config.labels)
    sets = predict_in_process(benchmark.model, comments).sets
    scores = [f1_score(references, sets, average=average) for average in ("micro", "macro")]
    yield ["Data", "Texts", "Micro-F1", "Macro-F1"]
    yield ["GoEmotions", len(comments), *scores]


def score_languages(benchmark: Benchmark) -> TableRows:
    subtitles = align_translations(corpora.read_xed(benchmark.data_directory / "xed"))
    subtitles = subtitles[(subtitles["split"] == benchmark.split) & ~is_neutral(subtitles)]  # only English has neutral
    yield ["Language", "Lines", "Mean AUC", "Mean AUC of their English originals"]
    for language, language_rows in subtitles.groupby("language"):
        sample = sample_rows(language_rows, MAX_LINES_PER_LANGUAGE)
        is_translation = language in corpora.XED_LANGUAGES.values()
        original_auc = compute_mean_auc(benchmark.model, sample, "original") if is_translation else ""
        yield [language, len(sample), compute_mean_auc(benchmark.model, sample, "text"), original_auc]


def score_voices(benchmark: Benchmark) -> TableRows:
    yield ["Corpus", "Clips", "Mean recall", "Women", "Men", "Without the words", "Angry clips that get anger"]
    for name, clips in read_voice_corpora(benchmark).items():
        probabilities, sets = predict_in_process(benchmark.model, clips)
        is_female = clips["is_female"]
        yield [
            name,
            len(clips),
            compute_mean_recall(clips, probabilities),
            compute_mean_recall(clips[is_female], probabilities[is_female]),
            compute_mean_recall(clips[~is_female], probabilities[~is_female]),
            compute_mean_recall(clips, predict_in_process(benchmark.model, clips[["audio"]]).probabilities),
            sets["anger"][clips["labels"].str[0] == "anger"].mean(),
        ]


def score_degraded_audio(benchmark: Benchmark) -> TableRows:
    clips = sample_rows(read_voice_corpora(benchmark)["CREMA-D"], MAX_DEGRADED_CLIPS)
    yield ["Sound", "Clips", "Mean recall"]
    for index, (name, degrade_waveform) in enumerate(DEGRADATIONS.items()):
        output_paths = []
        for source_path in clips["audio"]:
            output_path = benchmark.work_directory / "degraded" / f"{Path(source_path).stem}-{index}.wav"
            write_waveform(degrade_waveform(read_audio(source_path), create_rng(output_path.name)), output_path)
            output_paths.append(str(output_path))
        probabilities = predict_in_process(benchmark.model, clips.assign(audio=output_paths)).probabilities
        yield [name, len(clips), compute_mean_recall(clips, probabilities)]


def score_cli(benchmark: Benchmark) -> TableRows:
    yield ["Corpus", "Clips", "Mean recall by the command", "With the known sentences", "Same likeliest emotion"]
    for name, all_clips in read_voice_corpora(benchmark).items():
        clips = all_clips.sample(frac=1, random_state=0)
        clips = clips.groupby(clips["labels"].str[0]).head(MAX_CLI_CLIPS_PER_LABEL)
        cli_probabilities, _ = predict_with_cli(benchmark.model, clips["audio"], benchmark.work_directory / name)
        probabilities, _ = predict_in_process(benchmark.model, clips)
        yield [
            name,
            len(clips),
            compute_mean_recall(clips, cli_probabilities),
            compute_mean_recall(clips, probabilities),
            (get_top_voice_labels(cli_probabilities) == get_top_voice_labels(probabilities)).mean(),
        ]


def score_checks(benchmark: Benchmark) -> TableRows:
    yield ["Check", "Cases", "Passed"]
    for kind, cases in CHECKS.groupby("kind", sort=False):
        yield [kind, len(cases), count_passed_cases(cases, predict_in_process(benchmark.model, cases).sets)]


def score_monotone_speech(benchmark: Benchmark) -> TableRows:
    from piper import PiperVoice, SynthesisConfig

    weights_path = hf_hub_download("rhasspy/piper-voices", PIPER_VOICES[benchmark.split])
    config_path = hf_hub_download("rhasspy/piper-voices", PIPER_VOICES[benchmark.split] + ".json")
    voice = PiperVoice.load(weights_path, config_path)
    synthesis_config = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    yield ["Said in a flat voice", "Cases", "Passed", "With an emotion of the six that the typed words do not get"]
    for kind, max_cases in {"Strong words": None, "Plain statements": ENGLISH_PLAIN_STATEMENT_COUNT}.items():
        cases = CHECKS[CHECKS["kind"] == kind].iloc[:max_cases]
        paths = pd.Series([benchmark.work_directory / f"flat-{index}.wav" for index in cases.index], cases.index)
        for text, path in zip(cases["text"], paths, strict=True):
            with wave.open(str(path), "wb") as file:
                voice.synthesize_wav(text, file, synthesis_config)
        audio_sets = predict_with_cli(benchmark.model, paths, benchmark.work_directory / "flat").sets
        text_sets = predict_in_process(benchmark.model, cases).sets
        added_emotions = (audio_sets & ~text_sets)[corpora.VOICE_LABELS].drop(columns="neutral")
        yield [kind, len(cases), count_passed_cases(cases, audio_sets), added_emotions.any(axis=1).sum()]


TABLES = {
    "words": score_goemotions,
    "languages": score_languages,
    "voices": score_voices,
    "degraded": score_degraded_audio,
    "command": score_cli,
    "checks": score_checks,
    "flat_voice": score_monotone_speech,
}


def format_cell(value: Cell) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.3f}" if isinstance(value, float) else f"{value:,}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("work_directory", type=Path, metavar="WORK")
    parser.add_argument("--model", default="starter")
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    arguments = parser.parse_args(argv)
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    model = load_model(arguments.model)
    benchmark = Benchmark(model, arguments.data_directory, arguments.work_directory, arguments.split)
    for name in arguments.tables:
        header, *rows = TABLES[name](benchmark)
        print(format_markdown_table(header, [list(map(format_cell, row)) for row in rows]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
