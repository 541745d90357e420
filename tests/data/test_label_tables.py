import json
import os
import unicodedata
from pathlib import Path

import pytest

from point2vec import Point2VecWarning, UserError
from point2vec.data.config import DataConfig
from point2vec.data.corpus import recognise
from point2vec.data.label_table import read_labels
from tests.support import folders
from tests.support.folders import corpus_of
from tests.support.runs import cli, refused

CLASS_OF = {"0": "chair", "1": "Tür", "2": "chair", "3": "Tür", "4": "chair", "5": "floor lamp"}


@pytest.fixture(autouse=True)
def _scans(workdir):
    for stem in CLASS_OF:
        folders.write_cloud(Path(f"scans/{stem}.xyz"), folders.cloud(int(stem), 0))


def table(row="{stem}.xyz,{name}", header="file,class\n", end="\n"):
    rows = [
        row.format(stem=stem, name=name, number=number, split="Test" if number > 4 else "train")
        for number, (stem, name) in enumerate(CLASS_OF.items(), 1)
    ]
    return header + end.join(rows) + end


def catalog(contents, name="mine.csv"):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return recognise(DataConfig("scans", labels=name))


def stems(entries):
    return [entry.path.stem for entry in entries]


FORMS = {
    "clean": table(),
    "no header": table(header=""),
    "semicolons": table("{stem}.xyz;{name}", "sep=;\nFile name;Label\n", "\r\n").encode("cp1252"),
    "unicode text": table("{stem}.xyz\t{name}", "FILE\tCLASS\n").encode("utf-16"),
    "spaces": table('{stem}.xyz    "{name}"', ""),
    "markdown": table("| {stem}.xyz | {name} |", "| file | class |\n|---|:--|\n"),
    "title": table(
        " {stem}.xyz , {name} ,,", "My scans, 2024\n,,\n# note\nfile,class,,\n", "\n,\n"
    ),
    "class first": table("{name},{stem}.xyz", ""),
    "unknown header": table("{stem},{name}", "Datei,Klasse\n"),
    "pandas": table("{number},{stem},{name}", ",scan,kind\n"),
    "row numbers, no header": table("{number},{stem},{name}", ""),
    "R": table('"{number}" "{stem}.xyz" "{name}"', '"file" "class"\n'),
    "windows paths": table("C:\\work\\scans\\{stem}.XYZ,{name}"),
    "decomposed": unicodedata.normalize("NFD", table()),
    "more columns": table("{number},{stem}.xyz,me,{name},0.5", "id,filename,by,label,weight\n"),
    "id and path": table("{stem},{name},scans/{stem}.xyz", "object_id,kind,object_path\n"),
    "name and path, no header": table("{stem}.xyz,{name},D:/scans/{stem}.xyz", ""),
    "pasted twice": table() + table(),
}


@pytest.mark.filterwarnings("ignore:.*columns are not used")
@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it(form):
    listed = catalog(FORMS[form])
    entries = [entry for split in listed.splits.values() for entry in split]
    assert {entry.path.stem: listed.class_names[entry.label] for entry in entries} == CLASS_OF
    assert listed.problems == ()
    assert listed.splits == catalog(FORMS["clean"]).splits


@pytest.mark.parametrize("header", ["file,class,split\n", ""])
def test_a_column_gives_the_split(header):
    splits = catalog(table("{stem}.xyz,{name},{split}", header)).splits
    assert (stems(splits["train"]), stems(splits["test"])) == (list("0123"), list("45"))


def test_split_folders_count_when_the_table_has_no_splits():
    for stem in CLASS_OF:
        folder = Path("scans", "test" if stem in "03" else "train")
        folder.mkdir(exist_ok=True)
        Path(f"scans/{stem}.xyz").rename(folder / f"{stem}.xyz")
    assert stems(catalog(table()).splits["test"]) == ["0", "3"]


def test_numbers_as_classes_and_as_names():
    listed = catalog("".join(f"{stem},{int(stem) % 2}\n" for stem in CLASS_OF))
    assert all(entry.label == int(entry.path.stem) % 2 for entry in listed.splits["train"])


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (table() + "1.xyz,chair", "lines 3 and 8 disagree about '1.xyz'"),
        (table().replace("chair", "Chair", 1), "'Chair' at line 2 is spelt 'chair' at line 4"),
        ("0.xyz,1\n1.xyz,1.0", "'1' at line 1 is spelt '1.0' at line 2"),
        (table().replace("floor lamp", "lamp, floor"), "line 7 has more cells than the header"),
        (table("{stem}.xyz,{name},x", "file,class,split\n"), "line 2: the split is 'x'"),
        (table("{stem}.xyz,{name},a", "file,class,label\n"), "class and label could each be"),
        (table("{stem}.xyz,{name},a", ""), "2 columns that could be the class"),
        (table("{stem}.xyz,{split}", "file,split\n"), "no column of classes"),
        (table("other_{stem}.xyz,{name}"), "no row with both .* such as 0.xyz"),
        (table().replace("chair", "chair\0", 1), "line 2: .* invisible control character"),
        ("", "no row with both"),
        ("a/" * 60_000 + ",chair", "no row with both"),
        ("1.5,2.5,3.5\n" * 1_000_000, "no row with both"),
    ],
    ids=lambda value: value[-30:],
)
def test_an_unclear_table_is_refused(contents, cause):
    with pytest.raises(UserError, match=f"mine.csv: .*{cause}"):
        catalog(contents)


def test_a_name_that_fits_two_files_is_refused_and_paths_tell_them_apart():
    for folder in "ab":
        folders.write_cloud(Path(f"scans/{folder}/x.xyz"), folders.cloud(0, 0))
    with pytest.raises(UserError, match=r"could be scans/a/x\.xyz or scans/b/x\.xyz"):
        catalog(table() + "x.xyz,chair")
    assert catalog(table() + "a/x.xyz,chair\nscans/b/x,chair").problems == ()


@pytest.mark.parametrize("header", ["file,class\n", ""])
def test_files_missing_from_either_side_are_named(capsys, header):
    text = table(header=f"{header}gone.xyz,sofa\n").replace("5.xyz,floor lamp\n", "")
    Path("scans/mine.csv").write_text(text.replace("4.xyz,chair", "4.xyz,NA"), encoding="utf-8")
    message = refused(capsys, "inspect", "scans", "--labels", "mine.csv")
    assert "3 bad file(s)" in message
    for fact in ("'gone.xyz' is not in scans", "5.xyz: is not in", "4.xyz: has no class at line"):
        assert fact in message
    with pytest.raises(UserError, match="skip_bad_files"):
        corpus_of(DataConfig("scans", labels="mine.csv"))
    with pytest.warns(Point2VecWarning, match="3 bad"):
        corpus = corpus_of(DataConfig("scans", labels="mine.csv", skip_bad_files=True))
    assert corpus.summary().startswith("folder: 2 train, 2 test, 2 classes")


def test_an_edited_table_reaches_the_cache():
    for labels in ("aabbbb", "bbaabb"):
        rows = [f"{i},{name},{'train' if i < 4 else 'test'}\n" for i, name in enumerate(labels)]
        Path("labels.csv").write_text("".join(rows))
        train = corpus_of(DataConfig("scans", labels="labels.csv")).train
        assert "".join("ab"[label] for label in train.labels) == labels[:4]


def test_a_table_that_is_not_used_is_pointed_out():
    Path("scans/labels.csv").write_text(table(), encoding="utf-8")
    with pytest.warns(Point2VecWarning, match="--data.labels"):
        assert corpus_of(DataConfig("scans")).class_names == ()
    with pytest.raises(UserError, match="for your own folders"):
        corpus_of(DataConfig("generated:2", labels="scans/labels.csv"))


def test_a_table_probes_as_class_folders_do():
    checkpoint = Path(__file__).parents[1] / "promises" / "format_1" / "pretrain.ckpt"
    for stem, name in CLASS_OF.items():
        folders.write_cloud(Path(f"sorted/{name}/{stem}.xyz"), folders.cloud(int(stem), 0))
    Path("labels.csv").write_text(table(), encoding="utf-8")
    cli("probe", checkpoint, "scans", "--labels", "labels.csv", "--json", "table.json")
    cli("probe", checkpoint, "sorted", "--json", "folders.json")
    by_table = json.loads(Path("table.json").read_text())
    by_folders = json.loads(Path("folders.json").read_text())
    assert by_table | {"data_dir": None} == by_folders | {"data_dir": None}


def test_a_map_takes_its_groups_from_a_table(monkeypatch):
    checkpoint = Path(__file__).parents[1] / "promises" / "format_1" / "pretrain.ckpt"
    Path("scans/mine.csv").write_text(table().replace("4.xyz,chair\n", ""), encoding="utf-8")
    drawn = []
    monkeypatch.setattr(
        "point2vec.cli.pictures.png.write_map",
        lambda *arguments: drawn.append(arguments) or arguments[1].touch(),
    )
    flags = "--show", "map", "--labels", "mine.csv", "--limit", 3, "-o", "map.png"
    with pytest.warns(Point2VecWarning, match="4.xyz: is not in"):
        cli("visualize", checkpoint, "scans", *flags)
    _, _, names, groups = drawn[0][0]
    members = {group: [Path(names[row]).stem for row in rows] for group, rows in groups.items()}
    assert members == {"chair": ["0", "2"], "(no class)": ["4"]}


def test_files_that_differ_only_in_their_folder_are_told_apart_by_the_cache():
    for seed, name in enumerate("ab"):
        os.utime(folders.write_cloud(Path(f"twins/{name}/x.npy"), folders.cloud(seed, 0)), (0, 0))
    trained_on = []
    for first, second in (("train", "test"), ("test", "train")):
        Path("labels.csv").write_text(f"a/x.npy,thing,{first}\nb/x.npy,thing,{second}")
        trained_on.append(corpus_of(DataConfig("twins", labels="labels.csv")).train.cloud(0).points)
    assert (trained_on[0] != trained_on[1]).any()


def places_in(text, names, target=None):
    """Each file's place, by its name. Reading a table opens no cloud, so none is written."""
    Path("t.csv").write_text(text, encoding="utf-8")
    files = [Path("data", name) for name in names]
    places, problems = read_labels(Path("t.csv"), Path("data"), files, target)
    assert problems == []
    return [places[file] for file in files]


def splits_by(header, cells):
    names = [f"s{index}.ply" for index in range(len(cells))]
    rows = [f"{name},thing,{cell}" for name, cell in zip(names, cells, strict=True)]
    places = places_in("\n".join([f"file,class,{header}", *rows]), names)
    return [place.split for place in places]


@pytest.mark.parametrize(
    ("header", "cells", "splits"),
    [
        ("dataset", ["Training set", "test_set", "valid"], "train test val"),
        ("is_test", ["False", "TRUE", "0", "1.0"], "train test train test"),
        ("inTrain", ["yes", "no"], "train test"),
        ("holdout", ["", "x", ""], "train test train"),
        ("is_val,is_test", ["0,0", "1,0", "0,1"], "train val test"),
        ("train,val,test", ["1,0,0", "0,1,0", "0,0,1"], "train val test"),
        ("vehicle,use", ["train,test", "bus,train"], "test train"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not used. 'vehicle'")
def test_a_split_is_obeyed_under_any_title(header, cells, splits):
    assert splits_by(header, cells) == splits.split()


@pytest.mark.parametrize(
    ("header", "cells", "cause"),
    [
        ("dataset", ["train", "test", "dev", "train"], "line 4: the split is 'dev'.* 'dataset'"),
        ("dataset", ["train", "", "test"], "line 3: the split is ''"),
        ("use", ["", "", "", "test"], "line 2: the split is ''"),
        ("use", ["train", *["holdout"] * 9], "line 3: the split is 'holdout'"),
        ("use", ["test", *["learn"] * 9], "line 3: the split is 'learn'"),
        ("use", ["train", "test", *["spare", "lost"] * 9], "line 4: the split is 'spare'"),
        ("is_test", ["0", "1", ""], "line 4: its 'is_test' is ''"),
        ("is_test", ["0", "maybe", "perhaps"], "line 3: its 'is_test' is 'maybe'"),
        ("is_train,is_test", ["1,0", "1,1"], "line 3: is marked for test and train"),
        ("is_train,is_test", ["1,1.5", "0,0"], "line 2: its 'is_test'"),
        ("is_train,is_test", ["1,0", "0,0"], "line 3: is marked for no split"),
        ("is_valid", ["0", "1"], "Call it is_val or is_usable"),
        ("split1,split2", ["train,test", "test,train"], "could each be the split"),
    ],
)
def test_an_odd_split_is_an_error(header, cells, cause):
    with pytest.raises(UserError, match=cause):
        splits_by(header, cells)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("status", ["valid", "invalid", "valid"]),
        ("test", ["passed", "failed"]),
        ("vehicle", ["train", "bus", "car", "tram"]),
        ("fold", ["1", "2"]),
    ],
)
def test_other_columns_are_named_as_unused(header, cells):
    with pytest.warns(Point2VecWarning, match=f"not used: '{header}'.* call it `split`"):
        assert splits_by(header, cells) == [None] * len(cells)


@pytest.mark.parametrize("header", ["id,kind,location\n", "uid,kind,location\n", ""])
def test_a_path_tells_apart_the_files_that_share_an_id(header):
    names = [f"{kind}/n{number}.ply" for kind in "ab" for number in range(3)]
    rows = [f"{Path(name).stem},{name[0]},{name}\n" for name in names]
    places = places_in(header + "".join(rows), names)
    assert [place.class_name for place in places] == list("aaabbb")


@pytest.mark.parametrize("header", ["id", "uid"])
def test_an_id_and_a_path_that_disagree_are_refused(header):
    text = f"{header},class,location\na,x,a.ply\nb,x,c.ply\nc,y,b.ply"
    with pytest.raises(UserError, match="could be the file, and at line 3"):
        places_in(text, ["a.ply", "b.ply", "c.ply"])


@pytest.mark.parametrize(
    "row",
    ["{0},{1}", "{0}.0,{1}", "site/{0}.LAS,{1}", "{0:09},{1}", "{1},{0}", "{2},{0},{1}"],
)
def test_a_number_finds_its_file_without_its_leading_zeros(row):
    classes = {70: "a", 0: "b", 2: "b", 12345: "a", 1: "c"}
    names = [f"site/{number:05}.las" for number in classes]
    rows = [row.format(*pair, index) for index, pair in enumerate(classes.items())]
    places = places_in("\n".join(rows), names)
    assert [place.class_name for place in places] == list(classes.values())


def test_a_number_that_fits_two_files_is_refused():
    with pytest.raises(UserError, match=r"'7' could be data/007\.ply or data/07\.ply"):
        places_in("id,class\n7,a\n8,b", ["07.ply", "007.ply", "08.ply"])


@pytest.mark.filterwarnings("ignore:.*columns are not used")
def test_other_numbers_do_not_pass_for_files_that_have_lost_their_zeros():
    names = [f"{number:03}.ply" for number in range(4)]
    text = "id,scan,class\n0,003,d\n1,002,c\n2,001,b\n3,000,a"
    assert [place.class_name for place in places_in(text, names)] == list("abcd")
    text = "id;mass\n000;1,1\n001;2,1\n002;3,2\n003;4,3"
    assert [place.number for place in places_in(text, names, "mass")] == [1.1, 2.1, 3.2, 4.3]
