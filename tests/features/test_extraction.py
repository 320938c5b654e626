"""From a table of media files, through the cache, to a trained model."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from recordings import create_gray_frames, create_tone, write_clip, write_wav
from tiny_encoders import get_tiny_encoder
from transformers import AutoModel, AutoProcessor

import mmseq2set
from mmseq2set.features.extraction import encode_split
from mmseq2set.features.runner import predict_dataset
from mmseq2set.media import audio_encoder
from mmseq2set.media.recordings import read_audio
from mmseq2set.model.errors import RowError

TOLERANCE = 1e-3  # the documented agreement between cached and raw input


def prepare_rows(directory, rows, **columns):
    table = directory / "rows.csv"
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "mood", "split", *rows[0]])
        writer.writeheader()
        for index, row in enumerate(rows):
            split = ["train", "validation"][index // 2 % 2]
            writer.writerow({"id": f"r{index}", "mood": "ab"[index % 2], "split": split} | row)
    mmseq2set.prepare_table(table, directory / "data", one_of="mood", **columns)
    return mmseq2set.open_dataset(directory / "data")


def test_raw_files_get_the_probabilities_of_cached_ones(tmp_path):
    rows = []
    for index in range(8):
        samples = None if index == 2 else create_tone(1 + index / 10, 300 + 500 * (index % 2) + index)
        clip = write_clip(tmp_path / f"{index}.mp4", create_gray_frames(20 + index)[index:], samples)
        photo = tmp_path / f"{index}.png"
        Image.new("RGB", (20, 30), (30 * index, 0, 0)).save(photo)
        rows.append({"clip": f"{clip}#t=0.5,1.5" if index == 7 else clip, "photo": "" if index == 3 else photo})
    data = prepare_rows(tmp_path, rows, audio="clip", video="clip", image="photo")
    result = mmseq2set.train(
        data,
        output_dir=tmp_path / "run",
        strategy="network",
        max_steps=20,
        warmup_steps=0,
        use_cpu=True,
        audio_encoder=get_tiny_encoder("whisper"),
        image_encoder=get_tiny_encoder("vit"),
        video_encoder=get_tiny_encoder("vit"),
    )
    dataset = encode_split(data, "validation", result.model.config, encoders=result.model.encoders)
    assert dataset.columns["audio"].lengths[0] == 0
    cached_probabilities = predict_dataset(result.model, dataset).probabilities
    assert np.ptp(cached_probabilities[:, 0]) > 100 * TOLERANCE
    processor = AutoProcessor.from_pretrained(result.output_dir)
    for row, expected in zip(data.split("validation"), cached_probabilities, strict=True):
        inputs = processor(**{name: [row[name]] for name in ("audio", "image", "video")})
        np.testing.assert_allclose(result.model.generate_set(**inputs).probabilities[0], expected, atol=TOLERANCE)


def test_bad_file_error_names_its_row_and_keeps_finished_shards(tmp_path, monkeypatch):
    paths = [write_wav(tmp_path / f"{index}.wav", create_tone(0.5, 2000 + index)) for index in range(10)]
    data = prepare_rows(tmp_path, [{"recording": path} for path in paths], audio="recording")
    modalities = [{"name": "audio", "encoder": {"model": get_tiny_encoder("whisper")}}]
    id2label = dict(enumerate(data.schema.labels))
    config = AutoModel.from_config(mmseq2set.MMS2SConfig(modalities=modalities, id2label=id2label)).config
    monkeypatch.setattr(audio_encoder.AudioEncoder, "cache_chunk_size", 2)
    Path(paths[9]).unlink()
    with pytest.raises(RowError, match=r"Row r9: there is no file .*9\.wav"):
        encode_split(data, "train", config)
    Path(paths[9]).write_text("broken")
    with pytest.raises(RowError, match=r"Row r9: .*9\.wav is damaged"):
        encode_split(data, "train", config)

    write_wav(paths[9], create_tone(0.5))
    decoded_paths = []

    def record_read(path, sampling_rate):
        decoded_paths.append(path)
        return read_audio(path, sampling_rate)

    monkeypatch.setattr(audio_encoder, "read_audio", record_read)
    assert encode_split(data, "train", config).lengths.all()
    assert sorted(decoded_paths) == paths[8:]
