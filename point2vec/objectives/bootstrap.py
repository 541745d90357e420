"""BYOL's heads and loss (Grill et al., 2020), for any pair of student and teacher vectors."""

import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.classifier import dense
from point2vec.nn.linear import Linear
from point2vec.objectives.contrast import contrast, rivals_of
from point2vec.objectives.teacher import Teacher


def projection(inputs: int, dim: int) -> nn.Sequential:
    return nn.Sequential(*dense(inputs, 4 * dim), Linear(4 * dim, dim))


class Bootstrap(nn.Module):
    """With a `temperature`, the loss is MoCo v3's (Chen, Xie and He, 2021) on the same heads."""

    def __init__(self, dim: int, temperature: float | None = None) -> None:
        super().__init__()
        self.temperature = temperature
        self.projector = projection(2 * dim, dim)
        self.predictor = projection(dim, dim)
        self.teacher = Teacher(self.projector)

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Match embeddings (M * B, 2 * dim), M rounds of B clouds, to the teacher's (B, ...)."""
        targets = self.teacher(teacher)
        predictions = self.predictor(self.projector(student)).unflatten(0, (-1, len(targets)))
        predictions, targets = predictions.float(), targets.float()
        if self.temperature is None:
            return (2 - 2 * F.cosine_similarity(predictions, targets, dim=-1)).mean()
        return contrast(predictions, rivals_of(targets, self.training), self.temperature)
