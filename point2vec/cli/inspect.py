"""Say what a folder, a file, a checkpoint or this machine holds, and what is wrong with it."""

import argparse
import math
import os
import platform
import warnings
from collections import Counter
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

from point2vec import __version__
from point2vec.cli import Parser, column
from point2vec.cli.files import CloudFiles
from point2vec.cloud import STANDARD, Cloud, is_blank
from point2vec.data.catalog import Catalog
from point2vec.data.config import DataConfig
from point2vec.data.corpus import describe_problems, recognise
from point2vec.data.downloads import how_to_get
from point2vec.data.episodes import holds_published_episodes, read_episode
from point2vec.data.packing import pack
from point2vec.data.preprocessing import MOST_POINTS, Preprocessing
from point2vec.data.strays import find_strays
from point2vec.evaluation.corruptions import Corruptions, holds_published_corruptions
from point2vec.formats import read_cloud, read_scan
from point2vec.formats.base import UNSTATED
from point2vec.model import loading
from point2vec.model.loading import is_a_models_name
from point2vec.model.model import build
from point2vec.ops import dispatch
from point2vec.scenes.codes import count_codes
from point2vec.scenes.extent import Sample, density_of, why_not_metres
from point2vec.utils.display import aligned, progress
from point2vec.utils.errors import Point2VecWarning, UserError, require
from point2vec.utils.files import cache_root, each_file, list_problems

_INSPECT = "Say what a folder, a file or a checkpoint holds, and what is wrong."
_SAMPLED_FILES = 25
_USUAL_VOXEL = 0.5
_PACKAGES = ("torch", "pytorch-lightning", "numpy", "numba", "triton", "pytorch3d")
_EXTRAS = {
    "las": ("laspy", "lazrs", "pyproj"),
    "e57": ("pye57",),
    "pcd": ("python-neo-lzf",),
    "html": ("plotly",),
    "hub": ("huggingface-hub",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
}


def inspect_parser() -> Parser:
    parser = Parser("inspect", _INSPECT)
    parser.add_argument("path", help="a data folder, a point cloud file or a checkpoint")
    parser.add_shared("--variant", "--labels", "--columns", "--encoder", "--unit")
    parser.add_argument("--label_column", type=column, help="as --data.label_column of `fit`")
    parser.add_argument(
        "--scenes",
        action="store_true",
        default=None,
        help="take the files as scenes, and count the points of each code",
    )
    return parser


def run_inspect(arguments: list[str]) -> None:
    options = inspect_parser().parse_args(arguments)
    path = Path(options.path)
    if options.scenes:
        _refuse_options(options, "scenes", "scenes", "label_column", "columns", "unit")
        _scenes(path, CloudFiles.find([path], options))
    elif holds_published_episodes(path):
        _refuse_options(options, "episodes")
        _episodes(path)
    elif holds_published_corruptions(path):
        _refuse_options(options, "ModelNet-C")
        _corruptions(path)
    elif DataConfig(options.path).exists:
        names = "variant", "label_column", "columns", "labels"
        _refuse_options(options, "a folder", *names)
        _folder(DataConfig(options.path, **{name: getattr(options, name) for name in names}))
    elif path.suffix.lower() in loading.SUFFIXES or is_a_models_name(options.path):
        _refuse_options(options, "a checkpoint", "encoder")
        _checkpoint(path, options.encoder)
    else:
        require(path.exists(), f"{path}: does not exist.{how_to_get(path)}")
        _refuse_options(options, "one file", "label_column", "columns")
        _file(read_cloud(path, options.label_column, columns=options.columns))


def check(path: Path) -> dict[str, int]:
    """Inspect a published data set or checkpoint, and return its counts."""
    if path.is_file():
        _checkpoint(path, None)
        return {}
    if holds_published_episodes(path):
        return _episodes(path)
    if holds_published_corruptions(path):
        return _corruptions(path)
    return _folder(DataConfig(str(path)))


def _refuse_options(options: argparse.Namespace, kind: str, *usable: str) -> None:
    for name, value in vars(options).items():
        require(value is None or name in ("path", *usable), f"--{name} does not apply to {kind}.")


def _episodes(root: Path) -> dict[str, int]:
    files, sizes = sorted(root.glob("*way_*shot/*.pkl")), set[int]()
    for file in progress(files, "Reading"):
        way = file.parent.name.partition("way")[0]
        require(way.isdecimal(), f"{file.parent}: is not named like 5way_10shot.")
        sizes.update(np.diff(read_episode(file, int(way), Preprocessing()).train.spans).ravel())
    folds = Counter(file.parent.name for file in files)
    print(f"{root}: episodes for `point2vec fewshot`")
    print(aligned([(name, f"{count} folds") for name, count in folds.items()]))
    print("every file can be used")
    return {"folds": len(files), "points a cloud": int(min(sizes))}


def _corruptions(root: Path) -> dict[str, int]:
    published, how = Corruptions(root, seed=0), Preprocessing()
    published.check(40, how)
    sizes = [len(clouds) for clouds in published.published_sets(how)]
    print(f"{root}: ModelNet-C, for --corruptions")
    print(f"{sum(sizes):,} clouds in {len(sizes)} files\nevery file can be used")
    return {"clouds": sum(sizes)}


def _folder(config: DataConfig) -> dict[str, int]:
    catalog = recognise(config)
    sets, parts, problems = pack(catalog, Preprocessing(drop_strays=not catalog.is_benchmark))
    sets.pop("unsplit", None)
    print(f"{config.data_dir}: {catalog.layout}")
    counts = [Counter(clouds.labels.tolist()) for clouds in sets.values()]
    rows = [
        (name, *(of_split[label] for of_split in counts))
        for label, name in enumerate(catalog.class_names)
    ]
    total = ("all" if rows else "unlabelled", *map(len, sets.values()))
    print(aligned([("class", *sets), *rows, total]))
    if sets:
        sizes = np.concatenate([np.diff(clouds.spans).ravel() for clouds in sets.values()])
        more = " or more" if sizes.max() == MOST_POINTS else ""
        print(f"points a cloud: {sizes.min():,} to {sizes.max():,}{more}", end=", ")
        print(f"median {np.median(sizes):,.0f}")
        if seen := {part for own in parts or () for part in own}:
            print(f"part labels: {', '.join(map(str, sorted(seen)))}")
    if not catalog.is_benchmark:
        _print_attributes(catalog, config)
    if problems:
        raise UserError(describe_problems(catalog, problems))
    print("every file can be used")
    return {name: len(clouds) for name, clouds in sets.items()}


def _scenes(root: Path, files: CloudFiles) -> None:
    def describe(path: Path) -> tuple[str, ...]:
        codes, filled, sample = Counter[int](), dict[str, None](), Sample()
        corners, unit = list[np.ndarray](), None
        for piece in read_scan(path, files.options):
            sample.add(piece.points, piece.points)
            corners, unit = [*corners, piece.points.min(0), piece.points.max(0)], piece.unit
            filled |= {name: None for name, of in piece.attributes.items() if not is_blank(of)}
            if piece.parts is not None:
                codes += count_codes(piece.parts)
        if not sample.count:
            return "0", *[""] * 5
        density = density_of(sample.values, sample.stride)
        is_odd = unit is None and why_not_metres(sample.values, density, _USUAL_VOXEL)
        return (
            f"{sample.count:,}",
            "not metres? See --unit" if is_odd else unit or UNSTATED.name,
            " x ".join(f"{side:.0f}" for side in np.ptp(corners, axis=0)),
            f"{density:,.0f}" if density >= 10 else f"{density:.2g}",
            " ".join(name for name in STANDARD if name in filled),
            ", ".join(f"{code}: {codes[code]:,}" for code in sorted(codes)),
        )

    header = "tile", "points", "unit", "metres", "a square metre", "channels", "points of each code"
    rows, problems = [[*header]], dict[Path, str]()
    for path, facts in each_file(files.paths, describe, "Reading", problems):
        rows.append([os.path.relpath(path, root if root.is_dir() else root.parent), *facts])
    print(aligned(rows))
    require(not problems, list_problems(problems.values(), root))


def _print_attributes(catalog: Catalog, config: DataConfig) -> None:
    """Those of a few evenly picked files. Packing has reported the bad ones."""
    paths = sorted(str(entry.path) for entries in catalog.splits.values() for entry in entries)
    some = paths[:: math.ceil(len(paths) / _SAMPLED_FILES)]
    read = partial(read_cloud, label_column=config.label_column, columns=config.columns)
    with warnings.catch_warnings(action="ignore", category=Point2VecWarning):
        of_each = [list(cloud.attributes) for _, cloud in each_file(some, read, "Reading", {})]
    counts = Counter(name for names in of_each for name in names)
    listed = [name if n == len(of_each) else f"{name} (in {n})" for name, n in counts.items()]
    if of_each:
        print(f"attributes of {len(of_each)} sampled files: {', '.join(listed) or 'none'}")


def _file(cloud: Cloud) -> None:
    low, high = cloud.points.min(0), cloud.points.max(0)
    facts = [("kind", cloud.kind), ("points", f"{len(cloud.points):,}")]
    if cloud.finite is not None:
        facts.append(("not finite", f"{(~cloud.finite).sum():,}"))
    for name, values in (("min", low), ("max", high), ("size", high - low)):
        facts.append((name, " ".join(f"{value:.10g}" for value in values)))
    if cloud.parts is not None:
        facts.append(("part labels", ", ".join(map(str, np.unique(cloud.parts)))))
    if strays := len(find_strays(cloud.points)):
        facts.append(("stray points", f"{strays:,}"))
    facts.append(("attributes", ", ".join(cloud.attributes) or "none"))
    facts += [(f"  {name}", _described(values)) for name, values in cloud.attributes.items()]
    print(aligned(facts))


def _described(values: np.ndarray) -> str:
    """Such as `3 x float32, 0 to 1`."""
    kind = "".join(f"{size} x " for size in values.shape[1:]) + values.dtype.name
    if values.dtype.kind not in "biuf":
        return kind
    known = values[np.isfinite(values)]
    if not known.size:
        return f"{kind}, none finite"
    low, high = float(known.min()), float(known.max())
    digits = 6 if values.dtype == np.float32 else 12
    span = f"all {low:g}" if low == high else f"{low:.{digits}g} to {high:.{digits}g}"
    return f"{kind}, {span}"


def _checkpoint(path: Path, encoder: str | None) -> None:
    file = loading.read_model_file(path, encoder)
    model, manifest = build(file), file.manifest
    facts: list[tuple[str, object]] = [("kind", file.origin), ("task", manifest.task)]
    if file.run is not None:
        facts.append(("step", f"{file.step} of {file.run.get('total_steps')}"))
    facts.append(("parameters", f"{sum(weight.numel() for weight in model.parameters()):,}"))
    how = manifest.preprocessing
    facts += (asdict(how) | {"channels": ", ".join(how.channel_names) or "none"}).items()
    for group, settings in (("encoder", manifest.encoder), ("head", manifest.head)):
        if settings is not None:
            facts += [(f"{group}.{name}", value) for name, value in asdict(settings).items()]
    if manifest.class_names:
        facts.append(("classes", ", ".join(manifest.class_names)))
    if manifest.task == "segment_scenes":
        facts.append(("codes", ", ".join(str(list(own)) for own in manifest.parts or ())))
    print(aligned(facts))


def doctor_parser() -> Parser:
    return Parser("doctor", "Show versions and devices, and check and time each kernel back end.")


def run_doctor(arguments: list[str]) -> None:
    doctor_parser().parse_args(arguments)
    facts = [("point2vec", __version__), ("python", platform.python_version())]
    facts += [(name, _version(name)) for name in _PACKAGES]
    for extra, packages in _EXTRAS.items():
        facts.append((f"extra {extra}", ", ".join(f"{name} {_version(name)}" for name in packages)))
    print(aligned([*facts, ("data cache", str(cache_root()))]))

    capability = torch.backends.cpu.get_cpu_capability()
    devices = {"cpu": f"{capability}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        devices[f"cuda:{index}"] = torch.cuda.get_device_name(index)
    for device, description in devices.items():
        where = torch.device(device)
        default = dispatch.choose_backend_name(None, where)
        rows = [
            (f"  {name}{' (default)' * (name == default)}", *dispatch.examine(name, where))
            for name in dispatch.BACKENDS
        ]
        print(f"\n{device}: {description}\n{aligned(rows)}")
    print(f"\nTimes are for grouping {dispatch.CLOUDS} clouds of {dispatch.POINTS:,} points.")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
