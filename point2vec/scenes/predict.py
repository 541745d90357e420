"""From a scan to a class, or a feature, for each of its points."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from point2vec.cloud import UNLABELLED, Cloud, by_file_row
from point2vec.data.preprocessing import Preprocessing, with_channels
from point2vec.formats import ReadOptions
from point2vec.nn.encoder import Encoder, interpolate
from point2vec.nn.fast.layers import in_pieces
from point2vec.nn.ground import Ground, Sight
from point2vec.nn.scene_head import SceneHead, centred
from point2vec.scenes.blending import Averages, Predictor, Recorder, blend
from point2vec.scenes.codes import GROUND, LOW_NOISE, NOISE, Keeping, count_codes, count_pairs
from point2vec.scenes.covering import Spot, cover
from point2vec.scenes.crops import Crop, Queries, crop_cloud
from point2vec.scenes.ground import ground_of
from point2vec.scenes.sorting import Context, temporary_tile
from point2vec.scenes.terrain import DoubtfulGround
from point2vec.scenes.tile import CONTEXT, Tile
from point2vec.scenes.vegetation import split_vegetation
from point2vec.utils.errors import UserError, warn

_CROPS_AT_ONCE = 4
_CROPS_AT_ONCE_ON_A_GPU = 32
_THREADS_ON_A_GPU = 2  # each holds a batch in the GPU's memory; one cuts while the other computes
_FEATURES_AT_ONCE = 4096  # rows, which may each lie on a page of their own
Compute = Callable[[Queries], Tensor]  # the outputs (Q, C) for any of one crop's points
Network = Callable[[Tile, list[Crop]], Iterable[tuple[Crop, Compute]]]
Finish = Callable[[Tensor], Tensor]  # acts on each point's outputs on their own
Record = Callable[[np.ndarray, np.ndarray], None]  # takes points (N,) and their choices (N, C)
_UNCHANGED = torch.nn.Identity()


class Classified(NamedTuple):
    """A scan's points in the file's order."""

    codes: np.ndarray
    confidence: np.ndarray  # 1 where a code was kept
    finite: np.ndarray | None  # which of the file's rows they are
    changes: Counter[tuple[int, int]]  # how many points the model took from a code to a code
    kept: Counter[int]
    unit: str | None
    copied: list[int]  # the codes that were kept on all of their points


@dataclass(frozen=True)
class SceneRunner:
    """Runs an encoder, and its head if it has one, over whole scans."""

    encoder: Encoder
    head: SceneHead | None
    preprocessing: Preprocessing
    crops_at_once: int | None = None  # by default what suits the device
    checks_up_axis: bool = True
    vegetation_heights: Sequence[float] = ()  # between the codes 3, 4 and 5

    def __post_init__(self) -> None:
        if self.encoder.training:
            raise UserError("The model is in training mode: call model.eval() first.")

    def classify(
        self,
        scan: Path | Cloud,
        options: ReadOptions,
        keeping: Keeping,
        context: Context | None = None,
    ) -> Classified:
        """Read and sort, cut, run and blend, and lay the classes over the scan's own codes."""
        with self.sorted_scan(scan, options, keeping.hidden, context) as tile:
            codes = tile.file_codes()
            kept = count_codes(codes)
            copied = keeping.copied(kept)
            _warn_of_absent_codes(keeping, kept, tile.name)
            confidence = np.ones(len(codes), np.float32)
            found, is_changed = self._decide(tile, keeping, codes, confidence)
            if self.vegetation_heights:
                split_vegetation(tile, found, is_changed, self.vegetation_heights, keeping.also)

            changes: Counter[tuple[int, int]] = Counter()
            for piece in tile.pieces():
                rows = tile.array("rows")[piece][is_changed[piece]]
                old_codes = codes[rows]
                new_codes = found[piece][is_changed[piece]]
                changes += count_pairs(old_codes.clip(0), new_codes)  # no code counts as 0
                kept -= count_codes(old_codes)
                codes[rows] = new_codes
            return Classified(codes, confidence, tile.finite(), changes, kept, tile.unit, copied)

    def _decide(
        self, tile: Tile, keeping: Keeping, codes: np.ndarray, confidence: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """In the tile's order: each point's code, and whether that is the model's choice.

        `codes` and `confidence`, which is filled in, are in the file's order.
        """
        found = np.full(tile.point_count, UNLABELLED, np.int32)  # some context is in no crop
        first_codes = [class_codes[0] for class_codes in keeping.classes.values()]
        code_by_label = np.array(first_codes, np.int32)

        def record(points: np.ndarray, choices: np.ndarray) -> None:
            labels, probabilities = choices.T
            found[points] = code_by_label[labels.astype(np.int64)]
            rows = tile.array("rows")[points]
            is_own = rows != CONTEXT
            confidence[rows[is_own]] = probabilities[is_own]

        self.choose(tile, first_codes, keeping.closed_classes, record)
        is_changed = np.empty(tile.point_count, bool)
        for points in tile.pieces():
            rows = tile.array("rows")[points].copy()  # a view would keep the file mapped
            old_codes = codes[rows]
            is_own = rows != CONTEXT
            is_kept = is_own & keeping.keeps(old_codes)
            found[points][is_kept] = old_codes[is_kept]
            confidence[rows[is_kept]] = 1
            is_changed[points] = is_own & ~is_kept
        return found, is_changed

    def choose(
        self, tile: Tile, class_codes: Sequence[int], is_closed: np.ndarray, record: Record
    ) -> None:
        """Record points, with the open class of each and its probability: (N, 2).

        That is the likeliest class. A bump in the ground is recorded again, with the next one,
        and a pit as low noise if that class is open.
        """
        assert self.head is not None
        bump_height = self.head.config.bump_height
        is_ground = np.equal(class_codes, GROUND)
        has_runner_up = (~is_closed & ~is_ground).any()
        if not (bump_height and has_runner_up and tile.point_count):
            self._likeliest(tile, [is_closed], record)
            return
        doubtful = DoubtfulGround(tile)

        def record_and_doubt(points: np.ndarray, choices: np.ndarray) -> None:
            record(points, choices[:, :2])
            labels = choices[:, 0].astype(np.int64)
            ground = np.flatnonzero(is_ground[labels])
            choices = choices.take(ground, 0)
            doubtful.add(points[ground], choices[:, 1], choices[:, 2:])

        self._likeliest(tile, [is_closed, is_closed | is_ground], record_and_doubt)
        points, choices, is_pit = doubtful.outliers(bump_height)
        is_low_noise = np.equal(class_codes, LOW_NOISE) & ~is_closed
        if is_low_noise.any():
            choices[is_pit] = is_low_noise.argmax(), 0  # the network did not choose it
        record(points, choices)

    def _likeliest(self, tile: Tile, exclusions: list[np.ndarray], record: Record) -> None:
        """For each mask of classes, record the likeliest other class and its probability."""
        assert self.head is not None

        def choose(probabilities: Tensor) -> Tensor:
            columns = []
            for is_excluded in exclusions:
                excluded = torch.from_numpy(is_excluded).to(probabilities.device)
                best, labels = probabilities.T.masked_fill(excluded[:, None], -1).max(0)
                columns += [labels.to(best.dtype), best]
            return torch.stack(columns, dim=1)

        def record_queries(queries: Queries, choices: np.ndarray) -> None:
            record(queries.rows, choices)

        if self.head.is_wide:  # each point is in one crop, whose thread can choose at once
            self._run(tile, partial(self._classifiers, choose), record_queries, in_blocks=True)
            return
        with self.probabilities(tile) as averages:
            for points, probabilities in averages.runs():
                is_reached = ~np.isnan(probabilities[:, 0])
                choices = choose(torch.from_numpy(probabilities[is_reached]))
                record(points.start + np.flatnonzero(is_reached), choices.numpy())

    def sorted_scan(
        self,
        scan: Path | Cloud,
        options: ReadOptions,
        hidden: Sequence[int] = NOISE,
        context: Context | None = None,
    ) -> AbstractContextManager[Tile]:
        preprocessing = self.preprocessing
        return temporary_tile(scan, preprocessing, options, hidden, self.checks_up_axis, context)

    def probabilities(self, tile: Tile) -> Averages:
        """Each class's probability, for the tile's points in the tile's order."""
        assert self.head is not None
        run_network = partial(self._classifiers, _UNCHANGED)
        class_count = len(self.head.shift)
        return self._blend(tile, run_network, tile.point_count, class_count, self.head.is_wide)

    def _classifiers(
        self, finish: Finish, tile: Tile, crops: list[Crop]
    ) -> Iterable[tuple[Crop, Compute]]:
        """Each crop, with a function that gives the finished probabilities of its points."""
        assert self.head is not None
        shift = self.head.shift

        def softmax(logits: Tensor) -> Tensor:
            by_class = (logits + shift).float().T  # a CPU is slow along short rows
            return finish(by_class.softmax(0).T)

        return zip(crops, self.logits(tile, crops, softmax), strict=True)

    def logits(self, tile: Tile, crops: list[Crop], finish: Finish = _UNCHANGED) -> list[Compute]:
        """For each crop, a function that gives the finished logits of any of its points."""
        head = self.head
        assert head is not None
        ground = self._grounds(tile, crops, head.config.sight)
        described = head.describe(self.encoder, self._encoder_inputs(tile, crops), ground)

        def classify(points: Tensor, anchors: Tensor) -> Tensor:
            return finish(head.classify(described, points, anchors))

        # A closure over the tile would keep its files mapped after an error.
        def classify_queries(tile: Tile, index: int, queries: Queries) -> Tensor:
            crop = crops[index]
            first_row = index * len(crop.input_rows)
            anchors = torch.from_numpy(queries.anchors + first_row)
            points = self._inputs(tile, crop, queries.rows)
            return in_pieces(classify, points, anchors.to(self._device))

        return [partial(classify_queries, tile, index) for index in range(len(crops))]

    def _grounds(self, tile: Tile, crops: list[Crop], sight: Sight) -> Ground:
        grounds = [ground_of(tile, crop, sight) for crop in crops]
        stacked = []
        for field in zip(*grounds, strict=True):
            stacked.append(torch.stack(field).to(self._device))
        return Ground(*stacked)

    def features(self, tile: Tile) -> Averages:
        """Each voxel's features, interpolated from the three nearest patches as for an object."""

        def look_up(point_features: Tensor, queries: Queries) -> Tensor:
            return point_features[queries.anchors]

        def run_network(tile: Tile, crops: list[Crop]) -> Iterator[tuple[Crop, Compute]]:
            points = centred(self._encoder_inputs(tile, crops))
            layers = self.encoder(self.encoder.group(points))
            features = interpolate(layers.centres, layers.final, points[..., :3])
            for crop, point_features in zip(crops, features, strict=True):
                compute = partial(look_up, point_features)
                yield _by_voxel(crop), compute

        return self._blend(tile, run_network, tile.voxel_count, self.encoder.width)

    def embed(
        self, scan: Path | Cloud, options: ReadOptions, by_row: bool = False
    ) -> tuple[int, Iterator[np.ndarray]]:
        """The number of points and their features, in the file's order and in pieces.

        Marked noise gets NaN. With `by_row`, so do the rows of the file that hold no point.
        """
        with self.sorted_scan(scan, options) as tile:
            features = self.features(tile)
            voxels = np.full(tile.row_count, -1)
            for piece in tile.pieces():
                points = np.arange(piece.start, piece.stop)
                rows = tile.array("rows")[points]
                voxels[rows] = tile.voxels_of(points)
            finite = tile.finite() if by_row else None
            voxels = by_file_row(voxels, finite, -1)
        return len(voxels), _features_in_pieces(features, voxels)

    @property
    def _device(self) -> torch.device:
        return next(self.encoder.parameters()).device

    def _blend(
        self, tile: Tile, run_network: Network, length: int, width: int, in_blocks: bool = False
    ) -> Averages:
        """The means (length, width) of the network's outputs. A crop counts less at its rim."""
        with ExitStack() as on_failure:
            averages = on_failure.enter_context(Averages(length, width))
            self._run(tile, run_network, averages.add, in_blocks)
            on_failure.pop_all()
        return averages

    def _run(self, tile: Tile, run_network: Network, record: Recorder, in_blocks: bool) -> None:
        """Cover the tile with crops, and record the network's outputs for each."""
        device = self._device
        count = self.preprocessing.num_points
        if device.type == "cuda":
            crops_at_once = self.crops_at_once or _CROPS_AT_ONCE_ON_A_GPU
            max_threads = _THREADS_ON_A_GPU
        else:
            crops_at_once = self.crops_at_once or _CROPS_AT_ONCE
            max_threads = None

        @_inference_on(device)
        def predict(compute: Compute, queries: Queries) -> np.ndarray:
            outputs = compute(queries)
            return outputs.float().cpu().numpy()

        @_inference_on(device)
        def run_crops(spots: list[Spot]) -> list[tuple[Crop, Predictor]]:
            results: list[tuple[Crop, Predictor]] = []
            with tile.mapped() as mapped:
                crops = [spot.cut(mapped, count) for spot in spots]
                for crop, compute in run_network(mapped, crops):
                    results.append((crop, partial(predict, compute)))
            return results

        spots = cover(tile, count, in_blocks)
        blend(spots, run_crops, record, tile.name, crops_at_once, max_threads)

    def _encoder_inputs(self, tile: Tile, crops: list[Crop]) -> Tensor:
        inputs = [self._inputs(tile, crop, crop.input_rows) for crop in crops]
        return torch.stack(inputs)

    def _inputs(self, tile: Tile, crop: Crop, rows: np.ndarray) -> Tensor:
        """Points of a crop, each followed by its channels: (N, 3 + C)."""
        first_row = crop.input_rows[0]
        origin = tile.array("points")[first_row]
        cloud = crop_cloud(tile, rows, origin)
        attributes = {}
        for name, values in cloud.attributes.items():
            attributes[name] = torch.from_numpy(values)
        points = torch.from_numpy(cloud.points).to(self._device)
        return with_channels(points, attributes, self.preprocessing.channels)


def _warn_of_absent_codes(keeping: Keeping, present: Counter[int], scan_name: str) -> None:
    """An unclassified tile among delivered ones would otherwise lose its ground unnoticed."""
    for name, class_codes in keeping.classes.items():
        code = class_codes[0]
        if present and code in keeping.also and code not in present:
            warn(f"{scan_name}: has no point with the kept code {code}, so none becomes {name}.")


@contextmanager
def _inference_on(device: torch.device) -> Iterator[None]:
    """Gradients and the current GPU are settings that each thread must make for itself."""
    with ExitStack() as settings:
        settings.enter_context(torch.no_grad())
        if device.type == "cuda":
            settings.enter_context(torch.cuda.device(device))
        yield


def _by_voxel(crop: Crop) -> Crop:
    """The crop with one query for each voxel, whose row is the voxel's number."""
    return crop._replace(starts=crop.voxels, ends=crop.voxels + 1)


def _features_in_pieces(features: Averages, voxels: np.ndarray) -> Iterator[np.ndarray]:
    """The features of these voxels, or NaN for -1. There is always at least one piece."""
    with features:
        for start in range(0, max(len(voxels), 1), _FEATURES_AT_ONCE):
            piece = voxels[start : start + _FEATURES_AT_ONCE]
            shape = len(piece), features.width
            values = np.full(shape, np.nan, np.float32)
            is_point = piece >= 0
            if is_point.any():
                values[is_point] = features[piece[is_point]]
            yield values
