"""Export the mean of the weights in several checkpoints of one run."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

import point2vec
from point2vec import Model


def average(checkpoints: Sequence[Path]) -> Model:
    """All that is no weight comes from the last checkpoint."""
    models = [point2vec.load(path) for path in checkpoints]
    last = models[-1]
    if any(model.manifest != last.manifest for model in models):
        raise SystemExit("The checkpoints are of different models.")
    states = [model.state_dict() for model in models]
    for name, weight in last.state_dict().items():
        if weight.is_floating_point():
            weights = torch.stack([state[name] for state in states])
            weight.copy_(weights.mean(0))
    return last


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new .safetensors file")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists already")
    average(options.checkpoints).save(options.output)
