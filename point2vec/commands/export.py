"""Write a model without its training state: .safetensors for `point2vec.load`, or .onnx."""

import mmap
from pathlib import Path

from point2vec.checkpoints.manifest import MANIFEST_KEY
from point2vec.commands.arguments import Parser
from point2vec.commands.outputs import Outputs, require_suffix
from point2vec.inference.export import export_onnx
from point2vec.inference.model import load


def parser() -> Parser:
    parser = Parser("export", __doc__)
    parser.add_checkpoint()
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .safetensors or .onnx")
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    require_suffix(options.output, [".safetensors", ".onnx"])
    Outputs([options.checkpoint]).claim(options.output, is_export)
    model = load(options.checkpoint, encoder=options.encoder)
    if options.output.suffix.lower() == ".onnx":
        difference = export_onnx(model, options.output)
        print(f"Wrote {options.output}; onnxruntime matches PyTorch to {difference:.1e}")
    else:
        model.save(options.output)
        print(f"Wrote {options.output}")


def is_export(path: Path) -> bool:
    """Both formats keep the manifest's key as plain text, which other programs' models lack."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        is_checkpoint = contents[:4] == b"PK\x03\x04"  # which has a manifest too
        return not is_checkpoint and contents.find(MANIFEST_KEY.encode()) >= 0
