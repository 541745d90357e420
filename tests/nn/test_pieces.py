import pytest
import torch

from point2vec.nn.segmenter import in_pieces


@pytest.mark.parametrize("count", [1, 511, 512, 16_385])
def test_any_number_of_rows_gives_the_same_values_from_few_shapes(count):
    left, right, lengths = torch.randn(count, 3), torch.randn(count, 1), []

    def product(a, b):
        lengths.append(len(a))
        return a * b

    assert in_pieces(product, left, right).equal(left * right)
    assert set(lengths) <= {512, 16_384}
