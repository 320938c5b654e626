"""Prediction: the pipeline, its inputs and output files, timelines, explanations and active learning."""

# Importing transformers registers the pipeline of this package (see `mmseq2set/__init__.py`), so it must come first.
import transformers  # noqa: F401
