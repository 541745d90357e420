"""A table and a plot of several runs. Runs that differ only in their seed give mean ± std."""

from pathlib import Path

from point2vec.atomic import replacing, write_text
from point2vec.commands.arguments import Parser
from point2vec.commands.outputs import Outputs, require_suffix
from point2vec.errors import require
from point2vec.evaluation import tables
from point2vec.runs import comparing
from point2vec.runs.curves import plotted_metrics, save_curves
from point2vec.runs.records import find_runs, read_summary
from point2vec.training.run_folder import new_run_folder

_AS_TEXT = {".txt": tables.aligned, ".md": tables.as_markdown, ".tex": tables.as_latex}
_PICTURES = (".png", ".pdf", ".svg")


def parser() -> Parser:
    parser = Parser("compare", __doc__)
    parser.add_argument(
        "runs", type=Path, nargs="+", help="folders of fit, test or validate, or a folder of them"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="write the table to a .md, .tex, .csv or .txt, and the curves to a .png, .pdf or .svg "
        "(default: files in a new folder under runs)",
    )
    parser.add_argument(
        "--metrics", nargs="+", metavar="NAME", help="columns of metrics.csv (default: the scores)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that exist")
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    folders = find_runs(options.runs)
    outputs = Outputs(file for folder in folders for file in folder.glob("*.csv"))
    for path in options.output:
        require_suffix(path, [*_AS_TEXT, ".csv", *_PICTURES])
        outputs.claim_unmarked(path, options.overwrite)
    groups = comparing.group_runs([*map(read_summary, folders)])
    metrics = comparing.choose_metrics(groups, options.metrics)
    plotted = plotted_metrics(groups, metrics)
    has_picture = any(path.suffix.lower() in _PICTURES for path in options.output)
    require(plotted or not has_picture, "There are no curves to draw: only `fit` logs them.")

    table = comparing.table(groups, metrics)
    print(tables.aligned(table))
    runs = [group.runs[0] for group in groups]
    if {run.split for run in runs if any(n.startswith("val_") for n in run.scores)} == {"test"}:
        print("The data has no val split, so the val_ scores are those on its test split.")
    for path in options.output or _usual_outputs(bool(plotted)):
        suffix = path.suffix.lower()
        if suffix in _PICTURES:
            with replacing(path) as draft:
                save_curves(groups, plotted, draft)
        elif suffix == ".csv":
            tables.write_csv(path, comparing.table(groups, metrics, spread_apart=True))
        else:
            write_text(path, _AS_TEXT[suffix](table) + "\n")
        print(f"Wrote {path}")


def _usual_outputs(has_curves: bool) -> list[Path]:
    folder = new_run_folder(Path("runs"), "compare", "")
    names = ["table.md", "table.tex", "table.csv", *["curves.png"] * has_curves]
    return [folder / name for name in names]
