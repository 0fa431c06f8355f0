"""Runs each side of a comparison in a fresh process, and watches its memory."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Data(NamedTuple):
    """What is timed on: real data if there is a folder of it, and otherwise the demo's scenes."""

    name: str
    photos: Path
    templates: list[Path]
    captions: Path


def find_data(folder):
    if folder:
        root = Path(folder).absolute()
        templates, captions = sorted(root.glob("genecis_reduced/*.json")), next(root.glob("cc3m/*.tsv"))
        return Data("COCO, genecis_reduced and CC3M captions", root / "coco" / "val2017", templates, captions)
    from genecis_study.core.settings import make_settings
    from genecis_study.study.steps import Study

    root = Study(make_settings()).data
    templates = sorted(root.glob("rendered/*_object.json"))
    return Data("rendered scenes", root / "rendered" / "images", templates, root / "train" / "captions.csv")


class Timing(NamedTuple):
    seconds: float
    peak: float  # GB, in the process and its children, with shared pages counted once

    def __str__(self):
        return f"{self.seconds:,.{0 if self.seconds >= 100 else 1 if self.seconds >= 10 else 2}f} s, {self.peak:.1f} GB"


def _peak(pid, running):
    peak = 0
    while running():
        with suppress(psutil.Error):
            family = [process := psutil.Process(pid), *process.children(recursive=True)]
            peak = max(peak, sum(getattr(memory := one.memory_full_info(), "pss", memory.rss) for one in family))
        time.sleep(0.25)
    return peak / 1e9


def _child(work, arguments, environment, seconds):
    os.environ.update(environment)
    seconds.value = work(*arguments)


def timed(work, *arguments, cold=False, **environment):
    """`work` returns the seconds that it measured. With `cold`, it has an empty cache."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache:
        environment |= {"GENECIS_CACHE": cache} if cold else {}
        process = context.Process(target=_child, args=(work, arguments, environment, seconds := context.Value("d")))
        process.start()
        peak = _peak(process.pid, process.is_alive)
    if process.exitcode:
        sys.exit(f"{work.__name__} failed.")
    return Timing(seconds.value, peak)


def command(*words):
    """The median seconds of three runs of a command, after one that fills the caches."""
    line = [Path(sys.executable).with_name("genecis-study"), *words]
    return sorted([clock(subprocess.run, line, check=True, stdout=subprocess.DEVNULL) for _ in range(4)][1:])[1]


def clock(work, *arguments, **options):
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
