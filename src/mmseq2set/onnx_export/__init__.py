"""Exports a model as ONNX graphs, which run without PyTorch."""

import os
from importlib.util import find_spec

# ONNX Runtime reads this when it is imported, and otherwise sends usage data.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
    raise ImportError("Exporting needs more packages. Run: pip install 'mmseq2set[export]'")

from .export import export_model

__all__ = ["export_model"]
