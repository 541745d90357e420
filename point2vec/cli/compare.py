"""A table and a plot of several runs. Runs that differ only in their seed give mean ± std."""

from pathlib import Path

from point2vec.cli import Parser
from point2vec.cli import comparison as compare
from point2vec.cli.files import Outputs, require_suffix
from point2vec.utils.display import aligned, as_latex, as_markdown
from point2vec.utils.errors import require
from point2vec.utils.files import replacing, write_csv, write_text
from point2vec.utils.runs import new_run_folder

_AS_TEXT = {".txt": aligned, ".md": as_markdown, ".tex": as_latex}
_PICTURES = (".png", ".pdf", ".svg")


def compare_parser() -> Parser:
    parser = Parser("compare", __doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="+", help="folders of fit, test or validate, or a folder of them")
    add(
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
    add("--metrics", nargs="+", metavar="NAME", help="columns of metrics.csv (default: the scores)")
    parser.add_shared("--overwrite")
    return parser


def run_compare(arguments: list[str]) -> None:
    options = compare_parser().parse_args(arguments)
    folders = compare.find_runs(options.runs)
    read = [file for folder in folders for file in folder.glob("*.csv")]
    for path in options.output:
        require_suffix(path, [*_AS_TEXT, ".csv", *_PICTURES])
    Outputs(read, "compare", options.overwrite).claim(*options.output)
    groups = compare.group_runs([*map(compare.read_summary, folders)])
    metrics = compare.choose_metrics(groups, options.metrics)
    plotted = compare.plotted_metrics(groups, metrics)
    has_picture = any(path.suffix.lower() in _PICTURES for path in options.output)
    require(plotted or not has_picture, "There are no curves to draw: only `fit` logs them.")

    table = compare.table(groups, metrics)
    print(aligned(table))
    runs = [group.runs[0] for group in groups]
    if {run.split for run in runs if any(n.startswith("val_") for n in run.scores)} == {"test"}:
        print("The data has no val split, so the val_ scores are those on its test split.")
    for path in options.output or _usual_outputs(bool(plotted)):
        suffix = path.suffix.lower()
        if suffix in _PICTURES:
            with replacing(path) as draft:
                compare.save_curves(groups, plotted, draft)
        elif suffix == ".csv":
            write_csv(path, compare.table(groups, metrics, spread_apart=True))
        else:
            write_text(path, _AS_TEXT[suffix](table) + "\n")
        print(f"Wrote {path}")


def _usual_outputs(has_curves: bool) -> list[Path]:
    folder = new_run_folder(Path("runs"), "compare")
    names = ["table.md", "table.tex", "table.csv", *["curves.png"] * has_curves]
    return [folder / name for name in names]
