"""Writers that store one cloud's attributes as each format's own programs would."""

import base64
import json
import struct
from functools import partial

import h5py
import laspy
import numpy as np
import pypcd4

from tests.formats.forms import E57_AXES, as_text, random_points, write_e57_scans

EVERYTHING = ("color", "normal", "intensity", "returns", "classification", "temperature")
PLY_TYPES = {"f8": "double", "f4": "float", "u1": "uchar", "u2": "ushort"}


def random_cloud(count, seed):
    """The columns as a scanner has them, and the attributes that they must become."""
    generator = np.random.default_rng(seed)
    color = generator.integers(0, 256, (count, 3), np.uint8)
    intensity = generator.integers(0, 65536, count, np.uint16)
    color[0], intensity[0] = 255, 65535  # text has only its values to show their range
    normal = generator.normal(size=(count, 3))
    normal = (normal / np.linalg.norm(normal, axis=1, keepdims=True)).astype(np.float32)
    returns = np.sort(generator.integers(1, 8, (count, 2), np.uint8))
    table = {
        **dict(zip("xyz", random_points(count, seed).T, strict=True)),
        **dict(zip(("red", "green", "blue"), color.T, strict=True)),
        **dict(zip(("nx", "ny", "nz"), normal.T, strict=True)),
        "intensity": intensity,
        "return_number": returns[:, 0],
        "number_of_returns": returns[:, 1],
        "classification": generator.integers(0, 32, count, np.uint8),
        "temperature": generator.normal(size=count),
    }
    expected = {
        "color": (color / 255).astype(np.float32),
        "normal": normal,
        "intensity": (intensity / 65535).astype(np.float32),
        "returns": returns,
        "classification": table["classification"].astype(np.int32),
        "temperature": table["temperature"],
    }
    return table, expected


def stack(table, names):
    return np.column_stack([table[name] for name in names.split()])


def rows(table):
    return list(zip(*(values.tolist() for values in table.values()), strict=True))


def as_records(table, order="<"):
    dtype = [(name, values.dtype.newbyteorder(order)) for name, values in table.items()]
    return np.array(rows(table), dtype)


def write_table(path, table, delimiter=",", mark=".", spell=str, top="", newline="\n", **options):
    header = top + as_text([map(spell, table)], delimiter)
    body = as_text(rows(table), delimiter).replace(".", mark)
    path.write_text(header + body, newline=newline, **options)


def write_r_table(path, table):
    numbered = [(f'"{number}"', *row) for number, row in enumerate(rows(table), 1)]
    path.write_text(as_text([[f'"{name}"' for name in table], *numbered]))


def write_bare(path, table, names, top=""):
    path.write_text(top.format(len(table["x"])) + as_text(stack(table, names).tolist()))


def write_colmap_text(path, table):
    top = "#   POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK[] as (IMAGE_ID, POINT2D_IDX)\n"
    lines = [[7 * i, *row[:6], 0.5, *[3, 4] * (i % 3)] for i, row in enumerate(rows(table))]
    path.write_text(top + as_text(lines))


def write_colmap_binary(path, table):
    points = [
        struct.pack("<Q3d3BdQ", 7 * i, *row[:6], 0.5, i % 3) + bytes(8 * (i % 3))
        for i, row in enumerate(rows(table))
    ]
    path.write_bytes(struct.pack("<Q", len(points)) + b"".join(points))


def write_ply(path, table, encoding, mark=".", newline="\n", with_list=False):
    lines = ["ply", f"format {encoding} 1.0", "Made by hand", f"element vertex {len(table['x'])}"]
    lines += ["property list uchar uchar views"] * with_list
    lines += [f"property {PLY_TYPES[v.dtype.str[1:]]} {name}" for name, v in table.items()]
    lists = [[i % 3, *range(i % 3)] * with_list for i in range(len(table["x"]))]
    if encoding == "ascii":
        body = as_text([*views, *row] for views, row in zip(lists, rows(table), strict=True))
        data = body.replace(".", mark).replace("\n", newline).encode()
    else:
        records = as_records(table, ">" if "big" in encoding else "<")
        data = b"".join(bytes(v) + records[i : i + 1].tobytes() for i, v in enumerate(lists))
    path.write_bytes(newline.join([*lines, "end_header", ""]).encode() + data)


def write_pcd(path, table, encoding):
    packed = (stack(table, "red green blue") @ [1 << 16, 1 << 8, 1]).astype(np.uint32)
    renamed = {"nx": "normal_x", "ny": "normal_y", "nz": "normal_z"}
    fields = {renamed.get(n, n): v for n, v in table.items() if n not in ("red", "green", "blue")}
    fields["rgb"] = packed if encoding == "ascii" else packed.view(np.float32)  # as PCL does
    types = [values.dtype for values in fields.values()]
    cloud = pypcd4.PointCloud.from_points(list(fields.values()), list(fields), types)
    cloud.save(path, pypcd4.Encoding(encoding))


def write_las(path, table, point_format, color_factor):
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = np.full(3, 1 / 1024), np.zeros(3)
    header.creation_date = header.creation_date.replace(2020, 1, 1)
    extras = {"nx": "NormalX", "ny": "NormalY", "nz": "NormalZ", "temperature": "Temperature"}
    header.add_extra_dims([laspy.ExtraBytesParams(extras[n], table[n].dtype) for n in extras])
    data = laspy.LasData(header)
    for name, values in table.items():
        is_color = name in ("red", "green", "blue")
        setattr(
            data, extras.get(name, name), values * np.uint16(color_factor) if is_color else values
        )
    data.write(path)


def separate_arrays(table):
    return {
        "points": stack(table, "x y z"),
        "colors": stack(table, "red green blue") / 255,
        "Normals": stack(table, "nx ny nz"),
        "intensity": table["intensity"][:, None],
        "returns": stack(table, "return_number number_of_returns"),
        "classification": table["classification"],
        "temperature": table["temperature"],
        "version": np.array(2),
    }


def write_hdf5(path, table):
    with h5py.File(path, "w") as file:
        file.create_group("scan").update(separate_arrays(table))


def write_e57(path, table):
    renamed = {
        **dict(zip("xyz", E57_AXES, strict=True)),
        **{name: f"color{name.title()}" for name in ("red", "green", "blue")},
        **{f"n{axis}": f"nor:normal{axis.upper()}" for axis in "xyz"},
        "number_of_returns": "returnCount",
    }
    fields = {renamed.get(name, name): values for name, values in table.items()}
    fields["returnIndex"] = fields.pop("return_number") - 1
    limits = {"intensityLimits": {"intensityMinimum": 0, "intensityMaximum": 65535}}
    halves = np.array_split(np.arange(len(table["x"])), 2)
    write_e57_scans(path, [({n: v[half] for n, v in fields.items()}, limits) for half in halves])


def write_ptx(path, table):
    table = {**table, "intensity": table["intensity"] / 65535}
    top = "{}\n1\n0 0 0\n" + as_text([*np.eye(3), *np.eye(4)])
    write_bare(path, table, "x y z intensity red green blue", top)


def write_sweep(path, table, names, counted=False):
    table = {**table, "intensity": table["intensity"] / 65535}
    values = stack(table, names)
    np.append([len(values)] * counted, values).astype("<f4").tofile(path)


def write_obj(path, table):
    vertices = np.column_stack([stack(table, "x y z"), stack(table, "red green blue") / 255])
    lines = [["v", *row] for row in vertices.tolist()]
    path.write_text(as_text(lines + [["vn", *row] for row in stack(table, "nx ny nz").tolist()]))


def write_gltf(path, table):
    arrays = {
        "POSITION": stack(table, "x y z").astype("<f4"),
        "COLOR_0": stack(table, "red green blue red"),
        "NORMAL": stack(table, "nx ny nz"),
        "_INTENSITY": table["intensity"][:, None],
        "_CLASSIFICATION": table["classification"][:, None],
    }
    save_gltf(path, arrays, {"mode": 0})


def save_gltf(path, arrays, primitive, edit=lambda description: None):
    """One primitive, whose arrays are interleaved. A .gltf file gets a .bin file beside it."""
    records = np.rec.fromarrays(
        list(arrays.values()), [(name, v.dtype, v.shape[1:]) for name, v in arrays.items()]
    )
    accessors = [
        {
            "bufferView": 0,
            "byteOffset": records.dtype.fields[name][1],
            "count": len(values),
            "componentType": {"f4": 5126, "u1": 5121, "u2": 5123}[values.dtype.str[1:]],
            "type": f"VEC{values.shape[1]}".replace("VEC1", "SCALAR"),
            "normalized": name == "COLOR_0",
        }
        for name, values in arrays.items()
    ]
    data = records.tobytes()
    description = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [
            {"primitives": [{"attributes": {n: i for i, n in enumerate(arrays)}, **primitive}]}
        ],
        "accessors": accessors,
        "bufferViews": [{"buffer": 0, "byteLength": len(data), "byteStride": records.itemsize}],
        "buffers": [{"byteLength": len(data)}],
    }
    if path.suffix == ".gltf":
        path.with_name("the data.bin").write_bytes(data)
        description["buffers"][0]["uri"] = "the%20data.bin"
    edit(description)
    text = json.dumps(description).encode()
    if path.suffix == ".glb":
        chunks = struct.pack("<I4s", len(text), b"JSON") + text
        chunks += struct.pack("<I4s", len(data), b"BIN\0") + data
        text = struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks
    path.write_bytes(text)


def data_uri(data):
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def cloudcompare_name(name):
    short = {"red": "R", "green": "G", "blue": "B"}
    return short.get(name, name.title().replace("_", " "))


# Each form's writer, and the attributes that it keeps.
ATTRIBUTE_FORMS = {
    **{
        name: (write, EVERYTHING)
        for name, write in {
            "plain.csv": write_table,
            "upper.tsv": partial(write_table, delimiter="\t", spell=str.upper, encoding="utf-16"),
            "excel.csv": partial(
                write_table, delimiter=";", mark=",", top="Küche;;\n\n", newline="\r\n",
                encoding="cp1252",
            ),
            "cloudcompare.asc": partial(write_table, spell=cloudcompare_name, top="//"),
            "ros.csv": partial(write_table, spell="field.{}".format, top="%"),
            "commented.neu": partial(write_table, delimiter=" ", top="# "),
            "r.txt": write_r_table,
            "ascii.ply": partial(write_ply, encoding="ascii"),
            "commas.ply": partial(write_ply, encoding="ascii", mark=",", newline="\r\n"),
            "lists.ply": partial(write_ply, encoding="ascii", newline="\r", with_list=True),
            "little.ply": partial(write_ply, encoding="binary_little_endian", newline="\r"),
            "big.ply": partial(write_ply, encoding="binary_big_endian"),
            "big_lists.ply": partial(write_ply, encoding="binary_big_endian", with_list=True),
            "ascii.pcd": partial(write_pcd, encoding="ascii"),
            "binary.pcd": partial(write_pcd, encoding="binary"),
            "compressed.pcd": partial(write_pcd, encoding="binary_compressed"),
            "8_bit.las": partial(write_las, point_format=3, color_factor=1),
            "16_bit.laz": partial(write_las, point_format=7, color_factor=257),
            "records.npy": lambda path, table: np.save(path, as_records(table, ">")),
            "columns.npz": lambda path, table: np.savez(path, **table),
            "arrays.npz": lambda path, table: np.savez_compressed(path, **separate_arrays(table)),
            "arrays.h5": write_hdf5,
            "scans.e57": write_e57,
        }.items()
    },
    "bare.xyzrgb": (partial(write_bare, names="x y z red green blue"), ["color"]),
    "bare.xyzn": (partial(write_bare, names="x y z nx ny nz"), ["normal"]),
    "bare.xyzi": (partial(write_bare, names="x y z intensity"), ["intensity"]),
    "counted.pts": (
        partial(write_bare, names="x y z intensity red green blue", top="{}\n"),
        ["intensity", "color"],
    ),
    "points3D.txt": (write_colmap_text, ["color"]),
    "points3D.bin": (write_colmap_binary, ["color"]),
    "scan.ptx": (write_ptx, ["intensity", "color"]),
    "kitti.bin": (partial(write_sweep, names="x y z intensity"), ["intensity"]),
    "nuscenes.bin": (partial(write_sweep, names="x y z intensity classification"), ["intensity"]),
    "scanobjectnn.bin": (
        partial(write_sweep, names="x y z nx ny nz red green blue red red", counted=True),
        ["normal", "color"],
    ),
    "points.obj": (write_obj, ["color", "normal"]),
    "points.off": (
        partial(write_bare, names="x y z nx ny nz red green blue", top="CNOFF\n{} 0 0\n"),
        ["normal", "color"],
    ),
    "points.gltf": (write_gltf, ["color", "normal", "intensity", "classification"]),
    "points.glb": (write_gltf, ["color", "normal", "intensity", "classification"]),
}  # fmt: skip
