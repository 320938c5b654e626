"""Several data sets, `init_from`, media in training, and the choice of the text encoder."""

import numpy as np
import pandas as pd
import pytest
import torch
from recordings import create_tone, write_wav
from tiny import save_tiny_bert
from tiny_data import SPLITS, train_tiny_model, write_texts
from tiny_encoders import get_tiny_encoder

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.data.dataset import PreparedData
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.data.writer import write_dataset
from mmseq2set.training import model_setup
from mmseq2set.training.sources import merge_schemas

NO_UPDATES = {"learning_rate": 0, "encoder_learning_rate": 0, "max_steps": 1, "calibrate": False}
ENGLISH_TEXTS = ["I need a new pin", "lol that's gr8", "Thanks!", "Oh my God, he's lost it.", "The bus was late again"]


@pytest.fixture(scope="module")
def second_data(tmp_path_factory):
    """The label b from `x`, as in `feature_data`, and the single-label group up/down from a modality of its own."""
    rng = np.random.default_rng(1)
    directory = tmp_path_factory.mktemp("data") / "my second"

    def create_row(index):
        signs = rng.random(3) < 0.5
        is_up = rng.random() < 0.5
        labels = [2] if signs[1] else []
        labels.append(0 if is_up else 1)
        return {
            "id": index,
            "labels": labels,
            "y": rng.normal(2 * is_up - 1, 0.3, 2),
            "x": rng.normal(signs * 2 - 1, 0.3),
        }

    modalities = [Modality("y", "features", 2), Modality("x", "features", 3)]
    schema = Schema(["up", "down", "b"], modalities, {"direction": ["up", "down"]}, credit="Made by the second lab.")
    rows = [(split, create_row(index)) for split, row_count in SPLITS.items() for index in range(row_count)]
    write_dataset(directory, schema, rows)
    return str(directory)


@pytest.mark.parametrize(
    ("labels", "expected_families"),
    [
        (["joy", "thank"], {"emotion": ["joy"], "intention": ["thank"]}),
        (["joy", "fear", "thank", "new"], {"emotion": ["joy", "fear"], "intention": ["thank"], "other": ["new"]}),
        (["happy", "fear"], {}),
    ],
)
def test_families_are_inherited_only_for_a_subset_or_superset_of_the_labels(labels, expected_families):
    families = {"emotion": ["joy", "fear"], "intention": ["thank"]}
    parent_config = mmseq2set.MMS2SConfig(id2label=dict(enumerate(["joy", "fear", "thank"])), label_families=families)
    schema = Schema(labels, [Modality("text", "text")])
    assert model_setup._select_label_families(schema, parent_config) == expected_families


def get_tuned_weights(model):
    return dict(model.backbones[0].tuned.named_parameters())


def test_two_datasets_train_one_model_with_separate_scores(feature_data, second_data, tmp_path):
    result = train_tiny_model([feature_data, second_data], tmp_path, max_steps=120, eval_steps=60, modality_dropout=0)
    card = (tmp_path / "README.md").read_text()
    assert result.model.config.labels == ["a", "b", "c", "up", "down"]
    assert result.model.config.modality_names == ["x", "rare", "y"]
    for (name, scores), data in zip(result.scores_by_dataset.items(), (feature_data, second_data), strict=True):
        assert scores["micro_f1"] > 0.9
        report = mmseq2set.evaluate(tmp_path, data, "validation", brief=True)
        assert report["micro_f1"] == pytest.approx(scores["micro_f1"])
        assert f"| {name} | validation | 23 |" in card
    # The second data set does not annotate `a`, so its rows must not teach that `a` is absent when `y` is present.
    assert result.model(x=torch.tensor([[1.0, -1, -1]]), y=torch.ones(1, 2)).probabilities[0, 0] > 0.5
    assert "type: my-second" in card  # The Hub rejects a space there.


@pytest.mark.parametrize(
    ("second_labels", "second_groups", "expected"),
    [
        ("bc", {"h": ["b", "c"]}, {"g": ["a", "b", "c"]}),
        ("cd", {"g": ["c", "d"]}, {"g": ["a", "b"], "g-2": ["c", "d"]}),
        ("bc", {}, {}),
    ],
)
def test_label_groups_are_merged_or_dropped(second_labels, second_groups, expected):
    modalities = [Modality("text", "text")]
    sources = {
        "first": PreparedData(Schema(["a", "b"], modalities, {"g": ["a", "b"]}), {}),
        "second": PreparedData(Schema(list(second_labels), modalities, second_groups), {}),
    }
    assert merge_schemas(sources).groups == expected


def test_modality_mismatch_between_datasets_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="holds text as features of width 24, and an earlier data set as raw text"):
        train_tiny_model([write_texts(tmp_path / "texts"), "generated"], tmp_path / "run")


def test_init_from_keeps_shared_weights_and_records_ancestors(feature_data, second_data, tmp_path):
    first_model = train_tiny_model(feature_data, tmp_path / "old", max_steps=30, calibrate=False).model
    flags = ["--init_from", f"{tmp_path}/old", "--learning_rate", "0", "--max_steps", "1", "--use_cpu"]
    main(["train", "--dataset", second_data, "--output_dir", f"{tmp_path}/new", *flags])
    settings = NO_UPDATES | {"init_from": tmp_path / "new", "use_cpu": True}
    third_model = mmseq2set.train(feature_data, output_dir=tmp_path / "third", **settings).model
    features = torch.randn(5, 2, 3)
    expected = first_model(x=features).logits
    actual = third_model(x=features).logits
    torch.testing.assert_close(actual[:, 1], expected[:, 1])
    assert not torch.allclose(actual[:, 0], expected[:, 0])  # The second model had no label `a`.
    assert [parent["name"] for parent in third_model.config.run["parents"]] == ["new", "old"]
    card = (tmp_path / "third/README.md").read_text()
    assert "61 rows of my second" in card
    assert "Made by the second lab." in card
    assert str(tmp_path) not in card


def test_init_from_keeps_encoder_and_tuned_layers(text_encoder, tmp_path):
    data = write_texts(tmp_path / "data")
    settings = {"text_encoder": text_encoder, "tuned_layers": 2, "encoder_learning_rate": 0.01, "calibrate": False}
    parent = train_tiny_model(data, tmp_path / "parent", **settings).model
    inputs = parent.processor(text=["we won wow"], context=[["we lost"]])
    for name, overrides in {"same": {}, "deeper": {"tuned_layers": "all"}}.items():
        model = train_tiny_model(data, tmp_path / name, init_from=tmp_path / "parent", **NO_UPDATES, **overrides).model
        torch.testing.assert_close(model(**inputs).logits, parent(**inputs).logits, atol=0.01, rtol=0)
    with pytest.raises(ValueError, match="would discard trained weights"):
        train_tiny_model(data, tmp_path / "fewer", init_from=tmp_path / "parent", tuned_layers=1)


def test_init_from_rejects_incompatible_width_or_encoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_texts("data")
    encoder = save_tiny_bert("bert")
    parent = train_tiny_model(data, "parent", text_encoder=encoder, tuned_layers=1, max_steps=2).model
    model = train_tiny_model(data, "child", init_from="parent", text_encoder=encoder, **NO_UPDATES).model
    torch.testing.assert_close(get_tuned_weights(model), get_tuned_weights(parent))
    with pytest.raises(ValueError, match="have hidden_size=16"):
        train_tiny_model(data, "wider", init_from="parent", model={"hidden_size": 32})
    save_tiny_bert("bert", seed=1)
    with pytest.raises(ValueError, match="has changed since training"):
        train_tiny_model(data, "changed", init_from="parent")


def write_audio_dataset(directory):
    """Write six train and two validation clips. Clip i lasts 0.3 + 0.1 * i seconds."""
    rows = []
    for index in range(8):
        path = write_wav(directory / f"{index}.wav", create_tone(0.3 + 0.1 * index, 200 + 100 * index))
        row = {"id": f"r{index}", "labels": [0] if index % 2 else [], "audio": path}
        rows.append(("train" if index < 6 else "validation", row))
    write_dataset(directory / "data", Schema(["a"], [Modality("audio", "audio")]), rows)
    return directory / "data"


@pytest.mark.parametrize("tuned_layers", [0, 1, "all"])
def test_corrupt_media_stops_training_unless_skipped(tuned_layers, tmp_path, caplog):
    data = write_audio_dataset(tmp_path)
    (tmp_path / "2.wav").write_text("corrupt")
    settings = {"audio_encoder": get_tiny_encoder("whisper"), "max_steps": 2, "tuned_layers": tuned_layers}
    with pytest.raises(ValueError, match=r"Row r2: .*2\.wav"):
        train_tiny_model(data, tmp_path / "run", **settings)
    model = train_tiny_model(data, tmp_path / "run", skip_bad_media=True, **settings).model
    assert "1 train rows" in caplog.text
    assert (model.backbones[0].tuned is not None) == bool(tuned_layers)


@pytest.mark.parametrize(("strategy", "seconds"), [("network", 0.8), ("probe", 1.0)])
def test_longest_training_recording_is_recorded(tmp_path, strategy, seconds):
    settings = {"audio_encoder": get_tiny_encoder("whisper"), "max_steps": 1, "strategy": strategy}
    config = train_tiny_model(write_audio_dataset(tmp_path), tmp_path / "run", **settings).model.config
    assert config.max_recording_seconds == pytest.approx(seconds, abs=0.01)


@pytest.mark.parametrize(
    "texts",
    [
        ["Estoy muy enfadado, te odio", "Qué día tan bonito hace hoy"],
        ["मैं आज बहुत खुश हूँ", "मुझे डर लग रहा है"],
        ["我今天非常高兴", "这班车太慢了"],
        ["Der Bus war heute wieder zu spät", "Ich habe große Angst"],
    ],
)
def test_other_languages_are_detected(texts):
    assert model_setup.compute_non_english_fraction(ENGLISH_TEXTS + texts) >= model_setup.MIN_MULTILINGUAL_FRACTION


@pytest.mark.parametrize(
    ("texts", "is_multilingual"),
    [
        (ENGLISH_TEXTS, False),
        (["Estoy muy enfadado porque el autobús llegó tarde"], True),
        ([*ENGLISH_TEXTS, "The package was delivered this morning 🎉", "The package was delivered at night 💔"], True),
    ],
)
def test_default_text_encoder_can_represent_texts(tmp_path, texts, is_multilingual):
    rows = [{"text": f"{text} {index}", "labels": "ab"[index % 2]} for text in texts for index in range(8)]
    mmseq2set.prepare_table(pd.DataFrame(rows), tmp_path / "data")
    encoder = model_setup.select_text_encoder([mmseq2set.open_dataset(tmp_path / "data")])
    assert (encoder == model_setup.MULTILINGUAL_ENCODER) == is_multilingual


def test_unknown_characters_give_warning(text_encoder, tmp_path, caplog):
    rows = [{"text": f"{'! ' * index}🎉", "labels": "a"} for index in range(12)]
    mmseq2set.prepare_table({"train": pd.DataFrame(rows)}, tmp_path / "data")
    mmseq2set.train(tmp_path / "data", output_dir=tmp_path / "run", text_encoder=text_encoder)
    assert "cannot represent" in caplog.text
    assert "🎉" in caplog.text
