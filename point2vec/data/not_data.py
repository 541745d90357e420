"""What lies in a data folder and is no point cloud: notes, models, and our own runs and results."""

import re
import zipfile
from pathlib import Path

from point2vec.formats import SUFFIXES, tensors
from point2vec.formats.decoding import open_text

_NOTE = re.compile(
    r"((read_?me|licen[cs]e).*|notes?|source|changelog|citation)\.txt", re.IGNORECASE
)
_SAMPLE = 4096  # characters from the top, by which words are told from points
_POINT_ROW = re.compile(r"\S{0,20}?([\s,;|\"]*[-+]?\.?\d[\d.eE+-]*+){3}")

_RUN_SETTINGS = ("config.yaml", "hparams.yaml")
_RUN_RESULTS = ("checkpoints", "metrics.csv", "results.json")
_RUN_NAME = re.compile(r"\d{8}-\d{6}-")
_CACHE_MARK = "point2vec-leases"
_INDEX_SUFFIX = ".paths.csv"  # beside the .npy of `embed`
_PARTS_ENDINGS = (".parts.ply", ".labels.txt")  # after the whole name of the cloud that has them
_OUTPUT_HEADER = re.compile(rb"path,(class,probability,|(.*,)?e0,e1,|.*,predicted_part)")
_MOST_OUTPUTS = 10  # of one suffix in one folder; more such files are data

# KITTI's names
_SWEEP_FOLDERS = ("velodyne", "velodyne_points", "sequences")
_DRIVE_FOLDERS = ("poses", "calib", "oxts", "voxels", "label_2")
_DRIVE_TABLE = re.compile(r"(poses|calib(ration|_\w+_to_\w+)?|times|timestamps(_start|_end)?)\.txt")

_PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_FOREIGN_SUFFIXES = (
    *(".3ds", ".3mf", ".dae", ".drc", ".fbx", ".fls", ".iges", ".igs", ".mat", ".parquet"),
    *(".pkl", ".rcp", ".rcs", ".step", ".stp", ".usd", ".usdz", ".vtk", ".vtp", ".zlas"),
)


def is_note_or_model(path: Path, suffix: str) -> bool:
    """The name is not enough: license_plate.txt may be a scan, and scan.pth a cloud."""
    if suffix in tensors.SUFFIXES:
        return tensors.is_model(path)
    return _NOTE.fullmatch(path.name) is not None and holds_words(path)


def holds_words(path: Path) -> bool:
    """Whether at least half of a text's first lines are no rows of points."""
    try:
        with open_text(path) as file:
            text = file.read(_SAMPLE)
    except OSError:
        return False  # reading it as a cloud reports the cause
    lines = text.strip().splitlines()
    point_rows = [line for line in lines if _POINT_ROW.match(line)]
    return 2 * len(point_rows) <= len(lines)


def is_our_folder(name: str, contents: list[str]) -> bool:
    """Whether it is a run's folder or the cache. A user's config.yaml alone makes no run."""
    if _CACHE_MARK in contents:
        return True
    if not any(result in contents for result in _RUN_RESULTS):
        return False
    has_settings = any(settings in contents for settings in _RUN_SETTINGS)
    return has_settings or _RUN_NAME.match(name) is not None


def our_outputs(folder: Path, names: list[str]) -> list[Path]:
    """The tables, embeddings and labels that `predict` and `embed` have written into a folder."""
    outputs = []
    for name in names:
        if name.endswith(_PARTS_ENDINGS):
            cloud_name, _, _ = name.rsplit(".", 2)
            if Path(cloud_name).suffix.lower() in SUFFIXES:
                outputs.append(name)
        elif name.endswith(_INDEX_SUFFIX):
            array = name.removesuffix(_INDEX_SUFFIX) + ".npy"
            if array in names:
                outputs += [name, array]
    for suffix in (".csv", ".npz"):
        candidates = [name for name in names if name.endswith(suffix)]
        is_main_format = len(candidates) > _MOST_OUTPUTS
        if not is_main_format:
            outputs += [name for name in candidates if _is_result(folder / name)]
    return [folder / name for name in outputs]


def _is_result(path: Path) -> bool:
    try:
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return {"paths.npy", "embeddings.npy"}.issubset(archive.namelist())
        with path.open("rb") as file:
            return _OUTPUT_HEADER.match(file.readline(_SAMPLE)) is not None
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False  # reading it as a cloud reports the cause


def files_of_a_drive(folder: Path, names: list[str]) -> list[Path]:
    """The poses, calibrations and times beside a vehicle's sweeps. Poses look like points."""
    matches = list(filter(_DRIVE_TABLE.fullmatch, names))
    if any(name in names for name in _SWEEP_FOLDERS):
        matches += [name for name in _DRIVE_FOLDERS if name in names]
    elif matches:
        text_files = [name for name in names if name.endswith(".txt")]
        has_folders = not all("." in name for name in names)
        if len(text_files) > len(matches) and not has_folders:  # so these are clouds among clouds
            return []
    return [folder / name for name in matches]


def is_unreadable_cloud(path: Path) -> bool:
    """Whether its name shows a shape or a scan that is compressed, or in a format that we lack."""
    suffix = path.suffix.lower()
    if suffix in _PACKED_SUFFIXES:
        inner_suffix = Path(path.stem).suffix.lower()
        return inner_suffix in SUFFIXES
    return suffix in _FOREIGN_SUFFIXES
