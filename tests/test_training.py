import json
from pathlib import Path

import numpy as np
import pytest
import torch

from genecis_study import InputError
from genecis_study.core.run import make_run
from genecis_study.retrieval.checkpoints import read_checkpoint, write_checkpoint
from genecis_study.retrieval.combiner import Combiner
from genecis_study.retrieval.combiners import recipes, trained_checkpoint
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.methods import combiner_method
from genecis_study.retrieval.training import Trainer

STORED = Path(__file__).parent / "stored" / "v1"


@pytest.fixture(scope="module")
def data(tiny):
    return RetrievalData(make_run("test", model=tiny, epochs=2, lr=1e-3, encoder_lr=1e-3, near=2))


def trainer(data, **changes):
    (recipe,) = recipes(data.run, **changes)
    return Trainer(data.examples(data.captions.triplets(), recipe), data.validation, data.features, recipe)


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
def test_an_interrupted_run_ends_with_the_same_weights(data, tmp_path, finetune):
    whole = trainer(data, finetune=finetune)
    expected = whole.fit(tmp_path / "whole.pt")
    stopped = trainer(data, finetune=finetune)
    stopped.step = lambda step: Trainer.step(stopped, step) if step < 5 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        stopped.fit(tmp_path / "state.pt")
    resumed = trainer(data, finetune=finetune)
    steps = []
    resumed.step = lambda step: steps.append(step) or Trainer.step(resumed, step)
    assert resumed.fit(tmp_path / "state.pt")["history"] == expected["history"] and steps == [5, 6, 7]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_training_lowers_the_loss_and_starts_again_from_a_damaged_state(data, tmp_path):
    (tmp_path / "state.pt").write_bytes(b"damaged")
    history = trainer(data, epochs=40, lr=3e-3).fit(tmp_path / "state.pt")["history"]
    assert history[-1]["loss"] < history[0]["loss"] * 0.7


def test_both_modes_start_from_the_same_loss(data):
    assert trainer(data, finetune=True).step(0) == pytest.approx(trainer(data).step(0), rel=2e-2)


@pytest.mark.parametrize("finetune", [False, True])
def test_the_saved_checkpoint_is_the_best_on_validation(data, finetune):
    checkpoint = trained_checkpoint(data, *recipes(data.run, finetune=finetune))
    method = combiner_method(checkpoint, data.features)
    state = json.loads(checkpoint.with_name("history.json").read_text())
    score = np.mean([100 * np.mean(np.array(task.ranks(method)) == 1) for task in data.validation])
    assert score == pytest.approx(max(row["R@1"] for row in state["history"]))
    picture = data.validation[0].pictures[:1]
    assert np.array_equal(method.features.images(picture), data.features.images(picture)) != finetune
    assert np.array_equal(method.features.texts(["tree"]), data.features.texts(["tree"])) != finetune


def test_near_references_obey_the_rule_and_are_nearest(data):
    names = list(data.training_pictures)
    relations = data.captions.graphs.relations
    triplets = data.captions.triplets()
    examples = data.examples(triplets, *recipes(data.run, near=1))
    vectors = torch.tensor(data.features.images([*data.training_pictures.values()]))
    for (reference, target, _), row in zip(examples.triplets, triplets.itertuples(), strict=True):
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


class OtherGate(Combiner):
    def forward(self, image, text):
        return super().forward(text, image)


class OtherLayers(torch.nn.Module):
    def __init__(self, dim, width):
        super().__init__()
        self.mix = torch.nn.Linear(2 * dim, dim)
        self.register_buffer("shift", torch.ones(dim), persistent=False)

    def forward(self, image, text):
        return self.mix(torch.cat([image, text], dim=-1)) + self.shift


@pytest.mark.parametrize("head", [OtherGate, OtherLayers])
def test_only_its_own_class_opens_an_edited_checkpoint(head, tmp_path):
    trained = head(8, 4).eval()
    path = tmp_path / "edited.safetensors"
    write_checkpoint(path, trained.state_dict(prefix="combiner."), model="m", revision="r", dim=8, width=4, head=head)
    image, text = torch.randn(2, 3, 8)
    assert read_checkpoint(path, head).combiner(image, text).equal(trained(image, text))
    with pytest.raises(InputError, match="another Combiner class"):
        read_checkpoint(path)


def test_a_checkpoint_of_the_first_release_opens_on_its_model():
    method = combiner_method(STORED / "combiner.safetensors")
    image = np.linspace(-1, 1, 512, dtype=np.float32)[None]
    text = np.linspace(0, 1, 512, dtype=np.float32)[None] ** 2
    expected = json.loads((STORED / "combiner.json").read_text())["every_64th_of_query"]
    assert method.features.encoder.name == "ViT-B-16-quickgelu:openai"
    assert method.combine(image, text)[0, ::64] == pytest.approx(expected, abs=1e-6)
