"""Remembers each file's embedding, so that a search embeds only what is new or has changed."""

import hashlib
import json
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from point2vec.atomic import replacing
from point2vec.datasets.cache_folders import cache_root, file_state
from point2vec.inference.cloud_files import CloudFiles
from point2vec.inference.model import Model

_VERSION = 1  # raise it when the same model would give a file another embedding


def embed_folder(
    model: Model, folder: Path, files: CloudFiles, batch_size: int
) -> tuple[list[Path], np.ndarray]:
    """The readable files of `folder`, and a row for each."""
    store = cache_root() / "embeddings" / f"{_digest(model, folder, files.columns)}.npz"
    keys = {
        path: json.dumps([str(path.relative_to(folder)), *file_state(path)]) for path in files.paths
    }
    known = _read(store)
    if new := [path for path in files.paths if keys[path] not in known]:
        print(f"Embedding {len(new):,} file(s) into {store.parent}", file=sys.stderr)
        fresh = replace(files.for_model(model), paths=new, others=len(files.paths) - len(new))
        before = len(known)
        try:
            for path, row in fresh.compute_each(model.embed, batch_size):
                known[keys[path]] = row
        finally:  # a bad file or a Ctrl-C does not cost the work so far
            if len(known) > before:
                _write(store, {key: known[key] for key in keys.values() if key in known})
    paths = [path for path in files.paths if keys[path] in known]
    return paths, np.stack([known[keys[path]] for path in paths])


def _digest(model: Model, folder: Path, columns: str | None) -> str:
    digest = hashlib.sha256(json.dumps([_VERSION, str(folder.resolve()), columns]).encode())
    digest.update(model.manifest.to_json().encode())
    for weight in model.encoder.state_dict().values():
        digest.update(weight.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _read(store: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(store) as arrays:
            return dict(zip(json.loads(arrays["keys"].tobytes()), arrays["rows"], strict=True))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return {}  # it is built anew


def _write(store: Path, rows: dict[str, np.ndarray]) -> None:
    keys = np.frombuffer(json.dumps(list(rows)).encode(), np.uint8)
    with replacing(store) as draft:
        np.savez(draft, keys=keys, rows=np.stack(list(rows.values())))
