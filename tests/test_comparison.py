"""Compositing baselines and their metrics."""

import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image

from genecis_study import InputError, compose_batch
from genecis_study.backbones.features import Features
from genecis_study.core.settings import make_settings
from genecis_study.files.pictures import Picture
from genecis_study.stitch import metrics
from genecis_study.stitch.captioning import Blip
from genecis_study.stitch.poisson import blended, without_object
from genecis_study.study.comparison import record_comparison
from genecis_study.study.stitch_tables import comparison_table
from genecis_study.study.stitching import Stitching


def test_poisson_blending_is_the_fixed_point_of_jacobi_s_iteration():
    rng, inside = np.random.default_rng(0), np.zeros((12, 14, 1), bool)
    source, background = (
        rng.integers(100, 150, (12, 14, 3)).astype(float),
        rng.integers(60, 120, (12, 14, 3)).astype(float),
    )
    inside[1:-1, 1:-1], result = True, background

    def around(values):
        return sum(np.roll(values, step, axis) for step in (-1, 1) for axis in (0, 1))

    for _ in range(2000):
        result = np.where(inside, (around(result) + 4 * source - around(source)) / 4, background)
    found = blended(
        Image.fromarray(np.uint8(background)), Image.fromarray(np.uint8(source)).convert("RGBA"), (0, 0, 14, 12)
    )
    assert np.abs(np.asarray(found)[..., :3] - result).max() <= 0.51


def test_a_test_background_keeps_nothing_of_its_object():
    photo = Image.new("RGBA", (30, 30), (10, 90, 10, 0))
    photo.paste((255, 0, 0, 255), (0, 10, 12, 20))
    assert without_object(photo).getcolors() == [(900, (10, 90, 10))]


def test_the_frechet_distance_is_the_textbook_one():
    rng = np.random.default_rng(0)
    one, other = rng.normal(size=(40, 6)), rng.normal(1, 2, (50, 6))
    a, b = np.cov(one.T), np.cov(other.T)
    expected = np.square(one.mean(0) - other.mean(0)).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert metrics.frechet(one, other) == pytest.approx(expected)


def test_fid_and_lpips_run_once_their_weights_are_at_hand(album, tiny, tmp_path, monkeypatch):
    from torch_fidelity import feature_extractor_inceptionv3 as inception
    from torchvision.models import alexnet

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    pictures, clip = [Picture(str(path)) for path in sorted(album.iterdir())], Features(tiny)
    found = metrics.image_metrics(pictures[:2], pictures[1:3], ["a", "b"], clip, fetch=False)
    assert found["FID"] is found["LPIPS"] is None and max(found["DINOv2 identity"]) < 99
    with monkeypatch.context() as patch:  # random weights under the real names
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        networks = {"FID": inception.FeatureExtractorInceptionV3("random", ["2048"]), "LPIPS": alexnet()}
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    for name, network in networks.items():
        torch.save(network.state_dict(), tmp_path / "hub" / "checkpoints" / metrics._WEIGHTS[name].rpartition("/")[2])
    found = metrics.image_metrics(pictures[:2], [pictures[0], pictures[2]], ["a", "b"], clip, fetch=False)
    assert np.isfinite(found["FID"]) and found["LPIPS"][0] == 0 < found["LPIPS"][1]
    assert [found[name][0] for name in ("CLIP image score", "DINOv2 identity")] == pytest.approx([100, 100])


@pytest.fixture(scope="module")
def blip(tmp_path_factory):
    """A BLIP folder with small random weights."""
    from transformers import BertTokenizer, BlipConfig, BlipForConditionalGeneration, BlipImageProcessor, BlipProcessor

    folder, words = tmp_path_factory.mktemp("blip"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dog", "car", "red"]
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


def test_an_outside_method_joins_by_its_folder(tiny, blip, tmp_path):
    first = Stitching(make_settings("test", model=tiny, out=tmp_path, captioner=blip))
    record_comparison(first)
    assert "SDEdit (small generator; BLIP captions), crop" in comparison_table(first.settings).index
    inputs, perfect = first.settings.run_dir / "compositing" / "inputs", tmp_path / "Perfect"
    compose_batch(inputs / "cases.csv", tmp_path / "Plain", geometry=0, harmonise=0, shadow=0)
    perfect.mkdir()
    for truth in inputs.glob("*_truth.png"):
        Image.open(truth).save(perfect / f"{truth.name[:4]}.webp", lossless=True)
    study = Stitching(make_settings("test", model=tiny, out=tmp_path, outside=f"{perfect}, {tmp_path / 'Plain'}"))
    record_comparison(study)
    shown = comparison_table(study.settings)
    assert list(shown.loc["Plain, crop"]) == list(shown.loc["Copy-paste, crop"]) and len(shown) == 2 * 9
    assert (
        shown.loc["Perfect, whole", "DINOv2 identity"].startswith("100.0")
        and shown.loc["Ours, crop", "FID"] == "not run"
    )
    assert any("captions picked by CLIP, not BLIP" in row for row in shown.index)
    (perfect / "0002.webp").unlink()
    with pytest.raises(InputError, match=r"lacks the results 0002\.png"):
        record_comparison(study)


def test_the_dry_run_lists_needs_and_touches_nothing(cli, tmp_path):
    (tmp_path / "duts").mkdir()
    status, out, _ = cli("run", "--preset", "paper", "--dry-run", "--data", tmp_path, "--out", tmp_path)
    assert status == 0 and [path.name for path in tmp_path.iterdir()] == ["duts"]
    assert all(
        words in out
        for words in ["val2017.zip", "stable-diffusion", "cc3m (ABSENT; needed", "duts (present", "Disk: about"]
    )
