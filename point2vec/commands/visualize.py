"""Draw clouds coloured by their features or predicted parts, or a 2-D map of their embeddings."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from point2vec.atomic import replacing
from point2vec.commands.arguments import Parser, list_inputs, load_model, positive
from point2vec.commands.outputs import Outputs, earlier_outputs, require_suffix
from point2vec.datasets.layouts.folder import class_folder
from point2vec.datasets.preparation import prepare
from point2vec.errors import import_extra, require
from point2vec.inference import pictures
from point2vec.inference.model import Model, interpolate_all


def parser() -> Parser:
    parser = Parser("visualize", __doc__)
    parser.add_model()
    parser.add_files()
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .png, .html or .ply")
    parser.add_argument(
        "--show",
        choices=["features", "parts", "map"],
        help="what to draw (default: parts for a segmenter, and otherwise features)",
    )
    parser.add_argument("--category", help="for a segmenter of several categories: which one")
    parser.add_argument(
        "--limit",
        type=positive,
        default=12,
        help="most clouds to draw, evenly picked (default: 12)",
    )
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    output, is_map = options.output, options.show == "map"
    require_suffix(output, pictures.MAP_SUFFIXES if is_map else pictures.CLOUD_SUFFIXES)
    files = list_inputs(options, earlier_outputs([(output, pictures.is_picture)]))
    Outputs([options.checkpoint, *files.paths]).claim(output, pictures.is_picture)
    if output.suffix.lower() == ".html":
        import_extra("plotly", "html", "Drawing an HTML page")  # before the work
    model = load_model(options)
    show = options.show or ("parts" if model.task == "segment" else "features")
    require(options.category is None or show == "parts", "--category is for drawing parts.")
    if is_map:
        paths, embeddings = files.compute_all(model.embed, batch_size=32)
        with replacing(output) as draft:
            groups = [class_folder(path) for path in paths]
            pictures.save_map(embeddings, [str(path) for path in paths], groups, draft)
    else:
        count, limit = len(files.paths), options.limit
        if count > limit:
            print(f"Drawing {limit} of {count} files; --limit changes that.")
            files = replace(files, paths=[files.paths[i * count // limit] for i in range(limit)])
        clouds = {path: cloud.points for path, cloud in files.read("Reading")}
        if show == "parts":
            panels = [_parts(model, *item, options.category) for item in clouds.items()]
        else:
            panels = _features(model, clouds)
        with replacing(output) as draft:
            pictures.save_clouds(panels, draft)
    print(f"Wrote {output}")


def _parts(model: Model, path: Path, points: np.ndarray, category: str | None) -> pictures.Panel:
    labels = model.segment(points, category)
    present = np.unique(labels)
    colours = pictures.label_colours(present).tolist()
    legend = {f"part {part}": tuple(rgb) for part, rgb in zip(present, colours, strict=True)}
    up_axis = model.manifest.preprocessing.up_axis
    return pictures.Panel(
        path.name, points, pictures.label_colours(labels), up_axis, legend, labels
    )


def _features(model: Model, clouds: dict[Path, np.ndarray]) -> list[pictures.Panel]:
    """Colour the patches and spread that: a feature for each point could fill the memory."""
    patches = [model.embed_patches(points) for points in clouds.values()]
    colours = pictures.feature_colours([features for features, _ in patches])
    up_axis, panels = model.manifest.preprocessing.up_axis, []
    for (path, points), (_, rows), of_patches in zip(clouds.items(), patches, colours, strict=True):
        queries = torch.from_numpy(prepare(points, "y", None, path))
        spread = interpolate_all(queries[rows], torch.from_numpy(of_patches).float(), queries)
        panels.append(pictures.Panel(path.name, points, spread.round().astype(np.uint8), up_axis))
    return panels
