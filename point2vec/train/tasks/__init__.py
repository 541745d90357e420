"""The LightningModules."""

from point2vec.train.tasks.base import Task
from point2vec.train.tasks.classify import Classify
from point2vec.train.tasks.pretrain import Pretrain
from point2vec.train.tasks.regress import Regress
from point2vec.train.tasks.segment import Segment
from point2vec.train.tasks.segment_scenes import SegmentScenes

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Pretrain, Classify, Regress, Segment, SegmentScenes)
}
