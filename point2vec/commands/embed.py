"""Write a vector for each file, or features for each patch or point, to an .npz file."""

from pathlib import Path

import numpy as np

from point2vec.atomic import replacing
from point2vec.commands.arguments import Parser, check_output, list_files, load_model
from point2vec.commands.reading import by_file_row, compute_for_files, read_each
from point2vec.inference.model import Model


def parser() -> Parser:
    parser = Parser("embed", __doc__)
    parser.add_model()
    parser.add_files()
    parser.add_batch_size()
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .npz file to write")
    parser.add_argument(
        "--per",
        choices=["cloud", "patch", "point"],
        default="cloud",
        help="patch adds the array `centres`; point adds `offsets`, where each file's rows begin",
    )
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    files, skip_bad = list_files(options.paths), options.skip_bad_files
    check_output(options.output, [".npz"], files)
    model = load_model(options)
    if options.per == "cloud":
        paths, embeddings = compute_for_files(model.embed, files, skip_bad, options.batch_size)
        arrays = {"embeddings": embeddings}
    else:
        paths, arrays = (_patches if options.per == "patch" else _points)(model, files, skip_bad)
    with replacing(options.output) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, paths=np.array([str(path) for path in paths]), **arrays)
    print(f"Wrote embeddings {arrays['embeddings'].shape} to {options.output}")


def _patches(model: Model, files: list[Path], skip_bad: bool) -> tuple[list[Path], dict]:
    paths, features, centres = [], [], []
    for path, cloud in read_each(files, skip_bad, "Embedding"):
        values, rows = model.embed_patches(cloud.points)
        paths.append(path)
        features.append(values)
        centres.append(cloud.points[rows])
    return paths, {"embeddings": np.stack(features), "centres": np.stack(centres)}


def _points(model: Model, files: list[Path], skip_bad: bool) -> tuple[list[Path], dict]:
    paths, features = [], []
    for path, cloud in read_each(files, skip_bad, "Embedding"):
        paths.append(path)
        features.append(by_file_row(model.embed_points(cloud.points), cloud, np.nan))
    offsets = np.cumsum([0, *map(len, features)])
    return paths, {"embeddings": np.concatenate(features), "offsets": offsets}
