import html
import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import trimesh
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text

from point2vec.cli.pictures import CLOUD_SUFFIXES, maps, picture_check, save_clouds, save_map
from point2vec.cli.pictures.maps import lay_out
from point2vec.cli.pictures.panels import Panel, feature_colours, label_colour, label_colours
from point2vec.evaluation.metrics import save_confusion_matrix
from point2vec.utils.errors import UserError

AWKWARD_NAMES = ["</script><script>", "<b>a</b> &amp;", "%{x}", r"$\unknown$", "_hidden"]
SURVEY_ORIGIN = np.array([500_000.0, 5_600_000.0, 100.0])
RED, BLUE = (255, 0, 0), (0, 0, 255)


def make_panel(count=200, **fields):
    random = np.random.default_rng(0)
    defaults = {
        "title": "cloud",
        "points": random.normal(size=(count, 3)) + SURVEY_ORIGIN,
        "colours": random.integers(256, size=(count, 3), dtype=np.uint8),
        "up_axis": "z",
    }
    return Panel(**defaults | fields)


def read_vertices(path):
    return trimesh.load(path, process=False).metadata["_ply_raw"]["vertex"]["data"]


def columns(vertices, names):
    return np.stack([vertices[name] for name in names], axis=1)


def pixels_of(path, colour):
    """The (row, column) of every pixel in a pure colour, however shaded."""
    return np.argwhere(np.abs(imread(path)[..., :3] - np.divide(colour, 255)).sum(axis=2) < 0.35)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys(), "the page must fetch nothing"

    def handle_data(self, text):
        self.texts.append(text)

    @property
    def plots(self):
        return json.loads(next(text for text in self.texts if text.startswith('[{"data"')))


@pytest.fixture
def plain_texts(monkeypatch):
    """Collects the texts of saved figures that are not parsed as mathematics."""
    texts, savefig = [], Figure.savefig

    def record(figure, *arguments, **options):
        savefig(figure, *arguments, **options)
        texts.extend(text.get_text() for text in figure.findobj(Text) if not text.get_parse_math())

    monkeypatch.setattr(Figure, "savefig", record)
    return texts


def test_red_green_and_blue_follow_the_components_despite_an_outlier():
    features = np.random.default_rng(0).uniform(-1, 1, (2000, 5)) * [0.1, 3, 9, 0.1, 1]
    features[0, 2] = 200
    [colours] = feature_colours([features])
    for channel, feature in enumerate([2, 1, 4]):
        assert np.corrcoef(colours[1:, channel], features[1:, feature])[0, 1] > 0.99
        assert colours[:, channel].std() > 55


def test_clouds_share_one_fit():
    features = np.random.default_rng(0).normal(size=(300, 8))
    features[:50, 0] += 20
    whole, piece = feature_colours([features, features[:50]])
    np.testing.assert_allclose(whole[:50], piece, atol=1)


@pytest.mark.parametrize("shape", [(1, 8), (40, 8), (40, 1)])
@pytest.mark.parametrize("value", [0, 0.7])
def test_constant_features_are_grey(shape, value):
    [colours] = feature_colours([np.full(shape, value, np.float32)])
    assert (colours.shape, colours.dtype) == ((shape[0], 3), np.uint8)
    np.testing.assert_allclose(colours, 127.5, atol=1)


def test_label_colours_are_distinct_and_stable():
    colours = label_colours(np.arange(55))
    distances = np.linalg.norm(colours[:, None].astype(float) - colours, axis=2)
    assert distances[np.triu_indices(55, 1)].min() > 15
    assert np.diagonal(distances, 1).min() > 100
    seventh, unlabelled = label_colours(np.array([7, -1]))
    assert (seventh == colours[7]).all()
    assert np.ptp(unlabelled) == 0


def test_ply_of_one_cloud_is_exact(tmp_path):
    panel = make_panel(labels=np.arange(200) - 1)
    save_clouds([panel], tmp_path / "out.PLY")
    vertices = read_vertices(tmp_path / "out.PLY")
    np.testing.assert_array_equal(columns(vertices, "xyz"), panel.points)
    np.testing.assert_array_equal(columns(vertices, ["red", "green", "blue"]), panel.colours)
    np.testing.assert_array_equal(vertices["label"], panel.labels)


def test_ply_sets_several_clouds_side_by_side(tmp_path):
    save_clouds([make_panel(200), make_panel(50)], tmp_path / "out.ply")
    vertices = read_vertices(tmp_path / "out.ply")
    assert len(vertices) == 250
    assert vertices["x"][:200].max() < vertices["x"][200:].min()
    assert "label" not in vertices.dtype.names


@pytest.mark.parametrize("up_axis", "xyz")
def test_png_stands_the_cloud_upright(tmp_path, up_axis):
    points = SURVEY_ORIGIN + np.outer([0.01, 0], np.eye(3)["xyz".index(up_axis)])
    panel = make_panel(points=points, colours=np.uint8([RED, BLUE]), up_axis=up_axis)
    save_clouds([panel], tmp_path / "out.png")
    top, bottom = (pixels_of(tmp_path / "out.png", colour).mean(axis=0) for colour in (RED, BLUE))
    assert bottom[0] - top[0] > 500
    assert abs(bottom[1] - top[1]) < 2


def test_png_paints_near_points_over_far_ones(tmp_path):
    floor = np.random.default_rng(0).uniform(-1, 1, (20_000, 3)) * [1, 1, 0]
    points = np.concatenate([floor + np.array([0, 0, 0.1]), floor])
    colours = np.repeat(np.uint8([RED, BLUE]), len(floor), axis=0)
    save_clouds([make_panel(points=points, colours=colours)], tmp_path / "out.png")
    upper, lower = (len(pixels_of(tmp_path / "out.png", colour)) for colour in (RED, BLUE))
    assert upper > 3 * lower


def test_names_stay_text_in_png(tmp_path, plain_texts):
    save_clouds(
        [make_panel(title=name, legend={name: RED}) for name in AWKWARD_NAMES], tmp_path / "a.png"
    )
    save_map(np.eye(5), AWKWARD_NAMES, AWKWARD_NAMES, tmp_path / "b.png")
    save_confusion_matrix(np.eye(5, dtype=int), AWKWARD_NAMES, tmp_path / "c.png")
    for name in AWKWARD_NAMES:
        assert plain_texts.count(name) >= 5  # a title, two legends and two axes


def test_names_stay_text_in_a_page_of_clouds(tmp_path):
    panels = [make_panel(title=name, legend={name: RED}) for name in AWKWARD_NAMES]
    save_clouds(panels, tmp_path / "out.html")
    page = Page(tmp_path / "out.html")
    assert page.tags.count("script") == 3
    assert [page.texts.count(name) for name in AWKWARD_NAMES] == [2] * 5


def test_names_stay_text_in_a_page_with_a_map(tmp_path):
    save_map(np.eye(5), AWKWARD_NAMES, AWKWARD_NAMES, tmp_path / "out.html")
    [plot] = Page(tmp_path / "out.html").plots
    for trace, name in zip(plot["data"], sorted(AWKWARD_NAMES), strict=True):
        for label in [trace["name"], *trace["text"][0].split("<br>")]:
            assert html.unescape(label) == name
            assert not set(label) & set("<%$")


def test_a_page_centres_and_thins_a_large_cloud(tmp_path):
    save_clouds([make_panel(60_000)], tmp_path / "out.html")
    [trace] = Page(tmp_path / "out.html").plots[0]["data"]
    assert len(trace["x"]) == len(trace["marker"]["color"]) == 50_000
    assert np.linalg.norm(columns(trace, "xyz"), axis=1).max() == pytest.approx(1, abs=1e-3)


def test_a_single_point_with_an_undecodable_name_is_drawn(tmp_path, plain_texts):
    panel = make_panel(1, title="caf\udce9.xyz", colours=np.uint8([RED]))
    for suffix in CLOUD_SUFFIXES:
        save_clouds([panel] * 2, tmp_path / f"out{suffix}")
    page, middle = Page(tmp_path / "out.html"), imread(tmp_path / "out.png").shape[1] / 2
    assert plain_texts.count("caf?.xyz") == page.texts.count("caf?.xyz") == 2
    assert set(pixels_of(tmp_path / "out.png", RED)[:, 1] < middle) == {True, False}
    assert [columns(plot["data"][0], "xyz").tolist() for plot in page.plots] == [[[0, 0, 0]]] * 2
    assert columns(read_vertices(tmp_path / "out.ply"), "xyz").tolist() == [[0, 0, 0], [2.2, 0, 0]]


@pytest.mark.parametrize(("count", "method"), [(6, "PCA"), (40, "t-SNE"), (700, "t-SNE")])
def test_a_map_is_repeatable_and_keeps_groups_apart(monkeypatch, count, method):
    monkeypatch.setattr(maps, "MOST_FOR_TSNE", 60)
    groups = ["b", "a"] * (count // 2)
    embeddings = np.random.default_rng(0).normal(size=(count, 16))
    embeddings[::2] += 10
    names = [str(row) for row in range(count)]
    first, again = (lay_out(embeddings, names, groups) for _ in range(2))
    assert first.title.startswith(method)
    assert first.groups == {"a": [*range(1, count, 2)], "b": [*range(0, count, 2)]}
    np.testing.assert_array_equal(first.positions, again.positions)
    a, b = first.positions[1::2], first.positions[::2]
    assert np.linalg.norm(a[:, None] - b, axis=2).min() > np.ptp(a, axis=0).max()


def test_a_map_merges_the_smallest_of_too_many_groups(monkeypatch):
    monkeypatch.setattr(maps, "MOST_GROUPS", 2)
    groups = lay_out(np.eye(7), list("0123456"), list("adbdcbd")).groups
    assert groups == {"b": [2, 5], "d": [1, 3, 6], "2 more": [0, 4]}


@pytest.mark.parametrize("count", [1, 30])
def test_identical_embeddings_are_mapped_to_one_spot(tmp_path, count):
    for name in ("out.png", "out.html"):
        save_map(np.ones((count, 4)), ["name"] * count, ["group"] * count, tmp_path / name)
    [trace] = Page(tmp_path / "out.html").plots[0]["data"]
    assert columns(trace, "xy").shape == (count, 2)
    assert np.ptp(columns(trace, "xy"), axis=0).max() < 1e-6
    dots = pixels_of(tmp_path / "out.png", label_colour(0))
    beside_the_legend = dots[dots[:, 1] < 0.75 * imread(tmp_path / "out.png").shape[1]]
    assert 5 < np.ptp(beside_the_legend, axis=0).max() < 30


def test_mistakes_are_user_errors(tmp_path):
    with pytest.raises(UserError, match=r"out\.jpg.*\.html or \.ply or \.png"):
        picture_check(tmp_path / "out.jpg", CLOUD_SUFFIXES)
    with pytest.raises(UserError, match="not finite"):
        save_map(np.full((1, 2), np.nan), ["a"], ["a"], tmp_path / "out.png")
    with pytest.raises(UserError, match="not finite"):
        feature_colours([np.full((4, 4), np.nan)])
    assert not list(tmp_path.iterdir())


def test_a_page_without_plotly_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    with pytest.raises(UserError, match=r"\[html\]"):
        picture_check(tmp_path / "out.html", CLOUD_SUFFIXES)


def test_confusion_rows_are_the_truth(tmp_path):
    save_confusion_matrix(np.array([[0, 9], [0, 0]]), ["a", "b"], tmp_path / "out.png")
    height, width, _ = imread(tmp_path / "out.png").shape
    row, column = np.median(pixels_of(tmp_path / "out.png", (8, 48, 107)), axis=0)
    assert row < height / 2
    assert column > width / 2


@pytest.mark.slow
def test_importing_loads_no_heavy_library():
    script = "import sys, point2vec.cli.pictures; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"matplotlib", "plotly", "sklearn"} & set(loaded)
