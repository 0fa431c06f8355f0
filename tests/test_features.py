"""The feature store: each input is encoded once, and stored features are used exactly as long as they are right."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from genecis_study import InputError
from genecis_study.backbones import features as features_module
from genecis_study.backbones import patches, regions
from genecis_study.backbones.features import Features
from genecis_study.backbones.golden import GOLDEN, is_as_released, run_on_miniature, save_miniature, signature
from genecis_study.backbones.probes import TEXT_PROBE, view_probe
from genecis_study.backbones.regions import REGIONS, read_regions
from genecis_study.backbones.views import CENTRE
from genecis_study.core.keys import key_of
from genecis_study.core.store import Store
from genecis_study.core.workspace import cache_dir
from genecis_study.files import pictures as pictures_module
from genecis_study.files.pictures import Picture, crop_instance

pytestmark = pytest.mark.usefixtures("empty_cache")

# Version 0.1 wrote this store in fp32, with the miniature CLIP. It has the regions of the first two pictures, the
# centres of all three, and the texts.
STORED = Path(__file__).parent / "stored" / "v1" / "features"
STORED_PICTURES = [
    Picture(str(STORED / "0.png")),
    Picture(str(STORED / "1.png")),
    Picture(str(STORED / "0.png"), (30, 20, 30, 20)),
]
STORED_TEXTS = ["tree", "a red bus"]


def pictures_of(folder):
    return [Picture(str(path)) for path in sorted(folder.iterdir())]


@pytest.fixture
def encoded(monkeypatch):
    """The pictures and texts that were encoded, apart from probes."""
    seen = []
    encode_pictures = features_module.encode_pictures
    encode_texts = features_module.encode_texts

    def count_pictures(encoder, view, pictures):
        seen.extend(pictures)
        return encode_pictures(encoder, view, pictures)

    def count_texts(encoder, texts):
        seen.extend(texts)
        return encode_texts(encoder, texts)

    monkeypatch.setattr(features_module, "encode_pictures", count_pictures)
    monkeypatch.setattr(features_module, "encode_texts", count_texts)
    return seen


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    return save_miniature(tmp_path_factory.mktemp("miniature"))


@pytest.fixture
def old_store(empty_cache, monkeypatch):
    monkeypatch.setenv("GENECIS_PRECISION", "fp32")
    shutil.copy(STORED / "features-v1.sqlite", cache_dir())


def all_regions(features, pictures):
    return read_regions(features, features.keys(pictures, REGIONS)).tobytes()


def test_content_is_encoded_once_and_an_edit_is_noticed(tiny, album, encoded):
    features = Features(tiny)
    shutil.copy(album / "0.png", album / "copy.png")
    features.encode(pictures_of(album))
    (album / "1.png").rename(album / "renamed.png")
    Features(tiny).encode(pictures_of(album))
    assert len(encoded) == 6

    before = (album / "2.png").stat()
    Image.new("RGB", (9, 9)).save(album / "2.png")
    os.utime(album / "2.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    crop = Picture(str(album / "0.png"), (50, 50, 20, 20))
    features.encode([*pictures_of(album), crop])
    assert encoded[6:] == [Picture(str(album / "2.png")), crop]


def test_other_weights_under_the_same_name_get_other_features(tiny, tmp_path):
    folder = shutil.copytree(tiny.removeprefix("local-dir:"), tmp_path / "model")
    first = Features(f"local-dir:{folder}").texts(["tree"])
    weights = {name: value.clone() for name, value in load_file(folder / "open_clip_model.safetensors").items()}
    save_file(weights | {"text_projection": -weights["text_projection"]}, folder / "open_clip_model.safetensors")
    assert np.allclose(Features(f"local-dir:{folder}").texts(["tree"]), -first)


def test_a_kill_keeps_the_finished_batches(tiny, album, encoded):
    script = """if True:
        import os, sys
        from genecis_study.backbones import features
        from genecis_study.files.pictures import Picture

        def killed_at_the_sixth(*arguments, encode=features.encode_pictures):
            for number, row in enumerate(encode(*arguments), 1):
                yield os.kill(os.getpid(), 9) if number == 6 else row

        features.encode_pictures = killed_at_the_sixth
        features.Features(sys.argv[1]).encode([Picture(path) for path in sys.argv[2:]])
    """
    done = subprocess.run([sys.executable, "-c", script, tiny, *sorted(album.iterdir())])
    assert done.returncode == -signal.SIGKILL
    Features(tiny).encode(pictures_of(album))
    assert encoded == pictures_of(album)[4:], "the first batch of four was kept"


def test_a_large_matrix_is_mapped_and_whole():
    store = Store()
    row = np.arange(2**18, dtype=np.float32)
    store.put("space", [("a", row.tobytes()), ("b", (-row).tobytes())])
    matrix = store.matrix("space", ["a", "b"] * 40)
    assert not matrix.flags.owndata
    assert (matrix[78] == row).all() and (matrix[79] == -row).all()


def test_a_text_beyond_the_context_is_refused(tiny):
    features = Features(tiny)
    assert features.texts(["dog " * 75]).shape == (1, 16)
    with pytest.raises(InputError, match="longer than the 77 tokens"):
        features.texts(["dog " * 76])


def test_a_step_s_key_follows_the_model_and_its_code_but_not_its_place(tiny, miniature, tmp_path, monkeypatch):
    monkeypatch.setenv("GENECIS_PRECISION", "fp32")
    key = key_of(Features(tiny))
    moved = shutil.copytree(tiny.removeprefix("local-dir:"), tmp_path / "moved")
    used = Features(f"local-dir:{moved}", cluster="elsewhere")
    used.texts(["tree"])
    assert key_of(used) == key
    assert key_of(Features(miniature)) != key
    for module, name, value in [(patches, "ATTENTION_WIDTH", 4), (pictures_module, "CONTEXT", 0.5)]:
        with monkeypatch.context() as edit:
            edit.setattr(module, name, value)
            assert key_of(Features(tiny)) != key, name
    monkeypatch.setenv("GENECIS_PRECISION", "bf16")
    assert key_of(Features(tiny)) != key


@pytest.mark.parametrize(
    "probe", [view_probe(CENTRE), view_probe(REGIONS), TEXT_PROBE], ids=lambda probe: probe.version
)
def test_a_view_s_output_is_golden(probe):
    assert is_as_released(probe), (
        f"The output of {probe.version} is not {GOLDEN.get(probe.version)}. If you changed it on purpose, raise its "
        f"version, and add {signature(run_on_miniature(probe))} to GOLDEN in nbs/lib/backbones/golden.ipynb."
    )


EDITS = [
    pytest.param(pictures_module, "CONTEXT", 0.6, id="the crop's margin"),
    pytest.param(pictures_module, "crop_instance", lambda image, box: image.crop((0, 0, 50, 50)), id="the crop"),
    pytest.param(patches, "ATTENTION_WIDTH", 4, id="the attention width"),
    pytest.param(regions, "N_REGIONS", 40, id="the number of regions"),
    pytest.param(regions, "_cluster", lambda patches: torch.arange(len(patches)) % 44, id="the clustering"),
]


@pytest.mark.parametrize(("module", "name", "value"), EDITS)
def test_an_edit_gives_new_features_and_undoing_it_the_old(miniature, encoded, monkeypatch, module, name, value):
    stock = all_regions(Features(miniature), STORED_PICTURES)
    with monkeypatch.context() as edit:
        edit.setattr(module, name, value)
        assert not is_as_released(view_probe(REGIONS)), "the golden test would fail"
        assert all_regions(Features(miniature), STORED_PICTURES) != stock
    encoded.clear()
    assert all_regions(Features(miniature), STORED_PICTURES) == stock
    assert not encoded


def test_an_edit_in_a_live_kernel_does_not_spoil_the_stock_features(miniature, monkeypatch):
    features = Features(miniature)
    features.images(STORED_PICTURES[:1])
    with monkeypatch.context() as edit:
        edit.setattr(pictures_module, "CONTEXT", 0.1)
        edited = features.images(STORED_PICTURES[2:])
    assert not np.allclose(Features(miniature).images(STORED_PICTURES[2:]), edited)


def test_other_code_with_the_same_output_encodes_nothing(miniature, encoded, monkeypatch):
    stock = all_regions(Features(miniature), STORED_PICTURES)
    encoded.clear()
    monkeypatch.setattr(pictures_module, "crop_instance", lambda image, box: crop_instance(image, box).copy())
    upgraded = Features(miniature)
    assert all_regions(upgraded, STORED_PICTURES) == stock
    assert upgraded.encoder._loaded, "the new code was probed"
    assert not encoded


def test_a_repeated_lookup_loads_no_model(tiny, album):
    script = """if True:
        import sys
        from genecis_study.backbones.features import Features
        from genecis_study.backbones.regions import REGIONS
        from genecis_study.files.pictures import Picture

        features = Features(sys.argv[1])
        features.keys([Picture(sys.argv[2])], REGIONS)
        features.texts(["tree"])
        assert "open_clip" not in sys.modules
    """
    features = Features(tiny)
    features.keys(pictures_of(album)[:1], REGIONS)
    features.texts(["tree"])
    subprocess.run([sys.executable, "-c", script, tiny, album / "0.png"], check=True)


def test_the_store_of_version_0_1_opens_with_the_right_values(miniature, old_store, encoded):
    features = Features(miniature)
    images = features.images(STORED_PICTURES)
    texts = features.texts(STORED_TEXTS)
    stored_regions = read_regions(features, features.keys(STORED_PICTURES[:2], REGIONS))
    assert not encoded

    model, _, preprocess = open_clip.create_model_and_transforms(miniature)
    photos = [Image.open(picture.path) for picture in STORED_PICTURES[:2]]
    photos.append(crop_instance(photos[0], STORED_PICTURES[2].box))
    with torch.no_grad():
        assert np.allclose(images, model.eval().encode_image(torch.stack(list(map(preprocess, photos)))), atol=1e-4)
        assert np.allclose(texts, model.encode_text(open_clip.tokenize(STORED_TEXTS)), atol=1e-4)

    renamed = REGIONS._replace(name="fresh-1")
    fresh = features.store.get(features.space(renamed), features.keys(STORED_PICTURES[:2], renamed))
    for stored_row, fresh_row in zip(stored_regions, fresh, strict=True):
        for stored_part, fresh_part in zip(REGIONS.read(stored_row.tobytes()), REGIONS.read(fresh_row), strict=True):
            assert np.allclose(stored_part, fresh_part, atol=1 if stored_part.dtype == np.int8 else 1e-3)


@pytest.mark.parametrize(("module", "name", "value"), [EDITS[0], EDITS[2]])
def test_edited_code_does_not_take_over_the_store_of_0_1(
    miniature, old_store, encoded, monkeypatch, module, name, value
):
    with monkeypatch.context() as edit:
        edit.setattr(module, name, value)
        Features(miniature).keys(STORED_PICTURES[:2], REGIONS)
    assert len(encoded) == 2
    Features(miniature).keys(STORED_PICTURES[:2], REGIONS)
    assert len(encoded) == 2, "the stock code still finds its features"
