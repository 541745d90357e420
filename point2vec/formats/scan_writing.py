"""Writes a scan of any format with its classes: as LAS, as LAZ, or as a list of codes."""

import shutil
import struct
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.cloud import Cloud, by_file_row
from point2vec.formats import LAS_SUFFIXES, ReadOptions, read_with
from point2vec.formats.attributes import letters_of, to_unit_range
from point2vec.formats.base import blaming
from point2vec.formats.las import DEGREES_A_STEP, Blocks
from point2vec.formats.las_writing import require_copyable, write_classified
from point2vec.utils.errors import Point2VecWarning, UserError, import_extra, require
from point2vec.utils.files import replacing

OUTPUT_SUFFIXES = (*LAS_SUFFIXES, ".txt")
_WAVEFORM_SUFFIXES = ".wdp", ".WDP", ".wdz", ".WDZ"
_ROWS_AT_ONCE = 1_000_000
_NEAREST_TYPES = {"bool": "u1", "float16": "f4"}  # for those that LAS lacks
_STEP, _LONGEST = 1e-4, 2**32 * 1e-4 - 2
_WITH_COLOR, _WITHOUT_COLOR = 7, 6  # point formats
_NAMES_IN_LAS = {"scananglerank": "scanangle", "scandirection": "scandirectionflag"}


def is_las(path: Path) -> bool:
    return path.suffix.lower() in LAS_SUFFIXES


def waveform_files(source: Path, target: Path) -> dict[Path, Path]:
    """Those beside a LAS file, which its points refer to, and where their copies belong."""
    found = (source.with_suffix(one) for one in _WAVEFORM_SUFFIXES)
    file = next(filter(Path.is_file, found), None) if is_las(source) and is_las(target) else None
    if file is None or file.resolve() == (copy := target.with_suffix(file.suffix)).resolve():
        return {}
    return {file: copy}


def require_room(codes: Mapping[str, int], source: Path, target: Path) -> None:
    """Refuse a target that cannot hold these classes, or all else that a LAS source has."""
    if not is_las(target):
        return
    point_format, blocks = _WITHOUT_COLOR, None
    with suppress(OSError), source.open("rb") as file, blaming(source):
        with suppress(UserError):  # reading it reports what is wrong
            blocks = Blocks(file, source) if is_las(source) else None
        if blocks is not None:
            point_format = blocks.header.point_format.id
            require_copyable(blocks, target)
    largest = 31 if point_format < 6 else 255  # the older formats keep three flags in that byte
    for name, code in codes.items():
        remedy = "convert it to LAS 1.4, or " if point_format < 6 else ""
        require(
            code <= largest,
            f"{source}: the class {name} is written as {code}, but LAS point format "
            f"{point_format} holds codes up to {largest}. To keep that code, "
            f"{remedy}write a .txt file.",
        )


class ScanWriter:
    """Built before the points are classified, so that what it refuses has cost no time."""

    def __init__(self, source: Path, options: ReadOptions, target: Path) -> None:
        self._source, self._target, self._converted = source, target, None
        self._in_threads = options.in_threads
        if is_las(target) and not is_las(source):
            with warnings.catch_warnings(action="ignore", category=Point2VecWarning):  # said later
                cloud = read_with(source, replace(options, label_column=None, verbatim=True))
            with blaming(source):
                self._converted = _as_las(cloud)

    def write(
        self,
        draft: Path,
        codes: np.ndarray,
        confidence: np.ndarray | None,
        finite: np.ndarray | None,
    ) -> None:
        """`finite` says which of the source's rows the codes are of."""
        suffix = self._target.suffix.lower()
        for waveforms, copy in waveform_files(self._source, self._target).items():
            with replacing(copy) as partial:
                shutil.copyfile(waveforms, partial)
        try:
            if not is_las(self._target):
                _write_text(draft, codes, confidence, finite)
            elif self._converted is None:
                codes = codes.astype(np.uint8)
                write_classified(self._source, draft, codes, confidence, suffix, self._in_threads)
            else:
                require(
                    codes.max(initial=0) <= 255,
                    "has codes above 255, which LAS cannot hold. Write .txt, or add --reclassify.",
                )
                self._converted.classification = codes.clip(0)
                if confidence is not None:
                    _add_field(self._converted, "confidence", confidence)
                with draft.open("w+b") as file:
                    self._converted.write(file, do_compress=suffix == ".laz")
        except UserError as error:
            raise UserError(f"{self._source}: {error}") from error
        except struct.error as error:
            raise UserError(f"{self._source}: its records are damaged. Export it again.") from error


def _write_text(
    target: Path, codes: np.ndarray, confidence: np.ndarray | None, finite: np.ndarray | None
) -> None:
    """A line for each row of the file, with -1 where it has no point."""
    columns = [by_file_row(codes, finite, -1)]
    if confidence is not None:
        columns.append(by_file_row(confidence, finite, 0))
    with target.open("w") as file:
        for first in range(0, len(columns[0]), _ROWS_AT_ONCE):
            rows = np.column_stack([column[first : first + _ROWS_AT_ONCE] for column in columns])
            np.savetxt(file, rows, fmt=["%d", "%.4f"][: len(columns)])


def _as_las(cloud: Cloud) -> Any:
    """Whatever LAS's own fields cannot hold exactly becomes an extra field."""
    laspy = import_extra("laspy", "las", "writing LAS and LAZ")
    rest = {name: of for name, of in cloud.attributes.items() if of.dtype.kind in "biuf"}
    rest.pop("classification", None)
    point_format = _WITH_COLOR if "color" in rest else _WITHOUT_COLOR
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.global_encoding.wkt = True  # the specification demands it of these formats
    header.offsets, header.scales = _middle(cloud), np.full(3, _STEP)
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = cloud.points.T
    scan.return_number[:] = scan.number_of_returns[:] = 1
    if (color := rest.get("color")) is not None:
        levels = _16_bits(to_unit_range(color[:, :3], None))
        scan.red, scan.green, scan.blue = levels.T
        if any(np.array_equal(levels, step * color.astype(float)) for step in (1, 257)):
            del rest["color"]
    if (returns := rest.get("returns")) is not None:
        possible = np.nan_to_num(returns).clip(1, 15).astype(np.uint8)
        scan.return_number, scan.number_of_returns = possible.T
        if np.array_equal(possible, returns):
            del rest["returns"]
    if (intensity := rest.get("intensity")) is not None and (abs(intensity - 0.5) <= 0.5).all():
        scan.intensity = _16_bits(intensity)

    own = {letters_of(one.name): one for one in [*scan.point_format.standard_dimensions][3:]}
    for name, values in rest.items():
        field = own.pop(_NAMES_IN_LAS.get(letters_of(name), letters_of(name)), None)
        if field is None or not _fill(scan, field, values):
            _add_field(scan, name, values)
    return scan


def _middle(cloud: Cloud) -> np.ndarray:
    low, high = cloud.points.min(0), cloud.points.max(0)
    if (length := (high - low).max()) > _LONGEST:
        zeros = np.count_nonzero(~cloud.points.any(1))
        cause = f"its {zeros} row(s) at 0 0 0" if zeros else "any stray points"
        raise UserError(
            f"is {length:,.0f} long, and LAS holds at most {_LONGEST:,.0f} to four decimals. "
            f"Delete {cause}, or write a .txt file."
        )
    return ((low + high) / 2).round()


def _fill(scan: Any, field: Any, values: np.ndarray) -> bool:
    """Put the values into one of LAS's own fields, if they fit."""
    steps = (values / DEGREES_A_STEP).round() if field.name == "scan_angle" else values
    is_whole = field.name == "gps_time" or (steps % 1 == 0).all()
    if values.ndim > 1 or not (is_whole and field.min <= steps.min() and steps.max() <= field.max):
        return False
    scan[field.name] = steps.astype(field.dtype or np.uint8)
    return steps is values or bool((values % 1 == 0).all())  # whole degrees can be told again


def _add_field(scan: Any, name: str, values: np.ndarray) -> None:
    import laspy

    columns = values.reshape(len(values), -1).T
    for index, column in enumerate(columns):
        own = name if len(columns) == 1 else f"{name}_{index}"
        while own in scan.point_format.dimension_names:
            own = f"{own}_2" if name == "confidence" else f"raw_{own}"
        require(len(own.encode()) <= 32, f"has the field {own}, whose name is too long for LAS.")
        kind = _NEAREST_TYPES.get(column.dtype.name, column.dtype)
        scan.add_extra_dim(laspy.ExtraBytesParams(own, kind))
        scan[own] = column.astype(kind)


def _16_bits(shares: np.ndarray) -> np.ndarray:
    return (np.nan_to_num(shares) * 65535.0).round().astype(np.uint16)
