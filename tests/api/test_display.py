"""What a notebook and a terminal are shown."""

import io
import sys
from html.parser import HTMLParser
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

from clickloom import Report
from tests.conftest import SMALL

NOTEBOOKS = sorted((Path(__file__).parents[2] / "examples").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_example_notebook_runs_with_progress_bars_and_a_report(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "clear the outputs before you commit"
    for key, value in (SMALL | {"embedding.dimension": 16, "model.trees": 4}).items():
        monkeypatch.setenv(f"CLICKLOOM_{key.upper().replace('.', '__')}", str(value))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    with TemporaryDirectory() as sockets:  # tmp_path is too long for a socket's name
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        kernel.kernel_spec.argv[0] = sys.executable
        client = NotebookClient(notebook, kernel, resources={"metadata": {"path": tmp_path}})
        client.execute(cleanup_kc=True)
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [output.text for output in outputs if output.output_type == "stream"]
    pages = [output.data.get("text/html", "") for output in outputs]
    assert 'Ingesting <progress max="100" value="100"></progress> 100%' in pages
    assert "<svg" in pages[-1]


def test_report_is_shown_whole_inside_its_own_frame():
    page, tags = '<p title="a">&lt;script&gt; &amp; "</iframe></p>', []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)["srcdoc"]))
    parser.feed(Report(page)._repr_html_())
    assert tags == [("iframe", page)]


def test_terminal_gets_a_progress_bar(new, frame, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    new().ingest(frame)
    assert "Ingesting" in terminal.getvalue() and "100%" in terminal.getvalue()
