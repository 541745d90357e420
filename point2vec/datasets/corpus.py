"""A whole data set, packed and ready: its splits, classes and parts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from point2vec.channels import Channel, fit_channels
from point2vec.datasets.cache import Packed, pack
from point2vec.datasets.catalog import Catalog, Parts
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.preparation import Axis, Preparation
from point2vec.datasets.procedural.shape_set import ProceduralSet
from point2vec.datasets.scene_set import SceneSet
from point2vec.datasets.splitting import held_out, stratified_share
from point2vec.errors import require, warn

Split = TypeVar("Split", CloudSet, SceneSet, ProceduralSet)


@dataclass(frozen=True)
class Corpus(Generic[Split]):
    name: str
    train: Split
    val: Split | None = None
    test: Split | None = None
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None
    up_axis: Axis = "y"
    scale: float | None = None
    channels: tuple[Channel | str, ...] = ()
    voxel_size: float | None = None
    drop_strays: bool = False

    def held_out(self, prefer: str) -> Split | None:
        """The "val" or "test" split, or else the other one."""
        first, second = (self.val, self.test) if prefer == "val" else (self.test, self.val)
        return second if first is None else first

    def with_validation(self: "Corpus[CloudSet]", fraction: float) -> "Corpus[CloudSet]":
        """Move a stratified part of the training split into a validation split."""
        require(self.val is None, "data.val_fraction is set, but the data has a val split.")
        everything = range(len(self.train))
        chosen = held_out([str(i) for i in everything], self.train.labels.tolist(), fraction)
        require(chosen, "data.val_fraction: no class has two clouds, so none can be held out.")
        rest = [index for index in everything if index not in chosen]
        return replace(self, train=self.train.subset(rest), val=self.train.subset(sorted(chosen)))

    def with_label_fraction(
        self: "Corpus[CloudSet]", fraction: float | None, seed: int
    ) -> "Corpus[CloudSet]":
        if fraction is None:
            return self
        return replace(
            self, train=self.train.subset(stratified_share(self.train.labels, fraction, seed))
        )

    def summary(self) -> str:
        splits = {"train": self.train, "val": self.val, "test": self.test}
        facts = [
            of.describe(name) if isinstance(of, SceneSet) else f"{len(of):,} {name}"
            for name, of in splits.items()
            if of is not None
        ]
        facts.append(f"{len(self.class_names)} classes" if self.class_names else "unlabelled")
        if self.parts and not self.voxel_size:
            facts.append(f"{len({label for own in self.parts for label in own})} parts")
        facts.append("in any pose" if self.up_axis == "any" else f"{self.up_axis} up")
        if self.voxel_size:
            facts.append(f"voxels of {self.voxel_size:g} m")
        elif self.scale:
            facts.append(f"scale {self.scale:g}")
        return f"{self.name}: {', '.join(facts)}"


def pack_all(catalog: Catalog, how: Preparation) -> dict[str, Packed]:
    packed = {split: pack(catalog, split, how) for split in catalog.splits}
    if notes := list(dict.fromkeys(note for split in packed.values() for note in split.warnings)):
        warn(first_few(notes))
    return packed


def first_few(notes: list[str]) -> str:
    more = [f"and {len(notes) - 10} more warnings"] if len(notes) > 10 else []
    return "\n  ".join(notes[:10] + more)


def bad_files(catalog: Catalog, packed: dict[str, Packed]) -> list[str]:
    return [*catalog.problems, *(one for split in packed.values() for one in split.problems)]


def list_problems(root: Path, problems: list[str]) -> str:
    return "\n  ".join([f"{len(problems)} bad file(s) in {root}:", *problems])


def require_no_bad_files(root: Path, problems: list[str], skip_bad_files: bool) -> None:
    if problems:
        require(
            skip_bad_files,
            f"{list_problems(root, problems)}\nFix them, or leave them out: "
            "--data.skip_bad_files true in `fit`, and --skip_bad_files elsewhere.",
        )
        warn(f"Left out {list_problems(root, problems)}")


def open_corpus(
    catalog: Catalog, how: Preparation, skip_bad_files: bool = False
) -> Corpus[CloudSet]:
    is_doomed = catalog.problems and not skip_bad_files  # so say it before the slow packing
    packed = {} if is_doomed else pack_all(catalog, how)
    problems = bad_files(catalog, packed)
    require(
        not (problems and catalog.is_benchmark),
        list_problems(catalog.root, problems) + catalog.how_to_get,
    )
    require_no_bad_files(catalog.root, problems, skip_bad_files)
    sets = {name: split.clouds for name, split in packed.items() if len(split.clouds)}
    require("train" in sets, f"{catalog.root}: has no readable cloud to train on.")
    return Corpus(
        name=catalog.layout + (f" {catalog.variant}" if catalog.variant else ""),
        train=sets["train"],
        val=sets.get("val"),
        test=sets.get("test"),
        class_names=catalog.class_names,
        parts=catalog.parts or _parts_seen(list(packed.values()), catalog),
        up_axis=how.up_axis,
        scale=how.scale,
        drop_strays=how.drop_strays,
        channels=fit_channels(how.channels, sets["train"].sample_attributes(how.channels)),
    )


def _parts_seen(splits: list[Packed], catalog: Catalog) -> Parts | None:
    if not any(split.parts_seen for split in splits):
        return None
    classes = range(len(catalog.class_names)) or [-1]
    return tuple(
        tuple(sorted({part for split in splits for part in split.parts_seen.get(label, [])}))
        for label in classes
    )
