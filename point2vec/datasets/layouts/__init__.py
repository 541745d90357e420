"""Recognises what a data folder holds. Each layout is one module with a `find` function."""

from pathlib import Path

from point2vec.datasets.catalog import Catalog, Request
from point2vec.datasets.layouts import (
    folder,
    generated,
    modelnet_hdf5,
    modelnet_resampled,
    scanobjectnn,
    shapenet55,
    shapenetpart,
)
from point2vec.datasets.procedural.shape_set import NAME as PROCEDURAL
from point2vec.errors import UserError, require

BENCHMARKS = (shapenet55, shapenetpart, modelnet_hdf5, modelnet_resampled, scanobjectnn)


def recognise(data_dir: str, request: Request) -> Catalog:
    require(
        data_dir != PROCEDURAL,
        "The procedural shapes have no files and no classes. They are for pretraining only.",
    )
    catalog = generated.find(data_dir) or _find_on_disk(Path(data_dir).expanduser(), request)
    require(
        request.variant is None or catalog.variant is not None,
        f"data.variant is {request.variant!r}, but {data_dir} ({catalog.layout}) has no variants.",
    )
    for option in ("label_column", "columns", "labels"):
        require(
            getattr(request, option) is None or not catalog.is_benchmark,
            f"data.{option} is for your own folders, but {data_dir} is {catalog.layout}.",
        )
    return catalog


def exists(data_dir: str) -> bool:
    return generated.is_meant(data_dir) or Path(data_dir).expanduser().is_dir()


def _find_on_disk(root: Path, request: Request) -> Catalog:
    if not root.is_dir():
        raise UserError(_missing(root, "is not a folder" if root.exists() else "does not exist"))
    try:
        for layout in BENCHMARKS:
            if catalog := layout.find(root, request):
                return catalog
        if catalog := folder.find(root, request):
            return catalog
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be listed ({error.strerror}).") from error
    raise UserError(_missing(root, "holds no point cloud files"))


def _missing(root: Path, problem: str) -> str:
    meant = [layout for layout in BENCHMARKS if layout.FOLDER_HINT in root.name.lower()]
    expected = "\n".join(str(layout.__doc__).strip() for layout in meant or [folder])
    return (
        f"{root} {problem}. Point --data.data_dir at the data. Expected:\n\n{expected}\n\n"
        "To try point2vec without any data, run: point2vec fit -c demo"
    )
