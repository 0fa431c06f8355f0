"""The caption parser, through its public functions."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genecis_study.core.errors import InputError
from genecis_study.mining.mentions import MAX_GROUP, SceneGraph
from genecis_study.mining.parser import parse_captions
from genecis_study.mining.workers import MAX_CAPTION_CHARS

FACTUAL_DEV = Path(__file__).resolve().parents[2] / "shared" / "data" / "factual" / "dev.csv"


def parse(caption):
    (graph,) = parse_captions([caption])
    return graph


def facts(written):
    """'a|b|c; d|e|f' as a set of tuples."""
    return {tuple(fact.split("|")) for fact in written.split("; ") if fact}


RELATIONS = {
    "painting of a brown horse on a canvas, with a black tail and upright posture": (
        "painting|of|horse; horse|on|canvas; horse|with|tail; horse|with|posture"
    ),
    "young swimmer in a swimming pool": "swimmer|in|swimming pool",
    "a truck in a parking lot": "truck|in|parking lot",
    "a boy riding bikes": "boy|ride|bike",
    "horses grazing on a meadow": "horse|graze on|meadow",
    "the lamp is in front of the sofa": "lamp|in front of|sofa",
    "a parrot on top of a wardrobe": "parrot|on top of|wardrobe",
    "several boats are moored next to a wooden pier in a harbour": "boat|moor next to|pier; boat|in|harbour",
    "two goats staring at each other while standing on a rock": "goat|stare at|goat; goat|stand on|rock",
    "a man in a red shirt is riding a bike": "man|in|shirt; man|ride|bike",
    "a woman in a green coat pushing a wheelbarrow": "woman|in|coat; woman|push|wheelbarrow",
    "a girl with a fox that holds a sock": "girl|with|fox; fox|hold|sock",
    "the stool the baker is sitting on": "baker|sit on|stool",
    "On the beach, a dog catches a frisbee.": "dog|on|beach; dog|catch|frisbee",
    "a moth on a donkey's ear": "moth|on|ear; donkey|have|ear",
    "a tray with a teapot on it": "tray|with|teapot; teapot|on|tray",
    "a girl in pink climbs a ladder": "girl|in|clothes; girl|climb|ladder",
    "a towel on an oven door": "towel|on|oven door; oven|have|oven door",
    # Coordination
    "a man and a woman on a bench": "man|on|bench; woman|on|bench",
    "a boy, a girl and a goat run on the grass": "boy|run on|grass; girl|run on|grass; goat|run on|grass",
    "a clown wearing a hat and a scarf": "clown|wear|hat; clown|wear|scarf",
    "a dog chases a ball and a cat sleeps on a sofa": "dog|chase|ball; cat|sleep on|sofa",
    # Collectives
    "a herd of cows in a field": "cow|in|field",
    "a large flock of geese on a pond": "goose|on|pond",
    "a group of people next to a tram": "person|next to|tram",
    "one of the dogs carries a stick": "dog|carry|stick",
    # Passives
    "a dog chased by a cat": "cat|chase|dog",
    "a ball is being thrown by a boy": "boy|throw|ball",
    "a cake was eaten by two children": "child|eat|cake",
    "a van parked by the canal": "van|park by|canal",
    # Short, or with rare words, but English
    "cat in box": "cat|in|box",
    "tv on wall": "tv|on|wall",
    "labradoodle on futon": "labradoodle|on|futon",
    "a die on a table": "die|on|table",
    "a dog 🐶 on a beach https://example.com/cat-on-mat": "dog|on|beach",
}


@pytest.mark.parametrize("caption", RELATIONS)
def test_relations(caption):
    assert set(parse(caption).relations) == facts(RELATIONS[caption])


@pytest.mark.parametrize("caption", ["a dog on the beach.", *RELATIONS])
def test_case_and_spacing_do_not_matter(caption):
    assert parse(caption.upper()) == parse(caption.title()) == parse(caption.replace(" ", " \t")) == parse(caption)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("painting of a brown horse on a canvas", "horse|brown"),
        ("a black and white dog", "dog|black; dog|white"),
        ("a black-and-white dog", "dog|black; dog|white"),
        ("orange shirt", "shirt|orange"),
        ("an orange on a table", ""),
        ("a wooden pier", "pier|wooden"),
        ("a glass on a stone wall", "wall|stone"),
        ("the dog is brown", "dog|brown"),
        ("the dog is not brown", ""),
        ("a light blue tennis ball", "tennis ball|blue"),
    ],
)
def test_attributes(caption, expected):
    assert set(parse(caption).attributes) == facts(expected)


def test_entities_are_bare_singular_nouns():
    graph = parse("Three old men and some people watch 2 yellow tennis balls near the benches behind them")
    assert graph.entities == ("man", "person", "tennis ball", "bench")


@pytest.mark.parametrize(
    ("caption", "present"),
    [
        ("a kitchen without a window", "kitchen"),
        ("a kitchen without any big windows or doors", "kitchen"),
        ("a kitchen that does not have a window", "kitchen"),
        ("a kitchen lacking a window", "kitchen"),
        ("a wall without a picture of a dog", "wall"),
        ("a street with no people", "street"),
        ("a street without a red or a blue car", "street"),
        ("no people on the beach", "beach"),
        ("there are no clouds in the sky", "sky"),
        ("a room with neither a bed nor a desk", "room"),
        ("a man is not wearing a hat", "man"),
        ("a man isn’t wearing a red hat", "man"),
        ("a man without a hat, a dog or a cat", "man"),
    ],
)
def test_negated_things_are_absent(caption, present):
    assert parse(caption) == SceneGraph((present,), (), ())


def test_negation_ends_with_its_phrase():
    assert set(parse("a man without a helmet rides a bike").relations) == facts("man|ride|bike")
    assert set(parse("a girl wearing no shoes and a red dress").relations) == facts("girl|wear|dress")


@pytest.mark.parametrize(
    "caption",
    [
        "",
        " \n",
        "🐶🏖️",
        "...",
        "https://example.com/a-dog-on-the-beach.jpg",
        "www.example.com/man/on/horse",
        "ein Hund in einem Park",
        "Katze in Kiste",
        "een hond in het park",
        "un chat sur la table",
        "le chat a une balle",
        "un perro en la playa",
        "la donna in cucina",
        "um cachorro na praia",
        "koira on rannalla",
        "собака на пляже",
        "海滩上的狗",
        "كلب على الشاطئ",
    ],
)
def test_no_english_no_graph(caption):
    assert parse(caption) == SceneGraph((), (), ())


SOUP = "a the no not and or , . 's of on by with without to it he who is red dog man top herd riding chased can".split()  # noqa: SIM905


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text(max_size=60) | st.lists(st.sampled_from(SOUP), max_size=14).map(" ".join))
def test_any_text_gives_a_well_formed_graph(caption):
    graph = parse(caption)
    assert all(len(set(part)) == len(part) for part in graph)
    assert all(entity and entity == entity.lower() and entity not in ("it", "he") for entity in graph.entities)
    assert all(noun in graph.entities and attribute for noun, attribute in graph.attributes)
    for subject, predicate, target in graph.relations:
        assert predicate and {subject, target} <= set(graph.entities)


def test_two_things_of_one_name_can_be_related_but_nothing_to_itself():
    captions = ["a dog chasing another dog", "two goats staring at each other", "two cats washing themselves"]
    found = [graph.relations for graph in parse_captions(captions)]
    assert found == [(("dog", "chase", "dog"),), (("goat", "stare at", "goat"),), ()]


def test_non_breaking_spaces_separate_words():
    assert parse("a\u00a0dog\u00a0on\u00a0a\u00a0sofa").relations == (("dog", "on", "sofa"),)


def test_long_coordinations_give_boundedly_many_relations():
    left, right = (" and ".join(f"the {kind}{n} box" for n in range(200)) for kind in ("toy", "tool"))
    assert 0 < len(parse(f"{left} on {right}").relations) <= MAX_GROUP**2


def test_workers_and_batching_do_not_matter():
    captions = [f"{caption} near {n % 20} trees" for n in range(25) for caption in RELATIONS]
    graphs = list(parse_captions(captions, workers=1))
    assert list(parse_captions(captions, workers=2)) == graphs
    assert [parse(caption) for caption in captions[::37]] == graphs[::37]


def test_a_script_needs_no_main_guard(tmp_path):
    script = "from genecis_study.mining.parser import parse_captions\n"
    script += "print(len(list(parse_captions([f'{n} dogs' for n in range(600)], workers=2))))"
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], timeout=120).split() == [b"600"]


def test_bad_input_is_refused_at_the_call():
    with pytest.raises(InputError, match=r"Caption 2 has 10,001 characters"):
        parse_captions(["a dog", "x" * (MAX_CAPTION_CHARS + 1)])
    with pytest.raises(InputError, match="not one string"):
        parse_captions("a dog")
    with pytest.raises(InputError, match="workers"):
        parse_captions(["a dog"], workers=0)


def head(phrase):
    """The last word, with number and FACTUAL's ':1' suffix folded away."""
    word = re.sub(r":\d+$", "", phrase.lower().split()[-1])
    word = {"men": "man", "women": "woman", "people": "person", "children": "child"}.get(word, word)
    return re.sub(r"(ies|es|s|e|y)$", "", word)


@pytest.mark.skipif(not FACTUAL_DEV.exists(), reason="FACTUAL's dev.csv is not in ../shared/data/factual")
def test_f1_on_factual():
    """A relation is right when it links the same two head words as a gold one; FACTUAL rewrites the rest."""
    with FACTUAL_DEV.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    right = total = 0
    for row, graph in zip(rows, parse_captions([row["caption"] for row in rows]), strict=True):
        listed = ([part.strip() for part in fact.split(",")] for fact in re.findall(r"\((.*?)\)", row["scene_graph"]))
        gold = {frozenset((head(fact[0]), head(fact[-1]))) for fact in listed if len(fact) >= 3 and fact[1] != "is"}
        ours = {frozenset((head(subject), head(target))) for subject, _, target in graph.relations}
        right += len(gold & ours)
        total += len(gold) + len(ours)
    assert 2 * right / total >= 0.90
