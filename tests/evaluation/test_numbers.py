"""A number for each object, folds, and intervals."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import mean_absolute_error, r2_score

import point2vec
from point2vec.data.label_table import read_labels
from point2vec.evaluation import metrics, probes
from point2vec.evaluation.regression import fit_line
from tests.support import folders
from tests.support.runs import Run, cli, refused

TABLE = "--labels", "t.csv"


def stretched(seed):
    return folders.cloud(seed, seed, 200) * np.random.default_rng(seed).uniform(1, 9, 3)


def volume(cloud):
    return np.ptp(cloud[:, 1]) * np.ptp(cloud[:, 0]) * np.ptp(cloud[:, 2])


@pytest.fixture
def measured(workdir):
    rows = ["file,Height (m),volume,class"]
    for seed in range(60):
        folders.write_cloud(workdir / f"data/{seed}.npy", cloud := stretched(seed))
        rows.append(f"{seed}.npy,{np.ptp(cloud[:, 1]):.3f},{volume(cloud):.2f},c{seed % 3}")
    Path("t.csv").write_text("\n".join(rows))
    return [stretched(seed) for seed in range(100, 120)]


def heights(clouds):
    return [np.ptp(cloud[:, 1]) for cloud in clouds]


@pytest.mark.slow
def test_probe_makes_a_model_of_a_number(measured, capsys):
    flags = "--target", "height", "--folds", 5, "-o", "h.safetensors", "--json", "h.json"
    cli("probe", "point2vec-small", "data", *TABLE, *flags)
    assert "height of 60 clouds in 5 folds" in capsys.readouterr().out
    assert json.loads(Path("h.json").read_text())["trained"]["r2"] > 0.97
    assert Path("h.png").stat().st_size > 5000
    model = point2vec.load("h.safetensors")
    np.testing.assert_allclose(model.predict(measured), heights(measured), rtol=0.1)

    cli("predict", "h.safetensors", "data/0.npy", "-o", "a.csv")
    assert "0.npy: height " in capsys.readouterr().out
    assert float(Path("a.csv").read_text().split(",")[-1]) == pytest.approx(
        model.predict("data/0.npy")[0]
    )
    cli("test", "--ckpt_path", "h.safetensors", "--data.data_dir", "data", "--data.labels", "t.csv")
    assert Run.only("runs").results["test_r2"] > 0.97


@pytest.mark.slow
def test_fit_learns_a_number_and_exports_it(measured, capsys):
    flags = "--data.data_dir", "data", "--data.labels", "t.csv", "--data.target", "volume"
    start = "--model.pretrained_ckpt_path", "point2vec-small", "--trainer.max_epochs", 2
    cli("fit", "-c", "finetune", *flags, *start, "--trainer.default_root_dir", "fitted")
    model = point2vec.load(last := Run.only("fitted").last)
    assert r2_score([*map(volume, measured)], model.predict(measured)) > 0.5

    cli("test", "--ckpt_path", last)
    run = Run.only("runs")
    with (run.folder / "predictions.csv").open() as file:
        files, *columns = zip(*[*csv.reader(file)][1:], strict=True)
    truth, found = np.array(columns, float)
    np.testing.assert_allclose(found, model.predict(files), rtol=1e-4)
    assert run.results["test_r2"] == pytest.approx(r2_score(truth, found), abs=1e-5)
    assert run.results["test_mean_error"] == pytest.approx(mean_absolute_error(truth, found))
    assert (run.folder / "predicted_against_true.png").exists()

    cli("export", last, "-o", "a.onnx", "--raw")
    (value,) = onnxruntime.InferenceSession("a.onnx").run(["value"], {"points": measured[0]})
    assert value.item() == pytest.approx(model.predict(measured[0]).item(), rel=1e-3)


def test_a_line_takes_the_scale_that_suits_the_numbers():
    sizes = np.random.default_rng(0).normal(size=(40, 3))
    for targets, is_log in (
        (np.exp(sizes.sum(1)), True),
        (20 + sizes.sum(1), False),
        (sizes[:, 0], False),
    ):
        line = fit_line(sizes, targets)
        assert line.is_log == is_log
        np.testing.assert_allclose(line.predict(sizes), targets, atol=1e-3, rtol=1e-3)


def read(tmp_path, header, cells, target=None, separator=";"):
    files = [tmp_path / f"s{index}.xyz" for index in range(len(cells))]
    rows = [f'{file.name}{separator}"{cell}"' for file, cell in zip(files, cells, strict=True)]
    (tmp_path / "t.csv").write_text("\n".join([f"file{separator}{header}", *rows]))
    return [*read_labels(tmp_path / "t.csv", tmp_path, files, target)[0].values()]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("height", np.linspace(1, 9, 40).round(2)),
        ("class", np.linspace(1, 9, 40).round(2)),
        ("height", ["1,5", "2,25", "3,5"] * 9),
        ("age", [*range(20, 80, 3)] * 5),
        ("height", [f"{n} m" for n in range(3, 40)]),
        ("height (m)", [3, 5, 8] * 9),
    ],
)
def test_measurements_are_no_classes(tmp_path, header, cells):
    with pytest.raises(point2vec.UserError, match=r"measurements.*--target"):
        read(tmp_path, header, cells)


@pytest.mark.parametrize(
    "cells", [["tree;tall", "car;low"], ["a|b", "c"], ["tree", "tree, tall"], ["A", "B", "A+B"]]
)
def test_several_labels_are_no_class(tmp_path, cells):
    with pytest.raises(point2vec.UserError, match="several labels"):
        read(tmp_path, "class", cells, separator=",")


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("kind", [*range(40)] * 2),
        ("grade", [2, 5, 6] * 9),
        ("class", ["1.1", "1.2", "2.1"] * 9),
        ("class", [*range(100, 400, 10)] * 3),
        ("class", ["tv/monitor", "table, round"]),
        ("grade", ["A", "A+", "A-", "B", "B+", "A++", "+B"]),
        ("part", ["A", "A/C", "R&D", "D", "3", "3/4"]),
        ("sign", ["+1", "-1"] * 9),
    ],
)
def test_numbered_classes_still_are(tmp_path, header, cells):
    assert [place.class_name for place in read(tmp_path, header, cells)] == [*map(str, cells)]


def test_numbers_as_people_write_them(tmp_path):
    for cells in (["1.5", "-2", "1e3", "NA"], ["1,5", "\u22122", "1.000,0", ""]):
        assert [x.number for x in read(tmp_path, "Mass [kg]", cells, "mass")] == [1.5, -2, 1000]
    for cells, cause in ((["1,500", "2,250"], "may group"), (["1.5", "2 kg"], "line 3")):
        with pytest.raises(point2vec.UserError, match=cause):
            read(tmp_path, "mass", cells, "mass")
    with pytest.raises(point2vec.UserError, match=r"no column weight. Its columns: file, mass"):
        read(tmp_path, "mass", [1, 2], "weight")


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["1.250", "980", "12.400"], ";"),
        (["1.250", "-12.400"], ";"),
        (["3.125", "75", "410.000"], "\t"),
        (["3.125", "75"], ","),
    ],
)
def test_a_point_that_may_group_thousands_is_refused(tmp_path, cells, separator):
    with pytest.raises(point2vec.UserError, match="point may be a decimal mark or may group"):
        read(tmp_path, "mass", cells, "mass", separator)
    as_advised = [cells[0] + "0", *cells[1:]]
    places = read(tmp_path, "mass", as_advised, "mass", separator)
    assert [place.number for place in places] == [float(cell) for cell in cells]


def test_three_decimals_are_read_unless_the_table_has_decimal_commas(tmp_path):
    places = read(tmp_path, "mass", ["1.250", "12.400"], "mass", "\t")
    assert [place.number for place in places] == [1.25, 12.4]
    (tmp_path / "t.csv").write_text("file\tmass\twidth\ns0.xyz\t1.250\t0,5")
    with pytest.raises(point2vec.UserError, match="may group"):
        read_labels(tmp_path / "t.csv", tmp_path, [tmp_path / "s0.xyz"], "mass")


@pytest.mark.parametrize("code", ["-9999", "-99", "-999.25", "-32768", "999999.0", "-3.4028e38"])
def test_a_code_for_a_missing_value_is_no_measurement(tmp_path, code):
    with pytest.raises(point2vec.UserError, match=r"line 3: .* a code for a missing value"):
        read(tmp_path, "mass", ["980", code, "12400"], "mass")


def test_nines_among_their_like_are_measurements(tmp_path):
    for cells in (["980", "999", "400"], ["-99", "-50", "20"], ["1", "-9.999e3"]):
        places = read(tmp_path, "mass", cells, "mass")
        assert [place.number for place in places] == [float(cell) for cell in cells]


@pytest.mark.parametrize(
    ("target", "fits", "others"),
    [
        ("height (m)", ["Height [m]", "height_m"], ["height (ft)", "height"]),
        ("dbh (2023)", ["DBH(2023)"], ["dbh (2019)", "dbh (20.23)"]),
        ("slope (%)", ["Slope [ % ]"], ["slope (°)", "slope"]),
        ("mass (Mg)", ["Mass (Mg)"], ["mass (mg)"]),
    ],
)
def test_a_targets_brackets_must_match(tmp_path, target, fits, others):
    for header in fits:
        assert read(tmp_path, header, [7], target)[0].number == 7
    for header in others:
        with pytest.raises(point2vec.UserError, match="has no column"):
            read(tmp_path, header, [7], target)


@pytest.mark.slow
def test_folds_score_every_cloud_once_with_an_interval(measured, capsys):
    cli("probe", "point2vec-small", "data", *TABLE, "--folds", 4, "--json", "a.json", "--with_size")
    results = json.loads(Path("a.json").read_text())
    low, high = results["intervals"]["trained"]["knn"]
    assert (results["clouds"], results["trained"]["knn"] * 60 % 1) == (60, pytest.approx(0))
    assert f"({100 * low:.1f} to {100 * high:.1f})" in capsys.readouterr().out
    for flags, cause in ((["--folds", 30], "at most 20"), (["--plot", "a.png"], "is for --target")):
        assert cause in refused(capsys, "probe", "point2vec-small", "data", *TABLE, *flags)


def test_a_cloud_and_its_copy_are_in_one_fold():
    twins = np.arange(40) // 2
    folds = probes.folds_of(probes.Embedded(twins[:, None], twins % 2), twins, 5, seed=0)
    assert sum(len(fold.scored.labels) for fold in folds) == 40
    assert not any(np.isin(fold.scored.embeddings, fold.fitted.embeddings).any() for fold in folds)


def test_the_interval_is_wilsons():
    assert metrics.interval(0.9, 30) == pytest.approx((0.7438, 0.9654), abs=1e-4)
