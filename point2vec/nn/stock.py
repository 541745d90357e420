"""Tells whether a layer may be replaced by arithmetic on its weights."""

from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils.parametrize import type_before_parametrizations

from point2vec.nn.linear import Linear

_KNOWN_TYPES = (Linear, nn.Linear, nn.BatchNorm1d, nn.SyncBatchNorm, nn.LayerNorm)


def is_stock(*modules: nn.Module) -> bool:
    """Whether calling these linear layers and norms does only what their weights say.

    A fast form reads the weights and never calls the layer. It would bypass a hook, a wrapper, a
    subclass or a replaced `forward`. It does see a parametrization, which acts on the weight.
    """
    return all(is_unchanged(module, *_KNOWN_TYPES) for module in modules)


def is_unchanged(module: nn.Module, *types: type[nn.Module]) -> bool:
    """Whether calling the module runs the `forward` of one of these types, and nothing else."""
    return (
        type_before_parametrizations(module) in types
        and "forward" not in module.__dict__
        and not _has_hooks(module)
        and not _has_global_hooks()
    )


def _has_hooks(module: nn.Module) -> bool:
    # torch has no public way to ask. These are the tables that `Module.__call__` looks at.
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )
