"""A tiny model with label families, and the files that the page's tests upload."""

import datetime
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import openpyxl
import torch
from inference.multimodal_run import get_multimodal_run
from inference.spoken import create_speech
from recordings import create_gray_frames, create_tone, write_clip, write_wav
from transformers import pipeline

import mmseq2set
from mmseq2set.media.recordings import get_duration

FAMILIES = {
    "emotion": ["anger", "annoyance", "disapproval", "joy"],
    "sentiment": ["positive", "negative"],
    "intention": ["customer_complaint_late", "customer_complaint_damaged", "thank"],
}
LABELS = [label for labels in FAMILIES.values() for label in labels]
REVIEWS = ["we won", "we lost", "wow we won !", "secret <b>we</b> lost", "=wow unreal !"]
REVIEW_COUNT = 2000


@cache
def get_temporary_directory():
    return tempfile.TemporaryDirectory(prefix="page-tests-")


@cache
def get_upload_directory():
    """Return the directory of the uploads, and of the checkpoint `model`, which reads texts and images."""
    directory = Path(get_temporary_directory().name)
    write_model(directory / "model")
    samples, _ = create_speech([0.5], 4)
    write_wav(directory / "short.wav", samples[:48_000])
    write_wav(directory / "long.wav", create_speech([2, 20, 26], 40)[0])
    for suffix, codecs in {"mp4": ("libx264", "mp3"), "avi": ("mpeg4", "mp3"), "flv": ("flv", "aac")}.items():
        write_clip(directory / f"clip.{suffix}", create_gray_frames(40), samples, codecs=codecs)
    write_clip(directory / "ac3.mp4", create_gray_frames(40), samples.repeat(2), rate=32_000, codecs=("libx264", "ac3"))
    write_clip(directory / "mute.mp4", create_gray_frames(10))
    (directory / "my <b>holiday.mp4").write_text("not a video")
    write_wav(directory / "meeting.wav", create_tone(600, sampling_rate=4000), 4000)
    write_transcript(directory / "meeting.vtt", utterance_count=80)
    write_workbook(directory / "reviews.xlsx", {"Reviews": create_reviews(REVIEW_COUNT)})
    write_workbook(directory / "years.xlsx", {"2024": create_reviews(12), "2025": create_reviews(15)})
    return directory


def write_model(path):
    config = mmseq2set.MMS2SConfig.from_pretrained(get_multimodal_run().model)
    text_modality = replace(config.get_modality("text"), columns=[])
    image_modality = replace(config.get_modality("image"), columns=[])
    torch.manual_seed(0)
    config = mmseq2set.MMS2SConfig(
        modalities=[text_modality, image_modality],
        id2label=dict(enumerate(LABELS)),
        label_families=FAMILIES,
        split_sentences=True,
        decoder="sigmoid",
        hidden_size=16,
    )
    model = mmseq2set.MMS2SModel(config).eval()
    # The calibration makes the random model's labels differ between the reviews.
    predictions = pipeline("label-set-prediction", model=model, device="cpu")(REVIEWS)
    logits = torch.tensor([list(prediction["probabilities"].values()) for prediction in predictions]).logit()
    scale = 1 / logits.std(dim=0)
    model.config.calibration = {"scale": scale.tolist(), "bias": (-scale * logits.mean(dim=0)).tolist()}
    model.save_pretrained(path)


def create_reviews(row_count):
    rng = np.random.default_rng(0)
    rows = [["date", "product", "headline", "review"]]
    for _ in range(row_count):
        date = datetime.datetime(2025, 1, 1) + datetime.timedelta(days=int(rng.integers(120)))
        headline = f"A headline with many more words than the review has, number {rng.integers(9999)}"
        rows.append([date, str(rng.choice(["Kettle", "Lamp", "Desk"])), headline, str(rng.choice(REVIEWS))])
    return rows


def write_workbook(path, rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for (cell,) in sheet.iter_rows(min_col=4):
            cell.data_type = "s"  # a text that starts with "=" is no formula
    workbook.save(path)


def write_transcript(path, utterance_count):
    """Write an utterance of 3 seconds every 6 seconds, by two speakers in turn."""
    cues = []
    for index in range(utterance_count):
        start, end = (f"{seconds // 60:02}:{seconds % 60:02}.000" for seconds in (6 * index, 6 * index + 3))
        cues.append(f"{start} --> {end}\n<v {['Ann', 'Bob'][index % 2]}>{REVIEWS[index % 3]} {index}.\n")
    path.write_text("\n".join(["WEBVTT\n", *cues]))


def transcribe_by_duration(transcriber, values):
    """Replaces `Transcriber.__call__`: "we lost" for over 3.5 seconds of audio, and otherwise "we won"."""
    durations = map(get_duration, values)
    return [("we lost" if duration > 3.5 else "we won") if duration else None for duration in durations]
