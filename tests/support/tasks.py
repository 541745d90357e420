"""Tiny tasks, built without the command line."""

import torch
import yaml

import point2vec
from point2vec.cli.lightning_cli import CLI
from tests.support import scenes
from tests.support.runs import REPOSITORY, TINY, tiny

_AS_SHIPPED = [
    f"--model.encoder.{setting}"
    for setting in ("pointnet_widths=[32,64,128]", "position_width=64", "dim=192", "heads=4")
]
_DAMAGED = "--model.objective.crop.tilt=20", "--model.objective.crop.clutter=0.15"
OBJECTIVES = {
    "point2vec": ("pretrain",),
    "point2vec_cpu": ("pretrain_small", *_DAMAGED),
    "data2vec": ("pretrain data2vec",),
    "point_mae": ("pretrain point_mae",),
    "byol": ("pretrain byol",),
    "dino": ("pretrain dino",),
    "maskfeat": ("pretrain", "--model.objective.name", "maskfeat"),
    "restore": ("pretrain_robust", *_AS_SHIPPED, "--model.optimizer.warmup_epochs", 0.5),
    "pixpro": ("pretrain byol", "--model.objective.global_weight", "0"),
}
TASKS = {
    **OBJECTIVES,
    "classify": ("finetune", "--model.head.pooling", "token+max+mean"),
    "segment": ("segment_shapenetpart", "--model.head.layers", "[0, 1]"),
}
_BASES = {  # of the overlays that are not for pretrain.yaml
    "any_pose": "pretrain_cpu",
    "few_labels": "segment_scenes",
    "from_scratch": "finetune_modelnet40",
    "indoors": "segment_scenes",
    "scenes_gpu": "pretrain_scenes",
}
_CHANNELS = "--data.channels", "[color, normal, intensity, returns]"
_AMOUNTS = "slope", "tumble", "jitter", "crop", "drop", "shift", "channel_jitter", "tilt", "clutter"


def _shipped(path):
    is_whole = "task" in yaml.safe_load(path.read_text())
    return (path.stem if is_whole else f"{_BASES.get(path.stem, 'pretrain')} {path.stem}",)


SHIPPED = {path.stem: _shipped(path) for path in sorted(REPOSITORY.glob("configs/*.yaml"))}
SHIPPED["pretrain_robust"] = OBJECTIVES["restore"]
RECIPES = {
    **{f"{name}.yaml": recipe for name, recipe in SHIPPED.items()},
    **{name: recipe for name, recipe in TASKS.items() if recipe not in SHIPPED.values()},
    "channels": ("pretrain_small", *_CHANNELS),
    "any_pose": ("pretrain", "--data.up_axis", "any"),
    "any_pose_encoder_with_channels": ("pretrain_cpu any_pose", *_CHANNELS),
    "any_pose_with_channels": ("segment_shapenetpart", "--data.up_axis", "any", *_CHANNELS),
    "lora": ("finetune", "--model.lora.rank", "2"),
    "every_augmentation": (
        "finetune",
        *_CHANNELS,
        "--model.augment.mirror=true",
        *(f"--model.augment.{name}=0.2" for name in _AMOUNTS),
    ),
}


def with_data(recipe, own_files):
    """The tiny overlay's generated objects suit neither scenes nor a column of labels."""
    configs, *flags = recipe
    if configs == "segment":
        flags += ["--data.data_dir", own_files / "parts"]
    if configs in ("adapt_scenes", "finetune_scenes", "finetune_scenes_few"):
        flags += ["--model.pretrained_ckpt_path", _tiny_airborne(own_files)]
    if "scenes" in configs or "airborne" in configs:
        flags += ["--data.data_dir", own_files / "tiles"]
    if "segment_scenes" in configs:
        flags += ["--data.classes", scenes.CLASSES]
    return configs, *flags


def _tiny_airborne(folder):
    if not (path := folder / "airborne.safetensors").exists():
        task = point2vec.SegmentScenes.from_config("pretrain_airborne", TINY)
        # Adapting may take random guesses for swapped codes and refuse, so it finds only ground.
        task.head.shift[task.manifest.class_names.index("ground")] = 3
        task.to_model().save(path)
    return path


def task_and_data(configs, *flags):
    cli = CLI("fit", [str(part) for part in tiny("unused", configs, *flags)[1:]])
    data = cli.instantiate_data()
    cli.open_data(data)
    return cli.instantiate_task(data, 0, "fit"), data


def task_and_batch(configs, *flags):
    task, data = task_and_data(configs, *flags)
    batch = data.splits.train.batches(task.config.num_points)[[0, 5, 10, 15]]
    made_up = {  # the generated data lacks most channels
        channel.name: torch.rand(*batch.points.shape[:2], channel.width)
        for channel in task.preprocessing.channels
    }
    return task, batch._replace(attributes=made_up | batch.attributes)
