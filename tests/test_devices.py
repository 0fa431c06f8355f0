"""Every path that uses a device gives the CPU's results on pretend GPUs, and on a real one if there is one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from genecis_study import InputError


def journey(model, sd_model):
    """Arrays that should not depend on the device. The stages draw their noise on it, so they only have to run."""
    from genecis_study import compose
    from genecis_study.core.devices import best_device
    from genecis_study.core.settings import make_settings
    from genecis_study.mining.scenes import cut_out
    from genecis_study.retrieval.benchmark import Query
    from genecis_study.retrieval.training import Trainer
    from genecis_study.stitch.subjects import open_subject
    from genecis_study.study.stitching import Stitching

    schedules = dict.fromkeys(["tilt", "pretrain", "distil", "adaptor", "generator"], (1, 2, 1e-3))
    study = Stitching(make_settings("test", model=model, schedules=schedules, epochs=1))
    pictures, recipe = list(study.held_out_pictures.values()), study.settings.recipe
    gallery, scene = np.arange(len(pictures)), open_subject(study.objects.held_out[0], 256).convert("RGB")
    queries = [Query(0, "with a dog", gallery), Query(1, "red", gallery)]
    found = {"device": str(best_device()), "images": study.features.images(pictures)}
    found["combiner"] = study.combiner(recipe).score(pictures, queries)
    found["grounded"] = np.exp(study.grounded().score(pictures, queries))
    tuned = recipe.model_copy(update={"finetune": True})
    found["loss"] = Trainer(study.examples(tuned), study.validation, study.features, tuned).step(0)
    place = scene, cut_out("🏠", 60), (20, 20, 80, 80)
    found["composite"] = np.asarray(compose(*place)) / 255
    for one in (study, study.variant(generator="sd", sd_model=sd_model)):
        assert compose(*place, model=one.compositor, steps=2, guidance=2).size == scene.size
    return found


@pytest.fixture(scope="module")
def expected(tiny, sd_folder):
    return journey(tiny, sd_folder.as_posix())


REAL = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else ""


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("cuda", "cuda:1"),
        ("mps", "mps"),
        pytest.param("real", REAL, marks=pytest.mark.skipif(not REAL, reason="needs a GPU")),
    ],
)
def test_a_gpu_gives_the_cpu_s_results(kind, device, tiny, sd_folder, expected, tmp_path):
    environment = os.environ | {"GENECIS_DEVICE": "", "GENECIS_CACHE": str(tmp_path)}
    command = [sys.executable, __file__, kind, tiny, sd_folder, tmp_path / "found.npz"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    found = np.load(tmp_path / "found.npz")
    assert str(found["device"]).startswith(device) and expected["device"] == "cpu"
    trained = ["combiner", "loss"] * (kind != "real")  # a real GPU draws other dropout masks
    for name in ["images", "grounded", "composite", *trained]:
        np.testing.assert_allclose(found[name], expected[name], rtol=0.01, atol=0.04, err_msg=name)


def test_the_pretend_gpu_refuses_what_a_real_one_does():
    script = """if True:
        import pretend, pytest, torch
        pretend.install("mps")
        near, far = torch.ones(2), torch.ones(2).to("mps")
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
    kind, model, sd_model, out = sys.argv[1:]
    if kind != "real":
        import pretend

        pretend.install(kind)
    if kind == "cuda":
        torch.cuda.set_device("cuda:1")
    np.savez(out, **journey(model, sd_model))
