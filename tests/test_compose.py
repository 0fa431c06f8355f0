"""The compositing tool with the shipped model, on pictures as people bring them."""

import io
import os
import random
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageChops, ImageCms, ImageDraw, ImageFilter, ImageOps

from genecis_study import Compositor, InputError, compose
from genecis_study.composing.edits import Edit
from genecis_study.composing.models import shipped_networks
from genecis_study.mining.scenes import cut_out, render_scene

OFF = {"geometry": 0, "harmonise": 0, "shadow": 0}
BOX = (60, 50, 140, 130)


def ramp(size=(200, 160)):
    return Image.linear_gradient("L").resize(size).point(lambda value: 120 + value // 2).convert("RGB")


def disc(size=(80, 80), colour=(40, 60, 160), junk=(0, 0, 0), margin=0):
    alpha = Image.new("L", (4 * size[0], 4 * size[1]))
    ImageDraw.Draw(alpha).ellipse((0, 0, alpha.width - 1, alpha.height - 1), 255)
    picture = Image.new("RGBA", (size[0] + 2 * margin, size[1] + 2 * margin), (*junk, 0))
    solid = Image.merge("RGBA", [*Image.new("RGB", size, colour).split(), alpha.reduce(4)])
    picture.paste(solid, (margin, margin), alpha.reduce(4).point(lambda value: 255 * (value > 0)))
    return picture


def changed(result, background):
    return ImageChops.difference(result, background).getbbox(alpha_only=False)


def gap(one, other):
    return np.abs(np.int16(one) - np.int16(other)).max()


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ramp().save("wall.png")
    disc().save("disc.png")
    disc().convert("RGB").save("photo.png")
    return tmp_path


@pytest.mark.parametrize("size", [(681, 1024), (4032, 3024), (33, 47)])
def test_the_result_is_as_large_as_the_background(size):
    box = [share * side for share, side in zip((0.3, 0.4, 0.6, 0.8), size * 2, strict=True)]
    result = compose(ramp(size), disc(), box)
    assert result.size == size and changed(result, ramp(size))


@settings(max_examples=40)
@given(
    st.tuples(*[st.integers(-90, 210)] * 2, *[st.integers(1, 150)] * 2),
    st.tuples(*[st.integers(1, 90)] * 2),
    st.integers(0, 99),
)
def test_nothing_changes_outside_the_edit_region(spot, size, seed):
    x, y, width, height = spot
    try:
        result = compose(ramp(), disc(size, margin=2), (x, y, x + width, y + height), light=3.6 * seed, shadow=2)
    except InputError as error:
        assume("wholly outside" not in str(error))
        raise
    reach = max(width, height) // 2
    region = x - reach, y - reach, x + width + reach, y + height + reach
    result.paste(ramp().crop(region), region)
    assert not changed(result, ramp())


def test_on_a_plain_backdrop_the_shadow_is_below_the_object_and_leaves_no_seam():
    background = ramp((600, 600))
    result = compose(background, disc((200, 200)), (200, 200, 400, 400))
    dark = np.int16(background.convert("L")) - np.int16(result.convert("L"))
    assert dark[402, 300] > 40 and not dark[:200].any() and dark[400:].min() == 0
    ground = np.where(np.hypot(*np.ogrid[-300:300, -300:300]) > 125, dark, np.nan)  # clear of the sharp contact shadow
    assert max(np.nanmax(np.abs(np.diff(ground, axis=axis))) for axis in (0, 1)) <= 8
    assert not dark[[100, 499]].any() and not dark[:, [100, 499]].any()


@pytest.mark.parametrize(
    ("light", "lit", "shaded"), [(0, (170, 128), (30, 128)), (180, (30, 128), (170, 128)), (90, (100, 60), (100, 146))]
)
def test_the_shadow_falls_away_from_the_given_light(light, lit, shaded):
    post = Image.new("RGBA", (62, 122))
    post.paste("navy", (1, 1, 61, 121))
    page = Image.new("RGB", (200, 200), "white")
    cast, contact = (compose(page, post, (70, 10, 130, 130), light=given).convert("L") for given in (light, None))
    assert cast.getpixel(shaded) < contact.getpixel(shaded) - 25 and cast.getpixel(lit) >= contact.getpixel(lit)


def test_with_every_job_off_it_is_a_plain_paste():
    expected = ramp()
    expected.paste(disc(), BOX, disc())
    assert not changed(compose(ramp(), disc(), BOX, **OFF), expected)


def test_each_strength_scales_its_own_job():
    dusk = render_scene(random.Random(3)).backdrop.point(lambda value: 0.4 * value)
    bus = cut_out("🚌", 200)
    plain = np.int16(compose(dusk, bus, BOX, **OFF))
    for job in ("harmonise", "shadow"):
        half, full = (
            np.abs(np.int16(compose(dusk, bus, BOX, light=0, **OFF | {job: strength})) - plain).sum()
            for strength in (0.5, 1)
        )
        assert 0.35 * full < half < 0.75 * full


@pytest.mark.parametrize("emoji", "🚌🏠")
@pytest.mark.parametrize("angle", [-15, 15])
def test_a_leaning_object_is_set_upright_and_an_upright_one_is_left_alone(emoji, angle):
    model, upright = Compositor(), cut_out(emoji, 200)
    leaning = upright.rotate(angle, Image.Resampling.BICUBIC, expand=True)
    assert model.turn(upright) == 0 and abs(model.turn(leaning) + angle) < 6
    plain = np.int16(compose(ramp(), upright, BOX, **OFF))
    none, full = (
        np.abs(np.int16(compose(ramp(), leaning, BOX, **OFF | {"geometry": one})) - plain).mean() for one in (0, 1)
    )
    assert full < 0.8 * none
    assert compose(ramp(), leaning, BOX) == compose(ramp(), leaning, BOX, geometry=0)


def test_seeds_repeat_and_differ():
    grainy = Image.fromarray(np.uint8(np.random.default_rng(0).normal(128, 5, (160, 200)))).convert("RGB")
    first, again, other = (compose(grainy, disc(), BOX, seed=seed) for seed in (1, 1, 2))
    assert not changed(first, again) and changed(first, other)


def test_junk_under_transparent_pixels_and_margins_make_no_difference():
    messy = disc((120, 120), junk=(255, 0, 255), margin=150)
    messy.putpixel((3, 3), (255, 255, 255, 2))
    assert gap(compose(ramp(), messy, BOX), compose(ramp(), disc((120, 120)), BOX)) <= 1
    assert changed(compose(ramp(), messy, BOX, **OFF), ramp()) == BOX


def test_the_old_background_in_a_soft_rim_leaves_no_halo():
    photo = Image.alpha_composite(Image.new("RGBA", (100, 100), "white"), disc(colour=(20, 20, 20), margin=10))
    mask = disc(margin=10).getchannel("A")
    night = Image.new("RGB", (200, 160), (20, 20, 20))
    plain, cleaned = (
        gap(compose(night, photo, BOX, mask=mask, **OFF | {"harmonise": one}), night) for one in (0, 0.01)
    )
    assert plain > 50 and cleaned < plain / 3


def test_a_narrow_object_is_not_stretched_and_the_rest_of_the_box_is_kept():
    assert changed(compose(ramp(), disc((20, 80)), (0, 50, 200, 130), shadow=0, geometry=0), ramp()) == (
        90,
        50,
        110,
        130,
    )


@pytest.mark.parametrize("box", [(-40, -30, 40, 50), (160, 120, 240, 200), (-300, -300, 500, 500)])
def test_a_box_over_the_edge_is_clipped_as_a_larger_picture_would_show_it(box):
    large = Image.new("RGB", (1000, 1000), "silver")
    expected = compose(large, disc(), [edge + 400 for edge in box], harmonise=0).crop((400, 400, 600, 560))
    assert gap(compose(large.crop((0, 0, 200, 160)), disc(), box, harmonise=0), expected) <= 1


def test_the_command_takes_a_box_that_starts_left_of_the_picture(cli, files):
    status, out, _ = cli("compose", "wall.png", "disc.png", "--box", "-20,50,60,130", "--seed", 3, "-o", "new/out.png")
    assert (status, out) == (0, "") and not changed(
        Image.open("new/out.png"), compose(ramp(), disc(), (-20, 50, 60, 130), seed=3)
    )


def as_voc(mask):
    labels = np.where(mask.filter(ImageFilter.MaxFilter(5)), 255, 0)
    labels = np.where(mask, 1 + (np.arange(mask.width) > 40), labels)
    voc = Image.fromarray(np.uint8(labels))
    voc.putpalette([0, 0, 0, 128, 0, 0, 0, 64, 0, *[0] * 756, 224, 224, 192])
    return voc


MASKS = {
    "0 and 1": lambda mask: mask.point(lambda value: value // 255),
    "one bit": lambda mask: mask.convert("1"),
    "16 bits, 0 and 1": lambda mask: Image.fromarray(np.uint16(mask) // 255),
    "RGB": lambda mask: mask.convert("RGB"),
    "red on black": lambda mask: Image.merge(
        "RGB", [mask.point(lambda value: value // 2), *[mask.point(lambda _: 0)] * 2]
    ),
    "palette": lambda mask: mask.convert("RGB").quantize(2),
    "black on transparent": lambda mask: Image.merge("LA", [mask.point(lambda _: 0), mask]),
    "matplotlib's colours": lambda mask: ImageOps.colorize(mask, (68, 1, 84), (253, 231, 36)).convert("RGBA"),
    "Pascal VOC, with two labels and a border": as_voc,
    "opaque RGBA": lambda mask: mask.convert("RGBA"),
}


@pytest.mark.parametrize("form", [*MASKS, "JPEG"])
def test_masks_in_any_form(files, form):
    mask = disc(margin=9).getchannel("A").point(lambda value: 255 * (value > 127))
    photo, name = Image.new("RGB", mask.size, "maroon"), "mask.jpg" if form == "JPEG" else "mask.png"
    MASKS.get(form, Image.Image.copy)(mask).save(name, quality=85)
    assert gap(compose(ramp(), photo, BOX, mask=name, **OFF), compose(ramp(), photo, BOX, mask=mask, **OFF)) <= 8 * (
        form == "JPEG"
    )


def test_a_soft_mask_blends_and_a_thin_one_shows():
    black, white, thin = Image.new("RGB", (100, 100)), Image.new("RGB", (200, 160), "white"), Image.new("L", (100, 100))
    soft = disc((60, 60), margin=20).getchannel("A").filter(ImageFilter.GaussianBlur(5))
    assert len(np.unique(compose(white, black, BOX, mask=soft, **OFF))) > 100
    thin.paste(255, (50, 10, 53, 90))
    assert np.max(compose(white, black, BOX, mask=thin).crop((98, 50, 101, 130))) < 100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["disc.png", "--box", "5,5,5,50"], "it is empty"),
        (["disc.png", "--box", "50,50,5,5"], "inverted"),
        (["disc.png", "--box", "200,5,250,50"], "wholly outside the 200×160 background"),
        (["disc.png", "--box", "5,5,50"], "four numbers"),
        (["disc.png", "--box", "5,5,50,nan"], "The box cannot be"),
        (["disc.png", "--shadow", "-1"], "The shadow cannot be"),
        (["disc.png", "--light", "west"], "The light cannot be"),
        (["photo.png", "--pick", "80,5"], "lies outside the 80×80 photo"),
        (["photo.png", "--pick", "5,5", "--mask", "disc.png"], "Give only one"),
        (["disc.png", "--behind", "5,160"], "lies outside the 200×160 photo"),
        (["disc.png", "--layers", "out.psd"], "must end in .ora"),
        (["clear.png"], "transparent all over"),
        (["photo.png", "--mask", "black.png"], "mask black.png is empty"),
        (["photo.png", "--mask", "wall.png"], "is 200×160 pixels, but its photo is 80×80"),
        (["absent.png"], "Cannot read absent.png"),
        (["disc.png", "-o", "wall.png"], "would overwrite the input"),
        (["disc.png", "-o", "link.png"], "would overwrite the input"),
        (["photo.png", "--mask", "disc.png", "-o", "./disc.png"], "would overwrite the input"),
        (["disc.png", "-o", "out.xyz"], "must end in"),
        (["disc.png", "-o", "wall.png/out.png"], "Cannot write"),
        (["disc.png", "--model", "."], "no model_index.json"),
    ],
)
def test_bad_input_names_the_cause_and_writes_nothing(cli, files, arguments, cause):
    Image.new("L", (80, 80)).save("black.png")
    Image.new("RGBA", (80, 80)).save("clear.png")
    os.link("disc.png", "link.png")
    before = {path: path.read_bytes() for path in files.iterdir()}
    status, _, err = cli("compose", "--box=60,50,140,130", "-o", "out.png", "wall.png", *arguments)
    assert status == 1 and cause in err and before == {path: path.read_bytes() for path in files.iterdir()}


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif"])
def test_alpha_and_profile_are_kept(files, suffix):
    background, profile = ramp(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    background.putalpha(Image.linear_gradient("L").resize(background.size))
    background.save("glass.png", icc_profile=profile)
    compose("glass.png", "disc.png", (85, 65, 115, 95), f"out{suffix}")
    result = Image.open(f"out{suffix}")
    left, top, right, bottom = changed(result, background)
    assert result.info["icc_profile"] == profile and left >= 70 and top >= 50 and right <= 130 and bottom <= 110
    assert result.getpixel((100, 80))[3] == 255 and result.getpixel((100, 96))[3] == background.getpixel((100, 96))[3]
    with pytest.raises(InputError, match="JPEG"):
        compose("glass.png", "disc.png", BOX, "out.jpg")


def test_the_object_is_converted_into_the_background_s_profile(files):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")  # red is blue there
    ramp().save("odd.jpg", icc_profile=swapped)
    assert np.allclose(compose("odd.jpg", "disc.png", BOX, "out.jpg", **OFF).getpixel((100, 90)), (160, 60, 40), atol=2)
    assert Image.open("out.jpg").info["icc_profile"] == swapped


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_and_masks_refer_to_the_upright_pictures(files, orientation):
    stored = {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        4: "FLIP_TOP_BOTTOM",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
        8: "ROTATE_270",
    }
    (exif := Image.Exif())[274], dog = orientation, cut_out("🐕", 90)
    for name, picture in [("wall.png", ramp()), ("dog.png", dog.convert("RGB"))]:
        (picture.transpose(Image.Transpose[stored[orientation]]) if orientation > 1 else picture).save(name, exif=exif)
    dog.getchannel("A").save("mask.png")
    compose("wall.png", "dog.png", BOX, "out.png", "mask.png")
    assert not changed(Image.open("out.png"), compose(ramp(), dog.convert("RGB"), BOX, mask=dog.getchannel("A")))
    assert 274 not in Image.open("out.png").getexif()


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "I;16"])
def test_backgrounds_of_any_mode_are_the_plain_rgb_picture(files, mode):
    (
        Image.fromarray(np.uint16(ramp().convert("L")) * 257) if mode == "I;16" else ramp().convert("L").convert(mode)
    ).save("é x.TIF")
    assert not changed(compose("é x.TIF", disc(), BOX), compose(ramp(), disc(), BOX))


def test_a_picture_that_was_opened_from_the_output_is_not_overwritten(files):
    with pytest.raises(InputError, match="overwrite"):
        compose(Image.open("wall.png"), disc(), BOX, "wall.png")
    assert compose(Image.open(io.BytesIO((files / "wall.png").read_bytes())), disc(), BOX, "out.png").size == (200, 160)


def test_the_shipped_model_is_small_and_has_its_card():
    shipped = list(shipped_networks().rglob("*.*"))
    assert sum(path.stat().st_size for path in shipped) < 20e6
    assert {path.suffix for path in shipped} == {".json", ".safetensors", ".md"}


@pytest.mark.parametrize("box", [(-300, -300, 500, 500), (-3, -3, 203, 203), (-75, -75, 5, 5)])
def test_an_object_that_fills_the_picture_or_misses_it_by_a_hair_keeps_sane_colours(box):
    plain, harmonised = (compose(ramp(), disc(), box, **OFF | {"harmonise": one}) for one in (0, 1))
    assert gap(plain, harmonised) < 35


def flattened(path):
    """What a program that reads OpenRaster shows, by the specification's formulas."""
    with zipfile.ZipFile(path) as archive:
        first = archive.infolist()[0]
        assert (first.filename, first.compress_type, archive.read(first)) == ("mimetype", 0, b"image/openraster")
        image = ElementTree.fromstring(archive.read("stack.xml"))
        assert [layer.get("name") for layer in image.iter("layer")] == ["object", "shadow", "background"]
        size = int(image.get("w")), int(image.get("h"))
        colour, alpha = 0, 0  # premultiplied
        for layer in reversed([*image.iter("layer")]):
            sheet = Image.new("RGBA", size)
            sheet.paste(
                Image.open(archive.open(layer.get("src"))).convert("RGBA"), [int(layer.get(axis)) for axis in "xy"]
            )
            own_colour, own_alpha = np.split(np.asarray(sheet) / 255, [3], axis=2)
            share = alpha if layer.get("composite-op") == "svg:src-atop" else 1
            colour = own_colour * own_alpha * share + colour * (1 - own_alpha)
            alpha = own_alpha * share + alpha * (1 - own_alpha)
        merged = Image.open(archive.open("mergedimage.png")).copy()
    return 255 * np.dstack([colour / alpha, alpha]), merged


@pytest.mark.parametrize("opacity", [None, 140])
def test_the_layers_flatten_to_the_result(cli, files, opacity):
    background = ramp()
    if opacity:
        background.putalpha(opacity)
    background.save("wall.png")
    status, _, _ = cli("compose", "wall.png", "disc.png", "--box=-20,50,60,130", "-o", "out.png", "--layers", "out.ora")
    flat, merged = flattened("out.ora")
    result = Image.open("out.png")
    assert status == 0 and np.abs(flat - result.convert("RGBA")).max() < 2 and not changed(merged, result)
    assert not changed(result, compose("wall.png", "disc.png", (-20, 50, 60, 130)))


def test_what_is_in_front_hides_the_object_and_its_shadow():
    front = Image.new("L", (200, 160))
    front.paste(255, (100, 0, 200, 160))
    model, edit = Compositor(), Edit(box=BOX)
    hidden, whole = (np.asarray(model.place(ramp(), disc(), edit, mask)) for mask in (front, None))
    assert (hidden[:, 100:] == np.asarray(ramp())[:, 100:]).all() and (hidden[:, :100] == whole[:, :100]).all()


def test_the_usual_command_imports_no_heavy_library_but_torch(files):
    program = "import sys, genecis_study.cli.main as cli; print(cli.main(sys.argv[1:]), *sys.modules)"
    arguments = ["compose", "wall.png", "disc.png", "--box=60,50,140,130", "-o", "out.png"]
    status, *modules = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True).split()
    assert status == "0" and not {"diffusers", "timm", "torchvision", "transformers", "scipy", "pandas"} & set(modules)


def test_the_miniature_generator_repaints_the_box_and_nothing_far_from_it():
    result = compose(ramp(), disc(), BOX, model="mini", steps=2, guidance=0)
    left, top, right, bottom = changed(result, ramp())
    assert result.size == (200, 160) and left >= 20 and top >= 10 and right <= 180 and bottom >= 130
    assert not changed(compose(ramp(), disc(), BOX, model="mini", **OFF), compose(ramp(), disc(), BOX, **OFF))
    with pytest.raises(InputError, match="all 1 or all 0"):
        compose(ramp(), disc(), BOX, model="mini", shadow=0.5)
