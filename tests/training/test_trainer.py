"""Whole runs of the network strategy: the loop, its step, and the accelerator's settings."""

import threading

import numpy as np
import pytest
import torch
from datasets import Array2D, ClassLabel, Dataset, DatasetDict, Features, List, Value, load_dataset
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import create_tiny_model
from tiny_data import QUICK, train_tiny_model, write_features, write_texts
from transformers import AutoProcessor, EarlyStoppingCallback, TrainerCallback

import mmseq2set
from mmseq2set.features.dataset import EncodedDataset
from mmseq2set.features.extraction import encode_split
from mmseq2set.features.runner import predict_dataset
from mmseq2set.model.configuration_mms2s import DECODERS
from mmseq2set.model.text_encoder import TextEncoder
from mmseq2set.training import accelerator
from mmseq2set.training.arguments import TrainingConfig
from mmseq2set.training.step import StepRunner, StepSampler, drop_modalities

NO_DROPOUT = {"model": {"dropout": 0.0, "input_dropout": 0.0}, "max_steps": 3, "adam_epsilon": 1e-3}


@pytest.mark.parametrize("decoder", DECODERS)
def test_decoder_learns_labels_and_prior(feature_data, tmp_path, decoder):
    result = train_tiny_model(
        feature_data, tmp_path, decoder=decoder, max_steps=80, eval_steps=20, model={"beam_size": 16}
    )
    run = result.model.config.run
    assert result.scores["micro_f1"] > 0.9
    assert result.scores["brier_loss"] == pytest.approx(min(entry["brier_loss"] for entry in run["history"]))
    assert mmseq2set.evaluate(tmp_path, feature_data, "dev")["micro_f1"] == pytest.approx(result.scores["micro_f1"])
    assert (run["version"], run["strategy"]) == (mmseq2set.__version__, "network")
    assert not (tmp_path / "training_state.pt").exists()

    label_rates = encode_split(mmseq2set.open_dataset(feature_data), "train", result.model.config).labels.mean(0)
    output = result.model.generate_set(x=torch.zeros(1, 1, 3), x_mask=torch.zeros(1, 1))
    assert output.no_input.all()
    np.testing.assert_allclose(output.probabilities[0], label_rates, atol=0.03)


def test_feature_statistics_use_train_split_and_ignore_constant_features(tmp_path):
    def shift_features(split, row):
        row["x"] = row["x"] * [1, 0, 1] + [1e4, 0.1, 0] + (0 if split == "train" else 50)
        return row

    data = write_features(tmp_path / "data", change=shift_features)
    model = train_tiny_model(data, tmp_path / "run").model
    features = np.concatenate(load_dataset(data)["train"][:]["x"])
    np.testing.assert_allclose(model.backbones[0].mean, features.mean(0), rtol=1e-6)
    np.testing.assert_allclose(model.backbones[0].scale[::2], 1 / features.std(0)[::2], rtol=1e-4)
    expected, actual = model.generate_set(x=torch.tensor([[1e4, 0.1, 1], [1e4, 999, 1]])).probabilities
    torch.testing.assert_close(actual, expected)


def test_early_stopping(feature_data, tmp_path):
    result = train_tiny_model(feature_data, tmp_path, learning_rate=0, max_steps=100, early_stopping_patience=2)
    assert [entry["step"] for entry in result.model.config.run["history"]] == [4, 8, 12]


def test_gradient_accumulation_equals_large_batch(feature_data, tmp_path, monkeypatch):
    train_tiny_model(feature_data, tmp_path / "large", per_device_train_batch_size=12, **NO_DROPOUT)
    small_batches = NO_DROPOUT | {"per_device_train_batch_size": 4}
    train_tiny_model(feature_data, tmp_path / "setting", gradient_accumulation_steps=3, **small_batches)
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "3")
    result = train_tiny_model(feature_data, tmp_path / "launcher", **small_batches)
    assert result.model.config.run["settings"]["gradient_accumulation_steps"] == 3
    expected = load_file(tmp_path / "large/model.safetensors")
    for name in ("setting", "launcher"):
        torch.testing.assert_close(load_file(tmp_path / name / "model.safetensors"), expected)


@pytest.mark.parametrize("metric", ["brier_loss", "macro_f1"])
def test_best_step_is_saved_when_later_steps_are_worse(feature_data, tmp_path, metric):
    class CorruptWeights(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 22:
                model.head.marginal.weight.data *= -9

    settings = {"max_steps": 24, "averaging_epochs": 0, "early_stopping_patience": 0, "metric_for_best_model": metric}
    result = train_tiny_model(feature_data, tmp_path, callbacks=[CorruptWeights], **settings)
    run = result.model.config.run
    select_best = min if metric.endswith("loss") else max
    best_entry = select_best(run["history"], key=lambda entry: entry[metric])
    assert run["best_step"] == best_entry["step"] < 24
    report = mmseq2set.evaluate(tmp_path, feature_data, "dev", brief=True)
    assert report["macro_f1"] == pytest.approx(best_entry["macro_f1"])


@pytest.mark.parametrize(("bf16", "dtype"), [(True, torch.bfloat16), (None, torch.float32)])
def test_bf16_setting_selects_dtype(feature_data, tmp_path, bf16, dtype):
    dtypes = set()

    class RecordDtype(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            model.backbones[0].project.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))

    history = train_tiny_model(feature_data, tmp_path, bf16=bf16, callbacks=[RecordDtype]).model.config.run["history"]
    assert dtypes == {dtype}
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize(
    ("environment", "settings", "use_cpu", "precision"),
    [
        ({}, {}, False, "bf16"),
        ({"ACCELERATE_MIXED_PRECISION": "no"}, {}, False, "no"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, {}, False, "fp16"),
        ({"ACCELERATE_MIXED_PRECISION": "no"}, {"bf16": True}, False, "bf16"),
        ({"ACCELERATE_USE_CPU": "true"}, {}, True, "no"),
    ],
)
def test_launcher_settings_apply_on_gpu_machine(monkeypatch, environment, settings, use_cpu, precision):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for name in ("torch.accelerator.is_available", "torch.cuda.is_available", "torch.cuda.is_bf16_supported"):
        monkeypatch.setattr(name, lambda **_: True)
    monkeypatch.setattr(accelerator, "Accelerator", dict)
    options = accelerator.create_accelerator(TrainingConfig(**settings), mmseq2set.MMS2SConfig())
    assert (options["cpu"], options["mixed_precision"]) == (use_cpu, precision)


@pytest.mark.parametrize(
    ("flags", "precision"), [("", "bf16"), ("--mixed_precision no", "no"), ("--mixed-precision=no", "no")]
)
def test_launcher_without_a_precision_keeps_the_default(monkeypatch, tmp_path, flags, precision):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr("accelerate.commands.config.default_config_file", tmp_path / "missing.yaml")
    monkeypatch.setattr("psutil.Process.cmdline", lambda _: f"python bin/accelerate launch {flags} train.py".split())
    monkeypatch.setattr(accelerator, "supports_bfloat16", lambda _: True)
    config = mmseq2set.MMS2SConfig(hidden_size=512)
    assert accelerator._select_mixed_precision(TrainingConfig(), config, use_cpu=True) == precision


@pytest.mark.parametrize("engine", ["FSDP", "DEEPSPEED"])
def test_unsupported_engine_is_rejected_before_writing(feature_data, tmp_path, monkeypatch, engine):
    monkeypatch.setenv(f"ACCELERATE_USE_{engine}", "true")
    with pytest.raises(ValueError, match="not supported"):
        train_tiny_model(feature_data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_saved_weights_are_moving_average(feature_data, tmp_path):
    step_weights = []

    class RecordWeights(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            step_weights.append(model.head.out.weight.detach().clone())

    actual = train_tiny_model(feature_data, tmp_path, max_steps=4, callbacks=[RecordWeights]).model.head.out.weight
    expected = step_weights[0]
    for step, weight in enumerate(step_weights):
        expected = expected + (weight - expected) / (1 + step / 3)
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(actual, step_weights[-1])


def test_step_dropout_applies_only_in_training(feature_data, tmp_path):
    model = train_tiny_model(feature_data, tmp_path, step_dropout=0.4, max_steps=1).model
    inputs = {"x": torch.randn(200, 20, 3), "rare": torch.randn(200, 1, 2)}
    for is_training, expected_fraction in [(True, 0.6), (False, 1)]:
        (_, sequence_mask), (_, vector_mask) = model.train(is_training).encode(**inputs).states.values()
        assert sequence_mask.sum() / 4000 == pytest.approx(expected_fraction, abs=0.03)
        assert vector_mask.all()


def test_tensorboard_logs_are_in_output_directory(feature_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = train_tiny_model(feature_data, "run", report_to="tensorboard").model.config.run["history"]
    events = EventAccumulator("run/logs/mmseq2set").Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [10]
    logged_scores = [event.value for event in events.Scalars("validation/micro_f1")]
    assert logged_scores == pytest.approx([entry["micro_f1"] for entry in history])
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_custom_model_loss_and_callbacks(feature_data, tmp_path):
    model = create_tiny_model("sigmoid", 3, modalities=[{"name": "x", "size": 3}], sharpen=1)
    model.config.id2label = dict(enumerate("abc"))
    initial_weight = model.head.out.weight.clone()
    events = []

    class StopAfterTwoValidations(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            events.append((state.global_step, "eval_micro_f1" in metrics))
            control.should_training_stop = len(events) == 2

    def compute_all_positive_loss(output, labels):
        return torch.nn.functional.binary_cross_entropy_with_logits(output.logits, torch.ones_like(labels))

    settings = QUICK | {"model": model, "max_steps": 100, "eval_steps": 10, "output_dir": tmp_path, "calibrate": False}
    callbacks = [StopAfterTwoValidations()]
    trained_model = mmseq2set.train(feature_data, loss=compute_all_positive_loss, callbacks=callbacks, **settings).model
    assert events == [(10, True), (20, True)]
    assert (trained_model(x=torch.randn(9, 3)).probabilities > 0.7).all()
    assert trained_model.backbones[0].mean.any()
    assert model.head.out.weight.equal(initial_weight)


def test_ineffective_arguments_are_rejected(feature_data):
    with pytest.raises(ValueError, match="tuned_layers says how to build a model"):
        mmseq2set.train(feature_data, model=create_tiny_model(), tuned_layers=2)
    with pytest.raises(ValueError, match="Set early_stopping_patience"):
        mmseq2set.train(feature_data, callbacks=[EarlyStoppingCallback()])


def create_runner(data):
    model = create_tiny_model(labels=3, modalities=[{"name": "x", "size": 3}, {"name": "rare", "size": 2}])
    model.config.id2label = dict(enumerate("abc"))
    dataset = encode_split(mmseq2set.open_dataset(data), "train", model.config)
    args = TrainingConfig(use_cpu=True, per_device_train_batch_size=8, gradient_accumulation_steps=2)
    return StepRunner(model, dataset, args, accelerator.create_accelerator(args, model.config))


def test_prefetch_collates_in_background_thread_and_keeps_result(feature_data, monkeypatch):
    runner = create_runner(feature_data)
    expected_losses = [runner.run_step(step) for step in (0, 1, 2, 5)]
    threads = []
    collate = EncodedDataset.collate

    def record_thread(*args):
        threads.append(threading.current_thread())
        return collate(*args)

    runner = create_runner(feature_data)
    runner.prefetch = True
    monkeypatch.setattr(EncodedDataset, "collate", record_thread)
    assert [runner.run_step(step) for step in (0, 1, 2, 5)] == expected_losses
    assert threads.count(threading.main_thread()) == 2 * 2  # Only steps 0 and 5 were not prefetched.


@pytest.mark.parametrize("row_count", [1, 7, 64, 100])
def test_epoch_samples_each_row_once(row_count):
    sampler = StepSampler(np.ones((row_count, 1), bool), 4, 2, 3, 0.0, seed=0)
    batches = [
        batch
        for step in range(sampler.steps_per_epoch)
        for process_index in range(3)
        for batch in sampler.sample_batches(step, process_index)
    ]
    assert sorted(index for batch in batches if batch.loss_weight for index in batch.row_indices) == [*range(row_count)]
    assert sum(batch.loss_weight for batch in batches) == pytest.approx(sampler.steps_per_epoch)
    assert all(1 <= len(batch.row_indices) <= 4 for batch in batches)


@pytest.mark.parametrize("rate", [0.3, 1])
def test_modality_dropout_keeps_one_modality(rate):
    rng = np.random.default_rng(0)
    is_present = rng.random((2000, 3)) < 0.6
    is_dropped = drop_modalities(is_present, rate, rng)
    assert ((is_present & ~is_dropped).any(1) == is_present.any(1)).all()
    assert not drop_modalities(is_present[:, :2], rate, rng, context_indices=(1,))[:, 0].any()
    assert is_dropped[is_present.all(1)].mean() == pytest.approx(rate - rate**3 / 3, abs=0.04)


def test_labels_are_matched_by_name(feature_data, tmp_path):
    train_tiny_model(feature_data, tmp_path / "run")
    reordered_data = write_features(tmp_path / "reordered", labels=("c", "a", "b"))
    expected = mmseq2set.evaluate(tmp_path / "run", feature_data, brief=True)["macro_f1"]
    assert mmseq2set.evaluate(tmp_path / "run", reordered_data, brief=True)["macro_f1"] == expected


def test_dataset_dict_with_any_array_type_trains(tmp_path):
    rng = np.random.default_rng(0)
    features = {
        "grid": Array2D((None, 2), "float32"),
        "ragged": List(List(Value("float64"))),
        "vector": List(Value("float32")),
        "labels": List(ClassLabel(names=["a"])),
    }
    columns = {
        name: [rng.normal(size=(index % 3 + 1, 2)).tolist() for index in range(20)] for name in ("grid", "ragged")
    }
    columns |= {"vector": [None, [1.0, 2.0]] * 10, "labels": [[0], []] * 10}
    rows = Dataset.from_dict(columns, Features(features)).shuffle(seed=0)
    model = train_tiny_model(DatasetDict(train=rows), tmp_path).model
    row_counts = model.config.run["rows"]
    assert row_counts["train"] + row_counts["validation"] == 20
    assert 0 < row_counts["validation"] < 6
    inputs = encode_split(mmseq2set.open_dataset(DatasetDict(test=rows)), "test", model.config).collate(np.arange(20))
    for name in ("grid", "ragged", "vector"):
        for values, mask, expected in zip(inputs[name], inputs[f"{name}_mask"], rows[name], strict=True):
            np.testing.assert_allclose(values[mask], np.reshape(expected or [], (-1, 2)), rtol=1e-6)


def test_cached_text_features_match_processor(text_encoder, tmp_path, monkeypatch):
    data = write_texts(tmp_path / "data", seed=5)
    model = train_tiny_model(data, tmp_path / "run", text_encoder=text_encoder).model
    rows = load_dataset(data)["validation"][:]
    inputs = AutoProcessor.from_pretrained(tmp_path / "run")(text=rows["text"], context=rows["context"])
    expected = model.generate_set(**inputs).probabilities
    monkeypatch.setattr(TextEncoder, "preprocess", lambda *_: pytest.fail("The texts were encoded again."))
    dataset = encode_split(mmseq2set.open_dataset(data), "validation", model.config)
    np.testing.assert_allclose(predict_dataset(model, dataset).probabilities, expected, atol=1e-3)
