"""Every shipped config, through the real command line, on files in the real layouts."""

import pytest

from point2vec.train.config_files import shipped_configs
from tests.support import folders
from tests.support.runs import Run, cli, fit, tiny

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


def test_no_config_is_left_out():
    covered = " ".join([*PRETRAINING, *FINE_TUNING]).split()
    with_own_tests = {
        "wandb",
        "segment",
        "pretrain_scenes",
        "segment_scenes",
        "indoors",
        "few_labels",
        "scenes_gpu",
    }
    assert set(shipped_configs()) - set(covered) == with_own_tests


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
