import pytest
from hypothesis import given
from hypothesis import strategies as st

from genecis_study import InputError
from genecis_study.retrieval.conditions import read_condition
from genecis_study.retrieval.profile import read_profile

ADJECTIVES = frozenset(read_profile().adjectives)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("ceiling", "shows ceiling"),
        ("  Olive   GREEN ", "is olive green"),
        ("grey", "is grey"),
        ("color", "same color"),
        ("the same colour", "same color"),
        ("in the same material", "same material"),
        ("a different color", "not same color"),
        ("red color", "is red"),
        ("made of stone", "is stone"),
        ("on canvas", "shows canvas"),
        ("red car", "shows red car"),
        ("without people", "not shows people"),
        ("no people in it", "not shows people"),
        ("with no cars", "not shows cars"),
        ("not with a hat", "not shows hat"),
        ("isn’t red", "not is red"),
        ("without people, dogs or cars", "not shows people; not shows dogs; not shows cars"),
        ("without people, on a beach", "not shows people; shows beach"),
        ("without people and on a beach", "not shows people; shows beach"),
        ("no people and a dog", "not shows people; shows dog"),
        ("no leash but a collar", "not shows leash; shows collar"),
        ("a cat instead of a dog", "shows cat; not shows dog"),
        ("the same dog, but on a beach", "shows dog; shows beach"),
        ("the same dog on a beach", "shows dog; shows beach"),
        ("a no-entry sign", "shows no-entry sign"),
        ("sandwich", "shows sandwich"),
        ("tin can", "shows tin can"),
        ("the same", ""),
    ],
)
def test_conditions_are_read_as_people_mean_them(condition, expected):
    clauses = read_condition(condition, ADJECTIVES)
    assert "; ".join(map(str, clauses)).replace("“", "").replace("”", "") == expected


@pytest.mark.parametrize("condition", ["a dog or a cat", "red or blue"])
def test_alternatives_are_refused_rather_than_read_as_both(condition):
    with pytest.raises(InputError, match="one at a time"):
        read_condition(condition, ADJECTIVES)


@given(st.text().filter(str.strip))
def test_any_text_gives_distinct_non_empty_clauses(condition):
    clauses = read_condition(condition, ADJECTIVES)
    assert len(set(clauses)) == len(clauses) and all(clause.text.strip() for clause in clauses)
