import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

from genecis_study import InputError
from genecis_study.backbones import encoder
from genecis_study.backbones.features import CENTRE, Features
from genecis_study.core.store import Store
from genecis_study.files.pictures import Picture

pytestmark = pytest.mark.usefixtures("empty_cache")


def pictures_of(folder):
    return [Picture(str(path)) for path in sorted(folder.iterdir())]


def counting(seen):
    return CENTRE._replace(embed=lambda model, pixels: seen.extend(pixels) or CENTRE.embed(model, pixels))


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.1)])
def test_features_equal_plain_open_clip(tiny, album, monkeypatch, bf16, tolerance):
    monkeypatch.setattr(encoder, "has_fast_bf16", lambda device: bf16)
    model, _, preprocess = open_clip.create_model_and_transforms(tiny)
    texts, features = ["tree", "on a long sandy beach", "tree"], Features(tiny)
    with torch.no_grad():
        images = model.eval().encode_image(torch.stack([preprocess(Image.open(p.path)) for p in pictures_of(album)]))
        assert np.allclose(features.texts(texts), model.encode_text(open_clip.tokenize(texts)), atol=tolerance)
    assert np.allclose(features.images(pictures_of(album)), images, atol=tolerance)
    assert ("bf16" in features.space("")) == bf16


def test_content_is_encoded_once_and_an_edit_is_noticed(tiny, album):
    seen, features = [], Features(tiny)
    shutil.copy(album / "0.png", album / "copy.png")
    features.encode(pictures_of(album), counting(seen))
    (album / "1.png").rename(album / "renamed.png")
    Features(tiny).encode(pictures_of(album), counting(seen))
    assert len(seen) == 6
    before = (album / "2.png").stat()
    Image.new("RGB", (9, 9)).save(album / "2.png")
    os.utime(album / "2.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    features.encode([*pictures_of(album), Picture(str(album / "0.png"), (50, 50, 20, 20))], counting(seen))
    assert len(seen) == 8


def test_other_weights_under_the_same_name_get_other_features(tiny, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(tiny.partition(":")[2], tmp_path / "model")
    first = Features(f"local-dir:{folder}").texts(["tree"])
    weights = {name: value.clone() for name, value in load_file(folder / "open_clip_model.safetensors").items()}
    save_file(weights | {"text_projection": -weights["text_projection"]}, folder / "open_clip_model.safetensors")
    assert np.allclose(Features(f"local-dir:{folder}").texts(["tree"]), -first)


def test_a_kill_keeps_the_finished_batches(tiny, scenes):
    code = f"""
import os, pathlib
from genecis_study.backbones.features import CENTRE, Features, Picture
calls = []
def embed(model, pixels):
    calls.append(0)
    return os.kill(os.getpid(), 9) if len(calls) == 3 else CENTRE.embed(model, pixels)
paths = sorted(pathlib.Path({str(scenes / "rendered" / "images")!r}).iterdir())
Features({tiny!r}).encode([Picture(str(path)) for path in paths], CENTRE._replace(embed=embed))
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == -signal.SIGKILL
    seen = []
    Features(tiny).encode(pictures_of(scenes / "rendered" / "images"), counting(seen))
    assert len(seen) == 30 - 8


def test_a_large_matrix_is_mapped_and_whole():
    store, row = Store(), np.arange(2**18, dtype=np.float32)
    store.put("space", [("a", row.tobytes()), ("b", (-row).tobytes())])
    matrix = store.matrix("space", ["a", "b"] * 40)
    assert not matrix.flags.owndata and (matrix[78] == row).all() and (matrix[79] == -row).all()


def test_a_text_beyond_the_context_is_refused(tiny):
    features = Features(tiny)
    assert features.texts(["dog " * 75]).shape == (1, 16)
    with pytest.raises(InputError, match="longer than the 77 tokens"):
        features.texts(["dog " * 76])


@pytest.mark.parametrize(
    ("model", "cause"), [("ViT-X:openai", "no architecture"), ("ViT-B-16:opnai", "its tags: openai")]
)
def test_a_wrong_model_name_is_explained(model, cause):
    with pytest.raises(InputError, match=cause):
        Features(model)


def test_openai_weights_get_quickgelu_under_either_name():
    plain, quick = (Features(f"{name}:openai").encoder for name in ["ViT-B-16", "ViT-B-16-quickgelu"])
    assert plain.revision == quick.revision and "QuickGELU" in str(plain.network)


def test_int8_is_close_to_fp32_and_does_not_depend_on_the_batch(album, monkeypatch):
    if not torch.cpu.get_capabilities().get("avx2") or torch.cuda.is_available():
        pytest.skip("needs an x86 processor and no GPU")
    monkeypatch.setenv("GENECIS_PRECISION", "int8")
    features, (model, _, preprocess) = Features(), open_clip.create_model_and_transforms("ViT-B-16-quickgelu", "openai")
    pixels = [preprocess(Image.open(one.path)) for one in pictures_of(album)[:3]]
    with torch.no_grad():
        exact, rounded = (
            model.eval().encode_image(torch.stack(pixels)),
            torch.tensor(features.images(pictures_of(album)[:3])),
        )
    assert 0.98 < torch.cosine_similarity(exact, rounded).min() < 0.99999 and "int8" in features.space("")
    alone = torch.frombuffer(bytearray(CENTRE.embed(features.encoder, pixels[:1])[0]), dtype=torch.float32)
    assert torch.cosine_similarity(alone, rounded[0], dim=0) > 0.998


def test_an_unknown_precision_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("GENECIS_PRECISION", "fp8")
    with pytest.raises(InputError, match="Choose fp32, bf16, fp16 or int8"):
        Features(tiny)


def test_fp16_serves_frozen_models_only(tiny, album, monkeypatch):
    exact = Features(tiny).images(pictures_of(album))
    monkeypatch.setenv("GENECIS_PRECISION", "fp16")
    assert 0 < np.abs(Features(tiny).images(pictures_of(album)) - exact).max() < 0.1
    assert encoder.Encoder(tiny, Store()).precision != "fp16"
