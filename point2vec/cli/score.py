"""Compare two classified scans, or two folders of them, whoever made them."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from point2vec.cli import Parser, column
from point2vec.cli.files import CloudFiles, Outputs
from point2vec.cli.score_points import Pairs, Selection, backgrounds
from point2vec.cloud import Cloud
from point2vec.data.config import EXAMPLE_CLASSES, codes_of
from point2vec.evaluation import metrics
from point2vec.formats import LAS_SUFFIXES, SUFFIXES, ReadOptions, read_scan
from point2vec.formats.las import Blocks
from point2vec.scenes.codes import NOISE, count_pairs, is_noise
from point2vec.utils.display import aligned, as_percentages
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import each_file, list_problems, write_json

Classes = dict[str, tuple[int, ...]]  # each class's codes
_STEP = 0.001  # to which a format other than LAS may have rounded the coordinates
_MOST_CODES = 256


def score_parser() -> Parser:
    parser = Parser("score", __doc__)
    parser.add_argument("result", type=Path, help="a classified file, or a folder")
    parser.add_argument("reference", type=Path, help="the same points, with their true classes")
    parser.add_argument(
        "--classes",
        type=_classes,
        help="each class's codes, as --data.classes of `fit` (default: a class for each code)",
    )
    parser.add_argument(
        "--label_column", type=column, help="the reference's field, if not the classification"
    )
    parser.add_argument(
        "--fully_labelled",
        action="store_true",
        help="take 0 and 1 for labels even in a reference that seems labelled in places only",
    )
    parser.add_shared("--columns", "--json", "--overwrite")
    return parser


def _classes(text: str) -> Classes:
    try:
        classes = yaml.safe_load(text)
        names = map(str, classes)
        return dict(zip(names, codes_of(classes), strict=True))
    except (yaml.YAMLError, TypeError, AttributeError, UserError) as error:
        _, _, example = EXAMPLE_CLASSES.partition(" ")
        message = f"needs two or more, each code once, as {example}"
        raise argparse.ArgumentTypeError(message) from error


def run_score(arguments: list[str]) -> None:
    options = score_parser().parse_args(arguments)
    references = _match(options)
    results = list(references)
    inputs = [*results, *references.values()]
    Outputs(inputs, "score", options.overwrite).claim(options.json)

    def compare(result: Path) -> Pairs:
        return _compare(result, references[result], options)

    problems: dict[Path, str] = {}
    pairs_by_result = dict(each_file(results, compare, "Scoring", problems))
    require(not problems, list_problems(problems.values()))
    selection = _select(pairs_by_result, references, options)
    for note in selection.notes():
        print(note)
    report = _report(selection.scored, options.classes)
    report["left_out"] = selection.left_out
    _print_report(report, len(results))
    if options.json:
        for scores in report["classes"].values():
            for name, value in scores.items():
                if math.isnan(value):  # which JSON lacks
                    scores[name] = None
        write_json(options.json, report)


def _select(
    pairs_by_result: dict[Path, Pairs], references: dict[Path, Path], options: argparse.Namespace
) -> Selection:
    background_codes = {}
    if not options.fully_labelled:
        pairs_by_reference = {}
        for result, pairs in pairs_by_result.items():
            pairs_by_reference[references[result]] = pairs
        reading = ReadOptions(options.columns, options.label_column)
        background_codes = backgrounds(pairs_by_reference, reading)
    classes = options.classes or {}
    selection = Selection(set(chain.from_iterable(classes.values())))
    for result, pairs in pairs_by_result.items():
        background = background_codes.get(references[result])
        selection.add(result, pairs, background)
    return selection


def _print_report(report: dict[str, Any], file_count: int) -> None:
    miou = 100 * report["miou"]
    accuracy = 100 * report["accuracy"]
    print(
        f"On {report['points']:,} points in {file_count:,} file(s): "
        f"mIoU {miou:.1f}, accuracy {accuracy:.1f}"
    )
    _print_table("class", report["classes"])
    print()
    _print_table("true, found as", report["confusion"])


def _print_table(title: str, values_by_class: dict[str, dict[str, float]]) -> None:
    columns, *_ = values_by_class.values()
    rows: list[list[Any]] = [[title, *columns]]
    for name, values in values_by_class.items():
        rows.append([name, *values.values()])
    print(aligned(as_percentages(rows)))


def _match(options: argparse.Namespace) -> dict[Path, Path]:
    """Each result's reference."""
    result = options.result
    reference = options.reference
    result_paths = CloudFiles.find([result], options).paths
    reference_paths = CloudFiles.find([reference], options).paths
    require(not result.samefile(reference), f"{result}: is both the result and the reference.")
    if not result.is_dir() and not reference.is_dir():
        return {result: reference}

    result_paths = _outside(result_paths, reference, result)
    results = _by_name(result_paths, result)
    reference_paths = _outside(reference_paths, result, reference)
    reference_paths = CloudFiles(reference_paths).without_predictions([reference]).paths
    references = _by_name(reference_paths, reference)
    unmatched = []
    for name in results.keys() - references.keys():
        unmatched.append(f"{results[name]}: has no reference")
    if result.is_dir():  # or a score could be raised by leaving the hard tiles out
        for name in references.keys() - results.keys():
            unmatched.append(f"{references[name]}: has no result")
    listed = list_problems(sorted(unmatched))
    require(not unmatched, f"{listed}\nFiles are matched by their names.")
    return {path: references[name] for name, path in results.items()}


def _outside(paths: list[Path], other: Path, root: Path) -> list[Path]:
    """The files of `root`, without those of `other` if that lies within it."""
    inner = other.resolve()
    if not inner.is_relative_to(root.resolve()):
        return paths
    return [path for path in paths if not path.resolve().is_relative_to(inner)]


def _by_name(paths: list[Path], root: Path) -> dict[str, Path]:
    """Files of the same name are told apart by their folders."""
    stems = [_stem(path) for path in paths]
    counts = Counter(stems)
    named: dict[str, Path] = {}
    for path, stem in zip(paths, stems, strict=True):
        folder = ""
        if counts[stem] > 1:
            folder = path.parent.relative_to(root).as_posix()
        name = f"{folder}/{stem}"
        if name in named:
            raise UserError(f"{path}: cannot be told from {named[name]} by its name.")
        named[name] = path
    return named


def _stem(path: Path) -> str:
    """The name without any suffix of a format, so that a.laz matches a.las and a.ply.laz."""
    while path.suffix.lower() in (*SUFFIXES, ".copc"):
        path = path.with_suffix("")
    return path.name


def _compare(result: Path, reference: Path, options: argparse.Namespace) -> Pairs:
    """Both files are read in pieces, which need not be of the same lengths."""
    result_pieces = _labelled(result, ReadOptions(options.columns))
    reference_pieces = _labelled(reference, ReadOptions(options.columns, options.label_column))
    result_piece = next(result_pieces, None)
    reference_piece = next(reference_pieces, None)
    tolerance = max(_coordinate_step(result), _coordinate_step(reference))
    lowest_code = 0 if options.classes else 1  # code 0 is of no class, unless a class lists it
    pairs = Pairs()
    compared = 0
    while result_piece is not None and reference_piece is not None:
        count = min(len(result_piece.points), len(reference_piece.points))
        predicted = result_piece.take(slice(count))
        true = reference_piece.take(slice(count))
        offsets = np.abs(predicted.points - true.points)
        differs = (offsets > tolerance).any(1)
        if differs.any():
            number = compared + differs.argmax() + 1
            raise UserError(
                f"{result}: its point {number:,} is not that of {reference}. "
                "Both must have the same points, in the same order and unit."
            )
        pairs += _count_scored(true, predicted, lowest_code)
        compared += count
        result_piece = _rest(result_piece, count, result_pieces)
        reference_piece = _rest(reference_piece, count, reference_pieces)
    require(reference_piece is None, f"{result}: has fewer points than {reference}.")
    require(result_piece is None, f"{result}: has more points than {reference}.")
    return pairs


def _count_scored(true: Cloud, predicted: Cloud, lowest_code: int) -> Pairs:
    true_codes = np.asarray(true.parts)
    predicted_codes = np.asarray(predicted.parts)
    is_usable = true.attributes.get("withheld", 0) != 1
    is_scored = (true_codes >= lowest_code) & is_usable
    return count_pairs(true_codes[is_scored], predicted_codes[is_scored])


def _rest(piece: Cloud, used: int, pieces: Iterator[Cloud]) -> Cloud | None:
    """What is left of the piece, or else the next piece."""
    if len(piece.points) > used:
        return piece.take(slice(used, None))
    return next(pieces, None)


def _labelled(path: Path, options: ReadOptions) -> Iterator[Cloud]:
    for piece in read_scan(path, options, in_metres=False):
        require(piece.parts is not None, f"{path}: has no classification. See --label_column.")
        yield piece


def _coordinate_step(path: Path) -> float:
    if path.suffix.lower() not in LAS_SUFFIXES:
        return _STEP
    with path.open("rb") as file:
        header = Blocks(file, path).header
        return float(header.scales.max())


def _report(pairs: Pairs, classes: Classes | None) -> dict[str, Any]:
    """Only the reference's points of a class count. Any other answer for one of them is wrong."""
    if classes is None:
        classes = _class_for_each_code(pairs)
    counts = _confusion(pairs, classes)
    require(counts.any(), "No point is left that has a class in the reference. Code 0 is none.")
    scores = metrics.class_scores(counts)
    columns = list(classes)
    if counts[:, -1].any():
        columns.append("no class")
    scores_by_class = {}
    averaged_ious = []
    confusion = {}
    for label, name in enumerate(classes):
        row = counts[label]
        class_scores: dict[str, float] = {"points": int(row.sum())}
        for metric, values in scores.items():
            class_scores[metric] = float(values[label])
        scores_by_class[name] = class_scores
        if row.any() or not is_noise(name):  # few references mark their noise
            averaged_ious.append(class_scores["iou"])
        confusion[name] = dict(zip(columns, row.tolist(), strict=False))
    total = counts.sum()
    return {
        "points": int(total),
        "miou": metrics.mean_of_known(np.array(averaged_ious)),
        "accuracy": float(np.trace(counts) / total),
        "classes": scores_by_class,
        "confusion": confusion,
    }


def _class_for_each_code(pairs: Pairs) -> Classes:
    all_codes = set(chain.from_iterable(pairs))
    codes = sorted(code for code in all_codes if code > 0 and code not in NOISE)
    count = len(codes)
    require(count <= _MOST_CODES, f"There are {count:,} codes. Give --classes.")
    return {str(code): (code,) for code in codes}


def _confusion(pairs: Pairs, classes: Classes) -> np.ndarray:
    """Rows are the true classes. A last column counts the points that got a code of no class."""
    labels: dict[int, int] = {}
    for label, codes in enumerate(classes.values()):
        labels |= dict.fromkeys(codes, label)
    size = len(classes) + 1
    counts = np.zeros((size, size), np.int64)
    for (true, predicted), count in pairs.items():
        if true in labels:
            row = labels[true]
            predicted_label = labels.get(predicted, -1)
            counts[row, predicted_label] += count
    return counts
