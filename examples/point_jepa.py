"""Point-JEPA (Saito et al., arXiv 2404.16432) as a plug-in objective.

point2vec fit -c demo -c examples/point_jepa.yaml

That overlay names this class. The defaults below are for a long run of a full-size model.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.plugins import (
    Encoder,
    Objective,
    ObjectiveConfig,
    Outcome,
    Teacher,
    TeacherConfig,
    Transformer,
    View,
    interpolate,
    take,
)


@dataclass(frozen=True)
class PointJepaConfig(ObjectiveConfig):
    targets: int = 4
    """Number of target runs."""
    target_share: tuple[float, float] = (0.15, 0.2)
    """Range of the fraction of all patches in a target run."""
    context_share: tuple[float, float] = (0.4, 0.75)
    """Range of the fraction of the other patches that the student sees."""
    predictor_depth: int = 6
    """Blocks of the predictor, which is half as wide as the encoder."""
    teacher: TeacherConfig = field(default_factory=lambda: TeacherConfig(0.9995, 0.99999))


class PointJepa(Objective):
    """From one run of neighbouring patches, predict a teacher's features for other runs."""

    Config = PointJepaConfig

    def __init__(self, config: PointJepaConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        width = encoder.width // 2
        self.teacher = Teacher(encoder.transformer)
        self.narrow = nn.Linear(encoder.width, width)
        self.widen = nn.Linear(width, encoder.width)
        self.position = nn.Sequential(nn.Linear(3, 128), nn.GELU(), nn.Linear(128, width))
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        depth = config.predictor_depth
        heads = math.gcd(width, 6)
        self.predictor = Transformer(width, depth, heads, position_every_block=False)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        return [(self.teacher, encoder.transformer)]

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        order = walk(patches.centres)
        centres = take(patches.centres, order)
        tokens = take(encoder.tokenize(patches), order)
        positions = encoder.positions(centres)
        runs, seen = self.draw_runs(order.shape[1], order.device)

        teacher = self.teacher(tokens, positions).with_centres(centres)
        features = interpolate(teacher.block_centres[-1], teacher.blocks[-1], centres)
        features = F.layer_norm(features, [encoder.width])
        targets = features[:, torch.cat(runs)]

        student = encoder.transform(tokens[:, seen], positions[:, seen])
        student = student.with_centres(centres[:, seen])
        context = self.narrow(student.final)
        run_predictions = [self.predict(context, student.centres, centres[:, run]) for run in runs]
        predictions = torch.cat(run_predictions, dim=1)

        loss = F.smooth_l1_loss(predictions, targets, beta=2)
        return Outcome(loss, predictions, targets)

    def draw_runs(self, num_patches: int, device: torch.device) -> tuple[list[Tensor], Tensor]:
        """The indices of each target run, and of the context, which avoids the targets.

        Only the runs' ends are drawn on the host. Copying indices to a GPU would wait for it.
        """
        config = self.config
        spans = [draw_span(num_patches, config.target_share) for _ in range(config.targets)]
        indices = torch.arange(num_patches, device=device)
        runs = [indices[span.start : span.stop] for span in spans]

        is_target = torch.zeros_like(indices).index_fill(0, torch.cat(runs), 1)
        targets_last = is_target.argsort(stable=True)
        num_others = num_patches - len(set().union(*spans))
        context = draw_span(num_others, config.context_share)
        return runs, targets_last[context.start : context.stop]

    def predict(self, context: Tensor, context_centres: Tensor, target_centres: Tensor) -> Tensor:
        batch_size, num_targets, _ = target_centres.shape
        mask_tokens = self.mask_token.expand(batch_size, num_targets, -1)
        tokens = torch.cat([context, mask_tokens], dim=1)
        centres = torch.cat([context_centres, target_centres], dim=1)
        features = self.predictor(tokens, self.position(centres)).final
        return self.widen(features[:, -num_targets:])


def walk(centres: Tensor) -> Tensor:
    """The order (B, P) in which to go from the smallest x + y + z to the nearest new centre."""
    distances = (centres[:, :, None] - centres[:, None]).square().sum(-1)  # (B, P, P)
    current = centres.sum(-1).argmin(1, keepdim=True)  # (B, 1)
    is_visited = torch.zeros_like(centres[..., 0], dtype=torch.bool)
    order = [current]
    for _ in range(centres.shape[1] - 1):
        is_visited = is_visited.scatter(1, current, True)
        from_current = take(distances, current)[:, 0]
        current = from_current.masked_fill(is_visited, torch.inf).argmin(1, keepdim=True)
        order.append(current)
    return torch.cat(order, dim=1)


def draw_span(count: int, fraction: tuple[float, float]) -> range:
    """Some consecutive numbers below `count`. A batch shares them, so that it stays rectangular."""
    drawn_fraction = torch.empty(()).uniform_(*fraction)
    length = max(int(count * drawn_fraction), 1)
    start = int(torch.randint(count - length + 1, ()))
    return range(start, start + length)
