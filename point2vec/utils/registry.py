"""The classes that a setting can name. Only a flag, a config or an argument causes an import."""

import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar, get_type_hints

from point2vec.utils.errors import UserError, require
from point2vec.utils.settings import is_plain_type

T = TypeVar("T")


def import_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def import_class(key: str, path: str, base: type) -> Any:
    """What the user's setting `key` names. `base` only serves to suggest other classes."""
    folder = str(Path.cwd())
    if folder not in sys.path:  # `python -m point2vec` looks here, so `point2vec` does too
        sys.path.append(folder)
    try:
        return pkgutil.resolve_name(path)
    except AttributeError as error:
        module, _, name = path.rpartition(".")
        if module not in sys.modules:
            raise  # a fault inside the user's module
        candidates = []
        for candidate, member in vars(sys.modules[module]).items():
            if is_subclass(member, base) and member is not base:
                candidates.append(candidate)
        raise UserError(
            f"{key}: the module {module} has no class {name}. Its subclasses of "
            f"{base.__name__}: {', '.join(candidates) or 'none'}."
        ) from error
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{key}: {path} cannot be imported ({error}). Its module must be installed, "
            "in the current folder, or on PYTHONPATH."
        ) from error


def is_subclass(value: object, base: type | tuple[type, ...]) -> bool:
    return isinstance(value, type) and issubclass(value, base)


@dataclass
class Registry(Generic[T]):
    """The classes that a setting such as `model.objective.name` can stand for.

    `admit` imports a user's module, and only flags, configs and arguments reach it. Everything else
    looks a name up, so a name in a stored file can never cause an import.
    """

    key: str  # the setting that names the class
    base: type[T]
    built_in: dict[str, type[T]]  # the first is the default

    def __post_init__(self) -> None:
        self._classes = dict(self.built_in)

    @property
    def default(self) -> str:
        first, *_ = self.built_in
        return first

    @property
    def base_config(self) -> Any:
        base: Any = self.base
        return base.Config

    def __getitem__(self, name: str) -> type[T]:
        return self._classes[name]

    def config_class(self, name: str) -> Any:
        plugin: Any = self[name]
        return plugin.Config

    def admit(self, choice: str | type) -> str:
        """Take a class, its Config, or the import path of either. Return its name from now on."""
        if choice in self._classes:
            return str(choice)
        plugin = self._import(choice) if isinstance(choice, str) else choice
        if is_subclass(plugin, self.base_config):
            return self.admit(self._owner_of(plugin))
        require(
            is_subclass(plugin, self.base),
            f"{self.key}: {choice} is not a subclass of point2vec.plugins.{self.base.__name__}.",
        )
        for name, built_in in self.built_in.items():
            if plugin is built_in:
                return name
        self._check_config(plugin)
        name = choice if isinstance(choice, str) else import_path(plugin)
        self._classes[name] = plugin
        return name

    def named(self, config: Any) -> Any:
        """Settings whose class and `name` agree. A caller may have chosen either one alone."""
        name = self.admit(config.name)
        config_class = self.config_class(name)
        if type(config) is config_class:
            return config
        if name == self.default:
            return replace(config, name=self.admit(type(config)))
        defaults = vars(type(config)())
        changed = {key: value for key, value in vars(config).items() if value != defaults[key]}
        unknown = changed.keys() - {field.name for field in fields(config_class)}
        require(not unknown, f"{self.key} {name} has no setting {', '.join(sorted(unknown))}.")
        return config_class(**changed)

    def _import(self, path: str) -> Any:
        require(
            "." in path,
            f"{self.key} is {path!r}; it must be one of {', '.join(self.built_in)}, or the import "
            "path of a class, such as my_module.MyClass.",
        )
        return import_class(self.key, path, self.base)

    def _owner_of(self, config_class: type) -> type:
        """The plug-in that names these settings as its Config."""
        owners = []
        for plugin in _descendants(self.base):
            if vars(plugin).get("Config") is config_class:
                owners.append(plugin)
        require(
            len(owners) == 1,
            f"{self.key}: {config_class.__name__} is the Config of {len(owners)} classes. "
            f"Name the {self.base.__name__} itself.",
        )
        return owners[0]

    def _check_config(self, plugin: Any) -> None:
        config = plugin.Config
        require(
            "__dataclass_fields__" in vars(config) and issubclass(config, self.base_config),
            f"{plugin.__name__}.Config must be a frozen dataclass that extends "
            f"point2vec.plugins.{self.base_config.__name__}.",
        )
        _require_plain_fields(config, f"{plugin.__name__}.Config")


def _descendants(base: type) -> Iterator[type]:
    children: list[type] = base.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)


def _require_plain_fields(config: Any, name: str) -> None:
    """Settings are stored in checkpoints, so none may stand for a class or a function."""
    hints = get_type_hints(config)
    for key, value in vars(config).items():
        looks_like_a_setting = isinstance(value, int | float | str | tuple) and key[0] != "_"
        require(
            key in hints or not looks_like_a_setting,
            f"{name}.{key} needs a type annotation to be a setting, as in `{key}: int = 1`.",
        )
    for field in fields(config):
        hint = hints[field.name]
        if is_dataclass(hint):
            _require_plain_fields(hint, f"{name}.{field.name}")
        else:
            require(
                is_plain_type(hint) and "Path" not in str(hint),
                f"{name}.{field.name} has the type {hint}. A setting must be a number, a string, "
                "a bool, None, a tuple of these, or a dataclass of settings.",
            )
