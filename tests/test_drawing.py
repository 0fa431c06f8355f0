"""What the drawing of a scene graph shows."""

from itertools import combinations

import pytest

from genecis_study import InputError
from genecis_study.mining.drawing import draw_graph, things_and_arcs
from genecis_study.mining.parser import find_mentions


@pytest.mark.parametrize(
    ("caption", "expected_things", "expected_arcs"),
    [
        ("a black dog plays with a white dog", ["black dog", "white dog"], [(0, "play with", 1)]),
        ("the black dog plays with the white dog", ["black dog", "white dog"], [(0, "play with", 1)]),
        ("the dog chases the dog", ["dog", "dog"], [(0, "chase", 1)]),
        ("two goats staring at each other", ["goat", "goat"], [(0, "stare at", 1)]),
        ("a cat on a rug. The cat is brown", ["brown cat", "rug"], [(0, "on", 1)]),
        (
            "a man in a red hat and a boy in a blue hat",
            ["man", "red hat", "boy", "blue hat"],
            [(0, "in", 1), (2, "in", 3)],
        ),
    ],
)
def test_each_thing_is_drawn_once_with_its_own_attributes(caption, expected_things, expected_arcs):
    things, arcs = things_and_arcs(*find_mentions([caption]))
    assert [" ".join([*thing.attributes, thing.name]) for thing in things] == expected_things
    assert arcs == expected_arcs


@pytest.mark.parametrize(
    ("caption", "labels"),
    [
        ("a black dog plays with a white dog", ["black", "dog", "dog", "play with", "white"]),
        ("a tray with a teapot on it", ["on", "teapot", "tray", "with"]),
        ("a man holds a dog. The man feeds the dog", ["dog", "feed", "hold", "man"]),
        ("a man and a woman on a bench and a rug", ["bench", "man", "on", "on", "on", "on", "rug", "woman"]),
    ],
)
def test_every_label_is_there_and_none_hides_another(caption, labels):
    figure = draw_graph(caption)
    figure.draw_without_rendering()
    texts = [text for text in figure.axes[0].texts if text.get_text()]
    assert sorted(text.get_text() for text in texts) == labels
    for first, second in combinations(texts, 2):
        assert not first.get_window_extent().overlaps(second.get_window_extent()), (first, second)


@pytest.mark.parametrize(
    ("caption", "message"),
    [
        ("", "is empty"),
        (" \n", "is empty"),
        ("ein Hund in einem Park", "English only"),
        ("$x^$ ?!" + " near a box" * 30, "can be drawn"),
    ],
)
def test_a_caption_with_nothing_to_draw_gets_a_message(caption, message):
    figure = draw_graph(caption)
    figure.draw_without_rendering()
    assert any(message in text.get_text() for text in figure.texts)


def test_what_is_not_a_caption_is_refused():
    with pytest.raises(InputError, match="not text"):
        draw_graph(None)
