"""What you need to write an objective, an encoder or an augmentation. See docs/extending.md."""

from point2vec.data.augmentation import Augmentation, AugmentConfig
from point2vec.nn.encoder import Encoder, EncoderConfig, Patches, interpolate, pool
from point2vec.nn.transformer import Layers, Transformer
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.contrastive import gather_from_ranks
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.ops import take

__all__ = [
    "AugmentConfig",
    "Augmentation",
    "Encoder",
    "EncoderConfig",
    "Layers",
    "Objective",
    "ObjectiveConfig",
    "Outcome",
    "Patches",
    "Teacher",
    "TeacherConfig",
    "Transformer",
    "View",
    "gather_from_ranks",
    "interpolate",
    "pool",
    "take",
]
