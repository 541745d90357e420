"""Writers for every form that we read: libraries where one writes it, otherwise by hand."""

import base64
import io
import json
import struct
from functools import partial

import h5py
import laspy
import numpy as np
import pye57
import pypcd4
import pytest
import torch
import trimesh
from hypothesis import HealthCheck, settings

from point2vec.formats import read_cloud
from point2vec.utils.errors import UserError

E57_AXES = ("cartesianX", "cartesianY", "cartesianZ")
seeded = partial(
    settings,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def random_points(count=30, seed=0):
    """Multiples of 1/8, which every form stores exactly."""
    return np.random.default_rng(seed).integers(-8000, 8000, (count, 3)) / 8


def refusal(path, **options):
    """What the error says after the path that it must start with."""
    with pytest.raises(UserError) as caught:
        read_cloud(path, **options)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value).removeprefix(f"{path}: ")


def as_text(rows, delimiter=" "):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def write_text(path, points, delimiter=" ", top=""):
    path.write_text(top + as_text(points.tolist(), delimiter))


def write_pts(path, points):
    write_text(path, points, top=f"{len(points)}\n")


def write_ply(path, points, faces=(), encoding="ascii"):
    """With the axes out of order, other properties around them, and another element."""
    header = (
        f"ply\nformat {encoding} 1.0\ncomment end_header\nelement camera 1\nproperty float zoom\n"
        f"element vertex {len(points)}\nproperty uchar red\n"
        "property double z\nproperty double x\nproperty double y\n"
        f"element face {len(faces)}\nproperty uchar flags\n"
        "property list uchar int vertex_indices\nproperty float quality\nend_header\n"
    )
    rows = [("f", [2.5])]
    rows += [("Bddd", [7, z, x, y]) for x, y, z in points.tolist()]
    rows += [(f"BB{len(face)}if", [1, len(face), *face, 0.5]) for face in faces]
    if encoding == "ascii":
        body = as_text(values for _, values in rows).encode()
    else:
        order = ">" if "big" in encoding else "<"
        body = b"".join(struct.pack(order + layout, *values) for layout, values in rows)
    path.write_bytes(header.encode() + body)


def write_pcd(path, points, encoding):
    columns = [np.zeros(len(points)), *points.T]
    types = (np.uint16, np.float64, np.float64, np.float64)
    cloud = pypcd4.PointCloud.from_points(columns, ("ring", "x", "y", "z"), types)
    cloud.save(path, pypcd4.Encoding(encoding))


def write_las(path, points, point_format=3, offsets=(0, 0, 0)):
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = np.full(3, 1 / 1024), np.array(offsets)
    header.creation_date = header.creation_date.replace(2020, 1, 1)
    data = laspy.LasData(header)
    data.x, data.y, data.z = points.T
    data.write(path)


def write_tensor(path, points):
    torch.save(torch.from_numpy(points), path)


def write_torch_arrays(path, points):
    torch.save({"coord": points, "name": "room", "id": np.int64(1)}, path)


def write_hdf5(path, points):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan/points", data=points, compression="gzip")
        file["scan/normals"] = -points


def write_e57(path, points):
    write_e57_scans(path, [(dict(zip(E57_AXES, points.T, strict=True)), {})])


def write_e57_scans(path, scans):
    """Each scan is its fields and a tree of details. pye57's own writer rounds to float32."""
    lib = pye57.libe57

    def tree(details):
        node = lib.StructureNode(image)
        for name, value in details.items():
            node.set(name, tree(value) if isinstance(value, dict) else lib.FloatNode(image, value))
        return node

    with pye57.E57(str(path), "w") as file:
        image = file.image_file
        image.extensionsAdd("nor", "http://www.libe57.org/E57_NOR_surface_normals.txt")
        for fields, details in scans:
            scan, prototype = tree(details), lib.StructureNode(image)
            for name, values in fields.items():
                is_whole = values.dtype.kind in "iu"
                limits = (0, 0, np.iinfo(values.dtype).max) if is_whole else ()
                prototype.set(
                    name, (lib.IntegerNode if is_whole else lib.FloatNode)(image, *limits)
                )
            points = lib.CompressedVectorNode(image, prototype, lib.VectorNode(image, True))
            scan.set("points", points)
            file.data3d.append(scan)
            arrays = {name: np.array(values, np.float64) for name, values in fields.items()}
            buffers = lib.VectorSourceDestBuffer()
            for name, values in arrays.items():
                buffers.append(lib.SourceDestBuffer(image, name, values, len(values), True, True))
            writer = points.writer(buffers)
            writer.write(len(values))
            writer.close()


def write_ptx(path, points):
    top = [[len(points)], [1], [0, 0, 0], *np.eye(3), *np.eye(4)]
    path.write_text(as_text(top) + as_text([*row, 0.5] for row in points.tolist()))


def write_counted_bin(path, points):
    rows = np.column_stack([points, np.ones((len(points), 8))])
    np.append(len(points), rows).astype("<f4").tofile(path)


def write_gltf(path, vertices, faces):
    files = trimesh.exchange.gltf.export_gltf(trimesh.Trimesh(vertices, faces, process=False))
    description = json.loads(files["model.gltf"])
    for buffer in description["buffers"]:
        buffer["uri"] = "data:;base64," + base64.b64encode(files[buffer["uri"]]).decode()
    path.write_text(json.dumps(description))


def write_off(path, vertices, faces, first_line="OFF\n"):
    rows = [[len(vertices), len(faces), 0], *vertices.tolist(), *([len(f), *f] for f in faces)]
    path.write_text(first_line + as_text(rows))


def write_obj(path, vertices, faces):
    rows = [["v", *vertex] for vertex in vertices.tolist()]
    rows += [["f", *(f"{corner + 1}//1" for corner in face)] for face in faces]
    path.write_text("vn 0 0 1\n" + as_text(rows))


def write_with_trimesh(path, vertices, faces, file_type):
    stream = io.BytesIO()
    trimesh.Trimesh(vertices, faces, process=False).export(stream, file_type=file_type)
    path.write_bytes(stream.getvalue())


PLY_FORMS = {
    f"{encoding}.ply": partial(write_ply, encoding=encoding)
    for encoding in ("ascii", "binary_little_endian", "binary_big_endian")
}
POINT_FORMS = {
    **PLY_FORMS,
    **{
        f"{encoding}.pcd": partial(write_pcd, encoding=encoding)
        for encoding in ("ascii", "binary", "binary_compressed")
    },
    "plain.las": write_las,
    "plain.laz": write_las,
    "layered.laz": partial(write_las, point_format=6),
    "plain.npy": np.save,
    "plain.npz": np.savez,
    "compressed.npz": np.savez_compressed,
    "tensor.pt": write_tensor,
    "arrays.pth": write_torch_arrays,
    "plain.h5": write_hdf5,
    "plain.hdf5": write_hdf5,
    "plain.xyz": write_text,
    "plain.txt": write_text,
    "plain.tsv": partial(write_text, delimiter="\t"),
    "header.csv": partial(write_text, delimiter=",", top="x,y,z\n"),
    "counted.pts": write_pts,
    **{f"plain.{suffix}": write_text for suffix in ("asc", "neu", "pwn", "xyzi", "xyzn", "xyzrgb")},
    "plain.e57": write_e57,
    "plain.ptx": write_ptx,
    "counted.bin": write_counted_bin,
}
POLYGON_FORMS = {
    **{f"mesh_{name}": write for name, write in PLY_FORMS.items()},
    "plain.off": write_off,
    "glued.off": partial(write_off, first_line="OFF"),
    "plain.obj": write_obj,
}
MESH_FORMS = {
    **POLYGON_FORMS,
    "trimesh.ply": partial(write_with_trimesh, file_type="ply"),
    "binary.stl": partial(write_with_trimesh, file_type="stl"),
    "ascii.stl": partial(write_with_trimesh, file_type="stl_ascii"),
    "embedded.gltf": write_gltf,
    "plain.glb": partial(write_with_trimesh, file_type="glb"),
}


def write_example(folder, name):
    path = folder / name
    if name in POINT_FORMS:
        POINT_FORMS[name](path, random_points())
    else:
        MESH_FORMS[name](path, random_points(12), np.arange(12).reshape(4, 3).tolist())
    return path
