"""The cache keeps what was read, and never a failure to read."""

import errno
import os
from pathlib import Path
from unittest import mock

import pytest

from point2vec import Point2VecWarning
from point2vec.data.config import DataConfig
from tests.support import folders, scenes
from tests.support.folders import corpus_of


def objects(root):
    return DataConfig(
        str(folders.own_folder(root, "{split}/{name}/{index}.xyz")), skip_bad_files=True
    )


def tiles(root):
    for seed in range(2):
        scenes.write(root / f"{seed}.las", scenes.scene(seed, side=8))
    return DataConfig(str(root), voxel_size=0.5, skip_bad_files=True)


@pytest.mark.parametrize(
    ("write", "name", "count"), [(objects, "train/mug/1.xyz", 12), (tiles, "1.las", 2)]
)
def test_a_file_that_failed_once_is_read_in_the_next_run(tmp_path, capsys, write, name, count):
    config, really_open = write(tmp_path), Path.open

    def found():
        train = corpus_of(config).train
        return len(train.tiles if config.voxel_size else train)

    def open_on_a_bad_disk(path, *arguments, **options):
        if path == tmp_path / name:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return really_open(path, *arguments, **options)

    with (
        mock.patch.object(Path, "open", open_on_a_bad_disk),
        pytest.warns(Point2VecWarning, match=f"(?s)Left out.*{name}"),
    ):
        assert found() == count - 1
    assert found() == count
    capsys.readouterr()
    assert found() == count
    assert "Packing" not in capsys.readouterr().err
