"""The model that users hold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from point2vec.atomic import replacing
from point2vec.channels import count_columns
from point2vec.checkpoints.manifest import MANIFEST_KEY, Manifest
from point2vec.checkpoints.stored import Stored, read_stored
from point2vec.datasets.items import CloudLike, as_cloud
from point2vec.datasets.preparation import Axis, stack
from point2vec.errors import UserError, require
from point2vec.inference.clouds import Clouds, as_list, prepared
from point2vec.inference.scenes import SceneRunner, in_file_order, temporary_tile
from point2vec.nn.encoder import ENCODERS, Encoder, build_encoder, interpolate
from point2vec.nn.fast.layers import QUERIES_AT_ONCE
from point2vec.nn.heads import Classifier, Segmenter
from point2vec.nn.scene_head import SceneHead
from point2vec.scenes.tile import Tile
from point2vec.spinning import adapt_spinning
from point2vec.transforms import Frame, sample_for_evaluation


def load(
    path: str | PathLike[str],
    device: str | torch.device = "cpu",
    *,
    up_axis: Axis | None = None,
    encoder: type[Encoder] | str | None = None,
    drop_strays: bool | None = None,
) -> "Model":
    """Open a checkpoint, a safetensors export or a published file, in evaluation mode.

    `path` may also be the name of a model that ships, or `hf://OWNER/REPO/FILE`.
    `up_axis` is that of the clouds that you will pass, if it is not that of the training data.
    It is `any` for objects in unknown poses.
    `drop_strays` keeps stray points from the encoder. By default the model does as it was trained.
    `encoder` is the class or import path of your own encoder, if the model was trained with one.
    """
    stored = read_stored(path, None if encoder is None else ENCODERS.admit(encoder))
    return build(stored, up_axis=up_axis, drop_strays=drop_strays).to(usable_device(device))


def build(stored: Stored, **changes: Any) -> "Model":
    """`changes` that are not None replace those of the preprocessing."""
    stored, manifest = stored.merged(), stored.manifest
    changes = {name: value for name, value in changes.items() if value is not None}
    manifest = replace(manifest, preprocessing=replace(manifest.preprocessing, **changes))
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's draws alone
        model = Model(manifest)
    stored.load_into(model.encoder, "encoder")
    if model.head is not None:
        stored.load_into(model.head, "head")
    return model.eval()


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
        self.encoder = build_encoder(
            manifest.encoder, count_columns(manifest.preprocessing.channels)
        )
        self.head = manifest.build_head(self.encoder)

    @property
    def task(self) -> str:
        """`pretrain`, `classify`, `segment` or `segment_scenes`."""
        return self.manifest.task

    @property
    def class_names(self) -> list[str]:
        """A classifier's or a scene model's classes, or a part segmenter's categories."""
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
        if isinstance(self.head, Classifier):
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
        with replacing(target) as draft:
            draft.write_bytes(save(weights, {MANIFEST_KEY: self.manifest.to_json()}))

    def preprocess(self, clouds: Clouds) -> np.ndarray:
        """The sampled, normalised points that `forward` and an ONNX export take: (B, N, 3 + C)."""
        return self._for_each(clouds, lambda points: points, batch_size=32)

    def embed(self, clouds: Clouds, batch_size: int = 32) -> np.ndarray:
        """One vector for each cloud: float32 (B, D)."""
        embed = partial(self.manifest.preprocessing.over_poses, self.encoder.embed)
        return self._for_each(clouds, embed, batch_size)

    def logits(self, clouds: Clouds, batch_size: int = 32) -> np.ndarray:
        """A classifier's scores: float32 (B, classes), in the order of `class_names`."""
        self._require_task("classify", "logits")
        return self._for_each(clouds, self, batch_size)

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
        if self.manifest.is_for_scenes:
            with self._tile(cloud) as tile:
                runs = SceneRunner(self.encoder, self.manifest.preprocessing).features(tile)
                return in_file_order(tile, runs, (self.encoder.width,), np.float32)
        queries, points = self._one(cloud)
        return interpolate_all(*self._patches(points), queries)

    @torch.no_grad()
    def segment(self, cloud: CloudLike, category: str | int | None = None) -> np.ndarray:
        """A segmenter's part label for each input point: int64 (N,).

        `category` is one of `class_names`, or its index. A model with one category needs none.
        A model of scenes gives each point the first code of its class, and takes no category.
        """
        if isinstance(self.head, SceneHead):
            require(category is None, "A model of scenes takes no category.")
            codes = np.array(self.manifest.first_codes)
            with self._tile(cloud) as tile:
                scores = SceneRunner(self.encoder, self.manifest.preprocessing).probabilities(
                    tile, self.head
                )
                runs = ((points, codes[run.argmax(1)]) for points, run in scores)
                return in_file_order(tile, runs, (), np.int64)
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

    def _tile(self, cloud: CloudLike) -> AbstractContextManager[Tile]:
        scan = Path(cloud) if isinstance(cloud, str | PathLike) else as_cloud(cloud, "cloud")
        return temporary_tile(scan, self.manifest.preprocessing)

    @torch.no_grad()
    def _for_each(
        self, clouds: Clouds, compute: Callable[[Tensor], Tensor], batch_size: int
    ) -> np.ndarray:
        self.manifest.require_objects("One result for a whole cloud")
        require(batch_size > 0, "batch_size must be positive.")
        fitted, results = self._fitted(as_list(clouds)), []
        while batch := list(islice(fitted, batch_size)):
            results.append(_array(compute(self._sample(batch)[0])))
        return np.concatenate(results)

    def _fitted(self, clouds: Sequence[CloudLike]) -> Iterator[np.ndarray]:
        settings = self.manifest.preprocessing
        for index, cloud in enumerate(clouds):
            yield prepared(cloud, settings, f"cloud {index}").shown

    def _one(self, cloud: CloudLike) -> tuple[Tensor, Tensor]:
        """All points (N, 3) and the encoder's sample of them (1, n, 3 + C), in one frame."""
        self.manifest.require_objects("One set of patches for a whole cloud")
        everything, shown = prepared(cloud, self.manifest.preprocessing, "cloud")
        points, frame = self._sample([shown])
        return frame.apply(torch.from_numpy(everything).to(points.device))[0], points

    def _sample(self, clouds: list[np.ndarray]) -> tuple[Tensor, Frame]:
        require(not self.training, "The model is in training mode: call model.eval() first.")
        settings, device = self.manifest.preprocessing, next(self.parameters()).device
        if device.type == "cpu":
            adapt_spinning(torch.get_num_threads())
        points = torch.from_numpy(stack(clouds)).to(device)
        return sample_for_evaluation(points, settings.num_points, settings.unit_sphere)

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


def interpolate_all(centres: Tensor, features: Tensor, queries: Tensor) -> np.ndarray:
    """Spread one cloud's patch features (P, C) to any number of points (Q, 3), piece by piece."""
    result = np.empty((len(queries), features.shape[-1]), np.float32)
    for first in range(0, len(queries), QUERIES_AT_ONCE):
        rows = slice(first, first + QUERIES_AT_ONCE)
        result[rows] = _array(interpolate(centres[None], features[None], queries[None, rows])[0])
    return result


def _array(values: Tensor) -> np.ndarray:
    return values.float().cpu().numpy()
