"""Times composing on a 12-megapixel background, in memory and from file to file, and as a whole process."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from genecis_study import Compositor, compose
from genecis_study.mining.scenes import cut_out, render_scene


def timed(name, work, repeats=5):
    seconds = []
    for number in range(repeats):
        start = time.perf_counter()
        work(number)
        seconds.append(time.perf_counter() - start)
    print(f"{name:48}median {statistics.median(seconds):5.2f} s, slowest {max(seconds):5.2f} s", flush=True)


def main(folder):
    scene = np.int16(render_scene(random.Random(0)).backdrop.resize((4032, 3024)))
    grain = np.random.default_rng(0).integers(-6, 7, scene.shape, np.int16)  # so that it compresses like a photo
    background, model = Image.fromarray(np.uint8((scene + grain).clip(0, 255))), Compositor()
    for suffix in ("jpg", "png"):
        background.save(folder / f"background.{suffix}", quality=92)
    # Leaning, so that they have to be turned, and all different, so that nothing is cached.
    objects = [cut_out("🚌", 2000).rotate(random.uniform(10, 18), expand=True) for _ in range(26)]
    for number, one in enumerate(objects[:11]):
        one.save(folder / f"{number}.png", compress_level=1)
    third, small = (1300, 1500, 2700, 2600), background.resize((512, 512))
    compose(background, objects.pop(), third, model=model)
    timed("512 px, in memory", lambda n: compose(small, objects[n + 20].reduce(5), (150, 250, 350, 450), model=model))
    timed("12 MP, a box a third as wide, in memory", lambda n: compose(background, objects[n + 11], third, model=model))
    timed(
        "12 MP, the whole picture as box, in memory",
        lambda n: compose(background, objects[n + 16], (0, 0, 4032, 3024), model=model),
        4,
    )
    for first, suffix in [(0, "jpg"), (5, "png")]:
        files = folder / f"background.{suffix}", folder / f"out.{suffix}"
        timed(
            f"12 MP, a third, {suffix} to {suffix}",
            lambda n, f=files, at=first: compose(f[0], folder / f"{at + n}.png", third, f[1], model=model),
        )
    command = [Path(sys.executable).with_name("genecis-study"), "compose", folder / "background.jpg", folder / "10.png"]
    command += ["--box", "1300,1500,2700,2600", "-o", folder / "out.jpg"]
    timed("12 MP, jpg to jpg, the whole command", lambda _: subprocess.run(command, check=True), 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
