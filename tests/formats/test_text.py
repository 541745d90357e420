import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from point2vec.formats import read_cloud, read_points, text
from point2vec.utils.errors import Point2VecWarning
from tests.formats.forms import as_text, random_points, refusal, seeded

POINTS = [[1.5, 2, -3], [4, 5.25, 6]]


@pytest.fixture
def saved(tmp_path):
    def save(content, encoding="utf-8"):
        path = tmp_path / "scan.txt"
        path.write_bytes(content.encode(encoding))
        return path

    return save


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        "1.5 2 -3\n4 5.25 6",
        "  1.5\t\t2   -3 \n\t+4. 525e-2 6\n",
        "1.5, 2, -3\n4, 5.25, 6\n",
        "1,5 2 -3\n4 5,25 6\n",
        '"1,5",2,-3\n4,"5,25",6\n',
        "x;y;z;\n1,5;2;-3;\n;;;\n4;5,25;6;\n",
        "//X Y Z Scalar field\n2\n1.5 2 -3 9\n4 5.25 6 9\n",
        "1\n1.5 2 -3 9\n1\n4 5.25 6 9\n",
        "My first scan\n1.5 2 -3\n4 5.25 6\n",
        "Scan of room 3,,,\n,,,\nz,y,x,i\n-3,2,1.5,9\n6,5.25,4,9\n",
        "Exported on 12 March 2024 at 10\nx y z\n1.5 2 -3\n4 5.25 6\n",
        "# 7 8 9\n1.5 2 -3 # first\n// 7 8 9\n\n% 7 8 9\n4 5.25 6\n\n\n",
        "# columns: z y x\n-3,2,1.5\n6,5.25,4\n",
        "# x y z and a normal\n1.5 2 -3 0 0 1 9\n4 5.25 6 0 0 1 9\n",
        ",x,y,z\n0,1.5,2,-3\n1,4,5.25,6\n",
        'name,"X (m)",Y [m],Z\n"a, #1",1.5,2,-3\n椅子,4,5.25,6\n',
        "Point ID\tNorthing\tEasting\tElevation\nP1\t2\t1.5\t-3\nP2\t5.25\t4\t6\n",
        "x,y,z,elevation\nm,m,m,m\n1.5,2,-3,\n4,5.25,6,9\n",
        '"i","Points:0","Points:1","Points:2"\n9,1.5,2,-3\n9,4,5.25,6\n',
        '"x" "y" "z"\n"1" 1.5 2 -3\n"2" 4 5.25 6\n',
        "P,N,E,Z,D\n1,2,1.5,-3,TREE\n2,5.25,4,6,TREE\n",
        "px pz py\n1.5 -3 2\n4 6 5.25\n",
        "z_m|x_m|y_m\n-3|1.5|2\n6|4|5.25\n",
        "# x right, y up, z forward\n1.5 2 -3\n4 5.25 6\n",
        "# z is up\n1.5 2 -3\n4 5.25 6\n",
        "Survey north side\n1.5 2 -3\n4 5.25 6\n",
        "Site: Bridge, Berlin, Mitte\nx,y,z\n1.5,2,-3\n4,5.25,6\n",
        ",1.5,,2,-3\n,4,,5.25,6\n",
        'x,y,z,note\n1.5,2,-3,"two\nlines"\n4,5.25,6,ok\n',
        "a,b,c\n1.5,2,-3\n4,5.25,6\n",
    ],
)
def test_text_as_people_save_it(saved, content):
    assert read_points(saved(content)).tolist() == POINTS


@seeded(max_examples=150)
@given(
    seed=st.integers(0, 99),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,"]),
    order=st.none() | st.permutations(range(4)),
    lead_in=st.sampled_from(["", "//", "# "]),
    case=st.sampled_from([str.lower, str.upper]),
    top=st.sampled_from(["", "Küche\n", "30\n", "# a comment\n\n"]),
    filler=st.sampled_from(["", "\n", "# note\n"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_mix_of_habits(
    saved, seed, marks, order, lead_in, case, top, filler, newline, encoding
):
    delimiter, decimal_mark = marks
    points, labels = random_points(30, seed), np.arange(30) % 4
    table = np.column_stack([points, labels])[:, order or slice(None)]
    if order:
        top += lead_in + case(as_text([np.array(["x", "y", "z", "part"])[order]], delimiter))
    rows = as_text(table.tolist(), delimiter).replace(".", decimal_mark)
    content = (top + rows.replace("\n", "\n" + filler, 2)).replace("\n", newline)
    cloud = read_cloud(saved(content, encoding), "Part" if order else -1)
    np.testing.assert_array_equal(cloud.points, points)
    np.testing.assert_array_equal(cloud.parts, labels, strict=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 2\n3 4\n", "has 2 values"),
        ("1 2 3 9\n4 5 6 9\n7 8 9", "line 3 ('7 8 9') has 3 values"),
        ("1 2 3\n4 5 6 7\n", "line 2"),
        ("1 oops 3\n4 5 6\n7 8 9\n", "line 1"),
        ("1 2 3\n4 5 6\nTotal: 2 points\n", "line 3"),
        ("1.234;2,5;3\n4;5;6\n", "thousands"),
        ("1,234\t567\t8\n12,345\t6\t7\n", "decimals or thousands"),
        ("1,05,2,50,-0,25\n4,00,5,25,6,10\n", "both columns and decimals"),
        ("x,y,z\n1,5,2,5,3,5\n4,5,5,5,6,5\n", "no header for rows of 6 values"),
        ("# x right, y up, z forward\n1 2 3 0 0 1\n4 5 6 0 0 1\n", "line 1 (# x right"),
        ("# the x y z of points\n1 2 3 0 0 1\n4 5 6 0 0 1\n", "line 1 (# the x"),
        ("Site: Bridge, Berlin, Mitte\n1,2,3\n4,5,6\n", "which columns are x, y and z"),
        ("(1.5) (2.5) 3\n4 5 6\n7 8 9\n", "'(1.5)' where a number belongs"),
        ("1.5- 2.5- 3\n4 5 6\n7 8 9\n", "'1.5-' where a number belongs"),
        ("1.5D+03 2D0 3D0\n4 5 6\n7 8 9\n", "'1.5D+03' where a number belongs"),
        ("id,a,b,c\n7,1,2,3\n9,4,5,6\n", "which columns are x, y and z"),
        ("y,x,h\n1,2,3\n4,5,6\n", "which columns are x, y and z"),
        ("# shot time range\n1 2 3\n4 5 6\n", "which columns are x, y and z"),
        ("xc zc yc\n1 2 3\n4 5 6\n", "which columns are x, y and z"),
        ("// X Depth Y\n# note\n1 2 3\n4 5 6\n", "which columns are x, y and z"),
        (",,,255,0,0\n" * 30 + "1,2,3,255,0,0\n", "line 31"),
        ("x,y,z,X\n1,2,3,4\n4,5,6,7\n", "more than once"),
        ("0,1,2\n0.5,1.5,2.5\n3.5,4.5,5.5\n", "header of column numbers"),
        (as_text([i, 0.5, i / 3, 2] for i in range(9)), "number the rows"),
        (as_text(random_points().T), "transposed"),
        ("3\n1 2 3\n4 5 6\n", "announces 3 points but has 2"),
        ('1,2,3,"a\n4,5,6,b\n7,8,9,c"\n1,1,1,d\n', "quotation mark"),
    ],
)
def test_doubtful_text_is_refused_with_its_cause(saved, content, cause):
    assert cause in refusal(saved(content))


@pytest.mark.parametrize("title", ["# x right, y up, z forward", "# the x y z of points"])
def test_a_title_is_not_taken_for_the_header_once_columns_are_named(saved, title):
    path = saved(f"{title}\n1.5 2 -3 0 0 1\n4 5.25 6 0 0 1\n")
    assert read_points(path, columns="x,y,z").tolist() == POINTS


@pytest.mark.filterwarnings("error")
def test_blocks_keep_the_order_and_the_line_numbers(saved, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_LINES", 4)
    content = "x y z\n" + as_text(random_points()) + "\n" * 9
    np.testing.assert_array_equal(read_points(saved(content)), random_points())
    assert refusal(saved(content + "1 2\n")).startswith("line 41 ")


@pytest.mark.parametrize("column", [3, -1, "label", "LABEL"])
def test_labels_stay_aligned_with_the_points(saved, column):
    path = saved("x,y,z,Label,\n1,2,3,3.000000,\nnan,0,0,nan,\n4,5,6,-1,\n")
    with pytest.warns(Point2VecWarning):
        assert read_cloud(path, column).parts.tolist() == [3, -1]


@pytest.mark.parametrize(
    ("content", "column", "cause"),
    [
        ("1 2 3 0.5\n4 5 6 1\n", 3, "label 0.5"),
        ("1 2 3 nan\n4 5 6 1\n", 3, "label nan"),
        ("1 2 3 leg\n4 5 6 seat\n", 3, "line 1"),
        ("1 2 3 0\n4 5 6 1\n", 4, "no label column 4"),
        ("1 2 3 0\n4 5 6 1\n", -5, "no label column -5"),
        ("1 2 3\n4 5 6\n", -1, "coordinate"),
        ("1 2 3 0\n4 5 6 1\n", "part", "no header"),
        ("x y z label\n1 2 3 0\n4 5 6 1\n", "part", "'label'"),
    ],
)
def test_bad_labels_are_refused(saved, content, column, cause):
    assert cause in refusal(saved(content), label_column=column)


@pytest.mark.filterwarnings("ignore:.*dropped 1 of 3 points")
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    ("header", "rows", "empty"),
    [
        ("x,y,z\n", ["1.5,2,-3", "4,5.25,6"], ",,"),
        ("x,y,z\n", ["1.5,2,-3", "4,5.25,6"], "NA,NA,NA"),
        ("x,y,z,name\n", ["1.5,2,-3,a", "4,5.25,6,b"], ",,,wall"),
        ("x\ty\tz\ti\n", ["1.5\t2\t-3\t9", "4\t5.25\t6\t9"], "\t\t\t9"),
        ("id,x,y,z\n", ["1,1.5,2,-3", "2,4,5.25,6"], "7,,,"),
        ("", ["1.5,2,-3", "4,5.25,6"], "1,,3"),
        ("", ["1.5,2,-3,9", "4,5.25,6,9"], ",,,9"),
        ("", ["1.5;2;-3", "4;5.25;6"], "#N/A;5;6"),
        ("", ["1.5,2,-3", "4,5.25,6"], "#DIV/0!,2,3"),
        ("", ["1.5 2 -3", "4 5.25 6"], "-1.#IND -1.#IND 1.#QNAN"),
    ],
)
def test_a_row_without_coordinates_keeps_its_place(saved, header, rows, empty, position):
    lines = [*rows[:position], empty, *rows[position:]]
    cloud = read_cloud(saved(header + "\n".join(lines) + "\n"))
    assert cloud.points.tolist() == POINTS
    assert cloud.finite.tolist() == [row != position for row in range(3)]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1251", "shift_jis", "gbk", "euc-kr"])
def test_numbers_read_in_any_encoding(saved, encoding):
    assert read_points(saved("# Облако\n" + as_text(POINTS), encoding)).tolist() == POINTS


def test_the_top_of_a_file_has_limits(saved):
    assert "limit of 250,000 characters" in refusal(saved("1.5 " * 100_000))
    assert "none of its first 10000 lines" in refusal(saved("#\n" * 10_001 + as_text(POINTS)))


def test_pwn_has_points_with_normals(tmp_path):
    (tmp_path / "a.pwn").write_text("1.5 2 3 0 0 1\n4 5 6 0 1 0\n")
    cloud = read_cloud(tmp_path / "a.pwn")
    assert cloud.points.tolist() == [[1.5, 2, 3], [4, 5, 6]]
    assert cloud.attributes["normal"].tolist() == [[0, 0, 1], [0, 1, 0]]
    (tmp_path / "a.pwn").write_text("2\n1.5 2 3\n4 5 6\n0 0 1\n0 1 0\n")  # normals come last
    assert "announces 2 points but has 4" in refusal(tmp_path / "a.pwn")
