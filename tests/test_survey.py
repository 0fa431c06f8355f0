"""The user study: the real command, used through Chromium. All votes here are a script's."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import requests
from browser import CHROMIUM, needs_chromium
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from genecis_study.core.records import Data, measure
from genecis_study.core.run import make_run
from genecis_study.surveying.trials import Votes, read_trials
from genecis_study.surveying.votes import count_votes, vote_claims, vote_figure, vote_table

STORED = Path(__file__).parent / "stored" / "v1" / "survey"
RED = """image => image.decode().then(() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  pen.drawImage(image, 0, 0);
  return pen.getImageData(0, 0, 1, 1).data[0] > 200;
})"""


@pytest.fixture
def folder(tmp_path):
    """A study of three cases, in which our own results are red."""
    colours = {
        "inputs/{}_object.png": "navy",
        "results/Ours/{}.png": "red",
        "results/Copy-paste/{}.jpg": "green",
        "results/<i>$x^$/{}.png": "blue",
    }
    for name, colour in colours.items():
        for case in range(3):
            path = tmp_path / "compositing" / name.format(case)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (60 + case, 40), colour).save(path)
    return tmp_path / "compositing"


def counted(folder):
    rows = count_votes(folder)
    return measure(make_run("test"), "votes", "pairs", Data("squares", rows), partial(dict, rows=rows))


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
def test_two_raters_a_kill_and_a_resume(folder, tmp_path, capsys):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        sides = []
        with serving(folder) as url:
            first = enter(browser, url, "<b>One</b>")
            second = enter(browser, url, "two")
            for done in range(12):
                if done < 5:
                    sides.append(vote(first, done, red=True))
                sides.append(vote(second, done, red=True))
            expect(second.get_by_text("You have answered all 12")).to_be_visible()
            expect(first.get_by_text("<b>one</b>: 5 of 12")).to_be_visible()
            first.screenshot(path=tmp_path / "survey.png")
        with serving(folder) as url:
            first = enter(browser, url, " <B>one</b>")
            third = enter(browser, url, "three")
            sides += [vote(first, done, red=True) for done in range(5, 12)]
            sides += [vote(third, done, red=False) for done in range(12)]
            expect(third.get_by_text("You have answered all 12")).to_be_visible()
    assert set(sides) == {True, False}
    record = counted(folder)
    assert vote_table(record).cells.to_numpy().tolist() == [["66.7 [35.4, 87.9]", "9", "3"]] * 4
    assert len(vote_figure(record).axes) == 2
    vote_figure(record).savefig(tmp_path / "votes.png")
    findings = {claim.text: claim.finding for claim in vote_claims(record) if claim.finding}
    assert findings == {
        "People prefer it to copy-paste for realism": ("66.7 [35.4, 87.9] % of 9 votes (squares)", False)
    }

    Image.new("RGB", (60, 40), "maroon").save(folder / "results" / "Ours" / "0.png")
    assert set(vote_table(counted(folder)).cells["votes"]) == {"6"}
    assert "12 votes are on pictures that have changed" in capsys.readouterr().err
    assert len(Votes(folder).everything()) == 36


def test_only_the_page_s_own_forms_count_and_only_once(folder):
    session = requests.Session()
    session.trust_env = False
    with serving(folder) as url:
        page = session.get(f"{url}?rater=a").text
        action = url + re.search(r'action="(.*?)"', page)[1].replace("&amp;", "&")
        guard = re.search(r'"_xsrf" value="(.*?)"', page)[1]
        assert session.get(url, headers={"Host": "elsewhere.invalid"}).status_code == 404
        assert session.post(action, {"side": "A"}).status_code == 403
        assert session.post(action.replace("rater=a", "rater=b"), {"side": "A", "_xsrf": guard}).status_code == 404
        assert [session.post(action, {"side": side, "_xsrf": guard}).status_code for side in "CAB"] == [400, 200, 200]
    assert len(Votes(folder).everything()) == 1


def test_without_votes_nothing_is_claimed(folder):
    record = counted(folder)
    assert vote_table(record).cells.iloc[0, 0] == "not run" and vote_figure(record) is None
    assert [claim.finding for claim in vote_claims(record)] == [None] * 7
    assert not (folder / "votes.sqlite").exists()


def test_a_bad_folder_is_named_and_left_as_it_is(folder, cli, tmp_path):
    assert "has no results/Ours" in cli("survey", tmp_path)[2]
    assert len(read_trials(folder)) == 12
    (folder / "votes.sqlite").write_text("not a database, but somebody's")
    assert "Cannot use the votes" in cli("survey", folder)[2]
    assert (folder / "votes.sqlite").read_text().endswith("somebody's")


def test_votes_stored_by_the_first_release_still_count(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "survey")
    assert count_votes(folder) == [
        {"question": "identity", "baseline": "Copy-paste", "raters": 1, "won": [False]},
        {"question": "realism", "baseline": "Copy-paste", "raters": 2, "won": [True, True]},
    ]
    votes = Votes(folder)
    realism, identity = read_trials(folder)
    assert votes.answered("zoë") == {realism.key}
    ticket = votes.ticket("zoë", identity)
    assert (ticket, votes.our_side(ticket)) == ("92a230be81a749cdb406d43e731134c1", "A")  # as that release gave them
