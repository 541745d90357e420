"""Tiny tasks, built without the command line."""

from point2vec.configuration.settings import Settings
from point2vec.datasets.batch import Batches
from point2vec.runs import assembly
from tests.support.runs import tiny

OBJECTIVES = {
    "point2vec": ("pretrain",),
    "point2vec_cpu": ("pretrain_cpu",),
    "data2vec": ("pretrain data2vec",),
    "point_mae": ("pretrain point_mae",),
    "byol": ("pretrain byol",),
    "maskfeat": ("pretrain", "--model.objective.name", "maskfeat"),
    "pixpro": ("pretrain byol", "--model.objective.global_weight", "0"),
}
TASKS = {
    **OBJECTIVES,
    "classify": ("finetune", "--model.head.pooling", "token+max+mean"),
    "segment": ("segment_shapenetpart", "--model.head.layers", "[0, 1]"),
}


def settings_of(configs, *flags):
    return Settings("fit", [str(part) for part in tiny("unused", configs, *flags)[1:]])


def task_and_batch(configs, *flags):
    settings = settings_of(configs, *flags)
    corpus = settings.data_config.open()
    task, _ = assembly.build_task(settings, corpus, seed=0)
    return task, Batches(corpus.train, task.config.num_points)[[0, 5, 10, 15]]
