"""Predictions of the starter, its benchmark, and its build on tiny corpora laid out like the public downloads."""

import runpy
import shutil
import subprocess
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers
import yaml
from recordings import create_tone, write_wav
from sklearn.metrics import f1_score
from tiny import WORDS
from tiny_data import QUICK

import mmseq2set
from mmseq2set.checkpoints import load_model
from mmseq2set.training.arguments import read_recipe

REPOSITORY_ROOT = Path(__file__).parents[1]
LABELS = ["anger", "disgust", "fear", "joy", "love", "sadness", "neutral"]
requires_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


@pytest.fixture(scope="module")
def classify():
    return transformers.pipeline("label-set-prediction", model=mmseq2set.STARTER)


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "examples")
    return import_module


def test_starter_is_under_size_limit():
    assert sum(path.stat().st_size for path in Path(mmseq2set.STARTER).iterdir()) < 10_000_000


def test_multilingual_text_does_not_load_audio_encoder(classify):
    expected_labels = {"Estoy muy enfadado, te odio": "anger", "Vielen Dank!": "gratitude", "我很害怕": "fear"}
    for text, label in expected_labels.items():
        assert label in classify(text)["labels"]
    assert classify.model.encoders["text"]._frozen_models
    assert not classify.model.encoders["audio"]._frozen_models


@requires_espeak
def test_monotone_speech_has_label_of_its_transcript(classify, tmp_path):
    audio_path = tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-s", "140", "-w", audio_path, "Thank you so much for your help."], check=True)
    assert classify({"audio": str(audio_path)})["labels"] == ["gratitude"]


def test_angry_voice_is_detected_with_neutral_transcript(classify, real_data):
    prediction = classify({"audio": str(real_data / "clips" / "1001_DFA_ANG_XX.wav")})
    assert "anger" in prediction["labels"]
    assert "anger" not in classify(prediction["transcript"])["labels"]


def create_single_label_table(*labels):
    soft_labels = [np.eye(len(LABELS))[LABELS.index(label)] for label in labels]
    return pd.DataFrame({"text": labels, "labels": [[label] for label in labels], "soft_labels": soft_labels})


def test_paired_row_has_union_of_emotions_and_intersection_of_neutral(import_example):
    clips = create_single_label_table("anger", "anger", "neutral", "neutral")
    texts = create_single_label_table("love", "neutral", "love", "neutral")
    rows = import_example("starter_data.composition").pair_clips_with_texts(clips, texts, LABELS)
    expected_sets = [["anger", "love"], ["anger"], ["love"], ["neutral"]]
    assert list(rows["labels"]) == expected_sets
    expected_soft_labels = [[label in label_set for label in LABELS] for label_set in expected_sets]
    assert np.array_equal(np.stack(rows["soft_labels"]), expected_soft_labels)


def test_balanced_thresholds_match_grid_search(import_example):
    rng = np.random.default_rng(0)
    probabilities = 1 / (1 + np.exp(-rng.normal([0, -4], [3, 1], (20_000, 2))))
    references = rng.random(probabilities.shape) < probabilities

    def compute_score(thresholds):
        predictions = probabilities > thresholds
        return sum(f1_score(references, predictions, average=average) for average in ("micro", "macro"))

    best_score = max(map(compute_score, product([0.3, 0.4, 0.5], [0.05, 0.1, 0.15, 0.3])))
    thresholds = import_example("starter_data.thresholds").fit_balanced_thresholds(probabilities, references)
    assert compute_score(thresholds) > best_score - 0.005


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", "utf-8")


def write_text_corpora(directory, translation_languages):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[:-1], 6)) for _ in range(21)]
    comments = [f"{text} {'😂' if index % 2 else ''}\t{index % 7}\t{index}" for index, text in enumerate(texts)]
    write_lines(directory / "goemotions/data/emotions.txt", LABELS)
    for split in ("train", "dev", "test"):
        write_lines(directory / f"goemotions/data/{split}.tsv", comments)

    subtitles = [f"{text}\t1, {2 + index % 7}" for index, text in enumerate(texts)]
    write_lines(directory / "xed/AnnotatedData/neu_en.txt", [f"9\t{text} so" for text in texts])
    for language in ("en", "fi"):
        write_lines(directory / f"xed/AnnotatedData/{language}-annotated.tsv", subtitles)
    for language in translation_languages:
        write_lines(directory / f"xed/Projections/{language}-projections.tsv", subtitles)


def write_audio_corpora(directory):
    crema_stems = [f"{actor}_DFA_{emotion}_XX" for actor in (1001, 1019, 1050) for emotion in ("ANG", "NEU")]
    header = '"","A","D","F","H","N","S","fileName","numResponses"'
    audio_votes = [f'"{100_001 + index}",3,1,0,0,4,0,"{stem}",8' for index, stem in enumerate(crema_stems)]
    video_votes = [f'"{200_001 + index}",0,0,0,8,0,0,"{stem}",8' for index, stem in enumerate(crema_stems)]
    write_lines(directory / "crema_d/processedResults/tabulatedVotes.csv", [header, *audio_votes, *video_votes])
    stems_by_subdirectory = {"crema_d/AudioWAV": crema_stems, "emodb/wav": ["03a01Wa", "03b10La", "16a02Fb"]}
    for subdirectory, stems in stems_by_subdirectory.items():
        (directory / subdirectory).mkdir(parents=True)
        for index, stem in enumerate(stems):
            write_wav(directory / subdirectory / f"{stem}.wav", create_tone(0.6, 200 + 30 * index))


def write_tiny_recipe(directory, text_encoder):
    audio_encoder = directory / "whisper"
    config = transformers.WhisperConfig(
        d_model=12, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8
    )
    transformers.WhisperModel(config).save_pretrained(audio_encoder)
    transformers.WhisperFeatureExtractor().save_pretrained(audio_encoder)
    overrides = {"text_encoder": str(text_encoder), "audio_encoder": str(audio_encoder), "encoders": {}, "max_steps": 2}
    recipe_path = directory / "recipe.yaml"
    recipe_path.write_text(yaml.safe_dump(read_recipe("starter") | overrides))
    return recipe_path


@requires_espeak
def test_build_from_public_download_layouts(import_example, text_encoder, tmp_path, monkeypatch):
    script = import_example("build_starter")
    write_text_corpora(tmp_path / "data", script.corpora.XED_LANGUAGES)
    write_audio_corpora(tmp_path / "data")
    recipe_path = write_tiny_recipe(tmp_path, text_encoder)
    monkeypatch.setattr("starter_data.teachers.TEACHER_ENCODERS", {"tiny": {"model": str(text_encoder)}})
    monkeypatch.setattr("starter_data.teachers.TRAINING_ARGUMENTS", QUICK | {"max_steps": 2})
    monkeypatch.setattr("starter_data.translations.ENCODER_NAME", str(text_encoder))
    monkeypatch.setattr("starter_data.clips.SYNTHETIC_CLIP_COUNT", 3)
    monkeypatch.setitem(script.DECODER_STAGE_ARGUMENTS, "max_steps", 2)

    script.build_starter(tmp_path / "data", tmp_path / "run", tmp_path / "output", recipe_path)

    config = load_model(tmp_path / "output").config
    assert (config.labels, config.transcribe, config.decision) == (LABELS, True, "label_thresholds")
    assert set(config.recall_thresholds_by_modalities) == {"text", "audio", "text+audio"}
    rows = mmseq2set.open_dataset(tmp_path / "run" / "generated-voice-rows").split("train").to_pandas()
    file_prefixes = {Path(path).name[:4] for path in rows["audio"]}
    assert file_prefixes == {"1050", "03a0", "spok"}  # no held-out speaker, and no clip of boredom
    has_unrelated_text = rows["text"].fillna("").str.contains(r"^[a-z]+ ")
    angry_rows = rows[rows["audio"].str.contains("1050_DFA_ANG") & ~has_unrelated_text]
    assert np.allclose(np.stack(angry_rows["shares"]), [0.75 + 0.25 * 3 / 8, 0.25 / 8, 0, 0, 0, 0, 0.25 / 2])


def test_benchmark_counts_cases_with_expected_and_without_forbidden_labels(import_example):
    count_passed_cases = runpy.run_path(str(REPOSITORY_ROOT / "benchmarks" / "starter.py"))["count_passed_cases"]
    cases = pd.DataFrame({"expected": ["joy love", "fear", "", ""], "forbidden": ["", "", "fear", "fear joy"]})
    sets = pd.DataFrame({"joy": [True] * 4, "love": False, "fear": False})
    assert [count_passed_cases(cases.iloc[[index]], sets) for index in cases.index] == [1, 0, 1, 0]
