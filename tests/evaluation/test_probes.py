import threading

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from point2vec.data.corpus import Splits
from point2vec.data.packing import CloudSet
from point2vec.data.preprocessing import Preprocessing
from point2vec.evaluation import classifiers, probes
from point2vec.utils.errors import UserError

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


@pytest.mark.parametrize("k", [2, 20, 400])
def test_neighbours_vote_with_the_weights_of_dino(k):
    train, test = overlapping(9)

    def weights(cosine_distances):
        return np.exp((1 - cosine_distances) / 0.07)

    weighted = KNeighborsClassifier(k, metric="cosine", weights=weights).fit(*train)
    uniform = KNeighborsClassifier(k, metric="cosine").fit(*train)
    expected = weighted.predict(test.embeddings)
    assert (expected != uniform.predict(test.embeddings)).any()
    assert (classifiers.weighted_knn(train, test.embeddings, k) == expected).all()
    assert probes.score("knn", train, test, k) == np.mean(expected == test.labels)


@pytest.mark.parametrize("classes", [2, 9])
def test_pairs_of_classes_are_fitted_side_by_side_to_the_same_predictions(monkeypatch, classes):
    train, test = overlapping(classes, count=2000)
    expected = PLAIN["svm"].fit(*train).predict(test.embeddings)
    fit_plane = classifiers._exact_plane
    threads = []
    two_at_work = threading.Barrier(min(2, classes - 1), timeout=60)

    def watched(*pair):
        if threading.get_ident() not in threads:
            threads.append(threading.get_ident())
            two_at_work.wait()
        return fit_plane(*pair)

    monkeypatch.setattr(classifiers, "_exact_plane", watched)
    monkeypatch.setattr(classifiers, "usable_cpus", lambda: 2)
    assert (classifiers.svm(train, test.embeddings) == expected).all()
    assert len(threads) == two_at_work.parties


def test_many_classes_change_no_prediction(monkeypatch):
    train, test = overlapping(9)
    expected = probes.PROBES["svm"](train, test.embeddings)
    monkeypatch.setattr(classifiers, "_MOST_PAIRED_CLASSES", 3)
    assert (probes.PROBES["svm"](train, test.embeddings) == expected).all()


@pytest.mark.parametrize("probe", ["svm", "svm_standardised"])
@pytest.mark.parametrize(("classes", "numbers"), [(9, 2**20), (2, 8500)], ids=["whole", "shards"])
def test_a_large_set_is_fitted_without_libsvm_to_nearly_the_same_predictions(
    monkeypatch, probe, classes, numbers
):
    train, test = overlapping(classes, count=2000)
    expected = PLAIN[probe].fit(*train).predict(test.embeddings)
    monkeypatch.setattr(classifiers, "MOST_EXACT_ROWS", 300)
    monkeypatch.setattr(classifiers, "_NUMBERS_AT_ONCE", numbers)
    monkeypatch.delattr(classifiers, "SVC")
    found, again = (probes.PROBES[probe](train, test.embeddings) for _ in range(2))
    assert np.mean(found == expected) > 0.98
    assert (found == again).all()


def test_a_class_with_fewer_rows_than_there_are_shards_is_still_learnt(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(500, 4))
    rows[0] += 30
    monkeypatch.setattr(classifiers, "MOST_EXACT_ROWS", 10)
    monkeypatch.setattr(classifiers, "_NUMBERS_AT_ONCE", 400)
    monkeypatch.setattr(classifiers, "SVM_C", 1.0)
    labels = np.arange(500) == 0
    assert (probes.PROBES["svm"](probes.Embedded(rows, labels), rows) == labels).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("probe", probes.PROBES)
@pytest.mark.parametrize("labels", [np.full(30, 7), np.arange(30)], ids=["one", "thirty"])
def test_a_single_class_or_a_single_cloud_of_each_will_do(probe, labels):
    clouds = probes.Embedded(100 * np.eye(30), labels)
    assert probes.score(probe, clouds, clouds) == 1


def test_a_diverged_encoder_gets_no_score():
    train, test = overlapping(2)
    train.embeddings[3, 0] = np.nan
    with pytest.raises(UserError, match="diverged"):
        probes.score("svm", train, test)


def test_too_many_classes_are_refused_before_any_cloud_is_read():
    labels = np.arange(probes.MOST_CLASSES + 1)
    clouds = CloudSet(pytest.fail, spans := np.zeros((len(labels), 2), int), labels, spans)
    with pytest.raises(UserError, match="has 2,001 classes"):
        probes.probe_splits(Splits("mine", Preprocessing(), clouds, test=clouds), "mine", "test")
