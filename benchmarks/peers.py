"""Times each step beside its peer, and prints a Markdown table.

usage: peers.py [--data DIR] [PART...]
"""

import argparse
import os

import composing
import encoding
import mining
import parsing
from harness import command, find_data, scratch, timed


def row(work, ours, peer=None):
    ratio = f"{peer.seconds / ours.seconds:,.1f}×" if peer else ""
    print(f"| {work} | {ours} | {peer or ''} | {ratio} |", flush=True)


def photos(data):
    import torch

    from genecis_study.core.devices import best_device, choose_precision

    paths = encoding.photos(data)
    usual = choose_precision(best_device(), frozen=True)
    precisions = [usual, "fp32"]
    if best_device().type == "cpu" and torch.cpu.get_capabilities().get("avx2"):
        precisions.append("int8")
    peer = timed(encoding.plain_photos, paths)
    for precision in dict.fromkeys(precisions):
        ours = timed(encoding.our_photos, paths, cold=True, GENECIS_PRECISION=precision)
        peak = 1 / timed(encoding.matmul, precision).seconds
        share = encoding.VIT_GFLOP * len(paths) / ours.seconds / peak
        row(f"Encode {len(paths)} photos, {precision}: {share:.0%} of the peak of {peak:.0f} GFLOPS", ours, peer)
    with scratch() as folder:
        large = encoding.enlarge(paths[:64], folder)
        row(
            f"Encode {len(large)} 12-megapixel JPEGs, {usual}",
            timed(encoding.our_photos, large, cold=True),
            timed(encoding.plain_photos, large),
        )


def texts(data):
    conditions = encoding.conditions(data)
    row(
        f"Encode {len(conditions)} conditions",
        timed(encoding.our_texts, conditions, cold=True),
        timed(encoding.plain_texts, conditions),
    )


def cold(data):
    row(
        "Evaluate three baselines, cold",
        timed(encoding.our_evaluation, data, cold=True),
        timed(encoding.plain_evaluation, data),
    )


def cached(data):
    row("Evaluate five methods, cached", timed(encoding.cached_evaluation, data))


def parse(data):
    captions = parsing.distinct_captions(data)
    peer = timed(parsing.peer_parse, captions, OMP_NUM_THREADS="1")
    row(f"Parse {len(captions):,} captions", timed(parsing.our_parse, captions), peer)
    row("The same on one core", timed(parsing.our_parse, captions, 1, OMP_NUM_THREADS="1"), peer)


def mine(data):
    row(
        "Mine 1.6M triplets from 3M captions' graphs",
        timed(mining.our_mining, 3_000_000),
        timed(mining.rejection_loop, 3_000_000),
    )


def step(data):
    arguments = encoding.photos(data), encoding.conditions(data)
    ours = timed(encoding.our_step, *arguments)
    added = timed(encoding.plain_step, *arguments)
    row("A Combiner step", ours, added._replace(seconds=added.seconds + ours.seconds))


def compose(data):
    row("Compose at 512 px (cost, not quality)", timed(composing.our_compose), timed(composing.stable_diffusion))


def commands(data):
    row("`--help`", timed(command, "--help"))
    paths = sorted(data.photos.iterdir())[:1000]
    with scratch() as folder:
        for path in paths:
            (folder / path.name).symlink_to(path)
        row(
            f"A repeated `search` of {len(paths):,} photos",
            timed(command, "search", folder, "--like", paths[0], "--condition", "on a beach"),
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (photos, texts, cold, cached, parse, mine, step, compose, commands)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--data", help="a folder with coco/, genecis_reduced/ and cc3m/ (default: rendered scenes)")
    given = parser.parse_args()
    data = find_data(given.data)
    print(f"On {data.name}, with {os.cpu_count()} cores. Times, and peak memory.\n")
    print("| Work | Ours | Peer | Ratio |\n|---|---|---|---|")
    for name in given.parts or parts:
        parts[name](data)
