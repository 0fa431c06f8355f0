"""Run the demo, and store its outputs in the numbered notebooks. `make outputs` runs this."""

from pathlib import Path

import nbformat

from genecis_study import run
from genecis_study.core.checkout import project_dir
from genecis_study.report.notebooks import study_notebooks

WIDGET = "application/vnd.jupyter.widget-view+json"
WIDGET_NOTE = "An interactive view appears here when the notebook runs."


def readable(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Leave out progress bars, and put a note in the place of each widget, which needs a running kernel."""
    kept = []
    for output in outputs:
        if WIDGET in output.get("data", {}):
            kept.append(nbformat.v4.new_output("display_data", {"text/plain": WIDGET_NOTE}))
        elif output.get("name") != "stderr":
            kept.append(output)
    return kept


def store_outputs(executed: Path, source: Path) -> None:
    """Copy the outputs of the notebook `executed` into `source`."""
    outputs = {cell.id: cell.get("outputs", []) for cell in nbformat.read(executed, 4).cells}
    notebook = nbformat.read(source, 4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = readable(outputs[cell.id])
    nbformat.write(notebook, source)


if __name__ == "__main__":
    demo = run("demo", out=project_dir())
    for path in study_notebooks():
        store_outputs(demo.run_dir / path.name, path)
