"""Interrupted runs, failed writes and existing output directories. tests/kills.py adds real SIGKILLs."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from kills import run_kill_trials
from safetensors.torch import load_file
from tiny_data import train_tiny_model, write_features, write_texts

import mmseq2set
from mmseq2set.checkpoints import load_model
from mmseq2set.training.step import StepRunner

FIXTURES = Path(__file__).parents[1] / "fixtures"
LONG_RUN = {"max_steps": 30, "early_stopping_patience": 0}


@pytest.fixture(scope="module")
def expected_weights(feature_data, tmp_path_factory):
    """The weights of a run without interruption."""
    return read_weights(train_tiny_model(feature_data, tmp_path_factory.mktemp("run"), **LONG_RUN).output_dir)


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


def call_before_step(monkeypatch, target_step, function):
    run_step = StepRunner.run_step

    def run_patched_step(runner, step):
        if step == target_step:
            function(runner)
        return run_step(runner, step)

    monkeypatch.setattr(StepRunner, "run_step", run_patched_step)


def interrupt_run(data, directory, signal_number=signal.SIGINT, step=8, **settings):
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(KeyboardInterrupt):
        call_before_step(monkeypatch, step, lambda _: signal.raise_signal(signal_number))
        train_tiny_model(data, directory, **LONG_RUN, **settings)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_resume_after_signal_is_deterministic(feature_data, expected_weights, tmp_path, signal_number, caplog):
    interrupt_run(feature_data, tmp_path, signal_number)
    with caplog.at_level("INFO", "mmseq2set"):
        mmseq2set.train(resume_from_checkpoint=tmp_path)
    assert "Resuming at step 9" in caplog.text
    assert read_weights(tmp_path) == expected_weights
    mmseq2set.train(resume_from_checkpoint=tmp_path)
    assert read_weights(tmp_path) == expected_weights


@pytest.mark.parametrize("tuned_layers", [1, "all"])
def test_resume_of_fine_tuning_is_deterministic(text_encoder, tmp_path, tuned_layers):
    data = write_texts(tmp_path / "data")
    settings = {"text_encoder": text_encoder, "tuned_layers": tuned_layers, "eval_steps": 30}
    train_tiny_model(data, tmp_path / "expected", **LONG_RUN, **settings)
    interrupt_run(data, tmp_path / "actual", **settings)
    mmseq2set.train(resume_from_checkpoint=tmp_path / "actual")
    assert read_weights(tmp_path / "actual") == read_weights(tmp_path / "expected")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_resume_after_sigkill_is_deterministic():
    assert run_kill_trials(kill_count=4) >= 4


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize("repeat_arguments", [True, False])
def test_resume_after_overwrite_continues_new_run(
    feature_data, expected_weights, tmp_path, has_state, repeat_arguments
):
    train_tiny_model(feature_data, tmp_path, seed=1, max_steps=1)
    interrupt_run(feature_data, tmp_path, step=1, overwrite_output_dir=True)
    if not has_state:  # As after SIGKILL.
        (tmp_path / "training_state.pt").unlink()
    if repeat_arguments:
        train_tiny_model(feature_data, tmp_path, resume_from_checkpoint=tmp_path, **LONG_RUN)
    else:
        mmseq2set.train(resume_from_checkpoint=tmp_path)
    assert read_weights(tmp_path) == expected_weights


@pytest.mark.parametrize("name", ["features", "tuned"])
def test_run_of_version_0_1_resumes(name, tmp_path, monkeypatch, caplog):
    """Version 0.1.0 wrote the fixture: a run interrupted at step 6 of 12, and the weights of the complete run."""
    shutil.copytree(FIXTURES / "interrupted-runs-0.1" / name, tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/text/bert", tmp_path / "bert")
    config_path = tmp_path / "bert/config.json"
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | no_dropout))
    monkeypatch.chdir(tmp_path)
    if name == "features":
        with pytest.raises(ValueError, match="other data"):
            mmseq2set.train(write_features("other", seed=1), resume_from_checkpoint="run")
    with caplog.at_level("INFO", "mmseq2set"):
        mmseq2set.train(resume_from_checkpoint="run")
    assert "Resuming at step 6" in caplog.text
    torch.testing.assert_close(load_file("run/model.safetensors"), load_file("expected.safetensors"), atol=2e-3, rtol=0)


def test_resume_accepts_features_that_differ_by_rounding(text_encoder, tmp_path, monkeypatch):
    data = write_texts(tmp_path / "data")
    interrupt_run(data, tmp_path / "run", text_encoder=text_encoder)
    monkeypatch.setenv("MMSEQ2SET_CACHE", str(tmp_path / "new-cache"))
    perturbed_modules = []

    def perturb_output(module, inputs, output):
        if isinstance(module, torch.nn.Embedding):
            perturbed_modules.append(module)
            return output + 1e-3 * torch.arange(output.shape[-1]).sin()

    with torch.nn.modules.module.register_module_forward_hook(perturb_output):
        assert mmseq2set.train(resume_from_checkpoint=tmp_path / "run").model.config.run["finished"]
    assert perturbed_modules


def test_full_disk_keeps_last_checkpoint(feature_data, expected_weights, tmp_path):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match=r"No space left.*checkpoint is kept"):
        call_before_step(patch, 9, lambda _: patch.setattr(os, "fsync", raise_no_space))
        train_tiny_model(feature_data, tmp_path, **LONG_RUN)
    assert load_model(tmp_path).config.run["best_step"] == 8
    train_tiny_model(feature_data, tmp_path, resume_from_checkpoint=tmp_path, **LONG_RUN)
    assert read_weights(tmp_path) == expected_weights


def test_non_finite_loss_keeps_last_checkpoint(feature_data, tmp_path, monkeypatch):
    call_before_step(monkeypatch, 9, lambda runner: runner.model.head.out.weight.data.fill_(torch.nan))
    with pytest.raises(ValueError, match="not finite by step 10"):
        train_tiny_model(feature_data, tmp_path, **LONG_RUN)
    assert all(parameter.isfinite().all() for parameter in load_model(tmp_path).parameters())


def test_resume_with_other_settings_or_data_is_rejected(feature_data, tmp_path):
    interrupt_run(feature_data, tmp_path / "run")
    settings = {"output_dir": None, "resume_from_checkpoint": tmp_path / "run", **LONG_RUN}
    with pytest.raises(ValueError, match="used seed=42, not 1"):
        train_tiny_model(feature_data, seed=1, **settings)
    shifted_data = write_features(tmp_path / "other", change=lambda _, row: row | {"x": row["x"] + 1})
    with pytest.raises(ValueError, match="other data"):
        train_tiny_model(shifted_data, **settings)
    with pytest.raises(ValueError, match="`resume_from_checkpoint"):
        train_tiny_model(feature_data, tmp_path / "run", **LONG_RUN)


def test_resume_without_state_starts_from_beginning(feature_data, expected_weights, tmp_path, caplog):
    with caplog.at_level("INFO", "mmseq2set"):
        train_tiny_model(feature_data, tmp_path, resume_from_checkpoint=tmp_path, **LONG_RUN)
    assert "starts from the beginning" in caplog.text
    assert read_weights(tmp_path) == expected_weights


def test_finished_run_is_replaced_only_with_overwrite(feature_data, tmp_path):
    first_weights = read_weights(train_tiny_model(feature_data, tmp_path).output_dir)
    with pytest.raises(ValueError, match="holds an earlier run"):
        train_tiny_model(feature_data, tmp_path, seed=1)
    train_tiny_model(feature_data, tmp_path, resume_from_checkpoint=tmp_path)
    assert read_weights(tmp_path) == first_weights
    train_tiny_model(feature_data, tmp_path, seed=1, overwrite_output_dir=True)
    assert read_weights(tmp_path) != first_weights


def test_overwrite_removes_previous_code_files_only(feature_data, tmp_path):
    train_tiny_model(feature_data, tmp_path, max_steps=1)
    with (tmp_path / "modeling_mms2s.py").open("a") as file:
        file.write("\nfrom .obsolete import name\n")
    (tmp_path / "obsolete.py").write_text("name = 1\n")
    (tmp_path / "script.py").write_text("user code")
    train_tiny_model(feature_data, tmp_path, max_steps=1, overwrite_output_dir=True)
    assert not (tmp_path / "obsolete.py").exists()
    assert (tmp_path / "script.py").exists()


@pytest.mark.parametrize("name", ["README.md", "head.py", "training_arguments.yaml", "out_of_fold.json"])
def test_user_file_is_never_replaced(feature_data, tmp_path, name):
    (tmp_path / name).write_text("seed: 1")
    with pytest.raises(ValueError, match=name):
        train_tiny_model(feature_data, tmp_path, overwrite_output_dir=True)
    assert (tmp_path / name).read_text() == "seed: 1"
