"""The folders that runs write to, and the checkpoint that such a folder stands for."""

import re
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from point2vec.utils.errors import UserError, require
from point2vec.utils.leftovers import remove_leftovers

LAST_CHECKPOINT = Path("checkpoints", "last.ckpt")
_TIME_FORMAT = "%Y%m%d-%H%M%S"
_START_TIME = re.compile(r"\d{8}-\d{6}")


def new_run_folder(root: Path, name: str, tag: str = "") -> Path:
    """Its name begins with the next second that no run has, so names sort by age."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        runs = [folder for folder in root.iterdir() if _start_time(folder)]
        for run in runs:
            tidy_run(run)
        taken = {_start_time(run) for run in runs}
        for second in count(int(time.time())):
            start_time = _time_text(second)
            folder = root / f"{start_time}-{name}{tag}"
            if start_time not in taken:
                with suppress(FileExistsError):
                    folder.mkdir()  # atomic, so two runs never get the same one
                    break
    except OSError as error:
        raise UserError(
            f"{root}: a run folder cannot be made here ({error.strerror}). "
            "Choose another --trainer.default_root_dir."
        ) from error
    return folder


def tidy_run(folder: Path) -> None:
    """Remove what a run was writing when it was killed. The next run writes to a new folder."""
    remove_leftovers(folder)
    remove_leftovers(folder / LAST_CHECKPOINT.parent)


def checkpoints_in(folder: Path) -> list[Path]:
    """The last checkpoint of this run, or else that of each run in this folder."""
    for checkpoint in (folder / LAST_CHECKPOINT, folder / LAST_CHECKPOINT.name):
        if checkpoint.is_file():
            return [checkpoint]
    return list(folder.glob(f"*/{LAST_CHECKPOINT.as_posix()}"))


def newest_checkpoint(folder: Path) -> Path:
    """The model that a run's folder stands for. A folder of runs stands for its newest run."""
    checkpoints = checkpoints_in(folder)
    require(
        checkpoints,
        f"{folder}: is a folder, but neither it nor a run in it has {LAST_CHECKPOINT.as_posix()}.",
    )
    return max(checkpoints, key=_age)


def chosen_checkpoint(
    name: str | Path, announce: bool = True, file_name: str = LAST_CHECKPOINT.name
) -> Path:
    """For a command's argument: a folder becomes its checkpoint, and the user is told which."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return Path(name)
    checkpoint = newest_checkpoint(folder).with_name(file_name)
    if announce:
        print(f"Using {checkpoint}", file=sys.stderr)
    return checkpoint


def _age(checkpoint: Path) -> tuple[str, int]:
    """Newer is larger. The name counts first, since copying a folder changes its files' times."""
    saved_at = checkpoint.stat().st_mtime_ns
    start_time = _start_time(checkpoint.parent.parent) or _time_text(saved_at / 1e9)
    return start_time, saved_at


def _start_time(run: Path) -> str | None:
    match = _START_TIME.match(run.name)
    return match[0] if match else None


def _time_text(seconds: float) -> str:
    return time.strftime(_TIME_FORMAT, time.localtime(seconds))
