import ast
import inspect
import math
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from examples.dgcnn import Dgcnn, DgcnnConfig
from point2vec import UserError, plugins
from point2vec.nn.encoder import TransformerEncoder, TransformerEncoderConfig
from point2vec.objectives import dino
from point2vec.objectives.dino import Dino, DinoConfig, distillation_loss, koleo_loss, random_crop
from point2vec.plugins import View
from tests.support.runs import on_ranks

SMALL = TransformerEncoderConfig(
    num_patches=8, patch_size=8, dim=16, pointnet_widths=(8, 8, 8), depth=1, heads=2
)


def two_views(count=4):
    return [View(points, points) for points in torch.randn(2, count, 64, 3)]


def test_it_is_written_on_public_names_alone():
    imported = set()
    for node in ast.walk(ast.parse(inspect.getsource(dino))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("point2vec"):
            imported |= {alias.name for alias in node.names}
    assert imported - set(plugins.__all__) == {"UserError"}


def test_a_crop_is_a_connected_fraction_of_its_cloud_at_the_clouds_size():
    x = torch.linspace(-2, 2, 100)
    rows = torch.arange(100.0)  # a channel, which tells where each point came from
    line = torch.stack([x, 0 * x, 0 * x, rows], dim=1).expand(200, -1, -1)
    crops = random_crop(line, (0.2, 0.4), num_points=50)
    kept = [crop[:, 3].unique() for crop in crops]
    assert all((crop_rows.diff() == 1).all() for crop_rows in kept)
    sizes = [len(crop_rows) for crop_rows in kept]
    assert (min(sizes), max(sizes)) == (20, 40)
    assert len({int(crop_rows[0]) for crop_rows in kept}) > 40
    assert_close(crops[..., :3].mean(1), torch.zeros(200, 3))
    assert_close(crops[..., 0].abs().amax(1), torch.full([200], 2.0))


def test_each_global_crop_teaches_every_crop_but_itself():
    logits = torch.randn(4, 3, 5)
    targets = torch.randn(2, 3, 5).softmax(-1)
    pairs = [(0, 1), (0, 2), (0, 3), (1, 0), (1, 2), (1, 3)]
    losses = [F.cross_entropy(logits[student], targets[teacher]) for teacher, student in pairs]
    assert_close(distillation_loss(logits, targets), sum(losses) / 6)


def test_koleo_by_hand():
    embeddings = torch.tensor([[3.0, 0], [0, 1], [-0.6, -0.8]])
    nearest_distances = torch.tensor([2, 2, 3.2]).sqrt()
    assert_close(koleo_loss(embeddings, False), -nearest_distances.log().mean())
    assert koleo_loss(embeddings[:1], False) == 0
    assert koleo_loss(torch.ones(2, 2), False).isfinite()


def test_the_student_sees_all_crops_and_the_teacher_the_global_ones():
    encoder = TransformerEncoder(SMALL)
    objective = Dino(DinoConfig(), encoder)
    student, teacher = [], []
    encoder.register_forward_hook(lambda _, x, __: student.append(x[0].centres.shape[:2]))
    objective.teacher.register_forward_hook(lambda _, x, __: teacher.append(x[0].centres.shape[:2]))
    outcome = objective(encoder, two_views())
    assert (student, teacher) == ([(8, 8), (16, 2)], [(8, 8)])
    terms = outcome.metrics
    assert_close(outcome.loss, terms["distillation"] + 0.1 * terms["koleo"])
    assert 0 < terms["teacher_entropy"] < terms["prototype_entropy"] < math.log(1024)


@pytest.mark.parametrize(("progress", "expected"), [(0, 0.03), (0.15, 0.04), (0.9, 0.05)])
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_the_teachers_temperature_warms_up(kind, progress, expected):
    objective = Dino(DinoConfig(), TransformerEncoder(SMALL))
    objective.progress = kind(progress)
    assert objective.teacher_temperature().item() == pytest.approx(expected)


def test_the_centre_follows_the_teacher_in_training_only_and_is_subtracted():
    encoder = TransformerEncoder(SMALL)
    objective = Dino(DinoConfig(), encoder)
    logits = []
    objective.teacher_head.register_forward_hook(lambda _, __, output: logits.append(output))
    objective(encoder, two_views())
    objective.eval()(encoder, two_views())
    assert_close(objective.centre, 0.1 * logits[0].mean(0))

    objective.centre[1:] += 10  # leaves the first prototype only
    assert objective(encoder, two_views()).metrics["prototype_entropy"] < 1e-3


@pytest.mark.slow
def test_it_compiles_to_one_graph_for_the_whole_run():
    encoder = TransformerEncoder(SMALL)
    objective = Dino(DinoConfig(), encoder)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        objective, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    temperatures = []
    for progress in (0.0, 1.0):
        objective.progress = torch.tensor(progress)
        temperatures.append(compiled(encoder, two_views()).metrics["teacher_temperature"].item())
    assert temperatures == pytest.approx([0.03, 0.05])
    assert len(graphs) == 1


def test_mixed_precision_keeps_the_loss_and_the_centre_in_float32():
    encoder = TransformerEncoder(SMALL)
    objective = Dino(DinoConfig(), encoder)
    with torch.autocast("cpu", torch.bfloat16):
        loss = objective(encoder, two_views()).loss
    loss.backward()
    assert loss.dtype == objective.centre.dtype == torch.float32
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())


def centre_and_koleo_on_a_rank():
    torch.manual_seed(0)
    rows = torch.randn(6, 1024)
    whole_koleo = koleo_loss(rows, is_training=True)
    rank = int(os.environ["LOCAL_RANK"])
    dist.init_process_group("gloo", rank=rank)
    objective = Dino(DinoConfig(), TransformerEncoder(SMALL))
    objective.update_centre(rows.chunk(2)[rank])
    assert_close(objective.centre, 0.1 * rows.mean(0))
    koleo = koleo_loss(rows.chunk(2)[rank], is_training=True)
    dist.all_reduce(koleo)
    assert_close(koleo / 2, whole_koleo)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_get_the_centre_and_the_koleo_of_their_whole_batch(tmp_path):
    on_ranks(2, tmp_path / "log", centre_and_koleo_on_a_rank)


def test_an_encoder_that_groups_a_fixed_number_of_patches_takes_no_local_crops():
    class FixedGroups(Dgcnn):
        def group(self, points):
            return super().group(points)

    encoder = FixedGroups(DgcnnConfig(num_patches=8, patch_size=8, dim=16, depth=1))
    with pytest.raises(UserError, match="needs the argument `num_patches`"):
        Dino(DinoConfig(), encoder)
    assert Dino(DinoConfig(local_crops=0), encoder)(encoder, two_views()).loss.isfinite()


@pytest.mark.parametrize(
    "setting", [{"local_fraction": (0.5, 0.2)}, {"teacher_temperature": (0, 1)}, {"prototypes": 1}]
)
def test_a_bad_setting_is_named(setting):
    (name,) = setting
    with pytest.raises(UserError, match=f"model.objective.{name} must"):
        DinoConfig(**setting)
