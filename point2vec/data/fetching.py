"""Fetches, verifies and unpacks a download, so that its folder is either whole or absent."""

import hashlib
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock

from point2vec.data.downloads import Download, Source, is_there
from point2vec.utils.display import progress, waiting
from point2vec.utils.errors import UserError, require

_TIMEOUT = 60  # seconds without a byte
_RETRIES = 2  # each continues the file
_BAD_ARCHIVE = zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError

Move = tuple[Path, Path]  # from, to


def is_address(origin: str) -> bool:
    return origin.lower().startswith(("http://", "https://"))


def is_mirror(origin: str) -> bool:
    """Whether `origin` is a folder with the files under their published names, or one archive."""
    if is_address(origin):
        return origin.endswith("/") and not _is_drive_folder(origin)
    return Path(origin).expanduser().is_dir()


def _is_drive_folder(address: str) -> bool:
    return address.startswith("https://drive.google.com/") and "/folders/" in address


@contextmanager
def installing(download: Download, folder: Path, origin: str | None) -> Iterator[None]:
    """Put a download into `folder` for the caller to check, and remove it if the check fails.

    What has been fetched waits in a hidden folder until the check has passed, so that running
    the command again continues. A folder that was there before is only checked.
    """
    target = folder / download.target
    store = _store_for(download, folder)
    unpacked = store / "unpacked"
    if is_there(target) and not store.exists():  # checking alone needs no right to write
        yield
        return
    try:
        store.mkdir(parents=True, exist_ok=True)
        with FileLock(store / "lock", timeout=0):
            shutil.rmtree(unpacked, ignore_errors=True)
            moves: list[Move] = []
            try:
                if not is_there(target):
                    top = _assemble(download, origin, unpacked)
                    moves = _moves(top, target)
                for source, destination in moves:
                    source.rename(destination)
                yield
            except BaseException:
                for source, destination in moves:
                    if not source.exists():
                        destination.rename(source)
                raise
            finally:
                shutil.rmtree(unpacked, ignore_errors=True)
        shutil.rmtree(store)
    except TimeoutError as error:
        raise UserError(f"{target}: another process is downloading it.") from error
    except OSError as error:
        raise UserError(
            f"{target}: cannot be written ({error.strerror or error}). Free some space, or "
            "choose another --to. What has been fetched is kept."
        ) from error


def _store_for(download: Download, folder: Path) -> Path:
    """The hidden folder for what has been fetched. It is on the same disk as the target."""
    target = folder / download.target
    flat_name = download.target.replace("/", "-")
    name = f".{flat_name}.download"
    is_users_folder = target.is_symlink() or (target.is_dir() and not is_there(target))
    if download.mark and (is_users_folder or (target / name).exists()):
        return target.resolve() / name
    return folder / name


def _moves(top: Path, target: Path) -> list[Move]:
    """A folder that the user has made is filled and not replaced: it may be a link, or a disk."""
    if not (top.is_dir() and target.is_dir()):
        target.parent.mkdir(exist_ok=True)
        return [(top, target.resolve())]
    moves = []
    for source in sorted(top.iterdir()):
        destination = target / source.name
        if not destination.exists():  # such as the user's own .gitignore
            moves.append((source, destination))
    return moves


def _assemble(download: Download, origin: str | None, unpacked: Path) -> Path:
    """Fetch and unpack all files of a download, and return its top folder, or its one file."""
    unpacked.mkdir()
    store = unpacked.parent
    top = unpacked / "files"
    for source in _sources(download, origin):
        _lay_out(source, top, store)
    if download.mark is not None:
        top = _data_folder(download, top, origin)
    if not any(top.glob("**/train.txt")):
        for source in _on_mirror(download.lists, origin):
            _lay_out(source, top, store)
    return top


def _sources(download: Download, origin: str | None) -> Sequence[Source]:
    if origin is None or is_mirror(origin):
        return _on_mirror(download.sources, origin)
    name = download.sources[0].name
    if download.mark:  # a folder, so the user's file is an archive
        return [Source(name, origin)]
    return [Source(name, origin, place="")]


def _on_mirror(sources: Sequence[Source], origin: str | None) -> Sequence[Source]:
    """A user's copy may have been packed anew, so it is judged by its contents and not its sum."""
    if origin is None or not is_mirror(origin):
        return sources
    base = origin.removesuffix("/")
    mirrored = []
    for source in sources:
        address = f"{base}/{source.name}"
        mirrored.append(source._replace(address=address, checksum=None))
    return mirrored


def _fetched(source: Source, store: Path) -> Path:
    if not is_address(source.address):
        path = Path(source.address).expanduser()
        require(path.is_file(), f"{path}: there is no such file. See `point2vec download --help`.")
        return path
    address_hash = hashlib.sha256(source.address.encode()).hexdigest()
    path = store / f"{address_hash[:8]}-{source.name}"
    if not path.is_file():
        _transfer(source.address, path)
    if not path.is_file():  # a whole folder has been fetched
        return path
    problem = _problem_with(path, source.checksum)
    if problem:
        path.unlink()
        raise UserError(
            f"{source.address}: {problem}, and is discarded. Try again later, or give a copy "
            "that you trust with --from."
        )
    return path


def _transfer(address: str, path: Path) -> None:
    import gdown  # slow to import
    from requests import RequestException

    print(f"Fetching {address}", file=sys.stderr, flush=True)
    fetch: Any = gdown.download_folder if _is_drive_folder(address) else gdown.download
    options = {"resume": True, "use_cookies": False, "timeout": _TIMEOUT, "retries": _RETRIES}
    partial_files = list(path.parent.glob(f"{path.name}*.gdown.part"))
    try:
        fetch(url=address, output=str(path), **options)
    except (gdown.DownloadError, RequestException) as error:
        if partial_files and "byte range" in str(error):  # this server cannot continue a file
            for partial_file in partial_files:
                partial_file.unlink()
            return _transfer(address, path)
        cause = " ".join(str(error).split())
        raise UserError(
            f"{address}: cannot be fetched: {cause:.300}\n"
            "Run the command again to continue; Google Drive lifts its quota within a day. Or get "
            "the files in another way, and give them with --from."
        ) from error


def _problem_with(path: Path, checksum: str | None) -> str | None:
    with path.open("rb") as file:
        start = file.read(200).lstrip().lower()
        if start.startswith((b"<!doctype html", b"<html")):
            return "gave a web page in place of the file, such as one about a quota or a login"
        if checksum is None:
            return None
        algorithm, expected = checksum.split(":")
        file.seek(0)
        with waiting("Verifying"):
            actual = hashlib.file_digest(file, algorithm).hexdigest()
    if actual != expected:
        return f"has the {algorithm} checksum {actual}, not {expected}"
    return None


def _lay_out(source: Source, top: Path, store: Path) -> None:
    """Fetch a source, and copy or unpack it into `top`."""
    fetched = _fetched(source, store)
    if fetched.is_dir():
        shutil.copytree(fetched, top)
    elif source.place is not None:
        destination = top / source.place
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(fetched, destination)
    else:
        try:
            _unpack(fetched, top)
        except (UserError, *_BAD_ARCHIVE) as error:
            if fetched.parent == store:
                fetched.unlink()
            cause = error if isinstance(error, UserError) else "is no whole zip or tar archive"
            raise UserError(f"{source.address}: {cause}. Nothing was unpacked.") from error


def _unpack(archive: Path, folder: Path) -> None:
    if zipfile.is_zipfile(archive):
        _unpack_zip(archive, folder)
    else:
        _unpack_tar(archive, folder)


def _unpack_zip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as packed:
        members = packed.infolist()
        size = 0
        for member in members:
            _require_inside_folder(member.filename)
            size += member.file_size
        _require_space(size, folder)
        for member in progress(members, "Unpacking"):
            packed.extract(member, folder)


def _unpack_tar(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as packed:
        members = packed.getmembers()
        size = 0
        for member in members:
            _require_inside_folder(member.name)
            if not (member.isfile() or member.isdir()):
                raise UserError(
                    f"holds {member.name!r}, a link or a device, which may leave its folder"
                )
            size += member.size
        _require_space(size, folder)
        packed.extraction_filter = getattr(tarfile, "data_filter", None)
        for member in progress(members, "Unpacking"):
            packed.extract(member, folder)


def _require_inside_folder(name: str) -> None:
    """zipfile would rename a path that leaves the folder, and older tarfiles would follow it."""
    path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    if path.anchor or ".." in path.parts:
        raise UserError(f"holds the path {name!r}, which leaves its folder")


def _require_space(needed: int, folder: Path) -> None:
    free = shutil.disk_usage(folder.parent).free
    if needed > free:
        raise OSError(f"unpacking needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} are free")


def _data_folder(download: Download, unpacked: Path, origin: str | None) -> Path:
    """The data set's top folder, however deep the archive has put it."""
    marks = []
    for path in unpacked.rglob(str(download.mark)):
        if "__MACOSX" not in path.parts:
            marks.append(path)
    if not marks:
        address = origin or download.sources[0].address
        raise UserError(f"{address}: holds no {download.mark}, so it is not {download.title}.")
    shallowest = min(marks, key=lambda path: len(path.parts))
    return shallowest.parent
