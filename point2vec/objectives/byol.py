"""BYOL (Grill et al., 2020) on two views, with patch-level consistency (Xie et al., 2021)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from point2vec.data.preprocessing import frame_of
from point2vec.nn.encoder import Encoder, final_at_patches, pool
from point2vec.nn.fast.layers import Linear
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.contrastive import Bootstrap, cosines, projection_head
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.ops import take
from point2vec.utils.errors import require


@dataclass(frozen=True)
class ByolConfig(ObjectiveConfig):
    """BYOL and patch-level consistency (PixPro). Either weight may be zero."""

    teacher: TeacherConfig = field(default_factory=lambda: TeacherConfig(0.99, 0.999))
    global_weight: float = 1.0
    """Weight of BYOL's loss between the two views' embeddings."""
    patch_weight: float = 1.0
    """Weight of the consistency between the two views' patches."""
    pair_distance: float = 0.2
    """Patches pair up when their centres are this close, in units of the cloud's radius."""

    def __post_init__(self) -> None:
        smaller, larger = sorted([self.global_weight, self.patch_weight])
        require(
            smaller >= 0 and larger > 0,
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
        self.bootstrap = None
        if config.global_weight:
            self.bootstrap = Bootstrap(encoder.width)
            self.compares_clouds = True
        self.consistency = None
        if config.patch_weight:
            self.consistency = PatchConsistency(encoder.width)

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        batch_size = len(views[0].points)
        points = torch.cat([view.points for view in views])  # 2B clouds
        patches = encoder.group(points)
        student_layers = encoder(patches)
        teacher_layers = self.teacher(patches)
        student_features = student_layers.final
        teacher_features = teacher_layers.final.roll(batch_size, 0)  # each row's other view

        loss = student_features.new_zeros((), dtype=torch.float32)
        if self.bootstrap is not None:
            student_embeddings = pool(student_features)
            teacher_embeddings = pool(teacher_features)
            global_loss = self.bootstrap(student_embeddings, teacher_embeddings)
            loss = loss + self.config.global_weight * global_loss
        if self.consistency is not None:
            student_patches = final_at_patches(student_layers, patches.centres)
            teacher_patches = final_at_patches(teacher_layers, patches.centres)
            teacher_patches = teacher_patches.roll(batch_size, 0)
            pairs = self.pair_patches(views, patches.centre_index)
            patch_loss = self.consistency(student_patches, teacher_patches, pairs)
            loss = loss + self.config.patch_weight * patch_loss
        return Outcome(loss, student_features, teacher_features)

    def pair_patches(self, views: list[View], centre_index: Tensor) -> Tensor:
        """Which patches (2B, P, P) lay close to which of the other view's, before augmenting."""
        batch_size = len(views[0].points)
        source = torch.cat([view.source for view in views])
        centres = take(source, centre_index)
        other_centres = centres.roll(batch_size, 0)
        offsets = centres[:, :, None] - other_centres[:, None]
        distances = offsets.norm(dim=-1)
        radius = frame_of(source, unit_sphere=True).radius
        threshold = self.config.pair_distance * radius
        return distances < threshold

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        pairs: list[tuple[Teacher, nn.Module]] = [(self.teacher, encoder)]
        for head in (self.bootstrap, self.consistency):
            if head is not None:
                pairs.append((head.teacher, head.projector))
        return pairs


class PatchConsistency(nn.Module):
    """PixPro's loss: a patch, smoothed with similar ones, matches its partners in another view."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.projector = projection_head(dim, dim)
        self.transform = Linear(dim, dim)
        self.teacher = Teacher(self.projector)

    def forward(self, student: Tensor, teacher: Tensor, pairs: Tensor) -> Tensor:
        """Features (B, P, dim) of two views, and which of their patches pair up (B, P, P)."""
        student_rows = student.flatten(0, 1)  # BatchNorm takes (rows, dim)
        projected = self.projector(student_rows)
        projected = projected.view(student.shape)
        teacher_rows = teacher.flatten(0, 1)
        targets = self.teacher(teacher_rows)
        targets = targets.view(teacher.shape)

        self_similarity = cosines(projected, projected)
        affinity = self_similarity.relu().square()
        values = self.transform(projected)
        smoothed = affinity @ values
        similarity = cosines(smoothed, targets).float()
        distances = 2 - 2 * similarity
        pair_distances = distances * pairs
        totals = pair_distances.sum((1, 2))
        pair_counts = pairs.sum((1, 2)).clamp_min(1)
        cloud_losses = totals / pair_counts
        return cloud_losses.mean()
