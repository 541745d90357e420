"""The model that users hold."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from point2vec.cloud import Channel, count_columns
from point2vec.data.items import CloudLike
from point2vec.data.preprocessing import Axis
from point2vec.model.inference import (
    Clouds,
    as_list,
    embed_in_any_pose,
    interpolate_all,
    prepared_batches,
    run_in_batches,
    sample_one,
    to_array,
)
from point2vec.model.loading import ModelFile, read_model_file
from point2vec.model.manifest import MANIFEST_KEY, Manifest
from point2vec.model.seen import TrainingRecord
from point2vec.model.unknown import Unknown
from point2vec.model.up_axis import UpAxisCheck, spread_out
from point2vec.nn.encoder import Encoder
from point2vec.nn.fast.layers import QUERIES_AT_ONCE
from point2vec.nn.features import (
    LayerChoice,
    LayerNumbers,
    Located,
    choose_layers,
    embed_clouds,
    patch_features,
)
from point2vec.nn.heads import Segmenter
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import replacing

UNKNOWN = "unknown"


def unknown_answer(class_names: list[str]) -> str:
    """The answer for a cloud that is unlike the training data. It is never a class's name."""
    taken = {name.casefold() for name in class_names}
    answer = UNKNOWN
    while answer in taken:
        answer += " (no class)"
    return answer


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
    """The model that a file holds, on the CPU. The options are those of `load`."""
    stored = stored.merged()
    preprocessing = stored.manifest.preprocessing
    if drop_strays is not None:
        preprocessing = replace(preprocessing, drop_strays=drop_strays)
    manifest = replace(stored.manifest, preprocessing=preprocessing.told(up_axis))
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's draws alone
        model = _model_class(manifest)(manifest)
    stored.load_into(model.encoder, "encoder")
    if model.head is not None:
        stored.load_into(model.head, "head")
    model.seen = stored.seen
    model.checks_up_axis = up_axis != preprocessing.up_axis
    model.turns_upright = up_axis is None
    if manifest.task in ("classify", "regress"):
        model.unknown = stored.seen.unknown(model.head.shape_width, manifest.task)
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
        cause = str(error).splitlines()[0]
        raise UserError(f"The device {name} cannot be used: {cause}") from error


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
        self.turns_upright = True  # not if the user has named the axis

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
        in_one_pose = partial(self._in_one_pose, categories)
        return self.manifest.preprocessing.over_poses(in_one_pose, points)

    def _in_one_pose(self, categories: Tensor | None, points: Tensor) -> Tensor:
        if self.head is None:
            return embed_clouds(self.encoder, self.manifest.layers, points)
        if not isinstance(self.head, Segmenter):
            return self.head(self.encoder, points)
        if categories is None:
            only_category = self._category(None)
            categories = points.new_full(points.shape[:1], only_category, dtype=torch.int64)
        return self.head(self.encoder, points, categories)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a `.safetensors` file, which `point2vec.load` opens."""
        target = Path(path).expanduser()
        is_safetensors = target.suffix.lower() == ".safetensors"
        require(is_safetensors, f"{target}: its name must end in .safetensors.")
        weights = {}
        for name, weight in self.state_dict().items():
            weights[name] = weight.cpu().contiguous()
        weights |= self.seen.to_tensors()
        metadata = {MANIFEST_KEY: self.manifest.to_json(self.seen.needs_format_5)}
        with replacing(target) as temp_path:
            temp_path.write_bytes(save(weights, metadata))

    def preprocess(self, clouds: Clouds) -> np.ndarray:
        """The sampled, normalised points that `forward` and an ONNX export take: (B, N, 3 + C)."""
        return self._for_each(clouds, lambda points: points, batch_size=32, runs_network=False)

    def embed(
        self, clouds: Clouds, batch_size: int = 32, *, layers: LayerChoice | None = None
    ) -> np.ndarray:
        """One vector for each cloud: float32 (B, D).

        `layers` is "last", "all", or numbers such as [0, 2], where 0 is the patch embedding and n
        is the n-th block. Each layer is pooled by maximum and mean, and the results are joined. The
        default is the last layer, unless the model was written with `--layers`.
        """
        numbers = self._layer_numbers(layers)
        embed = partial(embed_in_any_pose, self.encoder, numbers, self.manifest.preprocessing)
        return self._for_each(clouds, embed, batch_size)

    def logits(self, clouds: Clouds, batch_size: int = 32) -> np.ndarray:
        """A classifier's scores: float32 (B, classes), in the order of `class_names`."""
        self._require_task("classify", "logits")
        answers = self.answers(clouds, batch_size)
        return answers[:, :-1].copy()

    def predict(self, clouds: Clouds, batch_size: int = 32) -> list[str] | np.ndarray:
        """Each cloud's class, which is "unknown" for one that is unlike the training data.

        If a class is called "unknown" too, that answer is "unknown (no class)".
        A model of numbers gives float32 (B,), with NaN for such a cloud.
        """
        if self.task == "regress":
            estimates, are_unknown = self.answers(clouds, batch_size).T
            return np.where(are_unknown, np.float32(np.nan), estimates)
        self._require_task("classify", "predict")
        class_names = self.class_names
        unknown = unknown_answer(class_names)
        predictions = []
        for row in self.answers(clouds, batch_size):
            is_unknown = row[-1]
            best = row[:-1].argmax()
            predictions.append(unknown if is_unknown else class_names[best])
        return predictions

    def answers(self, clouds: Clouds, batch_size: int = 32) -> np.ndarray:
        """The logits or the number, and in one more column whether it is unknown. Internal."""
        listed = as_list(clouds)
        answer = self.answerer(spread_out(listed))
        return answer(listed, batch_size)

    def answerer(self, sample: Iterable[CloudLike]) -> Callable[[Clouds, int], np.ndarray]:
        """`answers`, with the up axis checked once, on a sample of all the clouds. Internal."""
        check = self._up_axis_check()
        turns = check is not None and check.run(sample, self.turns_upright)

        def judge(points: Tensor) -> Tensor:
            return torch.column_stack(self.judge(points))

        def answer(clouds: Clouds, batch_size: int) -> np.ndarray:
            listed = as_list(clouds)
            answers = self._for_each(listed, judge, batch_size)
            if check is not None and turns:
                check.turn_upright(listed, answers)
            return answers

        return answer

    def judge(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward`, and whether each cloud is unknown. Internal."""
        outputs, are_unknown, _ = self._judge_and_embed(points)
        return outputs, are_unknown

    def _judge_and_embed(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings come from the same block as those that `seen` holds."""
        is_early = bool(self.seen.is_early)

        def in_one_pose(posed: Tensor) -> Tensor:
            return torch.cat(self.head.answer_and_embed(self.encoder, posed, is_early), dim=1)

        joined = self.manifest.preprocessing.over_poses(in_one_pose, points)
        count = len(self.class_names)
        outputs = joined[:, :count]
        embeddings = joined[:, count:]
        if self.unknown is None:
            return outputs, torch.zeros_like(outputs[:, 0]), embeddings
        return outputs, self.unknown(embeddings), embeddings

    def with_channels(self, channels: tuple[Channel, ...]) -> "Model":
        """A copy whose encoder takes these channels too, and ignores them. Internal."""
        preprocessing = self.manifest.preprocessing
        if channels == preprocessing.channels:
            return self
        new_columns = count_columns(channels) - count_columns(preprocessing.channels)
        wider = copy.deepcopy(self)
        wider.encoder.add_channels(new_columns)
        preprocessing = replace(preprocessing, channels=channels)
        wider.manifest = replace(self.manifest, preprocessing=preprocessing)
        return wider

    def check_up_axis(self, clouds: Iterable[CloudLike]) -> None:
        """Refuse clouds that look more like the training clouds when they are turned."""
        check = self._up_axis_check()
        if check is not None:
            check.run(clouds, may_turn=False)

    def _up_axis_check(self) -> UpAxisCheck | None:
        preprocessing = self.manifest.preprocessing
        if not self.checks_up_axis or preprocessing.up_axis == "any":
            return None
        poses = self.seen.poses
        if not poses.can_be_told:
            return None
        device = self._ready_for("One result for a whole cloud")
        gives_numbers = self.task == "regress"
        return UpAxisCheck(self._judge_and_embed, poses, preprocessing, device, gives_numbers)

    @torch.no_grad()
    def embed_patches(
        self, cloud: CloudLike, *, layers: LayerChoice | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's feature, float32 (P, C), and the row of the cloud at its centre, (P,).

        `layers` is as for `embed`. If the encoder merges patches, these are the patches of the
        chosen layer that has the most, and coarser layers are interpolated to their centres.
        """
        all_points, sample = self._sample(cloud)
        centres, features = self._patches(sample, layers)
        rows = []
        for centre in centres:
            squared_distances = (all_points - centre).square().sum(1)
            rows.append(squared_distances.argmin())
        return to_array(features), torch.stack(rows).cpu().numpy()

    @torch.no_grad()
    def embed_points(self, cloud: CloudLike, *, layers: LayerChoice | None = None) -> np.ndarray:
        """A feature for each input point, from its three nearest patches: float32 (N, C)."""
        all_points, sample = self._sample(cloud)
        centres, features = self._patches(sample, layers)
        return interpolate_all(centres, features, all_points)

    @torch.no_grad()
    def segment(self, cloud: CloudLike, category: str | int | None = None) -> np.ndarray:
        """A segmenter's part label for each input point: int64 (N,).

        `category` is one of `class_names`, or its index. A model with one category needs none.
        A model of scenes gives each point the first code of its class, and takes no category.
        """
        self._require_task("segment", "segment")
        assert isinstance(self.head, Segmenter)
        index = self._category(category)
        all_points, sample = self._sample(cloud)
        compute_logits = partial(self.head.logits_of, self.encoder, index)
        labels = []
        # In pieces, since the logits of all points could fill the memory.
        for queries in all_points.split(16 * QUERIES_AT_ONCE):
            logits = self.manifest.preprocessing.over_poses(compute_logits, sample, queries)
            labels.append(self.head.best_labels(logits, index))
        return torch.cat(labels).cpu().numpy()

    def _patches(self, sample: Tensor, layers: LayerChoice | None) -> tuple[Tensor, Tensor]:
        """One cloud's patch centres (P, 3) and features (P, C)."""
        numbers = self._layer_numbers(layers)
        centres_by_pose = []

        def in_one_pose(posed: Tensor, signs: Tensor) -> Tensor:
            """An encoder may merge other patches in each pose. Those of the first pose count."""
            posed_centres, features = patch_features(self.encoder, numbers, posed)
            centres = posed_centres * signs
            centres_by_pose.append(centres)
            return Located(centres, features).at(centres_by_pose[0])

        features = self.manifest.preprocessing.over_poses(in_one_pose, sample, sample.new_ones(3))
        return centres_by_pose[0][0], features[0]

    def _layer_numbers(self, layers: LayerChoice | None) -> LayerNumbers:
        if layers is None:
            return self.manifest.layers
        return choose_layers(layers, self.encoder)

    def _for_each(
        self,
        clouds: Clouds,
        compute: Callable[[Tensor], Tensor],
        batch_size: int,
        runs_network: bool = True,
    ) -> np.ndarray:
        device = self._ready_for("One result for a whole cloud", runs_network)
        require(batch_size > 0, "batch_size must be positive.")
        preprocessing = self.manifest.preprocessing
        listed = as_list(clouds)
        batches = prepared_batches(listed, preprocessing, batch_size)
        return run_in_batches(compute, batches, len(listed), preprocessing, device)

    def _sample(self, cloud: CloudLike) -> tuple[Tensor, Tensor]:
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
        name = str(category)
        if name in names:
            return names.index(name)
        lower_case_names = [known.lower() for known in names]
        if name.lower() in lower_case_names:
            return lower_case_names.index(name.lower())
        problem = "needs a category" if category is None else f"has no category {category!r}"
        choices = ", ".join(names)
        raise UserError(f"This segmenter {problem}. Choose one of: {choices}.")
