"""How a probe that is fitted on clean shapes scores when the held-out shapes are damaged."""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from scipy.spatial.transform import Rotation

import point2vec
from point2vec.cloud import Cloud
from point2vec.data.config import DataConfig
from point2vec.data.corpus import open_objects
from point2vec.data.preprocessing import Preprocessing
from point2vec.evaluation import probes
from point2vec.evaluation.corruptions import Change, changed, jitter, mapped, unchanged, with_points
from point2vec.nn.features import choose_layers, layers_to_probe
from point2vec.utils.display import aligned, as_percentages


def one_far_stray(cloud: Cloud, random: Generator) -> Cloud:
    direction = random.normal(size=(1, 3))
    return with_points(cloud, direction / np.linalg.norm(direction) * random.uniform(2, 50), random)


def ten_near_strays(cloud: Cloud, random: Generator) -> Cloud:
    return with_points(cloud, random.uniform(-1, 1, (10, 3)), random)


def half(cloud: Cloud, random: Generator) -> Cloud:
    return cloud.take((cloud.points @ random.normal(size=3)).argsort()[: len(cloud.points) // 2])


def in_scan_lines(cloud: Cloud, random: Generator) -> Cloud:
    """As a spinning scanner sees it: every point lies on the nearest of 8 levels."""
    points = cloud.points.copy()
    low, step = points[:, 1].min(), np.ptp(points[:, 1]) / 7 + 1e-9
    points[:, 1] = low + step * np.rint((points[:, 1] - low) / step)
    return replace(cloud, points=points)


def twisted(cloud: Cloud, random: Generator) -> Cloud:
    turns = Rotation.from_rotvec(cloud.points * [0, random.choice([-1, 1]), 0])
    return replace(cloud, points=turns.apply(cloud.points))


def on_a_floor(cloud: Cloud, random: Generator) -> Cloud:
    floor = random.uniform(-0.8, 0.8, (len(cloud.points) // 4, 3))
    floor[:, 1] = cloud.points[:, 1].min()
    return with_points(cloud, floor, random)


def any_pose(cloud: Cloud, random: Generator) -> Cloud:
    return mapped(cloud, Rotation.from_quat(random.normal(size=4)).as_matrix())


DAMAGE: dict[str, Change] = {
    "Unchanged": unchanged,
    "One stray point, 2 to 50 radii away": one_far_stray,
    "10 stray points in the unit cube": ten_near_strays,
    "Noise of 0.02 radii": partial(jitter, 2),
    "Half of the shape": half,
    "On a floor": on_a_floor,
    "In 8 scan lines": in_scan_lines,
    "Twisted by a radian for each radius": twisted,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data_dir")
    parser.add_argument("--val_fraction", type=float, default=0.0, help="spares the test split")
    parser.add_argument("--controls", action="store_true", help="also score the controls")
    parser.add_argument("--layers", help="as in `point2vec probe`")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    model = point2vec.load(options.checkpoint)
    preprocessing = model.manifest.preprocessing
    layers = model.manifest.layers or layers_to_probe(model.encoder)
    if options.layers:
        layers = choose_layers(options.layers, model.encoder)
    seed = options.seed
    config = DataConfig(options.data_dir, val_fraction=options.val_fraction)
    splits = open_objects(config, preprocessing)
    scored_split = "val" if options.val_fraction else "test"
    train, test = probes.probe_splits(splits, options.data_dir, scored_split)
    encoders: dict[str, probes.Embedder] = {"trained": model.encoder}
    if options.controls:
        cpu = torch.device("cpu")
        encoders |= probes.controls(model.manifest.encoder, preprocessing, train, seed, cpu)

    def scores(
        for_fitting: Change, changes: list[Change], preprocessing: Preprocessing
    ) -> list[tuple[float, ...]]:
        clouds = changed(train, for_fitting, preprocessing, [seed, 0])
        fitted = probes.embed_with(encoders, clouds, preprocessing, 32, layers)
        numbered = enumerate(changes, 1)
        sets = (changed(test, change, preprocessing, [seed, n]) for n, change in numbered)
        accuracies = probes.score_on_each(encoders, fitted, sets, preprocessing, 32, layers)
        return list(zip(*accuracies.values(), strict=True))

    rows = scores(unchanged, [*DAMAGE.values()], preprocessing)
    rows += scores(any_pose, [any_pose], replace(preprocessing, up_axis="any"))
    named = [(name, *row) for name, row in zip([*DAMAGE, "Any pose"], rows, strict=True)]
    print(aligned([(f"{len(test):,} shapes", *encoders), *as_percentages(named)]))


if __name__ == "__main__":
    main()
