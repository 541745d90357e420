"""The text of a table's cells: scores with their spread, and the settings that set rows apart."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from point2vec.utils.errors import did_you_mean, require
from point2vec.utils.settings import Flat

_PERCENTAGES = ("acc", "miou", "svm", "svm_standardised", "knn")
_VAGUE_NAMES = ("name", "kind", "weight", "class_path")


def is_percentage(metric: str) -> bool:
    return metric.endswith(_PERCENTAGES)


def score_titles(title: str, metric: str, spread_apart: bool) -> list[str]:
    """With `spread_apart`, the standard deviation has a column of its own."""
    title = shown(title)
    if is_percentage(metric):
        title += " (%)"
    return [title, f"{title} std"] if spread_apart else [title]


def score_cells(
    metric: str, values: Sequence[float], spread_apart: bool, ddof: int = 1
) -> list[object]:
    """The mean and the standard deviation: as one text, or with `spread_apart` as two numbers."""
    if not values:
        return [None, None] if spread_apart else ["-"]
    scaled = np.array(values)
    digits = 3
    if is_percentage(metric):
        scaled = scaled * 100
        digits = 1
    mean = float(scaled.mean())
    spread = float(scaled.std(ddof=ddof)) if len(values) > 1 else None
    if spread_apart:
        return [mean, spread]
    text = f"{mean:.{digits}f}"
    if spread is not None:
        text += f" ± {spread:.{digits}f}"
    return [text]


def require_known(metrics: Iterable[str], known: Collection[str]) -> None:
    for name in metrics:
        require(
            name in known,
            f"No run has the metric {name}.{did_you_mean(name, known)} "
            f"They have {', '.join(known)}.",
        )


def differing_keys(all_settings: Iterable[Flat]) -> list[str]:
    """A setting that only some tasks or objectives have counts among those that have it."""
    values_by_key = defaultdict(list)
    for settings in all_settings:
        for key, value in settings.items():
            values_by_key[key].append(value)
    keys = []
    for key, values in values_by_key.items():
        if any(value != values[0] for value in values):
            keys.append(key)
    return keys


def label(settings: Flat, keys: Sequence[str]) -> dict[str, str]:
    """The values of these settings, by their short names."""
    return {shown(_shortest_name(key, keys)): shown(settings.get(key)) for key in keys}


def label_text(values: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _shortest_name(key: str, keys: Sequence[str]) -> str:
    """`lr` for `model.optimizer.lr`, unless that would be unclear."""
    words = key.split(".")
    fewest_words = 2 if words[-1] in _VAGUE_NAMES else 1
    for count in range(fewest_words, len(words)):
        name = ".".join(words[-count:])
        namesakes = [other for other in keys if f".{other}".endswith(f".{name}")]
        if len(namesakes) == 1:
            return name
    return key


def shown(value: object) -> str:
    """Line breaks and a terminal's control characters are written as escapes."""
    if value is None:
        return "none"
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, default=str)
