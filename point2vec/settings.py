"""Between nested dictionaries, dotted keys and config dataclasses. Internal."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from numbers import Integral, Real
from os import PathLike
from types import GenericAlias, NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from point2vec.errors import require

T = TypeVar("T")
CLASSES = "data.classes"  # the one setting whose value is itself a mapping


def from_dict(config_class: type[T], values: Mapping[str, Any], **classes: type) -> T:
    """Build a config and its groups. `classes` narrows a group's declared type."""
    types = get_type_hints(config_class) | classes
    arguments = {}
    for name, value in values.items():
        require(name in types, f"there is no setting {name}")
        if is_dataclass(types[name]):
            arguments[name] = from_dict(types[name], value)
        else:
            arguments[name] = checked(name, value, types[name])
    return config_class(**arguments)


def checked(name: str, value: Any, hint: Any) -> Any:
    value = frozen(str(value) if isinstance(value, PathLike) else value)
    expected = getattr(hint, "__name__", hint) if get_origin(hint) is None else hint
    require(_has_type(value, hint), f"{name} is {value!r:.60}, but must be of type {expected}")
    return value


def _has_type(value: Any, hint: Any) -> bool:
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_has_type(value, member) for member in members)
    if origin is Literal:
        return value in members
    if origin is dict:
        return isinstance(value, dict) and all(
            _has_type(item, GenericAlias(tuple, members)) for item in value.items()
        )
    if origin in (tuple, list):
        if not isinstance(value, tuple):
            return False
        if origin is list or members[-1] is ...:
            members = members[:1] * len(value)
        return len(value) == len(members) and all(map(_has_type, value, members))
    if isinstance(value, bool):
        return hint is bool
    return isinstance(value, {int: Integral, float: Real}.get(hint, hint))


def is_plain_type(hint: Any) -> bool:
    """Whether values of this type are nothing but numbers, text and sequences of them."""
    if get_origin(hint) in (Union, UnionType, tuple, list):
        return all(map(is_plain_type, get_args(hint)))
    return get_origin(hint) is Literal or hint in (int, float, str, bool, NoneType, ...)


def frozen(value: Any) -> Any:
    """JSON and YAML have only lists, and configs hold tuples."""
    if isinstance(value, dict):
        return {key: frozen(member) for key, member in value.items()}
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} -> {"a.b": 1}. A class with its arguments stays in one piece."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and "class_path" not in value and f"{prefix}{key}" != CLASSES:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, name = key.split(".")
        place = nested
        for group in groups:
            if not isinstance(place.get(group), dict):
                place[group] = {}
            place = place[group]
        place[name] = value
    return nested
