"""Objectives, encoders, augmentations and optimizers that the package does not know."""

import numpy as np
import pytest
import torch

import point2vec
from point2vec import UserError
from point2vec.plugins import Objective, Outcome
from tests.support import plugins
from tests.support.runs import Run, assert_same_weights, cli, fit, refused, spy, tiny
from tests.support.scripts import loader, ragged, stock_trainer, tiny_task

JEPA = "--model.objective.name", "examples.point_jepa.PointJepa"
DGCNN = "--model.encoder.name", "examples.dgcnn.Dgcnn"
JITTER = "--model.augment.name", "tests.support.plugins.Jitter"


@pytest.mark.slow
def test_their_settings_are_flags_with_help(capsys):
    with pytest.raises(SystemExit):
        cli("fit", "-c", "demo", *JEPA, *DGCNN, *JITTER, "--help")
    shown = " ".join(capsys.readouterr().out.split())
    for flag, text in {
        "objective.targets": "Number of target runs.",
        "encoder.neighbours": "Edges from each point or patch.",
        "augment.sigma": "Spread of the noise.",
    }.items():
        assert text in shown.split(f" --model.{flag} ")[-1][:100]
    assert "--model.objective.masks_per_cloud" not in shown
    assert "--model.encoder.heads" not in shown


@pytest.mark.slow
def test_all_three_resume_exactly_with_the_printed_command(workdir, capsys):
    flags = *JEPA, *DGCNN, *JITTER, "--model.augment.sigma", 0.1, "--model.objective.targets", 2
    whole = fit("whole", "pretrain", *flags)
    with pytest.raises(SystemExit):
        fit("stopped", "pretrain", *flags, *spy("Signal", step=3))
    cli(*capsys.readouterr().err.split("Continue with: point2vec")[1].split())
    assert_same_weights(Run.resumed("stopped").weights, whole.weights)


@pytest.mark.slow
def test_an_augmentation_follows_the_standard_one(tmp_path, pretrained):
    expected = Run(pretrained.parents[1]).column("train_loss")
    assert fit(tmp_path / "a", "pretrain", *JITTER).column("train_loss") == expected
    noisy = fit(tmp_path / "b", "pretrain", *JITTER, "--model.augment.sigma", 0.1)
    assert noisy.column("train_loss") != expected


@pytest.mark.parametrize("objective", ["point2vec", "data2vec", "point_mae", "byol"])
def test_an_encoder_learns_under_every_objective(objective):
    task = tiny_task("Pretrain", encoder=DGCNN[1], objective=objective)
    task.compute_losses(point2vec.collate(ragged(4)))["train_loss"].backward()
    assert [name for name, weight in task.encoder.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("config", ["finetune", "segment_shapenetpart"])
@pytest.mark.slow
def test_an_encoder_fine_tunes_and_exports(workdir, config):
    start = fit("a", "pretrain", *DGCNN, "--trainer.max_steps", 1).last
    flags = "--model.pretrained_ckpt_path", start, "--model.lora.rank", 2
    tuned = fit("b", config, *DGCNN, *flags, "--model.optimizer.layer_decay", 0.5)
    model = point2vec.load(tuned.last, encoder=DGCNN[1])
    model.save("model.safetensors")
    again = point2vec.load("model.safetensors", encoder=type(model.encoder))
    assert type(again.encoder).__name__ == "Dgcnn"
    assert np.array_equal(again.embed(ragged(2)), model.embed(ragged(2)))


def test_a_class_from_a_notebook_needs_no_import_path(workdir):
    class Local(plugins.Shrink):
        pass

    trainer = stock_trainer()
    trainer.fit(task := tiny_task("Pretrain", objective=Local), loader(ragged(4)))
    trainer.save_checkpoint("a.ckpt")
    again = point2vec.Pretrain.load_from_checkpoint("a.ckpt", objective=Local)
    assert_same_weights(again.state_dict(), task.state_dict())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"objective": "nowhere.Class"}, "cannot be imported"),
        ({"objective": "torch.nn.Linear"}, "not a subclass of point2vec.plugins.Objective"),
        ({"objective": plugins.KeepsTheEncoder}, "keeps the encoder"),
        ({"objective": plugins.ForgetsItsTeacher}, "must return each Teacher"),
        ({"objective": plugins.ReturnsATensor}, r"Outcome\(loss\)"),
        ({"objective": plugins.LossForEachCloud}, "a tensor of one number"),
        ({"objective": "tests.support.plugins.Shrnk"}, "no class Shrnk.*: Shrink, "),
        ({"encoder": plugins.WithoutTransformer}, "needs a module `self.transformer`"),
        ({"encoder": plugins.WithoutLayers}, "must return Layers"),
        ({"augmentation": plugins.Untyped}, "sigma needs a type annotation"),
        ({"overrides": {"optimizer.lr": 0.1}}, "Did you mean model.optimizer.lr"),
        (
            {"overrides": {"lr_scheduler": "StepLR"}},
            '^"lr_scheduler": the following arguments are required: step_size',
        ),
        ({"augmentation": plugins.DropsPoints}, "the shape that it was given"),
    ],
)
def test_mistakes_name_their_cause(arguments, cause):
    with pytest.raises(UserError, match=cause):
        tiny_task("Pretrain", **arguments).compute_losses(point2vec.collate(ragged(2)))


@pytest.mark.parametrize("shape", [(4, -1), (4, 1, -1)])
def test_one_vector_for_each_cloud_is_watched_across_the_clouds(shape):
    class OfWholeClouds(Objective):
        def forward(self, encoder, views):
            varied = torch.tensor([0.0, 0, 0, 4])[:, None].expand(4, 5).reshape(shape)
            return Outcome(torch.zeros(()), varied, torch.arange(5.0).expand(4, 5).reshape(shape))

    task = tiny_task("Pretrain", objective=OfWholeClouds)
    metrics = task.compute_losses(point2vec.collate(ragged(4)))
    assert (metrics["prediction_std"], metrics["target_std"]) == (2, 0)


@pytest.mark.slow
def test_a_stock_optimizer_and_scheduler_run_and_resume(workdir):
    flags = "--optimizer", "SGD", "--optimizer.lr", 0.05, "--lr_scheduler", "OneCycleLR"
    whole = fit("whole", "pretrain", *flags)
    optimizer = torch.optim.SGD([torch.ones(1)])
    cycle, rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8), []
    for _ in range(8):
        rates += cycle.get_last_lr()
        optimizer.step()
        cycle.step()
    assert whole.column("lr") == pytest.approx(rates)
    assert whole.checkpoint["optimizer_states"][0]["state"][0].keys() == {"momentum_buffer"}
    with pytest.raises(SystemExit):
        fit("stopped", "pretrain", *flags, *spy("Signal", step=3))
    cli("fit", "--ckpt_path", Run.only("stopped").last)
    assert_same_weights(Run.resumed("stopped").weights, whole.weights)


@pytest.mark.slow
def test_the_bare_flags_of_the_manual_work(workdir):
    run = fit("runs", "pretrain", "--optimizer", "SGD", "--lr_scheduler", "OneCycleLR")
    assert max(run.column("lr")) == pytest.approx(1e-3, rel=0.1)
    cli("fit", "-c", run.folder / "config.yaml", "--trainer.default_root_dir", "again")
    assert_same_weights(Run.only("again").weights, run.weights)


def test_a_run_folder_may_be_named_after_a_scheduler(workdir):
    run = fit("no_OneCycleLR", "pretrain", "--trainer.max_steps", 1)
    assert run.checkpoint["global_step"] == 1


def test_a_run_folder_is_not_taken_for_a_schedulers_peak(workdir):
    run = fit("max_lr_sweep", "pretrain", "--lr_scheduler", "OneCycleLR")
    assert max(run.column("lr")) == pytest.approx(1e-3, rel=0.1)


@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.slow
def test_a_scheduler_by_the_epoch_resumes_exactly(workdir, step):
    flags = "--lr_scheduler", "StepLR", "--lr_scheduler.step_size", 1, "--trainer.max_epochs", 3
    whole = fit("whole", "finetune", *flags)
    assert whole.column("lr") == pytest.approx([1e-3] * 4 + [1e-4] * 4 + [1e-5] * 4)
    with pytest.raises(SystemExit):
        fit("stopped", "finetune", *flags, *spy("Signal", step=step, validating=step == 4))
    cli("fit", "--ckpt_path", Run.only("stopped").last)
    assert Run.resumed("stopped").column("lr") == whole.column("lr")


def test_a_rate_that_the_optimizer_would_ignore_is_refused(tmp_path, capsys):
    flags = "--optimizer", "SGD", "--model.optimizer.lr", 0.1
    assert "no effect beside optimizer" in refused(capsys, *tiny(tmp_path, "pretrain", *flags))
