"""The compositor's stages and pipeline, with both generators."""

import json
import shutil

import pytest
import torch
from conftest import SD_SCHEDULE
from diffusers import AutoencoderKL, StableDiffusionInpaintPipeline, UNet2DConditionModel
from PIL import Image, ImageChops
from safetensors.torch import load_file

from genecis_study import Compositor, InputError, compose
from genecis_study.core.settings import Schedule, make_settings
from genecis_study.mining.scenes import cut_out
from genecis_study.stitch.adaptor import ContentAdaptor
from genecis_study.stitch.generator import as_tensor
from genecis_study.stitch.pairs import Distortion, Pair
from genecis_study.stitch.pipeline import StitchPipeline, read_pipeline
from genecis_study.stitch.scores import object_error, put_back
from genecis_study.stitch.sd import LatentGenerator, sd_parts
from genecis_study.stitch.stages import Split, StageTrainer
from genecis_study.stitch.subjects import open_subject
from genecis_study.study import runner
from genecis_study.study.stitch_records import record_colour, record_geometry, record_stages
from genecis_study.study.stitch_tables import colour_table, geometry_table
from genecis_study.study.stitching import Stitching


@pytest.fixture(scope="module", params=["small", "sd"])
def study(request, tiny, tmp_path_factory):
    given = {"sd_model": request.getfixturevalue("sd_folder").as_posix()} if request.param == "sd" else {}
    schedules = dict.fromkeys(["tilt", "pretrain", "distil", "adaptor", "generator"], (2, 2, 1e-2))
    return Stitching(
        make_settings(
            "test",
            model=tiny,
            generator=request.param,
            schedules=schedules,
            out=tmp_path_factory.mktemp("out"),
            **given,
        )
    )


def weights(folder, part):
    return load_file(*(folder / part).glob("*.safetensors"))


def same(one, other):
    return all(torch.equal(one[name], other[name]) for name in one)


def inputs(study, pipeline):
    pair = Pair(open_subject(study.objects.held_out[0], 256), Distortion(brightness=0.7))
    return [pair.scene(pipeline.generator.size, pipeline.generator.resample)[0]], [pair.guide()]


def test_each_stage_trains_its_own_part_and_no_other(study):
    distil, adaptor, generator = map(study.stage_folder, ["distil", "adaptor", "generator"])
    small = study.settings.generator == "small"
    start = study.stage_folder("pretrain") if small else type(distil)(study.settings.sd_model)
    assert same(weights(start, "unet"), weights(distil, "unet")) and weights(distil, "adaptor")["mlp.3.weight"].any()
    assert same(weights(distil, "unet"), weights(adaptor, "unet")) and not same(
        weights(distil, "adaptor"), weights(adaptor, "adaptor")
    )
    assert same(weights(adaptor, "adaptor"), weights(generator, "adaptor")) and not same(
        weights(adaptor, "unet"), weights(generator, "unet")
    )
    assert small or same(weights(start, "vae"), weights(generator, "vae"))


def test_the_pipeline_survives_saving_and_follows_its_seed_and_guidance(study, tmp_path):
    pipeline = read_pipeline(study.compositor)
    pipeline.save_pretrained(tmp_path)
    first = pipeline(*inputs(study, pipeline), steps=2, guidance=3, seed=1)
    again = StitchPipeline.from_pretrained(tmp_path)(*inputs(study, pipeline), steps=2, guidance=3, seed=1)
    assert torch.allclose(again, first, atol=1e-5)
    for change in [{"seed": 2}, {"guidance": 0}]:
        assert not torch.allclose(
            pipeline(*inputs(study, pipeline), **{"steps": 2, "guidance": 3, "seed": 1} | change), first
        )


def test_the_mask_is_applied_at_every_iteration(study):
    pipeline, seen = read_pipeline(study.compositor), []
    pipeline.unet.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[:2]))
    result = pipeline(*(given := inputs(study, pipeline)), steps=3, guidance=1)
    scenes = as_tensor(given[0], "cpu")
    known, outside = pipeline.generator.encode(scenes[:, :3], scenes), 1 - pipeline.generator.mask(scenes)
    noise = seen[0][0][:, : known.shape[1]]
    assert outside.any() and len(seen) == 3 and torch.equal(result * outside, known * outside)
    for channels, time in seen[1:]:
        kept = pipeline.scheduler.alphas_cumprod[time]
        expected = kept.sqrt() * known + (1 - kept).sqrt() * noise
        assert torch.allclose(channels[:, : known.shape[1]] * outside, expected * outside, atol=1e-5)


def test_a_trained_model_composes_within_the_edit_region(study):
    record_stages(study)
    background = Image.linear_gradient("L").resize((333, 201)).convert("RGB")
    result = compose(
        background, cut_out("🐕", 70), (100, 80, 160, 140), model=study.settings.run_dir / "compositor", steps=2
    )
    left, top, right, bottom = ImageChops.difference(result, background).getbbox()
    assert result.size == (333, 201) and 70 <= left <= 101 and top >= 50 and 159 <= right <= 190 and bottom <= 170


@pytest.mark.parametrize("study", ["sd"], indirect=True)
def test_sd_is_fed_and_sampled_as_diffusers_own_inpainting_is(study, sd_folder):
    ours, theirs = (
        read_pipeline(study.stage_folder("distil")),
        StableDiffusionInpaintPipeline.from_pretrained(sd_folder),
    )
    scenes, cutouts = inputs(study, ours)
    mask, seen = ours.generator.mask(as_tensor(scenes, "cpu")), []
    theirs.vae.quant_conv.bias.data[4:] = -100  # no variance, so that its samples are the modes that we take
    for pipeline in (ours, theirs):
        pipeline.unet.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][:1]))
    found = ours(scenes, cutouts, steps=1, guidance=5)
    hole = torch.nn.functional.interpolate(mask, 64)
    given = {
        "prompt_embeds": ours.embed(cutouts),
        "negative_prompt": "",
        "latents": seen[0][:, :4],
        "guidance_scale": 5,
    }
    expected = theirs(
        image=scenes[0].convert("RGB"), mask_image=hole, num_inference_steps=1, output_type="latent", **given
    ).images
    assert torch.allclose(seen[0], seen[-1], atol=1e-3) and torch.allclose(found * mask, expected * mask, atol=1e-3)
    with pytest.raises(InputError, match="three jobs at once"):
        compose(scenes[0], cutouts[0], (0, 0, 30, 30), model=Compositor(ours), shadow=0.5)


def test_shapes_fit_the_real_stable_diffusion(real_data, sd_folder):
    def config(folder, part):
        return json.loads(next((folder / part).glob("*config.json")).read_text())

    real = real_data / "sd15_inpainting_configs"
    text, narrow = config(real, "text_encoder"), config(sd_folder, "unet")
    widths = {"block_out_channels", "cross_attention_dim", "norm_num_groups", "sample_size", "_diffusers_version"}
    assert all(narrow[name] == value for name, value in config(real, "unet").items() if name not in widths)
    assert SD_SCHEDULE.items() <= config(real, "scheduler").items()
    with torch.device("meta"):
        generator = LatentGenerator(
            UNet2DConditionModel.from_config(config(real, "unet")), AutoencoderKL.from_config(config(real, "vae"))
        )
        adaptor = ContentAdaptor((257, 1024), (text["max_position_embeddings"], text["hidden_size"]), 1024)
        scenes, embedding = torch.zeros(2, 4, generator.size, generator.size), adaptor(torch.zeros(2, 257, 1024))
        noise = generator.denoise(
            generator.encode(scenes[:, :3], scenes), torch.zeros(2), embedding, generator.hint(scenes)
        )
    assert generator.size == 512 and embedding.shape == (2, 77, 768) and noise.shape == (2, 4, 64, 64)


def test_a_model_that_does_not_inpaint_is_refused(sd_folder, tmp_path):
    (tmp_path / "vae").symlink_to(sd_folder / "vae")
    UNet2DConditionModel.from_config(
        UNet2DConditionModel.load_config(sd_folder / "unet"), in_channels=4
    ).save_pretrained(tmp_path / "unet")
    with pytest.raises(InputError, match="not an inpainting model"):
        sd_parts(tmp_path)


@pytest.mark.parametrize("stage", ["tilt", "pretrain", "distil", "adaptor", "generator"])
def test_an_interrupted_stage_ends_with_the_same_weights(tiny, stage, monkeypatch, capsys):
    study, step = Stitching(make_settings("test", model=tiny, stage=stage, stage_steps=4)), StageTrainer.step
    folder = study.stage_folder(stage)
    expected = {path: path.read_bytes() for path in folder.rglob("*.*")}
    shutil.rmtree(folder)

    def stopping(trainer, number):
        if number == 2:
            raise KeyboardInterrupt
        return step(trainer, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StageTrainer, "step", stopping)
        study.stage_folder(stage)
    assert {path: path.read_bytes() for path in study.stage_folder(stage).rglob("*.*")} == expected
    assert "Resuming after step 2" in capsys.readouterr().err


def test_a_batch_in_chunks_has_the_gradient_of_the_whole():
    gradients = []
    for chunk in (3, 8):
        torch.nn.init.ones_((line := torch.nn.Linear(1, 1, bias=False)).weight)
        loss = lambda part, _, line=line: line(torch.tensor(part)[:, None]).square().mean()  # noqa: E731
        sum(StageTrainer(line, loss, Split([1.0, 2.0, 3.0], []), Schedule(1, 8, 0.1), 0, chunk).losses(0)).backward()
        gradients.append(line.weight.grad.item())
    assert gradients[0] == pytest.approx(gradients[1]) and gradients[0] > 2


def test_the_generator_learns_to_undo_a_shift_and_the_tool_applies_it(tiny, monkeypatch):
    monkeypatch.setattr(Pair, "draw", lambda photo, _: Pair(photo, Distortion(brightness=0.7)))
    study = Stitching(make_settings("test", model=tiny, stage="pretrain", stage_steps=48, stage_batch_size=8))
    model, photo = Compositor(study.stage_folder("pretrain")), open_subject(study.test_objects[0], 256)
    results = [put_back(model, photo, Distortion(brightness=0.7), harmonise=one, guidance=0) for one in (0, 1)]
    assert object_error(results[1], photo) < 0.3 * object_error(results[0], photo)


@pytest.mark.parametrize("study", ["small"], indirect=True)
def test_the_tables_have_a_row_for_each_stage(study):
    record_colour(study)
    record_geometry(study)
    shown = colour_table(study.settings)
    assert len(shown) == 7 and shown.loc["Copy-paste", "correct objects"] == "0 [0, 0]"
    assert "rendered scenes; preset test" in geometry_table(study.settings).columns.name
    assert "\n'+ stage 1" in (study.settings.figure_dir / "colour.csv").read_text()  # not a formula


@pytest.mark.parametrize("study", ["small"], indirect=True)
@pytest.mark.parametrize("damage", ["cut", "gone", "pickle", "format"])
def test_a_damaged_model_folder_is_named(study, tmp_path, damage):
    folder = shutil.copytree(study.compositor, tmp_path / "model")
    (file,) = (folder / "unet").glob("*.safetensors")
    if damage == "format":
        (folder / "model_index.json").write_text('{"format": "genecis_study.compositor/2"}')
    elif damage == "cut":
        file.write_bytes(file.read_bytes()[:5000])
    else:
        if damage == "pickle":
            torch.save(load_file(file), file.with_suffix(".bin"))
        file.unlink()
    with pytest.raises(InputError, match=str(folder)):
        Compositor(folder)


def test_a_changed_mask_never_gives_a_stale_model(scenes, tmp_path, tiny):
    folder = shutil.copytree(scenes / "rendered", tmp_path / "objects")
    before = Stitching(make_settings("test", model=tiny, objects=folder)).stage_key("generator")
    shutil.copy(folder / "masks" / "test_0001_mask.png", folder / "masks" / "test_0002_mask.png")
    assert Stitching(make_settings("test", model=tiny, objects=folder)).stage_key("generator") != before
    with pytest.raises(InputError, match="cannot be both"):
        Stitching(make_settings("test", objects=folder, test_objects=folder)).stage_key("tilt")


def test_a_data_folder_without_masks_runs_the_rest_of_the_study(cli, tmp_path, monkeypatch):
    notebooks = runner.study_notebooks("10")
    monkeypatch.setattr(runner, "study_notebooks", lambda _: notebooks)
    runner.run("small", data=tmp_path, out=tmp_path)
    status, _, err = cli("run", "--preset", "small", "--data", tmp_path, "--out", tmp_path, "--only", "10")
    assert status == 1 and "duts does not exist" in err
