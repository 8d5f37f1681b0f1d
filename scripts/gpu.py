"""Run the CUDA tests, the benchmarks and the paper-size recipes, in pieces that can be resumed.

Usage: python -m scripts.gpu [--out runs/gpu] [--minutes 9] [--only PATTERN ...] [--retry]

One call is one piece. Repeat it while it exits with 75; it exits with 0 once everything has passed,
and with 1 if only failed jobs are left. `out` holds the state, the logs, the runs and report.md.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

import filelock

ROOT = Path(__file__).parents[1]
MORE = 75  # the exit code of a piece, or of a job, that has more to do
GRACE = 30  # seconds in which an interrupted job must save and exit
QUICK = "garg-linear-quick"
# The job, its figure, and the bound on that.
TARGETS = [
    ("rates", "2x64, times TransformerLens's step rate", ">=", 5),
    ("rates", "12x256, times TransformerLens's step rate", ">=", 2),
    (f"recipe-{QUICK}", "error at 20 examples", "<=", 0.02),
    (f"recipe-{QUICK}", "error at 40 examples", "<=", 0.0006),
    (f"recipe-{QUICK}", "seconds of training", "<=", 600),
    ("recipe-garg-linear-narrow", "error at 20 examples", "<=", 0.02),
    ("recipe-garg-linear-narrow", "error at 40 examples", "<=", 0.0006),
    ("recipe-garg-sparse-narrow", "error at 5 examples", "<=", 0.58),
    ("recipe-garg-sparse-narrow", "error at 10 examples", "<=", 0.09),
    ("recipe-garg-tree-narrow", "error at 100 examples", "<=", 0.12),
    ("recipe-garg-relu-narrow", "error at 100 examples", "<=", 0.17),
    ("recipe-liu-A5-narrow", "accuracy", ">=", 0.99),
    ("recipe-liu-S5-narrow", "accuracy", ">=", 0.99),
]


def plan(out, changes):
    """Each job's command by name, with those that decide the targets early."""

    def own(name):
        return name, [sys.executable, "-m", "scripts.gpu_jobs", name, str(out), json.dumps(changes)]

    recipes = sorted(path.stem for path in ROOT.glob("models/recipes/*.json"))
    modules = sorted(ROOT.glob("benchmarks/*.py"))
    sections = [path.stem for path in modules if "\ndef run(" in path.read_text(encoding="utf-8")]
    return dict(
        [
            ("tests", [sys.executable, "-m", "pytest", "-q", "tests/devices"]),
            *(own(job) for job, *_ in TARGETS),
            own("choices"),
            *((f"bench-{name}", [sys.executable, "-m", "benchmarks", name]) for name in sections),
            *(own(f"recipe-{name}") for name in recipes),
        ]
    )


def attempt(command, log, seconds):
    """The command's exit code, or None if it had to be interrupted."""
    with log.open("a", encoding="utf-8") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            try:
                process.wait(GRACE)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def piece(jobs, out, seconds, retry=False):
    """Work on the unfinished jobs for this long, and return the state of all jobs so far.

    A recipe goes on from where it stopped. Any other job starts again, and fails if even a whole
    piece is too short for it.
    """
    (out / "logs").mkdir(parents=True, exist_ok=True)
    path, deadline = out / "state.json", time.monotonic() + seconds
    state = read(path)
    for name in jobs:
        entry = state.setdefault(name, {"status": "waiting", "seconds": 0})
        if retry and entry["status"] in ("failed", "too long"):
            entry["status"] = "waiting"
    for place, name in enumerate([name for name in jobs if state[name]["status"] == "waiting"]):
        if (start := time.monotonic()) >= deadline:
            break
        print(name, flush=True)
        code = attempt(jobs[name], out / "logs" / f"{name}.log", deadline - start)
        if code is None and place == 0 and not name.startswith("recipe-"):
            state[name]["status"] = "too long"
        elif code not in (None, MORE):
            state[name]["status"] = "failed" if code else "passed"
        state[name]["seconds"] += round(time.monotonic() - start)
        write(path, state)
    write(path, state)
    return state


def read(path):
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def write(path, content):
    """Replace a JSON file in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(content, indent=1), encoding="utf-8")
    draft.replace(path)


def report(state, out):
    """Markdown. A target is judged only by an unchanged job on an H100."""
    results = {name: read(out / "results" / f"{name}.json") for name in state}
    lines = ["## Targets on an H100", "", "| Job | Figure | Target | Found | On | Verdict |"]
    lines.append("|---" * 6 + "|")
    for job, figure, sign, bound in TARGETS:
        result, cells = results.get(job, {}), "| | not measured"
        if (found := result.get("figures", {}).get(figure)) is not None:
            verdict = "met" if (found >= bound if sign == ">=" else found <= bound) else "missed"
            judged = "H100" in result["hardware"] and not result["changes"]
            cells = f"{found:.4g} | {result['hardware']} | {verdict if judged else 'not judged'}"
        lines.append(f"| {job} | {figure} | {sign} {bound} | {cells} |")
    lines += ["", "## Jobs", "", "| Job | Status | Seconds | Figures |", "|---" * 4 + "|"]
    for name, entry in state.items():
        figures = results[name].get("figures", {})
        listed = "<br>".join(f"{figure}: {value:.4g}" for figure, value in figures.items())
        lines.append(f"| {name} | {entry['status']} | {entry['seconds']} | {listed} |")
    return "\n".join([*lines, "", "The benchmarks' tables, and every error, are in logs/.", ""])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--minutes", type=float, default=9, help="the length of this piece")
    parser.add_argument("--only", nargs="+", default=["*"], help="jobs, such as 'recipe-liu-*'")
    parser.add_argument("--retry", action="store_true", help="run the failed jobs again")
    parser.add_argument("--cpu", action="store_true", help="try the script without a GPU")
    parser.add_argument("--steps", type=int, help="of every recipe, for a trial")
    parser.add_argument("--batch-size", type=int, help="of every recipe and rate, for a trial")
    options = parser.parse_args(arguments)
    out = options.out.expanduser().resolve()
    changes = {name: vars(options)[name] for name in ("steps", "batch_size")}
    every = plan(out, {name: value for name, value in changes.items() if value is not None})
    for pattern in options.only:
        if not any(fnmatchcase(name, pattern) for name in every):
            parser.error(f"no job matches {pattern!r}. There are: {' '.join(every)}")
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be a positive number")
    probe = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if not options.cpu and subprocess.run(probe, check=False).returncode:
        parser.error("torch finds no GPU here. To try the script anyway, pass --cpu")
    jobs = {name: every[name] for name in every if any(fnmatchcase(name, p) for p in options.only)}
    out.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(out / ".lock", blocking=False):
            state = piece(jobs, out, 60 * options.minutes, options.retry)
    except filelock.Timeout:
        parser.error(f"another piece is running in {out}")
    (out / "report.md").write_text(text := report(state, out), encoding="utf-8")
    print(text)
    statuses = {state[name]["status"] for name in jobs}
    return MORE if "waiting" in statuses else int(statuses != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
