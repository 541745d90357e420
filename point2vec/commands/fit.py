"""Pretrain or fine-tune."""

from point2vec.errors import require
from point2vec.runs.assembly import parse_settings
from point2vec.runs.fitting import fit
from point2vec.training.logging import describe


def run(arguments: list[str]) -> None:
    require(arguments, "Nothing to fit: give a config, as in `point2vec fit -c demo`.")
    report = fit(parse_settings("fit", arguments, __doc__))
    if report is None:
        return
    if report.last:
        print(f"Last epoch, on {report.split}: {describe(report.last)}")
    if report.last and report.best:
        print(f"Best on {report.split}: {describe(report.best)}")
    if report.checkpoint is not None:
        print(f"Checkpoint: {report.checkpoint}")
