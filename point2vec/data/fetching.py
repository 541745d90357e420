"""Fetches, verifies and unpacks a download, so that its folder is either whole or absent."""

import hashlib
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock

from point2vec.data.downloads import Download, Source
from point2vec.utils.display import progress, waiting
from point2vec.utils.errors import UserError, require

_PATIENCE, _RETRIES = 60, 2  # seconds without a byte; and further tries, which continue the file
_DAMAGE = zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError


def is_address(origin: str) -> bool:
    return origin.lower().startswith(("http://", "https://"))


def is_mirror(origin: str) -> bool:
    """A folder with the published files under their own names, as opposed to one archive."""
    if is_address(origin):
        return origin.endswith("/") and not _is_drive_folder(origin)
    return Path(origin).expanduser().is_dir()


def _is_drive_folder(address: str) -> bool:
    return address.startswith("https://drive.google.com/") and "/folders/" in address


def is_there(target: Path) -> bool:
    return target.is_file() or (target.is_dir() and any(target.iterdir()))


@contextmanager
def installing(download: Download, folder: Path, origin: str | None) -> Iterator[None]:
    """Put it into `folder` for the caller to check. If that fails, it is taken out again.

    What has been fetched waits in a hidden folder until the check has passed, so that running
    the command again continues. A folder that was there before is only checked.
    """
    target = folder / download.target
    store = folder / f".{download.target.replace('/', '-')}.download"
    unpacked = store / "unpacked"
    if is_there(target) and not store.exists():  # which needs no right to write
        yield
        return
    try:
        store.mkdir(parents=True, exist_ok=True)
        with FileLock(store / "lock", timeout=0):
            shutil.rmtree(unpacked, ignore_errors=True)
            is_new = False
            try:
                if not is_there(target):
                    _install(download, origin, unpacked, target)
                    is_new = True
                yield
            except BaseException:
                if is_new:
                    target.rename(unpacked / "refused")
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


def _install(download: Download, origin: str | None, unpacked: Path, target: Path) -> None:
    unpacked.mkdir()
    store, top = unpacked.parent, unpacked / "files"
    for source in _sources(download, origin):
        _lay_out(source, top, store)
    if download.mark is not None:
        top = _holder_of(download, top, origin)
    if not any(top.glob("**/train.txt")):
        for source in _on_mirror(download.lists, origin):
            _lay_out(source, top, store)
    target.parent.mkdir(exist_ok=True)
    with suppress(FileNotFoundError):
        target.rmdir()  # an empty one
    top.rename(target)


def _sources(download: Download, origin: str | None) -> Sequence[Source]:
    if origin is None or is_mirror(origin):
        return _on_mirror(download.sources, origin)
    return [Source(download.sources[0].name, origin, place=None if download.mark else "")]


def _on_mirror(sources: Sequence[Source], origin: str | None) -> Sequence[Source]:
    """A user's copy may have been packed anew, so it is judged by its contents and not its sum."""
    if origin is None or not is_mirror(origin):
        return sources
    base = origin.removesuffix("/")
    return [source._replace(address=f"{base}/{source.name}", checksum=None) for source in sources]


def _fetched(source: Source, store: Path) -> Path:
    if not is_address(source.address):
        path = Path(source.address).expanduser()
        require(path.is_file(), f"{path}: there is no such file. See `point2vec download --help`.")
        return path
    path = store / f"{hashlib.sha256(source.address.encode()).hexdigest()[:8]}-{source.name}"
    if not path.is_file():
        _transfer(source.address, path)
    if path.is_file() and (problem := _problem_with(path, source.checksum)):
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
    options = {"resume": True, "use_cookies": False, "timeout": _PATIENCE, "retries": _RETRIES}
    begun = [*path.parent.glob(f"{path.name}*.gdown.part")]
    try:
        fetch(url=address, output=str(path), **options)
    except (gdown.DownloadError, RequestException) as error:
        if begun and "byte range" in str(error):  # this server cannot continue a file
            for part in begun:
                part.unlink()
            return _transfer(address, path)
        raise UserError(
            f"{address}: cannot be fetched: {' '.join(str(error).split()):.300}\n"
            "Run the command again to continue; Google Drive lifts its quota within a day. Or get "
            "the files in another way, and give them with --from."
        ) from error


def _problem_with(path: Path, checksum: str | None) -> str | None:
    with path.open("rb") as file:
        if file.read(200).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            return "gave a web page in place of the file, such as one about a quota or a login"
        if checksum is None:
            return None
        algorithm, expected = checksum.split(":")
        file.seek(0)
        with waiting("Verifying"):
            found = hashlib.file_digest(file, algorithm).hexdigest()
    return None if found == expected else f"has the {algorithm} checksum {found}, not {expected}"


def _lay_out(source: Source, top: Path, store: Path) -> None:
    if (fetched := _fetched(source, store)).is_dir():
        shutil.copytree(fetched, top)
    elif source.place is not None:
        (top / source.place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(fetched, top / source.place)
    else:
        try:
            _unpack(fetched, top)
        except (UserError, *_DAMAGE) as error:
            if fetched.parent == store:
                fetched.unlink()
            cause = error if isinstance(error, UserError) else "is no whole zip or tar archive"
            raise UserError(f"{source.address}: {cause}. Nothing was unpacked.") from error


def _unpack(archive: Path, folder: Path) -> None:
    """zipfile would rename a path that leaves the folder, and older tarfiles would follow it."""
    is_zip = zipfile.is_zipfile(archive)
    packed: Any
    with zipfile.ZipFile(archive) if is_zip else tarfile.open(archive) as packed:
        members = packed.infolist() if is_zip else packed.getmembers()
        for member in members:
            path = PureWindowsPath(name := member.filename if is_zip else member.name)
            if path.anchor or ".." in path.parts:
                raise UserError(f"holds the path {name!r}, which leaves its folder")
            if not (is_zip or member.isfile() or member.isdir()):
                raise UserError(f"holds {name!r}, a link or a device, which may leave its folder")
        needed = sum(member.file_size if is_zip else member.size for member in members)
        free = shutil.disk_usage(folder.parent).free
        if needed > free:
            raise OSError(f"unpacking needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} are free")
        packed.extraction_filter = getattr(tarfile, "data_filter", None)
        for member in progress(members, "Unpacking"):
            packed.extract(member, folder)


def _holder_of(download: Download, unpacked: Path, origin: str | None) -> Path:
    """The data set's own folder, however deep the archive has put it."""
    marks = [path for path in unpacked.rglob(str(download.mark)) if "__MACOSX" not in path.parts]
    require(
        marks,
        f"{origin or download.sources[0].address}: holds no {download.mark}, so it is not "
        f"{download.title}.",
    )
    return min(marks, key=lambda path: len(path.parts)).parent
