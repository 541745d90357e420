"""Turns bytes into text as a browser does: by a byte order mark, or else by Firefox's detector."""

import os
from pathlib import Path
from typing import TextIO

import webencodings
from chardetng_py import EncodingDetector

from point2vec.formats.base import blaming
from point2vec.utils.errors import UserError, require

NOT_TEXT = "is not text, or its encoding cannot be read. Save it as text, in UTF-8."
_TOP_BYTES = 1 << 14


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file whose words matter, such as a table of labels. Line ends are kept."""
    with blaming(path):
        data = Path(path).read_bytes()
        try:
            label = _detect(data, is_whole_file=True)
            text, _ = webencodings.decode(data, label, "strict")
        except UnicodeError as error:
            raise UserError(NOT_TEXT) from error
        first_line = text.partition("\n")[0]
        require("\0" not in first_line, NOT_TEXT)  # as in a workbook, or in UTF-32
        return text


def open_text(path: Path) -> TextIO:
    """Stream a file of any size, in the encoding of its top. Bad bytes are replaced."""
    with path.open("rb") as binary_file:
        top = binary_file.read(_TOP_BYTES)
    label = _detect(top, is_whole_file=len(top) < _TOP_BYTES)
    _, encoding = webencodings.decode(top, label)
    file = path.open(encoding=encoding.codec_info.name, errors="replace")
    if file.read(1) != "\N{BYTE ORDER MARK}":
        file.seek(0)
    return file


def _detect(data: bytes, is_whole_file: bool) -> str:
    """The name of the likeliest encoding. The top of a file may end within a character."""
    detector = EncodingDetector()
    detector.feed(data, last=is_whole_file)
    name = detector.guess(tld=None, allow_utf8=True)
    return name.replace("cp874", "windows-874")  # Thai, which the two libraries spell differently
