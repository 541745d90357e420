"""`predict` with a model of scenes: one tile or thousands, in shards that can be resumed."""

import argparse
import hashlib
import json
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from point2vec.cli import Parser, whole
from point2vec.cli.files import CloudFiles, Outputs, earlier_outputs, mirrored
from point2vec.formats.base import UNSTATED
from point2vec.formats.scan_writing import (
    OUTPUT_SUFFIXES,
    ScanWriter,
    is_las,
    require_room,
    waveform_files,
)
from point2vec.scenes import receipts
from point2vec.scenes.codes import Keeping
from point2vec.scenes.model import SceneModel
from point2vec.scenes.predict import Classified
from point2vec.utils.cpu import keep_freed_memory
from point2vec.utils.display import aligned, as_percentages, progress
from point2vec.utils.errors import require
from point2vec.utils.files import write_json

Record = dict[str, Any]


def add_delivery_arguments(parser: Parser) -> None:
    parser.add_shared("--unit")
    add = parser.add_argument_group("for scenes").add_argument
    add("--confidence", action="store_true", help="also write the class's probability")
    add("--keep", type=_codes, action="extend", metavar="2,9", help="also keep these codes")
    add("--reclassify", action="store_true", help="keep no code, not even one of no class")
    add("--resume", action="store_true", help="skip the tiles that are finished")
    add("--shard", type=_shard, metavar="I/N", help="take the Ith of N shares of the tiles")


def _codes(text: str) -> list[int]:
    return [whole(code) for code in re.split(r"[\s,;]+", text.strip("[] "))]


def _shard(text: str) -> tuple[int, int]:
    """Clusters count from 0 or from 1, so 0 is the same share as N."""
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.replace(" ", ""))
    if not found or not int(found[2]) or int(found[1]) > int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is no share such as 3/16")
    return (int(found[1]) - 1) % int(found[2]), int(found[2])


def classify_delivery(model: SceneModel, options: argparse.Namespace) -> None:
    for flag in ("confidence", "resume"):
        require(options.output or not getattr(options, flag), f"--{flag} needs an output: -o.")
    classes = model.manifest.scene_classes or {}
    keeping = Keeping(classes, tuple(sorted({*(options.keep or ())})), options.reclassify)
    everything, targets = _find(options)
    first, step = options.shard or (0, 1)
    tiles, settings = everything.paths[first::step], _settings(model, keeping, options)

    inputs = [options.checkpoint, *everything.paths]
    may_replace = options.overwrite or (options.resume and _is_a_report(options.json))
    Outputs(inputs, "predict", may_replace).claim(options.json)
    outputs, records = Outputs(inputs, "predict", options.overwrite), dict[Path, Record]()
    for tile in progress(tiles, "Checking"):
        target = targets.get(tile)
        records[tile] = {"path": str(tile), "output": target and str(target), "points": {}}
        if target and options.resume and (done := _finished(tile, target, settings)):
            records[tile] |= done | {"status": "skipped"}
        elif target:
            _claim(outputs, tile, target, options.resume)
            require_room(model.codes, tile, target)
    left = [tile for tile in tiles if "status" not in records[tile]]

    def classify(tile: Path) -> Record:
        """Read, run and write."""
        writer = ScanWriter(tile, reading, targets[tile]) if targets else None
        result = runner.classify(tile, reading, keeping)
        record = _record(result, model.codes)
        if writer is not None:
            receipt = {"source": receipts.digest_of(tile), "settings": settings, "record": record}
            confidence = result.confidence if options.confidence else None
            with receipts.writing(targets[tile], receipt) as draft:
                writer.write(draft, result.codes, confidence, result.finite)
        return record

    keep_freed_memory()
    os.environ.setdefault("RAYON_NUM_THREADS", str(torch.get_num_threads()))  # those of lazrs
    reading = replace(everything.options, in_threads=True)
    runner, problems = model.runner(options.batch_size), dict[Path, str]()
    files = replace(everything, paths=left, others=len(everything.paths) - len(left))
    try:
        for tile, record in files.each(classify, "Classifying", problems):
            records[tile] |= record | {"status": "classified"}
            listed = ", ".join(f"{name} {count:,}" for name, count in record["points"].items())
            print(f"{tile}: {listed}" + (f". Wrote {targets[tile]}" if targets else ""), flush=True)
    finally:  # also when a tile has failed, or the job is ended
        for tile, error in problems.items():
            records[tile] |= {"status": "failed", "error": error}
        report = [{"status": "pending"} | record for record in records.values()]
        _print_summary(report, is_saved=bool(targets))
        if options.json:
            write_json(options.json, report)


def _find(options: argparse.Namespace) -> tuple[CloudFiles, dict[Path, Path]]:
    """All tiles, of whichever shard, and the file that each is written to."""
    output, given = options.output, options.paths
    is_folder = output is not None and (output.is_dir() or not output.suffix)
    is_earlier = earlier_outputs("predict", options.json)
    files = CloudFiles.find(
        given, options, lambda x: is_earlier(x) or (is_folder and _is_below(x, output, given))
    ).without_predictions(given)
    if output is None:
        return files, {}
    if is_folder:
        targets = {x: _named(place) for x, place in mirrored(files.paths, given, output).items()}
        for target, count in Counter(targets.values()).items():
            require(count == 1, f"{target}: is named for two outputs. Rename an input.")
        return files, targets
    require(
        output.suffix.lower() in OUTPUT_SUFFIXES,
        f"{output}: a scene is written as .laz, .las or .txt. "
        "For a folder of that name, make it first.",
    )
    count = len(files.paths)
    require(count == 1, f"{output}: is one file, for {count} inputs. Name a folder.")
    return files, {files.paths[0]: output}


def _is_below(path: Path, folder: Path, given: list[Path]) -> bool:
    """Whether it lies in an output folder within the inputs, and so is an earlier output."""
    real = Path(os.path.realpath(folder))
    is_input = any(one.resolve().is_relative_to(real) for one in given)
    return not is_input and path.parent.resolve().is_relative_to(real)


def _named(place: Path) -> Path:
    """A scan of another format keeps its suffix before .laz."""
    name = place.name if is_las(place) else f"{place.name}.laz"
    if name.lower().endswith(".copc.laz"):  # which the output no longer is
        name = name[: -len(".copc.laz")] + place.suffix
    return place.with_name(name)


def _settings(model: SceneModel, keeping: Keeping, options: argparse.Namespace) -> str:
    """A digest of all that decides the output, apart from the tile."""
    weights = {name: weight.cpu().contiguous() for name, weight in model.state_dict().items()}
    flags = keeping, options.confidence, options.unit, options.columns
    return hashlib.sha256(save(weights) + f"{model.manifest.to_json()}{flags}".encode()).hexdigest()


def _finished(tile: Path, target: Path, settings: str) -> Record | None:
    receipt = receipts.receipt_of(target) or {}
    with suppress(OSError):  # reading the tile reports it
        if receipt.get("settings") == settings and receipt["source"] == receipts.digest_of(tile):
            return receipt["record"]
    return None


def _claim(outputs: Outputs, tile: Path, target: Path, resumes: bool) -> None:
    other = "has changed, or was made from another tile or model, or with other flags"
    outputs.claim_scan(target, other if resumes else "exists (--resume skips finished tiles)")
    for waveforms, copy in waveform_files(tile, target).items():
        if not copy.is_file() or receipts.digest_of(copy) != receipts.digest_of(waveforms):
            outputs.claim_scan(copy, "exists")


def _is_a_report(path: Path | None) -> bool:
    """The machine that resumes may not have the marks of the one that began."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        records = json.loads(Path(str(path)).read_bytes())
        return all(record.keys() >= {"path", "status", "points"} for record in records)
    return False


def _record(result: Classified, codes: dict[str, int]) -> Record:
    changes = [{"from": a, "to": b, "points": n} for (a, b), n in sorted(result.changes.items())]
    totals = Counter[int]()
    for change in changes:
        totals[change["to"]] += change["points"]
    return {
        "points": {name: totals[code] for name, code in codes.items()},
        "kept": {str(max(code, 0)): count for code, count in sorted(result.kept.items())},
        "changes": changes,
        "unit": result.unit or UNSTATED.name,
    }


def _print_summary(report: list[Record], is_saved: bool) -> None:
    counts = Counter[tuple[int, int | str]]()
    for record in report:
        counts.update({(x["from"], x["to"]): x["points"] for x in record.get("changes", ())})
        counts.update({(int(code), "kept"): n for code, n in record.get("kept", {}).items()})
    if counts:
        columns = [*sorted({new for _, new in counts if new != "kept"}), "kept"]
        header = ["from code", *(new if new == "kept" else f"to {new}" for new in columns)]
        olds = sorted({old for old, _ in counts})
        rows = [[str(old), *(counts[old, new] for new in columns)] for old in olds]
        print(aligned(as_percentages([header, *rows])))
    outcomes = Counter(record["status"] for record in report)
    if len(report) != 1 or "skipped" in outcomes:
        print(f"Tiles: {', '.join(f'{n:,} {status}' for status, n in outcomes.items()) or 'none'}")
    if counts and not is_saved:
        print("No classes were saved. Add -o FILE.laz or -o FOLDER for that.")
