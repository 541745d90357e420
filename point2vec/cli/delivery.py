"""`predict` with a model of scenes: one tile or thousands, in shards that can be resumed."""

import argparse
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from point2vec.cli import Parser, resuming, whole
from point2vec.cli.files import CloudFiles, Outputs, earlier_outputs, mirrored
from point2vec.data.config import Classes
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
from point2vec.scenes.neighbours import Survey
from point2vec.scenes.predict import Classified
from point2vec.utils.cpu import keep_freed_memory
from point2vec.utils.display import aligned, as_percentages, progress
from point2vec.utils.errors import require
from point2vec.utils.files import warn_of_first_few, write_json

_COPC = re.compile(r"(\.copc)+(?=\.la[sz]$)", re.IGNORECASE)
_RECORD_KEYS = {"path", "status", "points"}
Record = dict[str, Any]


def add_delivery_arguments(parser: Parser) -> None:
    parser.add_shared("--unit")
    group = parser.add_argument_group("for scenes")
    group.add_argument(
        "--confidence", action="store_true", help="also write the class's probability"
    )
    group.add_argument(
        "--keep", type=_codes, action="extend", metavar="2,6", help="keep these codes as they are"
    )
    group.add_argument(
        "--reclassify", action="store_true", help="keep no code, not even one of no class"
    )
    group.add_argument(
        "--vegetation_heights",
        type=_heights,
        metavar="LOW,HIGH",
        help="the metres between the codes 3, 4 and 5, or none (default: the model's)",
    )
    group.add_argument("--resume", action="store_true", help="skip finished and corrected tiles")
    group.add_argument(
        "--shard", type=_shard, metavar="I/N", help="take the Ith of N shares of the tiles"
    )


def _codes(text: str) -> list[int]:
    words = re.split(r"[\s,;]+", text.strip("[] "))
    return [whole(word) for word in words]


def _heights(text: str) -> tuple[float, ...]:
    if text.lower() == "none":
        return ()
    with suppress(ValueError):
        low, high = re.split(r"[\s,;]+", text.strip("[] "))
        return float(low), float(high)
    raise argparse.ArgumentTypeError(f"{text!r} is neither two heights such as 0.5,1.5 nor none")


def _shard(text: str) -> tuple[int, int]:
    """The shard's index from 0, and the count. Clusters count from 0 or 1, so 0 means N."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.replace(" ", ""))
    if match:
        number = int(match[1])
        count = int(match[2])
        if count > 0 and number <= count:
            return (number - 1) % count, count
    raise argparse.ArgumentTypeError(f"{text!r} is no share such as 3/16")


def classify_delivery(model: SceneModel, options: argparse.Namespace) -> None:
    for flag in ("confidence", "resume"):
        if getattr(options, flag):
            require(options.output, f"--{flag} needs an output: -o.")
    delivery = _Delivery(model, options)
    delivery.claim_outputs()
    problems: dict[Path, str] = {}
    try:
        delivery.classify_pending(problems)
    finally:  # also when a tile has failed, or the job is ended
        report = delivery.report(problems)
        try:
            if options.json:
                write_json(options.json, report)
        finally:
            _print_summary(report, is_saved=bool(delivery.targets))


class _Delivery:
    """The tiles of one shard, and a record of what has become of each."""

    def __init__(self, model: SceneModel, options: argparse.Namespace) -> None:
        self.model = model
        self.options = options
        classes = model.manifest.scene_classes or {}
        kept_codes = sorted(set(options.keep or ()))
        self.keeping = Keeping(classes, tuple(kept_codes), options.reclassify)
        self.files = _find_tiles(options)  # of all shards
        self.targets = _targets(self.files.paths, options)
        self.settings = _digest_of_settings(model, self.keeping, options)
        self.runner = model.runner(options.batch_size, options.vegetation_heights)
        self.reading = replace(self.files.options, in_threads=True)
        self.survey = Survey(
            self.files.paths, model.manifest.preprocessing, self.reading, self.keeping.hidden
        )
        self.records: dict[Path, Record] = {}

    def claim_outputs(self) -> None:
        """Refuse what would be overwritten, and find the tiles that are finished."""
        options = self.options
        inputs = [options.checkpoint, *self.files.paths]
        may_replace_report = options.overwrite or (options.resume and _is_a_report(options.json))
        Outputs(inputs, "predict", may_replace_report).claim(options.json)
        outputs = Outputs(inputs, "predict", options.overwrite)
        first, step = options.shard or (0, 1)
        tiles = self.files.paths[first::step]
        if options.resume:
            self.targets |= resuming.shallower_outputs(tiles, self.targets, options.output)
        elif self.targets and not options.overwrite:
            resuming.require_no_corrections(self.targets[tile] for tile in tiles)
        for tile in progress(tiles, "Checking"):
            record: Record = {"status": "pending", "path": str(tile), "output": None, "points": {}}
            self.records[tile] = record
            target = self.targets.get(tile)
            if target is None:
                continue
            record["output"] = str(target)
            receipts.tidy_beside(target)
            finished = None
            if options.resume:
                finished = resuming.finished_record(tile, target, self.settings)
            if finished and resuming.lacks_context(target, self.survey.context_names(tile)):
                continue  # it is redone, now that more of its neighbours are there
            if finished:
                record |= finished
                record["status"] = "skipped"
            else:
                _claim(outputs, tile, target, options.resume)
                require_room(self.model.codes, tile, target)
        _warn_of_corrections(self.records.values())

    def classify_pending(self, problems: dict[Path, str]) -> None:
        keep_freed_memory()
        threads = torch.get_num_threads()
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # those of lazrs
        pending = []
        for tile, record in self.records.items():
            if record["status"] == "pending":
                pending.append(tile)
        others = len(self.files.paths) - len(pending)
        files = replace(self.files, paths=pending, others=others)
        for tile, record in files.each(self._classify, "Classifying", problems):
            self.records[tile] |= record
            self.records[tile]["status"] = "classified"
            counts = []
            for name, count in record["points"].items():
                counts.append(f"{name} {count:,}")
            line = f"{tile}: " + ", ".join(counts)
            if self.targets:
                line += f". Wrote {self.targets[tile]}"
            print(line, flush=True)

    def _classify(self, tile: Path) -> Record:
        """Read one tile, run the model on it, and write the result."""
        writer = None
        if self.targets:
            writer = ScanWriter(tile, self.reading, self.targets[tile])
        context = partial(self.survey.around, tile)
        result = self.runner.classify(tile, self.reading, self.keeping, context)
        record = _record(result, self.keeping.classes)
        if writer is not None:
            source = receipts.digest_of(tile)
            receipt = {"source": source, "settings": self.settings, "record": record}
            receipt["context"] = self.survey.context_names(tile)
            confidence = result.confidence if self.options.confidence else None
            with receipts.writing(self.targets[tile], receipt) as temp_path:
                writer.write(temp_path, result.codes, confidence, result.finite)
        return record

    def report(self, problems: dict[Path, str]) -> list[Record]:
        for tile, error in problems.items():
            self.records[tile] |= {"status": "failed", "error": error}
        return list(self.records.values())


def _names_a_folder(output: Path | None) -> bool:
    return output is not None and (output.is_dir() or not output.suffix)


def _find_tiles(options: argparse.Namespace) -> CloudFiles:
    is_earlier_report = earlier_outputs("predict", options.json)
    has_output_folder = _names_a_folder(options.output)

    def is_output(path: Path) -> bool:
        if is_earlier_report(path):
            return True
        return has_output_folder and _is_in_output_folder(path, options.output, options.paths)

    files = CloudFiles.find(options.paths, options, is_output)
    return files.without_predictions(options.paths)


def _targets(tiles: list[Path], options: argparse.Namespace) -> dict[Path, Path]:
    """The file that each tile is written to."""
    output = options.output
    if output is None:
        return {}
    if _names_a_folder(output):
        places = mirrored(tiles, options.paths, output)
        targets = {tile: _output_name(place) for tile, place in places.items()}
        for target, count in Counter(targets.values()).items():
            require(count == 1, f"{target}: is named for two outputs. Rename an input.")
        return targets
    require(
        output.suffix.lower() in OUTPUT_SUFFIXES,
        f"{output}: a scene is written as .laz, .las or .txt. "
        "For a folder of that name, make it first.",
    )
    require(
        not _COPC.search(output.name),
        f"{output}: is named like a COPC file, but the output is plain LAS or LAZ, which a viewer "
        f"would then fail to read. Name it {_output_name(output)}.",
    )
    count = len(tiles)
    require(count == 1, f"{output}: is one file, for {count} inputs. Name a folder.")
    return {tiles[0]: output}


def _is_in_output_folder(path: Path, folder: Path, named: list[Path]) -> bool:
    """Whether it lies in an output folder within the inputs, and so is an earlier output."""
    real_folder = Path(os.path.realpath(folder))
    for source in named:
        if source.resolve().is_relative_to(real_folder):
            return False
    return path.parent.resolve().is_relative_to(real_folder)


def _output_name(place: Path) -> Path:
    """A scan of another format keeps its suffix before .laz."""
    name = place.name
    if not is_las(place):
        name += ".laz"
    name = _COPC.sub("", name)  # which the output no longer is
    return place.with_name(name)


def _digest_of_settings(model: SceneModel, keeping: Keeping, options: argparse.Namespace) -> str:
    """Of all that decides the output, apart from the tile."""
    weights = {}
    for name, weight in model.state_dict().items():
        weights[name] = weight.cpu().contiguous()
    flags = keeping, options.confidence, options.unit, options.columns
    digest = hashlib.sha256(save(weights))
    digest.update(model.manifest.to_json().encode())
    digest.update(str(flags).encode())
    if options.vegetation_heights is not None:
        digest.update(str(options.vegetation_heights).encode())
    return digest.hexdigest()


def _warn_of_corrections(records: Iterable[Record]) -> None:
    notes = []
    for record in records:
        if record.get("corrected"):
            notes.append(
                f"{record['output']}: has been corrected since `predict` wrote it, and is skipped. "
                "To classify its tile again, delete it."
            )
    warn_of_first_few(notes)


def _claim(outputs: Outputs, tile: Path, target: Path, resumes: bool) -> None:
    why_not = "exists (--resume skips finished tiles)"
    if resumes:
        why_not = resuming.why_unfinished(target)
    outputs.claim_scan(target, why_not)
    for waveforms, copy in waveform_files(tile, target).items():
        if copy.is_file() and receipts.digest_of(copy) == receipts.digest_of(waveforms):
            continue
        outputs.claim_scan(copy, "exists")


def _is_a_report(path: Path | None) -> bool:
    """The machine that resumes may not have the marks of the one that began."""
    if path is None:
        return False
    with suppress(OSError, ValueError, TypeError, AttributeError):
        records = json.loads(path.read_bytes())
        return all(record.keys() >= _RECORD_KEYS for record in records)
    return False


def _record(result: Classified, classes: Classes) -> Record:
    changes = []
    totals: Counter[int] = Counter()
    for (old, new), count in sorted(result.changes.items()):
        changes.append({"from": old, "to": new, "points": count})
        totals[new] += count
    kept = {}
    for code, count in sorted(result.kept.items()):
        kept[str(max(code, 0))] = count
    return {
        "points": {name: sum(totals[code] for code in codes) for name, codes in classes.items()},
        "kept": kept,
        "copied": result.copied,
        "changes": changes,
        "unit": result.unit or UNSTATED.name,
    }


def _print_summary(report: list[Record], is_saved: bool) -> None:
    changed: Counter[tuple[int, int]] = Counter()
    kept: Counter[int] = Counter()
    for record in report:
        for change in record.get("changes", ()):
            changed[change["from"], change["to"]] += change["points"]
        for code, count in record.get("kept", {}).items():
            kept[int(code)] += count
    has_points = bool(changed or kept)
    if has_points:
        table = _table_of_changes(changed, kept)
        print(aligned(as_percentages(table)))
    outcomes = Counter(record["status"] for record in report)
    if len(report) != 1 or "skipped" in outcomes:
        phrases = []
        for status, count in outcomes.items():
            phrases.append(f"{count:,} {status}")
        listed = ", ".join(phrases) or "none"
        print(f"Tiles: {listed}")
    if has_points and not is_saved:
        print("No classes were saved. Add -o FILE.laz or -o FOLDER for that.")


def _table_of_changes(changed: Counter[tuple[int, int]], kept: Counter[int]) -> list[list[Any]]:
    """A row for each code that points had, and a column for each code that they got."""
    old_codes = set(kept)
    new_codes = set()
    for old, new in changed:
        old_codes.add(old)
        new_codes.add(new)
    columns = sorted(new_codes)
    titles = [f"to {new}" for new in columns]
    header = ["from code", *titles, "kept"]
    rows: list[list[Any]] = [header]
    for old in sorted(old_codes):
        counts = [changed[old, new] for new in columns]
        row = [str(old), *counts, kept[old]]
        rows.append(row)
    return rows
