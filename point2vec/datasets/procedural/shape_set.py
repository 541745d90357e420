"""Procedural shapes as a data set. Each follows from the seed and its number alone."""

from dataclasses import dataclass, replace
from random import Random
from typing import Self

import numpy as np

from point2vec.cloud import Cloud
from point2vec.datasets.preparation import Preparation

NAME = "procedural"
SHAPES_AN_EPOCH = 41_952  # as in ShapeNet55's training split, so that a recipe keeps its length
VALIDATION_SHAPES = 256
_FLAWED = 0.1  # the share of the shapes that have each flaw


@dataclass(frozen=True)
class ProceduralSet:
    preparation: Preparation
    is_held_out: bool = False
    num_points: int = 1024
    seed: int = 0

    def __len__(self) -> int:
        return VALIDATION_SHAPES if self.is_held_out else SHAPES_AN_EPOCH

    def drawn_for(self, num_points: int, seed: int) -> Self:
        """With twice the points that a model samples, so that sampling can spread them evenly."""
        return replace(self, num_points=2 * num_points, seed=seed)

    def cloud(self, number: int) -> Cloud:
        random = np.random.default_rng([self.seed, int(self.is_held_out), number])
        has_no_strays = replace(self.preparation, drop_strays=False)
        return has_no_strays.apply(Cloud(generate(self.num_points, random)), NAME)


def generate(count: int, random: np.random.Generator) -> np.ndarray:
    """A shape (count, 3) with y up. Some have a scan's flaws."""
    from point2vec.datasets.procedural.composing import compose  # these import numba
    from point2vec.datasets.procedural.surface import sample_parts

    parts = compose(Random(random.bytes(8)))
    is_one_sided, is_uneven, is_noisy = random.random(3) < _FLAWED
    if not (is_one_sided or is_uneven):
        points = sample_parts(parts, count, random)
    else:
        points = sample_parts(parts, 3 * count, random)
        across, up, depth = (points @ _viewpoint(random)).T
        cost = random.exponential(size=len(points))  # the cheapest points are kept
        if is_uneven:
            cost *= np.exp(random.uniform(0.3, 1.5) * depth / depth.std())
        if is_one_sided:
            cost += 100 * _is_hidden(across, up, depth)
        points = points[cost.argpartition(count)[:count]]
    if random.random() < 0.5:  # so that the plane of symmetry may face either way
        points = points[:, ::-1]
    if is_noisy:
        points += random.normal(0, random.uniform(0, 0.02) * np.ptp(points) / 2, points.shape)
    return points


def _viewpoint(random: np.random.Generator) -> np.ndarray:
    """Columns for right, up and away, as seen from the side or from above."""
    turn, tilt = random.uniform(0, [2 * np.pi, np.pi / 2])
    right = np.array([np.cos(turn), 0, np.sin(turn)])
    away = np.array([-np.sin(turn) * np.cos(tilt), -np.sin(tilt), np.cos(turn) * np.cos(tilt)])
    return np.c_[right, np.cross(away, right), away]


def _is_hidden(across: np.ndarray, up: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Whether a point lies well behind the nearest one in its pixel."""
    side = int(len(depth) ** 0.5 / 3) + 1
    pixel_size = max(np.ptp(across), np.ptp(up)) / side
    column, row = (((x - x.min()) / pixel_size).astype(int) for x in (across, up))
    nearest = np.full((side + 1) ** 2, np.inf)
    np.minimum.at(nearest, pixels := column * (side + 1) + row, depth)
    return depth > nearest[pixels] + 2 * pixel_size
