"""The user study: the real command, used through Chromium. All votes here are a script's."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests
from browser import CHROMIUM, needs_chromium
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from genecis_study.core.settings import make_settings
from genecis_study.study.report import verdicts
from genecis_study.study.steps import Study
from genecis_study.survey.trials import Votes, read_trials
from genecis_study.survey.votes import record_votes, vote_figure, vote_table

RED = """image => image.decode().then(() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  pen.drawImage(image, 0, 0);
  return pen.getImageData(0, 0, 1, 1).data[0] > 200;
})"""


@pytest.fixture
def study(tmp_path, tiny):
    """A run whose own results are red."""
    study = Study(make_settings("test", model=tiny, out=tmp_path))
    files = {
        "inputs/{}_object.png": "navy",
        "results/Ours/{}.png": "red",
        "results/Copy-paste/{}.jpg": "green",
        "results/<i>$x^$/{}.png": "blue",
    }
    for name, colour in files.items():
        for case in range(3):
            (path := study.settings.run_dir / "compositing" / name.format(case)).parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.new("RGB", (60 + case, 40), colour).save(path)
    return study


@contextmanager
def serving(folder):
    command = [Path(sys.executable).with_name("genecis-study"), "survey", folder, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stderr.readline())[0]
        finally:
            server.kill()


def enter(browser, url, name):
    page = browser.new_context().new_page()
    page.goto(url)
    page.get_by_label("Your name").fill(name)
    page.get_by_role("button", name="Start").click()
    return page


def vote(page, done, red):
    expect(page.get_by_text(f"{done} of 12 answered")).to_be_visible()
    assert not re.search("Ours|Copy|results", page.content())
    assert page.get_by_alt_text("The object").count() == ("same object" in page.inner_text("h1"))
    first_is_red = page.locator("button img").first.evaluate(RED)
    page.get_by_role("button", name=f"Picture {'A' if first_is_red == red else 'B'}").click()
    return first_is_red


@needs_chromium
def test_two_raters_a_kill_and_a_resume(study, tmp_path, capsys):
    folder = study.settings.run_dir / "compositing"
    with sync_playwright() as playwright:
        browser, sides = playwright.chromium.launch(executable_path=CHROMIUM), []
        with serving(folder) as url:
            first, second = enter(browser, url, "<b>One</b>"), enter(browser, url, "two")
            for done in range(12):
                sides += [vote(first, done, red=True)] if done < 5 else []
                sides += [vote(second, done, red=True)]
            expect(second.get_by_text("You have answered all 12")).to_be_visible()
            expect(first.get_by_text("<b>one</b>: 5 of 12")).to_be_visible()
            first.screenshot(path=tmp_path / "survey.png")
        with serving(folder) as url:
            first, third = enter(browser, url, " <B>one</b>"), enter(browser, url, "three")
            sides += [vote(first, done, red=True) for done in range(5, 12)] + [
                vote(third, done, red=False) for done in range(12)
            ]
            expect(third.get_by_text("You have answered all 12")).to_be_visible()
    assert set(sides) == {True, False}
    record_votes(study)
    assert vote_table(study.settings).to_numpy().tolist() == [["66.7 [35.4, 87.9]", "9", "3"]] * 4
    assert len(vote_figure(study.settings).axes) == 2
    assert verdicts(study.settings).query("kind == 'votes'")["verdict"].str.startswith("not reproduced").sum() == 1

    Image.new("RGB", (60, 40), "maroon").save(folder / "results" / "Ours" / "0.png")
    record_votes(study)
    assert (
        set(vote_table(study.settings)["votes"]) == {"6"}
        and "12 votes are on pictures that have changed" in capsys.readouterr().err
    )
    assert len(Votes(folder).everything()) == 36


def test_only_the_page_s_own_forms_count_and_only_once(study):
    folder, session = study.settings.run_dir / "compositing", requests.Session()
    session.trust_env = False
    with serving(folder) as url:
        page = session.get(f"{url}?rater=a").text
        action, guard = (
            url + re.search(r'action="(.*?)"', page)[1].replace("&amp;", "&"),
            re.search(r'"_xsrf" value="(.*?)"', page)[1],
        )
        assert session.get(url, headers={"Host": "elsewhere.invalid"}).status_code == 404
        assert session.post(action, {"side": "A"}).status_code == 403
        assert session.post(action.replace("rater=a", "rater=b"), {"side": "A", "_xsrf": guard}).status_code == 404
        assert [session.post(action, {"side": side, "_xsrf": guard}).status_code for side in "CAB"] == [400, 200, 200]
    assert len(Votes(folder).everything()) == 1


def test_without_votes_nothing_is_claimed_and_a_bad_folder_is_named(study, cli, tmp_path):
    record_votes(study)
    assert vote_table(study.settings).iloc[0, 0] == "not run" and vote_figure(study.settings) is None
    assert "has no results/Ours" in cli("survey", tmp_path)[2]
    folder = study.settings.run_dir / "compositing"
    assert len(read_trials(folder)) == 12
    (folder / "votes.sqlite").write_text("not a database, but somebody's")
    assert "Cannot use the votes" in cli("survey", folder)[2] and (folder / "votes.sqlite").read_text().endswith(
        "somebody's"
    )
