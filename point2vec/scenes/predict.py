"""From a scan to a class, or a feature, for each of its points."""

import struct
import tempfile
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from point2vec.cloud import Cloud, by_file_row
from point2vec.data.preprocessing import Preprocessing, with_channels
from point2vec.formats import LAS_SUFFIXES, ReadOptions, read_cloud
from point2vec.formats.las_writing import room_for_codes, write_as_las, write_classified
from point2vec.nn.encoder import Encoder, interpolate
from point2vec.nn.fast.layers import in_pieces
from point2vec.scenes.crops import Crop, Spot, cover, crop_cloud, crop_heights, cut, reach
from point2vec.scenes.head import SceneHead, centred
from point2vec.scenes.tile import (
    MOST_CELLS,
    VOXELS_A_CELL,
    Tile,
    build_tile,
    cell_of,
    cells_of_keys,
    key_of,
)
from point2vec.utils.display import progress
from point2vec.utils.errors import Point2VecWarning, UserError, require
from point2vec.utils.files import replacing

OUTPUT_SUFFIXES = (*LAS_SUFFIXES, ".txt")
_ROWS_AT_ONCE = 1_000_000
Runs = Iterator[tuple[slice, np.ndarray]]  # of a tile's points in its own order, with their values
_OBJECT_CELLS = 4  # the most that a shape in the unit sphere can touch
_OBJECT_POINTS = 100
_THREADS_ON_A_GPU = 2  # each holds a batch in the GPU's memory; one cuts while the other computes
OVERLAP = 2.5
T = TypeVar("T")
R = TypeVar("R")
Compute = Callable[[Tile, list[Crop]], Iterable[np.ndarray]]  # (Q, C) for each crop's asked points


@dataclass(frozen=True)
class SceneRunner:
    encoder: Encoder
    head: SceneHead | None
    how: Preprocessing
    crops_at_once: int | None = None  # by default what suits the device

    def __post_init__(self) -> None:
        require(
            not self.encoder.training, "The model is in training mode: call model.eval() first."
        )

    def classify_file(
        self,
        source: Path,
        options: ReadOptions,
        codes: Sequence[int],
        target: Path | None,
        with_confidence: bool,
    ) -> np.ndarray:
        """Read, cut, run, blend and write. It returns how many points each class has."""
        with temporary_tile(source, self.how, options) as tile:
            classes, confidence = self.classes(tile)
            finite = tile.finite()
        if target is not None:
            found = np.array(codes, np.uint8 if is_las(target) else np.int32)[classes]
            _write(source, options, target, found, confidence if with_confidence else None, finite)
        return np.array([np.count_nonzero(classes == label) for label in range(len(codes))])

    def embed_file(self, source: Path, options: ReadOptions) -> np.ndarray:
        """A row for each of the file's, with NaN where it has no point."""
        with temporary_tile(source, self.how, options) as tile:
            return by_file_row(self.features_in_file_order(tile), tile.finite(), np.nan)

    def classes(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        """Each point's likeliest class and its probability, in the file's order."""
        assert self.head is not None
        classes = np.empty(tile.point_count, np.min_scalar_type(len(self.head.shift)))
        confidence = np.empty(tile.point_count, np.float32)
        for points, scores in self.probabilities(tile):
            rows = tile.array("rows")[points].copy()  # a view would keep the file mapped
            classes[rows], confidence[rows] = scores.argmax(1), scores.max(1)
        return classes, confidence

    def probabilities(self, tile: Tile) -> Runs:
        assert self.head is not None
        shift = self.head.shift
        return self._blend(
            tile, lambda tile, crops: ((x + shift).softmax(1) for x in self.logits(tile, crops))
        )

    def logits(self, tile: Tile, crops: list[Crop]) -> Iterator[Tensor]:
        """Those of each crop's asked points."""
        assert self.head is not None
        heights = torch.stack([crop_heights(tile, crop) for crop in crops]).to(self._device)
        described = self.head.describe(self.encoder, self._shown(tile, crops), heights)
        for index, crop in enumerate(crops):
            anchors = torch.from_numpy(crop.anchors + index * len(crop.shown)).to(self._device)
            asked = self._inputs(tile, crop, crop.asked)
            yield in_pieces(partial(self.head.classify, described), asked, anchors)

    def features(self, tile: Tile) -> Runs:
        """Those of the three nearest patches, as for an object's points."""

        def compute(tile: Tile, crops: list[Crop]) -> Iterator[Tensor]:
            points = centred(self._shown(tile, crops))
            patches = self.encoder.group(points)
            spread = interpolate(patches.centres, self.encoder(patches).final, points[..., :3])
            return (own[crop.anchors] for own, crop in zip(spread, crops, strict=True))

        return self._blend(tile, compute)

    def features_in_file_order(self, tile: Tile) -> np.ndarray:
        features = np.empty((tile.point_count, self.encoder.width), np.float32)
        for points, run in self.features(tile):
            features[tile.array("rows")[points]] = run
        return features

    @property
    def _device(self) -> torch.device:
        return next(self.encoder.parameters()).device

    def _blend(self, tile: Tile, compute: Callable[[Tile, list[Crop]], Iterable[Tensor]]) -> Runs:
        on_gpu = self._device.type == "cuda"

        def in_worker(tile: Tile, crops: list[Crop]) -> list[np.ndarray]:
            with torch.no_grad(), torch.cuda.device(self._device) if on_gpu else nullcontext():
                return [values.float().cpu().numpy() for values in compute(tile, crops)]

        crops_at_once = self.crops_at_once or (32 if on_gpu else 4)
        most_threads = _THREADS_ON_A_GPU if on_gpu else None
        runs = blend(tile, self.how.num_points, in_worker, crops_at_once, most_threads)
        tile.readers.add(runs)
        return runs

    def _shown(self, tile: Tile, crops: list[Crop]) -> Tensor:
        return torch.stack([self._inputs(tile, crop, crop.shown) for crop in crops])

    def _inputs(self, tile: Tile, crop: Crop, rows: np.ndarray) -> Tensor:
        cloud = crop_cloud(tile, rows, origin=tile.array("points")[crop.shown[0]])
        attributes = {name: torch.from_numpy(values) for name, values in cloud.attributes.items()}
        points = torch.from_numpy(cloud.points).to(self._device)
        return with_channels(points, attributes, self.how.channels)


@contextmanager
def temporary_tile(scan: Path | Cloud, how: Preprocessing, options: ReadOptions) -> Iterator[Tile]:
    name = "cloud" if isinstance(scan, Cloud) else str(scan)
    with tempfile.TemporaryDirectory(prefix="point2vec-") as folder:
        try:
            tile = build_tile(scan, how, options, Path(folder))
        except OSError as error:
            raise UserError(
                f"{name}: cannot be sorted in {folder} ({error.strerror or error}). Set TMPDIR to "
                "a folder with about 100 free bytes for each point."
            ) from error
        require(
            not _is_an_object(tile),
            f"{name}: is under {2 * VOXELS_A_CELL * tile.voxel_size:g} m wide, and this is a model "
            "of scenes. If it is a single object, use a model of objects. If not, its unit must be "
            "the metre.",
        )
        # Windows and NFS cannot delete a folder while one of its files is mapped.
        try:
            yield tile
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold views of the files
            raise
        finally:
            tile.close()


def _is_an_object(tile: Tile) -> bool:
    """A scan's edge tile may be as small, but it has few points or lies out on a map."""
    if tile.point_count < _OBJECT_POINTS or len(keys := tile.array("cell_keys")) > _OBJECT_CELLS:
        return False
    return bool(abs(cells_of_keys(keys)).max() <= _OBJECT_CELLS)


def blend(
    tile: Tile, count: int, compute: Compute, crops_at_once: int, most_threads: int | None = None
) -> Generator[tuple[slice, np.ndarray], None, None]:
    """Cut overlapping crops, and average their results (n, C) without seams.

    A crop's weight falls to nothing at its rim. Crops run from south to north, which is also the
    order of the tile's points, so only a band of the tile has sums in memory.
    """

    def work(spots: list[Spot]) -> list[tuple[Crop, np.ndarray]]:
        crops = [cut(tile, spot.centre, count, spot.covering) for spot in spots]
        return list(zip(crops, compute(tile, crops), strict=True))

    spots = cover(tile, count, OVERLAP)
    groups = [spots[first : first + crops_at_once] for first in range(0, len(spots), crops_at_once)]
    start, sums = 0, np.zeros((0, 1), np.float32)  # the last column sums the weights
    for results in _in_threads(work, progress(groups, tile.name), most_threads):
        for crop, values in results:
            if (end := crop.asked.max() + 1) > start + len(sums):
                done = _first_point_in_reach(tile, crop.centre, count)
                finished, rest = np.split(sums, [done - start])
                yield from _averages(start, finished)
                length = min(2 * (end - done), tile.point_count - done)
                start, sums = done, np.zeros((length, values.shape[1] + 1), np.float32)
                sums[: len(rest)] = rest
            sums[crop.asked - start] += np.c_[values * crop.weights[:, None], crop.weights]
    yield from _averages(start, sums)


def _averages(start: int, sums: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    if len(sums):
        yield slice(start, start + len(sums)), sums[:, :-1] / sums[:, -1:]


def _first_point_in_reach(tile: Tile, centre: np.ndarray, count: int) -> int:
    """No crop at or north of `centre` holds an earlier point."""
    row = cell_of(centre - reach(tile, count), tile.voxel_size)[1] - 3
    cell = tile.array("cell_keys").searchsorted(key_of(-MOST_CELLS, row))
    return int(tile.array("voxel_starts")[tile.array("cell_starts")[cell]])


def _in_threads(work: Callable[[T], R], items: Iterable[T], most: int | None) -> Iterator[R]:
    """Each core takes whole items. That is faster than all of them sharing each operation."""
    cores = torch.get_num_threads()
    threads = min(cores, most or cores)
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)  # which is also the number that new threads start with


# Writing


def is_las(path: Path) -> bool:
    return path.suffix.lower() in LAS_SUFFIXES


def require_room_for_codes(codes: Mapping[str, int], source: Path, target: Path) -> None:
    if not is_las(target):
        return
    point_format, largest_code = room_for_codes(source)
    for name, code in codes.items():
        remedy = "convert it to LAS 1.4, or " if point_format < 6 else ""
        require(
            code <= largest_code,
            f"{source}: the class {name} is written as {code}, but LAS point format "
            f"{point_format} holds codes up to {largest_code}. To keep that code, "
            f"{remedy}write a .txt file.",
        )


def _write(
    source: Path,
    options: ReadOptions,
    target: Path,
    codes: np.ndarray,
    confidence: np.ndarray | None,
    finite: np.ndarray | None,
) -> None:
    if is_las(target) and not is_las(source):
        with warnings.catch_warnings(action="ignore", category=Point2VecWarning):  # said already
            cloud = read_cloud(source, columns=options.columns)
    with replacing(target) as draft:
        try:
            if not is_las(target):
                _write_text(draft, codes, confidence, finite)
            elif is_las(source):
                write_classified(source, draft, codes, confidence)
            else:
                write_as_las(cloud, draft, codes, confidence)
        except UserError as error:
            raise UserError(f"{source}: {error}") from error
        except struct.error as error:
            raise UserError(f"{source}: its records are damaged. Export it again.") from error


def _write_text(
    target: Path, codes: np.ndarray, confidence: np.ndarray | None, finite: np.ndarray | None
) -> None:
    """A line for each row of the file, with -1 where it has no point."""
    columns = [by_file_row(codes, finite, -1)]
    if confidence is not None:
        columns.append(by_file_row(confidence, finite, 0))
    with target.open("w") as file:
        for first in range(0, len(columns[0]), _ROWS_AT_ONCE):
            rows = np.column_stack([column[first : first + _ROWS_AT_ONCE] for column in columns])
            np.savetxt(file, rows, fmt=["%d", "%.4f"][: len(columns)])
