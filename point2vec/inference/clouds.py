"""The forms in which users hand over clouds: arrays, tensors, paths and lists of them."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
from torch import Tensor

from point2vec.datasets.preparation import Preprocessing, prepare
from point2vec.errors import UserError, require
from point2vec.formats import read_points

Cloud = np.ndarray | Tensor | str | PathLike[str]
Clouds = Cloud | Sequence[Cloud]


def as_list(clouds: Clouds) -> list[Cloud]:
    if isinstance(clouds, str | PathLike):
        return [clouds]
    if isinstance(clouds, np.ndarray | Tensor) and clouds.ndim != 3:
        return [clouds]
    listed = list(clouds)
    require(listed, "No clouds were given.")
    return listed


def prepared(cloud: Cloud, settings: Preprocessing, name: str) -> np.ndarray:
    if isinstance(cloud, str | PathLike):
        name, cloud = str(cloud), read_points(cloud)
    elif isinstance(cloud, Tensor):
        cloud = cloud.detach().cpu().double().numpy()
    try:
        points = np.asarray(cloud).astype(np.float64, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name}: is not an array of real numbers ({error}).") from error
    return prepare(points, settings.up_axis, settings.scale, name)
