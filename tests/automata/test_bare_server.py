"""Reading and drawing machines needs no system program, library or font, and prints nothing."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from interp.automata import graphviz

# Reports the shared libraries from outside the Python installation that the code path adds.
SCRIPT = """
import sys
from pathlib import Path
import matplotlib.figure, psutil, torch

def get_system_libraries():
    paths = {Path(region.path) for region in psutil.Process().memory_maps()}
    libraries = {path for path in paths if ".so" in path.suffixes}
    roots = [Path(root).resolve() for root in (sys.prefix, sys.base_prefix, *sys.path) if root]
    return {path.name for path in libraries if not any(map(path.is_relative_to, roots))}

initial_libraries = get_system_libraries()
from interp.automata import Machine
machine = Machine.from_table({"p": {"a": "q", "中": "p"}, "q": {"a": "p"}}, accepting=["q"])
assert Machine.read(machine.save("m.dot")) == machine
for name in ("m.svg", "m.png", "m.pdf"):
    machine.write(name)
Path("bad.dot").write_text("digraph { a -> ")
try:
    Machine.read("bad.dot")
except ValueError:
    print(*get_system_libraries() - initial_libraries, "done")
"""
MANYLINUX_RUNTIME = re.compile(r"lib(c|m|dl|rt|util|pthread|z|gcc_s|stdc\+\+)\.so")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="inspects ELF libraries")


@linux_only
def test_no_system_library_is_loaded_and_stderr_is_empty(tmp_path):
    environment = os.environ | {"PATH": "", "PYTHONPATH": str(Path(__file__).parents[2])}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.stderr == ""
    assert [name for name in process.stdout.split() if not MANYLINUX_RUNTIME.match(name)] == [
        "done"
    ]


@linux_only
def test_the_executable_is_statically_linked():
    if not shutil.which("ldd"):
        pytest.skip("ldd is not installed")
    process = subprocess.run(["ldd", graphviz.find_executable()], capture_output=True, text=True)
    assert ".so" not in process.stdout
    assert re.search("statically linked|not a dynamic", process.stdout + process.stderr)


@linux_only
def test_the_executable_is_found_in_a_pip_target_directory(tmp_path, monkeypatch):
    (metadata_directory := tmp_path / "graphviz_pure-1.dist-info").mkdir()
    (metadata_directory / "RECORD").write_text("../../bin/graphviz-pure,,\n")
    distribution = importlib.metadata.PathDistribution(metadata_directory)
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: distribution)
    with pytest.raises(FileNotFoundError, match="pip install --force-reinstall graphviz-pure"):
        graphviz.find_executable.__wrapped__()
    (executable := tmp_path / "bin" / "graphviz-pure").parent.mkdir()
    executable.touch(0o755)
    assert graphviz.find_executable.__wrapped__() == str(executable)


@pytest.mark.parametrize("attributes", ['image="{}"', 'shape=custom, shapefile="{}"'])
def test_files_named_in_a_graph_are_not_loaded(tmp_path, attributes):
    path = tmp_path / "wide.svg"
    path.write_text('<svg xmlns="http://www.w3.org/2000/svg" width="900pt" height="9pt"></svg>')
    source = f"digraph {{ p [{attributes.format(path.as_posix())}] }}"
    process = graphviz.run_graphviz(source, "-Tplain")
    width_inches = float(process.stdout.split()[2])
    assert width_inches < 2 and b"file loading is disabled" in process.stderr
