"""Train the miniature generator and its ablations from scratch, and make them the ones that the package ships."""

import shutil
from pathlib import Path

from genecis_study import run
from genecis_study.stitch.ablations import store_ablations
from genecis_study.stitch.config import Stage
from genecis_study.stitch.data import StitchData
from genecis_study.stitch.folders import shipped_folder

TEST_CASES = 252  # each held-out combination six times


def ship(stages: dict[Stage, Path]) -> None:
    """Store the finished pipeline, and what `shipped_folder` needs to put the earlier stages together."""
    shipped = shipped_folder()
    earlier = shipped / "earlier"
    shutil.copytree(stages["generator"], shipped, dirs_exist_ok=True)
    shutil.copytree(stages["pretrain"] / "unet", earlier / "unet", dirs_exist_ok=True)
    shutil.copytree(stages["distil"] / "adaptor", earlier / "adaptor", dirs_exist_ok=True)
    for stage in ("pretrain", "distil", "adaptor"):
        shutil.copy(stages[stage] / "history.json", earlier / f"{stage}.json")


if __name__ == "__main__":
    trained = run("demo", only="13", start="scratch", ablations="train", test_cases=TEST_CASES)
    ship(StitchData(trained).stages())
    store_ablations(trained.run_dir)
