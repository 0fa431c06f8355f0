"""The object takes its scene's light, texture and kind of shadow."""

import random

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw, ImageFilter

from genecis_study import InputError, compose
from genecis_study.composing.cases import read_cases
from genecis_study.composing.config import HarmoniserRecipe
from genecis_study.composing.harmoniser_training import as_photos, make_examples, stored_errors, train_harmoniser
from genecis_study.composing.layers import Layer
from genecis_study.composing.looks import light_loss, make_pairs
from genecis_study.composing.mobilenet import MobileNet
from genecis_study.composing.texture import match_texture
from genecis_study.mining.scenes import cut_out, render_scene

BOX = (60, 120, 160, 200)


def test_our_mobilenet_is_timm_s():
    theirs = timm.create_model("mobilenetv3_large_100").eval()
    for name, value in theirs.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            value.normal_(0, 0.3)
    ours = MobileNet().eval()
    ours.start_from(list(theirs.state_dict().values()))
    colours = torch.rand(1, 3, 64, 64)
    expected = theirs.blocks[:6](theirs.bn1(theirs.conv_stem((colours - 0.45) / 0.226)))
    assert torch.allclose(ours(colours)[-1], expected, atol=1e-4)


def object_colours(scene, cutout, **options):
    """The colours of the solid pixels of the object, as pasted and as composed."""
    on_black, on_white = (
        np.asarray(compose(Image.new("RGB", scene.size, page), cutout, BOX, harmonise=0, shadow=0))
        for page in ("black", "white")
    )
    solid = (on_black == on_white).all(2)
    return np.float64(on_black[solid]), np.float64(np.asarray(compose(scene, cutout, BOX, shadow=0, **options))[solid])


def test_the_object_follows_a_dark_a_grey_and_a_tinted_scene():
    scene = render_scene(random.Random(3)).image
    bus = cut_out("🚌", 100)
    pasted, dark = object_colours(scene.point(lambda level: 0.3 * level), bus)
    assert dark.mean() < 0.7 * pasted.mean()
    _, grey = object_colours(scene.convert("L").convert("RGB"), bus)
    assert np.ptp(grey, axis=1).mean() < 0.25 * np.ptp(pasted, axis=1).mean()
    _, blue = object_colours(scene.convert("RGB", (0.4, 0, 0, 0, 0, 0.65, 0, 0, 0, 0, 1, 0)), bus)
    assert blue[:, 0].mean() / blue[:, 2].mean() < 0.8 * pasted[:, 0].mean() / pasted[:, 2].mean()


@pytest.mark.parametrize("darkened_rim", [False, True])
def test_a_white_disc_on_white_stays_white(darkened_rim):
    alpha = Image.new("L", (800, 800))
    ImageDraw.Draw(alpha).ellipse((40, 40, 760, 760), 255)
    alpha = alpha.reduce(4)
    colour = alpha if darkened_rim else Image.new("L", alpha.size, 255)
    result = compose(Image.new("RGB", (224, 224), "white"), Image.merge("LA", [colour, alpha]), BOX, shadow=0)
    assert np.min(result) >= 250


@pytest.mark.parametrize("page", ["white", "grey", "royalblue", "black"])
def test_a_plain_page_of_any_colour_leaves_the_object_alone(page):
    pasted, composed = object_colours(Image.new("RGB", (224, 224), page), cut_out("🚌", 100))
    assert np.abs(composed - pasted).mean() < 2


def test_a_slanted_straight_edge_stays_straight():
    sign = Image.new("L", (400, 300))
    ImageDraw.Draw(sign).polygon([(0, 40), (399, 0), (399, 299), (0, 299)], 255)
    result = compose(Image.new("RGB", (224, 224)), Image.new("RGB", sign.size, "white"), BOX, mask=sign, shadow=0)
    heights = np.asarray(result.convert("L"))[:, 65:155].sum(0) / np.max(result)
    columns = np.arange(len(heights))
    assert np.abs(heights - np.polyval(np.polyfit(columns, heights, 1), columns)).max() < 0.25


def checks(blur, noise):
    squares = Image.fromarray(np.uint8(70 + 110 * ((np.indices((400, 400)) // 40).sum(0) % 2)))
    grain = np.random.default_rng(0).normal(0, noise, (400, 400))
    return Image.fromarray(np.uint8((squares.filter(ImageFilter.GaussianBlur(blur)) + grain).round())).convert("RGBA")


def test_the_object_takes_the_scene_s_softness_and_grain_and_never_the_reverse():
    def matched(own, scene):
        return np.float64(match_texture(Layer(own, (0, 0, 400, 400)), scene, 1, 0).picture.convert("L"))

    sharp = checks(0, 0)
    assert np.abs(matched(sharp, checks(2, 0)) - checks(2, 0).convert("L")).max() < 12
    assert (matched(sharp, checks(0, 5)) - sharp.convert("L")).std() == pytest.approx(5, abs=0.7)
    for own in (sharp, checks(2, 0), checks(0, 5)):
        assert (matched(own, sharp) == own.convert("L")).all()


def test_a_harmoniser_learns_and_its_folder_is_a_model(tmp_path):
    scenes = [render_scene(random.Random(number)) for number in range(12)]
    photos = as_photos(Image.merge("RGBA", [*scene.image.split(), scene.mask]) for scene in scenes)
    training, held_out = (make_examples(photos, make_pairs, count, seed) for count, seed in [(60, 0), (15, 1)])
    path = train_harmoniser(
        training, held_out, HarmoniserRecipe(harmoniser_steps=150, harmoniser_batch_size=32), light_loss
    )
    errors = stored_errors(path, held_out)["scene changed"]
    assert errors["harmonised"] < 0.7 * errors["paste"]

    (tmp_path / "harmoniser.safetensors").write_bytes(path.read_bytes())
    night, bus = scenes[0].backdrop.point(lambda level: 0.3 * level), cut_out("🚌", 100)
    assert compose(night, bus, BOX, model=tmp_path) != compose(night, bus, BOX)
    (tmp_path / "harmoniser.safetensors").write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="Cannot load"):
        compose(night, bus, BOX, model=tmp_path)


@pytest.fixture
def hard_case(real_data):
    """Composes a case of real photos, and gives the result as numbers."""
    cases = {case.name: case for case in read_cases(real_data / "hard_cases.csv")}

    def composed(name, **options):
        case = cases[f"{name}.png"]
        return np.float64(compose(case.background, case.object, case.edit.box, mask=case.mask, **options))

    return composed


@pytest.mark.parametrize("name", ["day_sky", "dusk_sky"])
def test_a_plane_casts_no_shadow_on_the_sky(hard_case, name):
    assert (hard_case(name) == hard_case(name, shadow=0)).all()


def test_a_sign_has_a_small_shadow_beside_it_and_none_on_a_floor(hard_case):
    rows, columns = np.nonzero((hard_case("wall_sign", shadow=0) - hard_case("wall_sign")).mean(2) > 3)
    assert rows.min() < 130 and rows.max() < 172 and np.ptp(columns) < 92


@pytest.mark.parametrize("name", ["night_street", "dusk_sky"])
def test_an_object_in_a_real_dim_scene_gets_darker(hard_case, name):
    pasted, composed = hard_case(name, harmonise=0, shadow=0), hard_case(name, shadow=0)
    shows = (pasted != composed).any(2)
    assert composed[shows].mean() < 0.85 * pasted[shows].mean()
