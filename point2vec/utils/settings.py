"""Settings as dotted keys and as dataclasses, and the types that a stored setting may have."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from point2vec.utils.errors import require

T = TypeVar("T")
Flat = dict[str, Any]  # settings by their dotted keys
CLASSES = "data.classes"  # the one setting of ours whose value is itself a mapping
_PLAIN_TYPES = (int, float, str, bool, Path, NoneType, ...)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Flat:
    """{"a": {"b": 1}} -> {"a.b": 1}. A class with its arguments stays in one piece."""
    flat = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        is_group = isinstance(value, Mapping) and "class_path" not in value
        if is_group and key != CLASSES:
            flat.update(flatten(value, f"{key}."))
        else:
            flat[key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """{"a.b": 1} -> {"a": {"b": 1}}."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, name = key.split(".")
        section = nested
        for group in groups:
            if not isinstance(section.get(group), dict):
                section[group] = {}
            section = section[group]
        section[name] = value
    return nested


def is_under(key: str, groups: Iterable[str]) -> bool:
    """Whether the key is one of these keys, or a member of one of these groups."""
    return any(f"{key}.".startswith(f"{group}.") for group in groups)


def frozen(value: Any) -> Any:
    """Turn lists into tuples. JSON and YAML have only lists, and configs hold tuples."""
    if isinstance(value, dict):
        return {key: frozen(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return tuple(frozen(member) for member in value)
    return value


def from_dict(config_class: type[T], values: Mapping[str, Any]) -> T:
    """Build a config and its groups, and check the type of each value."""
    hints = get_type_hints(config_class)
    arguments = {}
    for name, value in values.items():
        require(name in hints, f"there is no setting {name}")
        hint = hints[name]
        if is_dataclass(hint):
            arguments[name] = from_dict(hint, value)  # type: ignore[arg-type]
        else:
            arguments[name] = checked(name, value, hint)
    return config_class(**arguments)


def checked(name: str, value: Any, hint: Any) -> Any:
    """The value as a config holds it, if it has the type `hint`."""
    if isinstance(value, PathLike):
        value = str(value)
    value = frozen(value)
    expected = hint if get_origin(hint) else getattr(hint, "__name__", hint)
    require(_has_type(value, hint), f"{name} is {value!r:.60}, but must be of type {expected}")
    return value


def _has_type(value: Any, hint: Any) -> bool:
    origin = get_origin(hint)
    members = get_args(hint)
    if origin in (Union, UnionType):
        return any(_has_type(value, member) for member in members)
    if origin is Literal:
        return value in members
    if origin is dict:
        if not isinstance(value, dict):
            return False
        return all(_have_types(item, members) for item in value.items())
    if origin in (tuple, list):
        if not isinstance(value, tuple):
            return False
        if origin is list or members[-1] is ...:
            members = members[:1] * len(value)
        return _have_types(value, members)
    if isinstance(value, bool):
        return hint is bool
    if hint is int:
        return isinstance(value, Integral)
    if hint is float:
        return isinstance(value, Real)
    return isinstance(value, hint)


def _have_types(values: tuple[Any, ...], hints: tuple[Any, ...]) -> bool:
    return len(values) == len(hints) and all(map(_has_type, values, hints))


def is_plain_type(hint: Any) -> bool:
    """Whether values of this type are only numbers, text, and sequences or dataclasses of them.

    The parser never takes such a value for the import path of a class or a function.
    """
    if is_dataclass(hint):
        hints = get_type_hints(hint)
        return all(is_plain_type(hints[field.name]) for field in fields(hint))
    origin = get_origin(hint)
    if origin in (Union, UnionType, tuple, list):
        return all(is_plain_type(member) for member in get_args(hint))
    return origin is Literal or hint in _PLAIN_TYPES


def constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Those of the class, and those of its bases that it passes on through **kwargs."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base) or base is object:
            continue
        passes_on = False
        for parameter in _parameters_of(vars(base)["__init__"])[1:]:
            if parameter.kind is parameter.VAR_KEYWORD:
                passes_on = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                parameters.setdefault(parameter.name, parameter)
        if not passes_on:
            break
    return parameters


def _parameters_of(function: Any) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # an annotation that is imported for type checkers only
        signature = inspect.signature(function)
    return list(signature.parameters.values())
