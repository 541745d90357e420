"""The full-size model on the device, against what the published implementation computes."""

import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import point2vec
from gpu_check.running import CHECKOUT
from point2vec.model import published
from point2vec.model.loading import read_model_file
from point2vec.nn.encoders import build_encoder
from point2vec.objectives.masking import Mask
from point2vec.objectives.point2vec import Point2Vec, Point2VecConfig

FOLDER, LAYOUT = CHECKOUT / "tests/reference", "point2vec_pretrain"
WEIGHTS = runpy.run_path(str(FOLDER / "checkpoints.py"))
EXPECTED = np.load(FOLDER / "expected.npz")
# The largest error of an output, and the largest relative error of a gradient's norm.
TOLERANCES = {torch.float32: (2e-4, 5e-3), torch.float16: (0.05, 0.1), torch.bfloat16: (0.25, 0.25)}
LOSS_SCALE = 1024  # keeps float16's gradients from vanishing


def error_of(found: Tensor | np.ndarray | None, name: str) -> float:
    values = torch.as_tensor(found).detach().float().cpu().numpy()
    return float(np.abs(values - EXPECTED[f"{LAYOUT}.{name}"]).max())


def step_errors(file: Path, device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    stored = read_model_file(file)
    encoder = build_encoder(stored.manifest.encoder)
    objective = Point2Vec(Point2VecConfig(), encoder)
    model = nn.ModuleDict({"encoder": encoder, "objective": objective})
    for name, module in model.items():
        stored.load_into(module, name)
    model.to(device)
    points, hidden = (torch.from_numpy(EXPECTED[key]).to(device) for key in ("points_1024", "mask"))
    mask = Mask(*(flags.nonzero()[:, 1].view(len(points), -1) for flags in (~hidden, hidden)))
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        loss, predictions, targets, _ = objective.forward_loss(encoder, encoder.group(points), mask)
    assert predictions is not None
    assert targets is not None
    (LOSS_SCALE * loss).backward()
    outputs = {"loss": loss, "predictions": predictions[0, :8], "targets": targets[0, :8]}

    norms = published._rename(WEIGHTS["LAYOUTS"][LAYOUT]["gradient_norms"], published.POINT2VEC, "")
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    found = np.array([float(torch.linalg.vector_norm(gradients[name])) for name in norms])
    expected = np.array(list(norms.values()))
    floor = 0.01 * np.median(expected)  # a bias before BatchNorm has no gradient but rounding
    relative = np.abs(found / LOSS_SCALE - expected) / np.maximum(expected, floor)
    return float(np.max([error_of(x, name) for name, x in outputs.items()])), float(relative.max())


def main(device: torch.device) -> None:
    file = Path("published.ckpt")
    torch.save(WEIGHTS["checkpoint"](WEIGHTS["LAYOUTS"][LAYOUT]), file)
    embedding = error_of(point2vec.load(file, device).embed(EXPECTED["points_1024"]), "embedding")
    if not embedding <= TOLERANCES[torch.float32][0]:
        sys.exit(f"the embeddings are off by {embedding:.1e}")
    dtypes = [torch.float32]  # a CPU without the half types takes minutes over them
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtypes += [torch.float16, torch.bfloat16] if has_bf16 else [torch.float16]
    errors = {dtype: step_errors(file, device, dtype) for dtype in dtypes}
    file.unlink()
    summary = "errors of outputs and gradients: " + "; ".join(
        f"{str(dtype).removeprefix('torch.')} {output:.0e}, {gradient:.0e}"
        for dtype, (output, gradient) in errors.items()
    )
    if not all(np.less_equal(errors[dtype], TOLERANCES[dtype]).all() for dtype in dtypes):
        sys.exit(f"too large {summary}")
    print(summary)


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
