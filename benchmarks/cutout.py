"""Fit the probe that finds a photo's main object, and score cut-outs against true masks.

python benchmarks/cutout.py fit DIR/duts
python benchmarks/cutout.py score DIR/ecssd scores.jsonl

Each folder holds images/ and masks/. Scoring appends to its file and goes on where it stopped.
"""

import argparse
import json
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from genecis_study.composing.saliency import MAP_SIDE, PROBE_FILE, fit_probe, patch_features

HELD_OUT = 100  # the first photos of the shuffled folder are not fitted on; designs are chosen on them


def shuffled_photos(folder):
    photos = sorted((folder / "images").iterdir())
    random.Random(0).shuffle(photos)
    return photos


def open_pair(photo):
    mask = photo.parents[1] / "masks" / f"{photo.stem}.png"
    return Image.open(photo).convert("RGB"), Image.open(mask).convert("L")


def iou(first, second):
    return float((first & second).sum() / (first | second).sum())


def fit(folder, n_photos):
    features = []
    masks = []
    for path in shuffled_photos(folder)[: HELD_OUT + n_photos]:
        photo, mask = open_pair(path)
        features.append(patch_features(photo).half())
        masks.append(np.array(mask.resize((MAP_SIDE, MAP_SIDE), Image.Resampling.BOX), np.float32) / 255)
    features = torch.stack(features)
    masks = torch.from_numpy(np.stack(masks))[:, None]
    torch.manual_seed(0)
    probe = fit_probe(features[HELD_OUT:], masks[HELD_OUT:])
    save_file({name: weights.half() for name, weights in probe.state_dict().items()}, PROBE_FILE)
    guesses = probe(features[:HELD_OUT].float()) > 0
    scores = [iou(guess, mask > 0.5) for guess, mask in zip(guesses, masks[:HELD_OUT], strict=True)]
    print(f"Wrote {PROBE_FILE}. The probe alone has a mean IoU of {np.mean(scores):.3f} on {HELD_OUT} held-out photos.")


def score_photo(path):
    """Cut the photo out with each kind of hint. SAM encodes it once for all three."""
    from scipy.ndimage import distance_transform_edt

    from genecis_study.composing.cutting import cutout

    photo, mask = open_pair(path)
    truth = np.array(mask) > 127
    depth = distance_transform_edt(np.pad(truth, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    hints = {"no hint": {}, "true box": {"box": Image.fromarray(truth).getbbox()}, "one pick": {"pick": (x, y)}}
    return {name: iou(np.array(cutout(photo, **hint).getchannel("A")) > 127, truth) for name, hint in hints.items()}


def score(folder, results, seconds):
    photos = shuffled_photos(folder)
    rows = [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []
    for path in photos[len(rows) :]:
        if time.process_time() > seconds:
            break
        rows.append({"photo": path.name, "iou": score_photo(path)})
        with results.open("a") as file:
            print(json.dumps(rows[-1]), file=file)
    print(f"{len(rows)} of {len(photos)} photos")
    for hint in rows[0]["iou"]:
        scores = np.array([row["iou"][hint] for row in rows])
        error = scores.std() / np.sqrt(len(scores))
        print(f"{hint}: mean IoU {scores.mean():.3f} ± {error:.3f}; {np.mean(scores < 0.5):.1%} below 0.5")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    fitting = commands.add_parser("fit")
    fitting.add_argument("folder", type=Path)
    fitting.add_argument("--photos", dest="n_photos", type=int, default=900)
    fitting.set_defaults(command=fit)
    scoring = commands.add_parser("score")
    scoring.add_argument("folder", type=Path)
    scoring.add_argument("results", type=Path)
    scoring.add_argument("--seconds", type=float, default=float("inf"), help="stop after this much processor time")
    scoring.set_defaults(command=score)
    arguments = vars(parser.parse_args())
    arguments.pop("command")(**arguments)
