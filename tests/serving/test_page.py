"""The server's two pages in a real browser, which can reach nothing but the server."""

import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from swin_dense.images.colours import colour_of
from swin_dense.tasks.classification.result import Classification
from tests.inference.perfect import CLASSES, scene
from tests.serving.client import PATIENCE, TOKEN, encoded

CAT, DOGS, MARKUP = CLASSES
RING, HOLE, DISC, SQUARE = (40, 55), (40, 35), (110, 95), (32, 98)  # x and y in the scene
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[offline])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.set_default_timeout(1000 * PATIENCE)
    page.on("pageerror", faults.append)
    page.on("requestfailed", faults.append)
    yield page
    page.close()
    assert faults == []


def drop(page, name, content):
    expect(page.locator("#drop")).to_be_visible()
    script = """([name, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], name));
        return transfer;
    }"""
    transfer = page.evaluate_handle(script, [name, list(content)])
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})


def expect_rows(page, *rows):
    expect(page.locator("#classes tr")).to_have_text(["■" + "".join(row) for row in rows])


def tint_at(page, point):
    """How far the canvas is from the scene's own colour there."""
    script = """([x, y]) => {
        const canvas = document.querySelector("canvas"), scale = canvas.width / 160;
        return [...canvas.getContext("2d").getImageData(x * scale, y * scale, 1, 1).data];
    }"""
    return np.subtract(page.evaluate(script, point)[:3], scene()[point[::-1]])


def are_painted(page, *points):
    return [bool(np.abs(tint_at(page, point)).max() > 20) for point in points]


def test_a_dropped_photo_is_drawn_and_follows_the_slider(serve, perfect, page):
    page.goto(serve(score_thr=0.612).url)
    drop(page, "<i>.tif", encoded(scene(), "TIFF", compression="tiff_lzw"))  # no browser's format
    expect_rows(page, (DOGS, "1"), (MARKUP, "1"))
    expect(page.locator("#status")).to_contain_text("<i>.tif, 160")
    expect(page.locator("#value")).to_have_text("0.612")
    assert are_painted(page, RING, HOLE, DISC, SQUARE) == [True, False, False, False]

    page.get_by_label("Threshold").fill("0.1")
    expect_rows(page, (DOGS, "2"), (MARKUP, "1"), (CAT, "1"))
    assert are_painted(page, RING, HOLE, DISC, SQUARE) == [True, False, True, True]
    page.get_by_label("Threshold").press("End")
    expect_rows(page, ("Nothing passes.",))
    assert are_painted(page, RING, DISC) == [False, False]
    assert len(perfect.batches) == 1

    drop(page, "notes.txt", b"no image")
    expect(page.locator("#status")).to_contain_text("notes.txt: The image is damaged")
    expect(page.locator("canvas")).to_be_hidden()


def test_a_segmentors_page_behind_a_token(serve, perfect, page):
    perfect.task = "segmentation"
    page.goto(serve(token=TOKEN).url)
    page.get_by_label("token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("That is not the server's token.")
    page.get_by_label("token").fill(TOKEN)
    page.keyboard.press("Enter")
    with page.expect_file_chooser() as chooser:
        page.locator("#drop").click()
    chooser.value.set_files(dict(name="a.png", mimeType="image/png", buffer=encoded(scene())))
    shares = np.bincount(scene()[..., 1].ravel() // 100) / (120 * 160)
    expect_rows(page, *((CLASSES[i], f"{shares[i]:.1%}") for i in np.argsort(-shares)))
    np.testing.assert_allclose(tint_at(page, HOLE), np.multiply(colour_of(0), 130 / 255), atol=12)
    page.get_by_label("Threshold").fill("0.8")  # Its confidence is 0.787 everywhere.
    expect_rows(page, ("Nothing passes.",))


def test_a_classifiers_page(serve, perfect, page):
    scores = np.float32([0.1, 0.6, 0.3])
    result = Classification(scores=scores, class_names=CLASSES, height=120, width=160)
    perfect.task, perfect.run = "classification", lambda *_, **__: [result]
    page.goto(serve().url)
    drop(page, "a.png", encoded(scene()))
    expect_rows(page, (DOGS, "60.0%"), (MARKUP, "30.0%"), (CAT, "10.0%"))
    page.get_by_label("Threshold").fill("0.5")
    expect_rows(page, (DOGS, "60.0%"))


def test_the_docs_work_offline_and_can_post_an_image(serve, page):
    page.goto(serve().url)
    page.get_by_role("link", name="the API").click()
    page.get_by_text("/predict").click()
    page.get_by_role("button", name="Try it out").click()
    file = dict(name="chosen.png", mimeType="image/png", buffer=encoded(scene()))
    page.locator("input[type=file]").set_input_files(file)
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"file": "chosen.png"')
