"""Evaluate a checkpoint on the test split.

A classifier can vote (--model.votes 10), and be scored on ModelNet-C's corruptions: drawn for your
own data with --corruptions, or from the published files with --corruptions FOLDER.
"""

from point2vec.commands.arguments import Parser
from point2vec.evaluation.corruptions import Corruptions
from point2vec.runs.assembly import parse_settings
from point2vec.runs.evaluating import evaluate


def parser() -> Parser:
    """For what is not a setting of a run."""
    parser = Parser("test", __doc__, add_help=False)
    parser.add_corruptions()
    return parser


def run(arguments: list[str]) -> None:
    options, others = parser().parse_known_args(arguments)
    settings = parse_settings("test", others, __doc__)
    corruptions = Corruptions.asked_for(options.corruptions, settings.config.seed_everything)
    if report := evaluate("test", settings, corruptions):
        print(report)
