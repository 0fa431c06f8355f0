"""Other Combiners and backbones: supervised, released, swept and image-only."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

from genecis_study import InputError, evaluate
from genecis_study.backbones.features import Features
from genecis_study.core.settings import make_settings
from genecis_study.files.pictures import Picture, open_picture
from genecis_study.retrieval.benchmark import Query
from genecis_study.retrieval.examples import Examples
from genecis_study.retrieval.methods import combiner_method
from genecis_study.retrieval.released import import_released
from genecis_study.retrieval.supervised import given_examples, read_triplet_table
from genecis_study.retrieval.training import Trainer
from genecis_study.study.backbones import backbone_figure, backbone_table, record_backbones
from genecis_study.study.composed import composed_folder
from genecis_study.study.contenders import record_benchmark
from genecis_study.study.steps import Study
from genecis_study.study.stitching import Stitching
from genecis_study.study.sweeps import FINE_TUNED, SHORT_FROZEN, SHORT_TUNED, UNCHANGED, _variants, record_sweeps
from genecis_study.study.tables import load_records, table


def test_released_weights_score_as_their_own_networks_do(released, tiny, album, server):
    head, backbone, combiner, clip = released
    server.body, features = head.read_bytes(), Features(tiny)
    pictures = [Picture(str(path)) for path in sorted(album.iterdir())]
    with torch.no_grad():
        images = clip.encode_image(torch.stack([features.encoder.preprocess(open_picture(one)) for one in pictures]))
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
    study = Study(
        make_settings("test", model=tiny, out=tmp_path, released_head=str(head), released_backbone=str(backbone))
    )
    record_benchmark(study)
    assert "Combiner (released)" in table(study.settings, "benchmark").index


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
    pictures, features = [Picture(str(path)) for path in sorted(album.iterdir())], Features(tiny)
    examples = Examples(pictures, ["a", "b"], np.array([[0, 1, 0], [2, 3, 1]]), np.array([5, -1]))
    trainer = Trainer(examples, [], features, make_settings("test", reference_negatives=references).recipe)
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
    study = Stitching(make_settings("test", model=tiny, out=tmp_path, seeds=2, sweep_finetune=finetune))
    record_sweeps(study)
    shown, records = table(study.settings, "sweeps", UNCHANGED), load_records(study.settings, "sweeps")
    assert len(records) == 2 * len(shown) == 14 and (set(shown.loc[FINE_TUNED]) == {"not run"}) != finetune
    assert shown.loc[UNCHANGED].iloc[-1] == "+0.0 [+0.0, +0.0]" and len({record.key for record in records}) >= 12


def test_the_short_pair_differs_in_its_encoders_alone(tiny, tmp_path):
    study = Stitching(make_settings("test", model=tiny, out=tmp_path, short_finetune="3,8,1e-2"))
    variants = {name: train(*recipes) for name, train, recipes in _variants(study) if name.startswith("short")}
    frozen, tuned = (json.loads((variants[name] / "history.json").read_text()) for name in (SHORT_FROZEN, SHORT_TUNED))
    assert frozen["best"]["step"] == tuned["best"]["step"] == 3
    assert frozen["history"][0]["loss"] == pytest.approx(tuned["history"][0]["loss"], rel=2e-2)
    assert frozen["best"]["loss"] != pytest.approx(tuned["best"]["loss"], rel=2e-2)


def test_composed_triplets_differ_from_their_scene_by_one_named_object():
    study = Stitching(make_settings("test"))
    folder = composed_folder(study)
    rows = pd.read_parquet(folder / "triplets.parquet").set_index("target")
    assert len(rows) == 4 and not set(rows["reference"]) & study.held_out
    for target, row in rows.iterrows():
        other = rows.loc[row["negative"]]
        assert other["reference"] == row["reference"] and other["condition"] != row["condition"]
        one, two = (np.asarray(open_picture(Picture(str(folder / name)))) for name in (target, row["negative"]))
        assert 0.01 < (one != two).any(-1).mean() < 0.5


def test_backbones_image_only_given_and_unknown(tiny, scenes, tmp_path, capsys):
    names = f"image-only:timm/resnet18.a1_in1k, {tiny}=12.5, ViT-Z-99:nobody"
    study = Study(make_settings("test", model=tiny, out=tmp_path, backbones=names))
    record_backbones(study)
    shown = backbone_table(study.settings)
    assert shown.loc[tiny].iloc[0] == "12.5 (given)" and list(shown.loc["ViT-Z-99:nobody"]) == [
        "unknown",
        "not run",
        "not run",
    ]
    assert shown.iloc[1, 2] == "cannot read text" and shown.iloc[-1, 1] == "too few backbones (2)"
    assert (
        "no architecture 'ViT-Z-99'" in capsys.readouterr().err and backbone_figure(study.settings).axes[0].containers
    )
    with pytest.raises(InputError, match="cannot read text"):
        evaluate(
            scenes / "rendered" / "focus_object.json", scenes / "rendered", "sum", "image-only:timm/resnet18.a1_in1k"
        )


def test_image_only_features_are_timm_s_own(album):
    import timm

    model, picture = (
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval(),
        Picture(str(album / "0.png")),
    )
    expected = model(
        timm.data.create_transform(**timm.data.resolve_model_data_config(model))(open_picture(picture))[None]
    )
    assert (
        functional.cosine_similarity(
            torch.tensor(Features("image-only:timm/resnet18.a1_in1k").images([picture])), expected
        )
        > 0.999
    )
