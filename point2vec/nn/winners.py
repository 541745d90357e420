"""The gradient of a maximum over points, compiled, visiting only the points that won."""

import numpy as np
from torch import Tensor

from point2vec.ops.numba_backend import kernel, run_in_parts


def through_maximum(
    grad: Tensor, winners: Tensor, x: Tensor, weight: Tensor, to_x: Tensor, per_patch: Tensor
) -> Tensor:
    """Pass `grad` (patches, C) back through `max(x @ weight.T)`, and the ReLU that made `x`.

    `to_x` (patches, K, inputs) and `per_patch` (patches, inputs) hold what `x` gets from its other
    uses. `to_x` becomes the gradient before the ReLU, and the weight's gradient is returned.
    """
    (patches, channels), inputs = grad.shape, x.shape[-1]
    to_weight = weight.new_zeros(weight.shape)
    shared = _array(grad), _array(winners), _array(x)
    of_points = *shared, _array(weight), _array(per_patch), to_x.numpy()
    run_in_parts(_to_points, of_points, patches, channels * inputs)
    run_in_parts(_to_channels, (*shared, to_weight.numpy()), channels, patches * inputs)
    return to_weight


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


@kernel
def _to_points(
    grad: np.ndarray,
    winners: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    per_patch: np.ndarray,
    to_x: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """A point sums the rows of the weight whose channels it won."""
    _, size, inputs = x.shape
    for patch in range(first, stop):
        for channel in range(len(weight)):
            point, factor = winners[patch, channel], grad[patch, channel]
            for i in range(inputs):
                to_x[patch, point, i] += factor * weight[channel, i]
        for point in range(size):
            for i in range(inputs):
                total = to_x[patch, point, i] + per_patch[patch, i]
                to_x[patch, point, i] = total * (x[patch, point, i] > 0)


@kernel
def _to_channels(
    grad: np.ndarray,
    winners: np.ndarray,
    x: np.ndarray,
    to_weight: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """A row of the weight sums the points that won its channel."""
    patches, _, inputs = x.shape
    for patch in range(patches):
        for channel in range(first, stop):
            point, factor = winners[patch, channel], grad[patch, channel]
            for i in range(inputs):
                to_weight[channel, i] += factor * x[patch, point, i]
