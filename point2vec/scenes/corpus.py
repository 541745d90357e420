"""Opens a data set of scenes: a folder of tiles, or simulated scans."""

from typing import Any

from point2vec.data.config import SIMULATED, DataConfig
from point2vec.data.corpus import Splits
from point2vec.data.preprocessing import Preprocessing
from point2vec.scenes.folder import open_scenes
from point2vec.scenes.simulated import open_simulated


def open_scene_splits(config: DataConfig, defaults: Preprocessing, is_new: bool) -> Splits[Any]:
    if config.data_dir == SIMULATED:
        return open_simulated(config, defaults, is_new)
    return open_scenes(config, defaults, is_new)
