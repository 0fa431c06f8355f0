import json
import os
import random
import string
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
os.environ["GENECIS_DEVICE"] = "cpu"  # test_devices.py has the GPUs
os.environ["IN_TEST"] = "1"  # as nbdev sets it: settings.ini is ignored


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GENECIS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GENECIS_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def real_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs real photos and annotations in ../shared/data")
    return folder


def save_model(folder, vision):
    """The name of a real open_clip model with small random weights."""
    import open_clip
    import torch
    from safetensors.torch import save_file

    text = {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1}
    config = {"embed_dim": 16, "vision_cfg": {"image_size": 32} | vision, "text_cfg": text}
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), {"layers": 2, "width": 32, "head_width": 16, "patch_size": 8})


SD_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "clip_sample": False}
SD_SCHEDULE |= {"set_alpha_to_one": False, "steps_offset": 1}


@pytest.fixture(scope="session")
def sd_folder(tmp_path_factory):
    """Stable Diffusion inpainting with its real VAE, and a narrow random UNet and text encoder."""
    import torch
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionInpaintPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    folder = tmp_path_factory.mktemp("sd")
    torch.manual_seed(0)
    words = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(letter + end for letter in string.ascii_lowercase for end in ("", "</w>")),
    ]
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    StableDiffusionInpaintPipeline(
        vae=AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse"),
        text_encoder=CLIPTextModel(CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **sizes)),
        tokenizer=CLIPTokenizer({word: number for number, word in enumerate(words)}, [], model_max_length=77),
        unet=UNet2DConditionModel(8, 9, block_out_channels=(16, 16, 32, 32), norm_num_groups=4, cross_attention_dim=24),
        scheduler=DDIMScheduler(**SD_SCHEDULE),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A rendered data folder, which tests must not change."""
    from genecis_study.mining.scenes import render_data

    folder = tmp_path_factory.mktemp("scenes")
    render_data(folder, scenes=90, n_templates=20, distractors=(2, 1))
    return folder


@pytest.fixture
def album(tmp_path):
    """A folder of six different photos."""
    from genecis_study.mining.scenes import render_scene

    (tmp_path / "album").mkdir()
    for number in range(6):
        render_scene(random.Random(number)).image.save(tmp_path / "album" / f"{number}.png")
    return tmp_path / "album"


@pytest.fixture
def cli(capsys):
    """Runs a command, and gives its status, stdout and stderr."""
    from genecis_study.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def server(monkeypatch):
    """A loopback server that plays the faults in `server.faults`, one a request, and then behaves."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = server.faults.pop(0) if server.faults else None
            start = 0 if fault == "no ranges" else int(self.headers["Range"][6:-1])
            server.starts.append(start)
            body = bytes(len(server.body)) if fault == "wrong" else server.body[start:]
            self.send_response(503 if fault == "503" else 206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:200_000] if fault == "cut" else b"" if fault == "503" else body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr("genecis_study.files.downloads.sleep", lambda seconds: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.faults, server.starts = bytes(range(256)) * 2000, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def released(tiny, tmp_path):
    """A head and a backbone in the authors' layout, and the two networks."""
    import torch

    from genecis_study.backbones.features import Features
    from genecis_study.retrieval.combiner import Combiner

    torch.manual_seed(1)
    clip = Features(tiny).encoder.network
    for parameter in clip.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    layers = {"text_projection_layer": (40, 16), "image_projection_layer": (40, 16), "combiner_layer": (80, 80)}
    layers |= {"output_layer": (16, 80), "dynamic_scalar.0": (80, 80), "dynamic_scalar.3": (1, 80)}
    head = {
        f"{name}.{part}": 0.2 * torch.randn(size)
        for name, shape in layers.items()
        for part, size in [("weight", shape), ("bias", shape[:1])]
    }
    for name, state in [("head", head), ("backbone", clip.state_dict())]:
        torch.save({f"module.{key}": value for key, value in state.items()}, tmp_path / f"{name}.pt")
    (combiner := Combiner(16, 40).eval()).load_state_dict(head)
    return tmp_path / "head.pt", tmp_path / "backbone.pt", combiner, clip
