import pytest
import torch

from point2vec.plugins import take

VALUES = torch.arange(6.0).view(2, 3, 1)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_each_cloud_gives_its_own_rows(dtype):
    index = torch.tensor([[[2, 0]], [[1, 1]]], dtype=dtype)
    assert take(VALUES, index).tolist() == [[[[2], [0]]], [[[4], [4]]]]


@pytest.mark.parametrize("index", [[[4], [-1]], [[3], [0]], [[0], [-1]]])
def test_an_index_outside_its_cloud_is_an_error(index):
    with pytest.raises(RuntimeError, match="out of bounds"):
        take(VALUES, torch.tensor(index))


@pytest.mark.parametrize("index", [[[True], [False]], [[0]], [[0], [0], [0]]])
def test_flags_and_another_batch_size_are_errors(index):
    with pytest.raises(RuntimeError):
        take(VALUES, torch.tensor(index))
