"""The package as a stranger gets it: outside the checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from conftest import ROOT

from genecis_study.mining.scenes import cut_out

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def call(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, without what git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", f"--git-dir={folder}/.git"]
    call("git", "init", folder)
    call(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    call(*git, f"--work-tree={ROOT}", "commit", "--no-gpg-sign", "--message", "all")
    call("git", "checkout", ".", cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_searches_and_composes(source, repository, tiny, album, tmp_path):
    pip, wanted = [sys.executable, "-m", "pip"], f"git+{repository.as_uri()}"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (wanted,) = tmp_path.glob("*.whl")
    venv.create(environment := tmp_path / "environment", symlinks=True)
    call(*pip, "--python", environment, "install", "--no-deps", wanted)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # the dependencies, but not this checkout
    (site / "without_dev.pth").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['nbdev', 'fastcore', 'pytest', 'ray']))"
    )
    before = {path: path.stat().st_ctime_ns for path in site.rglob("*")}

    (home := tmp_path / "home").mkdir()
    cut_out("🏠", 99).save(home / "house.png")
    command, options = environment / "bin" / "genecis-study", {"cwd": home, "env": os.environ | {"PATH": os.defpath}}
    assert str(site) in call(
        environment / "bin" / "python", "-c", "import genecis_study as g; print(g.__file__)", **options
    )
    assert "| Combiner |" in call(command, "run", "--preset", "test", "--only", "05", "-p", "model", tiny, **options)
    assert (
        len(
            json.loads(
                call(command, "search", album, "--like", album / "0.png", "--condition", "tree", "--json", **options)
            )
        )
        == 5
    )
    call(command, "compose", album / "0.png", "house.png", "--box", "9,9,99,99", "-o", "out.png", **options)
    assert {path.name for path in home.iterdir()} == {"house.png", "out.png", "runs", "figures"}
    assert len(list(site.glob("genecis_study/nbs/*.ipynb"))) == len(list(ROOT.glob("nbs/*.ipynb")))
    assert {path: path.stat().st_ctime_ns for path in site.rglob("*")} == before


def named(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_all_that_is_imported_is_a_runtime_dependency_with_a_recorded_version():
    notebooks = [
        cell["source"]
        for path in ROOT.glob("nbs/*.ipynb")
        for cell in json.loads(path.read_bytes())["cells"]
        if cell["cell_type"] == "code"
    ]
    code = "\n".join([*map(Path.read_text, ROOT.glob("genecis_study/**/*.py")), *map("".join, notebooks)])
    imported = {
        one or other for one, other in re.findall(r"(?m)^ *(?:import (\w+)[\w. ]*$|from (\w+)\S* import )", code)
    }
    runtime, homes = set(map(named, PROJECT["dependencies"])), packages_distributions()
    for module in imported - sys.stdlib_module_names - {"genecis_study", "ray", "thinc"}:  # an extra, and part of spaCy
        assert runtime & set(map(named, homes[module])), module
    development = set(map(named, PROJECT["optional-dependencies"]["dev"])) - {"genecis-study"}
    recorded = {named(line) for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line}
    assert not runtime & development and runtime | development <= recorded
