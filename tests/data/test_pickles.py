import argparse
import os
import pickle
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch

from mmseq2set.data.pickles import load_pickle


class Call:
    """Unpickles as `function(*arguments)`, followed by `__setstate__(state)`."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def save_with_numpy(value, path):
    with path.open("wb") as file:
        np.save(file, value)


SAVERS = {
    **{
        f"pickle {protocol}": lambda value, path, protocol=protocol: path.write_bytes(pickle.dumps(value, protocol))
        for protocol in (2, 4, 5)
    },
    "torch": torch.save,
    "old torch": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "npy": save_with_numpy,
}


@pytest.mark.parametrize("saver", SAVERS)
def test_plain_data_round_trips(saver, tmp_path):
    grid = np.arange(24.0).reshape(2, 3, 4)
    arrays = [grid, grid.T, grid.transpose(1, 0, 2), grid.astype(">f4"), np.array(["é", "bc"]), np.empty((0, 3))]
    arrays += [np.array([b"a"]), np.array([None, "a"]), grid > 3, np.float32(0.5), np.str_("a")]
    tensor = torch.from_numpy(grid)
    tensors = [tensor, tensor[1, :, ::2].T, tensor.half(), tensor.long()[0, 0, 1], torch.empty(0)]
    containers = [OrderedDict(a={1}), defaultdict(list, a=[b""]), argparse.Namespace(a=1)]
    SAVERS[saver]({"arrays": arrays + tensors, "containers": containers}, tmp_path / "file")
    loaded = load_pickle(tmp_path / "file")
    for actual, expected in zip(loaded["arrays"], arrays + [tensor.numpy() for tensor in tensors], strict=True):
        np.testing.assert_array_equal(actual, expected)
        assert np.shape(actual) == expected.shape
    assert loaded["containers"][:2] == containers[:2] and loaded["containers"][2].a == 1


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("saver", SAVERS)
def test_file_never_runs_code(saver, nested, tmp_path):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    call = Call(torch.storage._load_from_bytes, pickle.dumps(call)) if nested else call
    SAVERS[saver]({"train": call}, tmp_path / "file")
    with pytest.raises(ValueError, match=r"mkdir.*never loaded"):
        load_pickle(tmp_path / "file")
    assert not (tmp_path / "ran").exists()


RECONSTRUCT, EMPTY = np.empty(0).__reduce__()[:2]


@pytest.mark.parametrize(
    "call",
    [
        Call(np.ndarray, (1,), np.dtype(object), bytes(8)),
        Call(np._core.multiarray.scalar, np.dtype(object), bytes(8)),
        Call(RECONSTRUCT, *EMPTY, state=(1, (9,), np.dtype(object), False, [])),
        Call(RECONSTRUCT, *EMPTY, state=(1, (1,), np.dtype("O,O"), False, bytes(16))),
        *(Call(torch._utils._rebuild_tensor_v2, np.ones(size), 0, (9,), (1,), False, None) for size in (0, 2)),
    ],
)
def test_out_of_bounds_array_is_rejected(call, tmp_path):
    (tmp_path / "file").write_bytes(pickle.dumps(call, 5))
    with pytest.raises(ValueError, match=r"damaged|never loaded"):
        load_pickle(tmp_path / "file")


@pytest.mark.parametrize("saver", SAVERS)
def test_truncated_file_is_reported(saver, tmp_path):
    SAVERS[saver](torch.ones(500), tmp_path / "file")
    os.truncate(tmp_path / "file", 1500)
    with pytest.raises(ValueError, match="file is damaged or incomplete"):
        load_pickle(tmp_path / "file")
