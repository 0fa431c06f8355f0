"""Kills a job at twenty random moments, and checks that each rerun does only the rest and gives the same result.

usage: kills.py JOB MODEL SCENES SCRATCH URL SHA256

Every run is a fork of this process, which has imported all that the job needs and has started no thread.
"""

import hashlib
import json
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from genecis_study import Index, mine
from genecis_study.backbones import features
from genecis_study.backbones.regions import REGIONS
from genecis_study.core.loop import Loop
from genecis_study.core.run import make_run
from genecis_study.core.store import Store
from genecis_study.core.workspace import cache_dir, file_hash
from genecis_study.files.downloads import Source, fetch
from genecis_study.mining import captions, corpus, graphs, tagger
from genecis_study.retrieval.combiners import trained_checkpoint
from genecis_study.retrieval.config import Recipe
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.fitted import profile_file
from genecis_study.retrieval.grounded import grounded_method
from genecis_study.stitch.data import StitchData
from genecis_study.stitch.training import untrained

JOB, MODEL, SCENES, SCRATCH, URL, SHA256 = sys.argv[1:]
SCENES = Path(SCENES)
SCRATCH = Path(SCRATCH)
PROFILE = SCRATCH / "profile.safetensors"
KILLS = 20


class Tally:
    """The units of work that this process has done."""

    def __init__(self):
        self.units = 0

    def cache_key(self):
        """Cached steps reach the tally, and their keys must not change as it grows."""


WORK = Tally()


def count_calls(owner, name):
    """Make each call of the function `name` of `owner` count as one unit of work."""
    original = getattr(owner, name)

    def counted(*arguments, **options):
        WORK.units += 1
        return original(*arguments, **options)

    setattr(owner, name, counted)


def count_photos():
    original = features.encode_pictures

    def counted(encoder, view, pictures):
        WORK.units += len(pictures)
        return original(encoder, view, pictures)

    features.encode_pictures = counted


def make_test_run():
    return make_run("test", model=MODEL, out=SCRATCH, epochs=4, start="scratch", schedules={"pretrain": (8, 2, 1e-3)})


def digest(*files):
    tensors = [tensor for file in files for _, tensor in sorted(load_file(file).items())]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def prepare_indexing():
    shutil.copy(profile_file(RetrievalData(make_test_run())), PROFILE)
    shutil.rmtree(cache_dir())
    grounded_method(PROFILE)


def indexing():
    index = Index(SCENES / "rendered" / "images", grounded_method(PROFILE))
    hits = index.query(min(SCENES.glob("train/images/*")), "tree", 30)
    return [(hit["path"], round(hit["score"], 4)) for hit in hits]


def photos_indexed():
    store = Store()
    (count,) = store.db.execute("SELECT count(*) FROM rows WHERE space LIKE ?", [f"%/{REGIONS.name}"]).fetchone()
    return count


def mining():
    mine(SCENES / "train" / "captions.csv", 500, out=cache_dir() / "out.parquet")
    return file_hash(cache_dir() / "out.parquet")


def chunks_parsed():
    return len(list(cache_dir().glob("graphs/*.parquet")))


def prepare_combiner():
    data = RetrievalData(make_test_run())
    assert data.training_pictures and data.validation


def combiner():
    run = make_test_run()
    return digest(trained_checkpoint(RetrievalData(run), run.config(Recipe)))


def prepare_compositor():
    data = StitchData(make_test_run())
    untrained(data.encoders, None, data.config.seed)


def compositor():
    return digest(*sorted(StitchData(make_test_run()).pretrained.glob("*/*.safetensors")))


def steps_taken():
    """Count the steps of finished trainings, and the saved steps of an unfinished one."""
    states = {path.stem: torch.load(path) for path in cache_dir().glob("resume/*.pt")}
    for path in cache_dir().glob("*/[!.]*/history.json"):
        states[path.parent.name] = json.loads(path.read_text())
    return sum(state["history"][-1]["step"] for state in states.values())


def downloading():
    return file_hash(fetch(Source(URL, "a.bin", SHA256), cache_dir()))


def bytes_kept():
    return sum(path.stat().st_size for path in cache_dir().glob("*a.bin*"))


class Job(NamedTuple):
    run: Callable  # returns a result that must be the same every time
    on_disk: Callable  # counts the units of its work that have been kept
    prepare: Callable = lambda: None  # makes what it needs, which is not part of it


JOBS = {
    "indexing": Job(indexing, photos_indexed, prepare_indexing),
    "mining": Job(mining, chunks_parsed),
    "combiner": Job(combiner, steps_taken, prepare_combiner),
    "compositor": Job(compositor, steps_taken, prepare_compositor),
    "download": Job(downloading, bytes_kept),
}


def forked(work, kill_after=None):
    """Give the result of `work`, or None if it was killed first."""
    result = SCRATCH / "result.json"
    result.unlink(missing_ok=True)
    child = os.fork()
    if child == 0:
        try:
            result.write_text(json.dumps(work()))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    _, wait_status = os.waitpid(child, 0)
    status = os.waitstatus_to_exitcode(wait_status)
    assert status in (0, -signal.SIGKILL), "the job failed"
    return json.loads(result.read_text()) if status == 0 else None


def run_job():
    """Give the units that were on disk before, the job's result, and the units that it took."""
    kept = JOBS[JOB].on_disk()
    result = JOBS[JOB].run()
    return kept, result, WORK.units


def main():
    import open_clip  # noqa: F401 - imported once, and not by each fork
    import scipy.cluster.hierarchy  # noqa: F401

    torch.set_num_threads(1)
    os.environ["GENECIS_CACHE"] = str(SCRATCH / "cache")
    captions.CHUNK = corpus.CHUNK = 40
    tagger.load_tagger()
    if JOB == "indexing":
        count_photos()
    elif JOB == "mining":
        count_calls(graphs, "run_parser")
    else:
        count_calls(Loop, "step")
    forked(JOBS[JOB].prepare)
    shutil.copytree(cache_dir(), SCRATCH / "prepared")

    start = time.perf_counter()
    _, expected, whole = forked(run_job)
    seconds = time.perf_counter() - start
    moments = random.Random(0)
    kept_by_kill = []
    while len(kept_by_kill) < KILLS:
        shutil.rmtree(cache_dir())
        shutil.copytree(SCRATCH / "prepared", SCRATCH / "cache")
        if forked(run_job, kill_after=moments.uniform(0, seconds)):
            seconds *= 0.9  # it was done already
            continue
        kept, result, redone = forked(run_job)
        assert result == expected, "the rerun gave another result"
        if JOB != "download":  # the server checks where each request starts
            assert kept + redone == whole, f"{kept} units were kept and {redone} redone, of {whole}"
        kept_by_kill.append(kept)
    assert any(kept_by_kill), "no kill came after any work"


if __name__ == "__main__":
    main()
