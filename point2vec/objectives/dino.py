"""DINO (Caron et al., 2021) on crops of point clouds, after AsymDSD (Leijenaar and Kasaei, 2025).

A teacher, the exponential moving average of the whole student, assigns each of two large crops to
learned prototypes. The student must give the same assignment to every other crop of that cloud,
including small ones. KoLeo (Sablayrolles et al., 2019) spreads the embeddings out, as in DINOv2.

This file uses only names that `point2vec.plugins` offers, and `point2vec.UserError`. It is the
place to start from for an objective of your own.
"""

import inspect
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.encoder import Encoder, pool
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.contrastive import gather_from_ranks
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.ops import take
from point2vec.utils.errors import UserError


@dataclass(frozen=True)
class DinoConfig(ObjectiveConfig):
    """The DINO objective. The defaults were chosen on short runs of small encoders."""

    global_fraction: tuple[float, float] = (0.4, 1.0)
    """Range of the fraction of a cloud's points in each of the two global crops."""
    local_fraction: tuple[float, float] = (0.1, 0.4)
    """Range of the fraction of a cloud's points in a local crop."""
    local_crops: int = 2
    """Local crops of each of the two views. Each has a quarter of the patches of a global crop."""
    prototypes: int = 1024
    """Number of prototypes to which crops are assigned."""
    student_temperature: float = 0.1
    """Temperature of the student's softmax."""
    teacher_temperature: tuple[float, float] = (0.03, 0.05)
    """Temperature of the teacher's softmax, before and after its warm-up."""
    temperature_warmup: float = 0.3
    """Fraction of the run over which the teacher's temperature warms up."""
    centre_momentum: float = 0.9
    """Momentum of the running mean that is subtracted from the teacher's logits."""
    koleo_weight: float = 0.1
    """Weight of the KoLeo loss."""
    teacher: TeacherConfig = field(default_factory=lambda: TeacherConfig(0.95, 0.99))

    def __post_init__(self) -> None:
        for name in ("global_fraction", "local_fraction"):
            low, high = getattr(self, name)
            _check(0 < low <= high <= 1, name, "be [low, high] with 0 < low <= high <= 1")
        _check(self.local_crops >= 0, "local_crops", "not be negative")
        _check(self.prototypes > 1, "prototypes", "be at least 2")
        _check(self.koleo_weight >= 0, "koleo_weight", "not be negative")
        _check(self.student_temperature > 0, "student_temperature", "be positive")
        for temperature in self.teacher_temperature:
            _check(temperature > 0, "teacher_temperature", "be positive")
        _check(0 < self.temperature_warmup <= 1, "temperature_warmup", "be in (0, 1]")
        _check(0 <= self.centre_momentum < 1, "centre_momentum", "be in [0, 1)")


def _check(is_valid: bool, setting: str, rule: str) -> None:
    if not is_valid:
        raise UserError(f"model.objective.{setting} must {rule}.")


class Dino(Objective):
    Config = DinoConfig
    config: DinoConfig
    centre: Tensor
    views = 2
    compares_clouds = True

    def __init__(self, config: DinoConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        group_arguments = inspect.signature(encoder.group).parameters
        if config.local_crops and "num_patches" not in group_arguments:
            raise UserError(
                f"dino cuts local crops into fewer patches, so `group` of {encoder.config.name} "
                "needs the argument `num_patches`. Add it, or set model.objective.local_crops to 0."
            )
        embedding_width = 2 * encoder.width  # the maximum and the mean
        self.head = DinoHead(embedding_width, config.prototypes)
        self.teacher = Teacher(encoder)
        self.teacher_head = Teacher(self.head)
        centre = torch.zeros(config.prototypes)  # the running mean of the teacher's logits
        self.register_buffer("centre", centre)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        return [(self.teacher, encoder), (self.teacher_head, self.head)]

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        config = self.config
        points = torch.cat([view.points for view in views])  # (2B, N, 3 + C)
        batch_size = len(views[0].points)
        num_points = points.shape[1]

        # The teacher assigns the global crops to the prototypes.
        global_crops = random_crop(points, config.global_fraction, num_points)
        global_patches = encoder.group(global_crops)
        teacher_features = self.teacher(global_patches).final
        teacher_embeddings = pool(teacher_features)
        teacher_logits = self.teacher_head(teacher_embeddings)
        temperature = self.teacher_temperature()
        centred_logits = teacher_logits - self.centre
        targets = F.softmax(centred_logits / temperature, dim=-1)
        if self.training:
            self.update_centre(teacher_logits)

        # The student sees the global crops and the local ones.
        global_features = encoder(global_patches).final
        global_embeddings = pool(global_features)
        embeddings = global_embeddings
        if config.local_crops:
            local_embeddings = self.embed_local_crops(encoder, points)
            embeddings = torch.cat([global_embeddings, local_embeddings])
        student_logits = self.head(embeddings)
        logits = student_logits / config.student_temperature

        logits = logits.unflatten(0, (-1, batch_size))  # (crops, B, prototypes)
        targets = targets.unflatten(0, (2, batch_size))
        distillation = distillation_loss(logits, targets)
        first_embeddings = global_embeddings[:batch_size]  # one crop of each cloud
        koleo = koleo_loss(first_embeddings, self.training)
        loss = distillation + config.koleo_weight * koleo

        # In a collapse the two entropies meet, since every crop gets the same targets.
        mean_targets = targets.mean((0, 1))
        metrics = {
            "distillation": distillation,
            "koleo": koleo,
            "teacher_temperature": temperature,
            "teacher_entropy": entropy(targets).mean(),
            "prototype_entropy": entropy(mean_targets),
        }
        return Outcome(loss, metrics=metrics)

    def embed_local_crops(self, encoder: Encoder, points: Tensor) -> Tensor:
        """Clouds (2B, N, 3 + C) -> embeddings (local_crops * 2B, 2 * width)."""
        sizes = encoder.config
        num_patches = max(sizes.num_patches // 4, 1)
        cloud_size = points.shape[1]
        num_points = max(cloud_size // 4, sizes.patch_size)
        points = points.repeat(self.config.local_crops, 1, 1)
        crops = random_crop(points, self.config.local_fraction, num_points)
        patches = encoder.group(crops, num_patches=num_patches)
        features = encoder(patches).final
        return pool(features)

    def teacher_temperature(self) -> Tensor:
        """It rises linearly, and then stays."""
        start, end = self.config.teacher_temperature
        progress = self.centre.new_ones(()) * self.progress  # a tensor, also without compiling
        warmup = self.config.temperature_warmup
        warmed_up = (progress / warmup).clamp(max=1)
        return start + (end - start) * warmed_up

    def update_centre(self, teacher_logits: Tensor) -> None:
        """Centring on the mean of all ranks keeps one prototype from taking every crop."""
        mean = teacher_logits.mean(0)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(mean)
            mean = mean / dist.get_world_size()
        momentum = self.config.centre_momentum
        self.centre.lerp_(mean, 1 - momentum)


class DinoHead(nn.Module):
    """An MLP, and then the cosine with each prototype."""

    def __init__(self, inputs: int, prototypes: int, hidden: int = 512, outputs: int = 128) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(inputs, hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.GELU(),
            nn.Linear(hidden, outputs),
        )
        directions = torch.randn(prototypes, outputs)
        self.prototypes = nn.Parameter(0.02 * directions)

    def forward(self, embeddings: Tensor) -> Tensor:
        projected = self.mlp(embeddings)
        projected = F.normalize(projected, dim=-1)
        prototypes = F.normalize(self.prototypes, dim=-1)
        cosines = F.linear(projected, prototypes)
        return cosines.float()


def random_crop(points: Tensor, fraction: tuple[float, float], num_points: int) -> Tensor:
    """A random fraction of each cloud (B, N, 3 + C): the points nearest to a random one.

    Every crop gets `num_points` points, so a large crop is thinned and a small one repeats points.
    """
    batch_size, cloud_size, _ = points.shape
    device = points.device
    xyz = points[..., :3]
    anchor_index = torch.randint(cloud_size, (batch_size, 1), device=device)
    anchors = take(xyz, anchor_index)
    distances = (xyz - anchors).norm(dim=-1)
    nearest_first = distances.argsort(1)

    fractions = torch.empty(batch_size, 1, device=device)
    fractions.uniform_(*fraction)
    strides = fractions * cloud_size / num_points
    ranks = torch.arange(num_points, device=device) * strides
    ranks = ranks.long()
    crop_index = take(nearest_first, ranks)
    crops = take(points, crop_index)

    # Neither a crop's place nor its size may tell which part of the cloud it is.
    crop_xyz = crops[..., :3]
    crop_xyz = crop_xyz - crop_xyz.mean(1, keepdim=True)
    crop_radius = radius(crop_xyz).clamp_min(1e-6)
    zoom = radius(xyz) / crop_radius
    crop_xyz = crop_xyz * zoom
    channels = crops[..., 3:]
    return torch.cat([crop_xyz, channels], dim=-1)


def radius(xyz: Tensor) -> Tensor:
    """The largest distance (B, 1, 1) of each cloud's points from their mean."""
    offsets = xyz - xyz.mean(1, keepdim=True)
    distances = offsets.norm(dim=-1, keepdim=True)
    return distances.amax(1, keepdim=True)


def distillation_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy between each global crop's targets and every other crop's logits.

    `targets` is (2, B, prototypes). `logits` is (crops, B, prototypes), the global crops first.
    """
    log_probabilities = logits.log_softmax(-1)
    losses = []
    for crop, crop_targets in enumerate(targets):
        cross_entropy = -(crop_targets * log_probabilities).sum(-1)  # (crops, B)
        earlier_crops = cross_entropy[:crop]
        later_crops = cross_entropy[crop + 1 :]
        losses += [earlier_crops, later_crops]
    return torch.cat(losses).mean()


def koleo_loss(embeddings: Tensor, is_training: bool) -> Tensor:
    """Minus the mean log distance from each embedding (B, D) to its nearest other one.

    The neighbours come from all ranks, and get no gradient.
    """
    embeddings = F.normalize(embeddings.float(), dim=-1)
    candidates = gather_from_ranks(embeddings, is_training)
    if len(candidates) == 1:  # the last batch of a validation may have one cloud
        return embeddings.new_zeros(())
    distances = torch.cdist(embeddings.detach(), candidates)
    distances.diagonal().fill_(torch.inf)
    nearest = distances.argmin(1)
    neighbours = candidates[nearest]
    nearest_distances = F.pairwise_distance(embeddings, neighbours)
    log_distances = nearest_distances.log()
    return -log_distances.mean()


def entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)
