"""Opens text in the encoding that it was saved in."""

import codecs
from pathlib import Path
from typing import TextIO


def open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        start = file.read(4)
    return path.open(encoding=_encoding(start), errors="replace")


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if 0 in start[:2]:  # an ASCII character in two bytes
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"  # other 8-bit encodings spell numbers alike
