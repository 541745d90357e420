"""Compare two classified scans, or two folders of them, whoever made them."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from point2vec.cli import Parser, column
from point2vec.cli.files import CloudFiles, Outputs
from point2vec.cloud import Cloud
from point2vec.data.config import EXAMPLE_CLASSES, codes_of
from point2vec.evaluation import metrics
from point2vec.formats import LAS_SUFFIXES, SUFFIXES, ReadOptions, read_scan
from point2vec.formats.las import Blocks
from point2vec.scenes.codes import count_pairs
from point2vec.utils.display import aligned, as_percentages
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import each_file, list_problems, write_json

Pairs = Counter[tuple[int, int]]  # how many points have this true code and this one in the result
_STEP = 0.001  # to which a format other than LAS may have rounded the coordinates
_MOST_CODES = 256


def score_parser() -> Parser:
    parser = Parser("score", __doc__)
    add = parser.add_argument
    add("result", type=Path, help="a classified file, or a folder")
    add("reference", type=Path, help="the same points, with their true classes")
    add(
        "--classes",
        type=_classes,
        help="each class's codes, as --data.classes of `fit` (default: a class for each code)",
    )
    add("--label_column", type=column, help="the reference's field, if not the classification")
    parser.add_shared("--columns", "--json", "--overwrite")
    return parser


def _classes(text: str) -> dict[str, tuple[int, ...]]:
    try:
        classes = yaml.safe_load(text)
        return dict(zip(map(str, classes), codes_of(classes), strict=True))
    except (yaml.YAMLError, TypeError, AttributeError, UserError) as error:
        message = f"needs two or more, each code once, as {EXAMPLE_CLASSES.partition(' ')[2]}"
        raise argparse.ArgumentTypeError(message) from error


def run_score(arguments: list[str]) -> None:
    options = score_parser().parse_args(arguments)
    references = _match(options)
    Outputs([*references, *references.values()], "score", options.overwrite).claim(options.json)
    pairs, problems = Pairs(), dict[Path, str]()

    def compare(result: Path) -> Pairs:
        return _compare(result, references[result], options)

    for _, counts in each_file([*references], compare, "Scoring", problems):
        pairs += counts
    require(not problems, list_problems(problems.values()))
    report = _report(pairs, options.classes)

    names, scores = [*report["classes"]], [*report["classes"].values()]
    print(
        f"On {report['points']:,} points in {len(references):,} file(s): "
        f"mIoU {100 * report['miou']:.1f}, accuracy {100 * report['accuracy']:.1f}"
    )
    rows = [(name, *of.values()) for name, of in zip(names, scores, strict=True)]
    print(aligned(as_percentages([("class", *scores[0]), *rows])), end="\n\n")
    rows = [(name, *of.values()) for name, of in report["confusion"].items()]
    print(aligned(as_percentages([("true, found as", *report["confusion"][names[0]]), *rows])))
    if options.json:
        for of in scores:  # JSON has no NaN
            of.update({name: None for name, value in of.items() if value != value})
        write_json(options.json, report)


def _match(options: argparse.Namespace) -> dict[Path, Path]:
    """Each result's reference."""
    result, reference = options.result, options.reference
    results, references = (CloudFiles.find([one], options) for one in (result, reference))
    require(not result.samefile(reference), f"{result}: is both the result and the reference.")
    if not result.is_dir() and not reference.is_dir():
        return {result: reference}
    ours = _by_name(_outside(results.paths, reference, result), result)
    theirs = _outside(references.paths, result, reference)
    theirs = CloudFiles(theirs).without_predictions([reference]).paths
    found = _by_name(theirs, reference)
    lone = [f"{ours[name]}: has no reference" for name in ours.keys() - found.keys()]
    if result.is_dir():  # or a score could be raised by leaving the hard tiles out
        lone += [f"{found[name]}: has no result" for name in found.keys() - ours.keys()]
    require(not lone, f"{list_problems(sorted(lone))}\nFiles are matched by their names.")
    return {path: found[name] for name, path in ours.items()}


def _outside(paths: list[Path], other: Path, own: Path) -> list[Path]:
    """One of the two may lie within the other."""
    inner = other.resolve()
    if not inner.is_relative_to(own.resolve()):
        return paths
    return [path for path in paths if not path.resolve().is_relative_to(inner)]


def _by_name(paths: list[Path], root: Path) -> dict[str, Path]:
    """Without suffixes, so that a.laz is a.las and a.ply.laz. Twins are told by their folders."""

    def stem(path: Path) -> str:
        while path.suffix.lower() in (*SUFFIXES, ".copc"):
            path = path.with_suffix("")
        return path.name

    counts, named = Counter(map(stem, paths)), dict[str, Path]()
    for path in paths:
        folder = "" if counts[stem(path)] == 1 else path.parent.relative_to(root).as_posix()
        name = f"{folder}/{stem(path)}"
        require(name not in named, f"{path}: cannot be told from {named.get(name)} by its name.")
        named[name] = path
    return named


def _compare(result: Path, reference: Path, options: argparse.Namespace) -> Pairs:
    pairs, done = Pairs(), 0
    lowest = 0 if options.classes else 1  # code 0 is of no class, unless one lists it
    sides = (
        _labelled(result, ReadOptions(options.columns)),
        _labelled(reference, ReadOptions(options.columns, options.label_column)),
    )
    ours, theirs = (next(side, None) for side in sides)
    tolerance = max(_step_of(result), _step_of(reference))
    while ours is not None and theirs is not None:
        count = min(len(ours.points), len(theirs.points))
        found, true = ours.take(slice(count)), theirs.take(slice(count))
        true_codes, found_codes = np.asarray(true.parts), np.asarray(found.parts)
        if (differs := (np.abs(found.points - true.points) > tolerance).any(1)).any():
            raise UserError(
                f"{result}: its point {done + differs.argmax() + 1:,} is not that of {reference}. "
                "Both must have the same points, in the same order and unit."
            )
        is_scored = (true_codes >= lowest) & (true.attributes.get("withheld", 0) != 1)
        pairs += count_pairs(true_codes[is_scored], found_codes[is_scored])
        done += count
        ours, theirs = (
            piece.take(slice(count, None)) if len(piece.points) > count else next(side, None)
            for piece, side in zip((ours, theirs), sides, strict=True)
        )
    which = "fewer" if ours is None else "more"
    require(ours is None and theirs is None, f"{result}: has {which} points than {reference}.")
    return pairs


def _labelled(path: Path, options: ReadOptions) -> Iterator[Cloud]:
    for piece in read_scan(path, options, in_metres=False):
        require(piece.parts is not None, f"{path}: has no classification. See --label_column.")
        yield piece


def _step_of(path: Path) -> float:
    if path.suffix.lower() not in LAS_SUFFIXES:
        return _STEP
    with path.open("rb") as file:
        return float(Blocks(file, path).header.scales.max())


def _report(pairs: Pairs, classes: dict[str, tuple[int, ...]] | None) -> dict[str, Any]:
    """Only the reference's points of a class count. Any other answer for one of them is wrong."""
    if classes is None:
        codes = sorted({code for pair in pairs for code in pair if code > 0})
        require(len(codes) <= _MOST_CODES, f"There are {len(codes):,} codes. Give --classes.")
        classes = {str(code): (code,) for code in codes}
    label_of = {code: label for label, own in enumerate(classes.values()) for code in own}
    counts = np.zeros((len(classes) + 1,) * 2, np.int64)
    for (true, found), count in pairs.items():
        if true in label_of:
            counts[label_of[true], label_of.get(found, -1)] += count
    require(counts.any(), "No point of the reference has a class. Code 0 means that it has none.")
    scores = {name: of[:-1] for name, of in metrics.class_scores(counts).items()}
    columns = [*classes, "no class"] if counts[:, -1].any() else [*classes]
    return {
        "points": int(counts.sum()),
        "miou": metrics.mean_of_known(scores["iou"]),
        "accuracy": float(np.trace(counts) / counts.sum()),
        "classes": {
            name: {"points": int(counts[label].sum())}
            | {kind: float(of[label]) for kind, of in scores.items()}
            for label, name in enumerate(classes)
        },
        "confusion": {
            name: dict(zip(columns, row.tolist(), strict=False))
            for name, row in zip(classes, counts, strict=False)
        },
    }
