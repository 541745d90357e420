"""One cloud or many, as the methods of `Model` take them."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
import torch
from torch import Tensor

from point2vec.channels import encode
from point2vec.cloud import Cloud
from point2vec.datasets.items import CloudLike, as_cloud
from point2vec.datasets.preparation import Preprocessing, prepare, prepare_cloud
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


def prepared(cloud: CloudLike, how: Preprocessing, name: str) -> np.ndarray:
    """All of its points, each followed by its channels: float32 (N, 3 + C)."""
    cloud = as_cloud(cloud, name, attributes=bool(how.channels))
    if not how.channels:
        return prepare(cloud.points, how.up_axis, how.scale, cloud.name or name)
    cloud = prepare_cloud(cloud, how.up_axis, how.scale, cloud.name or name, how.channel_names)
    attributes = {
        key: torch.from_numpy(of)
        for key, of in cloud.attributes.items()
        if key in how.channel_names
    }
    return encode(torch.from_numpy(cloud.points), attributes, how.channels).numpy()
