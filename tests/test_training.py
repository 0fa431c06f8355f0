import numpy as np
import pytest
import torch

from genecis_study import InputError
from genecis_study.core.settings import make_settings
from genecis_study.retrieval.checkpoints import read_checkpoint
from genecis_study.retrieval.combiner import Combiner
from genecis_study.retrieval.examples import make_examples
from genecis_study.retrieval.training import Trainer
from genecis_study.study.steps import Study


@pytest.fixture(scope="module")
def study(tiny):
    return Study(make_settings("test", model=tiny, epochs=2, lr=1e-3, encoder_lr=1e-3))


def examples_of(study, near):
    pictures = study.training_pictures
    return make_examples(
        study.triplets, study.graphs.relations, pictures, study.features.images([*pictures.values()]), near, 0
    )


def trainer(study, **changes):
    return Trainer(
        examples_of(study, 2), study.validation, study.features, study.settings.recipe.model_copy(update=changes)
    )


def test_the_combiner_has_the_released_layout():
    shapes = {name: tuple(value.shape) for name, value in Combiner(8, 5).state_dict().items() if "weight" in name}
    assert shapes == {
        "text_projection_layer.weight": (5, 8),
        "image_projection_layer.weight": (5, 8),
        "combiner_layer.weight": (10, 10),
        "output_layer.weight": (8, 10),
        "dynamic_scalar.0.weight": (10, 10),
        "dynamic_scalar.3.weight": (1, 10),
    }


@pytest.mark.parametrize("finetune", [False, True])
def test_an_interrupted_run_ends_with_the_same_weights(study, tmp_path, finetune):
    whole = trainer(study, finetune=finetune)
    expected = whole.fit(tmp_path / "whole.pt")
    stopped = trainer(study, finetune=finetune)
    stopped.step = lambda step: Trainer.step(stopped, step) if step < 5 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        stopped.fit(tmp_path / "state.pt")
    resumed, steps = trainer(study, finetune=finetune), []
    resumed.step = lambda step: steps.append(step) or Trainer.step(resumed, step)
    assert resumed.fit(tmp_path / "state.pt")["history"] == expected["history"] and steps == [5, 6, 7]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_training_lowers_the_loss_and_starts_again_from_a_damaged_state(study, tmp_path):
    (tmp_path / "state.pt").write_bytes(b"damaged")
    history = trainer(study, epochs=40, lr=3e-3).fit(tmp_path / "state.pt")["history"]
    assert history[-1]["loss"] < history[0]["loss"] * 0.7


def test_both_modes_start_from_the_same_loss(study):
    assert trainer(study, finetune=True).step(0) == pytest.approx(trainer(study).step(0), rel=2e-2)


@pytest.mark.parametrize("finetune", [False, True])
def test_the_saved_checkpoint_is_the_best_on_validation(study, finetune):
    import json

    recipe = study.settings.recipe.model_copy(update={"finetune": finetune})
    method, state = study.combiner(recipe), json.loads((study.trained(recipe) / "history.json").read_text())
    score = np.mean([100 * np.mean(np.array(task.ranks(method)) == 1) for task in study.validation])
    assert score == pytest.approx(max(row["R@1"] for row in state["history"]))
    picture = study.validation[0].pictures[:1]
    assert np.array_equal(method.features.images(picture), study.features.images(picture)) != finetune
    assert np.array_equal(method.features.texts(["tree"]), study.features.texts(["tree"])) != finetune


def test_near_references_obey_the_rule_and_are_nearest(study):
    names, relations = list(study.training_pictures), study.graphs.relations
    vectors = torch.tensor(study.features.images([*study.training_pictures.values()]))
    for (reference, target, _), row in zip(examples_of(study, 1).triplets, study.triplets.itertuples(), strict=True):
        facts = relations[relations["subject"] == row.subject]
        allowed = [
            names.index(name) for name in set(facts["image"]) - set(facts["image"][facts["object"] == row.object])
        ]
        if allowed:
            assert reference == allowed[torch.cosine_similarity(vectors[allowed], vectors[[target]]).argmax()]


def test_a_pickle_is_not_a_checkpoint(tmp_path):
    torch.save(Combiner(4, 4).state_dict(), tmp_path / "a.pt")
    with pytest.raises(InputError, match="Cannot read the checkpoint"):
        read_checkpoint(tmp_path / "a.pt")
