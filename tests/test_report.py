"""Sections, the report and its verdicts."""

import re
import shutil
from functools import partial

import pandas as pd
import pytest
from browser import CHROMIUM, needs_chromium
from playwright.sync_api import sync_playwright

from genecis_study.core import receipts
from genecis_study.core.claims import Claim, above
from genecis_study.core.records import Data, Table, load_records, measure, title
from genecis_study.core.run import make_run
from genecis_study.display.plots import new_figure
from genecis_study.report import sections
from genecis_study.report.page import entries, verdicts, write_report
from genecis_study.report.sections import publish


@pytest.fixture
def experiment(tmp_path):
    """Publishes the rows that it is given as notebook 05 would, and returns a run for the report."""

    def run_experiment(rows, kind="benchmark"):
        run = make_run("test", out=tmp_path, epochs=3)
        run.notebook = "05_evaluate"
        run.watch(tmp_path / "photos")
        records = [measure(run, kind, name, Data("<b>$x^$", None), partial(dict, gain=gain)) for name, gain in rows]
        cells = pd.DataFrame({"focus_object": [str(gain) for _, gain in rows]}, [name for name, _ in rows])
        claims = [Claim("GeneCIS", name, "16.8 against 12.6", gain and above(gain, "points")) for name, gain in rows]
        publish(run, "A heading", records, Table(cells, title("R@1", records[0])), new_figure(8, 3), claims)
        return make_run("test", out=tmp_path, epochs=3)

    return run_experiment


ROWS = [("clear", (2, 1, 3)), ("borderline", (2, -0.1, 4)), ("absent", None)]


def outcomes(run):
    return verdicts(run, entries(run))["verdict"].tolist()


def test_verdicts_follow_the_records_and_files_come_back_the_same(experiment):
    run = experiment(ROWS)
    assert outcomes(run) == ["reproduced, on other data", "not reproduced, on other data", "not run"]
    files = {path: path.read_bytes() for path in write_report(run, entries(run)).parent.iterdir()}
    assert {path.suffix for path in files} == {".html", ".md", ".csv", ".tex", ".png", ".pdf"}
    shutil.rmtree(run.figure_dir)
    experiment(ROWS)
    assert {path: path.read_bytes() for path in write_report(run, entries(run)).parent.iterdir()} == files
    assert re.search(r"focus\\_object", (run.figure_dir / "benchmark.tex").read_text())


def test_a_renamed_row_or_experiment_leaves_nothing_behind_but_its_old_record(experiment):
    experiment(ROWS)
    run = experiment([("renamed", (2, 1, 3)), ROWS[1]])
    assert [record.name for record in load_records(run, "benchmark")] == ["borderline", "renamed"]
    assert len(list(run.run_dir.glob("results/earlier/*"))) == 2
    assert "clear" not in write_report(run, entries(run)).read_text()
    assert [entry.section.kind for entry in entries(experiment(ROWS, "other"))] == ["other"]


def test_an_interrupted_experiment_leaves_the_old_section_whole(experiment, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    run = experiment(ROWS)
    before = write_report(run, entries(run)).read_text()
    monkeypatch.setattr(sections, "write_if_changed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        experiment([("clear", (0, -1, 1))])
    assert write_report(run, entries(run)).read_text() == before


def test_a_section_is_out_of_date_once_its_input_or_the_package_changes(experiment, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "link").symlink_to(tmp_path / "elsewhere")
    run = experiment(ROWS)
    (tmp_path / "elsewhere" / "new.jpg").touch()
    assert set(outcomes(run)) == {"out of date"}
    assert "the input photos has changed" in write_report(run, entries(run)).read_text()
    assert "out of date" not in outcomes(experiment(ROWS))
    monkeypatch.setattr(receipts, "package_state", lambda: "exported since this kernel imported it")
    assert set(outcomes(experiment(ROWS))) == {"out of date"}


@needs_chromium
def test_the_report_needs_nothing_else_and_keeps_text_as_text(experiment, tmp_path):
    run = experiment(ROWS)
    alone = shutil.move(write_report(run, entries(run)), tmp_path / "alone.html")
    requests = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(alone.as_uri())
        text = page.inner_text("body")
        assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth > 500)") == [True]
    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
    assert "(<b>$x^$; preset" in text and "--only 05 -p epochs 3" in text and "16.8 against 12.6" in text
    assert "04_train_combiner: Can a small network" in text and "05_evaluate:" not in text


def test_a_library_s_private_folder_does_not_make_results_out_of_date_but_an_install_does(tmp_path, monkeypatch):
    before = receipts.program_state("package")
    for folder, is_same in [("_vendor", True), ("site-packages", False)]:
        (tmp_path / folder / "library-1.0.dist-info").mkdir(parents=True)
        monkeypatch.syspath_prepend(tmp_path / folder)
        assert (receipts.program_state("package") == before) is is_same
