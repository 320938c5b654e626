"""A reference implementation that follows the paper literally: one row, one prefix and one head at a time."""

import math

import torch


class ReferenceModel:
    def __init__(self, model, row):
        """Take only the weights and the config of `model`. `row` has each modality's `[positions, size]` features."""
        self.weights = {name: weight.double() for name, weight in model.state_dict().items()}
        self.config = model.config
        self.stop_id = model.config.num_labels
        self.memories = [
            self.encode_modality(index, row[name].double()) for index, name in enumerate(self.config.modality_names)
        ]

    def apply_linear(self, name, states):
        return states @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def apply_norm(self, name, states):
        centered = states - states.mean(-1, keepdim=True)
        normalized = centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return normalized * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def apply_attention(self, queries, keys, values, is_causal=False):
        outputs = []
        heads = (tensor.chunk(self.config.num_attention_heads, -1) for tensor in (queries, keys, values))
        for head_queries, head_keys, head_values in zip(*heads, strict=True):
            scores = head_queries @ head_keys.T / math.sqrt(head_queries.shape[1])
            if is_causal:
                scores = scores + torch.full_like(scores, -math.inf).triu(1)
            outputs.append(scores.softmax(-1) @ head_values)
        return torch.cat(outputs, -1)

    def apply_self_attention(self, prefix, states, is_causal=False):
        queries, keys, values = self.apply_linear(f"{prefix}qkv", states).chunk(3, -1)
        return self.apply_linear(f"{prefix}out", self.apply_attention(queries, keys, values, is_causal))

    def apply_feed_forward(self, layer, states):
        intermediate = self.apply_linear(f"{layer}.feed_forward.widen", states).relu()
        output = self.apply_linear(f"{layer}.feed_forward.narrow", intermediate)
        return self.apply_norm(f"{layer}.feed_forward.norm", output + states)

    def add_positions(self, states):
        position_count, size = states.shape
        embeddings = torch.zeros_like(states)
        for position in range(position_count):
            for index in range(0, size, 2):
                embeddings[position, index] = math.sin(position / 10000 ** (index / size))
                embeddings[position, index + 1] = math.cos(position / 10000 ** (index / size))
        return states + embeddings

    def encode_modality(self, modality_index, features):
        """Eq. 7."""
        states = self.add_positions(self.apply_linear(f"backbones.{modality_index}.project", features))
        for layer_index in range(self.config.encoder_layers):
            layer = f"fusion.encoders.{modality_index}.{layer_index}"
            states = self.apply_norm(f"{layer}.norm", self.apply_self_attention(f"{layer}.", states) + states)  # Eq. 2
            states = self.apply_feed_forward(layer, states)  # Eq. 3
        return states

    def decode_layer(self, layer_index, states):
        layer = f"head.layers.{layer_index}"
        attended = self.apply_self_attention(f"head.over_labels.{layer_index}.", states, is_causal=True)
        states = self.apply_norm(f"{layer}.state_norm", attended + states)  # Eq. 8
        outputs = []
        for index, memory in enumerate(self.memories):  # Eq. 9
            keys, values = self.apply_linear(f"{layer}.keys_values.{index}", memory).chunk(2, -1)
            attended = self.apply_attention(self.apply_linear(f"{layer}.queries.{index}", states), keys, values)
            outputs.append(self.apply_linear(f"{layer}.outputs.{index}", attended))
        merge_weight = torch.cat([self.weights[f"{layer}.merge.{index}.weight"] for index in range(len(outputs))], 1)
        merged = []
        for modality_states in torch.stack(outputs, 1):
            if self.config.fusion == "attention":
                modality_states = self.apply_self_attention(f"{layer}.modality_", modality_states)  # Eq. 10
            merged.append(merge_weight @ modality_states.flatten())  # Eq. 11
        states = self.apply_norm(f"{layer}.norm", torch.stack(merged) + states)  # Eq. 12
        return self.apply_feed_forward(layer, states)  # Eq. 13

    def compute_next_probabilities(self, prefix):
        states = self.add_positions(self.weights["head.embed.weight"][[self.stop_id, *prefix]])
        for layer_index in range(self.config.decoder_layers):
            states = self.decode_layer(layer_index, states)
        mask = torch.tensor([-math.inf if token_id in prefix else 0 for token_id in range(self.stop_id + 1)])  # Eq. 15
        return (self.apply_linear("head.out", states[-1]) + mask).softmax(-1).tolist()  # Eq. 14

    def search_beams(self, label_ids=None):
        """Return `(sequence, probability)` pairs: the best sequences, or the best orders of `label_ids`."""
        token_ids = set(range(self.stop_id + 1) if label_ids is None else label_ids)
        beams = [((), 1.0)]
        while any(self.stop_id not in sequence for sequence, _ in beams):
            candidates = []
            for sequence, probability in beams:
                if self.stop_id in sequence:
                    candidates.append((sequence, probability))
                    continue
                next_probabilities = self.compute_next_probabilities(sequence)
                for token_id in token_ids - set(sequence) or {self.stop_id}:
                    candidates.append(((*sequence, token_id), probability * next_probabilities[token_id]))
            beams = sorted(candidates, key=lambda beam: -beam[1])[: self.config.beam_size]
        return beams

    def compute_set_probability(self, label_ids):
        """Algorithm 1, before its logarithm."""
        return sum(probability for _, probability in self.search_beams(label_ids))

    def predict_sets(self):
        """Algorithm 2."""
        sets = {frozenset(sequence[:-1]) for sequence, _ in self.search_beams()}
        return {label_ids: self.compute_set_probability(label_ids) for label_ids in sets}
