"""The terrain, from plains to cliffs, with what people have dug and filled."""

from typing import Any, NamedTuple

import numpy as np

from point2vec.scenes.simulator.kinds import Kind

STEP = 0.5  # metres between the samples of the terrain
OPEN, ROAD, WATER, BUILT = range(4)  # the uses of the land
Values = np.ndarray | float


class Road(NamedTuple):
    """A straight band through the point x, y: a road, or a valley."""

    x: float
    y: float
    angle: float
    half_width: float


class Patch(NamedTuple):
    """The samples around a place, and their distances along and across a direction."""

    where: tuple[slice, slice]
    along: np.ndarray
    across: np.ndarray

    def outside(self, half_length: float, half_width: float) -> np.ndarray:
        """How far each sample lies outside a rectangle around the place. Inside, it is negative."""
        past_end = abs(self.along) - half_length
        past_side = abs(self.across) - half_width
        return np.maximum(past_end, past_side)


def step_along(x: Values, y: Values, angle: Values, distance: Values) -> tuple[Any, Any]:
    """The x and y at a distance in the direction of `angle`. Arrays broadcast."""
    east = distance * np.cos(angle)
    north = distance * np.sin(angle)
    return x + east, y + north


class Land:
    """A square of terrain: its heights and its use, sampled every STEP metres."""

    def __init__(self, random: np.random.Generator, side: float, kind: Kind) -> None:
        self.random = random
        self.side = side
        self.kind = kind
        self.hectares = side**2 / 1e4
        self.angle = self.uniform(0, np.pi)  # of the streets
        sample_count = int(side / STEP) + 2
        self.axis = np.arange(sample_count) * STEP
        self.heights = self._hills()
        self.use = np.full(self.heights.shape, OPEN, np.int8)
        self.roads: list[Road] = []
        self.is_sunk = np.zeros(self.heights.shape, bool)  # where a road needs a bridge
        self._add_works()

    # Random draws

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def uniform(self, low: float, high: float) -> float:
        return self.random.uniform(low, high)

    def log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.random.random()

    def sign(self) -> int:
        return self.random.choice([-1, 1])

    def street_angle(self, directions: int = 2) -> float:
        """The streets' direction, turned by fewer than `directions` right angles."""
        turns = self.random.integers(directions)
        return self.angle + turns * np.pi / 2

    def noise(self, length: float) -> np.ndarray:
        """A smooth field with a deviation of 1, which changes over about `length` metres."""
        spacing = length / 2
        end = self.side + 2 * length
        knots = np.arange(-length, end, spacing)
        distances = (self.axis[:, None] - knots) / spacing
        squares = (distances**2).clip(max=30)
        basis = np.exp(-squares)
        basis /= np.linalg.norm(basis, axis=1, keepdims=True)
        basis = basis.astype(np.float32)
        count = len(knots)
        weights = self.random.standard_normal((count, count), np.float32)
        return basis @ weights @ basis.T

    def places(self, mean_count: float) -> np.ndarray:
        """Places (N, 2) that are scattered evenly over the land."""
        count = self.random.poisson(mean_count)
        return self.random.uniform(0, self.side, (count, 2))

    # Looking up

    def at(self, field: np.ndarray, x: Values, y: Values) -> np.ndarray:
        """The field's nearest samples."""
        last = len(field) - 1
        rows = np.rint(x / STEP).clip(0, last)
        columns = np.rint(y / STEP).clip(0, last)
        return field[rows.astype(int), columns.astype(int)]

    def height_at(self, x: Values, y: Values) -> np.ndarray:
        return self.at(self.heights, x, y)

    def use_at(self, x: Values, y: Values) -> np.ndarray:
        return self.at(self.use, x, y)

    def patch(self, x: float, y: float, angle: float, radius: float = 1e4) -> Patch:
        rows = self._samples_near(x, radius)
        columns = self._samples_near(y, radius)
        east = self.axis[rows, None] - x
        north = self.axis[columns] - y
        cos = np.cos(angle)
        sin = np.sin(angle)
        along = east * cos + north * sin
        across = north * cos - east * sin
        return Patch((rows, columns), along, across)

    def _samples_near(self, coordinate: float, radius: float) -> slice:
        start = self.axis.searchsorted(coordinate - radius)
        end = self.axis.searchsorted(coordinate + radius)
        return slice(start, end)

    # Shaping

    def level(self, patch: Patch, outside: np.ndarray, height: Values) -> None:
        """Cut and fill where `outside` is negative, with banks or retaining walls beyond."""
        steepness = self.log_uniform(0.4, 8)
        leeway = outside.clip(0) * steepness
        heights = self.heights[patch.where]
        use = self.use[patch.where]
        levelled = heights.clip(height - leeway, height + leeway)
        use[(use == WATER) & (levelled > heights + 0.05)] = OPEN
        np.copyto(heights, levelled, where=use != WATER)

    def _hills(self) -> np.ndarray:
        relief = self.log_uniform(*self.kind.relief)
        heights = relief * self._unit_hills()
        if self.chance(0.25):  # knolls and gullies, or crags
            knolls = abs(self.noise(self.log_uniform(12, 45)))
            heights += self.sign() * knolls * min(relief * self.uniform(0.1, 0.4), 5)
        if self.chance(0.2 + self.kind.cliffs / 4):
            self._add_terraces(heights, relief)
        cliff_count = self.random.poisson(self.kind.cliffs)
        for _ in range(cliff_count):
            self._add_cliff(heights)
        if self.chance(self.kind.pits):
            self._add_pit(heights)
        return heights

    def _unit_hills(self) -> np.ndarray:
        """Hills of three sizes on a tilted plane, with a relief of about 1."""
        length = self.uniform(60, 160)
        large = self.noise(length)
        if self.chance(0.4):  # sharp ridges, or ravines
            sign = self.sign()
            rounding = self.log_uniform(0.03, 0.4)
            large = sign * np.hypot(large, rounding)
        medium = self.noise(30) * self.uniform(0, 0.25)
        small = self.noise(9) * 0.03
        uphill = self.uniform(0, 7)
        slope = self.random.normal(0, 0.025)
        plane = self.patch(0, 0, uphill).along * slope
        return large + medium + small + plane

    def _add_terraces(self, heights: np.ndarray, relief: float) -> None:
        step = self.uniform(0.6, 3 + relief / 2)
        sharpness = self.log_uniform(4, 60)
        waviness = self.noise(50) * 0.4
        floors, fractions = np.divmod(heights / step + waviness, 1)
        risers = (fractions * sharpness).clip(0, 1)
        stairs = step * (floors + risers)
        strength = (self.noise(70) + 0.7).clip(0, 1)
        heights += (stairs - heights) * strength

    def _add_cliff(self, heights: np.ndarray) -> None:
        """Faces, knolls and pits, where a random field crosses zero, with rocks along them."""
        length = self.log_uniform(35, 130)
        edge = self.noise(length)
        edge += self.noise(10) * self.log_uniform(0.02, 0.15)
        edge += self.random.normal(0, 0.6)
        half_height = self.log_uniform(0.8, 12)
        face_width = self.log_uniform(0.02, 0.3)
        heights += half_height * np.tanh(edge / face_width)

        rock_size = self.uniform(2, 6)
        rocks = abs(self.noise(rock_size))
        rocks *= self.log_uniform(0.05, 0.9)
        distance = edge / self.log_uniform(0.2, 2)
        heights += rocks * np.exp(-(distance**2))

    def _add_pit(self, heights: np.ndarray) -> None:
        """Benches under steep faces. The land along the rim is as flat and as high as a roof."""
        length = self.log_uniform(70, 260)
        field = self.noise(length)
        field += self.noise(15) * self.log_uniform(0.005, 0.06)
        rim = np.quantile(field, self.uniform(0.15, 0.7))
        inside = (rim - field) * length / 2
        bench_width = self.log_uniform(6, 40)
        bench_count = self.random.integers(1, 5)
        inside = inside.clip(0, (bench_count - 0.01) * bench_width)
        benches, across = np.divmod(inside, bench_width)
        faces = across / self.log_uniform(0.5, 5)
        benches += faces.clip(max=1)
        heights -= benches * self.log_uniform(3, 18)

    def _add_works(self) -> None:
        """What people have dug and filled. There is more of it where there are more roads."""
        random = self.random
        most_roads = self.kind.roads
        earthwork_count = random.poisson(1.2 * self.hectares**0.5)
        for _ in range(earthwork_count):
            self._add_earthwork()
        mean_platforms = 0.35 * most_roads * self.hectares
        for x, y in self.places(mean_platforms):
            self._add_platform(x, y)
        mean_levels = 0.1 * most_roads + 0.6 * self.kind.cliffs
        for _ in range(random.poisson(mean_levels)):
            self._add_upper_level()

    def roughen(self) -> None:
        roughness = self.log_uniform(0.005, 0.1)
        variation = self.noise(25).clip(0.1, 1.5)
        bumps = self.noise(1) + self.noise(2.5)
        bumps *= roughness * variation
        is_open = self.use == OPEN
        swell = self.noise(self.log_uniform(10, 40)) * self.log_uniform(0.01, 0.08)
        self.heights += bumps * is_open + swell * (self.use != WATER)

    def line(self, half_width: float, spread: float) -> tuple[Road, Patch]:
        """A band across the land, whose direction is within about `spread` of a street's."""
        angle = self.street_angle() + self.random.normal(0, spread)
        x, y = self.random.uniform(0.05, 0.95, 2) * self.side
        line = Road(x, y, angle, half_width)
        return line, self.patch(x, y, angle)

    def _add_earthwork(self) -> None:
        """A ditch, a dyke or a mound."""
        half_width = self.log_uniform(0.3, 5)
        _, patch = self.line(half_width, 0.5)
        half_length = self.log_uniform(2, 200)
        past_end = (abs(patch.along) - half_length).clip(0)
        outside = np.hypot(past_end, patch.across) - half_width
        height = self.log_uniform(0.3, 4)
        steepness = self.log_uniform(0.3, 1.2)
        rise = height - outside * steepness
        self.heights += self.sign() * rise.clip(0, height)

    def _add_platform(self, x: float, y: float) -> None:
        """A yard or a garden that is raised or sunk on some sides, and ramps down on another."""
        angle = self.street_angle(directions=4)
        patch = self.patch(x, y, angle, radius=60)
        half_length = self.log_uniform(4, 25)
        half_width = self.log_uniform(4, 20)
        outside = patch.outside(half_length, half_width)
        ramp_length = self.log_uniform(3, 25)
        ramp = (half_length - patch.along) / ramp_length
        wall_width = self.log_uniform(0.3, 3)
        walls = 1 - outside / wall_width
        height = self.random.normal(0.5, 2.3)
        rise = height * ramp.clip(0, 1) * walls.clip(0, 1)
        self.heights[patch.where] += rise

    def _add_upper_level(self) -> None:
        """All the land behind a retaining wall, or two that meet. From below it is like a hall."""
        _, patch = self.line(0, 0.05)
        inside = self.sign() * patch.across
        inside += self.noise(25) * self.log_uniform(0.1, 6)
        if self.chance(0.5):
            behind_second_wall = self.sign() * patch.along
            inside = np.minimum(inside, behind_second_wall)
        height = self.log_uniform(2, 14)
        wall_width = self.log_uniform(0.3, 4)
        wall = (inside / wall_width).clip(0, 1)
        self.heights += height * wall
