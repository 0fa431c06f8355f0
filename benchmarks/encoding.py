"""Encoding, evaluation and a Combiner step: ours, and plain open_clip.

Each function that returns seconds runs in a process of its own, so it imports only what it needs.
"""

import time

import numpy as np
from harness import clock, scratch
from PIL import Image

CPU_SAMPLE = 64  # photos
GPU_SAMPLE = 2048
VIT_GFLOP = 35.1  # of one photo through ViT-B/16
VIT_TOKENS = 197
VIT_LAYERS = [(768, 2304), (768, 3072), (3072, 768)]  # the inputs and outputs of its large linear layers
DIM = 512  # of its features
HEAD_WIDTH = 2560  # of the paper's Combiner
BATCH = 256  # the paper's triplets a step


def photos(data):
    import torch

    count = GPU_SAMPLE if torch.cuda.is_available() else CPU_SAMPLE
    return sorted(data.photos.iterdir())[:count]


class Folder:
    def __init__(self, paths, preprocess):
        self.paths = paths
        self.preprocess = preprocess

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
        name = "ViT-B-16-quickgelu"
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model, _, self.preprocess = open_clip.create_model_and_transforms(name, "openai", device=self.device)
        self.tokenizer = open_clip.get_tokenizer(name)
        self.autocast = torch.autocast(self.device, enabled=self.device == "cuda")
        with self.autocast:  # warms up
            self.model.eval().encode_image(torch.zeros(2, 3, 224, 224, device=self.device))

    def images(self, paths):
        from torch.utils.data import DataLoader

        batch_size = 128 if self.device == "cuda" else 16
        loader = DataLoader(Folder(paths, self.preprocess), batch_size, num_workers=2, multiprocessing_context="fork")
        with self.autocast:
            for batch in loader:
                self.model.encode_image(batch.to(self.device)).cpu()

    def texts(self, texts):
        with self.autocast:
            for batch in self.tokenizer(texts).split(32):
                self.model.encode_text(batch.to(self.device)).cpu()


def loaded():
    """Our features, with the model loaded and its probes run."""
    from genecis_study.backbones.features import Features
    from genecis_study.backbones.views import CENTRE

    features = Features()
    features.texts(["loads the model"])
    features.space(CENTRE)
    return features


def pictures(paths):
    from genecis_study.files.pictures import Picture

    return [Picture(str(path)) for path in paths]


def best_of_halves(encode, paths):
    """The seconds for all `paths` at the rate of the faster half, since a shared machine's speed wanders."""
    return min(clock(encode, half) * len(paths) / len(half) for half in (paths[::2], paths[1::2]))


def scaled(work, sample, count):
    """The seconds that `work` would take for `count` items, at its rate on `sample`."""
    return clock(work, sample) * count / len(sample)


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
    return scaled(Plain().texts, texts[:128], len(texts))


def our_evaluation(data):
    start = time.perf_counter()
    from genecis_study import evaluate

    evaluate(data.templates, data.photos)
    return time.perf_counter() - start


def plain_evaluation(data):
    """Every photo of every template is encoded anew. A sample is timed."""
    from genecis_study.mining.templates import read_templates

    templates = [template for path in data.templates for template in read_templates(path)]
    shown = sum(2 + len(template.gallery) for template in templates)  # with the reference and the target
    start = time.perf_counter()
    plain = Plain()
    loading = time.perf_counter() - start
    texts = [template.condition for template in templates[:32]]
    return loading + scaled(plain.images, photos(data), shown) + scaled(plain.texts, texts, len(templates))


def cached_evaluation(data):
    """All five methods, with an untrained Combiner of the paper's size. The first call fills the cache."""
    from genecis_study import evaluate
    from genecis_study.backbones.features import Features
    from genecis_study.retrieval.checkpoints import write_checkpoint
    from genecis_study.retrieval.combiner import Combiner
    from genecis_study.retrieval.methods import LABELS

    encoder = Features().encoder
    weights = Combiner(DIM, HEAD_WIDTH).state_dict(prefix="combiner.")
    with scratch() as folder:
        checkpoint = folder / "combiner.safetensors"
        write_checkpoint(checkpoint, weights, model=encoder.name, revision=encoder.revision, dim=DIM, width=HEAD_WIDTH)
        evaluate(data.templates, data.photos, list(LABELS), checkpoint=checkpoint)
        return clock(evaluate, data.templates, data.photos, list(LABELS), checkpoint=checkpoint)


def our_step(paths, texts):
    """At the paper's batch size and width."""
    from genecis_study.backbones.features import Features
    from genecis_study.retrieval.config import Recipe
    from genecis_study.retrieval.examples import Examples
    from genecis_study.retrieval.training import Trainer

    triplets = np.random.default_rng(0).integers([len(paths), len(paths), len(texts)], size=(10 * BATCH, 3))
    trainer = Trainer(Examples(pictures(paths), texts, triplets), [], Features(), Recipe())
    return float(np.median([clock(trainer.step, step) for step in range(6)]))


def plain_step(paths, texts):
    """What encoding the step's 512 photos and 256 conditions adds, with frozen encoders. A sample is timed."""
    plain = Plain()
    return scaled(plain.images, paths[:32], 2 * BATCH) + scaled(plain.texts, texts[:32], BATCH)


def multiplication(inputs, weight, precision):
    """Make a function that multiplies `inputs` by `weight` at `precision`, and waits for the result."""
    import torch

    if precision == "int8":
        levels = (100 * inputs).byte()
        packed = torch.ops.onednn.qlinear_prepack((100 * weight).char(), None)
        weights = (packed, torch.ones(len(weight)), torch.zeros(len(weight)).long())  # with scales and zero points
        plain_output = (None, 1.0, 0, torch.float32, "none", [], "")  # no bias, scaling or activation
        return lambda: torch.ops.onednn.qlinear_pointwise(levels, 1.0, 0, *weights, *plain_output)
    if precision == "bf16":
        inputs = inputs.bfloat16()
        weight = weight.bfloat16()
    return lambda: (inputs @ weight.T)[0, 0].item()


def matmul(precision):
    """The seconds of one GFLOP at the best of the shapes that ViT-B has."""
    import torch

    from genecis_study.core.devices import best_device

    device = best_device()
    rows = VIT_TOKENS * (8 if device.type == "cpu" else 128)
    rates = []
    for inner, outer in VIT_LAYERS:
        inputs = torch.rand(rows, inner, device=device)
        multiply = multiplication(inputs, torch.rand(outer, inner, device=device), precision)
        gigaflop = 2 * rows * inner * outer / 1e9
        rates.append(min(clock(multiply) for _ in range(20)) / gigaflop)
    return min(rates)
