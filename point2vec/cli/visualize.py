"""Draw objects or scenes, coloured by features or predictions, or a 2-D map of embeddings."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from point2vec.cli import MODEL, READING, Parser, column, pictures, positive
from point2vec.cli.files import CloudFiles, Outputs, earlier_outputs, load_model
from point2vec.cli.pictures.panels import (
    Panel,
    feature_panels,
    part_panel,
    sample_tile,
    scene_panels,
)
from point2vec.data import label_table
from point2vec.data.folders import class_folder
from point2vec.model.model import Model
from point2vec.scenes.model import SceneModel
from point2vec.utils.errors import require
from point2vec.utils.files import warn_of_first_few

_PANELS = 12
_PREDICTIONS = {"segment": "parts", "segment_scenes": "classes"}


def visualize_parser() -> Parser:
    parser = Parser("visualize", __doc__)
    parser.add_shared(*MODEL, "--device", "paths", *READING, "--unit", "--category", "--labels")
    parser.add_shared("--overwrite")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .png, .html or .ply")
    parser.add_argument(
        "--show",
        choices=["features", "parts", "map", "classes", "errors"],
        help="classes and errors are for scenes, and parts and map for objects "
        "(default: what the model predicts for each point, or else features)",
    )
    parser.add_argument(
        "--limit",
        type=positive,
        help=f"most clouds to draw, evenly picked (default: {_PANELS}, and all on a map)",
    )
    parser.add_argument(
        "--label_column",
        type=column,
        help="for errors: the field with the true codes, if not the classification",
    )
    return parser


def run_visualize(arguments: list[str]) -> None:
    options = visualize_parser().parse_args(arguments)
    output = options.output
    is_map = options.show == "map"
    suffixes = pictures.MAP_SUFFIXES if is_map else pictures.CLOUD_SUFFIXES
    pictures.picture_check(output, suffixes)
    require(options.labels is None or is_map, "--labels is for --show map.")
    is_output = earlier_outputs("visualize", output)
    files = CloudFiles.find(options.paths, options, is_output)
    inputs = [options.checkpoint, options.labels, *files.paths]
    Outputs(inputs, "visualize", options.overwrite).claim(output)
    class_of: Callable[[Path], str] = class_folder
    if options.labels is not None:
        files, class_of = _labelled(files, options.labels, options.paths)

    model = load_model(options)
    if isinstance(model, SceneModel):
        files = files.without_predictions(options.paths)
    show = _what_to_show(model, options)
    if is_map:
        files = _limited(files, options.limit or len(files.paths))
        paths, embeddings = files.all_rows(model, model.embed, batch_size=32)
        names = [str(path) for path in paths]
        classes = [class_of(path) for path in paths]
        pictures.save_map(embeddings, names, classes, output)
    else:
        files = _limited(files, options.limit or _PANELS)
        panels = _panels(model, files, show, options.category)
        pictures.save_clouds(panels, output)
    print(f"Wrote {output}")


def _what_to_show(model: Model, options: argparse.Namespace) -> str:
    show = options.show or _PREDICTIONS.get(model.task, "features")
    if show in ("parts", "map"):
        model.manifest.require_objects(f"--show {show}")
    if show in ("classes", "errors"):
        require(
            model.task == "segment_scenes",
            f"--show {show} needs a model from `point2vec fit -c segment_scenes`.",
        )
    if options.label_column is not None:
        require(show == "errors", "--label_column is for --show errors.")
    if options.category is not None:
        require(show == "parts", "--category is for drawing parts.")
    return show


def _limited(files: CloudFiles, limit: int) -> CloudFiles:
    """At most `limit` of the files, evenly picked."""
    count = len(files.paths)
    if count <= limit:
        return files
    print(f"Drawing {limit:,} of {count:,} files; --limit changes that.")
    paths = []
    for number in range(limit):
        index = number * count // limit
        paths.append(files.paths[index])
    return replace(files, paths=paths)


def _panels(model: Model, files: CloudFiles, show: str, category: str | None) -> list[Panel]:
    if isinstance(model, SceneModel):
        read_sample = partial(sample_tile, model, show, files.options)
        samples = [sample for _, sample in files.each(read_sample, "Reading")]
        return scene_panels(model, show, samples)
    if show == "parts":
        panels = []
        for path, cloud in files.read(model, "Reading"):
            panels.append(part_panel(model, cloud, path.name, category))
        return panels
    titles = []
    clouds = []
    for path, cloud in files.read(model, "Reading"):
        titles.append(path.name)
        clouds.append(cloud)
    return feature_panels(model, clouds, titles)


def _labelled(
    files: CloudFiles, table_name: str, named: list[Path]
) -> tuple[CloudFiles, Callable[[Path], str]]:
    """The files without the table itself, and each one's class. A map may show unlabelled ones."""
    root = named[0]
    is_one_folder = len(named) == 1 and root.is_dir()
    require(is_one_folder, "--labels needs one folder, whose files it names.")
    table = label_table.locate(table_name, root)
    paths = label_table.without_table(files.paths, table)
    labels, problems = label_table.read_labels(table, root, paths)
    if problems:
        heading = f"{len(problems):,} file(s) lack a class or are missing:"
        warn_of_first_few([heading, *problems])

    def class_of(path: Path) -> str:
        if path not in labels:
            return "(no class)"
        return str(labels[path].class_name)

    return replace(files, paths=paths), class_of
