"""Settings as dotted keys and as dataclasses, and the classes that a setting can name."""

import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import GenericAlias, NoneType, UnionType
from typing import Any, Generic, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from point2vec.utils.errors import UserError, require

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


def _is_plain_type(hint: Any) -> bool:
    """Whether values of this type are nothing but numbers, text and sequences of them."""
    if get_origin(hint) in (Union, UnionType, tuple, list):
        return all(map(_is_plain_type, get_args(hint)))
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


@dataclass
class Registry(Generic[T]):
    """The classes that a setting such as `model.objective.name` can stand for.

    `admit` is the only place that imports a user's module, and only flags, configs and arguments
    reach it. All else looks a name up, so a name in a stored file can never cause an import.
    """

    key: str  # the setting that names the class
    base: type[T]
    built_in: dict[str, type[T]]  # the first is the default

    def __post_init__(self) -> None:
        self._admitted: dict[str, type[T]] = {}

    @property
    def default(self) -> str:
        return next(iter(self.built_in))

    def __getitem__(self, name: str) -> type[T]:
        return (self.built_in | self._admitted)[name]

    def config_class(self, name: str) -> Any:
        plugin: Any = self[name]
        return plugin.Config

    def admit(self, choice: str | type[T]) -> str:
        """Take a user's class, or its import path, and return the name that now stands for it."""
        if isinstance(choice, str) and choice in self.built_in | self._admitted:
            return choice
        plugin = self._import(choice) if isinstance(choice, str) else choice
        require(
            self._is_plugin(plugin),
            f"{self.key}: {choice} is not a subclass of point2vec.plugins.{self.base.__name__}.",
        )
        self._check_config(plugin)
        name = choice if isinstance(choice, str) else f"{plugin.__module__}.{plugin.__qualname__}"
        self._admitted[name] = plugin
        return name

    def _is_plugin(self, value: object) -> bool:
        return isinstance(value, type) and issubclass(value, self.base)

    def _import(self, path: str) -> Any:
        require(
            "." in path,
            f"{self.key} is {path!r}; it must be one of {', '.join(self.built_in)}, or the import "
            "path of a class, such as my_module.MyClass.",
        )
        if str(Path.cwd()) not in sys.path:  # `python -m point2vec` looks here, so we do too
            sys.path.append(str(Path.cwd()))
        try:
            return pkgutil.resolve_name(path)
        except AttributeError as error:
            module, _, name = path.rpartition(".")
            if module not in sys.modules:
                raise  # a fault inside the user's module
            members = vars(sys.modules[module]).items()
            found = [key for key, x in members if self._is_plugin(x) and x is not self.base]
            raise UserError(
                f"{self.key}: the module {module} has no class {name}. Its subclasses of "
                f"{self.base.__name__}: {', '.join(found) or 'none'}."
            ) from error
        except (ImportError, ValueError) as error:
            raise UserError(
                f"{self.key}: {path} cannot be imported ({error}). Its module must be installed, "
                "in the current folder, or on PYTHONPATH."
            ) from error

    def _check_config(self, plugin: Any) -> None:
        base: Any = self.base
        config = plugin.Config
        require(
            "__dataclass_fields__" in vars(config) and issubclass(config, base.Config),
            f"{plugin.__name__}.Config must be a frozen dataclass that extends "
            f"point2vec.plugins.{base.Config.__name__}.",
        )
        _require_plain_fields(config, f"{plugin.__name__}.Config")


def _require_plain_fields(config: Any, name: str) -> None:
    """Settings are stored in checkpoints, so none may stand for a class or a function."""
    hints = get_type_hints(config)
    for key, value in vars(config).items():
        require(
            key in hints or key.startswith("_") or not isinstance(value, int | float | str | tuple),
            f"{name}.{key} needs a type annotation to be a setting, as in `{key}: int = 1`.",
        )
    for field in fields(config):
        if is_dataclass(hints[field.name]):
            _require_plain_fields(hints[field.name], f"{name}.{field.name}")
        else:
            require(
                _is_plain_type(hints[field.name]),
                f"{name}.{field.name} has the type {hints[field.name]}. A setting must be a "
                "number, a string, a bool, None, a tuple of these, or a dataclass of settings.",
            )
