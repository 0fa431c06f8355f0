"""Encoding, evaluation and a Combiner step: ours, and plain open_clip."""

import time
from itertools import cycle, islice

import numpy as np
from harness import clock, scratch
from PIL import Image

SAMPLE = 64  # photos; a GPU gets up to 32 times as many
VIT_GFLOP = 35.1  # of one photo through ViT-B/16


def photos(data):
    import torch

    return sorted(data.photos.iterdir())[: SAMPLE * (32 if torch.cuda.is_available() else 1)]


class Folder:
    def __init__(self, paths, preprocess):
        self.paths, self.preprocess = paths, preprocess

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.preprocess(Image.open(self.paths[index]))


class Plain:
    """open_clip as its README uses it: fp32 on a CPU, and autocast on a GPU."""

    def __init__(self):
        import open_clip
        import torch

        torch.set_grad_enabled(False)
        self.device, name = "cuda" if torch.cuda.is_available() else "cpu", "ViT-B-16-quickgelu"
        self.model, _, self.preprocess = open_clip.create_model_and_transforms(name, "openai", device=self.device)
        self.tokenizer, self.autocast = (
            open_clip.get_tokenizer(name),
            torch.autocast(self.device, enabled=self.device == "cuda"),
        )
        with self.autocast:
            self.model.eval().encode_image(torch.zeros(2, 3, 224, 224, device=self.device))

    def images(self, paths):
        from torch.utils.data import DataLoader

        with self.autocast:
            for batch in DataLoader(
                Folder(paths, self.preprocess),
                128 if self.device == "cuda" else 16,
                num_workers=2,
                multiprocessing_context="fork",
            ):
                self.model.encode_image(batch.to(self.device)).cpu()

    def texts(self, texts):
        with self.autocast:
            for batch in self.tokenizer(texts).split(32):
                self.model.encode_text(batch.to(self.device)).cpu()


def loaded():
    from genecis_study.backbones.features import Features

    features = Features()
    features.texts(["loads the model"])
    return features


def pictures(paths):
    from genecis_study.files.pictures import Picture

    return [Picture(str(path)) for path in paths]


def best_of_halves(encode, paths):
    """The seconds for all `paths` at the rate of the faster half, since a shared machine's speed wanders."""
    return min(clock(encode, half) * len(paths) / len(half) for half in (paths[::2], paths[1::2]))


def our_photos(paths):
    features = loaded()
    return best_of_halves(lambda half: features.images(pictures(half)), paths)


def plain_photos(paths):
    return best_of_halves(Plain().images, paths)


def enlarge(paths, folder):
    """Copies of `paths` as a phone would save them, with 12 megapixels and grain."""
    grain = np.random.default_rng(0).integers(-6, 7, (3024, 4032, 3), np.int16)
    for number, path in enumerate(paths):
        large = np.int16(Image.open(path).convert("RGB").resize((4032, 3024), Image.Resampling.BILINEAR))
        Image.fromarray(np.uint8((large + grain).clip(0, 255))).save(folder / f"{number}.jpg", quality=92)
    return sorted(folder.iterdir())


def conditions(data):
    """Up to 512 distinct conditions, as they are mined."""
    from genecis_study import mine

    return mine(data.captions, 20_000, min_images=2)["condition"].unique()[:512].tolist()


def our_texts(texts):
    return clock(loaded().texts, texts)


def plain_texts(texts):
    return clock(Plain().texts, texts[:128]) * len(texts) / len(texts[:128])


def our_evaluation(data):
    start = time.perf_counter()
    from genecis_study import evaluate

    evaluate(data.templates, data.photos)
    return time.perf_counter() - start


def plain_evaluation(data):
    """Every photo of every template is encoded anew. A sample is timed."""
    from genecis_study.mining.templates import read_templates

    templates, start = [one for path in data.templates for one in read_templates(path)], time.perf_counter()
    plain, paths, texts = Plain(), photos(data), [one.condition for one in templates[:32]]
    loading, shown = time.perf_counter() - start, sum(2 + len(one.gallery) for one in templates)
    return (
        loading
        + clock(plain.images, paths) * shown / len(paths)
        + clock(plain.texts, texts) * len(templates) / len(texts)
    )


def cached_evaluation(data):
    """All five methods, with an untrained Combiner of the paper's size. The first call fills the cache."""
    from genecis_study import evaluate
    from genecis_study.backbones.features import Features
    from genecis_study.retrieval.checkpoints import write_checkpoint
    from genecis_study.retrieval.combiner import Combiner
    from genecis_study.retrieval.methods import LABELS

    with scratch() as folder:
        encoder, checkpoint = Features().encoder, folder / "combiner.safetensors"
        write_checkpoint(Combiner(512).state_dict(prefix="combiner."), encoder.name, encoder.revision, checkpoint)
        return [clock(evaluate, data.templates, data.photos, list(LABELS), checkpoint=checkpoint) for _ in range(2)][1]


def our_step(paths, texts):
    """At the paper's batch size and width."""
    from genecis_study.backbones.features import Features
    from genecis_study.core.settings import Recipe
    from genecis_study.retrieval.examples import Examples
    from genecis_study.retrieval.training import Trainer

    triplets = np.random.default_rng(0).integers([len(paths), len(paths), len(texts)], size=(2560, 3))
    trainer = Trainer(Examples(pictures(paths), texts, triplets), [], Features(), Recipe())
    return float(np.median([clock(trainer.step, step) for step in range(6)]))


def plain_step(paths, texts):
    """What encoding the step's 512 photos and 256 conditions adds, with frozen encoders. A sample is timed."""
    plain = Plain()
    return 16 * clock(plain.images, list(islice(cycle(paths), 32))) + 8 * clock(
        plain.texts, list(islice(cycle(texts), 32))
    )


def matmul(precision):
    """The seconds of one GFLOP at the best of the shapes that ViT-B has."""
    import torch

    from genecis_study.core.devices import best_device

    def best(inner, outer):
        rows = 197 * (8 if (device := best_device()).type == "cpu" else 128)
        x, weight = torch.rand(rows, inner, device=device), torch.rand(outer, inner, device=device)
        if precision == "int8":
            x, packed = (100 * x).byte(), torch.ops.onednn.qlinear_prepack((100 * weight).char(), None)
            rest = packed, torch.ones(outer), torch.zeros(outer).long(), None, 1.0, 0, torch.float32, "none", [], ""
            times = [clock(torch.ops.onednn.qlinear_pointwise, x, 1.0, 0, *rest) for _ in range(20)]
        else:
            x, weight = (one.bfloat16() if precision == "bf16" else one for one in (x, weight))
            times = [clock(lambda: (x @ weight.T)[0, 0].item()) for _ in range(20)]
        return min(times) / (2 * rows * inner * outer / 1e9)

    return min(best(*shape) for shape in [(768, 2304), (768, 3072), (3072, 768)])
