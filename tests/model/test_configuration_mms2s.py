import json
from pathlib import Path

import pytest
from transformers import AutoConfig

import mmseq2set


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"preset": "large"}, "Unknown preset 'large'"),
        ({"decoder": "sets"}, "Unknown decoder 'sets'"),
        ({"hiden_size": 64}, "Unknown config field 'hiden_size'. Did you mean 'hidden_size'"),
        ({"hidden_size": "64"}, "hidden_size must be an integer"),
        ({"hidden_size": 30}, "multiple of num_attention_heads"),
        ({"dropout": 1.5}, "dropout must be a number from 0"),
        ({"modalities": {"text": 3}}, "modalities must be a list"),
        ({"modalities": [{"name": "text", "size": 0}]}, "size of the modality 'text'"),
        ({"modalities": [{"name": "text", "encoder": "bert"}]}, "must hold settings"),
        ({"modalities": [{"name": "text", "encoder": {"layer": 1}}]}, "Did you mean 'layers'"),
        ({"modalities": [{"name": "a", "size": 1}] * 2}, "'a' occurs twice in modalities"),
        ({"modalities": [{"name": "labels", "size": 1}]}, "cannot be named 'labels'"),
        ({"id2label": {0: "a", 2: "b"}}, "id2label must map"),
        ({"id2label": {0: "a"}, "label_groups": {"g": ["b"]}}, "Unknown label in label_groups: 'b'"),
        ({"id2label": {0: "a"}, "label_families": {"f": ["b"]}}, "Unknown label in label_families: 'b'"),
        ({"id2label": {0: "a"}, "label_families": {"f": ["a"], "g": ["a"]}}, "'a' occurs twice in label_families"),
        ({"format_version": 99}, "newer than this release"),
        ({"problem_type": "regression"}, "problem_type='regression' is not supported"),
        ({"problem_type": "single_label_classification"}, "requires one group of all labels"),
    ],
)
def test_invalid_field_is_rejected(fields, message):
    with pytest.raises(ValueError, match=message):
        mmseq2set.MMS2SConfig.from_preset(**fields)


def test_modalities_round_trip_and_the_version_is_recorded(tmp_path):
    AutoConfig.from_pretrained(mmseq2set.STARTER).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["modalities"] == json.loads(Path(mmseq2set.STARTER, "config.json").read_text())["modalities"]
    assert saved["mmseq2set_version"] == mmseq2set.__version__


def test_label_families_are_saved_and_keep_the_remaining_labels(tmp_path):
    families = {"emotion": ["joy", "fear"], "intention": ["ask"]}
    mmseq2set.MMS2SConfig(id2label={0: "joy", 1: "fear", 2: "ask"}, label_families=families).save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).label_families == families
    assert AutoConfig.from_pretrained(tmp_path, id2label={0: "pride", 1: "Joy"}).label_families == {"emotion": ["Joy"]}


def test_decision_arguments_are_mutually_exclusive():
    with pytest.raises(ValueError, match=r"mutually exclusive; got recall=0.9 and threshold=0.2"):
        mmseq2set.MMS2SConfig().get_decision_rule(recall=0.9, threshold=0.2)
