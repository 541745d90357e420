"""Small generated scans, and runs on them."""

import dataclasses

import numpy as np
from write_scenes import as_las

from point2vec.data.config import DataConfig
from point2vec.data.preprocessing import Preprocessing
from point2vec.formats import ReadOptions
from point2vec.scenes import callbacks
from point2vec.scenes.sorting import build_tile
from tests.support import runs
from tests.support.runs import Run, cli
from tests.support.toy_scans import generate

CLASSES = "{other: [1], ground: [2], vegetation: [5, 3, 4], building: [6]}"
TINY = {
    "model.num_points": 256,
    "model.encoder.num_patches": 8,
    "model.encoder.patch_size": 8,
    "model.encoder.pointnet_widths": "[8, 8, 16]",
    "model.encoder.position_width": 8,
    "model.encoder.dim": 16,
    "model.encoder.depth": 1,
    "data.channels": "[intensity, returns]",
    "data.global_batch_size": 4,
    "trainer.accelerator": "cpu",
    "trainer.max_steps": 3,
    "trainer.log_every_n_steps": 1,
}


def scene(seed=0, side=24, density=5):
    """Its points are those that a file of it holds, to the millimetre."""
    cloud = generate(seed, side, density)
    return dataclasses.replace(cloud, points=cloud.points.round(3))


def write(path, cloud, point_format=6):
    path.parent.mkdir(parents=True, exist_ok=True)
    as_las(cloud, point_format).write(path)
    return path


def write_tiles(root):
    for seed, split in enumerate(["train", "train", "train", "val", "test", "test", "test"]):
        write(root / split / f"{seed}.laz", scene(seed, 36 if split == "train" else 24))
    return root


def tile_of(cloud, folder, *channels):
    folder.mkdir()
    how = DataConfig(voxel_size=0.5, channels=channels).preprocessing(Preprocessing(up_axis="z"))
    return build_tile(cloud, how, ReadOptions(), folder)


def arguments(root, config, tiles, *flags):
    classes = ["--data.classes", CLASSES, "--model.head.width", 16] * ("segment" in config)
    configs = [part for name in config.split() for part in ("-c", name)]
    shrunk = [part for key, value in TINY.items() for part in (f"--{key}", value)]
    places = "--data.data_dir", tiles, "--trainer.default_root_dir", root
    return ["fit", *configs, *shrunk, *classes, *places, *flags]


def fit(root, config, tiles, *flags):
    cli(*arguments(root, config, tiles, *flags))
    return Run.only(root)


def with_noise(cloud, count=40):
    """Single echoes from up to a kilometre above it, after its own points."""
    noise = cloud.take(np.arange(count))
    raised = noise.points + np.linspace([0, 0, 40], [0, 0, 1000], count)
    both = cloud.take(np.r_[: len(cloud.points), :count])
    return dataclasses.replace(both, points=np.r_[cloud.points, raised])


FEW_CROPS = {"_CROPS": 4, "_POINTS_A_CROP": 12_500}  # the sample's size stays the same


def with_few_crops(*arguments):
    """Runs a command in a process of its own, where sampling at full size would take long."""
    vars(callbacks).update(FEW_CROPS)
    runs.cli(*arguments)
