"""Reads a prepared directory with pyarrow only, independently of the package."""

import numpy as np
import pyarrow.parquet as pq


def read_rows(directory, config="default"):
    """Return every row, with an additional key `split`."""
    return [
        row | {"split": split}
        for split in ("train", "validation", "test")
        for path in directory.glob(f"data/{config}-{split}-*.parquet")
        for row in pq.read_table(path).to_pylist()
    ]


def assert_sequence_equal(actual, expected):
    """An all-zero sequence is stored as None, and a non-finite value as zero."""
    if expected is None or not expected.any():
        assert actual is None
    else:
        np.testing.assert_allclose(actual, np.nan_to_num(expected, posinf=0, neginf=0), atol=1e-5, strict=False)
        assert len(actual) == len(expected)
