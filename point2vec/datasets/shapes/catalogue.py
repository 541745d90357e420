"""The classes, and the way from a class name to a labelled cloud."""

import numpy as np
from numpy.typing import NDArray

from point2vec.datasets.shapes import furniture, vehicles, vessels
from point2vec.datasets.shapes.primitives import Surface, turned
from point2vec.datasets.shapes.sampling import sample_surface
from point2vec.errors import require

_CLASSES = {
    "airplane": (vehicles.airplane, ("body", "wings", "tail", "engines")),
    "bed": (furniture.bed, ("mattress", "boards", "legs", "pillows")),
    "bench": (furniture.bench, ("seat", "back", "legs", "arms")),
    "car": (vehicles.car, ("body", "cabin", "wheels")),
    "chair": (furniture.chair, ("seat", "back", "legs", "arms")),
    "lamp": (furniture.lamp, ("base", "stem", "shade")),
    "mug": (vessels.mug, ("body", "handle", "saucer")),
    "rocket": (vehicles.rocket, ("body", "nose", "fins", "boosters")),
    "stool": (furniture.stool, ("seat", "legs", "footrest")),
    "table": (furniture.table, ("top", "legs", "shelf")),
    "teapot": (vessels.teapot, ("body", "handle", "spout", "lid")),
    "vase": (vessels.vase, ("body", "neck", "handles")),
}
PARTS: dict[str, tuple[str, ...]] = {name: parts for name, (_, parts) in _CLASSES.items()}

_TAPER = np.array([0.06, 0.22, 0.06])  # the largest, along x, y and z
_NOISE = 0.005  # standard deviation, for an object whose longest side is 2


def generate(
    class_name: str, count: int, random: np.random.Generator
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """A new object: points (count, 3) with y up, and their indices into `PARTS[class_name]`.

    The object is centred, and its longest side is about 2. It may lack an optional part.

    >>> points, parts = generate("chair", 1024, np.random.default_rng(0))
    """
    require(class_name in PARTS, f"There is no shape {class_name!r}. Use {', '.join(PARTS)}.")
    build, part_names = _CLASSES[class_name]
    assembly = build(random)
    pieces = [piece for name in part_names for piece in assembly[name]]
    triangle_counts = [sum(map(len, assembly[name])) for name in part_names]
    part_of_triangle = np.repeat(np.arange(len(part_names)), triangle_counts)

    surface = _reproportioned(np.concatenate(pieces), random)
    heading = random.integers(4) * np.pi / 2 + random.uniform(-0.2, 0.2)
    points, triangles = sample_surface(turned(surface, "y", heading), count, random)
    points += random.normal(0, _NOISE, points.shape)
    return points.astype(np.float32), part_of_triangle[triangles]


def _reproportioned(surface: Surface, random: np.random.Generator) -> Surface:
    """Taper and stretch at random, so that outline and balance say little about the class."""
    unit, sides = _fit_to_cube(surface.reshape(-1, 3).T.copy())
    # A perspective map swells one end and shrinks the other, yet keeps straight edges straight.
    tapered, _ = _fit_to_cube(unit / (1 + (_TAPER * random.uniform(-1, 1, 3)) @ unit))
    sides = sides**0.4 * np.exp(random.uniform(-0.25, 0.25, (3, 1)))
    return (tapered * (sides / sides.max())).T.reshape(surface.shape)


def _fit_to_cube(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates (3, N) stretched to span -1 to 1 on each axis, and their former sides (3, 1)."""
    low, high = coordinates.min(axis=1, keepdims=True), coordinates.max(axis=1, keepdims=True)
    return (2 * coordinates - low - high) / (high - low), high - low
