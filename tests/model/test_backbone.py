"""One suite for every architecture of pretrained encoder and every way to tune it."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from recordings import write_wav
from safetensors.torch import load_file
from tiny import create_tiny_model
from tiny_encoders import FAMILIES, get_tiny_encoder
from transformers import AutoModel, AutoProcessor, AutoTokenizer

from mmseq2set.features.extraction import encode_rows
from mmseq2set.features.runner import predict_dataset

TUNING_MODES = {
    "frozen": {},
    "top": {"tuned_layers": 2},
    "inner": {"tuned_layers": 1, "layers": [2]},
    "all": {"tuned_layers": "all"},
    "lora": {"lora_rank": 2},
}
FAMILIES_WITHOUT_STACK = ("albert", "swin", "resnet")
# These run through the same code as another family, so two modes cover what is particular to them.
SIMILAR_FAMILIES = ("t5-encoder", "llama", "xlnet", "clip", "vit-mae", "distilbert", "mpnet")
CASES = [
    (family, mode)
    for family in FAMILIES
    for mode in TUNING_MODES
    if (family not in FAMILIES_WITHOUT_STACK or mode in ("frozen", "all"))
    and (family not in SIMILAR_FAMILIES or mode in ("top", "all"))
]
TEXT_FAMILIES = [family for family, (kind, _, _) in FAMILIES.items() if kind == "text"]


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    """For each kind, rows of unequal length, with an absent row and a row of several segments."""
    directory = tmp_path_factory.mktemp("values")
    rng = np.random.default_rng(0)
    paths = [
        write_wav(directory / f"{seconds}.wav", rng.normal(0, 0.1, int(16_000 * seconds)))
        for seconds in (0.5, 0.7, 30.3)
    ]
    images = [Image.fromarray(rng.integers(0, 256, (20, 30, 3), np.uint8)) for _ in range(4)]
    return {
        "text": ["we won", "wow so very lost !", None, "the game today " * 15],
        "audio": [*paths[:2], None, paths[2]],
        "image": [*images[:2], None, images[2:]],
    }


def create_model(family, *names, **settings):
    encoder = {"model": get_tiny_encoder(family)} | settings
    modalities = [{"name": name, "encoder": encoder} for name in names or [FAMILIES[family][0]]]
    return create_tiny_model(modalities=modalities, sharpen=1, encoder_layers=1, decoder_layers=1)


def extract_steps(model, name, inputs):
    features, mask = model.extract_features(inputs)[name]
    return features[mask]


def predict_through_cache(model, **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return predict_dataset(model, encode_rows(model, rows, cache="write")).probabilities


@pytest.mark.parametrize(("family", "mode"), CASES)
def test_encoder_trains_and_all_paths_agree(family, mode, values, tmp_path):
    kind = FAMILIES[family][0]
    model = create_model(family, **TUNING_MODES[mode])
    rows = values[kind] if mode in ("frozen", "top") else values[kind][:3]
    inputs = model.processor(**{kind: rows})
    first_row = model.processor(**{kind: rows[:1]})
    tuned_weights = [weight for name, weight in model.named_parameters() if ".tuned." in name]
    assert bool(tuned_weights) == (mode != "frozen")

    frozen_model = create_model(family, layers=model.encoders[kind].settings.layers)
    pretrained_steps = extract_steps(frozen_model, kind, first_row)
    torch.testing.assert_close(extract_steps(model, kind, first_row), pretrained_steps, atol=0.02, rtol=0.01)

    initial_steps = extract_steps(model, kind, inputs)
    model.train()(**inputs, labels=torch.eye(4)[: len(rows)]).loss.backward()
    # LoRA's first matrix has no gradient while its second is zero, and WavLM's attention bypasses LoRA.
    # Otherwise only a few weights have none, such as a key's bias, which cancels in the softmax.
    updated_count = sum(weight.grad is not None and bool(weight.grad.any()) for weight in tuned_weights)
    assert updated_count >= ({"wavlm": 0.2}.get(family, 0.5) if mode == "lora" else 0.75) * len(tuned_weights)
    torch.optim.Adam(model.parameters(), 0.01).step()
    assert torch.equal(extract_steps(model.eval(), kind, inputs), initial_steps) == (mode == "frozen")
    torch.testing.assert_close(extract_steps(frozen_model, kind, first_row), pretrained_steps)

    expected = model.generate_set(**inputs).probabilities
    np.testing.assert_allclose(predict_through_cache(model, **{kind: rows}), expected, atol=1e-3)
    torch.testing.assert_close(model.generate_set(**first_row).probabilities, expected[:1], atol=1e-3, rtol=0)
    torch.testing.assert_close(copy.deepcopy(model).generate_set(**inputs).probabilities, expected)

    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()
    assert sum(".tuned." in key for key in model.state_dict()) == len(tuned_weights)
    inputs = AutoProcessor.from_pretrained(tmp_path)(**{kind: rows})
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path).generate_set(**inputs).probabilities, expected)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
@torch.no_grad()
def test_each_layer_matches_the_untruncated_model(family):
    directory = get_tiny_encoder(family)
    reference = AutoModel.from_pretrained(directory)
    reference = reference.encoder if family.startswith("t5") else getattr(reference, "text_model", reference)
    input_ids = AutoTokenizer.from_pretrained(directory)("we won !", return_tensors="pt")["input_ids"]
    output = reference(input_ids=input_ids, output_hidden_states=True)
    for layer, expected in enumerate([*output.hidden_states[:3], output.last_hidden_state]):
        (features,) = create_model(family, layers=[layer]).encoders["text"](["we won !"])
        np.testing.assert_allclose(features, expected[0], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("family", FAMILIES_WITHOUT_STACK)
def test_tuning_top_layers_without_a_layer_stack_is_rejected(family):
    with pytest.raises(ValueError, match="Set tuned_layers to `all`"):
        create_model(family, tuned_layers=1)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_frozen_layers_below_tuned_ones_have_no_dropout(family):
    model = create_model(family, tuned_layers=1).train()
    modules = dict(model.backbones[0].tuned.named_modules())
    training_names = [name for name, module in modules.items() if module.training]
    assert training_names and all(".2" in name for name in training_names)


@pytest.mark.parametrize("mode", TUNING_MODES)
def test_context_uses_the_encoder_of_the_text(mode):
    model = create_model("bert", "text", "context", **TUNING_MODES[mode])
    with torch.no_grad():
        for weight in model.backbones[0].parameters():
            weight += 0.1 * torch.randn_like(weight)
    columns = {"text": ["we won", None, "wow"], "context": [["we lost", "we won"], ["we won", None], None]}
    inputs = model.processor(**columns)
    text_mean = extract_steps(model, "text", inputs)[:4].mean(0)
    torch.testing.assert_close(extract_steps(model, "context", inputs)[1:], text_mean.expand(2, -1), atol=2e-3, rtol=0)
    expected = model.generate_set(**inputs).probabilities
    np.testing.assert_allclose(predict_through_cache(model, **columns), expected, atol=1e-3)


@pytest.mark.parametrize("mode", ["frozen", "top", "all"])
def test_raw_and_cached_input_work_in_mixed_precision(mode, values):
    model = create_model("bert", "text", "context", **TUNING_MODES[mode])
    columns = {"text": values["text"], "context": [["we lost", "wow"], None, ["we won"], None]}
    expected = model.generate_set(**model.processor(**columns)).probabilities
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(model.generate_set(**model.processor(**columns)).probabilities, expected, atol=0.03)
        np.testing.assert_allclose(predict_through_cache(model, **columns), expected, atol=0.03)


@pytest.mark.parametrize(("family", "pooling"), [("bert", "cls"), ("gpt2", "last"), ("llama", "last")])
def test_cls_pooling_selects_a_token_that_attends_to_the_whole_text(family, pooling):
    encoder = create_model(family, pooling="cls").encoders["text"]
    assert encoder.settings.pooling == pooling
    assert not np.allclose(*encoder(["we won", "we lost"]), atol=1e-3)


def test_left_padded_tokens_give_the_same_output():
    model = create_model("bert")
    tokenizer = AutoTokenizer.from_pretrained(get_tiny_encoder("bert"), padding_side="left")
    texts = ["wow", "we won the game !"]
    logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(logits, model(**model.processor(text=texts)).logits)


def test_batch_is_halved_after_out_of_memory(values, monkeypatch):
    encoder = create_model("vit").encoders["image"]
    images = values["image"][:2] * 2
    expected = encoder(images)
    compute_states = encoder.compute_states

    def compute_single_state(model, segments, *args):
        if len(segments) > 1:
            raise torch.OutOfMemoryError
        return compute_states(model, segments, *args)

    monkeypatch.setattr(encoder, "compute_states", compute_single_state)
    np.testing.assert_allclose(encoder(images), expected, atol=2e-3)
