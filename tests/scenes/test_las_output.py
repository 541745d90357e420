"""A classified LAS or LAZ file differs from its source in the classes alone."""

import struct

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList
from pyproj import CRS

from point2vec.formats import las
from point2vec.formats.las_writing import write_classified

COUNT = 300


def random_scan(point_format, version=None):
    """With every bit of every point set at random, and a record of each kind."""
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.add_extra_dim(laspy.ExtraBytesParams("from_labels", "3f8", "a vector"))
    header.add_crs(CRS("EPSG:2154"))
    header.vlrs.append(laspy.VLR("surveyor", 7, "a note", b"\x00\xffkept"))
    header.system_identifier, header.extra_vlr_bytes = "their scanner", b"\xdd\xcc"
    raw = np.random.default_rng(point_format).bytes(COUNT * header.point_format.size)
    scan = laspy.LasData(
        header, laspy.PackedPointRecord.from_buffer(bytearray(raw), header.point_format)
    )
    if "scanner_channel" in scan.point_format.dimension_names and point_format in (9, 10):
        scan.scanner_channel[:] = 0  # LASzip keeps the waveforms of one channel only
    if header.version.minor == 4:
        scan.evlrs = VLRList([laspy.VLR("surveyor", 8, "a long one", b"tail" * 20_000)])
    return scan


def records_of(scan):
    records = [*scan.vlrs, *(scan.evlrs or [])]
    return [(r.user_id, r.record_id, r.description, r.record_data_bytes()) for r in records]


def assert_same_but_classes(before, after, codes):
    assert np.array_equal(after.classification, codes)
    for name in set(before.point_format.dimension_names) - {"classification"}:
        assert np.array(after[name]).tobytes() == np.array(before[name]).tobytes(), name
    for name in ("scales", "offsets", "mins", "maxs", "number_of_points_by_return"):
        assert np.array_equal(getattr(after.header, name), getattr(before.header, name)), name


@pytest.mark.parametrize("point_format", range(11))
@pytest.mark.parametrize("names", ["a.las b.las", "a.laz b.laz", "a.las b.LAZ", "a.laz b.las"])
def test_every_point_format(tmp_path, monkeypatch, point_format, names):
    monkeypatch.setattr(las, "_BLOCK_BYTES", 5000)
    source, target = (tmp_path / name for name in names.split())
    random_scan(point_format).write(source)
    codes = (np.arange(COUNT) % (32 if point_format < 6 else 256)).astype(np.uint8)
    write_classified(source, target, codes, None)
    before, after = laspy.read(source), laspy.read(target)
    assert_same_but_classes(before, after, codes)
    assert records_of(after) == records_of(before)
    assert after.header.parse_crs().to_epsg() == 2154
    assert after.header.are_points_compressed == (target.suffix.lower() == ".laz")
    assert target.read_bytes()[:94] == source.read_bytes()[:94]


@pytest.mark.parametrize("point_format", [1, 6])
def test_its_own_classes_give_the_same_bytes(tmp_path, point_format):
    (scan := random_scan(point_format)).write(tmp_path / "a.las")
    write_classified(tmp_path / "a.las", tmp_path / "b.las", np.array(scan.classification), None)
    assert (tmp_path / "b.las").read_bytes() == (tmp_path / "a.las").read_bytes()


@pytest.mark.parametrize("described", [True, False])
@pytest.mark.parametrize("name", ["b.las", "b.laz"])
def test_confidence_is_a_further_field(tmp_path, name, described):
    random_scan(3).write(source := tmp_path / "a.las")
    if not described:
        source.write_bytes(source.read_bytes().replace(b"LASF_Spec", b"somebodys"))
    codes, shares = np.ones(COUNT, np.uint8), np.linspace(0, 1, COUNT, dtype=np.float32)
    write_classified(source, tmp_path / name, codes, shares)
    write_classified(tmp_path / name, tmp_path / "c.laz", codes, 1 - shares)
    again = laspy.read(tmp_path / "c.laz")
    if described:
        assert_same_but_classes(laspy.read(source), again, codes)
    assert np.array_equal([again.confidence, again.confidence_2], [shares, 1 - shares])


def test_waveforms_after_the_points_move_with_their_pointer(tmp_path):
    random_scan(4, "1.3").write(source := tmp_path / "a.las")
    contents = bytearray(source.read_bytes())
    struct.pack_into("<Q", contents, 227, len(contents))
    waves = struct.pack("<H16sHQ32s", 0, b"LASF_Spec", 65535, 5, b"") + b"waves"
    source.write_bytes(contents + waves)
    write_classified(source, tmp_path / "b.laz", np.ones(COUNT, np.uint8), np.ones(COUNT))
    start = laspy.read(tmp_path / "b.laz").header.start_of_waveform_data_packet_record
    assert (tmp_path / "b.laz").read_bytes()[start:] == waves


def test_the_index_of_copc_is_left_out(tmp_path):
    scan = random_scan(6)
    scan.vlrs.insert(0, laspy.VLR("xxxx", 1, "info", bytes(160)))
    scan.evlrs.insert(0, laspy.VLR("xxxx", 1000, "hierarchy", bytes(32)))
    scan.write(source := tmp_path / "a.copc.laz")
    source.write_bytes(source.read_bytes().replace(b"xxxx\0", b"copc\0"))
    write_classified(source, tmp_path / "b.laz", np.ones(COUNT, np.uint8), None)
    assert b"copc\0" not in (tmp_path / "b.laz").read_bytes()
    assert records_of(laspy.read(tmp_path / "b.laz"))[-1] == records_of(scan)[-1]


@pytest.mark.slow
def test_real_files(tmp_path, eval_data):
    sources = [*eval_data.glob("formats/laspy/*.la?"), *eval_data.glob("data/lidar_hd/*/siteB*")]
    assert any("copc" in source.name for source in sources)
    for source in sources:
        before = laspy.read(source)
        codes = (np.arange(len(before)) % 7).astype(np.uint8)
        write_classified(source, tmp_path / "b.laz", codes, None)
        assert_same_but_classes(before, plain := laspy.read(tmp_path / "b.laz"), codes)
        write_classified(source, tmp_path / "b.laz", codes, np.full(len(codes), 0.5))
        after = laspy.read(tmp_path / "b.laz")
        raw = after.points.array.view(np.uint8).reshape(len(codes), -1)
        assert raw[:, :-4].tobytes() == plain.points.array.tobytes()
        assert set(after[[*after.point_format.dimension_names][-1]]) == {0.5}
        assert not after.vlrs.get("CopcInfoVlr")


@pytest.mark.parametrize("point_format", [1, 6])
def test_points_that_the_header_does_not_count_are_counted_in_the_copy(tmp_path, point_format):
    random_scan(point_format).write(source := tmp_path / "a.las")
    raw = bytearray(source.read_bytes())
    struct.pack_into(*(("<I", raw, 107) if point_format < 6 else ("<Q", raw, 247)), 0)
    source.write_bytes(raw)
    write_classified(source, tmp_path / "b.laz", np.ones(COUNT, np.uint8), None)
    assert len(laspy.read(tmp_path / "b.laz")) == COUNT
