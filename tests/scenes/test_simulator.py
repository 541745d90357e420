"""The simulator of airborne LiDAR."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from point2vec.scenes.simulator import CODES, rays, simulate
from point2vec.scenes.simulator.kinds import KINDS
from point2vec.scenes.simulator.plants import Plants
from point2vec.scenes.simulator.solid import Solid

SCANNER = rays.Scanner(
    0.05, leafiness=0.3, threshold=0.05, dead_zone=1.0, most_returns=4, tolerance=0.1
)


def cast(solids=(), clumps=(), lean=(0.0, 0.0), slope=0.0):
    pulses = np.random.default_rng(0).uniform(0, 40, (20_000, 2))
    terrain = slope * np.arange(100.0)[:, None] / 2 * np.ones(100)
    objects = np.reshape(solids, (-1, 14)) * 1.0, Plants(np.reshape(clumps, (-1, 6)) * 1.0, [])
    echoes = rays.cast(pulses, np.array(lean), terrain, *objects, SCANNER, np.random.default_rng(0))
    return echoes.T


def test_a_slanted_pulse_ends_on_the_hillside():
    x, _, z, codes, _, counts = cast(lean=(0.3, -0.1), slope=0.8)
    np.testing.assert_allclose(z[x > 0], 0.8 * x[x > 0], atol=0.02)
    assert (set(codes), set(counts), len(x)) == ({2}, {1}, 20_000)


def test_a_house_has_a_true_roof_one_visible_wall_and_a_shadow():
    house = Solid(20, 20, 0, 8, 5, -1, 6, 6, pitch=0.5, rise=99)
    x, y, z, codes, _, _ = cast([house], lean=(0.0, 0.3))
    on_roof, on_wall = (codes == 6) & (z > 6.1), (codes == 6) & (z < 5.9)
    np.testing.assert_allclose(z[on_roof], 8.5 - 0.5 * abs(y[on_roof] - 20), atol=0.03)
    assert np.median(y[on_wall]) == pytest.approx(25)
    assert not ((codes == 2) & (abs(x - 20) < 7.9) & (y > 13.4) & (y < 24.9)).any()


def test_foliage_gives_several_returns_in_order():
    crowns = [(20, 20, height, 6, 1, 2) for height in (5, 9, 13)]
    x, y, z, codes, numbers, counts = cast(clumps=crowns)
    assert set(counts[np.hypot(x - 20, y - 20) > 6]) == {1}
    assert counts.max() == 4
    assert (numbers == 1).sum() == (numbers == counts).sum()
    assert (np.diff(z)[numbers[1:] > 1] < -1).all()
    assert (numbers == counts)[codes == 2].all()


def test_a_scan_follows_from_its_seed():
    first, again, other = (simulate(seed, 30, 4).points for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first[:100], other[:100])


@pytest.mark.parametrize("density", [0.2, 60])
def test_the_density_is_the_one_asked_for(density):
    side = (10_000 / density) ** 0.5
    found = [len(simulate(seed, side, density, "farmland").points) for seed in range(5)]
    assert 7_000 < np.median(found) < 16_000


@pytest.mark.slow
def test_every_kind_of_land_and_every_code_occurs_and_buildings_stand_above_the_ground():
    scans = [simulate(seed, 90, 1, kind) for seed, kind in enumerate([*KINDS] * 6)]
    assert set(np.concatenate([scan.parts for scan in scans])) == set(CODES)
    heights = []
    for scan in scans:
        ground, roofs = (scan.points[scan.parts == code] for code in (2, 6))
        if len(ground):
            heights += [*roofs[:, 2] - ground[KDTree(ground[:, :2]).query(roofs[:, :2])[1], 2]]
    assert np.percentile(heights, 10) > 1.5


def test_water_is_level_and_a_camera_sees_nothing_below_the_crowns():
    lakes = simulate(1, 80, 2, "lakeland")
    assert lakes.points[lakes.parts == 9, 2].std() < 0.15 < lakes.points[lakes.parts == 2, 2].std()
    scanned, photographed = (simulate(0, 40, 4, "forest", is_photo) for is_photo in (False, True))

    def depth_of_crowns(scan):
        plants = scan.points[scan.parts == 5]
        _, nearest = KDTree(scan.points[:, :2]).query(plants[:, :2], 4)
        return np.ptp(scan.points[nearest, 2], axis=1).mean()

    assert depth_of_crowns(photographed) < depth_of_crowns(scanned) / 3
    assert (photographed.attributes["returns"] == 1).all()


def test_the_codes_are_among_those_that_it_lists():
    for seed in range(3):
        assert set(simulate(seed, 30, 2).parts) <= set(CODES)
