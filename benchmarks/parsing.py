"""Parsing: ours, and SceneGraphParser. Both include loading their model."""

import time
from collections import deque

from harness import clock

PEER_SAMPLE = 2000  # captions


def distinct_captions(data):
    from genecis_study.mining.corpus import read_captions

    return read_captions(data.captions)["caption"].unique().tolist()


def our_parse(captions, workers=None):
    start = time.perf_counter()
    from genecis_study.mining.parser import parse_captions

    deque(parse_captions(captions, workers), 0)
    return time.perf_counter() - start


def peer_parse(captions):
    """A sample is timed."""
    start = time.perf_counter()
    import sng_parser

    parser = sng_parser.Parser("spacy", model="en_core_web_sm")
    sample = captions[:: len(captions) // PEER_SAMPLE + 1]
    loading = time.perf_counter() - start
    return loading + clock(deque, map(parser.parse, sample), 0) * len(captions) / len(sample)


def write_corpus(captions, count, path):
    """`count` distinct captions in CC3M's layout."""
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            file.write(
                f"{captions[number % len(captions)]} {number // len(captions)}\thttps://example.org/{number}.jpg\n"
            )


def parse_file(path):
    from genecis_study import parse

    return clock(deque, parse(path), 0)


def read_file(path):
    from genecis_study.mining.corpus import caption_chunks

    return clock(deque, caption_chunks(path), 0)
