"""From a scan to a class, or a feature, for each of its points."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from point2vec.cloud import Cloud, by_file_row
from point2vec.data.preprocessing import Preprocessing, with_channels
from point2vec.formats import ReadOptions
from point2vec.nn.encoder import Encoder, interpolate
from point2vec.nn.fast.layers import in_pieces
from point2vec.nn.ground import Ground
from point2vec.nn.scene_head import Described, SceneHead, centred
from point2vec.scenes.blending import Answer, Averages, blend
from point2vec.scenes.codes import Keeping, count_codes, count_pairs
from point2vec.scenes.crops import Crop, Queries, Spot, cover, crop_cloud
from point2vec.scenes.ground import ground_of
from point2vec.scenes.sorting import temporary_tile
from point2vec.scenes.tile import POINTS_AT_ONCE, Tile
from point2vec.utils.errors import UserError

_THREADS_ON_A_GPU = 2  # each holds a batch in the GPU's memory; one cuts while the other computes
_FEATURES_AT_ONCE = 4096  # rows, which may each lie on a page of their own
Compute = Callable[[Queries], Tensor]


class Classified(NamedTuple):
    """A scan's points in the file's order."""

    codes: np.ndarray
    confidence: np.ndarray  # 1 where a code was kept
    finite: np.ndarray | None  # which of the file's rows they are
    changes: Counter[tuple[int, int]]  # how many points the model took from a code to a code
    kept: Counter[int]
    unit: str | None


@dataclass(frozen=True)
class SceneRunner:
    encoder: Encoder
    head: SceneHead | None
    how: Preprocessing
    crops_at_once: int | None = None  # by default what suits the device

    def __post_init__(self) -> None:
        if self.encoder.training:
            raise UserError("The model is in training mode: call model.eval() first.")

    def classify(self, scan: Path | Cloud, options: ReadOptions, keeping: Keeping) -> Classified:
        """Read and sort, cut, run and blend, and lay the classes over the scan's own codes."""
        written = np.array([own[0] for own in keeping.classes.values()], np.int32)
        with temporary_tile(scan, self.how, options, keeping.hidden) as tile:
            codes, changes = tile.file_codes(), Counter[tuple[int, int]]()
            confidence, kept = np.ones(len(codes), np.float32), count_codes(codes)
            with self.probabilities(tile) as probabilities:
                for points, shares in probabilities.runs():
                    rows = tile.array("rows")[points].copy()  # a view would keep the file mapped
                    is_open = ~keeping.keeps(codes[rows])
                    rows, shares = rows[is_open], shares[is_open]
                    before, after = codes[rows], written[shares.argmax(1)]
                    changes += count_pairs(before.clip(0), after)  # no code counts as 0
                    kept -= count_codes(before)
                    codes[rows], confidence[rows] = after, shares.max(1)
            return Classified(codes, confidence, tile.finite(), changes, kept, tile.unit)

    def probabilities(self, tile: Tile) -> Averages:
        """Of each class, for the tile's points in its own order."""
        assert self.head is not None
        shift = self.head.shift

        def of_crops(crops: list[Crop]) -> Iterator[tuple[Crop, Compute]]:
            for crop, logits in zip(crops, self.logits(tile, crops), strict=True):
                yield crop, partial(lambda of, asked: (of(asked) + shift).softmax(1), logits)

        return self._blend(tile, of_crops, tile.point_count, len(shift), self.head.is_wide)

    def logits(self, tile: Tile, crops: list[Crop]) -> list[Compute]:
        """For each crop, a function of any of its points."""
        assert self.head is not None
        grounds = [ground_of(tile, crop, self.head.is_wide) for crop in crops]
        ground = Ground(*(torch.stack(of).to(self._device) for of in zip(*grounds, strict=True)))
        described = self.head.describe(self.encoder, self._shown(tile, crops), ground)
        return [partial(self._logits, tile, described, *one) for one in enumerate(crops)]

    def _logits(self, tile: Tile, of: Described, index: int, crop: Crop, asked: Queries) -> Tensor:
        assert self.head is not None
        anchors = torch.from_numpy(asked.anchors + index * len(crop.shown)).to(self._device)
        points = self._inputs(tile, crop, asked.rows)
        return in_pieces(partial(self.head.classify, of), points, anchors)

    def features(self, tile: Tile) -> Averages:
        """For each voxel those of the three nearest patches, as for an object's points."""

        def of_crops(crops: list[Crop]) -> Iterator[tuple[Crop, Compute]]:
            points = centred(self._shown(tile, crops))
            patches = self.encoder.group(points)
            spread = interpolate(patches.centres, self.encoder(patches).final, points[..., :3])
            for crop, own in zip(crops, spread, strict=True):
                by_voxel = crop._replace(firsts=crop.voxels, ends=crop.voxels + 1)
                yield by_voxel, partial(lambda of, asked: of[asked.anchors], own)

        return self._blend(tile, of_crops, tile.voxel_count, self.encoder.width)

    def embed(
        self, scan: Path | Cloud, options: ReadOptions, by_row: bool = False
    ) -> tuple[int, Iterator[np.ndarray]]:
        """The number of points and their features, in the file's order and in pieces.

        Marked noise gets NaN. So do, `by_row`, the rows of the file that hold no point.
        """
        with temporary_tile(scan, self.how, options) as tile:
            features, voxels = self.features(tile), np.full(tile.row_count, -1)
            for first in range(0, tile.point_count, POINTS_AT_ONCE):
                points = np.arange(first, min(first + POINTS_AT_ONCE, tile.point_count))
                voxels[tile.array("rows")[points]] = tile.voxels_of(points)
            voxels = by_file_row(voxels, tile.finite() if by_row else None, -1)

        def pieces() -> Iterator[np.ndarray]:
            with features:
                for first in range(0, max(len(voxels), 1), _FEATURES_AT_ONCE):
                    some = voxels[first : first + _FEATURES_AT_ONCE]
                    piece = np.full((len(some), features.width), np.nan, np.float32)
                    if (is_point := some >= 0).any():
                        piece[is_point] = features[some[is_point]]
                    yield piece

        return len(voxels), pieces()

    @property
    def _device(self) -> torch.device:
        return next(self.encoder.parameters()).device

    def _blend(
        self,
        tile: Tile,
        of_crops: Callable[[list[Crop]], Iterable[tuple[Crop, Compute]]],
        length: int,
        width: int,
        in_blocks: bool = False,
    ) -> Averages:
        device, count = self._device, self.how.num_points
        on_gpu = device.type == "cuda"

        @contextmanager
        def computing() -> Iterator[None]:  # each thread has settings of its own
            with torch.no_grad(), torch.cuda.device(device) if on_gpu else nullcontext():
                yield

        @computing()
        def answer(compute: Compute, asked: Queries) -> np.ndarray:
            return compute(asked).float().cpu().numpy()

        @computing()
        def look(spots: list[Spot]) -> list[tuple[Crop, Answer]]:
            crops = [spot.cut(tile, count) for spot in spots]
            return [(crop, partial(answer, compute)) for crop, compute in of_crops(crops)]

        at_once = self.crops_at_once or (32 if on_gpu else 4), _THREADS_ON_A_GPU if on_gpu else None
        with ExitStack() as on_failure:
            averages = on_failure.enter_context(Averages(length, width))
            blend(cover(tile, count, in_blocks), look, averages, tile.name, *at_once)
            on_failure.pop_all()
        return averages

    def _shown(self, tile: Tile, crops: list[Crop]) -> Tensor:
        return torch.stack([self._inputs(tile, crop, crop.shown) for crop in crops])

    def _inputs(self, tile: Tile, crop: Crop, rows: np.ndarray) -> Tensor:
        cloud = crop_cloud(tile, rows, origin=tile.array("points")[crop.shown[0]])
        attributes = {name: torch.from_numpy(values) for name, values in cloud.attributes.items()}
        points = torch.from_numpy(cloud.points).to(self._device)
        return with_channels(points, attributes, self.how.channels)
