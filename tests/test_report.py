"""The report, and its verdicts."""

import re
import shutil

import pytest
from browser import CHROMIUM, needs_chromium
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

from genecis_study.core.records import Record
from genecis_study.core.settings import make_settings
from genecis_study.study import backbones, experiments, stitch_records
from genecis_study.study.comparison import record_comparison
from genecis_study.study.contenders import record_benchmark, record_transfer
from genecis_study.study.report import SECTIONS, verdicts, write_report
from genecis_study.study.stitching import Stitching
from genecis_study.study.sweeps import record_sweeps
from genecis_study.study.tables import load_records


@pytest.fixture
def reported(tiny, tmp_path, scenes):
    templates = shutil.copytree(scenes / "rendered", tmp_path / "<b>$x^$")
    study = Stitching(make_settings("test", model=tiny, out=tmp_path, templates=templates, benchmark_photos=templates))
    record_benchmark(study)
    return study.settings


def test_verdicts_follow_the_records_and_files_come_back_the_same(reported):
    for record in load_records(reported, "benchmark"):
        for result in record.numbers.values():
            result["ranks"] = [1 if record.name in ("combiner", "text") else 2] * len(result["ranks"])
        record.save(reported.run_dir / "results" / f"benchmark.{record.name}.0.json")
    found = verdicts(reported).query("kind == 'benchmark'")
    assert [verdict.partition(",")[0] for verdict in found["verdict"]] == [
        "not reproduced",
        "not reproduced",
        "reproduced",
        "not run",
    ]
    assert found.iloc[2, 3].startswith("+100.0") and found.iloc[2, 5].endswith("on other data")
    files = {path: path.read_bytes() for path in write_report(reported).parent.iterdir()}
    assert {path.suffix for path in files} == {".html", ".md", ".csv", ".tex", ".png", ".pdf"}
    shutil.rmtree(reported.figure_dir)
    assert {path: path.read_bytes() for path in write_report(reported).parent.iterdir()} == files
    assert re.search(r"focus\\_object", (reported.figure_dir / "benchmark.tex").read_text())


@needs_chromium
def test_the_report_needs_nothing_else_and_keeps_text_as_text(reported, tmp_path):
    alone, requests = shutil.move(write_report(reported), tmp_path / "alone.html"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(alone.as_uri())
        text = page.inner_text("body")
        assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth > 500)") == [True]
    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
    assert "(<b>$x^$; preset" in text and "--only 05 -p model" in text and "16.8 against 12.6" in text


@pytest.mark.parametrize(
    "experiment",
    [
        experiments.record_training,
        record_benchmark,
        experiments.record_validation,
        experiments.record_recipes,
        experiments.record_ingredients,
        record_sweeps,
        record_transfer,
        backbones.record_backbones,
        stitch_records.record_stages,
        stitch_records.record_colour,
        record_comparison,
    ],
)
def test_the_report_can_be_made_after_any_record_of_an_experiment(experiment, tiny, tmp_path, monkeypatch):
    study, save, pages = Stitching(make_settings("test", model=tiny, out=tmp_path)), Record.save, []

    def save_and_report(record, path):
        save(record, path)
        pages.append(write_report(study.settings).read_text())

    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: path.touch())
    monkeypatch.setattr(Record, "save", save_and_report)
    experiment(study)
    kinds = {path.name.partition(".")[0] for path in study.settings.run_dir.glob("results/*.json")}
    assert kinds and pages[-1].count("Not run, or not to its end") == len(SECTIONS) - len(kinds)
