"""What the measurements share: a device, a batch of clouds, and a folder to work in."""

import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

import point2vec
from point2vec.data import generated
from point2vec.data.items import prepared_batch
from point2vec.data.preprocessing import Preprocessing

CHECKOUT = Path(__file__).resolve().parents[2]
POINTS = 8192


@dataclass
class Workload:
    device: torch.device
    folder: Path
    batch_size: int
    rounds: int
    sources: Path | None = None  # a folder of the user's clouds, in place of generated ones
    tile: Path | None = None  # a scan to repeat, in place of a generated one

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @cached_property
    def clouds(self) -> torch.Tensor:
        """(batch_size, POINTS, 3), on the CPU."""
        random = np.random.default_rng(0)
        if self.sources is None:
            clouds = [
                generated.generate(name, POINTS, random)[0] for name in [*generated.PARTS] * 3
            ]
        else:
            files = sorted(path for path in self.sources.rglob("*") if path.is_file())
            large = (cloud for cloud in map(point2vec.read_points, files) if len(cloud) >= POINTS)
            clouds = list(islice(large, self.batch_size))
            if not clouds:
                sys.exit(f"--clouds: no file in {self.sources} has {POINTS} points.")
            print(f"Using {len(clouds)} different clouds", file=sys.stderr)
        chosen = (random.permutation(x)[:POINTS] for x in islice(cycle(clouds), self.batch_size))
        return prepared_batch(Preprocessing(1), chosen).points

    def data_folder(self, batches: int) -> Path:
        """A folder with this many batches' files."""
        train = self.folder / f"data-{batches}" / "train"
        if not train.exists():
            train.mkdir(parents=True)
            random = np.random.default_rng(0)
            for index, cloud in enumerate(islice(cycle(self.clouds), batches * self.batch_size)):
                stretch = random.uniform(0.5, 1.5, 3).astype(np.float32)  # copies would count once
                np.save(train / f"{index}.npy", cloud.numpy() * stretch)
        return train.parent
