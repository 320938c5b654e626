"""Training settings, recipes and flags."""

import json
from dataclasses import fields, replace

import pytest
from tiny_data import train_tiny_model

from mmseq2set.cli import main
from mmseq2set.data.schema import Modality, Schema
from mmseq2set.model.configuration_mms2s import EncoderConfig
from mmseq2set.training.arguments import RECIPE_DIRECTORY, TrainingConfig
from mmseq2set.training.model_setup import build_model_config


def test_flags_override_recipe(feature_data, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("learning_rate: 1e-2\nmax_steps: 9\nmodel: {hidden_size: '16', dropout: 0.3}\n")
    flags = f"--recipe {recipe} --max_steps 2 --model dropout=0 --modalities x --output_dir {tmp_path / 'run'}"
    main(["train", "--dataset", feature_data, *flags.split()])
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    assert (config["hidden_size"], config["dropout"], len(config["modalities"])) == (16, 0, 1)
    assert (config["run"]["settings"]["learning_rate"], config["run"]["best_step"]) == (0.01, 2)
    assert str(tmp_path) not in json.dumps(config)


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.yaml")))
def test_built_in_recipe_is_valid(recipe):
    args = TrainingConfig.from_recipe(recipe)
    assert (args == TrainingConfig()) == (recipe == "default")
    schema = Schema(["a", "b"], [Modality("x", "features", 3)])
    feature_args = replace(args, text_encoder=None, audio_encoder=None, tuned_layers=0, lora_rank=0)
    config = build_model_config(feature_args, schema, [])
    assert {name: getattr(config, name) for name in args.model} == args.model
    for settings in args.encoders.values():
        assert settings.keys() <= {field.name for field in fields(EncoderConfig)}
    assert args.modality_dropout == 0 or not recipe.startswith(("paper", "mine"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"max_steps": "many"}, "max_steps must be an integer, not 'many'"),
        ({"learning_rate": "fast"}, "learning_rate must be a number, not 'fast'"),
        ({"tuned_layers": "some"}, "tuned_layers must be an integer or 'all'"),
        ({"modality_dropout": 2}, "modality_dropout must be from 0 to 1"),
        ({"strategy": "best"}, "strategy must be one of auto, probe, network"),
        ({"modalities": "x,y"}, "Unknown modality 'y'"),
        ({"model": {"depth": 2}}, "Unknown config field 'depth'"),
        ({"text_encoder": "some/bert"}, "none of the modalities holds raw text"),
        ({"recipe": "papr"}, "There is no recipe papr"),
    ],
)
def test_invalid_setting_is_named(feature_data, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        train_tiny_model(feature_data, tmp_path, **settings)


@pytest.mark.parametrize("name", [field.name for field in fields(TrainingConfig)])
def test_type_error_describes_expected_type(name):
    with pytest.raises(ValueError, match=f"{name} must be (a|true or false|NAME=VALUE)"):
        TrainingConfig(**{name: object()})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: {hidden_size: 64}\nmax_steps: 1\nmodel: {dropout: 0.3}\n", "'model' is repeated, on lines 1 and 3"),
        ("encoders:\n  text:\n    layers: [1]\n    layers: [2]\n", "'layers' is repeated, on lines 3 and 4"),
        ('{"seed": 1, "seed": 2}', "'seed' is repeated"),
    ],
)
def test_repeated_recipe_key_is_rejected(tmp_path, content, message):
    (tmp_path / "recipe.yaml").write_text(content)
    with pytest.raises(ValueError, match=message):
        TrainingConfig.from_recipe(tmp_path / "recipe.yaml")


def test_recipe_may_override_merged_key(tmp_path):
    (tmp_path / "recipe.yaml").write_text("encoders:\n  text: &base {layers: [1]}\n  audio: {<<: *base, layers: [2]}\n")
    assert TrainingConfig.from_recipe(tmp_path / "recipe.yaml").encoders["audio"] == {"layers": [2]}


def test_conflicting_nested_flags_are_rejected():
    with pytest.raises(SystemExit, match="--model gives one setting two values"):
        main(["train", "--model", "dropout=0.1", "--model", "dropout=0.2"])
