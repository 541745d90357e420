"""The task, DataModule and plug-ins that a run names, and which settings each of them takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pytorch_lightning import LightningDataModule, LightningModule

from point2vec.data.config import DataConfig
from point2vec.train.config_keys import CLASS_KEYS, DATA_CLASS, MODEL_CLASS, REGISTRIES
from point2vec.train.datamodule import DataModule
from point2vec.utils.errors import require
from point2vec.utils.registry import import_class, is_subclass
from point2vec.utils.settings import Flat, constructor_parameters

# They describe what the model sees and how it is probed, so they hold for any DataModule.
SETTINGS_FOR_ANY_DATA = ("up_axis", "scale", "channels", "drop_strays", "probes")
NOT_SETTINGS_OF_DATA = ("data", "val", "test", "seed")  # arguments of DataModule for scripts
_DATA_SETTINGS = {setting.name for setting in fields(DataConfig)}


@dataclass
class Classes:
    """`admit` is the only way in for a user's class, and no stored setting ever reaches it."""

    tasks: Mapping[str, Any]  # the built-in ones, by name
    imported: dict[str, Any] = field(default_factory=dict)  # by import path
    given_as_objects: tuple[str, ...] = ()  # settings that a script passes by the parser

    def admit(self, settings: Flat) -> None:
        """Import the classes that the user names, and write their names in one way."""
        for registry in REGISTRIES.values():
            if registry.key in settings:
                settings[registry.key] = registry.admit(str(settings[registry.key]))
        if settings.get(MODEL_CLASS):
            self._admit_task(settings)
        if settings.get(DATA_CLASS):
            self._admit_data(settings)

    def _admit_task(self, settings: Flat) -> None:
        path = str(settings[MODEL_CLASS])
        task = self._import(MODEL_CLASS, path, LightningModule)
        names = ", ".join(built_in.__name__ for built_in in self.tasks.values())
        require(
            is_subclass(task, tuple(self.tasks.values())),
            f"model: {path} must be a subclass of one of point2vec's tasks ({names}), since "
            "the commands must be able to open its checkpoints.",
        )
        require(
            "_blueprint" in constructor_parameters(task),
            f"model: {path}.__init__ must take **kwargs and pass them on to its base class. "
            "They carry the config's settings.",
        )
        settings.setdefault("task", task.name)
        if task in self.tasks.values():
            settings[MODEL_CLASS] = None

    def _admit_data(self, settings: Flat) -> None:
        path = str(settings[DATA_CLASS])
        data = self._import(DATA_CLASS, path, LightningDataModule)
        require(
            is_subclass(data, LightningDataModule),
            f"data: {path} is not a subclass of LightningDataModule.",
        )
        if data is DataModule:
            settings[DATA_CLASS] = None

    def _import(self, key: str, path: str, base: type) -> Any:
        group = key.partition(".")[0]
        built_in = {cls.__name__: cls for cls in (*self.tasks.values(), DataModule)}
        if path in built_in:
            return built_in[path]
        if path in self.imported:
            return self.imported[path]
        advice = " A folder goes in data.data_dir." if key == DATA_CLASS else ""
        require(
            "." in path and all(word.isidentifier() for word in path.split(".")),
            f"{group} is {path!r}, but must be the import path of a class, such as "
            f"my_module.MyClass.{advice}",
        )
        self.imported[path] = import_class(group, path, base)
        return self.imported[path]

    def task_of(self, settings: Flat) -> Any:
        name = settings.get("task", "pretrain")
        require(
            name in list(self.tasks),
            f"task is {name!r}; it must be one of {', '.join(self.tasks)}.",
        )
        path = settings.get(MODEL_CLASS)
        if path is None:
            return self.tasks[name]
        task = self.imported[path]
        require(task.name == name, f"model: {path} is a task to {task.name}, not to {name}.")
        return task

    def data_of(self, settings: Flat) -> Any:
        path = settings.get(DATA_CLASS)
        return DataModule if path is None else self.imported[path]

    def overlay(self, below: Flat, above: Flat) -> Flat:
        return self.without_replaced(below, above) | above

    def without_replaced(self, below: Flat, above: Flat) -> Flat:
        """`below`, less the settings of the classes that `above` replaces.

        Objectives give their own meanings to the same names, so a new objective starts afresh. Any
        other new class keeps those settings that it has too.
        """
        for group, key in CLASS_KEYS.items():
            default = self._default(group)
            old = below.get(key, default)
            new = above.get(key, old)
            if new == old:
                continue
            if group == "model.objective":
                below = without_settings(below, group, names_under(below, group))
            else:
                dropped = self.settings_of(group, old, below) - self.settings_of(group, new, below)
                if group == "data":  # to another class, null need not mean the default
                    names = names_under(below, group)
                    dropped |= {name for name in names if below.get(f"data.{name}", 0) is None}
                below = without_settings(below, group, dropped)
        return below

    def settings_of(self, group: str, choice: str | None, settings: Flat) -> set[str]:
        """The names directly under `group`, when its class is `choice`."""
        if group == "data":
            data = self.data_of({DATA_CLASS: choice})
            return data_parameters(data) | set(SETTINGS_FOR_ANY_DATA)
        if group == "model":
            task = self.imported[choice] if choice else self.tasks[settings.get("task", "pretrain")]
            return set(constructor_parameters(task))
        config = REGISTRIES[group.removeprefix("model.")].config_class(str(choice))
        return {setting.name for setting in fields(config)}

    def _default(self, group: str) -> str | None:
        registry = REGISTRIES.get(group.removeprefix("model."))
        return None if registry is None else registry.default


def data_parameters(data: type) -> set[str]:
    """The settings that a DataModule's constructor takes."""
    parameters = constructor_parameters(data)
    ours = constructor_parameters(DataModule)
    inherited = {name for name in ours if parameters.get(name) == ours[name]}
    if issubclass(data, DataModule) and inherited:  # so it passes **kwargs on to ours
        return parameters.keys() - inherited | _DATA_SETTINGS
    return set(parameters)


def names_under(settings: Flat, group: str) -> set[str]:
    """Of the settings and groups that lie directly under `group`."""
    prefix = f"{group}."
    members = [key.removeprefix(prefix) for key in settings if key.startswith(prefix)]
    return {member.partition(".")[0] for member in members}


def without_settings(settings: Flat, group: str, names: set[str]) -> Flat:
    """Less these members of `group`, and less the key that names the group's class."""
    dropped = tuple(f"{group}.{name}." for name in names)
    kept = {key: value for key, value in settings.items() if not f"{key}.".startswith(dropped)}
    kept.pop(CLASS_KEYS[group], None)
    return kept
