import pytest

from point2vec.formats import read_cloud, read_points, read_text
from point2vec.utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("error")

TABLE = '"file",class\ncafé.ply,Stühle\nb.ply,table\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_words_survive_any_usual_encoding(tmp_path, encoding, newline):
    (tmp_path / "a.csv").write_text(TABLE, encoding, newline=newline)
    assert read_text(tmp_path / "a.csv") == TABLE.replace("\n", newline)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a",
        "é",
        "😀",
        "°±",
        "\t",
        "dir: /😀/椅子\n",
        "a.ply,стул\n",
        "# coding: latin1\né\n",
        "BMW.ply,car\n",
        "#" * 80 + "\n",
        "a,b\n" * 99_999 + "ñ",
    ],
    ids=len,
)
def test_utf_8_is_never_mistaken(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    assert read_text(tmp_path / "a.csv") == text


@pytest.mark.parametrize("word", ["Höhe", "façade", "Straße", "é", "45°", "m²"])
@pytest.mark.parametrize("plain_rows", [0, 5000])
def test_one_western_word_is_enough(tmp_path, word, plain_rows):
    table = "file,class\n" + "a.ply,car\n" * plain_rows + f"b.ply,{word}\n"
    (tmp_path / "a.csv").write_text(table, "cp1252")
    assert read_text(tmp_path / "a.csv") == table


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp1250", "židle stůl dveře"),
        ("cp1250", "krzesło ściana książka"),
        ("cp1251", "стул стол"),
        ("cp1252", "fenêtre façade étagère"),
        ("cp1253", "καρέκλα τραπέζι"),
        ("cp1254", "ağaç köprü ışık"),  # noqa: RUF001
        ("cp1256", "كرسي طاولة نافذة"),
        ("cp874", "เก้าอี้ โต๊ะ หน้าต่าง"),
        ("cp932", "椅子 机 テーブル"),
        ("gbk", "椅子 桌子 窗户"),
        ("big5", "椅子 桌子 窗戶"),
        ("euc-kr", "의자 책상 창문"),
    ],
)
def test_a_label_table_in_a_legacy_code_page_keeps_its_classes(tmp_path, encoding, classes):
    rows = [f"{number}.ply,{name}\n" for number, name in enumerate(classes.split())]
    table = "file,class\n" + "".join(rows)
    (tmp_path / "a.csv").write_bytes(table.encode(encoding))
    assert read_text(tmp_path / "a.csv") == table


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_decides_and_is_dropped(tmp_path, encoding):
    table = "1 2 3 židle\n4 5 6 의자\n"
    (tmp_path / "a.txt").write_bytes(f"\N{BYTE ORDER MARK}{table}".encode(encoding))
    assert read_text(tmp_path / "a.txt") == table
    assert read_points(tmp_path / "a.txt").tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("read", [read_text, read_points])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_utf_32_and_unmarked_utf_16_are_refused(tmp_path, encoding, read):
    (tmp_path / "a.csv").write_text("x,y,z\n1.5,2,3\n4,5,6\n", encoding)
    with pytest.raises(UserError, match="Save it as text, in UTF-8"):
        read(tmp_path / "a.csv")


def test_bytes_that_contradict_the_byte_order_mark_are_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"\xef\xbb\xbffile,class\na.ply,caf\xe9\n")
    with pytest.raises(UserError, match="Save it as text, in UTF-8"):
        read_text(tmp_path / "a.csv")


@pytest.mark.parametrize("other", ["T (°C)", "m²", "µ", "± €", "ÄÖÜ"])
def test_signs_do_not_garble_a_header(tmp_path, other):
    (tmp_path / "a.csv").write_text(f"Höhe;X;Y;{other}\n3;1;2;9\n6;4;5;9\n", "cp1252")
    assert read_points(tmp_path / "a.csv").tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_header_keeps_its_words(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("Höhe;Rechtswert;Hochwert;Güte\n3;1;2;9\n6;4;5;9\n", encoding)
    cloud = read_cloud(tmp_path / "a.csv")
    assert (cloud.points.tolist(), [*cloud.attributes]) == ([[1, 2, 3], [4, 5, 6]], ["güte"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_the_sample_may_end_within_a_character(tmp_path, encoding, shift):
    rows = "\u22121 2 3 😀😀😀😀\n\u22124 5 6 😀😀😀😀\n" * 400
    (tmp_path / "a.xyz").write_text(" " * shift + rows, encoding)
    assert read_points(tmp_path / "a.xyz").tolist() == [[-1, 2, 3], [-4, 5, 6]] * 400


@pytest.mark.parametrize("name", ["默认".encode("gbk"), "Küche".encode("cp437"), b"part\0\0"])
def test_a_name_in_any_code_page_leaves_the_numbers_alone(tmp_path, name):
    (tmp_path / "a.obj").write_bytes(b"g " + name + b"\nv 1 2 3\nv 4 5 6\n")
    assert read_points(tmp_path / "a.obj").tolist() == [[1, 2, 3], [4, 5, 6]]


def test_what_is_no_text_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"PK\x03\x04" + bytes(range(256)))
    with pytest.raises(UserError, match=r"a\.csv: is not text"):
        read_text(tmp_path / "a.csv")
    with pytest.raises(UserError, match=r"b\.csv: cannot be read"):
        read_text(tmp_path / "b.csv")
