import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from genecis_study import Index, InputError, evaluate, search
from genecis_study.backbones.features import Features
from genecis_study.backbones.regions import REGIONS, read_regions
from genecis_study.core.settings import make_settings
from genecis_study.files.pictures import Picture
from genecis_study.mining.scenes import cut_out
from genecis_study.retrieval.benchmark import Query
from genecis_study.retrieval.gallery import make_tests
from genecis_study.retrieval.grounded import grounded_method
from genecis_study.searching import index as index_module
from genecis_study.study.steps import Study


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    """Pictures named after what they show: a coloured subject, and perhaps a small thing at the right edge."""
    folder, emoji = tmp_path_factory.mktemp("toys"), {"car": "🚗", "horse": "🐎", "ball": "⚽", "tree": "🌳"}
    for name in [
        "red car",
        "blue car",
        "blue car ball",
        "blue car tree",
        "red horse",
        "green horse",
        "green horse ball",
    ]:
        (color, subject, *extra), image = name.split(), Image.new("RGB", (336, 224), "white")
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


def test_the_heat_map_finds_a_thing_outside_the_centre_crop(toys):
    heat = Index(toys).heat_map(toys / "blue car ball.png", "soccer ball")
    assert heat[16:22, 20:].max() == 1 and heat[:, :14].mean() < 0.1


def test_the_heat_map_stays_dark_for_a_thing_that_is_not_there(toys):
    assert Index(toys).heat_map(toys / "blue car ball.png", "giraffe").max() < 0.25


def test_the_command_prints_the_function_s_result(cli, toys):
    status, out, _ = cli("search", toys, "--like", toys / "red car.png", "--condition", "tree", "-k", 3, "--json")
    hits = json.loads(out)
    assert status == 0 and hits == search(toys, toys / "red car.png", "tree", k=3)
    assert [set(hit) for hit in hits] == [{"path", "score"}] * 3 and hits[0]["score"] > hits[1]["score"] > hits[2][
        "score"
    ]


@pytest.fixture(scope="module")
def profile(tiny):
    return Study(make_settings("test", model=tiny)).profile_file()


def test_scores_do_not_depend_on_order_and_search_agrees_with_the_benchmark(profile, album):
    method, pictures = grounded_method(profile), [Picture(str(path)) for path in sorted(album.iterdir())]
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
    monkeypatch.setattr(index_module, "SAMPLE", 30)
    reference = index.method.gallery(index.gallery.keys[:1])
    for tests in make_tests(index.method.features, index.method.profile, ["tree", "no bus", "red", "color"]).values():
        short, exact = (
            index_module.best_rows(index.method, index.gallery, torch.arange(1, 90), tests, reference, n)
            for n in (20, 90)
        )
        assert len(short[0]) == 50 and len(exact[0]) == 89 and short[0][:5].tolist() == exact[0][:5].tolist()


def test_the_next_search_reflects_the_folder_and_encodes_only_what_is_new(profile, album, monkeypatch, capsys):
    def names():
        return sorted(Path(hit["path"]).name for hit in search(album, album / "0.png", "tree", profile=profile))

    assert names() == ["1.png", "2.png", "3.png", "4.png", "5.png"]
    encoded = []
    monkeypatch.setattr(
        index_module, "REGIONS", REGIONS._replace(embed=lambda model, x: encoded.extend(x) or REGIONS.embed(model, x))
    )
    (album / "1.png").rename(album / "é 1.PNG")
    (album / "2.png").unlink()
    (album / "3.png").write_text("<html>")
    Image.new("RGB", (3, 500), "teal").save(album / "4.png")
    shutil.copy(album / "0.png", album / "copy of the reference.png")
    shutil.copy(album / "5.png", album / "6.png")
    assert names() == ["4.png", "5.png", "6.png", "é 1.PNG"] and len(encoded) == 1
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
