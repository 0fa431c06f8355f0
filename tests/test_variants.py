"""Other Combiners and backbones: supervised, released, swept and image-only."""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cells import run_notebook
from torch.nn import functional

from genecis_study import InputError, evaluate
from genecis_study.backbones.features import Features
from genecis_study.core.run import make_run
from genecis_study.files.pictures import Picture, open_picture
from genecis_study.mining.scenes import cut_out
from genecis_study.report.sections import read_sections
from genecis_study.retrieval.ablations import (
    FINE_TUNED,
    SHORT_FROZEN,
    SHORT_TUNED,
    UNCHANGED,
    finetuning_sweep,
    frozen_sweep,
    short_training,
)
from genecis_study.retrieval.benchmark import Query
from genecis_study.retrieval.composed import Thing, compose_triplets
from genecis_study.retrieval.config import Recipe, Sweeps
from genecis_study.retrieval.data import RetrievalData
from genecis_study.retrieval.examples import Examples
from genecis_study.retrieval.imagenet import backbone_figure, describe_correlation, weak_link
from genecis_study.retrieval.methods import combiner_method
from genecis_study.retrieval.ranks import rank_records
from genecis_study.retrieval.released import import_released
from genecis_study.retrieval.study_methods import study_methods
from genecis_study.retrieval.supervised import given_examples, read_triplet_table
from genecis_study.retrieval.tables import recall_table
from genecis_study.retrieval.training import Trainer


def test_released_weights_score_as_their_own_networks_do(released, tiny, album, server):
    head, backbone, combiner, clip = released
    server.body = head.read_bytes()
    features = Features(tiny)
    pictures = [Picture(str(path)) for path in sorted(album.iterdir())]
    with torch.no_grad():
        images = clip.encode_image(
            torch.stack([features.encoder.preprocess(open_picture(picture)) for picture in pictures])
        )
        expected = (
            combiner(images[:1], clip.encode_text(features.encoder.tokenize(["tree"]))) @ functional.normalize(images).T
        )
    for source in (head, f"{server.url}/head.pt"):
        method = combiner_method(import_released(source, backbone, features), features)
        assert np.allclose(method.score(pictures, [Query(0, "tree", np.arange(6))]), expected, atol=0.03)


def test_released_weights_through_the_command_and_the_study(released, tiny, scenes, cli, tmp_path):
    head, backbone, *_ = released
    command = ["evaluate", scenes / "rendered" / "focus_object.json", "--images", scenes / "rendered", "--model", tiny]
    command += ["--method", "combiner", "--json", "--checkpoint", head]
    assert json.loads(cli(*command, "--backbone", backbone)[1])[0]["n"] > 0
    assert "its --backbone" in cli(*command)[2] and "does not fit the model" in cli(*command, "--backbone", head)[2]
    run = make_run("test", model=tiny, out=tmp_path, released_head=str(head), released_backbone=str(backbone))
    data = RetrievalData(run)
    cells = recall_table(rank_records(data, "benchmark", data.benchmark_data, study_methods(data))).cells
    assert cells.loc["Combiner (released)", "mean of the tasks run"] != "not run"


def test_a_pickle_that_would_run_code_is_refused(released, tiny, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"module.x": Call()}, released[0])
    with pytest.raises(InputError, match="tensors alone"):
        import_released(*released[:2], Features(tiny))
    assert not (tmp_path / "ran").exists()


def test_triplet_tables_in_any_form_and_with_gaps(album, tiny, tmp_path, capsys):
    rows = pd.DataFrame(
        {
            "reference": ["0", "1.png", "2", "3"],
            "target": ["1.png", "2", "007", "4"],
            "condition": ["NA", "a, b", "c", ""],
        }
    )
    rows.to_parquet(tmp_path / "t.parquet")
    rows.to_json(tmp_path / "t.json", orient="records")
    (tmp_path / "t.csv").write_text("\ufeffMine\r\n" + rows.rename(columns=str.title).to_csv(sep=";", index=False))
    assert all(
        read_triplet_table(path).to_numpy().tolist() == rows.to_numpy().tolist() for path in tmp_path.glob("t.*")
    )
    pictures, texts, triplets, _ = given_examples(tmp_path / "t.csv", album, Features(tiny))
    assert [(Path(pictures[a].path).stem, Path(pictures[b].path).stem, texts[c]) for a, b, c in triplets] == [
        ("0", "1", "NA"),
        ("1", "2", "a, b"),
    ]
    assert "Left out 2 triplets" in (err := capsys.readouterr().err) and "007" in err
    rows.drop(columns="target").to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="target"):
        read_triplet_table(tmp_path / "t.parquet")


@pytest.mark.parametrize("references", [False, True])
def test_hard_negatives_join_the_wrong_answers(album, tiny, references):
    pictures = [Picture(str(path)) for path in sorted(album.iterdir())]
    features = Features(tiny)
    examples = Examples(pictures, ["a", "b"], np.array([[0, 1, 0], [2, 3, 1]]), np.array([5, -1]))
    trainer = Trainer(examples, [], features, Recipe(width=32, reference_negatives=references))
    trainer.combiner.train = lambda _=True: torch.nn.Module.train(trainer.combiner, False)
    images, texts = torch.tensor(features.images(pictures)), torch.tensor(features.texts(["a", "b"]))
    logits = (
        100
        * trainer.combiner.train()(images[[0, 2]], texts)
        @ functional.normalize(images[[1, 3, 5, *[0, 2] * references]]).T
    )
    assert next(trainer.losses(0)).item() == pytest.approx(
        functional.cross_entropy(logits, torch.arange(2)).item(), abs=1e-4
    )


@pytest.mark.parametrize("finetune", [False, True])
def test_sweeps_have_every_variant_and_seed(tiny, tmp_path, finetune):
    data = RetrievalData(make_run("test", model=tiny, out=tmp_path, seeds=2, sweep_finetune=finetune))
    records = rank_records(data, "sweeps", data.validation_data, [*frozen_sweep(data), *finetuning_sweep(data)])
    cells = recall_table(records, UNCHANGED).cells
    assert len(cells) == 6 and cells.loc[UNCHANGED].iloc[-1] == "+0.0 [+0.0, +0.0]"
    assert (set(cells.loc[FINE_TUNED]) == {"not run"}) != finetune
    trained = [record for record in records if finetune or record.name != FINE_TUNED]
    assert [record.seed for record in trained] == [0, 1] * (len(trained) // 2)
    # Every rendered thing is concrete, so the filter's row may be the unchanged Combiner again.
    assert len({record.key for record in trained}) >= len(trained) - 2


def test_the_short_pair_differs_in_its_encoders_alone(tiny, tmp_path):
    data = RetrievalData(make_run("test", model=tiny, out=tmp_path, short_finetune="3,8,1e-2"))
    assert [named.name for named in finetuning_sweep(data)] == [SHORT_FROZEN, SHORT_TUNED]
    folders = [short_training(data, data.run.config(Sweeps).short_finetune, finetune)[1] for finetune in (False, True)]
    frozen, tuned = (json.loads((folder / "history.json").read_text()) for folder in folders)
    assert frozen["best"]["step"] == tuned["best"]["step"] == 3
    assert frozen["history"][0]["loss"] == pytest.approx(tuned["history"][0]["loss"], rel=2e-2)
    assert frozen["best"]["loss"] != pytest.approx(tuned["best"]["loss"], rel=2e-2)


def paste(background, cutout, box):
    left, top, right, bottom = map(round, box)
    fitted = cutout.resize((right - left, bottom - top))
    picture = background.copy()
    picture.paste(fitted, (left, top), fitted)
    return picture


def test_composed_triplets_differ_from_their_scene_by_one_named_object(album):
    emoji = {"🐕": "dog", "🚌": "bus", "🍕": "pizza", "🌳": "tree"}
    things = [Thing(cutout=partial(cut_out, sign, 128), portrait=partial(cut_out, sign, 224)) for sign in emoji]
    scenes = {name: Picture(str(album / name)) for name in ("0.png", "1.png")}
    placed = []

    class Noting:
        def __call__(self, background, cutout, box):
            placed.append(next(noun for sign, noun in emoji.items() if cut_out(sign, 128) == cutout))
            return paste(background, cutout, box)

    folder = compose_triplets(scenes, things, [*emoji.values(), "sofa"], Features(), Noting(), seed=0)
    rows = pd.read_parquet(folder / "triplets.parquet").set_index("target")
    assert list(rows["condition"]) == placed and list(rows["reference"]) == ["0.png", "0.png", "1.png", "1.png"]
    for target, row in rows.iterrows():
        other = rows.loc[row["negative"]]
        assert other["reference"] == row["reference"] and other["condition"] != row["condition"]
        right, wrong = (np.asarray(open_picture(Picture(str(folder / name)))) for name in (target, row["negative"]))
        assert 0.01 < (right != wrong).any(-1).mean() < 0.5


def test_the_correlation_has_fisher_s_interval():
    scores = pd.DataFrame({"method": "image", "imagenet": [1, 2, 3, 4], "recall": [1, 3, 2, 4]})
    low, high = np.tanh(np.arctanh(0.8) + np.array([-1.96, 1.96]) / np.sqrt(4 - 3))
    assert describe_correlation(scores, "image") == f"r = +0.80 [{low:+.2f}, {high:+.2f}] over 4 backbones"
    assert not weak_link(scores).holds and weak_link(scores[:3]) is None


def test_backbones_image_only_given_and_unknown(tiny, scenes, tmp_path, capsys):
    names = f"image-only:timm/resnet18.a1_in1k, {tiny}=12.5, ViT-Z-99:nobody"
    notebook = run_notebook("16_backbones", model=tiny, out=tmp_path, backbones=names)
    (section,) = read_sections(notebook["run"])
    rows = {model: cells for model, *cells in section.rows}
    assert rows[tiny][0] == "12.5 (given)" and rows["ViT-Z-99:nobody"] == ["unknown", "not run", "not run"]
    assert rows["image-only:timm/resnet18.a1_in1k"][2] == "cannot read text"
    assert rows["correlation with ImageNet"][1] == "too few backbones (2)"
    assert "no architecture 'ViT-Z-99'" in capsys.readouterr().err
    assert backbone_figure(notebook["records"]).axes[0].containers
    with pytest.raises(InputError, match="cannot read text"):
        evaluate(
            scenes / "rendered" / "focus_object.json", scenes / "rendered", "sum", "image-only:timm/resnet18.a1_in1k"
        )


def test_image_only_features_are_timm_s_own(album):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    picture = Picture(str(album / "0.png"))
    expected = model(
        timm.data.create_transform(**timm.data.resolve_model_data_config(model))(open_picture(picture))[None]
    )
    assert (
        functional.cosine_similarity(
            torch.tensor(Features("image-only:timm/resnet18.a1_in1k").images([picture])), expected
        )
        > 0.999
    )
