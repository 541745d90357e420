"""Meshes: reading OBJ, OFF and STL, cutting faces into triangles, and sampling the surface.

trimesh counts OBJ's negative indices from the file's last vertex, not from the latest one. It
accepts an OFF file that ends within its faces. In STL it skips a last solid that is cut off, and
refuses a count that was left at 0.
"""

import re
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from point2vec.cloud import Cloud
from point2vec.formats import base, records
from point2vec.formats.attributes import standardize
from point2vec.formats.base import Fields, Geometry, ReadOptions
from point2vec.formats.decoding import open_text
from point2vec.formats.records import TextRows
from point2vec.utils.errors import UserError, require

# The prefixes announce further values for each vertex. ModelNet glues the counts on: "OFF490 518".
_OFF_FIRST_LINE = re.compile(r"(?:ST)?(?P<color>C?)(?P<normal>N?)OFF\s*(?P<counts>.*)", re.I)
_STL_HEADER_BYTES = 84
_STL_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("spare", "<u2")])
_UNCOUNTED = (0, 0xFFFFFFFF)  # a program that writes to a pipe cannot go back to the header
MAX_CONCAVE_CORNERS = 10_000
MESH_SAMPLES = 8192  # as many as a ShapeNet55 cloud has
_BLOCK_TRIANGLES = 1 << 18


def read_obj(path: Path, options: ReadOptions) -> Geometry:
    base.check_line_count(path)
    values, corners, sizes = array("d"), array("q"), array("q")
    colors, normals = array("f"), []
    with open_text(path) as file:
        for keyword, *words in _obj_statements(records.content_lines(file)):
            if keyword in ("v", "f") and len(words) < 3:
                raise UserError("is truncated or damaged: a vertex or face lacks values")
            if keyword == "v":
                values.extend(records.parse_words(words[:3]))
                if options.attributes and len(words) >= 6:
                    colors.extend(records.parse_words(words[3:6]))
            elif keyword == "f":
                try:
                    for word in words:  # vertex/texture/normal, counted from 1, or back from -1
                        index = int(word.partition("/")[0])
                        corners.append(index - 1 if index >= 0 else len(values) // 3 + index)
                except (ValueError, OverflowError):
                    raise UserError(f"is damaged: a face has the corner {word!r:.40}") from None
                sizes.append(len(words))
            elif keyword == "vn" and options.attributes and not sizes and len(words) >= 3:
                normals.append(" ".join(words[:3]))
            elif keyword == "surf":
                require(sizes, "has curved surfaces (NURBS). Export it as a polygon mesh.")
    vertices, fields = np.array(values).reshape(-1, 3), {}
    if colors and len(colors) == len(values):
        fields["color"] = np.array(colors).reshape(-1, 3)
    if not sizes and normals and len(normals) == len(vertices):  # faces have their own order
        fields["normal"] = TextRows(normals).table()
    return Geometry(vertices, triangulate(vertices, corners, sizes), fields)


def _obj_statements(lines: Iterator[str]) -> Iterator[list[str]]:
    """The words of each statement. A backslash continues a vertex or face on the next line."""
    for line in lines:
        words = line.split()
        while words[0] in ("v", "f") and words[-1].endswith("\\"):
            words[-1:] = f"{words[-1][:-1]} {next(lines, '')}".split()
        yield words


def read_off(path: Path, options: ReadOptions) -> Geometry:
    with open_text(path) as file:
        lines = records.content_lines(file)
        if not (first := _OFF_FIRST_LINE.fullmatch(next(lines, ""))):
            raise UserError('is not OFF: it does not start with "OFF"')
        require("binary" not in first["counts"].lower(), "is binary OFF. Export it as text.")
        counts = (first["counts"] or next(lines, "")).split()
        require(len(counts) >= 2, "is truncated or damaged: it does not count its points and faces")
        vertex_count, face_count = map(records.parse_count, counts, ("points", "faces"))
        base.require_points(vertex_count)
        top = list(islice(lines, 1))
        record = _off_record(first, len("".join(top).split()))
        vertices, fields = records.text_table(
            chain(top, lines), vertex_count, record, options.attributes
        )
        faces = [TextRows(block).next_lists() for block in records.take(lines, face_count, "faces")]
        records.check_no_more_lines(lines)

    if not faces:
        return Geometry(vertices, fields=fields)
    corners, sizes = map(np.concatenate, zip(*faces, strict=True))
    return Geometry(vertices, triangulate(vertices, corners, sizes), fields)


def _off_record(prefixes: re.Match[str], width: int) -> np.dtype:
    """A vertex of `width` values. Those that the prefixes do not announce are passed over."""
    names = list(base.AXES)
    for prefix, announced in (("normal", ["nx", "ny", "nz"]), ("color", ["red", "green", "blue"])):
        names += announced if prefixes[prefix] and width >= len(names) + 3 else []
    names += ["_"] * (width - len(names))
    return records.record_type(names, [np.dtype(np.float64)] * len(names))


def read_stl(path: Path, options: ReadOptions) -> Geometry:
    # Binary files may start with "solid" too, so only the size tells the two forms apart.
    room, padding = divmod(path.stat().st_size - _STL_HEADER_BYTES, _STL_FACE.itemsize)
    with path.open("rb") as file:
        faces = int.from_bytes(file.read(_STL_HEADER_BYTES)[80:], "little")
        faces = room if faces in _UNCOUNTED and not padding else faces
        is_binary = faces == room and not padding
        if 0 < faces <= room and not is_binary:
            # Spare bytes are harmless, unless they are faces or have shifted the numbers.
            file.seek(_STL_HEADER_BYTES + (faces - 1) * _STL_FACE.itemsize)
            is_binary = _is_plausible(_read_stl_corners(file, 1))
            spare = _read_stl_corners(file, min(1, room - faces))
            require(
                not (is_binary and _is_plausible(spare) and (spare != spare[:1]).any()),
                f"has more faces than the {faces} that its header counts. Export it again.",
            )
        if is_binary:
            base.check_count(3 * faces, "corners")
            require(faces, "holds no faces")
            file.seek(_STL_HEADER_BYTES)
        corners = _read_stl_corners(file, faces) if is_binary else _read_ascii_stl(path)
    return Geometry(corners, np.arange(len(corners)).reshape(-1, 3))


def _read_stl_corners(file: BinaryIO, faces: int) -> np.ndarray:
    stored = np.frombuffer(file.read(faces * _STL_FACE.itemsize), _STL_FACE)
    return stored["corners"].astype(np.float64).reshape(-1, 3)


def _is_plausible(corners: np.ndarray) -> bool:
    """Bytes that were not written as these numbers give any power of ten."""
    sizes = np.abs(corners[corners != 0])
    return not ((sizes < 1e-30) | (sizes > 1e12)).any()


def _read_ascii_stl(path: Path) -> np.ndarray:
    base.check_line_count(path)
    values, faces, keyword = array("d"), 0, ""
    with open_text(path) as file:
        for line in records.content_lines(file):
            keyword, *words = line.lower().split()
            if keyword == "vertex":
                require(len(words) == 3, "is truncated or damaged: a vertex is not three values")
                values.extend(records.parse_words(words))
            elif keyword == "endloop":
                faces += 1
                require(len(values) == 9 * faces, "is damaged: a face is not a triangle")
    require(
        keyword.startswith("endsolid") and len(values) == 9 * faces,
        "is truncated, damaged or not STL: it has neither the size in its header nor endsolid",
    )
    return np.array(values).reshape(-1, 3)


def check_corners(corners: ArrayLike, vertex_count: int) -> np.ndarray:
    """The corners as int64, if each is the number of a vertex."""
    given = np.asarray(corners)
    whole = given.astype(np.int64, copy=False)
    require(
        ((whole >= 0) & (whole < vertex_count) & (whole == given)).all(),
        f"is damaged: a face uses a vertex other than the {vertex_count} that exist",
    )
    return whole


def face_of_each_triangle(sizes: np.ndarray) -> np.ndarray:
    """A face of n corners gives n - 2 triangles, which follow one another."""
    return np.repeat(np.arange(len(sizes)), np.maximum(sizes - 2, 0))


def strip_triangles(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Triangles (T, 3) for strips, in which each corner makes one with the two before it."""
    position = records.runs(np.zeros_like(sizes), sizes)  # of each corner within its strip
    last = np.flatnonzero(position >= 2)
    is_odd = position[last] % 2  # every second triangle runs the other way round
    return corners[np.stack([last - 2 + is_odd, last - 1 - is_odd, last], axis=1)]


def triangulate(vertices: np.ndarray, corners: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    """Triangles (T, 3) for faces whose `corners` follow one another, `sizes[i]` for face i."""
    corners, sizes = check_corners(corners, len(vertices)), np.asarray(sizes, np.int64)
    if (sizes == 3).all():
        return corners.reshape(-1, 3)

    # A fan joins a face's first corner to each edge that does not touch it.
    starts = np.cumsum(sizes) - sizes
    last = np.flatnonzero(records.runs(np.zeros_like(sizes), sizes) >= 2)  # (T,)
    face = face_of_each_triangle(sizes)
    triangles = corners[np.stack([starts[face], last - 1, last], axis=1)]

    # Where a concave face's fan leaves the face, a triangle points against the face's normal.
    normals = _normals(vertices, triangles)
    face_normals = np.zeros((len(sizes), 3))
    np.add.at(face_normals, face, normals)
    concave = np.unique(face[(normals * face_normals[face]).sum(axis=1) < 0])
    firsts = np.searchsorted(face, concave)

    is_quad = sizes[concave] == 4  # these only need their other diagonal
    quads = starts[concave[is_quad], None]
    triangles[firsts[is_quad]] = corners[quads + np.array([1, 2, 3])]
    triangles[firsts[is_quad] + 1] = corners[quads + np.array([3, 0, 1])]
    for index, first in zip(concave[~is_quad], firsts[~is_quad], strict=True):
        ring = corners[starts[index] : starts[index] + sizes[index]]
        ears = _clip_ears(vertices[ring], face_normals[index])
        triangles[first : first + len(ring) - 2] = ring[0]  # corners in a line leave some unused
        triangles[first : first + len(ears)] = ring[ears]
    return triangles


def _normals(vertices: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Each is twice as long as its triangle's area, (T, 3)."""
    first, second, third = vertices[triangles.T]
    return np.cross(second - first, third - first)


def _clip_ears(outline: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Triangles (T, 3) of the outline's rows, which run the same way round as it does."""
    from mapbox_earcut import triangulate_float64

    require(
        len(outline) <= MAX_CONCAVE_CORNERS,
        f"has a concave face of {len(outline):,} corners, and the limit is "
        f"{MAX_CONCAVE_CORNERS:,}. Export it as triangles.",
    )
    axis = int(np.abs(normal).argmax())
    flat = np.ascontiguousarray((outline - outline[0])[:, [axis - 2, axis - 1]])
    ears = triangulate_float64(flat, np.array([len(flat)], np.uint32)).reshape(-1, 3)
    return ears if normal[axis] > 0 else ears[:, ::-1]  # earcut's run anticlockwise


def sample_surface(mesh: Geometry, attributes: bool) -> Cloud:
    """Draw MESH_SAMPLES points uniformly by area, and the same ones every time."""
    vertices, triangles = mesh.vertices, mesh.triangles
    assert triangles is not None
    usable = np.flatnonzero(np.isfinite(vertices).all(axis=1)[triangles].all(axis=1))
    areas = np.empty(len(usable))
    for start in range(0, len(usable), _BLOCK_TRIANGLES):
        block = slice(start, start + _BLOCK_TRIANGLES)
        areas[block] = np.linalg.norm(_normals(vertices, triangles[usable[block]]), axis=1) / 2
    require(np.isfinite(areas.sum()), "is damaged: its coordinates are too large for an area")
    require(areas.sum() > 0, "is degenerate: its faces have no area")

    generator = np.random.default_rng(0)
    chosen = usable[generator.choice(len(areas), MESH_SAMPLES, p=areas / areas.sum())]
    weights = generator.random((MESH_SAMPLES, 2, 1))
    # The two edges span a parallelogram: fold its far half back onto the triangle.
    weights = np.where(weights.sum(axis=1, keepdims=True) > 1, 1 - weights, weights)
    corners = triangles[chosen]  # (S, 3)
    edges = vertices[corners[:, 1:]] - vertices[corners[:, :1]]  # (S, 2, 3)
    points = vertices[corners[:, 0]] + (weights * edges).sum(axis=1)
    if not attributes:
        return Cloud(points, kind="mesh")

    shares = np.column_stack([1 - weights.sum(axis=1), weights[..., 0]])  # (S, 3)
    found = {name: values[chosen] for name, values in standardize(mesh.triangle_fields).items()}
    found |= _interpolate(standardize(mesh.fields), corners, shares)
    normals = _normals(vertices, corners)
    if "normal" in found:  # the file's own, wherever it has any
        lengths = np.linalg.norm(found["normal"], axis=1, keepdims=True)
        normals = np.where(np.isfinite(lengths) & (lengths > 0), found["normal"], normals)
    found["normal"] = (normals / np.linalg.norm(normals, axis=1, keepdims=True)).astype(np.float32)
    return Cloud(points, attributes=found, kind="mesh")


def _interpolate(attributes: Fields, corners: np.ndarray, shares: np.ndarray) -> Fields:
    """Blend measurements. Whole numbers may be classes, so they come from the nearest corner."""
    nearest = corners[np.arange(len(corners)), shares.argmax(axis=1)]
    blended = {}
    for name, values in attributes.items():
        around = values[corners]  # (S, 3, ...)
        is_measured = name in ("color", "normal", "intensity")
        if is_measured or (values.dtype.kind == "f" and (around % 1 > 0).any()):
            blended[name] = np.einsum("sc,sc...->s...", shares, around).astype(values.dtype)
        else:
            blended[name] = values[nearest]
    return blended
