"""Judging ObjectStitch: the exact scores, the baselines, and the folders that other methods join by."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import genecis_study
from genecis_study import InputError, compose_batch
from genecis_study.core.records import load_records
from genecis_study.core.run import make_run
from genecis_study.files.pictures import open_picture
from genecis_study.report.sections import read_sections
from genecis_study.stitch import ablations, world
from genecis_study.stitch.baselines import SDEDIT_NOISE, caption_driven, comparison_table, metric_claims, poisson
from genecis_study.stitch.comparison import Comparer
from genecis_study.stitch.folders import shipped_folder
from genecis_study.stitch.known_cases import composites, rendered_cases
from genecis_study.stitch.scores import copy_paste, outline_and_colour, recognise, score, score_case
from genecis_study.stitch.scoring_data import Model, ScoringData
from genecis_study.surveying.trials import read_trials


def test_the_rule_names_what_is_drawn_and_not_what_was_asked_for():
    rng = np.random.default_rng(0)
    scene = world.random_scene(rng)
    for thing in [*world.things()[::7], None]:
        noisy = rng.normal(world.render(scene, thing), 10).clip(0, 255).astype(np.uint8)
        assert recognise(Image.fromarray(noisy), scene) == thing


def test_outline_and_colour_on_two_bars():
    empty = np.zeros((4, 8, 3))
    true = empty.copy()
    true[:, :4] = (100, 100, 100)
    drawn = empty.copy()
    drawn[:, 2:6] = (103, 104, 100)
    assert outline_and_colour(drawn, true, empty) == pytest.approx((100 * 2 / 6, 5))
    assert outline_and_colour(empty, true, empty) == pytest.approx((0, 100 * 3**0.5))


def test_each_score_answers_to_its_own_fault():
    case = rendered_cases("validation", 2).cases[0]

    def faults(picture):
        scores = score_case(case, picture)
        perfect = {"error": 0, "right": True, "outline": 100, "colour": 0, "shadow": 0, "changed outside": 0}
        return {name for name, value in perfect.items() if abs(scores[name] - value) > 0.9}

    truth = open_picture(case.truth)
    assert faults(truth) == set()
    assert faults(world.render(case.scene, case.thing, shadow=False)) - {"error", "outline", "colour"} == {"shadow"}
    scratched = truth.copy()
    ImageDraw.Draw(scratched).line((0, 0, 4, 0), "black")
    assert faults(scratched) == {"changed outside"} and score_case(case, scratched)["changed outside"] == 5
    other = case.thing._replace(colour="white" if case.thing.colour != "white" else "red")
    assert {"right", "colour"} <= faults(world.render(case.scene, other)) <= {"right", "colour", "outline", "error"}


def test_the_pasting_baselines_on_a_flat_tile():
    wall = Image.new("RGB", (20, 20), "navy")
    tile = Image.new("RGBA", (4, 2), "gold")
    expected = wall.copy()
    expected.paste("gold", (6, 10, 14, 14))
    assert copy_paste(wall, tile, (6, 6, 14, 14)) == expected
    assert poisson(wall, tile, (6, 6, 14, 14)) == wall, "a flat object has no gradients to keep"


def test_the_caption_baseline_never_looks_at_the_object_and_sdedit_does():
    first, second = world.world_cases("validation", 2)
    model = Model(shipped_folder("pretrain"))

    def with_each_object(compositor):
        return [compositor(first.background, case.cutout, first.box) for case in (first, second)]

    told, told_again = with_each_object(caption_driven(model, lambda _: "a green cactus"))
    assert told == told_again and recognise(told, first.scene) == ("cactus", "green")
    edited, edited_again = with_each_object(caption_driven(model, lambda _: "a green cactus", SDEDIT_NOISE))
    assert edited != edited_again


def test_the_stored_ablations_are_those_of_the_shipped_weights():
    stored = {record.name: record for record in ablations.stored_ablations()}
    assert tuple(stored) == ablations.ABLATIONS
    assert len({record.parameters["weights"] for record in stored.values()}) == len(stored)
    cases = rendered_cases("test", 3).cases
    for name, stage in [(ablations.COMPLETE, "generator"), (ablations.NO_GENERATOR_TUNING, "adaptor")]:
        assert stored[name].parameters["weights"] == ablations.weights_hash(shipped_folder(stage))
        again = score(cases, Model(shipped_folder(stage)).compositor())
        for score_name, values in again.items():  # bf16 and fp32 draw slightly different pictures
            assert values == pytest.approx(stored[name].numbers[score_name][:3], rel=0.15, abs=0.5), score_name


def test_a_model_that_cannot_be_scored_is_named(tmp_path):
    with pytest.raises(InputError, match="is not the folder of a model"):
        ScoringData(make_run("test", compositor=tmp_path)).models  # noqa: B018
    with pytest.raises(InputError, match="set the parameter generator to mini"):
        ScoringData(make_run("test", compositor="shipped", generator="sd")).models  # noqa: B018
    with pytest.raises(InputError, match="lack the model no_distil"):
        ablations.ablated_models(ScoringData(make_run("test")).training, tmp_path)


def test_a_reader_s_edit_is_scored_beside_the_stock_model(tmp_path):
    def spoil(cutout, rng):
        return cutout.rotate(180)

    earlier = make_run("test", out=tmp_path)
    earlier.notebook = "10_stitch_pairs"
    earlier.declare("stitch.pairs", spoil)
    scoring = ScoringData(make_run("test", out=tmp_path))
    stock, edited = scoring.models
    assert (stock.name, edited.name) == ("Ours", "Ours (edited in 10)") and edited.name in scoring.describe()
    cases = scoring.case_set().cases
    assert score(cases, stock.model.compositor())["error"] != score(cases, edited.model.compositor())["error"]


def test_an_outside_method_joins_by_its_folder(tiny, tmp_path):
    perfect = tmp_path / "Perfect"
    run = make_run("test", model=tiny, out=tmp_path, outside=f"{perfect}, {tmp_path / 'Plain'}")
    comparer = Comparer(ScoringData(run))
    pasted = comparer.record("Copy-paste", composites(comparer.cases, copy_paste))
    inputs = run.run_dir / "compositing" / "inputs"
    compose_batch(inputs / "cases.csv", tmp_path / "Plain", geometry=0, harmonise=0, shadow=0)
    perfect.mkdir()
    for truth in inputs.glob("*_truth.png"):
        Image.open(truth).save(perfect / f"{truth.name[:4]}.webp", lossless=True)
    outside = {name: comparer.record(name, results) for name, results in comparer.outside_results([]).items()}
    cells = comparison_table([pasted, *outside.values()]).cells
    assert cells.loc["Perfect, whole", "DINOv2 identity"].startswith("100.0")
    assert cells.loc["Perfect, crop", "FD-DINOv2"] == "0.0" != cells.loc["Plain, crop", "FD-DINOv2"]
    assert cells.loc["Plain, crop", "FID"] == "not run"
    assert (inputs.parent / "results" / "Perfect" / "0002.png").is_file()

    def verdicts(ours, rival):
        roles = {"Ours": ours, "Caption-driven": rival, "SDEdit": pasted}
        claims = metric_claims([record.model_copy(update={"name": name}) for name, record in roles.items()])
        return [claim.finding.holds for claim in claims if "CLIP image" in claim.text]

    assert verdicts(outside["Perfect"], pasted) == [True, True]
    assert verdicts(pasted, outside["Perfect"]) == [False, False]

    with pytest.raises(InputError, match="There is a method called Perfect already"):
        comparer.outside_results(taken=["perfect"])
    (perfect / "0002.webp").unlink()
    with pytest.raises(InputError, match=r"lacks the results 0002\.png"):
        comparer.outside_results([])


def test_stable_diffusion_is_scored_on_photos_by_the_same_notebooks(tiny, sd_folder, tmp_path):
    for number in ("13", "14"):
        run = genecis_study.run("test", number, model=tiny, out=tmp_path, generator="sd", sd_model=str(sd_folder))
    ours = next(record for record in load_records(run, "baselines") if record.name == "Ours")
    assert set(ours.numbers) == {"error", "error of copy-paste"} and "miniature" not in ours.data
    sections = {section.kind: section for section in read_sections(run)}
    assert "rule" not in sections and "captions picked by CLIP, not BLIP" in sections["comparison"].caption
    assert all("miniature" in claim.finding.text for claim in sections["ablations"].claims)
    assert len(read_trials(run.run_dir / "compositing")) == 2 * 6 * 2  # questions, baselines and cases


def test_the_dry_run_lists_the_metrics_and_touches_nothing(cli, tmp_path):
    status, out, _ = cli("run", "--preset", "paper", "--dry-run", "--data", tmp_path, "--out", tmp_path)
    assert status == 0 and not list(tmp_path.iterdir())
    for words in ["blip-image-captioning", "dinov2-small", "FID and LPIPS", "stable-diffusion", "Disk: about"]:
        assert words in out
