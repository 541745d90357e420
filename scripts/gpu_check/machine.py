"""What the check runs on. This process never opens a GPU, so that the stages have them."""

import json
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec

_NEEDED = (
    *("torch", "pytorch_lightning", "jsonargparse", "matplotlib", "numba", "psutil", "rich"),
    *("safetensors", "scipy", "sklearn", "tabulate"),
)


@dataclass(frozen=True)
class Machine:
    hardware: str
    gpus: int = 0
    gigabytes: float = 0.0  # free on the first GPU
    has_bf16: bool = True

    @property
    def has_gpu(self) -> bool:
        return self.gpus > 0

    @property
    def device(self) -> str:
        return "cuda" if self.has_gpu else "cpu"

    @property
    def batch_size(self) -> int:
        """The recipe's 128 clouds a GPU, where several runs of that size fit side by side."""
        return (128 if self.gigabytes > 30 else 32) if self.has_gpu else 2


def examine(rehearse: bool) -> Machine:
    """Exits, with the reason, if the check cannot run here."""
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Install the dependencies in "
            "pyproject.toml, or set PYTHON to an interpreter that has them."
        )
    command = [sys.executable, "-m", "gpu_check.machine", "cpu" if rehearse else "cuda"]
    answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if answer.returncode:
        sys.exit(1)
    return Machine(**json.loads(answer.stdout.splitlines()[-1]))


def _describe(kind: str) -> Machine:
    import torch
    from measuring.figures import describe_hardware

    if kind == "cpu":
        return Machine(describe_hardware(torch.device("cpu")))
    if not torch.cuda.is_available():
        why = "finds no GPU" if torch.version.cuda else "is built without CUDA"
        sys.exit(
            f"This check needs a GPU, and torch {torch.__version__} {why}. --cpu rehearses it."
        )
    return Machine(
        describe_hardware(torch.device("cuda")),
        torch.cuda.device_count(),
        torch.cuda.mem_get_info()[0] / 1e9,
        torch.cuda.is_bf16_supported(including_emulation=False),
    )


if __name__ == "__main__":
    print(json.dumps(vars(_describe(sys.argv[1]))))
