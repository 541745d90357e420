"""Which runs a result descends from, and which settings make it a different experiment."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from point2vec.cli.comparison.results import SEED, Result, read_result
from point2vec.cli.comparison.run_files import is_run, run_of
from point2vec.cli.tasks import with_defaults
from point2vec.model.loading import shipped_models
from point2vec.train.config_keys import DATA_CLASS, MODEL_CLASS, PRETRAINED, recipe
from point2vec.utils.settings import Flat

_WITHOUT_EFFECT = (  # on the scores
    SEED,
    "data.num_workers",
    "data.eval_batch_size",
    "data.probes",
    "trainer.log_every_n_steps",
    "trainer.check_val_every_n_epoch",
    "trainer.val_check_interval",
)
_ALSO_COUNTED = ("trainer.precision", "trainer.limit_test_batches", "trainer.max_time")
_LAST = "last.ckpt"


def counted_settings(result: Result) -> Flat:
    """The settings on which its scores depend."""
    settings = result.settings
    if result.is_run:
        counted = {MODEL_CLASS: None, DATA_CLASS: None} | with_defaults(recipe(settings))
    else:
        counted = dict(settings)
    for key in _ALSO_COUNTED:
        if key in settings:
            counted[key] = settings[key]
    if counted.get("data.batch_size"):  # the global batch then depends on the hardware
        for key in ("trainer.devices", "trainer.num_nodes"):
            counted[key] = settings.get(key)
    for key in _WITHOUT_EFFECT:
        counted.pop(key, None)
    return counted | result.other_settings


@dataclass(frozen=True)
class Parent:
    """The model that a result started from or evaluated."""

    name: str  # of a shipped model, or else the file's path
    run: Result | None = None  # that trained it

    @property
    def file_name(self) -> str:
        """Within its run. The final weights count as last.ckpt, whatever Lightning called them."""
        name = Path(self.name).name
        if self.run is not None and name.endswith(f"step={self.run.step}.ckpt"):
            return _LAST
        return name

    @classmethod
    def end_of(cls, run: Result) -> "Parent":
        return cls(str(run.path / "checkpoints" / _LAST), run)


class Lineage:
    """Follows the paths that results have stored. It reads each run that they lead to once."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._compared = [result for result in results if result.is_run]
        self._runs = {run.path.resolve(): run for run in self._compared}

    def parent(self, result: Result) -> Parent | None:
        stored = result.checkpoint or result.settings.get(PRETRAINED)
        if not stored:
            return None
        path = Path(str(stored)).expanduser()
        path = _located(path, result.path)
        if _is_shipped(path):
            return Parent(path.stem)
        if is_run(path):
            return Parent.end_of(self._run(path))
        folder = run_of(path)
        run = self._run(folder) if folder else self._moved_run(path)
        if run is not None and run.kind == "test":  # a model that is merely kept there
            run = None
        return Parent(str(path), run)

    def ancestors(self, result: Result) -> list[Parent]:
        """From its parent back to a pretraining run, a model file, or a run from scratch."""
        ancestors: list[Parent] = []
        parent = self.parent(result)
        visited = set()  # an edited config could lead in a circle
        while parent is not None and parent.name not in visited:
            visited.add(parent.name)
            ancestors.append(parent)
            if parent.run is None or is_origin(parent.run):
                break
            parent = self.parent(parent.run)
        return ancestors

    def _run(self, folder: Path) -> Result:
        real_path = folder.resolve()
        if real_path not in self._runs:
            self._runs[real_path] = read_result(folder)
        return self._runs[real_path]

    def _moved_run(self, checkpoint: Path) -> Result | None:
        """A run that was copied here from elsewhere keeps its name, which has its start time."""
        if checkpoint.exists() or checkpoint.parent.name != "checkpoints":
            return None
        name = checkpoint.parents[1].name
        namesakes = []
        for run in self._compared:
            if run.kind == "fit" and run.path.name == name:
                namesakes.append(run)
        if len(namesakes) == 1:
            return namesakes[0]
        return None


def is_origin(result: Result) -> bool:
    """Whether it is a pretraining run, or a stock Trainer's run that does not name its task."""
    is_training = result.kind in ("fit", "stock")
    return is_training and result.settings.get("task") in ("pretrain", None)


def _is_shipped(path: Path) -> bool:
    """Whether it is a shipped model's name, or its file in any installation."""
    models = shipped_models()
    if str(path) in models:
        return True
    return path.stem in models and path.match("point2vec/weights/*")


def _located(stored: Path, result_path: Path) -> Path:
    """A relative path starts at the command's working folder, which is usually above its result."""
    folders = list(result_path.absolute().parents)
    folders.append(Path.cwd())
    for folder in folders:
        path = folder / stored
        if path.exists():
            return path.resolve()
    return stored
