"""Small data sets of generated shapes, in the layouts that users download or make."""

import json
import pickle

import h5py
import numpy as np

from point2vec.data import generated
from point2vec.data.benchmarks import SHAPENET_PARTS
from point2vec.data.preprocessing import Preprocessing
from point2vec.train.datamodule import open_splits

CLASSES = ["airplane", "chair", "mug"]


def cloud(label, seed, count=96):
    return generated.generate(CLASSES[label % 3], count, np.random.default_rng([label, seed]))[0]


def clouds(count, seed=0):
    labels = np.arange(count) % 3
    return np.stack([cloud(label, 100 * seed + i) for i, label in enumerate(labels)]), labels


def corpus_of(config):
    return open_splits(config, Preprocessing(up_axis="z" if config.voxel_size else "y"), seed=0)


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_cloud(path, points, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, points)
    else:
        np.savetxt(path, points, **options)
    return path


def _shard(path, count, seed, label_shape):
    path.parent.mkdir(parents=True, exist_ok=True)
    points, labels = clouds(count, seed)
    with h5py.File(path, "w") as file:
        file["data"], file["label"] = points, labels.astype(np.uint8).reshape(label_shape)


def shapenet55(root, lists="."):
    names = [f"0{label}000-{index:03}.npy" for index, label in enumerate(np.arange(24) % 3)]
    for index, name in enumerate(names):
        write_cloud(root / "shapenet_pc" / name, cloud(index % 3, index))
    if lists:
        for split, some in {"train": names[:18], "train_50": names[:9], "test": names[18:]}.items():
            _write(root / lists / f"{split}.txt", "\n".join(some) + "\n")
    return root


def modelnet_hdf5(root):
    for seed, (name, count) in enumerate({"train0": 9, "train1": 9, "test0": 7}.items()):
        _shard(root / f"ply_data_{name}.h5", count, seed, (-1, 1))
    _write(root / "shape_names.txt", "\n".join(CLASSES))
    _write(root / "train_files.txt", "old/ply_data_train0.h5\nold/ply_data_train1.h5\n")
    return root


def modelnet_resampled(root):
    names = ["airplane", "night_stand", "tv_stand"]
    _write(root / "modelnet40_shape_names.txt", "\n".join(names))
    for split, numbers in {"train": range(4), "test": range(4, 6)}.items():
        listed = [(label, f"{name}_{n:04}") for label, name in enumerate(names) for n in numbers]
        _write(root / f"modelnet40_{split}.txt", "\n".join(shape for _, shape in listed))
        for index, (label, shape) in enumerate(listed):
            rows = np.tile(cloud(label, index), 2)
            write_cloud(root / names[label] / f"{shape}.txt", rows, delimiter=",")
    return root


def scanobjectnn(root, split="main_split", suffix="_augmentedrot_scale75", count=12):
    for seed, prefix in enumerate(("training", "test")):
        path = root / "h5_files" / split / f"{prefix}_objectdataset{suffix}.h5"
        _shard(path, count // (seed + 1), seed, (-1,))
    return root


def shapenetpart(root):
    categories = {"Airplane": "02691156", "Mug": "03797390"}
    _write(
        root / "synsetoffset2category.txt", "".join(f"{n}\t{s}\n" for n, s in categories.items())
    )
    for split, numbers in {"train": range(4), "val": [4], "test": range(5, 8)}.items():
        listed = []
        for label, (name, synset) in enumerate(categories.items()):
            for number in numbers:
                points = cloud(label, number, count=40 + 10 * number)
                parts = SHAPENET_PARTS[name][0] + (points[:, 0] > 0)
                write_cloud(root / synset / f"s{number}.txt", np.c_[points, points, parts])
                listed.append(f"shape_data/{synset}/s{number}")
        _write(root / "train_test_split" / f"shuffled_{split}_file_list.json", json.dumps(listed))
    return root


def fewshot(root, way=3, shot=4, folds=2, each=None):
    for fold in range(folds):
        episode = {}
        for seed, split in enumerate(("train", "test")):
            count = way * (each or shot)
            pairs = zip(clouds(count, 2 * fold + seed)[0], np.arange(count) % way, strict=True)
            episode[split] = [(np.tile(p, 2), int(label), np.int32(7)) for p, label in pairs]
        path = root / f"{way}way_{shot}shot" / f"{fold}.pkl"
        path.parent.mkdir(parents=True, exist_ok=True)
        # Protocol 3 names modules in plain text, so they can be spelt as NumPy 1 did.
        path.write_bytes(pickle.dumps(episode, 3).replace(b"numpy._core", b"numpy.core"))
    return root


def own_folder(root, pattern="{name}/{index}.xyz", count=5):
    for label, name in enumerate(CLASSES):
        for index in range(count):
            place = pattern.format(name=name, index=index, split="train" if index else "Test")
            write_cloud(root / place, cloud(label, index, count=30 + 40 * index))
    return root
