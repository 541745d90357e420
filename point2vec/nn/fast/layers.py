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

QUERIES_AT_ONCE = 16_384
_ROW_MULTIPLE = 512  # oneDNN builds and keeps a kernel for each new number of rows
_FEWEST_VALUES = 2**20  # below this, a GELU's memory is not worth the time to compute it again
_LEAST_WORK = 2**22  # multiply-adds; below this, setting oneDNN up costs more than it saves
_HOOKS = "forward", "forward_pre", "backward", "backward_pre"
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
    known = Linear, nn.Linear, nn.BatchNorm1d, nn.SyncBatchNorm, nn.LayerNorm
    return all(type_before_parametrizations(x) in known and is_unhooked(x) for x in modules)


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward`, and nothing else."""
    # torch has no public way to ask. These are the tables that `Module.__call__` looks at.
    own = [getattr(module, f"_{kind}_hooks") for kind in _HOOKS]
    of_all = [getattr(every_module, f"_global_{kind}_hooks") for kind in _HOOKS]
    return "forward" not in module.__dict__ and not any(own + of_all)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    is_on = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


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
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(x, len(weight)):
        return _OneDnnLinear.apply(x, weight, bias)
    if bias is not None and is_eager_cpu(x) and not torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight).add_(bias)  # faster than MKL adding to a copy of the bias
    return F.linear(x, weight, bias)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """(..., L) and (..., R) -> (L, R), as for a weight's gradient. Not differentiable."""
    left, right = left.flatten(0, -2), right.flatten(0, -2)
    if not _suits_onednn(right, left.shape[1]):
        return left.T @ right
    # oneDNN copies a transposed first argument, so let that be the narrower one.
    if right.shape[1] < left.shape[1]:
        return _product(right.T, left.T).T.contiguous()
    return _product(left.T, right.T)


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


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            _product(grad, weight.contiguous().T) if wants_x else None,
            outer_sum(grad, x.contiguous()) if wants_weight else None,
            grad.flatten(0, -2).sum(0) if wants_bias else None,
        )


def in_pieces(of_rows: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`of_rows(*tensors)` for any number of rows, in bounded memory and with few shapes."""
    count = len(tensors[0])
    rows = torch.arange(count + -count % _ROW_MULTIPLE, device=tensors[0].device) % count
    pieces = [of_rows(*(x[piece] for x in tensors)) for piece in rows.split(QUERIES_AT_ONCE)]
    return torch.cat(pieces)[:count]


# Work whose result nobody reads.


def cross_qkv(qkv: nn.Linear, x: Tensor, context: Tensor) -> tuple[Tensor, ...]:
    """The queries of `x`, and the keys and values of `context`."""
    if not is_stock(qkv):
        return qkv(x).chunk(3, dim=-1)[0], *qkv(context).chunk(3, dim=-1)[1:]
    sizes = [x.shape[-1], 2 * x.shape[-1]]
    weights, biases = qkv.weight.split(sizes), qkv.bias.split(sizes)
    keys_and_values = linear(context, weights[1], biases[1]).chunk(2, dim=-1)
    return linear(x, weights[0], biases[0]), *keys_and_values


def joined_linear(layer: nn.Linear, own: Tensor, shared: Tensor) -> Tensor:
    """A layer without a bias on rows (B, Q, C), each followed by its cloud's `shared` (B, 1, D)."""
    if not is_stock(layer):
        return layer(torch.cat([own, shared.expand(-1, own.shape[1], -1)], dim=-1))
    dim = own.shape[-1]
    return linear(own, layer.weight[:, :dim]) + linear(shared, layer.weight[:, dim:])


def only_kept(
    branch: Callable[..., Tensor], kept: Tensor, share: float, x: Tensor, *others: Tensor | None
) -> Tensor:
    """`branch(x, *others) / share` for the samples that are `kept` (B,), and zero for the rest."""
    if not is_eager_cpu(x) or not kept.any():  # a GPU and a compiler want fixed shapes
        return branch(x, *others) * (kept / share).to(x.dtype)[:, None, None]
    index = kept.nonzero()[:, 0]
    output = branch(*(y if y is None else y.index_select(0, index) for y in (x, *others)))
    return output.new_zeros(x.shape).index_add_(0, index, output, alpha=1 / share)


# Memory, and the choice of a kernel for attention.


def after_gelu(x: Tensor, layers: Callable[[Tensor], Tensor]) -> Tensor:
    """`layers(gelu(x))`. A CPU keeps only `x` for the backward pass, and repeats the GELU."""
    between = F.gelu(x)
    if not (between.requires_grad and is_eager_cpu(x) and x.numel() >= _FEWEST_VALUES):
        return layers(between)
    address, shape, version = between.data_ptr(), between.shape, between._version
    source = x.detach()

    def pack(saved: Tensor) -> Tensor | torch.Size:
        is_between = saved.data_ptr() == address and saved.numel() == shape.numel()
        unchanged = saved._version == version and saved.is_contiguous()
        return saved.shape if is_between and unchanged else saved.detach()

    def unpack(packed: Tensor | torch.Size) -> Tensor:
        return packed if isinstance(packed, Tensor) else F.gelu(source).view(packed)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return layers(between)


def attention_kernels() -> AbstractContextManager[object]:
    """Keep attention off cuDNN, unless the user has already narrowed the choice of kernels.

    torch prefers cuDNN on Hopper and Blackwell. It builds a plan for each new shape, and torch's
    source notes a fault before cuDNN 9.15.1 with lengths that are not multiples of 128, like ours.
    """
    return sdpa_kernel(_ALL_BUT_CUDNN) if _all_kernels_are_allowed() else nullcontext()


def _all_kernels_are_allowed() -> bool:
    cuda = torch.backends.cuda
    others = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
    return cuda.cudnn_sdp_enabled() and all(others)


# What `torch.compiler.assume_constant_result` does, without its seconds of importing the compiler.
vars(_all_kernels_are_allowed)["_dynamo_marked_constant"] = True
