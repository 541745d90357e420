"""Download published data sets or weights, unpack them and check them."""

import argparse
from pathlib import Path

from point2vec.cli import Parser
from point2vec.cli.inspect import check
from point2vec.data.downloads import DOWNLOADS, USUAL_FOLDER
from point2vec.data.fetching import installing, is_mirror, is_there
from point2vec.utils.errors import UserError, did_you_mean, require, warn


def download_parser() -> Parser:
    parser = Parser("download", __doc__)
    add = parser.add_argument
    add("names", nargs="+", metavar="NAME", help=", ".join(DOWNLOADS))
    add("--to", type=Path, default=USUAL_FOLDER, help="the folder to put them in (default: data)")
    add("--accept_terms", action="store_true", help="accept their terms of use without being asked")
    add(
        "--from",
        dest="origin",
        metavar="ARCHIVE_OR_URL",
        help="your own zip or tar archive of one data set, or its address; or a folder, or an "
        "address that ends in /, with the published files under their own names",
    )
    return parser


def run_download(arguments: list[str]) -> None:
    options = download_parser().parse_args(arguments)
    names = list(dict.fromkeys(map(_known, options.names)))
    folder, origin = options.to.expanduser(), options.origin
    require(
        origin is None or len(names) == 1 or is_mirror(origin),
        f"--from {origin} is one archive, for {len(names)} data sets. Download them one by one, "
        "or give a folder, or an address that ends in /.",
    )
    missing = [name for name in names if not is_there(folder / DOWNLOADS[name].target)]
    if missing:
        _ask(missing, folder, options)
    for name in names:
        download = DOWNLOADS[name]
        target = folder / download.target
        if name not in missing:
            print(f"{target} is there already, and is only checked.")
        with installing(download, folder, origin):
            differences = download.differences(check(target))
            require(
                not (differences and name in missing and origin is None),
                f"{download.title}: the download has {differences}, so it is not the published "
                "data. Give a copy that you trust with --from.",
            )
        if differences:
            warn(f"{target}: has {differences}. Scores on it cannot be compared with a paper's.")


def _known(name: str) -> str:
    spelt = name.lower().replace("-", "_")
    require(
        spelt in DOWNLOADS,
        f"There is no download {name!r}.{did_you_mean(spelt, DOWNLOADS)} "
        f"There are {', '.join(DOWNLOADS)}.",
    )
    return spelt


def _ask(names: list[str], folder: Path, options: argparse.Namespace) -> None:
    for download in map(DOWNLOADS.__getitem__, names):
        size = download.megabytes
        shown = f"{size / 1000:.1f} GB" if size >= 1000 else f"{size} MB"
        print(f"{download.title}\n  About {shown} as published, into {folder / download.target}")
        print(f"  {download.terms}", flush=True)
    if options.accept_terms:
        return
    try:
        answer = input("Do you accept these terms? [y/N] ")
    except EOFError as error:
        raise UserError("Nobody is there to accept the terms. Add --accept_terms.") from error
    require(answer.strip().lower() in ("y", "yes"), "The terms were not accepted.")
