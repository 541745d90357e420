import pytest
import torch

from point2vec import ops
from tests.ops import clouds


def group(points, start, count, radius):
    chosen = ops.farthest_point_sample(points, count, start)
    centres = points.gather(1, chosen[:, :, None].expand(-1, -1, 3))
    return centres, ops.knn(centres, points, 4), ops.ball_query(centres, points, 3, radius)


def test_meta_device():
    points = torch.empty(2, 50, 3, device="meta", dtype=torch.bfloat16)
    _, nearest, in_ball = group(points, None, 8, 0.5)
    assert (nearest.shape, in_ball.shape) == ((2, 8, 4), (2, 8, 3))
    assert nearest.is_meta
    assert nearest.dtype == in_ball.dtype == torch.int64


@pytest.mark.parametrize(("dynamic", "stance"), [(False, "default"), (True, "fail_on_recompile")])
@pytest.mark.slow
def test_compiles_without_graph_breaks(dynamic, stance):
    torch.compiler.reset()
    compiled = torch.compile(group, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    compiled(clouds.scattered(2, 50).requires_grad_(), torch.arange(2), 8, 0.5)

    points, start = clouds.scattered(5, 70).requires_grad_(), torch.arange(5)
    with torch.compiler.set_stance(stance):
        result = compiled(points, start, 9, 0.5)
    torch.testing.assert_close(result, group(points, start, 9, 0.5))
    result[0].sum().backward()
    assert points.grad.sum() == 5 * 9 * 3


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("farthest_point_sample", (clouds.scattered(2, 50), 8, torch.tensor([1, 2]), None)),
        ("knn", (clouds.scattered(2, 5), clouds.scattered(2, 50), 4, None)),
        ("ball_query", (clouds.scattered(2, 5), clouds.scattered(2, 50), 4, 0.5, "torch")),
    ],
)
def test_fakes_match_the_real_operators(name, arguments):
    torch.library.opcheck(getattr(torch.ops.point2vec, name), arguments)
