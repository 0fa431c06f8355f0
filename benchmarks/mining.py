"""Mining 1.6M triplets from synthetic graphs: ours, and a rejection loop by the paper's rule."""

import random
import time
from collections import defaultdict
from itertools import accumulate

import numpy as np
import pandas as pd

NOUNS = 50_000
PREDICATES = 5000
TRIPLETS = 1_600_000
CHUNK = 200_000  # captions
MIN_IMAGES = 5
MIN_CONCRETENESS = 4.8


def ratings():
    rng = np.random.default_rng(1)
    return {f"noun{i}": round(max(5 - rng.exponential(0.7), 1), 2) for i in range(NOUNS)}


def relations(captions, spent):
    """Two relations a caption, with long-tailed words. The time taken to make them is added to the list `spent`."""
    start = time.perf_counter()
    rng = np.random.default_rng(0)
    nouns = pd.Index(ratings())
    verbs = pd.Index([f"verb{i}" for i in range(PREDICATES)])

    def long_tailed(words):
        weights = 1 / np.arange(1, len(words) + 1)
        return words.take(rng.choice(len(words), 2 * CHUNK, p=weights / weights.sum()))

    for first in range(0, captions, CHUNK):
        images = pd.Index([f"{i:09d}" for i in range(first, first + CHUNK)]).take(
            np.sort(rng.integers(CHUNK, size=2 * CHUNK))
        )
        chunk = pd.DataFrame(
            {
                "image": images,
                "subject": long_tailed(nouns),
                "predicate": long_tailed(verbs),
                "object": long_tailed(nouns),
            }
        )
        spent.append(time.perf_counter() - start)
        yield chunk
        start = time.perf_counter()


def our_mining(captions):
    from genecis_study.mining.triplets import mine_triplets

    rate = ratings().__getitem__
    spent = []
    start = time.perf_counter()
    mine_triplets(relations(captions, spent), TRIPLETS, rate=rate)
    return time.perf_counter() - start - sum(spent)


def rejection_loop(captions, sample=40_000):
    """The relations are indexed in full, so that a draw takes constant time. A sample of the draws is timed."""
    rating = ratings()
    spent = []
    start = time.perf_counter()
    # A row is (image, subject, predicate, object).
    by_subject = defaultdict(list)
    by_pair = defaultdict(lambda: defaultdict(list))
    for chunk in relations(captions, spent):
        for row in zip(*(chunk[name].tolist() for name in chunk), strict=True):
            by_subject[row[1]].append(row)
            by_pair[row[1]][row[3]].append(row)
    photos = {subject: len({row[0] for row in rows}) for subject, rows in by_subject.items()}
    objects = {
        subject: list(groups)
        for subject, groups in by_pair.items()
        if photos[subject] >= MIN_IMAGES and len(groups) > 1
    }
    subjects = list(objects)
    weights = list(accumulate(map(photos.get, subjects)))
    indexed = time.perf_counter()
    found = set()
    while len(found) < sample:
        (subject,) = random.choices(subjects, cum_weights=weights)
        reference = random.choice(by_subject[subject])
        other = random.choice(objects[subject])
        target = random.choice(by_pair[subject][other])
        if (
            other != reference[3]
            and target[0] != reference[0]
            and 2 * rating[subject] + rating[other] + rating[reference[3]] > 4 * MIN_CONCRETENESS
        ):
            found.add((reference[0], target[0], f"{target[2]} {other}"))
    indexing = indexed - start - sum(spent)
    drawing = (time.perf_counter() - indexed) * TRIPLETS / sample
    return indexing + drawing
