"""Runs the notebooks, and stores them with their output."""

import argparse
import os
import re
import tempfile
from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


def run_and_store(path: Path) -> None:
    """Leaves out what belongs to this run alone: timings, progress bars and the names of temporary folders."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        client = nbclient.NotebookClient(
            notebook, record_timing=False, coalesce_streams=True, resources={"metadata": {"path": folder}}
        )
        client.execute(env={**os.environ, "TMPDIR": folder})
    notebook.metadata.pop("language_info", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    text = re.sub(rf"{re.escape(folder)}/(tmp\w+/)?", "", nbformat.writes(notebook))
    path.write_text(text + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS, help="by default, all of them")
    for path in parser.parse_args().notebooks:
        print(path.name, flush=True)
        run_and_store(path)


if __name__ == "__main__":
    main()
