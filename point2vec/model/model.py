"""The model that users hold."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from point2vec.cloud import Channel, Cloud, count_columns
from point2vec.data.batches import Batch, CloudLike, as_cloud, make_batch
from point2vec.data.preprocessing import Axis, Preprocessing
from point2vec.model.loading import ModelFile, read_model_file
from point2vec.model.manifest import MANIFEST_KEY, Manifest
from point2vec.model.seen import TrainingRecord, spread_out
from point2vec.model.unknown import Unknown
from point2vec.nn.encoder import Encoder, interpolate
from point2vec.nn.fast.layers import QUERIES_AT_ONCE
from point2vec.nn.heads import Segmenter
from point2vec.utils.cpu import adapt_spinning
from point2vec.utils.errors import Point2VecWarning, UserError, require
from point2vec.utils.files import replacing

UNKNOWN = "unknown"
Clouds = CloudLike | Sequence[CloudLike]


def load(
    path: str | PathLike[str],
    device: str | torch.device = "cpu",
    *,
    up_axis: Axis | None = None,
    encoder: type[Encoder] | str | None = None,
    drop_strays: bool | None = None,
    teacher: bool = False,
) -> "Model":
    """Open a checkpoint, a safetensors export or a published file, in evaluation mode.

    `path` may also be the name of a model that ships, or `hf://OWNER/REPO/FILE`.
    `up_axis` is that of the clouds that you will pass, if it is not that of the training data.
    It is `any` for objects in unknown poses.
    `drop_strays=False` lets stray points reach the encoder, which by default they do not.
    `encoder` is the class or import path of your own encoder, if the model was trained with one.
    `teacher=True` takes the EMA teacher's weights from a checkpoint, in place of the student's.
    """
    stored = read_model_file(path, encoder)
    if teacher:
        stored = stored.with_teacher()
    return build(stored, up_axis, drop_strays).to(usable_device(device))


def build(
    stored: ModelFile, up_axis: Axis | None = None, drop_strays: bool | None = None
) -> "Model":
    stored, trained = stored.merged(), stored.manifest.preprocessing
    how = trained if drop_strays is None else replace(trained, drop_strays=drop_strays)
    manifest = replace(stored.manifest, preprocessing=how.told(up_axis))
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's draws alone
        model = _model_class(manifest)(manifest)
    stored.load_into(model.encoder, "encoder")
    if model.head is not None:
        stored.load_into(model.head, "head")
    model.seen, model.checks_up_axis = stored.seen, up_axis != trained.up_axis
    if manifest.task == "classify":
        model.unknown = stored.seen.unknown(model.head.shape_width)
    return model.eval()


def _model_class(manifest: Manifest) -> type["Model"]:
    if not manifest.is_for_scenes:
        return Model
    from point2vec.scenes.model import SceneModel  # scenes build on this module

    return SceneModel


def usable_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(
            f"The device {name} cannot be used: {str(error).splitlines()[0]}"
        ) from error


class Model(nn.Module):
    """An encoder, its head if it has one, and the preprocessing that they were trained with.

    A cloud is an (N, 3) array or tensor in any position and unit, or a file's path. `clouds` is
    one cloud, a (B, N, 3) array, or a list of clouds of any sizes. A model with channels takes
    them from a file, or from the attributes of a `Cloud`. A scene's array must be in metres.
    """

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        self.manifest = manifest
        self.encoder, self.head = manifest.build()
        self.seen = TrainingRecord()
        self.unknown: Unknown | None = None
        self.checks_up_axis = True

    @property
    def task(self) -> str:
        """`pretrain`, `classify`, `regress`, `segment` or `segment_scenes`."""
        return self.manifest.task

    @property
    def class_names(self) -> list[str]:
        """A classifier's or a scene model's classes, a segmenter's categories, or a target."""
        return list(self.manifest.class_names)

    def forward(self, points: Tensor, categories: Tensor | None = None) -> Tensor:
        """Preprocessed points (B, N, 3 + C) -> embeddings, or class or part logits."""
        self.manifest.require_objects("`forward`")
        return self.manifest.preprocessing.over_poses(
            partial(self._in_one_pose, categories), points
        )

    def _in_one_pose(self, categories: Tensor | None, points: Tensor) -> Tensor:
        if self.head is None:
            return self.encoder.embed(points)
        if not isinstance(self.head, Segmenter):
            return self.head(self.encoder, points)
        if categories is None:
            categories = points.new_full(points.shape[:1], self._category(None), dtype=torch.int64)
        return self.head(self.encoder, points, categories)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a `.safetensors` file, which `point2vec.load` opens."""
        target = Path(path).expanduser()
        require(
            target.suffix.lower() == ".safetensors", f"{target}: its name must end in .safetensors."
        )
        weights = {name: weight.cpu().contiguous() for name, weight in self.state_dict().items()}
        weights |= self.seen.to_tensors()
        with replacing(target) as draft:
            draft.write_bytes(save(weights, {MANIFEST_KEY: self.manifest.to_json()}))

    def preprocess(self, clouds: Clouds) -> np.ndarray:
        """The sampled, normalised points that `forward` and an ONNX export take: (B, N, 3 + C)."""
        return self._for_each(clouds, lambda points: points, batch_size=32, runs_network=False)

    def embed(self, clouds: Clouds, batch_size: int = 32) -> np.ndarray:
        """One vector for each cloud: float32 (B, D)."""
        embed = partial(self.manifest.preprocessing.over_poses, self.encoder.embed)
        return self._for_each(clouds, embed, batch_size)

    def logits(self, clouds: Clouds, batch_size: int = 32) -> np.ndarray:
        """A classifier's scores: float32 (B, classes), in the order of `class_names`."""
        self._require_task("classify", "logits")
        return self.answers(clouds, batch_size)[:, :-1].copy()

    def predict(self, clouds: Clouds, batch_size: int = 32) -> list[str] | np.ndarray:
        """Each cloud's class, which is "unknown" for one that is unlike the training data.

        A model of numbers gives float32 (B,).
        """
        if self.task == "regress":
            return self._for_each(clouds, self, batch_size)[:, 0]
        answers = self.answers(clouds, batch_size)
        return [UNKNOWN if row[-1] else self.class_names[row[:-1].argmax()] for row in answers]

    def answers(self, clouds: Clouds, batch_size: int = 32) -> np.ndarray:
        """The logits, and in one more column whether the cloud is unknown. Internal."""
        self._require_task("classify", "predict")
        listed = _as_list(clouds)
        self.check_up_axis(spread_out(listed))
        return self._for_each(listed, lambda x: torch.column_stack(self.judge(x)), batch_size)

    def judge(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward`, and whether each cloud is unknown. Internal."""

        def both(posed: Tensor) -> Tensor:
            return torch.cat(self._logits_and_embeddings(posed), dim=1)

        found, classes = self.manifest.preprocessing.over_poses(both, points), len(self.class_names)
        logits, embeddings = found[:, :classes], found[:, classes:]
        if self.unknown is None:
            return logits, torch.zeros_like(logits[:, 0])
        return logits, self.unknown(embeddings)

    def _logits_and_embeddings(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings are of the kind that `seen` holds."""
        pooled, embeddings = self.head.pool_twice(self.encoder, points, bool(self.seen.is_early))
        return self.head.layers(pooled), embeddings

    def with_channels(self, channels: tuple[Channel, ...]) -> "Model":
        """A copy whose encoder takes these channels too, and ignores them. Internal."""
        how = self.manifest.preprocessing
        if channels == how.channels:
            return self
        wider = copy.deepcopy(self)
        wider.encoder.add_channels(count_columns(channels) - count_columns(how.channels))
        wider.manifest = replace(self.manifest, preprocessing=replace(how, channels=channels))
        return wider

    @torch.no_grad()
    def check_up_axis(self, clouds: Iterable[CloudLike]) -> None:
        """Refuse clouds that look more like a classifier's training clouds when they are turned."""
        how = self.manifest.preprocessing
        if not self.checks_up_axis or not len(self.seen.embeddings) or how.up_axis == "any":
            return
        other: Axis = "z" if how.up_axis == "y" else "y"
        device, pairs = self._ready_for("A class"), []
        # Whatever else is wrong with a cloud is reported when it is classified.
        with warnings.catch_warnings(action="ignore", category=Point2VecWarning):
            for cloud in clouds:
                with suppress(UserError):
                    both = [sample_one(cloud, one, device)[1] for one in (how, how.told(other))]
                    pairs.append(self._logits_and_embeddings(torch.cat(both)))
        if pairs:
            logits, (as_read, turned) = (torch.stack(of, dim=1) for of in zip(*pairs, strict=True))
            differs = logits[0].argmax(1) != logits[1].argmax(1)
            if self.unknown is not None:  # an object of another class is no better on its side
                differs &= ~self.unknown(turned)
            self.seen.check_up_axis(as_read, turned, differs, (how.up_axis, other))

    @torch.no_grad()
    def embed_patches(self, cloud: CloudLike) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's feature, float32 (P, C), and the row of the cloud at its centre, (P,)."""
        queries, points = self._one(cloud)
        centres, features = self._patches(points)
        rows = [(queries - centre).square().sum(1).argmin() for centre in centres]
        return _array(features), torch.stack(rows).cpu().numpy()

    @torch.no_grad()
    def embed_points(self, cloud: CloudLike) -> np.ndarray:
        """A feature for each input point, from its three nearest patches: float32 (N, C)."""
        queries, points = self._one(cloud)
        return interpolate_all(*self._patches(points), queries)

    @torch.no_grad()
    def segment(self, cloud: CloudLike, category: str | int | None = None) -> np.ndarray:
        """A segmenter's part label for each input point: int64 (N,).

        `category` is one of `class_names`, or its index. A model with one category needs none.
        A model of scenes gives each point the first code of its class, and takes no category.
        """
        self._require_task("segment", "segment")
        assert isinstance(self.head, Segmenter)
        index = self._category(category)
        queries, points = self._one(cloud)
        head, over_poses = self.head, self.manifest.preprocessing.over_poses
        compute = partial(head.logits_of, self.encoder, index)
        pieces = queries.split(16 * QUERIES_AT_ONCE)  # the logits of all could fill the memory
        labels = [head.best_labels(over_poses(compute, points, piece), index) for piece in pieces]
        return torch.cat(labels).cpu().numpy()

    def _patches(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """One cloud's patch centres and features. Its poses all have the same patches."""
        encoder, over_poses = self.encoder, self.manifest.preprocessing.over_poses
        features = over_poses(lambda posed: encoder(encoder.group(posed)).final[0], points)
        return encoder.group(points).centres[0], features

    def _for_each(
        self,
        clouds: Clouds,
        compute: Callable[[Tensor], Tensor],
        batch_size: int,
        runs_network: bool = True,
    ) -> np.ndarray:
        device = self._ready_for("One result for a whole cloud", runs_network)
        how = self.manifest.preprocessing
        require(batch_size > 0, "batch_size must be positive.")
        listed = _as_list(clouds)
        prepared = (_prepared(cloud, how, f"cloud {index}") for index, cloud in enumerate(listed))
        some = iter(lambda: list(islice(prepared, batch_size)), [])
        batches = (make_batch(own, how.num_points) for own in some)
        return run_in_batches(compute, batches, len(listed), how, device)

    def _one(self, cloud: CloudLike) -> tuple[Tensor, Tensor]:
        device = self._ready_for("One set of patches for a whole cloud")
        return sample_one(cloud, self.manifest.preprocessing, device)

    def _ready_for(self, job: str, runs_network: bool = True) -> torch.device:
        self.manifest.require_objects(job)
        require(
            not (self.training and runs_network),
            "The model is in training mode: call model.eval() first.",
        )
        return next(self.parameters()).device

    def _require_task(self, task: str, method: str) -> None:
        require(
            self.task == task,
            f"`{method}` needs a model fine-tuned to {task}, and this one's task is {self.task}.",
        )

    def _category(self, category: str | int | None) -> int:
        names = self.class_names
        if category is None and len(names) == 1:
            return 0
        if isinstance(category, int | np.integer) and 0 <= category < len(names):
            return int(category)
        for spell in (str, str.lower):
            if spell(str(category)) in (spelt := list(map(spell, names))):
                return spelt.index(spell(str(category)))
        problem = "needs a category" if category is None else f"has no category {category!r}"
        raise UserError(f"This segmenter {problem}. Choose one of: {', '.join(names)}.")


@torch.no_grad()
def run_in_batches(
    compute: Callable[[Tensor], Tensor],
    batches: Iterable[Batch],
    count: int,
    how: Preprocessing,
    device: torch.device,
) -> np.ndarray:
    """What `compute` gives for the evaluation sample of each of `count` clouds."""
    # One array from the start: many small ones would be held twice, and would scatter the heap.
    rows, done = np.empty(0, np.float32), 0
    for batch in batches:
        if device.type == "cpu":
            adapt_spinning(torch.get_num_threads())
        results = _array(compute(how.sample(batch.to(device).inputs(how))[0]))
        if not done:
            rows = np.empty((count, *results.shape[1:]), np.float32)
        rows[done : (done := done + len(results))] = results
    return rows


def sample_one(cloud: CloudLike, how: Preprocessing, device: torch.device) -> tuple[Tensor, Tensor]:
    """All points (N, 3) and the encoder's sample of them (1, n, 3 + C), in one frame."""
    prepared = _prepared(cloud, how, "cloud")
    points, frame = how.sample(make_batch([prepared], how.num_points).to(device).inputs(how))
    return frame.apply(torch.from_numpy(prepared.points).to(device))[0], points


def _as_list(clouds: Clouds) -> list[CloudLike]:
    if isinstance(clouds, str | PathLike | Cloud):
        return [clouds]
    if isinstance(clouds, np.ndarray | Tensor) and clouds.ndim != 3:
        return [clouds]
    listed = list(clouds)
    require(listed, "No clouds were given.")
    return listed


def _prepared(cloud: CloudLike, how: Preprocessing, name: str) -> Cloud:
    given = as_cloud(cloud, name, attributes=bool(how.channels))
    return how.for_own_clouds().prepare(replace(given, parts=None), given.name or name)


def interpolate_all(centres: Tensor, features: Tensor, queries: Tensor) -> np.ndarray:
    """Spread one cloud's patch features (P, C) to any number of points (Q, 3), piece by piece."""
    result = np.empty((len(queries), features.shape[-1]), np.float32)
    for first in range(0, len(queries), QUERIES_AT_ONCE):
        rows = slice(first, first + QUERIES_AT_ONCE)
        result[rows] = _array(interpolate(centres[None], features[None], queries[None, rows])[0])
    return result


def _array(values: Tensor) -> np.ndarray:
    return values.float().cpu().numpy()
