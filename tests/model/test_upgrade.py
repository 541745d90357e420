"""Older files are brought up to date in one place. tests/promises resumes and reruns them all."""

import copy
import json

import pytest
import torch

from point2vec.model.manifest import BEST_KEY, RUN_KEY, SETTINGS_KEY, upgrade
from tests.support.runs import REPOSITORY, Run, cli, refused, tiny

STORED = REPOSITORY / "tests/promises"
GONE = "fix_estimated_stepping_batches"


def without_tensors(path):
    contents = torch.load(path, weights_only=True)
    return {k: v for k, v in contents.items() if k not in ("state_dict", "optimizer_states")}


@pytest.mark.parametrize(
    "name",
    [path.relative_to(STORED).as_posix() for path in sorted(STORED.glob("format_[12]/*.ckpt"))],
)
def test_upgrading_drops_the_old_setting_and_a_second_time_changes_nothing(name):
    stored = without_tensors(STORED / name)
    assert GONE in repr(stored)
    once = upgrade(stored)
    assert GONE not in once.get(RUN_KEY, "") + once.get(SETTINGS_KEY, "")
    assert repr(upgrade(copy.deepcopy(once))) == repr(once)


def test_a_checkpoint_of_today_needs_no_upgrade(classifier):
    stored = without_tensors(classifier)
    upgraded = upgrade(copy.deepcopy(stored))
    assert json.loads(upgraded.pop(RUN_KEY)) == json.loads(stored.pop(RUN_KEY))  # in any order
    assert repr(upgraded) == repr(stored)


def test_format_1_gets_what_it_did_not_store():
    stored = without_tensors(STORED / "format_1/classify.ckpt")
    then = json.loads(stored[RUN_KEY])
    assert "model.optimizer.name" not in then["settings"]
    upgrade(stored)
    assert json.loads(stored[RUN_KEY])["settings"]["model.optimizer.name"] == "adamw"
    assert stored["lr_schedulers"] == [{"last_epoch": 8}]
    assert stored[BEST_KEY] == then["best"]


def test_files_with_the_old_setting_run_and_do_not_pass_it_on(workdir):
    config, checkpoint = (STORED / f"format_1/pretrain.{suffix}" for suffix in ("yaml", "ckpt"))
    assert GONE in config.read_text()
    cli("fit", "-c", config, "--ckpt_path", checkpoint, "--trainer.max_epochs", 3)
    run = Run.only("runs")
    assert len(run.column("train_loss")) == 4
    assert GONE not in (run.folder / "config.yaml").read_text() + repr(without_tensors(run.last))


def test_the_old_flag_is_refused(tmp_path, capsys):
    message = refused(capsys, *tiny(tmp_path, "pretrain", f"--model.{GONE}", "true"))
    assert f"model.{GONE} is not an option" in message
