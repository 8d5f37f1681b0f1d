"""The jobs of scripts/gpu.py that give figures. Each runs in a process of its own."""

import functools
import json
import sys
from pathlib import Path

import interp as ip
from benchmarks.timing import race
from benchmarks.training import native, theirs
from interp.core.devices import pick
from interp.training.train import fresh_run, hardware, start
from scripts.gpu import MORE, write

SIZES = [(2, 64, 4, 32, 128), (12, 256, 8, 64, 82)]  # layers, width, heads, batch, length


def stepping(task, config, settings, graph=True, fused=True, compile=False):
    """A function that takes one step of training, sampling included."""
    run = fresh_run(task, config, settings={"steps": 10**5, **settings}).to(pick())
    loop = start([run], compile)
    run.model.train()
    if not graph:
        loop.stepper.drop_graph()
    for block in () if fused else run.model.blocks:
        block.attn._fused = lambda q, k: False
    return loop.advance


def milliseconds(size, steps):
    """How long each kind of step takes, side by side."""
    repeats = 20 if pick().type == "cuda" else 1
    laps = [lambda step=step: [step() for _ in range(repeats)] for step in steps.values()]
    found = zip(steps, race(*laps, warmup=2), strict=True)  # the warm-up captures the graphs
    return {f"{size}, {name}, ms": 1e3 * lap / repeats for name, lap in found}


def rates(size, task, config, settings):
    """The default step against TransformerLens's native model in fp32."""
    baseline = theirs(native(fresh_run(task, config).to(pick())), task, settings["batch_size"])
    found = milliseconds(
        size, {"TransformerLens": baseline, "interp": stepping(task, config, settings)}
    )
    slow, fast = found.values()
    return found | {f"{size}, times TransformerLens's step rate": slow / fast}


def choices(size, task, config, settings):
    """The default step against each of its choices made the other way."""
    step = functools.partial(stepping, task, config)
    steps = {
        "default": step(settings),
        "AdamW": step(settings | {"optimizer": "adamw"}),
        "fp32": step(settings | {"precision": "fp32"}),
        "no graph": step(settings, graph=False),
        "explicit attention": step(settings, fused=False),
    }
    if pick().type == "cuda":
        steps["compiled"] = step(settings, compile=True)
    return milliseconds(size, steps)


def at_each_size(job, changes):
    figures = {}
    for layers, width, heads, batch, length in SIZES:
        task, config = ip.tasks.Dyck(length=length), ip.ModelConfig(layers, width, heads)
        settings = {"batch_size": changes.get("batch_size", batch)}
        figures |= job(f"{layers}x{width}", task, config, settings)
    return figures


def recipe(name, out, changes):
    """Train on from the last piece. Give the figures if that finishes the run."""
    options = {"resume": True, "progress": False, "compile": pick().type == "cuda"}
    run = ip.retrain(name, out=out / "runs" / name, **options, **changes)
    print(f"Step {run.step} after {run.seconds:.0f} s")
    if not run.finished:
        return None
    figures = {**run.scores, "seconds of training": run.seconds}
    if isinstance(run.task, ip.tasks.Regression):
        examples, n = [run.task.d, run.task.points - 1], 20 * run.recipe.batch_size
        if isinstance(run.task, ip.tasks.SparseRegression):
            examples = [run.task.d // 4, run.task.d // 2]  # the paper reports 5 and 10 at d = 20
        errors = ip.icl.curves(run, baselines=[], examples=examples, n=n).table["error"]
        figures |= {f"error at {k} examples": errors["standard", "model", k] for k in examples}
    return {figure: float(value) for figure, value in figures.items()}


def main(job, out, changes):
    if job.startswith("recipe-"):
        figures = recipe(job.removeprefix("recipe-"), out, changes)
    else:
        figures = at_each_size({"rates": rates, "choices": choices}[job], changes)
    if figures is None:
        return MORE
    result = {"hardware": hardware(pick()), "changes": changes, "figures": figures}
    write(out / "results" / f"{job}.json", result)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])))
