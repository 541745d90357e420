"""What a task must know of its data in order to be built."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

from point2vec.channels import Channel, fit_channels
from point2vec.datasets.catalog import Parts
from point2vec.datasets.class_codes import codes_of
from point2vec.datasets.config import DataConfig
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.preparation import SCENE_SCALE, Axis, Preprocessing
from point2vec.errors import UserError, require


@dataclass(frozen=True)
class DataDescription:
    up_axis: Axis = "y"
    scale: float | None = None
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None
    channels: tuple[Channel | str, ...] = ()
    voxel_size: float | None = None
    drop_strays: bool = False

    @classmethod
    def of(cls, corpus: Corpus[Any]) -> Self:
        return cls(
            corpus.up_axis,
            corpus.scale,
            corpus.class_names,
            corpus.parts,
            corpus.channels,
            corpus.voxel_size,
            corpus.drop_strays,
        )

    def with_channels(self, known: Sequence[Channel]) -> Self:
        """`known` are those of weights that a task starts from. They keep their place and scale."""
        own = {one if isinstance(one, str) else one.name: one for one in self.channels}
        for channel in known:
            require(
                own.pop(channel.name, None),
                f"data.channels lacks {channel.name}, which the checkpoint was trained with. "
                "Keep it: files without it still work.",
            )
        return replace(self, channels=(*known, *own.values()))

    def preprocessing(self, num_points: int) -> Preprocessing:
        channels = []
        for channel in self.channels:
            if isinstance(channel, str):
                raise UserError(
                    f"data.channels names {channel}, but no training file has such a field to "
                    "take its scale from. `point2vec inspect FILE` lists a file's fields. In "
                    "Python, give from_config `data=`."
                )
            channels.append(channel)
        return Preprocessing(
            num_points, self.up_axis, self.scale, tuple(channels), self.voxel_size, self.drop_strays
        )

    @classmethod
    def given(cls, config: DataConfig, classes: Any, parts: Any) -> Self:
        """From the settings, and the arguments `classes` and `parts` of `from_config`."""
        channels = fit_channels(config.channel_names, {})
        base = cls(
            config.up_axis or "y",
            config.scale,
            channels=channels,
            drop_strays=bool(config.drop_strays),
        )
        if config.voxel_size is not None:
            require(classes is None and parts is None, "The classes of scenes are data.classes.")
            codes = None if config.classes is None else codes_of(config.classes)
            scale, names = SCENE_SCALE * config.voxel_size, tuple(config.classes or ())
            return cls(base.up_axis, scale, names, codes, channels, config.voxel_size)
        require(not isinstance(classes, str), "`classes` must be a number or a list of names.")
        names = () if classes is None else tuple(map(str, _listed(classes)))
        require(len(set(names)) == len(names), "`classes` has a name twice.")
        if parts is None:
            return replace(base, class_names=names)
        lists = _listed(parts)
        if all(isinstance(label, Integral) for label in lists):  # shared by all categories
            lists = [lists] * max(len(names), 1)
        elif not names:
            names = tuple(map(str, range(len(lists))))
        require(
            len(lists) == max(len(names), 1) and all(len(own) for own in lists),
            "`parts` needs a list of labels for each category.",
        )
        labels = tuple(tuple(sorted(map(int, own))) for own in lists)
        return replace(base, class_names=names, parts=labels)


def _listed(count_or_items: Integral | Iterable[Any]) -> list[Any]:
    if isinstance(count_or_items, Integral):
        return list(range(int(count_or_items)))
    return list(count_or_items)
