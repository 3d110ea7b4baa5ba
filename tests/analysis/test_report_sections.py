"""All that the report holds can be reached, told apart and read, on a phone too."""

import re
from urllib.parse import quote

import numpy as np
import pytest
from playwright.sync_api import expect

import lcmd_dask
from lcmd_dask.tuning import TUNING
from tests.analysis.test_report import data_in, go_to, ids_of, opened
from tests.support.pictures import save, scene, scenes
from tests.support.samples import blobs

widths = pytest.mark.parametrize("width", [1280, 390])
X, CLASSES = blobs(1600, classes=2, spread=1.5)
IDS = [f"caf\u00e9-{number}" for number in range(1600)]
LABELS = np.r_[1 - CLASSES[:130], CLASSES[130:]]
LONG = "holiday/" + "a-very-long-name-" * 8


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    lcmd_dask.index(X, folder / "store", ids=IDS)
    lcmd_dask.cluster(folder / "store", 1)
    (index := lcmd_dask.Index(folder / "store")).report(folder / "r.html", labels=LABELS)
    return index, folder / "r.html"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = scenes(tmp_path_factory.mktemp("photos"))
    for number in range(23):
        save(scene(0, (96, 72)), folder / f"{LONG}{number}/p0.jpg", quality=70 + number)
    save(scene(1), folder / "gone.png")
    (folder / f"{'x' * 200}.jpg").touch()
    index = lcmd_dask.index(folder, tmp_path_factory.mktemp("store"), measures="colour")
    (folder / "gone.png").unlink()
    index.report(folder / "r.html")
    return folder / "r.html"


def to_the_end(page, within="main"):
    while (more := page.locator(f"{within} .more")).count():
        more.first.click()


def visit(page, address):
    page.evaluate("address => { location.hash = address }", address)


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
@widths
def test_copies_have_whole_ids_sizes_and_one_to_keep(browser, photos, width):
    with opened(browser, photos, width) as page:
        go_to(page, "Duplicates")
        to_the_end(page)
        shown = page.locator(".id").all_inner_texts()
        assert shown[0] == "p0.png" and set(shown[1:]) == {f"{LONG}{n}/p0.jpg" for n in range(23)}
        expect(page.locator(".keep")).to_have_text(["Keep: the most pixels"])
        expect(page.locator(".entry").first).to_contain_text(re.compile(r"192 × 144 pixels, .* kB"))
        assert_fits(page)
        go_to(page, "Run")
        expect(page.locator("main")).to_contain_text("x" * 200)
        assert_fits(page)


def test_a_deleted_file_is_marked_and_is_no_copy(browser, photos):
    with opened(browser, photos) as page:
        go_to(page, "Duplicates")
        expect(page.locator("main")).to_contain_text("1 file could not be compared")
        assert "gone.png" not in page.inner_html("main")
        visit(page, "item=p1.png")
        expect(page.locator(".reranked .tile").first).to_contain_text("missing")


@pytest.mark.slow
@widths
def test_long_lists_can_be_followed_to_their_ends(browser, vectors, width):
    index, file = vectors
    with opened(browser, file, width) as page:
        page.fill("#search", "café-12")
        to_the_end(page, "#matches")
        expect(page.locator("#matches a")).to_have_count(111)
        visit(page, "cluster=0")
        expect(page.locator("h2")).to_contain_text("1,600 items")
        to_the_end(page)
        assert sorted(ids_of(page.locator(".tile"))) == sorted(IDS)
        go_to(page, "Doubtful labels")
        to_the_end(page)
        rows = index.label(LABELS).sort_by([("doubt", "descending")]).to_pylist()
        doubtful = [row["item"] for row in rows if row["given"] != row["suggested"]]
        shown = page.locator(".id").all_inner_texts()
        assert len(shown) > 100 and set(shown) == set(doubtful)
        assert_fits(page)


def test_an_address_opens_its_own_item_or_says_that_there_is_none(browser, vectors):
    with opened(browser, vectors[1]) as page:
        page.locator(".reranked .tile").first.click()
        expect(page.locator(".query h2")).not_to_have_text(IDS[0])
        page.go_back()
        expect(page.locator(".query h2")).to_have_text(IDS[0])
        visit(page, "item=cafe\u0301-7")
        expect(page.locator(".query h2")).to_have_text(IDS[7])
        for address in ("item=cafe-7", "cluster=abc", "cluster=5"):
            visit(page, address)
            expect(page.locator("main")).to_contain_text("no {} “{}”".format(*address.split("=")))


@pytest.mark.slow
@widths
def test_quality_is_that_of_evaluate_and_can_be_read(browser, vectors, width):
    figures = vectors[0].evaluate(LABELS)
    expected = [
        [
            name,
            f"{(before := figures['input'][name]):.2f}",
            f"{after:.2f}",
            f"{after - before:+.2f}",
        ]
        for name, after in figures["reranked"].items()
    ]
    with opened(browser, vectors[1], width) as page:
        go_to(page, "Quality")
        shown = [row.split("\t") for row in page.locator("tr").all_inner_texts()[1:]]
        assert shown == expected and any("1-NN" in row[0] for row in shown)
        assert page.locator("svg text").first.bounding_box()["height"] >= 12
        expect(page.locator("nav [aria-current]")).to_be_in_viewport(ratio=1)
        assert_fits(page)


@pytest.mark.slow
@widths
def test_the_keyboard_keeps_its_focus_in_sight(browser, vectors, width):
    with opened(browser, vectors[1], width) as page:
        page.locator(".reranked .tile").last.focus()
        for _ in range(19):
            page.keyboard.press("Shift+Tab")
            tile, heading = (page.locator(own).bounding_box() for own in (":focus", ".reranked h3"))
            assert tile["x"] >= heading["x"] + heading["width"]
        page.locator("nav a", has_text="Outliers").press("Enter")
        expect(page.locator("nav [aria-current]")).to_be_focused()
        page.fill("#search", "café")
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Escape")
        expect(page.locator("#search")).to_be_focused()
        expect(page.locator("#matches")).to_be_hidden()


@pytest.mark.slow
@widths
@pytest.mark.parametrize("room", [TUNING.max_report_bytes, 150_000])
def test_long_urls_are_told_apart(browser, build, tmp_path, tune, width, room):
    ids = [f"https://cdn.example/{'a' * 2000}/{n}/{'b' * 2000}?size=large" for n in range(60)]
    tune(max_report_bytes=room)
    (index := build(X[:60], ids=ids)).report(tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html", width) as page:
        tiles = page.locator(".reranked .tile")
        assert len(set(tiles.locator(".face").all_inner_texts())) == 20
        assert tiles.locator(".face").first.evaluate("f => f.scrollHeight <= f.clientHeight")
        tiles.nth(2).click()
        ranked = index.ranks()[0]
        expect(tiles.first).to_have_attribute("data-item", str(ranked[ranked[0, 2], 0]))
        assert_fits(page)


def test_a_clipped_id_is_found_by_its_whole(browser, build, tmp_path):
    ids = [f"{number}/{'a' * 5000}" for number in range(30)]
    build(X[:30], ids=ids).report(tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html") as page:
        visit(page, f"item={quote(ids[17])}")
        expect(page.locator(".query h2")).to_contain_text("17/a")


def test_a_sample_of_separate_groups_is_full_and_has_true_sizes(browser, tmp_path, tune):
    lcmd_dask.index(blobs(3600, 32, 120, spread=0.1)[0], store := tmp_path / "store", top=20)
    lcmd_dask.cluster(store, 120)
    tune(max_report_items=3000)
    lcmd_dask.Index(store).report(tmp_path / "r.html")
    data = data_in(tmp_path / "r.html")
    assert 2900 < len(data["ids"]) <= 3000
    with opened(browser, tmp_path / "r.html") as page:
        visit(page, f"cluster={max(data['clusterOf'])}")
        expect(page.locator("h2")).to_contain_text("30 items")
        go_to(page, "Clusters")
        to_the_end(page)
        assert page.locator(".gallery").count() == len(set(data["clusterOf"])) > 100
