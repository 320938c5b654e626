"""Predicts and explains with the pipeline: `python examples/predict.py [MODEL]`. The default model is the starter."""

import sys

from transformers import pipeline

import mmseq2set

classify = pipeline("label-set-prediction", model=sys.argv[1] if len(sys.argv) > 1 else mmseq2set.STARTER)

texts = ["Thanks, that really made me laugh!", "I can't believe they cancelled it again.", "Where did you find this?"]
for text, prediction in zip(texts, classify(texts, explain=True), strict=True):
    print(text, prediction["labels"])
    for label, explanation in prediction["explanations"].items():
        probability = prediction["probabilities"][label]
        strongest_word = min(explanation["words"], key=lambda word: word["change"])
        print(f"  {label} {probability:.2f}, {strongest_word['change']:+.2f} without {strongest_word['word']!r}")
