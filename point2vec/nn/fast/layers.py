"""Fast forms of single layers, and the conditions under which any fast form applies."""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as every_module
from torch.nn.utils.parametrize import type_before_parametrizations

from point2vec.nn.fast.batch_norm import UnwaitingSyncBatchNorm
from point2vec.nn.fast.launches import as_cast, cast_together, is_eager_gpu

QUERIES_AT_ONCE = 16_384
_ROW_MULTIPLE = 512  # oneDNN builds and keeps a kernel for each new number of rows
_FEWEST_VALUES = 2**20  # below this, a GELU's memory is not worth the time to compute it again
_LEAST_WORK = 2**22  # multiply-adds; below this, setting oneDNN up costs more than it saves
_FEWEST_COLUMNS = 16  # of a product, below which MKL takes as long as for three times as many
_HOOKS = "forward", "forward_pre", "backward", "backward_pre"
_NORMS = nn.BatchNorm1d, nn.SyncBatchNorm, UnwaitingSyncBatchNorm, nn.LayerNorm
_ALL_BUT_CUDNN = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


def is_eager_cpu(x: Tensor) -> bool:
    """Whether the CPU's fast paths apply. A GPU, a compiler or a fake tensor needs fixed shapes."""
    return (
        x.is_cpu
        and not torch.compiler.is_compiling()
        and type(x) is Tensor
        and not torch.jit.is_tracing()  # neither a trace nor `vmap` can follow into numba
        and not torch._C._are_functorch_transforms_active()
    )


def is_stock(*modules: nn.Module) -> bool:
    """Whether calling these linear layers and norms does only what their weights say.

    A fast form reads the weights and never calls the layer. It would bypass a hook, a wrapper, a
    subclass or a replaced `forward`. It does see a parametrization, which acts on the weight.
    """
    stock_types = Linear, nn.Linear, *_NORMS
    for module in modules:
        if type_before_parametrizations(module) not in stock_types:
            return False
        if not is_unhooked(module):
            return False
    return True


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward`, and nothing else."""
    # torch has no public way to ask. These are the tables that `Module.__call__` looks at.
    for kind in _HOOKS:
        module_hooks = getattr(module, f"_{kind}_hooks")
        global_hooks = getattr(every_module, f"_global_{kind}_hooks")
        if module_hooks or global_hooks:
            return False
    return "forward" not in module.__dict__


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


# PyTorch sends float32 products to Intel's MKL, which leaves AVX-512 unused on AMD processors.
# oneDNN, which PyTorch also ships, does not. On Intel's own processors MKL is faster.
# The choice follows from the processor and not from a timing, so that runs repeat exactly.
# `torch.backends.mkldnn.enabled = False` turns oneDNN off.


def onednn_wins(capability: str, processor: str) -> bool:
    return capability == "AVX512" and "AuthenticAMD" in processor


def _describe_processor() -> str:
    """Text that names the vendor, on Linux and on Windows."""
    try:
        with Path("/proc/cpuinfo").open() as description:
            return description.read(200)
    except OSError:
        return platform.processor()


USES_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    and onednn_wins(torch.backends.cpu.get_cpu_capability(), _describe_processor())
)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = _weights_for(x, self)
        return linear(x, weight, bias)


def weights_cast_once(network: nn.Module, x: Tensor) -> AbstractContextManager[object]:
    """Under a GPU's autocast, the weights of all `Linear` layers are cast with one operator."""
    if not is_eager_gpu(x) or not torch.is_autocast_enabled("cuda"):
        return nullcontext()
    weights = []
    for layer in network.modules():
        # A hook might change the weight just before the layer runs.
        if type(layer) is Linear and is_unhooked(layer):
            for weight in (layer.weight, layer.bias):
                if weight is not None and weight.dtype == torch.float32:
                    weights.append(weight)
    return cast_together(weights) if weights else nullcontext()


def _weights_for(x: Tensor, layer: nn.Linear) -> tuple[Tensor, Tensor]:
    if is_eager_gpu(x):
        return as_cast(layer.weight), as_cast(layer.bias)
    return layer.weight, layer.bias


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(x, len(weight)):
        return _OneDnnLinear.apply(x, weight, bias)
    if bias is not None and is_eager_cpu(x) and not torch.is_autocast_enabled("cpu"):
        product = F.linear(x, weight)
        return product.add_(bias)  # faster than MKL adding to a copy of the bias
    return F.linear(x, weight, bias)


class NarrowLinear(Linear):
    """For many rows and few outputs, such as the logits of points."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training or not is_eager_cpu(x) or self.out_features >= _FEWEST_COLUMNS:
            return super().forward(x)
        return torch.addmm(self.bias[:, None], self.weight, x.T).T


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """(..., L) and (..., R) -> (L, R), as for a weight's gradient. Not differentiable."""
    left = left.flatten(0, -2)
    right = right.flatten(0, -2)
    left_width = left.shape[1]
    right_width = right.shape[1]
    if not _suits_onednn(right, left_width):
        return left.T @ right
    # oneDNN copies a transposed first argument, so let that be the narrower one.
    if right_width < left_width:
        transposed = _onednn_product(right.T, left.T)
        return transposed.T.contiguous()
    return _onednn_product(left.T, right.T)


def _suits_onednn(x: Tensor, outputs: int) -> bool:
    return (
        USES_ONEDNN
        and is_eager_cpu(x)
        and bool(torch.backends.mkldnn.enabled)
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.numel() * outputs >= _LEAST_WORK
        and x.shape[-1] > 4
    )


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` by oneDNN. The last three arguments ask for no activation after the product."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        grad_x = grad_weight = grad_bias = None
        if needs_x:
            grad_x = _onednn_product(grad, weight.contiguous().T)
        if needs_weight:
            grad_weight = outer_sum(grad, x.contiguous())
        if needs_bias:
            grad_bias = grad.flatten(0, -2).sum(0)
        return grad_x, grad_weight, grad_bias


def in_pieces(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)` for any number of rows, in bounded memory and with few shapes.

    The function must treat each row on its own. The first rows are repeated as padding.
    """
    count = len(tensors[0])
    outputs = []
    for start in range(0, count, QUERIES_AT_ONCE):
        piece = [tensor[start : start + QUERIES_AT_ONCE] for tensor in tensors]
        size = len(piece[0])
        if size % _ROW_MULTIPLE:
            rows = torch.arange(size + -size % _ROW_MULTIPLE, device=piece[0].device) % size
            piece = [tensor.index_select(0, rows) for tensor in piece]
        outputs.append(function(*piece))
    padded_output = torch.cat(outputs)
    return padded_output[:count]


# Forms that skip work whose result nobody reads.


def cross_qkv(qkv: nn.Linear, x: Tensor, context: Tensor) -> tuple[Tensor, ...]:
    """The queries of `x`, and the keys and values of `context`."""
    if not is_stock(qkv):
        queries, _, _ = qkv(x).chunk(3, dim=-1)
        _, keys, values = qkv(context).chunk(3, dim=-1)
        return queries, keys, values
    dim = x.shape[-1]
    sizes = [dim, 2 * dim]
    weight, bias = _weights_for(x, qkv)
    query_weight, key_value_weight = weight.split(sizes)
    query_bias, key_value_bias = bias.split(sizes)
    keys_and_values = linear(context, key_value_weight, key_value_bias)
    keys, values = keys_and_values.chunk(2, dim=-1)
    queries = linear(x, query_weight, query_bias)
    return queries, keys, values


def joined_linear(layer: nn.Linear, per_point: Tensor, per_cloud: Tensor) -> Tensor:
    """A layer without a bias, on `per_point` (B, Q, C) joined with `per_cloud` (B, 1, D).

    The cloud's features go through the layer once, and not once for each point.
    """
    _, count, dim = per_point.shape
    if not is_stock(layer):
        repeated = per_cloud.expand(-1, count, -1)
        joined = torch.cat([per_point, repeated], dim=-1)
        return layer(joined)
    point_weight = layer.weight[:, :dim]
    point_term = linear(per_point, point_weight)
    cloud_weight = layer.weight[:, dim:]
    cloud_term = linear(per_cloud, cloud_weight)
    return point_term + cloud_term


def only_kept(
    branch: Callable[..., Tensor], kept: Tensor, keep_rate: float, x: Tensor, *others: Tensor | None
) -> Tensor:
    """`branch(x, *others) / keep_rate` for the samples that are `kept` (B,), and 0 for the rest."""
    if not is_eager_cpu(x) or not kept.any():  # a GPU and a compiler want fixed shapes
        output = branch(x, *others)
        scale = (kept / keep_rate).to(x.dtype)
        return output * scale[:, None, None]
    index = kept.nonzero().squeeze(1)
    output = branch(*_select_samples(index, x, *others))
    zeros = output.new_zeros(x.shape)
    return zeros.index_add_(0, index, output, alpha=1 / keep_rate)


def _select_samples(index: Tensor, *tensors: Tensor | None) -> list[Tensor | None]:
    selected: list[Tensor | None] = []
    for tensor in tensors:
        if tensor is None:
            selected.append(None)
        else:
            selected.append(tensor.index_select(0, index))
    return selected


# Memory, and the choice of a kernel for attention.


def after_gelu(x: Tensor, layers: Callable[[Tensor], Tensor]) -> Tensor:
    """`layers(gelu(x))`. A CPU keeps only `x` for the backward pass, and repeats the GELU."""
    activation = F.gelu(x)
    if not activation.requires_grad or not is_eager_cpu(x):
        return layers(activation)
    if x.numel() < _FEWEST_VALUES:
        return layers(activation)

    # The hooks must know the activation without holding it, or it would never be freed.
    address = activation.data_ptr()
    size = activation.numel()
    version = activation._version
    gelu_input = x.detach()

    def pack(saved: Tensor) -> Tensor | torch.Size:
        is_activation = saved.data_ptr() == address and saved.numel() == size
        is_unchanged = saved._version == version and saved.is_contiguous()
        if is_activation and is_unchanged:
            return saved.shape
        return saved.detach()

    def unpack(packed: Tensor | torch.Size) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return F.gelu(gelu_input).view(packed)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return layers(activation)


def attention_kernels() -> AbstractContextManager[object]:
    """Keep attention off cuDNN, unless the user has already narrowed the choice of kernels.

    torch prefers cuDNN on Hopper and Blackwell. It builds a plan for each new shape, and torch's
    source notes a fault before cuDNN 9.15.1 with lengths that are not multiples of 128, like ours.
    """
    if _all_kernels_are_allowed():
        return sdpa_kernel(_ALL_BUT_CUDNN)
    return nullcontext()


def _all_kernels_are_allowed() -> bool:
    cuda = torch.backends.cuda
    return (
        cuda.cudnn_sdp_enabled()
        and cuda.flash_sdp_enabled()
        and cuda.mem_efficient_sdp_enabled()
        and cuda.math_sdp_enabled()
    )


# What `torch.compiler.assume_constant_result` does, without its seconds of importing the compiler.
vars(_all_kernels_are_allowed)["_dynamo_marked_constant"] = True
