"""A model's results for every point of a scene."""

import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from point2vec.channels import encode
from point2vec.cloud import Cloud
from point2vec.datasets.preparation import Preprocessing
from point2vec.datasets.scene_batches import crop_cloud, crop_heights
from point2vec.errors import UserError, require, warn
from point2vec.formats import Columns
from point2vec.nn.encoder import Encoder, interpolate
from point2vec.nn.fast.layers import in_pieces
from point2vec.nn.scene_head import SceneHead, centred
from point2vec.scenes import grid
from point2vec.scenes.blending import blend
from point2vec.scenes.crops import Crop
from point2vec.scenes.reading import TileRecipe
from point2vec.scenes.tile import Tile

Runs = Iterator[tuple[slice, np.ndarray]]  # of a tile's points in its own order, with their values
_OBJECT_CELLS = 4  # the most that a shape in the unit sphere can touch
_THREADS_ON_A_GPU = 2  # each holds a batch in the GPU's memory; one cuts while the other computes


@contextmanager
def temporary_tile(
    scan: Path | Cloud,
    how: Preprocessing,
    columns: Columns = None,
    label_column: int | str | None = None,
) -> Iterator[Tile]:
    assert how.voxel_size is not None
    recipe = TileRecipe(how.voxel_size, how.up_axis, how.channel_names, columns, label_column)
    name = "cloud" if isinstance(scan, Cloud) else str(scan)
    pieces = [scan] if isinstance(scan, Cloud) else recipe.pieces(scan)
    with tempfile.TemporaryDirectory(prefix="point2vec-") as folder:
        try:
            tile = recipe.build(pieces, Path(folder), name)
        except OSError as error:
            raise UserError(
                f"{name}: cannot be sorted in {folder} ({error.strerror or error}). Set TMPDIR to "
                "a folder with about 100 free bytes for each point."
            ) from error
        if tile.point_count and len(tile.array("cell_keys")) <= _OBJECT_CELLS:
            width = 2 * grid.VOXELS_A_CELL * how.voxel_size
            warn(
                f"{name}: is under {width:g} m wide, and this is a model of scenes. If it is a "
                "single object, use a model of objects. If not, its unit must be the metre."
            )
        # Windows and NFS cannot delete a folder while one of its files is mapped.
        try:
            yield tile
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold views of the files
            raise
        finally:
            tile.close()


@dataclass(frozen=True)
class SceneRunner:
    encoder: Encoder
    preprocessing: Preprocessing
    crops_at_once: int | None = None  # by default what suits the device

    def __post_init__(self) -> None:
        require(
            not self.encoder.training, "The model is in training mode: call model.eval() first."
        )

    def probabilities(self, tile: Tile, head: SceneHead) -> Runs:
        """Of each class."""

        def compute(tile: Tile, crops: list[Crop]) -> Iterator[Tensor]:
            return ((logits + head.shift).softmax(1) for logits in self.logits(head, tile, crops))

        return self._blend(tile, compute)

    def logits(self, head: SceneHead, tile: Tile, crops: list[Crop]) -> Iterator[Tensor]:
        """Those of each crop's asked points."""
        heights = torch.stack([crop_heights(tile, crop) for crop in crops]).to(self._device)
        described = head.describe(self.encoder, self._shown(tile, crops), heights)
        for index, crop in enumerate(crops):
            anchors = torch.from_numpy(crop.anchors + index * len(crop.shown)).to(self._device)
            asked = self._inputs(tile, crop, crop.asked)
            yield in_pieces(partial(head.classify, described), asked, anchors)

    def features(self, tile: Tile) -> Runs:
        """Those of the three nearest patches, as for an object's points."""

        def compute(tile: Tile, crops: list[Crop]) -> Iterator[Tensor]:
            points = centred(self._shown(tile, crops))
            patches = self.encoder.group(points)
            spread = interpolate(patches.centres, self.encoder(patches).final, points[..., :3])
            return (own[crop.anchors] for own, crop in zip(spread, crops, strict=True))

        return self._blend(tile, compute)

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
        return blend(tile, self.preprocessing.num_points, in_worker, crops_at_once, most_threads)

    def _shown(self, tile: Tile, crops: list[Crop]) -> Tensor:
        return torch.stack([self._inputs(tile, crop, crop.shown) for crop in crops])

    def _inputs(self, tile: Tile, crop: Crop, rows: np.ndarray) -> Tensor:
        cloud = crop_cloud(tile, rows, origin=tile.array("points")[crop.shown[0]])
        attributes = {name: torch.from_numpy(values) for name, values in cloud.attributes.items()}
        points = torch.from_numpy(cloud.points).to(self._device)
        return encode(points, attributes, self.preprocessing.channels)


def in_file_order(tile: Tile, runs: Runs, row_shape: tuple[int, ...], dtype: type) -> np.ndarray:
    values: np.ndarray = np.empty((tile.point_count, *row_shape), dtype)
    for points, run in runs:
        values[tile.array("rows")[points]] = run
    return values
