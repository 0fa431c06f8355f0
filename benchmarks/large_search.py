"""Time, memory, size and shortlist recall of search over 100,000 photos.

Encoding that many takes hours, so each entry mixes the stored features of two real photos. They go into a scratch
cache, which a fresh process then searches.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import batched
from pathlib import Path

import numpy as np
import psutil
import torch

from genecis_study import Index
from genecis_study.backbones.features import Features
from genecis_study.backbones.regions import N_REGIONS, REGIONS, read_regions
from genecis_study.files.pictures import Picture, content_keys
from genecis_study.retrieval.directions import make_tests
from genecis_study.searching.shortlist import best_rows

CONDITIONS = [
    *("umbrella", "fence", "lamp post", "surfboard", "puddle"),
    *("graffiti", "reindeer", "scaffolding", "helmet", "pebbles"),
    *("on a beach", "in the snow", "under a bridge", "riding a horse", "olive green", "red", "color", "material"),
    *("without people", "the same dog, but on a beach"),
]


def mix(real: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Make `count` entries, each a photo of `real` with a tenth to a half of another one mixed in."""
    mixed, other = real[rng.integers(len(real), size=(2, count))]
    share = rng.uniform(0.1, 0.5, (count, 1))
    is_taken = rng.random((count, N_REGIONS)) < share
    mixed["regions"][is_taken] = other["regions"][is_taken]
    whole = (1 - share) * mixed["whole"] + share * other["whole"]
    mixed["whole"] = whole / np.linalg.norm(whole, axis=1, keepdims=True)
    return mixed


def fill(source: Path, scratch: Path, size: int) -> None:
    """Make `scratch` a cache that holds the features and summaries of `size` stand-in files under `scratch/photos`."""
    index = Index(source)
    real = read_regions(index.method.features, list(index.paths))
    os.environ["GENECIS_CACHE"] = str(scratch)
    features = Features()
    rng = np.random.default_rng(0)
    (scratch / "photos").mkdir()
    for numbers in batched(range(size), 1000, strict=False):
        paths = [scratch / "photos" / f"{number}.jpg" for number in numbers]
        for path in paths:
            path.write_text(path.name)
        keys = content_keys(features.store, [Picture(str(path)) for path in paths])
        rows = [row.tobytes() for row in mix(real, len(paths), rng)]
        features.store.put(features.space(REGIONS), zip(keys, rows, strict=True))
    Index(scratch / "photos")


def exact_top_ten(index: Index, reference: Path, condition: str) -> set[str]:
    """Search with a shortlist of all photos."""
    method = index.method
    (key,) = content_keys(method.features.store, [Picture(str(reference))])
    rows = torch.arange(len(index.rows))
    others = rows[rows != index.rows[key]]
    tests = make_tests(method.features, method.profile, [condition])[condition]
    best, _ = best_rows(method, index.gallery, others, tests, index.gallery.reference(index.rows[key]), len(rows))
    return {index.paths[index.gallery.keys[row]][0] for row in best[:10]}


def measure(scratch: Path) -> None:
    """Open and search the photos that `fill` made."""
    start = time.perf_counter()
    index = Index(scratch / "photos")
    opening = time.perf_counter() - start
    size = len(index.rows)
    kilobytes = index.method.features.store.path.stat().st_size / size / 1000
    print(f"{size:,} photos: {kilobytes:.1f} kB each, opened in {opening:.1f} s")

    queries = [(scratch / "photos" / f"{number}.jpg", condition) for number, condition in enumerate(CONDITIONS)]
    index.query(scratch / "photos" / "0.jpg", "something to load the model")
    times = []
    found = []
    peak = 0
    for reference, condition in queries:
        start = time.perf_counter()
        found.append({hit["path"] for hit in index.query(reference, condition)})
        times.append(1000 * (time.perf_counter() - start))
        peak = max(peak, psutil.Process().memory_info().rss / 1e9)
    print(f"new conditions: median {np.median(times):.0f} ms, slowest {max(times):.0f} ms, {peak:.2f} GB resident")
    print("each query:", *(f"{milliseconds:.0f}" for milliseconds in times))

    kept = [len(paths & exact_top_ten(index, *query)) for query, paths in zip(queries, found, strict=True)]
    print(f"of the exact top 10, {10 * np.mean(kept):.1f}% survive the shortlist (each query: {kept})")


def demo_scenes() -> Path:
    """Render the demo's scenes. The imports are here to stay out of the measured process's memory."""
    from genecis_study.core.run import make_run
    from genecis_study.mining.data import CaptionData

    return CaptionData(make_run("demo")).folder / "rendered" / "images"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", type=Path, help="the real photos (default: the demo's scenes)")
    parser.add_argument("--size", type=int, default=100_000, help="how many entries to search")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)  # the fresh process gets the scratch folder
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
    else:
        with tempfile.TemporaryDirectory() as folder:
            fill(arguments.photos or demo_scenes(), Path(folder), arguments.size)
            subprocess.run([sys.executable, __file__, "--measure", folder], check=True)
