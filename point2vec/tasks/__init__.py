"""The LightningModules. `point2vec` exports the four classes; the rest is internal."""

from point2vec.tasks.classify import Classify
from point2vec.tasks.pretrain import Pretrain
from point2vec.tasks.segment import Segment
from point2vec.tasks.segment_scenes import SegmentScenes
from point2vec.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Pretrain, Classify, Segment, SegmentScenes)
}
