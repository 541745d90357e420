"""Pretrain with Lightning's own Trainer, on a Dataset of your own.

python examples/pretrain_own_dataset.py
"""

import numpy as np
import pytorch_lightning as pl
from torch.utils.data import DataLoader, Dataset

import point2vec


class Boxes(Dataset[np.ndarray]):
    """Stands for your data. An item is an (N, 3) array of any size, position and scale."""

    def __len__(self) -> int:
        return 128

    def __getitem__(self, index: int) -> np.ndarray:
        random = np.random.default_rng(index)
        points = random.uniform(-1, 1, (random.integers(300, 900), 3))
        surface = points / abs(points).max(axis=1, keepdims=True)
        return surface * random.uniform(1, 5, 3) + random.uniform(-1000, 1000, 3)


if __name__ == "__main__":
    pl.seed_everything(0)
    task = point2vec.Pretrain.from_config("demo", overrides={"model.optimizer.lr": 2e-3})
    loader = DataLoader(Boxes(), batch_size=16, shuffle=True, collate_fn=point2vec.collate)
    trainer = pl.Trainer(max_epochs=5, log_every_n_steps=8, default_root_dir="runs")
    trainer.fit(task, loader)

    task.to_model().save("boxes.safetensors")
    print(point2vec.load("boxes.safetensors").embed(Boxes()[0]).shape)
