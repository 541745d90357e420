"""With a fine-tuned model, classify objects, label their parts, or classify a scan's points."""

import argparse
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.commands.arguments import Parser, list_inputs, load_model, positive, write_json
from point2vec.commands.outputs import Outputs, earlier_outputs, holds_results
from point2vec.commands.predict_scenes import predict_scenes
from point2vec.errors import require, warn
from point2vec.formats import LAS_SUFFIXES
from point2vec.inference import prediction_files as predictions
from point2vec.inference.cloud_files import CloudFiles
from point2vec.inference.model import Model
from point2vec.inference.prediction_files import holds_predictions

Records = list[dict[str, Any]]
_MEANT_FOR = {
    "category": ("segment", "segmenters of parts"),
    "confidence": ("segment_scenes", "models of scenes"),
    "overwrite": ("segment_scenes", "models of scenes"),
}


def parser() -> Parser:
    parser = Parser("predict", __doc__)
    parser.add_model()
    parser.add_files()
    parser.add_batch_size(None, "; of a scene, 4 crops on a CPU")
    parser.add_json()
    parser.add_argument("--top", type=positive, help="classes to print (default: 3)")
    parser.add_argument("--category", help="for a segmenter of several categories: which one")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a .csv; for a part segmenter also a folder for labels and PLYs; "
        "for scenes a .laz, .las or .txt, or a folder",
    )
    parser.add_argument(
        "--confidence", action="store_true", help="for scenes: also write the class's probability"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="for scenes: replace outputs that exist, but never an input",
    )
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    model = load_model(options)
    require(
        model.task != "pretrain",
        f"{options.checkpoint}: is only pretrained, and has no classes. Fine-tune it first "
        f"(point2vec fit -c {'segment_scenes' if model.manifest.is_for_scenes else 'finetune'}), "
        "make a classifier with `point2vec probe -o`, or use `point2vec embed`.",
    )
    for flag, (task, kind) in _MEANT_FOR.items():
        require(not getattr(options, flag) or model.task == task, f"--{flag} is for {kind}.")
    if options.top and model.task != "classify":
        warn("--top has no effect: it is for classifiers.")
    if options.batch_size and model.task == "segment":
        warn("--batch_size has no effect: a part segmenter takes one cloud at a time.")
    if model.task == "segment_scenes":
        predict_scenes(model, options)
    else:
        _objects(model, options)


def _objects(model: Model, options: argparse.Namespace) -> None:
    output = options.output
    require(
        output is None or output.suffix.lower() not in LAS_SUFFIXES,
        f"{options.checkpoint}: is a model of single objects, and cannot classify a scan's points. "
        "Train one with `point2vec fit -c segment_scenes`.",
    )
    is_table = output is not None and output.suffix.lower() == ".csv" and not output.is_dir()
    table, folder = (output, None) if is_table else (None, output)
    is_earlier = earlier_outputs([(options.json, holds_results), (table, holds_predictions)])
    files = list_inputs(options, lambda path: is_earlier(path) or _is_part_file(path, folder))
    outputs = Outputs([options.checkpoint, *files.paths])
    outputs.claim_json(options.json)
    if table is not None:
        outputs.claim(table, holds_predictions)

    if model.task == "classify":
        require(folder is None, f"{folder}: a classifier's output must be a .csv file, or --json.")
        records = _classes(model, files, options, table)
    else:
        part_files = {} if folder is None else predictions.part_files(files.paths, folder)
        for path in dict.fromkeys(chain(*part_files.values())):
            outputs.claim(path, holds_predictions)
        records = _parts(model, files, options, table, part_files)
    write_json(options.json, records)


def _is_part_file(path: Path, folder: Path | None) -> bool:
    """Whether an earlier run wrote it to the output folder, which may lie among the inputs."""
    return (
        folder is not None
        and path.name.endswith((predictions.LABELS_SUFFIX, predictions.PARTS_SUFFIX))
        and path.is_file()
        and path.resolve().is_relative_to(folder.resolve())
        and holds_predictions(path)
    )


def _classes(
    model: Model, files: CloudFiles, options: argparse.Namespace, table: Path | None
) -> Records:
    results = predictions.classify_files(model, files, options.batch_size or 32)
    for result in results:
        likeliest = result.ranked(options.top or 3).items()
        print(f"{result.path}: " + ", ".join(f"{name} {share:.1%}" for name, share in likeliest))
    if table is not None:
        predictions.write_class_table(results, model.class_names, table)
    return [result.record() for result in results] if options.json else []


def _parts(
    model: Model,
    files: CloudFiles,
    options: argparse.Namespace,
    table: Path | None,
    part_files: dict[Path, tuple[Path, Path]],
) -> Records:
    records: Records = []

    def reported() -> Iterator[predictions.Segmented]:
        for result in predictions.segment_files(model, files, options.category):
            counts = zip(*np.unique(result.labels, return_counts=True), strict=True)
            print(f"{result.path}: " + ", ".join(f"part {p}: {n:,} points" for p, n in counts))
            if options.json:
                records.append(result.record())
            yield result

    if table is not None:
        predictions.write_part_table(reported(), table)
    else:
        up_axis = model.manifest.preprocessing.up_axis
        for result in reported():
            if part_files:
                predictions.write_part_files(result, up_axis, *part_files[result.path])
    return records
