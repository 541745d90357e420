"""The model of scenes that users hold."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.cloud import Cloud
from point2vec.data.items import CloudLike, as_cloud
from point2vec.formats import ReadOptions
from point2vec.model.model import Model
from point2vec.scenes.codes import Keeping
from point2vec.scenes.extent import UntrueHeights
from point2vec.scenes.predict import SceneRunner
from point2vec.scenes.vegetation import heights_for
from point2vec.utils.errors import require, warn


class SceneModel(Model):
    """A model of scenes. It gives results for each point, and none for a whole cloud."""

    def embed_points(
        self, cloud: CloudLike, *, layers: Any = None, unit: str | None = None
    ) -> np.ndarray:
        """Points that are withheld or marked as noise get NaN. `unit` is as for `segment`."""
        require(layers in (None, "last"), "A model of scenes gives only its last layer.")
        runner = self.runner()
        options = ReadOptions(unit=unit)
        count, pieces = runner.embed(_as_scan(cloud), options)
        features = np.empty((count, self.encoder.width), np.float32)
        start = 0
        for piece in pieces:
            end = start + len(piece)
            features[start:end] = piece
            start = end
        return features

    def segment(
        self,
        cloud: CloudLike,
        category: str | int | None = None,
        *,
        keep: Iterable[int] = (),
        reclassify: bool = False,
        unit: str | None = None,
        vegetation_heights: Sequence[float] | None = None,
    ) -> np.ndarray:
        """Each point's code, as `point2vec predict` writes it: int64 (N,).

        A point keeps its classification if that is in `keep`, or is above 1 and of no class of
        the model's. `reclassify` keeps none. `unit` is m, ft, cm or mm, if the scan states none.
        `vegetation_heights` are the two between the codes 3, 4 and 5, or () to write only one code.
        """
        self._require_task("segment_scenes", "segment")
        require(category is None, "A model of scenes takes no category.")
        classes = self.manifest.scene_classes or {}
        keeping = Keeping(classes, tuple(keep), reclassify)
        runner = self.runner(vegetation_heights=vegetation_heights)
        scan = _as_scan(cloud)
        try:
            result = runner.classify(scan, ReadOptions(unit=unit), keeping)
        except UntrueHeights as error:  # `predict` refuses, since it would copy the false header
            warn(f"{error} That is assumed.")
            result = runner.classify(scan, ReadOptions(unit="ft"), keeping)
        return result.codes.astype(np.int64)

    @property
    def codes(self) -> dict[str, int]:
        """The code as which each class is written."""
        classes = self.manifest.scene_classes or {}
        return {name: class_codes[0] for name, class_codes in classes.items()}

    def runner(
        self, crops_at_once: int | None = None, vegetation_heights: Sequence[float] | None = None
    ) -> SceneRunner:
        preprocessing = self.manifest.preprocessing
        heights = heights_for(self.manifest, vegetation_heights)
        return SceneRunner(
            self.encoder, self.head, preprocessing, crops_at_once, self.checks_up_axis, heights
        )


def _as_scan(cloud: CloudLike) -> Path | Cloud:
    if isinstance(cloud, str | PathLike):
        return Path(cloud)
    return as_cloud(cloud, "cloud")
