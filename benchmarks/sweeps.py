"""Many seeds as one batched model, and a whole sweep, against training one run after another."""

import tempfile

import torch

import interp as ip
from benchmarks.timing import race, row
from interp.core.devices import pick
from interp.training.loop import Loop
from interp.training.train import fresh_run

SEEDS = 16
CASES = {  # task, model, batch size
    "1x16, 16 x 16 tokens": (ip.tasks.Dyck(length=16), {"n_layers": 1, "d_model": 16}, 16),
    "2x32, 32 x 22 tokens": (ip.tasks.LinearRegression(), {"n_layers": 2, "d_model": 32}, 32),
    "2x64, 16 x 64 tokens": (ip.tasks.Dyck(length=64), {}, 16),
}


def steps(name, task, model, batch_size):
    def fresh():
        settings = {"batch_size": batch_size, "precision": "fp32"}
        runs = [fresh_run(task, model, None, seed, settings).to(pick()) for seed in range(SEEDS)]
        for run in runs:
            run.model.train()
        return runs

    together, apart = Loop(*fresh()), [Loop(run) for run in fresh()]
    times = race(lambda: [loop.advance() for loop in apart], together.advance, rounds=5, warmup=4)
    separate = torch.cat([loop.losses for loop in apart])
    torch.testing.assert_close(together.losses, separate, atol=1e-3, rtol=1e-3)
    return row(f"a step of {SEEDS} seeds, {name}", "one by one", *times)


def whole(seeds):
    (task, model, batch_size), found = CASES["1x16, 16 x 16 tokens"], {}
    options = {"model": model, "batch_size": batch_size, "steps": 200, "progress": False}

    def loop():
        with tempfile.TemporaryDirectory() as out:
            runs = (ip.train(task, seed=s, out=f"{out}/{s}", **options) for s in range(seeds))
            found["loop"] = [run.scores["loss"] for run in runs]

    def sweep():
        with tempfile.TemporaryDirectory() as out:
            runs = ip.sweep(task, {"seed": range(seeds)}, out=out, **options)
            found["sweep"] = runs.table["loss"].tolist()

    times = race(loop, sweep, rounds=1, warmup=0)
    torch.testing.assert_close(found["sweep"], found["loop"], atol=0.02, rtol=0)
    return row(f"ip.sweep, {seeds} seeds of 1x16, 200 steps", "a loop over ip.train", *times)


def run():
    return [*(steps(name, *case) for name, case in CASES.items()), whole(4), whole(40)]
