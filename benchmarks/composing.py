"""Composing at 512 pixels: ours, and the cost of Stable Diffusion's denoiser."""

import random
import statistics

from harness import clock


def our_compose():
    """The median time of the usual composite, with the networks loaded."""
    from genecis_study import Compositor, compose
    from genecis_study.mining.scenes import cut_out, render_scene

    background = render_scene(random.Random(0)).backdrop.resize((512, 512))
    bus = cut_out("🚌", 400)
    model = Compositor()
    return statistics.median(clock(compose, background, bus, (150, 250, 350, 450), model=model) for _ in range(9))


def stable_diffusion():
    """50 guided steps of the inpainting UNet with random weights, less its VAE and text encoder. One step is timed."""
    import torch
    from diffusers import UNet2DConditionModel

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float16 if device == "cuda" else torch.float32
    unet = UNet2DConditionModel(sample_size=64, in_channels=9, cross_attention_dim=768).to(device).type(dtype).eval()
    latents = torch.randn(2, 9, 64, 64).to(device, dtype)
    prompts = torch.randn(2, 77, 768).to(device, dtype)
    with torch.inference_mode():
        return 50 * min(clock(lambda: unet(latents, 500, prompts).sample.cpu()) for _ in range(2))
