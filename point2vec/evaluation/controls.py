"""Untrained encoders, which show how much of a probe's score was learnt."""

import copy

import numpy as np
import torch
from torch.optim.swa_utils import update_bn

from point2vec.channels import count_columns
from point2vec.datasets.batch import Batches
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.preparation import Preprocessing
from point2vec.evaluation.probes import sampled
from point2vec.nn.encoder import Encoder, EncoderConfig, build_encoder

_CLOUDS, _AT_ONCE = 1024, 32  # from which the statistics are taken


def untrained_encoders(
    config: EncoderConfig, how: Preprocessing, train: CloudSet, seed: int, device: torch.device
) -> dict[str, Encoder]:
    """The stricter control has the same random weights, and BatchNorm's statistics from `train`.

    Any training run gives an encoder those statistics, even one that learns nothing.
    """
    torch.manual_seed(seed)
    untrained = build_encoder(config, count_columns(how.channels)).to(device).eval()
    stricter, batches = copy.deepcopy(untrained), Batches(train, how.num_points)
    chosen = np.random.default_rng(seed).permutation(len(train))[:_CLOUDS]
    pieces = np.array_split(chosen, -(-len(chosen) // _AT_ONCE))
    inputs = ([stricter.group(sampled(batches[piece.tolist()], how, device))] for piece in pieces)
    update_bn(inputs, stricter)
    return {"untrained": untrained, "stricter_control": stricter}
