"""Train, save and load a model with a custom fusion and a custom head.

python examples/own_fusion.py [OUTPUT_DIR]
"""

import sys

import torch
from torch import nn
from transformers import AutoModel

import mmseq2set


@mmseq2set.register_fusion("gated")
class GatedFusion(nn.Module):
    """Mean-pools each modality, and sums the results with learned gates."""

    output_names = ("joint",)

    def __init__(self, config):
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, inputs):
        joint = 0
        has_input = False
        for states, mask in inputs.values():  # [rows, positions, hidden_size] and [rows, positions]
            mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)
            joint = joint + self.gate(mean).sigmoid() * mean
            has_input = has_input | mask.any(1)
        return {"joint": (joint[:, None], has_input[:, None])}


@mmseq2set.register_head("mlp")
class MlpHead(nn.Module):
    def __init__(self, config, intermediate_size=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(config.hidden_size, intermediate_size), nn.GELU(), nn.Linear(intermediate_size, config.num_labels)
        )

    def forward(self, inputs):
        states, _ = inputs["joint"]
        return self.layers(states[:, 0])  # [rows, labels] logits


if __name__ == "__main__":
    output_directory = sys.argv[1] if len(sys.argv) > 1 else None
    result = mmseq2set.train(
        "generated", output_dir=output_directory, model={"fusion": "gated"}, decoder="mlp", max_steps=250
    )
    model = AutoModel.from_pretrained(result.output_dir)  # the classes above must be registered first
    print(f"Test micro-F1 on generated data: {mmseq2set.evaluate(model, 'generated', brief=True)['micro_f1']:.3f}")
    print(model.generate_set(text=torch.randn(1, 5, 24)).labels)
