import pytest

from point2vec.errors import UserError
from point2vec.formats import read_text

TABLE = '"file",class\ncafé.ply,Stühle\nb.ply,table\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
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
        "BMW.ply,car\n",
        "#" * 80 + "\n",
        "a,b\n" * 99_999 + "ñ",
    ],
    ids=len,
)
def test_utf_8_is_never_mistaken(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    assert read_text(tmp_path / "a.csv") == text


def test_what_is_no_text_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"PK\x03\x04" + bytes(range(256)))
    with pytest.raises(UserError, match=r"a\.csv: is not text"):
        read_text(tmp_path / "a.csv")
    with pytest.raises(UserError, match=r"b\.csv: cannot be read"):
        read_text(tmp_path / "b.csv")
