"""The pretraining objectives, by the name that `model.objective.name` takes. Internal."""

from point2vec.objectives import byol, data2vec, dino, maskfeat, point2vec, point_mae, restore
from point2vec.objectives.base import Objective
from point2vec.utils.registry import Registry

OBJECTIVES = Registry[Objective](
    "model.objective.name",
    Objective,
    {
        "point2vec": point2vec.Point2Vec,
        "data2vec": data2vec.Data2Vec,
        "point_mae": point_mae.PointMae,
        "byol": byol.Byol,
        "dino": dino.Dino,
        "maskfeat": maskfeat.MaskFeat,
        "restore": restore.Restore,
    },
)
