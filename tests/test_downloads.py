import hashlib
import io
import zipfile

import pytest

from genecis_study import InputError
from genecis_study.files.downloads import SOURCES, Source, fetch

BODY = bytes(range(256)) * 2000
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.mark.parametrize("faults", [[], ["503"], ["wrong"], ["cut", "no ranges"], ["cut", "503", "cut"]])
def test_a_download_survives_faults_and_is_not_repeated(server, tmp_path, faults):
    server.faults = list(faults)
    source = Source(f"{server.url}/a.json", "x/a.json", SHA256)
    assert fetch(source, tmp_path).read_bytes() == BODY == fetch(source, tmp_path).read_bytes()
    failures = [fault for fault in faults if fault != "no ranges"]  # which only sends the whole file again
    assert len(server.starts) == len(failures) + 1


def test_a_later_run_goes_on_where_the_download_stopped(server, tmp_path):
    server.faults = ["cut"]
    source = Source(f"{server.url}/a.json", "a.json", SHA256)
    with pytest.raises(InputError, match="Cannot download"):
        fetch(source, tmp_path, retries=0)
    assert not (tmp_path / "a.json").exists()
    assert fetch(source, tmp_path).read_bytes() == BODY and server.starts[1] > 100_000


def test_wrong_bytes_are_never_kept(server, tmp_path):
    with pytest.raises(InputError, match="SHA256"):
        fetch(Source(f"{server.url}/a.json", "a.json", "0" * 64), tmp_path)
    assert not (tmp_path / "a.json").exists()


def test_an_archive_is_checked_and_stays_in_its_folder(server, tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("val/1.jpg", "photo")
        members.writestr("../../outside.txt", "stray")
    source = Source(f"{server.url}/val.zip", "coco/val")
    server.body = archive.getvalue().replace(b"photo", b"phot0")
    with pytest.raises(InputError, match="damaged"):
        fetch(source, tmp_path)
    server.body = archive.getvalue()
    assert (fetch(source, tmp_path) / "1.jpg").read_text() == "photo" and not list(tmp_path.rglob("outside.txt"))


def test_the_template_hashes_are_those_of_the_official_files(real_data):
    for source in SOURCES["templates"]:
        assert hashlib.sha256((real_data / source.target).read_bytes()).hexdigest() == source.sha256
