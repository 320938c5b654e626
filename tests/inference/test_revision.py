import csv

import numpy as np
import pytest
from tiny import create_tiny_model, save_tiny_bert
from transformers import pipeline

from mmseq2set.inference.formatting import format_prediction
from mmseq2set.inference.jobs import run_prediction_job
from mmseq2set.inference.pipeline import LabelSetPipeline
from mmseq2set.model.pipeline_mms2s import StandalonePipeline

FAMILIES = {"emotion": ["l0", "l1", "l2"], "intention": ["l3", "l4", "l5"]}
SENTENCES = ["we won the game today!", "so very wow!", "we lost!"]
LONG_TEXT = " ".join(SENTENCES * 5)


@pytest.fixture(scope="module", name="classify")
def create_pipeline(tmp_path_factory):
    modality = {"name": "text", "kind": "text", "encoder": {"model": save_tiny_bert(tmp_path_factory.mktemp("bert"))}}
    fields = {"label_families": FAMILIES, "label_groups": {"act": ["l4", "l5"]}, "split_sentences": True}
    model = create_tiny_model("union", labels=6, modalities=[modality], decision="threshold", threshold=0.25, **fields)
    return pipeline("label-set-prediction", model=model, device="cpu")


def test_families_partition_labels(classify):
    prediction, empty_prediction = classify(["we won", ""])
    assert prediction["families"] == {
        family: [label for label in labels if label in prediction["labels"]] for family, labels in FAMILIES.items()
    }
    assert all(prediction["families"].values())
    assert " | " in format_prediction(prediction, detailed=False)
    assert empty_prediction["families"] == {"emotion": [], "intention": []}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("text", ["we won", LONG_TEXT])
def test_family_option_marginalizes_other_labels(classify, family, text):
    full = classify(text, top_k=64)
    selected = classify(text, family=family, explain=text != LONG_TEXT)
    assert selected["families"] == {family: selected["labels"]} == {family: full["families"][family]}
    assert selected["probabilities"] == pytest.approx(
        {label: full["probabilities"][label] for label in FAMILIES[family]}
    )
    assert set(selected.get("explanations", {})) <= set(FAMILIES[family])
    assert all(list(sentence["probabilities"]) == FAMILIES[family] for sentence in selected.get("sentences", []))
    if text != LONG_TEXT:
        for label_set in selected["top_sets"]:
            expected = sum(
                other["probability"]
                for other in full["top_sets"]
                if set(other["labels"]) & set(FAMILIES[family]) == set(label_set["labels"])
            )
            assert label_set["probability"] == pytest.approx(expected, abs=1e-5)


def test_unknown_family_is_rejected(classify):
    with pytest.raises(ValueError, match="emotion"):
        classify("we won", family="emotions")


def test_long_text_has_sentences(classify):
    short_prediction, prediction = classify(["we won! so wow!", LONG_TEXT])
    assert "sentences" not in short_prediction
    assert [LONG_TEXT[sentence["start"] : sentence["end"]] for sentence in prediction["sentences"]] == SENTENCES * 5
    assert prediction["probabilities"]["l4"] + prediction["probabilities"]["l5"] == pytest.approx(1, abs=1e-5)
    assert prediction["probabilities"] == pytest.approx(classify(LONG_TEXT)["probabilities"], abs=1e-5)


def test_word_changes_of_long_text_match_predictions(classify):
    prediction = classify(LONG_TEXT, explain=True)
    label, explanation = next(iter(prediction["explanations"].items()))
    word = explanation["words"][3]
    ablated = classify(LONG_TEXT[: word["start"]] + LONG_TEXT[word["end"] :])
    expected = ablated["probabilities"][label] - prediction["probabilities"][label]
    assert word["change"] == pytest.approx(expected, abs=1e-5)


def test_table_has_column_for_each_family(classify, tmp_path):
    (tmp_path / "in.csv").write_text("text,emotion\nwe won,mine\n")
    run_prediction_job(classify, tmp_path / "in.csv", tmp_path / "out.csv", overwrite=False)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        (record,) = csv.DictReader(file)
    assert list(record)[:7] == ["id", "text", "emotion", "labels", "emotion_labels", "intention_labels", "confidence"]
    assert all(label in record["intention_labels"] for label in classify("we won")["families"]["intention"])


def test_recall_threshold_of_long_text_depends_on_its_modalities(text_encoder):
    modalities = [{"name": "text", "kind": "text", "encoder": {"model": text_encoder}}, {"name": "pose", "size": 2}]
    model = create_tiny_model("union", modalities=modalities, split_sentences=True)
    model.config.recall_thresholds = [0.5] * 99
    model.config.recall_thresholds_by_modalities = {"text": [1.0] * 99, "text+pose": [0.0] * 99}
    rows = [{"text": LONG_TEXT}, {"text": LONG_TEXT, "pose": np.ones((1, 2))}]
    for pipeline_class in (LabelSetPipeline, StandalonePipeline):
        classify = pipeline_class(model, device="cpu")
        assert [len(prediction["labels"]) for prediction in classify(rows, recall=0.9)] == [0, 4]
