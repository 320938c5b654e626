"""What `Head` adds to a decoder: top sets that agree with the marginals, recall rules, ensembles and adapters."""

import copy

import pytest
import torch
from tiny import create_tiny_batch, create_tiny_model
from torch import nn

from mmseq2set.model.configuration_mms2s import BUILT_IN_HEADS
from mmseq2set.model.decision_rules import DECISIONS


def create_ensemble(**fields):
    member_fields = create_tiny_model(**fields).config.get_member_fields()
    return create_tiny_model(members=[member_fields, member_fields])


def assert_top_sets_agree_with_marginals(output, labels):
    rows = zip(output.top_sets, output.top_set_probabilities, output.probabilities.tolist(), strict=True)
    for sets, probabilities, marginals in rows:
        assert probabilities and probabilities == sorted(probabilities, reverse=True)
        for label, marginal in zip(labels, marginals, strict=True):
            mass_with_label = sum(value for names, value in zip(sets, probabilities, strict=True) if label in names)
            assert mass_with_label <= marginal + 1e-5
            assert sum(probabilities) - mass_with_label <= 1 - marginal + 1e-5


@pytest.mark.parametrize("label_count", [4, 9])
@pytest.mark.parametrize("decoder", ["set", "sequence"])
@pytest.mark.parametrize("decision", ["threshold", "most_probable", "expected_f1"])
def test_top_sets_agree_with_the_marginal_head(decoder, label_count, decision):
    model = create_tiny_model(decoder, label_count, marginal_head=True, label_groups={"mood": ["l0", "l1"]})
    batch = create_tiny_batch(12)
    output = model.generate_set(decision, **batch)
    assert_top_sets_agree_with_marginals(output, model.config.labels)
    unlisted = model.generate_set(decision, top_k=0, **batch)
    assert output.labels == unlisted.labels
    torch.testing.assert_close(output.probabilities, unlisted.probabilities)


@torch.no_grad()
def test_most_probable_rule_selects_the_decoder_mode_and_lists_it_first():
    model = create_tiny_model(marginal_head=True)
    encoder_output = model.encode(**create_tiny_batch(24))
    prediction = model.head.predict_sets(encoder_output, DECISIONS["most_probable"], top_k=3)
    assert prediction.multi_hot.equal(model.head.compute_distribution(encoder_output).sets[:, 0])
    assert prediction.multi_hot.equal(prediction.top_sets[:, 0])


def test_top_sets_of_an_ensemble_agree_with_its_marginals():
    ensemble = create_ensemble(marginal_head=True)
    assert_top_sets_agree_with_marginals(ensemble.generate_set(**create_tiny_batch()), ensemble.config.labels)


@pytest.mark.parametrize("decoder", BUILT_IN_HEADS)
def test_pooled_output_of_an_ensemble_is_that_of_its_first_member(decoder):
    ensemble = create_ensemble(decoder=decoder)
    batch = create_tiny_batch()
    expected = ensemble.head.members[0](**batch, output_hidden_states=True).pooler_output
    torch.testing.assert_close(ensemble(**batch, output_hidden_states=True).pooler_output, expected)


def test_recall_threshold_follows_the_modalities_of_each_row():
    model = create_tiny_model("sigmoid", recall_thresholds=[0.5] * 90)
    model.config.recall_thresholds_by_modalities = {"text": [0.0] * 90, "text+audio": [1.0] * 90, "audio": [0.5] * 50}
    inputs = {"text": torch.randn(3, 7), "audio": torch.randn(3, 5)}
    masks = {"text_mask": torch.tensor([1, 1, 0]), "audio_mask": torch.tensor([0, 1, 0])}
    output = model.generate_set(recall=0.9, **inputs, **masks)
    assert output.multi_hot.tolist() == [[True] * 4, [False] * 4, (output.probabilities[2] >= 0.5).tolist()]
    with pytest.raises(ValueError, match=r"no thresholds for a recall.*'video'"):
        model.generate_set(recall=0.9, video=torch.randn(1, 3))
    with pytest.raises(ValueError, match=r"'audio'.*more than 0\.5"):
        model.generate_set(recall=0.9, audio=torch.randn(1, 5))


@pytest.mark.parametrize("row_count", [3, 200])
@pytest.mark.parametrize("decoder", BUILT_IN_HEADS)
@torch.no_grad()
def test_lora_adapters_match_their_merged_weights(decoder, row_count):
    peft = pytest.importorskip("peft")
    model = create_tiny_model(decoder, sharpen=1)
    target_modules = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    target_modules += ["embed"] if decoder != "probe" else []
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=target_modules, init_lora_weights=False))
    batch = create_tiny_batch(row_count, longest=3)
    expected = copy.deepcopy(adapted).merge_and_unload().eval()(**batch).probabilities
    torch.testing.assert_close(adapted.eval()(**batch).probabilities, expected, atol=1e-3, rtol=0)
