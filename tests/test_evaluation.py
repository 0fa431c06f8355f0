import json
import shutil

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest, sem

from genecis_study import InputError, evaluate
from genecis_study.files.pictures import crop_instance
from genecis_study.mining.templates import TASKS, read_templates
from genecis_study.retrieval.recall import mean_over_tasks, recall, target_rank


@given(st.lists(st.integers(0, 4), min_size=1, max_size=15))
def test_rank_is_the_place_in_a_sort_that_puts_the_target_last_among_equals(scores):
    order = sorted(range(len(scores)), key=lambda index: (-scores[index], index == 0))
    assert target_rank(np.array(scores), 0) == order.index(0) + 1


@given(st.lists(st.booleans(), min_size=2))
def test_intervals_equal_scipy(hits):
    interval = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    assert recall(np.array(hits))[1:] == pytest.approx([100 * interval.low, 100 * interval.high], abs=1e-3)
    mean, low, _ = mean_over_tasks([np.array(hits, float)])
    assert mean - low == pytest.approx(196 * sem(np.array(hits, float)), abs=0.01)


@pytest.mark.parametrize("task", TASKS)
def test_scores_equal_a_loop_that_encodes_every_template(tiny, scenes, task, monkeypatch):
    monkeypatch.setenv("GENECIS_PRECISION", "fp32")  # as the loop is
    model, _, preprocess = open_clip.create_model_and_transforms(tiny)
    folder = scenes / "rendered"
    ranks = {"image": [], "text": [], "sum": []}

    def load(entry):
        image = Image.open(folder / "images" / (entry.get("val_image_id") or entry["image_id"]))
        return preprocess(crop_instance(image, entry["instance_bbox"]) if "instance_bbox" in entry else image)

    for template in json.loads((folder / f"{task}.json").read_text()):
        with torch.no_grad():
            images = model.eval().encode_image(
                torch.stack([*map(load, [template["reference"], template["target"], *template["gallery"]])])
            )
            text = model.encode_text(open_clip.tokenize(template["condition"]))[0]
        for name, query in {"image": images[0], "text": text, "sum": (images[0] + text) / 2}.items():
            ranks[name].append(
                torch.cosine_similarity(images[1:], query[None]).argsort(descending=True).tolist().index(0)
            )
    rows = evaluate(folder / f"{task}.json", folder, model=tiny)
    assert len(rows) == 3
    for row in rows:
        assert [row[f"R@{k}"] for k in (1, 2, 3)] == pytest.approx(
            [100 * np.mean(np.array(ranks[row["method"]]) < k) for k in (1, 2, 3)]
        )


def write(path, *templates):
    def entry(name):
        return {"val_image_id": f"{name}.png"}

    rows = [
        {"condition": "tree", "reference": entry(r), "target": entry(t), "gallery": [*map(entry, g)]}
        for r, t, *g in templates
    ]
    path.write_text(json.dumps(rows))
    return path


def test_a_tie_loses_but_a_repeated_target_does_not(tiny, album, tmp_path):
    shutil.copy(album / "0.png", album / "twin.png")
    files = [write(tmp_path / "tie.json", [0, 0, "twin", 1]), write(tmp_path / "repeat.json", [0, 0, 0, 1])]
    assert [(row["R@1"], row["R@2"]) for row in evaluate(files, album, ["image"], tiny)] == [(0, 100), (100, 100)]


def test_a_method_cannot_see_the_slots(tiny, album, tmp_path):
    class Spy:
        def score(self, pictures, queries):
            seen.append((pictures, [query.candidates.tolist() for query in queries]))
            return [np.zeros(len(query.candidates)) for query in queries]

    seen = []
    files = [write(tmp_path / "a.json", [0, 1, 2, 3]), write(tmp_path / "b.json", [0, 3, 2, 1])]
    assert [row["R@1"] for row in evaluate(files, album, {"spy": Spy()}, tiny)] == [0, 0] and seen[0] == seen[1]


def test_a_method_must_score_the_candidates_and_no_other_pictures(tiny, album, tmp_path):
    class EveryPicture:
        def score(self, pictures, queries):
            return np.ones((len(queries), len(pictures)))

    with pytest.raises(InputError, match=r"shape \(3,\) for 2 candidates"):
        evaluate(write(tmp_path / "a.json", [0, 1, 2]), album, {"mine": EveryPicture()}, tiny)


def test_the_study_s_methods_can_stand_beside_your_own(tiny, album, tmp_path):
    def last_name_first(reference, condition, candidates):
        return range(len(candidates))

    file = write(tmp_path / "a.json", [0, 0, 1], [2, 2, 3], [5, 5, 4], [1, 1, 2])
    rows = evaluate(file, album, {"baseline": "image", "mine": last_name_first}, tiny)
    assert [(row["method"], row["R@1"]) for row in rows] == [("baseline", 100), ("mine", 25)]


@pytest.mark.parametrize("damage", ["missing", "empty"])
def test_a_bad_photo_stops_a_benchmark_unless_asked(cli, tiny, album, tmp_path, damage):
    (album / "5.png").unlink() if damage == "missing" else (album / "5.png").write_bytes(b"")
    command = ["evaluate", write(tmp_path / "a.json", [0, 1, 2], [0, 1, 5]), "--images", album, "--model", tiny]
    status, out, err = cli(*command)
    assert (status, out) == (1, "") and "5.png" in err
    row = json.loads(cli(*command, "--skip-unreadable", "--json")[1])[0]
    assert row["n"] == 1 and row["status"] == "partial: 1 templates skipped"


def test_a_task_without_photos_is_not_run(cli, tiny, album, tmp_path):
    files = [write(tmp_path / "here.json", [0, 1, 2]), write(tmp_path / "absent.json", [7, 8, 9])]
    status, out, _ = cli("evaluate", *files, "--images", album, "--model", tiny, "--method", "sum")
    assert status == 0 and ["not run" in line for line in out.splitlines()] == [False, False, True]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[{", "not valid JSON"),
        ("[]", "at least 1 item"),
        ("{}", "valid list"),
        ('[{"condition": "a"}]', "template 1, reference: Field required"),
        ('[{"condition": " "}]', "template 1, condition"),
        ('[{"condition": "a", "reference": {}}]', "val_image_id or image_id"),
        ('[{"condition": "a", "reference": {"image_id": 1, "instance_bbox": [0, 0, 0, 1]}}]', "instance_bbox"),
    ],
)
def test_a_malformed_template_is_named(cli, album, tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content)
    status, _, err = cli("evaluate", tmp_path / "bad.json", "--images", album)
    assert status == 1 and "bad.json" in err and cause in err


def test_the_official_files_load_whole(real_data):
    tasks = [read_templates(real_data / "genecis" / f"{task}.json") for task in TASKS]
    assert [(len(task), len(task[0].gallery) + 1) for task in tasks] == [(2000, 10), (2112, 15), (1960, 15), (1960, 15)]


def test_a_tilde_means_the_home_folder_in_every_function(tiny, scenes, tmp_path, monkeypatch):
    from genecis_study import build, mine, parse

    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "train").symlink_to(scenes / "train")
    assert (
        len(mine("~/train/captions.csv", 9, out="~/a.parquet")) == 9
        and next(parse("~/train/captions.csv"))["relations"]
    )
    built = build("~/train/captions.csv", "~/tasks", "~/train", n=3)
    assert (tmp_path / "a.parquet").exists() and built[0].parent == tmp_path / "tasks"
    assert evaluate(f"~/tasks/{built[0].name}", "~/train", model=tiny)[0]["n"] == 3
