"""The terrain, from plains to cliffs, with its roads and water."""

from typing import NamedTuple

import numpy as np

STEP = 0.5  # metres between the samples of the terrain
OPEN, ROAD, WATER, BUILT = range(4)


class Kind(NamedTuple):
    share: float  # of the scans
    least_side: float  # metres
    relief: tuple[float, float]  # metres
    roads: int  # at most
    buildings: tuple[float, float]  # tried on each hectare
    woods: tuple[float, float]  # the share of the land
    cliffs: float = 0.12  # in a scan, on average


KINDS = {
    "city": Kind(0.13, 70, (0.05, 3), 4, (15, 60), (0, 0.15)),
    "suburb": Kind(0.19, 64, (0.05, 5), 3, (10, 60), (0, 0.45)),
    "hill town": Kind(0.1, 70, (3, 13), 3, (6, 45), (0, 0.6), cliffs=0.4),
    "industry": Kind(0.09, 120, (0.03, 1), 2, (3, 14), (0, 0.2)),
    "farmland": Kind(0.11, 70, (0.1, 9), 2, (1, 10), (0, 0.4)),
    "village in woods": Kind(0.13, 64, (0.5, 14), 2, (4, 25), (0.5, 1)),
    "forest": Kind(0.12, 60, (0.2, 18), 1, (0, 0), (0.7, 1.2)),
    "mountains": Kind(0.06, 64, (6, 22), 1, (0, 1), (0, 1.1), cliffs=0.7),
    "quarry": Kind(0.07, 80, (0.5, 10), 1, (0, 2), (0, 0.3), cliffs=2),
}


class Road(NamedTuple):
    x: float
    y: float
    angle: float
    half_width: float


class Patch(NamedTuple):
    """The samples around a place, and their distances along and across a direction."""

    where: tuple[slice, slice]
    along: np.ndarray
    across: np.ndarray


class Land:
    def __init__(self, random: np.random.Generator, side: float, kind: Kind) -> None:
        self.random, self.side, self.kind = random, side, kind
        self.hectares, self.angle = side**2 / 1e4, random.uniform(0, np.pi)  # of the streets
        self.axis = np.arange(int(side / STEP) + 2) * STEP
        self.heights = self._hills()
        self.use = np.full(self.heights.shape, OPEN, np.int8)
        self.roads, self.valleys = list[Road](), list[Road]()
        for _ in range(random.poisson(1.2 * self.hectares**0.5)):
            self._add_earthwork()
        for x, y in self.places(0.35 * kind.roads * self.hectares):
            self._add_platform(x, y)
        for _ in range(random.poisson(0.1 * kind.roads + 0.6 * kind.cliffs)):
            self._add_upper_level()
        if self.chance(0.2):
            self._add_valley()
        for _ in range(random.integers(kind.roads // 2, kind.roads + 1)):
            self._add_road()
        roughness = self.between(0.005, 0.1) * self.noise(25).clip(0.1, 1.5)
        self.heights += (self.noise(1) + self.noise(2.5)) * roughness * (self.use == OPEN)

    # Draws

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def between(self, low: float, high: float) -> float:
        """Evenly on a logarithmic scale."""
        return low * (high / low) ** self.random.random()

    def noise(self, length: float) -> np.ndarray:
        """A smooth field with a deviation of 1, which changes over about `length` metres."""
        knots = np.arange(-length, self.side + 2 * length, length / 2)
        basis = np.exp(-(((self.axis[:, None] - knots) / (length / 2)) ** 2).clip(max=30))
        basis = (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)
        return basis @ self.random.standard_normal((len(knots),) * 2, np.float32) @ basis.T

    def places(self, count: float) -> np.ndarray:
        return self.random.uniform(0, self.side, (self.random.poisson(count), 2))

    # Looking up

    def at(self, field: np.ndarray, x: np.ndarray | float, y: np.ndarray | float) -> np.ndarray:
        rows, columns = (np.clip(np.rint(of / STEP), 0, len(field) - 1) for of in (x, y))
        return field[rows.astype(int), columns.astype(int)]

    def patch(self, x: float, y: float, angle: float, radius: float = 1e4) -> Patch:
        rows, columns = (
            slice(*self.axis.searchsorted([of - radius, of + radius])) for of in (x, y)
        )
        east, north = self.axis[rows, None] - x, self.axis[columns] - y
        cos, sin = np.cos(angle), np.sin(angle)
        return Patch((rows, columns), east * cos + north * sin, north * cos - east * sin)

    # Shaping

    def level(self, patch: Patch, outside: np.ndarray, to: np.ndarray | float) -> None:
        """Cut and fill where `outside` is negative, with banks or retaining walls beyond."""
        most = outside.clip(0) * self.between(0.4, 8)
        self.heights[patch.where] = self.heights[patch.where].clip(to - most, to + most)

    def _hills(self) -> np.ndarray:
        random, relief = self.random, self.between(*self.kind.relief)
        large = self.noise(random.uniform(60, 160))
        if self.chance(0.4):  # sharp ridges, or ravines
            large = random.choice([-1, 1]) * np.hypot(large, self.between(0.03, 0.4))
        heights = large + self.noise(30) * random.uniform(0, 0.25) + self.noise(9) * 0.03
        heights = relief * (
            heights + self.patch(0, 0, random.uniform(0, 7)).along * random.normal(0, 0.025)
        )
        if self.chance(0.2 + self.kind.cliffs / 4):  # terraces
            step, sharpness = random.uniform(0.6, 3 + relief / 2), self.between(4, 60)
            floors, parts = np.divmod(heights / step + self.noise(50) * 0.4, 1)
            stairs = step * (floors + (parts * sharpness).clip(0, 1))
            heights += (stairs - heights) * (self.noise(70) + 0.7).clip(0, 1)
        for _ in range(random.poisson(self.kind.cliffs)):  # faces, knolls and pits, with rocks
            edge = self.noise(self.between(35, 130)) + self.noise(10) * self.between(0.02, 0.15)
            edge += random.normal(0, 0.6)
            heights += self.between(0.8, 12) * np.tanh(edge / self.between(0.02, 0.3))
            rocks = abs(self.noise(random.uniform(2, 6))) * self.between(0.05, 0.9)
            heights += rocks * np.exp(-((edge / self.between(0.2, 2)) ** 2))
        return heights

    def _line(self, half_width: float, spread: float) -> tuple[Road, Patch]:
        angle = self.angle + self.random.integers(2) * np.pi / 2 + self.random.normal(0, spread)
        x, y = self.random.uniform(0.05, 0.95, 2) * self.side
        return Road(x, y, angle, half_width), self.patch(x, y, angle)

    def _add_earthwork(self) -> None:
        """A ditch, a dyke or a mound."""
        line, (_, along, across) = self._line(self.between(0.3, 5), 0.5)
        outside = np.hypot((abs(along) - self.between(2, 200)).clip(0), across) - line.half_width
        height = self.between(0.3, 4)
        rise = (height - outside * self.between(0.3, 1.2)).clip(0, height)
        self.heights += self.random.choice([-1, 1]) * rise

    def _add_platform(self, x: float, y: float) -> None:
        """A yard or a garden that is raised or sunk on some sides, and ramps down on another."""
        patch, length = (
            self.patch(x, y, self.angle + self.random.integers(4) * np.pi / 2, 60),
            self.between(4, 25),
        )
        outside = np.maximum(abs(patch.along) - length, abs(patch.across) - self.between(4, 20))
        ramp = ((length - patch.along) / self.between(3, 25)).clip(0, 1)
        walls = (1 - outside / self.between(0.3, 3)).clip(0, 1)
        self.heights[patch.where] += self.random.normal(0.5, 2.3) * ramp * walls

    def _add_upper_level(self) -> None:
        """All the land behind a retaining wall, or two that meet. From below it is like a hall."""
        _, (_, along, across) = self._line(0, 0.05)
        inside = self.random.choice([-1, 1]) * across + self.noise(25) * self.between(0.1, 6)
        if self.chance(0.5):
            inside = np.minimum(inside, self.random.choice([-1, 1]) * along)
        self.heights += self.between(2, 14) * (inside / self.between(0.3, 4)).clip(0, 1)

    def _add_valley(self) -> None:
        """A river, a canal or a sunken road, which roads cross on bridges."""
        line, patch = self._line(self.between(2, 18), 0.2)
        outside = abs(patch.across) + self.noise(25) * self.random.uniform(0, 2) - line.half_width
        if (outside < 0).any():
            bed = np.percentile(self.heights[outside < 0], 20) - self.random.uniform(0.5, 7)
            self.heights = np.minimum(self.heights, bed + outside.clip(0) * self.between(0.5, 8))
            self.heights[outside < 0] = bed
            self.use[outside < 0] = WATER if self.chance(0.7) else ROAD
            self.valleys.append(line)

    def _add_road(self) -> None:
        road, patch = self._line(self.between(1.5, 8), 0.1)
        outside, stations = abs(patch.across) - road.half_width, np.linspace(-1, 1, 13) * self.side
        if any(abs(np.sin(road.angle - valley.angle)) > 0.5 for valley in self.valleys):
            outside = np.maximum(outside, 0.5 * (self.use != OPEN))
        else:
            x, y = road.x + stations * np.cos(road.angle), road.y + stations * np.sin(road.angle)
            profile = np.interp(patch.along, stations, self.at(self.heights, x, y))
            raised = self.random.uniform(-3, 6) if self.chance(0.3) else 0
            kerb = 0.12 * (outside < -self.random.uniform(0, 3))
            self.level(patch, outside, profile + raised - kerb)
        self.use[outside < 0] = ROAD
        self.roads.append(road)
