"""A step's key changes with whatever the step reaches, and with nothing else."""

import ast
import sys
import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genecis_study import InputError
from genecis_study.core import code
from genecis_study.core.keys import key_of
from genecis_study.core.steps import step
from genecis_study.files.pictures import Picture

PROGRAM = '''
import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SCALE = 100
WORDS = {"on", "in", "by"}
PATTERN = re.compile("a+")
RULES = {"sum": lambda a, b: a + b, "first": lambda a, b: a}
UNUSED = 1


def unrelated():
    return UNUSED + 1


@functools.cache
def remembered(word):
    return word.lower()


def even(n):
    return n == 0 or odd(n - 1)


def odd(n):
    return n != 0 and even(n - 1)


class Point(NamedTuple):
    x: int = 3


class Base:
    def inherited(self):
        return 0.25


@dataclass
class Model(Base):
    """A model."""

    width: int = 8
    limit = 7

    @property
    def half(self):
        return self.width // 2

    @staticmethod
    def fixed():
        return "fixed"


def make_shift(by):
    return lambda x: x + by


shift = make_shift(5)


def helper(x, power=2):
    """Raise x to a power."""
    try:
        total = np.sum([SCALE * item for item in x])  # the scale
    except ValueError:
        total = -1
    if total > 9:
        total = shift(total)
    return total**power


def target(x):
    class Local:
        """A class inside a function."""

    return helper(x), WORDS, PATTERN, RULES, remembered, even(4), Point(), Model(), Local
'''


def key_of_program(source, cells=False):
    """Run `source` as one module, or a statement at a time as a notebook does, and hash its `target`."""
    namespace = {"__name__": "__main__"}
    statements = ast.parse(source).body
    for body in [[statement] for statement in statements] if cells else [statements]:
        exec(compile(ast.Module(body, []), "<cell>", "exec"), namespace)
    return key_of(namespace["target"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 100", "SCALE = 100.0"),
        ('"by"', '"at"'),
        ('"a+"', '"a*"'),
        ("a + b,", "a - b,"),
        ('"sum": lambda a, b: a + b, "first": lambda a, b: a', '"sum": lambda a, b: a, "first": lambda a, b: a + b'),
        ("word.lower()", "word.upper()"),
        ("n != 0", "n != 1"),
        ("x: int = 3", "x: int = 4"),
        ("0.25", "0.5"),
        ("width: int = 8", "width: int = 9"),
        ("limit = 7", "limit = 6"),
        ("// 2", "// 3"),
        ('"fixed"', '"other"'),
        ("make_shift(5)", "make_shift(6)"),
        ("power=2", "power=3"),
        ("np.sum", "np.prod"),
        ("SCALE * item", "SCALE + item"),
        ("except ValueError", "except KeyError"),
        ("total > 9", "total >= 9"),
        ("    return total**power", "        return total**power"),
    ],
)
def test_a_change_that_the_step_reaches_changes_its_key(old, new):
    assert PROGRAM.count(old) == 1
    assert key_of_program(PROGRAM.replace(old, new)) != key_of_program(PROGRAM)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# the scale", "# another comment\n        # on two lines"),
        ("Raise x to a power.", "Other words."),
        ('    """Raise x to a power."""\n', ""),
        ('"""A model."""', '"""Another docstring."""'),
        ("A class inside a function.", "Other words."),
        ("UNUSED = 1", "UNUSED = 2\n\n\n"),
        ("UNUSED + 1", "UNUSED + SCALE"),
        ('{"on", "in", "by"}', '{"by", "on", "in"}'),
        ("lambda a, b: a + b", "lambda a, b: (a\n+\nb)"),
    ],
)
def test_comments_docstrings_and_unrelated_code_do_not(old, new):
    assert PROGRAM.count(old) == 1
    assert key_of_program(PROGRAM.replace(old, new)) == key_of_program(PROGRAM)


def test_cells_and_a_module_share_their_keys():
    assert key_of_program(PROGRAM, cells=True) == key_of_program(PROGRAM)


def test_the_version_of_a_library_counts_only_if_it_is_reached(monkeypatch):
    def key_after_upgrading(library):
        real = code.metadata.version
        with monkeypatch.context() as patch:
            patch.setattr(code.metadata, "version", lambda name: "99" if name == library else real(name))
            code.library_version.cache_clear()
            key = key_of_program(PROGRAM)
        code.library_version.cache_clear()
        return key

    assert key_after_upgrading("pandas") == key_of_program(PROGRAM) != key_after_upgrading("numpy")


def test_the_loaded_code_counts_and_not_the_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_rates.py").write_text("RATE = 0.5\nOTHER = 1\n")
    (tmp_path / "my_step.py").write_text("def rate():\n    import my_rates\n    return my_rates.RATE\n")
    import my_rates
    import my_step

    before = key_of(my_step.rate)
    (tmp_path / "my_rates.py").write_text("RATE = 0.1\nOTHER = 1\n")
    my_rates.OTHER = 2
    assert key_of(my_step.rate) == before
    my_rates.RATE = 0.1
    assert key_of(my_step.rate) != before


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.text("ab1", max_size=2) | st.binary(max_size=1),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text("ab"), inner),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_two_values_share_a_key_only_if_they_are_the_same(first, second):
    assert (key_of(first) == key_of(second)) == (repr(first) == repr(second))
    assert key_of(first) == key_of(ast.literal_eval(repr(first)))


def test_arrays_tables_and_networks_count_by_their_contents():
    def linear(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(2, 2)

    def values():
        arrays = [np.zeros(4), np.zeros((2, 2)), np.zeros(4, int), np.zeros(0), np.array(["a"], object)]
        tensors = [torch.zeros(4), torch.zeros(4, dtype=torch.bfloat16), torch.tensor(1.0), torch.zeros(0)]
        tables = [pd.DataFrame({name: words}) for name in "ab" for words in (["x", "y"], ["y", "x"])]
        networks = [linear(0), linear(1), torch.nn.Dropout(0.5), torch.nn.Dropout(0.1)]
        return [*arrays, *tensors, *tables, *networks, partial(max, 1), partial(max, 2), partial(min, 1)]

    keys = [key_of(value) for value in values()]
    assert len(set(keys)) == len(keys) and keys == [key_of(value) for value in values()]


def test_files_count_by_their_bytes_also_behind_a_link(tmp_path):
    for folder in ("data", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "data" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "data")
    a, b, copy = (tmp_path / "elsewhere" / name for name in ("a", "b", "copy"))
    for path, text in [(a, "dog"), (b, "cat"), (copy, "dog")]:
        path.write_text(text)
    assert key_of(Picture(str(a))) == key_of(Picture(str(copy))) != key_of(Picture(str(a), (0, 0, 1, 1)))
    assert key_of([a, b, a]) != key_of([a, b, b])
    before = key_of(tmp_path / "data")
    b.write_text("cow")
    assert key_of(tmp_path / "data") != before


def test_something_without_contents_is_explained():
    with pytest.raises(InputError, match=r"reaches a lock.*cache_key"):
        key_of([threading.Lock()])


@pytest.mark.usefixtures("empty_cache")
def test_a_step_runs_once_for_each_set_of_deciding_arguments(capsys):
    @step("sums.txt", ignore=["cluster"])
    def total(out, numbers, start=0, cluster=None):
        print("ran")
        out.write_text(str(sum(numbers, start)))

    paths = [total([1, 2]), total([1, 2], 0), total(numbers=[1, 2], cluster="there"), total([1, 2], start=1)]
    assert [path.read_text() for path in paths] == ["3", "3", "3", "4"]
    assert capsys.readouterr().out == "ran\n" * 2


def test_using_an_optimiser_does_not_change_its_key():
    import torch

    class Idle(torch.optim.SGD):
        def step(self, closure=None):
            pass

    before = key_of(Idle)
    Idle([torch.zeros(1, requires_grad=True)]).step()
    assert key_of(Idle) == before
