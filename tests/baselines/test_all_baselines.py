"""One test suite for every baseline."""

import copy

import numpy as np
import pytest
import torch
from tiny import SIZES, create_tiny_batch, enumerate_probabilities, enumerate_sets
from transformers import AutoModel, pipeline

import mmseq2set
from mmseq2set.data.dataset import PreparedData, get_label_matrix
from mmseq2set.data.generated import GENERATED_SCHEMA, compute_true_marginals
from mmseq2set.evaluation.thresholds import compute_best_micro_f1
from mmseq2set.training.arguments import read_recipe

pytestmark = pytest.mark.parametrize("recipe", ["mult", "gmfn", "raven", "misa", "mmin", "ac", "lsan", "drs2s"])

SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "encoder_layers": 1, "decoder_layers": 1}
MODALITIES = [{"name": name, "size": size} for name, size in SIZES.items()]
SPLIT_SIZES = {"train": 4000, "validation": 128, "test": 400}


def get_small_fields(recipe):
    options = {"mmin": {"layers": [32], "blocks": 2}, "raven": {"threshold": 1}}.get(recipe, {})
    return SMALL | {"fusion_options": options, "dropout": 0.0, "input_dropout": 0.0}


def create_model(recipe, **fields):
    torch.manual_seed(0)
    settings = read_recipe(recipe)
    fields = settings["model"] | get_small_fields(recipe) | {"modalities": MODALITIES, "beam_size": 70} | fields
    config = mmseq2set.MMS2SConfig(decoder=settings["decoder"], id2label=dict(enumerate("abcd")), **fields)
    return AutoModel.from_config(config).eval()


@pytest.fixture(scope="module")
def dataset():
    generated = mmseq2set.open_dataset("generated")
    splits = {name: generated.split(name).select(range(size)) for name, size in SPLIT_SIZES.items()}
    return PreparedData(GENERATED_SCHEMA, splits)


@pytest.fixture(scope="module")
def unimodal_bound(dataset):
    """The best micro-F1 that any single modality allows on the test split."""
    split = dataset.split("test")
    names = {modality.name for modality in GENERATED_SCHEMA.modalities}
    scores = []
    for name in names:
        unimodal = split.from_dict(split[:] | {other: [None] * len(split) for other in names - {name}})
        scores.append(compute_best_micro_f1(compute_true_marginals(unimodal), get_label_matrix(unimodal, 6)))
    return max(scores)


def test_training_beats_every_single_modality(recipe, dataset, unimodal_bound, tmp_path):
    step_count = 120 if recipe == "mmin" else 50
    mmseq2set.train(
        dataset,
        recipe,
        output_dir=tmp_path,
        model=get_small_fields(recipe) | {"hidden_size": 32},
        learning_rate=0.007,
        max_steps=step_count,
        eval_steps=step_count,
        warmup_steps=2,
        per_device_train_batch_size=64,
    )
    assert mmseq2set.evaluate(tmp_path, dataset, brief=True, resamples=0)["micro_f1"] > unimodal_bound + 0.02

    text = np.array(dataset.split("test")[0]["text"], np.float32)
    prediction = pipeline("label-set-prediction", model=str(tmp_path))({"text": text})
    output = AutoModel.from_pretrained(tmp_path).generate_set(text=torch.from_numpy(text)[None])
    assert prediction["labels"] and set(prediction["labels"]) == set(output.labels[0])


def test_save_and_load_preserves_logits(recipe, tmp_path):
    model = create_model(recipe)
    batch = create_tiny_batch(longest=8)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(**batch).logits, model(**batch).logits)


def test_row_does_not_depend_on_batch_or_masked_values(recipe):
    model = create_model(recipe)
    batch = create_tiny_batch(5, absent=0.4, longest=9)
    for row_index, expected in enumerate(model.generate_set(**batch).probabilities):
        row = {name: batch[name][row_index][batch[f"{name}_mask"][row_index]] for name in SIZES}
        inputs = {name: features[None] for name, features in row.items() if len(features)}
        if inputs:
            torch.testing.assert_close(model.generate_set(**inputs).probabilities[0], expected, atol=1e-4, rtol=0)


def test_every_modality_is_used_and_empty_row_gets_the_prior(recipe):
    model = create_model(recipe)
    batch = create_tiny_batch(2, absent=0, longest=5)
    model.head.prior_logits.copy_(torch.tensor([1.0, -1, 0, 2]))
    for name in SIZES:
        batch[f"{name}_mask"][1] = False
    probabilities = model.generate_set(**batch).probabilities
    torch.testing.assert_close(probabilities[1], model.head.prior_logits.sigmoid())
    for name in SIZES:
        perturbed = model.generate_set(**batch | {name: 3 - batch[name]}).probabilities
        assert not torch.allclose(perturbed[0], probabilities[0], atol=1e-6, rtol=0)


def test_set_probabilities_sum_to_one_and_to_the_marginals(recipe):
    model = create_model(recipe, label_groups={"mood": ["a", "b"]})
    batch = create_tiny_batch(2, absent=0.2, longest=4)
    set_probabilities = enumerate_probabilities(model, batch)
    torch.testing.assert_close(set_probabilities.sum(1), torch.ones(2))
    torch.testing.assert_close(set_probabilities @ enumerate_sets(4).float(), model.generate_set(**batch).probabilities)


@pytest.mark.parametrize(("modality_count", "bfloat16"), [(1, False), (3, True)])
def test_every_parameter_has_a_gradient_with_absent_modalities_and_ignored_labels(recipe, modality_count, bfloat16):
    model = create_model(recipe, modalities=MODALITIES[:modality_count]).train()
    batch = create_tiny_batch(8, absent=0.4, longest=6)
    batch = {key: value for key, value in batch.items() if key.removesuffix("_mask") in model.config.modality_names}
    labels = torch.tensor([[1, 0, -100, 1], [0, 0, 0, 0], [0.3, 1, 1, 1], [-100] * 4] * 2)
    with torch.autocast("cpu", enabled=bfloat16):
        loss = model(**batch, labels=labels).loss
    loss.backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_matches_cpu(recipe):
    model = create_model(recipe)
    batch = create_tiny_batch(longest=8)
    cuda_model = copy.deepcopy(copy.deepcopy(model).cuda())
    probabilities = cuda_model.generate_set(**batch).probabilities
    torch.testing.assert_close(probabilities.cpu(), model.generate_set(**batch).probabilities, atol=2e-3, rtol=0)
    with torch.autocast("cuda", torch.bfloat16):
        loss = cuda_model.train()(**batch, labels=torch.eye(6, 4)).loss
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in cuda_model.parameters())
