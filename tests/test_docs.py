"""Every command and snippet of the manual, in a folder of small stand-ins for the files that they name."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT
from huggingface_hub.constants import HF_HOME
from PIL import Image

from genecis_study.core.run import make_run
from genecis_study.files import downloads
from genecis_study.mining.scenes import cut_out
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.fitted import profile_file

PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("genecis_study/assets/**/*.md")),
]
BLOCKS = [
    pytest.param(language, code, id=f"{page.parent.name}-{page.stem}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(re.findall(r"(?s)```(\w*)\n(.*?)```", page.read_text()), 1)
    if language
]
ELSEWHERE = {  # commands that need a server, a cluster or an environment, and the test that gives them one
    "survey": "test_survey.py",
    "accelerate": "test_launch.py",
    "--cluster": "test_cluster.py",
    "git+": "test_install.py",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny, scenes):
    home = tmp_path_factory.mktemp("home")
    photos = sorted(scenes.glob("rendered/images/*"))
    for folder in (
        "Pictures",
        "results/AnyDoor",
        "genecis_study/assets",
        "runs/small",
        "nbs/lib/core",
        "data/genecis",
        "my",
    ):
        (home / folder).mkdir(parents=True)
    for photo in photos[:3]:
        shutil.copy(photo, home / "Pictures")
    for name in (
        "dog.jpg",
        "street.jpg",
        "park.jpg",
        "garden.jpg",
        "results/AnyDoor/0001.png",
        "results/AnyDoor/0002.png",
    ):
        Image.open(photos[5]).resize((800, 600)).save(home / name)
    car = cut_out("🚗", 200)
    for name in ("car.png", "van.png", "dog.png"):
        car.save(home / name)
    car.convert("RGB").save(home / "car.jpg")
    car.getchannel("A").save(home / "car_mask.png")
    (home / "cases.csv").write_text(
        re.search(r"(?s)```\n(background,.*?)```", (ROOT / "docs" / "compose.md").read_text())[1]
    )
    for source, copy in [("rendered/images", "data/coco/val2017"), ("train/images", "my/images")]:
        shutil.copytree(scenes / source, home / copy)
    shutil.copy(scenes / "train" / "captions.csv", home / "my")
    for task in scenes.glob("rendered/*.json"):
        shutil.copy(task, home / "data" / "genecis")
    shutil.copy(
        profile_file(RetrievalData(make_run("test", model=tiny))), home / "runs" / "small" / "grounded.safetensors"
    )
    for notebook in ("04_train_combiner.ipynb", "lib/core/store.ipynb"):
        shutil.copy(ROOT / "nbs" / notebook, home / "nbs" / notebook)
    return home


def small_run(words, tiny):
    """`genecis-study run` on the test preset. Unless it names a notebook, it is the one that reads its parameters."""
    line = re.sub(r" --data DIR| --preset (small|demo)", "", shlex.join(words)).replace(
        "stage_steps 800", "stage_steps 2"
    )
    line = line.replace("-p templates data/genecis", "-p templates data/genecis -p benchmark_photos data/coco")
    line += "" if "--only" in line else " --only 14" if "outside" in line else " --only 01"
    return (
        words if "--dry-run" in words else [*shlex.split(line), "--preset", "test", "--out", ".", "-p", "model", tiny]
    )


@pytest.mark.parametrize(("language", "code"), BLOCKS)
def test_a_block_runs(language, code, home, tiny, released, cli, server, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr("genecis_study.core.checkout.project_dir", lambda: home)
    for name, sources in downloads.SOURCES.items():
        monkeypatch.setitem(
            downloads.SOURCES, name, [source._replace(url=f"{server.url}/absent") for source in sources]
        )
    if language == "python":
        exec(code.replace('preset="demo"', f'preset="test", model={tiny!r}, out={str(home)!r}'), {})
        return
    shutil.copy(released[0], "vitb16_combiner_head.pt")
    shutil.copy(released[1], "vitb16_backbone.pt")
    for line in re.split(r"\n| && ", code.strip().replace("/tmp/", "")):
        if covered := [word for word in ELSEWHERE if word in line]:
            assert covered[0] in (ROOT / "tests" / ELSEWHERE[covered[0]]).read_text()
            continue
        program, *words = (
            name
            for word in shlex.split(line, comments=True)
            for name in (sorted(map(str, Path().glob(word))) if "*" in word else [word])
        )
        if program == "make":  # `make test` cannot run itself
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
        elif program.endswith("genecis-study"):
            words += ["--model", tiny, "--profile", "runs/small/grounded.safetensors"] * (words[0] == "evaluate")
            status, _, err = cli(*(small_run(words, tiny) if words[0] == "run" else words))
            assert status == 0, f"{line}: {err}"
        else:
            words += ["-p", "preset", "test", "-p", "model", tiny, "-p", "out", "."] * (program == "papermill")
            subprocess.run([shutil.which(program, path=Path(sys.executable).parent) or program, *words], check=True)


def test_the_how_to_for_a_method_is_short_and_every_link_leads_somewhere():
    assert re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "methods.md").read_text())[1].count("\n") < 20
    for page in [*PAGES, ROOT / "THIRD_PARTY.md"]:
        for target, heading in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            assert not heading or f"# {heading.replace('-', ' ')}\n" in (page.parent / target).read_text().lower(), (
                heading
            )
