"""Write a model without its training state: .safetensors for `point2vec.load`, or .onnx."""

from pathlib import Path

from point2vec.cli import MODEL, Parser
from point2vec.cli.files import IS_OWN, Outputs, require_suffix
from point2vec.model.model import load
from point2vec.model.onnx import export_onnx
from point2vec.utils.errors import require


def export_parser() -> Parser:
    parser = Parser("export", __doc__)
    parser.add_shared(*MODEL)
    parser.add_argument(
        "--raw",
        action="store_true",
        help="an ONNX graph that takes one cloud of any size, in its own frame",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .safetensors or .onnx")
    return parser


def run_export(arguments: list[str]) -> None:
    options = export_parser().parse_args(arguments)
    require_suffix(options.output, [".safetensors", ".onnx"])
    require(options.output.suffix.lower() == ".onnx" or not options.raw, "--raw is for ONNX.")
    Outputs([options.checkpoint]).claim(options.output, IS_OWN["export"])
    model = load(
        options.checkpoint,
        up_axis=options.up_axis,
        encoder=options.encoder,
        drop_strays=options.drop_strays,
    )
    if options.output.suffix.lower() == ".onnx":
        difference = export_onnx(model, options.output, options.raw)
        print(f"Wrote {options.output}; onnxruntime matches PyTorch to {difference:.1e}")
    else:
        model.save(options.output)
        print(f"Wrote {options.output}")
