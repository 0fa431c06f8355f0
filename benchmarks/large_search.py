"""Time, memory, size and shortlist recall of search over 100,000 photos.

usage: large_search.py [PHOTOS]

Encoding that many takes hours, so each entry mixes the stored features of two photos from PHOTOS (by default the
demo's scenes). They go into a scratch cache, which a fresh process then searches.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from genecis_study import Index
from genecis_study.backbones.regions import N_REGIONS, REGIONS, read_regions
from genecis_study.core.store import Store
from genecis_study.files.pictures import Picture, content_keys
from genecis_study.retrieval.gallery import make_tests
from genecis_study.searching.index import best_rows

SIZE = 100_000
CONDITIONS = [
    *(
        "umbrella",
        "fence",
        "lamp post",
        "surfboard",
        "puddle",
        "graffiti",
        "reindeer",
        "scaffolding",
        "helmet",
        "pebbles",
    ),
    *("on a beach", "in the snow", "under a bridge", "riding a horse", "olive green", "red", "color", "material"),
    *("without people", "the same dog, but on a beach"),
]


def fill(source: Path, scratch: Path) -> None:
    real = Index(source)
    features, rng = real.method.features, np.random.default_rng(0)
    rows, store = read_regions(features, list(real.paths)), Store(scratch)
    (scratch / "photos").mkdir()
    for start in range(0, SIZE, 1000):
        paths = [scratch / "photos" / f"{number}.jpg" for number in range(start, start + 1000)]
        for path in paths:
            path.write_text(path.name)
        mixed, other = rows[rng.integers(len(rows), size=(2, 1000))]
        taken = rng.random((1000, N_REGIONS)) < (share := rng.uniform(0.1, 0.5, (1000, 1)))
        mixed["regions"][taken] = other["regions"][taken]
        whole = (1 - share) * mixed["whole"] + share * other["whole"]
        mixed["whole"] = whole / np.linalg.norm(whole, axis=1, keepdims=True)
        keys = content_keys(store, [Picture(str(path)) for path in paths])
        store.put(features.space(REGIONS.name), zip(keys, (row.tobytes() for row in mixed), strict=True))
    os.environ["GENECIS_CACHE"] = str(scratch)
    Index(scratch / "photos")


def measure(scratch: Path) -> None:
    start = time.perf_counter()
    index = Index(scratch / "photos")
    opening, features = time.perf_counter() - start, index.method.features
    references = [scratch / "photos" / f"{number}.jpg" for number in range(len(CONDITIONS))]
    index.query(references[0], "something to load the model")
    times, found, peak = [], [], 0
    for reference, condition in zip(references, CONDITIONS, strict=True):
        start = time.perf_counter()
        found.append({hit["path"] for hit in index.query(reference, condition)})
        times.append(1000 * (time.perf_counter() - start))
        peak = max(peak, psutil.Process().memory_info().rss / 1e9)
    print(f"{SIZE:,} photos: {features.store.path.stat().st_size / SIZE / 1000:.1f} kB each, opened in {opening:.1f} s")
    print(f"new conditions: median {np.median(times):.0f} ms, slowest {max(times):.0f} ms, {peak:.2f} GB resident")
    print("each query:", *(f"{one:.0f}" for one in times))
    kept = []
    for reference, condition, paths in zip(references, CONDITIONS, found, strict=True):
        (key,), rows = content_keys(features.store, [Picture(str(reference))]), torch.arange(SIZE)
        tests = make_tests(features, index.method.profile, [condition])[condition]
        exact, _ = best_rows(
            index.method, index.gallery, rows[rows != index.rows[key]], tests, index.method.gallery([key]), SIZE
        )
        kept.append(len(paths & {index.paths[index.gallery.keys[row]][0] for row in exact[:10]}))
    print(f"of the exact top 10, {10 * np.mean(kept):.1f}% survive the shortlist (each query: {kept})")


if sys.argv[1:2] == ["--measure"]:
    measure(Path(sys.argv[2]))
else:
    from genecis_study.core.settings import make_settings
    from genecis_study.study.steps import Study

    with tempfile.TemporaryDirectory() as folder:
        fill(Path(sys.argv[1]) if sys.argv[1:] else Study(make_settings()).data / "rendered" / "images", Path(folder))
        subprocess.run([sys.executable, __file__, "--measure", folder], check=True)
