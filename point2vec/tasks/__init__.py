"""The LightningModules, by the name that a config's `task` takes. Internal."""

from point2vec.tasks.classify import Classify
from point2vec.tasks.pretrain import Pretrain
from point2vec.tasks.segment import Segment
from point2vec.tasks.task import Task

TASKS: dict[str, type[Task]] = {"pretrain": Pretrain, "classify": Classify, "segment": Segment}
