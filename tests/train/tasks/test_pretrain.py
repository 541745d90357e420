import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision

import point2vec
from point2vec import Point2VecWarning
from point2vec.train.trainer import Trainer
from tests.support.runs import Run, fit, refused, spy, tiny
from tests.support.tasks import task_and_data


def test_the_log_has_the_loss_rate_decay_throughput_and_health(tmp_path):
    run = fit(tmp_path, "pretrain", "--data.probes", "[generated:3]")
    for name in ("train_loss", "lr", "clouds_per_second", "prediction_std", "target_std"):
        assert len(run.column(name)) == 8
    assert run.column("ema_decay")[:4] == pytest.approx([0, 0.999895, 0.99999, 0.99999], abs=1e-9)
    assert len(run.column("val_loss")) == len(run.column("probe_generated_svm_standardised")) == 1


@pytest.mark.slow
def test_the_first_step_copies_the_student_and_the_second_averages(tmp_path):
    flags = [f"--model.objective.teacher.decay_{end}=0.75" for end in ("start", "end")]
    flags += ["--model.optimizer.min_lr", 1e-3]  # a constant rate, whatever the run's length
    one, two = (
        fit(tmp_path / n, "pretrain", *flags, "--trainer.max_steps", n).weights for n in "12"
    )
    student, teacher = "encoder.transformer.norm.bias", "objective.teacher.average.norm.bias"
    assert one[student].any()
    assert torch.equal(one[teacher], one[student])
    torch.testing.assert_close(two[teacher], 0.75 * one[student] + 0.25 * two[student])


@pytest.mark.parametrize("clip", [None, 1.0], ids=["fused", "clipped"])
def test_the_teacher_moves_once_for_each_real_step(clip):
    """7 batches, accumulation 2 and one overflow are 3 real steps."""
    task, data = task_and_data("pretrain", "--data.batch_size", 2)
    task.encoder.position.fc1.bias.register_hook(
        lambda grad: grad * (torch.inf if task.global_step == 1 else 1)
    )
    Trainer(
        accelerator="cpu",
        plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4)),
        accumulate_grad_batches=2,
        limit_train_batches=7,
        gradient_clip_val=clip,
        max_epochs=1,
        barebones=True,
    ).fit(task, datamodule=data)
    assert (task.global_step, task.teacher_updates) == (4, 3)


def test_a_collapse_is_reported(tmp_path, pretrained):
    contents = torch.load(pretrained, weights_only=True)
    for key, weight in contents["state_dict"].items():
        if "linear4" in key or "position.fc2" in key:
            weight.zero_()  # every patch now looks the same
    torch.save(contents, tmp_path / "flat.ckpt")
    flags = "--model.pretrained_ckpt_path", tmp_path / "flat.ckpt", "--trainer.max_steps", 1
    with pytest.warns(Point2VecWarning, match="Collapse: (prediction|target)_std"):
        fit(tmp_path, "pretrain", *flags)


@pytest.mark.parametrize("log_every", [1, 100])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, capsys, log_every):
    flags = *spy("Poison", step=5), "--trainer.log_every_n_steps", log_every
    flags += "--save_every_minutes", 0
    assert "diverged" in refused(
        capsys, *tiny(tmp_path, "pretrain", *flags, "--trainer.max_epochs", 3)
    )
    assert Run.only(tmp_path).checkpoint["global_step"] == 5
    point2vec.load(Run.only(tmp_path).last)


def test_an_absent_probe_is_skipped_with_a_warning(tmp_path):
    with pytest.warns(Point2VecWarning, match="probe on nowhere is skipped") as caught:
        fit(tmp_path, "pretrain", "--data.probes", "[nowhere]", "--trainer.max_steps", 1)
    assert sum("is skipped" in str(warning.message) for warning in caught) == 1
