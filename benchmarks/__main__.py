"""python -m benchmarks [NAME ...]: run the short benchmarks, or those named, and print tables.

Each table goes to the standard output when its section ends, and progress to the standard error.
"""

import contextlib
import importlib
import pkgutil
import sys
import time

import torch

import benchmarks
import interp as ip
from benchmarks.cases import DEVICE, FAILED, failure

HELPERS = {"__main__", "baselines", "cases", "timing"}
ON_REQUEST = {"convergence"}


def section(name):
    """The rows of a section, as far as it gets."""
    start, rows = time.perf_counter(), []
    print(f"[{name}] starting", file=sys.stderr, flush=True)
    try:
        for line in importlib.import_module(f"benchmarks.{name}").run():
            rows.append({key: value for key, value in line.items() if value is not None})
            text = "; ".join(map(str, rows[-1].values()))
            print(f"[{name} {time.perf_counter() - start:.0f} s] {text}", file=sys.stderr)
    except Exception:
        rows.append(failure(f"the rest of {name}"))
    return rows, time.perf_counter() - start


def markdown(rows):
    columns = list(dict.fromkeys(key for line in rows for key in line))
    cells = [[str(line.get(key, "")) for key in columns] for line in rows]
    return "\n".join(
        f"| {' | '.join(each)} |" for each in [columns, ["---"] * len(columns), *cells]
    )


def main(names):
    known = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - HELPERS
    if strays := set(names) - known:
        return f"There is no benchmark {min(strays)!r}. Choose from: {', '.join(sorted(known))}."
    where = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {where}")
    for name in ip.__all__:  # so that no first call pays for an import
        with contextlib.suppress(ImportError):  # the rows that need it will say so
            getattr(ip, name)
    failed = []
    for name in names or sorted(known - ON_REQUEST):
        rows, seconds = section(name)
        print(f"\n### {name} ({seconds:.0f} s)\n\n{markdown(rows)}", flush=True)
        failed += [name] * any(FAILED in line for line in rows)
    return f"Something failed in: {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
