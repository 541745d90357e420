"""What CUDA refuses, and what makes the host wait for it, by torch's source and manual."""

import torch
from torch import Tensor

_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_JOINING = {"cat", "stack"}
# The host needs a value, or a shape that depends on values.
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These read a solver's status back.
_SOLVERS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"}
# From the manual of `torch.use_deterministic_algorithms`.
_NONDETERMINISTIC = {
    "_adaptive_avg_pool2d_backward",
    "adaptive_max_pool2d_backward",
    "grid_sampler_2d_backward",
    "histc",
    "max_unpool2d",
    "nll_loss2d_forward",
    "put_",
    "reflection_pad2d_backward",
    "upsample_bicubic2d_backward",
    "upsample_bilinear2d_backward",
    "upsample_linear1d_backward",
}
_EMBEDDING_BAG_BACKWARD = "_embedding_bag_backward"
_MODE_ARGUMENT = 8
_MAX_MODE = 2


def check(name, args, kwargs, host_tensors):
    """Raise what CUDA would for this call of an operator."""
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if torch.are_deterministic_algorithms_enabled() and _is_nondeterministic(name, args):
        raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")
    if name in _COPIES:
        return
    if name in _INDEXING and args[0].is_cuda:  # the indices may be on the host
        values = args[2:3]
        host_tensors = [tensor for tensor in values if tensor.is_cpu]
    for tensor in host_tensors:
        is_written = name.endswith("_") and tensor is args[0]
        # A single number travels as an argument of the kernel.
        if tensor.ndim or is_written or name in _JOINING:
            raise RuntimeError(
                f"{name}: Expected all tensors to be on the same device, but found cuda:0 and cpu"
            )


def _is_nondeterministic(name, args):
    if name == _EMBEDDING_BAG_BACKWARD:
        return args[_MODE_ARGUMENT] == _MAX_MODE
    return name in _NONDETERMINISTIC


def waits(operator, name, args, kwargs):
    """Whether the host stops until the device has done all its work."""
    if name in _COPIES:
        return _is_blocking_transfer(name, args, kwargs)
    if name in _INDEXING:
        return _indexing_waits(args)
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return name in _SOLVERS or not _WAITING_TAGS.isdisjoint(operator.tags)


def _is_blocking_transfer(name, args, kwargs):
    if name == "copy_":
        target, source, *options = args
        return target.is_cuda != source.is_cuda and not any(options)
    source = args[0].device
    target = kwargs.get("device") or source
    return target.type != source.type and not kwargs.get("non_blocking")


def _indexing_waits(args):
    indices = [index for index in args[1] if isinstance(index, Tensor)]
    if any(index.is_cpu for index in indices):
        return True
    has_mask = any(index.dtype == torch.bool for index in indices)
    is_number = len(args) > 2 and args[2].is_cpu
    is_masked_fill = is_number and len(indices) == 1
    return has_mask and not is_masked_fill
