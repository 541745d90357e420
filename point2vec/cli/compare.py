"""A table and a plot of several runs. Runs that differ only in their seed give mean ± std.

With probes or few-shot results among them, the table has a row for each pretrained model, and a
column for each evaluation and data set.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from point2vec.cli import Parser
from point2vec.cli.comparison.curves import plotted_metrics, save_curves
from point2vec.cli.comparison.lineage import Lineage
from point2vec.cli.comparison.paper_table import PaperTable
from point2vec.cli.comparison.results import BEST_ON_TEST, Result, find_results, read_result
from point2vec.cli.comparison.run_table import choose_metrics, group_runs, run_table
from point2vec.cli.files import Outputs, require_suffix
from point2vec.utils.display import Rows, aligned, as_latex, as_markdown
from point2vec.utils.errors import require
from point2vec.utils.files import replacing, write_csv, write_text
from point2vec.utils.runs import new_run_folder

_AS_TEXT = {".txt": aligned, ".md": as_markdown, ".tex": as_latex}
_PICTURES = (".png", ".pdf", ".svg")


def compare_parser() -> Parser:
    parser = Parser("compare", __doc__)
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        help="folders of fit, test, validate or a CSVLogger, JSON files of probe or fewshot, "
        "or a folder of them",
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
        "--metrics", nargs="+", metavar="NAME", help="scores, or columns of metrics.csv"
    )
    parser.add_argument(
        "--by_model",
        action="store_true",
        help="a row for each pretrained model, even without probes or few-shot results",
    )
    parser.add_shared("--overwrite")
    return parser


def run_compare(arguments: list[str]) -> None:
    options = compare_parser().parse_args(arguments)
    paths = find_results(options.runs)
    _claim_outputs(options.output, paths, options.overwrite)
    results = [read_result(path) for path in paths]
    lineage = Lineage(results)
    runs = [result for result in results if result.is_run]
    groups = group_runs(runs, lineage)
    metrics = choose_metrics(results, options.metrics)
    plotted = plotted_metrics(groups, metrics)
    has_picture = any(path.suffix.lower() in _PICTURES for path in options.output)
    require(plotted or not has_picture, "There are no curves to draw: only `fit` logs them.")

    is_by_model = options.by_model or len(runs) < len(results)
    table: Callable[..., Rows] = partial(run_table, groups, metrics)
    if is_by_model:
        table = PaperTable(results, lineage, options.metrics).rows
    rows = table(spread_apart=False)
    print(aligned(rows))
    if not is_by_model and _validated_splits(runs) == {"test"}:
        print("The data has no val split, so the val_ scores are those on its test split.")
    if any(metric.startswith(BEST_ON_TEST) for metric in metrics):
        print("Best on test is the epoch that is chosen on the test split, which flatters a model.")

    for path in options.output or _default_outputs(bool(plotted)):
        suffix = path.suffix.lower()
        if suffix in _PICTURES:
            with replacing(path) as temp_path:
                save_curves(groups, plotted, temp_path)
        elif suffix == ".csv":
            write_csv(path, table(spread_apart=True))
        else:
            write_text(path, _AS_TEXT[suffix](rows) + "\n")
        print(f"Wrote {path}")


def _claim_outputs(outputs: list[Path], results: list[Path], overwrite: bool) -> None:
    for path in outputs:
        require_suffix(path, [*_AS_TEXT, ".csv", *_PICTURES])
    inputs = [path for path in results if path.is_file()]
    for path in results:
        inputs += path.glob("*.csv")
    Outputs(inputs, "compare", overwrite).claim(*outputs)


def _validated_splits(runs: list[Result]) -> set[str | None]:
    splits = set()
    for run in runs:
        if any(name.startswith("val_") for name in run.scores):
            splits.add(run.split)
    return splits


def _default_outputs(has_curves: bool) -> list[Path]:
    folder = new_run_folder(Path("runs"), "compare")
    names = ["table.md", "table.tex", "table.csv"]
    if has_curves:
        names.append("curves.png")
    return [folder / name for name in names]
