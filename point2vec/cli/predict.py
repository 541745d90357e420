"""Give objects a class or a number, label their parts, or classify a scan's points."""

import argparse
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from point2vec.cli import MODEL, READING, Parser, positive
from point2vec.cli.delivery import add_delivery_arguments, classify_delivery
from point2vec.cli.files import CloudFiles, Outputs, earlier_outputs, load_model, mirrored
from point2vec.cli.pictures import save_clouds
from point2vec.cli.pictures.panels import part_panel
from point2vec.cloud import Cloud, by_file_row
from point2vec.formats import LAS_SUFFIXES
from point2vec.model.model import UNKNOWN, Model
from point2vec.model.seen import spread_out
from point2vec.scenes.codes import count_codes
from point2vec.scenes.model import SceneModel
from point2vec.utils.errors import require, warn
from point2vec.utils.files import each_file, has_mark, replacing, write_csv, write_json

LABELS_SUFFIX, PARTS_SUFFIX = ".labels.txt", ".parts.ply"
Records = list[dict[str, Any]]
_PART_FILES = LABELS_SUFFIX, PARTS_SUFFIX
_FOR_SCENES = "confidence", "keep", "reclassify", "resume", "shard"


def predict_parser() -> Parser:
    parser = Parser("predict", __doc__)
    parser.add_shared(*MODEL, "--device", "paths", *READING, "--batch_size", "--json", "--category")
    parser.add_argument("--top", type=positive, help="classes to print (default: 3)")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a .csv; for a part segmenter also a folder for labels and PLYs; "
        "for scenes a .laz, .las or .txt, or a folder",
    )
    add_delivery_arguments(parser)
    parser.add_shared("--overwrite")
    return parser


def run_predict(arguments: list[str]) -> None:
    options = predict_parser().parse_args(arguments)
    model = load_model(options)
    require(
        model.task != "pretrain",
        f"{options.checkpoint}: is only pretrained, and has no classes. Fine-tune it first "
        f"(point2vec fit -c {'segment_scenes' if model.manifest.is_for_scenes else 'finetune'}), "
        "make a classifier with `point2vec probe -o`, or use `point2vec embed`.",
    )
    is_of_parts, is_of_scenes = model.task == "segment", model.task == "segment_scenes"
    require(is_of_parts or not options.category, "--category is for segmenters of parts.")
    for flag in _FOR_SCENES:
        require(is_of_scenes or not getattr(options, flag), f"--{flag} is for models of scenes.")
    if options.top and model.task != "classify":
        warn("--top has no effect: it is for classifiers.")
    if options.batch_size and is_of_parts:
        warn("--batch_size has no effect: a part segmenter takes one cloud at a time.")
    if isinstance(model, SceneModel):
        classify_delivery(model, options)
        return
    records = _objects(model, options)
    if options.json:
        write_json(options.json, records)


def _objects(model: Model, options: argparse.Namespace) -> Records:
    output = options.output
    require(
        output is None or output.suffix.lower() not in LAS_SUFFIXES,
        f"{options.checkpoint}: is a model of single objects, and cannot classify a scan's points. "
        "Train one with `point2vec fit -c segment_scenes`.",
    )
    is_table = output is not None and output.suffix.lower() == ".csv" and not output.is_dir()
    table, folder = (output, None) if is_table else (None, output)
    is_earlier = earlier_outputs("predict", options.json, table)
    files = CloudFiles.find(
        options.paths, options, lambda path: is_earlier(path) or _is_part_file(path, folder)
    )
    outputs = Outputs([options.checkpoint, *files.paths], "predict", options.overwrite)
    outputs.claim(options.json, table)

    if model.task != "segment":
        require(folder is None, f"{folder}: a classifier's output must be a .csv file, or --json.")
        return (_classes if model.task == "classify" else _numbers)(model, files, options, table)
    places = {} if folder is None else mirrored(files.paths, options.paths, folder)
    for place in dict.fromkeys(places.values()):
        outputs.claim(*(Path(f"{place}{suffix}") for suffix in _PART_FILES))
    return _parts(model, files, options, table, places)


def _is_part_file(path: Path, folder: Path | None) -> bool:
    """Whether an earlier run wrote it to the output folder, which may lie among the inputs."""
    is_named = path.name.endswith(_PART_FILES) and path.is_file()
    if not (folder and is_named and path.resolve().is_relative_to(folder.resolve())):
        return False
    require(
        has_mark(path, "predict"),
        f"{path}: is named like an earlier output, but has changed or is not known as one. "
        "Move or delete such files, or choose an output folder outside the inputs.",
    )
    return True


def _classes(
    model: Model, files: CloudFiles, options: argparse.Namespace, table: Path | None
) -> Records:
    some = spread_out(files.paths)  # once for all batches
    model.check_up_axis(cloud for _, cloud in each_file(some, files.reader(model), "Checking", {}))
    model.checks_up_axis = False
    paths, answers = files.all_rows(model, model.answers, options.batch_size or 32)
    shares, names = torch.from_numpy(answers[:, :-1]).softmax(1).numpy(), model.class_names
    nearest = [names[own.argmax()] for own in shares]
    classes = [UNKNOWN if odd else name for odd, name in zip(answers[:, -1], nearest, strict=True)]
    records = []
    for path, own, odd, found in zip(paths, shares, answers[:, -1], classes, strict=True):
        ranked = {names[index]: float(own[index]) for index in np.argsort(-own, kind="stable")}
        likeliest = ", ".join(f"{x} {p:.1%}" for x, p in islice(ranked.items(), options.top or 3))
        first = next(iter(ranked))
        print(f"{path}: " + (f"{UNKNOWN}, nearest to {first}" if odd else likeliest))
        if options.json:
            record = {"path": str(path), "class": found, "nearest": first, "probabilities": ranked}
            records.append(record)
    if table is not None:
        header = ["path", "class", "probability", *(f"p({name})" for name in names), "nearest"]
        columns = zip(paths, classes, shares, nearest, strict=True)
        rows = ([str(path), found, own.max(), *own, near] for path, found, own, near in columns)
        write_csv(table, chain([header], rows))
    return records


def _numbers(
    model: Model, files: CloudFiles, options: argparse.Namespace, table: Path | None
) -> Records:
    def predict(clouds: list[Cloud], size: int) -> np.ndarray:
        return np.asarray(model.predict(clouds, size))

    (name,), records = model.class_names, Records()
    for path, value in files.rows(model, predict, options.batch_size or 32):
        print(f"{path}: {name} {value:.5g}")
        records.append({"path": str(path), "target": name, "value": float(value)})
    if table is not None:
        write_csv(table, [["path", name], *([one["path"], one["value"]] for one in records)])
    return records


def _parts(
    model: Model,
    files: CloudFiles,
    options: argparse.Namespace,
    table: Path | None,
    places: dict[Path, Path],
) -> Records:
    records: Records = []

    def rows() -> Iterator[list[object]]:
        """Each file is done as its rows are asked for, so that memory does not grow."""
        for path, cloud in files.read(model, "Segmenting"):
            panel = part_panel(model, cloud, path.name, options.category)
            labels = np.asarray(panel.labels)
            by_row = by_file_row(labels, cloud.finite, -1)
            counts = count_codes(labels).items()
            print(f"{path}: " + ", ".join(f"part {p}: {n:,} points" for p, n in counts))
            if options.json:
                records.append({"path": str(path), "labels": by_row.tolist()})
            if places:
                with replacing(Path(f"{places[path]}{LABELS_SUFFIX}")) as draft:
                    np.savetxt(draft, by_row, fmt="%d")
                save_clouds([panel], Path(f"{places[path]}{PARTS_SUFFIX}"))
            if table is not None:
                for row, point in enumerate(by_file_row(cloud.points, cloud.finite, np.nan)):
                    yield [str(path), row, *point, by_row[row]]

    if table is None:
        list(rows())
    else:
        write_csv(table, chain([["path", "row", "x", "y", "z", "predicted_part"]], rows()))
    return records
