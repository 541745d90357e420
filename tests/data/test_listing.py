from argparse import Namespace
from pathlib import Path

import pytest

from point2vec import Point2VecWarning
from point2vec.cli.files import CloudFiles
from point2vec.data.config import DataConfig
from point2vec.data.listing import cloud_files
from tests.support import folders
from tests.support.folders import corpus_of


def test_folders_that_link_to_each_other_keep_their_own_files(tmp_path):
    expected = cloud_files(folders.own_folder(tmp_path))
    for name in folders.CLASSES:
        for other in folders.CLASSES:
            (tmp_path / name / f"0_{other}").symlink_to(tmp_path / other)
    (tmp_path / "airplane" / "alias.xyz").symlink_to(tmp_path / "mug" / "0.xyz")
    (tmp_path / "mug" / "up").symlink_to(tmp_path.parent)
    with pytest.warns(Point2VecWarning, match="count once"):
        assert cloud_files(tmp_path) == expected
    class_folders = [tmp_path / name for name in folders.CLASSES]
    with pytest.warns(Point2VecWarning, match="count once"):
        assert CloudFiles.find(class_folders, Namespace(columns=None)).paths == expected


@pytest.mark.filterwarnings("error")
def test_links_to_data_elsewhere_are_followed(tmp_path):
    folders.own_folder(tmp_path / "store")
    (tmp_path / "data" / "cups").mkdir(parents=True)
    (tmp_path / "data" / "seats").symlink_to(tmp_path / "store" / "chair")
    for index in range(5):
        (tmp_path / f"data/cups/{index}.xyz").symlink_to(tmp_path / f"store/mug/{index}.xyz")
    corpus = corpus_of(DataConfig(str(tmp_path / "data")))
    assert (corpus.class_names, len(corpus.train)) == (("cups", "seats"), 8)


def test_what_is_no_cloud_is_passed_over(workdir):
    names = "b.xyz a/z.PLY a.xyz README.txt Labels.csv ~$mine.csv ._b.xyz __MACOSX/b.xyz b.jpg"
    for path in map(Path, names.split()):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert cloud_files(Path()) == [Path("a/z.PLY"), Path("a.xyz"), Path("b.xyz")]


def test_a_note_is_told_from_a_cloud_by_its_contents(tmp_path):
    rows = {"license_plate_0.txt": " ", "notes.txt": ";", "README_sign.txt": ","}
    for name, delimiter in rows.items():
        folders.write_cloud(tmp_path / name, folders.cloud(0, 0), delimiter=delimiter)
    (tmp_path / "LICENSE.txt").write_text("Version 2.0, January 2004\n\n1. Definitions.\n")
    (tmp_path / "readme.txt").write_text("Rows are like this one:\n1 2 3\n")
    assert {path.name for path in cloud_files(tmp_path)} == rows.keys()
