"""How long a new Python process takes to get to each point. The targets are in seconds."""

import subprocess
import sys
from functools import partial

from benchmarks.timing import race

PICTURE = "import interp as ip; ip.attention(ip.load('dyck'), '([{}])')._repr_mimebundle_()"
COMMANDS = {
    "import interp": (["-c", "import interp"], 0.5),
    "interp --help": (["-m", "interp", "--help"], 0.5),
    "import transformer_lens": (["-c", "import transformer_lens"], None),
    "the first attention picture": (["-c", PICTURE], None),
}


def run():
    calls = [
        partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        for arguments, _ in COMMANDS.values()
    ]
    times = race(*calls, rounds=3, warmup=0)
    rows = [
        {"work": work, "seconds": round(seconds, 2), "target": target}
        for (work, (_, target)), seconds in zip(COMMANDS.items(), times, strict=True)
    ]
    extra = round(times[3] - times[2], 2)
    return [*rows, {"work": "the picture, beyond that import", "seconds": extra, "target": 1.5}]
