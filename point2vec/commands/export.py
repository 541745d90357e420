"""Write a model without its training state: .safetensors for `point2vec.load`, or .onnx."""

from pathlib import Path

from point2vec.commands.arguments import Parser, check_output
from point2vec.inference.export import export_onnx, export_safetensors
from point2vec.inference.model import load


def parser() -> Parser:
    parser = Parser("export", __doc__)
    parser.add_checkpoint()
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .safetensors or .onnx")
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    check_output(options.output, [".safetensors", ".onnx"], [options.checkpoint])
    model = load(options.checkpoint)
    if options.output.suffix.lower() == ".onnx":
        difference = export_onnx(model, options.output)
        print(f"Wrote {options.output}; onnxruntime matches PyTorch to {difference:.1e}")
    else:
        export_safetensors(model, options.output)
        print(f"Wrote {options.output}")
