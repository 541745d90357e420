"""Write a model without its training state: .safetensors for `point2vec.load`, or .onnx."""

from pathlib import Path

from point2vec.cli import MODEL, Parser
from point2vec.cli.files import Outputs, load_model, require_suffix
from point2vec.model.onnx import export_onnx
from point2vec.utils.errors import require


def export_parser() -> Parser:
    parser = Parser("export", __doc__)
    parser.add_shared(*MODEL, "--overwrite")
    parser.add_argument(
        "--raw",
        action="store_true",
        help="an ONNX graph that takes one cloud of any size, in its own frame",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .safetensors or .onnx")
    parser.set_defaults(device="cpu")
    return parser


def run_export(arguments: list[str]) -> None:
    options = export_parser().parse_args(arguments)
    output = options.output
    require_suffix(output, [".safetensors", ".onnx"])
    is_onnx = output.suffix.lower() == ".onnx"
    require(is_onnx or not options.raw, "--raw is for ONNX.")
    outputs = Outputs([options.checkpoint], "export", options.overwrite)
    outputs.claim_model(output, options.checkpoint)
    model = load_model(options)
    if is_onnx:
        difference = export_onnx(model, output, options.raw)
        print(f"Wrote {output}; onnxruntime matches PyTorch to {difference:.1e}")
    else:
        model.save(output)
        print(f"Wrote {output}")
