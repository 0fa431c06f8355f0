"""Give this environment the English model that fits its spaCy. `make setup` runs this, with conda if there is one.

Without conda, the package fetches the model through `spacy download`. GENECIS_SPACY_MODEL names a folder instead.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import invalidate_caches, metadata
from pathlib import Path

from genecis_study import InputError
from genecis_study.mining.tagger import model_folder

MODEL = "en_core_web_sm"


def series(package: str) -> str:
    """Find the major and minor version of `package`, on which spaCy and its model must agree."""
    try:
        return ".".join(metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        return ""


def install_from_conda(conda: str) -> None:
    """Copy conda-forge's model into this environment. With its dependencies, conda would choose an old one."""
    site = Path(sysconfig.get_path("purelib"))
    wanted = f"spacy-model-{MODEL}={series('spacy')}"
    with tempfile.TemporaryDirectory() as scratch:
        prefix = Path(scratch, "model")
        options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"]
        if subprocess.run([conda, "create", *options, "--prefix", prefix, wanted], check=False).returncode:
            return  # `spacy download` is tried next
        for other_version in site.glob(f"{MODEL}*"):
            shutil.rmtree(other_version)
        for about in prefix.rglob(f"{MODEL}-*.dist-info"):
            shutil.copytree(about.with_name(MODEL), site / MODEL, dirs_exist_ok=True)
            shutil.copytree(about, site / about.name, dirs_exist_ok=True)
    invalidate_caches()


if __name__ == "__main__":
    if sys.argv[1:] and not os.environ.get("GENECIS_SPACY_MODEL") and series(MODEL) != series("spacy"):
        install_from_conda(sys.argv[1])
    try:
        model_folder()
    except InputError as error:
        sys.exit(str(error))
