import csv

import numpy as np
import pytest

from point2vec.evaluation import metrics
from point2vec.utils.files import write_csv


def test_accuracies_by_hand():
    truth = np.array([0, 0, 0, 2])
    ranked = np.array([[0, 1, 2], [0, 2, 1], [1, 3, 0], [0, 1, 3]])
    expected = {"acc": 2 / 4, "mean_class_acc": (2 / 3 + 0) / 2, "top3_acc": 3 / 4}
    assert metrics.accuracies(truth, ranked) == pytest.approx(expected)
    assert metrics.confusion_matrix(truth, ranked[:, 0], 3).tolist() == [
        [2, 1, 0],
        [0] * 3,
        [1, 0, 0],
    ]


def test_iou_by_hand():
    truth, predicted = np.array([4, 4, 5, 5]), np.array([4, 5, 5, 5])
    assert metrics.shape_iou(truth, predicted, [4, 5]) == pytest.approx((1 / 2 + 2 / 3) / 2)
    absent_counts_one = (1 / 2 + 2 / 3 + 1) / 3
    assert metrics.shape_iou(truth, predicted, [4, 5, 6]) == pytest.approx(absent_counts_one)
    assert metrics.shape_iou(truth, np.full(4, 6), [4, 5, 6]) == 0


def test_instance_and_category_means_by_hand():
    found = metrics.mean_ious(np.array([1.0, 0.8, 0.6, 0.2]), np.array([0, 0, 0, 3]))
    assert found == pytest.approx({"instance_miou": 0.65, "category_miou": 0.5})


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "t.csv", [("=1+1", 'a,"b"', -1)])
    with (tmp_path / "t.csv").open() as file:
        assert list(csv.reader(file)) == [["'=1+1", 'a,"b"', "-1"]]
