"""Evaluate a checkpoint on the test split. A classifier can vote: --model.votes 10."""

from point2vec.runs.assembly import parse_settings
from point2vec.runs.evaluating import evaluate


def run(arguments: list[str]) -> None:
    if report := evaluate("test", parse_settings("test", arguments, __doc__)):
        print(report)
