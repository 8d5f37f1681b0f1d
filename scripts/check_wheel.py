"""Install the package outside the checkout, then load the zoo and run the tour there.

By default it installs the wheel into an environment that borrows this one's other packages.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = sys.executable, "-m", "uv", "--quiet"
USAGE_CHECK = """
import sys, nbclient, nbformat, interp as ip
from interp.core.files import shipped

assert ip.__file__.startswith(sys.prefix), ip.__file__
assert str(shipped("models")).startswith(sys.prefix)
assert all(ip.load(name).finished for name in ip.zoo().index)
tour = nbformat.read(shipped("notebooks") / "01_tour.ipynb", as_version=4)
tour.cells.append(nbformat.v4.new_code_cell(f"assert ip.__file__ == {ip.__file__!r}"))
nbclient.execute(tour)
outputs = [output for cell in tour.cells for output in cell.get("outputs", [])]
stderr = [output.text for output in outputs if output.get("name") == "stderr"]
assert not stderr, stderr
print(f"The installed package loads {len(ip.zoo())} models and runs the tour.")
"""


def build_wheel(output_directory):
    """Build the wheel, check that it has every tracked file, and return its path."""
    subprocess.run([*UV, "build", "--wheel", "--out-dir", output_directory, ROOT], check=True)
    (wheel,) = output_directory.glob("*.whl")
    tracked_paths = subprocess.check_output(
        ["git", "ls-files", "interp", "models", "notebooks"], cwd=ROOT, text=True
    ).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        packed_paths = {path.removeprefix("interp/") for path in archive.namelist()}
    missing_paths = {path.removeprefix("interp/") for path in tracked_paths} - packed_paths
    assert not missing_paths, f"The wheel lacks {sorted(missing_paths)}."
    return wheel


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--fresh", action="store_true", help="resolve the dependencies anew")
    parser.add_argument("--git", action="store_true", help="install HEAD from a git URL")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path).resolve()
        bin_directory = directory / "env" / "bin"
        environment = {**os.environ, "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
        environment.pop("PYTHONPATH", None)

        def run_command(*command):
            subprocess.run(command, cwd=directory, env=environment, check=True)

        source = f"git+{ROOT.as_uri()}" if options.git else build_wheel(directory)
        venv.create(directory / "env", symlinks=True)
        flags = [] if options.fresh else ["--no-deps"]
        run_command(*UV, "pip", "install", "--python", bin_directory / "python", *flags, source)
        if not options.fresh:
            (site_packages,) = directory.glob("env/lib/*/site-packages")
            (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        run_command(bin_directory / "interp", "eval", "dyck", "--n", "8", "--json")
        run_command(bin_directory / "python", "-c", USAGE_CHECK)


if __name__ == "__main__":
    main()
