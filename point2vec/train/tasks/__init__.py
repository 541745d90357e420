"""The LightningModules. The one for scenes is in `scenes/task.py`."""

from point2vec.train.tasks.base import Task
from point2vec.train.tasks.classify import Classify
from point2vec.train.tasks.pretrain import Pretrain
from point2vec.train.tasks.regress import Regress
from point2vec.train.tasks.segment import Segment

__all__ = ["Classify", "Pretrain", "Regress", "Segment", "Task"]
