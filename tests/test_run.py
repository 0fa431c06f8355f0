"""Parameters, presets, settings.ini and records."""

import pytest
from conftest import ROOT

from genecis_study import InputError, plan
from genecis_study.core import checkout
from genecis_study.core.config import config_classes
from genecis_study.core.devices import best_device
from genecis_study.core.parameters import notebook_parameters
from genecis_study.core.records import read_record
from genecis_study.core.run import make_run
from genecis_study.retrieval.config import Recipe


@pytest.mark.parametrize("preset", ["test", "demo", "small", "paper"])
def test_each_preset_is_valid_and_can_be_planned(preset):
    assert make_run(preset).name == preset
    assert any(need.kind == "download" and "ViT-B-16" in need.what for need in plan(preset))


def test_a_name_that_several_steps_share_has_one_type_and_default():
    seen = {}
    for cls in config_classes():
        for name, field in cls.model_fields.items():
            assert seen.setdefault(name, (field.annotation, field.default)) == (field.annotation, field.default), name


def test_strings_are_converted_and_reach_their_step():
    recipe = make_run("small", epochs="2", lr="1e-3", finetune="false").config(Recipe)
    assert (recipe.epochs, recipe.lr, recipe.finetune, recipe.near) == (2, 0.001, False, 30)


def test_a_run_has_the_name_that_the_first_release_gave_it():
    """Votes are kept in the run's folder, so its name must not change."""
    assert make_run("small", epochs=4, data="elsewhere").name == "small"
    assert make_run("demo", epochs="2").name == "demo-e0c139"
    assert make_run("small", compared_objects=7, seed=1).name == "small-73e91a"


def test_a_user_s_own_captions_drop_the_preset_s_list_of_held_out_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = make_run("small", captions="my.csv")
    assert run.values["captions"] == tmp_path / "my.csv" and run.values["held_out"] is None


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """The settings.ini of a checkout, outside the tests' rule that ignores it."""
    monkeypatch.delenv("IN_TEST")
    monkeypatch.setattr(checkout, "project_dir", lambda: tmp_path)
    return tmp_path / "settings.ini"


def test_settings_ini_gives_defaults_that_parameters_override(settings, tmp_path, monkeypatch):
    text = '[genecis_study]\nPreset = small  # mine\ndata = "my 100% data"\nout = ../results\ndevice = tpu\n'
    settings.write_text(text, encoding="utf-8-sig", newline="\r\n")
    run = make_run()
    assert (run.name, run.data, run.out) == ("small", tmp_path / "my 100% data", tmp_path.parent / "results")
    assert make_run("demo", out=tmp_path).run_dir == tmp_path / "runs" / "demo"
    assert best_device().type == "cpu"
    monkeypatch.delenv("GENECIS_DEVICE")
    with pytest.raises(InputError, match="not 'tpu'"):
        best_device()
    monkeypatch.setenv("IN_TEST", "1")
    assert make_run().name == "demo"


@pytest.mark.parametrize(
    ("text", "cause"), [("[genecis_study]\nepochs = 2\n", "cannot set 'epochs'"), ("preset = small\n", "no section")]
)
def test_a_mistake_in_settings_ini_is_named(settings, text, cause):
    settings.write_text(text)
    with pytest.raises(InputError, match=cause):
        make_run()


def test_every_name_in_the_parameters_cell_is_a_parameter():
    def run_of(*cells):
        namespace = {"In": list(cells)}
        for cell in cells:
            exec(cell, namespace)
        return make_run(**notebook_parameters(namespace))

    cell = "preset: str = 'test'\ndata = None\n"
    assert run_of(cell + "epochs = 2").values["epochs"] == 2
    assert run_of(cell + "epochs = 2", "lr = 5", cell).name == "test", "a line that was taken out no longer counts"
    assert run_of(cell + "epochs = 2", "# Parameters\nepochs = 3\nseed = 1").changed == {"epochs": 3, "seed": 1}
    with pytest.raises(InputError, match="Did you mean 'epochs'"):
        run_of(cell + "epoch: int = 2")


def test_a_record_of_the_first_release_opens():
    record = read_record(ROOT / "tests" / "stored" / "v1" / "record.json")
    assert (record.kind, record.name, record.variant, record.preset) == ("conditions", "mined", "", "test")
    assert sum(record.numbers.values()) == record.parameters["n_triplets"] == 128
