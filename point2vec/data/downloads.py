"""The published data sets and weights: where each lies, how to recognise it, and its terms."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

USUAL_FOLDER = Path("data")  # where the shipped configs look

_HUB = "https://huggingface.co/datasets"
_DRIVE = "https://drive.google.com"
_LISTS = (
    "https://raw.githubusercontent.com/kabouzeid/point2vec/"
    "17f8ad80b78017f9fc74986a5b20f453abfca9b5/.metadata/ShapeNet55"
)
_FOLDS = f"{_DRIVE}/drive/folders/1gqvidcQsvdxP_3MdUr424Vkyjb_gt7TW"
_PARTS = "shapenetcore_partanno_segmentation_benchmark_v0_normal"
_HARDEST = "objectdataset_augmentedrot_scale75.h5"
_WEIGHTS = "pre_point2vec-epoch.799-step.64800.ckpt"

_SHAPENET_TERMS = "For non-commercial research only, under the terms at shapenet.org."
_MODELNET_TERMS = "For non-commercial research only, under the terms at modelnet.cs.princeton.edu."
_SCANOBJECTNN_TERMS = (
    "For non-commercial research only. Its owners ask you to fill in their form first, at "
    "hkust-vgd.github.io/scanobjectnn."
)


class Source(NamedTuple):
    name: str  # of the file, also on a mirror
    address: str
    checksum: str | None = None  # ALGORITHM:DIGITS
    place: str | None = None  # of a plain file, within the data set. None for an archive.


@dataclass(frozen=True)
class Download:
    title: str
    target: str  # the folder or file that it becomes
    megabytes: int  # to download, roughly
    terms: str
    sources: tuple[Source, ...]
    mark: str | None = None  # a pattern for something that lies at the top of the folder
    counts: dict[str, int] = field(default_factory=dict)  # as `inspect` finds them
    lists: tuple[Source, ...] = ()  # of the splits, for an archive that has none

    def differences(self, counts: dict[str, int]) -> str:
        """How a copy's counts differ from the published ones. Empty if they do not."""
        differences = []
        for name, published in self.counts.items():
            if counts.get(name) != published:
                count = counts.get(name, 0)
                differences.append(f"{count:,} {name} and not {published:,}")
        return ", ".join(differences)


def _one_file(address: str, checksum: str | None = None, place: str | None = None) -> tuple[Source]:
    name = address.rpartition("/")[2]
    return (Source(name, address, checksum, place),)


DOWNLOADS = {
    "shapenet55": Download(
        "ShapeNet55 (Chang et al., 2015), with its split lists",
        "ShapeNet55",
        8368,
        _SHAPENET_TERMS,
        (Source("ShapeNet55.zip", f"{_DRIVE}/uc?id=1jUB5yD7DP97-EqqU2A9mmr61JpNwZBVK"),),
        "shapenet_pc",
        {"train": 41_952, "test": 10_518},
        tuple(
            Source(f"{name}.txt", f"{_LISTS}/{name}.txt", place=f"{name}.txt")
            for name in ("train", "test", "train_25", "train_50", "train_75")
        ),
    ),
    "modelnet40": Download(
        "ModelNet40 (Wu et al., 2015), in HDF5",
        "modelnet40_ply_hdf5_2048",
        440,
        _MODELNET_TERMS,
        _one_file(
            f"{_HUB}/Msun/modelnet40/resolve/main/modelnet40_ply_hdf5_2048.zip",
            "sha256:f01b8189281fae5790e39deb9f3eca86e446b771bdc665c6ad05f28d039b20e7",
        ),
        "shape_names.txt",
        {"train": 9840, "test": 2468},
    ),
    "modelnet40_resampled": Download(
        "ModelNet40 (Wu et al., 2015), resampled and with normals",
        "modelnet40_normal_resampled",
        1700,
        _MODELNET_TERMS,
        _one_file(
            f"{_HUB}/Pointcept/modelnet40_normal_resampled-compressed/resolve/main/"
            "modelnet40_normal_resampled.tar.gz",
            "md5:46ed374f8ef5f7504ec4870298772ac2",
        ),
        "modelnet40_shape_names.txt",
        {"train": 9843, "test": 2468},
    ),
    "scanobjectnn": Download(
        "ScanObjectNN (Uy et al., 2019), its usual variant PB-T50-RS",
        "ScanObjectNN",
        316,
        _SCANOBJECTNN_TERMS,
        tuple(
            Source(
                f"{split}_{_HARDEST}",
                f"{_HUB}/cminst/ScanObjectNN/resolve/main/main_split/{split}_{_HARDEST}",
                f"sha256:{digits}",
                f"main_split/{split}_{_HARDEST}",
            )
            for split, digits in (
                ("training", "bd1ebda43155b112fac0ec9335723e66c4885449022002a2a8d370b56376eed5"),
                ("test", "f23822ee2f1e1d18331e91334d74adb10c8718d72d503bfa76ebe0a9348a7ea1"),
            )
        ),
        "main_split",
        {"train": 11_416, "test": 2882},
    ),
    "scanobjectnn_all": Download(
        "ScanObjectNN (Uy et al., 2019), all variants",
        "ScanObjectNN/h5_files",
        13_000,
        _SCANOBJECTNN_TERMS,
        _one_file(
            "https://hkust-vgd.ust.hk/scanobjectnn/h5_files.zip",
            "md5:36876af479f9ad39abad5ebcd89038dd",
        ),
        "main_split",
        {"train": 11_416, "test": 2882},
    ),
    "fewshot": Download(
        "The few-shot folds of ModelNet40 (Yu et al., 2022)",
        "ModelNetFewshot",
        2100,
        _MODELNET_TERMS,
        (Source("ModelNetFewshot.zip", _FOLDS),),
        "*way_*shot",
        {"folds": 40, "points a cloud": 8192},
    ),
    "shapenetpart": Download(
        "ShapeNetPart (Chang et al., 2015; labels by Yi et al., 2016)",
        _PARTS,
        710,
        _SHAPENET_TERMS,
        _one_file(
            f"{_HUB}/cminst/ShapeNet/resolve/main/{_PARTS}.zip",
            "sha256:0e26411700bae2da38ee8ecc719ba4db2e6e0133486e258665952ad5dfced0fe",
        ),
        "synsetoffset2category.txt",
        {"train": 13_998, "test": 2874},
    ),
    "modelnet_c": Download(
        "ModelNet-C (Ren et al., 2022)",
        "modelnet_c",
        1100,
        _MODELNET_TERMS,
        (Source("modelnet_c.zip", f"{_DRIVE}/uc?id=1KE6MmXMtfu_mgxg4qLPdEwVD5As8B0rm"),),
        "clean.h5",
        {"clouds": 36 * 2468},
    ),
    "pretrained": Download(
        "The original's pretrained point2vec (Abou Zeid et al., 2023)",
        _WEIGHTS,
        450,
        "It was trained on ShapeNet, which is for non-commercial research only.",
        _one_file(
            f"https://github.com/kabouzeid/point2vec/releases/download/paper/{_WEIGHTS}", place=""
        ),
    ),
}
# A word in a path's name, and what it shows the path to mean. The first one that fits counts.
_WORDS = {
    "fewshot": "fewshot",
    "modelnet_c": "modelnet_c",
    "resampled": "modelnet40_resampled",
    "modelnet": "modelnet40",
    "scanobjectnn": "scanobjectnn",
    "partanno": "shapenetpart",
    "shapenetpart": "shapenetpart",
    "shapenet": "shapenet55",
}


def meant_by(path: Path) -> str | None:
    """The download that a path is named after."""
    if path.suffix:
        return "pretrained" if path.name == _WEIGHTS else None
    spelling = path.name.lower().replace("-", "_")
    spelling = spelling.replace("few_shot", "fewshot")
    for word, name in _WORDS.items():
        if word in spelling:
            return name
    return None


def is_there(target: Path) -> bool:
    """A folder with hidden files only, such as .gitkeep, is still waiting for its data."""
    if target.is_dir():
        return any(target.glob("[!.]*"))
    return target.is_file()


def how_to_get(path: Path, name: str | None = None) -> str:
    """What to add to a message about missing or incomplete data. Empty for a user's own data."""
    name = name or meant_by(path)
    if name is None:
        return ""
    folder = path.parent
    command = f"point2vec download {name}"
    if folder != USUAL_FOLDER:
        command += f" --to {shlex.quote(str(folder))}"
    target = folder / DOWNLOADS[name].target
    is_downloaded = is_there(target)
    if is_downloaded and target == path:
        return f"\nTo get it again, move {target} away, and run: {command}"
    if is_downloaded:
        return f"\nDid you mean {target}?"
    if target == path:
        return f"\nTo get it, run: {command}"
    return f"\nTo get it as {target}, run: {command}"
