"""Every form of a recording or image in memory must give the prediction of its file."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Audio, Dataset
from PIL import Image
from recordings import create_tone
from scipy.io import wavfile
from transformers.pipelines.pt_utils import KeyDataset

from mmseq2set.media.values import TemporaryFilePath

RATE = 22_050
SAMPLES = create_tone(1, 440)
PIXELS = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


class AudioDecoder:
    """The interface of torchcodec's decoder."""

    def get_all_samples(self):
        return SimpleNamespace(data=torch.from_numpy(SAMPLES)[None], sample_rate=RATE)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("media")
    wavfile.write(directory / "a.wav", RATE, SAMPLES)
    wavfile.write(directory / "16k.wav", 16_000, SAMPLES)
    Image.fromarray(PIXELS).save(directory / "a.png")
    return directory


def list_forms(files):
    """Return each value with its modality and the name of the file that it equals."""
    content = (files / "a.wav").read_bytes()
    audio_forms = [
        {"array": SAMPLES, "sampling_rate": RATE, "path": "elsewhere.wav"},
        {"array": SAMPLES.tolist(), "sampling_rate": RATE},
        {"raw": torch.from_numpy(SAMPLES), "sampling_rate": torch.tensor(RATE)},
        content,
        {"bytes": content, "path": None},
        {"bytes": None, "path": str(files / "a.wav")},
        AudioDecoder(),
    ]
    arrays = [SAMPLES, torch.from_numpy(SAMPLES)[None], np.stack([SAMPLES, SAMPLES], 1)]
    images = [PIXELS, torch.from_numpy(PIXELS).permute(2, 0, 1), (files / "a.png").read_bytes()]
    return [
        *((value, "audio", "a.wav") for value in audio_forms),
        *((value, "audio", "16k.wav") for value in arrays),
        *((value, "image", "a.png") for value in images),
    ]


def assert_same_prediction(prediction, expected):
    assert prediction["modalities"] == expected["modalities"]
    assert prediction["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)


def test_pipeline_takes_each_form_bare_and_by_name(classify, files):
    expected = {name: classify(files / name) for name in ("a.wav", "16k.wav", "a.png")}
    for value, modality, name in list_forms(files):
        assert_same_prediction(classify(value), expected[name])
        assert_same_prediction(classify({modality: value}), expected[name])
    assert_same_prediction(classify(image=PIXELS / 255), expected["a.png"])
    assert_same_prediction(classify({"audio": SAMPLES, "sampling_rate": RATE}), expected["a.wav"])
    assert_same_prediction(classify(audio=SAMPLES, sampling_rate=RATE), expected["a.wav"])
    (prediction,) = classify(KeyDataset([{"speech": SAMPLES}], "speech"), sampling_rate=RATE)
    assert_same_prediction(prediction, expected["a.wav"])
    (prediction,) = classify(pd.DataFrame([{"audio": SAMPLES, "sampling_rate": RATE}]))
    assert_same_prediction(prediction, expected["a.wav"])
    (prediction,) = classify(pd.DataFrame([{"image": PIXELS}]))
    assert_same_prediction(prediction, expected["a.png"])


def test_bytes_of_a_video_keep_both_tracks(classify, run):
    path = run.root / "1.mp4"
    assert_same_prediction(classify(path.read_bytes()), classify(path))


def test_processor_takes_each_form(classify, files):
    processor = classify.processor
    for value, modality, name in list_forms(files):
        expected = dict(processor(**{modality: [files / name]}))
        torch.testing.assert_close(dict(processor(**{modality: [value]})), expected)
        torch.testing.assert_close(dict(processor(**{modality: value})), expected)
    expected = dict(processor(audio=files / "a.wav"))
    torch.testing.assert_close(dict(processor(audio=SAMPLES, sampling_rate=RATE)), expected)
    batch = processor([{"audio": SAMPLES.tolist(), "sampling_rate": RATE, "label": 1}])
    torch.testing.assert_close(dict(batch), expected | {"labels": torch.tensor([[0.0, 1.0]])})


def test_row_of_a_dataset_is_read_by_its_training_columns(classify, files):
    columns = {"said": ["we won"], "audio": [str(files / "a.wav")], "age": [31], "label": [1], "tags": [["a"]]}
    columns |= {"transcript": ["We won."], "video": ["-3g5yACwYnA"]}
    rows = Dataset.from_dict(columns).cast_column("audio", Audio(decode=False))
    assert_same_prediction(classify(rows[0]), classify(text="we won", audio=files / "a.wav"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"audio": {"array": SAMPLES}}, 'no "sampling_rate"'),
        ({"audio": SAMPLES * np.nan}, "Row 0"),
        ({"audio": b"no recording"}, "Row 0"),
        ({"image": PIXELS / 255 - 0.5}, "before normalization"),
        ({"video": np.stack([PIXELS, PIXELS])}, "video must be the path or the bytes"),
        ({"text": "we won", "audoi": "a.wav"}, "but not 'audoi'"),
        ({"text": "we won", "recording": SAMPLES}, "but not 'recording'"),
        ({"text": "we won", "recording": "a.wav"}, "but not 'recording'"),
    ],
)
def test_invalid_values_are_rejected(classify, row, message):
    with pytest.raises(ValueError, match=message):
        classify(row)


def test_temporary_file_is_deleted_with_its_path():
    temporary_path = TemporaryFilePath.from_bytes(b"private")
    path = Path(f"{temporary_path}/.")
    assert path.read_bytes() == b"private"
    del temporary_path
    assert not path.exists()


def test_row_of_a_data_frame_is_one_input(classify):
    frame = pd.DataFrame({"text": ["we won", "we lost"], "shop": "wow", "posted": pd.Timestamp(2025, 3, 21)})
    expected = classify(["we won", "we lost"])
    assert classify(frame.iloc[0]) == classify("we won")
    assert classify([row for _, row in frame.iterrows()]) == expected
    assert list(classify(frame["text"].set_axis(["a", "b"]))) == expected
