"""From a path, the name of a model that ships, or an address on the Hugging Face Hub, to a file."""

from os import PathLike
from pathlib import Path

from point2vec.datasets.downloads import how_to_get
from point2vec.errors import UserError, did_you_mean, import_extra, require

WEIGHTS = Path(__file__).parents[1] / "weights"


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
    if not path.is_file():
        advice = how_to_get(path) if path.suffix else did_you_mean(str(name), shipped)
        raise UserError(f"{path}: no such checkpoint.{advice}")
    return path


def _download(address: str) -> Path:
    shown = "hf://" + address[len("hf:/") :]  # a Path keeps only one slash after the colon
    hub = import_extra("huggingface_hub", "hub", "Loading from the Hugging Face Hub")
    expected = f"{shown}: expected hf://OWNER/REPO/FILE, or hf://OWNER/REPO@REVISION/FILE."
    try:
        place = hub.parse_hf_uri(shown)
    except ValueError as error:
        raise UserError(expected) from error
    require(place.path_in_repo and place.type != "bucket", expected)
    try:
        where = {"repo_type": place.type, "revision": place.revision}
        return Path(hub.hf_hub_download(place.id, place.path_in_repo, **where))
    except Exception as error:  # the hub's own errors, and those of its HTTP library
        cause = " ".join(str(error).split()) or type(error).__name__
        raise UserError(f"{shown}: cannot be downloaded: {cause:.400}") from error
