"""Finds copies from the host to the meta device. To a GPU, each would wait for all its work."""

from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FROM_DATA = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor
_COPIES = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default


class HostCopyError(AssertionError):
    pass


def _is_meta(value):
    return isinstance(value, Tensor) and value.is_meta


class _PythonValues(TorchFunctionMode):
    """On the meta device these never reach the dispatcher as copies."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in _FROM_DATA and result.is_meta:
            if not _is_meta(args[function is Tensor.new_tensor]):
                raise HostCopyError(f"{function.__name__} copies Python values")
        elif function in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            if any(isinstance(part, list | tuple | range | np.ndarray) for part in index):
                raise HostCopyError("a list as an index is copied")
        return result


class _HostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        on_host = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_cpu]
        # A single number travels as an argument of the kernel.
        is_copied = any(x.ndim or operator in _COPIES for x in on_host)
        if is_copied and any(map(_is_meta, tree_leaves(result))):
            raise HostCopyError(f"{operator} copies a tensor of the host")
        return result


@contextmanager
def without_host_copies():
    with _PythonValues(), _HostTensors():
        yield
