"""Find a folder's shapes that are most like a query, or its near-duplicates and oddest shapes."""

import argparse
import hashlib
import json
import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.cli import MODEL, READING, Parser, positive
from point2vec.cli.files import CloudFiles, Outputs, earlier_outputs, load_model
from point2vec.cli.pictures import CLOUD_SUFFIXES, picture_check, save_clouds
from point2vec.cli.pictures.panels import feature_panels
from point2vec.data.catalog import split_in
from point2vec.evaluation.similarity import ShapeIndex, close_pairs
from point2vec.formats import cloud_state
from point2vec.model.model import Model
from point2vec.utils.errors import require
from point2vec.utils.files import cache_home, keep, replacing, write_json

WITHIN = 0.15
_MOST_PANELS = 36
Drawn = list[tuple[str, Path]]  # a title and a file for each panel


def similar_parser() -> Parser:
    parser = Parser("similar", __doc__)
    parser.add_shared(*MODEL, "--device", *READING, "--batch_size", "--json", "--overwrite")
    parser.add_argument("folder", type=Path, help="the point cloud files to search")
    parser.add_argument("--to", type=Path, nargs="+", metavar="FILE", help="the queries")
    parser.add_argument("--top", type=positive, default=5, help="results to print (default: 5)")
    parser.add_argument(
        "--within",
        type=float,
        help=f"how near duplicates are, where unrelated shapes are 1 apart (default: {WITHIN})",
    )
    parser.add_argument("-o", "--output", type=Path, help="also draw them: a .png, .html or .ply")
    parser.set_defaults(batch_size=32)
    return parser


def run_similar(arguments: list[str]) -> None:
    options = similar_parser().parse_args(arguments)
    output = options.output
    require(options.folder.is_dir(), f"{options.folder}: is not a folder.")
    require(options.within is None or not options.to, "--within is for duplicates, without --to.")
    require(options.within is None or options.within >= 0, "--within must not be negative.")
    if output is not None:
        picture_check(output, CLOUD_SUFFIXES)
    is_earlier = earlier_outputs("similar", output, options.json)
    files = CloudFiles.find([options.folder], options, is_earlier)
    queries = CloudFiles.find(options.to, options, is_earlier) if options.to else None
    inputs = [options.checkpoint, *files.paths, *(queries.paths if queries else ())]
    Outputs(inputs, "similar", options.overwrite).claim(options.json, output)
    model = load_model(options)
    model.manifest.require_objects("`similar`")

    asked = queries and queries.all_rows(model, model.embed, options.batch_size)
    paths, embeddings = embed_folder(model, options.folder, files, options.batch_size)
    require(len(paths) > 1, f"{options.folder}: holds one shape, and a search needs two or more.")
    index = ShapeIndex(embeddings)
    results, drawn = (
        _nearest(index, paths, *asked, options.top) if asked else _survey(index, paths, options)
    )
    if options.json:
        write_json(options.json, results)
    if output is not None:
        titles, shown = zip(*drawn[:_MOST_PANELS], strict=True)
        clouds = CloudFiles([*shown], files.options).read(model, "Drawing")
        save_clouds(feature_panels(model, [cloud for _, cloud in clouds], titles), output)
        print(f"Wrote {output}")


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
    (distances, nearest), top = index.nearest_others(), options.top
    within = WITHIN if options.within is None else options.within
    pairs, split_of = [], [split_in(path.relative_to(options.folder)) for path in paths]
    for distance, *rows in close_pairs(distances, nearest, within):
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

    oddness = distances.mean(1)
    oddest = [(float(oddness[row]), paths[row]) for row in np.argsort(-oddness)[:top]]
    print("The oddest shapes:", *(f"  {d:.3f}  {path}" for d, path in oddest), sep="\n")
    twins = [(n, Path(path)) for n, pair in enumerate(shown, 1) for path in pair["paths"]]
    drawn = [(f"pair {n}: {path.name}", path) for n, path in twins]
    drawn += [(f"odd: {path.name}", path) for _, path in oddest]
    listed = [{"path": str(path), "distance": distance} for distance, path in oddest]
    return {"duplicates": pairs, "oddest": listed}, drawn


# Each file's embedding is remembered, so that a search embeds only what is new or has changed.


def embed_folder(
    model: Model, folder: Path, files: CloudFiles, batch_size: int
) -> tuple[list[Path], np.ndarray]:
    """The readable files of `folder`, and a row for each."""
    weights = hashlib.sha256(model.manifest.to_json().encode())
    for weight in model.encoder.state_dict().values():
        weights.update(weight.cpu().numpy().tobytes())
    source = [str(folder.resolve()), files.options.columns, weights.hexdigest()]
    store = cache_home("embeddings", source) / "rows.npz"
    keys = {x: json.dumps([str(x.relative_to(folder)), *cloud_state(x)]) for x in files.paths}
    keep(store)
    known = _read(store)
    if new := [path for path in files.paths if keys[path] not in known]:
        print(f"Embedding {len(new):,} file(s) into {store.parent}", file=sys.stderr)
        fresh = replace(files, paths=new, others=len(files.paths) - len(new))
        before = len(known)
        try:
            for path, row in fresh.rows(model, model.embed, batch_size):
                known[keys[path]] = row
        finally:  # a bad file or a Ctrl-C does not cost the work so far
            if len(known) > before:
                _write(store, {key: known[key] for key in keys.values() if key in known})
    paths = [path for path in files.paths if keys[path] in known]
    return paths, np.stack([known[keys[path]] for path in paths])


def _read(store: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(store) as arrays:
            return dict(zip(json.loads(arrays["keys"].tobytes()), arrays["rows"], strict=True))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return {}  # it is built anew


def _write(store: Path, rows: dict[str, np.ndarray]) -> None:
    keys = np.frombuffer(json.dumps(list(rows)).encode(), np.uint8)
    with replacing(store) as draft:
        np.savez(draft, keys=keys, rows=np.stack(list(rows.values())))
