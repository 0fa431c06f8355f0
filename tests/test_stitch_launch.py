"""The compositor's trainer under `accelerate launch`, on two processes."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
from test_launch import launch

from genecis_study.core.run import make_run
from genecis_study.stitch.config import Schedule
from genecis_study.stitch.data import StitchData
from genecis_study.stitch.folders import read_pipeline
from genecis_study.stitch.pairs import spoil
from genecis_study.stitch.stages import StageTrainer


def gradients():
    """The loss and gradients of one step of stages 2 and 3. An odd batch gives the processes unequal shares."""
    found = {}
    for stage in ("adaptor", "generator"):
        task = StitchData(make_run("test")).task(stage, spoil)._replace(schedule=Schedule(4, 7, 1e-2), chunk=3)
        trainer = StageTrainer(read_pipeline("mini"), task)
        found[stage] = trainer.gradients(0), {name: weight.grad for name, weight in trainer.model.named_parameters()}
    return found


def test_two_processes_give_the_loss_and_gradients_of_one(tmp_path):
    expected = gradients()
    launch(__file__, tmp_path)
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-3, atol=1e-5)


def test_the_train_command_leaves_its_weights_where_the_study_finds_them(tmp_path):
    command = Path(sys.executable).with_name("genecis-study")
    printed = launch(
        "--no_python", command, "train", "compositor", "--preset", "test", "--out", tmp_path, "-p", "seed", "77"
    )
    run = make_run("test", out=tmp_path, seed=77)
    assert printed == f"{run.run_dir / 'compositor'}\n"
    weights = Path("unet", "diffusion_pytorch_model.safetensors")
    # One process would split the batch in other chunks, with other noise, so equal weights come from the cache.
    assert (StitchData(run).compositor() / weights).read_bytes() == (run.run_dir / "compositor" / weights).read_bytes()


if __name__ == "__main__":
    from accelerate import PartialState

    rank = PartialState(cpu=True, timeout=timedelta(minutes=5)).process_index
    torch.save(gradients(), Path(sys.argv[1], f"{rank}.pt"))
    torch.distributed.destroy_process_group()
