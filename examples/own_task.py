"""A task of your own: pretraining that must also tell the proportions of each box in own_data.py.

point2vec fit -c demo -c examples/own_task.yaml
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import point2vec


class WithProportions(point2vec.Pretrain):
    def __init__(self, proportions_weight: float = 1.0, **settings: Any) -> None:
        """Pretraining with a second loss.

        Args:
            proportions_weight: Weight of the loss on the proportions.
        """
        super().__init__(**settings)
        self.save_hyperparameters("proportions_weight")
        self.proportions_weight = proportions_weight
        self.regressor = nn.Linear(2 * self.encoder.width, 3)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        views = [self.draw_view(batch, augmentation) for augmentation in self.augmentations]
        outcome = self.objective(self.encoder, views)

        embeddings = self.encoder.embed(views[0].points)
        error = F.mse_loss(self.regressor(embeddings), views[0].extras["proportions"])
        loss = outcome.loss + self.proportions_weight * error
        self.log_means(train_loss=loss, train_proportions=error)
        return loss
