"""Kills, a full disk, shared and damaged caches, and no network."""

import hashlib
import os
import resource
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from PIL import Image

from genecis_study import InputError, compose, evaluate, mine, run, search
from genecis_study.backbones.features import Features
from genecis_study.core.run import make_run
from genecis_study.core.workspace import cache_dir
from genecis_study.files.pictures import Picture
from genecis_study.mining.scenes import cut_out
from genecis_study.retrieval.combiners import trained_checkpoint, trained_method
from genecis_study.retrieval.config import Recipe
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.fitted import fit_grounded, profile_file

COMMAND = Path(sys.executable).with_name("genecis-study")
pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.mark.parametrize("job", ["indexing", "mining", "combiner", "compositor", "download"])
def test_after_each_of_twenty_kills_a_rerun_does_only_the_rest_and_gives_the_same(job, tiny, scenes, tmp_path, server):
    server.body *= 40
    command = [sys.executable, ROOT / "tests" / "kills.py", job, tiny, scenes, tmp_path]
    command += [f"{server.url}/a.bin", hashlib.sha256(server.body).hexdigest()]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert job != "download" or any(server.starts)


@contextmanager
def room_for(size):
    """Writes beyond `size` bytes of a file fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_keeps_finished_features_and_old_results(tiny, scenes, tmp_path):
    pictures = [Picture(str(path)) for path in sorted(scenes.glob("*/images/*"))]
    features = Features(tiny)
    features.images(pictures[:1])  # which also runs the probe
    with room_for(features.store.path.stat().st_size + 32_768), pytest.raises(InputError, match="free space"):
        features.images(pictures)
    held = features.store.db.execute("SELECT count(*) FROM rows WHERE space LIKE '%centre-1'").fetchone()[0]
    assert 1 < held < len(pictures) == len(features.images(pictures))

    (out := tmp_path / "out").mkdir()
    captions, scene = scenes / "train" / "captions.csv", Image.open(pictures[0].path)
    mine(captions, 50, out=out / "triplets.parquet")
    compose(scene, cut_out("🏠", 99), (9, 9, 99, 99), out / "picture.png")
    before = {path: path.read_bytes() for path in out.iterdir()}
    with room_for(2000):
        with pytest.raises((InputError, OSError), match="too large"):
            mine(captions, 500, out=out / "triplets.parquet")
        with pytest.raises((InputError, OSError), match="too large"):
            compose(scene, cut_out("🌳", 99), (9, 9, 99, 99), out / "picture.png")
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def combiner_of(data):
    return trained_method(data, "combiner", data.run.config(Recipe)).method


def test_training_on_a_full_disk_says_so_and_finishes_later(tiny):
    combiner_of(RetrievalData(make_run("test", model=tiny)))  # so that all features are stored
    finished = list(cache_dir().glob("combiners/*/"))
    data = RetrievalData(make_run("test", model=tiny, width=256))
    with room_for(2**20), pytest.raises(InputError, match="free space"):
        combiner_of(data)
    assert list(cache_dir().glob("combiners/*/")) == finished and combiner_of(data)


def test_nothing_is_written_in_the_data_folder(scenes, tiny, tmp_path):
    def listing():
        return {path: path.stat().st_ctime_ns for path in [data, *data.rglob("*")]}

    data = shutil.copytree(scenes, tmp_path / "data")
    subprocess.run(["chmod", "-R", "a-w", data], check=True)  # which does not bind root, hence the listing
    before = listing()
    given = {"captions": data / "train" / "captions.csv", "distractors": (1, 1), "n_triplets": 200, "n_templates": 10}
    study = RetrievalData(make_run("small", model=tiny, data=data, out=tmp_path, epochs=1, width=8, **given))
    methods = {"combiner": combiner_of(study), "grounded": fit_grounded(study)}
    assert evaluate(data / "rendered" / "focus_object.json", data / "rendered", methods, tiny)[1]["n"]
    assert search(data / "rendered", min(data.glob("train/images/*")), "tree", profile=profile_file(study))
    assert listing() == before
    subprocess.run(["chmod", "-R", "u+w", data], check=True)


def test_two_runs_share_a_cache(tiny, tmp_path, monkeypatch):
    command = [COMMAND, "train", "combiner", "--preset", "test", "-p", "model", tiny]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: subprocess.run(command, capture_output=True, text=True), range(2))
    assert (first.returncode, second.returncode) == (0, 0) and first.stdout == second.stdout, (
        first.stderr + second.stderr
    )
    monkeypatch.setenv("GENECIS_CACHE", str(tmp_path / "alone"))
    data = RetrievalData(make_run("test", model=tiny))
    alone = trained_checkpoint(data, data.run.config(Recipe))
    shared = Path(first.stdout.strip())
    assert alone.with_name("history.json").read_text() == shared.with_name("history.json").read_text()


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + bytes(9)], ids=["cut", "changed"]
)
def test_damaged_cache_files_are_made_again_and_a_copied_cache_is_not(tiny, damage, capsys):
    def results():
        data = RetrievalData(make_run("test", model=tiny))
        ranks = [data.validation[0].ranks(method) for method in (combiner_of(data), fit_grounded(data))]
        return data.captions.triplets().to_dict(), ranks

    expected = results()
    files = [path for suffix in ("parquet", "safetensors", "json") for path in cache_dir().rglob(f"*.{suffix}")]
    for path in files:
        path.touch()
    assert results() == expected and "damaged" not in capsys.readouterr().err
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
    assert results() == expected and "is damaged, so it is made again" in capsys.readouterr().err


@pytest.mark.parametrize("start", [0, 4096])
def test_a_damaged_feature_store_is_named(tiny, album, start):
    pictures, features = [Picture(str(path)) for path in album.iterdir()], Features(tiny)
    features.images(pictures)
    features.store.path.write_bytes(features.store.path.read_bytes()[:start] + b"x" * 20_000)
    with pytest.raises(InputError, match=r"features-v1\.sqlite.*damaged: delete it"):
        Features(tiny).images(pictures)


def test_a_run_on_other_data_does_not_replace_the_results(scenes, tiny, tmp_path):
    for name in "ab":
        shutil.copytree(scenes / "train", tmp_path / name / "cc3m", ignore=shutil.ignore_patterns("*.txt", "*.json"))
    given = {"model": tiny, "out": tmp_path, "n_triplets": 50}
    run("paper", "03", data=tmp_path / "a", **given)
    with pytest.raises(InputError, match=r"holds the results for the data in .*a\. "):
        run("paper", "03", data=tmp_path / "b", **given)


def test_with_the_models_cached_no_network_is_needed(album, tmp_path):
    assert Features() and Features("image-only:facebook/dinov2-small")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = dict.fromkeys(
            ["HF_ENDPOINT", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"],
            f"http://127.0.0.1:{closed.getsockname()[1]}",
        )
        code = f"""
from genecis_study import search
from genecis_study.backbones.features import Features
assert Features("image-only:facebook/dinov2-small").encoder.name
print(len(search({str(album)!r}, {str(album / "0.png")!r}, "tree")))
"""
        environment = os.environ | nowhere | {"GENECIS_CACHE": str(tmp_path / "new")}
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout == "5\n", done.stderr[-3000:]


def test_pictures_open_in_a_spawned_data_loader(album):
    from torch.utils.data import DataLoader

    from genecis_study import open_picture

    pictures = [Picture(str(path)) for path in sorted(album.iterdir())]
    loader = DataLoader(pictures, None, num_workers=1, collate_fn=open_picture, multiprocessing_context="spawn")
    assert np.array_equal(list(loader), [Image.open(one.path) for one in pictures])
