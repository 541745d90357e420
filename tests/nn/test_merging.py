"""Encoders that merge patches and widen them."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import point2vec
from examples.dgcnn import Dgcnn, DgcnnConfig, Graph
from examples.point_m2ae import PointM2ae, PointM2aeConfig
from point2vec import UserError
from point2vec.nn.encoder import TransformerEncoder, TransformerEncoderConfig
from point2vec.nn.heads import Segmenter, SegmenterConfig
from point2vec.nn.layout import Layout
from point2vec.objectives import OBJECTIVES
from point2vec.objectives.base import View
from point2vec.objectives.teacher import TargetConfig, Targets
from point2vec.plugins import Encoder, EncoderConfig, Layers
from tests.support import scenes
from tests.support.runs import fit
from tests.support.scripts import ITEMS, loader, ragged, stock_trainer, tiny_task

SIZES = {"num_patches": 8, "patch_size": 8, "dim": 16}
MERGING = PointM2aeConfig(**SIZES, heads=2)


class Halving(nn.Module):
    """Joins each two tokens into one, which lies where the second did."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Identity(), nn.Identity()])

    def forward(self, tokens, centres):
        joined = tokens.unflatten(1, (-1, 2)).flatten(2)
        kept = centres[:, 1::2]
        return Layers(joined, [tokens, joined], [], kept, [centres, kept])


class Halves(Encoder):
    def __init__(self, config):
        super().__init__(config)
        self.point = nn.Linear(3, config.dim // 2)
        self.transformer = Halving()

    def tokenize(self, patches):
        return self.point(patches.offsets).amax(2)


class OwnForward(Dgcnn):
    def forward(self, patches):
        return self.transformer(self.tokenize(patches), self.positions(patches.centres))


def trainable_without_gradient(*modules):
    weights = nn.ModuleList(modules).named_parameters()
    return [name for name, weight in weights if weight.requires_grad and weight.grad is None]


@pytest.mark.parametrize(
    "build",
    [
        lambda: TransformerEncoder(TransformerEncoderConfig(**SIZES, depth=2, heads=2)),
        lambda: Dgcnn(DgcnnConfig(**SIZES, depth=2)),
        lambda: OwnForward(DgcnnConfig(**SIZES, depth=2)),
    ],
)
def test_without_merging_all_features_lie_at_the_patches(build):
    encoder = build()
    patches = encoder.group(torch.randn(2, 40, 3))
    layers = encoder(patches)
    assert_close([layers.centres, *layers.block_centres], [patches.centres] * 3)
    assert encoder.measure_layout() == Layout(16, 16, [16, 16], [16, 16], merges=False)


def test_the_example_halves_the_patches_and_doubles_the_width():
    encoder = PointM2ae(MERGING)
    patches = encoder.group(torch.randn(2, 40, 3))
    layers = encoder(patches)
    assert [output.shape[1:] for output in layers.blocks] == [(8, 4), (4, 8), (2, 16)]
    assert layers.final.shape == (2, 2, encoder.width)
    # Farthest point samples of farthest point samples are the first of them.
    assert_close(layers.centres, patches.centres[:, :2])
    assert_close(layers.block_centres[1], patches.centres[:, :4])


def test_measuring_a_layout_changes_neither_the_encoder_nor_the_random_draws():
    encoder = PointM2ae(MERGING)
    random_state = torch.get_rng_state()
    assert encoder.measure_layout() == Layout(4, 3, [4, 8, 16], [], merges=True)
    assert torch.get_rng_state().equal(random_state)
    assert encoder.training
    assert encoder.pointnet.mlp[1].num_batches_tracked == 0


@pytest.mark.parametrize("name", [*OBJECTIVES.built_in, "examples.point_jepa.PointJepa"])
def test_every_objective_trains_every_weight(name):
    objective_class = OBJECTIVES[OBJECTIVES.admit(name)]
    encoder = PointM2ae(MERGING)
    objective = objective_class(objective_class.Config(name), encoder)
    views = [View(points, points) for points in torch.randn(2, 4, 64, 3)]
    loss = objective(encoder, views).loss
    loss.backward()
    assert loss.isfinite()
    assert trainable_without_gradient(encoder, objective) == []


def test_a_target_joins_the_features_that_lie_at_its_patch():
    encoder = Halves(EncoderConfig(**SIZES))
    patches = encoder.group(torch.randn(2, 40, 3))
    layers = encoder(patches)
    config = TargetConfig(layers=(0, 1), layer_norm="none", norm="none")
    targets = Targets(config, encoder.measure_layout())(layers, patches.centres)
    assert_close(targets[..., :8], layers.blocks[0])
    assert_close(targets[:, 1::2, 8:], layers.final, atol=1e-4, rtol=0)


def test_a_segmenter_reads_each_block_where_its_features_lie():
    encoder = Halves(EncoderConfig(**SIZES))
    head = Segmenter(SegmenterConfig(layers=(0, 1)), [8, 16], parts=((0, 1),))
    points = torch.randn(2, 40, 3)
    features = head.describe(encoder, points, torch.zeros(2, dtype=torch.int64)).features
    merged = encoder(encoder.group(points)).final
    expected = nn.functional.layer_norm(merged, [16])
    assert_close(features[:, 1::2, 8:], expected, atol=1e-4, rtol=0)


def test_a_segmenter_trains_every_weight_that_its_blocks_depend_on():
    class Stem(Graph):
        def __init__(self, dim):
            super().__init__(dim, depth=3, neighbours=2)
            self.stem = nn.Linear(dim, dim)

        def forward(self, tokens, positions):
            return super().forward(self.stem(tokens), positions)

    class WithStem(Dgcnn):
        def __init__(self, config):
            super().__init__(config)
            self.transformer = Stem(config.dim)

    task = tiny_task("Segment", {"model.head.layers": [1]}, encoder=WithStem)
    mixer = task.encoder.transformer
    frozen = {weight for weight in task.parameters() if not weight.requires_grad}
    assert frozen == {*mixer.blocks[2].parameters(), *mixer.norm.parameters()}


def test_our_encoder_knows_what_a_trial_run_would_find():
    encoder = TransformerEncoder(TransformerEncoderConfig(**SIZES, depth=3, heads=2))
    assert encoder.measure_layout() == Encoder.measure_layout(encoder)
    assert encoder.weights_behind([1, 0]) == Encoder.weights_behind(encoder, [1, 0])


@pytest.mark.parametrize("kind", ["Classify", "Segment"])
def test_a_head_trains_and_its_model_loads(workdir, kind):
    task = tiny_task(kind, encoder=PointM2ae)
    task.compute_losses(point2vec.collate(ITEMS[kind](4)))["train_loss"].backward()
    assert all(weight.grad is not None for weight in task.encoder.parameters())

    stock_trainer(max_epochs=1).fit(task, loader(ITEMS[kind](8)))
    task.to_model().save("model.safetensors")
    model = point2vec.load("model.safetensors", encoder=PointM2ae)
    (cloud,) = ragged(1)
    if kind == "Classify":
        assert model.logits(cloud).shape == (1, 3)
        assert model.unknown is not None
    else:
        assert model.segment(cloud).shape == (len(cloud),)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"centres": None, "block_centres": ()}, "returns 4 features beside 8 centres"),
        ({"block_centres": ()}, "also need `block_centres`"),
        ({"final": torch.ones(2, 4, 32)}, "have 32 channels, but its `width` is 16"),
    ],
)
def test_layers_that_do_not_describe_themselves_are_refused(change, cause):
    class Faulty(Halves):
        def transform(self, tokens, positions):
            return self.transformer(tokens, positions)._replace(**change)

    with pytest.raises(UserError, match=cause):
        tiny_task("Pretrain", encoder=Faulty)


@pytest.mark.parametrize(
    ("kind", "setting", "cause"),
    [
        ("Classify", {"model.head.pooling": "token"}, "cannot carry a class token"),
        ("Pretrain", {"model.objective.target.part": "mlp"}, "have no `mlps`"),
    ],
)
def test_what_cannot_take_it_says_so_before_training(kind, setting, cause):
    with pytest.raises(UserError, match=cause):
        tiny_task(kind, setting, encoder=PointM2ae)


def test_any_number_of_patches_can_be_grouped():
    config = TransformerEncoderConfig(**SIZES, depth=1, heads=2)
    dropping = TransformerEncoder(replace(config, patch_dropout=0.5))
    points = torch.randn(2, 40, 3)
    for encoder in (dropping, PointM2ae(MERGING)):
        assert encoder.group(points, num_patches=12).offsets.shape == (2, 12, 8, 3)


@pytest.mark.slow
def test_a_scene_head_trains_and_each_point_gets_a_class_and_features(workdir, tiles):
    flags = "--model.encoder.name", "examples.point_m2ae.PointM2ae", "--data.channels", "[]"
    flags += "--data.data_dir", tiles, "--trainer.max_steps", 2, "--trainer.limit_val_batches", 0
    run = fit("runs", "segment_scenes", "--data.classes", scenes.CLASSES, *flags)
    model = point2vec.load(run.last, encoder=PointM2ae)
    scan = scenes.scene(0, 12)
    assert model.segment(scan).shape == (len(scan.points),)
    assert model.embed_points(scan).shape == (len(scan.points), 16)
