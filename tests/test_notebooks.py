"""Every notebook runs with nothing on stderr, and what is committed is small and static."""

import json
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from interp.importing.hub import locate
from scripts import run_notebooks

each_notebook = pytest.mark.parametrize("path", run_notebooks.notebooks(), ids=lambda p: p.name)


def assert_static(text):
    assert len(text.encode()) <= 1_000_000
    notebook = nbformat.reads(text, as_version=4)
    assert "widgets" not in notebook.metadata
    cells = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    assert all(cell.execution_count for cell in cells)
    assert not any("execution" in cell.metadata for cell in cells)
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs
    assert [output for output in outputs if output.output_type == "error"] == []
    assert [output for output in outputs if output.get("name") == "stderr"] == []
    kinds = {kind for output in outputs for kind in output.get("data", {})}
    assert [kind for kind in kinds if "javascript" in kind or "widget" in kind] == []
    assert not any("<script" in o.get("data", {}).get("text/html", "").lower() for o in outputs)
    assert f"{run_notebooks.ROOT}/" not in json.dumps(outputs)


@each_notebook
def test_notebook_runs(path):
    # A cell tagged "download:NAME" fetches that model, so offline its notebook is skipped.
    for cell in nbformat.read(path, as_version=4).cells:
        for tag in cell.metadata.get("tags", []):
            if tag.startswith("download:"):
                try:
                    locate(tag.removeprefix("download:"))
                except ConnectionError as error:
                    pytest.skip(str(error))
    assert_static(run_notebooks.render(path))


@each_notebook
def test_committed_notebook_is_small_and_static(path):
    assert_static(path.read_text(encoding="utf-8"))


def write(path, *sources):
    nbformat.write(new_notebook(cells=[new_code_cell(source) for source in sources]), path)
    return path


def test_only_static_outputs_are_written_and_they_repeat(tmp_path):
    sources = [
        f"import os, sys\nassert sys.prefix == {sys.prefix!r}\n"
        "open('made', 'w').close()\nprint(os.path.abspath('made'))",
        "from tqdm.notebook import tqdm\nfor _ in tqdm(range(3)): pass",
        "display({'application/javascript': '1', 'text/html': '<SCRIPT>1</SCRIPT>',"
        " 'text/plain': 'kept'}, raw=True)",
        "import ipywidgets\nout = ipywidgets.Output()\nwith out: print('inside')\n"
        "ipywidgets.VBox([ipywidgets.IntSlider(), out])",
        "pass",
        "pass",
    ]
    first, second = (write(tmp_path / name, *sources) for name in ("a.ipynb", "b.ipynb"))
    assert run_notebooks.main([str(first), str(second)]) == 0
    assert first.read_text() == second.read_text()
    assert_static(first.read_text())
    cells = nbformat.read(first, as_version=4).cells
    assert cells[0].outputs[0].text.replace("\\", "/") == "./made\n"
    assert cells[1].outputs == []
    assert cells[2].outputs[0].data == {"text/plain": "kept"}
    assert [output.text for output in cells[3].outputs] == ["inside\n"]
    assert not (tmp_path / "made").exists()


def test_every_route_to_stderr_fails_the_run(tmp_path):
    sources = {
        "warning": "import os, sys, warnings, ipywidgets\nwarnings.warn('{}')",
        "descriptor": "os.write(2, b'{}\\n')",
        "captured": "out = ipywidgets.Output()\nwith out: print('{}', file=sys.stderr)",
        "appended": "out.append_stderr('{}')",
        "cleared": "from IPython.display import clear_output\n"
        "print('{}', file=sys.stderr, flush=True)\nclear_output()",
    }
    cells = [source.format(f"route-{name}") for name, source in sources.items()]
    with pytest.raises(run_notebooks.StderrError) as error:
        run_notebooks.render(write(tmp_path / "stderr.ipynb", *cells))
    assert [name for name in sources if f"route-{name}" not in str(error.value)] == []


@pytest.mark.parametrize(
    ("source", "reason"),
    [("1 / 0", "ZeroDivisionError"), ("print(('x' * 49 + '\\n') * 20_000)", "the limit")],
)
def test_a_failure_leaves_the_file_alone(tmp_path, capsys, source, reason):
    path = write(tmp_path / "bad.ipynb", source)
    before = path.read_text()
    assert run_notebooks.main([str(path)]) == 1
    assert reason in capsys.readouterr().err
    assert path.read_text() == before
