import io

import numpy as np
import pytest
import torch
from inference.multimodal_run import build_submodel
from tiny import SIZES, create_tiny_batch, create_tiny_model
from transformers import pipeline

import mmseq2set
from mmseq2set.cli import main
from mmseq2set.inference.explanations import find_word_spans
from mmseq2set.inference.formatting import format_prediction
from mmseq2set.inference.pipeline import TASK
from mmseq2set.inference.rows import NO_INPUT_NOTE
from mmseq2set.model.layers import compute_sinusoidal_positions


def compute_attention(queries, keys, values, head_count):
    """Return one row's attention output, and its weights averaged over heads."""
    queries, keys, values = (
        tensor.unflatten(1, (head_count, -1)).transpose(0, 1) for tensor in (queries, keys, values)
    )
    weights = (queries @ keys.mT / queries.shape[-1] ** 0.5).softmax(-1)
    return (weights @ values).transpose(0, 1).flatten(1), weights.mean(0)


@torch.no_grad()
def compute_reference_weights(model, row, label_ids):
    """Return the modality and step weights, averaged over layers, by the paper's Eq. 8 to 13 without batching."""
    decoder = model.head
    head_count = model.config.num_attention_heads
    embeddings = decoder.embed.weight
    inputs = {name: torch.from_numpy(features)[None] for name, features in row.items() if len(features)}
    fused_states = model.encode(**inputs).states
    encoder_states = {index: fused_states[name][0][0] for index, name in enumerate(SIZES) if name in inputs}
    states = embeddings[-1:]
    if model.config.decoder == "set":
        states = states + embeddings[label_ids].sum(0)
    elif model.config.decoder == "sequence":
        positions = compute_sinusoidal_positions(len(label_ids) + 1, embeddings.shape[1], model.device)
        states = embeddings[[-1, *label_ids]] + positions
    modality_weights = []
    step_weights = []
    for layer_index, layer in enumerate(decoder.layers):
        if model.config.decoder == "sequence":
            self_attention = decoder.over_labels[layer_index]
            queries, keys, values = self_attention.qkv(states).chunk(3, 1)
            causal_outputs = [
                compute_attention(queries[end - 1 : end], keys[:end], values[:end], head_count)[0]
                for end in range(1, len(states) + 1)
            ]
            states = states + self_attention.out(torch.cat(causal_outputs))
        states = layer.state_norm(states)
        cross_attention = {
            index: compute_attention(
                layer.queries[index](states), *layer.keys_values[index](source).chunk(2, 1), head_count
            )
            for index, source in encoder_states.items()
        }
        contexts = torch.stack([layer.outputs[index](output) for index, (output, _) in cross_attention.items()], 1)
        modality_attention = [
            compute_attention(*layer.modality_qkv(context).chunk(3, 1), head_count) for context in contexts
        ]
        modality_weights.append(modality_attention[-1][1].mean(0))
        step_weights.append(torch.cat([weights[-1] for _, weights in cross_attention.values()]))
        outputs = layer.modality_out(torch.stack([output for output, _ in modality_attention], 1))
        merged = sum(layer.merge[index](output) for index, output in zip(cross_attention, outputs, strict=True))
        states = layer.feed_forward(layer.norm(states + merged))
    return torch.stack(modality_weights).mean(0), torch.stack(step_weights).mean(0)


@pytest.mark.parametrize("decoder", ["set", "sequence", "sigmoid"])
def test_explanations_match_equations_and_ablations(decoder):
    model = create_tiny_model(decoder, decision="threshold", threshold=0.35)
    classify = pipeline(TASK, model=model, device="cpu")
    batch = create_tiny_batch(rows=14, absent=0.4)
    rows = [{name: batch[name][index][batch[f"{name}_mask"][index]].numpy() for name in SIZES} for index in range(14)]
    rows = [row for row in rows if any(map(len, row.values()))]
    predictions = classify(rows, explain=True)
    assert len({len(prediction["labels"]) for prediction in predictions}) > 1
    for row, prediction in zip(rows, predictions, strict=True):
        probabilities = prediction["probabilities"]
        assert list(prediction["explanations"]) == (prediction["labels"] or [max(probabilities, key=probabilities.get)])
        ablations = {
            name: model.generate_set(**model.processor(**{key: [None if key == name else row[key]] for key in row}))
            for name in prediction["modalities"]
        }
        for label, explanation in prediction["explanations"].items():
            other_label_ids = [model.config.label2id[other] for other in prediction["labels"] if other != label]
            modality_weights, step_weights = compute_reference_weights(model, row, other_label_ids)
            np.testing.assert_allclose(list(explanation["modality_attention"].values()), modality_weights, atol=1e-5)
            weights = np.concatenate([steps["weights"] for steps in explanation["steps"].values()])
            np.testing.assert_allclose(weights, step_weights, atol=1e-5)
            expected_changes = {
                name: float(output.probabilities[0, model.config.label2id[label]]) - probabilities[label]
                for name, output in ablations.items()
            }
            assert explanation["change_without"] == pytest.approx(expected_changes, abs=1e-5)


def test_concatenation_has_no_modality_attention():
    prediction = pipeline(TASK, model=create_tiny_model(fusion="concatenation"))(
        {"audio": np.ones((40, 5))}, explain=True
    )
    assert {explanation["modality_attention"] for explanation in prediction["explanations"].values()} == {None}
    assert len(mmseq2set.plot_answer(prediction).axes) == 3


def test_blank_row_has_no_explanation(classify):
    prediction = classify({}, explain=True)
    assert prediction["explanations"] == {}
    assert format_prediction(prediction) == f"no label  ({NO_INPUT_NOTE})"
    assert len(mmseq2set.plot_answer(prediction).axes) == 1


def test_steps_are_named_by_word_time_and_file(run, classify):
    text = "We won, unreal! " * 5  # This exceeds the tiny encoder's window.
    row = {"text": text, "video": f"{run.root}/1.mp4#t=1,2", "image": [run.root / "0.png", run.root / "2.png"]}
    steps = next(iter(classify(row, explain=True)["explanations"].values()))["steps"]
    assert {name: modality_steps["names"] for name, modality_steps in steps.items()} == {
        "text": ["", *["We", "won", ",", "unreal", "!"] * 5],
        "audio": ["1-1.5 s", "1.5-2 s"],
        "image": ["0.png", "2.png"],
        "video": ["1-2 s"],
    }
    assert [sum(modality_steps["weights"]) for modality_steps in steps.values()] == pytest.approx([1] * 4, abs=1e-5)


def test_word_changes_match_ablated_texts(run, classify):
    video_path = run.root / "1.mp4"
    words = ["we", "lost", "wow", "!"]
    prediction = classify(text=" ".join(words), video=video_path, explain=True)
    ablated_texts = [" ".join(words[:index] + words[index + 1 :]) for index in range(len(words))]
    ablations = classify([{"text": text, "video": video_path} for text in ablated_texts])
    for label, explanation in prediction["explanations"].items():
        expected_changes = [
            ablation["probabilities"][label] - prediction["probabilities"][label] for ablation in ablations
        ]
        assert np.ptp(expected_changes) > 1e-4
        assert [word["word"] for word in explanation["words"]] == words
        assert [word["change"] for word in explanation["words"]] == pytest.approx(expected_changes, abs=2e-5)


@pytest.mark.parametrize(("text", "expected_words"), [("...", []), ("wow", ["wow"])])
def test_text_with_at_most_one_word_is_explained(classify, text, expected_words):
    explanation = next(iter(classify(text, explain=True)["explanations"].values()))
    assert [word["word"] for word in explanation["words"]] == expected_words


def test_word_spans_cover_any_script():
    text = "Don't re-use it!! धन्यवाद, 谢谢ok 👩\u200d👧 :) شكرا"
    expected_words = ["Don't", "re-use", "it", "!!", "धन्यवाद", "谢", "谢", "ok", "👩\u200d👧", ":)", "شكرا"]
    assert [text[start:end] for start, end in find_word_spans(text)] == expected_words


def test_long_text_is_ablated_in_runs():
    assert find_word_spans("word " * 20_000) == [(start, start + 24_999) for start in range(0, 100_000, 25_000)]


def test_context_steps_are_named_by_text(run):
    config = build_submodel(run, "text").config
    text_modality = config.to_dict()["modalities"][0]
    config.modalities = [text_modality, text_modality | {"name": "context", "kind": "context"}]
    classify = pipeline(TASK, model=mmseq2set.MMS2SModel(config))
    prediction = classify(text="wow", context=["we won", " ", "we lost"], explain=True)
    assert next(iter(prediction["explanations"].values()))["steps"]["context"]["names"] == ["we won", "we lost"]


def test_user_text_is_not_interpreted_by_figure_or_terminal(classify):
    prediction = classify("we won", explain=True)
    for explanation in prediction["explanations"].values():
        explanation["words"] = [{"word": word, "change": -0.5} for word in (r"$\bad{$", "\x1b[2J")]
    svg_file = io.StringIO()
    mmseq2set.plot_answer(prediction).savefig(svg_file, format="svg")
    assert r"$\bad{$" in svg_file.getvalue()
    assert "\x1b" not in format_prediction(prediction)


def test_figure_flag_prints_and_plots_explanation(run, tmp_path, capsys):
    main(["predict", str(run.model), "--text", "we won", "--figure", str(tmp_path / "why.png")])
    assert "without the text" in capsys.readouterr().out
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")
