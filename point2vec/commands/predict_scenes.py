"""What `predict` does with a model of scenes."""

import argparse
import os
from pathlib import Path

import numpy as np

from point2vec.commands.arguments import list_inputs, write_json
from point2vec.commands.outputs import Outputs
from point2vec.errors import require
from point2vec.inference import scene_files
from point2vec.inference.model import Model
from point2vec.training.allocator import keep_freed_memory


def predict_scenes(model: Model, options: argparse.Namespace) -> None:
    output = options.output
    require(output or not options.confidence, "--confidence needs an output to write it to: -o.")
    is_folder = output is not None and (output.is_dir() or not output.suffix)
    files = list_inputs(options, lambda path: is_folder and _is_below(path, output, options.paths))
    targets = {} if output is None else _targets(files.paths, output, is_folder)
    outputs = Outputs([options.checkpoint, *files.paths])
    outputs.claim_json(options.json)
    for source, target in targets.items():
        outputs.claim_unmarked(target, options.overwrite)
        scene_files.require_room_for_codes(model, source, target)

    keep_freed_memory()

    def classify(path: Path) -> dict[str, int]:
        result = scene_files.classify_scan(model, path, files.columns, options.batch_size)
        if targets:
            scene_files.write_scan(
                model, result, path, targets[path], files.columns, options.confidence
            )
        names = model.class_names
        return {name: int(np.count_nonzero(result.classes == i)) for i, name in enumerate(names)}

    records = []
    for path, counts in files.each(classify, "Classifying", despite_problems=True):
        listed = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        print(f"{path}: {listed}" + (f". Wrote {targets[path]}" if targets else ""), flush=True)
        records.append({"path": str(path), "points": counts})
    write_json(options.json, records)


def _targets(paths: list[Path], output: Path, is_folder: bool) -> dict[Path, Path]:
    if is_folder:
        return scene_files.output_files(paths, output)
    require(
        output.suffix.lower() in scene_files.OUTPUT_SUFFIXES,
        f"{output}: a scene is written as .laz, .las or .txt. "
        "For a folder of that name, make it first.",
    )
    require(len(paths) == 1, f"{output}: is one file, for {len(paths)} inputs. Name a folder.")
    return {paths[0]: output}


def _is_below(path: Path, folder: Path, given: list[Path]) -> bool:
    """Whether it lies in an output folder within the inputs, and so is an earlier output."""
    real = Path(os.path.realpath(folder))
    is_input = any(one.resolve().is_relative_to(real) for one in given)
    return not is_input and path.parent.resolve().is_relative_to(real)
