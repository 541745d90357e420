"""Classify files, or label each of their points with a part, using a fine-tuned model."""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from point2vec.atomic import replacing
from point2vec.commands.arguments import (
    Parser,
    check_output,
    list_files,
    load_model,
    positive,
    write_json,
)
from point2vec.commands.reading import by_file_row, compute_for_files, read_each
from point2vec.errors import require
from point2vec.inference.model import Model
from point2vec.inference.pictures import Panel, label_colours, save_clouds


def parser() -> Parser:
    parser = Parser("predict", __doc__)
    parser.add_model()
    parser.add_files()
    parser.add_batch_size()
    parser.add_json()
    parser.add_argument("--top", type=positive, default=3, help="classes to print (default: 3)")
    parser.add_argument("--category", help="for a segmenter of several categories: which one")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="for a segmenter: write labels and PLYs"
    )
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    model, files = load_model(options), list_files(options.paths)
    require(
        model.task != "pretrain",
        f"{options.checkpoint}: is only pretrained, and has no classes. Fine-tune it first "
        "(point2vec fit -c finetune), or use `point2vec embed`.",
    )
    if options.json:
        check_output(options.json, [options.json.suffix.lower()], [*files, options.checkpoint])
    write_json(
        options.json, (_classes if model.task == "classify" else _parts)(model, files, options)
    )


def _classes(model: Model, files: list[Path], options: argparse.Namespace) -> list[dict[str, Any]]:
    require(
        options.category is None and options.output is None,
        "--category and --output are for segmenters. A classifier's results go to --json.",
    )
    paths, logits = compute_for_files(
        model.logits, files, options.skip_bad_files, options.batch_size
    )
    results = []
    for path, row in zip(paths, torch.from_numpy(logits).softmax(1).tolist(), strict=True):
        ranked = sorted(zip(model.class_names, row, strict=True), key=lambda pair: -pair[1])
        print(f"{path}: " + ", ".join(f"{name} {p:.1%}" for name, p in ranked[: options.top]))
        results.append({"path": str(path), "class": ranked[0][0], "probabilities": dict(ranked)})
    return results


def _parts(model: Model, files: list[Path], options: argparse.Namespace) -> list[dict[str, Any]]:
    # Outputs mirror the inputs' folders and keep their suffixes, so that no two share a name.
    shared = os.path.commonpath([os.path.abspath(path.parent) for path in files])  # noqa: PTH100
    results = []
    for path, cloud in read_each(files, options.skip_bad_files, "Segmenting"):
        labels = model.segment(cloud.points, options.category)
        counts = zip(*np.unique(labels, return_counts=True), strict=True)
        print(f"{path}: " + ", ".join(f"part {part}: {count:,} points" for part, count in counts))
        by_row = by_file_row(labels, cloud, -1)
        if options.json:
            results.append({"path": str(path), "labels": by_row.tolist()})
        if options.output:
            stem = options.output / os.path.relpath(path, shared)
            with replacing(Path(f"{stem}.labels.txt")) as draft:
                np.savetxt(draft, by_row, fmt="%d")
            up_axis = model.manifest.preprocessing.up_axis
            panel = Panel(path.name, cloud.points, label_colours(labels), up_axis, labels=labels)
            with replacing(Path(f"{stem}.parts.ply")) as draft:
                save_clouds([panel], draft)
    return results
