import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from point2vec.errors import UserError
from point2vec.evaluation import probes, svm

PLAIN = {
    "svm": SVC(kernel="linear", C=0.012),
    "svm_standardised": make_pipeline(StandardScaler(), SVC(kernel="linear", C=0.012)),
    "knn": KNeighborsClassifier(1, metric="cosine"),
}


def overlapping(classes, count=400):
    """Uneven, shuffled classes with gaps in their labels, so close that votes often tie."""
    random = np.random.default_rng(classes)
    centres = random.normal(size=(classes, 12))
    labels = (random.random(2 * count) ** 2 * classes).astype(int)
    rows = (3 + centres[labels] + 1.5 * random.normal(size=(2 * count, 12))).astype(np.float32)
    return (
        probes.Embedded(rows[:count], 2 * labels[:count]),
        probes.Embedded(rows[count:], 2 * labels[count:]),
    )


@pytest.mark.parametrize("classes", [2, 9])
@pytest.mark.parametrize("probe", probes.PROBES)
def test_a_probe_predicts_what_scikit_learn_does(probe, classes):
    train, test = overlapping(classes)
    expected = PLAIN[probe].fit(*train).predict(test.embeddings)
    assert len(set(expected)) > 1
    assert (probes.PROBES[probe](train, test.embeddings) == expected).all()
    assert probes.score(probe, train, test) == np.mean(expected == test.labels)


@pytest.mark.parametrize(("limit", "value"), [("_LARGEST_GRAM_CLASS", 40), ("_MOST_CLASSES", 3)])
def test_large_or_many_classes_change_no_prediction(monkeypatch, limit, value):
    train, test = overlapping(9)
    expected = svm.predict(*train, test.embeddings, 0.1)
    monkeypatch.setattr(svm, limit, value)
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    assert (svm.predict(*train, test.embeddings, 0.1) == expected).all()


def test_a_diverged_encoder_gets_no_score():
    train, test = overlapping(2)
    train.embeddings[3, 0] = np.nan
    with pytest.raises(UserError, match="diverged"):
        probes.score("svm", train, test)
