"""A tile's copy counts once, and the ground that a model was trained on is never scored."""

import csv
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest

import point2vec
from point2vec import Cloud, Point2VecWarning
from point2vec.data.config import DataConfig
from point2vec.scenes.footprints import read_fingerprints, shared_ground, write_fingerprints
from tests.support import folders, scenes
from tests.support.runs import Run, cli, refused

pytestmark = pytest.mark.usefixtures("workdir")
TRAINED = scenes.scene(0, 36)  # as in the fixture `tiles`


def moved(cloud, offset):
    return replace(cloud, points=cloud.points + offset)


def shuffled(cloud):
    return cloud.take(np.random.default_rng(0).permutation(len(cloud.points)))


def beside_trained(cloud):
    """The training tile, and this one to the east of it."""
    east = moved(cloud, [36, 0, 0])
    attributes = {}
    for name, values in TRAINED.attributes.items():
        attributes[name] = np.concatenate([values, east.attributes[name]])
    points = np.concatenate([TRAINED.points, east.points])
    return Cloud(points, parts=np.r_[TRAINED.parts, east.parts], attributes=attributes)


def shared_fraction(cloud, trained):
    tiles = []
    for scan in (cloud, trained):
        folder = Path(f"tile_{len(list(Path().iterdir()))}")
        tiles.append(scenes.tile_of(replace(scan, unit="metre"), folder))
        write_fingerprints(tiles[-1])
    _, count = shared_ground(tiles[0], read_fingerprints(tiles[1]).footprints)
    return count / tiles[0].point_count


def test_a_thinned_rounded_or_cut_scan_shares_its_ground():
    x = TRAINED.points[:, 0] - TRAINED.points[:, 0].min()
    rounded = replace(TRAINED, points=TRAINED.points.round(2))
    for cloud in (TRAINED.take(slice(None, None, 5)), rounded, TRAINED.take(x > 27)):
        assert shared_fraction(cloud, TRAINED) > 0.99
    assert shared_fraction(TRAINED, TRAINED.take(x < 18)) == pytest.approx(0.5, abs=0.06)


def test_a_neighbour_and_another_scan_at_the_same_coordinates_share_none():
    is_west = TRAINED.points[:, 0] < np.median(TRAINED.points[:, 0])
    assert shared_fraction(TRAINED.take(is_west), TRAINED.take(~is_west)) == 0
    assert shared_fraction(scenes.scene(9, 36), TRAINED) == 0


def test_rasters_of_other_ground_share_none():
    x, y = np.mgrid[:40:0.5, :40:0.5].reshape(2, -1)
    heights = np.random.default_rng(0).normal(0, 0.02, (2, len(x)))
    first, second = (Cloud(np.c_[x, y, z]) for z in heights)
    assert shared_fraction(first, second) == 0
    assert shared_fraction(first.take(slice(-1)), first) == 1


@pytest.mark.parametrize("cloud", [TRAINED.take(slice(-1)), moved(TRAINED, [1000.37, -20, 3])])
def test_a_changed_training_tile_is_refused(scene_model, capsys, cloud):
    scenes.write(Path("new/a.laz"), cloud)
    message = refused(capsys, "test", "--ckpt_path", scene_model, "--data.data_dir", "new")
    assert "was trained on all 1" in message


def test_only_the_new_half_of_a_tile_is_scored(scene_model, capsys):
    new = scenes.scene(9, 36)
    scenes.write(Path("new/a.laz"), beside_trained(new))
    cli("test", "--ckpt_path", scene_model, "--data.data_dir", "new")
    assert "not scored since their ground was trained on" in capsys.readouterr().out
    with (Run.only("runs").folder / "per_class.csv").open() as file:
        scored = sum(int(row["points"]) for row in csv.DictReader(file))
    assert 0.9 * len(new.points) < scored <= len(new.points)


def test_copies_of_tiles_count_once_and_stay_out_of_val(capsys):
    for seed in range(4):
        scenes.write(Path(f"tiles/{seed}.laz"), scenes.scene(seed))
    config = DataConfig("tiles", voxel_size=0.5, val_fraction=0.5)
    before = folders.corpus_of(config)
    for seed in range(4):
        scenes.write(Path(f"tiles/{seed}.copc.laz"), shuffled(scenes.scene(seed)))
    scenes.write(Path("tiles/moved.las"), moved(scenes.scene(0), [500, 0, 0]))
    with pytest.warns(Point2VecWarning, match="5 file.s. are passed over"):
        after = folders.corpus_of(config)
    assert (after.train.tiles, after.val.tiles) == (before.train.tiles, before.val.tiles)
    with pytest.warns(Point2VecWarning, match="Copies count once"):
        cli("inspect", "tiles", "--scenes")
    assert capsys.readouterr().out.count(" x ") == 2 * 4


def test_the_index_beside_a_tile_is_not_classified_again(scene_model):
    scenes.write(Path("tiles/a.las"), scenes.scene(5), point_format=1)
    scenes.write(Path("tiles/a.copc.laz"), shuffled(scenes.scene(5)))
    scenes.write(Path("tiles/b.las"), scenes.scene(6))
    scenes.write(Path("tiles/b.copc.laz"), scenes.scene(7))  # which only has its name
    with pytest.warns(Point2VecWarning, match=r"1 file.s. are passed over, such as .*a\.copc"):
        cli("predict", scene_model, "tiles", "-o", "out")
    assert sorted(path.name for path in Path("out").glob("*.la?")) == ["a.las", "b.las", "b.laz"]
    np.testing.assert_array_equal(laspy.read("out/a.las").x, laspy.read("tiles/a.las").x)


def test_a_footprint_does_not_show_where_its_tile_lies():
    on_a_map = replace(moved(TRAINED, [650_000, 6_860_000, 0]), unit="metre")
    tile = scenes.tile_of(on_a_map, Path("tile"))
    write_fingerprints(tile)
    cells = read_fingerprints(tile).footprints[:, 1:4]
    assert cells.min() == 0
    assert cells.max() < 20


def test_an_export_knows_the_ground_that_it_was_trained_on(scene_model, capsys):
    point2vec.load(scene_model).save("shared.safetensors")
    scenes.write(Path("new/a.laz"), TRAINED.take(slice(-1)))
    message = refused(capsys, "test", "--ckpt_path", "shared.safetensors", "--data.data_dir", "new")
    assert "was trained on all 1" in message


def test_level_ground_is_known_again_and_not_mistaken():
    random = np.random.default_rng(0)
    first, second = (Cloud(random.random((60_000, 3)) * [200, 200, 0.01]) for _ in range(2))
    assert shared_fraction(first.take(first.points[:, 0] < 20), first) == 1
    assert shared_fraction(second, first) == 0
