"""BYOL (Grill et al., 2020) on two views, with patch-level consistency (Xie et al., 2021)."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.data.preprocessing import frame_of
from point2vec.nn.encoder import Encoder, pool
from point2vec.nn.fast.layers import Linear
from point2vec.nn.transformer import dense
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.ops import take
from point2vec.utils.errors import require


@dataclass(frozen=True)
class ByolConfig(ObjectiveConfig):
    """BYOL and patch-level consistency (PixPro). Either weight may be zero."""

    teacher: TeacherConfig = field(default_factory=lambda: TeacherConfig(0.99, 0.999, None))
    global_weight: float = 1.0
    """Weight of BYOL's loss between the two views' embeddings."""
    patch_weight: float = 0.0
    """Weight of the consistency between the two views' patches."""
    pair_distance: float = 0.2
    """Patches pair up when their centres are this close, in units of the cloud's radius."""

    def __post_init__(self) -> None:
        weights = self.global_weight, self.patch_weight
        require(
            min(weights) >= 0 and max(weights) > 0,
            "model.objective: global_weight or patch_weight must be positive, and none negative.",
        )
        require(self.pair_distance > 0, "model.objective.pair_distance must be positive.")


class Byol(Objective):
    Config = ByolConfig
    config: ByolConfig
    views = 2

    def __init__(self, config: ByolConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        self.teacher = Teacher(encoder)
        self.bootstrap = Bootstrap(encoder.width) if config.global_weight else None
        self.consistency = PatchConsistency(encoder.width) if config.patch_weight else None
        self.compares_clouds = self.bootstrap is not None

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        batch = len(views[0].points)
        patches = encoder.group(torch.cat([view.points for view in views]))  # 2B clouds
        student = encoder(patches).final
        taught = self.teacher(patches).final.roll(batch, 0)  # each row meets its other view

        loss = student.new_zeros((), dtype=torch.float32)
        if self.bootstrap is not None:
            loss = loss + self.config.global_weight * self.bootstrap(pool(student), pool(taught))
        if self.consistency is not None:
            source = torch.cat([view.source for view in views])
            centres = take(source, patches.centre_index)
            gaps = (centres[:, :, None] - centres.roll(batch, 0)[:, None]).norm(dim=-1)
            pairs = gaps < self.config.pair_distance * frame_of(source, unit_sphere=True).radius
            loss = loss + self.config.patch_weight * self.consistency(student, taught, pairs)
        return Outcome(loss, student, taught)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        heads = [head for head in (self.bootstrap, self.consistency) if head is not None]
        return [(self.teacher, encoder), *((head.teacher, head.projector) for head in heads)]


class Bootstrap(nn.Module):
    """BYOL's heads and loss (Grill et al., 2020), for any pair of student and teacher vectors.

    With a `temperature`, the loss is MoCo v3's (Chen, Xie and He, 2021) on the same heads.
    """

    def __init__(self, dim: int, temperature: float | None = None) -> None:
        super().__init__()
        self.temperature = temperature
        self.projector = _projection(2 * dim, dim)
        self.predictor = _projection(dim, dim)
        self.teacher = Teacher(self.projector)

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Match embeddings (M * B, 2 * dim), M rounds of B clouds, to the teacher's (B, ...)."""
        targets = self.teacher(teacher)
        predictions = self.predictor(self.projector(student)).unflatten(0, (-1, len(targets)))
        predictions, targets = predictions.float(), targets.float()
        if self.temperature is None:
            return (2 - 2 * F.cosine_similarity(predictions, targets, dim=-1)).mean()
        return contrast(predictions, rivals_of(targets, self.training), self.temperature)


class PatchConsistency(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.projector = _projection(dim, dim)
        self.transform = Linear(dim, dim)
        self.teacher = Teacher(self.projector)

    def forward(self, student: Tensor, teacher: Tensor, pairs: Tensor) -> Tensor:
        """Features (B, P, dim) of two views, and which of their patches pair up (B, P, P)."""
        projected = self.projector(student.flatten(0, 1)).view(student.shape)
        targets = self.teacher(teacher.flatten(0, 1)).view(teacher.shape)
        smoothed = _cosines(projected, projected).relu().square() @ self.transform(projected)
        distances = (2 - 2 * _cosines(smoothed, targets).float()) * pairs
        return (distances.sum((1, 2)) / pairs.sum((1, 2)).clamp_min(1)).mean()


def _projection(inputs: int, dim: int) -> nn.Sequential:
    return nn.Sequential(*dense(inputs, 4 * dim), Linear(4 * dim, dim))


def contrast(predictions: Tensor, rivals: Tensor, temperature: float) -> Tensor:
    """InfoNCE (van den Oord et al., 2018) of (M, B, C). The first B `rivals` are its targets."""
    logits = _cosines(predictions, rivals).float() / temperature
    own = logits.log_softmax(-1).diagonal(dim1=1, dim2=2)
    return -2 * temperature * own.mean()  # as in MoCo v3, this gives it the scale of BYOL's loss


def rivals_of(targets: Tensor, is_training: bool) -> Tensor:
    """The targets of all ranks, this one's first, so that their number does not matter.

    In validation the ranks are not in step, and each keeps to its own.
    """
    if not (is_training and dist.is_available() and dist.is_initialized()):
        return targets
    gathered = [torch.empty_like(targets) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, targets.contiguous())
    return torch.cat(gathered).roll(-dist.get_rank() * len(targets), dims=0)


def _cosines(first: Tensor, second: Tensor) -> Tensor:
    return F.normalize(first, dim=-1) @ F.normalize(second, dim=-1).mT
