"""The settings that name a class, and so decide which further settings exist."""

from dataclasses import fields
from typing import Any

from point2vec.augmentation import AUGMENTATIONS
from point2vec.nn.encoder import ENCODERS
from point2vec.objectives import OBJECTIVES
from point2vec.registry import Registry

Flat = dict[str, Any]  # settings by their dotted keys
# By their group under `model`.
REGISTRIES: dict[str, Registry[Any]] = {
    "encoder": ENCODERS,
    "augment": AUGMENTATIONS,
    "objective": OBJECTIVES,
}
STOCK_CLASSES = ("optimizer", "lr_scheduler")  # LightningCLI's own


def admit_classes(settings: Flat) -> None:
    """Import the classes that the user names. Never call this on what a file remembers."""
    for registry in REGISTRIES.values():
        if registry.key in settings:
            registry.admit(settings[registry.key])


def overlay(below: Flat, above: Flat) -> Flat:
    return without_replaced(below, above) | above


def without_replaced(below: Flat, above: Flat) -> Flat:
    """`below`, less the settings of the classes that `above` replaces.

    Objectives give their own meaning to the same names, so a new one starts afresh. A new encoder
    or augmentation keeps those settings that it has too.
    """
    for group, registry in REGISTRIES.items():
        name = above.get(registry.key)
        if name not in (None, below.get(registry.key, registry.default)):
            below = keep_settings_of(below, group, None if registry is OBJECTIVES else name)
    return below


def keep_settings_of(settings: Flat, group: str, name: str | None) -> Flat:
    """Within `model.<group>`, keep only what the class `name` has, and not the class's name."""
    config = REGISTRIES[group].config_class(name) if name else None
    kept = {field.name for field in fields(config)} - {"name"} if config else set()
    return {
        key: value
        for key, value in settings.items()
        if not key.startswith(f"model.{group}.") or key.split(".")[2] in kept
    }
