"""Loads pickles, torch files and `.npy` files without running code from them.

A file may refer only to the globals in `_ALLOWED_GLOBALS`. NumPy's own constructors are replaced too, since `ndarray`
and `dtype` can be made to read raw bytes as object pointers. Tensors are loaded as NumPy arrays, without torch.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy

_TORCH_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}

_StorageLoader = Callable[[str, np.dtype, int], np.ndarray]  # (key, dtype, element_count) -> flat array


def load_pickle(path: Path) -> Any:
    """Return the content of a pickle, torch file or `.npy` file. A numeric `.npy` array is memory-mapped.

    Raises:
        ValueError: If the file refers to anything but plain data, is damaged, or does not fit in memory.
    """
    with path.open("rb") as file:
        prefix = file.read(len(npy.MAGIC_PREFIX))
        file.seek(0)
        try:
            if prefix == npy.MAGIC_PREFIX:
                return _load_npy(file, path)
            return _load_torch_zip(file) if prefix.startswith(b"PK") else _load_stream(file)
        except _ForbiddenObjectError as error:
            raise ValueError(
                f"{path.name} refers to {error}, which is not plain data and is never loaded. Save it again with only "
                "dicts, lists, numbers, strings, arrays and tensors."
            ) from None
        except MemoryError:
            raise ValueError(f"{path.name} does not fit in memory. A pickle cannot be read in parts.") from None
        except Exception as error:  # a damaged pickle can raise any exception
            raise ValueError(f"{path.name} is damaged or incomplete ({error!r:.200}). Download it again.") from error


class _ForbiddenObjectError(Exception):
    """The file refers to an object outside the allowlist."""


class _SafeDtype:
    """Replaces `numpy.dtype`. It takes only a scalar type and its byte order from the file."""

    def __init__(self, name: str, *_: object) -> None:
        self.dtype = np.dtype(str(name))
        if self.dtype.kind not in "biufSUO":
            raise _ForbiddenObjectError(f"an array of type {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _SafeArray(np.ndarray):
    """Validates the pickled state before NumPy reads it."""

    def __setstate__(self, state: Any) -> None:
        *_, shape, safe_dtype, is_fortran, data = state
        dtype = safe_dtype.dtype
        # NumPy trusts the length of a list of objects, and a second call frees memory that a view may still use.
        if self.size or (dtype.hasobject and (type(data) is not list or len(data) != math.prod(shape))):
            raise pickle.UnpicklingError("an array's content does not match its shape")
        super().__setstate__((1, shape, dtype, is_fortran, data))


def _build_array(
    data: bytes | bytearray | str,
    safe_dtype: _SafeDtype,
    shape: Sequence[int],
    order: Literal["C", "F"],
    axes: Sequence[int] | None = None,
) -> np.ndarray:
    buffer = data if isinstance(data, bytes | bytearray) else data.encode("latin1")
    array = np.frombuffer(buffer, safe_dtype.dtype)
    return array.reshape(shape, order=order) if axes is None else array.reshape(shape).transpose(axes)


def _build_tensor(
    storage: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int], *_: object
) -> np.ndarray:
    if type(storage) is not np.ndarray or storage.dtype.hasobject or (not storage.size and 0 not in shape):
        raise pickle.UnpicklingError("a tensor has no storage")
    # Unlike `as_strided`, the constructor checks that the view stays inside a non-empty storage.
    byte_strides = tuple(stride * storage.itemsize for stride in strides)
    return np.ndarray(tuple(shape), storage.dtype, storage, offset * storage.itemsize, byte_strides)


_NUMPY_GLOBALS = {
    "multiarray._reconstruct": lambda *_: _SafeArray(0),
    "multiarray.scalar": lambda dtype, data: _build_array(data, dtype, (), "C").item() if data else "",
    "numeric._frombuffer": _build_array,
}
_ALLOWED_GLOBALS: dict[str, object] = {
    **{f"numpy.{core}.{name}": value for core in ("core", "_core") for name, value in _NUMPY_GLOBALS.items()},
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_DTYPES.items()},
    **{f"builtins.{builtin.__name__}": builtin for builtin in (dict, list, set, frozenset, int, float)},
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "argparse.Namespace": SimpleNamespace,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "numpy.dtype": _SafeDtype,
    "numpy.ndarray": None,
    "torch.Size": tuple,
    "torch.device": lambda name, *_: name,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": _build_tensor,
    # torch's own function unpickles these bytes without restrictions.
    "torch.storage._load_from_bytes": lambda data: _load_stream(io.BytesIO(data)),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], load_storage: _StorageLoader | None = None) -> None:
        super().__init__(file, encoding="latin1")  # required for arrays that Python 2 pickled
        self.load_storage = load_storage
        self.storages: dict[str, np.ndarray] = {}

    def find_class(self, module: str, name: str) -> object:
        qualified_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if qualified_name not in _ALLOWED_GLOBALS:
            raise _ForbiddenObjectError(f"{qualified_name!r:.100}")
        return _ALLOWED_GLOBALS[qualified_name]

    def persistent_load(self, reference: Any) -> np.ndarray:
        _, dtype, key, _, element_count, *_ = reference
        if self.load_storage is None or dtype not in _STORAGE_DTYPES.values():
            raise _ForbiddenObjectError("an object outside the file")
        if key not in self.storages:
            self.storages[key] = self.load_storage(key, np.dtype(dtype), element_count)
        return self.storages[key]


def _load_npy(file: IO[bytes], path: Path) -> object:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    _, _, dtype = read_header(file)
    if not dtype.hasobject:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    array = _RestrictedUnpickler(file).load()
    return array.item() if array.ndim == 0 else array


def _load_torch_zip(file: IO[bytes]) -> object:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]

        def load_storage(key: str, dtype: np.dtype, _: int) -> np.ndarray:
            return np.frombuffer(archive.read(f"{root}/data/{key}"), dtype)

        with archive.open(f"{root}/data.pkl") as pickle_file:
            return _RestrictedUnpickler(pickle_file, load_storage).load()


def _load_stream(file: IO[bytes]) -> object:
    """Load a plain pickle, or torch's legacy format: five pickles, then the bytes of each storage."""
    first_object = _RestrictedUnpickler(file).load()
    if not isinstance(first_object, int) or first_object != _TORCH_MAGIC_NUMBER:
        return first_object
    for _ in ("protocol version", "system information"):
        _RestrictedUnpickler(file).load()
    unpickler = _RestrictedUnpickler(file, lambda _, dtype, element_count: np.zeros(element_count, dtype))
    content = unpickler.load()
    for key in _RestrictedUnpickler(file).load():
        storage = unpickler.storages[key]
        file.read(8)  # repeats the element count
        storage[:] = np.frombuffer(file.read(storage.nbytes), storage.dtype, len(storage))
    return content
