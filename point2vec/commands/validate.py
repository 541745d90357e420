"""Evaluate a checkpoint on the val split, or on the test split where there is none."""

from point2vec.commands.runs.evaluating import evaluate


def run(arguments: list[str]) -> None:
    evaluate("validate", __doc__, arguments)
