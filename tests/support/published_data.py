"""Small archives with the published inner layouts, and a server on loopback that offers them."""

import contextlib
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py

from point2vec.data.downloads import DOWNLOADS
from point2vec.evaluation.corruptions import CORRUPTIONS
from tests.support import folders


def modelnet_c(root):
    root.mkdir(parents=True)
    points, labels = folders.clouds(3)
    for name in ["clean", *(f"{c.__name__}_{level}" for c in CORRUPTIONS for level in range(5))]:
        with h5py.File(root / f"{name}.h5", "w") as file:
            file["data"], file["label"] = points, labels[:, None]


def _folds(root):
    for way in (5, 10):
        for shot in (10, 20):
            folders.fewshot(root, way, shot, folds=1, each=2)


def write_unpacked(data):
    """Each data set as `download` must leave it."""
    writers = {
        "shapenet55": folders.shapenet55,
        "modelnet40": folders.modelnet_hdf5,
        "modelnet40_resampled": folders.modelnet_resampled,
        "scanobjectnn": folders.scanobjectnn,
        "fewshot": _folds,
        "shapenetpart": folders.shapenetpart,
        "modelnet_c": modelnet_c,
    }
    for name, write in writers.items():
        write(data / DOWNLOADS[name].target)
    return data


def write_mirror(data, mirror):
    """Pack the data sets that `data` has into the files that their owners publish."""
    mirror.mkdir(parents=True, exist_ok=True)
    for download in DOWNLOADS.values():
        folder = data / download.target
        for source in download.sources if folder.exists() else ():
            if source.place is None:
                kind = "zip" if source.name.endswith(".zip") else "gztar"
                inner = f"{folder.name}/shapenet_pc" if download.lists else folder.name
                stem = mirror / source.name.partition(".")[0]
                shutil.make_archive(stem, kind, folder.parent, inner)
            else:
                shutil.copyfile(next(data.rglob(source.name)), mirror / source.name)
        for source in download.lists if folder.exists() else ():
            listing = folder / source.name
            shutil.copyfile(
                listing if listing.exists() else folder / "train.txt", mirror / source.name
            )
    return mirror


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server, wanted = self.server, self.headers.get("Range")
        server.requests.append((self.path, wanted))
        answer = server.answers.get(self.path, Path(self.directory, self.path.rpartition("/")[2]))
        if isinstance(answer, Path) and not answer.is_file():
            self.send_error(404)
            return
        body = answer.read_bytes() if isinstance(answer, Path) else answer.encode()
        first = int(re.search(r"\d+", wanted)[0]) if wanted and server.continues else 0
        self.send_response(206 if first else 200)
        if first:
            self.send_header("Content-Range", f"bytes {first}-{len(body) - 1}/{len(body)}")
        if isinstance(answer, Path):
            self.send_header("Content-Disposition", f'attachment; filename="{answer.name}"')
        else:
            self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body) - first))
        self.end_headers()
        self.wfile.write(body[first : server.breaks_at])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(mirror):
    """Any path gives the mirror's file of that name, unless `answers` has a file or page for it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=mirror)) as server:
        server.address = f"http://127.0.0.1:{server.server_port}/"
        server.requests, server.answers, server.breaks_at, server.continues = [], {}, None, True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
