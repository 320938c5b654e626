"""Summaries of predictions: how often each label occurs, by group and by period. Nothing here imports torch."""

from .dates import DATE_ORDERS, AmbiguousDateError
from .grouping import PERIODS, find_group_columns
from .summary import SUMMARY_SUFFIXES, Summary, summarize

__all__ = [
    "DATE_ORDERS",
    "PERIODS",
    "SUMMARY_SUFFIXES",
    "AmbiguousDateError",
    "Summary",
    "find_group_columns",
    "summarize",
]
