"""scripts/paper.sh, from an empty folder to its table, with a kill on the way."""

import json
import shutil
import signal
from argparse import Namespace
from pathlib import Path

import paper
import pytest
import torch
from gpu_check.forking import as_python

from point2vec import UserError
from tests.support import published_data
from tests.support.runs import REPOSITORY, Run, exit_code, forked, spy, tiny, wait_until

pytestmark = pytest.mark.slow
PAPER = as_python, REPOSITORY / "scripts/paper.py", "--size", "tiny", "--accept_terms"


def printed_by(log, *call, code=0):
    with forked(Path(log), *call) as process:
        assert exit_code(process) == code, Path(log).read_text()
    return Path(log).read_text()


def test_from_nothing_to_the_table(workdir):
    mirror = published_data.write_mirror(published_data.write_unpacked(Path("sets")), Path("web"))
    output = Path("runs/paper-tiny")
    with (
        published_data.serving(mirror) as server,
        forked(Path("first"), *PAPER, "--from", server.address) as first,
    ):
        wait_until(lambda: any(output.glob("modelnet40/*/*/last.ckpt")) or first.poll())
    assert first.poll() == -signal.SIGKILL, Path("first").read_text()
    printed = printed_by("second", *PAPER)
    assert "-c demo" not in printed  # pretraining was finished
    assert "finetune_modelnet40" not in printed  # and this one continues from its checkpoint

    table, text = json.loads((output / "table.json").read_text()), (output / "table.md").read_text()
    rows = {row["benchmark"]: row for row in table["rows"]}
    assert len(rows) == 8
    scan, parts = Run.only(output / "scanobjectnn"), Run.only(output / "parts")
    assert rows["ScanObjectNN, PB-T50-RS"]["last_epoch"] == 100 * scan.column("val_acc")[-1]
    assert rows["ShapeNetPart"]["best_on_test"] == 100 * max(parts.column("val_category_miou"))
    assert "Not the paper's size" in text
    assert "Not the paper's data: ShapeNet55 has 18 train and not 41,952" in text
    assert "94.65" in text

    other = printed_by("third", *PAPER, "--pretrained", "point2vec-small", code=1)
    assert "was begun with another --pretrained" in other

    next(Path("data/modelnet40_ply_hdf5_2048").glob("*train*.h5")).write_bytes(b"another copy")
    experiment = paper.Experiment(Namespace(size="tiny", output=output, data=Path("data")))
    with pytest.raises(UserError, match="folders modelnet40, voting_last, voting_best in it"):
        paper.require_same_data(experiment, list(paper.FINE_TUNING_STAGES))


def test_stages_of_data_that_has_changed_are_refused_until_they_are_deleted(workdir):
    experiment = paper.Experiment(Namespace(size="tiny", output=Path("out"), data=Path("data")))
    names = ["shapenet55", "shapenetpart"]
    for folder in (*map(experiment.data, names), Path("out/pretrain/run"), Path("out/parts/run")):
        folder.mkdir(parents=True)
        (folder / "file").write_text("first")
        if folder == experiment.data(names[-1]):
            paper.require_same_data(experiment, names)

    (experiment.data("shapenetpart") / ".DS_Store").write_text("no data")
    paper.require_same_data(experiment, names)
    (experiment.data("shapenetpart") / "file").write_text("other")
    with pytest.raises(UserError, match="Delete the folders parts in it"):
        paper.require_same_data(experiment, names)
    shutil.rmtree("out/parts")
    paper.require_same_data(experiment, names)

    Path("out/scanobjectnn/run").mkdir(parents=True)
    (experiment.data("shapenet55") / "more").write_text("first")
    with pytest.raises(UserError, match="folders pretrain, scanobjectnn in it"):
        paper.require_same_data(experiment, names)


def test_a_stage_on_two_devices_is_a_command_of_its_own(workdir):
    """Or Lightning would start the whole script again for the second one."""
    experiment = paper.Experiment(Namespace(size="tiny", output=workdir, devices=2))
    command, *flags = tiny("unused", "finetune", *spy("Witness", folder=workdir))
    assert "on 2 x cpu" in printed_by("log", experiment.run, command, "stage", *flags)
    assert torch.load("1.pt")["steps"] == Run.only("stage").results["last"]["step"] == 8
