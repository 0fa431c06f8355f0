"""A run's graphs, triplets and templates are made again exactly when something that decides them has changed."""

import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from PIL import Image

from genecis_study import InputError
from genecis_study.core.keys import key_of
from genecis_study.core.run import make_run
from genecis_study.mining import concreteness, phrases, tagger
from genecis_study.mining import triplets as rule
from genecis_study.mining.data import CaptionData, captioned_templates
from genecis_study.mining.graphs import parsed_chunk
from genecis_study.mining.parser import parse_batch
from genecis_study.mining.triplets import mine_triplets


@pytest.fixture
def corpus(scenes, tmp_path):
    """A copy of the rendered corpus, which a test may change."""
    return shutil.copytree(scenes / "train", tmp_path / "corpus", ignore=shutil.ignore_patterns("masks"))


def own_data(corpus, **parameters):
    return CaptionData(make_run("test", out=corpus.parent, captions=corpus / "captions.csv", **parameters))


def test_the_parser_s_key_is_the_same_in_every_process_and_needs_no_spacy():
    script = "import sys; from genecis_study.core.keys import key_of; from genecis_study.mining import parser\n"
    script += "print(key_of(parser.parse_batch), 'spacy' in sys.modules)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True
    )
    assert printed.split() == [key_of(parse_batch), "False"]


def test_graphs_follow_the_rules_and_the_model_but_not_the_cluster(tmp_path, monkeypatch):
    captions = pd.Series(["a guy on a bench"])
    stock = parsed_chunk(captions, parse_batch)
    assert parsed_chunk(captions, parse_batch, cluster="never reached") == stock

    with monkeypatch.context() as edit:
        edit.setitem(phrases._SYNONYMS, "guy", "man")
        assert pd.read_parquet(parsed_chunk(captions, parse_batch))["relations"][0][0]["subject"] == "man"

    model = shutil.copytree(tagger.model_folder(), tmp_path / "model")
    monkeypatch.setenv("GENECIS_SPACY_MODEL", str(model))
    monkeypatch.setattr(tagger, "_MODEL", tagger._Model())
    assert parsed_chunk(captions, parse_batch) == stock, "a copy of the model is the same model"
    with (model / "tagger" / "model").open("ab") as weights:
        weights.write(b"\0")
    assert parsed_chunk(captions, parse_batch) != stock


def test_triplets_and_templates_follow_the_concreteness_table(tmp_path, monkeypatch):
    def keys():
        return key_of(mine_triplets), key_of(captioned_templates)

    stock = keys()
    table = shutil.copy(concreteness.RATINGS_FILE, tmp_path / "ratings.csv")
    monkeypatch.setattr(concreteness, "RATINGS_FILE", table)
    assert keys() == stock
    table.write_bytes(table.read_bytes() + b"\n")
    assert not set(keys()) & set(stock)


def test_triplets_follow_the_captions_and_the_rule_and_nothing_else(corpus, monkeypatch):
    stock = own_data(corpus).triplets_file()
    assert own_data(corpus, epochs=9, n_templates=3).triplets_file() == stock
    assert own_data(corpus, seed=1).triplets_file() != stock

    with monkeypatch.context() as edit:
        edit.setattr(rule, "condition_of", lambda target: target.object)
        edited = own_data(corpus).triplets()
    assert edited["condition"].equals(edited["object"]) and own_data(corpus).triplets_file() == stock

    (corpus / "captions.csv").write_text((corpus / "captions.csv").read_text().replace(" near ", " beside "))
    predicates = set(own_data(corpus).triplets()["predicate"])
    assert "beside" in predicates and "near" not in predicates


def test_own_captions_get_their_own_held_out_photos_and_no_triplet_shows_one(corpus):
    data = own_data(corpus, n_triplets=2000)
    triplets = data.triplets()
    assert len(data.held_out) == 90 // 7 and data.source() == "captions"
    assert {*triplets["reference"], *triplets["target"]} == data.corpus.pictures.keys() - data.held_out


def test_templates_follow_the_photos(corpus):
    def boxes():
        data = own_data(corpus)
        tasks = data.templates(data.corpus.pictures, "held-out", "held_out")
        return {template.target.name: template.target.instance_bbox for template in tasks["change_attribute"]}

    name, box = boxes().popitem()
    Image.new("RGB", (30, 20)).save(corpus / "images" / name)
    assert box == (0, 0, 224, 224) and boxes()[name] == (0, 0, 30, 20)


def test_too_few_photos_and_absent_captions_are_explained(corpus, tmp_path):
    data = own_data(corpus)
    two = dict(list(data.corpus.pictures.items())[:2])
    with pytest.raises(InputError, match=r"The 2 held-out photos yield no template.*parameter held_out"):
        data.templates(two, "held-out", "held_out")
    with pytest.raises(InputError, match=r"do not exist.*--data"):
        CaptionData(make_run("small", data=tmp_path / "nowhere", out=tmp_path)).triplets()
