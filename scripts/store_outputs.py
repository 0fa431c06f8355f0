"""Run the demo, and store its outputs in the numbered notebooks. `make outputs` runs this."""

import base64
import io
from pathlib import Path

import nbformat
from PIL import Image

from genecis_study import run
from genecis_study.core.checkout import project_dir
from genecis_study.report.notebooks import study_notebooks

WIDGET = "application/vnd.jupyter.widget-view+json"
WIDGET_NOTE = "An interactive view appears here when the notebook runs."

LARGEST_PNG = 100_000  # characters; a larger picture is stored as a JPEG, to keep each notebook under 1 MB


def as_jpeg(png: str) -> str:
    """Convert a picture in base64."""
    file = io.BytesIO()
    Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB").save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def readable(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Leave out progress bars, and put a note in the place of each widget, which needs a running kernel."""
    kept = []
    for output in outputs:
        data = output.get("data", {})
        if len(data.get("image/png", "")) > LARGEST_PNG:
            data["image/jpeg"] = as_jpeg(data.pop("image/png"))
        if WIDGET in data:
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
