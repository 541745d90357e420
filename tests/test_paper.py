"""scripts/paper.sh, from an empty folder to its table, with a kill on the way."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import published_data
from tests.support.runs import PATIENCE, REPOSITORY, Run, wait_until

pytestmark = pytest.mark.slow
PAPER = sys.executable, REPOSITORY / "scripts/paper.py", "--size", "tiny", "--accept_terms"


def test_from_nothing_to_the_table(workdir):
    mirror = published_data.write_mirror(published_data.write_unpacked(Path("sets")), Path("web"))
    output = Path("runs/paper-tiny")
    with published_data.serving(mirror) as server:
        command = [*PAPER, "--from", server.address]
        with subprocess.Popen(command, start_new_session=True) as first:
            wait_until(lambda: any(output.glob("modelnet40/*/*/last.ckpt")) or first.poll())
            os.killpg(first.pid, signal.SIGKILL)
    assert first.returncode == -signal.SIGKILL
    printed = subprocess.check_output(PAPER, text=True, timeout=2 * PATIENCE)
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

    other = subprocess.run([*PAPER, "--pretrained", "point2vec-small"], stderr=subprocess.PIPE)
    assert b"was begun with another --pretrained" in other.stderr
