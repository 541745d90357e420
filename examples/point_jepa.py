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
    take,
)


@dataclass(frozen=True)
class PointJepaConfig(ObjectiveConfig):
    targets: int = 4
    """Number of target runs."""
    target_share: tuple[float, float] = (0.15, 0.2)
    """Range of the share of all patches in a target run."""
    context_share: tuple[float, float] = (0.4, 0.75)
    """Range of the share of the other patches that the student sees."""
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
        self.narrow, self.widen = nn.Linear(encoder.width, width), nn.Linear(width, encoder.width)
        self.position = nn.Sequential(nn.Linear(3, 128), nn.GELU(), nn.Linear(128, width))
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        depth, heads = config.predictor_depth, math.gcd(width, 6)
        self.predictor = Transformer(width, depth, heads, position_every_block=False)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        return [(self.teacher, encoder.transformer)]

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        order = walk(patches.centres)
        centres, tokens = take(patches.centres, order), take(encoder.tokenize(patches), order)
        positions, places = encoder.positions(centres), torch.arange(order.shape[1])
        runs = [draw_run(places, self.config.target_share) for _ in range(self.config.targets)]
        seen = draw_run(places[~torch.isin(places, torch.cat(runs))], self.config.context_share)

        targets = F.layer_norm(self.teacher(tokens, positions).blocks[-1], [encoder.width])
        context = self.narrow(encoder.transform(tokens[:, seen], positions[:, seen]).final)
        predictions = torch.cat([self.predict(context, centres, seen, run) for run in runs], dim=1)
        targets = targets[:, torch.cat(runs)]
        return Outcome(F.smooth_l1_loss(predictions, targets, beta=2), predictions, targets)

    def predict(self, context: Tensor, centres: Tensor, seen: Tensor, run: Tensor) -> Tensor:
        tokens = torch.cat([context, self.mask_token.expand(len(context), len(run), -1)], dim=1)
        positions = self.position(centres[:, torch.cat([seen, run])])
        return self.widen(self.predictor(tokens, positions).final[:, len(seen) :])


def walk(centres: Tensor) -> Tensor:
    """The order (B, P) in which to go from the smallest x + y + z to the nearest new centre."""
    distances = (centres[:, :, None] - centres[:, None]).square().sum(-1)  # (B, P, P)
    clouds, order = torch.arange(len(centres)), [centres.sum(-1).argmin(1)]
    for _ in range(centres.shape[1] - 1):
        distances[clouds, :, order[-1]] = torch.inf
        order.append(distances[clouds, order[-1]].argmin(1))
    return torch.stack(order, dim=1)


def draw_run(places: Tensor, share: tuple[float, float]) -> Tensor:
    """Consecutive places. The whole batch shares them, so that its tensors are rectangular."""
    length = max(int(len(places) * torch.empty(()).uniform_(*share)), 1)
    start = int(torch.randint(len(places) - length + 1, ()))
    return places[start : start + length]
