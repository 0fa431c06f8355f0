"""Photos with masks, the rendered world, and the pairs made from them."""

import colorsys
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageChops
from pycocotools import mask as coco_masks
from torchvision.transforms.v2 import functional as vision

from genecis_study import InputError
from genecis_study.files.pictures import Picture
from genecis_study.stitch import world
from genecis_study.stitch.cutouts import extent, trim
from genecis_study.stitch.pairs import Distortion, recolour, warp, window
from genecis_study.stitch.sources import PhotoSource, WorldSource, thing_of, unspoilt
from genecis_study.stitch.subjects import Subject, open_subject, read_subjects, usable
from genecis_study.stitch.views import view_of

SEEDS = st.integers(0, 10_000)


def noise(seed, size=40):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8)).convert("RGBA")


@given(SEEDS)
def test_the_colour_shift_is_torchvision_s(seed):
    shift, image = Distortion.draw(np.random.default_rng(seed)), noise(seed)
    expected = vision.adjust_brightness(
        vision.to_dtype(vision.to_image(image.convert("RGB")), scale=True), shift.brightness
    )
    expected = vision.adjust_saturation(vision.adjust_contrast(expected, shift.contrast), shift.saturation)
    expected = 255 * vision.adjust_hue(expected, shift.hue).permute(1, 2, 0).numpy()
    assert np.abs(np.asarray(recolour(image, shift))[..., :3] - expected).mean() < 2.5


def test_hue_wraps_round_the_circle():
    red, green, blue, _ = recolour(Image.new("RGBA", (1, 1), "red"), Distortion(hue=-0.05)).getpixel((0, 0))
    assert colorsys.rgb_to_hsv(red, green, blue)[0] == pytest.approx(0.95, abs=0.005)


@given(SEEDS)
def test_the_warp_takes_the_corners_where_it_says(seed):
    distortion = Distortion.draw(np.random.default_rng(seed), turn=45)
    rows, columns = np.nonzero(np.asarray(warp(Image.new("RGBA", (200, 120), "red"), distortion))[..., 3])
    corners = distortion.corners((200, 120))
    x, y = (corners - corners.min(0)).T
    assert all(np.hypot(columns + 0.5 - u, rows + 0.5 - v).min() < 2 for u, v in zip(x, y, strict=True))
    assert len(rows) == pytest.approx(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2, rel=0.02)  # the shoelace formula


@given(st.data(), st.integers(1, 300), st.integers(1, 300), st.floats(1, 3))
def test_the_window_holds_the_box_and_lies_in_the_picture(data, width, height, zoom):
    (x0, x1), (y0, y1) = (
        sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in (width, height)
    )
    left, top, right, bottom = window((x0, y0, x1, y1), (width, height), zoom)
    assert 0 <= left <= x0 < x1 <= right <= width and 0 <= top <= y0 < y1 <= bottom <= height


def test_a_quarter_turn_is_pillow_s_and_no_distortion_changes_nothing():
    flag = Image.new("RGBA", (40, 20), "red")
    flag.paste("blue", (0, 0, 10, 10))
    assert np.abs(np.int16(warp(flag, Distortion(angle=90)))[:40, :20] - flag.rotate(90, expand=True)).max() <= 1
    assert recolour(flag, Distortion()).tobytes() == flag.tobytes()


@pytest.mark.parametrize("seed", range(4))
def test_a_photo_s_pair_has_its_object_in_its_box_and_its_guide(tmp_path, seed):
    photo, mask = Image.new("RGB", (300, 200), "blue"), Image.new("L", (300, 200))
    photo.paste("red", (30, 20, 90, 110))
    mask.paste(255, (30, 20, 90, 110))
    photo.save(tmp_path / "photo.png")
    mask.save(tmp_path / "mask.png")
    subject = Subject("photo", Picture(str(tmp_path / "photo.png")), str(tmp_path / "mask.png"))
    pair = PhotoSource(None, [subject], 64, 32, unspoilt).draw(np.random.default_rng(seed))
    assert np.allclose(Image.fromarray(pair.picture[..., 0] > 127).getbbox(), pair.box, atol=1)
    assert pair.guide[16, 16].tolist() == [255, 0, 0] and pair.guide[..., 2].max() < 128


def test_no_training_pair_shows_a_held_out_thing():
    source = WorldSource(None, "training", 4032, rough_captions=True)
    trained = {thing_of("training", number) for number in range(source.guides)}
    validation, test, unseen = (set(world.things(part)) for part in ("validation", "test", "unseen"))
    assert len(trained | validation | test | unseen) == sum(map(len, (trained, validation, test, unseen))) == 48 * 8
    assert {thing.kind for thing in test} == {thing.kind for thing in trained}
    assert {thing.colour for thing in test} == {thing.colour for thing in trained}
    assert not {thing.kind for thing in unseen} & {thing.kind for thing in trained}
    captions = {source.draw(np.random.default_rng(seed)).caption for seed in range(300)}
    assert not captions & {thing.caption for thing in validation | test | unseen}


@given(SEEDS)
def test_a_thing_and_its_shadow_stay_within_the_mask_and_the_sun_stays_outside(seed):
    rng = np.random.default_rng(seed)
    scene = world.random_scene(rng)
    thing = world.things()[rng.integers(len(world.things()))]
    left, top, right, bottom = view_of(scene.box, (64, 64), 64).region(world.SHADOW_REACH)
    changed = ImageChops.difference(world.render(scene, thing), world.render(scene)).getbbox()
    assert left <= changed[0] and top <= changed[1] and changed[2] <= right and changed[3] <= bottom
    sun = np.asarray(world.render(scene))[:top].reshape(-1, 3).max(0)
    assert np.allclose(sun, 255 * np.array(scene.light), atol=1)


@pytest.mark.parametrize("sun", [-1, 1])
def test_shadows_point_away_from_the_sun(sun):
    scene = world.Scene(world.GROUNDS[2], 20, (1, 1, 1), sun, (16, 20, 48, 52))
    thing = world.Thing("bell", "red")
    shadow = np.int16(world.render(scene, thing, shadow=False)) - world.render(scene, thing)
    middle = np.average(np.arange(64) + 0.5, weights=shadow.sum((0, 2)))
    sun_column = np.asarray(world.render(scene))[4, :, 0].argmax()
    assert (middle - 32) * np.sign(sun_column - 32) < -2


def test_folders_skip_and_list_what_cannot_be_used(scenes, tmp_path, capsys):
    folder = shutil.copytree(scenes / "rendered", tmp_path / "objects")
    (folder / "masks" / "test_0000_mask.png").unlink()
    (folder / "masks" / "test_0001_mask.png").rename(folder / "masks" / "test_0001.PNG")
    (folder / "images" / "test_0002.png").write_text("<html>")
    Image.new("L", (224, 224)).save(folder / "masks" / "test_0003_mask.png")
    Image.new("L", (20, 20), 255).save(folder / "masks" / "test_0004_mask.png")
    assert [subject.name for subject in usable(read_subjects(folder), 256)] == [
        f"test_{number:04d}.png" for number in [1, *range(5, 30)]
    ]
    err = capsys.readouterr().err
    assert all(cause in err for cause in ["no mask: test_0000", "test_0002.png", "is empty", "20×20"])
    with pytest.raises(InputError, match="no mask"):
        read_subjects(folder, complete=True)


def test_coco_polygons_and_run_lengths_give_the_same_object(tmp_path):
    noise(0, 200).convert("RGB").save(tmp_path / "a.png")
    mask = np.zeros((200, 200), np.uint8, order="F")
    mask[50:90, 20:70] = 1
    packed = {"size": [200, 200], "counts": coco_masks.encode(mask)["counts"].decode()}
    runs = {"size": [200, 200], "counts": [20 * 200 + 50, *[40, 160] * 49, 40, 110 + 130 * 200]}
    shapes = [[[20, 50, 70, 50, 70, 90, 20, 90]], packed, runs, {"size": [5, 5], "counts": [25]}, []]
    annotations = [{"image_id": 1, "bbox": [20, 50, 50, 40], "segmentation": shape} for shape in shapes]
    annotations += [annotations[0] | {"iscrowd": 1}, annotations[0] | {"bbox": [0, 0, 9, 50]}]
    (tmp_path / "coco.json").write_text(
        json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations})
    )
    opened = [open_subject(subject, 256) for subject in usable(read_subjects(tmp_path / "coco.json", tmp_path), 256)]
    assert [extent(photo) for photo in opened] == [(20, 50, 70, 90)] * 3
    assert all(np.array_equal(trim(photo), noise(0, 200).crop((20, 50, 70, 90))) for photo in opened)
