"""Losses between the embeddings of whole clouds, which several objectives use."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.fast.layers import Linear
from point2vec.nn.transformer import dense
from point2vec.objectives.teacher import Teacher


class Bootstrap(nn.Module):
    """BYOL's heads and loss (Grill et al., 2020), for any pair of student and teacher vectors.

    With a `temperature`, the loss is MoCo v3's (Chen, Xie and He, 2021) on the same heads.
    """

    def __init__(self, dim: int, temperature: float | None = None) -> None:
        super().__init__()
        self.temperature = temperature
        self.projector = projection_head(2 * dim, dim)
        self.predictor = projection_head(dim, dim)
        self.teacher = Teacher(self.projector)

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        """The student's embeddings are (M * B, 2 * dim), and the teacher's (B, 2 * dim)."""
        targets = self.teacher(teacher)
        projected = self.projector(student)
        predictions = self.predictor(projected)
        batch_size = len(targets)
        predictions = predictions.unflatten(0, (-1, batch_size))  # (M, B, dim)
        predictions = predictions.float()
        targets = targets.float()
        if self.temperature is None:
            similarity = F.cosine_similarity(predictions, targets, dim=-1)
            distances = 2 - 2 * similarity
            return distances.mean()
        candidates = gather_from_ranks(targets, self.training)
        return info_nce(predictions, candidates, self.temperature)


def projection_head(inputs: int, dim: int) -> nn.Sequential:
    hidden = 4 * dim
    hidden_layer = dense(inputs, hidden)
    output_layer = Linear(hidden, dim)
    return nn.Sequential(*hidden_layer, output_layer)


def info_nce(predictions: Tensor, candidates: Tensor, temperature: float) -> Tensor:
    """InfoNCE (van den Oord et al., 2018) of predictions (M, B, C).

    Prediction b has candidate b as its positive, and all other candidates as its negatives.
    """
    similarity = cosines(predictions, candidates).float()
    logits = similarity / temperature
    log_probabilities = logits.log_softmax(-1)
    positives = log_probabilities.diagonal(dim1=1, dim2=2)
    scale = 2 * temperature  # as in MoCo v3, this gives it the scale of BYOL's loss
    return -scale * positives.mean()


def gather_from_ranks(rows: Tensor, is_training: bool) -> Tensor:
    """The rows (B, ...) of all ranks, without gradients, beginning with this rank's.

    In validation the ranks are not in step, so each gets its own rows only.
    """
    rows = rows.detach()
    is_distributed = dist.is_available() and dist.is_initialized()
    if not (is_training and is_distributed):
        return rows
    num_ranks = dist.get_world_size()
    gathered = [torch.empty_like(rows) for _ in range(num_ranks)]
    dist.all_gather(gathered, rows.contiguous())
    first_row = dist.get_rank() * len(rows)
    all_rows = torch.cat(gathered)
    return all_rows.roll(-first_row, dims=0)


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """The cosine (..., I, J) between each row of (..., I, C) and each row of (..., J, C)."""
    first = F.normalize(first, dim=-1)
    second = F.normalize(second, dim=-1)
    return first @ second.mT
