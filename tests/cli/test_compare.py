import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger

import point2vec
from point2vec.train.config_files import read_config, write_config
from point2vec.utils.display import as_latex, as_markdown
from point2vec.utils.settings import flatten, nest
from tests.support import folders
from tests.support.runs import TINY, cli, fit, refused, tiny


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
        ["val_acc (%)", "seeds", "lr"],
        ["83.0 ± 3.6", "3", "0.001"],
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


@pytest.mark.slow
def test_runs_on_a_folder_that_has_changed_are_not_seeds_of_each_other(workdir):
    data = folders.own_folder(Path("data"))
    flags = "--data.data_dir", data, "--trainer.max_steps", 1
    for seed in range(3):
        if seed == 2:
            (data / "mug").rename(data / "cup")
        cli(*tiny("runs", "finetune", *flags, "--seed_everything", seed))
    rows = table("runs")
    assert [row["seeds"] for row in rows] == ["2", "1"]
    assert rows[0]["data"] != rows[1]["data"]


def test_a_run_that_never_validates_can_be_finished(workdir, monkeypatch):
    run = fit("runs", "pretrain", "--trainer.limit_val_batches", 0)
    checkpoint = run.checkpoint
    monkeypatch.delattr(torch, "load")
    assert list(table("runs")[0]) == ["train_loss", "train_loss std", "seeds", "run"]
    torch.save(checkpoint | {"global_step": 7}, run.last)
    assert table("runs")[0]["note"].startswith("unfinished")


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


def test_best_on_test_stands_beside_the_last(run):
    best = json.loads((run("a", 0.01) / "results.json").read_text())["best_on_test"]["val_acc"]
    (row,) = table("runs")
    assert list(row)[:3:2] == ["val_acc (%)", "best_on_test_val_acc (%)"]
    assert float(row["best_on_test_val_acc (%)"]) == pytest.approx(100 * best)


def test_a_log_that_was_locked_is_read_from_its_copy(run):
    folder = run("a", 0.5)
    (folder / "metrics.csv.new").write_text("step,train_loss\n8,2.0\n9,0.25\n")
    assert table("runs", "--metrics", "train_loss")[0]["train_loss"] == "0.25"


def test_a_users_classes_are_named_and_never_imported(run):
    Path("planted.py").write_text("raise SystemExit('imported')")
    run("a", 0.5)
    for seed in (1, 2):
        folder = run(f"b{seed}", 0.25 * seed, seed)
        config = read_config(folder / "config.yaml")
        config["model"] = {"class_path": "planted.Task", "init_args": config["model"]}
        config["data"] = {"class_path": "planted.Data", "init_args": {"shards": "=x\x1b"}}
        write_config(folder / "config.yaml", config)
    stock, own = table("runs")
    assert (stock["model.class_path"], own["model.class_path"]) == ("none", "planted.Task")
    assert (own["val_acc (%)"], own["seeds"]) == ("37.5", "2")
    assert "planted.Data, fine-tuning: acc, last (%)" in table("runs", "--by_model")[0]
    assert "planted" not in sys.modules


@pytest.mark.slow
def test_a_stock_trainers_runs_differ_by_their_hparams(workdir):
    for seed, rate in [(0, 0.001), (1, 0.001), (0, 0.01)]:
        pl.seed_everything(seed)
        task = point2vec.Pretrain.from_config(TINY, overrides={"model.optimizer.lr": rate})
        data = point2vec.DataModule("generated:3", global_batch_size=8, num_workers=0)
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=1, logger=CSVLogger("logs"), log_every_n_steps=1
        )
        trainer.fit(task, datamodule=data)
    rows = table("logs")
    assert [(row["lr"], row["seeds"]) for row in rows] == [("0.001", "2"), ("0.01", "1")]
    assert float(rows[1]["val_loss"]) == pytest.approx(trainer.callback_metrics["val_loss"].item())

    write_probe("probe.json", trainer.checkpoint_callback.best_model_path, 0.5)
    rows = table("logs", "probe.json")
    assert [(row["model"], row[PROBE]) for row in rows] == [("lr 0.001", ""), ("lr 0.01", "50.0")]


@pytest.mark.slow
def test_the_runs_of_a_stock_cli_are_seeds_of_each_other(workdir, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py"])
    model = {"num_points": 64, "encoder": read_config(TINY)["model"]["encoder"]}
    data = {"data_dir": "generated:3", "global_batch_size": 8, "num_workers": 0}
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    trainer = {"accelerator": "cpu", "max_epochs": 1, "logger": logger, "log_every_n_steps": 1}
    for seed in range(2):
        config = {"seed_everything": seed, "model": model, "data": data, "trainer": trainer}
        LightningCLI(
            point2vec.Pretrain, point2vec.DataModule, args=["fit", "-c", json.dumps(config)]
        )
    (row,) = table("logs")
    assert row["seeds"] == "2"
    assert float(row["val_loss std"]) > 0


def test_objects_in_hparams_are_read_as_text(workdir):
    for name in ("ReLU", "GELU", "GELU"):
        folder = Path(f"logs/version_{len(list(Path('logs').glob('*')))}")
        folder.mkdir(parents=True)
        (folder / "metrics.csv").write_text("step,val_acc\n3,0.25\n7,0.5\n")
        (folder / "hparams.yaml").write_text(
            f"activation: !!python/name:planted.{name} ''\n"
            "betas: !!python/tuple [0.9, 0.99]\n"
            "hook: !!python/object/apply:os.mkdir [made]\n"
        )
    rows = table("logs")  # nothing says that the last two are seeds on the same data
    assert [row["activation"] for row in rows] == ["planted.ReLU", "planted.GELU", "planted.GELU"]
    assert rows[0]["val_acc (%)"] == "50.0"
    assert not Path("made").exists()
    first, *_ = table("logs", "--by_model")
    assert first["model"] == "activation planted.ReLU"
    assert first["unnamed data, training: val_acc (%)"] == "50.0"


PROBE = "shapes, probe: svm (%)"
FINE_TUNING = "generated:3, fine-tuning"


def write_probe(file, checkpoint, accuracy, **changes):
    scores = {"trained": {"svm": accuracy}, "stricter_control": {"svm": 0.1}}
    source = {"checkpoint": str(checkpoint), "data_dir": "/data/shapes", "data": "abc", "seed": 0}
    Path(file).write_text(json.dumps(source | {"split": "test", "knn": 1} | scores | changes))


@pytest.mark.slow
def test_all_that_descends_from_a_model_stands_in_its_row(workdir, pretrained):
    start = shutil.copytree(pretrained.parents[1], "runs/start")
    tuned = fit("runs/tuned", "finetune", "--model.pretrained_ckpt_path", "runs")
    for name in ("last", "best"):
        checkpoint = tuned.last.with_stem(name)
        cli("test", "--ckpt_path", checkpoint, "--trainer.default_root_dir", "runs")
    cli("probe", start, "generated:3", "--json", "runs/probe.json")
    sweep = (
        start,
        "generated:3",
        "--way",
        2,
        "--shot",
        1,
        "--folds",
        2,
        "--data.global_batch_size",
        2,
    )
    cli("fewshot", *sweep, "-c", TINY, "--json", "runs/few.json")
    cli("fewshot", *sweep, "-c", TINY, "--from_scratch", "--json", "runs/scratch.json")

    row, scratch = table("runs")
    probe = json.loads(Path("runs/probe.json").read_text())["trained"]
    few_shot = json.loads(Path("runs/few.json").read_text())["summary"]
    last = tuned.results["last"]["val_acc"]
    best = tuned.results["best_on_test"]["val_acc"]
    expected = {
        "generated:3, probe: knn (%)": probe["knn"],
        f"{FINE_TUNING}: acc, last (%)": last,
        f"{FINE_TUNING}: acc, best on test (%)": best,
        "generated:3, test (checkpoint last.ckpt): acc (%)": last,
        "generated:3, test (checkpoint best.ckpt): acc, best on test (%)": best,
        "generated:3, 2-way 1-shot: acc, last (%)": few_shot["last"]["mean"],
        "generated:3, 2-way 1-shot: acc, last (%) std": few_shot["last"]["std"],
        "generated:3, 2-way 1-shot: acc, best on test (%)": few_shot["best_on_test"]["mean"],
    }
    assert {title: float(row[title]) / 100 for title in expected} == pytest.approx(expected)
    assert (row["model"], scratch["model"]) == ("start", "from scratch")
    assert [bool(scratch[title]) for title in expected] == [False] * 5 + [True] * 3


def test_a_cell_averages_over_seeds_and_over_nothing_else(run, pretrained):
    for number, (seed, epochs) in enumerate([(0, 2), (1, 2), (0, 9)]):
        start = run(f"p{number}", 0, seed, {"trainer.max_epochs": epochs}, pretrained.parents[1])
        moved = f"/cluster/{start}/checkpoints/last.ckpt"
        write_probe(f"runs/p{number}.json", moved, 0.2 * (number + 1))
        settings = {"model.pretrained_ckpt_path": moved, "model.label_smoothing": epochs / 10}
        run(f"f{number}", 0.1 * (number + 1), seed, settings)
    run("g", 0.9, 0, settings | {"model.optimizer.lr": 0.5})
    write_probe("runs/q_repeat.json", moved, 0.7, seed=1)
    write_probe("runs/r_other_data.json", moved, 0.8, data="def")

    short, long = table("runs", "--metrics", "svm", "val_acc")
    assert (short["model"], long["model"]) == ("max_epochs 2", "max_epochs 9")
    expected = {
        "shapes, probe (data abc): svm (%)": [30, 60],
        "shapes, probe (data def): svm (%)": [0, 80],
        f"{FINE_TUNING} (lr 0.001): acc, last (%)": [15, 30],
        f"{FINE_TUNING} (lr 0.5): acc, last (%)": [0, 90],
    }
    for title, scores in expected.items():
        assert [float(short[title] or 0), float(long[title])] == pytest.approx(scores)
    assert (short["seeds"], long["seeds"]) == ("2", "1")
    assert short["note"] == f"{FINE_TUNING} with label_smoothing 0.2"
    assert "q_repeat.json repeats a seed" in long["note"]


def test_a_shipped_model_is_one_row_by_its_name_or_its_path(workdir):
    write_probe("a.json", "point2vec-small", 0.5)
    path = "/elsewhere/point2vec/weights/point2vec-small.safetensors"
    write_probe("b.json", path, 0.25, data_dir="parts")
    (row,) = table(".")
    assert (row[PROBE], row["parts, probe: svm (%)"]) == ("50.0", "25.0")


def test_names_stay_text_in_a_table_of_models(workdir, capsys):
    write_probe("a.json", "=1+[a]_$.ckpt", 0.5, data_dir="@x\x1b[2J")
    cli("compare", "a.json", "-o", "t.md", "t.tex")
    assert "\x1b" not in capsys.readouterr().out
    assert r"=1+\[a\]\_\$.ckpt" in Path("t.md").read_text()
    assert r"=1+[a]\_\$.ckpt" in Path("t.tex").read_text()
    assert table("a.json")[0]["model"] == "'=1+[a]_$.ckpt"


def test_a_damaged_probe_is_reported_and_other_json_is_passed_over(workdir, capsys):
    Path("other.json").write_text('{"checkpoint": 1}')
    assert "holds no run" in refused(capsys, "compare", ".")
    write_probe("a.json", "model.ckpt", 0.5)
    Path("a.json").write_text(Path("a.json").read_text()[:-3])
    assert "a.json: is damaged" in refused(capsys, "compare", ".")
