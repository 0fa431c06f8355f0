import json
import random
from collections import Counter
from itertools import product
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genecis_study import InputError, mine
from genecis_study.mining import triplets as rule
from genecis_study.mining.triplets import mine_triplets

RATINGS = {"dog": 5.0, "cat": 4.9, "sofa": 4.8, "beach": 4.7, "rug": 4.8, "idea": 1.6, "xyzzy": -1.0}
FACT = st.tuples(
    st.sampled_from("abcdefg"),
    st.sampled_from(["dog", "cat", "idea"]),
    st.sampled_from(["on", "by"]),
    st.sampled_from(list(RATINGS)),
)


def table(facts):
    return pd.DataFrame(facts, columns=["image", "subject", "predicate", "object"])


def passes(reference, target, threshold):
    total = sum(round(100 * RATINGS[word]) for word in (reference[1], target[1], reference[3], target[3]))
    return reference[0] != target[0] and reference[3] != target[3] and total > round(400 * threshold)


def triples(frame):
    return list(frame[["reference", "target", "condition"]].itertuples(index=False, name=None))


@given(
    st.lists(FACT, min_size=10, max_size=80),
    st.integers(1, 4),
    st.sampled_from([-1, 3, 4.8, 4.85]),
    st.integers(1, 400),
)
def test_triplets_are_those_of_the_rule_written_naively(facts, min_images, threshold, n):
    images = Counter(subject for _, subject in {fact[:2] for fact in facts})
    expected = {
        (a[0], b[0], f"{b[2]} {b[3]}")
        for a, b in product(facts, facts)
        if a[1] == b[1] and images[a[1]] >= min_images and passes(a, b, threshold)
    }
    if not expected:
        with pytest.raises(InputError, match="no triplet"):
            mine_triplets(table(facts), n, 0, min_images, threshold, RATINGS.get)
        return
    mined = triples(mine_triplets(table(facts), n, 0, min_images, threshold, RATINGS.get))
    with patch("genecis_study.mining.facts._BLOCK", 3):
        chunks = [table(facts[:7]), table([]), table(facts[7:])]
        assert triples(mine_triplets(chunks, n, 0, min_images, threshold, RATINGS.get)) == mined
    assert len(mined) == len(set(mined)) == min(n, len(expected)) and set(mined) <= expected


@pytest.mark.parametrize(("size", "n", "repeats"), [(4000, 20_000, 1), (16, 1, 600)], ids=["drawn", "listed"])
def test_triplets_are_distributed_as_by_a_rejection_loop(size, n, repeats):
    rng = random.Random(0)
    nouns = list(RATINGS)[1:]
    facts = [(str(i), "dog" if i % 4 else "cat", "on", rng.choices(nouns, [1, 9, 3, 2, 2, 1])[0]) for i in range(size)]
    rows = {}
    for fact in facts:
        rows.setdefault(fact[1], {}).setdefault(fact[3], []).append(fact)
    naive = Counter()
    while naive.total() < 20_000:
        reference = rng.choice(facts)  # one relation a photo, so subjects come in proportion to their photos
        others = [group for noun, group in rows[reference[1]].items() if noun != reference[3]]
        if passes(reference, target := rng.choice(rng.choice(others)), 4.8):
            naive[reference[1], reference[3], target[3]] += 1
    mined = pd.concat(mine_triplets(table(facts), n, seed, 1, 4.8, RATINGS.get) for seed in range(repeats))
    ours = Counter(mined[["subject", "reference_object", "object"]].itertuples(index=False, name=None))
    for cell in naive | ours:
        share = naive[cell] / naive.total()
        assert ours[cell] / len(mined) == pytest.approx(share, abs=4 * (2 * share / len(mined)) ** 0.5)


def test_mine_is_seeded_and_says_when_too_few_exist(cli, scenes, tmp_path):
    def run(n, seed):
        status, out, err = cli(
            "mine", scenes / "train" / "captions.csv", "-n", n, "--seed", seed, "-o", tmp_path / "t.parquet"
        )
        assert (status, out) == (0, "")
        return triples(pd.read_parquet(tmp_path / "t.parquet")), err

    assert run(50, 1)[0] == run(50, 1)[0] != run(50, 2)[0]
    found, err = run(10**9, 0)
    assert f"Only {len(found):,} distinct triplets exist" in err
    assert pq.read_schema(tmp_path / "t.parquet").metadata[b"genecis_study.triplets"] == b"1"


def test_failures_name_the_cause_and_lose_nothing(cli, scenes, tmp_path):
    (table := tmp_path / "few.csv").write_text("image,caption\na,a dog on a sofa\n")
    (bare := tmp_path / "bare.txt").write_text("a dog on a sofa\n")
    cli("mine", scenes / "train" / "captions.csv", "-n", 5, "-o", out := tmp_path / "t.parquet")
    before = out.read_bytes(), table.read_bytes()
    for source, target, cause in [
        (table, out, "no triplet"),
        (bare, out, "no image names"),
        (tmp_path / "x.csv", out, "not exist"),
        (table, table, "not replaced"),
    ]:
        status, _, err = cli("mine", source, "-o", target)
        assert status == 1 and cause in err
    assert before == (out.read_bytes(), table.read_bytes())


def test_parse_prints_one_line_a_caption(cli, tmp_path):
    (tmp_path / "a.txt").write_text("A BROWN DOG ON THE BEACH.\n\n🙂\n")
    status, out, err = cli("parse", tmp_path / "a.txt")
    first, *rest = map(json.loads, out.splitlines())
    assert first == {
        "caption": "A BROWN DOG ON THE BEACH.",
        "relations": [["dog", "on", "beach"]],
        "attributes": [["dog", "brown"]],
    }
    assert status == 0 and [line["caption"] for line in rest] == ["", "🙂"] and "2 have no relation" in err


@given(st.lists(FACT, min_size=20, max_size=80), st.integers(1, 400))
def test_an_edited_rule_gives_its_own_triplets(facts, n):
    def same_predicate(reference, target):
        return (reference.photo != target.photo) & (reference.predicate == target.predicate)

    expected = {
        (a[0], b[0], f"{b[3]}, {b[2]}") for a, b in product(facts, facts) if a[1:3] == b[1:3] and passes(a, b, -1)
    }
    with (
        patch.object(rule, "is_triplet", same_predicate),
        patch.object(rule, "condition_of", lambda target: target.object + ", " + target.predicate),
    ):
        if not expected:
            with pytest.raises(InputError, match="no triplet"):
                mine_triplets(table(facts), n, 0, 1, -1, RATINGS.get)
            return
        mined = triples(mine_triplets(table(facts), n, 0, 1, -1, RATINGS.get))
    assert len(mined) == len(set(mined)) == min(n, len(expected)) and set(mined) <= expected


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda reference, target: target.photo < 0, "50,000,000,000 candidate pairs, none .* passes the rule"),
        (lambda reference, target: True, "one True or False for each pair"),
        (lambda reference, target: target.photo, "one True or False for each pair"),
    ],
    ids=["refuses all", "one verdict", "numbers"],
)
def test_a_rule_that_cannot_work_is_explained_without_listing_all_pairs(monkeypatch, edit, cause):
    facts = [(str(number), "dog", "on", "sofa" if number < 125_000 else "rug") for number in range(325_000)]
    monkeypatch.setattr(rule, "is_triplet", edit)
    with pytest.raises(InputError, match=cause):
        mine_triplets(table(facts), 1000, rate=RATINGS.get)


def test_stored_triplets_open_and_the_same_captions_still_give_them(tmp_path):
    stored = Path(__file__).parent / "stored" / "v1"
    (out := tmp_path / "triplets.parquet").write_bytes((stored / "triplets.parquet").read_bytes())
    earlier = pd.read_parquet(out)
    assert len(earlier) == 11 and set(earlier["subject"]) == {"dog", "horse"}
    mine(stored / "triplet_captions.csv", n=12, seed=3, out=out, min_images=2)  # which knows the file as ours
    pd.testing.assert_frame_equal(pd.read_parquet(out), earlier)
