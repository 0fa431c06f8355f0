"""Every path that uses a device gives the CPU's results on pretend GPUs, and on a real one if there is one.

Each device gets a process of its own, which runs this file. Only the Stable Diffusion journey downloads anything, and
none needs spaCy.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from genecis_study import InputError

CONDITIONS = ["with a dog", "red", "without a tree", "same color"]


def blotches(seed):
    colours = np.random.RandomState(seed).randint(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((128, 96), Image.Resampling.BICUBIC)


def save_photos(folder):
    from genecis_study.files.pictures import Picture

    paths = [folder / f"{seed}.png" for seed in range(10)]
    for seed, path in enumerate(paths):
        blotches(seed).save(path)
    return [Picture(str(path)) for path in paths]


def retrieval_journey(model, pictures):
    """Encode, train, fine-tune, fit and score."""
    from genecis_study.backbones.features import Features
    from genecis_study.retrieval.benchmark import Benchmark, Query
    from genecis_study.retrieval.config import Recipe
    from genecis_study.retrieval.examples import Examples
    from genecis_study.retrieval.fitting import calibrate, fit_fusion
    from genecis_study.retrieval.grounded import Grounded
    from genecis_study.retrieval.methods import combiner_method
    from genecis_study.retrieval.training import CHECKPOINT, Trainer, train_combiner
    from genecis_study.retrieval.vocabulary import Vocabulary

    features = Features(model)
    queries = [Query(0, condition, np.arange(1, len(pictures))) for condition in CONDITIONS]
    tasks = [Benchmark("focus_object", pictures, queries, targets=[1, 2, 3, 4])]
    triplets = np.random.default_rng(0).integers([len(pictures), len(pictures), len(CONDITIONS)], size=(32, 3))
    examples = Examples(pictures, CONDITIONS, triplets)
    recipe = Recipe(epochs=1, batch_size=32, width=32, lr=1e-4)
    combiner = combiner_method(train_combiner(examples, tasks, features, recipe) / CHECKPOINT, features)
    fine_tuning = Trainer(examples, tasks, features, recipe.model_copy(update={"finetune": True}))

    vocabulary = Vocabulary(nouns=["dog", "tree", "bus"], adjectives=["red", "blue"], values=["red", "blue"])
    profile = fit_fusion(Grounded(features, calibrate(features, vocabulary, pictures)), tasks)
    return {
        "images": features.images(pictures),
        "texts": features.texts(CONDITIONS),
        "combiner": combiner.score(pictures, queries),
        "loss": fine_tuning.step(0),
        "grounded": np.exp(Grounded(features, profile).score(pictures, queries)),
    }


def composite(**options):
    from genecis_study import compose

    cutout = blotches(1).resize((96, 96)).convert("RGBA")
    cutout.putalpha(Image.radial_gradient("L").resize(cutout.size).point(lambda radius: 255 if radius < 150 else 0))
    return np.asarray(compose(blotches(0), cutout, (30, 20, 90, 80), **options)) / 255


def stitch_journey(model, **parameters):
    """Train every stage for a step and sample. They draw their noise on the device, so they only have to run."""
    from genecis_study.core.run import make_run
    from genecis_study.stitch.config import STAGES
    from genecis_study.stitch.data import StitchData

    schedules = dict.fromkeys(STAGES, (1, 2, 1e-3))
    run = make_run("test", model=model, start="scratch", schedules=schedules, workers=0, **parameters)
    assert composite(model=StitchData(run).compositor(), steps=2, guidance=2).std() > 0


def results_in_fp32(model, pictures):
    """Give arrays that should not depend on the device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GENECIS_PRECISION", "fp32")
        return retrieval_journey(model, pictures) | {"composite": composite()}


def main(kind, model, folder, sd_model=None):
    if kind != "real":
        import pretend

        pretend.install(kind)
    if kind == "cuda":
        torch.cuda.set_device("cuda:1")
    from genecis_study.core.devices import best_device

    pictures = save_photos(Path(folder))
    found = results_in_fp32(model, pictures)
    found["images at the device's precision"] = retrieval_journey(model, pictures)["images"]
    stitch_journey(model)
    if sd_model:
        stitch_journey(model, generator="sd", sd_model=sd_model)
    np.savez(Path(folder, "found.npz"), device=str(best_device()), **found)


def real_gpu():
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


needs_a_gpu = pytest.mark.skipif(not real_gpu(), reason="needs a GPU")


@pytest.fixture(scope="module")
def expected(tiny, tmp_path_factory):
    return results_in_fp32(tiny, save_photos(tmp_path_factory.mktemp("photos")))


@pytest.mark.parametrize(
    ("kind", "device", "with_sd"),
    [
        pytest.param("cuda", "cuda:1", True, id="pretend-cuda"),
        pytest.param("mps", "mps", True, id="pretend-mps"),
        pytest.param("real", real_gpu(), False, id="real", marks=needs_a_gpu),
        pytest.param("real", real_gpu(), True, id="real-with-sd", marks=needs_a_gpu),
    ],
)
def test_a_gpu_gives_the_cpu_s_results(request, kind, device, with_sd, tiny, expected, tmp_path):
    command = [sys.executable, __file__, kind, tiny, tmp_path]
    if with_sd:
        command.append(request.getfixturevalue("sd_folder"))
    environment = os.environ | {
        "GENECIS_DEVICE": "",
        "GENECIS_PRECISION": "",
        "GENECIS_CACHE": str(tmp_path / "cache"),
        "NVIDIA_TF32_OVERRIDE": "0",  # or CUDA's fp32 convolutions keep only three digits
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]

    found = np.load(tmp_path / "found.npz")
    assert str(found["device"]).startswith(device)
    names = ["images", "texts", "grounded", "composite"]
    if kind != "real":  # a real GPU draws other dropout masks
        names += ["combiner", "loss"]
    for name in names:
        np.testing.assert_allclose(found[name], expected[name], rtol=0.01, atol=0.02, err_msg=name)
    np.testing.assert_allclose(found["images at the device's precision"], expected["images"], atol=0.1)


def test_the_pretend_gpu_refuses_what_a_real_one_does():
    script = """if True:
        import pretend, pytest, torch
        pretend.install("mps")
        near = torch.ones(2)
        far = torch.ones(2).to("mps")
        assert (far * near[0])[near.long()].cpu().numpy().tolist() == [1, 1]
        for wrong in (lambda: near + far, lambda: near[far.long()], far[:1].numpy, far.double):
            pytest.raises((RuntimeError, TypeError), wrong)
    """
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)


def test_an_unknown_device_is_refused(monkeypatch):
    from genecis_study.core.devices import best_device

    monkeypatch.setenv("GENECIS_DEVICE", "gpu")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        best_device()


if __name__ == "__main__":
    main(*sys.argv[1:])
