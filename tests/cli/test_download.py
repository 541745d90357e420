"""`download`, against a server on loopback. Every address is rerouted to it."""

import errno
import hashlib
import io
import re
import shutil
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from requests.adapters import HTTPAdapter

from point2vec import Point2VecWarning
from point2vec.data.downloads import DOWNLOADS
from tests.support import folders, published_data
from tests.support.runs import REPOSITORY, cli, fit, refused, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be compared with a paper")
MODELNET = Path("data/modelnet40_ply_hdf5_2048")
QUOTA = '<html><p class="uc-error-subcaption">Too many users have downloaded this file.</p></html>'


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    data = published_data.write_unpacked(tmp_path_factory.mktemp("unpacked"))
    weights = data / DOWNLOADS["pretrained"].target
    shutil.copy(REPOSITORY / "tests/promises/format_2/pretrain.ckpt", weights)
    return data


@pytest.fixture(scope="module")
def mirror(unpacked, tmp_path_factory):
    return published_data.write_mirror(unpacked, tmp_path_factory.mktemp("mirror"))


@pytest.fixture(autouse=True)
def server(workdir, mirror, monkeypatch):
    with published_data.serving(mirror) as server:
        send = HTTPAdapter.send

        def rerouted(adapter, request, **options):
            parts = urlsplit(request.url)
            request.url = server.address + parts.path[1:] + f"?{parts.query}" * bool(parts.query)
            return send(adapter, request, **options | {"proxies": {}})

        monkeypatch.setattr(HTTPAdapter, "send", rerouted)
        monkeypatch.setattr("random.uniform", lambda *_: 0)  # the pause before another try
        yield server


@pytest.fixture
def as_published(server, mirror, unpacked, monkeypatch):
    """The real addresses answer with the small files, whose sums become the true ones."""

    def answering(source):
        parts = urlsplit(source.address)
        if parts.query:
            server.answers[f"{parts.path}?{parts.query}"] = mirror / source.name
        algorithm = source.checksum and source.checksum.partition(":")[0]
        digest = algorithm and hashlib.new(algorithm, (mirror / source.name).read_bytes())
        return source._replace(checksum=algorithm and f"{algorithm}:{digest.hexdigest()}")

    for name, download in DOWNLOADS.items():
        sources = tuple(map(answering, download.sources))
        monkeypatch.setitem(DOWNLOADS, name, replace(download, sources=sources, counts={}))
    folder_id = DOWNLOADS["fewshot"].sources[0].address.rpartition("/")[2]
    _offer_as_drive_folder(server, folder_id, unpacked / "ModelNetFewshot")


def _offer_as_drive_folder(server, identity, folder):
    links = []
    for path in folder.iterdir():
        own = hashlib.md5(bytes(path)).hexdigest()
        if path.is_dir():
            _offer_as_drive_folder(server, own, path)
        else:
            server.answers[f"/uc?id={own}"] = path
        place = f"drive/folders/{own}" if path.is_dir() else f"file/d/{own}/view"
        links.append(f'<a href="https://drive.google.com/{place}">{path.name}</a>')
    page = f"<title>{folder.name}</title>{''.join(links)}"
    server.answers[f"/embeddedfolderview?id={identity}"] = page


def contents(root):
    files = [root] if root.is_file() else [path for path in root.rglob("*") if path.is_file()]
    return {path.name: path.read_bytes() for path in files}


def visible(folder="data"):
    return [path.name for path in Path(folder).glob("[!.]*")]


@pytest.mark.parametrize("name", DOWNLOADS)
def test_each_download_arrives_whole_and_checked(as_published, unpacked, name, capsys):
    cli("download", name, "--accept_terms")
    target, printed = DOWNLOADS[name].target, capsys.readouterr().out
    assert contents(Path("data", target)).items() >= contents(unpacked / target).items()
    assert [path.name for path in Path("data").iterdir()] == [target.partition("/")[0]]
    assert "non-commercial" in printed
    assert re.search(r"About [\d.]+ [MG]B", printed)
    assert ("parameters" if name == "pretrained" else "every file can be used") in printed


def test_the_main_recipe_finds_what_was_downloaded(server):
    names = "ShapeNet55", "modelnet40", "scanobjectnn"
    with pytest.warns(Point2VecWarning, match="18 train and not 41,952"):
        cli("download", *names, "--accept_terms", "--from", server.address)
    requests = len(server.requests)
    cli("fit", "-c", "pretrain", "-c", "small", "--data.batch_size", 4, "--trainer.max_steps", 1)
    (results,) = Path("runs").glob("*/results.json")
    assert "probe_scanobjectnn_svm" in results.read_text()
    cli("download", *names)  # only checks
    assert len(server.requests) == requests


@pytest.mark.parametrize(("answer", "message"), [("n\n", "not accepted"), ("", "--accept_terms")])
def test_nothing_is_fetched_before_the_terms_are_accepted(
    server, as_published, monkeypatch, capsys, answer, message
):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert message in refused(capsys, "download", "modelnet40")
    assert server.requests == visible() == []
    monkeypatch.setattr("sys.stdin", io.StringIO("Yes\n"))
    cli("download", "modelnet40")
    assert MODELNET.is_dir()


@pytest.mark.parametrize("kind", ["zip", "gztar", "address", "folder"])
def test_a_users_own_copy(server, unpacked, mirror, kind):
    origin = {"address": f"{server.address}{MODELNET.name}.zip", "folder": mirror}.get(kind)
    if origin is None:  # without its top folder, and under any name
        origin = Path(shutil.make_archive("a", kind, unpacked / MODELNET.name)).rename("COPY.BIN")
    cli("download", "modelnet40", "--from", origin, "--accept_terms", "--to", "elsewhere")
    assert contents(Path("elsewhere", MODELNET.name)) == contents(unpacked / MODELNET.name)
    assert kind == "address" or Path(origin).exists()


def test_shapenets_lists_are_fetched_only_for_an_archive_without_them(server, unpacked, mirror):
    with_lists = shutil.make_archive("own", "zip", unpacked, "ShapeNet55")
    cli("download", "shapenet55", "--from", with_lists, "--accept_terms", "--to", "a")
    assert server.requests == []
    cli("download", "shapenet55", "--from", mirror / "ShapeNet55.zip", "--accept_terms")
    assert Path("data/ShapeNet55/train.txt").read_text().count(".npy") == 18


def test_a_wrong_checksum(server, capsys):
    assert "sha256 checksum" in refused(capsys, "download", "modelnet40", "--accept_terms")
    assert visible() == []
    assert list(Path("data").rglob("*.zip")) == []  # or the next try would find it again


def test_wrong_counts_where_there_is_no_checksum(as_published, monkeypatch, capsys):
    expected = replace(DOWNLOADS["shapenet55"], counts={"train": 19, "test": 6})
    monkeypatch.setitem(DOWNLOADS, "shapenet55", expected)
    assert "18 train and not 19" in refused(capsys, "download", "shapenet55", "--accept_terms")
    assert visible() == []


def test_a_quota_page(server, as_published, capsys):
    (address,) = [path for path in server.answers if "1jUB5" in path]
    server.answers[address] = server.answers["/copy.zip"] = QUOTA
    assert "Too many users" in refused(capsys, "download", "shapenet55", "--accept_terms")
    flags = "--accept_terms", "--from", f"{server.address}copy.zip"
    assert "web page" in refused(capsys, "download", "shapenet55", *flags)
    assert visible() == []


@pytest.mark.parametrize("server_continues", [True, False])
def test_an_interrupted_download_keeps_what_it_has(server, tmp_path, capsys, server_continues):
    large = folders.modelnet_hdf5(tmp_path / "large")
    (large / "padding").write_bytes(np.random.default_rng(0).bytes(1_500_000))
    server.answers[f"/{MODELNET.name}.zip"] = Path(shutil.make_archive("large", "zip", large))
    server.breaks_at = 1_200_000
    command = "download", "scanobjectnn", "modelnet40", "--accept_terms", "--from", server.address
    assert "again to continue" in refused(capsys, *command)
    assert visible() == ["ScanObjectNN"]

    server.breaks_at, server.continues, server.requests = None, server_continues, []
    cli(*command)
    assert contents(MODELNET) == contents(large)
    assert {path for path, _ in server.requests} == {f"/{MODELNET.name}.zip"}
    assert ("bytes=1048576-" in server.requests[-1]) == server_continues


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk(server, as_published, monkeypatch, capsys, when):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        if when == "before":
            disk.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
        else:
            disk.setattr(shutil, "copyfileobj", fail)
        assert "Free some space" in refused(capsys, "download", "modelnet40", "--accept_terms")
    assert visible() == []
    cli("download", "modelnet40", "--accept_terms")
    assert len(server.requests) == 1


@pytest.mark.parametrize("name", ["../out.txt", "/out.txt", "a/../../out.txt", "..\\out.txt", "@"])
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_path_that_leaves_the_folder(workdir, capsys, kind, name):
    if kind == "zip":
        with zipfile.ZipFile("bad", "w") as archive:
            archive.writestr("C:/out.txt" if name == "@" else name, "")
    else:
        member = tarfile.TarInfo(name)
        if name == "@":
            member.type, member.linkname = tarfile.SYMTYPE, ".."
        with tarfile.open("bad", "w") as archive:
            archive.addfile(member)
    assert "its folder" in refused(capsys, "download", "fewshot", "--from", "bad", "--accept_terms")
    assert visible() == list(workdir.rglob("out.txt")) == []


def test_an_archive_that_is_cut_off_another_one_or_incomplete(unpacked, mirror, capsys):
    Path("cut.zip").write_bytes((mirror / f"{MODELNET.name}.zip").read_bytes()[:5000])
    (shutil.copytree(unpacked / MODELNET.name, Path("some")) / "ply_data_train1.h5").unlink()
    for origin, cause in {
        "cut.zip": "no whole zip",
        mirror / "modelnet_c.zip": "is not ModelNet40",
        shutil.make_archive("some", "zip", "some"): "ply_data_train1.h5",
        "absent.zip": "no such file",
    }.items():
        assert cause in refused(
            capsys, "download", "modelnet40", "--accept_terms", "--from", origin
        )
        assert visible() == []


@pytest.mark.parametrize("kind", ["link", "link to nothing", "kept by git"])
def test_an_empty_folder_of_the_users_is_filled(unpacked, mirror, capsys, kind):
    place = MODELNET if kind == "kept by git" else Path("disk/modelnet")
    MODELNET.parent.mkdir()
    if kind != "link to nothing":
        place.mkdir(parents=True)
    if kind == "kept by git":
        (place / ".gitkeep").touch()
    else:
        MODELNET.symlink_to(place.absolute())
    before = contents(place)
    (shutil.copytree(unpacked / MODELNET.name, Path("some")) / "ply_data_train1.h5").unlink()
    incomplete = shutil.make_archive("some", "zip", "some")
    command = "download", "modelnet40", "--accept_terms", "--from"
    assert "ply_data_train1.h5" in refused(capsys, *command, incomplete)
    assert visible(place) == []
    cli(*command, mirror)
    assert contents(place) == before | contents(unpacked / MODELNET.name)
    assert MODELNET.resolve() == place.resolve()


def test_a_folder_that_is_there_is_never_touched(unpacked, mirror, capsys):
    (shutil.copytree(unpacked / MODELNET.name, MODELNET) / "ply_data_test0.h5").unlink()
    before = contents(MODELNET)
    message = refused(capsys, "download", "modelnet40", "--from", mirror)
    assert f"move {MODELNET} away, and run: point2vec download modelnet40" in message
    assert contents(MODELNET) == before


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("fit -c pretrain", "shapenet55"),
        ("fit -c pretrain --data.data_dir sets/ShapeNet55", "shapenet55 --to sets"),
        ("fit -c finetune_modelnet40", "modelnet40"),
        ("fit -c finetune_scanobjectnn", "scanobjectnn"),
        ("fit -c segment_shapenetpart", "shapenetpart"),
        ("fewshot point2vec-small data/ModelNetFewshot", "fewshot"),
        ("probe point2vec-small data/modelnet40_normal_resampled", "modelnet40_resampled"),
        ("probe point2vec-small generated:2 --corruptions data/modelnet_c", "modelnet_c"),
        ("inspect data/ShapeNet55", "shapenet55"),
        (f"inspect data/{DOWNLOADS['pretrained'].target}", "pretrained"),
    ],
)
def test_missing_data_gives_its_download_line_and_asks_no_server(server, capsys, command, line):
    assert f"run: point2vec download {line}\n" in refused(capsys, *command.split())
    assert server.requests == []


def test_a_missing_variant_or_probe_gives_its_download_line(mirror, capsys):
    cli("download", "scanobjectnn", "--accept_terms", "--from", mirror)
    flags = "--data.data_dir", "data/ScanObjectNN", "--data.variant", "OBJ-BG"
    message = refused(capsys, *tiny("runs", "finetune_scanobjectnn", *flags))
    assert "point2vec download scanobjectnn_all\n" in message
    with pytest.warns(Point2VecWarning, match="run: point2vec download modelnet40"):
        fit("runs", "pretrain", "--data.probes", f"[{MODELNET}]", "--trainer.max_steps", 1)
