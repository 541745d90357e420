"""Where a run writes. Only rank 0 writes, so the other ranks need not agree on a name."""

import hashlib
import itertools
import os
import time
from collections.abc import Sequence
from pathlib import Path

from point2vec.errors import UserError


def slurm_job() -> str | None:
    """This job's ID. An array's tasks go by their index, since one has the whole array's ID."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def job_tag(arguments: Sequence[str]) -> str:
    """Marks the runs of this SLURM job and this command, since a job may run several."""
    if slurm_job() is None:
        return ""
    command = hashlib.sha256("\0".join(arguments).encode(errors="surrogateescape")).hexdigest()[:6]
    return f"-job{slurm_job()}-{command}"


def requeued_checkpoint(root: Path, tag: str) -> Path | None:
    """What this job saved before SLURM requeued it."""
    if not tag or int(os.environ.get("SLURM_RESTART_COUNT", "0")) == 0:
        return None
    return max(root.glob(f"*{tag}/checkpoints/last.ckpt"), default=None)


def new_run_folder(root: Path, name: str, tag: str) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    try:
        root.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            folder = root / f"{stamp}-{name}{f'-{attempt}' if attempt > 1 else ''}{tag}"
            try:
                folder.mkdir()  # atomic, so two runs never get the same one
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise UserError(
            f"{root}: a run folder cannot be made here ({error.strerror}). "
            "Choose another --trainer.default_root_dir."
        ) from error
    return folder
