"""The `data` section of a config, and the data set that it describes."""

from dataclasses import dataclass

from point2vec.datasets.catalog import Columns, Request
from point2vec.datasets.corpus import Corpus, open_corpus
from point2vec.datasets.layouts import recognise
from point2vec.datasets.preparation import Axis
from point2vec.errors import require


@dataclass(frozen=True)
class DataConfig:
    """The data, and how it is batched."""

    data_dir: str | None = None
    """A benchmark's folder or your own; or "generated" (or "generated:COUNT") for the demo's."""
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
    """The files' up axis. By default y for a benchmark, and otherwise the checkpoint's, or y."""
    scale: float | None = None
    """Divide every cloud by this length, not by its own radius, so that its size counts."""
    labels: str | None = None
    """A table such as labels.csv with a file, its class and perhaps its split on each row."""
    columns: Columns = None
    """The columns of x, y and z in text, array and raw binary files that do not say so clearly."""
    label_column: int | str | None = None
    """The text column with each point's part: a header name, or an index from 0 (-1 is last)."""
    val_fraction: float = 0.0
    """Validate on this part of the training split, and leave the test split for `test`."""
    skip_bad_files: bool = False
    """Leave out files of your own folder that cannot be read, with a warning."""
    probes: tuple[str, ...] = ()
    """Labelled folders on which pretraining fits a linear probe at each validation."""

    def __post_init__(self) -> None:
        for name in ("global_batch_size", "batch_size", "eval_batch_size", "scale"):
            value = getattr(self, name)
            require(value is None or value > 0, f"data.{name} must be positive.")
        require((self.num_workers or 0) >= 0, "data.num_workers must not be negative.")
        require(0 <= self.val_fraction < 1, "data.val_fraction must be in [0, 1).")

    def open(self, usual_up_axis: Axis = "y") -> Corpus:
        """Recognise and pack the data. A user's folder has `usual_up_axis` unless one is set."""
        require(self.data_dir, "No data: give --data.data_dir, or try `point2vec fit -c demo`.")
        request = Request(self.variant, self.label_column, self.columns, self.labels)
        catalog = recognise(str(self.data_dir), request)
        up_axis = self.up_axis or ("y" if catalog.is_benchmark else usual_up_axis)
        corpus = open_corpus(catalog, up_axis, self.scale, self.skip_bad_files)
        return corpus.with_validation(self.val_fraction) if self.val_fraction else corpus
