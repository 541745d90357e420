"""A DataModule of your own, on the main command.

point2vec fit -c demo --data examples.own_data.BoxData --data.batch_size 8
"""

from typing import Any

import numpy as np
import pytorch_lightning as pl
from torch.utils.data import DataLoader, Dataset

import point2vec

SHAPES = {"rod": (1, 1, 5), "plate": (1, 5, 5), "cube": (3, 3, 3)}


class Boxes(Dataset[dict[str, Any]]):
    """Stands for your data. The points may have any number, position and scale."""

    def __init__(self, seeds: range) -> None:
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> dict[str, Any]:
        random = np.random.default_rng(self.seeds[index])
        label = index % len(SHAPES)
        sides = list(SHAPES.values())[label] * random.uniform(0.8, 1.2, 3)
        points = random.uniform(-1, 1, (random.integers(300, 900), 3))
        surface = points / abs(points).max(axis=1, keepdims=True)
        return {"points": surface * sides, "label": label, "proportions": sides / sides.max()}


class BoxData(pl.LightningDataModule):
    class_names = tuple(SHAPES)  # a classifier is built for these

    def __init__(self, count: int = 256, batch_size: int = 16) -> None:
        """Random boxes.

        Args:
            count: Boxes to train on.
            batch_size: Boxes a batch on each device.
        """
        super().__init__()
        self.count = count
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader[Any]:
        boxes = Boxes(range(self.count))
        return DataLoader(boxes, self.batch_size, shuffle=True, collate_fn=point2vec.collate)

    def val_dataloader(self) -> DataLoader[Any]:
        boxes = Boxes(range(self.count, self.count + 30))
        return DataLoader(boxes, self.batch_size, collate_fn=point2vec.collate)
