"""What a reader changes in the retrieval notebooks is what they train and score."""

import re
from pathlib import Path

import pytest
from cells import run_cells, run_notebook

from genecis_study import InputError, evaluate
from genecis_study.core.records import load_records
from genecis_study.report.sections import read_sections
from genecis_study.retrieval.methods import combiner_method

# With this `forward`, the Combiner must rank exactly as Text only does.
TEXT_ONLY = {"correction + gate * text + (1 - gate) * image": "0 * correction + text"}


@pytest.fixture
def given(tiny, tmp_path):
    return {"model": tiny, "out": tmp_path}


def numbers(notebook):
    return {record.name: record.numbers for record in notebook["records"]}


def first_loss(notebook, name):
    return numbers(notebook)[name]["history"][0]["loss"]


def test_an_edited_combiner_is_trained_saved_and_scored_as_itself(given, scenes, capsys):
    trained = run_notebook("04_train_combiner", TEXT_ONLY, **given)
    run = trained["run"]
    assert first_loss(trained, "combiner (edited in 04)") != first_loss(trained, "combiner")

    scored = numbers(run_notebook("05_evaluate", **given))
    assert scored["combiner (edited in 04)"] == scored["text"] != scored["combiner"]
    assert "definitions that you edited in 04" in capsys.readouterr().out
    assert "| Combiner (edited in 04) |" in (run.figure_dir / "benchmark.md").read_text()

    templates = scenes / "rendered" / "focus_object.json"
    edited = run.run_dir / "combiner.edited.safetensors"
    assert evaluate(templates, scenes, "combiner", given["model"], run.run_dir / "combiner.safetensors")[0]["n"]
    with pytest.raises(InputError, match="another Combiner class"):
        evaluate(templates, scenes, "combiner", given["model"], edited)
    methods = {"edited": combiner_method(edited, head=trained["Combiner"]), "text": "text"}
    ours, text_only = evaluate(templates, scenes, methods, given["model"])
    assert ours | {"method": "text"} == text_only

    assert numbers(run_notebook("04_train_combiner", **given)) == {"combiner": numbers(trained)["combiner"]}
    assert not edited.exists()
    run_notebook("05_evaluate", **given)
    assert not any(record.variant for record in load_records(run, "benchmark"))


@pytest.mark.parametrize(
    "edit",
    [
        {"LOGIT_SCALE = 100": "LOGIT_SCALE = 1"},
        {"self.dropout = nn.Dropout(0.5)": "self.dropout = nn.Sequential(nn.LayerNorm(2 * width), nn.Dropout(0.1))"},
    ],
    ids=["loss", "layers"],
)
def test_no_check_stands_in_the_way_of_an_edit(given, edit):
    trained = run_notebook("04_train_combiner", edit, **given)
    assert first_loss(trained, "combiner (edited in 04)") != first_loss(trained, "combiner")


def test_an_edited_mining_rule_is_trained_on(given):
    rule = {"return different_photos": "return different_photos & (reference.predicate == target.predicate)"}
    run_notebook("03_mine_triplets", rule, **given)
    trained = run_notebook("04_train_combiner", **given)
    assert first_loss(trained, "combiner (edited in 03)") != first_loss(trained, "combiner")


def test_the_evaluation_says_which_combiner_it_leaves_out_and_how_to_score_it(given, capsys):
    longer = run_notebook("04_train_combiner", epochs=2, **given)["run"]
    capsys.readouterr()
    run_notebook("05_evaluate", **given)
    said = capsys.readouterr().out
    assert re.search(r"Scored here: .* epochs = 1,", said)
    assert f"the run {longer.name} holds a Combiner trained with epochs = 2. To score it, put epochs = 2 in" in said

    followed = run_notebook("05_evaluate", {"epochs: Optional[int] = None": "epochs = 2"}, **given)
    assert followed["run"].run_dir == longer.run_dir and "Not scored" not in capsys.readouterr().out


def test_the_evaluation_uses_its_own_rank_and_interval(given):
    edits = {"scores >= scores[target]": "scores <= scores[target]", "_Z = 1.959964": "_Z = 0"}
    notebook = run_notebook("05_evaluate", edits, **given)
    scored = numbers(notebook)
    task = notebook["retrieval"].benchmarks[2]
    ranks = zip(scored["sum"][task.task]["ranks"], scored["sum (edited in 05)"][task.task]["ranks"], strict=True)
    assert [from_top + from_bottom for from_top, from_bottom in ranks] == [len(q.candidates) + 1 for q in task.queries]
    rows = notebook["table"].numbers.query("k == 1 and task != 'mean'")
    assert list(rows["low"] == rows["high"]) == list(rows["method"].str.contains("edited in 05"))


def test_the_documented_benchmark_takes_one_notebook(given):
    page = (Path(__file__).parents[1] / "docs" / "methods.md").read_text(encoding="utf-8")
    cells = re.findall(r"(?s)```python\n(.*?)```", page.partition("## A benchmark")[2])
    notebook = run_cells(cells, **given)
    (section,) = read_sections(notebook["run"])
    assert [row[0] for row in section.rows[1:]] == ["Image only", "Text only", "Image + Text", "Combiner", "Grounded"]
    assert section.claims[0].finding and (notebook["run"].figure_dir / "grey.png").exists()
    # The reference is among its own candidates, and no grey copy is more like it.
    assert min(numbers(notebook)["image"]["grey"]["ranks"]) > 1
