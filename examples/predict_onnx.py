"""Predicts texts with an exported model. It needs onnxruntime and tokenizers, and neither PyTorch nor this package.

mmseq2set export starter --output starter-onnx
python examples/predict_onnx.py starter-onnx "Thank you so much!" "I miss her."
"""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this when it is imported.

import onnxruntime
from tokenizers import Tokenizer

directory = Path(sys.argv[1])
config = json.loads((directory / "export.json").read_bytes())
tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
    tokenizer = tokenizer.compile()
text_modality = next(modality for modality in config["modalities"].values() if modality["kind"] == "text")
emoji_names = str.maketrans(text_modality.get("emoji_names", {}))
encodings = tokenizer.encode_batch([text.translate(emoji_names) for text in sys.argv[2:]])
inputs = {
    "input_ids": [encoding.ids for encoding in encodings],
    "attention_mask": [encoding.attention_mask for encoding in encodings],
}
(batch_probabilities,) = onnxruntime.InferenceSession(directory / "model.onnx").run(["probabilities"], inputs)

thresholds = dict(zip(config["labels"], config["thresholds"], strict=True))
for row_probabilities in batch_probabilities.tolist():
    probabilities = dict(zip(config["labels"], row_probabilities, strict=True))
    selected = {label for label in probabilities if probabilities[label] > thresholds[label]}
    for group in config["groups"].values():
        if not config["thresholds_apply_in_groups"]:
            selected -= set(group)
        selected.add(max(group, key=probabilities.get))
    labels = [label for label in probabilities if label in selected]
    print(json.dumps({"labels": labels, "probabilities": probabilities}))
