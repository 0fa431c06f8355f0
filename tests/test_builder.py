import json

import pytest

from genecis_study import InputError, build, evaluate
from genecis_study.mining.scenes import render_data
from genecis_study.mining.templates import TASKS


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    render_data(folder := tmp_path_factory.mktemp("world"), scenes=300, n_templates=1, distractors=(1, 1))
    build(folder / "annotations.json", folder / "built", n=60)
    shown = {}
    for one in json.loads((folder / "annotations.json").read_text())["annotations"]:
        shown.setdefault(one["image_id"], {})[one["category_id"]] = one.get("attributes")
    return folder, shown


@pytest.mark.parametrize("task", ["focus_object", "change_object"])
def test_each_object_distractor_fails_one_test(world, task):
    folder, shown = world
    templates = json.loads((folder / "built" / f"{task}.json").read_text())
    assert len(templates) == 60
    for one in templates:
        names = [entry["val_image_id"] for entry in [one["reference"], one["target"], *one["gallery"]]]
        reference, target, *gallery = (set(shown[name]) for name in names)
        condition = one["condition"]
        assert len(set(names)) == 16 and condition in target and (condition in reference) == (task == "focus_object")
        assert [condition in scene for scene in gallery] == [False] * 9 + [True] * 5
        shared = [len(scene & reference - {condition}) for scene in gallery]
        assert target & reference - {condition} and sum(shared[:9]) / 9 > sum(shared[9:]) / 5


@pytest.mark.parametrize("task", ["focus_attribute", "change_attribute"])
def test_each_attribute_distractor_fails_one_test(world, task):
    folder, shown = world
    templates = json.loads((folder / "built" / f"{task}.json").read_text())
    assert len(templates) == 60
    for one in templates:
        entries = [one["reference"], one["target"], *one["gallery"]]
        assert all(set(entry) == {"image_id", "instance_bbox"} for entry in entries)
        reference, target, *gallery = (next((n, v[0]) for n, v in shown[e["image_id"]].items() if v) for e in entries)
        agrees = [(noun == target[0], color == target[1]) for noun, color in gallery]
        if task == "focus_attribute":
            assert one["condition"] == "color" and reference == target and agrees == [(True, False)] * 9
        else:
            assert reference[0] == target[0] and reference[1] != target[1] == one["condition"]
            assert agrees == [(False, True)] * 9 + [(True, False)] * 5


def test_templates_built_from_captions_can_be_scored(cli, world, tmp_path, tiny):
    corpus = world[0] / "train"
    status, out, err = cli("build", corpus / "captions.csv", "-o", tmp_path, "-n", 10)
    assert status == 0 and "noisy" in err
    rows = evaluate(out.split(), corpus / "images", ["image"], model=tiny)
    assert [(row["task"], row["n"]) for row in rows] == [(task, 10) for task in TASKS]
    with pytest.raises(InputError, match="exists"):
        build(corpus / "captions.csv", tmp_path)


def test_too_little_data_is_said(album, tmp_path):
    (album / "captions.csv").write_text("image,caption\n0,a red dog on a sofa\n1,nothing\n")
    with pytest.raises(InputError, match="yields no template"):
        build(album, tmp_path / "out")
