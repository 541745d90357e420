"""The option `columns`, with which users say what the columns of a table are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from point2vec.errors import UserError, require
from point2vec.formats.axes import AXES, bare, candidates

LAYOUTS = {
    "kitti": "x,y,z,intensity",
    "nuscenes": "x,y,z,intensity,ring",
    "scanobjectnn": "x,y,z,nx,ny,nz,red,green,blue,instance,label",
}
_TYPED = re.compile(r"(.*):(u?int(?:8|16|32|64)|float(?:16|32|64))", re.IGNORECASE)
_EXAMPLES = "Name the columns in order, as in id,x,y,z, or pick three, as in 1,2,3 or x=E,y=N,z=H."


@dataclass(frozen=True)
class Columns:
    """Either a name for each column in order, or a column for each name."""

    layout: tuple[str, ...] = ()  # "" passes over a column
    types: tuple[str, ...] = ()  # of `layout`, for raw binary
    picks: dict[str, int | str] = field(default_factory=dict)

    def rename(self, header: Sequence[str]) -> list[str]:
        """New names for a table's columns, with x, y and z once each. "" stands for no name."""
        require(
            set(self.types) <= {"float32"},
            "is not raw binary. In --columns, types are for raw binary only.",
        )
        own_axes = candidates(header)
        picks = self.picks
        if self.layout and all(len(found) == 1 for found in own_axes):
            own = [found[0] for found in own_axes]
            if own != [self.layout.index(axis) for axis in AXES]:
                # Such as x,y,z for id,x,y,z: the names can only mean the header's own columns.
                require(
                    self.layout[:3] == AXES and set(self.layout[3:]) <= set(map(bare, header)),
                    "has a header with x, y and z in other places than --columns says. "
                    "To overrule it, pick the columns, as in --columns x=1,y=0,z=2.",
                )
                picks = dict(zip(AXES, own, strict=True))
        if not picks:
            require(
                len(self.layout) <= len(header),
                f"has {len(header)} columns, but --columns names {len(self.layout)}",
            )
            chosen = dict(enumerate(self.layout))
        else:
            chosen = {_position(column, header): name for name, column in picks.items()}
            require(len(chosen) == len(picks), "has a column that --columns picks twice")
        taken = set(chosen.values())
        return [chosen.get(i, "" if bare(n) in taken else n) for i, n in enumerate(header)]


def parse_columns(columns: str | Sequence[str | int]) -> Columns:
    """Read what a user typed, or a list of its entries."""
    typed = columns.split(",") if isinstance(columns, str) else columns
    entries = [str(entry).strip() for entry in typed]
    if len(entries) == 1 and entries[0].lower() in LAYOUTS:
        return parse_columns(LAYOUTS[entries[0].lower()])
    problem = f"--columns {','.join(entries)!r:.200}"

    matches = [_TYPED.fullmatch(entry) for entry in entries]
    names = [(m[1] if m else entry).lower() for m, entry in zip(matches, entries, strict=True)]
    if set(AXES) <= set(names) and not any("=" in name for name in names):
        layout = tuple("" if name == "_" else name for name in names)
        named = [name for name in layout if name]
        require(len(set(named)) == len(named), f"{problem} repeats a name. Write _ to skip one.")
        return Columns(layout, tuple(m[2].lower() if m else "float32" for m in matches))

    picks: dict[str, int | str] = {}
    for position, entry in enumerate(entries):
        name, _, column = (part.strip() for part in entry.rpartition("="))
        is_index = re.fullmatch(r"-?\d{1,9}", column)
        name = name.lower() or (AXES[position] if position < 3 else "" if is_index else column)
        require(name and column, f"{problem} does not say what {entry!r} is. {_EXAMPLES}")
        require(name not in picks, f"{problem} gives {name} twice. {_EXAMPLES}")
        picks[name] = int(column) if is_index else column
    require(set(AXES) <= set(picks), f"{problem} does not give x, y and z. {_EXAMPLES}")
    return Columns(picks=picks)


def _position(column: int | str, header: Sequence[str]) -> int:
    width = len(header)
    if isinstance(column, int):
        require(
            -width <= column < width,
            f"has {width} columns, counted from 0, but --columns picks column {column}",
        )
        return column % width
    for simplified in (str.lower, bare):
        found = [i for i, name in enumerate(header) if simplified(name) == simplified(column)]
        if len(found) == 1:
            return found[0]
    has = f"has the columns {', '.join(header):.200}" if any(header) else "has no header"
    raise UserError(f"{has}, but --columns needs exactly one called {column!r}. {_EXAMPLES}")
