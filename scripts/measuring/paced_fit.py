"""A real `point2vec fit` in a process of its own, which trains only when it is asked to."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import IO, Self, cast

from measuring.step_clock import REPORT_MARK
from measuring.workload import CHECKOUT, Workload


class PacedFit:
    """Calling it runs one turn of `steps` steps, and gives the mean seconds of a step."""

    def __init__(
        self,
        workload: Workload,
        config: str,
        steps: int,
        settings: Mapping[str, object] = {},
        *,
        environment: Mapping[str, str] = {},
        onednn: bool = True,
    ) -> None:
        clock = {"class_path": "measuring.step_clock.StepClock", "init_args": {"onednn": onednn}}
        settings = {
            "data.batch_size": workload.batch_size,
            "data.probes": "[]",
            "trainer.accelerator": workload.device.type,
            "trainer.devices": 1,
            "trainer.max_steps": 100_000,
            "trainer.limit_val_batches": 0,
            "trainer.enable_checkpointing": "false",
            "trainer.enable_progress_bar": "false",
            "trainer.default_root_dir": workload.folder / "runs",
            "trainer.callbacks+": json.dumps(clock),
            **settings,
        }
        paths = CHECKOUT, CHECKOUT / "scripts", os.environ.get("PYTHONPATH")
        ours = {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "POINT2VEC_CACHE": str(workload.folder / "cache"),
        }
        flags = [f"--{key}={value}" for key, value in settings.items()]
        self.steps = steps
        self.turns: list[dict[str, float]] = []
        self._process = subprocess.Popen(
            [sys.executable, "-m", "point2vec", "fit", "-c", config, *flags],
            cwd=workload.folder,
            env={**os.environ, **ours, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self) -> Self:
        self.wait_until_ready()
        return self

    def wait_until_ready(self) -> None:
        """Then it has started up, and no longer takes processor time."""
        self._next_report()

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def __call__(self) -> float:
        print(self.steps, file=self._process.stdin, flush=True)
        self.turns.append(self._next_report())
        return self.turns[-1]["seconds"]

    def _next_report(self) -> dict[str, float]:
        for line in cast(IO[str], self._process.stdout):
            if line.startswith(REPORT_MARK):
                return json.loads(line.removeprefix(REPORT_MARK))
        sys.exit(f"`point2vec fit` ended early, with exit code {self._process.wait()}.")
