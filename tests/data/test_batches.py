import pickle

import numpy as np
import pytest

from point2vec import UserError
from point2vec.cloud import Cloud
from point2vec.data.batches import Batches
from point2vec.data.config import DataConfig
from point2vec.data.loaders import TrainingSampler, evaluation_batches
from point2vec.data.preprocessing import MOST_POINTS, Preprocessing, fitting_rows
from tests.support import folders
from tests.support.folders import corpus_of


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("POINT2VEC_CACHE", str(tmp_path / "cache"))
    return DataConfig(str(folders.own_folder(tmp_path / "data", "train/{name}/{index}.xyz")))


def test_the_cache_is_built_once_and_again_when_a_file_changes(data, tmp_path, capsys):
    folders.write_cloud(tmp_path / "data/test/mug/0.xyz", folders.cloud(2, 7))
    files = sorted((tmp_path / "data").rglob("*"))

    def splits_packed():
        corpus_of(data)
        return capsys.readouterr().err.count("Packing")

    assert (splits_packed(), splits_packed()) == (2, 0)
    in_use = corpus_of(data)
    folders.write_cloud(tmp_path / "data/train/mug/0.xyz", folders.cloud(2, 9, count=30))
    assert (splits_packed(), splits_packed()) == (1, 0)
    assert in_use.train.cloud(0).points.any()
    assert in_use.test.cloud(0).points.any()
    for points in list((tmp_path / "cache").rglob("points")):
        points.write_bytes(b"cut")
    assert splits_packed() == 2
    assert sorted((tmp_path / "data").rglob("*")) == files  # so the data may be read-only


def test_an_unwritable_cache_says_how_to_move_it(data, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match="POINT2VEC_CACHE"):
        corpus_of(data)


def test_a_worker_maps_the_cache_and_does_not_copy_it():
    train = corpus_of(DataConfig("generated:3")).train
    first = train.cloud(0).points
    assert isinstance(train.open().points, np.memmap)
    assert len(pickle.dumps(train)) < 3000
    assert np.array_equal(pickle.loads(pickle.dumps(train)).cloud(0).points, first)


def test_a_batch_pads_short_clouds_by_repeating_points_evenly(data):
    train = corpus_of(data).train
    sizes = np.diff(train.spans).ravel()
    batch = Batches(train, 64)[[int(sizes.argmin()), int(sizes.argmax())]]
    assert batch.lengths.tolist() == [64, 190]
    assert set(batch.points[0, :64].unique(dim=0, return_counts=True)[1].tolist()) == {2, 3}


def test_thinning_ignores_the_order():
    points = np.random.default_rng(0).normal(size=(MOST_POINTS + 999, 3))
    thinned = [cloud[fitting_rows(cloud, 64)] for cloud in (points, points[::-1])]
    assert len(thinned[0]) == MOST_POINTS
    assert np.array_equal(*thinned)


@pytest.mark.parametrize("axis", "xyz")
def test_the_up_axis_becomes_y_without_mirroring(axis):
    turned = Preprocessing(up_axis=axis).prepare(Cloud(np.r_[np.eye(3), -np.eye(3)]), "").points[:3]
    assert turned["xyz".index(axis)].tolist() == [0, 1, 0]
    assert np.linalg.det(turned) == 1


def test_survey_coordinates_keep_their_millimetres():
    points = np.array([[0, 0, 0], [0.002, 0, 0]]) + 5_648_000
    prepared = Preprocessing(scale=0.01).prepare(Cloud(points), "").points
    np.testing.assert_allclose(prepared[:, 0], [-0.1, 0.1], rtol=1e-5)


def steps_of(world, accumulation, step=0):
    size = 6 // world // accumulation
    ranks = [
        list(
            TrainingSampler(
                20, size, 3 * accumulation, accumulation, rank, world, 0, lambda: divmod(step, 3)
            )
        )
        for rank in range(world)
    ]
    return np.array(ranks).swapaxes(0, 1).reshape(-1, 6).tolist()


def test_each_step_sees_the_same_clouds_however_it_is_divided():
    epoch = steps_of(1, 1)
    assert len(np.unique(epoch)) == 18
    assert epoch == steps_of(2, 1) == steps_of(3, 2)
    assert steps_of(2, 3, step=1) == epoch[1:]
    assert steps_of(1, 1, step=3) != epoch


def test_evaluation_deals_each_cloud_once_and_every_rank_as_many_batches():
    assert [evaluation_batches(5, 2, rank, 2) for rank in (0, 1)] == [[[0, 1], [4]], [[2, 3], []]]
