"""Reads any checkpoint, export or published file into one form, without running code from it."""

import json
import pickle
import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from point2vec.checkpoints import published
from point2vec.checkpoints.manifest import MANIFEST_KEY, RUN_KEY, Manifest
from point2vec.errors import UserError, require

SUFFIXES = (".ckpt", ".pth", ".pt", ".safetensors")


@dataclass(frozen=True)
class Stored:
    path: Path
    origin: str  # "checkpoint", "export", or the published layout's name
    manifest: Manifest
    weights: dict[str, Tensor]  # under `encoder.`, `head.` and `objective.`
    run: dict[str, Any] | None = None  # how it was trained, for our own checkpoints
    step: int | None = None
    resumable: bool = False

    def load_into(self, module: nn.Module, part: str) -> None:
        """Fill `module` with the weights under `part`. Any mismatch is an error."""
        found = {k: v for k, v in self.weights.items() if k.startswith(f"{part}.")}
        wanted = module.state_dict(prefix=f"{part}.")
        shared = sorted(found.keys() & wanted.keys())
        problems = {
            "missing": sorted(wanted.keys() - found.keys()),
            "unexpected": sorted(found.keys() - wanted.keys()),
            "of another shape": [key for key in shared if found[key].shape != wanted[key].shape],
            "not finite": [key for key in shared if not found[key].isfinite().all()],
        }
        listed = [f"{kind}: {published.some(keys)}" for kind, keys in problems.items() if keys]
        require(not listed, f"{self.path}: its weights do not fit. Keys {'; '.join(listed)}.")
        module.load_state_dict({key.removeprefix(f"{part}."): v for key, v in found.items()})


def read_stored(file: str | PathLike[str]) -> Stored:
    path = Path(file).expanduser()
    require(not path.is_dir(), f"{path}: is a folder. A run's model is its checkpoints/last.ckpt.")
    require(path.is_file(), f"{path}: no such checkpoint.")
    if path.suffix.lower() == ".safetensors":
        return _read_export(path)
    contents = load_restricted(path)
    if MANIFEST_KEY not in contents:
        return Stored(path, *published.convert(contents, path))
    manifest = Manifest.from_json(contents[MANIFEST_KEY], path)
    try:
        run, step = json.loads(contents[RUN_KEY]), contents["global_step"]
        weights, resumable = dict(contents["state_dict"]), "optimizer_states" in contents
    except (KeyError, ValueError, TypeError) as error:
        raise UserError(f"{path}: is an incomplete checkpoint ({error!r}).") from error
    return Stored(path, "checkpoint", manifest, weights, run, step, resumable)


def load_restricted(path: Path) -> dict[str, Any]:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise anything
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise UserError(
                f"{path}: is refused, since it needs unrestricted unpickling ({needed[1]}), which "
                "can run any code. Save its weights and plain settings alone, and load that."
            ) from error
        cause = error.strerror if isinstance(error, OSError) else type(error).__name__
        raise UserError(f"{path}: is truncated, damaged or no checkpoint ({cause}).") from error
    require(isinstance(contents, dict), f"{path}: is not a checkpoint.")
    return contents


def _read_export(path: Path) -> Stored:
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            weights = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path}: is truncated, damaged or not safetensors ({error}).") from error
    require(MANIFEST_KEY in metadata, f"{path}: has no manifest; `point2vec export` writes one.")
    return Stored(path, "export", Manifest.from_json(metadata[MANIFEST_KEY], path), weights)
