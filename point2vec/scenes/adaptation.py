"""A mean teacher (Tarvainen and Valpola, 2017) that adapts a model of scenes to unlabelled tiles.

The teacher classifies a real crop. The student must agree with it on a copy that is thinned and
rotated, and may lack its returns. Simulated crops in the same batch keep the classes' meaning.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.data.config import Classes
from point2vec.data.preprocessing import SCENE_SCALE
from point2vec.nn.encoder import Encoder
from point2vec.nn.ground import Ground, floor_columns
from point2vec.nn.scene_head import SceneHead
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.scenes.simulator import CODES
from point2vec.utils.errors import require

_GRASS = 1.2  # voxels
ADAPT_FIRST = (
    "Adapt a model with the standard codes, such as point2vec-airborne, and then fine-tune that "
    "on your classes."
)


@dataclass(frozen=True)
class AdaptConfig:
    """Adapting to unlabelled tiles."""

    weight: float = 0.0
    """Weight of the teacher's loss. Above 0, the tiles' labels are not read, and simulated scans
    take their place."""
    temperature: float = 0.5
    """Below 1, it sharpens the teacher's probabilities."""
    teacher: TeacherConfig = field(default_factory=lambda: TeacherConfig(0.997, 0.997, None))

    def __post_init__(self) -> None:
        require(self.weight >= 0, "model.adapt.weight must not be negative.")
        require(self.temperature > 0, "model.adapt.temperature must be positive.")


def require_simulated(classes: Classes) -> None:
    """Simulated labels would teach a model that a class which they lack does not exist."""
    lacking = []
    for name, codes in classes.items():
        if set(codes).isdisjoint(CODES):
            lacking.append(f"{name} {list(codes)}")
    require(
        not lacking,
        f"Adapting would erase the class(es) {', '.join(lacking)}: it also trains on simulated "
        f"scans, which have only the codes {list(CODES)}. {ADAPT_FIRST}",
    )


class Adaptation(nn.Module):
    """The teacher's copies of the encoder and the head, and the loss of disagreeing with them."""

    first_classes: Tensor  # of a fixed sample of the tiles' points, before adapting

    def __init__(
        self, config: AdaptConfig, encoder: Encoder, head: SceneHead, sample: int, ground_label: int
    ) -> None:
        super().__init__()
        self.config = config
        self.encoder = Teacher(encoder)
        self.head = Teacher(head)
        self.ground_label = ground_label
        self.register_buffer("first_classes", torch.zeros(sample, dtype=torch.int32))

    def forward(
        self,
        logits: Tensor,
        shift: Tensor,
        points: Tensor,
        ground: Ground,
        queries: Tensor,
        anchors: Tensor,
    ) -> Tensor:
        """The loss of the student's logits (B, Q, classes), given the teacher's input.

        The crops are real, so the head's `shift` applies to both, as it does in prediction.
        """
        logits = logits + shift
        teacher_logits = self.head(self.encoder.average, points, ground, queries, anchors)
        teacher_logits = teacher_logits.float().flatten(0, 1) + shift
        sharpened = teacher_logits / self.config.temperature
        targets = sharpened.softmax(-1)
        losses = F.cross_entropy(logits.flatten(0, 1), targets, reduction="none")

        is_low = _is_low(points, ground, queries, anchors).flatten()
        is_not_ground = teacher_logits.argmax(-1) != self.ground_label
        is_grass = is_low & is_not_ground
        losses = losses * ~is_grass
        return self.config.weight * losses.mean()


def _is_low(points: Tensor, ground: Ground, queries: Tensor, anchors: Tensor) -> Tensor:
    """Which queries (B, Q) lie just above the floor. The teacher may only confirm them as ground.

    Thinning can make a blade of grass the lowest point that the student sees. Taught that it is
    grass, the student would lower the border of the ground, and the teacher would follow it down.
    """
    anchor_y = points[..., 1].gather(1, anchors)
    rise = queries[..., 1] - anchor_y

    def voxels_above(column: int) -> Tensor:
        anchor_heights = ground.heights[..., column].gather(1, anchors)
        return SCENE_SCALE * (anchor_heights + rise)

    floor_column, ground_column = floor_columns(ground)
    above_floor = voxels_above(floor_column)
    is_near_floor = above_floor < _GRASS
    is_off_floor = above_floor > _GRASS / 10
    is_near_ground = voxels_above(ground_column) < 2 * _GRASS
    return is_near_floor & is_off_floor & is_near_ground
