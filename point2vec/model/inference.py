"""From the clouds that a user passes to the network's input, and from its output to arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike

import numpy as np
import torch
from torch import Tensor

from point2vec.cloud import Cloud
from point2vec.data.batches import Batch, make_batch
from point2vec.data.items import CloudLike, as_cloud
from point2vec.data.preprocessing import Preprocessing
from point2vec.nn.encoder import Encoder, interpolate
from point2vec.nn.fast.layers import QUERIES_AT_ONCE
from point2vec.nn.features import LayerNumbers, embed_clouds
from point2vec.utils.cpu import adapt_spinning
from point2vec.utils.errors import require

Clouds = CloudLike | Sequence[CloudLike]


def as_list(clouds: Clouds) -> list[CloudLike]:
    if isinstance(clouds, str | PathLike | Cloud):
        return [clouds]
    if isinstance(clouds, np.ndarray | Tensor) and clouds.ndim != 3:
        return [clouds]
    listed = list(clouds)
    require(listed, "No clouds were given.")
    return listed


def prepared_batches(
    clouds: list[CloudLike], preprocessing: Preprocessing, batch_size: int
) -> Iterator[Batch]:
    for start in range(0, len(clouds), batch_size):
        prepared = []
        batch = clouds[start : start + batch_size]
        for index, cloud in enumerate(batch, start):
            prepared.append(_prepare(cloud, preprocessing, f"cloud {index}"))
        yield make_batch(prepared, preprocessing.num_points)


def _prepare(cloud_like: CloudLike, preprocessing: Preprocessing, name: str) -> Cloud:
    cloud = as_cloud(cloud_like, name, attributes=bool(preprocessing.channels))
    unlabelled = replace(cloud, parts=None)
    return preprocessing.for_own_clouds().prepare(unlabelled, cloud.name or name)


def sample_batch(batch: Batch, preprocessing: Preprocessing, device: torch.device) -> Tensor:
    """The evaluation sample (B, N, 3 + C) of each cloud."""
    inputs = batch.to(device).inputs(preprocessing)
    points, _ = preprocessing.sample(inputs)
    return points


def sample_one(
    cloud: CloudLike, preprocessing: Preprocessing, device: torch.device
) -> tuple[Tensor, Tensor]:
    """All points (N, 3) and the encoder's sample of them (1, n, 3 + C), in one frame."""
    prepared = _prepare(cloud, preprocessing, "cloud")
    batch = make_batch([prepared], preprocessing.num_points).to(device)
    sample, frame = preprocessing.sample(batch.inputs(preprocessing))
    all_points = torch.from_numpy(prepared.points).to(device)
    return frame.apply(all_points)[0], sample


@torch.no_grad()
def run_in_batches(
    compute: Callable[[Tensor], Tensor],
    batches: Iterable[Batch],
    count: int,
    preprocessing: Preprocessing,
    device: torch.device,
) -> np.ndarray:
    """What `compute` gives for the evaluation sample of each of `count` clouds."""
    # One array from the start: many small ones would be held twice, and would scatter the heap.
    rows = np.empty(0, np.float32)
    start = 0
    for batch in batches:
        if device.type == "cpu":
            adapt_spinning(torch.get_num_threads())
        points = sample_batch(batch, preprocessing, device)
        results = to_array(compute(points))
        if start == 0:
            shape = count, *results.shape[1:]
            rows = np.empty(shape, np.float32)
        end = start + len(results)
        rows[start:end] = results
        start = end
    return rows


def interpolate_all(centres: Tensor, features: Tensor, queries: Tensor) -> np.ndarray:
    """Spread one cloud's patch features (P, C) to any number of points (Q, 3), piece by piece."""
    width = features.shape[-1]
    result = np.empty((len(queries), width), np.float32)
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        rows = slice(start, start + QUERIES_AT_ONCE)
        piece = interpolate(centres[None], features[None], queries[None, rows])
        result[rows] = to_array(piece[0])
    return result


def to_array(values: Tensor) -> np.ndarray:
    return values.float().cpu().numpy()


def embed_in_any_pose(
    encoder: Encoder, numbers: LayerNumbers, preprocessing: Preprocessing, points: Tensor
) -> Tensor:
    """`embed_clouds`, averaged over the poses of `up_axis any` if they differ to this encoder."""
    in_one_pose = partial(embed_clouds, encoder, numbers)
    if encoder.ignores_pose and "normal" not in preprocessing.channel_names:
        return in_one_pose(points)
    return preprocessing.over_poses(in_one_pose, points)
