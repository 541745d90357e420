"""A user's own folder: the class and the split of each of its point cloud files."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from point2vec.cloud import SIZE, UNLABELLED, Cloud
from point2vec.data import label_table, shards
from point2vec.data.benchmarks import find_benchmark
from point2vec.data.catalog import SPLIT_NAMES, Catalog, Entry, Place, split_entries
from point2vec.data.config import DataConfig
from point2vec.data.listing import LABEL_TABLE, Listing, list_folder
from point2vec.data.split_folders import Folders, has_train_and_held_out, with_plain_splits
from point2vec.data.split_lists import with_listed_splits
from point2vec.formats import ReadOptions, read_cloud, read_with
from point2vec.formats.beside import is_chosen
from point2vec.utils.errors import UserError, warn

LAYOUTS = (
    "A folder of point cloud files: flat, <class>/, <class>/{train,val,test}/ or\n"
    "{train,val,test}/<class>/; or any folder with --data.labels. Or a benchmark's folder."
)
_BENCHMARK_MARKS = ("shapenet_pc", "synsetoffset2category.txt", "modelnet40_train.txt")
_FOLDERS_TRIED = 10  # for shards, since opening HDF5 files is slow
_ALL_PURPOSE_SUFFIXES = (".txt", ".csv", ".tsv", ".asc", ".bin", ".pt", ".pth")


def class_folder(path: Path) -> str:
    """The nearest folder above a file that does not name a split."""
    nearest_first = reversed(path.absolute().parent.parts)
    return next(name for name in nearest_first if name.lower() not in SPLIT_NAMES)


def find_own_files(root: Path, config: DataConfig) -> Catalog | None:
    """The catalog of a user's folder, or None if it holds no point cloud files."""
    catalog = shards.find_own_shards(root, config)
    if catalog is not None:
        _warn_of_clouds_beside_shards(root)
        return catalog
    if config.target and not config.labels:
        raise UserError("A target needs --labels, or data.labels in `fit`.")
    ReadOptions(config.columns)  # so that a slip is reported once, not for every file
    table = None
    if config.labels is not None:
        table = label_table.locate(config.labels, root)
    listing = list_folder(root, table)
    inner = _benchmark_below(root, listing)
    if inner is not None:
        return find_benchmark(inner, config) or find_own_files(inner, config)
    files, top = _data_files(root, listing.files, config)
    if not files:
        return None

    problems: list[str] = []
    if table is None:
        places = _places_by_folder(listing, files)
        for folder in dict.fromkeys([root, top]):
            _check_unnamed_tables(folder, places)
    else:
        places, problems = label_table.read_labels(table, root, files, config.target)
        places = _with_split_folders(listing, places)
    places, list_problems = with_listed_splits(listing, places)
    places, label_files, label_problems = _with_label_files(listing, places, config)
    problems += list_problems + label_problems
    return _catalog(root, places, label_files, problems, config)


def _warn_of_clouds_beside_shards(root: Path) -> None:
    clouds = []
    for path in list_folder(root).files:
        suffix = path.suffix.lower()
        is_list = suffix == ".txt" and path.parent == root
        if not is_list and suffix not in shards.SUFFIXES:
            clouds.append(path)
    if clouds:
        warn(
            f"{root}: its shards are read, and {len(clouds):,} other file(s) are passed over, "
            f"such as {clouds[0]}. To read those, move the shards away."
        )


def _benchmark_below(root: Path, listing: Listing) -> Path | None:
    """A subfolder with a benchmark or shards, whose files must not be split anew as a user's."""
    marked = []
    hdf5_folders = []
    for folder, names in listing.names.items():
        if folder == root:
            continue
        if any(mark in names for mark in _BENCHMARK_MARKS):
            marked.append(folder)
        elif any(name.endswith(shards.SUFFIXES) for name in names):
            hdf5_folders.append(folder)
    for folder in hdf5_folders[:_FOLDERS_TRIED]:
        if shards.find_shards(folder):
            marked.append(folder)
    if not marked:
        return None
    folder = marked[0]
    holds_all_data = len(marked) == 1 and all(path.is_relative_to(folder) for path in listing.files)
    if not holds_all_data:
        raise UserError(
            f"{root} holds a benchmark, or shards of many clouds, beside other data. Point "
            f"--data.data_dir at {folder}, or list the shards in train_files.txt and "
            "test_files.txt."
        )
    return folder


def _with_label_files(
    listing: Listing, places: dict[Path, Place], config: DataConfig
) -> tuple[dict[Path, Place], dict[Path, Path], list[str]]:
    """The usable files, the label file of each, and a problem for each file that lacks one."""
    label_files = {}
    for path, label_file in listing.label_files.items():
        if path in places and is_chosen(label_file, config.label_column):
            label_files[path] = label_file
    if not label_files:
        return places, {}, []
    _require_one_cloud_each(label_files)
    unlabelled = [path for path in places if path not in label_files]
    if len(unlabelled) > len(label_files) and config.label_column is None:
        warn(
            f"The label files are passed over, since {len(unlabelled):,} of {len(places):,} "
            f"clouds have none, such as {unlabelled[0]}."
        )
        return places, {}, []
    example = min(label_files.values())
    problems = [f"{path}: has no label file, as others do ({example})." for path in unlabelled]
    labelled = {path: place for path, place in places.items() if path in label_files}
    return labelled, label_files, problems


def _require_one_cloud_each(label_files: dict[Path, Path]) -> None:
    """The folder `labels` lies beside every class's folder, and their files may be named alike."""
    first_clouds: dict[Path, Path] = {}
    for path, label_file in label_files.items():
        first = first_clouds.setdefault(label_file, path)
        if first is not path and first.parent != path.parent:
            raise UserError(
                f"{label_file}: may be for {first} or for {path}. Move it beside its cloud."
            )


def _catalog(
    root: Path,
    places: dict[Path, Place],
    label_files: dict[Path, Path],
    problems: list[str],
    config: DataConfig,
) -> Catalog:
    names = {place.class_name for place in places.values() if place.class_name is not None}
    class_names = tuple(sorted(names))
    labels = {name: label for label, name in enumerate(class_names)}
    splits: dict[str, list[Entry]] = defaultdict(list)
    numbers = {}
    for path, place in places.items():
        label = UNLABELLED
        if place.class_name is not None:
            label = labels[place.class_name]
        split = place.split or "train"
        label_file = label_files.get(path) if label_files else None
        splits[split].append(Entry(path, label, label_file))
        if place.number is not None:
            numbers[str(path)] = place.number
    is_unsplit = splits.keys() == {"train"}
    if is_unsplit:
        splits = split_entries(splits["train"])
    return Catalog(
        "folder",
        root,
        dict(splits),
        partial(_read, config),
        class_names,
        is_benchmark=False,
        version=repr((config.label_column, config.columns)),
        problems=tuple(problems),
        is_unsplit=is_unsplit,
        numbers=numbers or None,
    )


def _data_files(root: Path, files: list[Path], config: DataConfig) -> tuple[list[Path], Path]:
    """The files without the lists that lie above the data, and the deepest folder with them all."""
    top = root
    while files:
        depth = len(top.parts) + 1
        loose = [path for path in files if len(path.parts) == depth]
        if len(loose) == len(files):
            break
        strays = {path for path in loose if _is_no_cloud(path, config)}
        if strays:
            files = [path for path in files if path not in strays]
        first_name = files[0].parts[depth - 1]
        last_name = files[-1].parts[depth - 1]
        if len(loose) > len(strays) or first_name != last_name:  # the files are sorted
            break
        top /= first_name
    return files, top


def _check_unnamed_tables(root: Path, places: dict[Path, Place]) -> None:
    """Beside a labels.csv that the user has not named, the folders may be sites, not classes."""
    remedy = "To take the classes from it, name it with --data.labels in `fit`, or --labels."
    for table in root.iterdir():
        if not LABEL_TABLE.fullmatch(table.name):
            continue
        try:
            table_places, _ = label_table.read_labels(table, root, list(places))
        except UserError:  # it is a list of another kind
            table_places = {}
        for path, place in table_places.items():
            folder_class = places[path].class_name
            if folder_class not in (None, place.class_name):
                raise UserError(
                    f"{path}: its folder says {folder_class}, but {table} says {place.class_name}. "
                    f"{remedy} To go by the folders, move the table away."
                )
        warn(f"{table}: passed over. {remedy}")


def _is_no_cloud(path: Path, config: DataConfig) -> bool:
    """Beside class folders, a file such as classes.txt or model.bin is not data."""
    if path.suffix.lower() not in _ALL_PURPOSE_SUFFIXES:
        return False
    try:
        read_cloud(path, columns=config.columns, attributes=False)
    except UserError:
        warn(f"{path}: passed over, since it lies beside the data's folders and is no point cloud.")
        return True
    return False


def _places_by_folder(listing: Listing, files: list[Path]) -> dict[Path, Place]:
    root = listing.root
    places = {}
    example_of_layout = {}
    class_names = set()
    for path, place in zip(files, _read_folder_names(listing, files), strict=True):
        places[path] = place
        layout = place.split is None, place.class_name is None
        example_of_layout[layout] = path
        if place.class_name is not None:
            class_names.add(place.class_name.lower())
    if len(example_of_layout) != 1:
        examples = " and ".join(str(path) for path in example_of_layout.values())
        raise UserError(
            f"{root} mixes layouts, as in {examples}. Either every file or none must be in a class "
            "folder, and likewise in a train, val or test folder."
        )
    if has_train_and_held_out(class_names):
        raise UserError(
            f"{root}: has other folders with clouds beside train and test. Move them away. A "
            "folder such as eval or holdout must be renamed to val or test."
        )
    _require_one_spelling(root, set(places.values()))
    return places


def _require_one_spelling(root: Path, places: set[Place]) -> None:
    """No cloud of test/Chair could be classified rightly by a model of train/chair."""
    trained = {place.class_name or "" for place in places if place.split == "train"}
    spellings = {name.casefold(): name for name in trained}
    for place in places:
        name = place.class_name or ""
        if name not in trained and name.casefold() in spellings:
            raise UserError(
                f"{root}: the class {spellings[name.casefold()]!r} of train is spelt {name!r} in "
                f"{place.split}. Rename one of the folders."
            )


def _with_split_folders(listing: Listing, places: dict[Path, Place]) -> dict[Path, Place]:
    """Where a table gives no splits, the folders train, val and test still do."""
    if any(place.split for place in places.values()):
        return places
    files = list(places)
    splits = [place.split for place in _read_folder_names(listing, files)]
    if not all(splits):
        _refuse_test_folder(listing.root, files)
        return places
    with_splits = {}
    for path, split in zip(files, splits, strict=True):
        with_splits[path] = places[path]._replace(split=split)
    return with_splits


def _refuse_test_folder(root: Path, files: list[Path]) -> None:
    """If the folders' splits are ignored, the files in a test folder would be trained on."""
    folders = with_plain_splits(_folder_names(root, path) for path in files)
    names = set(chain.from_iterable(folders.values()))
    has_test = any(SPLIT_NAMES.get(name.lower()) == "test" for name in names)
    if has_test or has_train_and_held_out(names):
        raise UserError(
            f"{root}: only some of the files lie in train, val or test folders. Move the "
            "others there, or give the table of labels a column `split`."
        )


def _folder_names(root: Path, path: Path) -> Folders:
    return path.parts[len(root.parts) : -1]


def _read_folder_names(listing: Listing, files: list[Path]) -> list[Place]:
    """The split and the class that each file's folders name."""
    folders = [_folder_names(listing.root, listing.named(path)) for path in files]
    plain_folders = with_plain_splits(folders)
    distinct_places = _places_of(list(plain_folders.values()))
    places = dict(zip(plain_folders, distinct_places, strict=True))
    return [places[names] for names in folders]


def _places_of(folders: list[Folders]) -> list[Place]:
    """The level of the classes is decided for all files at once, since a class may be called train.

    A folder that holds everything, as an unpacked archive leaves it, is no class if there are
    several classes within it.
    """
    top_folders = {names[0].lower() for names in folders if names}
    class_level = 1 if top_folders <= SPLIT_NAMES.keys() else 0
    places = [_place_of(names, class_level) for names in folders]
    class_names = {place.class_name for place in places}
    if len(class_names) > 1 or class_names == {None}:
        return places
    unwrapped = [names[:class_level] + names[class_level + 1 :] for names in folders]
    inner_places = _places_of(unwrapped)
    inner_names = {place.class_name for place in inner_places}
    if len(inner_names - {None}) > 1:
        return inner_places
    return places


def _place_of(names: Folders, class_level: int) -> Place:
    """The split is named by the first folder, other than the class's, that names one."""
    class_name = None
    split = None
    for level, name in enumerate(names):
        if level == class_level:
            class_name = name
        elif split is None:
            split = SPLIT_NAMES.get(name.lower())
    return Place(split, class_name)


def _read(config: DataConfig, entry: Entry) -> list[Cloud]:
    channels = config.channels or ()
    needs_attributes = any(name != SIZE for name in channels)  # the size is computed, not read
    options = ReadOptions(
        config.columns, config.label_column, needs_attributes, label_file=entry.label_file
    )
    cloud = read_with(entry.path, options)
    return [replace(cloud, label=entry.label)]
