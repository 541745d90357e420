"""SLURM, with a mocked environment."""

import os
import subprocess

import pytest

from tests.support.runs import REPOSITORY, Run, cli, fit, refused, spy, tiny


@pytest.mark.parametrize("name", ["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"])
def test_slurm_tasks_must_match_the_devices(tmp_path, monkeypatch, capsys, name):
    for variable, value in {
        "SLURM_NTASKS": "1",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_NODEID": "0",
        name: "1",
    }.items():
        monkeypatch.setenv(variable, value)
    assert "ntasks-per-node" in refused(capsys, *tiny(tmp_path, "pretrain", "--trainer.devices", 2))


@pytest.fixture
def requeued(tmp_path, monkeypatch):
    """Runs the test as SLURM job 7, and gives the file that lists the calls of scontrol."""
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    slurm = {"NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_NAME": "test", "JOB_ID": 7}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    return tmp_path / "asked"


@pytest.mark.slow
def test_a_requeued_job_continues_its_own_run_and_no_other(
    tmp_path, monkeypatch, classifier, requeued
):
    root = tmp_path / "runs"
    root.mkdir()
    (root / "hpc_ckpt_1.ckpt").write_bytes(classifier.read_bytes())  # Lightning would take this
    arguments = tiny(root, "pretrain", *spy("Signal", step=3, name="SIGUSR1"))

    with pytest.raises(SystemExit):
        cli(*arguments)
    assert requeued.read_text() == "requeue 7\n"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli(*arguments)
    assert Run.only(root).column("lr") == fit(tmp_path / "whole", "pretrain").column("lr")

    monkeypatch.setenv("SLURM_JOB_ID", "8")
    with pytest.raises(SystemExit):  # it starts at step 0, and so meets the signal at step 3
        cli(*arguments)
    assert len(list(root.glob("*-job8-*/checkpoints/last.ckpt"))) == 1


@pytest.mark.slow
def test_each_task_of_an_array_requeues_itself_and_finds_its_own_run(
    tmp_path, monkeypatch, requeued
):
    arguments = tiny(tmp_path / "runs", "pretrain", *spy("Signal", step=3, name="SIGUSR1"))

    def become(index, job):
        for name, value in {"ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": index, "JOB_ID": job}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    def steps():
        return [Run(run).checkpoint["global_step"] for run in sorted(tmp_path.glob("runs/*"))]

    for index, job in ((1, 8), (11, 7)):  # the last task has the whole array's ID
        become(index, job)
        with pytest.raises(SystemExit):
            cli(*arguments)
    assert requeued.read_text() == "requeue 7_1\nrequeue 7_11\n"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    become(1, 8)
    cli(*arguments)
    assert sorted(steps()) == [3, 8]
    become(11, 7)
    cli(*arguments)
    assert steps() == [8, 8]


def test_the_template_passes_the_jobs_cpus_on_to_srun(workdir):
    (workdir / ".venv/bin").mkdir(parents=True)
    (workdir / ".venv/bin/activate").write_text('srun() { echo "$@"; }')
    job = {"SLURM_CPUS_PER_TASK": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_NTASKS_PER_NODE": "4"}
    command = ["bash", REPOSITORY / "scripts/slurm.sbatch"]
    printed = subprocess.check_output(command, env=os.environ | job, text=True)
    assert "--cpus-per-task 7 python" in printed
