"""Finds where the speaker changes in mono audio, with pyannote's `segmentation-3.0` (Plaquet and Bredin, 2023)."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.pretrained import explain_hub_errors
from .recordings import SAMPLING_RATE

logger = logging.getLogger(__name__)

MODEL_NAME = "onnx-community/pyannote-segmentation-3.0"
MODEL_REVISION = "733a93b6473d019a773298e08cefa686894b1854"

FRAME_SAMPLES = 270
RECEPTIVE_FIELD_SAMPLES = 991
MIN_TURN_FRAMES = 12  # 0.2 seconds
MIN_UTTERANCE_SAMPLES = SAMPLING_RATE  # a shorter utterance is not examined
PADDING_MULTIPLE = 2 * SAMPLING_RATE  # utterances of the same padded length are one batch

# The classes are silence, each of three speakers alone, and each pair of them.
SILENCE_CLASS = 0
MAX_SINGLE_SPEAKER_CLASS = 3

# The names of the exported graph's constants: the sinc filters, and each LSTM layer's bias, which precedes its weights.
_FILTERS_NAME = "/sincnet/conv1d.0/Concat_2_output_0"
_LSTM_BIAS_IDS = (783, 826, 869, 912)
_LINEAR_WEIGHT_IDS = {"linear.0": 915, "linear.1": 916, "classifier": 917}


class SegmentationNetwork(nn.Module):
    """pyannote's PyanNet: SincNet, four bidirectional LSTM layers and a classifier over the sets of active speakers."""

    def __init__(self) -> None:
        super().__init__()
        self.input_norm = nn.InstanceNorm1d(1, affine=True)
        self.conv1d = nn.ModuleList([nn.Conv1d(1, 80, 251, 10, bias=False), nn.Conv1d(80, 60, 5), nn.Conv1d(60, 60, 5)])
        self.norm1d = nn.ModuleList(nn.InstanceNorm1d(size, affine=True) for size in (80, 60, 60))
        self.lstm = nn.LSTM(60, 128, 4, batch_first=True, bidirectional=True)
        self.linear = nn.ModuleList([nn.Linear(256, 128), nn.Linear(128, 128)])
        self.classifier = nn.Linear(128, 7)

    def forward(self, samples: Tensor) -> Tensor:
        """Return the [rows, frames, classes] logits for [rows, samples] at 16 kHz."""
        hidden_states = self.input_norm(samples[:, None])
        for layer_index, (convolution, norm) in enumerate(zip(self.conv1d, self.norm1d, strict=True)):
            hidden_states = convolution(hidden_states)
            if layer_index == 0:
                hidden_states = hidden_states.abs()
            hidden_states = F.leaky_relu(norm(F.max_pool1d(hidden_states, 3)))
        hidden_states, _ = self.lstm(hidden_states.mT)
        for linear in self.linear:
            hidden_states = F.leaky_relu(linear(hidden_states))
        return self.classifier(hidden_states)


@torch.no_grad()
def find_speaker_changes(utterances: Sequence[np.ndarray], device: torch.device) -> list[list[float]]:
    """Find the times at which another speaker takes over within each utterance.

    Args:
        utterances: Samples at `SAMPLING_RATE`, of up to about 20 seconds each. Their results are independent.
        device: Where to run the network.

    Returns:
        For each utterance, the changes in seconds from its start. There are none if the weights cannot be downloaded.
    """
    indices_by_length = defaultdict(list)
    for index, samples in enumerate(utterances):
        if len(samples) >= MIN_UTTERANCE_SAMPLES:
            indices_by_length[-(-len(samples) // PADDING_MULTIPLE) * PADDING_MULTIPLE].append(index)
    changes: list[list[float]] = [[] for _ in utterances]
    network = load_network(device) if indices_by_length else None
    if network is None:
        return changes
    for length, indices in indices_by_length.items():
        # Repeating the samples, unlike adding silence, keeps the statistics that the network normalizes by.
        batch = torch.from_numpy(np.stack([np.resize(utterances[index], length) for index in indices]))
        with torch.autocast(device.type, enabled=False):
            frame_classes = network(batch.to(device)).argmax(-1).cpu().numpy()
        for index, classes in zip(indices, frame_classes, strict=True):
            frames = find_change_frames(classes[: (len(utterances[index]) - RECEPTIVE_FIELD_SAMPLES) // FRAME_SAMPLES])
            changes[index] = [(frame * FRAME_SAMPLES + RECEPTIVE_FIELD_SAMPLES / 2) / SAMPLING_RATE for frame in frames]
    return changes


def find_change_frames(classes: np.ndarray) -> list[int]:
    """Return the first frame of each turn after the first, given the network's class for each frame.

    Turns are divided in the pause between them. Where they overlap, the longer one keeps the overlap, since a short
    remark would be drowned by it.
    """
    single_speaker_frames = np.flatnonzero((classes != SILENCE_CLASS) & (classes <= MAX_SINGLE_SPEAKER_CLASS))
    turns = [list(frames) for _, frames in groupby(single_speaker_frames.tolist(), classes.__getitem__)]
    change_frames = []
    for previous, turn in pairwise(turn for turn in turns if len(turn) >= MIN_TURN_FRAMES):
        if classes[previous[0]] == classes[turn[0]]:
            continue
        gap_start = previous[-1] + 1
        if (classes[gap_start : turn[0]] <= MAX_SINGLE_SPEAKER_CLASS).all():
            change_frames.append((gap_start + turn[0]) // 2)
        else:
            change_frames.append(turn[0] if len(previous) > len(turn) else gap_start)
    return change_frames


def download_weights() -> str:
    """Return the path of the network's ONNX file in the Hub cache, and download it if it is not there."""
    with explain_hub_errors(MODEL_NAME):
        return hf_hub_download(MODEL_NAME, "onnx/model.onnx", revision=MODEL_REVISION)


@lru_cache(1)
def load_network(device: torch.device) -> SegmentationNetwork | None:
    """Load the weights of the ONNX export into torch. If they cannot be downloaded, log that and return None."""
    import onnx

    try:
        initializers = onnx.load(download_weights()).graph.initializer
    except OSError as error:
        logger.warning("Utterances end at pauses only, and not where the speaker changes. %s", error)
        return None
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in initializers}
    weights = {name.removeprefix("sincnet.").replace("wav_norm1d", "input_norm"): constants[name] for name in constants}
    weights["conv1d.0.weight"] = constants[_FILTERS_NAME]
    for name, weight_id in _LINEAR_WEIGHT_IDS.items():
        weights[f"{name}.weight"] = constants[f"onnx::MatMul_{weight_id}"].T
    for layer_index, bias_id in enumerate(_LSTM_BIAS_IDS):
        biases, input_weights, hidden_weights = (constants[f"onnx::LSTM_{bias_id + offset}"] for offset in range(3))
        input_biases, hidden_biases = np.split(biases, 2, axis=1)
        arrays = {
            "weight_ih": input_weights,
            "weight_hh": hidden_weights,
            "bias_ih": input_biases,
            "bias_hh": hidden_biases,
        }
        for name, directions in arrays.items():
            for suffix, array in zip(("", "_reverse"), directions, strict=True):
                input_gate, output_gate, forget_gate, cell_gate = np.split(array, 4)
                gates = np.concatenate([input_gate, forget_gate, cell_gate, output_gate])
                weights[f"lstm.{name}_l{layer_index}{suffix}"] = gates
    with torch.inference_mode(False):
        with torch.device("meta"):
            network = SegmentationNetwork()
        network.load_state_dict({name: torch.tensor(weights[name]) for name in network.state_dict()}, assign=True)
        return network.to(device).eval()
