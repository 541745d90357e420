"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all else.

Muon steps along the momentum with all its singular values set to about 1, so that rare directions
learn as fast as common ones. As Liu et al. (2025) do, we scale that step to the size of AdamW's, so
both share one rate. `torch.optim.Muon` takes nothing but matrices, and works in bfloat16, which
most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

_DEFAULTS = {"momentum": 0.95, "uses_muon": True}  # OneCycleLR moves the momentum
_ADAMW: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
}
_NARROWEST = 16  # a narrower matrix reads raw inputs or writes scores, and is better off with AdamW
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.7750, 2.0315)


class Muon(Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay} | _DEFAULTS)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            rates = group["lr"], group["weight_decay"]
            is_matrix = {weight: group["uses_muon"] and _is_hidden(weight) for weight in weights}
            self._step_matrices(
                [weight for weight in weights if is_matrix[weight]], *rates, group["momentum"]
            )
            self._step_others([weight for weight in weights if not is_matrix[weight]], *rates)
        return loss

    @torch.no_grad()
    def _step_others(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update({name: torch.zeros_like(weight) for name in ("mean", "mean_square")})
                state["step"] = torch.zeros(())
        adamw(
            weights,
            [weight.grad for weight in weights if weight.grad is not None],
            [state["mean"] for state in states],
            [state["mean_square"] for state in states],
            [],
            [state["step"] for state in states],
            foreach=True,
            lr=lr,
            weight_decay=weight_decay,
            **_ADAMW,
        )

    @torch.no_grad()
    def _step_matrices(
        self, matrices: list[Tensor], lr: float, weight_decay: float, momentum: float
    ) -> None:
        by_shape = defaultdict(list)
        for weight in matrices:
            by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            directions = orthogonalize(
                torch.stack([self._averaged(weight, momentum) for weight in weights])
            )
            torch._foreach_mul_(weights, 1 - lr * weight_decay)
            torch._foreach_add_(weights, directions.unbind(), alpha=-lr * 0.2 * max(shape) ** 0.5)

    def _averaged(self, weight: Tensor, momentum: float) -> Tensor:
        """The gradient with Nesterov's momentum."""
        state, gradient = self.state[weight], weight.grad
        assert gradient is not None
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(gradient, 1 - momentum)
        return gradient.lerp(state["momentum"], momentum)


def _is_hidden(weight: Tensor) -> bool:
    return weight.ndim == 2 and min(weight.shape) >= _NARROWEST


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of (M, R, C) near to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    a, b, c = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
