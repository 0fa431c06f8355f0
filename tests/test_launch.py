"""The Combiner's trainer under `accelerate launch`, on two processes."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch

from genecis_study import train
from genecis_study.core.run import make_run
from genecis_study.retrieval.checkpoints import read_checkpoint
from genecis_study.retrieval.combiners import recipes
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.training import Trainer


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
    """The loss and gradients of one step in each mode. An odd batch gives the processes unequal shares."""
    found = {}
    for precision, finetune in [("fp32", False), ("fp32", True), ("bf16", False), ("bf16", True)]:
        with mock.patch.dict(os.environ, GENECIS_PRECISION=precision):
            data = RetrievalData(make_run("test", model=model, batch_size=15))
            (recipe,) = recipes(data.run, finetune=finetune)
            trainer = Trainer(data.examples(data.captions.triplets(), recipe), [], data.features, recipe)
            loss = trainer.gradients(0)
        named = {name: weight.grad for name, weight in trainer.model.named_parameters() if weight.grad is not None}
        found[precision, finetune] = loss, named
    return found


def test_two_processes_give_the_loss_and_gradients_of_one(tiny, tmp_path):
    expected = gradients(tiny)
    launch(__file__, tiny, tmp_path)
    for rank in (0, 1):
        for (precision, finetune), (loss, found) in torch.load(tmp_path / f"{rank}.pt").items():
            one_loss, one_gradients = expected[precision, finetune]
            assert any(name.startswith("clip.visual") for name in found) == finetune
            # An encoder in bf16 rounds each process's sum over its share to 8 bits, so the total differs in the last.
            tolerance = 2**-6 if precision == "bf16" and finetune else 1e-4
            largest = max(float(gradient.abs().max()) for gradient in one_gradients.values())
            assert loss == pytest.approx(one_loss, rel=tolerance)
            torch.testing.assert_close(found, one_gradients, rtol=1e-3, atol=tolerance * largest)


def test_the_train_command_leaves_its_weights_where_the_study_finds_them(tiny):
    command = [Path(sys.executable).with_name("genecis-study"), "train", "combiner", "--preset", "test"]
    printed = launch("--no_python", *command, "-p", "model", tiny, "-p", "seed", "77")
    written = Path(printed.strip()).stat().st_mtime_ns
    (path,) = train("combiner", "test", model=tiny, seed=77)
    assert printed == f"{path}\n" and path.stat().st_mtime_ns == written and read_checkpoint(path).model == tiny


if __name__ == "__main__":
    from accelerate import PartialState

    rank = PartialState(cpu=True, timeout=timedelta(minutes=5)).process_index
    torch.save(gradients(sys.argv[1]), Path(sys.argv[2], f"{rank}.pt"))
    torch.distributed.destroy_process_group()
