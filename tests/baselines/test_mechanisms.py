"""The mechanism that distinguishes each baseline, as its paper describes it."""

import logging
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from scipy.stats import moment
from torch import nn

import mmseq2set
from mmseq2set.baselines import aligned_fusions, drs2s, heads, layers, misa, mmin, mult
from mmseq2set.model.head import EncoderOutput
from mmseq2set.model.labels import Targets

HIDDEN_SIZE = 8
MODALITY_NAMES = ("text", "audio", "video")


@pytest.fixture
def config():
    torch.manual_seed(0)
    return mmseq2set.MMS2SConfig(
        modalities=[{"name": name, "size": 1} for name in MODALITY_NAMES],
        num_labels=3,
        hidden_size=HIDDEN_SIZE,
        num_attention_heads=2,
        intermediate_size=12,
        dropout=0.0,
    )


def create_inputs(*lengths, row_count=2):
    return {
        name: (torch.randn(row_count, length, HIDDEN_SIZE), torch.ones(row_count, length, dtype=torch.bool))
        for name, length in zip(MODALITY_NAMES, lengths, strict=False)
    }


def record_outputs(modules, run):
    outputs = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: outputs.append(output)))
        run()
    return outputs


def train_module(module, compute_loss, step_count, learning_rate=0.02):
    optimizer = torch.optim.Adam(module.parameters(), learning_rate)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


def test_bilstm_matches_torch_on_packed_sequences():
    lstm = layers.BiLSTM(3, 4)
    reference = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
    backward_weights = {f"{name}_reverse": weight for name, weight in lstm.backwards.state_dict().items()}
    reference.load_state_dict(lstm.forwards.state_dict() | backward_weights)
    states = torch.randn(3, 5, 3)
    lengths = torch.tensor([5, 3, 1])
    packed_output, _ = reference(nn.utils.rnn.pack_padded_sequence(states, lengths, batch_first=True))
    expected, _ = nn.utils.rnn.pad_packed_sequence(packed_output, batch_first=True)
    mask = torch.arange(5) < lengths[:, None]
    torch.testing.assert_close(lstm(states, mask)[mask], expected[mask])


def test_early_fusion_sums_aligned_positions_and_warns_when_resampling(config, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mmseq2set"), "propagate", True)
    aligned_fusions._warn_unaligned.cache_clear()
    fusion = aligned_fusions.EarlyFusion(config)
    inputs = create_inputs(4, 4, 1)
    torch.testing.assert_close(fusion(inputs)["fused"][0], sum(states for states, _ in inputs.values()))
    assert not caplog.messages
    inputs = create_inputs(4, 2)
    expected = inputs["text"][0] + inputs["audio"][0].repeat_interleave(2, 1)
    torch.testing.assert_close(fusion(inputs)["fused"][0], expected)
    assert "needs aligned steps" in caplog.text


def test_mult_has_one_transformer_for_each_ordered_modality_pair(config):
    fusion = mult.MulT(config)
    lengths = (2, 5, 3)
    inputs = create_inputs(*lengths)
    input_states = [states.requires_grad_() for states, _ in inputs.values()]
    pairs = []
    for output in record_outputs(fusion.crossmodal, lambda: fusion(inputs)):
        gradients = torch.autograd.grad(output[0, 0, 0], input_states, allow_unused=True, retain_graph=True)
        source_names = [
            name
            for name, gradient in zip(MODALITY_NAMES, gradients, strict=True)
            if gradient is not None and gradient[0].any(-1).all()
        ]
        pairs.append((MODALITY_NAMES[lengths.index(output.shape[1])], *source_names))
    expected = [(target, source) for target in MODALITY_NAMES for source in MODALITY_NAMES if source != target]
    assert sorted(pairs) == sorted(expected)


def test_gmfn_graph_has_19_edges_with_input_dependent_efficacies():
    torch.manual_seed(0)
    graph = aligned_fusions.DynamicFusionGraph(3, HIDDEN_SIZE)
    singletons = [*torch.randn(3, 2, HIDDEN_SIZE)]
    (efficacies,) = record_outputs([graph.efficacies], lambda: graph(singletons))
    assert efficacies.shape == (2, 19) and not torch.allclose(*efficacies)
    assert not torch.allclose(*graph(singletons))
    nn.init.constant_(graph.efficacies[-1].bias, -50)  # with zero efficacies, no input reaches the output
    torch.testing.assert_close(*graph(singletons))


def test_gmfn_memory_matches_its_recurrence():
    retain, update, proposal = torch.randn(3, 2, 6, 4)
    mask = torch.arange(6) < torch.tensor([[6], [3]])
    memory = torch.zeros(2, 4)
    for index in range(6):
        new_memory = retain[:, index].sigmoid() * memory + update[:, index].sigmoid() * proposal[:, index].tanh()
        memory = new_memory.where(mask[:, index, None], memory)
    torch.testing.assert_close(aligned_fusions.compute_gated_memory(retain, update, proposal, mask), memory)


def test_raven_shifts_each_word_by_its_frames_up_to_the_threshold(config):
    fusion = aligned_fusions.RAVEN(config, threshold=0.02)
    inputs = create_inputs(3, 6, 3)
    words = inputs["text"][0]
    shifted, _ = fusion.shift_words(inputs)
    torch.testing.assert_close((shifted - words).norm(dim=-1), 0.02 * words.norm(dim=-1))
    inputs["audio"][0][:, 2] += 1  # the first frame of the second word
    assert (fusion.shift_words(inputs)[0] != shifted).any(-1).tolist() == [[False, True, False]] * 2


def test_misa_moment_discrepancy_matches_scipy():
    first, second = torch.rand(2, 20, 4)
    differences = [(first[:15].mean(0) - second[:15].mean(0)).numpy()]
    differences += [moment(first[:15].numpy(), order) - moment(second[:15].numpy(), order) for order in range(2, 6)]
    discrepancy = misa.compute_moment_discrepancy(first, second, torch.arange(20)[:, None] < 15)
    assert float(discrepancy) == pytest.approx(sum(map(np.linalg.norm, differences)), abs=1e-5)


@pytest.mark.parametrize("loss_name", ["similarity", "difference", "reconstruction"])
def test_each_misa_loss_reduces_its_error(config, loss_name):
    fusion = misa.MISA(config, **{"similarity": 0, "difference": 0, "reconstruction": 0, loss_name: 1})
    inputs = create_inputs(1, 1, 1, row_count=32)

    @torch.no_grad()
    def measure_error():
        vectors = torch.stack([encoder(*pair) for encoder, pair in zip(fusion.encoders, inputs.values(), strict=True)])
        shared = fusion.shared(vectors).sigmoid()
        private = fusion.private[0](vectors[0]).sigmoid()
        correlations = torch.cat([shared[0], private], 1).T.corrcoef()[:HIDDEN_SIZE, HIDDEN_SIZE:]
        return {
            "similarity": shared.mean(1).std(0).sum(),
            "difference": correlations.square().mean(),
            "reconstruction": (fusion.decoder(shared[0] + private) - vectors[0]).square().mean(),
        }[loss_name]

    initial_error = measure_error()
    train_module(fusion, lambda: fusion(inputs)[1], 30)
    assert measure_error() < initial_error / 2


def test_mmin_reconstructs_a_missing_modality(config):
    fusion = mmin.MMIN(config, layers=[32], blocks=2)
    states, mask = create_inputs(1, row_count=128)["text"]
    inputs = dict.fromkeys(MODALITY_NAMES, (3 * states, mask))
    fusion.encoders.requires_grad_(False)
    train_module(fusion, lambda: fusion(inputs)[1], 150, 0.01)
    without_audio = inputs | {"audio": (torch.zeros_like(states), ~mask)}
    ((imagined, _),) = record_outputs([fusion.forwards], lambda: fusion.eval()(without_audio))
    expected = fusion.encoders[1](*inputs["audio"])
    assert (imagined[:, HIDDEN_SIZE : 2 * HIDDEN_SIZE] - expected).square().mean() < 0.7 * expected.var(0).mean()


def test_ac_attends_beyond_its_kernel_with_separate_filters_for_each_label(config):
    head = heads.AttentionConvolution(config, kernel=2, filters=4)
    inputs = create_inputs(9)
    states = inputs["text"][0].requires_grad_()
    (convolved,) = record_outputs([head.convolution], lambda: head(inputs))
    assert torch.autograd.grad(convolved[0, 0, 0], states)[0][0, -1].any()
    head(inputs)[:, 1].sum().backward()
    assert head.convolution.weight.grad.view(3, -1).any(1).tolist() == [False, True, False]


def test_lsan_features_are_label_specific_in_both_attentions(config):
    head = heads.LSAN(config, 4)
    states, mask = create_inputs(5)["text"]
    for weight in (head.label_embeddings.weight, head.self_attention[-1].weight):
        features = head.compute_label_features(states, mask)
        weight.data[2] += 1
        assert (head.compute_label_features(states, mask) != features).any(-1).tolist() == [[False, False, True]] * 2


def test_lsan_applies_each_output_row_to_its_label(config):
    head = heads.LSAN(config, 4)
    inputs = create_inputs(5)
    all_logits = head.output(head.hidden(head.compute_label_features(*inputs["text"])).relu())
    torch.testing.assert_close(head(inputs), all_logits.diagonal(dim1=1, dim2=2))


def test_drs2s_learns_sets_from_the_reward_alone(config):
    head = drs2s.DRS2S(config, likelihood=0)
    labels = torch.tensor([[1.0, 0, 1], [0, 0, 1]]).repeat(32, 1)
    mask = torch.ones(64, 1, dtype=torch.bool)
    states = {"fused": (5 * create_inputs(1)["text"][0].repeat(32, 1, 1), mask)}
    targets = Targets.from_labels(labels, head.label_space)
    train_module(head, lambda: -head.compute_objective(EncoderOutput(states, mask), targets).mean(), 60, 0.01)
    with torch.no_grad():
        assert head.eval().compute_distribution(EncoderOutput(states, mask)).sets[:, 0].equal(labels.bool())


@pytest.mark.parametrize(
    ("by_frequency", "expected"), [(True, [[2, 0, 3, 3], [1, 2, 0, 3]]), (False, [[0, 2, 3, 3], [0, 1, 2, 3]])]
)
def test_drs2s_orders_targets_by_frequency_or_by_label_id(config, by_frequency, expected):
    head = drs2s.DRS2S(config, by_frequency=by_frequency)
    head.prior_logits.copy_(torch.tensor([-2, 1, 0]))
    sets = torch.tensor([[True, False, True], [True, True, True]])
    assert head.create_target_sequences(sets, 4).tolist() == expected
