"""The editor: its rules from Python, and then the compose notebook in JupyterLab, used through Chromium."""

import html
import zipfile

import numpy as np
import pytest
from browser import lab, needs_chromium, upload
from PIL import Image, ImageChops
from playwright.sync_api import expect

from genecis_study import compose
from genecis_study.composing.editor import Editor
from genecis_study.core.errors import InputError
from genecis_study.mining.scenes import cut_out

BOX = (60, 60, 140, 140)


@pytest.fixture
def editor(tmp_path, monkeypatch):
    """An editor with a result, in a folder with a photo and its mask. The segmenter cannot be downloaded."""

    def fail(*arguments):
        raise InputError("Cannot download the model.")

    monkeypatch.setattr("genecis_study.composing.drafts.cut_out", fail)
    monkeypatch.chdir(tmp_path)
    house = cut_out("🏠", 90)
    house.convert("RGB").save("house.png")
    house.getchannel("A").save("mask.png")
    return Editor(Image.new("RGB", (200, 160), "tan"), cut_out("🚌", 70), BOX)


def message(editor):
    return html.unescape(" ".join(line.value for line in editor.status.children))


@pytest.mark.parametrize(
    ("role", "name", "cause"),
    [
        ("background", "page.jpg", "Cannot read page.jpg"),
        ("object", "page.jpg", "Cannot read page.jpg"),
        ("object", "clear.png", "clear.png is empty"),
        ("object", "house.png", "Cannot download"),
        ("mask", "black.png", "The mask black.png is empty"),
        ("mask", "mask.png", "must be the same size"),
    ],
)
def test_a_refused_upload_loses_nothing(editor, tmp_path, role, name, cause):
    (tmp_path / "page.jpg").write_text("<html>")
    Image.new("RGBA", (9, 9)).save("clear.png")
    Image.new("L", (9, 9)).save("black.png")
    result = editor.result
    preview = editor.scene_canvas.picture
    editor.choose(role, tmp_path / name)
    assert cause in message(editor)
    assert str(tmp_path) not in message(editor)
    assert "--" not in message(editor), "the form has no command-line options"
    assert editor.result == result
    assert editor.scene_canvas.picture == preview


@pytest.mark.parametrize("order", [("mask", "object"), ("object", "mask")])
def test_a_photo_and_its_mask_come_in_either_order(editor, order):
    for role in order:
        editor.choose(role, {"object": "house.png", "mask": "mask.png"}[role])
    assert editor.result == compose(Image.new("RGB", (200, 160), "tan"), "house.png", BOX, mask="mask.png")
    editor.choose("object", cut_out("🚌", 70))
    assert editor.draft.mask is None, "the old object's mask goes with it"


def test_undo_goes_back_through_every_kind_of_change(editor):
    states = []
    for action in [
        lambda: setattr(editor.options["shadow"], "value", 0.5),
        lambda: setattr(editor.options["light"], "value", 180),
        lambda: setattr(editor.scene_canvas, "box", [10, 10, 50, 50]),
        lambda: editor.choose("background", Image.new("RGB", (90, 90), "navy")),
    ]:
        states.append((editor.scene_canvas.picture, editor.scene_canvas.box, editor.options["shadow"].value))
        action()
    for state in reversed(states):
        editor.undo()
        assert (editor.scene_canvas.picture, editor.scene_canvas.box, editor.options["shadow"].value) == state
    assert editor.back.disabled


def test_a_box_off_the_picture_goes_back(editor):
    editor.scene_canvas.box = [300, 0, 400, 50]
    assert "wholly outside the 200×160 background" in message(editor)
    assert editor.scene_canvas.box == list(BOX)


def test_saving(editor, tmp_path):
    editor.compare.value = True  # which changes only what is shown
    editor.name.value = "~draft.png"
    for _ in range(2):
        editor.save()
        assert f"Saved {tmp_path / '~draft.png'}" in message(editor)
    expected = compose(Image.new("RGB", (200, 160), "tan"), cut_out("🚌", 70), BOX)
    assert np.array_equal(Image.open("~draft.png"), expected)

    editor.change(box=(0, 0, 50, 50))
    editor.save()
    assert "exists already" in message(editor)
    assert np.array_equal(Image.open("~draft.png"), expected)

    editor.name.value = "layers.ora"
    editor.save()
    with zipfile.ZipFile("layers.ora") as layers:
        assert np.array_equal(Image.open(layers.open("mergedimage.png")), editor.result)


def at(page, picture, shares):
    area = page.get_by_alt_text(picture, exact=True).bounding_box()
    return area["x"] + shares[0] * area["width"], area["y"] + shares[1] * area["height"]


def drag(page, start, end):
    page.get_by_alt_text("Composite").scroll_into_view_if_needed()
    page.mouse.move(*at(page, "Composite", start))
    page.mouse.down()
    page.mouse.move(*at(page, "Composite", end), steps=3)
    page.mouse.up()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def saved(page, path):
    page.get_by_label("Save as").clear()
    page.get_by_label("Save as").press_sequentially(path.name)  # often while the kernel is busy composing
    page.get_by_role("button", name="Save", exact=True).dblclick()
    expect(page.get_by_text(f"Saved {path}")).to_be_visible()
    return Image.open(path)


def turn_off(page, name):
    slider = page.locator(".widget-slider", has_text=name)
    slider.get_by_role("slider").click()
    page.keyboard.press("Home")
    expect(slider).to_contain_text("0.00")


def use_a_mask_and_the_box(page, folder):
    noise = np.random.default_rng(0).integers(90, 200, (2000, 3000, 3), np.uint8)
    wall = Image.fromarray(noise)
    wall.save(folder / "wall.png", compress_level=1)
    assert (folder / "wall.png").stat().st_size > 2**24  # more than Jupyter takes in one message
    Image.new("RGB", (300, 300), "red").save(folder / "red.png")
    Image.new("L", (300, 300), 255).save(folder / "<b>mask.png")
    composite = page.get_by_alt_text("Composite")

    upload(page, "Upload background", folder / "wall.png")
    expect(composite).to_have_js_property("naturalHeight", 600)
    upload(page, "Upload mask", folder / "<b>mask.png")
    expect(page.get_by_text("The mask <b>mask.png is 300×300")).to_be_visible()
    upload(page, "Upload object", folder / "red.png")
    expect(page.get_by_alt_text("Object", exact=True)).to_have_js_property("naturalHeight", 300)
    expected = compose(wall, folder / "red.png", (990, 1000, 2011, 1761), mask=folder / "<b>mask.png")
    assert np.abs(np.int16(saved(page, folder / "first.png")) - np.int16(expected)).max() <= 1

    adapted = composite.get_attribute("src")
    page.get_by_label("Show the plain paste").check()
    expect(composite).not_to_have_attribute("src", adapted)
    page.get_by_label("Show the plain paste").uncheck()
    expect(composite).to_have_attribute("src", adapted)

    def square_in(name):
        return ImageChops.difference(saved(page, folder / name), wall).getbbox()

    turn_off(page, "Shadow")
    turn_off(page, "Harmonise")
    drag(page, (0.3, 0.4), (0.1, 0.1))  # a new box, drawn backwards: 600 pixels a side at (300, 200)
    drag(page, (0.2, 0.2), (0.7, 0.3))  # moved by (1500, 200)
    drag(page, (0.1, 0.9), (0.11, 0.91))  # a slipped click
    assert np.allclose(square_in("moved.png"), (1800, 400, 2400, 1000), atol=25)
    drag(page, (0.6, 0.5), (0.5, 0.65))  # by its bottom left handle
    assert np.allclose(square_in("resized.png"), (1500, 400, 2400, 1300), atol=25)
    press(page, "Undo")
    assert np.allclose(square_in("undone.png"), (1800, 400, 2400, 1000), atol=25)

    page.get_by_label("Save as").fill("wall.png")
    press(page, "Save")
    expect(page.get_by_text("exists already")).to_be_visible()
    assert np.array_equal(Image.open(folder / "wall.png"), noise)


def click_on_things(page, folder):
    """One photo is both the object's and the background, so SAM encodes only once."""
    street = Image.new("RGB", (512, 384), "skyblue")
    street.paste("wheat", (0, 150, 512, 384))
    for emoji, size, corner in [("🚌", 280, (40, 220)), ("🍎", 80, (400, 265))]:
        street.paste(cut_out(emoji, size), corner, cut_out(emoji, size))
    street.save(folder / "street.png")

    def redness(name, point):
        red, green, _ = saved(page, folder / name).getpixel(point)
        return red - green

    upload(page, "Upload background", folder / "street.png")
    expect(page.get_by_alt_text("Composite")).to_have_js_property("naturalHeight", 384)
    upload(page, "Upload object", folder / "street.png")
    expect(page.get_by_alt_text("Object", exact=True)).to_have_js_property("naturalHeight", 384)
    page.mouse.click(*at(page, "Object", (440 / 512, 310 / 384)))
    expect(page.locator(".genecis-point")).to_have_count(1)
    assert redness("apple.png", (256, 255)) > 100, "the clicked apple covers the bus"

    press(page, "Put behind…")
    expect(page.get_by_text("Click what should be in front")).to_be_visible()
    page.mouse.click(*at(page, "Composite", (110 / 512, 300 / 384)))
    assert saved(page, folder / "behind.png").getpixel((256, 255)) == street.getpixel((256, 255))

    drag(page, (0.97, 0.95), (0.75, 0.65))
    page.get_by_label("Remove what is in the box").check()
    expect(page.get_by_text("Finding the outline")).to_be_visible()
    expect(page.get_by_text("Finding the outline")).to_have_count(0)
    drag(page, (0.85, 0.8), (0.6, 0.35))
    assert redness("removed.png", (440, 310)) < 60, "the scene's apple stays removed when the box moves on"


@needs_chromium
def test_from_uploads_to_saved_pictures_in_a_narrow_window(tmp_path):
    with lab("12_compose.ipynb", tmp_path) as page:
        expect(page.get_by_alt_text("Composite")).to_be_visible(timeout=400_000)
        page.get_by_alt_text("Composite").scroll_into_view_if_needed()
        page.screenshot(path=tmp_path / "wide.png")
        page.set_viewport_size({"width": 960, "height": 1200})
        page.get_by_label("Save as").scroll_into_view_if_needed()
        use_a_mask_and_the_box(page, tmp_path)
        click_on_things(page, tmp_path)
        page.screenshot(path=tmp_path / "narrow.png")
        for track in page.locator(".widget-slider .slider-container").all():
            assert track.bounding_box()["width"] > 80
        for control in page.locator(".jupyter-button, .widget-slider, .genecis-canvas").all():
            area = control.bounding_box()
            assert area["x"] + area["width"] <= 960
