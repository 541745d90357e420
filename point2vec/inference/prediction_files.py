"""Predictions for many files, and the files that they are written to."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from point2vec.atomic import replacing
from point2vec.cloud import Cloud
from point2vec.evaluation.tables import write_csv
from point2vec.inference.cloud_files import CloudFiles, by_file_row
from point2vec.inference.model import Model
from point2vec.inference.pictures import Panel, label_colours, save_clouds

LABELS_SUFFIX, PARTS_SUFFIX = ".labels.txt", ".parts.ply"
_CLASSES_HEADER = ["path", "class", "probability"]
_PARTS_HEADER = ["path", "row", "x", "y", "z", "predicted_part"]


class Classified(NamedTuple):
    path: Path
    class_names: list[str]
    probabilities: np.ndarray  # (classes,)

    def ranked(self, top: int | None = None) -> dict[str, float]:
        """The likeliest class first."""
        order = np.argsort(-self.probabilities, kind="stable")[:top]
        return {self.class_names[index]: float(self.probabilities[index]) for index in order}

    def record(self) -> dict[str, Any]:
        ranked = self.ranked()
        return {"path": str(self.path), "class": next(iter(ranked)), "probabilities": ranked}


class Segmented(NamedTuple):
    path: Path
    cloud: Cloud
    labels: np.ndarray  # (N,), for the cloud's points

    def by_row(self) -> np.ndarray:
        return by_file_row(self.labels, self.cloud, -1)

    def record(self) -> dict[str, Any]:
        return {"path": str(self.path), "labels": self.by_row().tolist()}


def classify_files(model: Model, files: CloudFiles, batch_size: int) -> list[Classified]:
    paths, logits = files.for_model(model).compute_all(model.logits, batch_size)
    names, rows = model.class_names, torch.from_numpy(logits).softmax(1).numpy()
    return [Classified(path, names, row) for path, row in zip(paths, rows, strict=True)]


def segment_files(model: Model, files: CloudFiles, category: str | None) -> Iterator[Segmented]:
    for path, cloud in files.for_model(model).read("Segmenting"):
        yield Segmented(path, cloud, model.segment(cloud, category))


def write_class_table(results: Iterable[Classified], names: list[str], target: Path) -> None:
    def rows() -> Iterator[list[object]]:
        yield [*_CLASSES_HEADER, *(f"p({name})" for name in names)]
        for path, _, probabilities in results:
            best = probabilities.argmax()
            yield [str(path), names[best], probabilities[best], *probabilities]

    write_csv(target, rows())


def write_part_table(results: Iterable[Segmented], target: Path) -> None:
    def rows() -> Iterator[Iterable[object]]:
        yield _PARTS_HEADER
        for result in results:
            name, points = str(result.path), by_file_row(result.cloud.points, result.cloud, np.nan)
            for row, (point, label) in enumerate(zip(points, result.by_row(), strict=True)):
                yield [name, row, *point, label]

    write_csv(target, rows())


def mirrored(paths: list[Path], folder: Path) -> dict[Path, Path]:
    """Each file's place in `folder`, with as many of its own folders as tell it from the others."""
    shared = os.path.commonpath([os.path.abspath(path.parent) for path in paths])  # noqa: PTH100
    return {path: folder / os.path.relpath(path, shared) for path in paths}


def part_files(paths: list[Path], folder: Path) -> dict[Path, tuple[Path, Path]]:
    """Each input's labels and PLY. They mirror its folder and keep its suffix, so none clash."""
    return {
        path: (Path(f"{stem}{LABELS_SUFFIX}"), Path(f"{stem}{PARTS_SUFFIX}"))
        for path, stem in mirrored(paths, folder).items()
    }


def write_part_files(result: Segmented, up_axis: str, text: Path, ply: Path) -> None:
    with replacing(text) as draft:
        np.savetxt(draft, result.by_row(), fmt="%d")
    colours = label_colours(result.labels)
    panel = Panel(result.path.name, result.cloud.points, colours, up_axis, labels=result.labels)
    with replacing(ply) as draft:
        save_clouds([panel], draft)


def holds_predictions(path: Path) -> bool:
    """Whether this module wrote the file. A cloud can have any of its suffixes too."""
    with path.open("rb") as file:
        start = file.read(400)
    if path.name.endswith(LABELS_SUFFIX):
        return bool(re.match(rb"-?\d+\r?\n(-?\d+\r?\n|\Z)", start))
    if path.name.endswith(PARTS_SUFFIX):
        return b"property uchar blue\nproperty int label\nend_header" in start
    headers = [*_CLASSES_HEADER, "p("], _PARTS_HEADER
    return start.replace(b'"', b"").startswith(tuple(",".join(one).encode() for one in headers))
