"""A stored file never causes an import, whatever it names."""

import contextlib
import json
import sys

import numpy as np
import pytest
import torch

import point2vec
from point2vec import UserError
from tests.support.runs import cli, fit, refused
from tests.support.scripts import ragged
from tests.support.settings import parsed

NAMED = "stranger.Thing"
AS_CLASS = {"class_path": NAMED}
INSIDE_A_STOCK_CLASS = {
    "class_path": "torch.optim.lr_scheduler.LambdaLR",
    "init_args": {"lr_lambda": NAMED},
}


@pytest.fixture(autouse=True)
def _stranger(workdir, monkeypatch):
    """A module that could be imported, and that no test may import."""
    (workdir / "stranger.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(workdir)
    yield
    assert sys.modules.pop("stranger", None) is None


def remembering(checkpoint, key, value):
    contents = torch.load(checkpoint, weights_only=True)
    run = json.loads(contents["point2vec_run"])
    run["settings"][key] = run["from_files"][key] = value
    torch.save({**contents, "point2vec_run": json.dumps(run)}, "edited.ckpt")
    return "edited.ckpt"


def test_the_stranger_is_imported_when_a_flag_names_it():
    with pytest.raises(UserError):
        parsed("fit", ["--trainer.callbacks", json.dumps([AS_CLASS])])
    assert sys.modules.pop("stranger")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("trainer.callbacks", [AS_CLASS]),
        ("trainer.plugins", [AS_CLASS]),
        *(
            (f"trainer.{name}", AS_CLASS)
            for name in ("logger", "strategy", "profiler", "max_epochs")
        ),
        ("trainer.accelerator", NAMED),
        ("trainer", {"callbacks": [AS_CLASS]}),
        *((key, value) for key in ("optimizer", "lr_scheduler") for value in (NAMED, AS_CLASS)),
        ("optimizer.class_path", NAMED),
        ("lr_scheduler", INSIDE_A_STOCK_CLASS),
        *((f"model.{group}.name", NAMED) for group in ("objective", "encoder", "augment")),
        ("model.objective", {"name": NAMED}),
        ("model.optimizer", AS_CLASS),
        ("model.optimizer", json.dumps(AS_CLASS)),
        ("model.optimizer.class_path", NAMED),
        ("model.objective.mask", NAMED),
        ("model.objective.mask.class_path", NAMED),
        ("data.class_path", NAMED),
        ("data.data_dir", AS_CLASS),
        ("config", "names_it.yaml"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_no_remembered_setting_imports(workdir, pretrained, key, value):
    """Of all commands, `fit` remembers the most."""
    (workdir / "names_it.yaml").write_text(json.dumps({"trainer": {"callbacks": [AS_CLASS]}}))
    with contextlib.suppress(UserError):
        parsed("fit", ["--ckpt_path", remembering(pretrained, key, value)])
    assert "stranger" not in sys.modules


@pytest.mark.parametrize(
    ("key", "value"), [("trainer.callbacks", [AS_CLASS]), ("model.objective.name", NAMED)], ids=str
)
@pytest.mark.slow
def test_no_way_of_opening_a_run_imports(pretrained, key, value):
    path = remembering(pretrained, key, value)
    for command in ("fit", "test"):
        with pytest.raises(SystemExit):
            cli(command, "--ckpt_path", path, "--print_config")
    with contextlib.suppress(UserError):
        point2vec.Pretrain.load_from_checkpoint(path)
    assert "stranger" not in sys.modules


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("model.objective.name", NAMED, f"--model.objective.name {NAMED}, or objective=..."),
        ("model.augment.name", NAMED, f"--model.augment.name {NAMED}, or augmentation=..."),
        ("optimizer", AS_CLASS, "Give --optimizer"),
    ],
)
def test_the_message_says_what_to_give_and_embedding_needs_none(
    pretrained, capsys, key, value, remedy
):
    path, clouds = remembering(pretrained, key, value), ragged(2)
    assert remedy in refused(capsys, "fit", "--ckpt_path", path)
    assert np.array_equal(
        point2vec.load(path).embed(clouds), point2vec.load(pretrained).embed(clouds)
    )


def test_a_manifest_that_names_an_encoder_asks_for_it(pretrained):
    contents = torch.load(pretrained, weights_only=True)
    manifest = json.loads(contents["point2vec_manifest"])
    manifest["encoder"]["name"] = NAMED
    torch.save({**contents, "point2vec_manifest": json.dumps(manifest)}, "edited.ckpt")
    with pytest.raises(UserError, match=f"--encoder {NAMED}.*encoder=..."):
        point2vec.load("edited.ckpt")


def test_lightnings_own_hyperparameters_import_nothing(pretrained):
    contents = torch.load(pretrained, weights_only=True)
    contents["hyper_parameters"] = {"_instantiator": NAMED, "_class_path": NAMED}
    torch.save(contents, "edited.ckpt")
    assert point2vec.Pretrain.load_from_checkpoint("edited.ckpt").config.num_points == 64
    run = fit("runs", "pretrain", "--ckpt_path", "edited.ckpt", "--trainer.max_epochs", 3)
    assert run.checkpoint["global_step"] == 12
