"""Input below a stated limit works, and input past it is refused without the memory that it asks for."""

import io
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest
from PIL import Image

from genecis_study import InputError, compose, open_picture, parse
from genecis_study.files.downloads import Source, fetch
from genecis_study.files.pictures import Picture
from genecis_study.mining import captions, corpus
from genecis_study.mining.scenes import cut_out

CAPPED = """
import resource, sys, psutil, genecis_study
from pathlib import Path
from genecis_study import InputError, build, compose, open_picture, parse
from genecis_study.files.pictures import Picture
from genecis_study.composing.files import load_model
from PIL import Image

folder, small = Path(sys.argv[1]), Image.new("RGBA", (9, 9))
small.paste("red", (2, 2, 7, 7))
load_model(None)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, -1))
for call in [
    lambda: open_picture(Picture(str(folder / "300.png"))),
    lambda: open_picture(Picture(str(folder / "900.png"))),
    lambda: compose(folder / "300.png", small, (0, 0, 5, 5)),
    lambda: compose(small, folder / "300.png", (0, 0, 5, 5)),
    lambda: compose(small, small, (0, 0, 5, 5), mask=folder / "300.png"),
    lambda: list(parse(folder / "long.txt")),
    lambda: list(parse(folder / "endless.txt")),
    lambda: list(parse(folder / "huge.json")),
]:
    try:
        call()
    except InputError as error:
        print(error)
"""


def claiming(width, height):
    """A PNG whose header claims this size."""
    Image.new("RGB", (1, 1)).save(data := io.BytesIO(), "png")
    header = b"IHDR" + struct.pack(">II", width, height) + data.getvalue()[24:29]
    return data.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + data.getvalue()[33:]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limit")
def test_input_past_a_limit_is_refused_within_half_a_gigabyte(tmp_path):
    for megapixels in (300, 900):
        (tmp_path / f"{megapixels}.png").write_bytes(claiming(20_000, 50 * megapixels))
    (tmp_path / "long.txt").write_text("a dog\n" + "dog " * 2501)
    (tmp_path / "endless.txt").write_text("dog " * 2**23)
    with (tmp_path / "huge.json").open("wb") as sparse:
        sparse.truncate(2**32)
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True)
    causes = [*["250,000,000 pixels"] * 5, "10,000 characters", "16,777,216 characters", "2 GB"]
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr[-2000:]
    for cause, line in zip(causes, done.stdout.splitlines(), strict=True):
        assert cause in line


def test_an_archive_that_claims_too_much_is_not_unpacked(server, tmp_path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
        members.writestr("val/1.jpg", "photo")
        members.filelist[0].file_size = 10**12
    server.body = archive.getvalue()
    with pytest.raises(InputError, match="limit of 200 GB"):
        fetch(Source(f"{server.url}/val.zip", "val"), tmp_path)
    assert not list(tmp_path.rglob("*.jpg"))


def test_a_photo_of_100_megapixels_works(tmp_path):
    Image.new("RGB", (12_000, 8400), (90, 140, 200)).save(path := tmp_path / "large.jpg")
    assert open_picture(Picture(str(path)), at_least=512).size == (1500, 1050)
    result = compose(path, cut_out("🏠", 300), (5000, 4000, 6000, 5000))
    assert result.size == (12_000, 8400) and result.getpixel((5500, 4700)) != result.getpixel((0, 0))


@pytest.mark.parametrize("rows", [5, 6, 7])
def test_a_table_gives_the_same_in_chunks_and_a_late_fault_comes_first(tmp_path, monkeypatch, rows):
    (table := tmp_path / "a.csv").write_text(
        "image,caption\n" + "".join(f'{n}.jpg,"a dog,\non {n} rugs"\n' for n in range(rows))
    )
    whole = list(parse(table))
    monkeypatch.setattr(captions, "CHUNK", 3)
    assert list(parse(table)) == whole and len(whole) == rows and len(next(corpus.caption_chunks(table))) == 3
    table.write_text(table.read_text() + "a,b,c\n")
    with pytest.raises(InputError, match="3 cells"):
        next(parse(table))
