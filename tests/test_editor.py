"""The compose notebook, run in JupyterLab and used through Chromium."""

import numpy as np
from browser import lab, needs_chromium, upload
from PIL import Image, ImageChops
from playwright.sync_api import expect

from genecis_study import compose
from genecis_study.mining.scenes import cut_out

pytestmark = needs_chromium


def drag(page, start, end):
    area = page.get_by_alt_text("Background").bounding_box()
    for (x, y), press in [(start, page.mouse.down), (end, page.mouse.up)]:
        page.mouse.move(area["x"] + x * area["width"], area["y"] + y * area["height"], steps=3)
        press()


def saved(page, path):
    page.get_by_label("Save as").clear()
    page.get_by_label("Save as").press_sequentially(path.name)  # often while the kernel is busy composing
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.get_by_text(f"Saved {path}")).to_be_visible()
    return Image.open(path)


def test_from_uploads_to_a_saved_picture(tmp_path):
    noise = np.random.default_rng(0).integers(90, 200, (2000, 3000, 3), np.uint8)
    (background := Image.fromarray(noise)).save(tmp_path / "wall.png", compress_level=1)
    assert (tmp_path / "wall.png").stat().st_size > 2**24  # more than Jupyter takes in one message
    house = cut_out("🏠", 300)
    house.convert("RGB").save(tmp_path / "<b>house.jpg")
    house.getchannel("A").save(tmp_path / "mask.png")
    with lab("12_compose.ipynb", tmp_path) as page:
        expect(page.get_by_text("After", exact=True)).to_be_visible(timeout=400_000)
        page.screenshot(path=tmp_path / "start.png")
        upload(page, "Upload background", tmp_path / "wall.png")
        expect(page.get_by_alt_text("Background")).to_have_js_property("naturalHeight", 600)
        upload(page, "Upload object", tmp_path / "<b>house.jpg")
        expect(page.get_by_text("<b>house.jpg has no transparent part")).to_be_visible()
        expect(page.get_by_text("After", exact=True)).to_have_count(0)
        upload(page, "Upload mask", tmp_path / "mask.png")
        expect(page.get_by_text("After", exact=True)).to_be_visible()
        first = saved(page, tmp_path / "first.png")
        expected = compose(background, tmp_path / "<b>house.jpg", (990, 1000, 2010, 1760), mask=tmp_path / "mask.png")
        assert np.abs(np.int16(first) - np.int16(expected)).max() <= 1

        page.get_by_role("button", name="Another seed").click()
        expect(page.get_by_label("Seed", exact=True)).to_have_value("1")
        assert ImageChops.difference(saved(page, tmp_path / "second.png"), first).getbbox()

        page.locator(".widget-slider", has_text="Shadow").get_by_role("slider").click()
        page.keyboard.press("Home")
        expect(page.locator(".widget-slider", has_text="Shadow")).to_contain_text("0.00")
        drag(page, (0.3, 0.4), (0.1, 0.1))  # a new box, drawn backwards: 600 pixels a side at (300, 200)
        drag(page, (0.2, 0.2), (0.7, 0.3))  # and moved by (1500, 200)
        left, _, right, bottom = ImageChops.difference(saved(page, tmp_path / "moved.png"), background).getbbox()
        assert np.allclose([(left + right) / 2, bottom], [2100, 1000], atol=20) and right - left < 620

        page.get_by_label("Save as").fill("wall.png")
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.get_by_text("exists already")).to_be_visible()
        assert np.array_equal(Image.open(tmp_path / "wall.png"), noise)
        page.screenshot(path=tmp_path / "editor.png")
