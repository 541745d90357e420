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
from point2vec.formats.las_writing import open_output, require_copyable, write_classified
from point2vec.utils.errors import Point2VecWarning, UserError, import_extra, require
from point2vec.utils.files import replacing

OUTPUT_SUFFIXES = (*LAS_SUFFIXES, ".txt")
_WAVEFORM_SUFFIXES = ".wdp", ".WDP", ".wdz", ".WDZ"
_ROWS_AT_ONCE = 1_000_000
_NEAREST_TYPES = {"bool": "u1", "float16": "f4"}  # for those that LAS lacks
_STEP = 1e-4  # of the coordinates
_LONGEST = 2**32 * _STEP - 2
_WITHOUT_COLOR = 6  # point formats
_WITH_COLOR = 7
_NAMES_IN_LAS = {"scananglerank": "scanangle", "scandirection": "scandirectionflag"}


def is_las(path: Path) -> bool:
    return path.suffix.lower() in LAS_SUFFIXES


def waveform_files(source: Path, target: Path) -> dict[Path, Path]:
    """The file of waveforms beside a LAS file, if it has one, and where its copy belongs."""
    if not is_las(source) or not is_las(target):
        return {}
    for suffix in _WAVEFORM_SUFFIXES:
        file = source.with_suffix(suffix)
        if not file.is_file():
            continue
        copy = target.with_suffix(suffix)
        if file.resolve() == copy.resolve():
            return {}
        return {file: copy}
    return {}


def require_room(codes: Mapping[str, int], source: Path, target: Path) -> None:
    """Refuse a target that cannot hold these classes, or all else that a LAS source has."""
    if not is_las(target):
        return
    point_format = _WITHOUT_COLOR
    blocks = None
    with suppress(OSError), source.open("rb") as file, blaming(source):
        with suppress(UserError):  # reading it reports what is wrong
            if is_las(source):
                blocks = Blocks(file, source)
        if blocks is not None:
            point_format = blocks.header.point_format.id
            require_copyable(blocks, target)
    largest = 255
    remedy = "write a .txt file"
    if point_format < 6:  # the older formats keep three flags in the byte of the class
        largest = 31
        remedy = f"convert it to LAS 1.4, or {remedy}"
    for name, code in codes.items():
        require(
            code <= largest,
            f"{source}: the class {name} is written as {code}, but LAS point format "
            f"{point_format} holds codes up to {largest}. To keep that code, {remedy}.",
        )


class ScanWriter:
    """Built before the points are classified, so that what it refuses has cost no time."""

    def __init__(self, source: Path, options: ReadOptions, target: Path) -> None:
        self._source = source
        self._target = target
        self._converted: Any = None  # a source of another format, as laspy's LasData
        self._in_threads = options.in_threads
        if is_las(target) and not is_las(source):
            options = replace(options, label_column=None, verbatim=True)
            # The file is read again to be classified, and that reading gives the warnings.
            with warnings.catch_warnings(action="ignore", category=Point2VecWarning):
                cloud = read_with(source, options)
            with blaming(source):
                self._converted = _as_las(cloud)

    def write(
        self,
        temp_path: Path,
        codes: np.ndarray,
        confidence: np.ndarray | None,
        finite: np.ndarray | None,
    ) -> None:
        """Write the target's content to `temp_path`. `finite` marks the rows that have a code."""
        source = self._source
        suffix = self._target.suffix.lower()
        for waveforms, copy in waveform_files(source, self._target).items():
            with replacing(copy) as temp_copy:
                shutil.copyfile(waveforms, temp_copy)
        try:
            if not is_las(self._target):
                _write_text(temp_path, codes, confidence, finite)
            elif self._converted is None:
                codes = codes.astype(np.uint8)
                write_classified(source, temp_path, codes, confidence, suffix, self._in_threads)
            else:
                _write_converted(temp_path, self._converted, codes, confidence, suffix)
        except UserError as error:
            raise UserError(f"{source}: {error}") from error
        except struct.error as error:
            raise UserError(f"{source}: its records are damaged. Export it again.") from error


def _write_converted(
    target: Path, scan: Any, codes: np.ndarray, confidence: np.ndarray | None, suffix: str
) -> None:
    require(
        codes.max(initial=0) <= 255,
        "has codes above 255, which LAS cannot hold. Write .txt, or add --reclassify.",
    )
    scan.classification = codes.clip(0)
    if confidence is not None:
        _add_field(scan, "confidence", confidence)
    with open_output(target) as file:
        scan.write(file, do_compress=suffix == ".laz")


def _write_text(
    target: Path, codes: np.ndarray, confidence: np.ndarray | None, finite: np.ndarray | None
) -> None:
    """A line for each row of the file, with -1 where it has no point."""
    columns = [by_file_row(codes, finite, -1)]
    formats = ["%d"]
    if confidence is not None:
        columns.append(by_file_row(confidence, finite, 0))
        formats.append("%.4f")
    row_count = len(columns[0])
    with target.open("w") as file:
        for start in range(0, row_count, _ROWS_AT_ONCE):
            end = start + _ROWS_AT_ONCE
            block = [column[start:end] for column in columns]
            rows = np.column_stack(block)
            np.savetxt(file, rows, fmt=formats)


def _as_las(cloud: Cloud) -> Any:
    """Whatever LAS's standard fields cannot hold exactly becomes an extra field."""
    laspy = import_extra("laspy", "las", "writing LAS and LAZ")
    remaining = {}
    for name, values in cloud.attributes.items():
        if values.dtype.kind in "biuf" and name != "classification":
            remaining[name] = values
    point_format = _WITH_COLOR if "color" in remaining else _WITHOUT_COLOR
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.global_encoding.wkt = True  # the specification demands it of these formats
    header.offsets = _middle(cloud)
    header.scales = np.full(3, _STEP)

    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = cloud.points.T
    scan.return_number[:] = 1
    scan.number_of_returns[:] = 1
    if "color" in remaining and _fill_color(scan, remaining["color"]):
        del remaining["color"]
    if "returns" in remaining and _fill_returns(scan, remaining["returns"]):
        del remaining["returns"]
    intensity = remaining.get("intensity")
    if intensity is not None and (abs(intensity - 0.5) <= 0.5).all():  # it is from 0 to 1
        scan.intensity = _16_bits(intensity)

    dimensions = list(scan.point_format.standard_dimensions)
    free_fields = {}
    for field in dimensions[3:]:  # after X, Y and Z
        free_fields[letters_of(field.name)] = field
    for name, values in remaining.items():
        key = letters_of(name)
        key = _NAMES_IN_LAS.get(key, key)
        field = free_fields.pop(key, None)
        if field is None or not _fill(scan, field, values):
            _add_field(scan, name, values)
    return scan


def _fill_color(scan: Any, color: np.ndarray) -> bool:
    """Set red, green and blue. Returns whether they hold the colour without loss."""
    fractions = to_unit_range(color[:, :3], None)
    levels = _16_bits(fractions)
    scan.red, scan.green, scan.blue = levels.T
    if np.array_equal(levels, color.astype(float)):
        return True
    return np.array_equal(levels, 257 * color.astype(float))  # from 8 bits to 16


def _fill_returns(scan: Any, returns: np.ndarray) -> bool:
    """Set the return number and the number of returns. Returns whether nothing was lost."""
    storable = np.nan_to_num(returns).clip(1, 15)
    storable = storable.astype(np.uint8)
    scan.return_number, scan.number_of_returns = storable.T
    return np.array_equal(storable, returns)


def _middle(cloud: Cloud) -> np.ndarray:
    low = cloud.points.min(0)
    high = cloud.points.max(0)
    length = (high - low).max()
    if length > _LONGEST:
        zeros = np.count_nonzero(~cloud.points.any(1))
        cause = f"its {zeros} row(s) at 0 0 0" if zeros else "any stray points"
        raise UserError(
            f"is {length:,.0f} long, and LAS holds at most {_LONGEST:,.0f} to four decimals. "
            f"Delete {cause}, or write a .txt file."
        )
    return ((low + high) / 2).round()


def _fill(scan: Any, field: Any, values: np.ndarray) -> bool:
    """Put the values into a standard field if they fit. Returns whether nothing was lost."""
    if values.ndim > 1:
        return False
    is_angle = field.name == "scan_angle"
    steps = values
    if is_angle:
        steps = (values / DEGREES_A_STEP).round()
    if field.name != "gps_time" and not _is_whole(steps):
        return False
    is_in_range = field.min <= steps.min() and steps.max() <= field.max
    if not is_in_range:
        return False
    dtype = field.dtype or np.uint8  # a field of a few bits has no type
    scan[field.name] = steps.astype(dtype)
    if is_angle:
        return _is_whole(values)  # whole degrees can be recovered from the steps
    return True


def _is_whole(values: np.ndarray) -> bool:
    return bool((values % 1 == 0).all())


def _add_field(scan: Any, name: str, values: np.ndarray) -> None:
    """Add an extra field for each column of `values`, under a name that is still free."""
    import laspy

    columns = values.reshape(len(values), -1).T
    for index, column in enumerate(columns):
        las_name = name
        if len(columns) > 1:
            las_name = f"{name}_{index}"
        while las_name in scan.point_format.dimension_names:
            las_name = f"{las_name}_2" if name == "confidence" else f"raw_{las_name}"
        if len(las_name.encode()) > 32:
            raise UserError(f"has the field {las_name}, whose name is too long for LAS.")
        dtype = _NEAREST_TYPES.get(column.dtype.name, column.dtype)
        scan.add_extra_dim(laspy.ExtraBytesParams(las_name, dtype))
        scan[las_name] = column.astype(dtype)


def _16_bits(fractions: np.ndarray) -> np.ndarray:
    levels = np.nan_to_num(fractions) * 65535.0
    return levels.round().astype(np.uint16)
