"""Fitting the grounded method, stock and edited."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from genecis_study import InputError
from genecis_study.core.run import make_run
from genecis_study.retrieval import concepts, grounded
from genecis_study.retrieval.conditions import Clause
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.fitted import fit_grounded, ingredient_records, profile_file
from genecis_study.retrieval.fitting import INGREDIENTS, Example, fit_weights
from genecis_study.retrieval.grounded import Grounded, fuse
from genecis_study.retrieval.profile import read_profile
from genecis_study.retrieval.sentences import SharedGallery


@pytest.fixture(scope="module")
def data(tiny, tmp_path_factory):
    return RetrievalData(make_run("test", model=tiny, out=tmp_path_factory.mktemp("out")))


class Weakest(Grounded):
    """A reader's edit: a candidate is as good as its worst test."""

    def weigh(self, clauses, evidence):
        return self.logits(clauses, evidence).amin(-1)


def sigmoid(logit):
    return 1 / (1 + math.exp(-logit))


def test_the_and_prefers_passing_both_tests_to_excelling_at_one():
    logits = torch.tensor([[9.0, -2.0], [2.0, 2.0]])
    assert fuse(logits).argmax() == 1 and fuse(logits, conjunction=False).argmax() == 0


def test_a_score_is_the_product_of_chances_worked_out_by_hand():
    fusion = torch.tensor([[[1, 2, 0.5], [3, 4, -1]], [[9, 9, 9], [0, 2, 1]], [[9, 9, 9], [9, 9, 9]]])
    method = Grounded(None, replace(read_profile(), fusion=fusion))
    clauses = [Clause("is", "red"), Clause("shows", "dog", negated=True)]
    evidence = torch.tensor([[0.1, 0.2], [0.0, 0.3], [0.4, -0.5]])
    expected = sigmoid(0.1 + 0.4 + 0.5) * sigmoid(0.6 + 1) * (1 - sigmoid(1.2 - 2 - 1))
    assert method.weigh(clauses, evidence).exp().item() == pytest.approx(expected)


def test_fitting_weighs_the_evidence_that_finds_the_target():
    generator = torch.Generator().manual_seed(0)
    examples = []
    for number in range(200):
        evidence = torch.randn(4 + number % 3, 2, 2, generator=generator)
        evidence[number % 4, 1, 0] += 2  # only the regions know the target
        examples.append(Example(evidence, number % 4))
    profile = read_profile()
    weights = fit_weights(Grounded(None, profile), "shows", examples)
    fitted = Grounded(None, replace(profile, fusion=weights.expand(3, 2, 3)))
    hits = sum(fitted.weigh([Clause("shows", "dog")], evidence).argmax() == target for evidence, target in examples)
    hits_of_regions = sum(evidence[:, 1, 0].argmax() == target for evidence, target in examples)
    assert hits >= 0.97 * hits_of_regions, "the three columns of noise are all but ignored"
    assert weights[1, 0] == pytest.approx(2, abs=0.7), "a shift of 2 in unit noise makes the best weight 2"


def test_an_edited_class_is_fitted_and_scored_through_its_own_code(data):
    stock = fit_grounded(data)
    edited = fit_grounded(data, Weakest)
    assert not torch.allclose(edited.profile.fusion, stock.profile.fusion)
    task = data.validation[-1]
    clauses, evidence = next(edited.evidence(task.pictures, task.queries))
    expected = edited.logits(clauses, evidence).numpy().min(axis=1)
    for method in (edited, SharedGallery(edited)):
        assert np.allclose(method.score(task.pictures, task.queries)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("module", "name", "edit"),
    [(grounded, "fuse", lambda logits, conjunction: logits.amin(-1)), (concepts, "SHARPNESS", 5)],
)
def test_a_profile_follows_an_edit_to_what_it_reaches_and_changes_back(data, monkeypatch, module, name, edit):
    stock = profile_file(data)
    with monkeypatch.context() as patch:
        patch.setattr(module, name, edit)
        assert not torch.allclose(fit_grounded(data).profile.fusion, read_profile(stock).fusion)
    assert profile_file(data) == stock


def test_stored_summaries_follow_the_code_that_made_them(data, monkeypatch):
    method = fit_grounded(data)
    keys = method.features.keys(data.validation[0].pictures, grounded.REGIONS)
    before = method.gallery(keys).scales
    monkeypatch.setattr(concepts, "SHARPNESS", 2 * concepts.SHARPNESS)
    assert torch.allclose(method.gallery(keys).scales, 2 * before)


def test_each_ingredient_can_be_left_out(data):
    names = [record.name for record in ingredient_records(data)]
    assert names == ["grounded", *(f"without {words}" for words in INGREDIENTS.values())]
    weights = fit_grounded(data, without=["regions"]).profile.weights("shows")
    assert weights.condition[0] == 0 < weights.likeness[0]
    with pytest.raises(InputError, match="no ingredient 'region'"):
        fit_grounded(data, without=["region"])


def test_more_captions_widen_the_vocabulary_and_are_read_again_when_they_change(tiny, tmp_path):
    captions = tmp_path / "more.csv"
    run = make_run("test", model=tiny, out=tmp_path, more_captions=captions)
    with pytest.raises(InputError, match=r"more\.csv do not exist"):
        fit_grounded(RetrievalData(run))
    for noun in ("piano", "giraffe"):
        captions.write_text(f"image,caption\na.jpg,a {noun} on a road\nb.jpg,a {noun} near a tree\n")
        assert {"piano", "giraffe"} & set(fit_grounded(RetrievalData(run)).profile.nouns) == {noun}
