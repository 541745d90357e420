"""What earlier releases offered and stored must keep working."""

import csv
import hashlib
import inspect
import re
from importlib import import_module
from pathlib import Path

import laspy
import numpy as np
import onnxruntime
import pytest
import torch

import point2vec
from point2vec.cli import COMMANDS
from point2vec.cli.tasks import TASKS
from point2vec.model.loading import shipped_models
from point2vec.objectives import OBJECTIVES
from point2vec.train.config_classes import Classes
from point2vec.train.config_files import shipped_configs
from point2vec.train.config_layers import gather_layers
from point2vec.train.config_parser import parser_for
from tests.support import folders, scenes
from tests.support.runs import Run, cli, refused
from tests.support.scripts import loader, ragged, stock_trainer

HERE = Path(__file__).parent
OF_A_TASK = "from_config", "load_from_checkpoint", "to_model", "compute_losses", "collate"
OF_A_PLUGIN = {
    "Augmentation": "Config apply apply_with_normals",
    "Encoder": "Config width blocks group tokenize positions transform forward embed add_channels",
    "Objective": "Config views compares_clouds forward teachers",
}
NOT_BUILT_BY_USERS = re.compile(
    r"\.(Model|Pretrain|Classify|Regress|Segment\w*|\w+Error|\w+Warning|(Augment|Encoder|Objective)?Config)$"
)


@pytest.fixture(params=["format_1", "format_2"])
def stored(request):
    """The folder of files that were written when a format was defined."""
    return HERE / request.param


def fit_parser(*flags):
    return parser_for("fit", "", gather_layers("fit", [*flags, "--help"], Classes(TASKS)))


def parsers():
    for name, (module, _) in COMMANDS.items():
        if make := getattr(import_module(f"point2vec.cli.{module}"), f"{name}_parser", None):
            yield name, make()
    for name in OBJECTIVES.built_in:
        flags = ["--model.objective.name", name, "--model.pretrained_ckpt_path", "point2vec-small"]
        yield f"fit {name}", fit_parser(*flags)
    for name in TASKS.keys() - {"pretrain"}:
        yield f"fit {name}", fit_parser("--task", name)
    yield "fit any_pose", fit_parser("--model.encoder.name", "any_pose")


def offered():
    """One line for each command, config, Python name and flag. A config key is a flag of fit."""
    lines = [f"command {name}" for name in COMMANDS] + [f"config {n}" for n in shipped_configs()]
    for command, parser in parsers():
        for action in parser._actions:
            hint = str(getattr(action, "_typehint", ""))
            choices = re.findall(r"'([^']+)'", hint) if "Literal" in hint else action.choices or []
            for flag in action.option_strings or [action.dest]:
                is_group = any(
                    other.startswith(f"{flag}.") for other in parser._option_string_actions
                )
                if (
                    not is_group
                    and not flag.startswith(("--trainer.", "--print_shtab"))
                    and not flag.endswith((".help", "+", ":discard", ":keep"))
                ):
                    lines += [f"{command} {flag}", *(f"{command} {flag}={c}" for c in choices)]
    names = {f"point2vec.{name}": getattr(point2vec, name) for name in point2vec.__all__}
    names |= {f"ops.{name}": getattr(point2vec.ops, name) for name in point2vec.ops.__all__}
    names |= {f"Model.{k}": v for k, v in vars(point2vec.Model).items() if not k.startswith("_")}
    names |= {f"Task.{name}": getattr(point2vec.Pretrain, name) for name in OF_A_TASK}
    for module in (point2vec.callbacks, point2vec.plugins):
        short = module.__name__.removeprefix("point2vec.")
        names |= {f"{short}.{name}": getattr(module, name) for name in module.__all__}
    for base, members in OF_A_PLUGIN.items():
        names |= {
            f"{base}.{m}": getattr(getattr(point2vec.plugins, base), m) for m in members.split()
        }
    for name, value in names.items():
        lines.append(f"python {name}")
        is_built_by_users = inspect.isclass(value) and not NOT_BUILT_BY_USERS.search(name)
        if inspect.isfunction(value) or inspect.ismethod(value) or is_built_by_users:
            for place, parameter in enumerate(inspect.signature(value).parameters):
                lines.append(f"python {name} {place}:{parameter}")
    return set(lines)


def test_the_interface_is_the_promised_one():
    promised, found = set((HERE / "interface.txt").read_text().splitlines()), offered()
    assert sorted(promised - found) == [], "users' programs depend on these"
    assert sorted(found - promised) == [], (
        "add these to interface.txt if they are meant as promises"
    )


def test_every_option_has_help():
    for command, parser in parsers():
        # jsonargparse puts a marker in place of missing help.
        bare = [a.dest for a in parser._actions if not a.help or "EMPTY_HELP" in a.help]
        assert bare == [], command


@pytest.mark.parametrize(
    "name", ["pretrain.ckpt", "classify.ckpt", "classify.safetensors", "segment.safetensors"]
)
def test_a_stored_model_gives_its_outputs(stored, name):
    expected, model = np.load(stored / "expected.npz"), point2vec.load(stored / name)
    outputs = {
        "pretrain": model.embed,
        "classify": model.logits,
        "segment": lambda x: model.segment(x, "mug"),
    }
    np.testing.assert_allclose(
        outputs[model.task](expected["cloud"]), expected[model.task], atol=1e-5
    )


def test_a_stored_segmenter_gives_its_logits(stored):
    expected, model = (
        np.load(stored / "expected.npz"),
        point2vec.load(stored / "segment.safetensors"),
    )
    logits = model(torch.from_numpy(model.preprocess(expected["cloud"])), torch.tensor([6]))
    np.testing.assert_allclose(logits[0, :8].detach(), expected["part_logits"], atol=1e-5)


def test_a_stored_onnx_graph_gives_its_outputs(stored):
    expected = np.load(stored / "expected.npz")
    points = point2vec.load(stored / "classify.safetensors").preprocess(expected["cloud"])
    (logits,) = onnxruntime.InferenceSession(stored / "classify.onnx").run(None, {"points": points})
    np.testing.assert_allclose(logits, expected["classify"], atol=1e-4)


@pytest.mark.parametrize("task", ["pretrain", "classify"])
def test_a_stored_run_resumes_and_its_config_runs(workdir, stored, task):
    cli("fit", "--ckpt_path", stored / f"{task}.ckpt", "--trainer.max_epochs", 3)
    assert len(Run.only("runs").column("train_loss")) == 4
    then, now = torch.load(stored / f"{task}.ckpt"), Run.only("runs").checkpoint
    moments = [list(file["optimizer_states"][0]["state"].values()) for file in (then, now)]
    assert [state["step"] + 4 for state in moments[0]] == [state["step"] for state in moments[1]]
    cli("fit", "-c", stored / f"{task}.yaml", "--trainer.default_root_dir", "again")
    assert Run.only("again").checkpoint["global_step"] == 8


def test_a_stock_trainers_checkpoint_gives_its_outputs_and_resumes():
    path, expected = HERE / "format_2/stock_trainer.ckpt", np.load(HERE / "format_2/expected.npz")
    found = point2vec.load(path).embed(expected["cloud"])
    np.testing.assert_allclose(found, expected["stock_trainer"], atol=1e-5)
    task = point2vec.Pretrain.load_from_checkpoint(path)
    stock_trainer(max_epochs=3).fit(task, loader(ragged(8)), ckpt_path=path)
    assert task.teacher_updates == 6


@pytest.mark.parametrize("name", ["scenes.ckpt", "scenes.safetensors"])
def test_a_stored_model_of_scenes_gives_its_outputs(name):
    stored = HERE / "format_2"
    expected, model = np.load(stored / "scenes_and_probe.npz"), point2vec.load(stored / name)
    assert model.manifest.preprocessing.channel_names == ("intensity", "returns")
    assert np.mean(model.segment(stored / "scene.laz") == expected["codes"]) > 0.995  # near-ties
    features = model.embed_points(stored / "scene.laz")
    np.testing.assert_allclose(features[:16], expected["features"], atol=1e-4)


def test_a_stored_run_on_scenes_resumes_and_its_config_runs(workdir):
    scenes.write_tiles(Path("tiles"))
    cli("fit", "--ckpt_path", HERE / "format_2/scenes.ckpt", "--trainer.max_steps", 42)
    assert len(Run.only("runs").column("train_loss")) == 2
    flags = "--trainer.max_steps", 2, "--trainer.default_root_dir", "again"
    cli("fit", "-c", HERE / "format_2/scenes.yaml", *flags)
    assert Run.only("again").checkpoint["global_step"] == 2


def test_a_stored_probe_for_any_pose_and_its_raw_graph_give_their_outputs():
    stored = HERE / "format_2"
    expected = np.load(stored / "scenes_and_probe.npz")
    cloud, graph = expected["with_stray"], onnxruntime.InferenceSession(stored / "probe_raw.onnx")
    logits = point2vec.load(stored / "probe.safetensors").logits(cloud)
    np.testing.assert_allclose(logits, expected["probe"], atol=1e-3)
    np.testing.assert_allclose(graph.run(None, {"points": cloud})[0], expected["probe"], atol=1e-3)


def test_the_shipped_weights_never_change():
    found = {name: hashlib.sha256(path.read_bytes()) for name, path in shipped_models().items()}
    assert {name: digest.hexdigest()[:24] for name, digest in found.items()} == {
        "point2vec-base": "2b8e8c8a8160d7e99d1b6e3f",
        "point2vec-small": "59eafaaff48465b31ef8d74f",
        "point2vec-robust": "7532774c8a7348bfd68e6ee5",
        "point2vec-airborne": "89afe67c2b1247f2155f5e70",
        "point2vec-airborne-0.3": "c952af4f3ce53a20f3d47efe",
    }


@pytest.mark.parametrize(
    ("name", "drops"), [("classify.ckpt", True), ("classify.safetensors", False)]
)
def test_a_stored_model_still_knows_what_it_has_seen(workdir, name, drops):
    expected, path = np.load(HERE / "format_3/expected.npz"), HERE / "format_3" / name
    model = point2vec.load(path, up_axis="y")
    np.testing.assert_allclose(model.logits(expected["clouds"]), expected["logits"], atol=1e-5)
    np.testing.assert_array_equal(model.seen.embeddings, expected["embeddings"])
    assert model.manifest.preprocessing.drop_strays is drops
    for index, cloud in enumerate(expected["clouds"]):
        folders.write_cloud(Path("moved", model.class_names[index // 6], f"x{index}.npy"), cloud)
    cli("test", "--ckpt_path", path, "--data.data_dir", "moved")
    with (Run.only("runs").folder / "per_class.csv").open() as file:
        assert sum(int(row["clouds"]) for row in csv.DictReader(file)) == 3


def test_stored_models_of_unknowns_and_numbers_give_their_answers():
    stored = HERE / "format_4"
    expected = np.load(stored / "expected.npz")
    model, clouds = point2vec.load(stored / "classify.safetensors", up_axis="y"), expected["clouds"]
    np.testing.assert_allclose(model.logits(clouds), expected["logits"], atol=1e-5)
    assert model.predict(clouds) == expected["classes"].tolist()
    numbers = point2vec.load(stored / "regress.ckpt").predict(clouds)
    np.testing.assert_allclose(numbers, expected["numbers"], rtol=1e-4)


@pytest.mark.usefixtures("small_scans")
def test_a_stored_adaptation_gives_its_codes_and_resumes(workdir, capsys):
    path, scan = HERE / "format_4/adapted.ckpt", scenes.scene(3, 30, 2)
    expected = np.load(HERE / "format_4/expected.npz")["codes"]
    assert (point2vec.load(path).segment(scan) == expected).mean() > 0.995
    scenes.write(Path("tiles/a.laz"), scan)
    cli("fit", "--ckpt_path", path, "--trainer.max_steps", 3)
    assert "changed class" in capsys.readouterr().out


@pytest.mark.usefixtures("small_scans")
def test_a_stored_config_starts_from_the_airborne_model_of_its_time(workdir):
    scenes.write(Path("tiles/a.laz"), scenes.scene(3, 30, 2))
    flags = "--model.optimizer.lr", 0, "--model.optimizer.min_lr", 0, "--trainer.max_steps", 1
    cli("fit", "-c", HERE / "format_4/from_airborne.yaml", *flags)
    tuned = point2vec.load("runs").head.embed.state_dict()
    then = point2vec.load("point2vec-airborne-0.3").head.embed.state_dict()
    torch.testing.assert_close(tuned, then, rtol=0, atol=0)


def test_a_stored_probe_of_chosen_layers_gives_its_outputs():
    expected = np.load(HERE / "format_5/expected.npz")
    clouds = expected["clouds"]
    model = point2vec.load(HERE / "format_5/layers.safetensors", up_axis="y")
    assert model.manifest.layers == (0, 2, 3)
    np.testing.assert_allclose(model.embed(clouds), expected["embeddings"], atol=1e-5)
    np.testing.assert_allclose(model.logits(clouds), expected["logits"], atol=1e-3)
    assert model.predict(clouds) == expected["classes"].tolist()


def test_a_stored_model_knows_copies_poses_and_strangers(workdir, capsys):
    path = HERE / "format_5/numbers.safetensors"
    expected = np.load(HERE / "format_5/numbers.npz")
    model = point2vec.load(path)
    clouds = expected["clouds"]  # it was trained on the first four
    np.testing.assert_allclose(model.predict(clouds), expected["numbers"], rtol=1e-3)
    assert np.isnan(model.predict(1000 * clouds)).all()
    with pytest.raises(point2vec.UserError, match="with z up"):
        model.predict(clouds[..., [0, 2, 1]] * [1, -1, 1])
    rows = ["file,height"]
    for index, cloud in enumerate(clouds):
        folders.write_cloud(Path(f"moved/{index}.xyz"), cloud[::-1] + 7, fmt="%.3f")
        rows.append(f"{index}.xyz,{np.ptp(cloud[:, 1])}")
    Path("t.csv").write_text("\n".join(rows))
    cli("test", "--ckpt_path", path, "--data.data_dir", "moved", "--data.labels", "t.csv")
    assert "On 4 test clouds" in capsys.readouterr().out


def test_a_stored_model_of_scenes_knows_its_ground(workdir, capsys):
    stored = HERE / "format_5"
    scan = laspy.read(stored / "ground.laz")  # the training tile
    Path("cut").mkdir()
    scan[np.arange(0, len(scan), 2)].write("cut/thinned.laz")
    scan.x = scan.x + 100
    scan.write("cut/moved.laz")
    flags = "--ckpt_path", stored / "ground.safetensors", "--data.data_dir", "cut"
    assert "was trained on all 2" in refused(capsys, "test", *flags)


@pytest.mark.usefixtures("small_scans")
def test_a_stored_far_view_gives_its_codes_and_resumes(workdir):
    stored = HERE / "format_5"
    expected = np.load(stored / "far_view_and_any_pose.npz")["codes"]
    model = point2vec.load(stored / "far_view.ckpt")
    codes = model.segment(stored / "ground.laz", reclassify=True)
    assert (codes == expected).mean() > 0.995
    assert set(codes) == {2, 3, 4, 5}
    cli("fit", "--ckpt_path", stored / "far_view.ckpt", "--trainer.max_steps", 152)
    assert len(Run.only("runs").column("train_loss")) == 2


def test_a_stored_model_still_checks_its_ground():
    stored = HERE / "format_5"
    model = point2vec.load(stored / "bumps.safetensors")
    codes = model.segment(stored / "ground.laz", reclassify=True)
    assert (codes == np.load(stored / "bumps.npz")["codes"]).mean() > 0.98  # unchecked, it is 0.81


def test_a_stored_encoder_for_any_pose_gives_its_outputs_and_goes_on(workdir):
    stored = HERE / "format_5"
    expected = np.load(stored / "far_view_and_any_pose.npz")["embeddings"]
    clouds = np.load(stored / "expected.npz")["clouds"]
    embeddings = point2vec.load(stored / "any_pose.ckpt").embed(clouds)
    np.testing.assert_allclose(embeddings, expected, atol=1e-3)
    root = "--trainer.default_root_dir="
    cli("fit", "--ckpt_path", stored / "any_pose.ckpt", "--trainer.max_epochs", 3, root + "on")
    cli("fit", "-c", stored / "dino.yaml", root + "anew")
    assert [Run.only(name).checkpoint["global_step"] for name in ("on", "anew")] == [12, 8]


def test_a_stored_restoration_and_its_start_give_their_outputs_and_go_on(workdir):
    stored = HERE / "format_4"
    expected = np.load(stored / "early_and_restore.npz")
    clouds, start = expected["clouds"], stored / "early.safetensors"
    assert point2vec.load(start, up_axis="y").predict(clouds) == expected["classes"].tolist()
    embeddings = point2vec.load(stored / "restore.ckpt").embed(clouds)
    np.testing.assert_allclose(embeddings, expected["embeddings"], atol=1e-5)
    root = "--trainer.default_root_dir="
    cli("fit", "--ckpt_path", stored / "restore.ckpt", "--trainer.max_epochs", 3, root + "on")
    cli("fit", "-c", stored / "restore.yaml", "--model.pretrained_ckpt_path", start, root + "anew")
    assert [Run.only(name).checkpoint["global_step"] for name in ("on", "anew")] == [12, 8]
