"""Draws overview.png, the README's picture. It needs scikit-image, for its sample photos.

The motorcycle is from the Middlebury 2014 stereo data (Scharstein et al.), whose images may be used and published with
a citation. The photographer on the lawn is by Lav Varshney, CC0.
"""

import random
import tempfile
from pathlib import Path

from PIL import Image
from skimage import data

from genecis_study import compose, cutout, search
from genecis_study.display.plots import BLUE, Tile, picture_grid
from genecis_study.files.pictures import Picture, open_picture
from genecis_study.mining.scenes import render_scene

BOX = (255, 290, 500, 450)
ON_THE_TRIPOD = [(300, 340)]


def searching():
    with tempfile.TemporaryDirectory() as folder:
        for number in range(60):
            render_scene(random.Random(number)).image.save(f"{folder}/{number}.png")
        reference = f"{folder}/0.png"
        tiles = [Tile(open_picture(Picture(reference)), "search: like this one", BLUE)]
        for condition in ["with a snowman", "with a tree", "with a tent"]:
            [best] = search(folder, reference, condition, k=1)
            tiles.append(Tile(open_picture(Picture(best["path"])), f"but “{condition}”"))
    return tiles


def composing():
    garage = Image.fromarray(data.stereo_motorcycle()[0])
    lawn = Image.fromarray(data.camera()).convert("RGB")
    motorcycle = cutout(garage)
    return [
        Tile(garage, "compose: this photo", BLUE),
        Tile(lawn, "into this one", BLUE),
        Tile(compose(lawn, motorcycle, BOX, harmonise=0, shadow=0), "cut out and pasted"),
        Tile(compose(lawn, motorcycle, BOX, behind=ON_THE_TRIPOD), "composed, behind the tripod"),
    ]


figure = picture_grid([searching(), composing()], "")
figure.supxlabel(
    "Above: rendered scenes. Photos: Middlebury stereo data (Scharstein et al. 2014); Lav Varshney (CC0).", size=7
)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
