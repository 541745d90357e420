"""Arguments that several commands take."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, get_args

from point2vec.atomic import replacing
from point2vec.datasets.preparation import Axis
from point2vec.errors import UserError, did_you_mean
from point2vec.inference.cloud_files import CloudFiles
from point2vec.inference.model import Model, load


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a share above 0 and up to 1, such as 0.1")
    return float(text)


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
        self.add_argument(
            "checkpoint",
            type=Path,
            help="a checkpoint or export, point2vec-small, or hf://OWNER/REPO/FILE",
        )
        self.add_encoder()

    def add_encoder(self) -> None:
        self.add_argument(
            "--encoder",
            metavar="MODULE.CLASS",
            help="your own encoder class, if the model was trained with one",
        )

    def add_model(self) -> None:
        self.add_checkpoint()
        self.add_argument("--device", default="auto", help="such as cpu or cuda:1 (default: auto)")
        self.add_up_axis()
        self.add_drop_strays()

    def add_up_axis(self) -> None:
        self.add_argument(
            "--up_axis",
            choices=get_args(Axis),
            help="the files' up axis, or any for unknown poses (default: the checkpoint's)",
        )

    def add_drop_strays(self) -> None:
        self.add_argument(
            "--drop_strays",
            action=argparse.BooleanOptionalAction,
            help="keep stray points from the encoder (default: as the model was trained)",
        )

    def add_files(self) -> None:
        self.add_argument("paths", type=Path, nargs="+", help="point cloud files, or folders")
        self.add_columns()
        self.add_skipping()

    def add_columns(self) -> None:
        self.add_argument(
            "--columns",
            help="the columns of text, array and raw binary files: all of their names, such as "
            "id,x,y,z, or the indices of x, y and z, such as 1,2,3",
        )

    def add_labels(self) -> None:
        self.add_argument(
            "--labels",
            metavar="TABLE",
            help="a CSV file with a file, its class and perhaps its split on each row",
        )

    def add_skipping(self) -> None:
        self.add_argument(
            "--skip_bad_files", action="store_true", help="leave out unreadable files and warn"
        )

    def add_batch_size(self, default: int | None = 32, more: str = "") -> None:
        self.add_argument(
            "--batch_size",
            type=positive,
            default=default,
            help=f"clouds at once (default: 32{more})",
        )

    def add_corruptions(self) -> None:
        self.add_argument(
            "--corruptions",
            type=Path,
            nargs="?",
            const=True,
            metavar="FOLDER",
            help="also score ModelNet-C's corruptions: its published files, or else drawn by seed",
        )

    def add_json(self) -> None:
        self.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def load_model(options: argparse.Namespace) -> Model:
    return load(
        options.checkpoint,
        options.device,
        up_axis=options.up_axis,
        encoder=options.encoder,
        drop_strays=options.drop_strays,
    )


def list_inputs(options: argparse.Namespace, is_output: Callable[[Path], bool]) -> CloudFiles:
    return CloudFiles.find(options.paths, options.columns, options.skip_bad_files, is_output)


def write_json(path: Path | None, results: Any) -> None:
    if path is not None:
        with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
            json.dump(results, file, indent=1)
            file.write("\n")
