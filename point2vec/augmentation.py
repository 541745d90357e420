"""A user's own augmentation, which follows the standard one. Internal."""

from typing import Any, ClassVar

from torch import Tensor

from point2vec.errors import require
from point2vec.registry import Registry
from point2vec.transforms import AugmentConfig, augment


class Augmentation:
    """Changes each training batch on its device. A subclass gives `apply`."""

    Config: ClassVar[type[AugmentConfig]] = AugmentConfig

    def __init__(self, config: Any) -> None:
        self.config = config

    def apply(self, points: Tensor) -> Tensor:
        """Move the points (B, N, 3), which are y up and already scaled, normalised and rotated.

        Each must keep its row, since labels and views are matched by row. Draw with `torch.rand`
        and its like, so that a run repeats.
        """
        return points

    def __call__(self, points: Tensor, unit_sphere: bool) -> Tensor:
        moved = self.apply(augment(points, self.config, unit_sphere))
        require(
            isinstance(moved, Tensor) and moved.shape == points.shape,
            f"{self.config.name}: `apply` must return a tensor of the shape that it was given.",
        )
        return moved


AUGMENTATIONS = Registry[Augmentation](
    "model.augment.name", Augmentation, {"standard": Augmentation}
)
