"""Prepares CMU-MOSEI from the SDK's files, the published pickles or the raw clips."""

from .prepare import prepare_mosei

__all__ = ["prepare_mosei"]
