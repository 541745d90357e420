"""A falling loss proves nothing: the paper's objective must beat an encoder that learnt nothing."""

import json
from pathlib import Path

import pytest

from tests.support.runs import cli

SMALLER = """
model:
  num_points: 128
  encoder:
    {num_patches: 16, patch_dropout: 0, patch_size: 12, pointnet_widths: [16, 16, 32],
     position_width: 32, dim: 48, depth: 2}
  objective:
    teacher: {decay_start: 0.97, decay_end: 0.97}
  optimizer: {lr: 0.01}
data: {data_dir: "generated:40", global_batch_size: 32}
trainer: {max_steps: 400, limit_val_batches: 0, accelerator: cpu, devices: 1}
"""


def probe(*flags):
    flags += "--layers", "last", "--json", "probe.json", "--device", "cpu"
    cli("probe", "runs", "generated:40", *flags)
    return json.loads(Path("probe.json").read_text())


@pytest.mark.slow
@pytest.mark.first
def test_the_papers_objective_teaches_both_the_student_and_the_teacher(workdir):
    Path("smaller.yaml").write_text(SMALLER)
    cli("fit", "-c", "pretrain_cpu", "-c", "smaller.yaml")
    results = probe()
    student = results["trained"]
    for name, control in results["stricter_control"].items():
        assert student[name] > control + 0.06, results
    # Even a teacher that never moves teaches something, through the patch embedding that the two
    # share. But it then stays over ten points behind its student.
    teacher = probe("--teacher")["trained"]
    assert teacher["svm"] > student["svm"] - 0.04
