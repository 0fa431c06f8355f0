"""Each family's adapter gives what its library gives, and refuses clearly what it cannot."""

import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from conftest import save_model
from PIL import Image
from torchvision.models import ResNet18_Weights, resnet18

from genecis_study import InputError
from genecis_study.backbones import families
from genecis_study.backbones.backbone import load_backbone
from genecis_study.backbones.config import DEFAULT_MODEL
from genecis_study.backbones.features import Features
from genecis_study.backbones.regions import REGIONS
from genecis_study.core.errors import UnsupportedModelError
from genecis_study.files.pictures import Picture

pytestmark = pytest.mark.usefixtures("empty_cache")

DINO = "image-only:facebook/dinov2-small"


def pictures_of(folder):
    return [Picture(str(path)) for path in sorted(folder.iterdir())]


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("resnet"), {"layers": [1, 1, 1, 1], "width": 8})


@pytest.mark.parametrize("family", ["tiny", "resnet"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_features_equal_plain_open_clip(request, family, album, monkeypatch, precision, tolerance):
    monkeypatch.setenv("GENECIS_PRECISION", precision)
    name = request.getfixturevalue(family)
    model, _, preprocess = open_clip.create_model_and_transforms(name)
    texts = ["on a long sandy beach", "tree", "a red bus", "tree"]
    pixels = torch.stack([preprocess(Image.open(picture.path)) for picture in pictures_of(album)])
    features = Features(name)
    with torch.no_grad():
        assert np.allclose(features.images(pictures_of(album)), model.eval().encode_image(pixels), atol=tolerance)
        assert np.allclose(features.texts(texts), model.encode_text(open_clip.tokenize(texts)), atol=tolerance)
    assert features.encoder.precision == precision


def test_tokens_are_the_states_that_clip_pools(tiny):
    backbone = load_backbone(tiny).exact()
    model, _, preprocess = open_clip.create_model_and_transforms(tiny)
    pixels = preprocess(Image.linear_gradient("L").convert("RGB"))
    with torch.no_grad():
        picture_tokens = backbone.picture_tokens([pixels])
        caption_tokens = backbone.caption_tokens(["a dog"], 8)
        assert picture_tokens.shape == (1, 1 + 4 * 4, 32) and backbone.image_size == 32
        assert caption_tokens.shape == (1, 8, 16)
        assert torch.allclose(picture_tokens[:, 0] @ model.visual.proj, model.encode_image(pixels[None]), atol=1e-5)
        at_the_end = caption_tokens[:, 3] @ model.text_projection
        assert torch.allclose(at_the_end, model.encode_text(open_clip.tokenize(["a dog"])), atol=1e-5)


def test_a_trainable_copy_learns_and_leaves_the_original_alone(tiny):
    frozen = load_backbone(tiny, frozen=True)
    copy = frozen.trainable(checkpointing=True)
    pixels = [frozen.preprocess(Image.new("RGB", (40, 40), "teal"))]
    before = frozen.picture_vectors(pixels)
    (copy.picture_vectors(pixels) * copy.text_vectors(copy.tokenize(["tree"]))).sum().backward()
    assert copy.network.visual.conv1.weight.grad.any() and copy.network.token_embedding.weight.grad.any()
    torch.optim.SGD(copy.network.parameters(), lr=0.1).step()
    assert not torch.allclose(copy.picture_vectors(pixels), before)
    assert torch.equal(frozen.picture_vectors(pixels), before)


def test_loading_and_probing_draw_no_random_numbers(tiny, album):
    state = torch.get_rng_state()
    Features(tiny).images(pictures_of(album))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_family_refuses_what_it_cannot_give(resnet, album):
    with pytest.raises(UnsupportedModelError, match="the grounded method needs"):
        Features(resnet).keys(pictures_of(album), REGIONS)
    with pytest.raises(UnsupportedModelError, match="the compositor needs"):
        load_backbone(resnet).caption_tokens(["a dog"], 8)
    with pytest.raises(UnsupportedModelError, match="cannot read text"):
        load_backbone(DINO).tokenize(["a dog"])


def test_a_new_family_is_one_file(tmp_path, monkeypatch):
    """The file is the example in the docs."""
    page = (Path(__file__).parents[1] / "docs" / "backbones.md").read_text(encoding="utf-8")
    (tmp_path / "torchvision_resnet.py").write_text(page.split("```python\n")[-1].split("```")[0])
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    monkeypatch.setenv("GENECIS_PRECISION", "fp32")
    network = resnet18().eval()
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    photo = Image.linear_gradient("L").convert("RGB")
    photo.save(tmp_path / "photo.png")

    vectors = Features(f"resnet18:{tmp_path / 'weights.pt'}").images([Picture(str(tmp_path / "photo.png"))])
    network.fc = torch.nn.Identity()
    with torch.no_grad():
        assert np.allclose(vectors, network(ResNet18_Weights.DEFAULT.transforms()(photo)[None]), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "cause"),
    [("ViT-X:openai", "no architecture"), ("ViT-B-16:opnai", "its tags: openai"), ("local-dir:absent", "has no files")],
)
def test_a_wrong_model_name_is_explained(model, cause):
    with pytest.raises(InputError, match=cause):
        Features(model)


def test_a_damaged_model_folder_is_explained(tiny, tmp_path):
    folder = shutil.copytree(tiny.removeprefix("local-dir:"), tmp_path / "model")
    (folder / "open_clip_config.json").write_text("{")
    with pytest.raises(InputError, match="Cannot load the model"):
        Features(f"local-dir:{folder}").texts(["tree"])


def test_revisions_are_those_that_checkpoints_of_version_0_1_hold():
    assert load_backbone(DEFAULT_MODEL).revision == "99f5862aaff11f95"
    assert load_backbone(DEFAULT_MODEL, size=112).revision == "7540940f4e89776e"
    assert load_backbone(DINO).revision == "df51e658c5badf95"


def test_openai_weights_get_quickgelu_under_either_name():
    plain = load_backbone("ViT-B-16:openai")
    assert plain.revision == load_backbone("ViT-B-16-quickgelu:openai").revision
    assert "QuickGELU" in str(plain.network)


def test_int8_is_close_to_fp32_and_does_not_depend_on_the_batch(album, monkeypatch):
    if not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("needs an x86 processor")
    monkeypatch.setenv("GENECIS_PRECISION", "int8")
    backbone = load_backbone(DEFAULT_MODEL, frozen=True)
    pixels = [backbone.preprocess(Image.open(picture.path)) for picture in pictures_of(album)[:3]]
    with torch.no_grad():
        exact = backbone.network.encode_image(torch.stack(pixels))
        rounded = backbone.picture_vectors(pixels)
        alone = backbone.picture_vectors(pixels[:1])
    assert 0.98 < torch.cosine_similarity(exact, rounded).min() < 0.99999
    assert torch.cosine_similarity(alone, rounded[:1]) > 0.998
    assert "int8" in backbone.space("centre-1")


def test_an_unknown_precision_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("GENECIS_PRECISION", "fp8")
    with pytest.raises(InputError, match="Choose fp32, bf16, fp16 or int8"):
        Features(tiny)


def test_fp16_serves_frozen_models_only(tiny, album, monkeypatch):
    monkeypatch.setenv("GENECIS_PRECISION", "fp32")
    exact = Features(tiny).images(pictures_of(album))
    monkeypatch.setenv("GENECIS_PRECISION", "fp16")
    features = Features(tiny)
    assert 0 < np.abs(features.images(pictures_of(album)) - exact).max() < 0.1
    assert features.encoder.trainable().precision != "fp16"
