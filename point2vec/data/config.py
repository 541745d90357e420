"""The `data` section of a config."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from point2vec.cloud import SIZE, STANDARD, Channel, Parts, channel_names
from point2vec.data.preprocessing import SCENE_SCALE, Axis, Preprocessing
from point2vec.formats.base import Columns
from point2vec.utils.errors import require

PROCEDURAL, SIMULATED = "procedural", "simulated"
Classes = Mapping[str, Sequence[int]]
REST = "other codes"  # the class that we add for all that the user's classes leave out
EXAMPLE_CLASSES = "--data.classes '{other: [1], ground: [2], vegetation: [5, 3, 4], building: [6]}'"
_OF_OBJECTS = (
    *("variant", "scale", "labels", "probes", "drop_strays"),
    *("balanced", "label_fraction", "target", "with_size"),
)


@dataclass(frozen=True)
class DataConfig:
    """The data, and how it is batched."""

    data_dir: str | None = None
    """A benchmark's folder or your own. "procedural" is endless random shapes to pretrain on,
    "simulated" is endless labelled airborne scans, and
    "generated" or "generated:COUNT" is the demo's labelled shapes."""
    variant: str | None = None
    """ShapeNet55: train_25, train_50 or train_75. ScanObjectNN: such as OBJ-BG or split1/PB-T25."""
    global_batch_size: int = 32
    """Clouds an optimizer step, divided over devices, nodes and gradient accumulation."""
    batch_size: int | None = None
    """Clouds a training batch on each device. When given, it wins over global_batch_size."""
    eval_batch_size: int = 32
    """Clouds a validation or test batch on each device."""
    num_workers: int | None = None
    """Loader processes a device. By default none on a CPU. On a GPU they follow the cores."""
    up_axis: Axis | None = None
    """The files' up axis. By default y for a benchmark, and otherwise the checkpoint's, or y.
    For LAS, E57 and scenes it is z. Choose any for objects in unknown poses."""
    scale: float | None = None
    """Divide every cloud by this length, not by its own radius, so that its size counts."""
    drop_strays: bool | None = None
    """Keep stray points from the encoder. By default on for your own clouds. A benchmark is
    filtered only if the checkpoint was trained so."""
    balanced: bool = False
    """Draw every class equally often in training, however few clouds it has."""
    label_fraction: float | None = None
    """Train on only this share of each class's clouds, drawn by the seed."""
    labels: str | None = None
    """A table such as labels.csv with a file, its class and perhaps its split on each row."""
    target: str | None = None
    """The header of a column of numbers in data.labels, to predict in place of a class."""
    with_size: bool = False
    """Let an object's size count for its class. It always counts for data.target."""
    columns: Columns = None
    """The columns of x, y and z in text, array and raw binary files that do not say so clearly."""
    label_column: int | str | None = None
    """The text column with each point's part: a header name, or an index from 0 (-1 is last).
    For scenes, the column or field with the codes, if it is not the classification."""
    channels: tuple[str, ...] | None = None
    """What the model sees beside xyz: color, normal, intensity, returns, or a field's name.
    By default those of the checkpoint, or none."""
    voxel_size: float | None = None
    """Makes the files scenes: they are thinned to voxels of this many metres and cut into crops."""
    classes: dict[str, int | tuple[int, ...]] | None = None
    """For scenes: each class's codes, such as {ground: [2], vegetation: [5, 3, 4]}. A prediction
    is written as its class's first code, and as 1 for what is of no class."""
    fully_labelled: bool = False
    """For scenes: take 0 and 1 for labels even in a tile that seems labelled in places only."""
    unit: Literal["m", "ft", "cm", "mm"] | None = None
    """For scenes: the unit of files that state none. By default m, if that is plausible."""
    labels_per_class: int | None = None
    """For scenes: train on only this many labelled points of each class, drawn by the seed."""
    val_fraction: float = 0.0
    """Validate on this part of the training split, and leave the test split for `test`."""
    skip_bad_files: bool = False
    """Leave out files of your own folder that cannot be read, with a warning."""
    probes: tuple[str, ...] = ()
    """Labelled folders on which pretraining fits a linear probe at each validation."""

    def __post_init__(self) -> None:
        batch_sizes = "global_batch_size", "batch_size", "eval_batch_size"
        for name in (*batch_sizes, "scale", "voxel_size", "labels_per_class"):
            value = getattr(self, name)
            require(value is None or value > 0, f"data.{name} must be positive.")
        require((self.num_workers or 0) >= 0, "data.num_workers must not be negative.")
        if self.label_fraction is not None:
            require(0 < self.label_fraction <= 1, "data.label_fraction must be in (0, 1].")
        require(0 <= self.val_fraction < 1, "data.val_fraction must be in [0, 1).")
        require(
            str(self.label_column).lower() not in self.channel_names,
            "data.channels must not name data.label_column: a model would learn to copy it.",
        )
        if self.target is not None:
            self.refuse(("balanced",), "classes, and not for data.target")
        if self.classes is not None:
            codes_of(self.classes)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return channel_names(self.channels or ())

    @property
    def class_codes(self) -> dict[str, tuple[int, ...]] | None:
        classes = self.classes
        return None if classes is None else dict(zip(classes, codes_of(classes), strict=True))

    @property
    def is_generated(self) -> bool:
        return str(self.data_dir).partition(":")[0] == "generated"

    @property
    def root(self) -> Path:
        return Path(str(self.data_dir)).expanduser()

    @property
    def exists(self) -> bool:
        return self.is_generated or self.root.is_dir()

    def preprocessing(self, usual: Preprocessing, is_benchmark: bool = False) -> Preprocessing:
        """Our settings, and those of `usual`, such as a model's, where ours are silent.

        Benchmarks and built-in shapes are y up, and only `any` still holds for them. That their
        stray points are kept says nothing of the clouds that a user will bring.
        """
        usual_axis: Axis = "y" if is_benchmark and usual.up_axis != "any" else usual.up_axis
        up_axis = self.up_axis or usual_axis
        scale = self.scale or usual.scale
        if voxel_size := self.voxel_size or usual.voxel_size:
            self.refuse(_OF_OBJECTS, "objects, and data.voxel_size makes these files scenes")
            scale = SCENE_SCALE * voxel_size
        drops = usual.drop_strays if self.drop_strays is None else self.drop_strays
        channels = usual.channels if self.channels is None else self._channels_after(usual)
        if (self.with_size or self.target) and STANDARD[SIZE] not in channels:
            channels = (*channels, STANDARD[SIZE])
        las_is_z_up = is_benchmark or (usual.las_is_z_up and self.up_axis is None)
        drops = (drops or None) if is_benchmark else drops
        return Preprocessing(
            usual.num_points, up_axis, scale, channels, voxel_size, drops, las_is_z_up
        )

    def _channels_after(self, usual: Preprocessing) -> tuple[Channel, ...]:
        """Those that weights were trained with keep their place and their scaling."""
        for name in usual.channel_names:
            require(
                name in (*self.channel_names, SIZE),
                f"data.channels lacks {name}, which the model has. "
                "Keep it: files without it still work.",
            )
        new = [name for name in self.channel_names if name not in usual.channel_names]
        return (*usual.channels, *(STANDARD.get(name, Channel(name, (), ())) for name in new))

    def require_no_probes_unless(self, is_pretraining: bool) -> None:
        require(is_pretraining or not self.probes, "data.probes is for pretraining only.")

    def refuse(self, names: tuple[str, ...], meant_for: str) -> None:
        for name in names:
            require(getattr(self, name) in (None, False, ()), f"data.{name} is for {meant_for}.")


def codes_of(classes: Mapping[str, int | Sequence[int]]) -> Parts:
    """In the order given, since a prediction is written as its class's first code."""
    codes = tuple((own,) if isinstance(own, int) else tuple(own) for own in classes.values())
    require(
        len(codes) > 1 and all(codes),
        f"data.classes needs two or more classes, each with its codes, as in {EXAMPLE_CLASSES}.",
    )
    for code, count in Counter(code for own in codes for code in own).items():
        require(0 <= code < 2**31, f"data.classes has the code {code}, which is out of range.")
        require(count == 1, f"data.classes has the code {code} twice.")
    return codes


def with_rest(classes: Classes) -> dict[str, tuple[int, ...]]:
    """With a class that is written as 1, if that code is free."""
    own = {name: tuple(codes) for name, codes in classes.items()}
    return own if any(1 in codes for codes in own.values()) else own | {REST: (1,)}


def as_in_model(given: Classes | None, of_model: Classes | None) -> Any:
    """The classes that the user gives, with the one that was added when the model was made."""
    return of_model if not given or with_rest(given) == of_model else given
