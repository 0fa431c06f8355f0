"""A student edits a definition in a live kernel and runs all cells: the result changes, and changes back."""

import importlib
import re
from contextlib import contextmanager

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

from genecis_study import run
from genecis_study.core.keys import key_of
from genecis_study.core.records import load_records
from genecis_study.core.run import make_run
from genecis_study.report.notebooks import study_notebooks
from genecis_study.report.page import entries


@pytest.fixture
def lab(tmp_path, tmp_path_factory, tiny):
    """Opens a notebook in a kernel that stays alive, and gives its "Run All", which takes an edit."""

    @contextmanager
    def open_notebook(number):
        (path,) = study_notebooks(number)
        sockets = {"transport": "ipc", "ip": str(tmp_path_factory.mktemp("k") / "k")}
        client = NotebookClient(nbformat.read(path, 4), config=Config(KernelManager=sockets), timeout=600)

        def run_all(old="", new=""):
            client.nb = nbformat.read(path, 4)
            cells = [cell for cell in client.nb.cells if cell.cell_type == "code"]
            assert not old or sum(cell.source.count(old) for cell in cells) == 1
            for cell in cells:
                cell.source = cell.source.replace(old, new)
                if "parameters" in cell.metadata.get("tags", []):
                    cell.source += f"\npreset = 'test'\nmodel = {tiny!r}\nout = {str(tmp_path)!r}"
            for position, cell in enumerate(client.nb.cells):
                client.execute_cell(cell, position)
            return str([cell.outputs for cell in cells])

        with client.setup_kernel():
            yield run_all

    return open_notebook


@pytest.fixture
def results(tmp_path, tiny):
    """Reads the numbers of the stock records of a kind, and those of the edited ones."""

    def read(kind):
        records = load_records(make_run("test", model=tiny, out=tmp_path), kind)
        stock = {record.name: record.numbers for record in records if not record.variant}
        edited = {re.sub(r" \(edited in .*\)", "", record.name): record.numbers for record in records if record.variant}
        return stock, edited

    return read


RULE = "return different_photos", "return different_photos & (reference.predicate == target.predicate)"
DROPOUT = "self.dropout = nn.Dropout(0.5)", "self.dropout = nn.Dropout(0.1)"
LOSS = "LOGIT_SCALE = 100", "LOGIT_SCALE = 10"
FUSION = "return functional.logsigmoid(logits).sum(-1)", "return logits.amin(-1)"
IMAGE_ONLY = "return functional.normalize(0 * correction + image, dim=-1)"
ADAPTOR = "nn.GELU()", "nn.Tanh()"


@pytest.mark.parametrize(
    ("number", "kind", "edits"),
    [
        ("03", "conditions", [RULE]),
        ("04", "training", [DROPOUT, LOSS]),
        ("06", "validation", [FUSION]),
        ("11", "trained", [ADAPTOR]),
    ],
)
def test_an_edit_changes_the_result_and_undoing_it_changes_it_back(number, kind, edits, lab, results):
    with lab(number) as run_all:
        assert f"edited in {number}" not in run_all()
        stock, edited = results(kind)
        assert stock and not edited
        for edit in edits:
            assert f"edited in {number}" in run_all(*edit), "the edit is shown beside the stock result"
            unchanged, edited = results(kind)
            assert unchanged == stock
            assert any(numbers != stock[name] for name, numbers in edited.items())
        assert f"edited in {number}" not in run_all()
        assert results(kind) == (stock, {})


def test_a_later_notebook_scores_the_edit_and_until_then_is_out_of_date(lab, results, tmp_path, tiny):
    def evaluate():
        study = run("test", "05", model=tiny, out=tmp_path)
        return study, (study.run_dir / "05_evaluate.ipynb").read_text()

    def out_of_date(study):
        return {entry.section.kind for entry in entries(study) if entry.change}

    study, _ = evaluate()
    with lab("04") as run_all:
        # The stock class could load these weights too, but it would score them differently.
        run_all("return functional.normalize(correction + gate * text + (1 - gate) * image, dim=-1)", IMAGE_ONLY)
    assert out_of_date(study) == {"benchmark"}
    assert "edited in 04" in evaluate()[1] and not out_of_date(study)
    stock, edited = results("benchmark")
    assert edited["combiner"] == stock["image"] != stock["combiner"]


@pytest.mark.parametrize("path", study_notebooks(), ids=lambda path: path.stem)
def test_an_unedited_notebook_shares_its_keys_with_the_package(path):
    cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    namespace = {"__name__": "__main__"}
    for cell in cells:
        if cell.startswith("#| export"):
            exec(cell, namespace)
    for module in re.findall(r"#\| default_exp (\S+)", "\n".join(cells)):
        exported = importlib.import_module(f"genecis_study.{module}")
        for name in exported.__all__:
            assert key_of(namespace[name]) == key_of(getattr(exported, name)), name
