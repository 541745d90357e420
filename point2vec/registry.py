"""The classes that a setting such as `model.objective.name` can stand for. Internal.

`admit` is the only place that imports a user's module, and only flags, configs and arguments reach
it. Everything else looks a name up, so a name in a stored file can never cause an import.
"""

import pkgutil
import sys
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, get_type_hints

from point2vec.errors import UserError, require
from point2vec.settings import is_plain_type

T = TypeVar("T")


@dataclass
class Registry(Generic[T]):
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
                is_plain_type(hints[field.name]),
                f"{name}.{field.name} has the type {hints[field.name]}. A setting must be a "
                "number, a string, a bool, None, a tuple of these, or a dataclass of settings.",
            )
