"""Time and peak memory of mining 1.6M triplets from synthetic graphs of 3M captions."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from genecis_study.mining.triplets import mine_triplets, write_triplets

CAPTIONS, RELATIONS, NOUNS, TRIPLETS = 3_000_000, 6_000_000, 50_000, 1_600_000
rng = np.random.default_rng(0)


def long_tailed(prefix: str, distinct: int) -> pd.Index:
    weights = 1 / np.arange(1, distinct + 1)
    return pd.Index([f"{prefix}{i}" for i in range(distinct)]).take(
        rng.choice(distinct, RELATIONS, p=weights / weights.sum())
    )


images = pd.Index([f"{i:09d}" for i in range(CAPTIONS)]).take(np.sort(rng.integers(CAPTIONS, size=RELATIONS)))
columns = {
    "subject": long_tailed("noun", NOUNS),
    "predicate": long_tailed("verb", 5000),
    "object": long_tailed("noun", NOUNS),
}
relations = pd.DataFrame({"image": images} | columns)
ratings = {f"noun{i}": max(5 - rng.exponential(0.7), 1) for i in range(NOUNS)}

start = time.perf_counter()
triplets = mine_triplets(relations, TRIPLETS, rate=ratings.__getitem__)
with tempfile.TemporaryDirectory() as folder:
    write_triplets(triplets, Path(folder, "triplets.parquet"))
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
print(f"{len(triplets):,} triplets from {RELATIONS:,} relations: {seconds:.1f} s, peak {peak:.1f} GB")
