"""The package is what the notebooks export, and the numbered notebooks can be read as they are committed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from conftest import ROOT

from genecis_study.core.parameters import parameter_names
from genecis_study.report.notebooks import study_notebooks

each_notebook = pytest.mark.parametrize("path", study_notebooks(), ids=lambda path: path.stem)


def sources(root):
    return {str(path.relative_to(root)): path.read_text() for path in (root / "genecis_study").rglob("*.py")}


def test_the_package_is_what_the_notebooks_export(tmp_path, monkeypatch):
    monkeypatch.delenv("IN_TEST")  # or nbdev exports nothing
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export"), "--path", "nbs"], cwd=tmp_path, check=True)
    assert sources(ROOT) == sources(tmp_path), "run `make export`"


@each_notebook
def test_a_study_notebook_has_one_cell_of_real_parameters(path):
    from papermill import inspect_notebook

    cells = nbformat.read(path, 4).cells
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in cells) == 1
    assert {"preset"} <= set(inspect_notebook(path)) <= set(parameter_names())
    assert any(f'notebook_run("{path.stem}", globals())' in cell.source for cell in cells)


@each_notebook
def test_a_study_notebook_holds_its_demo_outputs(path):
    notebook = nbformat.read(path, 4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert outputs, "run `make outputs`"
    assert path.stat().st_size < 1_000_000
    assert all(output.output_type != "error" for output in outputs)
    words = " ".join(str(output.get("text", "")) + output.get("data", {}).get("text/html", "") for output in outputs)
    assert set(re.findall(r"preset (demo|test|small|paper)\b", words)) <= {"demo"}, "only rendered scenes are committed"
    assert not re.search(r"(?<![\w.])/(home|root|tmp|work|Users)/", path.read_text()), "an output names a local folder"


def test_every_notebook_names_the_package_s_own_kernel():
    assert {nbformat.read(path, 4).metadata.kernelspec.name for path in ROOT.glob("nbs/**/[!.]*.ipynb")} == {
        "genecis_study"
    }
