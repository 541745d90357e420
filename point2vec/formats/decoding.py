"""Turns bytes into text."""

import io
import json
import math
import os
from pathlib import Path
from typing import TextIO

from point2vec.errors import UserError

# A short table gives too little evidence to tell one 8-bit code page from another.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file whose words matter, such as a table of labels. Line ends are kept."""
    from charset_normalizer import from_path

    try:
        # With so small a sample, the first encoding that fits wins, however unlike prose it reads.
        match = from_path(
            path,
            steps=1,
            chunk_size=1,
            threshold=math.inf,
            cp_isolation=_ENCODINGS,
            preemptive_behaviour=False,
        ).best()
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error})") from error
    if match is None:
        raise UserError(f"{path}: is not text in a known encoding. Save it as text, in UTF-8.")
    return str(match)


def open_text(path: Path) -> TextIO:
    """Stream a file of numbers, which every 8-bit code page spells as UTF-8 does.

    Detectors that judge by the words take a table of digits in UTF-16 for binary data.
    """
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")
