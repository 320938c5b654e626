"""Prepares MINE from its released features or its raw posts."""

from .prepare import prepare_mine

__all__ = ["prepare_mine"]
