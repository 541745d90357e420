"""An exponential moving average of a student module."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from point2vec.errors import require


@dataclass(frozen=True)
class TeacherConfig:
    """The teacher's decay, which rises linearly and then stays."""

    decay_start: float = 0.9998
    """Decay at the start."""
    decay_end: float = 0.99999
    """Decay after the ramp."""
    ramp_epochs: float | None = 200
    """Length of the ramp. When null or longer than the run, a quarter of the run."""

    def __post_init__(self) -> None:
        require(
            0 <= self.decay_start <= 1 and 0 <= self.decay_end <= 1,
            "model.objective.teacher: the decays must lie between 0 and 1.",
        )


class Teacher(nn.Module):
    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.average = copy.deepcopy(student).requires_grad_(False)
        self.train()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self.average(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off. BatchNorm follows the mode, and keeps statistics of its own."""
        super().train(False)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm):
                module.train(mode)
        return self

    @torch.no_grad()
    def follow(self, student: nn.Module, decay: float) -> None:
        torch._foreach_lerp_(list(self.average.parameters()), list(student.parameters()), 1 - decay)
