"""The command line, one run each. A peak is that of the whole process, with its imports."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cases import FAILED
from benchmarks.timing import Time, high_water, megabytes

LINES = (
    "zoo",
    "eval dyck --n 100",
    "eval dyck --n 1000",
    "eval dyck --data strings.txt --by depth",
    "train linear-attention --steps 10 --out short",
    "train linear-attention --steps 100 --out long",
    "sweep linear-attention seed=0,1 steps=10 --workers 0 --out few",
    f"sweep linear-attention seed={','.join(map(str, range(20)))} steps=10 --workers 0 --out many",
    "report linear-attention",
    "report dyck",
)


def command(line, folder):
    start, peak = time.perf_counter(), None
    with tempfile.TemporaryFile("w+") as output:
        arguments = [sys.executable, "-m", "interp", *line.split()]
        child = subprocess.Popen(arguments, cwd=folder, stdout=output, stderr=output)
        while child.poll() is None:
            peak = high_water(child.pid) or peak
            time.sleep(0.02)
        seconds = Time(time.perf_counter() - start, peak)
        output.seek(0)
        error = repr(output.read()[-200:]) if child.returncode else None
    measured = {"seconds": round(seconds, 2), "MB": megabytes(seconds)}
    return {"work": f"interp {line}", **measured, FAILED: error}


def run():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "strings.txt").write_text(("([{}])" * 20 + "\n") * 100)
        for line in LINES:
            yield command(line, folder)
