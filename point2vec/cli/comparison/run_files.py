"""The files in a run's folder. They are read as data: nothing is imported or unpickled."""

import csv
import json
import pickletools
import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from point2vec.model.manifest import RUN_KEY
from point2vec.train.config_files import ConfigLoader, read_config
from point2vec.train.config_keys import REGISTRIES, dotted_settings
from point2vec.train.loggers import current_log
from point2vec.utils.errors import UserError
from point2vec.utils.settings import Flat

CONFIG = "config.yaml"
HPARAMS = "hparams.yaml"
METRICS = "metrics.csv"
RESULTS = "results.json"
Curves = dict[str, np.ndarray]  # (rows, 2): steps and values
_STOCK_FOLDER = re.compile(r"version_\d+")  # as CSVLogger names it


def is_run(folder: Path) -> bool:
    """A config.yaml alone is not enough, since users have files of that name."""
    has_log = current_log(folder / METRICS).is_file()
    is_stock = (folder / HPARAMS).is_file() or _STOCK_FOLDER.fullmatch(folder.name)
    if has_log and is_stock:
        return True
    has_outputs = has_log or (folder / RESULTS).exists() or (folder / "checkpoints").exists()
    return has_outputs and (folder / CONFIG).is_file()


def run_of(file: Path) -> Path | None:
    """The folder of the run that wrote a file, such as a checkpoint."""
    folder = file.parent
    if folder.name == "checkpoints":
        folder = folder.parent
    return folder if is_run(folder) else None


class _PlainLoader(ConfigLoader):
    """Lightning writes Python objects into hparams.yaml. Here they become text and plain values."""

    def construct_plain(self, tag: str, node: yaml.Node) -> object:
        _, _, class_name = tag.partition(":")
        contents: Any
        if isinstance(node, yaml.MappingNode):
            contents = self.construct_mapping(node, deep=True)
        elif isinstance(node, yaml.SequenceNode):
            contents = self.construct_sequence(node, deep=True)
        else:
            contents = node.value
        if not class_name:  # such as a tuple
            return contents
        return f"{class_name}({contents})" if contents else class_name


_PlainLoader.add_multi_constructor("tag:yaml.org,2002:python/", _PlainLoader.construct_plain)


def read_settings(file: Path) -> Flat:
    """Those of a config.yaml or an hparams.yaml, by their dotted keys."""
    if not file.is_file() or file.read_bytes().strip() == b"{}":
        return {}
    config = read_config(file, _PlainLoader)
    model = config.get("model")
    if isinstance(model, dict):
        _choose_by_name(model.get("init_args", model))
    try:
        return dotted_settings(config)
    except UserError as error:
        raise UserError(f"{file}: {error}") from error


def _choose_by_name(model: dict[str, Any]) -> None:
    """A stock LightningCLI saves both a group's `class_path` and its `name`. Keep the name."""
    for group in REGISTRIES:
        choice = model.get(group)
        if isinstance(choice, dict) and "name" in choice.get("init_args", {}):
            model[group] = choice["init_args"]


def read_curves(folder: Path) -> Curves:
    file = current_log(folder / METRICS)
    if not file.is_file():
        return {}
    points = defaultdict(list)
    with file.open(newline="", encoding="utf-8") as rows:
        for row in csv.DictReader(rows):
            step = float(row.pop("step"))
            for name, value in row.items():
                if value and name != "epoch":
                    points[name].append((step, float(value)))
    return {name: np.array(curve) for name, curve in points.items()}


def ended_without_validation(folder: Path, curves: Curves) -> bool:
    """Such a run writes no results, so only its checkpoint tells whether it is finished."""
    checkpoint = folder / "checkpoints" / "last.ckpt"
    has_validated = any(name.startswith("val_") for name in curves)
    if has_validated or not checkpoint.is_file():
        return False
    values = _plain_values(checkpoint)
    step = _value_after("global_step", values)
    record = json.loads(_value_after(RUN_KEY, values))
    return step >= record["total_steps"] and not record.get("validates")


def _value_after(key: str, values: list[Any]) -> Any:
    return values[values.index(key) + 1]


def _plain_values(checkpoint: Path) -> list[Any]:
    """The strings and integers in a checkpoint, in their order: a key is followed by its value.

    `pickletools` only lists a pickle's instructions, and the weights are not read at all.
    """
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            instructions = list(pickletools.genops(archive.read(name)))
    except (zipfile.BadZipFile, ValueError) as error:
        raise UserError(f"{checkpoint}: is truncated, damaged or no checkpoint.") from error
    values = []
    for instruction, argument, _ in instructions:
        if instruction.name.startswith(("BINUNICODE", "BININT")):
            values.append(argument)
    return values
