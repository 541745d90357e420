"""What you need to write an objective, an encoder or an augmentation. See docs/extending.md."""

from point2vec.augmentation import Augmentation
from point2vec.nn.encoder import Encoder, Patches
from point2vec.nn.transformer import Layers, Transformer
from point2vec.objectives.objective import Objective, Outcome, View
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.transforms import take

__all__ = [
    "Augmentation",
    "Encoder",
    "Layers",
    "Objective",
    "Outcome",
    "Patches",
    "Teacher",
    "TeacherConfig",
    "Transformer",
    "View",
    "take",
]
