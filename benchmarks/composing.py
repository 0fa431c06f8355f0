"""Composing at 512 pixels: ours, and the cost of Stable Diffusion's denoiser."""

import random
import statistics

from harness import clock


def our_compose():
    """Leaning objects, so that they have to be turned."""
    from genecis_study import Compositor, compose
    from genecis_study.mining.scenes import cut_out, render_scene

    background, model = render_scene(random.Random(0)).backdrop.resize((512, 512)), Compositor()
    objects = [cut_out("🚌", 400).rotate(angle, expand=True) for angle in range(10, 19)]
    return statistics.median(clock(compose, background, one, (150, 250, 350, 450), model=model) for one in objects)


def stable_diffusion():
    """50 guided steps of the inpainting UNet with random weights, less its VAE and text encoder. One step is timed."""
    import torch
    from diffusers import UNet2DConditionModel

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    unet = UNet2DConditionModel(sample_size=64, in_channels=9, cross_attention_dim=768).to(device).type(dtype).eval()
    latents, prompts = (torch.randn(2, *shape).to(device, dtype) for shape in [(9, 64, 64), (77, 768)])
    with torch.inference_mode():
        return 50 * min(clock(lambda: unet(latents, 500, prompts).sample.cpu()) for _ in range(2))
