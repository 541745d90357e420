import csv
import json
import shutil
from pathlib import Path

import pytest

from point2vec.train.config_files import read_config, write_config
from point2vec.utils.display import as_latex, as_markdown
from point2vec.utils.settings import flatten, nest
from tests.support.runs import cli, fit, refused


@pytest.fixture
def run(workdir, classifier):
    """Copies a real run's folder, with another accuracy and other settings."""

    def copy(name, accuracy, seed=0, settings=None, source=classifier.parents[1]):
        folder = shutil.copytree(source, Path("runs", name))
        config = flatten(read_config(folder / "config.yaml")) | {"seed_everything": seed}
        write_config(folder / "config.yaml", nest(config | (settings or {})))
        results = json.loads((folder / "results.json").read_text())
        results["last"]["val_acc"] = accuracy
        (folder / "results.json").write_text(json.dumps(results))
        return folder

    return copy


def table(*arguments):
    cli("compare", *arguments, "-o", "t.csv", "--overwrite")
    with Path("t.csv").open() as file:
        return list(csv.DictReader(file))


def test_seeds_give_a_mean_and_only_differing_settings_show(run, capsys):
    for seed, accuracy in enumerate([0.80, 0.82, 0.87]):
        run(f"a{seed}", accuracy, seed, {"data.num_workers": seed})
        run(f"b{seed}", 0.5, seed, {"model.optimizer.lr": 0.01})
    cli("compare", "runs", "--metrics", "val_acc")
    assert "83.0 ± 3.6" in capsys.readouterr().out
    (folder,) = Path("runs").glob("*-compare")
    assert [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in (folder / "table.md").open()
    ][::2] == [
        ["lr", "seeds", "val_acc (%)"],
        ["0.001", "3", "83.0 ± 3.6"],
    ]
    latex = (folder / "table.tex").read_text()
    assert r"val\_acc (\%)" in latex
    assert r"50.0 $\pm$ 0.0" in latex
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert float(table("runs")[0]["val_acc (%) std"]) == pytest.approx(13**0.5)


def test_an_unfinished_run_is_marked_and_kept_out_of_the_mean(run):
    run("a", 0.8)
    (run("b", 0.1, seed=1) / "results.json").unlink()
    finished, unfinished = table("runs")
    assert (finished["val_acc (%)"], finished["note"]) == ("80.0", "")
    assert (unfinished["run"], unfinished["note"]) == ("b", "unfinished, at step 8")


def test_a_run_that_never_validates_can_be_finished(workdir):
    fit("runs", "pretrain", "--trainer.limit_val_batches", 0)
    assert list(table("runs")[0]) == ["run", "seeds", "train_loss", "train_loss std"]


def test_a_repeated_seed_is_not_a_second_sample(run):
    first, _ = run("a", 0.8), run("b", 0.8)
    rows = table("runs", first / "checkpoints/last.ckpt")
    assert [(row["run"], row["seeds"]) for row in rows] == [("a", "1"), ("b", "1")]


def test_fine_tunes_from_the_seeds_of_one_pretraining_belong_together(run, pretrained):
    for seed, epochs in enumerate([2, 2, 9]):
        start = run(f"p{seed}", 0, seed, {"trainer.max_epochs": epochs}, pretrained.parents[1])
        run(f"f{seed}", 0.5, seed, {"model.pretrained_ckpt_path": f"{start}/checkpoints/last.ckpt"})
    assert [row["seeds"] for row in table("runs/f0", "runs/f1", "runs/f2")] == ["2", "1"]


def test_tests_are_told_apart_by_how_their_models_were_trained(run):
    for seed, epochs in enumerate([2, 9]):
        start = run(f"f{seed}", 0.5, seed, {"trainer.max_epochs": epochs})
        cli(
            "test",
            "--ckpt_path",
            start / "checkpoints/last.ckpt",
            "--trainer.default_root_dir",
            "t",
        )
    assert [row["max_epochs"] for row in table("t")] == ["2", "9"]


def test_a_run_of_the_first_release_shows_no_younger_settings(run):
    run("a", 0.5)
    old = run("b", 0.5)
    shutil.copy(Path(__file__).parents[1] / "promises/format_1/classify.yaml", old / "config.yaml")
    assert {"balanced", "jitter", "encoder.name"}.isdisjoint(table("runs")[0])


def test_a_users_text_stays_text():
    rows = [["data"], ["[a|*b*] <i> 5% \\input{x}\n"]]
    assert r"\[a\|\*b\*\] \<i\> 5% \\input{x}" in as_markdown(rows)
    assert r"{}[a|*b*] \ensuremath{<}i\ensuremath{>} 5\% \textbackslash{}input\{x\}" in as_latex(
        rows
    )


def test_mistakes_are_named(run, capsys):
    folder = run("a", 0.5)
    Path("empty").mkdir()
    Path("paper.tex").write_text("my paper")
    assert "holds no run" in refused(capsys, "compare", "empty")
    assert "Did you mean val_acc" in refused(capsys, "compare", folder, "--metrics", "val_ac")
    assert "--overwrite" in refused(capsys, "compare", folder, "-o", "paper.tex")
    assert "is an input" in refused(
        capsys, "compare", folder, "-o", folder / "metrics.csv", "--overwrite"
    )
    (folder / "results.json").write_text("{")
    assert "damaged" in refused(capsys, "compare", folder)


def test_best_and_last_epochs_and_time_limits_are_not_seeds_of_one_experiment(run):
    for seed, name in enumerate(["best", "last"]):
        start = run(f"f{seed}", 0.5, seed, {"trainer.max_time": f"00:0{seed + 1}:00:00"})
        cli("test", f"--ckpt_path={start}/checkpoints/{name}.ckpt", "--trainer.default_root_dir=t")
    assert [row["checkpoint"] for row in table("t")] == ["best.ckpt", "last.ckpt"]
    assert [row["seeds"] for row in table("runs")] == ["1", "1"]


def test_a_users_own_config_is_no_run(run):
    run("a", 0.8)
    Path("config.yaml").write_text("task: classify")
    assert [row["val_acc (%)"] for row in table(".")] == ["80.0"]
