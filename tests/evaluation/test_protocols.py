"""Label fractions, the stricter control, and the details of a classifier's test."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support

import point2vec
from point2vec.data.batches import Batches
from point2vec.data.catalog import stratified_share
from point2vec.data.config import DataConfig
from point2vec.evaluation.descriptor import describe
from point2vec.evaluation.probes import untrained_encoders
from tests.support import folders
from tests.support.folders import corpus_of
from tests.support.runs import cli, fit


def test_a_share_is_stratified_nested_and_seeded():
    labels = np.repeat([0, 1, 2], [200, 50, 3])
    small, large = (stratified_share(labels, share, 0) for share in (0.01, 0.1))
    assert np.bincount(labels[small]).tolist() == [2, 1, 1]
    assert np.bincount(labels[large]).tolist() == [20, 5, 1]
    assert set(small) < set(large) != set(stratified_share(labels, 0.1, 1))


def test_fit_trains_on_the_share_alone(tmp_path, capsys):
    run = fit(tmp_path, "finetune", "--data.data_dir", "generated:8", "--data.label_fraction", 0.25)
    assert json.loads(run.checkpoint["point2vec_run"])["training_clouds"] == 12 * 2


def test_a_probe_reports_three_shares_beside_the_controls(workdir, pretrained):
    cli("probe", pretrained, "generated:3", "--label_fractions", "--json", "r.json")
    results = json.loads(Path("r.json").read_text())
    assert [share["clouds"] for share in results["label_fractions"].values()] == [12, 12, 36]
    for name in ("trained", "untrained", "stricter_control", "descriptor"):
        assert results["label_fractions"]["1"][name] == results[name]["svm_standardised"]


def test_the_stricter_control_differs_in_its_statistics_alone(pretrained):
    manifest, cpu = point2vec.load(pretrained).manifest, torch.device("cpu")
    how, train = manifest.preprocessing, corpus_of(DataConfig("generated:3")).train
    plain, stricter = untrained_encoders(manifest.encoder, how, train, 0, cpu).values()
    assert all(map(torch.equal, plain.parameters(), stricter.parameters()))
    assert not stricter.training
    patches = plain.group(how.sample(Batches(train, how.num_points)[list(range(36))].points)[0])
    variance = plain.pointnet.linear1(patches.offsets).flatten(0, 2).var(0)
    torch.testing.assert_close(stricter.pointnet.norm1.running_var, variance, rtol=0.05, atol=0)


@pytest.mark.slow
def test_the_descriptor_tells_shapes_apart_whatever_the_model(workdir, pretrained, classifier):
    scores = []
    for model in (pretrained, classifier):
        cli("probe", model, "generated:10", "--json", "r.json", "--seed", len(scores))
        scores.append(json.loads(Path("r.json").read_text())["descriptor"]["svm_standardised"])
    assert min(scores) > 0.5  # where chance is 1 in 12


@pytest.mark.parametrize("spread", [[1, 1, 0], [1, 0, 0]])
def test_the_descriptor_of_a_flat_cloud_is_finite(spread):
    assert describe(torch.randn(2, 20, 3) * torch.tensor(spread)).isfinite().all()


def test_each_class_has_its_scores_and_each_mistake_its_file(workdir):
    data = folders.own_folder(Path("data"), count=15)
    run = fit("runs", "finetune", "--data.data_dir", data, "--trainer.max_steps", 1)
    model, test = point2vec.load(run.last), corpus_of(DataConfig(str(data))).test
    files = [test.source(index)[0] for index in range(len(test))]
    truth = [Path(file).parent.name for file in files]
    found = [model.class_names[index] for index in model.logits(files).argmax(1)]

    def table(name):
        with (run.folder / name).open() as file:
            return list(csv.DictReader(file))

    mistakes = [row for row in zip(files, truth, found, strict=True) if row[1] != row[2]]
    assert (
        [(r["file"], r["class"], r["predicted"]) for r in table("misclassified.csv")]
        == mistakes
        != []
    )
    expected = precision_recall_fscore_support(truth, found, zero_division=np.nan)
    for name, values in zip(("precision", "recall", "f1"), expected, strict=False):
        assert [float(r[name]) for r in table("per_class.csv")] == pytest.approx(
            values, nan_ok=True
        )
