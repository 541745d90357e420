"""`predict` on a folder of tiles: resuming, shards, the report, and where the outputs go."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import laspy
import numpy as np
import pytest

import point2vec
from point2vec import Point2VecWarning
from point2vec.formats.scan_writing import ScanWriter
from point2vec.scenes.predict import SceneRunner
from tests.support import scenes
from tests.support.runs import cli, refused

ROOT = Path(__file__).parents[2]


@pytest.fixture
def delivery(workdir):
    return [scenes.write(workdir / f"tiles/{n}.laz", scenes.scene(n, side=16)) for n in range(5)]


def report(name="report.json"):
    return {Path(one["path"]).stem: one for one in json.loads(Path(name).read_text())}


def statuses():
    return "".join(one["status"][0] for one in report().values())


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_resuming_does_what_is_missing(scene_model, delivery, capsys, monkeypatch):
    command = "predict", scene_model, "tiles", "-o", "out", "--json", "report.json"
    cli(*command)
    whole, first = contents("out"), report()
    Path("out/3.laz").unlink()
    assert "--resume" in refused(capsys, *command)
    monkeypatch.setenv("POINT2VEC_CACHE", "of another machine")
    cli(*command, "--resume")
    assert (statuses(), contents("out")) == ("ssscs", whole)
    assert report()["0"] == first["0"] | {"status": "skipped"}


@pytest.mark.parametrize("change", ["tile", "flags", "model"])
def test_resuming_takes_no_other_work_for_its_own(scene_model, delivery, capsys, change):
    cli("predict", scene_model, delivery[0], "-o", "out")
    model = point2vec.load(scene_model)
    if change == "model":
        model.head.shift[0] += 1
    model.save("m.safetensors")
    if change == "tile":
        scenes.write(delivery[0], scenes.scene(7))
    flags = ["--keep", "2"] * (change == "flags") + ["--resume", "--json", "report.json"]
    command = "predict", "m.safetensors", "tiles", "-o", "out", *flags
    assert "0.laz: was made from another" in refused(capsys, *command)
    cli(*command, "--overwrite")
    assert statuses() == "ccccc"
    cli(*command, "--overwrite")
    assert statuses() == "sssss"


def correct(path):
    scan = laspy.read(path)
    scan.classification[:50] = 9
    scan.write(path)
    return Path(path).read_bytes()


@pytest.mark.parametrize("flags", [[], ["--overwrite", "--confidence"]])
def test_resuming_spares_a_corrected_tile(scene_model, delivery, capsys, flags):
    command = "predict", scene_model, "tiles", "-o", "out", "--json", "report.json"
    cli(*command)
    corrected = correct("out/1.laz")
    Path("out/3.laz").unlink()
    message = refused(capsys, *command)
    assert "1.laz: has been corrected" in message
    assert "--overwrite" not in message
    with pytest.warns(Point2VecWarning, match="1.laz: has been corrected"):
        cli(*command, "--resume", *flags)
    assert statuses() == ("csccc" if flags else "ssscs")
    assert report()["1"]["corrected"]
    assert Path("out/1.laz").read_bytes() == corrected


def test_an_output_that_was_cut_short_is_no_correction(scene_model, delivery, capsys):
    command = "predict", scene_model, delivery[0], "-o", "out", "--resume"
    cli(*command)
    whole = Path("out/0.laz").read_bytes()
    Path("out/0.laz").write_bytes(whole[:-500])
    assert "has been damaged" in refused(capsys, *command)
    cli(*command, "--overwrite")
    assert Path("out/0.laz").read_bytes() == whole


def test_an_output_stays_in_place_when_the_input_grows(scene_model, workdir):
    command = "predict", scene_model, "d", "-o", "out", "--resume", "--json", "report.json"
    for seed, name in enumerate(["north", "south"]):
        scenes.write(workdir / f"d/{name}/a.laz", scenes.scene(seed, side=16))
        cli(*command)
    assert sorted(Path("out").rglob("*.laz")) == [Path("out/north/a.laz"), Path("out/south/a.laz")]
    records = json.loads(Path("report.json").read_text())
    assert [record["status"] for record in records] == ["skipped", "classified"]
    cli("score", "out", "d")


def test_resuming_finds_an_output_higher_up_in_the_folder(scene_model, workdir):
    scenes.write(workdir / "d/north/a.laz", scenes.scene(side=16))
    cli("predict", scene_model, "d/north", "-o", "out")
    cli("predict", scene_model, "d", "-o", "out", "--resume", "--json", "report.json")
    assert [*Path("out").rglob("*.laz")] == [Path("out/a.laz")]
    assert (statuses(), report()["a"]["output"]) == ("s", str(Path("out/a.laz")))


@pytest.mark.parametrize("name", ["b.copc.laz", "B.COPC.LAZ", "b.copc.las"])
def test_no_plain_file_is_named_as_copc(scene_model, delivery, capsys, name):
    assert "like a COPC" in refused(capsys, "predict", scene_model, delivery[0], "-o", name)
    assert not Path(name).exists()


@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
@pytest.mark.parametrize("name", ["a.laz", "a.npy"])
def test_a_disk_that_fills_up_under_lazrs(scene_model, workdir, capsys, monkeypatch, name):
    resource = pytest.importorskip("resource")
    cloud = scenes.scene(side=40)
    scenes.write(workdir / "a.laz", cloud)
    np.save("a.npy", cloud.points)
    write = ScanWriter.write

    def write_little(*arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(ScanWriter, "write", write_little)
    message = refused(capsys, "predict", scene_model, name, "-o", "out", "--json", "report.json")
    assert "cannot be written (File too large)" in message
    assert (statuses(), contents("out")) == ("f", {})


def test_a_closed_pipe_stops_no_work(scene_model, delivery, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        cli("predict", scene_model, "tiles", "-o", "out", "--json", "report.json")
    assert statuses() == "ccccc"


def test_the_report_lists_failed_and_pending_tiles(scene_model, delivery, capsys, monkeypatch):
    delivery[1].write_bytes(delivery[1].read_bytes()[:900])
    command = "predict", scene_model, "tiles", "-o", "out", "--json", "report.json"
    assert "1.laz: is truncated" in refused(capsys, *command)
    assert statuses() == "cfccc"
    assert "is truncated" in report()["1"]["error"]
    monkeypatch.setattr(SceneRunner, "classify", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        cli(*command, "--resume")
    assert statuses() == "spsss"


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.slow
def test_shards_give_the_files_of_one_run(scene_model, delivery, first):
    cli("predict", scene_model, "tiles", "-o", "whole")
    for shard in range(first, first + 7):  # some have no tile
        cli("predict", scene_model, "tiles", "-o", "tiles/out", "--shard", f"{shard}/7")
    assert contents("tiles/out") == contents("whole")


@pytest.mark.parametrize("shard", ["5/4", "1/0", "3", "-1/4"])
def test_an_impossible_shard(scene_model, delivery, capsys, shard):
    assert "such as 3/16" in refused(capsys, "predict", scene_model, "tiles", f"--shard={shard}")


KILLED = """
import os, sys
from point2vec.cli import main
from point2vec.formats import scan_writing
from point2vec.utils.leftovers import temporary_folder
def write(source, draft, *_):
    folder = temporary_folder()
    draft.write_bytes(b"half a tile")
    os.kill(os.getpid(), int(sys.argv[1]))
scan_writing.write_classified = write
main(sys.argv[2:])
"""


@pytest.mark.slow
def test_a_killed_shard_leaves_no_partial_tile(scene_model, delivery, workdir):
    cli("predict", scene_model, "tiles", "-o", "whole")
    command = ["predict", str(scene_model), "tiles", "-o", "out", "--shard", "1/2"]
    temporary = workdir / "temporary"
    temporary.mkdir()
    os.environ["TMPDIR"] = str(temporary)
    killed = subprocess.run([sys.executable, "-c", KILLED, "9", *command])
    assert killed.returncode == -9
    assert [*temporary.glob("point2vec-*")]
    assert not [*Path("out").rglob("*.laz")]
    (workdir / ".venv/bin").mkdir(parents=True)
    (workdir / ".venv/bin/activate").write_text(f"PATH={Path(sys.executable).parent}:$PATH")
    script = ["bash", ROOT / "scripts/predict.sbatch", scene_model, "tiles", "out"]
    subprocess.run(script, env=os.environ | {"SLURM_ARRAY_TASK_ID": "1"}, check=True)
    assert [*report("out/report-1.json")] == ["0"]
    assert not [*temporary.glob("point2vec-*")]
    Path("out/report-1.json").unlink()
    cli("predict", scene_model, "tiles", "-o", "out", "--resume")
    assert contents("out") == contents("whole")


@pytest.mark.slow
def test_sigterm_removes_the_temporary_tile(scene_model, workdir):
    scenes.write(workdir / "a.las", scenes.scene(side=200))
    (temporary := workdir / "temporary").mkdir()
    command = [sys.executable, "-m", "point2vec", "predict", scene_model, "a.las", "-o", "b.las"]
    process = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)})
    while process.poll() is None and not [*temporary.glob("point2vec-*/tile.json")]:
        time.sleep(0.01)
    process.terminate()
    assert process.wait() == 143
    assert not [*temporary.glob("point2vec-*"), *workdir.glob("b.las")]


def test_without_an_output_it_says_that_nothing_is_saved(scene_model, delivery, capsys):
    cli("predict", scene_model, delivery[0])
    assert "No classes were saved. Add -o" in capsys.readouterr().out


def test_inputs_from_unrelated_folders_get_short_paths(scene_model, workdir):
    names = "far/away/north/a.laz", "some/where/else/south/a.laz", "deep/down/west/sub/b.laz"
    paths = [scenes.write(workdir / name, scenes.scene(side=16)) for name in names]
    cli("predict", scene_model, *paths[:2], workdir / "deep/down/west", "-o", "out")
    written = {name for name in contents("out") if name.endswith(".laz")}
    assert written == {"north/a.laz", "south/a.laz", "west/sub/b.laz"}


def test_a_second_checkpoint_is_not_taken_for_a_tile(scene_model, scene_encoder, delivery, capsys):
    message = refused(capsys, "predict", scene_model, scene_encoder, delivery[0])
    assert "is a model" in message
    assert "several runs" in message


def test_the_manual_names_one_run_however_many_there_are():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for line in page.read_text().splitlines():
            assert "runs/*-" not in line, f"{page.name}: {line}"


@pytest.mark.slow
def test_a_prediction_is_no_label_unless_named(scene_model, tiles, workdir, capsys):
    def scored(folder):
        cli("test", "--ckpt_path", scene_model, "--data.data_dir", folder)
        return next(x for x in capsys.readouterr().out.splitlines() if x.startswith("On "))

    shutil.copytree(tiles, "tiles")
    before = scored("tiles")
    cli("predict", scene_model, "tiles/test", "-o", "tiles/test/classified")
    cli("predict", scene_model, "tiles/test/4.laz", "-o", "tiles/test/beside.laz")
    with pytest.warns(Point2VecWarning, match="4 file.s. that `predict` wrote are passed over"):
        assert scored("tiles") == before
    assert "point_acc 100" in scored("tiles/test/classified").replace("1.0000", "100")
    Path("tiles/test/beside.laz").rename("tiles/test/moved.laz")
    with pytest.warns(Point2VecWarning):
        message = refused(capsys, "test", "--ckpt_path", scene_model, "--data.data_dir", "tiles")
    assert "has the same points as" in message


def test_external_waveforms_are_carried_along(scene_model, workdir, capsys):
    scenes.write(workdir / "a.las", scenes.scene(side=16), point_format=4)
    Path("a.wdp").write_bytes(b"waves")
    Path("b.wdp").write_bytes(b"of another scan")
    assert "b.wdp: exists" in refused(capsys, "predict", scene_model, "a.las", "-o", "b.laz")
    cli("predict", scene_model, "a.las", "-o", "c.laz")
    assert Path("c.wdp").read_bytes() == b"waves"


@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
@pytest.mark.parametrize("name", ["a.txt", "a.npy"])
def test_unnamed_columns_reach_the_output(scene_model, workdir, name):
    points = scenes.scene(side=16).points
    values = np.random.default_rng(0).integers(0, 256, (len(points), 4))
    (np.save if name == "a.npy" else np.savetxt)(name, np.c_[points, values])
    cli("predict", scene_model, name, "-o", "a.laz")
    scan = laspy.read("a.laz")
    assert np.array_equal(np.transpose([scan[f"column_{n}"] for n in range(3, 7)]), values)


@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
def test_named_values_reach_the_output_unstretched(scene_model, workdir):
    points = scenes.scene(side=16).points
    values = np.random.default_rng(0).integers(0, 200, (len(points), 4))
    for name, intensity in (("whole", values[:, 0]), ("decibels", values[:, 0] / -8)):
        table = np.c_[points, intensity, values[:, 1:]]
        np.savetxt(f"{name}.txt", table, header="x y z reflectance r g b", comments="")
        cli("predict", scene_model, f"{name}.txt", "-o", f"{name}.laz")
        scan = laspy.read(f"{name}.laz")
        assert np.array_equal(scan["intensity" if name == "whole" else "raw_intensity"], intensity)
        assert np.array_equal(np.c_[scan.red, scan.green, scan.blue], 257 * values[:, 1:])
