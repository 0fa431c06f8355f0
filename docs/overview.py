"""Draws overview.png, the README's picture, from rendered scenes."""

import random
import tempfile
from pathlib import Path

from genecis_study import compose, search
from genecis_study.files.pictures import Picture
from genecis_study.display.plots import BLUE, Tile, picture_grid
from genecis_study.mining.scenes import cut_out, render_scene

with tempfile.TemporaryDirectory() as folder:
    for number in range(60):
        render_scene(random.Random(number)).image.save(f"{folder}/{number}.png")
    found = [Tile(Picture(reference := f"{folder}/0.png"), "search: like this one", BLUE)]
    for condition in ["with a snowman", "with a tree", "with a tent"]:
        found.append(Tile(Picture(search(folder, reference, condition, k=1)[0]["path"]), f"but “{condition}”"))
    backdrop, bus = render_scene(random.Random(3)).backdrop, cut_out("🚌", 300).rotate(14, expand=True)
    placed = [Tile(bus, "compose: this object", BLUE), Tile(backdrop, "in this scene")]
    for on, label in enumerate(["pasted", "composed"]):
        placed.append(Tile(compose(backdrop, bus, (50, 90, 180, 200), geometry=on, harmonise=on, shadow=on), label))
    picture_grid([found, placed], "Rendered scenes, with the shipped models").savefig(
        Path(__file__).with_suffix(".png"), dpi=90
    )
