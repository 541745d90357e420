"""Finds a config by its path, or by the name under which it ships."""

from pathlib import Path
from typing import Any

from point2vec.config_files import read_config
from point2vec.errors import did_you_mean, require
from point2vec.settings import flatten


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_named_config(name: str) -> dict[str, Any]:
    """Its settings, by their dotted keys."""
    shipped, path = shipped_configs(), Path(name).expanduser()
    if not path.is_file():
        short = name.removeprefix("configs/").removesuffix(".yaml")
        require(
            short in shipped,
            f"{name}: no such config.{did_you_mean(short, shipped)} "
            f"These ship with point2vec: {', '.join(shipped)}.",
        )
        path = shipped[short]
    return flatten(read_config(path))
