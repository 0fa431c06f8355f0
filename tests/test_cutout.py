"""Cutting out, going behind and replacing. The real SAM encodes one photo, which all its tests share."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from genecis_study import compose
from genecis_study.composing import selection
from genecis_study.composing.cutting import cutout
from genecis_study.composing.matting import matte
from genecis_study.composing.removal import paint_out
from genecis_study.composing.segmenter import GRID, Proposal
from genecis_study.core.errors import InputError
from genecis_study.mining import scenes

ON_BUS = (110, 300)
ON_APPLE = (440, 310)
ROUND_APPLE = (385, 250, 495, 365)


class Street(NamedTuple):
    photo: Image.Image
    empty: Image.Image
    bus: np.ndarray
    apple: np.ndarray


@pytest.fixture(scope="module")
def street():
    empty = Image.new("RGB", (512, 384), "skyblue")
    empty.paste("wheat", (0, 150, 512, 384))
    photo = empty.copy()
    masks = []
    for emoji, size, corner in [("🚌", 280, (40, 220)), ("🍎", 80, (400, 265))]:
        layer = Image.new("RGBA", photo.size)
        layer.paste(scenes.cut_out(emoji, size), corner)
        photo.paste(layer, mask=layer)
        masks.append(shown(layer))
    return Street(photo, empty, *masks)


def shown(picture):
    return np.asarray(picture.getchannel("A")) > 127


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def test_the_main_object_is_taken_by_default(street, tmp_path, cli):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    street.photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "street.png", exif=exif)
    status, _, errors = cli("cutout", tmp_path / "street.png", "-o", tmp_path / "bus.png")
    assert status == 0, errors
    result = Image.open(tmp_path / "bus.png")
    assert result.size == street.photo.size
    assert iou(shown(result), street.bus) > 0.95
    inner = ndimage.binary_erosion(street.bus, iterations=8)
    assert np.array_equal(np.asarray(result)[inner, :3], np.asarray(street.photo)[inner])
    assert not np.asarray(result)[street.apple].any(), "the rest of the photo is not hidden in the file"


@pytest.mark.parametrize(
    "hint", [{"pick": ON_APPLE}, {"box": ROUND_APPLE}, {"box": "385,250,600,365", "pick": ["440,310"]}]
)
def test_a_hint_takes_another_object(street, hint):
    assert iou(shown(cutout(street.photo, **hint)), street.apple) > 0.9


def test_picks_add_up(street):
    both = shown(cutout(street.photo, pick=[ON_BUS, ON_APPLE]))
    assert both[street.apple].mean() > 0.9
    assert iou(both, street.bus | street.apple) > 0.93


def test_an_object_goes_behind_what_is_pointed_at(street):
    square = Image.new("RGB", (50, 50), "blue")
    options = {"mask": Image.new("L", (50, 50), 255), "harmonise": 0, "shadow": 0}
    result = np.asarray(compose(street.photo, square, (390, 255, 490, 355), behind=ON_APPLE, **options))
    inner = ndimage.binary_erosion(street.apple, iterations=4)
    assert np.array_equal(result[inner], np.asarray(street.photo)[inner])
    beside = ~ndimage.binary_dilation(street.apple, iterations=4)[255:355, 390:490]
    assert (result[255:355, 390:490][beside] == (0, 0, 255)).all()


def test_replacing_brings_back_what_was_behind(street):
    speck = Image.new("RGBA", (300, 3))
    speck.paste("blue", (0, 0, 300, 1))
    result = np.asarray(compose(street.photo, speck, ROUND_APPLE, replace=True, harmonise=0, shadow=0), float)
    before = np.abs(np.asarray(street.photo, float) - street.empty)[street.apple].mean()
    assert np.abs(result - street.empty)[street.apple].mean() < before / 5
    assert np.array_equal(result[:, :328], np.asarray(street.photo)[:, :328]), "outside the edit region"


def test_painting_out_keeps_alpha_metadata_and_all_that_is_far_from_the_thing():
    pixels = np.random.default_rng(0).integers(100, 110, (1000, 1400, 4), np.uint8)
    background = Image.fromarray(pixels)
    background.info["dpi"] = (300, 300)
    thing = Image.new("L", background.size)
    thing.paste(255, (650, 450, 750, 550))
    background.paste((255, 0, 0, 105), mask=thing)
    result = paint_out(background, thing, (450, 250, 950, 750))
    assert result.info == {"dpi": (300, 300)}
    assert result.getchannel("A") == background.getchannel("A")
    assert np.asarray(result)[..., 0].max() < 115
    changed = (np.asarray(result) != np.asarray(background)).any(axis=2)
    changed[425:575, 625:775] = False
    assert not changed.any()
    with pytest.raises(InputError, match="nothing is left"):
        paint_out(background, Image.new("L", background.size, 255), (0, 0, 1400, 1000))


class RedFinder:
    """Stands in for SAM: whatever the prompt, it outlines what is red, as coarsely as SAM would."""

    def __init__(self, photo):
        self.redness = np.asarray(photo.resize((GRID, GRID), Image.Resampling.BOX), np.float32)[..., 0] - 128

    def propose(self, points=(), box=None):
        return [Proposal(self.redness / 10, 1.0)]


@pytest.mark.parametrize("hint", [{"pick": (2900, 700)}, {"box": (2780, 580, 3020, 820), "pick": (2900, 700)}])
def test_a_small_object_in_a_large_photo_gets_a_close_up(monkeypatch, hint):
    monkeypatch.setattr(selection, "Segmenter", RedFinder)
    monkeypatch.setattr(selection, "saliency", lambda photo, side: np.ones((side, side), np.float32))
    truth = Image.new("L", (4000, 3000))
    ImageDraw.Draw(truth).regular_polygon((2900, 700, 100), 3, fill=255)  # the first look blunts its corners
    photo = Image.composite(Image.new("RGB", truth.size, "red"), Image.new("RGB", truth.size, "green"), truth)
    left, _, right, _ = selection.find_outline(photo, [hint["pick"]], hint.get("box")).window
    assert right - left < 400
    assert iou(shown(cutout(photo, **hint)), np.asarray(truth) > 0) > 0.98


def test_a_photos_own_transparency_and_profile_are_kept(monkeypatch):
    monkeypatch.setattr(selection, "Segmenter", RedFinder)
    photo = Image.new("RGBA", (200, 200), "green")
    photo.paste("red", (50, 50, 150, 150))
    photo.paste((200, 0, 0, 100), (90, 90, 110, 110))
    photo.info["icc_profile"] = b"a profile"
    result = cutout(photo, pick=(60, 60))
    assert result.getpixel((100, 100)) == (200, 0, 0, 100)
    assert result.getpixel((10, 10)) == (0, 0, 0, 0)
    assert result.info["icc_profile"] == b"a profile"


@pytest.mark.parametrize(("front", "back"), [("white", "black"), ("navy", "white"), ("orange", "lime")])
@pytest.mark.parametrize("error", [-5, 5])
def test_the_edge_is_the_photos_own_and_has_no_rim(front, back, error):
    truth = Image.new("L", (4096, 4096))
    ImageDraw.Draw(truth).circle((2048, 2048), 1400, fill=255)
    truth = truth.reduce(2)
    colour = Image.new("RGB", truth.size, front)
    photo = Image.composite(colour, Image.new("RGB", truth.size, back), truth)
    logits = (700 + error) / 8 - np.hypot(*(np.indices((GRID, GRID)) - 127.5))  # wrong by `error` pixels
    result = matte(photo, logits)
    grey = Image.new("RGB", truth.size, "grey")
    on_grey = Image.composite(result.convert("RGB"), grey, result)
    assert np.abs(np.asarray(on_grey, int) - Image.composite(colour, grey, truth)).max() < 20


@pytest.mark.parametrize("size", [(1, 1), (33, 47), (2, 3000)])
@pytest.mark.parametrize("logit", [-5, 5])
def test_matting_a_mask_with_no_outline(size, logit):
    result = matte(Image.new("RGB", size, "red"), np.full((GRID, GRID), logit))
    assert result.getchannel("A").getextrema() == ((255, 255) if logit > 0 else (0, 0))


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        ({"pick": "80,5"}, "The pick 80,5 lies outside the 80×60 photo"),
        ({"pick": [(5, 5), (-0.5, 5)]}, "The pick -1,5 lies outside"),
        ({"pick": "5"}, "two numbers"),
        ({"pick": 5}, "two numbers"),
        ({"pick": "nan,inf"}, "two numbers"),
        ({"pick": (1, 2, 3)}, "two numbers"),
        ({"box": "90,0,99,9"}, "wholly outside the 80×60 photo"),
        ({"box": "9,9,0,0"}, "inverted"),
        ({"box": "0,0,9,9", "pick": "20,20"}, "outside the box"),
        ({"out": "photo.png"}, "would overwrite"),
        ({"out": "cut.jpg"}, "cannot hold"),
    ],
)
def test_a_mistake_is_named_before_any_model_runs(tmp_path, monkeypatch, hint, message):
    monkeypatch.setattr(selection, "Segmenter", None)
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (80, 60)).save("photo.png")
    with pytest.raises(InputError, match=message):
        cutout("photo.png", **hint)
    assert [path.name for path in tmp_path.iterdir()] == ["photo.png"]


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def test_a_failed_download_is_a_message(tmp_path):
    Image.new("RGB", (80, 60)).save(tmp_path / "photo.png")
    program = "import sys; from genecis_study.cli.main import main; sys.exit(main(sys.argv[1:]))"
    with HTTPServer(("127.0.0.1", 0), Refusing) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "GENECIS_CACHE": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", program, "cutout", tmp_path / "photo.png", "-o", tmp_path / "cut.png"]
        finished = subprocess.run(command, env=environment, capture_output=True, text=True)
        hub.shutdown()
    assert finished.returncode != 0
    assert "Cannot download the model facebook/sam2.1-hiera-tiny" in finished.stderr
    assert "Traceback" not in finished.stderr
    assert not (tmp_path / "cut.png").exists()
