"""What `predict` notes beside each scan that it writes, in the hidden folder `.point2vec`.

The scan itself must differ from its source in the classes alone, so it cannot carry a mark. A
receipt lets a later run, on any machine, know finished work, and keeps predictions from being taken
for labels. It holds for the very bytes that were written: a scan that was corrected is the user's.
"""

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from point2vec.utils.errors import warn
from point2vec.utils.files import replacing

FOLDER = ".point2vec"


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def receipt_of(scan: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        real = scan.resolve()
        receipt = json.loads(_place(real, "json").read_text(encoding="utf-8"))
        return receipt if receipt["output"] == digest_of(real) else None
    return None


@contextmanager
def writing(scan: Path, receipt: dict[str, Any]) -> Iterator[Path]:
    """As `replacing`. The receipt comes first, so that no scan is ever there without one."""
    for left_by_a_kill in (scan.parent / FOLDER).glob(f"{glob.escape(scan.name)}.*.part"):
        left_by_a_kill.unlink(missing_ok=True)
    with replacing(scan, _place(scan, f"{os.getpid()}.part")) as draft:
        yield draft
        with replacing(_place(scan, "json"), _place(scan, f"{os.getpid()}.json.part")) as note:
            note.write_text(json.dumps(receipt | {"output": digest_of(draft)}), encoding="utf-8")


def without_predictions(scans: list[Path]) -> list[Path]:
    """Those found in a folder. If it holds nothing else, the user has named them."""
    predicted = {scan: None for scan in scans if receipt_of(scan)}
    if len(predicted) in (0, len(scans)):
        return scans
    first = next(iter(predicted))
    warn(
        f"{len(predicted):,} file(s) that `predict` wrote are passed over, such as {first}. To use "
        f"them, name their own folder, or delete {first.parent / FOLDER}."
    )
    return [scan for scan in scans if scan not in predicted]


def _place(scan: Path, ending: str) -> Path:
    return scan.parent / FOLDER / f"{scan.name}.{ending}"
