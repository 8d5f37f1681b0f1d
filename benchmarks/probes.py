"""Probes against a scikit-learn loop on the same rows.

`python -m benchmarks.probes` instead probes 10 million rows of width 128 and prints the peak
memory. It takes minutes and needs 6 GB of temporary disk.
"""

import itertools
import resource
import tempfile
import time
from functools import partial

import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import interp as ip
from benchmarks.cases import DEVICE, zoo
from benchmarks.timing import Time, row, timed
from interp.activations.sites import residual_stream
from interp.analysis.probes.fit import fit_ridge
from interp.analysis.probes.rows import TEST, TRAIN, Rows

SLACK = 0.005  # how far our held-out score may fall below theirs


def _sweep(name, subject, variables, rows=30_000, layers=slice(None)):
    """Each variable at each layer, without controls: from the model, and from a recording."""
    batch, sites = subject.sample(rows), residual_stream(subject.model)[layers]
    part = Rows.of(batch, batch.real).parts(seed=0).numpy()

    def forward():
        return subject.model.run_with_cache(batch.inputs, names_filter=sites)[1]

    def theirs(cache):
        scores = {}
        for variable, site in itertools.product(variables, sites):
            x, y = (
                cache[site].flatten(0, 1).cpu().numpy(),
                batch.latents[variable].flatten().numpy(),
            )
            model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            with threadpool_limits(1):  # about three times as fast as on two threads
                model.fit(x[part == TRAIN], y[part == TRAIN])
            scores[variable, site] = model.score(x[part == TEST], y[part == TEST])
        return scores

    def ours(recording=None):
        options = {"sites": sites, "controls": False, "max_rows": None, "recording": recording}
        return {v: ip.probe(subject, v, batch, **options).table["score"] for v in variables}

    with tempfile.TemporaryDirectory() as folder:
        recorded = partial(ours, ip.record(subject, batch, sites, to=folder))
        times, answers = timed(forward, partial(theirs, forward()), ours, recorded, seconds=1.5)
    (caching, loop, whole, fits), (_, scores, found, _) = times, answers
    worst = min(found[variable][site] - score for (variable, site), score in scores.items())
    assert worst >= -SLACK, worst
    both = Time(caching + loop, loop.peak and caching.peak + loop.peak)
    work = f"logistic probes, {name}, {len(sites)} x {len(variables)} fits of {rows:,} rows"
    yield row(f"{work}, from a recording", "LogisticRegression", loop, fits, 5)
    yield row(f"{work}, with the model", "run_with_cache, then the same", both, whole, 5)


def _untuned(task):
    """An untrained model of width 30 with one head."""
    shape = {"d_vocab": len(task.vocabulary), "d_output": len(task.classes or task.vocabulary)}
    config = ip.ModelConfig(2, 30, 1, n_ctx=task.length, **shape)
    return ip.Run(ip.Transformer(config), task).to(DEVICE)


def _ridge(rows):
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(rows + 10_000, 128, generator=rng) @ torch.randn(128, 128, generator=rng)
    y = x @ torch.randn(128, 4, generator=rng) / 128 + torch.randn(len(x), 4, generator=rng)
    (x, x_test), (y, y_test) = x.tensor_split([rows]), y.tensor_split([rows])
    ours = partial(
        fit_ridge, x.to(DEVICE), y.to(DEVICE), torch.arange(rows).to(DEVICE) >= 0.8 * rows
    )
    theirs = partial(RidgeCV(10.0 ** torch.arange(-3, 6).numpy()).fit, x.numpy(), y.numpy())
    times, (other, fitted) = timed(theirs, ours, seconds=1.5)
    guesses = fitted(x_test.to(DEVICE)).cpu(), torch.from_numpy(other.predict(x_test.numpy()))
    errors = [(guess - y_test).square().mean() / y_test.var() for guess in guesses]
    assert errors[0] <= errors[1] + SLACK, errors
    return row(f"ridge probe, {rows:,} x 128", "RidgeCV", *times, 5)


@torch.no_grad()
def run():
    yield from map(_ridge, (5000, 50_000))
    yield from _sweep("dyck", zoo("dyck"), ["depth", "top"])
    yield from _sweep("gridworld", zoo("gridworld"), ["state", "previous_state"])
    last = slice(-1, None)
    long, many = ip.tasks.Dyck(length=1000), ip.tasks.Automaton("S5", length=24)
    yield from _sweep("2x30, length 1,000", _untuned(long), ["top"], 100_000, last)
    yield from _sweep("2x30, 120 states", _untuned(many), ["state"], layers=last)


def at_scale(rows=10_000_000):
    """Probe one site with every control, and return the peak resident memory in GB (on Linux)."""
    task = ip.tasks.Dyck(length=32)
    shape = {"d_vocab": len(task.vocabulary), "n_ctx": 32}
    config = ip.ModelConfig(n_layers=1, d_model=128, attn_only=True, **shape)
    subject = ip.Run(ip.Transformer(config, seed=1), task)
    found = ip.probe(subject, "depth", sites="blocks.0.hook_resid_post", max_rows=rows)
    assert found.settings["rows"] == rows
    print(found)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    start = time.perf_counter()
    print(f"Peak memory {at_scale():.2f} GB, in {time.perf_counter() - start:.0f} s")
