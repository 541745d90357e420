import json
import pickle
import shutil

import h5py
import numpy as np
import pytest

from point2vec import Point2VecWarning, UserError
from point2vec.data.config import DataConfig
from point2vec.data.episodes import draw_episode, read_episode
from point2vec.data.preprocessing import Preprocessing
from tests.support import folders
from tests.support.folders import corpus_of


def opened(root, **options):
    return corpus_of(DataConfig(str(root), **options))


@pytest.mark.parametrize(
    ("write", "summary"),
    [
        (folders.shapenet55, "ShapeNet55: 18 train, 6 test, 3 classes"),
        (lambda root: folders.shapenet55(root, "ShapeNet-55"), "ShapeNet55: 18 train, 6 test"),
        (folders.modelnet_hdf5, "ModelNet40: 18 train, 7 test, 3 classes"),
        (folders.modelnet_resampled, "ModelNet40 resampled: 12 train, 6 test, 3 classes"),
        (folders.scanobjectnn, "ScanObjectNN main_split/PB-T50-RS: 12 train, 6 test, 15 classes"),
        (folders.shapenetpart, "ShapeNetPart: 10 train, 6 test, 2 classes, 6 parts"),
        (folders.own_folder, "folder: 12 train, 3 test, 3 classes"),
    ],
)
def test_layouts_are_recognised(tmp_path, write, summary):
    corpus = opened(write(tmp_path))
    assert corpus.summary().startswith(summary)
    assert len(set(corpus.train.labels)) == min(len(corpus.class_names), 3)


def test_clouds_keep_their_labels_and_shape(tmp_path):
    train = opened(folders.modelnet_hdf5(tmp_path)).train
    points, labels = folders.clouds(9, seed=1)
    assert train.labels[9:].tolist() == labels.tolist()
    centred = points[4] - points[4].mean(0)
    expected = centred / np.linalg.norm(centred, axis=1).max()
    np.testing.assert_allclose(train.cloud(13).points, expected, atol=1e-6)


def test_shapenet_subsets_archives_and_missing_lists(tmp_path):
    assert len(opened(folders.shapenet55(tmp_path / "a"), variant="train_50").train) == 9
    with pytest.raises(UserError, match=r"lacks train\.txt and test\.txt.*rename shapenet_pc"):
        opened(folders.shapenet55(tmp_path / "b", lists=None))
    renamed = opened((tmp_path / "b/shapenet_pc").rename(tmp_path / "b/clouds"))
    assert len(renamed.train) + len(renamed.test) == 24
    for split, count in (("train", 9), ("test", 3)):
        points, labels = folders.clouds(count)
        np.savez(tmp_path / f"shapenet_{split}.npz", data=points, labels=labels)
    assert opened(tmp_path).summary().startswith("ShapeNet55: 9 train, 3 test, 3 classes")


@pytest.mark.parametrize(
    ("variant", "split", "suffix"),
    [
        ("OBJ-BG", "main_split", ""),
        ("OBJ-ONLY", "main_split_nobg", ""),
        ("split1/PB-T25", "split1", "_augmented25_norot"),
        ("split4_nobg/pb_t25_r", "split4_nobg", "_augmented25rot"),
        ("PB-T50-R", "main_split", "_augmentedrot"),
    ],
)
def test_scanobjectnn_variants(tmp_path, variant, split, suffix):
    folders.scanobjectnn(tmp_path)
    with pytest.raises(UserError, match=f"training_objectdataset{suffix}.h5: is missing"):
        opened(tmp_path, variant=variant)
    folders.scanobjectnn(tmp_path, split, suffix, count=4)
    assert len(opened(tmp_path, variant=variant).train) == 4


def set_value(dataset, value):
    def damage(path):
        with h5py.File(path, "r+") as file:
            file[dataset][2] = value

    return damage


def truncate(path):
    path.write_bytes(path.read_bytes()[:1000])


def remove(path):
    path.unlink()


def append(text):
    return lambda path: path.write_text(path.read_text() + text)


@pytest.mark.parametrize(
    ("write", "name", "damage", "cause"),
    [
        (folders.modelnet_hdf5, "ply_data_train1.h5", truncate, "truncated"),
        (folders.modelnet_hdf5, "ply_data_train0.h5", remove, "missing"),
        (folders.modelnet_hdf5, "ply_data_train1.h5", remove, "missing"),
        (folders.modelnet_hdf5, "ply_data_test0.h5", remove, "missing"),
        (folders.modelnet_hdf5, "shape_names.txt", remove, "cannot be read"),
        (folders.modelnet_hdf5, "ply_data_test0.h5", set_value("label", 3), "out of range"),
        (folders.modelnet_hdf5, "ply_data_test0.h5", set_value("data", np.nan), "NaN"),
        (folders.shapenet55, "shapenet_pc/01000-001.npy", remove, "missing"),
        (folders.shapenet55, "shapenet_pc/01000-001.npy", truncate, "truncated"),
        (folders.shapenet55, "test.txt", remove, "cannot be read"),
        (folders.modelnet_resampled, "tv_stand/tv_stand_0005.txt", remove, "missing"),
        (folders.shapenetpart, "03797390/s1.txt", append("0 0 0 0 0 0 2\n"), "out of range"),
        (folders.shapenetpart, "03797390/s1.txt", append("nan 0 0 0 0 0 36\n"), "NaN"),
        (folders.shapenetpart, "train_test_split/shuffled_val_file_list.json", append("]"), "list"),
    ],
)
@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
def test_a_damaged_benchmark_names_the_file_and_the_cause(tmp_path, write, name, damage, cause):
    damage(write(tmp_path) / name)
    with pytest.raises(UserError) as error:
        opened(tmp_path, skip_bad_files=True)
    assert name in str(error.value)
    assert cause in str(error.value).replace(str(tmp_path), "")


def test_missing_data_gives_its_download_line_and_the_demo(tmp_path):
    with pytest.raises(UserError, match=r"(?s)point2vec download shapenet55 --to .*fit -c demo"):
        opened(tmp_path / "ShapeNet55")


def test_a_benchmarks_parent_is_not_taken_for_a_class_folder(tmp_path):
    folders.shapenet55(tmp_path / "ShapeNet55")
    assert opened(tmp_path).digest == opened(tmp_path / "ShapeNet55").digest
    folders.write_cloud(tmp_path / "mine/a.npy", folders.clouds(1)[0][0])
    with pytest.raises(UserError, match="holds a benchmark"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "classes"),
    [
        ("{name}{index}.XYZ", 0),
        ("{name}/{index}.npy", 3),
        ("{name}/{split}/{index}.txt", 3),
        ("{split}/{name}/deeper/{index}.NPY", 3),
        ("{split}/{name}{index}.pts", 0),
    ],
)
def test_own_folders_with_stray_files(tmp_path, pattern, classes):
    folders.own_folder(tmp_path, pattern)
    for stray in (".DS_Store", "README.txt", "readme.md", "._0.xyz", "__MACOSX/0.xyz"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("not points")
    corpus = opened(tmp_path)
    assert (len(corpus.train), len(corpus.test), len(corpus.class_names)) == (12, 3, classes)


def test_the_split_is_stratified_and_survives_a_move(tmp_path):
    first = opened(folders.own_folder(tmp_path / "a", count=10)).test
    second = opened(shutil.copytree(tmp_path / "a", tmp_path / "b")).test
    assert first.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert all(np.array_equal(first.cloud(i).points, second.cloud(i).points) for i in range(6))


def test_a_list_beside_the_class_folders_and_dropped_points_are_reported_each_time(tmp_path):
    (folders.own_folder(tmp_path) / "classes.txt").write_text("airplane\nchair\nmug\n")
    append("nan 0 0\n")(tmp_path / "mug" / "1.xyz")
    for _ in range(2):
        with pytest.warns(Point2VecWarning) as caught:
            assert len(opened(tmp_path).train) == 12
        assert "classes.txt: passed over" in str(caught[0].message)
        assert "mug/1.xyz" in str(caught[1].message)


@pytest.mark.parametrize("pattern", ["{name}/{split}/{index}.xyz", "{split}/{name}/{index}.xyz"])
def test_a_class_may_be_called_train(tmp_path, pattern):
    for folder in list(folders.own_folder(tmp_path, pattern).rglob("mug")):
        folder.rename(folder.with_name("train"))
    corpus = opened(tmp_path)
    assert corpus.class_names == ("airplane", "chair", "train")
    assert corpus.test.labels.tolist() == [0, 1, 2]


def test_a_further_folder_beside_the_splits_is_refused(tmp_path):
    folders.own_folder(tmp_path, "{split}/{name}/{index}.xyz")
    folders.write_cloud(tmp_path / "old" / "mug" / "0.xyz", folders.cloud(0, 0))
    with pytest.raises(UserError, match="beside train and test"):
        opened(tmp_path)


def test_mixed_layouts_are_refused(tmp_path):
    folders.write_cloud(folders.own_folder(tmp_path) / "loose.xyz", folders.cloud(0, 0))
    with pytest.raises(UserError, match=r"mixes layouts.*loose\.xyz"):
        opened(tmp_path)


def test_bad_files_are_listed_together_and_can_be_skipped(tmp_path):
    folders.own_folder(tmp_path)
    for name in ("mug/0.xyz", "chair/3.xyz"):
        (tmp_path / name).write_text("")
    with pytest.raises(UserError, match=r"(?s)2 bad file.*(chair/3.*mug/0|mug/0.*chair/3)"):
        opened(tmp_path)
    with pytest.warns(Point2VecWarning, match="Left out 2 bad"):
        corpus = opened(tmp_path, skip_bad_files=True)
    assert len(corpus.train) + len(corpus.test) == 13


def test_published_episodes_are_read_and_other_pickles_refused(tmp_path):
    path = folders.fewshot(tmp_path) / "3way_4shot" / "0.pkl"
    assert read_episode(path, 3, Preprocessing()).train.labels.tolist() == [0, 1, 2] * 4
    path.write_bytes(pickle.dumps({"train": json.loads}))
    with pytest.raises(UserError, match=r"0\.pkl.*json\.loads, which is not NumPy data"):
        read_episode(path, 3, Preprocessing())


def test_drawn_episodes_are_seeded_and_balanced():
    corpus = opened("generated:6")
    first, same, other = (draw_episode(corpus, 4, 2, [0, fold]) for fold in (0, 0, 1))
    assert first.train.labels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert first.train.spans.tolist() == same.train.spans.tolist() != other.train.spans.tolist()
    for clouds, whole in ((first.train, corpus.train), (first.test, corpus.test)):
        originals = whole.labels[clouds.spans[:, 0] // 1024]
        assert [corpus.class_names[i] for i in originals] == [
            first.class_names[i] for i in clouds.labels
        ]
    with pytest.raises(UserError, match="only 0 classes have 7"):
        draw_episode(corpus, 4, 7, [0])


def test_folders_are_not_taken_for_classes_against_a_table(tmp_path):
    folders.own_folder(tmp_path, "site_{index}/{name}{index}.xyz", count=2)
    rows = [f"{name}{index}.xyz,{name}" for name in folders.CLASSES for index in range(2)]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    with pytest.raises(UserError, match=r"its folder says site_0, but .*labels\.csv says airplane"):
        folders.corpus_of(DataConfig(str(tmp_path)))
