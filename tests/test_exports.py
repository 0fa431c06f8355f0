import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
from conftest import ROOT


def sources(root):
    return {str(path.relative_to(root)): path.read_text() for path in (root / "genecis_study").rglob("*.py")}


def test_the_package_is_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "settings.ini", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev_export")], cwd=tmp_path, check=True)
    assert sources(ROOT) == sources(tmp_path), "run `make export`"


def test_each_study_notebook_has_one_parameters_cell_of_real_settings():
    from papermill import inspect_notebook

    from genecis_study.core.settings import Settings
    from genecis_study.study.runner import study_notebooks

    for path in study_notebooks():
        cells = nbformat.read(path, 4).cells
        assert sum("parameters" in cell.metadata.get("tags", []) for cell in cells) == 1, path
        assert {"preset"} <= set(inspect_notebook(path)) <= set(Settings.model_fields), path


def test_imports_point_one_way():
    level = {"common": 0, "mining": 1, "retrieval": 2, "stitch": 2, "study": 3}
    for path in ROOT.glob("genecis_study/*/*.py"):
        for other in re.findall(rf"(?:from \.\.|genecis_study\.)({'|'.join(level)})\.\w+ import", path.read_text()):
            assert other == path.parent.name or level[other] < level[path.parent.name], path
