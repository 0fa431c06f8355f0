"""Kills a job at twenty random moments, and checks each rerun.

usage: kills.py JOB MODEL SCENES SCRATCH [URL SHA256]

Every run is a fork of this process, which has imported all that the job needs and has started no thread.
"""

import hashlib
import json
import os
import random
import shutil
import signal
import sqlite3
import sys
import time
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file

from genecis_study import Index, mine
from genecis_study.backbones import regions
from genecis_study.backbones.regions import REGIONS
from genecis_study.core import loop
from genecis_study.core.settings import make_settings
from genecis_study.core.workspace import cache_dir
from genecis_study.files import downloads
from genecis_study.files.downloads import Source, fetch
from genecis_study.mining import captions, corpus, graphs, tagger
from genecis_study.retrieval import training  # noqa: F401 - imported once, not by each fork
from genecis_study.retrieval.grounded import grounded_method
from genecis_study.study.stitching import Stitching

JOB, MODEL, SCENES, SCRATCH = sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])
SCHEDULES = dict.fromkeys(["tilt", "pretrain"], (4, 2, 1e-3))
captions.CHUNK = corpus.CHUNK = 40


def study():
    return Stitching(make_settings("test", model=MODEL, epochs=4, schedules=SCHEDULES, stage="pretrain"))


def digest(*files):
    tensors = [tensor for file in files for _, tensor in sorted(load_file(file).items())]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def counted(owner, name):
    """Make the function `name` of `owner` count its calls."""
    original = getattr(owner, name)

    def logged(*arguments):
        WORK.append(1)
        return original(*arguments)

    setattr(owner, name, logged)


def indexing():
    index = Index(SCENES / "rendered" / "images", grounded_method(SCRATCH / "profile.safetensors"))
    return [
        (hit["path"], round(hit["score"], 4)) for hit in index.query(min(SCENES.glob("train/images/*")), "tree", 30)
    ]


def rows_indexed():
    with sqlite3.connect(cache_dir() / "features-v1.sqlite") as store:
        return store.execute(f"SELECT count(*) FROM rows WHERE space LIKE '%{REGIONS.name}'").fetchone()[0]


def mining():
    mine(SCENES / "train" / "captions.csv", 500, out=cache_dir() / "out.parquet")
    return hashlib.sha256((cache_dir() / "out.parquet").read_bytes()).hexdigest()


def steps_taken():
    """Finished trainings, and the saved steps of an unfinished one."""
    done = {path.parent.name: json.loads(path.read_text()) for path in cache_dir().glob("[cs][ot]*/[!.]*/history.json")}
    states = {path.stem: torch.load(path) for path in cache_dir().glob("resume/*.pt")} | done
    return sum(state["history"][-1]["step"] for state in states.values())


def downloading():
    return hashlib.sha256(fetch(Source(sys.argv[5], "a.bin", sys.argv[6]), cache_dir()).read_bytes()).hexdigest()


def bytes_kept():
    return sum(path.stat().st_size for path in cache_dir().glob("*a.bin*"))


def prepare():
    """What the job needs, but is not part of it."""
    if JOB == "indexing":
        shutil.copy(study().profile_file(), SCRATCH / "profile.safetensors")
        shutil.rmtree(cache_dir())
        grounded_method(SCRATCH / "profile.safetensors")
    elif JOB in ("combiner", "compositor"):
        assert study().training_key and study()._untrained() is not None


WORK = []
JOBS = {  # the job, and how much of its work is on disk
    "indexing": (indexing, rows_indexed),
    "mining": (mining, lambda: len(list(cache_dir().glob("graphs/*.parquet")))),
    "combiner": (lambda: digest(study().trained(study().settings.recipe) / "combiner.safetensors"), steps_taken),
    "compositor": (lambda: digest(*sorted(study().stage_folder("pretrain").glob("*/*.safetensors"))), steps_taken),
    "download": (downloading, bytes_kept),
}


def forked(work, kill_after=None):
    """The result of `work`, or None if it was killed first."""
    (result := SCRATCH / "result.json").unlink(missing_ok=True)
    if not (child := os.fork()):
        try:
            result.write_text(json.dumps(work()))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return json.loads(result.read_text()) if status == 0 else None


def rerun():
    job, on_disk = JOBS[JOB]
    return on_disk(), job(), sum(WORK)


def fresh_cache():
    shutil.rmtree(cache_dir())
    shutil.copytree(SCRATCH / "prepared", os.environ["GENECIS_CACHE"])


if __name__ == "__main__":
    import open_clip  # noqa: F401
    import scipy.cluster.hierarchy  # noqa: F401

    torch.set_num_threads(1)
    os.environ["GENECIS_CACHE"] = str(SCRATCH / "cache")
    tagger.load_tagger()
    forked(prepare)
    shutil.copytree(cache_dir(), SCRATCH / "prepared")
    units = {"indexing": (regions, "_row"), "mining": (graphs, "_write_graphs"), "download": (downloads, "_resume")}
    counted(*units.get(JOB, (loop.Loop, "step")))
    start = time.perf_counter()
    _, expected, whole = forked(rerun)
    seconds, rng, partly, kills = time.perf_counter() - start, random.Random(0), 0, 0
    while kills < 20:
        fresh_cache()
        if forked(rerun, kill_after=rng.uniform(0, seconds)):
            seconds *= 0.9  # it was done already
            continue
        kept, result, redone = forked(rerun)
        assert result == expected and (JOB == "download" or kept + redone == whole), (kept, redone, whole)
        kills, partly = kills + 1, partly + (kept > 0)
    assert partly, "no kill came after any work"
