"""From a path, the name of a model that ships, or an address on the Hugging Face Hub, to a file."""

import re
from os import PathLike
from pathlib import Path

from point2vec.errors import UserError, did_you_mean, import_extra, require

WEIGHTS = Path(__file__).parents[1] / "weights"
# A Path has one slash after the colon, and on Windows it has backslashes.
_ON_THE_HUB = re.compile(r"hf://?(?P<repo>[^/]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<file>.+)")


def shipped_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(WEIGHTS.glob("*.safetensors"))}


def is_a_models_name(name: str) -> bool:
    return name in shipped_models() or name.startswith("hf:/")


def locate(name: str | PathLike[str]) -> Path:
    """A file of the user's wins over a shipped model of the same name."""
    if Path(name).as_posix().startswith("hf:/") or str(name) == "hf://":
        return _download(Path(name).as_posix())
    path, shipped = Path(name).expanduser(), shipped_models()
    if not path.is_file() and str(name) in shipped:
        return shipped[str(name)]
    require(not path.is_dir(), f"{path}: is a folder. A run's model is its checkpoints/last.ckpt.")
    require(path.is_file(), f"{path}: no such checkpoint.{did_you_mean(str(name), shipped)}")
    return path


def _download(address: str) -> Path:
    shown, parts = address.replace("hf:/", "hf://", 1), _ON_THE_HUB.fullmatch(address)
    if parts is None:
        raise UserError(
            f"{shown}: expected hf://OWNER/REPO/FILE, or hf://OWNER/REPO@REVISION/FILE."
        )
    hub = import_extra("huggingface_hub", "hub", "Loading from the Hugging Face Hub")
    try:
        return Path(hub.hf_hub_download(parts["repo"], parts["file"], revision=parts["revision"]))
    except Exception as error:  # the hub's own errors, and those of its HTTP library
        cause = " ".join(str(error).split()) or type(error).__name__
        raise UserError(f"{shown}: cannot be downloaded: {cause:.400}") from error
