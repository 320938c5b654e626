"""Reads users' tables, prepares them as data sets, and writes tables."""

from .inputs import read_inputs
from .prepare import prepare_table
from .reading import ReadOptions, read_table

__all__ = ["ReadOptions", "prepare_table", "read_inputs", "read_table"]
