"""Context inside the encoder, against plain transformers on windows that are written out by hand."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from mock_gpu import use_mock_accelerator
from tiny import VOCABULARY, WORDS, create_tiny_model
from tiny_data import train_tiny_model
from transformers import AutoModel, pipeline

import mmseq2set
from mmseq2set.data.context import get_context_windows
from mmseq2set.features.extraction import encode_rows
from mmseq2set.features.runner import predict_dataset
from mmseq2set.onnx_export.predict import ExportedModel
from mmseq2set.training.model_setup import build_model_config
from mmseq2set.training.step import StepSampler


def create_window_model(text_encoder, direction, tuned_layers="all"):
    encoder = {"model": text_encoder, "tuned_layers": tuned_layers, "context_window": direction}
    kinds = {"text": "text", "context": "context", "speaker": "context"}
    modalities = [{"name": name, "kind": kind, "encoder": encoder} for name, kind in kinds.items()]
    return create_tiny_model("sigmoid", modalities=modalities)


def generate_conversation(turn_count, direction, seed=0, max_words=3):
    rng = np.random.default_rng(seed)
    texts = [" ".join(rng.choice(WORDS, rng.integers(1, max_words + 1))) for _ in range(turn_count)]
    speakers = [str(name) or None for name in rng.choice(["we", "wow", ""], turn_count)]
    windows = get_context_windows(texts, -3 if direction == "past" else 3, speakers)
    return [
        {"text": text, "speaker": speaker, "context_window": window}
        for text, speaker, window in zip(texts, speakers, windows, strict=True)
    ]


def extract_text_features(model, rows):
    with torch.no_grad():
        features, mask = model.extract_features(model.processor(rows))["text"]
    return [row_features[row_mask] for row_features, row_mask in zip(features, mask, strict=True)]


def get_probabilities(predictions):
    return np.array([list(prediction["probabilities"].values()) for prediction in predictions])


@pytest.mark.parametrize("tuned_layers", ["all", 1, 3])
@pytest.mark.parametrize("direction", ["both", "past"])
def test_row_reads_its_span_of_one_pass(text_encoder, direction, tuned_layers):
    texts = ["we won", "the game", "so very"]
    speakers = ["wow", None, "today"]
    windows = get_context_windows(texts, -2 if direction == "past" else 2, speakers)
    rows = [{"text": texts[i], "speaker": speakers[i], "context_window": windows[i]} for i in range(3)]
    tokens = "[CLS] wow [UNK] we won [SEP] the game [SEP] today [UNK] so very [SEP]"  # the vocabulary has no colon
    turns = torch.tensor([0] * 6 + [1] * 3 + [2] * 5)
    mask = (turns[:, None] >= turns)[None, None] if direction == "past" else None
    input_ids = torch.tensor([[VOCABULARY[token] for token in tokens.split()]])
    states = AutoModel.from_pretrained(text_encoder)(input_ids, attention_mask=mask).last_hidden_state[0]
    expected = [states[[0, 3, 4, 5]], states[[0, 6, 7, 8]], states[[0, 11, 12, 13]]]

    model = create_window_model(text_encoder, direction, tuned_layers)
    torch.testing.assert_close(extract_text_features(model, rows), expected, atol=1e-2, rtol=0)
    assert encode_rows(model, rows).window_ids.tolist() == [0, 0, 0]


@pytest.mark.parametrize("direction", ["both", "past"])
def test_features_do_not_depend_on_the_batch_or_the_device(text_encoder, direction):
    model = create_window_model(text_encoder, direction)
    rows = generate_conversation(40, direction, max_words=8)
    rows[5]["text"] = "so very " * 40  # It fills several segments.
    rows[7]["text"] = "so " * 26
    rows[9]["text"] = None
    features = extract_text_features(model, rows)
    torch.testing.assert_close([extract_text_features(model, [row])[0] for row in rows], features, atol=1e-4, rtol=0)
    plain_model = create_tiny_model(modalities=[{"name": "text", "encoder": {"model": text_encoder, "layers": [3]}}])
    assert list(map(len, features)) == list(map(len, extract_text_features(plain_model, rows)))
    torch.testing.assert_close(features[5], extract_text_features(plain_model, rows[5:6])[0], atol=1e-2, rtol=0)

    expected = predict_dataset(model, encode_rows(model, rows)).probabilities
    with use_mock_accelerator(bfloat16=False) as gpu:
        dataset = encode_rows(gpu.move(model), rows)
        np.testing.assert_allclose(predict_dataset(model, dataset).probabilities, expected, atol=1e-4)


@pytest.mark.parametrize("direction", ["both", "past"])
def test_conversation_costs_about_as_many_tokens_as_its_rows(text_encoder, direction):
    model = create_window_model(text_encoder, direction)
    rows = generate_conversation(200, direction)
    token_counts = []
    model.get_tuned_model("text").embeddings.register_forward_hook(
        lambda module, inputs, output: token_counts.append(output.shape[0] * output.shape[1])
    )
    predict_dataset(model, encode_rows(model, rows))
    own_token_count = sum(len(row["text"].split()) + 2 + 2 * bool(row["speaker"]) for row in rows)
    assert own_token_count / 2 < sum(token_counts) < 1.8 * own_token_count


def test_past_only_model_ignores_later_turns_that_it_is_given(text_encoder):
    model = create_window_model(text_encoder, "past")
    expected = extract_text_features(model, generate_conversation(20, "past"))
    torch.testing.assert_close(extract_text_features(model, generate_conversation(20, "both")), expected)


def test_gradient_reaches_the_words_of_the_context(text_encoder):
    model = create_window_model(text_encoder, "both")
    model(**model.processor(text=["wow"], context=[["game"]]), labels=torch.ones(1, 4)).loss.backward()
    gradient = model.get_tuned_model("text").embeddings.word_embeddings.weight.grad
    assert gradient[VOCABULARY["game"]].any()
    assert not gradient[VOCABULARY["lost"]].any()


def test_invalid_window_names_its_row(text_encoder):
    rows = [{"text": "wow"}, {"text": "wow", "context_window": {"texts": ["we won"], "index": 2}}]
    with pytest.raises(ValueError, match="Row 1: context_window takes"):
        encode_rows(create_window_model(text_encoder, "both"), rows)


def test_sentence_encoder_gets_windows_only_on_request(text_encoder, tmp_path):
    directory = shutil.copytree(text_encoder, tmp_path / "encoder")
    (directory / "sentence_bert_config.json").write_text("{}")
    table = pd.DataFrame({"chat": index // 2, "text": f"wow {index}", "labels": "a"} for index in range(24))
    mmseq2set.prepare_table(table, tmp_path / "data", text="text", context=1, conversation="chat")
    data = mmseq2set.open_dataset(tmp_path / "data")
    for settings in ({}, {"context_window": "both"}):
        args = mmseq2set.TrainingConfig(text_encoder=directory, tuned_layers=1, encoders={"text": settings})
        assert build_model_config(args, data.schema, [data]).has_context_windows == bool(settings)


def test_epoch_has_each_row_once_and_keeps_windows_together():
    window_ids = np.random.default_rng(0).integers(0, 60, 300).clip(5)  # The window 5 exceeds a step.
    sampler = StepSampler(np.ones((300, 2), bool), 16, 1, 1, 0.5, 0, (1,), window_ids)
    batches = [next(sampler.sample_batches(step, 0)) for step in range(sampler.steps_per_epoch)]
    assert sorted(np.concatenate([batch.row_indices for batch in batches])) == list(range(300))
    step_window_ids = np.concatenate([np.unique(window_ids[batch.row_indices]) for batch in batches])
    assert np.bincount(step_window_ids)[6:].max() == 1
    for batch in batches:
        batch_ids = window_ids[batch.row_indices]
        assert set(batch_ids[batch.dropped_modalities[:, 1]]).isdisjoint(batch_ids[~batch.dropped_modalities[:, 1]])


@pytest.mark.parametrize("past_only", [False, True])
def test_trained_model_gets_the_same_windows_from_every_source(text_encoder, past_only, tmp_path):
    rng = np.random.default_rng(0)
    words = rng.choice(["won", "lost"], (12, 2))
    table = pd.DataFrame(
        {"id": f"{chat}.{turn}", "chat": chat, "turn": turn, "who": "we", "text": text}
        | {"joy": int(turn == 1 and words[chat, 0] == "won"), "split": "validation" if chat < 4 else "train"}
        for chat in range(12)
        for turn, text in enumerate([words[chat, 0], "wow", words[chat, 1]])
    ).sample(frac=1, random_state=0)
    options = {"context": 2, "conversation": "chat", "order": "turn", "speaker": "who", "past_only": past_only}
    mmseq2set.prepare_table(table, tmp_path / "data", text="text", labels="joy", **options)
    settings = {"text_encoder": text_encoder, "tuned_layers": 2, "max_steps": 2, "calibrate": False}
    result = train_tiny_model(tmp_path / "data", tmp_path / "run", **settings)
    assert result.model.config.modality_names == ["text", "context", "speaker"]

    classify = pipeline("label-set-prediction", model=result.model)
    split = mmseq2set.open_dataset(tmp_path / "data").split("validation")
    predictions = {prediction["id"]: prediction for prediction in classify(table)}
    expected = get_probabilities(predictions[row_id] for row_id in split["id"])
    for source in (tmp_path / "data", split, split.to_list()):
        options = {"split": "validation"} if source == tmp_path / "data" else {}
        np.testing.assert_allclose(get_probabilities(classify(source, **options)), expected, atol=1e-4)
    changed_table = table.assign(text=table["text"].where(table["turn"] < 2, "the game"))
    differences = abs(get_probabilities(classify(changed_table)) - get_probabilities(predictions.values()))
    assert (differences[table["turn"] < 2].max() < 1e-6) == past_only
    assert classify(text="wow", speaker="we", context=["won"], own_context=["won"], explain=True)["explanations"]
    if not past_only:
        mmseq2set.export_model(result.model, tmp_path / "export")
        rows = split.select_columns(["text", "speaker", "context_window"]).to_list()
        np.testing.assert_allclose(get_probabilities(ExportedModel(tmp_path / "export")(rows)), expected, atol=1e-3)
