"""The search notebook, run in JupyterLab and used through Chromium."""

import shutil

import pytest
from browser import lab, needs_chromium, upload
from playwright.sync_api import expect

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with lab("08_search.ipynb", tmp_path_factory.mktemp("lab")) as page:
        expect(page.get_by_label("Failures on")).to_be_visible(timeout=400_000)
        yield page


def open_folder(page, folder):
    page.get_by_label("Folder", exact=True).fill(str(folder))
    page.get_by_role("button", name="Open", exact=True).click()


def shelf(page, title):
    return page.locator(".widget-vbox", has=page.locator(f"> .widget-html >> text='{title}'")).last


def test_a_search_from_folder_to_next_reference(page, album, tmp_path):
    (tmp_path / "empty").mkdir()
    open_folder(page, tmp_path / "empty")
    expect(page.get_by_text("There are no photos in")).to_be_visible()

    (album / "5.png").rename(album / "<i>$x^$.png")
    open_folder(page, album)
    expect(page.get_by_text("Click a reference among 6 photos")).to_be_visible()
    expect(page.get_by_text("<i>$x^$.png")).to_be_visible()
    page.get_by_title("Use as the reference").first.click()
    expect(shelf(page, "Reference")).to_contain_text("0.png")
    page.get_by_role("button", name="Search", exact=True).click()
    expect(page.get_by_text("The condition is empty")).to_be_visible()

    page.get_by_label("Condition", exact=True).fill("tree, no bus")
    page.keyboard.press("Enter")
    expect(page.get_by_text("and shows “tree”, and not shows “bus”")).to_be_visible()
    page.get_by_role("checkbox", name="Image + Text").check()
    expect(shelf(page, "Image + Text").locator("img")).to_have_count(5)
    results = shelf(page, "Grounded")
    expect(results.locator("img")).to_have_count(5)
    expect(results).not_to_contain_text("0.png")
    assert results.locator("img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
    page.screenshot(path=tmp_path / "explorer.png")

    best = results.locator(".widget-html").nth(1).inner_text().removeprefix("1. ")
    results.get_by_title("Use as the reference").first.click()
    expect(shelf(page, "Reference")).to_contain_text(best)
    expect(shelf(page, "Grounded")).to_contain_text("0.png")

    (tmp_path / "broken.jpg").write_text("<html>")
    upload(page, "Upload", tmp_path / "broken.jpg")
    expect(page.get_by_text("broken.jpg: it is empty or not a picture")).to_be_visible()
    upload(page, "Upload", shutil.copy(album / "0.png", tmp_path / "mine.png"))
    expect(shelf(page, "Reference")).to_contain_text("mine.png")
    expect(shelf(page, "Grounded")).not_to_contain_text("0.png")


def test_failures_by_task_and_condition(page, tmp_path):
    page.get_by_label("Method", exact=True).select_option(label="Image + Text")
    page.get_by_label("Task", exact=True).select_option(label="focus_object")
    expect(page.get_by_text("focus_object: “").first).to_be_visible()
    conditions = page.get_by_label("Failures on")
    last = conditions.locator("option").last.inner_text()
    conditions.select_option(index=conditions.locator("option").count() - 1)
    expect(page.get_by_text(f"focus_object: “{last.partition(':')[0]}”").first).to_be_visible()
    expect(page.get_by_text(", the target").first).to_be_visible()
    page.screenshot(path=tmp_path / "failures.png")
