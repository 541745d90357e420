"""--layers, --teacher and --knn, and encoders that merge their patches."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import point2vec
from point2vec.evaluation import classifiers, probes
from point2vec.nn.encoder import TransformerEncoder, TransformerEncoderConfig
from point2vec.nn.features import layers_to_probe
from tests.support import folders
from tests.support.runs import Run, cli, fit, refused, tiny
from tests.support.scripts import tiny_task

M2AE = "examples.point_m2ae.PointM2ae"
SCENES = Path(__file__).parents[1] / "promises/format_2/scenes.safetensors"
WIDTH = 16  # of the tiny encoder, which has three blocks


@pytest.fixture(autouse=True)
def files(workdir):
    for label, name in enumerate(folders.CLASSES):
        for index in range(8):
            split = "train" if index < 6 else "test"
            cloud = folders.cloud(label, index)
            folders.write_cloud(Path("data", name, split, f"{index}.npy"), cloud)
    return sorted(Path("data").rglob("*.npy"))


@pytest.fixture
def fitted_sets(monkeypatch):
    """The name, the training embeddings and the k of each probe that is scored."""
    calls = []
    score = probes.score

    def recording(probe, train, test, k):
        calls.append((probe, train, k))
        return score(probe, train, test, k)

    monkeypatch.setattr(probes, "score", recording)
    return calls


def probe(*arguments):
    cli("probe", *arguments, "--json", "scores.json")
    return json.loads(Path("scores.json").read_text())


def test_embed_takes_the_teachers_layers(pretrained, files):
    teacher = point2vec.load(pretrained, teacher=True)
    expected = {
        "cloud": teacher.embed(files[0], layers=[0, 2]),
        "patch": teacher.embed_patches(files[0], layers=[0, 2])[0][None],
        "point": teacher.embed_points(files[0], layers=[0, 2]),
    }
    for per, features in expected.items():
        cli("embed", pretrained, files[0], "--teacher", "--layers=0,2", "--per", per, "-o", "a.npy")
        assert_array_equal(np.load("a.npy"), features)
    assert (point2vec.load(pretrained).embed(files[0], layers=[0, 2]) != expected["cloud"]).any()


def test_pretraining_can_choose_the_layers_and_later_runs_keep_them(files, capsys):
    one_step = "--trainer.max_steps", 1
    first = fit("first", "pretrain", "--model.layers", "2,3", *one_step)
    start = "--model.pretrained_ckpt_path", first.last
    second = fit("second", "pretrain", "--model.objective.name", "restore", *start, *one_step)
    assert second.weights["objective.statistics.running_var"].shape == (2 * 2 * WIDTH,)
    cli("fit", "--ckpt_path", second.last, "--trainer.max_steps", 2)
    model = point2vec.load(Run.resumed("second").last)
    assert_array_equal(model.embed(files), model.embed(files, layers=[2, 3]))
    assert "no layer 7" in refused(capsys, *tiny("third", "pretrain", "--model.layers", 7))


def test_an_export_keeps_its_layers_and_weights(pretrained, files, capsys):
    cli("export", pretrained, "--teacher", "--layers", "all", "-o", "a.safetensors")
    teacher = point2vec.load(pretrained, teacher=True)
    exported = point2vec.load("a.safetensors")
    assert_array_equal(exported.embed(files), teacher.embed(files, layers="all"))
    assert_array_equal(exported.embed(files, layers="last"), teacher.embed(files))
    cli("embed", "a.safetensors", files[0], "-o", "a.npy")
    assert np.load("a.npy").shape == (1, 4 * 2 * WIDTH)
    cli("inspect", "a.safetensors")
    assert "layers all" in " ".join(capsys.readouterr().out.split())
    for flags in (["--teacher"], ["--layers", "all"]):  # each would be another model
        assert "--overwrite" in refused(capsys, "export", pretrained, *flags, "-o", "a.safetensors")


@pytest.mark.slow
def test_an_onnx_graph_has_the_chosen_layers(pretrained, files):
    cli("export", pretrained, "--layers", "0,2", "-o", "a.onnx")
    model = point2vec.load(pretrained)
    graph = onnxruntime.InferenceSession("a.onnx")
    (embeddings,) = graph.run(None, {"points": model.preprocess(files[:3])})
    assert_allclose(embeddings, model.embed(files[:3], layers="0,2"), atol=1e-4)


def test_a_probe_and_its_controls_use_the_layers_and_the_k(pretrained, files, fitted_sets, capsys):
    results = probe(pretrained, "data", "--layers", "all", "--teacher", "--knn", 5)
    assert "\n5-NN" in capsys.readouterr().out
    neighbours = [(train, k) for name, train, k in fitted_sets if name == "knn"]
    shapes = [(train.embeddings.shape, k) for train, k in neighbours]
    assert shapes[:3] == [((18, 8 * WIDTH), 5)] * 3

    teacher = point2vec.load(pretrained, teacher=True)
    train, _ = neighbours[0]
    train_files = [path for path in files if path.parent.name == "train"]
    test_files = [path for path in files if path.parent.name == "test"]
    assert_allclose(train.embeddings, teacher.embed(train_files, layers="all"), atol=1e-6)
    predicted = classifiers.weighted_knn(train, teacher.embed(test_files, layers="all"), 5)
    assert results["trained"]["knn"] == np.mean(predicted == [0, 0, 1, 1, 2, 2])
    assert (results["layers"], results["weights"], results["knn"]) == ("all", "teacher", 5)


def test_a_probe_takes_all_layers_but_the_papers_svm_takes_the_last(pretrained, files, fitted_sets):
    probe(pretrained, "data", "-o", "probed.safetensors")
    model = point2vec.load(pretrained)
    train_files = [path for path in files if path.parent.name == "train"]
    (_, papers, _), (_, standardised, _) = fitted_sets[:2]
    assert_allclose(papers.embeddings, model.embed(train_files), atol=1e-6)
    assert_allclose(standardised.embeddings, model.embed(train_files, layers="all"), atol=1e-6)
    assert point2vec.load("probed.safetensors").manifest.layers == (0, 1, 2, 3)


def test_a_probe_takes_evenly_spread_layers_of_a_large_encoder():
    with torch.device("meta"):
        encoder = TransformerEncoder(TransformerEncoderConfig())
    assert layers_to_probe(encoder) == (0, 3, 6, 9, 12)


def test_the_results_say_what_was_scored(pretrained, workdir):
    results = probe(pretrained.parents[1], "data")
    assert results["checkpoint"] == str(pretrained)
    assert Path(results["data_dir"]).samefile(workdir / "data")
    assert (results["layers"], results["weights"], results["knn"]) == ("all", "student", 1)
    other = probe(pretrained, "generated:3", "--layers", "2,0")
    assert (other["data_dir"], other["layers"]) == ("generated:3", "2,0")
    assert other["data"] != results["data"]


def test_corruptions_are_scored_on_the_chosen_layers(pretrained):
    results = probe(pretrained, "data", "--layers", "0,1", "--corruptions")
    for name in ("trained", "untrained", "stricter_control"):
        assert results["corruptions"][name]["clean"] == results[name]["svm_standardised"]


@pytest.mark.parametrize("layers", ["all", "1"])
@pytest.mark.parametrize("source", ["pretrained", "classifier"])
def test_a_probes_classifier_reads_the_chosen_layers(request, files, source, layers):
    checkpoint = request.getfixturevalue(source)
    cli("probe", checkpoint, "data", "--layers", layers, "-o", "probed.safetensors")
    probed = point2vec.load("probed.safetensors", up_axis="y")
    (linear,) = probed.head.layers
    embeddings = point2vec.load(checkpoint).embed(files, layers=layers)
    expected = embeddings @ linear.weight.detach().numpy().T + linear.bias.detach().numpy()
    assert_allclose(probed.logits(files), expected, atol=1e-3)

    cli("probe", checkpoint, "data", "--layers", "last", "-o", "plain.safetensors")
    plain = point2vec.load("plain.safetensors", up_axis="y")
    assert_allclose(probed.seen.embeddings, plain.seen.embeddings, atol=1e-2)  # in float16
    assert_array_equal(probed.answers(files)[:, -1], plain.answers(files)[:, -1])  # the unknowns


def test_a_probes_model_of_a_number_reads_the_chosen_layers(pretrained, files):
    heights = [np.ptp(np.load(path)[:, 1]) for path in files]
    rows = [f"{path.relative_to('data')},{h}" for path, h in zip(files, heights, strict=True)]
    Path("heights.csv").write_text("\n".join(["file,height", *rows]))
    flags = "--labels", "heights.csv", "--target", "height", "--layers", "0,1"
    results = probe(pretrained, "data", *flags, "-o", "probed.safetensors")
    probed = point2vec.load("probed.safetensors")
    assert probed.head.layers[0].in_features == 4 * WIDTH + 3
    errors = np.abs(probed.predict(files) - heights)
    is_scored = [path.parent.name == "test" for path in files]
    assert errors[is_scored].mean() == pytest.approx(results["trained"]["mean_error"], abs=1e-5)


def test_the_command_test_scores_such_a_head_on_its_layers(pretrained):
    results = probe(pretrained, "data", "--layers", "0,1", "-o", "probed.safetensors")
    cli("test", "--ckpt_path", "probed.safetensors", "--data.data_dir", "data")
    assert Run.only("runs").results["test_acc"] == results["trained"]["svm_standardised"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("probe {pretrained} data --knn 19", "--knn 19 is more than the 18 clouds"),
        ("probe {pretrained} data --knn 13 --folds 2", "--knn 13 is more than the 12 clouds"),
        ("probe {pretrained} data --knn 3 --target x", "--knn does not go with --target"),
        ("probe {pretrained} data --layers 7", "no layer 7"),
        ("probe {classifier} data --teacher", "has no teacher"),
        ("export {classifier} --layers all -o a.onnx", "has a head"),
        ("embed {scenes} data --per point --layers all -o a.npz", "is for models of objects"),
    ],
)
def test_what_cannot_be_done_is_refused(capsys, pretrained, classifier, command, cause):
    paths = {"pretrained": pretrained, "classifier": classifier, "scenes": SCENES}
    assert cause in refused(capsys, *(word.format(**paths) for word in command.split()))


def test_every_command_takes_an_encoder_that_merges_its_patches(files):
    model = tiny_task("Pretrain", encoder=M2AE).to_model()
    model.save("merging.safetensors")
    named = "merging.safetensors", "--encoder", M2AE
    cloud = np.load(files[0])
    features, rows = model.embed_patches(cloud)

    cli("embed", *named, files[0], "--per", "patch", "-o", "a.npz")
    with np.load("a.npz") as arrays:
        assert arrays["embeddings"].shape == (1, 2, 16)
        assert_array_equal(arrays["embeddings"][0], features)
        assert_array_equal(arrays["centres"][0], cloud[rows])
    cli("embed", *named, files[0], "--per", "point", "--layers", "all", "-o", "a.npy")
    assert np.load("a.npy").shape == (len(cloud), 4 + 4 + 8 + 16)
    cli("visualize", *named, files[0], "-o", "a.ply")
    assert f"element vertex {len(cloud)}".encode() in Path("a.ply").read_bytes()
    cli("probe", *named, "data", "--layers", "all", "-o", "probed.safetensors")
    probed = point2vec.load("probed.safetensors", encoder=M2AE, up_axis="y")
    assert probed.head.layers[0].in_features == 2 * (4 + 4 + 8 + 16)
    assert probed.logits(cloud).shape == (1, 3)
