"""Runs each side of a comparison in a fresh process, and watches its memory."""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMORY_INTERVAL = 0.25  # seconds between two looks at a process's memory


class Data(NamedTuple):
    """What is timed on."""

    name: str
    photos: Path
    templates: list[Path]
    captions: Path


def find_data(folder):
    """Find the real data in `folder`, or without one render the demo's scenes."""
    if folder:
        root = Path(folder).absolute()
        templates = sorted(root.glob("genecis_reduced/*.json"))
        captions = next(root.glob("cc3m/*.tsv"))
        return Data("COCO, genecis_reduced and CC3M captions", root / "coco" / "val2017", templates, captions)
    from genecis_study.core.run import make_run
    from genecis_study.mining.data import CaptionData

    root = CaptionData(make_run("demo")).folder
    templates = sorted(root.glob("rendered/*_object.json"))
    return Data("rendered scenes", root / "rendered" / "images", templates, root / "train" / "captions.csv")


class Timing(NamedTuple):
    seconds: float
    peak: float  # GB, in the process and its children, with shared pages counted once

    def __str__(self):
        decimals = 2
        if self.seconds >= 100:
            decimals = 0
        elif self.seconds >= 10:
            decimals = 1
        return f"{self.seconds:,.{decimals}f} s, {self.peak:.1f} GB"


def _memory(process):
    """Measure the bytes that `process` holds. Only Linux reports its fair share of shared pages."""
    memory = process.memory_full_info()
    return getattr(memory, "pss", memory.rss)


def _peak_gigabytes(child):
    peak = 0
    while child.is_alive():
        with suppress(psutil.Error):  # a process may end while we look at it
            process = psutil.Process(child.pid)
            peak = max(peak, sum(map(_memory, [process, *process.children(recursive=True)])))
        time.sleep(MEMORY_INTERVAL)
    return peak / 1e9


def _work_in_child(work, arguments, environment, seconds):
    os.environ.update(environment)
    seconds.value = work(*arguments)


def timed(work, *arguments, cold=False, **environment):
    """Run `work`, which returns the seconds that it measured, in a new process. With `cold`, its cache is empty."""
    context = multiprocessing.get_context("spawn")
    seconds = context.Value("d")
    with tempfile.TemporaryDirectory() as cache:
        if cold:
            environment["GENECIS_CACHE"] = cache
        child = context.Process(target=_work_in_child, args=(work, arguments, environment, seconds))
        child.start()
        peak = _peak_gigabytes(child)
    if child.exitcode:
        sys.exit(f"{work.__name__} failed.")
    return Timing(seconds.value, peak)


def command(*words):
    """Give the median seconds of three runs of a command, after one that fills the caches."""
    line = [Path(sys.executable).with_name("genecis-study"), *words]
    _, *repeats = [clock(subprocess.run, line, check=True, stdout=subprocess.DEVNULL) for _ in range(4)]
    return statistics.median(repeats)


def clock(work, *arguments, **options):
    """Give the seconds that a call of `work` takes."""
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


@contextmanager
def scratch():
    """Yield a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
