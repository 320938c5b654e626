"""Predict sets of emotions and intentions from text, audio, images and video, any of which may be missing."""

from importlib import import_module
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

# The module of each public name. It is imported on first use, so `--help` and the data readers never import torch.
_PUBLIC_MODULES = {
    "MMS2SConfig": "model.configuration_mms2s",
    "MMS2SModel": "model.modeling_mms2s",
    "MMS2SProcessor": "model.processing_mms2s",
    "SetScores": "evaluation.evaluate_metric",
    "TrainingConfig": "training.arguments",
    "average": "training.ensembling",
    "benchmark": "benchmarking.run",
    "audit": "training.label_audit",
    "compare": "evaluation.comparison",
    "download_model": "offline",
    "evaluate": "evaluation.report",
    "export_model": "onnx_export",
    "fit_decision_rule": "training.fitting",
    "fit_normalisation": "training.fitting",
    "load_custom_modules": "hub.custom_modules",
    "model_card": "hub.card",
    "open_dataset": "data.dataset",
    "plot_answer": "inference.plotting",
    "prepare_mine": "data.mine",
    "prepare_mosei": "data.mosei",
    "prepare_table": "data.tables",
    "register_fusion": "model.registry",
    "register_head": "model.registry",
    "set_scores": "evaluation.metrics",
    "push_dataset": "hub.data",
    "push_model": "hub.models",
    "summarize": "summaries",
    "train": "training.trainer",
}
__version__ = "0.3.0"
STARTER = str(Path(__file__).parent / "starter")  # the model that ships with the package
__all__ = ["STARTER", *_PUBLIC_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PUBLIC_MODULES[name]}"), name)


# For the same reason, the Auto classes are registered only once transformers is imported, before or after this package.
register_post_import_hook(lambda _: import_module(f"{__name__}.registration"), "transformers")
