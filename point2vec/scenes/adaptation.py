"""A mean teacher (Tarvainen and Valpola, 2017) that adapts a model of scenes to unlabelled tiles.

The teacher classifies a real crop. The student must agree with it on a copy that is thinned and
turned, and may lack its returns. Simulated crops in the same batch keep the classes' meaning.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.data.preprocessing import SCENE_SCALE
from point2vec.nn.encoder import Encoder
from point2vec.nn.ground import Ground, floor_columns
from point2vec.nn.scene_head import SceneHead
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.utils.errors import require

_GRASS = 1.2  # voxels


@dataclass(frozen=True)
class AdaptConfig:
    """Adapting to unlabelled tiles."""

    weight: float = 0.0
    """Weight of the teacher's loss. Above 0, the tiles' labels are not read, and simulated scans
    take their place."""
    temperature: float = 0.5
    """Below 1, it makes the teacher's probabilities more decided."""
    teacher: TeacherConfig = field(default_factory=lambda: TeacherConfig(0.997, 0.997, None))

    def __post_init__(self) -> None:
        require(self.weight >= 0, "model.adapt.weight must not be negative.")
        require(self.temperature > 0, "model.adapt.temperature must be positive.")


class Adaptation(nn.Module):
    first_classes: Tensor  # of a fixed sample of the tiles' points, before adapting

    def __init__(
        self, config: AdaptConfig, encoder: Encoder, head: SceneHead, sample: int, of_ground: int
    ) -> None:
        super().__init__()
        self.config, self.encoder, self.head = config, Teacher(encoder), Teacher(head)
        self.of_ground = of_ground  # that class's number
        self.register_buffer("first_classes", torch.zeros(sample, dtype=torch.int32))

    def forward(
        self, logits: Tensor, points: Tensor, ground: Ground, asked: Tensor, anchors: Tensor
    ) -> Tensor:
        """The loss of the student's logits (B, Q, classes). The rest is the teacher's view."""
        taught = self.head(self.encoder.average, points, ground, asked, anchors).float()
        targets = (taught / self.config.temperature).softmax(-1)
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1), reduction="none")
        is_grass = _is_low(points, ground, asked, anchors) & (taught.argmax(-1) != self.of_ground)
        return self.config.weight * (losses * ~is_grass.flatten()).mean()


def _is_low(points: Tensor, ground: Ground, asked: Tensor, anchors: Tensor) -> Tensor:
    """Which points (B, Q) lie just above the floor. The teacher may only confirm them as ground.

    Thinning can make a blade of grass the lowest point that the student sees. Taught that it is
    grass, the student would lower the border of the ground, and the teacher would follow it down.
    """
    rise = asked[..., 1] - points[..., 1].gather(1, anchors)
    over_floor, over_ground = (
        SCENE_SCALE * (ground.heights[..., column].gather(1, anchors) + rise)
        for column in floor_columns(ground)
    )
    return (over_floor < _GRASS) & (over_ground < 2 * _GRASS) & (over_floor > _GRASS / 10)
