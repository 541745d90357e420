"""Download published data sets or weights, unpack them and check them."""

import argparse
from pathlib import Path

from point2vec.cli import Parser
from point2vec.cli.inspect import check
from point2vec.data.downloads import DOWNLOADS, USUAL_FOLDER, is_there
from point2vec.data.fetching import installing, is_mirror
from point2vec.utils.errors import UserError, did_you_mean, require, warn


def download_parser() -> Parser:
    parser = Parser("download", __doc__)
    parser.add_argument("names", nargs="+", metavar="NAME", help=", ".join(DOWNLOADS))
    parser.add_argument(
        "--to", type=Path, default=USUAL_FOLDER, help="the folder to put them in (default: data)"
    )
    parser.add_argument(
        "--accept_terms", action="store_true", help="accept their terms of use without being asked"
    )
    parser.add_argument(
        "--from",
        dest="origin",
        metavar="ARCHIVE_OR_URL",
        help="your own zip or tar archive of one data set, or its address; or a folder, or an "
        "address that ends in /, with the published files under their own names",
    )
    return parser


def run_download(arguments: list[str]) -> None:
    options = download_parser().parse_args(arguments)
    requested = [_known_name(name) for name in options.names]
    names = list(dict.fromkeys(requested))  # each once, in order
    folder = options.to.expanduser()
    origin = options.origin
    require(
        origin is None or len(names) == 1 or is_mirror(origin),
        f"--from {origin} is one archive, for {len(names)} data sets. Download them one by one, "
        "or give a folder, or an address that ends in /.",
    )
    missing = []
    for name in names:
        target = folder / DOWNLOADS[name].target
        if not is_there(target):
            missing.append(name)
    if missing:
        _ask_for_consent(missing, folder, options)
    for name in names:
        _install(name, folder, origin, is_missing=name in missing)


def _install(name: str, folder: Path, origin: str | None, is_missing: bool) -> None:
    download = DOWNLOADS[name]
    target = folder / download.target
    if not is_missing:
        print(f"{target} is there already, and is only checked.")
    is_from_publisher = is_missing and origin is None
    with installing(download, folder, origin):
        counts = check(target)
        differences = download.differences(counts)
        require(
            not (differences and is_from_publisher),
            f"{download.title}: the download has {differences}, so it is not the published "
            "data. Give a copy that you trust with --from.",
        )
    if differences:
        warn(f"{target}: has {differences}. Scores on it cannot be compared with a paper's.")


def _known_name(text: str) -> str:
    name = text.lower().replace("-", "_")
    require(
        name in DOWNLOADS,
        f"There is no download {text!r}.{did_you_mean(name, DOWNLOADS)} "
        f"There are {', '.join(DOWNLOADS)}.",
    )
    return name


def _ask_for_consent(names: list[str], folder: Path, options: argparse.Namespace) -> None:
    for name in names:
        download = DOWNLOADS[name]
        megabytes = download.megabytes
        size = f"{megabytes} MB"
        if megabytes >= 1000:
            size = f"{megabytes / 1000:.1f} GB"
        print(download.title)
        print(f"  About {size} as published, into {folder / download.target}")
        print(f"  {download.terms}", flush=True)
    if options.accept_terms:
        return
    try:
        answer = input("Do you accept these terms? [y/N] ")
    except EOFError as error:
        raise UserError("Nobody is there to accept the terms. Add --accept_terms.") from error
    require(answer.strip().lower() in ("y", "yes"), "The terms were not accepted.")
