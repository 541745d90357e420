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
    """The scan's receipt, or None if it has none or has changed since `predict` wrote it."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        scan = scan.resolve()
        text = _beside(scan, "json").read_text(encoding="utf-8")
        receipt = json.loads(text)
        if receipt["output"] == digest_of(scan):
            return receipt
    return None


@contextmanager
def writing(scan: Path, receipt: dict[str, Any]) -> Iterator[Path]:
    """As `replacing`. The receipt comes first, so that no scan is ever there without one."""
    _remove_leftovers(scan)
    process = os.getpid()
    temp_scan = _beside(scan, f"{process}.part")
    temp_receipt = _beside(scan, f"{process}.json.part")
    receipt_path = _beside(scan, "json")
    with replacing(scan, temp_scan) as new_scan:
        yield new_scan
        with replacing(receipt_path, temp_receipt) as new_receipt:
            receipt = receipt | {"output": digest_of(new_scan)}
            new_receipt.write_text(json.dumps(receipt), encoding="utf-8")


def _remove_leftovers(scan: Path) -> None:
    """Delete the temporary files of a process that was killed while it wrote this scan."""
    folder = scan.parent / FOLDER
    pattern = f"{glob.escape(scan.name)}.*.part"
    for path in folder.glob(pattern):
        path.unlink(missing_ok=True)


def without_predictions(scans: list[Path]) -> list[Path]:
    """Leave out the scans of a folder that `predict` wrote, unless it holds nothing else."""
    originals = []
    predictions = []
    for scan in scans:
        if receipt_of(scan):
            predictions.append(scan)
        else:
            originals.append(scan)
    if not originals or not predictions:
        return scans
    first = predictions[0]
    warn(
        f"{len(predictions):,} file(s) that `predict` wrote are passed over, such as {first}. To "
        f"use them, name their own folder, or delete {first.parent / FOLDER}."
    )
    return originals


def _beside(scan: Path, ending: str) -> Path:
    return scan.parent / FOLDER / f"{scan.name}.{ending}"
