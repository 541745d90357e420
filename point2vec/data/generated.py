"""Twelve classes of objects with labelled parts, so that the demo and tests need no download."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from point2vec.cloud import Cloud, Parts
from point2vec.data.catalog import Catalog, Entry
from point2vec.data.primitives import Surface, sample_surface, turned
from point2vec.data.shapes import furniture, vehicles, vessels
from point2vec.utils.errors import require

_POINTS = 1024
_TRAINING_SHAPES = 200  # of each class; the test split has half as many
_MAX_TAPER = np.array([0.06, 0.22, 0.06])  # along x, y and z
_NOISE = 0.005  # standard deviation, for an object whose longest side is 2
_ROOT = Path("/generated")  # no such folder exists, but a catalog needs paths

_BUILDERS = {
    "airplane": vehicles.airplane,
    "bed": furniture.bed,
    "bench": furniture.bench,
    "car": vehicles.car,
    "chair": furniture.chair,
    "lamp": furniture.lamp,
    "mug": vessels.mug,
    "rocket": vehicles.rocket,
    "stool": furniture.stool,
    "table": furniture.table,
    "teapot": vessels.teapot,
    "vase": vessels.vase,
}
_CLASS_NAMES = tuple(_BUILDERS)
# Any object names all parts of its class, since the parts that it lacks are empty lists.
PARTS = {name: tuple(build(np.random.default_rng(0))) for name, build in _BUILDERS.items()}


def _number_parts() -> Parts:
    """The part labels of each class, which count on from one class to the next."""
    labels = []
    start = 0
    for part_names in PARTS.values():
        end = start + len(part_names)
        labels.append(tuple(range(start, end)))
        start = end
    return tuple(labels)


_PART_LABELS = _number_parts()


def find_generated(data_dir: str) -> Catalog:
    """The catalog for `generated` or `generated:COUNT`."""
    count = data_dir.partition(":")[2] or str(_TRAINING_SHAPES)
    require(
        count.isdecimal() and int(count) > 1,
        f"{data_dir}: expected generated:COUNT, with at least 2 training shapes a class.",
    )
    labels = range(len(_CLASS_NAMES))
    splits = {}
    for split in ("train", "test"):
        splits[split] = [Entry(_ROOT / split, label) for label in labels]
    read = partial(_generate_class, int(count))
    return Catalog("generated", _ROOT, splits, read, _CLASS_NAMES, _PART_LABELS, version=count)


def _generate_class(count: int, entry: Entry) -> Iterator[Cloud]:
    """The clouds of one class in one split."""
    is_test = entry.path.name == "test"
    if is_test:
        count //= 2
    class_name = _CLASS_NAMES[entry.label]
    first_part_label = _PART_LABELS[entry.label][0]
    for index in range(count):
        seed = [int(is_test), entry.label, index]
        random = np.random.default_rng(seed)
        points, parts = generate(class_name, _POINTS, random)
        yield Cloud(points, entry.label, parts + first_part_label)


def generate(
    class_name: str, count: int, random: np.random.Generator
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """A new object: points (count, 3) with y up, and their indices into `PARTS[class_name]`.

    The object is centred, and its longest side is about 2. It may lack an optional part.

    >>> points, parts = generate("chair", 1024, np.random.default_rng(0))
    """
    require(class_name in PARTS, f"There is no shape {class_name!r}. Use {', '.join(PARTS)}.")
    assembly = _BUILDERS[class_name](random)
    pieces = []
    triangle_counts = []
    for part in assembly.values():
        pieces += part
        triangle_counts.append(sum(len(piece) for piece in part))
    part_of_triangle = np.repeat(np.arange(len(assembly)), triangle_counts)

    surface = _reproportioned(np.concatenate(pieces), random)
    quarter_turns = random.integers(4)
    heading = quarter_turns * np.pi / 2 + random.uniform(-0.2, 0.2)
    surface = turned(surface, "y", heading)
    points, triangles = sample_surface(surface, count, random)
    points += random.normal(0, _NOISE, points.shape)
    return points.astype(np.float32), part_of_triangle[triangles]


def _reproportioned(surface: Surface, random: np.random.Generator) -> Surface:
    """Taper and stretch at random, so that outline and balance say little about the class."""
    coordinates = surface.reshape(-1, 3).T.copy()
    coordinates, sides = _fit_to_cube(coordinates)

    # A perspective map swells one end and shrinks the other, yet keeps straight edges straight.
    taper = _MAX_TAPER * random.uniform(-1, 1, 3)
    coordinates = coordinates / (1 + taper @ coordinates)
    coordinates, _ = _fit_to_cube(coordinates)

    log_stretch = random.uniform(-0.25, 0.25, (3, 1))
    sides = sides**0.4 * np.exp(log_stretch)
    coordinates = coordinates * (sides / sides.max())
    return coordinates.T.reshape(surface.shape)


def _fit_to_cube(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates (3, N) stretched to span -1 to 1 on each axis, and their former sides (3, 1)."""
    low = coordinates.min(axis=1, keepdims=True)
    high = coordinates.max(axis=1, keepdims=True)
    sides = high - low
    return (2 * coordinates - low - high) / sides, sides
