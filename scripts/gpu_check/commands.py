"""Runs point2vec commands in turn, in one process, whose start takes longer than they do."""

import shlex
import sys
from pathlib import Path

from point2vec.cli import main


def _expanded(word: str) -> str:
    """A run's folder has the time in its name, so it is only known once the run has begun."""
    return str(next(Path().glob(word), word)) if "/*/" in word else word


if __name__ == "__main__":
    for command in sys.argv[1:]:
        main([_expanded(word) for word in shlex.split(command)])
