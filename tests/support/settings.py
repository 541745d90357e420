"""A command's settings, parsed as the command line does. Nothing is built from them."""

from point2vec.cli.tasks import TASKS
from point2vec.train.config_classes import Classes
from point2vec.train.settings import parse_settings


def parsed(command, arguments):
    return parse_settings(command, [str(argument) for argument in arguments], Classes(TASKS))
