"""The choice between a linear probe and a network."""

import logging

import pytest
from tiny_data import train_tiny_model

import mmseq2set
from mmseq2set.training import strategy
from mmseq2set.training.arguments import TrainingConfig
from mmseq2set.training.model_setup import build_model_config


def select_strategy(data, source_count=1, **settings):
    args = TrainingConfig(**settings)
    data = mmseq2set.open_dataset(data)
    config = build_model_config(args, data.schema, [data])
    return strategy.select_strategy(args, dict.fromkeys(map(str, range(source_count)), data), config, None, [])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"calibrate": False},
        {"bf16": False},
        {"per_device_train_batch_size": 8},
        {"per_device_eval_batch_size": 8},
        {"gradient_accumulation_steps": 2},
        {"eval_steps": 5},
        {"metric_for_best_model": "macro_f1"},
        {"early_stopping_patience": 1},
        {"model": {"transcribe": True}},
        {"seed": 1},
    ],
)
def test_unrelated_setting_keeps_probe(feature_data, settings):
    assert select_strategy(feature_data, **settings) == ("probe", "84 train and validation rows are at most 500")


@pytest.mark.parametrize(
    ("settings", "name", "reason"),
    [
        ({"strategy": "network"}, "network", "strategy=network"),
        ({"decoder": "set"}, "network", "decoder=set"),
        ({"max_steps": 5}, "network", "max_steps"),
        ({"model": {"hidden_size": 8}}, "network", "model.hidden_size"),
        ({"source_count": 2}, "network", "several data sets"),
        ({"strategy": "probe", "max_steps": 5}, "probe", "strategy=probe"),
        ({"decoder": "probe", "learning_rate": 0.1}, "probe", "decoder=probe"),
    ],
)
def test_strategy_has_reason(feature_data, settings, name, reason):
    selected = select_strategy(feature_data, **settings)
    assert selected.name == name
    assert reason in selected.reason


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "probe", "decoder": "set"}, "does not support decoder=set"),
        ({"strategy": "probe", "source_count": 2}, "does not support several data sets"),
        ({"strategy": "network", "decoder": "probe"}, "mutually exclusive"),
    ],
)
def test_contradictory_strategy_is_rejected(feature_data, settings, message):
    with pytest.raises(ValueError, match=message):
        select_strategy(feature_data, **settings)


def test_probe_obeys_calibrate_and_logs_strategy(feature_data, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "mmseq2set"):
        config = mmseq2set.train(feature_data, output_dir=tmp_path, calibrate=False).model.config
    assert (config.run["strategy"], config.calibration) == ("probe", None)
    assert "Strategy: probe" in caplog.text
    assert "84 train and validation rows" in caplog.text


def test_probe_strategy_never_runs_loop(feature_data, tmp_path, caplog):
    config = train_tiny_model(feature_data, tmp_path, decoder="probe").model.config
    assert "cross_validation" in config.run
    assert "does not use learning_rate" in caplog.text
