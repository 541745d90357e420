"""Finds any checkpoint, export or published file, and reads it without running code from it."""

import errno
import json
import pickle
import re
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from point2vec.cloud import Channel, count_columns
from point2vec.data.downloads import how_to_get
from point2vec.data.fingerprints import Fingerprints
from point2vec.formats import tensors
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
from point2vec.nn.encoder import Encoder, TransformerEncoderConfig
from point2vec.nn.encoders import ENCODERS, build_encoder
from point2vec.nn.heads import ClassifierConfig, SegmenterConfig
from point2vec.nn.lora import ADAPTER_KEYS, merge_adapters
from point2vec.nn.scene_head import FREE_HEAD_SETTINGS, SceneHeadConfig
from point2vec.utils.errors import UserError, did_you_mean, import_extra, require
from point2vec.utils.runs import newest_checkpoint

SUFFIXES = (".ckpt", ".pth", ".pt", ".safetensors")
WEIGHTS = Path(__file__).parents[1] / "weights"
_BYTES_OF_KEYS = 500  # the names of one block's weights take at least this many
_CHEAP_TO_BUILD = 1_000_000  # weights; any mismatch in such a model is then listed by key


@dataclass(frozen=True)
class ModelFile:
    """The contents of a checkpoint, an export or a published file, in one form."""

    path: Path
    origin: str  # "checkpoint", "export", or the published layout's name
    manifest: Manifest
    weights: dict[str, Tensor]  # under `encoder.`, `head.` and `objective.`
    run: dict[str, Any] | None = None  # what `point2vec fit` needs to resume it
    step: int = 0
    resumable: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # of its training, by dotted key
    seen: TrainingRecord = field(default_factory=TrainingRecord)
    teacher_updates: int = 1

    @property
    def taught(self) -> Fingerprints:
        """The fingerprints of the clouds whose labels the encoder has learnt."""
        if self.manifest.task == "pretrain":
            return Fingerprints()
        return self.seen.trained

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
        """The same encoder with further input channels, which it ignores until it is trained."""
        stored_channels = self.manifest.preprocessing.channels
        if channels == stored_channels:
            return self
        new_channels = channels[len(stored_channels) :]
        with torch.random.fork_rng(devices=[]):
            encoder = build_encoder(self.manifest.encoder, count_columns(stored_channels))
            self.load_into(encoder, "encoder")
            encoder.add_channels(count_columns(new_channels))
        return replace(self, weights=encoder.state_dict(prefix="encoder."))

    def require_same_head(self, manifest: Manifest) -> None:
        """Refuse to load this file's head into a network that is built from `manifest`."""
        stored = self.manifest
        require(
            manifest.preprocessing.channels == stored.preprocessing.channels,
            f"{self.path}: data.channels cannot change here. To add some to its encoder, start a "
            "new run from it with --model.pretrained_ckpt_path.",
        )
        head = asdict(manifest.head) if manifest.head else {}
        stored_head = asdict(stored.head) if stored.head else {}
        for name in head.keys() - set(FREE_HEAD_SETTINGS):
            require(
                head[name] == stored_head[name],
                f"{self.path}: its model.head.{name} is {stored_head[name]}, not {head[name]}.",
            )

        names = manifest.class_names
        stored_names = stored.class_names
        if self.origin.startswith("published") and manifest.task == "classify":
            has_same_labels = len(names) == len(stored_names)  # such a file stores no names
        else:
            has_same_labels = names == stored_names and manifest.parts == stored.parts
        require(
            has_same_labels,
            f"{self.path}: was trained on other classes or parts than this data has. Its "
            f"{len(stored_names)} classes: {', '.join(stored_names)}. The data's "
            f"{len(names)}: {', '.join(names)}.",
        )

    def load_into(self, module: nn.Module, part: str, fresh_adapters: bool = False) -> None:
        """Fill `module` with the weights under `part`. Any mismatch is an error."""
        prefix = f"{part}."
        expected = module.state_dict(prefix=prefix)
        stored = {}
        for key, value in self.weights.items():
            if key.startswith(prefix):
                stored[key] = value
        if fresh_adapters:
            for key, value in expected.items():
                if key.endswith(ADAPTER_KEYS):
                    stored[key] = value
        problems = "; ".join(_mismatches(stored, expected))
        require(not problems, f"{self.path}: its weights do not fit. Keys {problems}.")
        state = {key.removeprefix(prefix): stored[key] for key in stored}
        module.load_state_dict(state)


def _mismatches(stored: dict[str, Tensor], expected: dict[str, Tensor]) -> list[str]:
    """A phrase for each kind of mismatch, with the first few keys of that kind."""
    misshapen = []
    not_finite = []
    for key in sorted(stored.keys() & expected.keys()):
        if stored[key].shape != expected[key].shape:
            misshapen.append(key)
        if not stored[key].isfinite().all():
            not_finite.append(key)
    keys_by_kind = {
        "missing": sorted(expected.keys() - stored.keys()),
        "unexpected": sorted(stored.keys() - expected.keys()),
        "of another shape": misshapen,
        "not finite": not_finite,
    }
    phrases = []
    for kind, keys in keys_by_kind.items():
        if keys:
            phrases.append(f"{kind}: {first_few(keys)}")
    return phrases


def read_model_file(
    file: str | PathLike[str], encoder: type[Encoder] | str | None = None
) -> ModelFile:
    """`encoder` is the user's class or its import path, for a file that was trained with one."""
    path = locate(file)
    encoder_name = None if encoder is None else ENCODERS.admit(encoder)
    if path.suffix.lower() == ".safetensors":
        stored = _read_export(path, encoder_name)
    else:
        stored = _read_checkpoint(path, encoder_name)
    most_weights = max(path.stat().st_size, _CHEAP_TO_BUILD)
    require(
        _least_weights(stored.manifest) <= most_weights,
        f"{path}: its manifest describes a far larger model than the file holds. It is damaged.",
    )
    return stored


def _read_checkpoint(path: Path, encoder: str | None) -> ModelFile:
    contents = load_restricted(path)
    if MANIFEST_KEY not in contents:
        return _read_published(contents, path, encoder)
    manifest = Manifest.from_json(contents[MANIFEST_KEY], path, encoder)
    try:
        upgrade(contents)
        run = None
        if RUN_KEY in contents:
            run = json.loads(contents[RUN_KEY])
        settings = run["settings"] if run else json.loads(contents[SETTINGS_KEY])
        return ModelFile(
            path,
            "checkpoint",
            manifest,
            settings=dict(settings),
            weights=dict(contents["state_dict"]),
            run=run,
            step=int(contents["global_step"]),
            resumable=run is not None and "optimizer_states" in contents,
            seen=TrainingRecord.from_tensors(contents.get(SEEN_KEY, {}), path),
            teacher_updates=int(contents.get(UPDATES_KEY, 0)),
        )
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: is an incomplete checkpoint ({error!r}).") from error


def _read_published(contents: dict[str, Any], path: Path, encoder: str | None) -> ModelFile:
    origin, manifest, weights = convert_published(contents, path)
    name = manifest.encoder.name
    require(encoder in (None, name), f"{path}: its encoder is the built-in {name}.")
    # No fingerprints would mean "not known". This one matches no cloud, so none is held back.
    seen = TrainingRecord(trained=Fingerprints(np.zeros(1, np.int64)))
    return ModelFile(path, origin, manifest, weights, seen=seen)


def is_a_models_file(path: Path) -> bool:
    """By its suffix, except that .pt and .pth are also those of point clouds."""
    suffix = path.suffix.lower()
    if suffix in tensors.SUFFIXES and path.is_file():
        return tensors.is_model(path)
    return suffix in SUFFIXES


def load_restricted(path: Path) -> dict[str, Any]:
    """`torch.load` for tensors and plain values only, with errors that name the cause."""
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise anything
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise UserError(
                f"{path}: is refused, since it needs unrestricted unpickling ({needed[1]}), which "
                "can run any code. Save its weights and plain settings alone, and load that."
            ) from error
        # EINVAL comes from seeking in a truncated file, and is no fault of the disk.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise UserError(f"{path}: cannot be read ({error.strerror}).") from error
        cause = type(error).__name__
        raise UserError(f"{path}: is truncated, damaged or no checkpoint ({cause}).") from error
    require(isinstance(contents, dict), f"{path}: is not a checkpoint.")
    return contents


def _read_export(path: Path, encoder: str | None) -> ModelFile:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            weights = {name: file.get_tensor(name) for name in names}
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error}).") from error
    except SafetensorError as error:
        raise UserError(f"{path}: is truncated, damaged or not safetensors ({error}).") from error
    require(MANIFEST_KEY in metadata, f"{path}: has no manifest; `point2vec export` writes one.")
    manifest = Manifest.from_json(metadata[MANIFEST_KEY], path, encoder)
    seen = TrainingRecord.from_tensors(weights, path)
    return ModelFile(path, "export", manifest, weights, seen=seen)


def _least_weights(manifest: Manifest) -> float:
    """A lower bound on the model's size, known without building it."""
    columns = count_columns(manifest.preprocessing.channels)
    return _least_encoder_weights(manifest) + _least_head_weights(manifest) + columns


def _least_encoder_weights(manifest: Manifest) -> float:
    config = manifest.encoder
    dim = config.dim
    if not isinstance(config, TransformerEncoderConfig):
        return dim
    hidden, features, wide = config.pointnet_widths
    pointnet = hidden * features + (features + dim) * wide
    position = config.position_width * dim
    block = dim**2 * (4 + config.mlp_ratio) + _BYTES_OF_KEYS
    return pointnet + position + config.depth * block


def _least_head_weights(manifest: Manifest) -> float:
    head = manifest.head
    classes = len(manifest.class_names)
    if isinstance(head, ClassifierConfig):
        width = head.width if head.kind == "mlp" else 1
        return width**2 + width * classes
    if isinstance(head, SegmenterConfig):
        labels = set(chain.from_iterable(manifest.parts or ()))
        per_label = head.width / 2 + classes / 8
        return head.width**2 / 2 + per_label * len(labels)
    if isinstance(head, SceneHeadConfig):
        blocks = head.depth * (head.width**2 + _BYTES_OF_KEYS)
        wide_view = 100 * head.wide_view**2
        return blocks + head.width * classes + wide_view
    return 0


# From a path, the name of a model that ships, or an address on the Hugging Face Hub, to a file


def shipped_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(WEIGHTS.glob("*.safetensors"))}


def is_a_models_name(name: str) -> bool:
    return name in shipped_models() or name.startswith("hf:/")


def locate(name: str | PathLike[str]) -> Path:
    """A file of the user's wins over a shipped model of the same name."""
    address = Path(name).as_posix()
    if address.startswith("hf:/") or str(name) == "hf://":
        return _download(address)
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = shipped_models()
    if str(name) in shipped:
        return shipped[str(name)]
    if path.is_dir():
        return newest_checkpoint(path)
    advice = did_you_mean(str(name), shipped)
    if path.suffix:
        advice = how_to_get(path)
    raise UserError(f"{path}: no such checkpoint.{advice}")


def _download(address: str) -> Path:
    uri = "hf://" + address[len("hf:/") :]  # a Path keeps only one slash after the colon
    hub = import_extra("huggingface_hub", "hub", "Loading from the Hugging Face Hub")
    usage = f"{uri}: expected hf://OWNER/REPO/FILE, or hf://OWNER/REPO@REVISION/FILE."
    try:
        parsed = hub.parse_hf_uri(uri)
    except ValueError as error:
        raise UserError(usage) from error
    require(parsed.path_in_repo and parsed.type != "bucket", usage)
    try:
        file = hub.hf_hub_download(
            parsed.id, parsed.path_in_repo, repo_type=parsed.type, revision=parsed.revision
        )
    except Exception as error:  # the hub's own errors, and those of its HTTP library
        one_line = " ".join(str(error).split())
        cause = one_line or type(error).__name__
        raise UserError(f"{uri}: cannot be downloaded: {cause:.400}") from error
    return Path(file)
