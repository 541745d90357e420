"""Finds any checkpoint, export or published file, and reads it without running code from it."""

import errno
import json
import pickle
import re
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from point2vec.cloud import Channel, count_columns
from point2vec.data.downloads import how_to_get
from point2vec.model.manifest import (
    MANIFEST_KEY,
    RUN_KEY,
    SEEN_KEY,
    SETTINGS_KEY,
    UPDATES_KEY,
    Manifest,
    upgrade,
)
from point2vec.model.published import convert_published, first_few
from point2vec.model.seen import TrainingRecord
from point2vec.model.teachers import teacher_weights
from point2vec.nn.encoder import ENCODERS, Encoder, TransformerEncoderConfig, build_encoder
from point2vec.nn.heads import ClassifierConfig, SegmenterConfig
from point2vec.nn.lora import ADAPTER_KEYS, merge_adapters
from point2vec.nn.scene_head import SceneHeadConfig
from point2vec.utils.errors import UserError, did_you_mean, import_extra, require
from point2vec.utils.runs import newest_checkpoint

_BYTES_OF_KEYS = 500  # at least, for the names of one block's weights
SUFFIXES = (".ckpt", ".pth", ".pt", ".safetensors")
_CHEAP_TO_BUILD = 1_000_000  # weights; any mismatch in such a model is then listed by key
WEIGHTS = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class ModelFile:
    path: Path
    origin: str  # "checkpoint", "export", or the published layout's name
    manifest: Manifest
    weights: dict[str, Tensor]  # under `encoder.`, `head.` and `objective.`
    run: dict[str, Any] | None = None  # what `point2vec fit` needs to resume it
    step: int = 0
    resumable: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # it was trained with, by dotted key
    seen: TrainingRecord = field(default_factory=TrainingRecord)
    teacher_updates: int = 1

    @property
    def taught(self) -> np.ndarray:
        """The fingerprints of the clouds whose labels the encoder has learnt."""
        return (TrainingRecord() if self.manifest.task == "pretrain" else self.seen).trained

    def merged(self) -> "ModelFile":
        """With any LoRA adapters added into the weights."""
        if not any(key.endswith(ADAPTER_KEYS) for key in self.weights):
            return self
        try:
            return replace(self, weights=merge_adapters(self.weights))
        except (KeyError, RuntimeError) as error:
            raise UserError(f"{self.path}: its adapters do not fit ({error}).") from error

    def with_teacher(self) -> "ModelFile":
        """With the EMA teacher's weights in place of the student's.

        Parts that the teacher shares with the student, such as point2vec's tokenizer, stay.
        """
        return replace(self, weights=self.weights | teacher_weights(self.weights, self.path))

    def with_channels(self, channels: tuple[Channel, ...]) -> "ModelFile":
        """The same encoder, taking further channels after its own. At first it ignores them."""
        own = self.manifest.preprocessing.channels
        if channels == own:
            return self
        with torch.random.fork_rng(devices=[]):
            encoder = build_encoder(self.manifest.encoder, count_columns(own))
            self.load_into(encoder, "encoder")
            encoder.add_channels(count_columns(channels[len(own) :]))
        return replace(self, weights=encoder.state_dict(prefix="encoder."))

    def require_same_head(self, ours: Manifest) -> None:
        theirs = self.manifest
        require(
            ours.preprocessing.channels == theirs.preprocessing.channels,
            f"{self.path}: data.channels cannot change here. To add some to its encoder, start a "
            "new run from it with --model.pretrained_ckpt_path.",
        )
        heads = [asdict(head) if head else {} for head in (ours.head, theirs.head)]
        for name in heads[0].keys() - {"dropout"}:
            require(
                heads[0][name] == heads[1][name],
                f"{self.path}: its model.head.{name} is {heads[1][name]}, not {heads[0][name]}.",
            )
        # A published classifier stores no class names, so only their number can be compared.
        by_count = self.origin.startswith("published") and ours.task == "classify"
        require(
            len(ours.class_names) == len(theirs.class_names)
            and (by_count or (ours.class_names, ours.parts) == (theirs.class_names, theirs.parts)),
            f"{self.path}: was trained on other classes or parts than this data has. Its "
            f"{len(theirs.class_names)} classes: {', '.join(theirs.class_names)}. The data's "
            f"{len(ours.class_names)}: {', '.join(ours.class_names)}.",
        )

    def load_into(self, module: nn.Module, part: str, fresh_adapters: bool = False) -> None:
        """Fill `module` with the weights under `part`. Any mismatch is an error."""
        found = {k: v for k, v in self.weights.items() if k.startswith(f"{part}.")}
        wanted = module.state_dict(prefix=f"{part}.")
        if fresh_adapters:
            found |= {key: value for key, value in wanted.items() if key.endswith(ADAPTER_KEYS)}
        shared = sorted(found.keys() & wanted.keys())
        problems = {
            "missing": sorted(wanted.keys() - found.keys()),
            "unexpected": sorted(found.keys() - wanted.keys()),
            "of another shape": [key for key in shared if found[key].shape != wanted[key].shape],
            "not finite": [key for key in shared if not found[key].isfinite().all()],
        }
        listed = [f"{kind}: {first_few(keys)}" for kind, keys in problems.items() if keys]
        require(not listed, f"{self.path}: its weights do not fit. Keys {'; '.join(listed)}.")
        module.load_state_dict({key.removeprefix(f"{part}."): v for key, v in found.items()})


def read_model_file(
    file: str | PathLike[str], encoder: type[Encoder] | str | None = None
) -> ModelFile:
    """`encoder` is the user's class or its import path, for a file that was trained with one."""
    path, name = locate(file), None if encoder is None else ENCODERS.admit(encoder)
    read = _read_export if path.suffix.lower() == ".safetensors" else _read_checkpoint
    stored = read(path, name)
    require(
        _least_weights(stored.manifest) <= max(path.stat().st_size, _CHEAP_TO_BUILD),
        f"{path}: its manifest describes a far larger model than the file holds. It is damaged.",
    )
    return stored


def _read_checkpoint(path: Path, encoder: str | None) -> ModelFile:
    contents = load_restricted(path)
    if MANIFEST_KEY not in contents:
        none_of_ours = TrainingRecord(trained=np.zeros(1, np.int64))
        stored = ModelFile(path, *convert_published(contents, path), seen=none_of_ours)
        name = stored.manifest.encoder.name
        require(encoder in (None, name), f"{path}: its encoder is the built-in {name}.")
        return stored
    manifest = Manifest.from_json(contents[MANIFEST_KEY], path, encoder)
    try:
        upgrade(contents)
        run = json.loads(contents[RUN_KEY]) if RUN_KEY in contents else None
        settings = dict(run["settings"] if run else json.loads(contents[SETTINGS_KEY]))
        weights, step = dict(contents["state_dict"]), int(contents["global_step"])
        seen = TrainingRecord.from_tensors(contents.get(SEEN_KEY, {}), path)
        updates = int(contents.get(UPDATES_KEY, 0))
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: is an incomplete checkpoint ({error!r}).") from error
    resumable = run is not None and "optimizer_states" in contents
    return ModelFile(
        path, "checkpoint", manifest, weights, run, step, resumable, settings, seen, updates
    )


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
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # not a seek
            raise UserError(f"{path}: cannot be read ({error.strerror}).") from error
        cause = type(error).__name__
        raise UserError(f"{path}: is truncated, damaged or no checkpoint ({cause}).") from error
    require(isinstance(contents, dict), f"{path}: is not a checkpoint.")
    return contents


def _read_export(path: Path, encoder: str | None) -> ModelFile:
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            weights = {name: file.get_tensor(name) for name in names}
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error}).") from error
    except SafetensorError as error:
        raise UserError(f"{path}: is truncated, damaged or not safetensors ({error}).") from error
    require(MANIFEST_KEY in metadata, f"{path}: has no manifest; `point2vec export` writes one.")
    manifest = Manifest.from_json(metadata[MANIFEST_KEY], path, encoder)
    return ModelFile(
        path, "export", manifest, weights, seen=TrainingRecord.from_tensors(weights, path)
    )


def _least_weights(manifest: Manifest) -> float:
    """A lower bound on the model's size, known without building it."""
    config, head, classes = manifest.encoder, manifest.head, len(manifest.class_names)
    count: float = config.dim
    if isinstance(config, TransformerEncoderConfig):
        hidden, features, wide = config.pointnet_widths
        count = hidden * features + (features + config.dim) * wide
        count += config.position_width * config.dim
        count += config.depth * (config.dim**2 * (4 + config.mlp_ratio) + _BYTES_OF_KEYS)
    if isinstance(head, ClassifierConfig):
        width = head.width if head.kind == "mlp" else 1
        count += width**2 + width * classes
    elif isinstance(head, SegmenterConfig):
        labels = len({label for own in manifest.parts or () for label in own})
        count += head.width**2 / 2 + (head.width / 2 + classes / 8) * labels
    elif isinstance(head, SceneHeadConfig):
        count += head.depth * (head.width**2 + _BYTES_OF_KEYS) + head.width * classes
        count += 100 * head.wide_view**2
    return count + count_columns(manifest.preprocessing.channels)


# From a path, the name of a model that ships, or an address on the Hugging Face Hub, to a file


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
    if path.is_dir():
        return newest_checkpoint(path)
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
