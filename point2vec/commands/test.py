"""Evaluate a checkpoint on the test split. A classifier can vote: --model.votes 10."""

from point2vec.commands.runs.evaluating import evaluate


def run(arguments: list[str]) -> None:
    evaluate("test", __doc__, arguments)
