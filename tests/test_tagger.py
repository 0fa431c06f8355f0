"""Finding spaCy's model, and refusing one that does not suit the installed spaCy."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from genecis_study import InputError
from genecis_study.mining import tagger


@pytest.fixture
def downloader(tmp_path, monkeypatch):
    """A machine without the model, whose `python -m spacy` is the script that this path names."""
    monkeypatch.setattr(tagger, "MODEL_NAME", "en_absent")
    monkeypatch.setattr(tagger, "_MODEL", tagger._Model())
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "mock"))
    monkeypatch.delenv("GENECIS_SPACY_MODEL", raising=False)
    (tmp_path / "mock" / "spacy").mkdir(parents=True)
    (tmp_path / "mock" / "spacy" / "__init__.py").touch()
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "mock" / "spacy" / "__main__.py"


def test_a_missing_model_is_fetched(downloader, tmp_path):
    model = tmp_path / "site" / "en_absent" / "en_absent-3.8.0"
    meta = json.dumps({"spacy_version": f"=={version('spacy')}"})
    downloader.write_text(f"""import pathlib, sys
assert sys.argv[1:] == ["download", "en_absent"]
(model := pathlib.Path({str(model)!r})).mkdir(parents=True)
(model / "config.cfg").touch()
(model / "meta.json").write_text({meta!r})
(model.parent / "__init__.py").touch()""")
    assert tagger.model_folder() == model


def test_a_model_that_cannot_be_fetched_is_explained(downloader, cli, scenes):
    downloader.write_text("raise SystemExit(1)")
    status, out, err = cli("parse", scenes / "train" / "captions.csv")
    assert (status, out) == (1, "") and re.search("spacy download en_absent.*conda install.*GENECIS_SPACY_MODEL", err)


def test_a_model_can_be_a_folder(cli, scenes, tmp_path, monkeypatch):
    arguments = ["parse", scenes / "train" / "captions.csv"]
    folder = shutil.copytree(tagger.model_folder(), tmp_path / "my model")
    command = [Path(sys.executable).with_name("genecis-study"), *arguments]
    printed = subprocess.check_output(command, env=os.environ | {"GENECIS_SPACY_MODEL": str(folder)}, text=True)
    assert printed == cli(*arguments)[1] != ""
    monkeypatch.setenv("GENECIS_SPACY_MODEL", str(scenes))
    with pytest.raises(InputError, match="holds no spaCy model"):
        tagger.model_folder()


@pytest.mark.parametrize(
    ("meta", "cause"),
    [
        ('{"spacy_version": ">=3.1.0,<3.2.0"}', f"for spaCy >=3.1.0,<3.2.0, but spaCy {version('spacy')} is installed"),
        ('{"spacy_version": ">=99"}', "for spaCy >=99, but"),
        ('{"spacy_version": "new"}', "no meta.json that says"),
        ("{", "no meta.json that says"),
        (None, "no meta.json that says"),
    ],
)
def test_a_model_for_another_spacy_is_refused(cli, scenes, tmp_path, monkeypatch, meta, cause):
    (tmp_path / "config.cfg").touch()
    if meta:
        (tmp_path / "meta.json").write_text(meta)
    monkeypatch.setenv("GENECIS_SPACY_MODEL", str(tmp_path))
    status, out, err = cli("parse", scenes / "train" / "captions.csv")
    assert (status, out) == (1, "") and cause in err and "python -m spacy download en_core_web_sm" in err
