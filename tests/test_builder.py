import json
from pathlib import Path

import pytest
from test_captions import write_shard

from genecis_study import InputError, build, evaluate
from genecis_study.mining.scenes import render_data
from genecis_study.mining.templates import TASKS


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    render_data(folder := tmp_path_factory.mktemp("world"), scenes=300, n_templates=1, distractors=(1, 1))
    build(folder / "annotations.json", folder / "built", n=60)
    shown = {}
    for annotation in json.loads((folder / "annotations.json").read_text())["annotations"]:
        shown.setdefault(annotation["image_id"], {})[annotation["category_id"]] = annotation.get("attributes")
    return folder, shown


@pytest.mark.parametrize("task", ["focus_object", "change_object"])
def test_each_object_distractor_fails_one_test(world, task):
    folder, shown = world
    templates = json.loads((folder / "built" / f"{task}.json").read_text())
    assert len(templates) == 60
    for template in templates:
        names = [entry["val_image_id"] for entry in [template["reference"], template["target"], *template["gallery"]]]
        reference, target, *gallery = (set(shown[name]) for name in names)
        condition = template["condition"]
        assert len(set(names)) == 16 and condition in target and (condition in reference) == (task == "focus_object")
        assert [condition in scene for scene in gallery] == [False] * 9 + [True] * 5
        shared = [len(scene & reference - {condition}) for scene in gallery]
        assert target & reference - {condition} and sum(shared[:9]) / 9 > sum(shared[9:]) / 5


@pytest.mark.parametrize("task", ["focus_attribute", "change_attribute"])
def test_each_attribute_distractor_fails_one_test(world, task):
    folder, shown = world
    templates = json.loads((folder / "built" / f"{task}.json").read_text())
    assert len(templates) == 60
    for template in templates:
        entries = [template["reference"], template["target"], *template["gallery"]]
        assert all(set(entry) == {"image_id", "instance_bbox"} for entry in entries)
        reference, target, *gallery = (next((n, v[0]) for n, v in shown[e["image_id"]].items() if v) for e in entries)
        agrees = [(noun == target[0], color == target[1]) for noun, color in gallery]
        if task == "focus_attribute":
            assert template["condition"] == "color" and reference == target and agrees == [(True, False)] * 9
        else:
            assert reference[0] == target[0] and reference[1] != target[1] == template["condition"]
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


def test_photos_in_shards_are_copied_out_for_the_templates(world, tmp_path):
    corpus = world[0] / "train"
    members = {}
    for line in (corpus / "captions.csv").read_text().splitlines()[1:400:4]:  # each scene's first caption
        name, caption = line.split(",")
        members[name] = (corpus / "images" / name).read_bytes()
        members[name.replace(".png", ".txt")] = caption.encode()
    write_shard(tmp_path / "0.tar", members | {"broken.png": b"<html>", "broken.txt": b"a red dog on a road"})
    files = build(tmp_path / "0.tar", tmp_path / "out", n=5)
    copies = {path.name for path in (tmp_path / "out" / "images").iterdir()}
    templates = json.loads(Path(tmp_path, "out", "change_attribute.json").read_text())
    named = {entry["image_id"] for template in templates for entry in [template["target"], *template["gallery"]]}
    assert files and len(copies) == 100 and named <= copies
