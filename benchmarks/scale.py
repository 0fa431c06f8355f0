"""Time and peak memory at one size and at ten times that, as a Markdown table.

usage: scale.py [--data DIR]
"""

import argparse
import json

import encoding
import mining
import parsing
from harness import clock, find_data, scratch, timed
from PIL import Image


def encode_many(model, paths):
    from genecis_study.backbones.features import Features

    return clock(Features(model).encode, encoding.pictures(paths))


def narrow_model(folder):
    """A one-layer CLIP with ViT-B/16's input and output, so that thousands of photos take seconds."""
    import open_clip
    from safetensors.torch import save_file

    config = {"embed_dim": 512, "vision_cfg": {"layers": 1, "width": 64}, "text_cfg": {"layers": 1, "width": 64}}
    folder.mkdir()
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"local-dir:{folder}"


def row(work, size, measure):
    print(f"| {work} | {size:,} | {measure(size)} | {measure(10 * size)} |", flush=True)


def main(data, folder):
    captions = parsing.distinct_captions(data)
    model = narrow_model(folder / "model")

    def of_corpus(work, count):
        parsing.write_corpus(captions, count, folder / "captions.tsv")
        return timed(work, folder / "captions.tsv", cold=True)

    def of_photos(count):
        photo = Image.open(next(data.photos.iterdir())).convert("RGB")
        paths = [folder / f"{number}.jpg" for number in range(count)]
        for path in paths:
            photo.save(path, comment=path.name)  # so that no two files are alike
        return timed(encode_many, model, paths, cold=True)

    print("| Work | 1× | At 1× | At 10× |\n|---|---|---|---|")
    row("Read a caption table", 330_000, lambda count: of_corpus(parsing.read_file, count))
    row("Parse it", 25_000, lambda count: of_corpus(parsing.parse_file, count))
    row("Encode photos with a one-layer model", 1500, of_photos)
    row("Mine 1.6M triplets from the graphs of captions", 3_000_000, lambda count: timed(mining.our_mining, count))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data")
    with scratch() as folder:
        main(find_data(parser.parse_args().data), folder)
