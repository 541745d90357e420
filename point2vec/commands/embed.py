"""Write a vector for each file, or features for each patch or point, to .npz, .npy or .csv."""

from pathlib import Path

from point2vec.commands.arguments import Parser, list_inputs, load_model
from point2vec.commands.outputs import IsOwn, Outputs, earlier_outputs, require_suffix
from point2vec.errors import warn
from point2vec.inference.embedding_files import (
    WRITERS,
    embed_files,
    holds_embeddings,
    index_of,
    is_index,
)


def parser() -> Parser:
    parser = Parser("embed", __doc__)
    parser.add_model()
    parser.add_files()
    parser.add_batch_size(None)
    parser.add_argument("-o", "--output", type=Path, required=True, help="an .npz, .npy or .csv")
    parser.add_argument(
        "--per",
        choices=["cloud", "patch", "point"],
        default="cloud",
        help="in an .npz, patch adds `centres`; point adds `offsets`, where each file's rows begin",
    )
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    output, suffix = options.output, options.output.suffix.lower()
    require_suffix(output, WRITERS)
    targets: dict[Path, IsOwn] = {output: holds_embeddings}
    if suffix == ".npy":
        targets[index_of(output)] = is_index
    files = list_inputs(options, earlier_outputs(targets.items()))
    outputs = Outputs([options.checkpoint, *files.paths])
    for path, is_own in targets.items():
        outputs.claim(path, is_own)

    if options.batch_size and options.per != "cloud":
        warn(f"--batch_size has no effect: --per {options.per} takes one cloud at a time.")
    embeddings = embed_files(load_model(options), files, options.per, options.batch_size or 32)
    shape = WRITERS[suffix](embeddings, options.per, output)
    print(f"Wrote embeddings {shape} to {' and '.join(map(str, targets))}")
