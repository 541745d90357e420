"""Find a folder's shapes that are most like a query, or its near-duplicates and oddest shapes."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.atomic import replacing
from point2vec.commands.arguments import Parser, load_model, positive, write_json
from point2vec.commands.outputs import Outputs, earlier_outputs, require_suffix
from point2vec.datasets.splitting import split_in
from point2vec.errors import import_extra, require
from point2vec.evaluation.similarity import ShapeIndex, close_pairs
from point2vec.inference import pictures
from point2vec.inference.cloud_files import CloudFiles
from point2vec.inference.embedding_cache import embed_folder
from point2vec.inference.model import Model
from point2vec.inference.object_pictures import feature_panels

WITHIN = 0.15
_MOST_PANELS = 36
Drawn = list[tuple[str, Path]]  # a title and a file for each panel


def parser() -> Parser:
    parser = Parser("similar", __doc__)
    parser.add_model()
    parser.add_argument("folder", type=Path, help="the point cloud files to search")
    parser.add_argument("--to", type=Path, nargs="+", metavar="FILE", help="the queries")
    parser.add_argument("--top", type=positive, default=5, help="results to print (default: 5)")
    parser.add_argument(
        "--within",
        type=float,
        help=f"how near duplicates are, where unrelated shapes are 1 apart (default: {WITHIN})",
    )
    parser.add_argument("-o", "--output", type=Path, help="also draw them: a .png, .html or .ply")
    parser.add_columns()
    parser.add_skipping()
    parser.add_batch_size()
    parser.add_json()
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    output, reading = options.output, (options.columns, options.skip_bad_files)
    require(options.folder.is_dir(), f"{options.folder}: is not a folder.")
    require(options.within is None or not options.to, "--within is for duplicates, without --to.")
    require(options.within is None or options.within >= 0, "--within must not be negative.")
    is_earlier = earlier_outputs([(output, pictures.is_picture)])
    files = CloudFiles.find([options.folder], *reading, is_earlier)
    queries = CloudFiles.find(options.to, *reading, is_earlier) if options.to else None
    outputs = Outputs([options.checkpoint, *files.paths, *(queries.paths if queries else ())])
    outputs.claim_json(options.json)
    if output is not None:
        require_suffix(output, pictures.CLOUD_SUFFIXES)
        outputs.claim(output, pictures.is_picture)
        if output.suffix.lower() == ".html":
            import_extra("plotly", "html", "Drawing an HTML page")  # before the work
    model = load_model(options)
    model.manifest.require_objects("`similar`")

    asked = queries and queries.for_model(model).compute_all(model.embed, options.batch_size)
    paths, embeddings = embed_folder(model, options.folder, files, options.batch_size)
    require(len(paths) > 1, f"{options.folder}: holds one shape, and a search needs two or more.")
    index = ShapeIndex(embeddings)
    results, drawn = (
        _nearest(index, paths, *asked, options.top) if asked else _survey(index, paths, options)
    )
    write_json(options.json, results)
    if output is not None:
        _draw(model, drawn[:_MOST_PANELS], options.columns, output)


def _nearest(
    index: ShapeIndex, paths: list[Path], queries: list[Path], embeddings: np.ndarray, top: int
) -> tuple[Any, Drawn]:
    results, drawn = [], Drawn()
    for query, distances, rows in zip(queries, *index.nearest(embeddings, top + 1), strict=True):
        found = [(float(d), paths[row]) for d, row in zip(distances, rows, strict=True)]
        found = [(distance, path) for distance, path in found if not path.samefile(query)][:top]
        print(f"Nearest to {query}:", *(f"  {d:.3f}  {path}" for d, path in found), sep="\n")
        nearest = [{"path": str(path), "distance": distance} for distance, path in found]
        results.append({"path": str(query), "nearest": nearest})
        drawn += [(f"query: {query.name}", query), *((f"{d:.2f}: {p.name}", p) for d, p in found)]
    return results, drawn


def _survey(index: ShapeIndex, paths: list[Path], options: argparse.Namespace) -> tuple[Any, Drawn]:
    others, top = index.nearest_others(), options.top
    within = WITHIN if options.within is None else options.within
    pairs, split_of = [], [split_in(path.relative_to(options.folder)) for path in paths]
    for distance, *rows in close_pairs(others, within):
        splits = {split_of[row] for row in rows} - {None}
        both = [str(paths[row]) for row in rows]
        pairs.append({"paths": both, "distance": distance, "across_splits": len(splits) > 1})
    leaks = [pair for pair in pairs if pair["across_splits"]]
    shown: list[Any] = leaks[:top] + [pair for pair in pairs if not pair["across_splits"]][:top]
    across = f"of which {len(leaks):,} across splits" if any(split_of) else "with no split folders"
    print(f"{len(pairs):,} pair(s) of near-duplicates, {across}:")
    for pair in shown:
        mark = "  (across splits)" * pair["across_splits"]
        print(f"  {pair['distance']:.3f}  {'  '.join(pair['paths'])}{mark}")

    oddness = others.distances.mean(1)
    oddest = [(float(oddness[row]), paths[row]) for row in np.argsort(-oddness)[:top]]
    print("The oddest shapes:", *(f"  {d:.3f}  {path}" for d, path in oddest), sep="\n")
    drawn = [
        (f"pair {n}: {Path(p).name}", Path(p))
        for n, pair in enumerate(shown, 1)
        for p in pair["paths"]
    ]
    drawn += [(f"odd: {path.name}", path) for _, path in oddest]
    listed = [{"path": str(path), "distance": distance} for distance, path in oddest]
    return {"duplicates": pairs, "oddest": listed}, drawn


def _draw(model: Model, drawn: Drawn, columns: str | None, output: Path) -> None:
    files = CloudFiles([path for _, path in drawn], columns).for_model(model)
    panels = feature_panels(
        model, [cloud for _, cloud in files.read("Drawing")], [title for title, _ in drawn]
    )
    with replacing(output) as draft:
        pictures.save_clouds(panels, draft)
    print(f"Wrote {output}")
