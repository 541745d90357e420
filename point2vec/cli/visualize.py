"""Draw objects or scenes, coloured by features or predictions, or a 2-D map of embeddings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from point2vec.cli import MODEL, READING, Parser, column, pictures, positive
from point2vec.cli.files import CloudFiles, Outputs, earlier_outputs, load_model
from point2vec.cli.pictures.panels import feature_panels, part_panel, sample_tile, scene_panels
from point2vec.data import label_table
from point2vec.data.folders import class_folder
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
    output, is_map = options.output, options.show == "map"
    pictures.picture_check(output, pictures.MAP_SUFFIXES if is_map else pictures.CLOUD_SUFFIXES)
    require(options.labels is None or is_map, "--labels is for --show map.")
    files = CloudFiles.find(options.paths, options, earlier_outputs("visualize", output))
    inputs = [options.checkpoint, options.labels, *files.paths]
    Outputs(inputs, "visualize", options.overwrite).claim(output)
    group_of: Callable[[Path], str] = class_folder
    if options.labels is not None:
        files, group_of = _labelled(files, options.labels, options.paths)
    model = load_model(options)
    if isinstance(model, SceneModel):
        files = files.without_predictions(options.paths)
    show = options.show or _PREDICTIONS.get(model.task, "features")
    if show in ("parts", "map"):
        model.manifest.require_objects(f"--show {show}")
    require(
        show not in ("classes", "errors") or model.task == "segment_scenes",
        f"--show {show} needs a model from `point2vec fit -c segment_scenes`.",
    )
    require(
        options.label_column is None or show == "errors", "--label_column is for --show errors."
    )
    require(options.category is None or show == "parts", "--category is for drawing parts.")
    count = len(files.paths)
    if (limit := options.limit or (count if is_map else _PANELS)) < count:
        print(f"Drawing {limit:,} of {count:,} files; --limit changes that.")
        files = replace(files, paths=[files.paths[i * count // limit] for i in range(limit)])
    if is_map:
        mapped, embeddings = files.all_rows(model, model.embed, size=32)
        pictures.save_map(embeddings, [*map(str, mapped)], [*map(group_of, mapped)], output)
    else:
        if isinstance(model, SceneModel):
            sample = partial(sample_tile, model, show, files.options)
            panels = scene_panels(model, show, [one for _, one in files.each(sample, "Reading")])
        elif show == "parts":
            read = files.read(model, "Reading")
            panels = [part_panel(model, cloud, path.name, options.category) for path, cloud in read]
        else:
            paths, clouds = zip(*files.read(model, "Reading"), strict=True)
            panels = feature_panels(model, clouds, [path.name for path in paths])
        pictures.save_clouds(panels, output)
    print(f"Wrote {output}")


def _labelled(
    files: CloudFiles, table_name: str, given: list[Path]
) -> tuple[CloudFiles, Callable[[Path], str]]:
    """The files without the table itself, and each one's class. A map may show unlabelled ones."""
    root = given[0]
    require(len(given) == 1 and root.is_dir(), "--labels needs one folder, whose files it names.")
    table = label_table.locate(table_name, root)
    files = replace(files, paths=label_table.without_table(files.paths, table))
    places, problems = label_table.read_labels(table, root, files.paths)
    if problems:
        warn_of_first_few([f"{len(problems):,} file(s) lack a class or are missing:", *problems])
    return files, lambda path: str(places[path].class_name) if path in places else "(no class)"
