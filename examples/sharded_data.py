"""A stream from WebDataset shards, which is how a million shapes are stored. It needs `webdataset`.

python examples/sharded_data.py shards   # writes some shards to try it on
point2vec fit -c demo --data examples.sharded_data.ShardedData --data.folder shards
"""

import io
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import webdataset as wds
from torch.utils.data import DataLoader

import point2vec


class ShardedData(pl.LightningDataModule):
    trainer: pl.Trainer

    def __init__(
        self, folder: str, batch_size: int = 32, num_workers: int = 0, buffer: int = 1000
    ) -> None:
        """Tar files in which each shape is a member NAME.points.npy.

        Args:
            folder: Holds the shards. There must be one or more for each worker of each rank.
            batch_size: Shapes a batch on each device.
            num_workers: Loader processes a device.
            buffer: Shapes that each worker shuffles among. Only these are in memory.
        """
        super().__init__()
        self.shards = [str(path) for path in sorted(Path(folder).glob("*.tar"))]
        if not self.shards:
            raise point2vec.UserError(f"{folder}: holds no .tar file.")
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.buffer = buffer

    def train_dataloader(self) -> DataLoader[Any]:
        # A stream cannot seek. With the step in its seed, a resumed run at least reads in another
        # order, and does not begin with the same shapes again.
        seed = self.trainer.global_step
        shards = wds.WebDataset(
            self.shards,
            nodesplitter=wds.split_by_node,  # each rank reads its own shards
            shardshuffle=len(self.shards),
            detshuffle=True,
            seed=seed,
        )
        shuffled = shards.compose(wds.detshuffle(self.buffer, initial=self.buffer, seed=seed))
        return DataLoader(
            shuffled.map(decode).repeat(),  # endless, so that no rank runs out before the others
            self.batch_size,
            num_workers=self.num_workers,
            collate_fn=point2vec.collate,
        )


def decode(sample: dict[str, Any]) -> dict[str, Any]:
    """Arrays only. WebDataset's own `decode` would also unpickle whatever a shard holds."""
    item = {}
    for name, contents in sample.items():
        if name.endswith(".npy"):
            item[name.removesuffix(".npy")] = np.load(io.BytesIO(contents))
    return item


def write_shards(folder: Path, shards: int = 8, shapes: int = 64, points: int = 512) -> None:
    """Random ellipsoids, `shapes` to a shard."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for shard in range(shards):
        with wds.TarWriter(str(folder / f"{shard:05}.tar")) as writer:
            for shape in range(shapes):
                directions = random.normal(size=(points, 3))
                sphere = directions / np.linalg.norm(directions, axis=1, keepdims=True)
                cloud = (sphere * random.uniform(1, 5, 3)).astype(np.float32)
                sample = {"points.npy": cloud, "shard.npy": np.array(shard)}
                writer.write({"__key__": f"{shard}-{shape}", **sample})


if __name__ == "__main__":
    write_shards(Path(sys.argv[1]))
