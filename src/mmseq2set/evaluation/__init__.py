"""Metrics, confidence intervals and reports. Only `model_predictions` imports torch."""
