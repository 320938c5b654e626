"""Tiny models and batches for tests."""

import itertools

import torch
from transformers import AutoModel, BertConfig, BertModel, BertTokenizer

import mmseq2set

SIZES = {"text": 7, "video": 3, "audio": 5}
WORDS = ["we", "won", "lost", "the", "game", "today", "wow", "so", "very", "!"]
VOCABULARY = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}


def create_tiny_model(decoder="set", labels=4, preset="default", seed=0, sharpen=3.0, **fields):
    """Return a random model whose distributions are far from uniform. Its tuned encoders keep their weights."""
    torch.manual_seed(seed)
    default_fields = {
        "modalities": [{"name": name, "size": size} for name, size in SIZES.items()],
        "hidden_size": 16,
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "encoder_layers": 2,
        "decoder_layers": 2,
    }
    id2label = {label_id: f"l{label_id}" for label_id in range(labels)}
    config = mmseq2set.MMS2SConfig.from_preset(preset, decoder=decoder, id2label=id2label, **default_fields | fields)
    model = AutoModel.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".tuned." in name:
                continue
            if "bias" in name or "prior" in name or "norm" in name:
                parameter += torch.randn_like(parameter) * 0.2
            elif name.startswith("head.out") or ".merge." in name:
                parameter *= sharpen
        if decoder in ("probe", "union"):
            model.head.prior_logits.normal_()
    return model


def create_tiny_batch(rows=6, seed=0, absent=0.3, longest=30):
    """Return unaligned modalities, each absent from a fraction `absent` of the rows."""
    generator = torch.Generator().manual_seed(seed)
    batch = {}
    for name, size in SIZES.items():
        lengths = torch.randint(1, longest + 1, (rows,), generator=generator)
        lengths *= torch.rand(rows, generator=generator) >= absent
        batch[name] = torch.randn(rows, longest, size, generator=generator)
        batch[f"{name}_mask"] = torch.arange(longest) < lengths[:, None]
    return batch


def enumerate_sets(label_count):
    return torch.tensor(list(itertools.product([False, True], repeat=label_count)))


@torch.no_grad()
def enumerate_probabilities(model, batch):
    """Return the [rows, 2 ** labels] probability of each of `enumerate_sets`, from `set_log_prob`."""
    sets = enumerate_sets(model.config.num_labels)
    row_count = len(batch["text"])
    repeated_batch = {name: tensor.repeat_interleave(len(sets), 0) for name, tensor in batch.items()}
    return model.set_log_prob(labels=sets.repeat(row_count, 1), **repeated_batch).exp().view(row_count, -1)


def save_tiny_bert(directory, seed=0):
    torch.manual_seed(seed)
    config = BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=24,
        max_position_embeddings=32,
        initializer_range=0.2,
    )
    BertModel(config).save_pretrained(directory)
    BertTokenizer(vocab=VOCABULARY).save_pretrained(directory)
    return str(directory)
