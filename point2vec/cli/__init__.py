"""The entry point, and the arguments that commands share.

It imports only the command that is asked for, so that help is instant.
"""

import argparse
import atexit
import gc
import importlib
import io
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

from point2vec import __version__
from point2vec.cli.streams import unfailing
from point2vec.utils.cpu import configure_threads
from point2vec.utils.errors import Point2VecWarning, UserError, did_you_mean
from point2vec.utils.leftovers import start_tidying
from point2vec.utils.runs import chosen_checkpoint

# Each one's module, which has `run_<command>` and perhaps `<command>_parser`, and its summary.
COMMANDS = {
    "download": ("download", "get a benchmark's data, or the original's pretrained weights"),
    "fit": ("fit", "pretrain or fine-tune, as a config says"),
    "validate": ("evaluate", "evaluate a checkpoint on the validation split"),
    "test": ("evaluate", "evaluate a checkpoint on the test split"),
    "probe": ("probe", "score a frozen encoder on labelled files, or make a model from it"),
    "fewshot": ("fewshot", "few-shot accuracy over 10 folds"),
    "compare": ("compare", "a table and curves of several runs, with mean ± std over their seeds"),
    "embed": ("embed", "a vector for each file, patch or point"),
    "predict": ("predict", "a class or number for each file, or a part or class for each point"),
    "score": ("score", "compare two classified scans or folders: IoU, precision and recall"),
    "similar": ("similar", "the nearest shapes to a query, near-duplicates, and the oddest shapes"),
    "visualize": ("visualize", "pictures of features, parts, classes, errors or embeddings"),
    "export": ("export", "write safetensors or ONNX"),
    "inspect": ("inspect", "what a folder, file or checkpoint holds, and what is wrong with it"),
    "doctor": ("doctor", "versions, devices, and each back end checked and timed"),
}
HELP = (
    "usage: point2vec COMMAND [OPTIONS]\n\nSelf-supervised learning on point clouds.\n\n"
    + "".join(f"  {name:<10} {summary}\n" for name, (_, summary) in COMMANDS.items())
    + "\nTry `point2vec fit -c demo`, or `point2vec COMMAND --help`."
)


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may hold any character
    with unfailing("stderr"):
        try:
            with unfailing("stdout"):
                _run(name, rest, owns_process=arguments is None)
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)


def _run(name: str, arguments: list[str], owns_process: bool) -> None:
    if name in ("-h", "--help", "--version"):
        print(f"point2vec {__version__}" if name == "--version" else HELP)
        return
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or " See `point2vec --help`."
        raise UserError(f"There is no command {name!r}.{hint}")
    configure_threads()
    start_tidying()
    module_name, _ = COMMANDS[name]
    has_trainer = module_name in ("fit", "evaluate", "fewshot")  # which handles signals itself
    with nullcontext() if has_trainer else _tidying_up_on_signals():
        with _never_collected() if owns_process else nullcontext():
            module = importlib.import_module(f"point2vec.cli.{module_name}")
        run_command = getattr(module, f"run_{name}")
        warnings.formatwarning = _format_warning  # after the imports, which set Lightning's
        run_command(arguments)


@contextmanager
def _never_collected() -> Iterator[None]:
    """Walking torch's modules would cost the garbage collector a second, mostly at the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
    if "triton" in sys.modules:  # whose bindings print a page about all that was never collected
        atexit.register(gc.unfreeze)


@contextmanager
def _tidying_up_on_signals() -> Iterator[None]:
    """Python would end at once, and leave its temporary files behind."""
    endings = [signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)]
    is_main = threading.current_thread() is threading.main_thread()
    handled = set()
    for number in endings:
        if is_main and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit_on_signal)
            handled.add(number)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: object = None
) -> str:
    if issubclass(category, Point2VecWarning):
        return f"warning: {message}\n"
    return f"warning: {message} ({filename}:{lineno})\n"


def model_path(text: str) -> Path:
    """A run's folder becomes its checkpoint. A shipped model wins over a folder of its name."""
    from point2vec.model.loading import shipped_models  # imports torch

    if text in shipped_models():
        return Path(text)
    try:
        return chosen_checkpoint(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from error


def _path(text: str) -> Path:
    from point2vec.utils.files import user_path  # slow to import

    return user_path(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(
            f"{text} is not a fraction above 0 and up to 1, such as 0.1"
        )
    return float(text)


def column(text: str) -> int | str:
    """An index, which may count from the end, or else a name."""
    if text.removeprefix("-").isdecimal():
        return int(text)
    return text


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, **options: Any) -> None:
        super().__init__(
            f"point2vec {command}", description=description, allow_abbrev=False, **options
        )
        self.register("type", Path, _path)

    def error(self, message: str) -> NoReturn:
        unknown = message.removeprefix("unrecognized arguments: ").split()[0]
        hint = ""
        if unknown.startswith("-"):
            hint = did_you_mean(unknown, self._option_string_actions)
        raise UserError(f"{message}.{hint} See `{self.prog} --help`.")

    def add_shared(self, *names: str) -> None:
        for name in names:
            self.add_argument(name, **_SHARED[name])


# The arguments that mean the same in every command that has them.
_SHARED: dict[str, dict[str, Any]] = {
    "checkpoint": {
        "type": model_path,
        "help": "a checkpoint or export, a run's folder, a folder of runs for its newest, "
        "point2vec-base, or hf://OWNER/REPO/FILE",
    },
    "paths": {"type": Path, "nargs": "+", "help": "point cloud files, or folders"},
    "--encoder": {
        "metavar": "MODULE.CLASS",
        "help": "your own encoder class, if the model has one",
    },
    "--layers": {
        "metavar": "last|all|0,2",
        "help": "the layers to take features from and join, where 0 is the patch embedding and n "
        "the n-th block (default: those that the model was written with, or else all in "
        "`probe` and last elsewhere)",
    },
    "--teacher": {
        "action": "store_true",
        "help": "take the weights of the checkpoint's EMA teacher, in place of the student's",
    },
    "--device": {"default": "auto", "help": "such as cpu or cuda:1 (default: auto)"},
    "--up_axis": {
        "choices": ["x", "y", "z", "any"],
        "help": "the files' up axis, or any for unknown poses (default: the checkpoint's)",
    },
    "--drop_strays": {
        "action": argparse.BooleanOptionalAction,
        "help": "keep stray points from the encoder (default: yes, but in a benchmark only if the "
        "model was trained so)",
    },
    "--columns": {
        "help": "the columns of text, array and raw binary files: all of their names, such as "
        "id,x,y,z, or the indices of x, y and z, such as 1,2,3"
    },
    "--unit": {
        "choices": ["m", "ft", "cm", "mm"],
        "help": "for scenes: the unit of files that state none (default: m, if that is plausible)",
    },
    "--labels": {
        "metavar": "TABLE",
        "help": "a CSV file with each file's class, and perhaps its split",
    },
    "--variant": {"help": "as --data.variant of `fit`"},
    "--category": {"help": "for a segmenter of several categories: which one"},
    "--skip_bad_files": {"action": "store_true", "help": "leave out unreadable files and warn"},
    "--batch_size": {
        "type": positive,
        "help": "clouds at once (default: 32, or 4 of a scene on a CPU)",
    },
    "--corruptions": {
        "type": Path,
        "nargs": "?",
        "const": True,
        "metavar": "FOLDER",
        "help": "also score ModelNet-C's corruptions: its published files, or else drawn by seed",
    },
    "--json": {"type": Path, "metavar": "FILE", "help": "also write the results here"},
    "--overwrite": {"action": "store_true", "help": "replace any existing output, but no input"},
}
MODEL = "checkpoint", "--encoder", "--up_axis", "--drop_strays"
FEATURES = "--layers", "--teacher"
READING = "--columns", "--skip_bad_files"
