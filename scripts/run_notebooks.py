"""Execute notebooks and write them back with static outputs only.

A notebook that raises or writes to stderr is reported and left unchanged.

Usage: python scripts/run_notebooks.py [paths]    (default: every notebook in notebooks/)
"""

import argparse
import hashlib
import os
import re
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

ROOT = Path(__file__).resolve().parents[1]
MAX_BYTES = 1_000_000
CELL_TIMEOUT = 600  # seconds
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


class TooLargeError(ValueError):
    """The executed notebook is too large to commit."""


class StderrError(RuntimeError):
    """The notebook wrote to stderr, which JupyterLab shows in red."""


class _RecordingClient(NotebookClient):
    """Records stderr streams as they arrive, since `clear_output` removes them from a cell."""

    def __init__(self, notebook, **options):
        super().__init__(notebook, **options)
        self.stderr_lines = []

    def process_message(self, msg, cell, cell_index):
        if msg["msg_type"] == "stream" and msg["content"]["name"] == "stderr":
            self.stderr_lines.append(f"cell {cell_index + 1}: {msg['content']['text']}")
        return super().process_message(msg, cell, cell_index)


def notebooks():
    """The paths of the project's notebooks."""
    return sorted((ROOT / "notebooks").glob("*.ipynb"))


def render(path):
    """Execute the notebook at `path` and return the text to commit. The file is not changed."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata = nbformat.from_dict(METADATA)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        _execute(notebook, folder)
    _make_static(notebook, folder)
    nbformat.validate(notebook)
    text = nbformat.writes(notebook) + "\n"
    if (size := len(text.encode())) > MAX_BYTES:
        raise TooLargeError(f"It would take {size:,} bytes, and the limit is {MAX_BYTES:,}.")
    return text


def _execute(notebook, working_directory):
    """Run the cells. Raise `StderrError` if a cell, a widget or the kernel writes to stderr."""
    client = _RecordingClient(
        notebook, timeout=CELL_TIMEOUT, record_timing=False, coalesce_streams=True
    )
    client.km = client.create_kernel_manager()
    # With no folder of installed kernels to search, "python3" is this interpreter.
    client.km.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
    environment = {**os.environ, "IPYTHONDIR": str(working_directory / ".ipython")}
    client.km.transport_encryption = "required"  # ipykernel warns about unencrypted sockets
    log_path = working_directory / ".kernel-stderr"
    with (
        log_path.open("wb") as log_file,
        client.setup_kernel(cwd=str(working_directory), env=environment, stderr=log_file),
    ):
        client.execute(cleanup_kc=False)
        # Read before shutdown, at which multiprocessing reports any tqdm lock as leaked.
        kernel_log = log_path.read_text(encoding="utf-8", errors="replace")
    lines = client.stderr_lines + [f"kernel: {line}" for line in kernel_log.splitlines()]
    lines += [
        f"widget: {output['text']}"
        for widget in _get_widgets(notebook).values()
        for output in widget["state"].get("outputs", [])
        if output.get("name") == "stderr"
    ]
    if lines:
        raise StderrError("It wrote to stderr.\n" + "\n".join(map(str.rstrip, lines)))


def _get_widgets(notebook):
    return notebook.metadata.get("widgets", {}).get(WIDGET_STATE, {}).get("state", {})


def _make_static(notebook, folder):
    widgets = _get_widgets(notebook)
    notebook.metadata = nbformat.from_dict(METADATA)
    notebook.nbformat_minor = 5
    seen = Counter()
    for cell in notebook.cells:
        digest = hashlib.sha256(cell.source.encode()).hexdigest()[:8]
        seen[digest] += 1
        cell.id = f"{digest}-{seen[digest]}"
        cell.metadata.pop("execution", None)
        if cell.cell_type == "code":
            cell.outputs = [
                _without_paths(output, folder) for output in _static(cell.outputs, widgets)
            ]


def _static(outputs, widgets):
    """Yield outputs without their scripts. A widget gives way to the outputs shown inside it."""
    for output in map(nbformat.from_dict, outputs):
        if "data" not in output:
            yield output
        elif WIDGET_VIEW in output.data:
            yield from _static(_inside(output.data[WIDGET_VIEW]["model_id"], widgets), widgets)
        else:
            output.data = {
                kind: content
                for kind, content in output.data.items()
                if "javascript" not in kind
                and not (kind == "text/html" and "<script" in content.lower())
            }
            if any(output.data.values()):
                yield output


def _inside(model_id, widgets):
    state = widgets.get(model_id.removeprefix("IPY_MODEL_"), {}).get("state", {})
    yield from state.get("outputs", [])
    for child in state.get("children", []):
        yield from _inside(child, widgets)


def _without_paths(output, folder):
    """Shorten the paths in an output's text that would differ on another machine."""
    names = {
        str(folder): ".",
        sysconfig.get_path("purelib"): "site-packages",
        str(ROOT): ".",
        str(Path.home()): "~",
    }
    pattern = re.compile(rf"(?<![\w./-])({'|'.join(map(re.escape, names))})(?![\w-])")

    def shorten(text):
        return pattern.sub(lambda match: names[match[1]], text)

    if "text" in output:
        output.text = shorten(output.text)
    for kind, content in output.get("data", {}).items():
        if kind.startswith("text/"):
            output.data[kind] = shorten(content)
    return output


def main(arguments=None):
    """Rewrite each notebook that runs. Return 1 if any failed; those are left as they were."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", type=Path, help="default: notebooks/*.ipynb")
    status = 0
    for path in parser.parse_args(arguments).paths or notebooks():
        try:
            text = render(path)
        except (
            CellExecutionError,
            CellTimeoutError,
            DeadKernelError,
            StderrError,
            TooLargeError,
        ) as error:
            print(f"{path} failed: {error}", file=sys.stderr)
            status = 1
        else:
            path.write_text(text, encoding="utf-8", newline="\n")
            print(f"{path}: {path.stat().st_size:,} bytes")
    return status


if __name__ == "__main__":
    sys.exit(main())
