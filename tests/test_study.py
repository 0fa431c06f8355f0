"""The study as a whole: papermill, the runner, and results that follow their inputs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, save_model

from genecis_study import InputError
from genecis_study.core.records import load_records, read_record, save_records
from genecis_study.core.run import make_run
from genecis_study.retrieval.combiners import train_combiners
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.ranks import baselines, rank_records
from genecis_study.retrieval.tables import recall_bars, recall_table


def papermill(tmp_path, tiny, *arguments):
    options = ["-p", "preset", "test", "-p", "model", tiny, "-p", "out", tmp_path]
    command = [
        Path(sys.executable).with_name("papermill"),
        ROOT / "nbs" / "04_train_combiner.ipynb",
        *arguments,
        *options,
    ]
    # The user has a python3 kernel of their own, which is not this environment's.
    kernel = tmp_path / "jupyter" / "kernels" / "python3"
    kernel.mkdir(parents=True)
    (kernel / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "Mine", "language": "python"}))
    environment = os.environ | {"JUPYTER_PATH": str(tmp_path / "jupyter")}
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


@pytest.mark.usefixtures("empty_cache")
def test_the_training_notebook_runs_alone_with_a_parameter_and_no_output_path(tmp_path, tiny):
    done = papermill(tmp_path, tiny, "-p", "epochs", "2", "-p", "finetune", "false")
    assert done.returncode == 0 and json.loads(done.stdout)["cells"], done.stderr
    record = read_record(*tmp_path.glob("runs/*/results/training.*"))
    assert record.numbers["history"][-1]["step"] == 2 * 128 // 32 and record.parameters["finetune"] is False


def test_a_misspelt_notebook_parameter_is_an_error(tmp_path, tiny):
    done = papermill(tmp_path, tiny, "out.ipynb", "-p", "epoch", "2")
    assert done.returncode and "Did you mean 'epochs'?" in done.stderr


def test_a_second_run_redoes_nothing_and_lost_figures_come_back(cli, tmp_path, tiny):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("[!.]*.*")}

    command = ["run", "--preset", "test", "--out", tmp_path, "-p", "model", tiny, "--only", "05"]
    status, out, _ = cli(*command)
    before = files()
    assert status == 0 and "| Combiner |" in out and "rendered scenes; preset test" in out
    assert cli(*command)[1] == out and files() == before
    shutil.rmtree(tmp_path / "figures")
    assert cli(*command)[1] == out and files().keys() == before.keys()
    assert all(time == before[path] for path, time in files().items() if path.parent.name == "results")


def test_a_photo_that_changes_behind_a_linked_folder_is_noticed(cli, scenes, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    shutil.copy(scenes / "train" / "captions.csv", corpus)
    (corpus / "images").symlink_to(shutil.copytree(scenes / "train" / "images", tmp_path / "elsewhere"))
    command = ["run", "--preset", "test", "--out", tmp_path, "-p", "captions", corpus / "captions.csv", "--only", "03"]
    assert "03_mine_triplets: done" in cli(*command)[2] and "up to date" in cli(*command)[2]
    min((tmp_path / "elsewhere").iterdir()).unlink()
    assert "03_mine_triplets: done" in cli(*command)[2]


def test_a_resnet_runs_the_paper_s_methods_and_says_that_grounded_is_not_run(cli, tmp_path):
    model = save_model(tmp_path / "model", {"layers": [1, 1, 1, 1], "width": 8})
    status, out, err = cli("run", "--preset", "test", "--out", tmp_path, "-p", "model", model, "--only", "05")
    assert status == 0 and "| Combiner |" in out and "Grounded" not in out
    assert f"Not run: The model {model} cannot give the regions that the grounded method needs" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-p", "epoch", "2"], "Did you mean 'epochs'"),
        (["-p", "epochs", "0"], "'epochs' cannot be '0'"),
        (["--preset", "huge"], "no preset"),
        (["--only", "99"], "does not name one notebook"),
        (["--data", "."], "renders its own data"),
        (["--preset", "small", "--data", "nowhere", "--only", "01"], "Flickr8k.token.txt do not exist"),
    ],
)
def test_run_names_the_cause(cli, tmp_path, arguments, cause):
    status, _, err = cli("run", "--out", tmp_path, *arguments)
    assert status == 1 and cause in err and "Traceback" not in err


@pytest.fixture
def own(scenes, tmp_path, tiny):
    """Makes the run of a user's own corpus, which a test may change."""
    data = shutil.copytree(scenes, tmp_path / "data")
    given = {
        "captions": data / "train" / "captions.csv",
        "templates": data / "rendered",
        "benchmark_photos": data / "rendered",
    }
    given |= {"held_out": data / "train" / "held_out.txt", "distractors": (1, 1), "n_triplets": 200, "n_templates": 10}
    return lambda: make_run("small", model=tiny, out=tmp_path, seeds=1, epochs=1, width=8, **given)


def test_changed_captions_and_photos_never_give_a_stale_model(own, capsys):
    captions = RetrievalData(own()).captions
    photo = Path(captions.corpus.pictures[captions.triplets()["target"][0]].path)
    table = own().values["captions"]
    checkpoints = train_combiners(own())
    assert train_combiners(own()) == checkpoints
    table.write_text(table.read_text().replace("a tree", "a bush"))
    checkpoints += train_combiners(own())
    photo.write_bytes(b"<html>")
    checkpoints += train_combiners(own())
    assert len(set(checkpoints)) == 3 and f"1 unreadable photos: {photo.name}" in capsys.readouterr().err


def test_tables_and_figures_come_from_the_records_alone(own):
    run = own()
    data = RetrievalData(run)
    (run.values["templates"] / "focus_attribute.json").unlink()
    save_records(run, rank_records(data, "benchmark", data.benchmark_data, baselines(data.features)))
    shutil.rmtree(run.values["templates"])
    records = load_records(run, "benchmark")
    shown = recall_table(records).cells
    assert set(shown.iloc[:, 0]) == {"not run"} and "not run" not in set(shown.iloc[:, 1])
    assert "Not run: focus attribute" in recall_bars(records).get_suptitle()


def test_a_corpus_without_triplets_is_explained(own):
    own().values["captions"].write_text("image,caption\ntrain_0000.png,a dog\ntrain_0080.png,a cat\n")
    with pytest.raises(InputError, match="no triplet"):
        train_combiners(own())
