"""One cloud or many, as the methods of `Model` take them."""

from collections.abc import Sequence
from os import PathLike
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from point2vec.channels import encode
from point2vec.cloud import Cloud
from point2vec.datasets.items import CloudLike, as_cloud
from point2vec.datasets.preparation import Preprocessing, fitting_rows, without_strays
from point2vec.datasets.strays import find_strays
from point2vec.errors import require, warn

Clouds = CloudLike | Sequence[CloudLike]


def as_list(clouds: Clouds) -> list[CloudLike]:
    if isinstance(clouds, str | PathLike | Cloud):
        return [clouds]
    if isinstance(clouds, np.ndarray | Tensor) and clouds.ndim != 3:
        return [clouds]
    listed = list(clouds)
    require(listed, "No clouds were given.")
    return listed


class Prepared(NamedTuple):
    everything: np.ndarray  # (N, 3)
    shown: np.ndarray  # (n, 3 + C): what the encoder's sample is taken from, with the channels


def prepared(cloud: CloudLike, how: Preprocessing, name: str) -> Prepared:
    given = as_cloud(cloud, name, attributes=bool(how.channels))
    name = given.name or name
    if not how.channels:
        given = Cloud(given.points)
    whole = how.preparation.apply(given, name)
    if not how.drop_strays:
        _warn_of_strays(whole.points, name)
    shown = without_strays(whole)
    shown = shown.take(fitting_rows(shown.points, how.num_points))
    own = {key: of for key, of in shown.attributes.items() if key in how.channel_names}
    attributes = {key: torch.from_numpy(values) for key, values in own.items()}
    columns = encode(torch.from_numpy(shown.points), attributes, how.channels)
    return Prepared(whole.points, columns.numpy())


def _warn_of_strays(points: np.ndarray, name: str) -> None:
    """Of those that set the cloud's scale, since they do by far the most harm."""
    radii, strays = np.linalg.norm(points, axis=1), find_strays(points)
    if count := np.count_nonzero(radii[strays] > 1.2 * np.delete(radii, strays).max()):
        warn(
            f"{name}: has {count} stray point(s), which can spoil the result. To have this model "
            "pass over them, add --drop_strays, or load it with drop_strays=True."
        )
