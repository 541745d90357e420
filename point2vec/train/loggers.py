"""Where a run's rows go: metrics.csv, and Weights & Biases."""

import csv
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.utilities import rank_zero_only

from point2vec.utils.errors import UserError, warn
from point2vec.utils.files import replacing


class CsvLog(Logger):
    """metrics.csv. Unlike Lightning's logger, it continues a resumed run's rows and never lags.

    While a spreadsheet locks the file, as on Windows, the log goes on in a copy beside it.
    """

    name = version = ""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / "metrics.csv"
        self.columns: list[str] = []
        self._file = self.path  # the one with all rows

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def continue_from(self, earlier: Path, step: int) -> None:
        """Begin with the rows of `earlier` up to `step`."""
        earlier = current_log(earlier)
        if earlier.is_file():
            rows = [row for row in _read(earlier) if str(row.get("step")).isdecimal()]
            self._rewrite([row for row in rows if int(row["step"]) <= step])

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **metrics}
        if "epoch" in metrics:
            row["epoch"] = int(metrics["epoch"])  # `self.log` makes a float of everything
        self._move_back()
        if row.keys() <= set(self.columns):
            try:
                with self._file.open("a", newline="", encoding="utf-8") as file:
                    csv.DictWriter(file, self.columns).writerow(row)
                return
            except PermissionError:
                pass  # it is locked
            except OSError as error:
                raise UserError(f"{self._file}: cannot be written ({error.strerror}).") from error
        earlier_rows = _read(self._file) if self.columns else []
        self._rewrite([*earlier_rows, row])

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self._move_back()
        if self._file != self.path:
            warn(
                f"{self.path}: is open in another program, and lacks the latest rows. Close it, "
                f"and put {self._file.name} in its place, which has them all."
            )

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        """Through the copy, so that a locked file is found without losing a row."""
        self.columns = list(dict.fromkeys(column for row in rows for column in row))
        self._file = _copy_of(self.path)
        with replacing(self._file) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writeheader()
            writer.writerows(rows)
        self._move_back()

    def _move_back(self) -> None:
        if self._file != self.path:
            with suppress(OSError):
                self._file = self._file.replace(self.path)


def current_log(path: Path) -> Path:
    """The file with all rows: the copy, if the log was locked when its run last wrote."""
    copy = _copy_of(path)
    return copy if copy.is_file() else path


def _copy_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def _read(path: Path) -> list[dict[str, Any]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@contextmanager
def continuing_wandb(folder: Path, resumed: Mapping[str, Any] | None) -> Iterator[None]:
    """Keep W&B's files in the run's folder, and a resumed run in the same W&B run.

    What the user has set, in the environment or on the logger, wins.
    """
    defaults = {"WANDB_DIR": str(folder)}
    if resumed and resumed.get("wandb_id"):
        defaults["WANDB_RUN_ID"] = str(resumed["wandb_id"])
    added = {key: value for key, value in defaults.items() if key not in os.environ}
    was_running = _current_run() is not None
    exit_code = 1
    os.environ.update(added)
    try:
        yield
        exit_code = 0
    finally:  # or a later run in this process would log into this one
        if not was_running and _current_run() is not None:
            sys.modules["wandb"].finish(exit_code)
            sys.modules["wandb"].teardown()  # it reads the environment only once
        for key in added:
            os.environ.pop(key, None)


def wandb_id(trainer: Trainer) -> str | None:
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            return logger.version
    return None


def _current_run() -> object:
    return getattr(sys.modules.get("wandb"), "run", None)
