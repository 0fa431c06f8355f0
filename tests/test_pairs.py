"""Photos with masks, and the pairs made from them."""

import colorsys
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks
from torchvision.transforms.v2 import functional as vision

from genecis_study import InputError
from genecis_study.stitch.cutouts import extent, trim
from genecis_study.stitch.generator import as_tensor
from genecis_study.stitch.pairs import Distortion, Pair, recolour, warp, window
from genecis_study.stitch.small import SmallGenerator, colour_statistics, small_unet
from genecis_study.stitch.subjects import open_subject, read_subjects, usable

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


def scene(seed):
    photo, mask = noise(seed, 96), Image.new("L", (96, 96))
    mask.paste(255, (30, 20, 62, 70))
    photo.putalpha(mask)
    return photo


@given(SEEDS)
def test_a_paste_differs_from_its_truth_on_the_object_alone(seed):
    pasted, truth = map(
        np.asarray, Pair.draw(scene(seed), np.random.default_rng(seed)).scene(48, Image.Resampling.NEAREST)
    )
    assert (pasted[..., :3] == truth)[pasted[..., 3] == 0].all() and truth[pasted[..., 3] == 0].std() > 30


def test_the_statistics_are_numpy_s_quantiles():
    pixels = np.asarray(scene(0))
    found = colour_statistics(as_tensor([scene(0), scene(1)], "cpu"))[0].view(6, 3, 25)
    for channel, values in [(1, pixels[..., 1]), (5, np.ptp(pixels[..., :3], axis=-1))]:
        expected = np.quantile(values[pixels[..., 3] > 0], [0, 0.1, 0.5, 1], method="lower")
        assert np.allclose((found[channel, 0, [0, 4, 6, 12]] + 2) * 255 / 4, expected, atol=1e-3)


def test_the_small_generator_cannot_see_the_object_s_surroundings_at_its_outline():
    first, second = (as_tensor([scene(0)], "cpu") for _ in range(2))
    second[:, :3, 20:70, 28:30] = 1
    hints = [SmallGenerator(small_unet(8)).hint(one) for one in (first, second)]
    assert all(torch.equal(one, other) for one, other in zip(*hints, strict=True))


def test_folders_skip_and_list_what_cannot_be_used(scenes, tmp_path, capsys):
    folder = shutil.copytree(scenes / "rendered", tmp_path / "objects")
    (folder / "masks" / "test_0000_mask.png").unlink()
    (folder / "masks" / "test_0001_mask.png").rename(folder / "masks" / "test_0001.PNG")
    (folder / "images" / "test_0002.png").write_text("<html>")
    Image.new("L", (224, 224)).save(folder / "masks" / "test_0003_mask.png")
    Image.new("L", (20, 20), 255).save(folder / "masks" / "test_0004_mask.png")
    assert [one.name for one in usable(read_subjects(folder), 256)] == [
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
    opened = [open_subject(one, 256) for one in usable(read_subjects(tmp_path / "coco.json", tmp_path), 256)]
    assert [extent(one) for one in opened] == [(20, 50, 70, 90)] * 3
    assert all(np.array_equal(trim(one), noise(0, 200).crop((20, 50, 70, 90))) for one in opened)
