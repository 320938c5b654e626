"""What a user of transformers expects of any model, and the hooks for custom modules."""

import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import create_tiny_batch, create_tiny_model
from tiny_data import train_tiny_model, write_features, write_texts
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, AutoProcessor, AutoTokenizer, Trainer, TrainingArguments, pipeline

import mmseq2set
from mmseq2set.checkpoints import load_model
from mmseq2set.model import registry

HEADS = [("set", False), ("set", True), ("sequence", False), ("sequence", True), ("sigmoid", False)]


@pytest.fixture(autouse=True)
def restore_registries():
    snapshots = [(table, dict(table)) for table in (registry.FUSIONS, registry.HEADS)]
    yield
    for table, entries in snapshots:
        table.clear()
        table.update(entries)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"audio": torch.zeros(6, 30, 4)}, r"audio must have the shape \[rows, steps, 5\], not \[6, 30, 4\]"),
        ({"audo": torch.zeros(6, 3, 5)}, "Unknown modality 'audo'. Did you mean 'audio'"),
        ({"text_mask": torch.ones(6, 2)}, "text_mask must have the shape"),
        ({"text": None}, "text_mask was given without text"),
        ({"text": torch.zeros(2, 3, 7), "text_mask": None}, "same number of rows"),
        ({"text": ["raw text"] * 6}, "goes to the processor"),
        ({"num_beams": 0}, "num_beams must be an integer from 1"),
        ({"decision": "treshold"}, "Unknown decision 'treshold'. Did you mean 'threshold'"),
    ],
)
def test_invalid_input_is_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        create_tiny_model().generate_set(**create_tiny_batch() | overrides)


@pytest.mark.parametrize(("decoder", "field_name"), [("sequence", "beam_size"), ("set", "search_width")])
def test_num_beams_overrides_the_config_for_one_call(decoder, field_name):
    model = create_tiny_model(decoder)
    batch = create_tiny_batch()
    default = model.generate_set(**batch)
    expected = create_tiny_model(decoder, **{field_name: 2}).generate_set(**batch)
    assert model.generate_set(num_beams=2, **batch).top_sets == expected.top_sets != default.top_sets
    assert model.generate_set(**batch).top_sets == default.top_sets


def test_call_without_modalities_is_rejected():
    with pytest.raises(ValueError, match=r"No modality was given.*text, video, audio"):
        create_tiny_model().generate_set()


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("row_index", [0, 3, 5])
def test_non_finite_feature_error_names_its_row(value, row_index):
    batch = create_tiny_batch(absent=0)
    batch["video"][row_index, 0, 1] = value
    with pytest.raises(ValueError, match=f"Row {row_index}: video holds NaN or infinity"):
        create_tiny_model().generate_set(**batch)


def test_huge_finite_features_give_finite_probabilities():
    assert create_tiny_model().generate_set(text=torch.full((1, 4, 7), 3e38)).probabilities.isfinite().all()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[0, 1, 0]] * 2, r"multi-hot, of shape \[\w+, 4\]"),
        ([[0, 1, 0, 0]] * 3, r"multi-hot, of shape \[2, 4\]"),
        ([[1, 0, 0, 0], [1, 0, 2, 0]], "Row 1: .*0.* 1"),
        ([[1, 0, 0, 0], [1, 1, 0, 0]], "Row 1: the group 'mood' takes exactly one"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(ValueError, match=message):
        create_tiny_model(label_groups={"mood": ["l0", "l1"]})(text=torch.zeros(2, 7), labels=labels)


@pytest.mark.parametrize(("decoder", "marginal_head"), HEADS)
def test_logits_are_log_odds_that_a_custom_loss_can_train(decoder, marginal_head):
    model = create_tiny_model(
        decoder,
        marginal_head=marginal_head,
        sharpen=1,
        encoder_layers=0,
        decoder_layers=1,
        label_groups={"mood": ["l0", "l1"]},
        dropout=0.0,
        input_dropout=0.0,
        beam_size=40,
    )
    batch = create_tiny_batch(4, absent=0, longest=3)
    labels = torch.tensor([[1, 0, 1, 1], [0, 1, 0, 0], [1, 0, 0, 1], [0, 1, 1, 0]])
    output = model(**batch)
    torch.testing.assert_close(output.logits.sigmoid(), model.generate_set(**batch).probabilities)
    torch.testing.assert_close(output.logits.sigmoid(), output.probabilities)
    assert model.train()(**batch, labels=labels).logits.shape == (4, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(70):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(**batch).logits, labels.float()).backward()
        optimizer.step()
    assert model.generate_set("majority", **batch).multi_hot.equal(labels.bool())


@pytest.mark.parametrize(("decoder", "marginal_head"), HEADS)
def test_standard_output_keywords(decoder, marginal_head):
    model = create_tiny_model(decoder, marginal_head=marginal_head)
    batch = create_tiny_batch(absent=0)
    output = model(**batch, output_hidden_states=True, output_attentions=True)
    assert output.pooler_output.shape == (6, 16)
    assert [states.shape[::2] for states in output.hidden_states] == [(6, 16)] * 3
    torch.testing.assert_close(torch.stack([weights.sum(1) for weights in output.attentions]), torch.ones(3, 6))
    with_labels = model(**batch, labels=torch.eye(6, 4), output_hidden_states=True, output_attentions=False)
    torch.testing.assert_close((with_labels.pooler_output, with_labels.logits), (output.pooler_output, output.logits))
    output_tuple = model(**batch, labels=torch.eye(6, 4), return_dict=False)
    assert type(output_tuple) is tuple
    torch.testing.assert_close(output_tuple[:2], (with_labels.loss, output.logits))


def test_tokenizer_output_is_accepted_as_the_text(text_encoder):
    model = create_tiny_model(modalities=[{"name": "text", "encoder": {"model": text_encoder}}])
    texts = ["wow", "we won !"]
    tokens = AutoTokenizer.from_pretrained(text_encoder)(texts, padding=True, return_tensors="pt")
    torch.testing.assert_close(model(**tokens).logits, model(**model.processor(text=texts)).logits)


def test_peft_adapters_reach_the_tuned_encoder(text_encoder):
    model = create_tiny_model(modalities=[{"name": "text", "encoder": {"model": text_encoder, "tuned_layers": 1}}])
    inputs = model.processor(text=["wow", "we won !"])
    original_logits = model(**inputs).logits
    adapted_model = get_peft_model(model, LoraConfig(target_modules=["query"], init_lora_weights=False))
    with torch.no_grad():
        assert not torch.allclose(adapted_model(**inputs).logits, original_logits, atol=1e-4)


def test_data_parallel_error_names_accelerate_launch():
    with pytest.raises(RuntimeError, match="accelerate launch"):
        create_tiny_model()._replicate_for_data_parallel()


@pytest.mark.parametrize("labels", [["c", "new"], ["c", "new", "A"], ["x", "y", "b", "c"]])
def test_new_labels_keep_matching_weights_and_reset_the_run(labels, tmp_path):
    old_model = train_tiny_model(write_features(tmp_path / "data"), tmp_path / "run", max_steps=4).model.cpu()
    model = AutoModel.from_pretrained(tmp_path / "run", id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True)
    features = torch.randn(2, 3, 3)
    for label_id, label in enumerate(labels):
        if label.lower() in "abc":
            expected = old_model(x=features).logits[:, "abc".index(label.lower())]
            torch.testing.assert_close(model(x=features).logits[:, label_id], expected)
    assert model.config.run is None
    assert model.config.label_thresholds is None
    assert list(model.config.label2id) == labels
    assert "records no training run" in mmseq2set.model_card(model)
    assert model(x=features, labels=torch.eye(2, len(labels))).loss.isfinite()
    model.save_pretrained(tmp_path / "new")
    assert load_model(tmp_path / "new").config.labels == labels
    assert AutoConfig.from_pretrained(tmp_path / "run", num_labels=5).run is None
    assert AutoConfig.from_pretrained(tmp_path / "run", id2label=old_model.config.id2label).run


def test_transformers_trainer_fine_tunes_from_raw_rows(text_encoder, tmp_path):
    data = mmseq2set.open_dataset(write_texts(tmp_path / "data"))
    modalities = [{"name": "text", "encoder": {"model": text_encoder, "tuned_layers": 1}}]
    torch.manual_seed(0)
    config = mmseq2set.MMS2SConfig(modalities=modalities, id2label=dict(enumerate(data.schema.labels)), hidden_size=16)
    model = AutoModel.from_config(config)
    mmseq2set.fit_normalisation(model, data.split("train"))
    assert model.backbones[0].mean.any()
    arguments = TrainingArguments(
        tmp_path, max_steps=120, learning_rate=0.005, remove_unused_columns=False, report_to=[], use_cpu=True
    )
    trainer = Trainer(model, arguments, train_dataset=data.split("train"), data_collator=model.processor)
    trainer.train()
    inputs = AutoProcessor.from_pretrained(tmp_path / "checkpoint-120")(text=data.split("test")["text"])
    expected = load_model(tmp_path / "checkpoint-120", "cpu")(**inputs).logits
    logits = torch.tensor(trainer.predict(data.split("test")).predictions)
    torch.testing.assert_close(logits, expected, atol=0.02, rtol=0.01)
    assert mmseq2set.fit_decision_rule(model, data)["micro_f1"] > 0.9
    assert model.config.decision == "threshold"
    assert model.config.calibration


def test_custom_fusion_example_learns(tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "own_fusion.py"
    monkeypatch.setattr(sys, "argv", [str(example), str(tmp_path)])
    runpy.run_path(str(example), run_name="__main__")
    assert float(capsys.readouterr().out.split("generated data: ")[1].split()[0]) > 0.68  # one modality gives 0.60
    registry.FUSIONS.pop("gated")
    with pytest.raises(ValueError, match=r"Unknown fusion 'gated'.*must be registered"):
        load_model(tmp_path)


def test_custom_fusion_keeps_its_tensors_adds_its_loss_and_never_sees_dropped_modalities(tmp_path):
    @mmseq2set.register_fusion("mixing")
    class MixingFusion(nn.Module):
        def __init__(self, config, penalty):
            super().__init__()
            self.penalty = penalty
            self.constant = torch.tensor(0.5)
            self.register_buffer("ramp", torch.linspace(0, 1, config.hidden_size), persistent=False)
            self.mix = nn.Linear(config.hidden_size, config.hidden_size)
            nn.init.eye_(self.mix.weight)

        def forward(self, inputs):
            total = self.mix(sum(states.sum(1, keepdim=True) for states, _ in inputs.values())) * self.constant.item()
            return {name: (states + total + self.ramp, mask) for name, (states, mask) in inputs.items()}, self.penalty

    batch = create_tiny_batch(absent=0)
    labels = torch.eye(6, 4)
    model = create_tiny_model(fusion="mixing", fusion_options={"penalty": 2.0})
    assert model.fusion.mix.weight.equal(torch.eye(16))
    torch.testing.assert_close(model(**batch, labels=labels).loss, 2 - model.set_log_prob(labels, **batch).mean())
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(**batch).logits, model(**batch).logits)

    row = {name: batch[name][0][batch[f"{name}_mask"][0]].numpy() for name in ("text", "audio")}
    classify = pipeline("label-set-prediction", model=model, device="cpu")
    prediction = classify(row, explain=True)
    text_prediction = classify({"text": row["text"]})
    for label, explanation in prediction["explanations"].items():
        expected = text_prediction["probabilities"][label] - prediction["probabilities"][label]
        assert explanation["change_without"]["audio"] == pytest.approx(expected, abs=1e-5)


def test_custom_head_keeps_shared_weights_and_running_statistics(tmp_path):
    @mmseq2set.register_head("shared")
    class SharedWeightHead(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, momentum=1)
            self.first = nn.Linear(config.hidden_size, config.num_labels)
            self.second = self.first

        def forward(self, inputs):
            states = inputs["x"][0].mean(1)
            return self.first(states) + self.second(states) + self.norm(states.new_full((len(states), 1), 7.0))

    head = train_tiny_model(
        write_features(tmp_path / "data"), tmp_path / "run", decoder="shared", max_steps=2
    ).model.head
    assert head.module.norm.running_mean.item() == pytest.approx(7)
    assert head.module.first.weight is head.module.second.weight


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_does_not_round_the_normalization(dtype):
    model = create_tiny_model("sigmoid", sharpen=1)
    features = torch.randn(20, 2, 3) * torch.tensor([1, 1e-6, 1])
    features[..., 0] += 4321.5
    mmseq2set.fit_normalisation(model.train(), [{"video": steps, "labels": ["l0"]} for steps in features])
    assert model.training
    expected = model.eval()(video=features).probabilities
    torch.testing.assert_close(model.to(dtype)(video=features).probabilities, expected, atol=0.02, rtol=0)
