"""The compositor's stages and pipeline, with both generators."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SD_SCHEDULE
from diffusers import AutoencoderKL, StableDiffusionInpaintPipeline, UNet2DConditionModel
from PIL import Image, ImageChops
from safetensors.torch import load_file

from genecis_study import InputError
from genecis_study.core.errors import MissingDataError
from genecis_study.core.keys import key_of
from genecis_study.core.run import make_run
from genecis_study.core.variants import Edit, Variant
from genecis_study.files.pictures import Picture
from genecis_study.stitch import stages, world
from genecis_study.stitch.adaptor import ContentAdaptor
from genecis_study.stitch.compositor import from_pipeline
from genecis_study.stitch.config import FULL_SCHEDULES, STAGES
from genecis_study.stitch.data import EDITABLE, StitchData, train_compositor
from genecis_study.stitch.folders import read_pipeline, shipped_folder
from genecis_study.stitch.generator import Generator, as_pictures
from genecis_study.stitch.pairs import spoil
from genecis_study.stitch.pipeline import StitchPipeline
from genecis_study.stitch.sd import sd_parts
from genecis_study.stitch.sources import CaptionedSource
from genecis_study.stitch.stages import StageTrainer
from genecis_study.stitch.training import read_history

STORED = Path(__file__).parent / "stored" / "v1"
SCENE = Image.linear_gradient("L").resize((64, 64)).convert("RGB")
OBJECT = Image.new("RGBA", (32, 32), "red")
BOX = (16, 16, 48, 48)


def from_scratch(model, **parameters):
    return StitchData(make_run("test", model=model, start="scratch", **parameters))


@pytest.fixture(scope="module", params=["mini", "sd"])
def data(request, tiny, tmp_path_factory):
    given = {"sd_model": request.getfixturevalue("sd_folder").as_posix()} if request.param == "sd" else {}
    schedules = dict.fromkeys(STAGES, (2, 2, 1e-2))
    return from_scratch(tiny, generator=request.param, schedules=schedules, out=tmp_path_factory.mktemp("out"), **given)


@pytest.fixture(scope="module")
def folders(data):
    return data.stages()


def weights(folder, part):
    return load_file(*(folder / part).glob("*.safetensors"))


def same(first, second, part):
    before, after = weights(first, part), weights(second, part)
    return all(torch.equal(before[name], after[name]) for name in before)


def as_batch(picture):
    return as_pictures(torch.from_numpy(np.array(picture))[None])


def inputs_of_unet(pipeline):
    seen = []
    pipeline.unet.register_forward_pre_hook(lambda _, arguments: seen.append(arguments))
    return seen


def test_each_stage_trains_its_own_part_and_no_other(data, folders):
    pretrain, distil, adaptor, generator = folders.values()
    assert same(pretrain, distil, "unet") and not same(pretrain, distil, "adaptor")
    assert same(distil, adaptor, "unet") and not same(distil, adaptor, "adaptor")
    assert same(adaptor, generator, "adaptor") and not same(adaptor, generator, "unet")
    if not data.is_mini:
        original = Path(data.config.sd_model)
        assert same(original, pretrain, "unet") and same(original, generator, "vae")


def test_the_pipeline_survives_saving_and_follows_its_seed_and_guidance(folders, tmp_path):
    def compose(pipeline, **change):
        return from_pipeline(pipeline, **{"steps": 2, "guidance": 3, "seed": 1} | change)(SCENE, OBJECT, BOX).tobytes()

    pipeline = read_pipeline(folders["generator"])
    pipeline.save_pretrained(tmp_path)
    first = compose(pipeline)
    assert compose(StitchPipeline.from_pretrained(tmp_path)) == first
    assert first not in (compose(pipeline, seed=2), compose(pipeline, guidance=0))


def test_the_mask_is_applied_at_every_iteration(folders):
    pipeline = read_pipeline(folders["generator"])
    seen = inputs_of_unet(pipeline)
    pipeline([SCENE], [OBJECT], [BOX], steps=3, guidance=1)
    known = pipeline.generator.encode(as_batch(SCENE))
    channels = known.shape[1]
    noise = seen[0][0][:, :channels]
    outside = 1 - seen[0][0][:, channels : channels + 1]
    assert outside.any() and len(seen) == 3
    for given, time, _ in seen[1:]:
        kept = pipeline.scheduler.alphas_cumprod[time]
        expected = kept.sqrt() * known + (1 - kept).sqrt() * noise
        assert torch.allclose(given[:, :channels] * outside, expected * outside, atol=1e-4)


def test_the_generator_learns_of_the_object_through_the_adaptor_alone(folders):
    pipeline = read_pipeline(folders["generator"])
    seen = inputs_of_unet(pipeline)
    occupied = SCENE.copy()
    occupied.paste("blue", BOX)
    pipeline([SCENE], [OBJECT], [BOX], steps=1, guidance=1)
    pipeline([occupied], [Image.new("RGBA", (9, 30), "green")], [BOX], steps=1, guidance=1)
    (first_channels, _, first_embedding), (second_channels, _, second_embedding) = seen
    assert torch.equal(first_channels, second_channels) and not torch.equal(first_embedding, second_embedding)


@pytest.mark.parametrize("box", [(100, 80, 160, 140), (-20, 150, 40, 230), (200, 10, 201, 190)])
def test_a_trained_model_composes_within_the_edit_region(data, box):
    (folder,) = train_compositor(data.run)
    pipeline = read_pipeline(folder)
    background = Image.linear_gradient("L").resize((333, 201)).convert("RGBA")
    result = from_pipeline(pipeline, steps=1, guidance=1)(background, OBJECT, box)
    left, top, right, bottom = ImageChops.difference(result, background).convert("RGB").getbbox()
    region = pipeline.edit_region(box, background.size)
    assert folder == data.run.run_dir / "compositor" and (result.size, result.mode) == (background.size, "RGBA")
    assert region[0] <= left <= max(box[0], 0) and region[1] <= top <= box[1]
    assert box[2] <= right <= region[2] and min(box[3], 201) <= bottom <= region[3]
    with pytest.raises(InputError, match="holds no pixel"):
        pipeline([background], [OBJECT], [(400, 0, 420, 20)])


@pytest.mark.parametrize("data", ["sd"], indirect=True)
def test_sd_is_fed_and_sampled_as_diffusers_own_inpainting_is(data, folders, sd_folder):
    ours = read_pipeline(folders["distil"])
    theirs = StableDiffusionInpaintPipeline.from_pretrained(sd_folder)
    theirs.vae.quant_conv.bias.data[4:] = -100  # no variance, so that its samples are the modes that we take
    ours_saw, theirs_saw = inputs_of_unet(ours), inputs_of_unet(theirs)
    noise, embedding = torch.randn(1, 4, 8, 8), ours.embed([OBJECT])
    found = ours.sample(as_batch(SCENE), torch.tensor([BOX]), embedding, noise, steps=1, guidance=5)
    hole = torch.zeros(1, 1, 64, 64)
    hole[..., 8:56, 8:56] = 1
    given = {"prompt_embeds": embedding, "negative_prompt": "", "latents": noise, "guidance_scale": 5}
    expected = theirs(image=SCENE, mask_image=hole, num_inference_steps=1, output_type="latent", **given).images
    assert torch.allclose(ours_saw[0][0], theirs_saw[0][0][:1], atol=1e-3)
    assert torch.allclose(found[..., 1:7, 1:7], expected[..., 1:7, 1:7], atol=1e-3)
    assert torch.allclose(ours.embed_captions(["a dog"]), theirs.encode_prompt("a dog", "cpu", 1, False)[0], atol=1e-5)


def test_shapes_fit_the_real_stable_diffusion(real_data, sd_folder):
    def config(folder, part):
        return json.loads(next((folder / part).glob("*config.json")).read_text())

    real = real_data / "sd15_inpainting_configs"
    text, narrow = config(real, "text_encoder"), config(sd_folder, "unet")
    widths = {"block_out_channels", "cross_attention_dim", "norm_num_groups", "sample_size", "_diffusers_version"}
    assert all(narrow[name] == value for name, value in config(real, "unet").items() if name not in widths)
    assert SD_SCHEDULE.items() <= config(real, "scheduler").items()
    with torch.device("meta"):
        unet = UNet2DConditionModel.from_config(config(real, "unet"))
        generator = Generator(unet, AutoencoderKL.from_config(config(real, "vae")), margin=1)
        adaptor = ContentAdaptor((257, 1024), (text["max_position_embeddings"], text["hidden_size"]), 1024)
        scenes, embedding = torch.zeros(2, 3, generator.size, generator.size), adaptor(torch.zeros(2, 257, 1024))
        hint = generator.hint(scenes, generator.mask(torch.zeros(2, 4)))
        noise = generator.denoise(generator.encode(scenes), torch.zeros(2), embedding, hint)
    assert generator.size == 512 and embedding.shape == (2, 77, 768) and noise.shape == (2, 4, 64, 64)


def test_a_model_that_does_not_inpaint_is_refused(sd_folder, tmp_path):
    (tmp_path / "vae").symlink_to(sd_folder / "vae")
    unet = UNet2DConditionModel.from_config(UNet2DConditionModel.load_config(sd_folder / "unet"), in_channels=4)
    unet.save_pretrained(tmp_path / "unet")
    with pytest.raises(InputError, match="not an inpainting model"):
        sd_parts(tmp_path)


def test_an_sd_compositor_of_the_first_format_gives_the_latents_that_it_gave():
    pipeline = read_pipeline(STORED / "sd_compositor")
    painted = []
    pipeline.vae.post_quant_conv.register_forward_pre_hook(lambda _, arguments: painted.append(arguments[0]))
    (result,) = pipeline([SCENE], [OBJECT], [BOX], steps=1, seed=3)
    latents = painted[0][0, :, 1:7, 1:7] * pipeline.vae.config.scaling_factor
    assert np.allclose(latents, np.load(STORED / "sd_compositor_latents.npy"), atol=3e-3)
    assert ImageChops.difference(result, SCENE).getbbox() == (8, 8, 56, 56)
    assert StitchPipeline.from_pretrained(STORED / "sd_compositor").config.steps == 50


def start_of(data, stage):
    """The pipeline that `stage` starts from, and its task."""
    before = STAGES[max(STAGES.index(stage) - 1, 0)]
    return read_pipeline(data.stages()[before]), data.task(stage, spoil)


@pytest.mark.parametrize("data", ["mini"], indirect=True)
@pytest.mark.parametrize("stage", STAGES)
def test_an_interrupted_stage_ends_with_the_same_weights_whoever_makes_its_pairs(data, stage, tmp_path, capsys):
    class Interrupted(StageTrainer):
        def step(self, number):
            if number == 1:
                raise KeyboardInterrupt
            return super().step(number)

    whole = StageTrainer(*start_of(data, stage))
    whole.fit(tmp_path / "whole.pt")
    with pytest.raises(KeyboardInterrupt):
        Interrupted(*start_of(data, stage)).fit(tmp_path / "parts.pt")
    resumed = StageTrainer(*start_of(data, stage), workers=2)
    resumed.fit(tmp_path / "parts.pt")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert "Resuming after step 1" in capsys.readouterr().err


def gradients(trainer):
    loss = trainer.gradients(0)
    return loss, {name: weight.grad.clone() for name, weight in trainer.model.named_parameters()}


@pytest.mark.parametrize("data", ["mini"], indirect=True)
def test_a_batch_in_chunks_has_the_gradient_of_the_whole(data):
    found = []
    for chunk in (3, 8):
        pipeline, task = start_of(data, "distil")
        trainer = StageTrainer(pipeline, task._replace(schedule=task.schedule._replace(batch_size=8), chunk=chunk))
        trainer.model.eval()  # no dropout
        found.append(gradients(trainer))
    torch.testing.assert_close(found[0], found[1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("data", ["sd"], indirect=True)
@pytest.mark.parametrize("stage", ["adaptor", "generator"])
def test_sd_checkpoints_its_activations_and_gets_the_same_gradients(data, stage):
    found = []
    for checkpointing in (False, True):
        pipeline, task = start_of(data, stage)
        assert task.checkpointing
        calls = []
        pipeline.unet.mid_block.resnets[1].register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        found.append(gradients(StageTrainer(pipeline, task._replace(checkpointing=checkpointing))))
        assert len(calls) == (2 if checkpointing else 1)
    torch.testing.assert_close(found[0], found[1])


def test_a_last_stage_that_cannot_fit_fails_before_the_first_is_trained(tiny, monkeypatch):
    def short_of_memory(optimizer, *arguments, **options):
        if sum(weight.numel() for weight in optimizer.param_groups[0]["params"]) > 1e6:  # the UNet's
            raise torch.OutOfMemoryError
        steps.append(optimizer)

    steps = []
    monkeypatch.setattr(torch.optim.AdamW, "step", short_of_memory)
    with pytest.raises(InputError, match=r"stage generator does not fit.*chunk"):
        StitchData(make_run("test", seed=5)).stages(augment=False)
    assert len(steps) == 2, "one step each of stages 1 and 2"


def test_unreadable_captioned_photos_are_passed_over(tmp_path):
    (tmp_path / "bad.jpg").write_text("<html>")
    SCENE.save(tmp_path / "good.png")
    photos = [Picture(str(tmp_path / name)) for name in ("bad.jpg", "good.png")]
    source = CaptionedSource(None, photos, ["bad", "good"], 16)
    assert {source.draw(np.random.default_rng(seed)).caption for seed in range(8)} == {"good"}
    error = stages.Chunks(CaptionedSource(None, photos[:1], ["bad"], 16))[stages.Chunk((0,), range(1))]
    assert isinstance(error, InputError) and "bad.jpg" in str(error)


@pytest.mark.parametrize("damage", ["cut", "gone", "pickle", "format"])
@pytest.mark.parametrize("part", ["unet", "adaptor"])
def test_a_damaged_model_folder_is_named(tmp_path, part, damage):
    folder = shutil.copytree(STORED / "sd_compositor", tmp_path / "model")
    (file,) = (folder / part).glob("*.safetensors")
    if damage == "format":
        (folder / "model_index.json").write_text('{"format": "genecis_study.compositor/3"}')
    elif damage == "cut":
        file.write_bytes(file.read_bytes()[:5000])
    else:
        if damage == "pickle":
            torch.save(load_file(file), file.with_suffix(".bin"))
        file.unlink()
    with pytest.raises(InputError, match=str(folder)):
        read_pipeline(folder)


def test_a_changed_mask_never_gives_a_stale_model(scenes, tmp_path, tiny):
    def key():
        return key_of(from_scratch(tiny, objects=folder).task("generator", spoil))

    folder = shutil.copytree(scenes / "rendered", tmp_path / "objects")
    before = key()
    assert key() == before
    shutil.copy(folder / "masks" / "test_0001_mask.png", folder / "masks" / "test_0002_mask.png")
    assert key() != before
    with pytest.raises(InputError, match="cannot be both"):
        from_scratch(tiny, objects=folder, test_objects=folder).task("generator", spoil)


def test_missing_masks_are_the_preset_s_lack_or_the_user_s_mistake(tmp_path):
    with pytest.raises(MissingDataError, match="duts does not exist"):
        StitchData(make_run("small", data=tmp_path, out=tmp_path)).objects  # noqa: B018
    with pytest.raises(InputError, match="mine does not exist") as raised:
        StitchData(make_run("small", data=tmp_path, out=tmp_path, objects=tmp_path / "mine")).objects  # noqa: B018
    assert not isinstance(raised.value, MissingDataError)


# The shipped miniature.


def test_the_shipped_stages_are_under_20_megabytes_and_each_changed_one_network():
    assert sum(path.stat().st_size for path in shipped_folder().rglob("*.*")) < 20e6
    pretrain, distil, adaptor, generator = map(shipped_folder, STAGES)
    assert same(pretrain, adaptor, "unet") and not same(adaptor, generator, "unet")
    assert same(adaptor, generator, "adaptor") and not same(distil, adaptor, "adaptor")
    for stage in STAGES:
        assert read_history(shipped_folder(stage))["history"][-1]["step"] == FULL_SCHEDULES["mini"][stage].steps


def test_the_shipped_miniature_draws_held_out_objects_and_needs_its_adaptor_for_that():
    def right(**sampling):
        count = 0
        for picture, case in zip(pipeline(backgrounds, cutouts, boxes, **sampling), cases, strict=True):
            candidates = np.array([world.render(case.scene, thing) for thing in world.things()], np.float32)
            nearest = np.square(candidates - np.asarray(picture)).sum((1, 2, 3)).argmin()
            count += world.things()[nearest] == case.thing
        return count

    pipeline = read_pipeline("mini")
    cases = world.world_cases("validation", 12)
    backgrounds, cutouts, boxes, *_ = zip(*cases, strict=True)
    assert right() >= 10 and right(guidance=0) <= 1


def test_an_adaptor_that_the_shipped_weights_do_not_fit_goes_through_every_stage():
    class Gated(ContentAdaptor):
        def __init__(self, image_shape, text_shape, width, model="", revision="", sketch=False):
            super().__init__(image_shape, text_shape, width, model, revision, sketch)
            self.gate = torch.nn.Parameter(torch.ones(()))

        def forward(self, tokens):
            return self.gate * super().forward(tokens)

    data = StitchData(make_run("test"))
    edited = Variant(EDITABLE, (Edit("stitch.adaptor", "11_train_stitch", {"ContentAdaptor": Gated}),))
    assert list(data.further()) == ["adaptor", "generator"]
    folders = data.further(edited)
    assert list(folders) == ["distil", "adaptor", "generator"]
    assert same(folders["adaptor"], shipped_folder("pretrain"), "unet")
    assert read_pipeline(folders["generator"], Gated).adaptor.gate != 1
    with pytest.raises(InputError, match="Cannot load"):
        read_pipeline(folders["generator"])


@pytest.mark.parametrize("data", ["mini"], indirect=True)
def test_an_ablation_leaves_out_what_it_names(data, folders):
    without_stage_2 = data.stages(skip=["adaptor"])
    assert list(without_stage_2) == ["pretrain", "distil", "generator"]
    assert same(without_stage_2["generator"], folders["distil"], "adaptor")
    plain = data.stages(augment=False)
    assert plain["pretrain"] == folders["pretrain"] and not same(plain["distil"], folders["distil"], "adaptor")
