"""Runs a notebook's cells in this process, which saves the start of a kernel."""

import json
from pathlib import Path

from IPython.display import display

NOTEBOOKS = Path(__file__).parents[1] / "nbs"


def run_cells(cells, **parameters):
    """Run `cells` with the preset `test`, injecting `parameters` as papermill does. Returns the namespace."""
    given = {"preset": "test"} | {name: str(value) for name, value in parameters.items()}
    injected = "# Parameters\n" + "".join(f"{name} = {value!r}\n" for name, value in given.items())
    after = next(number for number, cell in enumerate(cells, 1) if cell.startswith("preset"))
    namespace = {"__name__": "__main__", "In": [], "display": display}
    for cell in [*cells[:after], injected, *cells[after:]]:
        namespace["In"].append(cell)
        exec(cell, namespace)
    return namespace


def run_notebook(name, edits=None, **parameters):
    """Run the notebook `name`, with each key of `edits` replaced by its value."""
    notebook = json.loads((NOTEBOOKS / f"{name}.ipynb").read_text(encoding="utf-8"))
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    for old, new in (edits or {}).items():
        assert any(old in cell for cell in cells), f"{name} does not contain {old!r}"
        cells = [cell.replace(old, new) for cell in cells]
    return run_cells(cells, **parameters)
