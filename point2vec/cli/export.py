"""Write a model without its training state: .safetensors for `point2vec.load`, or .onnx."""

from dataclasses import replace
from pathlib import Path

from point2vec.cli import FEATURES, MODEL, Parser
from point2vec.cli.files import Outputs, chosen_layers, feature_flags, load_model, require_suffix
from point2vec.model.onnx import export_onnx
from point2vec.utils.errors import require


def export_parser() -> Parser:
    parser = Parser("export", __doc__)
    parser.add_shared(*MODEL, *FEATURES, "--overwrite")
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
    outputs.claim_model(output, options.checkpoint, *feature_flags(options))
    model = load_model(options)
    layers = chosen_layers(model, options)
    if layers != model.manifest.layers:
        require(
            model.head is None,
            f"{options.checkpoint}: has a head, and --layers cannot change what that head reads. "
            "`point2vec probe --layers ... -o` fits a new head on other layers.",
        )
        model.manifest = replace(model.manifest, layers=layers)
    if is_onnx:
        difference = export_onnx(model, output, options.raw)
        print(f"Wrote {output}; onnxruntime matches PyTorch to {difference:.1e}")
    else:
        model.save(output)
        print(f"Wrote {output}")
