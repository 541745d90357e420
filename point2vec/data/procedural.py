"""An endless stream of random shapes to pretrain on (Chen and Cheng, arXiv 2411.17467).

A shape is a body with parts attached, each a stretched template. It follows from the seed and its
number alone. In shapes/, templates.py builds the templates, composition.py arranges them, and
sampling.py draws points from their surface.
"""

from dataclasses import dataclass, replace
from random import Random

import numpy as np

from point2vec.cloud import Cloud
from point2vec.data.batches import Batches, Split
from point2vec.data.config import PROCEDURAL, DataConfig
from point2vec.data.corpus import Splits
from point2vec.data.preprocessing import Preprocessing
from point2vec.data.shapes.composition import compose
from point2vec.data.shapes.sampling import sample_parts
from point2vec.utils.errors import require

SHAPES_AN_EPOCH = 41_952  # as in ShapeNet55's training split, so that a recipe keeps its length
VALIDATION_SHAPES = 256
_FLAW_PROBABILITY = 0.1  # of each flaw
_SETTINGS_FOR_FILES = (
    "variant",
    "scale",
    "labels",
    "columns",
    "label_column",
    "channels",
    "val_fraction",
    "classes",
    "labels_per_class",
    "label_fraction",
)


def open_procedural(config: DataConfig, defaults: Preprocessing) -> Splits["ProceduralSet"]:
    preprocessing = config.preprocessing(defaults, is_benchmark=True)
    config = replace(config, scale=preprocessing.scale, channels=preprocessing.channel_names)
    config.refuse(_SETTINGS_FOR_FILES, "files, and the procedural shapes have none")
    require(preprocessing.up_axis in ("y", "any"), "The procedural shapes are y up, or any.")
    train = ProceduralSet(preprocessing)
    val = ProceduralSet(preprocessing, is_held_out=True)
    return Splits(PROCEDURAL, preprocessing, train, val, is_benchmark=True)


@dataclass(frozen=True)
class ProceduralSet(Split):
    preprocessing: Preprocessing
    is_held_out: bool = False
    seed: int = 0
    is_endless = True

    def __len__(self) -> int:
        return VALIDATION_SHAPES if self.is_held_out else SHAPES_AN_EPOCH

    def batches(self, num_points: int, seed: int = 0) -> Batches:
        return Batches(replace(self, seed=seed), num_points)

    def cloud(self, number: int) -> Cloud:
        """A shape with twice the points that a model takes, so that sampling can even them out."""
        seed = [self.seed, int(self.is_held_out), number]
        random = np.random.default_rng(seed)
        points = generate(2 * self.preprocessing.num_points, random)
        preprocessing = replace(self.preprocessing, drop_strays=False)
        return preprocessing.prepare(Cloud(points), PROCEDURAL)


def generate(count: int, random: np.random.Generator) -> np.ndarray:
    """A shape (count, 3) with y up. Some shapes have the flaws of a scan."""
    parts = compose(Random(random.bytes(8)))
    is_one_sided, is_uneven, is_noisy = random.random(3) < _FLAW_PROBABILITY
    if is_one_sided or is_uneven:
        candidates = sample_parts(parts, 3 * count, random)
        points = _scan(candidates, count, is_one_sided, is_uneven, random)
    else:
        points = sample_parts(parts, count, random)
    if random.random() < 0.5:  # swap x and z, so that the plane of symmetry may face either way
        points = points[:, ::-1]
    if is_noisy:
        deviation = random.uniform(0, 0.02) * np.ptp(points) / 2
        points += random.normal(0, deviation, points.shape)
    return points


def _scan(
    points: np.ndarray, count: int, is_one_sided: bool, is_uneven: bool, random: np.random.Generator
) -> np.ndarray:
    """Keep `count` points, preferring those that a scanner sees, or those that are near it."""
    view = _draw_viewpoint(random)
    across, up, depth = (points @ view).T
    cost = random.exponential(size=len(points))
    if is_uneven:
        falloff = random.uniform(0.3, 1.5)
        cost *= np.exp(falloff * depth / depth.std())
    if is_one_sided:
        cost += 100 * _is_hidden(across, up, depth)
    cheapest = cost.argpartition(count)[:count]
    return points[cheapest]


def _draw_viewpoint(random: np.random.Generator) -> np.ndarray:
    """Columns for right, up and away, as seen from the side or from above."""
    azimuth = random.uniform(0, 2 * np.pi)
    elevation = random.uniform(0, np.pi / 2)
    cos = np.cos(azimuth)
    sin = np.sin(azimuth)
    horizontal = np.cos(elevation)
    vertical = np.sin(elevation)
    right = np.array([cos, 0, sin])
    away = np.array([-sin * horizontal, -vertical, cos * horizontal])
    up = np.cross(away, right)
    return np.column_stack([right, up, away])


def _is_hidden(across: np.ndarray, up: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Whether a point lies well behind the nearest one in its pixel."""
    resolution = int(len(depth) ** 0.5 / 3) + 1
    extent = max(np.ptp(across), np.ptp(up))
    pixel_size = extent / resolution
    columns = _pixel_indices(across, pixel_size)
    rows = _pixel_indices(up, pixel_size)
    side = resolution + 1  # the farthest point lies on the edge of one more pixel
    pixels = columns * side + rows
    depth_buffer = np.full(side**2, np.inf)
    np.minimum.at(depth_buffer, pixels, depth)
    tolerance = 2 * pixel_size
    return depth > depth_buffer[pixels] + tolerance


def _pixel_indices(coordinates: np.ndarray, pixel_size: float) -> np.ndarray:
    offsets = coordinates - coordinates.min()
    return (offsets / pixel_size).astype(int)
