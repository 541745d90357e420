"""Recognises what a data folder holds. Each layout is one module with a `find` function."""

from dataclasses import replace
from pathlib import Path

from point2vec.datasets.catalog import Catalog, NoSuchVariant, Request
from point2vec.datasets.downloads import how_to_get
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


def is_benchmark(data_dir: str) -> bool:
    return _find_benchmark(Path(data_dir).expanduser(), Request()) is not None


def _find_on_disk(root: Path, request: Request) -> Catalog:
    if not root.is_dir():
        raise UserError(_missing(root, "is not a folder" if root.exists() else "does not exist"))
    try:
        if catalog := _find_benchmark(root, request) or folder.find(root, request):
            return catalog
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be listed ({error.strerror}).") from error
    raise UserError(_missing(root, "holds no point cloud files"))


def _find_benchmark(root: Path, request: Request) -> Catalog | None:
    for layout in BENCHMARKS:
        try:
            if catalog := layout.find(root, request):
                return replace(catalog, how_to_get=how_to_get(root, layout.DOWNLOAD))
        except NoSuchVariant:
            raise
        except UserError as error:
            raise UserError(f"{error}{how_to_get(root, layout.DOWNLOAD)}") from error
    return None


def _missing(root: Path, problem: str) -> str:
    advice = how_to_get(root) or (
        f" Point --data.data_dir at the data. Expected:\n\n{str(folder.__doc__).strip()}\n"
    )
    return f"{root} {problem}.{advice}\nTo try point2vec without any data: point2vec fit -c demo"
