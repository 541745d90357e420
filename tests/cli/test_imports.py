import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import folders

FORMAT_1 = Path(__file__).parents[1] / "promises" / "format_1"
SCRIPT = """
import sys
import point2vec
from point2vec.cli import main

classifier, segmenter = sys.argv[1:]
point2vec.load(classifier).embed("a.xyz")
main(["embed", classifier, "a.xyz", "-o", "out.npz"])
main(["predict", classifier, "a.xyz", "-o", "out.csv"])
main(["predict", segmenter, "a.xyz", "-o", "out", "--category", "mug"])
main(["export", classifier, "-o", "out.safetensors"])
for path in (classifier, "a.xyz", "data"):
    main(["inspect", path])
print(*sys.modules)
"""
SLOW = "pytorch_lightning sklearn matplotlib torch._dynamo wandb h5py trimesh jsonargparse"


@pytest.mark.slow
def test_inference_imports_nothing_that_only_training_or_drawing_needs(workdir):
    folders.write_cloud(workdir / "a.xyz", folders.cloud(0, 0))
    folders.own_folder(workdir / "data", count=2)
    models = FORMAT_1 / "classify.ckpt", FORMAT_1 / "segment.safetensors"
    modules = subprocess.check_output([sys.executable, "-c", SCRIPT, *models], text=True).split()
    assert "point2vec.cli.inspect" in modules
    assert set(SLOW.split()) & set(modules) == set()


WITH_GARBAGE = """
import sys
from point2vec.cli import _never_collected

class Cycle:
    def __del__(self, write=sys.stdout.write):
        write("collected")

with _never_collected():
    sys.modules[sys.argv[1]] = sys
    cycle = Cycle()
    cycle.itself = cycle
    del cycle
"""


@pytest.mark.parametrize(("module", "printed"), [("triton", "collected"), ("torch", "")])
def test_imports_are_collected_at_the_exit_only_if_triton_would_report_them(module, printed):
    command = [sys.executable, "-c", WITH_GARBAGE, module]
    assert subprocess.check_output(command, text=True) == printed
