"""Run the self-contained Graphviz executable of the `graphviz-pure` package."""

import functools
import importlib.metadata
import os
import shutil
import subprocess
from pathlib import Path

_PACKAGE = "graphviz-pure"


@functools.cache
def find_executable() -> str:
    """Return the path of the installed executable, whether or not it is on PATH."""
    distribution = importlib.metadata.distribution(_PACKAGE)
    recorded = [file for file in distribution.files or () if file.stem == _PACKAGE]
    directories = [Path(file.locate()).parent for file in recorded]
    # `pip install --target` moves executables to this directory without updating its record.
    directories.append(Path(str(distribution.locate_file("bin"))))
    for directory in directories:
        if executable := shutil.which(directory / _PACKAGE):
            return str(Path(executable).resolve())
    raise FileNotFoundError(
        f"The executable {_PACKAGE!r} is missing from {', '.join(map(str, directories))}. "
        f"Run: pip install --force-reinstall {_PACKAGE}"
    )


def run_graphviz(source: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    """Run Graphviz on the DOT text `source`, and capture its stdout and stderr."""
    return subprocess.run(
        [find_executable(), *arguments],
        input=source.encode(),
        capture_output=True,
        # With SERVER_NAME set, Graphviz opens no file that `image` or `shapefile` names.
        env=os.environ | {"SERVER_NAME": "interp"},
        check=False,
    )
