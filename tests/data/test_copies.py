"""A rounded, converted, moved or reordered cloud is a copy. One that is merely alike is not."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import point2vec
from point2vec import Point2VecWarning
from point2vec.data.catalog import Entry, split_entries
from point2vec.data.config import DataConfig
from point2vec.data.corpus import open_arrays
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.preprocessing import Preprocessing, turn_y_up
from point2vec.data.sketches import matching_pairs, sketch
from tests.support import folders
from tests.support.runs import cli, fit, refused

pytestmark = [
    pytest.mark.usefixtures("workdir"),
    pytest.mark.filterwarnings("ignore:Copies count once"),
]
CHANGES = {
    "rounded": lambda points: points.round(4),
    "coarsely rounded": lambda points: points.round(2),
    "half precision": lambda points: points.astype(np.float16),
    "centred and reversed": lambda points: (points - points.mean(0))[::-1],
    "on a map": lambda points: (points + np.array([6e5, 5e6, 300])).round(3),
    "rounded and then moved": lambda points: points.round(3) + np.pi,
    "in millimetres": lambda points: (1000 * points).round(),
}


def shape(seed, count=96):
    return folders.cloud(seed, seed, count).astype(float)


def originals(clouds, **options):
    sketches = np.stack([sketch(points, **options) for points in clouds])
    return Fingerprints(np.arange(len(clouds)), sketches).originals().tolist()


def sides(splits):
    """The split of each file's stem."""
    by_stem = {}
    for name in ("train", "val", "test"):
        clouds = getattr(splits, name) or []
        for index in range(len(clouds)):
            by_stem.setdefault(Path(clouds.source(index)[0]).stem, []).append(name)
    return by_stem


def write(folder, seeds, pattern="s{}.npy", change=np.asarray):
    for seed in seeds:
        path = Path(folder, "ab"[seed % 2], pattern.format(seed))
        folders.write_cloud(path, change(shape(seed)))
    return folder


@pytest.mark.parametrize("count", [40, 2000])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_cloud_is_a_copy(change, count):
    clouds = [shape(seed, count) for seed in range(6)]
    copies = [CHANGES[change](points) for points in clouds]
    assert originals(clouds + copies, with_size=False) == 2 * list(range(6))


def test_a_cloud_that_is_read_in_pieces_is_known_in_any_order():
    points = shape(1, 140_000)
    assert originals([points, points[::-1].round(4), shape(4, 140_000)]) == [0, 0, 2]


def test_size_counts_where_it_is_asked_for():
    assert originals([shape(0), 1.1 * shape(0), shape(0) + 5]) == [0, 1, 0]


def test_a_copy_may_have_another_up_axis_or_only_claim_one():
    points = shape(1)
    rows = [sketch(points, "z"), sketch(turn_y_up(points, "z")), sketch(points), sketch(shape(4))]
    assert Fingerprints(np.arange(4), np.stack(rows)).originals().tolist() == [0, 0, 0, 3]


def test_clouds_that_are_merely_alike_stay_apart():
    random = np.random.default_rng(0)
    normals = random.normal(size=(300, 256, 3))
    spheres = list(normals / np.linalg.norm(normals, axis=2, keepdims=True))
    rounded = [points.round(2) for points in spheres]
    with_one_stray = [np.r_[points, [[0, 0, -9999]]] for points in spheres]
    chair = shape(1, 512)
    variants = [chair, chair * [1, 1.05, 1], chair * [1, 1, -1]]
    variants += [chair + random.normal(0, 0.01, chair.shape) for _ in range(20)]
    for clouds in (spheres, rounded, with_one_stray, variants):
        assert originals(clouds, with_size=False) == list(range(len(clouds)))


def test_many_copies_make_few_pairs():
    moved = [sketch(shape(0) + offset) for offset in range(500)]
    assert len(matching_pairs(np.stack(moved))) == 500


def test_copies_count_once_and_leave_the_split_as_it_was():
    before = sides(folders.corpus_of(DataConfig(write("data", range(30)), val_fraction=0.2)))
    paths = sorted(Path("data").rglob("*.npy"))
    by_name = split_entries([Entry(path, "ab".index(path.parent.name)) for path in paths])
    tested = {stem for stem, names in before.items() if names == ["test"]}
    assert tested == {entry.path.stem for entry in by_name["test"]}

    write("data", range(30), "s{}.xyz", CHANGES["rounded"])
    write("data", range(9), "t{}.txt", CHANGES["on a map"])
    with pytest.warns(Point2VecWarning, match=r"39 file.s. are passed over, such as .*s0\.xyz"):
        assert sides(folders.corpus_of(DataConfig("data", val_fraction=0.2))) == before


def test_files_that_differ_only_in_their_suffix_stay_together():
    write("data", range(30))
    write("data", range(30), "s{}.xyz", lambda points: points[:60])
    by_stem = sides(folders.corpus_of(DataConfig("data", val_fraction=0.3)))
    pairs = {tuple(names) for names in by_stem.values()}
    assert pairs == {("train", "train"), ("val", "val"), ("test", "test")}


def test_copies_under_two_labels_are_named_and_stay_together():
    for seed in range(20):
        folders.write_cloud(Path(f"data/a/{seed}.npy"), shape(seed))
        folders.write_cloud(Path(f"data/b/{seed}.xyz"), shape(seed).round(3))
    with pytest.warns(Point2VecWarning, match="20 cloud.s. have the points of another but not"):
        by_stem = sides(folders.corpus_of(DataConfig("data")))
    assert {tuple(names) for names in by_stem.values()} == {("train", "train"), ("test", "test")}


def test_the_same_points_in_other_colours_count_twice():
    for name, red in {"a": 0, "b": 0, "c": 255}.items():
        for split, seed in {"train": 0, "test": 1}.items():
            rows = np.c_[shape(seed), np.tile([red, 90, 200], (96, 1))]
            path = Path(f"data/{split}/{name}.csv")
            folders.write_cloud(
                path, rows, delimiter=",", header="x,y,z,red,green,blue", comments=""
            )
    assert sides(folders.corpus_of(DataConfig("data", channels=("color",)))).keys() == {"a", "c"}
    assert sides(folders.corpus_of(DataConfig("data"))).keys() == {"a"}


def test_a_programs_copies_stay_on_one_side_of_val_fraction():
    clouds = [shape(seed) for seed in range(20)]
    items = [(points, 0) for points in clouds] + [(points + 1, 0) for points in clouds]
    splits = open_arrays({"train": items}, DataConfig(val_fraction=0.25), Preprocessing(), 0)
    assert len(splits.val) == 10
    assert not splits.val.are_among(splits.train.fingerprints).any()


def test_a_test_cloud_is_not_validated_on_and_inspect_names_a_trained_one(capsys):
    write("data/train", range(6))
    write("data/val", range(6, 10))
    write("data/test", range(5, 8), change=CHANGES["rounded"])
    with pytest.warns(Point2VecWarning, match="2 val cloud.s. are in test too"):
        cli("inspect", "data")
    output = capsys.readouterr().out
    assert "copies of training clouds in test: 1 not scored" in output
    with warnings.catch_warnings(action="ignore"):
        assert sides(folders.corpus_of(DataConfig("data")))["s6"] == ["test"]


@pytest.mark.parametrize("flags", [[], ["--folds", 5]])
def test_a_probe_of_converted_files_scores_chance_on_random_classes(pretrained, flags):
    coins = np.random.default_rng(0).choice(["a", "b"], 60)
    for seed, name in enumerate(coins):
        folders.write_cloud(Path(f"data/{name}/s{seed}.npy"), shape(seed))
        folders.write_cloud(Path(f"data/{name}/copy{seed}.xyz"), shape(seed), fmt="%.4f")
    cli("probe", pretrained, "data", "--json", "a.json", *flags)
    results = json.loads(Path("a.json").read_text())
    assert results["clouds"] == (60 if flags else 12)
    assert results["trained"]["knn"] < 0.8


def test_a_model_is_not_scored_on_moved_copies_of_its_training_clouds(pretrained, capsys):
    cli("probe", pretrained, write("data", range(12)), "--fit_on_all", "-o", "all.safetensors")
    moved = write("moved", range(12), "m{}.xyz", CHANGES["centred and reversed"])
    scoring = "test", "--ckpt_path", "all.safetensors", "--data.data_dir", moved
    assert "was trained on all 12" in refused(capsys, *scoring)
    write(moved, range(12, 15))
    cli(*scoring, "--data.up_axis", "y")
    assert "On 3 test clouds" in capsys.readouterr().out


def test_a_checkpoint_keeps_its_sketches_in_format_5():
    run = fit("runs", "finetune", "--data.data_dir", write("data", range(20)))
    assert json.loads(run.checkpoint["point2vec_manifest"])["format_version"] == 5
    assert len(point2vec.load(run.last).seen.trained.sketches) == 16
