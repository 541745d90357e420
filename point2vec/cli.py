"""The entry point. It imports only the command that is asked for, so that help is instant."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence

from point2vec import __version__
from point2vec.errors import Point2VecWarning, UserError, did_you_mean

COMMANDS = {
    "download": "get a benchmark's data, or the original's pretrained weights",
    "fit": "pretrain or fine-tune, as a config says",
    "validate": "evaluate a checkpoint on the validation split",
    "test": "evaluate a checkpoint on the test split",
    "probe": "score a frozen encoder on labelled files, or make a classifier from it",
    "fewshot": "few-shot accuracy over 10 folds",
    "compare": "a table and curves of several runs, with mean ± std over their seeds",
    "embed": "a vector for each file, patch or point",
    "predict": "a class for each file, or a part or class for each point",
    "similar": "the nearest shapes to a query, near-duplicates, and the oddest shapes",
    "visualize": "pictures of features, parts, classes, errors or a folder's embeddings",
    "export": "write safetensors or ONNX",
    "inspect": "what a data folder, file or checkpoint holds, and what is wrong with it",
    "doctor": "versions, devices, and each back end checked and timed",
}
HELP = (
    "usage: point2vec COMMAND [OPTIONS]\n\nSelf-supervised learning on point clouds.\n\n"
    + "".join(f"  {name:<10} {summary}\n" for name, summary in COMMANDS.items())
    + "\nTry `point2vec fit -c demo`, or `point2vec COMMAND --help`."
)


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"point2vec {__version__}" if name == "--version" else HELP)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may hold any character
    warnings.formatwarning = _format_warning
    try:
        if name not in COMMANDS:
            hint = did_you_mean(name, COMMANDS) or " See `point2vec --help`."
            raise UserError(f"There is no command {name!r}.{hint}")
        importlib.import_module(f"point2vec.commands.{name}").run(rest)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: object = None
) -> str:
    origin = "" if issubclass(category, Point2VecWarning) else f" ({filename}:{lineno})"
    return f"warning: {message}{origin}\n"
