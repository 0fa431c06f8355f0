import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from genecis_study import Index, InputError, evaluate, search
from genecis_study.backbones import features as features_module
from genecis_study.backbones.features import Features
from genecis_study.backbones.regions import read_regions
from genecis_study.core.run import make_run
from genecis_study.files.pictures import Picture
from genecis_study.mining.scenes import cut_out
from genecis_study.retrieval.benchmark import Query
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.directions import make_tests
from genecis_study.retrieval.fitted import profile_file
from genecis_study.retrieval.grounded import grounded_method
from genecis_study.retrieval.profile import read_profile
from genecis_study.searching import shortlist

STORED = Path(__file__).parent / "stored" / "v1"


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    """Pictures named after what they show: a coloured subject, and perhaps a small thing at the right edge."""
    folder = tmp_path_factory.mktemp("toys")
    emoji = {"car": "🚗", "horse": "🐎", "ball": "⚽", "tree": "🌳"}
    for name in [
        "red car",
        "blue car",
        "blue car ball",
        "blue car tree",
        "red horse",
        "green horse",
        "green horse ball",
    ]:
        color, subject, *extra = name.split()
        image = Image.new("RGB", (336, 224), "white")
        image.paste(sprite := cut_out(emoji[subject], 150, color), (70, 50), sprite)
        for thing in extra:
            image.paste(sprite := cut_out(emoji[thing], 56), (278, 150), sprite)
        image.save(folder / f"{name}.png")
    return folder


@pytest.mark.parametrize(
    ("like", "condition", "best"),
    [
        ("red car", "soccer ball", {"blue car ball"}),
        ("red horse", "soccer ball", {"green horse ball"}),
        ("red car", "the same car, but near a tree", {"blue car tree"}),
        ("blue car", "red", {"red car"}),
        ("green horse", "red", {"red horse"}),
        ("red horse", "color", {"red car"}),
        ("green horse ball", "without a soccer ball", {"green horse", "red horse"}),
    ],
)
def test_the_shipped_profile_follows_each_kind_of_condition(toys, like, condition, best):
    assert Path(search(toys, toys / f"{like}.png", condition, k=1)[0]["path"]).stem in best


def test_a_reference_from_elsewhere_scores_as_it_does_inside_the_folder(toys, tmp_path):
    others = shutil.copytree(toys, tmp_path / "others", ignore=shutil.ignore_patterns("red horse.png"))
    outside, inside = (search(folder, toys / "red horse.png", "soccer ball, same color") for folder in (others, toys))
    assert [hit["score"] for hit in outside] == pytest.approx([hit["score"] for hit in inside], rel=1e-3)


def test_the_heat_map_finds_a_thing_outside_the_centre_crop(toys):
    heat = Index(toys).heat_map(toys / "blue car ball.png", "soccer ball")
    assert heat[16:22, 20:].max() == 1 and heat[:, :14].mean() < 0.1


def test_the_heat_map_stays_dark_for_a_thing_that_is_not_there(toys):
    assert Index(toys).heat_map(toys / "blue car ball.png", "giraffe").max() < 0.25


def test_the_command_prints_the_function_s_result(cli, toys):
    status, out, _ = cli("search", toys, "--like", toys / "red car.png", "--condition", "tree", "-k", 3, "--json")
    hits = json.loads(out)
    assert status == 0 and hits == search(toys, toys / "red car.png", "tree", k=3)
    assert [set(hit) for hit in hits] == [{"path", "score"}] * 3
    assert hits[0]["score"] > hits[1]["score"] > hits[2]["score"]


def test_a_profile_of_format_1_opens_whole():
    """Version 0.1 fitted it with the `demo` preset, and wrote what it held into the JSON file."""
    profile = read_profile(STORED / "grounded.safetensors")
    expected = json.loads((STORED / "grounded.json").read_text())
    for name, words in expected["words"].items():
        assert getattr(profile, name) == words
    for name, total in expected["absolute sums"].items():
        assert getattr(profile, name).abs().sum().item() == pytest.approx(total, rel=1e-5)
    for form, (likeness, condition) in zip(["shows", "is", "same"], expected["fusion"], strict=True):
        assert profile.weights(form).likeness.tolist() == likeness
        assert profile.weights(form).condition.tolist() == condition


def test_a_profile_of_format_1_scores_as_it_did(toys):
    index = Index(toys, grounded_method(STORED / "grounded.safetensors"))
    for condition, expected in json.loads((STORED / "grounded.json").read_text())["like the red car"].items():
        scores = {Path(hit["path"]).stem: hit["score"] for hit in index.query(toys / "red car.png", condition)}
        assert scores == pytest.approx(expected, abs=0.03)  # they were taken in bf16, and fp32 moves them a little


@pytest.fixture(scope="module")
def profile(tiny, tmp_path_factory):
    return profile_file(RetrievalData(make_run("test", model=tiny, out=tmp_path_factory.mktemp("out"))))


def test_scores_do_not_depend_on_order_and_search_agrees_with_the_benchmark(profile, album):
    method = grounded_method(profile)
    pictures = [Picture(str(path)) for path in sorted(album.iterdir())]
    for condition in ["tree", "red", "color", "a bus without a tent"]:
        (scores,) = method.score(pictures, [Query(0, condition, np.arange(1, 6))])
        order = random.Random(0).sample(range(1, 6), 5)
        (shuffled,) = method.score([pictures[0], *(pictures[i] for i in order)], [Query(0, condition, np.arange(1, 6))])
        assert shuffled.tolist() == scores[np.array(order) - 1].tolist()
        found = {hit["path"]: hit["score"] for hit in search(album, album / "0.png", condition, profile=profile)}
        assert [found[picture.path] for picture in pictures[1:]] == pytest.approx(np.exp(scores), rel=1e-3)


def test_region_evidence_equals_a_plain_softmax(profile, album):
    index = Index(album, method := grounded_method(profile))
    (test,) = make_tests(method.features, method.profile, ["kite"])["kite"]
    regions = torch.tensor(read_regions(method.features, index.gallery.keys)["regions"]).float()
    regions = torch.nn.functional.normalize(regions, dim=-1)
    plain = (20 * regions @ torch.cat([test.region[None], method.profile.noun_vectors]).T).log_softmax(-1)[..., :1]
    assert torch.allclose(index.gallery.of_regions(torch.arange(6), [test]), plain, atol=0.05)


def test_the_shortlist_keeps_the_exact_best(profile, scenes, monkeypatch):
    folder = scenes / "train" / "images"
    index = Index(folder, grounded_method(profile))
    monkeypatch.setattr(shortlist, "SAMPLE", 30)
    reference = index.gallery.reference(0)
    for tests in make_tests(index.method.features, index.method.profile, ["tree", "no bus", "red", "color"]).values():
        short, _ = shortlist.best_rows(index.method, index.gallery, torch.arange(1, 90), tests, reference, 20)
        exact, _ = shortlist.best_rows(index.method, index.gallery, torch.arange(1, 90), tests, reference, 90)
        assert len(short) == 50 and len(exact) == 89 and short[:5].tolist() == exact[:5].tolist()


def test_the_next_search_reflects_the_folder_and_encodes_only_what_is_new(profile, album, monkeypatch, capsys):
    def names():
        return sorted(Path(hit["path"]).name for hit in search(album, album / "0.png", "tree", profile=profile))

    assert names() == ["1.png", "2.png", "3.png", "4.png", "5.png"]
    encoded = []
    encode_pictures = features_module.encode_pictures

    def noting(encoder, view, pictures):
        encoded.extend(Path(picture.path).name for picture in pictures)
        return encode_pictures(encoder, view, pictures)

    monkeypatch.setattr(features_module, "encode_pictures", noting)
    (album / "1.png").rename(album / "é 1.PNG")
    (album / "2.png").unlink()
    (album / "3.png").write_text("<html>")
    Image.new("RGB", (3, 500), "teal").save(album / "4.png")
    shutil.copy(album / "0.png", album / "copy of the reference.png")
    shutil.copy(album / "5.png", album / "6.png")
    assert names() == ["4.png", "5.png", "6.png", "é 1.PNG"]
    assert sorted(encoded) == ["3.png", "4.png"], "only the two files with new content are opened"
    assert "3.png: it is empty or not a picture. It is skipped" in capsys.readouterr().err


def test_mistakes_are_named(cli, album, tmp_path, profile):
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.jpg").touch()
    for folder, like, condition, cause in [
        (tmp_path / "empty", album / "0.png", "tree", "no photos in"),
        (tmp_path / "nowhere", album / "0.png", "tree", "does not exist"),
        (album, tmp_path / "bad.jpg", "tree", "bad.jpg: it is empty or not a picture"),
        (album, tmp_path / "gone.jpg", "tree", "gone.jpg: No such file"),
        (album, album / "0.png", "  ", "condition is empty"),
        (album, album / "0.png", "a dog, " * 40, "longer than the 77 tokens"),
    ]:
        status, out, err = cli("search", folder, "--like", like, "--condition", condition, "--profile", profile)
        assert (status, out) == (1, "") and cause in err


def test_a_profile_is_refused_on_another_model(scenes, tiny):
    with pytest.raises(InputError, match="fitted on other weights"):
        evaluate(scenes / "rendered" / "focus_object.json", scenes / "rendered", ["grounded"], model=tiny)
    assert grounded_method().features.encoder.revision == Features().encoder.revision
