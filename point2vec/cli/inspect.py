"""Say what a folder, a file or a checkpoint holds, and what is wrong."""

import argparse
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from point2vec.cli import Parser, column
from point2vec.cli.files import CloudFiles
from point2vec.cloud import STANDARD, Cloud, is_blank
from point2vec.data.catalog import Catalog
from point2vec.data.config import DataConfig
from point2vec.data.copies import counted_once, warn_of_repeats
from point2vec.data.corpus import describe_problems, recognise
from point2vec.data.downloads import how_to_get
from point2vec.data.episodes import holds_published_episodes, read_episode
from point2vec.data.fingerprints import first_connected
from point2vec.data.listing import cloud_files
from point2vec.data.packing import CloudSet, pack
from point2vec.data.preprocessing import MOST_POINTS, Preprocessing
from point2vec.data.sketches import matching_pairs, sketch
from point2vec.data.split_folders import splits_of
from point2vec.data.strays import find_strays
from point2vec.evaluation.corruptions import Corruptions, holds_published_corruptions
from point2vec.formats import ReadOptions, read_cloud, read_scan, read_with, with_label_file
from point2vec.formats.base import UNSTATED
from point2vec.model import loading
from point2vec.model.loading import is_a_models_name
from point2vec.model.model import build
from point2vec.nn.features import layers_text
from point2vec.scenes.codes import count_codes
from point2vec.scenes.extent import Sample, density_of, why_not_metres
from point2vec.utils.display import aligned, progress
from point2vec.utils.errors import Point2VecWarning, UserError, require
from point2vec.utils.files import each_file, list_problems
from point2vec.utils.runs import LAST_CHECKPOINT, checkpoints_in, chosen_checkpoint

_SAMPLED_FILES = 25
_DEFAULT_VOXEL = 0.5
_TILE_COLUMNS = "points", "unit", "metres", "a square metre", "channels", "points of each code"


def inspect_parser() -> Parser:
    parser = Parser("inspect", __doc__)
    parser.add_argument(
        "path",
        help="a data folder, a point cloud file, a checkpoint, a run's folder, or a folder of runs",
    )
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
    elif _holds_runs(path):
        _refuse_options(options, "a run's checkpoint", "encoder")
        _checkpoint(chosen_checkpoint(path), options.encoder)
    elif holds_published_episodes(path):
        _refuse_options(options, "episodes")
        _episodes(path)
    elif holds_published_corruptions(path):
        _refuse_options(options, "ModelNet-C")
        _corruptions(path)
    elif DataConfig(options.path).exists:
        _refuse_options(options, "a folder", "variant", "label_column", "columns", "labels")
        config = DataConfig(
            options.path,
            variant=options.variant,
            label_column=options.label_column,
            columns=options.columns,
            labels=options.labels,
        )
        _folder(config)
    elif loading.is_a_models_file(path) or is_a_models_name(options.path):
        _refuse_options(options, "a checkpoint", "encoder")
        _checkpoint(path, options.encoder)
    else:
        require(path.exists(), f"{path}: does not exist.{how_to_get(path)}")
        _refuse_options(options, "one file", "label_column", "columns")
        reading = ReadOptions(options.columns, options.label_column)
        _file(read_with(path, with_label_file(path, reading)))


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


def _holds_runs(path: Path) -> bool:
    """Whether it is a run's folder or a folder of runs, and not data that has a run in it."""
    path = path.expanduser()
    if not path.is_dir() or not checkpoints_in(path):
        return False
    if _is_a_run(path):
        return True
    for folder in path.iterdir():
        if folder.is_dir() and not _is_a_run(folder) and cloud_files(folder):
            return False
    return True


def _is_a_run(folder: Path) -> bool:
    """A run that only evaluates has a config, and no checkpoint."""
    return (folder / LAST_CHECKPOINT).is_file() or (folder / "config.yaml").is_file()


def _refuse_options(options: argparse.Namespace, kind: str, *usable: str) -> None:
    """Refuse every option that was given, apart from the `usable` ones."""
    for name, value in vars(options).items():
        if name != "path" and name not in usable:
            require(value is None, f"--{name} does not apply to {kind}.")


def _episodes(root: Path) -> dict[str, int]:
    files = sorted(root.glob("*way_*shot/*.pkl"))
    sizes: set[int] = set()
    for file in progress(files, "Reading"):
        way, _, _ = file.parent.name.partition("way")
        require(way.isdecimal(), f"{file.parent}: is not named like 5way_10shot.")
        episode = read_episode(file, int(way), Preprocessing())
        sizes.update(_sizes(episode.train))
    folds = Counter(file.parent.name for file in files)
    rows = [(name, f"{count} folds") for name, count in folds.items()]
    print(f"{root}: episodes for `point2vec fewshot`")
    print(aligned(rows))
    print("every file can be used")
    return {"folds": len(files), "points a cloud": int(min(sizes))}


def _sizes(clouds: CloudSet) -> np.ndarray:
    """The number of points of each cloud."""
    return np.diff(clouds.spans).ravel()


def _corruptions(root: Path) -> dict[str, int]:
    published = Corruptions(root, seed=0)
    preprocessing = Preprocessing()
    published.check(40, preprocessing)
    counts = [len(clouds) for clouds in published.published_sets(preprocessing)]
    total = sum(counts)
    print(f"{root}: ModelNet-C, for --corruptions")
    print(f"{total:,} clouds in {len(counts)} files")
    print("every file can be used")
    return {"clouds": total}


def _folder(config: DataConfig) -> dict[str, int]:
    catalog = recognise(config)
    preprocessing = Preprocessing(drop_strays=not catalog.is_benchmark)
    splits, parts, problems = pack(catalog, preprocessing)
    splits = counted_once(catalog, splits)
    splits.pop("unsplit", None)
    print(f"{config.data_dir}: {catalog.layout}")
    _print_classes(splits, catalog.class_names)
    if splits:
        _print_sizes(splits)
        if not catalog.is_unsplit:
            _print_trained_copies(splits)
        part_labels = set(chain.from_iterable(parts or ()))
        if part_labels:
            print(f"part labels: {_listed(sorted(part_labels))}")
    if not catalog.is_benchmark:
        _print_attributes(catalog, config)
    if problems:
        raise UserError(describe_problems(catalog, problems))
    print("every file can be used")
    return {name: len(clouds) for name, clouds in splits.items()}


def _print_classes(splits: dict[str, CloudSet], class_names: Sequence[str]) -> None:
    """The number of clouds of each class in each split."""
    counters = []
    totals = []
    for clouds in splits.values():
        labels = clouds.labels.tolist()
        counters.append(Counter(labels))
        totals.append(len(clouds))
    rows: list[list[object]] = [["class", *splits]]
    for label, name in enumerate(class_names):
        counts = [counter[label] for counter in counters]
        rows.append([name, *counts])
    title = "all" if class_names else "unlabelled"
    rows.append([title, *totals])
    print(aligned(rows))


def _print_trained_copies(splits: dict[str, CloudSet]) -> None:
    for name, clouds in splits.items():
        if name == "train" or "train" not in splits:
            continue
        copies = np.flatnonzero(clouds.are_among(splits["train"].fingerprints))
        if len(copies):
            example, _ = clouds.source(copies[0])
            print(f"copies of training clouds in {name}: {len(copies):,} not scored, as {example}")


def _print_sizes(splits: dict[str, CloudSet]) -> None:
    sizes = np.concatenate([_sizes(clouds) for clouds in splits.values()])
    smallest = sizes.min()
    largest = sizes.max()
    median = np.median(sizes)
    extent = f"{smallest:,} to {largest:,}"
    if largest == MOST_POINTS:  # larger clouds are thinned to this
        extent += " or more"
    print(f"points a cloud: {extent}, median {median:,.0f}")


def _print_attributes(catalog: Catalog, config: DataConfig) -> None:
    """Those of a few evenly picked files. Packing has reported the bad ones."""
    entries = chain.from_iterable(catalog.splits.values())
    paths = sorted(str(entry.path) for entry in entries)
    step = math.ceil(len(paths) / _SAMPLED_FILES)
    read = partial(read_cloud, label_column=config.label_column, columns=config.columns)
    file_count = 0
    counts: Counter[str] = Counter()
    with warnings.catch_warnings(action="ignore", category=Point2VecWarning):
        for _, cloud in each_file(paths[::step], read, "Reading", {}):
            file_count += 1
            counts.update(list(cloud.attributes))
    if not file_count:
        return
    names = []
    for name, count in counts.items():
        if count < file_count:
            name += f" (in {count})"
        names.append(name)
    print(f"attributes of {file_count} sampled files: {_listed(names)}")


def _scenes(root: Path, files: CloudFiles) -> None:
    folder = root if root.is_dir() else root.parent
    describe = partial(_describe_tile, files.options)
    rows = [["tile", *_TILE_COLUMNS]]
    problems: dict[Path, str] = {}
    tiles = {}
    for path, tile in each_file(files.paths, describe, "Reading", problems):
        tiles[Path(os.path.relpath(path, folder))] = tile
    repeats = _repeated_tiles(tiles)
    warn_of_repeats(list(repeats.items()))
    for path, tile in tiles.items():
        if path not in repeats:
            rows.append([str(path), *tile.facts])
    print(aligned(rows))
    require(not problems, list_problems(problems.values(), root))


class _TileSummary(NamedTuple):
    facts: list[str]  # a cell for each of `_TILE_COLUMNS`
    sketch: np.ndarray | None = None  # of a sample of its points, if it has any


def _repeated_tiles(tiles: dict[Path, _TileSummary]) -> dict[Path, Path]:
    """Each tile that has the points and the codes of an earlier one in its split, with that one."""
    sketches = {path: tile.sketch for path, tile in tiles.items() if tile.sketch is not None}
    if not sketches:
        return {}
    pairs = matching_pairs(np.stack(list(sketches.values())))
    originals = first_connected(pairs, len(sketches))
    firsts: dict[tuple[object, ...], Path] = {}
    repeats = {}
    splits = splits_of(list(sketches))
    for path, original, split in zip(sketches, originals, splits, strict=True):
        code_counts = tiles[path].facts[-1]
        first = firsts.setdefault((original, code_counts, split), path)
        if first != path:
            repeats[path] = first
    return repeats


def _describe_tile(options: ReadOptions, path: Path) -> _TileSummary:
    sample = Sample()
    corners = []
    unit = None
    filled = set()
    codes: Counter[int] = Counter()
    for piece in read_scan(path, options):
        points = piece.points
        sample.add(points, points)
        corners += [points.min(0), points.max(0)]
        unit = piece.unit
        for name, values in piece.attributes.items():
            if not is_blank(values):
                filled.add(name)
        if piece.parts is not None:
            codes += count_codes(piece.parts)
    if not sample.count:
        return _TileSummary(["0", "", "", "", "", ""])

    density = density_of(sample.values, sample.stride)
    if unit is None and why_not_metres(sample.values, density, _DEFAULT_VOXEL):
        unit = "not metres? See --unit"
    sides = [f"{side:.0f}" for side in np.ptp(corners, axis=0)]
    density_text = f"{density:.2g}"
    if density >= 10:
        density_text = f"{density:,.0f}"
    channels = [name for name in STANDARD if name in filled]
    code_counts = []
    for code, count in sorted(codes.items()):
        code_counts.append(f"{code}: {count:,}")
    facts = [
        f"{sample.count:,}",
        unit or UNSTATED.name,
        " x ".join(sides),
        density_text,
        " ".join(channels),
        ", ".join(code_counts),
    ]
    return _TileSummary(facts, sketch(sample.values))


def _file(cloud: Cloud) -> None:
    facts = {"kind": cloud.kind, "points": f"{len(cloud.points):,}"}
    if cloud.finite is not None:
        not_finite = (~cloud.finite).sum()
        facts["not finite"] = f"{not_finite:,}"
    low = cloud.points.min(0)
    high = cloud.points.max(0)
    facts["min"] = _coordinates(low)
    facts["max"] = _coordinates(high)
    facts["size"] = _coordinates(high - low)
    if cloud.parts is not None:
        facts["part labels"] = _listed(np.unique(cloud.parts))
    strays = len(find_strays(cloud.points))
    if strays:
        facts["stray points"] = f"{strays:,}"
    facts["attributes"] = _listed(cloud.attributes)
    for name, values in cloud.attributes.items():
        facts[f"  {name}"] = _describe_attribute(values)
    print(aligned(list(facts.items())))


def _coordinates(point: np.ndarray) -> str:
    return " ".join(f"{value:.10g}" for value in point)


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "none"


def _describe_attribute(values: np.ndarray) -> str:
    """Such as `3 x float32, 0 to 1`."""
    kind = ""
    for size in values.shape[1:]:
        kind += f"{size} x "
    kind += values.dtype.name
    if values.dtype.kind not in "biuf":
        return kind
    finite = values[np.isfinite(values)]
    if not finite.size:
        return f"{kind}, none finite"
    low = float(finite.min())
    high = float(finite.max())
    if low == high:
        return f"{kind}, all {low:g}"
    digits = 6 if values.dtype == np.float32 else 12
    return f"{kind}, {low:.{digits}g} to {high:.{digits}g}"


def _checkpoint(path: Path, encoder: str | None) -> None:
    file = loading.read_model_file(path, encoder)
    model = build(file)
    manifest = file.manifest
    facts: dict[str, object] = {"kind": file.origin, "task": manifest.task}
    if file.run is not None:
        total_steps = file.run.get("total_steps")
        facts["step"] = f"{file.step} of {total_steps}"
    parameters = sum(weight.numel() for weight in model.parameters())
    facts["parameters"] = f"{parameters:,}"
    facts |= asdict(manifest.preprocessing)
    facts["channels"] = _listed(manifest.preprocessing.channel_names)
    for name, value in asdict(manifest.encoder).items():
        facts[f"encoder.{name}"] = value
    if manifest.head is not None:
        for name, value in asdict(manifest.head).items():
            facts[f"head.{name}"] = value
    if manifest.layers is not None:
        facts["layers"] = layers_text(manifest.layers, model.encoder)
    if manifest.class_names:
        facts["classes"] = _listed(manifest.class_names)
    if manifest.task == "segment_scenes":
        class_codes = manifest.parts or ()
        facts["codes"] = _listed(map(list, class_codes))
    print(aligned(list(facts.items())))
