import numpy as np
import pytest
from PIL import ExifTags, Image

from genecis_study import InputError
from genecis_study.files import pictures
from genecis_study.files.photos import Photos
from genecis_study.files.pictures import Picture, crop_instance, find_files, open_picture

GREYS = np.uint8([[0, 60, 120], [180, 240, 30]])
UPRIGHT = Image.fromarray(GREYS).resize((48, 32), Image.Resampling.NEAREST).convert("RGB")
STORED_AS = {  # by the EXIF orientation
    1: None,
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def error(path):
    """The mean difference between the photo at `path`, as we open it, and UPRIGHT."""
    return np.abs(np.asarray(open_picture(Picture(str(path))), float) - np.asarray(UPRIGHT)).mean()


@pytest.mark.parametrize(("orientation", "stored"), STORED_AS.items())
def test_photos_open_upright(tmp_path, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = UPRIGHT if stored is None else UPRIGHT.transpose(stored)
    image.save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert error(tmp_path / "a.jpg") < 1


def test_a_photo_with_a_malformed_exif_tag_opens_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Make] = "72"
    make, resolution = (tag.to_bytes(2) + b"\0\2" for tag in (ExifTags.Base.Make, ExifTags.Base.XResolution))
    resolution_as_text = exif.tobytes().replace(make, resolution)
    assert resolution in resolution_as_text
    UPRIGHT.transpose(STORED_AS[6]).save(tmp_path / "a.jpg", exif=resolution_as_text, quality=95)
    assert error(tmp_path / "a.jpg") < 1


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", UPRIGHT.convert("L")),
        ("palette.png", UPRIGHT.quantize()),
        ("cmyk é.JPG", UPRIGHT.convert("CMYK")),
        ("rgba.png", UPRIGHT.convert("RGBA")),
        ("deep.png", Image.fromarray(np.asarray(UPRIGHT.convert("L")).astype(np.uint16) * 257)),
        ("a.webp", UPRIGHT),
        ("a.heic", UPRIGHT),
    ],
)
def test_every_format_opens_as_the_plain_picture(tmp_path, name, image):
    image.save(tmp_path / name, quality=95)
    assert list(find_files(tmp_path)) == [name] and error(tmp_path / name) < 2


def test_colour_under_transparent_pixels_does_not_show(tmp_path):
    Image.new("RGBA", (4, 4), (255, 0, 255, 0)).save(tmp_path / "a.png")
    assert open_picture(Picture(str(tmp_path / "a.png"))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-60], lambda data: b"<html>404</html>"])
def test_a_damaged_photo_is_named(tmp_path, damage):
    path = tmp_path / "bad.jpg"
    UPRIGHT.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"bad\.jpg"):
        open_picture(Picture(str(path)))


def test_too_many_pixels_are_refused(tmp_path, monkeypatch):
    UPRIGHT.save(tmp_path / "a.png")
    monkeypatch.setattr(pictures, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="more than 1,000 pixels"):
        open_picture(Picture(str(tmp_path / "a.png")))


def test_debris_and_loops_are_ignored(tmp_path):
    for name in ["a/x.jpg", "__MACOSX/x.jpg", "._x.jpg", ".ipynb_checkpoints/x.jpg", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert list(find_files(tmp_path)) == ["a/x.jpg"]


def test_a_name_that_fits_two_different_photos_is_an_error(tmp_path):
    for name, data in [("a/1.jpg", "x"), ("b/1.jpg", "y"), ("a/2.jpg", "z"), ("b/2.jpg", "z")]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(data)
    photos = Photos([tmp_path])
    assert photos.find("b/1.jpg").endswith("b/1.jpg") and photos.find("2")
    with pytest.raises(InputError, match="fits both"):
        photos.find("1")


def test_the_crop_is_off_centre_and_stops_at_the_edges():
    columns = Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (200, 1))).convert("RGB")
    inside = np.asarray(crop_instance(columns, (100, 100, 20, 20)))[..., 0]
    assert inside[0].tolist() == list(range(86, 120))  # from 100 - 14, 34 wide
    corner = np.asarray(crop_instance(columns, (5, 5, 20, 20)))[..., 0]
    assert corner[0].tolist() == list(range(34))
