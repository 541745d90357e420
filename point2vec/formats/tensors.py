"""Files of `torch.save`, which are read weights-only: tensors, NumPy arrays and plain values."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.formats import base
from point2vec.formats.arrays import StoredArray, read_arrays
from point2vec.formats.base import Geometry, ReadOptions
from point2vec.utils.errors import UserError, require

SUFFIXES = (".pt", ".pth")
# What a pickle needs to rebuild NumPy's arrays and scalars, by module and name.
NUMPY_NAMES = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    # NumPy says here how it rebuilds its objects, so no private module needs naming.
    ("numpy._core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
    ("numpy._core.multiarray", "scalar"): np.int32(0).__reduce__()[0],
    ("numpy._core.numeric", "_frombuffer"): np.empty(1).__reduce_ex__(5)[0],
}
_PLAIN_TYPES = "?bBhHiIlLqQefdSU"  # NumPy's codes for numbers and text, but not for objects
_TOP_BYTES = 1 << 16  # torch writes the keys first, uncompressed
_KEY_OF_A_MODEL = re.compile(rb"state_dict|\w\.(weight|bias)")


def is_model(path: Path) -> bool:
    """Whether a file of torch holds a network's weights. Nothing is unpickled to find out."""
    try:
        with path.open("rb") as file:
            top = file.read(_TOP_BYTES)
    except OSError:
        return False  # reading it reports the cause
    return _KEY_OF_A_MODEL.search(top) is not None


def read(path: Path, options: ReadOptions) -> Geometry:
    """One tensor or array, or a dictionary of them, which is read as an NPZ file is."""
    contents = _load(path)
    if isinstance(contents, list | tuple):
        contents = dict(enumerate(contents))
    elif not isinstance(contents, Mapping):
        contents = {"": contents}
    arrays = {}
    for name, value in contents.items():
        array = _describe(value)
        if array is not None:
            arrays[str(name)] = array
    require(arrays or not is_model(path), "is a model, where a point cloud belongs.")
    return read_arrays(arrays, path, options)


def _load(path: Path) -> Any:
    import torch

    _check_unpacked_size(path)
    allowed_before = torch.serialization.get_safe_globals()  # which must stay allowed afterwards
    allowed = [item for item in _numpy_globals() if item not in allowed_before]
    with base.parsing("a file of torch.save"), warnings.catch_warnings(action="ignore"):
        try:
            with torch.serialization.safe_globals(allowed):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            needed = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'", str(error))
            if needed is None:
                raise
    name = needed[1] or needed[2]
    raise UserError(
        f"is refused, since it needs unrestricted unpickling ({name}), which can run any code. "
        "Save the points alone, as a tensor or a dictionary of tensors."
    )


def _check_unpacked_size(path: Path) -> None:
    with base.parsing("a file of torch.save"):
        if not zipfile.is_zipfile(path):  # the older format is never compressed
            return
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    base.check_unpacked_size(size, path)


def _numpy_globals() -> list[Any]:
    allowed: list[Any] = []
    for (module, name), value in NUMPY_NAMES.items():
        old_module = module.replace("._core", ".core")  # before NumPy 2
        allowed.append((value, f"{module}.{name}"))
        allowed.append((value, f"{old_module}.{name}"))
    for code in _PLAIN_TYPES:
        allowed.append(type(np.dtype(code)))
    return allowed


def _describe(value: Any) -> StoredArray | None:
    """None for anything but a tensor or an array, such as a scene's name."""
    import torch

    if isinstance(value, torch.Tensor):
        with base.parsing("a file of dense tensors"):
            if value.dtype == torch.bfloat16:  # which NumPy lacks
                value = value.float()
            value = value.detach().numpy()
    if not isinstance(value, np.ndarray):
        return None
    return StoredArray(value.shape, value.dtype, lambda: value)
