"""Times composing: a preview, a 12-megapixel result in memory and from file to file, and the whole command."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from genecis_study import Compositor, compose
from genecis_study.mining.scenes import cut_out, render_scene

SIZE = (4032, 3024)
THIRD = (1300, 1500, 2700, 2600)  # a box a third as wide as the background


def timed(name, work, repeats=3):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    print(f"{name:48}median {statistics.median(seconds):5.2f} s, slowest {max(seconds):5.2f} s", flush=True)


def dim_background():
    """A scene in which the object needs both new colours and grain, and which compresses like a photo."""
    scene = np.int16(render_scene(random.Random(0)).backdrop.resize(SIZE)) // 2
    grain = np.random.default_rng(0).integers(-6, 7, scene.shape, np.int16)
    return Image.fromarray(np.uint8((scene + grain).clip(0, 255)))


def main(folder):
    background = dim_background()
    bus = cut_out("🚌", 2000)
    bus.save(folder / "bus.png", compress_level=1)
    place = partial(compose, model=Compositor())

    preview = partial(place, background.resize((900, 675)), bus.reduce(4), (290, 335, 600, 580))
    preview()  # loads the networks
    timed("900 px, in memory", preview, repeats=9)
    timed("12 MP, a box a third as wide, in memory", partial(place, background, bus, THIRD))
    timed("12 MP, the whole picture as box, in memory", partial(place, background, bus, (0, 0, *SIZE)))
    for suffix in ("jpg", "png"):
        background.save(folder / f"in.{suffix}", quality=92, compress_level=1)
        work = partial(place, folder / f"in.{suffix}", folder / "bus.png", THIRD, folder / f"out.{suffix}")
        timed(f"12 MP, a third, {suffix} to {suffix}", work)

    command = [Path(sys.executable).with_name("genecis-study"), "compose", folder / "in.jpg", folder / "bus.png"]
    command += ["--box", ",".join(map(str, THIRD)), "-o", folder / "out.jpg"]
    timed("12 MP, jpg to jpg, the whole command", partial(subprocess.run, command, check=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
