"""Folders as people have them: wrapped, listed, in shards, and with other files among the data."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from point2vec import Point2VecWarning, UserError
from point2vec.data import shards
from point2vec.data.benchmarks import SHAPENET_PARTS
from point2vec.data.config import DataConfig
from point2vec.data.corpus import recognise
from point2vec.data.listing import cloud_files
from point2vec.scenes.folder import _find_tiles
from tests.support import folders
from tests.support.folders import CLASSES, corpus_of, own_folder
from tests.support.runs import cli, refused

pytestmark = pytest.mark.filterwarnings("error::point2vec.Point2VecWarning")


def opened(root, **options):
    return corpus_of(DataConfig(str(root), **options))


def stems(root, split):
    catalog = recognise(DataConfig(str(root)))
    return {entry.path.stem for entry in catalog.splits[split]}


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def names(*indices, pattern="{name}{index}"):
    return [pattern.format(name=name, index=index) for name in CLASSES for index in indices]


@pytest.mark.parametrize(
    "pattern",
    [
        "archive/{name}/{split}/{name}{index}.xyz",
        "archive/v2/{split}/{name}/{name}{index}.xyz",
        "{split}/archive/{name}/{name}{index}.xyz",
        "{name}/points/{split}/{name}{index}.xyz",
    ],
)
def test_a_wrapper_folder_is_seen_through(tmp_path, pattern):
    own_folder(tmp_path, pattern)
    assert recognise(DataConfig(str(tmp_path))).class_names == tuple(CLASSES)
    assert stems(tmp_path, "test") == set(names(0))


def test_a_lone_class_is_no_wrapper(tmp_path):
    own_folder(tmp_path, "mug/{split}/points/{name}{index}.xyz")
    assert recognise(DataConfig(str(tmp_path))).class_names == ("mug",)


@pytest.mark.parametrize(
    ("list_name", "entry"),
    [
        ("{}.txt", "{name}{index}"),
        ("parts10_{}.lst", "{name}/{name}{index}.xyz 2"),
        ("archive/splits/{}Files.csv", "C:\\data\\archive\\{name}\\{name}{index}.xyz,{name}"),
        ("archive/train_test_split/shuffled_{}_file_list.json", "{name}/{name}{index}"),
    ],
)
def test_lists_give_the_split(tmp_path, list_name, entry):
    own_folder(tmp_path, "archive/{name}/{name}{index}.xyz")
    for split, indices in {"train": (0, 1), "val": (2,), "test": (3, 4)}.items():
        lines = names(*indices, pattern=entry)
        if list_name.endswith(".json"):
            lines = [json.dumps(lines)]
        write(tmp_path / list_name.format(split), *lines)
    assert stems(tmp_path, "test") == set(names(3, 4))
    assert stems(tmp_path, "val") == set(names(2))
    assert len(cloud_files(tmp_path)) == 15


def two_splits(root, pattern, train, test):
    for split, indices in {train: (0, 1), test: (2, 3)}.items():
        for name in names(*indices, pattern=pattern.replace("SPLIT", split)):
            write(root / name, "1 2 3")
    write(root / ".labels.csv", *names(0, 1, 2, 3, pattern="{name}{index},{name}"))
    return root


@pytest.mark.parametrize("pattern", ["SPLIT/{name}", "{name}/SPLIT"])
@pytest.mark.parametrize(
    ("train", "test"), [("TrainData", "TestData"), ("trainset", "testset"), ("train", "new_test")]
)
def test_split_folders_may_have_longer_names(tmp_path, pattern, train, test):
    two_splits(tmp_path, pattern + "/{name}{index}.xyz", train, test)
    for labels in (None, ".labels.csv"):
        catalog = recognise(DataConfig(str(tmp_path), labels=labels))
        assert catalog.class_names == tuple(CLASSES)
        assert {entry.path.stem for entry in catalog.splits["test"]} == set(names(2, 3))
    tiles = _find_tiles(tmp_path, skip_bad_files=False)
    assert {path.stem for path in tiles["test"]} == set(names(2, 3))


def test_classes_may_be_named_after_splits(tmp_path):
    classes = ("bus", "test_tube", "train")
    for name in classes:
        write(tmp_path / name / "a.xyz", "1 2 3")
    assert recognise(DataConfig(str(tmp_path))).class_names == classes


@pytest.mark.parametrize("labels", [None, ".labels.csv"])
def test_a_held_out_folder_of_no_clear_split_is_refused(tmp_path, labels):
    two_splits(tmp_path, "SPLIT/{name}/{name}{index}.xyz", "train_set", "eval_set")
    with pytest.raises(UserError, match="val or test"):
        recognise(DataConfig(str(tmp_path), labels=labels))


def test_a_class_is_spelt_alike_in_all_splits(tmp_path):
    two_splits(tmp_path, "SPLIT/{name}/{name}{index}.xyz", "train", "test")
    (tmp_path / "test/mug").rename(tmp_path / "test/Mug")
    with pytest.raises(UserError, match="'mug' of train is spelt 'Mug' in test"):
        stems(tmp_path, "test")


def test_a_split_of_links_is_never_lost_in_silence(tmp_path):
    own_folder(tmp_path, "all/{name}/{name}{index}.xyz", count=2)
    link = tmp_path / "test"
    link.symlink_to(tmp_path / "all/mug")
    with pytest.warns(Point2VecWarning), pytest.raises(UserError, match="is for test, but leads"):
        stems(tmp_path, "test")
    link.unlink()
    link.symlink_to(tmp_path / "unmounted")
    with pytest.warns(Point2VecWarning, match="lead nowhere: .*test"):
        cloud_files(tmp_path)


@pytest.mark.parametrize(
    ("list_name", "text"),
    [
        ("testlist01.txt", "2\n3"),
        ("test.csv", ",file\n0,2.xyz\n1,3.xyz"),
        ("split.csv", "id,split\n0,train\n1,train\n2,Test\n3,test"),
        ("train_test.txt", "train 0\ntrain 1\ntest 2\ntest 3"),
        ("splits.json", '{"0": "train", "1": "train", "2": "test", "3": "test"}'),
        ("splits.json", '{"a": {"train": [0], "test": [2]}, "b": {"train": [1], "test": [3]}}'),
        ("test.json", '{"files": ["2.xyz", "3.xyz"]}'),
    ],
)
def test_lists_in_other_forms_give_the_split(tmp_path, list_name, text):
    for index in range(4):
        write(tmp_path / f"mug/{index}.xyz", "1 2 3")
    write(tmp_path / list_name, text)
    write(tmp_path / "test_predictions.csv", "path,class,probability,nearest", "0.xyz,mug,1,mug")
    write(tmp_path / "val.json", '{"split": "val", "classes": ["0", "1"], "accuracy": 0.5}')
    assert stems(tmp_path, "test") == {"2", "3"}


def test_lists_that_do_not_fit_the_folder_are_errors(tmp_path):
    own_folder(tmp_path, "{name}/{name}{index}.xyz")
    write(tmp_path / "test.txt", *names(4))
    assert stems(tmp_path, "train") == set(names(0, 1, 2, 3))
    write(tmp_path / "train.txt", *names(0, 1, 2), "lost")
    with pytest.raises(UserError, match=r"(?s)4 bad.*'lost' is not in.*mug3\.xyz: is in no list"):
        opened(tmp_path)
    write(tmp_path / "train.txt", *names(0, 1, 2, 3, 4))
    with pytest.raises(UserError, match=r"airplane4\.xyz: is listed for test in .* and for train"):
        opened(tmp_path)
    write(tmp_path / "test.txt", "17", "18")
    with pytest.warns(Point2VecWarning), pytest.raises(UserError, match="names no file"):
        opened(tmp_path)


def test_clouds_may_be_named_after_splits_beside_a_list(tmp_path):
    own_folder(tmp_path, "test_{name}{index}.txt", count=12)
    write(tmp_path / "test.txt", "test_mug1")
    assert stems(tmp_path, "test") == {"test_mug1"}
    assert len(stems(tmp_path, "train")) == 35


def write_shard(path, seed, count=6, first_parts=None):
    points, labels = folders.clouds(count, seed)
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["data"] = points
        file["label"] = labels[:, None]
        if first_parts is not None:
            file["pid"] = np.take(first_parts, labels)[:, None] + (points[..., 0] > 0)
    return points


def test_listed_shards_are_read_under_any_name(tmp_path):
    listed = {"train": ["ply_data_train0.h5", "later.h5"], "val": ["b.hdf5"], "test": ["c.h5"]}
    for split, files in listed.items():
        write(tmp_path / f"{split}_files.txt", *(f"old/place/{name}" for name in files))
    for seed, name in enumerate(["ply_data_train0.h5", "later.h5", "b.hdf5", "c.h5"]):
        points = write_shard(tmp_path / name, seed)
    assert opened(tmp_path).class_names == ("0", "1", "2")
    write(tmp_path / "shape_names.txt", *CLASSES)
    splits = opened(tmp_path)
    assert splits.summary().startswith("HDF5 shards: 12 train, 6 val, 6 test, 3 classes")
    assert splits.class_names == tuple(CLASSES)
    assert np.array_equal(shards.cloud_at(*splits.test.source(4)).points, points[4])
    write_shard(tmp_path / "train_forgotten.h5", 9)
    with pytest.warns(Point2VecWarning, match="passed over.*train_forgotten"):
        assert len(opened(tmp_path).train) == 12
    (tmp_path / "later.h5").unlink()
    with pytest.raises(UserError, match=r"missing.*later\.h5$"):
        opened(tmp_path)


def test_a_classifier_is_tested_on_shards(workdir, classifier, capsys):
    write_shard(workdir / "set" / "a.h5", 0)
    write(workdir / "set" / "test.lst", "a.h5")
    write(workdir / "set" / "classes.txt", *CLASSES)
    folders.write_cloud(workdir / "set" / "mug" / "0.npy", folders.cloud(2, 0))
    with pytest.warns(Point2VecWarning) as caught:
        cli("test", "--ckpt_path", classifier, "--data.data_dir", "set")
    assert "1 other file(s) are passed over" in str(caught[0].message)
    assert "HDF5 shards: 0 train, 6 test" in capsys.readouterr().out


def test_shards_with_parts(tmp_path):
    for seed, split in enumerate(["train", "val", "test"]):
        write_shard(tmp_path / f"ply_data_{split}0.h5", seed, first_parts=[0, 12, 36])
    assert opened(tmp_path).parts == ((0, 1), (12, 13), (36, 37))
    write(tmp_path / "all_object_categories.txt", "Airplane 1", "Chair 2", "Mug 3")
    splits = opened(tmp_path)
    assert splits.summary().startswith("ShapeNetPart: 12 train, 6 test, 3 classes, 10 parts")
    assert set(splits.test.cloud(1).parts) == {12, 13}


def test_shapenetparts_original_layout_counts_parts_from_1(tmp_path):
    expected = opened(folders.shapenetpart(tmp_path)).test
    for path in list(tmp_path.glob("*/*.txt")):
        table = np.loadtxt(path)
        category = "Mug" if path.parent.name == "03797390" else "Airplane"
        parts = table[:, 6] - SHAPENET_PARTS[category][0] + 1
        folders.write_cloud(path.parent / "points" / f"{path.stem}.pts", table[:, :3])
        folders.write_cloud(path.parent / "points_label" / f"{path.stem}.seg", parts, fmt="%d")
        path.unlink()
    test = opened(tmp_path).test
    assert test.cloud(5).parts.tolist() == expected.cloud(5).parts.tolist()
    assert set(test.cloud(5).parts) == {36, 37}


def test_scanobjectnn_without_its_splits_folder_is_refused(tmp_path):
    folder = folders.scanobjectnn(tmp_path) / "h5_files" / "main_split"
    with pytest.raises(UserError, match=r"Move them into .*flat.main_split"):
        opened(folder.rename(tmp_path / "flat"))


def test_objects_take_their_parts_from_label_files_and_the_cache_follows(tmp_path):
    own_folder(tmp_path, "{name}/points/{index}.xyz")
    for path in cloud_files(tmp_path):
        count = len(np.loadtxt(path))
        write(path.parents[1] / "labels" / f"{path.stem}.seg", *(np.arange(count) % 2))
    assert opened(tmp_path).parts == ((0, 1),) * 3
    write(tmp_path / "mug/labels/0.seg", *[5] * 30)
    assert opened(tmp_path).parts[2] == (0, 1, 5)
    (tmp_path / "mug/labels/0.seg").rename(tmp_path / "mug/labels/9.seg")
    with (
        pytest.warns(Point2VecWarning, match=r"Label files are passed over.*9\.seg"),
        pytest.raises(UserError, match=r"0\.xyz: has no label file"),
    ):
        opened(tmp_path)


def room(seed):
    return np.random.default_rng(seed).uniform(0, [20, 20, 3], (600, 3))


def test_scenes_in_folders_of_arrays_with_a_list(tmp_path):
    for seed, name in enumerate(["hall", "office"]):
        folders.write_cloud(tmp_path / name / "coord.npy", room(seed))
        np.save(tmp_path / name / "color.npy", np.full((600, 3), 9, np.uint8))
        np.save(tmp_path / name / "segment.npy", np.arange(600) % 2 + 2)
    write(tmp_path / "val.txt", "hall")
    options = {"voxel_size": 0.5, "classes": {"floor": 2, "wall": 3}, "unit": "m"}
    (tile,) = opened(tmp_path, **options).val.tiles
    assert (Path(tile.name).parent.name, tile.code_counts) == ("hall", {2: 300, 3: 300})
    np.save(tmp_path / "hall/segment.npy", np.full(600, 3))
    assert opened(tmp_path, **options).val.tiles[0].code_counts == {3: 600}


def test_a_drives_poses_are_no_scenes(tmp_path):
    drive = tmp_path / "sequences" / "07"
    sweep = folders.write_cloud(drive / "velodyne" / "000000.npy", room(0))
    for name in ("poses.txt", "calib.txt", "times.txt", "../../poses/07.txt"):
        write(drive / name, "1 0 0 0.5 0 1 0 0 0 0 1 0")
    with pytest.warns(Point2VecWarning, match="poses and calibrations"):
        assert cloud_files(tmp_path) == [sweep]


def test_an_octrees_nodes_are_refused(tmp_path, capsys):
    for name in ("0-0-0-0.laz", "1-0-1-0.laz"):
        write(tmp_path / "ept-data" / name)
    for path in (tmp_path, tmp_path / "ept-data/1-0-1-0.laz"):
        assert "Entwine (EPT) octree" in refused(capsys, "inspect", path, "--scenes")


def test_our_runs_results_and_models_are_no_data(tmp_path, classifier):
    expected = cloud_files(own_folder(tmp_path, "{name}{index}.labels.txt", count=2))
    assert len(expected) == 6
    write(tmp_path / "mug.xyz.labels.txt", 1, 2)
    for name in ("config.yaml", "metrics.csv", "test/per_class.csv"):
        write(tmp_path / "my runs" / "first" / name, "step,loss")
    torch.save(torch.nn.Sequential(torch.nn.Linear(3, 3)).state_dict(), tmp_path / "model.pth")
    outputs = {"a.npz": "embed", "b.npy": "embed", "c.csv": "embed", "d.csv": "predict"}
    for name, command in outputs.items():
        cli(command, classifier, expected[0], "--up_axis", "y", "-o", tmp_path / name)
        assert (tmp_path / name).exists()
    assert cloud_files(tmp_path) == expected


def test_clouds_that_cannot_be_read_are_named(tmp_path):
    for name in ("a.xyz", "b.xyz.gz", "c.STEP", "photo.jpg"):
        write(tmp_path / name)
    with pytest.warns(Point2VecWarning, match=r"cannot be read: \S+b\.xyz\.gz, \S+c\.STEP\.$"):
        assert cloud_files(tmp_path) == [tmp_path / "a.xyz"]
