import os

import laspy
import numpy as np
import pytest
import torch

from point2vec import Point2VecWarning, UserError
from point2vec.formats import ReadOptions, las, read_cloud, read_scan
from tests.formats.forms import POINT_FORMS, random_points, refusal, write_las

POINTS = random_points(40)
LABELS = np.arange(40) % 5 + 10


def scan_labels(path, label_column=None):
    pieces = read_scan(path, ReadOptions(label_column=label_column))
    return np.concatenate([piece.parts for piece in pieces]).tolist()


def save_codes(path, labels):
    np.savetxt(path, labels, fmt="%d")


def save_with_instances(path, labels):
    (labels + (7 << 16)).astype("<u4").tofile(path)


@pytest.mark.parametrize("form", ["plain.txt", "plain.npy", "ascii.ply", "plain.las"])
@pytest.mark.parametrize(
    ("place", "save"),
    [
        ("points/{}.labels", save_codes),
        ("points/{}.label", np.savetxt),
        ("points_label/{}.seg", save_codes),
        ("labels/{}.label", save_with_instances),
    ],
)
def test_a_label_file_serves_scenes_and_objects(tmp_path, monkeypatch, form, place, save):
    monkeypatch.setattr(las, "_BLOCK_BYTES", 300)
    path = tmp_path / "points" / form
    label_file = tmp_path / place.format(path.stem)
    path.parent.mkdir()
    label_file.parent.mkdir(exist_ok=True)
    POINT_FORMS[form](path, POINTS)
    save(label_file, LABELS)
    assert scan_labels(path) == LABELS.tolist()
    assert read_cloud(path, "labels").parts.tolist() == LABELS.tolist()
    save(label_file, LABELS[1:])
    with pytest.raises(UserError, match=f"{label_file.name}: has 39 labels for 40 points"):
        scan_labels(path)


def test_labels_follow_the_rows_that_are_dropped(tmp_path):
    points = POINTS.copy()
    points[3] = np.nan
    np.savetxt(tmp_path / "a.xyz", points)
    save_codes(tmp_path / "a.labels", LABELS)
    with pytest.warns(Point2VecWarning, match="dropped 1"):
        assert scan_labels(tmp_path / "a.xyz") == np.delete(LABELS, 3).tolist()


@pytest.mark.parametrize("name", ["a.las", "a.csv"])
def test_a_prediction_beside_the_true_labels_keeps_its_own(tmp_path, name):
    write_las(tmp_path / "a.las", POINTS)
    scan = laspy.read(tmp_path / "a.las")
    scan.classification[:] = 2
    scan.write(tmp_path / "a.las")
    table = np.c_[POINTS, np.full(40, 2)]
    np.savetxt(tmp_path / "a.csv", table, header="x y z Classification", comments="")
    save_codes(tmp_path / "a.labels", LABELS)
    with pytest.warns(Point2VecWarning, match=r"a\.labels: passed over.*--label_column labels"):
        assert scan_labels(tmp_path / name) == [2] * 40
    assert scan_labels(tmp_path / name, "labels") == LABELS.tolist()


def test_arrays_beside_coord_are_its_fields(tmp_path):
    path = tmp_path / "coord.npy"
    np.save(path, POINTS)
    np.save(tmp_path / "color.npy", np.full((40, 3), 255, np.uint8))
    np.save(tmp_path / "segment.npy", LABELS[:, None])
    np.save(tmp_path / "material.npy", LABELS + 1)
    assert (read_cloud(path).attributes["color"] == 1).all()
    assert scan_labels(path) == scan_labels(path, "segment") == LABELS.tolist()
    assert scan_labels(path, "material") == (LABELS + 1).tolist()
    np.save(tmp_path / "normal.npy", POINTS[1:])
    assert "normal.npy beside it: has the shape (39, 3)" in refusal(path)


@pytest.mark.parametrize("form", ["plain.npy", "plain.npz", "plain.h5", "tensor.pt"])
def test_an_arrays_column_is_picked_by_its_index(tmp_path, form):
    path = tmp_path / form
    POINT_FORMS[form](path, np.c_[POINTS, POINTS, LABELS])
    assert read_cloud(path, 6).parts.tolist() == scan_labels(path, -1) == LABELS.tolist()
    assert "has 7 columns" in refusal(path, label_column=7)
    assert "a coordinate in label column" in refusal(path, label_column=2)
    assert "not a whole number" in refusal(path, label_column=4)


def test_an_objects_field_is_picked_by_its_name(tmp_path):
    np.savez(tmp_path / "a.npz", points=POINTS, pid=LABELS)
    assert read_cloud(tmp_path / "a.npz", "pid").parts.tolist() == LABELS.tolist()
    assert "Its fields: pid" in refusal(tmp_path / "a.npz", label_column="part")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_torch_files_are_read_weights_only(tmp_path):
    path = tmp_path / "a.pth"
    allowed = set(torch.serialization.get_safe_globals())
    points = torch.from_numpy(POINTS).bfloat16().requires_grad_()
    torch.save({"pos": points, "segment": LABELS}, path)
    cloud = read_cloud(path, "segment")
    assert cloud.points.tolist() == points.tolist()
    assert cloud.parts.tolist() == LABELS.tolist()
    for extra in (MakesAFolder(tmp_path / "made"), np.array([None])):
        torch.save({"pos": points, "extra": extra}, path)
        assert "unrestricted unpickling" in refusal(path)
    assert not (tmp_path / "made").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("line", ["2\n", "-1 0.9731\n"])
def test_a_list_of_predicted_codes_is_refused_as_such(tmp_path, line):
    (tmp_path / "a.txt").write_text(line * 50)
    assert "as `predict` writes to .txt" in refusal(tmp_path / "a.txt")
