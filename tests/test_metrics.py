"""Poisson blending, captioners and the talk's image metrics."""

import hashlib
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image
from torch_fidelity import feature_extractor_inceptionv3 as inception
from torchvision.models import alexnet
from torchvision.transforms.functional import pil_to_tensor

from genecis_study import InputError
from genecis_study.backbones.features import Features
from genecis_study.files.pictures import Picture
from genecis_study.stitch import perceptual
from genecis_study.stitch.captioning import Blip
from genecis_study.stitch.identity import load_dino
from genecis_study.stitch.intervals import average, difference, share
from genecis_study.stitch.metrics import frechet, image_metrics
from genecis_study.stitch.poisson import blended, without_object


def test_poisson_blending_is_the_fixed_point_of_jacobi_s_iteration():
    rng = np.random.default_rng(0)
    source = rng.integers(100, 150, (12, 14, 3)).astype(float)
    background = rng.integers(60, 120, (12, 14, 3)).astype(float)
    inside = np.zeros((12, 14, 1), bool)
    inside[1:-1, 1:-1] = True

    def around(values):
        return sum(np.roll(values, step, axis) for step in (-1, 1) for axis in (0, 1))

    result = background
    for _ in range(2000):
        result = np.where(inside, (around(result) + 4 * source - around(source)) / 4, background)
    cutout = Image.fromarray(np.uint8(source)).convert("RGBA")
    found = blended(Image.fromarray(np.uint8(background)), cutout, (0, 0, 14, 12))
    assert np.abs(np.asarray(found)[..., :3] - result).max() <= 0.51


def test_a_test_background_keeps_nothing_of_its_object():
    photo = Image.new("RGBA", (30, 30), (10, 90, 10, 0))
    photo.paste((255, 0, 0, 255), (0, 10, 12, 20))
    assert without_object(photo).getcolors() == [(900, (10, 90, 10))]


def test_intervals_agree_with_the_textbook_s_and_are_paired():
    values = np.random.default_rng(0).normal(5, 2, 400)
    half_width = 1.96 * values.std(ddof=1) / 20
    assert average(values) == pytest.approx(values.mean() + np.array([0, -half_width, half_width]), abs=0.02)
    assert difference(values + 0.01, values) == pytest.approx([0.01] * 3)
    assert share([True] * 8 + [False] * 2) == pytest.approx([80, 49.02, 94.33], abs=0.01)


@pytest.mark.parametrize("width", [6, 60])  # fewer and more features than pictures
def test_the_frechet_distance_is_the_textbook_one(width):
    rng = np.random.default_rng(0)
    first = rng.normal(size=(40, width))
    second = rng.normal(1, 2, (50, width))
    a, b = np.cov(first.T), np.cov(second.T)
    root_trace = np.sqrt(scipy.linalg.eigvals(a @ b)).real.sum()
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b) - 2 * root_trace
    assert frechet(first, second) == pytest.approx(expected)


@pytest.fixture(scope="module")
def torch_home(tmp_path_factory):
    """torch's cache with random weights under the real names. Inception's are in the format from before torch 1.6."""
    home = tmp_path_factory.mktemp("torch")
    folder = home / "hub" / "checkpoints"
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = inception.FeatureExtractorInceptionV3("random", ["2048"])
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)  # or the features would hardly depend on the picture
    names = {metric: url.rpartition("/")[2] for metric, url in perceptual.WEIGHTS.items()}
    torch.save(network.state_dict(), folder / names["FID"], _use_new_zipfile_serialization=False)
    torch.save(alexnet().state_dict(), folder / names["LPIPS"])
    return home


@pytest.fixture
def weights(torch_home, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(torch_home))
    return perceptual.find_weights(fetch=False)


@pytest.fixture
def pictures(album):
    return [Picture(str(path)) for path in sorted(album.iterdir())]


def test_fid_and_lpips_run_once_their_weights_are_at_hand(pictures, tiny, weights, tmp_path, monkeypatch):
    score = partial(image_metrics, captions=["a", "b"], clip=Features(tiny), dino=load_dino())
    found = score(pictures[:2], [pictures[0], pictures[2]], weights=weights)
    assert found["FID"] > 0 and found["LPIPS"][0] == 0 < found["LPIPS"][1]
    assert [found[name][0] for name in ("CLIP image score", "DINOv2 identity")] == pytest.approx([100, 100])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    found = score(pictures[:2], pictures[1:3], weights=perceptual.find_weights(fetch=False))
    assert found["FID"] is found["LPIPS"] is None and max(found["DINOv2 identity"]) < 99


def test_fid_resizes_as_the_original_does_without_antialiasing(weights, tmp_path):
    """Brought from 598 to 299 pixels, TensorFlow 1's bilinear resize keeps just every other pixel."""
    large = np.random.default_rng(0).integers(0, 256, (598, 598, 3), np.uint8)
    images = [large, large[::2, ::2], np.asarray(Image.fromarray(large).resize((299, 299), Image.Resampling.BILINEAR))]
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    files = [Picture(str(tmp_path / f"{number}.png")) for number in range(3)]
    resized, sampled, antialiased = perceptual.inception_features(files, weights["FID"])
    assert np.allclose(resized, sampled, rtol=1e-4, atol=1e-5)
    assert not np.allclose(resized, antialiased, rtol=0.05)


def test_lpips_agrees_with_torchmetrics(pictures, weights, tmp_path):
    from torchmetrics.functional.image.lpips import _LPIPS

    published = distribution("torchmetrics").locate_file("torchmetrics/functional/image/lpips_models/alex.pth")
    torch.save(perceptual.read_state_dict(published), tmp_path / "alex.pth")
    theirs = _LPIPS(model_path=str(tmp_path / "alex.pth"))  # it finds the random AlexNet in torch's cache
    images = [Image.open(picture.path).resize((256, 256), Image.Resampling.BICUBIC) for picture in pictures[:2]]
    expected = theirs(*(pil_to_tensor(image)[None] / 255 for image in images), normalize=True)
    assert perceptual.lpips(*pictures[:2], weights["LPIPS"]) == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_that_holds_more_than_tensors_is_refused(tmp_path, zipped):
    file = tmp_path / "weights.pth"
    torch.save({"weight": torch.arange(3.0)}, file, _use_new_zipfile_serialization=zipped)
    assert perceptual.read_state_dict(file)["weight"].tolist() == [0, 1, 2]
    torch.save({"weight": torch.ones(3), "other": Path("a")}, file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=r"names pathlib.*Path, which is no part of a state dict"):
        perceptual.read_state_dict(file)
    file.write_bytes(b"")
    with pytest.raises(InputError, match="Cannot read the weights"):
        perceptual.read_state_dict(file)


def test_fetched_weights_must_match_the_hash_in_their_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    source = tmp_path / f"net-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth"
    monkeypatch.setattr(perceptual, "WEIGHTS", {"FID": source.as_uri()})
    source.write_bytes(b"damaged")
    with pytest.raises(InputError, match="Cannot download the model behind FID"):
        perceptual.find_weights(fetch=True)
    assert perceptual.find_weights(fetch=False) == {}
    source.write_bytes(b"weights")
    assert perceptual.find_weights(fetch=True)["FID"].read_bytes() == b"weights"


@pytest.fixture(scope="module")
def blip(tmp_path_factory):
    """A BLIP folder with small random weights."""
    from transformers import BertTokenizer, BlipConfig, BlipForConditionalGeneration, BlipImageProcessor, BlipProcessor

    folder = tmp_path_factory.mktemp("blip")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dog", "car", "red"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 8, "encoder_hidden_size": 16, "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3}
    torch.manual_seed(0)
    network = BlipForConditionalGeneration(BlipConfig(text_config=text, vision_config=sizes | {"image_size": 32}))
    network.text_decoder.cls.predictions.bias.data[5] = 50  # it says "dog"
    network.save_pretrained(folder)
    tokenizer = BertTokenizer({word: number for number, word in enumerate(words)})
    BlipProcessor(BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer).save_pretrained(folder)
    return str(folder)


def test_blip_captions_and_never_falls_back(blip, album, tmp_path):
    assert set(Blip(blip)([Picture(str(album / "0.png"))])[0].split()) == {"dog"}
    with pytest.raises(InputError, match="captioner to nearest"):
        Blip(str(tmp_path))([Picture(str(album / "0.png"))])
