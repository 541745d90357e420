"""Objects as the panels of a picture: by their features or by their predicted parts."""

from collections.abc import Sequence

import numpy as np
import torch

from point2vec.cloud import Cloud
from point2vec.datasets.preparation import prepare
from point2vec.inference.model import Model, interpolate_all
from point2vec.inference.pictures import Panel, feature_colours, label_colours


def part_panel(model: Model, cloud: Cloud, title: str, category: str | None) -> Panel:
    labels = model.segment(cloud, category)
    present = np.unique(labels)
    colours = label_colours(present).tolist()
    legend = {f"part {part}": tuple(rgb) for part, rgb in zip(present, colours, strict=True)}
    up_axis = model.manifest.preprocessing.up_axis
    return Panel(title, cloud.points, label_colours(labels), up_axis, legend, labels)


def feature_panels(model: Model, clouds: Sequence[Cloud], titles: Sequence[str]) -> list[Panel]:
    """Colour the patches and spread that: a feature for each point could fill the memory."""
    patches = [model.embed_patches(cloud) for cloud in clouds]
    # What all patches of a shape share says which shape it is, and would give it a tint of its own.
    colours = feature_colours([features - features.mean(0) for features, _ in patches])
    up_axis, panels = model.manifest.preprocessing.up_axis, []
    for cloud, title, (_, rows), of_patches in zip(clouds, titles, patches, colours, strict=True):
        queries = torch.from_numpy(prepare(cloud.points, "y", None, title))
        spread = interpolate_all(queries[rows], torch.from_numpy(of_patches).float(), queries)
        panels.append(Panel(title, cloud.points, spread.round().astype(np.uint8), up_axis))
    return panels
