"""What all the kernels share: reading points, and distances that compare as integers."""

import triton
import triton.language as tl

FARTHEST = tl.constexpr(2**31 - 1)  # no distance and no index is larger


@triton.jit
def load_points(points: tl.tensor, indices: tl.tensor, size: tl.int32) -> tuple[tl.tensor, ...]:
    """x, y and z in the shape of `indices`, from a (size, 3) cloud. Zero past its end."""
    addresses = points + indices.to(tl.int64) * 3
    x = tl.load(addresses, mask=indices < size, other=0.0)
    y = tl.load(addresses + 1, mask=indices < size, other=0.0)
    z = tl.load(addresses + 2, mask=indices < size, other=0.0)
    return x, y, z


@triton.jit
def distance_bits(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """The squared length as int32 bits, which sort as the length does.

    Without its sign bit a NaN is just a very large distance, so it cannot lead to a bad index.
    """
    return (x * x + y * y + z * z).to(tl.int32, bitcast=True) & FARTHEST
