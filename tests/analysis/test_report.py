"""The report, as a browser shows it."""

import json
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy.spatial.distance import cdist

import lcmd_dask
from tests.support.internals import snapshot_of
from tests.support.samples import blobs, sheet

HOSTILE = ["</script><script>alert(1)</script>", "<img src=x onerror=alert(1)>", "$data 007 &é#+%"]


@contextmanager
def opened(browser, file, width=1280):
    """The page, which must raise no error, open no dialog and fetch nothing."""
    page, faults = browser.new_page(offline=True, viewport={"width": width, "height": 720}), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    page.goto(file.as_uri())
    yield page
    for title in page.locator("nav a").all_inner_texts():
        go_to(page, re.sub(r"[\d,]+$", "", title))
        assert not re.search("undefined|NaN|null", page.inner_html("main").split("base64")[0])
    page.close()
    assert not faults


def go_to(page, title):
    page.locator("nav a", has_text=title).click()
    expect(page.locator("nav [aria-current]")).to_contain_text(title)


def ids_of(tiles):
    return tiles.evaluate_all("tiles => tiles.map(tile => tile.title.split('\\n')[0])")


def data_in(file):
    return json.loads(re.search('application/json">(.*?)</script>', file.read_text())[1])


def noise_images(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        pixels = rng.integers(0, 200, (24, 32, 3), np.uint8)
        pixels[..., number % 3] += 55
        (folder / "rgb"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((160, 120)).save(
            folder / f"{'rgb'[number % 3]}/{number}.png"
        )
    return folder


def test_a_reader_can_search_and_click_through(browser, build, tmp_path):
    points, labels = blobs(200, spread=2)
    views, ids = {"<b>left": points[:, :4], "right": points[:, 4:]}, [*HOSTILE, *range(3, 200)]
    index = build(views, ids=ids)
    index.report(tmp_path / "report.html", labels=[f"<i>{label}" for label in labels])
    ranked, nearest = index.ranks()[0], cdist(views["right"], views["right"]).argsort(axis=1)
    with opened(browser, tmp_path / "report.html") as page:
        for item, text in enumerate(HOSTILE):
            page.fill("#search", text.upper())
            page.press("#search", "Enter")
            expect(page.locator(".query h2")).to_have_text(text)
            assert ids_of(page.locator(".reranked .tile")) == list(index.ids[ranked[item, :20]])
        right = page.locator(".strip", has_text="right")
        assert ids_of(right.locator(".tile"))[:5] == list(index.ids[nearest[2, 1:6]])
        hits = [other for other in ranked[2, :20] if labels[other] == labels[2]]
        assert ids_of(page.locator(".reranked .tile.hit")) == list(index.ids[hits])
        size = snapshot_of(index)["sizes"].read()[2] or snapshot_of(index).mean_san_size
        given = page.locator(".strip", has_text="Input")
        assert ids_of(given.locator(".san")) == ids_of(given.locator(".tile"))[:size]
        assert page.locator("main b, main i:not(.legend i), main img").count() == 0

        page.locator(".reranked .tile").nth(3).click()
        expect(page.locator(".query h2")).to_have_text(index.ids[ranked[2, 3]])
        page.go_back()
        expect(page.locator(".query h2")).to_have_text(HOSTILE[2])
        expect(page.locator("#sampled")).to_be_hidden()

        go_to(page, "Quality")
        figures = index.evaluate(labels)
        expected = [f"{figures[lists]['mAP@100']:.2f}" for lists in ("input", "reranked")]
        assert page.locator("tr", has_text="mAP@100").inner_text().split()[1:3] == expected
        assert page.locator("polyline").count() == 4


def test_images_are_shown_with_their_copies_and_what_was_skipped(browser, lcmd, tmp_path):
    folder, store = noise_images(tmp_path / "photos", 30), tmp_path / "store"
    shutil.copy(folder / "r/0.png", folder / "r/copy.png")
    (folder / "r/broken.jpg").write_bytes(b"not a picture")
    lcmd_dask.index(folder, store, measures="colour")
    lcmd_dask.cluster(store, 3)
    (folder / "g/1.png").unlink()
    code, _, errors = lcmd("report", store, "--out", tmp_path / "r.html", "--labels", folder)
    assert code == 0 and "1 images can no longer be read" in errors
    assert str(tmp_path) not in (tmp_path / "r.html").read_text()
    with opened(browser, tmp_path / "r.html") as page:
        page.wait_for_load_state()
        assert (
            page.locator(".reranked img").first.evaluate(
                "i => i.decode().then(() => i.naturalWidth)"
            )
            == 160
        )
        go_to(page, "Duplicates")
        assert ids_of(page.locator(".tile")) == ["r/0.png", "r/copy.png"]
        go_to(page, "Clusters")
        page.get_by_role("link", name="Cluster 0").click()
        expect(page.locator("h2")).to_contain_text("11 items")
        assert {item[0] for item in ids_of(page.locator(".tile"))} == {"r"}
        go_to(page, "Run")
        expect(page.locator("tr", has_text="r/broken.jpg")).to_contain_text("not a readable image")


def test_a_large_store_is_sampled(browser, tmp_path, tune):
    points, store = sheet(6000), tmp_path / "store"
    lcmd_dask.index([points[:, :6], points[:, 6:]], store, top=20)
    removed = [str(number) for number in range(0, 6000, 100)]
    index = lcmd_dask.update(store, remove=removed)
    tune(max_report_items=1500, report_sample_size=1000, max_report_items_to_cluster=0)
    index.report(tmp_path / "report.html")
    data = data_in(tmp_path / "report.html")
    assert 1300 < len(data["ids"]) <= 1500 and data["surveyed"] <= 1024
    assert not set(removed) & set(data["ids"])
    queries, lists = data["ids"][: len(data["lists"])], np.array(data["lists"])
    np.testing.assert_array_equal(np.array(data["ids"])[lists[:, 0]], index.lookup(queries).items)
    assert (lists[:, 0, :3] < len(queries)).mean() > 0.4, "too few clicks lead on"
    with opened(browser, tmp_path / "report.html") as page:
        expect(page.locator("#sampled")).to_contain_text(f"{len(data['ids']):,} of the 5,940 items")
        page.fill("#search", data["ids"][lists.max()])
        page.press("#search", "Enter")
        expect(page.locator("main")).to_contain_text("Items that list it")


@pytest.mark.slow
def test_the_file_keeps_to_its_size(build, tmp_path, tune):
    file = tmp_path / "report.html"
    tune(max_report_bytes=200_000)
    build(noise_images(tmp_path / "photos", 60), measures="colour").report(file)
    assert file.stat().st_size <= 200_000 and all(data_in(file)["pictures"])
    build(sheet(500), ids=[f"{number}{'<' * 5000}" for number in range(500)]).report(file)
    assert file.stat().st_size <= 200_000 and data_in(file)["lists"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (np.eye(2, 3), {}),
        (np.ones((30, 2)), {}),
        ([cdist(sheet(60), sheet(60)), sheet(60, 3)], {"preset": "paper", "reverse": True}),
        (cdist(sheet(60), sheet(60)).argsort(axis=1)[:, :9], {}),
    ],
)
def test_any_store_has_a_report(browser, build, tmp_path, inputs, options):
    index = build(inputs, **options)
    index.report(tmp_path / "report.html", labels=np.arange(len(index)) % 2)
    with opened(browser, tmp_path / "report.html") as page:
        assert ids_of(page.locator(".reranked .tile")) == list(index.lookup("0").items[0, :20])
        assert page.locator(".strip").count() == (4 if options else 2)


def test_a_wrong_name_or_labels_are_refused_before_any_work(build, tmp_path):
    index = build(sheet(20))
    with pytest.raises(lcmd_dask.LcmdError, match=r"must end in \.html"):
        index.report(tmp_path / "labels.csv")
    with pytest.raises(lcmd_dask.LcmdError, match="no such file"):
        index.report(tmp_path / "report.html", labels=tmp_path / "labels.csv")
    assert not list(tmp_path.glob("*.*"))
