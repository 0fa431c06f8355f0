"""Both trainers under `accelerate launch`, on two processes."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from genecis_study import train
from genecis_study.core.settings import Schedule, make_settings
from genecis_study.retrieval.checkpoints import read_checkpoint
from genecis_study.retrieval.training import Trainer
from genecis_study.stitch.stages import StageTrainer
from genecis_study.study.stitching import Stitching


def launch(*words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes", "2"]
    command += ["--main_process_port", str(port), *words]
    loopback = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def gradients(model):
    """The loss and gradients of one step of each trainer. An odd batch gives the processes unequal shares."""
    study, trainers = Stitching(make_settings("test", model=model, batch_size=15)), {}
    for finetune in (False, True):
        recipe = study.settings.recipe.model_copy(update={"finetune": finetune})
        trainers[f"finetune={finetune}"] = Trainer(study.examples(recipe), [], study.features, recipe)
    for stage in ("tilt", "pretrain"):
        network, loss, split, _, _ = study._task(stage)
        trainers[stage] = StageTrainer(network, loss, split, Schedule(4, 7, 1e-2), seed=0, chunk=3)
    found = {}
    for name, trainer in trainers.items():
        loss = trainer.gradients(0)
        found[name] = {key: one.grad for key, one in trainer.model.named_parameters() if one.grad is not None} | {
            "loss": torch.tensor(loss)
        }
    return found


def test_two_processes_give_the_loss_and_gradients_of_one(tiny, tmp_path):
    expected = gradients(tiny)
    launch(__file__, tiny, tmp_path)
    assert any(name.startswith("clip.visual") for name in expected["finetune=True"])
    for rank in (0, 1):
        for name, found in torch.load(tmp_path / f"{rank}.pt").items():
            largest = max(float(one.abs().max()) for key, one in expected[name].items() if key != "loss")
            torch.testing.assert_close(found, expected[name], rtol=1e-3, atol=1e-4 * largest)


@pytest.mark.parametrize("what", ["combiner", "compositor"])
def test_the_train_command_leaves_its_weights_where_the_study_finds_them(tiny, what, monkeypatch):
    command = Path(sys.executable).with_name("genecis-study")
    printed = launch("--no_python", command, "train", what, "--preset", "test", "-p", "model", tiny, "-p", "seed", "77")
    monkeypatch.setattr("genecis_study.core.loop.Loop.fit", None)
    (path,) = train(what, "test", model=tiny, seed=77)
    assert printed == f"{path}\n" and (
        read_checkpoint(path).model == tiny if what == "combiner" else (path / "unet").is_dir()
    )


if __name__ == "__main__":
    from accelerate import PartialState

    rank = PartialState(cpu=True, timeout=timedelta(minutes=5)).process_index
    torch.save(gradients(sys.argv[1]), Path(sys.argv[2], f"{rank}.pt"))
    torch.distributed.destroy_process_group()
