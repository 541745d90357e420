"""Seeded clouds that are hard in different ways."""

import torch


def scattered(batch, size, seed=0):
    return torch.rand(batch, size, 3, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def lattice(batch, size, seed=0):
    """At most 125 places, so ties and duplicates abound. Every distance is exact."""
    return (scattered(batch, size, seed) * 2.49).round() / 2


def flat_with_outlier(batch, size, seed=0):
    points = scattered(batch, size, seed)
    points[:, size // 2] = 1e6
    points[:, :, 2] = 0.25
    return points


def identical(batch, size, seed=0):
    return scattered(batch, 1, seed).repeat(1, size, 1)


def overflowing(batch, size, seed=0):
    """Squared distances are infinite."""
    return lattice(batch, size, seed) * 2.0**100


KINDS = [scattered, lattice, flat_with_outlier, identical, overflowing]
