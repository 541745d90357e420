"""The one shape from which everything that people have built is put together."""

from typing import NamedTuple

import numpy as np

from point2vec.scenes.simulator.land import Land, step_along

# Class codes of the LAS specification
OTHER = 1
BUILDING = 6
WIRE = 14
TOWER = 15
BRIDGE = 17

UPRIGHT = 1000.0  # the pitch of a gable


class Solid(NamedTuple):
    """A box under a roof. Each is convex, so that a ray enters it once."""

    x: float
    y: float
    angle: float
    length: float  # from the middle to an end
    width: float  # from the middle to a side
    bottom: float
    top: float  # of the walls
    code: int
    pitch: float = UPRIGHT  # the roof's slope from the long sides
    hip: float = UPRIGHT  # the roof's slope from the short sides
    rise: float = 0.0  # above which the roof is flat
    lean: float = 0.0  # the slope of the whole solid, across
    grade: float = 0.0  # the slope of the whole solid, along
    opacity: float = 1.0  # the fraction of a pulse that the solid stops

    def moved(self, along: float, across: float, **changes: float) -> "Solid":
        """A copy that is moved along this solid's own axes, and has other fields changed."""
        cos = np.cos(self.angle)
        sin = np.sin(self.angle)
        x = self.x + along * cos - across * sin
        y = self.y + along * sin + across * cos
        return self._replace(x=x, y=y, **changes)  # type: ignore[arg-type]

    def roof_at(self, along: float, across: float) -> float:
        from_side = self.width - abs(across)
        from_end = self.length - abs(along)
        rise = min(self.pitch * from_side, self.hip * from_end, self.rise)
        return self.top + rise + self.lean * across


def standing(
    land: Land, x: float, y: float, angle: float, length: float, width: float, height: float
) -> Solid:
    """A box of this half length, half width and height, which follows the slope along it."""
    stations = np.array([-length, 0, length])
    xs, ys = step_along(x, y, angle, stations)
    rear, ground, front = land.height_at(xs, ys)
    grade = (front - rear) / (2 * length)
    grade = np.clip(grade, -0.4, 0.4)
    bottom = ground - 1
    top = ground + height
    return Solid(x, y, angle, length, width, bottom, top, OTHER, grade=grade)
