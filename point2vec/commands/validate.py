"""Evaluate a checkpoint on the val split, or on the test split where there is none."""

from point2vec.runs.assembly import parse_settings
from point2vec.runs.evaluating import evaluate


def run(arguments: list[str]) -> None:
    if report := evaluate("validate", parse_settings("validate", arguments, __doc__)):
        print(report)
