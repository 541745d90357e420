"""A mean teacher (Tarvainen and Valpola, 2017) that adapts a model of scenes to unlabelled tiles.

The teacher classifies a real crop. The student must agree with it on a copy that is thinned and
turned, and may lack its returns. Simulated crops in the same batch keep the classes' meaning.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.encoder import Encoder
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.scenes.ground import Ground
from point2vec.scenes.head import SceneHead
from point2vec.utils.errors import require


@dataclass(frozen=True)
class AdaptConfig:
    """Adapting to unlabelled tiles."""

    weight: float = 0.0
    """Weight of the teacher's loss. Above 0, the tiles' labels are not read, and simulated scans
    take their place."""
    temperature: float = 0.5
    """Below 1, it makes the teacher's probabilities more decided."""
    teacher: TeacherConfig = field(default_factory=lambda: TeacherConfig(0.99, 0.99, None))

    def __post_init__(self) -> None:
        require(self.weight >= 0, "model.adapt.weight must not be negative.")
        require(self.temperature > 0, "model.adapt.temperature must be positive.")


class Adaptation(nn.Module):
    first_classes: Tensor  # of a fixed sample of the tiles' points, before adapting

    def __init__(self, config: AdaptConfig, encoder: Encoder, head: SceneHead, sample: int) -> None:
        super().__init__()
        self.config, self.encoder, self.head = config, Teacher(encoder), Teacher(head)
        self.register_buffer("first_classes", torch.zeros(sample, dtype=torch.int16))

    def forward(
        self, logits: Tensor, points: Tensor, ground: Ground, asked: Tensor, anchors: Tensor
    ) -> Tensor:
        """The loss of the student's logits (B, Q, classes). The rest is the teacher's view."""
        taught = self.head(self.encoder.average, points, ground, asked, anchors).float()
        targets = (taught / self.config.temperature).softmax(-1)
        return self.config.weight * F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))
