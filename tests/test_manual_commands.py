"""The commands that the manual shows run as they stand, but for their length and placeholders."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import folders, scenes
from tests.support.runs import REPOSITORY, cli

pytestmark = pytest.mark.slow

# Bash runs a page's script, and hands each command of ours to this process, which has its imports.
PRELUDE = f"""
set -euo pipefail
point2vec() {{ echo "point2vec ${{*@Q}}"; read -r; }}
python() {{ if [ "$1" = -m ]; then "${{@:2}}"; else {sys.executable} {REPOSITORY}/"$@"; fi; }}
"""
TESTED_ELSEWHERE = (
    "source ",
    "point2vec download",
    "pip ",
    "git ",
    "cd ",
    "scripts/",
    "torchrun",
    "sbatch",
    "python scripts/rob",
)
SHORT = ["--trainer.max_steps", 2, "--trainer.limit_val_batches", 1, "--data.global_batch_size", 4]


def script_of(page):
    text = (REPOSITORY / page).read_text().replace("\\\n", "")
    lines = "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL)).splitlines()
    lines += re.findall(r"^\$ (.*)", text, re.MULTILINE)
    return "\n".join(line for line in lines if not line.startswith(TESTED_ELSEWHERE))


def run_page(page, **placeholders):
    script = script_of(page)
    for name, value in placeholders.items():
        script = re.sub(rf"\b{name}\b(\.\.\.)?", str(value), script)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(["bash", "-c", PRELUDE + script], **pipes) as bash:
        for line in bash.stdout:
            if line.startswith("point2vec "):
                run_shortened(*shlex.split(line)[1:])
                bash.stdin.write("\n")
    assert bash.returncode == 0


def run_shortened(command, *flags):
    if command != "fit":
        cli(command, *flags)
    elif "--trainer.devices" in flags:  # the paper's recipe: its settings are checked, and no more
        with pytest.raises(SystemExit, match="0"):
            cli(command, *flags, "--print_config")
    else:
        cli(command, *flags, *SHORT)


def write_objects(root, classes=folders.CLASSES, names=range(5)):
    for label, name in enumerate(classes):
        for seed in names:
            points = folders.cloud(label, seed, 200)
            halves = [[*point, point[1] > 0] for point in points]
            folders.write_cloud(Path(root, name, f"{seed}.xyz"), halves, fmt="%.4f %.4f %.4f %d")
    return root


@pytest.fixture
def objects(workdir):
    return write_objects("objects")


def test_the_readme(objects):
    shutil.copy("objects/chair/0.xyz", "chair.xyz")
    Path("configs").symlink_to(REPOSITORY / "configs")
    for seed, path in enumerate(["tiles/train/a.laz", "tiles/val/b.laz", "tile.laz"]):
        scenes.write(Path(path), scenes.scene(seed))
    run_page("README.md")
    assert Path("classified.laz").exists()


def test_the_scenes_walk_through(workdir):
    run_page("docs/scenes.md", **{r"py tiles": "py tiles --side 30"})
    assert Path("classified.laz").exists()
    assert Path("classes.png").stat().st_size > 10_000


def test_your_own_files(objects):
    write_objects("urban_lidar", ["car", "tree"], range(100, 600, 100))
    shutil.copytree("objects/mug", "mugs")
    shutil.copy("mugs/0.xyz", "mug.xyz")
    run_page("docs/your-own-files.md")
    assert Path("model.onnx").exists()
    assert Path("labels/mug.xyz.labels.txt").exists()


def test_evaluating(workdir):
    run_page("docs/evaluating.md")
    assert Path("table.tex").read_text().count(r"\pm") >= 2


def test_commands(objects, classifier, segmenter):
    shutil.copy("objects/chair/0.xyz", "query.xyz")
    shutil.copy(scenes.write(Path("tiles/a.laz"), scenes.scene()), "tile.laz")
    models = {"CKPT": classifier, "CLASSIFIER": classifier, "SEGMENTER": segmenter}
    run_page("docs/commands.md", **models, FOLDER=objects, PATH="objects/chair", TILES="tiles")
    assert Path("nearest.png").exists()


def test_data(objects):
    shutil.copytree(objects, "scans")
    rows = [f"{path.relative_to(objects)},{path.parent.name}" for path in Path(objects).glob("*/*")]
    Path("labels.csv").write_text("\n".join(rows))
    run_page("docs/data.md", FOLDER=objects)
    assert len(list(Path("runs").iterdir())) == 3
