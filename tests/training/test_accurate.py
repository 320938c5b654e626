"""The recipe `accurate`, and recipes that extend another."""

from unittest import mock

import pandas as pd
import pytest
import torch
from tiny_data import write_texts
from transformers import TrainerCallback

import mmseq2set
from mmseq2set.training import loop, model_setup
from mmseq2set.training.arguments import read_recipe
from mmseq2set.training.checkpointing import OutputDirectory


@pytest.mark.parametrize("recipe", ["meld", "mosei_transcripts", "brighter", "mintrec2"])
def test_benchmark_recipe_differs_from_accurate_only_in_encoder_metric_and_length(recipe):
    accurate = read_recipe("accurate")
    differences = {name for name, value in read_recipe(recipe).items() if accurate.get(name) != value}
    assert "text_encoder" in differences <= {"text_encoder", "decision_metric", "num_train_epochs"}
    assert accurate.keys() <= read_recipe(recipe).keys()


def test_unknown_base_recipe_is_rejected(tmp_path):
    (tmp_path / "recipe.yaml").write_text("extends: acurate")
    with pytest.raises(ValueError, match=r"extends acurate\. Name one of: ac, accurate"):
        read_recipe(tmp_path / "recipe.yaml")


@pytest.mark.parametrize(
    ("text", "gibibytes", "expected"),
    [
        ("The bus was late again", 32, "FacebookAI/roberta-large"),
        ("The bus was late again", 8, "FacebookAI/roberta-base"),
        ("Estoy muy enfadado porque el autobús llegó tarde", 32, "FacebookAI/xlm-roberta-large"),
    ],
)
def test_encoder_suits_the_language_and_the_memory(text, gibibytes, expected, tmp_path):
    mmseq2set.prepare_table(pd.DataFrame({"text": f"{text} {i}", "labels": "a"} for i in range(12)), tmp_path / "data")
    with mock.patch("psutil.virtual_memory", lambda: mock.Mock(total=gibibytes << 30)):
        size = model_setup.limit_encoder_size(mmseq2set.TrainingConfig.from_recipe("accurate"))
    assert model_setup.select_text_encoder([mmseq2set.open_dataset(tmp_path / "data")], size) == expected


def test_time_is_stated_first_and_its_estimate_changes_no_weight(text_encoder, tmp_path, caplog, monkeypatch):
    data = write_texts(tmp_path / "data")
    settings = {"text_encoder": text_encoder, "max_steps": 4, "eval_steps": 2, "modalities": ["text"]}
    with caplog.at_level("INFO", "mmseq2set"):
        result = mmseq2set.train(data, "accurate", output_dir=tmp_path / "first", **settings)
    assert 0 < caplog.text.index("Expected time: about") < caplog.text.index("Epoch")
    assert all("calibrated_brier_loss" in scores for scores in result.model.config.run["history"])

    # A large model saves no state in its first minutes, and still keeps its best checkpoint.
    monkeypatch.setattr(loop, "LARGE_MODEL_WEIGHTS", 0)
    with mock.patch.object(OutputDirectory, "save_state") as save_state:
        other = mmseq2set.train(data, "accurate", output_dir=tmp_path / "second", estimate_time=False, **settings)
    save_state.assert_not_called()
    torch.testing.assert_close(other.model.state_dict(), result.model.state_dict(), atol=0, rtol=0)


def test_batches_that_exceed_the_memory_use_gradient_checkpointing(text_encoder, tmp_path):
    class RecordCheckpointing(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            is_checkpointing.append(model.get_tuned_model("text").encoder.layer[0].gradient_checkpointing)

    is_checkpointing = []
    settings = {"text_encoder": text_encoder, "max_steps": 1, "estimate_time": False, "overwrite_output_dir": True}
    data = write_texts(tmp_path / "data")
    for memory in (1 << 30, 1 << 20):
        with mock.patch("mmseq2set.training.gradient_checkpointing.get_device_memory", return_value=memory):
            mmseq2set.train(data, "accurate", output_dir=tmp_path / "run", callbacks=[RecordCheckpointing], **settings)
    assert is_checkpointing == [False, True]


def test_features_alone_get_the_default_settings(feature_data, tmp_path):
    result = mmseq2set.train(feature_data, "accurate", output_dir=tmp_path / "run", max_steps=1)
    assert result.model.config.run["settings"]["lr_scheduler_type"] == mmseq2set.TrainingConfig().lr_scheduler_type
