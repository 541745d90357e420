"""Say what a data folder, a point cloud file or a checkpoint holds, and what is wrong with it."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from point2vec.checkpoints import stored
from point2vec.commands.arguments import Parser, column
from point2vec.datasets import layouts
from point2vec.datasets.catalog import Request
from point2vec.datasets.corpus import bad_files, pack_all
from point2vec.datasets.episodes import holds_published_episodes
from point2vec.datasets.preparation import MOST_POINTS
from point2vec.errors import require
from point2vec.evaluation.tables import aligned
from point2vec.formats import read_cloud
from point2vec.inference.model import build


def parser() -> Parser:
    parser = Parser("inspect", __doc__)
    parser.add_argument("path", help="a data folder, a point cloud file or a checkpoint")
    parser.add_argument("--variant", help="as --data.variant of `fit`")
    parser.add_argument("--label_column", type=column, help="as --data.label_column of `fit`")
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    path = Path(options.path)
    if holds_published_episodes(path):
        print(f"{path}: episodes for `point2vec fewshot`")
        print(
            aligned(
                [
                    (p.name, f"{len(list(p.glob('*.pkl')))} folds")
                    for p in sorted(path.glob("*way_*shot"))
                ]
            )
        )
    elif layouts.exists(options.path):
        _folder(options.path, Request(options.variant, options.label_column))
    elif path.suffix.lower() in stored.SUFFIXES:
        _checkpoint(path)
    else:
        _file(path, options.label_column)


def _folder(data_dir: str, request: Request) -> None:
    catalog = layouts.recognise(data_dir, request)
    packed = pack_all(catalog, "y", None)
    sets = {name: split.clouds for name, split in packed.items() if len(split.clouds)}
    print(f"{data_dir}: {catalog.layout}")
    rows = [
        (name, *((clouds.labels == label).sum() for clouds in sets.values()))
        for label, name in enumerate(catalog.class_names)
    ]
    total = ("all" if rows else "unlabelled", *map(len, sets.values()))
    print(aligned([("class", *sets), *rows, total]))
    if sets:
        sizes = np.concatenate([np.diff(clouds.spans).ravel() for clouds in sets.values()])
        more = " or more" if sizes.max() == MOST_POINTS else ""
        print(f"points a cloud: {sizes.min():,} to {sizes.max():,}{more}", end=", ")
        print(f"median {np.median(sizes):,.0f}")
        seen = {
            part for split in packed.values() for own in split.parts_seen.values() for part in own
        }
        if seen:
            print(f"part labels: {', '.join(map(str, sorted(seen)))}")
    listing = bad_files(catalog, packed)
    require(not listing, listing)
    print("every file can be used")


def _file(path: Path, label_column: int | str | None) -> None:
    cloud = read_cloud(path, label_column)
    low, high = cloud.points.min(0), cloud.points.max(0)
    facts = [("kind", cloud.kind), ("points", f"{len(cloud.points):,}")]
    if cloud.finite is not None:
        facts.append(("not finite", f"{(~cloud.finite).sum():,}"))
    for name, values in (("min", low), ("max", high), ("size", high - low)):
        facts.append((name, " ".join(f"{value:.10g}" for value in values)))
    if cloud.parts is not None:
        facts.append(("part labels", ", ".join(map(str, np.unique(cloud.parts)))))
    print(aligned(facts))


def _checkpoint(path: Path) -> None:
    file = stored.read_stored(path)
    model, manifest = build(file), file.manifest
    facts: list[tuple[str, object]] = [("kind", file.origin), ("task", manifest.task)]
    if file.run is not None:
        facts.append(("step", f"{file.step} of {file.run.get('total_steps')}"))
    facts.append(("parameters", f"{sum(weight.numel() for weight in model.parameters()):,}"))
    facts += asdict(manifest.preprocessing).items()
    for group, settings in (("encoder", manifest.encoder), ("head", manifest.head)):
        if settings is not None:
            facts += [(f"{group}.{name}", value) for name, value in asdict(settings).items()]
    if manifest.class_names:
        facts.append(("classes", ", ".join(manifest.class_names)))
    print(aligned(facts))
