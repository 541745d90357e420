"""The PointNet as the paper writes it, to check the fast one against."""

from point2vec.nn.encoder import PointNet

plain_pointnet = PointNet.plain
