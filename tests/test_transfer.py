"""CIRR, MIT-States, CIRCO and FashionIQ: their real annotations with stand-in photos, and their metrics."""

import json
import os
import random
import shutil

import numpy as np
import pytest
import torch
from cells import run_notebook
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.retrieval import retrieval_average_precision, retrieval_hit_rate

from genecis_study import InputError, compare, open_picture
from genecis_study.backbones.features import Features
from genecis_study.core.run import make_run
from genecis_study.files.pictures import Picture
from genecis_study.mining.scenes import render_scene
from genecis_study.report.sections import read_sections
from genecis_study.retrieval.benchmark import Query
from genecis_study.retrieval.collections import read_collection
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.fitted import fit_grounded
from genecis_study.retrieval.methods import BASELINES, cosine_scores
from genecis_study.retrieval.sentences import SharedGallery
from genecis_study.retrieval.transfer import metric, outcomes, positive_ranks, submissions


@given(st.integers(0, 10_000), st.integers(1, 12), st.sampled_from([1, 5, 10, 50]))
def test_metrics_agree_with_torchmetrics(seed, count, k):
    rng = np.random.default_rng(seed)
    scores = rng.permutation(60) + 1.0
    positives = rng.choice(60, count, replace=False)
    pair = torch.tensor(scores), torch.tensor(np.isin(np.arange(60), positives))
    ranks = positive_ranks(scores, positives)
    assert metric(f"R@{k}", ranks) == retrieval_hit_rate(*pair, top_k=k)
    # torchmetrics divides by the answers found, and CIRCO by those that could have been.
    expected = retrieval_average_precision(*pair, top_k=k) * (ranks <= k).sum() / min(k, count)
    assert metric(f"mAP@{k}", ranks) == pytest.approx(float(expected), abs=1e-6)


def test_a_shared_gallery_scores_as_separate_ones_do_and_copies_tie():
    rng = np.random.default_rng(0)
    everything = np.arange(301)
    images, texts = rng.normal(size=(301, 512)).astype("f"), rng.normal(size=(7, 512)).astype("f")
    images[300] = images[3]
    shared, apart = (
        cosine_scores(BASELINES["sum"], images, texts, [Query(n, "", rows()) for n in range(7)])
        for rows in (lambda: everything, everything.copy)
    )
    assert np.allclose(shared, apart, atol=1e-6) and all(row[3] == row[300] for row in shared)


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


class Oracle:
    """Ranks the reference first, then one wrong photo, then the right ones."""

    def __init__(self, collection):
        self.questions = iter(collection.questions)
        self.row = {name: row for row, name in enumerate(collection.gallery)}

    def score(self, pictures, queries):
        for query, question in zip(queries, self.questions, strict=False):
            assert query.condition == question.condition
            scores, right = np.zeros(len(pictures)), [self.row[name] for name in question.positives]
            scores[right], scores[query.reference] = 1, 3
            scores[
                next(
                    row
                    for row in range(len(pictures))
                    if not scores[row] and row not in [self.row[name] for name in question.subset]
                )
            ] = 2
            yield scores


def means(collection):
    return {name: np.mean(values) for name, values in outcomes(collection, Oracle(collection)).items()}


def test_cirr(real_data, tmp_path, tiny):
    folder = shutil.copytree(real_data / "cirr", tmp_path / "cirr")
    folder.chmod(0o755)
    assert read_collection("CIRR val", tmp_path).absent == "its photos are absent"
    paths = [path for split in folder.glob("image_splits/*") for path in json.loads(split.read_text()).values()]
    touch(folder / "img_raw", paths)
    val, test = read_collection("CIRR val", tmp_path), read_collection("CIRR test1", tmp_path)
    assert (len(val.questions), len(val.gallery)) == (4181, 2297) and {
        len(question.subset) for question in val.questions
    } == {5}
    assert means(val) == {"R@1": 0, "R@5": 1, "R@10": 1, "R@50": 1, "Rs@1": 1, "Rs@2": 1, "Rs@3": 1}
    assert (
        len(Features(tiny).encoder.tokenize([question.condition for question in [*val.questions, *test.questions]]))
        == 4181 + 4148
    )
    files, first = submissions(test.name, outcomes(test, Oracle(test))), test.questions[0]
    for kind, count in [("recall", 50), ("recall_subset", 3)]:
        file = files[f"cirr.{kind}"]
        assert len(json.dumps(file, separators=(",", ":"))) < 5e6 and len(file) == 4148 + 2
        assert (file["version"], file["metric"], len(set(file[first.id]) - {first.reference})) == ("rc2", kind, count)
    assert set(file[first.id]) < set(first.subset)
    os.remove(val.gallery["dev-244-0-img0"].path)  # noqa: PTH107
    with pytest.raises(InputError, match=r"1 photos that are missing.*dev-244-0-img0"):
        read_collection("CIRR val", tmp_path)


def test_circo(real_data, tmp_path):
    folder = shutil.copytree(real_data / "circo", tmp_path / "circo")
    folder.chmod(0o755)
    rows = [row for path in folder.glob("annotations/*") for row in json.loads(path.read_text())]
    touch(
        folder / "unlabeled2017",
        {f"{id:012d}.jpg" for row in rows for id in [row["reference_img_id"], *row.get("gt_img_ids", [])]},
    )
    val, test = read_collection("CIRCO val", tmp_path), read_collection("CIRCO test", tmp_path)
    assert val.name == "CIRCO val, reduced gallery" and (len(val.questions), len(test.questions)) == (220, 800)
    assert outcomes(val, Oracle(val))["mAP@5"][0] == pytest.approx(
        (1 / 2 + 2 / 3 + 3 / 4) / 3
    )  # its three answers come 2nd to 4th
    file, example = (
        submissions(test.name, outcomes(test, Oracle(test)))["circo"],
        json.loads((folder / "submission_val.json").read_text()),
    )
    assert set(example) <= set(file) and {
        (len(set(best)), type(best[0])) for best in [*file.values(), *example.values()]
    } == {(50, int)}


def test_fashioniq_keeps_the_reference_and_skips_blank_captions(real_data, tmp_path):
    folder = shutil.copytree(real_data / "fashioniq", tmp_path / "fashioniq")
    folder.chmod(0o755)
    touch(
        folder / "images",
        {f"{name}.png" for path in folder.glob("image_splits/*") for name in json.loads(path.read_text())},
    )
    kinds = [read_collection(f"FashionIQ {kind}", tmp_path) for kind in ("dress", "shirt", "toptee")]
    assert [(len(kind.questions), len(kind.gallery)) for kind in kinds] == [(2017, 3817), (2038, 6346), (1961, 5373)]
    assert kinds[1].questions[0].condition == "is solid white and is a lighter color"
    assert all(question.condition == question.condition.strip() for kind in kinds for question in kind.questions)
    ranked = type(kinds[0])("", ("R@2", "R@3"), kinds[0].gallery, kinds[0].questions[:20], kinds[0].keeps_reference)
    assert means(ranked) == {"R@2": 0, "R@3": 1}


def test_mit_states(real_data, tmp_path):
    folder = shutil.copytree(real_data / "mit_states", tmp_path / "mit_states")
    folder.chmod(0o755)
    nouns = [*(folder / "test_nouns.txt").read_text().split(), "dog"]
    touch(
        folder / "images",
        [f"{state} {noun}/{n}.jpg" for noun in nouns for state in ("old", "new", "wet", "adj") for n in range(2)],
    )
    found = read_collection("MIT-States", tmp_path)
    assert (len(found.gallery), len(found.questions)) == (49 * 6, 49 * 6 * 2) and means(found) == {
        "R@1": 0,
        "R@5": 1,
        "R@10": 1,
    }
    for state in (folder / "images").glob("* fig"):
        shutil.rmtree(state)
    with pytest.raises(InputError, match="test nouns fig"):
        read_collection("MIT-States", tmp_path)


@pytest.fixture(scope="module")
def cirr(tmp_path_factory):
    """A folder with a made-up CIRR of rendered scenes."""
    folder = tmp_path_factory.mktemp("transfer") / "cirr"
    for part in ("captions", "image_splits", "img_raw"):
        (folder / part).mkdir(parents=True)
    for split in ("train", "val", "test1"):
        names = [f"{split}-{number}" for number in range(6)]
        for name in names:
            render_scene(random.Random(name)).image.save(folder / "img_raw" / f"{name}.png")
        captions = ["add a tree", "no dog, but a red car", "a cat or a dog", "same color"]
        rows = [
            {
                "pairid": n,
                "reference": names[n],
                "target_hard": names[n + 1],
                "caption": caption,
                "img_set": {"members": names},
            }
            for n, caption in enumerate(captions)
        ]
        (folder / "captions" / f"cap.rc2.{split}.json").write_text(json.dumps(rows))
        (folder / "image_splits" / f"split.rc2.{split}.json").write_text(json.dumps(dict.fromkeys(names, "")))
    return folder.parent


def test_every_method_is_scored_once_photos_are_supplied(cirr, tiny, tmp_path, capsys):
    run = run_notebook("09_transfer", model=tiny, out=tmp_path, transfer=cirr)["run"]
    (section,) = read_sections(run)
    (_, *methods), (heading, *cells), *others = section.rows
    assert methods == ["Image only", "Text only", "Image + Text", "Combiner", "Grounded", "Combiner (supervised)"]
    assert heading.startswith("CIRR val (4 queries, 6 photos)") and "not run" not in cells
    assert {cell for _, *row in others for cell in row} == {"not run"}
    assert f"the Combiner of the run {run.name}" in capsys.readouterr().out
    assert len(list(run.run_dir.glob("submissions/*.json"))) == 2 * 6
    assert [claim.finding is not None for claim in section.claims] == [True, True, False, False]


def test_the_notebook_uses_its_own_metric_and_an_edited_combiner(cirr, tiny, tmp_path):
    given = {"model": tiny, "out": tmp_path, "transfer": cirr}
    run_notebook(
        "04_train_combiner", {"correction + gate * text + (1 - gate) * image": "0 * correction + text"}, **given
    )
    records = run_notebook("09_transfer", **given)["records"]
    found = {record.name: record.numbers["CIRR val"]["outcomes"] for record in records}
    assert found["combiner (edited in 04)"] == found["text"] != found["combiner"]

    records = run_notebook("09_transfer", {"float(ranks[0] <= k)": "float(ranks[0] > k)"}, **given)["records"]
    misses = {record.name: record.numbers["CIRR val"]["outcomes"] for record in records}
    assert misses["sum"] == found["sum"]
    assert misses["sum (edited in 09)"]["R@1"] == [1 - hit for hit in found["sum"]["R@1"]]


def test_the_grounded_method_scores_a_shared_gallery_as_usual(album, tiny, capsys):
    method = fit_grounded(RetrievalData(make_run("test", model=tiny)))
    pictures = [Picture(str(path)) for path in sorted(album.iterdir())]
    queries = [
        Query(n, text, np.arange(6)) for n, text in enumerate(["tree", "bus, no tree", "tree", "cat or dog", "red"])
    ]
    found = SharedGallery(method).score(pictures, queries)
    assert "cannot read 1 conditions" in capsys.readouterr().err
    assert not found.pop(3).any() and np.allclose(found, method.score(pictures, queries[:3] + queries[4:]), atol=1e-5)


def test_a_user_s_function_is_compared_on_every_benchmark(cirr, tiny, tmp_path):
    def like_in_colour(reference, condition, candidates):
        colours = np.array(
            [open_picture(picture).resize((1, 1)).getpixel((0, 0)) for picture in [reference, *candidates]]
        )
        return -np.abs(colours[1:] - colours[0]).sum(1)

    given = {"preset": "test", "model": tiny, "out": tmp_path, "transfer": cirr}
    shown = compare(like_in_colour, "Colour", **given)
    assert {"Colour", "Grounded"} < set(shown) and (shown["Colour"] != "not run").sum() == (
        shown["Combiner"] != "not run"
    ).sum() >= 5
    assert not list(tmp_path.rglob("*Colour*"))
    with pytest.raises(InputError, match=r"shape \(1,\) for"):
        compare(lambda *_: [1], **given)
