"""A stand-in for a GPU: tensors that say they are on cuda:0, and hold a tensor of the CPU.

So every `is_cuda` branch runs, with CUDA's autocast and Lightning's CUDA accelerator. The tensors
refuse what CUDA refuses, and `activity` counts the operators and the waits for the device.

The arithmetic is the CPU's. There are no CUDA kernels, streams or memory limits, no Triton, no
torch.compile, and no dropout inside attention.
"""

import traceback
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tests.standin import rules

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")
_FACTORIES = (
    *("arange", "empty", "empty_strided", "eye", "full", "linspace", "ones", "rand", "randint"),
    *("randn", "randperm", "scalar_tensor", "zeros"),
)
_WITHOUT_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_WITHOUT_KERNEL |= {"_unsafe_view"}
_TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_kernels = torch.library.Library("aten", "IMPL")


@dataclass
class Activity:
    launches: Counter = field(default_factory=Counter)  # by operator
    waits: Counter = field(default_factory=Counter)  # by the line that caused them

    def copy(self):
        return Activity(self.launches.copy(), self.waits.copy())

    def since(self, earlier):
        return Activity(self.launches - earlier.launches, self.waits - earlier.waits)


activity = Activity()


class GpuTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=GPU,
        )
        tensor.on_host = values
        return tensor

    def __init__(self, values):
        """`__new__` has done it all."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _launch(operator, *args, **kwargs or {})

    # torch does the following in C++, where it would read the wrapper's own, empty memory.

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")

    def __repr__(self):
        return f"GpuTensor({self.on_host!r})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, self.requires_grad)
        memo[id(self)] = twin
        return twin


class _Call:
    """Takes one call's arguments to the host, and its results back."""

    def __init__(self, operator):
        self.is_in_place = operator._schema.is_mutable
        self.wrappers = {}
        self.host_tensors = []

    def unwrap(self, value):
        if isinstance(value, GpuTensor):
            self.wrappers[id(value.on_host)] = value
            return value.on_host
        if isinstance(value, list | tuple):
            return [self.unwrap(item) for item in value]
        if isinstance(value, torch.device):
            return CPU
        if isinstance(value, Tensor):
            self.host_tensors.append(value)
        return value

    def wrap(self, value):
        if isinstance(value, list | tuple):
            return type(value)([self.wrap(item) for item in value])
        if not isinstance(value, Tensor):
            return value
        if self.is_in_place and id(value) in self.wrappers:
            return _with_current_shape(self.wrappers[id(value)])
        return GpuTensor(value)


def _with_current_shape(tensor):
    """An operator may have resized its output. As a meta tensor, the wrapper can follow."""
    values = tensor.on_host
    if tensor.shape != values.shape or tensor.stride() != values.stride():
        with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.resize_(values.shape)
            tensor.as_strided_(values.shape, values.stride())
    return tensor


def _launch(operator, *args, **kwargs):
    name = operator._opname
    if name == "scaled_dot_product_attention":
        return _fused_attention(*args, **kwargs)
    if _is_composite(operator):  # it arrives whole in inference mode
        return operator._op_dk(_COMPOSITE, *args, **kwargs)
    call = _Call(operator)
    host_args = call.unwrap(args)
    host_kwargs = {key: call.unwrap(value) for key, value in kwargs.items()}
    host_kwargs.pop("pin_memory", None)
    if operator.is_view:
        return _as_view(call, operator(*host_args, **host_kwargs), args[0])

    rules.check(name, args, kwargs, call.host_tensors)
    if rules.waits(operator, name, args, kwargs):
        activity.waits[f"{name} at {_calling_line()}"] += 1
    if name not in _WITHOUT_KERNEL:
        activity.launches[name] += 1
    with torch._C._DisableAutocast():
        result = operator(*host_args, **host_kwargs)
    if name == "copy_":
        return args[0]
    if kwargs.get("device") == CPU:
        return result
    return call.wrap(result)


def _as_view(call, result, base):
    with torch.inference_mode(base.is_inference()):  # a view is of its base's kind
        views = call.wrap(result)
    if isinstance(views, Tensor):  # DDP asks whether a gradient shares its bucket's memory
        torch._functionalize_unsafe_set(views, base)
    return views


@cache
def _is_composite(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)


def _calling_line():
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if file != __file__ and not file.startswith(_TORCH_FOLDER):
            return f"{file}:{line}"
    return "an unknown line"


def _fused_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """A GPU has one kernel for this, where torch would fall back to a dozen operators."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    scale = options.get("scale")
    output, _ = kernel(q, k, v, is_causal=is_causal, attn_mask=attn_mask, scale=scale)
    return output


def _register_kernels():
    """For operators that have no tensor among their arguments, and for attention."""
    for name in _FACTORIES:
        packet = getattr(torch.ops.aten, name)
        for overload in packet.overloads():
            operator = getattr(packet, overload)
            is_real = torch._C._dispatch_has_kernel(operator.name())
            if is_real and not operator._schema.is_mutable:
                _kernels.impl(operator, partial(_launch, operator), "CUDA")
    _kernels.impl("scaled_dot_product_attention", _fused_attention, "AutogradCUDA")


def _always(answer):
    return lambda *_, **__: answer


def _describe_an_h100():
    card = SimpleNamespace(name="Stand-in", major=9, minor=0)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "get_device_properties": card,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    for name in ("_lazy_init", "set_device", "empty_cache", "manual_seed_all", "set_rng_state"):
        setattr(torch.cuda, name, _always(None))
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()  # the CPU's generator draws
    torch.cuda.synchronize = lambda *_: activity.waits.update([f"synchronize at {_calling_line()}"])
    # With these, a loader pins its batches.
    torch.accelerator.is_available = _always(True)
    torch.accelerator.current_device_index = _always(0)
    torch.accelerator.set_device_index = _always(None)


def _move_to_host(module):
    """Lightning does this while DDP still refers to the parameters, which forbids a swap."""
    conversion = torch.__future__
    conversion.set_swap_module_params_on_conversion(False)
    conversion.set_overwrite_module_params_on_conversion(True)
    try:
        return module.to(CPU)
    finally:
        conversion.set_swap_module_params_on_conversion(True)
        conversion.set_overwrite_module_params_on_conversion(False)


def install():
    _register_kernels()
    _describe_an_h100()
    torch.autograd.set_multithreading_enabled(False)  # there is no thread for the device
    torch._C._set_only_lift_cpu_tensors(True)  # so `torch.tensor(..., device=)` shows as a copy
    # A parameter stays the same object when it moves, as it does on a GPU.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.nn.Module.cpu = _move_to_host
    # Optimizers and clipping take their batched kernels only for the types that they know.
    optimizer._foreach_supported_types.append(GpuTensor)
    _foreach_utils._foreach_supported_types.append(GpuTensor)
