"""The PointNet as the paper writes it, to check the fast one against."""

import torch


def plain_pointnet(net, offsets):
    def normed(norm, x):
        return norm(x.flatten(0, -2)).view(x.shape).relu()

    features = net.linear2(normed(net.norm1, net.linear1(offsets)))
    both = torch.cat([features.amax(2, keepdim=True).expand_as(features), features], dim=-1)
    return net.linear4(normed(net.norm2, net.linear3(both))).amax(2)
