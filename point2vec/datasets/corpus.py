"""A whole data set, packed and ready: its splits, classes and parts."""

from dataclasses import dataclass, replace
from typing import Self

from point2vec.datasets.cache import Packed, pack
from point2vec.datasets.catalog import Catalog, Parts
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.preparation import Axis
from point2vec.datasets.splitting import held_out
from point2vec.errors import require, warn


@dataclass(frozen=True)
class Corpus:
    name: str
    train: CloudSet
    val: CloudSet | None = None
    test: CloudSet | None = None
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None
    up_axis: Axis = "y"
    scale: float | None = None

    def held_out(self, prefer: str) -> CloudSet | None:
        """The "val" or "test" split, or else the other one."""
        first, second = (self.val, self.test) if prefer == "val" else (self.test, self.val)
        return second if first is None else first

    def with_validation(self, fraction: float) -> Self:
        """Move a stratified part of the training split into a validation split."""
        require(self.val is None, "data.val_fraction is set, but the data has a val split.")
        everything = range(len(self.train))
        chosen = held_out([str(i) for i in everything], self.train.labels.tolist(), fraction)
        require(chosen, "data.val_fraction: no class has two clouds, so none can be held out.")
        rest = [index for index in everything if index not in chosen]
        return replace(self, train=self.train.subset(rest), val=self.train.subset(sorted(chosen)))

    def summary(self) -> str:
        splits = {"train": self.train, "val": self.val, "test": self.test}
        facts = [f"{len(clouds):,} {name}" for name, clouds in splits.items() if clouds is not None]
        facts.append(f"{len(self.class_names)} classes" if self.class_names else "unlabelled")
        if self.parts:
            facts.append(f"{len({label for own in self.parts for label in own})} parts")
        facts.append(f"{self.up_axis} up")
        if self.scale:
            facts.append(f"scale {self.scale:g}")
        return f"{self.name}: {', '.join(facts)}"


def pack_all(catalog: Catalog, up_axis: Axis, scale: float | None) -> dict[str, Packed]:
    packed = {split: pack(catalog, split, up_axis, scale) for split in catalog.splits}
    if notes := list(dict.fromkeys(note for split in packed.values() for note in split.warnings)):
        warn(first_few(notes))
    return packed


def first_few(notes: list[str]) -> str:
    more = [f"and {len(notes) - 10} more warnings"] if len(notes) > 10 else []
    return "\n  ".join(notes[:10] + more)


def bad_files(catalog: Catalog, packed: dict[str, Packed]) -> str:
    """All of them in one message, which is empty if there are none."""
    problems = [*catalog.problems, *(one for split in packed.values() for one in split.problems)]
    heading = f"{len(problems)} bad file(s) in {catalog.root}:"
    return "\n  ".join([heading, *problems]) if problems else ""


def open_corpus(
    catalog: Catalog, up_axis: Axis, scale: float | None, skip_bad_files: bool = False
) -> Corpus:
    is_doomed = catalog.problems and not skip_bad_files  # so say it before the slow packing
    packed = {} if is_doomed else pack_all(catalog, up_axis, scale)
    if listing := bad_files(catalog, packed):
        require(not catalog.is_benchmark, f"{listing}\nFetch the data set again.")
        require(
            skip_bad_files,
            f"{listing}\nFix them, or leave them out: --data.skip_bad_files true in `fit`, and "
            "--skip_bad_files elsewhere.",
        )
        warn(f"Left out {listing}")
    sets = {name: split.clouds for name, split in packed.items() if len(split.clouds)}
    require("train" in sets, f"{catalog.root}: has no readable cloud to train on.")
    return Corpus(
        name=catalog.layout + (f" {catalog.variant}" if catalog.variant else ""),
        train=sets["train"],
        val=sets.get("val"),
        test=sets.get("test"),
        class_names=catalog.class_names,
        parts=catalog.parts or _parts_seen(list(packed.values()), catalog),
        up_axis=up_axis,
        scale=scale,
    )


def _parts_seen(splits: list[Packed], catalog: Catalog) -> Parts | None:
    if not any(split.parts_seen for split in splits):
        return None
    classes = range(len(catalog.class_names)) or [-1]
    return tuple(
        tuple(sorted({part for split in splits for part in split.parts_seen.get(label, [])}))
        for label in classes
    )
