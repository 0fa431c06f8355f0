"""Batches from tables of cases."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from genecis_study import compose, compose_batch
from genecis_study.composing.cases import read_cases
from genecis_study.mining.scenes import cut_out

CLEAN = "background,object,x0,y0,x1,y1,shadow\npics/007.png,pics/NA é.png,10,20,60,70,0.5\n"
HEAD, ROW = "background,object,box,out\n", 'pics/007.png,pics/NA é.png,"10,20,60,70",'


@pytest.fixture
def table(tmp_path):
    (tmp_path / "pics").mkdir()
    Image.new("RGB", (90, 80), "tan").save(tmp_path / "pics" / "007.png")
    cut_out("🐕", 60).save(tmp_path / "pics" / "NA é.png")

    def write(text):
        (tmp_path / "cases.csv").write_bytes(text.encode())
        return tmp_path / "cases.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy cases;;\r\n\r\nBackground ;Object;X0;Y0;X1;Y1;Shadow;Notes;\r\n"
        "pics\\007.png; pics\\NA é.png;10,0;20;60;70;0,5;x;\r\n;;;\r\n",
        "shadow\tbox\tobject\tbackground\tmask\n.5\t10 20 60 70\tpics/NA é.png\t./pics/007.png\t",
        'sep=,\n"background","object","box","shadow"\n"pics/007.png","pics/NA é.png","(10, 20, 60, 70)","0.50"\n',
        CLEAN.replace("10,", "１０,"),
        CLEAN.replace("é", "e\u0301"),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(table, text):
    assert read_cases(table(text)) == read_cases(table(CLEAN))


def test_a_batch_equals_single_calls_and_rows_win_over_options(cli, table, tmp_path):
    status, out, _ = cli(
        "compose-batch", table(CLEAN + CLEAN.replace("0.5", "")), "-o", tmp_path / "out", "--shadow", 2
    )
    assert status == 0 and [Path(line).name for line in out.splitlines()] == ["001_007_NA é.png", "002_007_NA é.png"]
    for line, shadow in zip(out.splitlines(), [0.5, 2], strict=True):
        single = compose(tmp_path / "pics/007.png", tmp_path / "pics/NA é.png", "10,20,60,70", shadow=shadow)
        assert np.array_equal(Image.open(line), single)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no column 'background'"),
        (HEAD, "no rows"),
        (CLEAN.replace("shadow", "shaddow"), "Did you mean 'shadow'"),
        (CLEAN.replace("shadow", "object"), "two columns"),
        (CLEAN.replace("x1", "width"), "either the column box or"),
        (CLEAN + "pics/007.png,gone.png,1,2,3,4,\n", "case 2: The file"),
        (CLEAN.replace("60,70", "5,70"), "case 1: The box"),
        (HEAD + ROW + "a.png\n" + ROW + "A.png\n", "both be written"),
        (HEAD + ROW + "a.png\n" + ROW + "007.png\n", "overwrite the input"),
        (CLEAN.replace("60,70", "1.200,70"), "thousands or a decimal"),
        (CLEAN.replace("shadow", "replace"), "must be yes or no"),
        (CLEAN.replace("shadow", "pick"), "a point is two numbers"),
        (HEAD + ROW + "../a.png\n", "within the output folder"),
    ],
)
def test_a_bad_table_is_refused_before_anything_is_written(cli, table, tmp_path, text, cause):
    status, _, err = cli("compose-batch", table(text), "-o", tmp_path / "pics")
    assert status == 1 and cause in err and len(list(tmp_path.rglob("*.png"))) == 2


def test_an_unreadable_picture_stops_only_its_own_case(cli, table, tmp_path):
    (tmp_path / "bad.png").write_text("<html>")
    status, _, err = cli(
        "compose-batch",
        table(HEAD + ROW.replace("pics/007", "bad") + "a.png\n" + ROW + "b.png"),
        "-o",
        tmp_path / "out",
    )
    assert (
        status == 1
        and "Case 1: Cannot read" in err
        and [path.name for path in (tmp_path / "out").iterdir()] == ["b.png"]
    )


def test_picks_occluders_and_replacing_are_read_and_passed_on(table, tmp_path, monkeypatch):
    text = HEAD.replace("out", "pick,behind,replace") + ROW + '"(1, 2); (3, 4)",5 6,No\n' + ROW + ",,\n"
    calls = []
    monkeypatch.setattr("genecis_study.composing.cases.compose", lambda *files, **options: calls.append(options))
    compose_batch(table(text), tmp_path / "out", replace=True, layers=True)
    assert [(call["pick"], call["behind"], call["replace"]) for call in calls] == [
        (((1, 2), (3, 4)), ((5, 6),), False),
        ((), (), True),
    ]
    assert [call["layers"].name for call in calls] == ["001_007_NA é.ora", "002_007_NA é.ora"]
