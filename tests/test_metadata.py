"""A background's resolution, credits and inks survive composing."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.ExifTags import IFD, Base
from PIL.PngImagePlugin import PngInfo

from genecis_study import compose

BOX = (40, 40, 60, 60)
XMP = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:creator><rdf:Seq><rdf:li>Zoë</rdf:li></rdf:Seq></dc:creator>
<dc:rights><rdf:Alt><rdf:li>© 李</rdf:li></rdf:Alt></dc:rights></rdf:Description></rdf:RDF></x:xmpmeta>"""


def place(background, out, **options):
    square = Image.new("RGBA", (22, 22))
    square.paste((200, 60, 40), (1, 1, 21, 21))
    compose(background, square, BOX, out, harmonise=0, **options)
    return Image.open(out)


def credits(image):
    return [image.getexif()[tag].encode("latin-1").decode() for tag in (Base.Artist, Base.Copyright)]


@pytest.fixture
def photo(tmp_path):
    exif = Image.Exif()
    exif.update({Base.Artist: "Zoë".encode(), Base.Copyright: "© 李".encode(), Base.Model: "a camera"})
    exif[IFD.GPSInfo] = {1: "N", 2: (51.0, 30.0, 0.0)}
    Image.new("RGB", (100, 100), "tan").save(
        tmp_path / "in.jpg", exif=exif.tobytes() + b"old thumbnail", dpi=(300, 300)
    )
    return tmp_path / "in.jpg"


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_resolution_and_credits_are_kept_and_the_position_only_on_request(photo, suffix):
    out = photo.with_name(f"out{suffix}")
    result = place(photo, out)
    assert credits(result) == ["Zoë", "© 李"] and result.getexif()[Base.XResolution] == 300
    assert suffix == ".webp" or np.allclose(np.float64(result.info["dpi"]), 300, atol=0.01)
    assert not result.getexif().get_ifd(IFD.GPSInfo) and b"old thumbnail" not in out.read_bytes()
    assert credits(place(out, photo.with_name("again.png"))) == ["Zoë", "© 李"]
    assert place(photo, out, keep_gps=True).getexif().get_ifd(IFD.GPSInfo)[2] == (51, 30, 0)


def test_credits_are_found_in_xmp_and_in_the_text_of_a_png(tmp_path):
    text = PngInfo()
    text.add_text("Author", "Zoë")
    text.add_text("Copyright", "© 李")
    Image.new("RGB", (100, 100)).save(tmp_path / "a.png", pnginfo=text)
    Image.new("RGB", (100, 100)).save(tmp_path / "a.jpg", xmp=XMP.encode())
    for name in ("a.png", "a.jpg"):
        result = place(tmp_path / name, tmp_path / "out.png")
        assert credits(result) == [result.info["Author"], result.info["Copyright"]] == ["Zoë", "© 李"]


def test_damaged_metadata_is_left_out(tmp_path):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.jpg", xmp=b"<cut", dpi=(0, 0))
    assert set(place(tmp_path / "a.jpg", tmp_path / "out.jpg").getexif()) <= {
        Base.XResolution,
        Base.YResolution,
        Base.ResolutionUnit,
    }


def press_profile():
    """A CMYK profile whose every ink is dull: Lab falls linearly with the inks. It has both directions."""

    def lut(inputs, outputs, function):
        corners = np.stack(np.meshgrid(*[[0.0, 1.0]] * inputs, indexing="ij"), -1).reshape(-1, inputs)
        matrix = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
        table = np.uint8(255 * function(corners).clip(0, 1)).tobytes()
        ramp = bytes(range(256))
        return b"mft1" + bytes([0, 0, 0, 0, inputs, outputs, 2, 0]) + matrix + ramp * inputs + table + ramp * outputs

    to_lab = np.array([[-0.2, -0.2, -0.1], [-0.2, 0.2, 0], [-0.05, 0, 0.2], [-0.5, 0, 0]])
    tags = {
        b"A2B0": lut(4, 3, lambda inks: inks @ to_lab + [1, 0.5, 0.5]),
        b"B2A0": lut(3, 4, lambda lab: (lab - [1, 0.5, 0.5]) @ np.linalg.pinv(to_lab)),
    }
    index, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        index += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(data))
        body += data
    header = struct.pack(">I4xI", 128 + len(index + body), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + index + body


def test_a_cmyk_background_looks_the_same_as_rgb_and_keeps_its_inks_as_tiff(tmp_path):
    (tmp_path / "press.icc").write_bytes(press_profile())
    inks = Image.new("CMYK", (100, 100), (228, 41, 255, 10))
    inks.save(tmp_path / "in.tif", icc_profile=press_profile())
    seen = ImageCms.profileToProfile(
        inks, str(tmp_path / "press.icc"), ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    assert np.abs(np.int16(seen) - inks.convert("RGB")).max() > 30
    assert place(tmp_path / "in.tif", tmp_path / "out.png").getpixel((5, 5)) == seen.getpixel((5, 5))

    printed = place(tmp_path / "in.tif", tmp_path / "out.tif")
    assert (printed.mode, printed.info["icc_profile"]) == ("CMYK", press_profile())
    assert printed.crop((0, 0, 100, 30)).getcolors() == [(3000, (228, 41, 255, 10))]
    cyan, magenta, _, _ = printed.getpixel((50, 50))
    assert magenta > cyan + 30


def test_a_real_press_profile_gives_the_green_that_a_viewer_shows(real_data, tmp_path):
    result = place(real_data.parent / "inputs" / "cmyk_green.jpg", tmp_path / "out.png")
    assert np.allclose(result.getpixel((2, 2)), (5, 149, 76), atol=1)
