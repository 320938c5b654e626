"""The systems of other papers, registered as fusions and heads in the same way as a custom one."""

from . import aligned_fusions, drs2s, heads, misa, mmin, mult

__all__ = ["aligned_fusions", "drs2s", "heads", "misa", "mmin", "mult"]
