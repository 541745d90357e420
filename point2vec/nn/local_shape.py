"""The shape of each point's surroundings, in a few numbers that turning about y leaves alone."""

import torch
from torch import Tensor

from point2vec import ops

MEASURES = 7


def nearest_rows(xyz: Tensor, count: int) -> Tensor:
    """Clouds (B, N, 3) -> each point's neighbours (B * N, count), among all clouds end to end."""
    firsts = torch.arange(len(xyz), device=xyz.device)[:, None, None] * xyz.shape[1]
    return (ops.knn(xyz, xyz, count) + firsts).flatten(0, 1)


def local_shape(positions: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit a plane to each point's neighbours (M, K) among the positions (M, 3), which are y up.

    Their unit should be about the spacing of the points, such as a voxel.

    Returns measures of their shape (M, MEASURES), the plane's slopes along x and z (M, 2), and the
    point's height above the plane and above the lowest neighbour (M, 2).
    """
    x, y, z = (axis[neighbours.T] - axis for axis in positions.T.contiguous())  # each (K, M)
    lowest, highest = y.amin(0), y.amax(0)
    mean_x, mean_y, mean_z = x.mean(0), y.mean(0), z.mean(0)
    x, y, z = x - mean_x, y - mean_y, z - mean_z
    pairs = (x, x), (z, z), (x, z), (x, y), (z, y), (y, y)
    xx, zz, xz, xy, zy, yy = ((first * second).mean(0) for first, second in pairs)
    across = xx + zz
    narrow = (across - ((xx - zz) ** 2 + 4 * xz**2).sqrt()) / 2  # next to nothing on a wall
    xx, zz = xx + 0.01 * across + 1e-4, zz + 0.01 * across + 1e-4  # or a wall has no slope
    slopes = torch.stack([xy * zz - zy * xz, zy * xx - xy * xz], 1) / (xx * zz - xz**2)[:, None]
    rough = yy - slopes[:, 0] * xy - slopes[:, 1] * zy
    over_plane = slopes[:, 0] * mean_x + slopes[:, 1] * mean_z - mean_y
    squares = [rough, yy, across, narrow, mean_x**2 + mean_z**2, slopes.square().sum(1)]
    shape = torch.cat([torch.stack(squares, 1).clamp_min(0).sqrt(), highest[:, None]], dim=1)
    return squash(shape), slopes.clamp(-1, 1), torch.stack([over_plane, -lowest], 1)


def squash(voxels: Tensor) -> Tensor:
    """Tells a tenth of a voxel from two tenths as well as ten voxels from twenty."""
    return (10 * voxels).abs().log1p().copysign(voxels).clamp(-8, 8) / 2
