"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for all other weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

_NARROWEST = 16  # a narrower matrix reads raw inputs or writes scores, and is better off with AdamW
_ITERATIONS = 5
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)


class Muon(Optimizer):
    """Steps along the momentum with all of its singular values set to about 1.

    Rare directions then learn as fast as common ones. As Liu et al. (2025) do, we scale that step
    to the size of AdamW's, so both use one rate. `torch.optim.Muon` takes nothing but matrices, and
    works in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float) -> None:
        # The momentum is a setting of each group, since OneCycleLR moves it.
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95, "uses_muon": True}
        super().__init__(groups, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            matrices = []
            others = []
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if group["uses_muon"] and _is_hidden(weight):
                    matrices.append(weight)
                else:
                    others.append(weight)
            self._step_matrices(matrices, group["lr"], group["weight_decay"], group["momentum"])
            self._step_others(others, group["lr"], group["weight_decay"])
        return loss

    @torch.no_grad()
    def _step_others(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["mean"] = torch.zeros_like(weight)
                state["mean_square"] = torch.zeros_like(weight)
                state["step"] = torch.zeros(())
        adamw(
            weights,
            grads=[weight.grad for weight in weights if weight.grad is not None],
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["mean_square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            foreach=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )

    @torch.no_grad()
    def _step_matrices(
        self, matrices: list[Tensor], lr: float, weight_decay: float, momentum: float
    ) -> None:
        by_shape = defaultdict(list)
        for weight in matrices:
            by_shape[weight.flatten(1).shape].append(weight)
        for shape, weights in by_shape.items():
            gradients = [self._with_momentum(weight, momentum).flatten(1) for weight in weights]
            directions = orthogonalize(torch.stack(gradients))
            steps = []
            for weight, direction in zip(weights, directions, strict=True):
                steps.append(direction.reshape(weight.shape))
            torch._foreach_mul_(weights, 1 - lr * weight_decay)
            torch._foreach_add_(weights, steps, alpha=-lr * 0.2 * max(shape) ** 0.5)

    def _with_momentum(self, weight: Tensor, momentum: float) -> Tensor:
        """The gradient with Nesterov's momentum."""
        state = self.state[weight]
        gradient = weight.grad
        assert gradient is not None
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(gradient, 1 - momentum)
        return gradient.lerp(state["momentum"], momentum)


def _is_hidden(weight: Tensor) -> bool:
    return weight.ndim in (2, 4) and min(weight.flatten(1).shape) >= _NARROWEST


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of (M, R, C) near to 1, by Newton-Schulz iteration."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalize(matrices.mT).mT
    norms = matrices.norm(dim=(1, 2), keepdim=True)
    x = matrices / norms.clamp_min(1e-12)
    a, b, c = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x
