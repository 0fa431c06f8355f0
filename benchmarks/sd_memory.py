"""Measure the memory of each stage with Stable Diffusion's real architecture and random weights.

    python benchmarks/sd_memory.py FOLDER [CHUNK]

FOLDER holds the config.json of the inpainting model's unet/, vae/ and text_encoder/, and its scheduler/.
Without a GPU, it gives the process's peak so far, and every stage takes one chunk a step.
"""

import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from torch import Tensor
from transformers import CLIPTextConfig, CLIPTextModel, CLIPVisionConfig, CLIPVisionModel

from genecis_study.core.devices import best_device
from genecis_study.stitch.adaptor import ContentAdaptor
from genecis_study.stitch.config import DEFAULT_CHUNKS, FULL_SCHEDULES
from genecis_study.stitch.pipeline import StitchPipeline
from genecis_study.stitch.sources import Pair, Source
from genecis_study.stitch.stages import Task
from genecis_study.stitch.tokens import Encoders
from genecis_study.stitch.training import try_stage

VIT_L_14 = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
AT_ONCE = 64  # as in `Encoders`


@dataclass
class NoiseSource(Source):
    """Random pairs, encoded by networks of the real sizes."""

    image_tower: Any
    text_encoder: Any
    clip_text_tower: Any  # is never used, but open_clip keeps it in memory

    def draw(self, rng: np.random.Generator) -> Pair:
        picture = rng.integers(256, size=(512, 512, 3), dtype=np.uint8)
        return Pair(picture, np.array([128.0, 128, 384, 384]), picture[:224, :224].copy(), "")

    @torch.no_grad()
    def tokens(self, guides: Tensor) -> Tensor:
        parts = (guides.to(best_device()).permute(0, 3, 1, 2) / 255).split(AT_ONCE)
        return torch.cat([self.image_tower(part).last_hidden_state.float() for part in parts])

    @torch.no_grad()
    def embeddings(self, captions: Sequence[str]) -> Tensor:
        tokens = torch.ones(len(captions), 77, dtype=torch.long, device=best_device())
        states: Tensor = self.text_encoder(tokens).last_hidden_state
        return states.float()


def main(folder: Path, chunk: int) -> None:
    text = CLIPTextConfig.from_pretrained(folder / "text_encoder")
    with best_device():
        unet = UNet2DConditionModel.from_config(UNet2DConditionModel.load_config(folder / "unet"))
        vae = AutoencoderKL.from_config(AutoencoderKL.load_config(folder / "vae"))
        adaptor = ContentAdaptor((257, 1024), (77, 768), 1024)
        image_tower = CLIPVisionModel(CLIPVisionConfig(patch_size=14, **VIT_L_14))
        source = NoiseSource(Encoders("random"), image_tower, CLIPTextModel(text), CLIPTextModel(text))
    pipeline = StitchPipeline(unet, adaptor, DDIMScheduler.from_pretrained(folder, subfolder="scheduler"), vae)
    print(f"{best_device()}, a UNet of {unet.num_parameters() / 1e6:.0f}M parameters")
    for stage, schedule in FULL_SCHEDULES["sd"].items():
        at_once = DEFAULT_CHUNKS["distil"] if stage == "distil" else chunk
        if best_device().type != "cuda":
            at_once = chunk
            schedule = schedule._replace(batch_size=chunk)
        task = Task(stage, schedule, source, source, held_out_pairs=at_once, chunk=at_once, checkpointing=True, seed=0)
        gibibytes = try_stage(pipeline, task) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{stage}: {at_once} pairs at once, {gibibytes:.1f} GiB", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else DEFAULT_CHUNKS["sd"])
