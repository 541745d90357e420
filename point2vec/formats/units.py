"""The units in which a file says that its coordinates are."""

from typing import NamedTuple, Self


class Unit(NamedTuple):
    name: str
    metres: float | None  # None for an angle


METRES, FEET, DEGREES = Unit("metres", 1.0), Unit("feet", 0.3048), Unit("degrees", None)


class Units(NamedTuple):
    across: Unit = METRES  # of x and y
    up: Unit = METRES

    @classmethod
    def stated(cls, across: Unit | None, up: Unit | None) -> Self:
        """An axis without a unit is taken to match the other, and a file without any as metres."""
        across = across or up or METRES
        return cls(across, up or (METRES if across == DEGREES else across))

    @property
    def differ(self) -> bool:
        return self.across.name != self.up.name
