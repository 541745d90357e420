"""The `data` section of a config, and the data set that it describes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from point2vec.channels import channel_names, fit_channels
from point2vec.datasets import scene_folder
from point2vec.datasets.catalog import Request
from point2vec.datasets.class_codes import codes_of
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.corpus import Corpus, open_corpus
from point2vec.datasets.layouts import recognise
from point2vec.datasets.preparation import SCENE_SCALE, Axis, Preparation, Preprocessing
from point2vec.datasets.procedural.shape_set import NAME as PROCEDURAL
from point2vec.datasets.procedural.shape_set import ProceduralSet
from point2vec.datasets.scene_set import SceneSet
from point2vec.errors import require
from point2vec.formats import Columns
from point2vec.scenes.reading import TileRecipe

_OF_OBJECTS = ("variant", "scale", "labels", "probes", "drop_strays", "balanced", "label_fraction")
_OF_FILES = ("variant", "scale", "labels", "columns", "label_column", "channels", "val_fraction")
_OF_SCENES = ("voxel_size", "classes", "labels_per_class")


@dataclass(frozen=True)
class DataConfig:
    """The data, and how it is batched."""

    data_dir: str | None = None
    """A benchmark's folder or your own. "procedural" is endless random shapes to pretrain on, and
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
    """Loader processes a device. By default none on a CPU, and up to 4 on a GPU."""
    up_axis: Axis | None = None
    """The files' up axis. By default y for a benchmark, and otherwise the checkpoint's, or y.
    For scenes it is z. Choose any for objects in unknown poses."""
    scale: float | None = None
    """Divide every cloud by this length, not by its own radius, so that its size counts."""
    drop_strays: bool | None = None
    """Keep stray points from the encoder. By default as in the checkpoint, or else off."""
    balanced: bool = False
    """Draw every class equally often in training, however few clouds it has."""
    label_fraction: float | None = None
    """Train on only this share of each class's clouds, drawn by the seed."""
    labels: str | None = None
    """A table such as labels.csv with a file, its class and perhaps its split on each row."""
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
    """For scenes: each class's codes, such as {ground: [2], vegetation: [5, 3, 4]}. Other codes
    are ignored. A prediction is written as its class's first code."""
    labels_per_class: int | None = None
    """For scenes: train on only this many labelled points of each class, drawn by the seed."""
    val_fraction: float = 0.0
    """Validate on this part of the training split, and leave the test split for `test`."""
    skip_bad_files: bool = False
    """Leave out files of your own folder that cannot be read, with a warning."""
    probes: tuple[str, ...] = ()
    """Labelled folders on which pretraining fits a linear probe at each validation."""

    def __post_init__(self) -> None:
        for name in (
            "global_batch_size",
            "batch_size",
            "eval_batch_size",
            "scale",
            "voxel_size",
            "labels_per_class",
        ):
            value = getattr(self, name)
            require(value is None or value > 0, f"data.{name} must be positive.")
        require((self.num_workers or 0) >= 0, "data.num_workers must not be negative.")
        require(
            self.label_fraction is None or 0 < self.label_fraction <= 1,
            "data.label_fraction must be in (0, 1].",
        )
        require(0 <= self.val_fraction < 1, "data.val_fraction must be in [0, 1).")
        require(
            str(self.label_column).lower() not in self.channel_names,
            "data.channels must not name data.label_column: a model would learn to copy it.",
        )
        if self.classes is not None:
            codes_of(self.classes)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return channel_names(self.channels or ())

    def preparation(self, up_axis: Axis) -> Preparation:
        return Preparation(up_axis, self.scale, self.channel_names, bool(self.drop_strays))

    def open(self, usual_up_axis: Axis = "y") -> Corpus[CloudSet]:
        """Recognise and pack objects. A user's folder has `usual_up_axis` unless one is set."""
        require(self.data_dir, "No data: give --data.data_dir, or try `point2vec fit -c demo`.")
        self.refuse(_OF_SCENES, "scenes. Start from -c pretrain_scenes or -c segment_scenes")
        request = Request(
            self.variant, self.label_column, self.columns, self.labels, self.channel_names
        )
        catalog = recognise(str(self.data_dir), request)
        up_axis = self.up_axis or ("y" if catalog.is_benchmark else usual_up_axis)
        corpus = open_corpus(catalog, self.preparation(up_axis), self.skip_bad_files)
        return corpus.with_validation(self.val_fraction) if self.val_fraction else corpus

    def open_for(self, model: Preprocessing) -> Corpus[CloudSet]:
        """Objects as a trained model needs them. Only the up axis may differ from its own."""
        return replace(
            self,
            up_axis="any" if model.up_axis == "any" else self.up_axis,
            scale=model.scale,
            channels=model.channel_names,
            drop_strays=model.drop_strays,
        ).open(model.up_axis)

    def open_scenes(self, usual_up_axis: Axis = "z") -> Corpus[SceneSet]:
        require(self.data_dir, "No data: give --data.data_dir, a folder of tiles.")
        self.refuse(_OF_OBJECTS, "objects, and data.voxel_size makes these files scenes")
        require(self.classes or not self.labels_per_class, "data.labels_per_class needs classes.")
        assert self.voxel_size is not None
        root, up_axis = Path(str(self.data_dir)).expanduser(), self.up_axis or usual_up_axis
        require(up_axis != "any", "A scene must have an up axis: x, y or z.")
        names = self.channel_names
        recipe = TileRecipe(self.voxel_size, up_axis, names, self.columns, self.label_column)
        files = scene_folder.find_tiles(root, self.val_fraction)
        sets = scene_folder.open_tiles(root, files, recipe, self.skip_bad_files)
        class_names, codes = tuple(self.classes or ()), None
        if self.classes is not None:
            codes = codes_of(self.classes)
            sets = scene_folder.with_classes(sets, class_names, codes, self.labels_per_class)
        return Corpus(
            "scenes",
            sets["train"],
            sets.get("val"),
            sets.get("test"),
            class_names,
            codes,
            up_axis,
            SCENE_SCALE * self.voxel_size,
            fit_channels(names, sets["train"].sample_attributes(names)),
            self.voxel_size,
        )

    def open_any(self, usual_up_axis: Axis, seed: int) -> Corpus[Any]:
        if self.voxel_size is not None:
            return self.open_scenes(usual_up_axis)
        if self.data_dir == PROCEDURAL:
            return self._open_procedural()
        return self.open(usual_up_axis).with_label_fraction(self.label_fraction, seed)

    def _open_procedural(self) -> Corpus[ProceduralSet]:
        self.refuse(
            (*_OF_FILES, *_OF_SCENES, "label_fraction"),
            "files, and the procedural shapes have none",
        )
        require(self.up_axis in (None, "y", "any"), "The procedural shapes are y up, or any.")
        how = self.preparation(self.up_axis or "y")
        train, val = ProceduralSet(how), ProceduralSet(how, is_held_out=True)
        return Corpus(PROCEDURAL, train, val, up_axis=how.up_axis, drop_strays=how.drop_strays)

    def refuse(self, names: tuple[str, ...], meant_for: str) -> None:
        for name in names:
            require(getattr(self, name) in (None, False, ()), f"data.{name} is for {meant_for}.")
