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
from point2vec.data.split_folders import splits_of
from point2vec.evaluation.similarity import ShapeIndex, close_pairs
from point2vec.formats import cloud_state
from point2vec.model.model import Model
from point2vec.utils.errors import require
from point2vec.utils.files import cache_home, keep, replacing, write_json

WITHIN = 0.15
_MOST_PANELS = 36
Record = dict[str, Any]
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
    folder = options.folder
    output = options.output
    require(folder.is_dir(), f"{folder}: is not a folder.")
    if options.within is not None:
        require(not options.to, "--within is for duplicates, without --to.")
        require(options.within >= 0, "--within must not be negative.")
    if output is not None:
        picture_check(output, CLOUD_SUFFIXES)
    is_output = earlier_outputs("similar", output, options.json)
    files = CloudFiles.find([folder], options, is_output)
    inputs = [options.checkpoint, *files.paths]
    query_files = None
    if options.to:
        query_files = CloudFiles.find(options.to, options, is_output)
        inputs += query_files.paths
    Outputs(inputs, "similar", options.overwrite).claim(options.json, output)
    model = load_model(options)
    model.manifest.require_objects("`similar`")

    queries = None
    if query_files is not None:  # first, so that a bad query is reported at once
        queries = query_files.all_rows(model, model.embed, options.batch_size)
    paths, embeddings = embed_folder(model, folder, files, options.batch_size)
    require(len(paths) > 1, f"{folder}: holds one shape, and a search needs two or more.")
    index = ShapeIndex(embeddings)
    if queries is None:
        results, drawn = _survey(index, paths, options)
    else:
        query_paths, query_embeddings = queries
        results, drawn = _search(index, paths, query_paths, query_embeddings, options.top)
    if options.json:
        write_json(options.json, results)
    if output is not None:
        _draw(model, files, drawn[:_MOST_PANELS], output)


def _draw(model: Model, files: CloudFiles, drawn: Drawn, output: Path) -> None:
    titles = [title for title, _ in drawn]
    paths = [path for _, path in drawn]
    drawn_files = CloudFiles(paths, files.options)
    clouds = [cloud for _, cloud in drawn_files.read(model, "Drawing")]
    panels = feature_panels(model, clouds, titles)
    save_clouds(panels, output)
    print(f"Wrote {output}")


def _search(
    index: ShapeIndex, paths: list[Path], queries: list[Path], embeddings: np.ndarray, top: int
) -> tuple[Any, Drawn]:
    """The nearest shapes to each query, which may itself be in the collection."""
    all_distances, all_rows = index.nearest(embeddings, top + 1)
    results = []
    drawn = []
    for query, distances, rows in zip(queries, all_distances, all_rows, strict=True):
        matches = []
        for distance, row in zip(distances, rows, strict=True):
            path = paths[row]
            if not path.samefile(query):
                matches.append((float(distance), path))
        matches = matches[:top]
        nearest = _list_matches(f"Nearest to {query}:", matches)
        results.append({"path": str(query), "nearest": nearest})
        drawn.append((f"query: {query.name}", query))
        for distance, path in matches:
            title = f"{distance:.2f}: {path.name}"
            drawn.append((title, path))
    return results, drawn


def _list_matches(heading: str, matches: list[tuple[float, Path]]) -> list[Record]:
    """Print the files with their distances, and return the same as records."""
    print(heading)
    records = []
    for distance, path in matches:
        print(f"  {distance:.3f}  {path}")
        records.append({"path": str(path), "distance": distance})
    return records


def _survey(index: ShapeIndex, paths: list[Path], options: argparse.Namespace) -> tuple[Any, Drawn]:
    """The near-duplicates and the oddest shapes of the collection."""
    distances, neighbours = index.nearest_others()
    within = WITHIN if options.within is None else options.within
    splits = splits_of([path.relative_to(options.folder) for path in paths])
    duplicates = []
    for distance, first, second in close_pairs(distances, neighbours, within):
        pair_splits = {splits[first], splits[second]} - {None}
        pair = {
            "paths": [str(paths[first]), str(paths[second])],
            "distance": distance,
            "across_splits": len(pair_splits) > 1,
        }
        duplicates.append(pair)
    drawn = _print_duplicates(duplicates, options.top, has_splits=any(splits))

    oddness = distances.mean(1)
    oddest = []
    for row in np.argsort(-oddness)[: options.top]:
        path = paths[row]
        oddest.append((float(oddness[row]), path))
        drawn.append((f"odd: {path.name}", path))
    odd_records = _list_matches("The oddest shapes:", oddest)
    return {"duplicates": duplicates, "oddest": odd_records}, drawn


def _print_duplicates(pairs: list[Record], top: int, has_splits: bool) -> Drawn:
    """The closest pairs across splits come first, since they leak into a score."""
    leaks = []
    others = []
    for pair in pairs:
        if pair["across_splits"]:
            leaks.append(pair)
        else:
            others.append(pair)
    remark = "with no split folders"
    if has_splits:
        remark = f"of which {len(leaks):,} across splits"
    print(f"{len(pairs):,} pair(s) of near-duplicates, {remark}:")
    drawn = []
    closest = leaks[:top] + others[:top]
    for number, pair in enumerate(closest, 1):
        first, second = pair["paths"]
        line = f"  {pair['distance']:.3f}  {first}  {second}"
        if pair["across_splits"]:
            line += "  (across splits)"
        print(line)
        for path in (Path(first), Path(second)):
            title = f"pair {number}: {path.name}"
            drawn.append((title, path))
    return drawn


# Each file's embedding is remembered, so that a search embeds only what is new or has changed.


def embed_folder(
    model: Model, folder: Path, files: CloudFiles, batch_size: int
) -> tuple[list[Path], np.ndarray]:
    """The readable files of `folder`, and a row for each."""
    source = [str(folder.resolve()), files.options.columns, _digest(model)]
    store = cache_home("embeddings", source) / "rows.npz"
    keys = {}
    for path in files.paths:
        name = str(path.relative_to(folder))
        keys[path] = json.dumps([name, *cloud_state(path)])
    keep(store)
    known = _read(store)
    new_paths = [path for path in files.paths if keys[path] not in known]
    if new_paths:
        print(f"Embedding {len(new_paths):,} file(s) into {store.parent}", file=sys.stderr)
        others = len(files.paths) - len(new_paths)
        new_files = replace(files, paths=new_paths, others=others)
        known_before = len(known)
        try:
            for path, row in new_files.rows(model, model.embed, batch_size):
                known[keys[path]] = row
        finally:  # a bad file or a Ctrl-C does not cost the work so far
            if len(known) > known_before:
                current_keys = [key for key in keys.values() if key in known]
                _write(store, {key: known[key] for key in current_keys})
    paths = [path for path in files.paths if keys[path] in known]
    rows = [known[keys[path]] for path in paths]
    return paths, np.stack(rows)


def _digest(model: Model) -> str:
    digest = hashlib.sha256(model.manifest.to_json().encode())
    for weight in model.encoder.state_dict().values():
        digest.update(weight.cpu().numpy().tobytes())
    return digest.hexdigest()


def _read(store: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(store) as arrays:
            keys = json.loads(arrays["keys"].tobytes())
            return dict(zip(keys, arrays["rows"], strict=True))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return {}  # it is built anew


def _write(store: Path, rows: dict[str, np.ndarray]) -> None:
    text = json.dumps(list(rows))
    keys = np.frombuffer(text.encode(), np.uint8)
    stacked = np.stack(list(rows.values()))
    with replacing(store) as temp_path:
        np.savez(temp_path, keys=keys, rows=stacked)
