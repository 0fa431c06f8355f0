"""Colour-map compositors that version 0.1 stored. It also made the pictures that they are compared with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from genecis_study import InputError, compose
from genecis_study.backbones.backbone import load_backbone
from genecis_study.composing.models import shipped_networks

STORED = Path(__file__).parent / "stored" / "v1" / "colour_compositor"


@pytest.fixture
def folder(tmp_path):
    """The stored folder. Its tilt network was the one that still ships, so the repository holds that once."""
    shutil.copytree(STORED / "model", tmp_path / "model")
    shutil.copytree(shipped_networks() / "tilt", tmp_path / "model" / "tilt")
    return tmp_path / "model"


def composed(folder, **options):
    return np.int16(
        compose(STORED / "background.png", STORED / "object.png", (30, 50, 90, 100), model=folder, **options)
    )


def change_adaptor(folder, **values):
    config = folder / "adaptor" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | values))


@pytest.mark.parametrize(
    ("name", "options"),
    [("usual", {}), ("sampled", {"steps": 3, "seed": 2, "geometry": 0, "harmonise": 1.5, "shadow": 0.5})],
)
def test_a_stored_model_gives_the_picture_that_it_gave_then(folder, name, options):
    index = json.loads((folder / "model_index.json").read_text())
    assert (index["adaptor"][0], index["tilt"][0]) == ("genecis_study.stitch.adaptor", "genecis_study.stitch.tilt")
    then = np.int16(Image.open(STORED / f"{name}.png"))
    assert np.abs(composed(folder, **options) - then).max() <= 1
    assert np.abs(composed(folder, **options | {"harmonise": 0}) - then).max() > 20


def test_guidance_uses_the_adaptor_and_only_with_the_clip_that_it_was_trained_on(
    folder, tmp_path, model_of_16_px_patches
):
    change_adaptor(folder, model=model_of_16_px_patches)
    with pytest.raises(InputError, match="trained on other weights"):
        composed(folder, guidance=5)
    change_adaptor(folder, revision=load_backbone(model_of_16_px_patches, size=112).revision)
    assert np.abs(composed(folder, guidance=5) - composed(folder)).max() > 2


@pytest.fixture
def model_of_16_px_patches(tmp_path):
    from conftest import save_model

    return save_model(tmp_path / "clip", {"layers": 1, "width": 32, "head_width": 16, "patch_size": 16})


def test_what_a_stored_model_cannot_do_and_a_damaged_one_get_a_message(folder, tmp_path):
    with pytest.raises(InputError, match="no layers"):
        composed(folder, layers=tmp_path / "a.ora")
    with pytest.raises(InputError, match="its own light"):
        composed(folder, light=0)
    (folder / "unet" / "diffusion_pytorch_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="Cannot load the compositor"):
        composed(folder)
