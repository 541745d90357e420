"""Every shipped config, through the real command line, on files in the real layouts."""

import math

import pytest

from point2vec.train.config_files import read_named_config, shipped_configs
from tests.support import folders
from tests.support.runs import TINY, Run, cli, fit, refused, tiny
from tests.support.settings import parsed
from tests.support.tasks import SHIPPED, with_data

PRETRAINING = {
    "pretrain": folders.shapenet55,
    "pretrain small pretrain_modelnet40": folders.modelnet_hdf5,
    "pretrain data2vec": folders.shapenet55,
    "pretrain point_mae": folders.shapenet55,
    "pretrain_cpu byol": folders.own_folder,
    "demo": folders.own_folder,
}
FINE_TUNING = {
    "finetune_modelnet40": folders.modelnet_hdf5,
    "finetune_modelnet40 from_scratch": folders.modelnet_resampled,
    "finetune_scanobjectnn": folders.scanobjectnn,
    "segment_shapenetpart": folders.shapenetpart,
    "finetune": folders.own_folder,
    "fewshot": folders.own_folder,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")  # the tile has no colours
@pytest.mark.usefixtures("small_scans")
@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_takes_a_step_with_its_own_settings(workdir, own_files, name):
    configs, *flags = with_data(SHIPPED[name], own_files)
    flags += ["--trainer.max_steps", 1, "--trainer.limit_val_batches", 0]
    run = fit("runs", configs, *flags)
    (loss,) = run.column("train_loss")
    assert math.isfinite(loss)
    saved, shrunk = (read_named_config(str(path)) for path in (run.folder / "config.yaml", TINY))
    own = {k: v for k, v in read_named_config(name).items() if k not in shrunk}
    own = {key: value for key, value in own.items() if f"--{key}" not in flags}
    own.pop("trainer.logger", None)  # it is saved with all of its class's defaults
    assert {key: saved[key] for key in own} == own


@pytest.mark.parametrize("name", ["finetune", "configs/finetune.yaml"])
def test_a_shipped_config_is_found_from_any_folder(workdir, name):
    settings = parsed("fit", ["-c", name])
    assert (settings.task, settings.config.trainer.max_epochs) == ("classify", 50)


def test_a_missing_file_is_not_taken_for_the_shipped_config_of_its_name(workdir, capsys):
    message = refused(capsys, "fit", "-c", "finetune.yaml")
    assert "finetune.yaml: no such config. Did you mean finetune?" in message
    (workdir / "finetune.yaml").write_text("trainer: {max_epochs: 7}")
    settings = parsed("fit", ["-c", "finetune.yaml"])
    assert (settings.task, settings.config.trainer.max_epochs) == ("pretrain", 7)


@pytest.mark.parametrize(
    ("first", "second"), list(zip(PRETRAINING, FINE_TUNING, strict=True)), ids=list(FINE_TUNING)
)
@pytest.mark.slow
def test_pretrain_fine_tune_and_test(tmp_path, first, second):
    data = "--data.data_dir", PRETRAINING[first](tmp_path / "unlabelled")
    start = "--model.pretrained_ckpt_path", fit(tmp_path / "a", first, *data).last
    data = "--data.data_dir", FINE_TUNING[second](tmp_path / "labelled")
    tuned = fit(tmp_path / "b", second, *data, *(() if "from_scratch" in second else start))
    cli(*tiny(tmp_path / "c", second, *data, "--ckpt_path", tuned.last, command="test"))
    assert Run.only(tmp_path / "c").results["test_loss"] == tuned.column("val_loss")[-1]
