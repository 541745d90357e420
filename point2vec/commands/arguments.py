"""Arguments that several commands take."""

import argparse
import difflib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from point2vec.atomic import write_text
from point2vec.datasets.layouts.folder import cloud_files
from point2vec.errors import UserError, require
from point2vec.inference.model import Model, load


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def column(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, **options: Any) -> None:
        super().__init__(
            f"point2vec {command}", description=description, allow_abbrev=False, **options
        )

    def error(self, message: str) -> NoReturn:
        unknown = message.removeprefix("unrecognized arguments: ").split()[0]
        hint = did_you_mean(unknown, self._option_string_actions) if unknown[0] == "-" else ""
        raise UserError(f"{message}.{hint} See `{self.prog} --help`.")

    def add_checkpoint(self) -> None:
        self.add_argument("checkpoint", type=Path, help="a checkpoint, export or published file")

    def add_model(self) -> None:
        self.add_checkpoint()
        self.add_argument("--device", default="auto", help="such as cpu or cuda:1 (default: auto)")
        self.add_up_axis()

    def add_up_axis(self) -> None:
        self.add_argument(
            "--up_axis", choices="xyz", help="the files' up axis (default: the checkpoint's)"
        )

    def add_files(self) -> None:
        self.add_argument("paths", type=Path, nargs="+", help="point cloud files, or folders")
        self.add_skipping()

    def add_skipping(self) -> None:
        self.add_argument(
            "--skip_bad_files", action="store_true", help="leave out unreadable files and warn"
        )

    def add_batch_size(self) -> None:
        self.add_argument(
            "--batch_size", type=positive, default=32, help="clouds at once (default: 32)"
        )

    def add_json(self) -> None:
        self.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def load_model(options: argparse.Namespace) -> Model:
    return load(options.checkpoint, options.device, up_axis=options.up_axis)


def list_files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        require(path.exists(), f"{path}: does not exist.")
        found = cloud_files(path) if path.is_dir() else [path]
        require(found, f"{path}: holds no point cloud files.")
        files += found
    return files


def check_output(path: Path, suffixes: Iterable[str], inputs: Iterable[Path] = ()) -> None:
    """Refuse a bad output name before the work, not after it."""
    require(
        path.suffix.lower() in suffixes,
        f"{path}: the output's name must end in {' or '.join(sorted(suffixes))}.",
    )
    require(
        not (path.exists() and any(path.samefile(given) for given in inputs if given.exists())),
        f"{path}: is an input, and would be overwritten. Choose another output.",
    )


def write_json(path: Path | None, results: Any) -> None:
    if path is not None:
        write_text(path, json.dumps(results, indent=1) + "\n")
