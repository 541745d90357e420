"""What `predict` notes beside each scan that it writes, in the hidden folder `.point2vec`.

The scan itself must differ from its source in the classes alone, so it cannot carry a mark. A
receipt lets a later run, on any machine, know finished work, and keeps predictions from being taken
for labels. It holds for the very bytes that were written: a scan that was corrected is the user's.
The cache holds a copy under the scan's checksum, by which `score` knows a scan that was moved.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from point2vec.utils.errors import warn
from point2vec.utils.files import cache_note, replacing
from point2vec.utils.leftovers import remove_leftovers, temporary_name

FOLDER = ".point2vec"


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def receipt_of(scan: Path) -> dict[str, Any] | None:
    """The scan's receipt, or None if it has none or has changed since `predict` wrote it."""
    receipt = last_receipt(scan)
    with suppress(OSError):
        if receipt is not None and receipt["output"] == digest_of(scan):
            return receipt
    return None


def last_receipt(scan: Path) -> dict[str, Any] | None:
    """The receipt of what `predict` last wrote under this name, whatever is there now."""
    return _read(_receipt_path(scan.resolve()))


def _read(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        receipt = json.loads(path.read_text(encoding="utf-8"))
        if receipt["output"]:
            return receipt
    return None


def _cached_receipt(scan: Path) -> dict[str, Any] | None:
    with suppress(RuntimeError):  # a user without a home folder has no cache
        return _read(cache_note(["receipt", digest_of(scan)]))
    return None


def _cache(receipt: dict[str, Any]) -> None:
    with suppress(OSError, RuntimeError):  # the receipt beside the scan does all else
        path = cache_note(["receipt", receipt["output"]])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(receipt), encoding="utf-8")


def copied_and_written_codes(scan: Path) -> tuple[set[int], set[int]]:
    """The codes that `predict` copied into this scan from its source, and those that it chose."""
    receipt = receipt_of(scan) or _cached_receipt(scan)
    if receipt is None:
        return set(), set()
    record = receipt["record"]
    replaced = set()
    written: Counter[int] = Counter()
    for change in record["changes"]:
        replaced.add(change["from"])
        written[change["to"]] += change["points"]
    if "copied" in record:
        return set(record["copied"]), set(written)

    # Without that list, the counts tell. They include withheld points, which may have any code.
    copied = set()
    for name, count in record["kept"].items():
        code = int(name)
        if code not in replaced and count > written[code]:
            copied.add(code)
    return copied, set(written)


@contextmanager
def writing(scan: Path, receipt: dict[str, Any]) -> Iterator[Path]:
    """As `replacing`. The receipt comes first, so that no scan is ever there without one."""
    temp_scan = scan.parent / FOLDER / temporary_name(scan.name)  # which no *.laz matches
    with replacing(scan, temp_scan) as new_scan:
        yield new_scan
        with replacing(_receipt_path(scan)) as new_receipt:
            receipt = receipt | {"output": digest_of(new_scan)}
            new_receipt.write_text(json.dumps(receipt), encoding="utf-8")
            scan.unlink(missing_ok=True)  # beside the new receipt, it would seem to be corrected
    _cache(receipt)


def tidy_beside(scan: Path) -> None:
    """Remove what killed processes were writing into this scan's folder."""
    remove_leftovers(scan.parent)
    remove_leftovers(scan.parent / FOLDER)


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


def _receipt_path(scan: Path) -> Path:
    return scan.parent / FOLDER / f"{scan.name}.json"
