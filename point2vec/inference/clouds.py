"""One cloud or many, as the methods of `Model` take them."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
from torch import Tensor

from point2vec.cloud import Cloud
from point2vec.datasets.items import CloudLike, as_cloud
from point2vec.datasets.preparation import Preprocessing, prepare
from point2vec.errors import require

Clouds = CloudLike | Sequence[CloudLike]


def as_list(clouds: Clouds) -> list[CloudLike]:
    if isinstance(clouds, str | PathLike | Cloud):
        return [clouds]
    if isinstance(clouds, np.ndarray | Tensor) and clouds.ndim != 3:
        return [clouds]
    listed = list(clouds)
    require(listed, "No clouds were given.")
    return listed


def prepared(cloud: CloudLike, settings: Preprocessing, name: str) -> np.ndarray:
    if isinstance(cloud, str | PathLike):
        name = str(cloud)
    return prepare(as_cloud(cloud, name).points, settings.up_axis, settings.scale, name)
