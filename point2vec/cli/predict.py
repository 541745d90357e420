"""Give objects a class or a number, label their parts, or classify a scan's points."""

import argparse
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from point2vec.cli import MODEL, READING, Parser, positive
from point2vec.cli.delivery import add_delivery_arguments, classify_delivery
from point2vec.cli.files import CloudFiles, Outputs, earlier_outputs, load_model, mirrored
from point2vec.cli.pictures import save_clouds
from point2vec.cli.pictures.panels import part_panel
from point2vec.cloud import Cloud, by_file_row
from point2vec.formats import LAS_SUFFIXES
from point2vec.model.model import UNKNOWN, Model, unknown_answer
from point2vec.model.up_axis import spread_out
from point2vec.scenes.codes import count_codes
from point2vec.scenes.model import SceneModel
from point2vec.utils.errors import require, warn
from point2vec.utils.files import each_file, has_mark, replacing, write_csv, write_json

LABELS_SUFFIX = ".labels.txt"
PARTS_SUFFIX = ".parts.ply"
_SCENE_FLAGS = "confidence", "keep", "reclassify", "vegetation_heights", "resume", "shard"
Records = list[dict[str, Any]]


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
    _check_options(model, options)
    if isinstance(model, SceneModel):
        classify_delivery(model, options)
        return
    records = _predict_objects(model, options)
    if options.json:
        write_json(options.json, records)


def _check_options(model: Model, options: argparse.Namespace) -> None:
    task = model.task
    config = "segment_scenes" if model.manifest.is_for_scenes else "finetune"
    require(
        task != "pretrain",
        f"{options.checkpoint}: is only pretrained, and has no classes. Fine-tune it first "
        f"(point2vec fit -c {config}), "
        "make a classifier with `point2vec probe -o`, or use `point2vec embed`.",
    )
    if options.category:
        require(task == "segment", "--category is for segmenters of parts.")
    for flag in _SCENE_FLAGS:
        if getattr(options, flag) not in (None, False):
            require(task == "segment_scenes", f"--{flag} is for models of scenes.")
    if options.top and task != "classify":
        warn("--top has no effect: it is for classifiers.")
    if options.batch_size and task == "segment":
        warn("--batch_size has no effect: a part segmenter takes one cloud at a time.")


def _predict_objects(model: Model, options: argparse.Namespace) -> Records:
    table, folder = _table_or_folder(options)
    is_earlier_report = earlier_outputs("predict", options.json, table)

    def is_output(path: Path) -> bool:
        return is_earlier_report(path) or _is_part_file(path, folder)

    files = CloudFiles.find(options.paths, options, is_output)
    inputs = [options.checkpoint, *files.paths]
    outputs = Outputs(inputs, "predict", options.overwrite)
    outputs.claim(options.json, table)

    if model.task != "segment":
        require(folder is None, f"{folder}: a classifier's output must be a .csv file, or --json.")
    if model.task == "classify":
        return _predict_classes(model, files, options, table)
    if model.task == "regress":
        return _predict_numbers(model, files, options, table)
    stems = {}
    if folder is not None:
        stems = mirrored(files.paths, options.paths, folder)
    for stem in dict.fromkeys(stems.values()):
        outputs.claim(*_part_files(stem))
    return _predict_parts(model, files, options, table, stems)


def _table_or_folder(options: argparse.Namespace) -> tuple[Path | None, Path | None]:
    """What -o names. The other of the two is None."""
    output = options.output
    if output is None:
        return None, None
    suffix = output.suffix.lower()
    require(
        suffix not in LAS_SUFFIXES,
        f"{options.checkpoint}: is a model of single objects, and cannot classify a scan's points. "
        "Train one with `point2vec fit -c segment_scenes`.",
    )
    if suffix == ".csv" and not output.is_dir():
        return output, None
    return None, output


def _part_files(stem: Path) -> tuple[Path, Path]:
    labels_path = Path(f"{stem}{LABELS_SUFFIX}")
    picture_path = Path(f"{stem}{PARTS_SUFFIX}")
    return labels_path, picture_path


def _is_part_file(path: Path, folder: Path | None) -> bool:
    """Whether an earlier run wrote it to the output folder, which may lie among the inputs."""
    if folder is None or not path.name.endswith((LABELS_SUFFIX, PARTS_SUFFIX)):
        return False
    is_in_folder = path.resolve().is_relative_to(folder.resolve())
    if not is_in_folder or not path.is_file():
        return False
    require(
        has_mark(path, "predict"),
        f"{path}: is named like an earlier output, but has changed or is not known as one. "
        "Move or delete such files, or choose an output folder outside the inputs.",
    )
    return True


class _Prediction(NamedTuple):
    path: Path
    probabilities: np.ndarray  # (classes,)
    nearest: str  # the likeliest class
    class_name: str  # that class, or the answer for an unknown cloud

    @property
    def is_unknown(self) -> bool:
        return self.class_name != self.nearest


def _predict_classes(
    model: Model, files: CloudFiles, options: argparse.Namespace, table: Path | None
) -> Records:
    predictions = _classify(model, files, options.batch_size or 32)
    class_names = model.class_names
    records = []
    for prediction in predictions:
        ranked = {}
        for index in np.argsort(-prediction.probabilities, kind="stable"):
            ranked[class_names[index]] = float(prediction.probabilities[index])
        if prediction.is_unknown:
            verdict = f"{UNKNOWN}, nearest to {prediction.nearest}"
        else:
            likeliest = []
            for name in islice(ranked, options.top or 3):
                likeliest.append(f"{name} {ranked[name]:.1%}")
            verdict = ", ".join(likeliest)
        print(f"{prediction.path}: {verdict}")
        if options.json:
            record = {
                "path": str(prediction.path),
                "class": prediction.class_name,
                "nearest": prediction.nearest,
                "probabilities": ranked,
            }
            records.append(record)
    if table is not None:
        write_csv(table, _class_rows(predictions, class_names))
    return records


def _answers(model: Model, files: CloudFiles, batch_size: int) -> tuple[list[Path], np.ndarray]:
    """The readable files, and their rows of `Model.answers`. The up axis is checked only once."""
    checked_paths = spread_out(files.paths)
    readable = each_file(checked_paths, files.reader(model), "Checking", {})
    answer = model.answerer(cloud for _, cloud in readable)
    return files.all_rows(model, answer, batch_size)


def _classify(model: Model, files: CloudFiles, batch_size: int) -> list[_Prediction]:
    paths, answers = _answers(model, files, batch_size)
    logits = torch.from_numpy(answers[:, :-1])
    probabilities = logits.softmax(1).numpy()
    unknown_flags = answers[:, -1]
    class_names = model.class_names
    unknown = unknown_answer(class_names)
    predictions = []
    for path, row, is_unknown in zip(paths, probabilities, unknown_flags, strict=True):
        nearest = class_names[row.argmax()]
        class_name = unknown if is_unknown else nearest
        predictions.append(_Prediction(path, row, nearest, class_name))
    return predictions


def _class_rows(predictions: list[_Prediction], class_names: list[str]) -> Iterator[list[object]]:
    columns = [f"p({name})" for name in class_names]
    yield ["path", "class", "probability", *columns, "nearest"]
    for prediction in predictions:
        path, probabilities, nearest, _ = prediction
        yield [str(path), prediction.class_name, probabilities.max(), *probabilities, nearest]


def _predict_numbers(
    model: Model, files: CloudFiles, options: argparse.Namespace, table: Path | None
) -> Records:
    paths, answers = _answers(model, files, options.batch_size or 32)
    (target,) = model.class_names
    records: Records = []
    for path, (estimate, is_unknown) in zip(paths, answers.tolist(), strict=True):
        value = None if is_unknown else estimate
        text = UNKNOWN if is_unknown else f"{estimate:.5g}"
        print(f"{path}: {target} {text}")
        records.append({"path": str(path), "target": target, "value": value, "estimate": estimate})
    unknown_count = np.count_nonzero(answers[:, -1])
    if unknown_count:
        warn(
            f"{unknown_count:,} of {len(paths):,} cloud(s) are {UNKNOWN}, and get no number: they "
            "are unlike the training clouds in shape or in size. Are they in the same unit?"
        )
    if table is not None:
        rows = [[record["path"], record["value"], record["estimate"]] for record in records]
        write_csv(table, [["path", target, "estimate"], *rows])
    return records


def _predict_parts(
    model: Model,
    files: CloudFiles,
    options: argparse.Namespace,
    table: Path | None,
    stems: dict[Path, Path],
) -> Records:
    records: Records = []

    def segment(path: Path, cloud: Cloud) -> np.ndarray:
        """The label of each row of the file, which is -1 where it has no finite point."""
        panel = part_panel(model, cloud, path.name, options.category)
        labels = np.asarray(panel.labels)
        counts = []
        for part, count in count_codes(labels).items():
            counts.append(f"part {part}: {count:,} points")
        print(f"{path}:", ", ".join(counts))
        labels = by_file_row(labels, cloud.finite, -1)
        if options.json:
            records.append({"path": str(path), "labels": labels.tolist()})
        if stems:
            labels_path, picture_path = _part_files(stems[path])
            with replacing(labels_path) as temp_path:
                np.savetxt(temp_path, labels, fmt="%d")
            save_clouds([panel], picture_path)
        return labels

    def table_rows() -> Iterator[list[object]]:
        """Each file is done as its rows are asked for, so that memory does not grow."""
        yield ["path", "row", "x", "y", "z", "predicted_part"]
        for path, cloud in files.read(model, "Segmenting"):
            labels = segment(path, cloud)
            points = by_file_row(cloud.points, cloud.finite, np.nan)
            for row, point in enumerate(points):
                yield [str(path), row, *point, labels[row]]

    if table is None:
        for path, cloud in files.read(model, "Segmenting"):
            segment(path, cloud)
    else:
        write_csv(table, table_rows())
    return records
