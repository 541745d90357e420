"""What `predict --resume` makes of the outputs that it finds: finished, corrected or stale."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from point2vec.formats.base import blaming
from point2vec.formats.las import Blocks
from point2vec.formats.scan_writing import is_las
from point2vec.scenes import receipts
from point2vec.utils.errors import UserError, require


def finished_record(tile: Path, target: Path, settings: str) -> dict[str, Any] | None:
    """What to report of an output that is to stay, or None if its tile is still to be done.

    An output stays if it was made from this tile with these settings, or has been corrected.
    """
    receipt = receipts.receipt_of(target)
    if receipt is None:
        return {"corrected": True} if _is_corrected(target) else None
    if receipt.get("settings") == settings and _is_made_from(tile, receipt):
        return receipt["record"]
    return None


def lacks_context(target: Path, neighbours: Iterable[str]) -> bool:
    """Whether an output, which nobody has corrected, was made without one of these neighbours."""
    receipt = receipts.last_receipt(target) or {}
    if set(neighbours) <= set(receipt.get("context", ())):
        return False
    return receipts.receipt_of(target) is not None


def why_unfinished(target: Path) -> str:
    if receipts.last_receipt(target) is None:
        return "has no receipt of `predict`"
    if receipts.receipt_of(target) is None:
        return "has been damaged since `predict` wrote it"
    return "was made from another tile or model, or with other flags"


def require_no_corrections(targets: Iterable[Path]) -> None:
    """This comes before any refusal that advises --overwrite, which would destroy them."""
    for target in targets:
        require(
            not _is_corrected(target),
            f"{target}: has been corrected since `predict` wrote it, and would be overwritten. "
            "Add --resume, which spares it, or delete it.",
        )


def shallower_outputs(
    tiles: list[Path], targets: Mapping[Path, Path], folder: Path
) -> dict[Path, Path]:
    """The tiles whose output lies higher up in the folder than their target, and where it is.

    It does if an earlier run was given a subfolder of this run's input.
    """
    taken = set(targets.values())
    outputs = {}
    for tile in tiles:
        target = targets[tile]
        if target.exists():
            continue
        parts = target.relative_to(folder).parts
        for start in range(1, len(parts)):
            place = folder.joinpath(*parts[start:])
            if place in taken or not place.is_file():
                continue
            if _is_made_from(tile, receipts.last_receipt(place) or {}):
                outputs[tile] = place
                taken.add(place)
                break
    return outputs


def _is_made_from(tile: Path, receipt: dict[str, Any]) -> bool:
    with suppress(OSError):  # reading the tile reports it
        return receipt.get("source") == receipts.digest_of(tile)
    return False


def _is_corrected(target: Path) -> bool:
    """Whether `predict` wrote it, and it has changed since but is still whole."""
    if not target.is_file() or receipts.last_receipt(target) is None:
        return False
    return receipts.receipt_of(target) is None and _is_whole(target)


def _is_whole(scan: Path) -> bool:
    """A copy that was cut short is not. Nor is an empty file."""
    try:
        if is_las(scan):
            with scan.open("rb") as file, blaming(scan):
                for _ in Blocks(file, scan).records():
                    pass
        return scan.stat().st_size > 0
    except (OSError, UserError):
        return False
