"""The learning coefficient against devinterp's SGLD, per draw of one chain.

devinterp is not a dependency. Install it to one side, and name that folder on the path:

    pip install --no-deps --target FOLDER devinterp==2.0.1 xarray zarr donfig \\
        google-crc32c numcodecs
    PYTHONPATH=FOLDER python -m benchmarks llc

The baseline is its optimiser in a bare loop over ready minibatches, without the data loader,
progress bar and storage of `devinterp.slt.llc`. Ours is the whole of `ip.llc`, control included.
`python -m benchmarks.llc` instead prints the accuracy of both on losses with known answers.
"""

import copy
import importlib.util
import math
from functools import partial

import pandas as pd
import torch

import interp as ip
from benchmarks.timing import race, row
from scripts.check_llc import CASES

BASELINE = "devinterp SGMCMC.sgld"
ABSENT = "devinterp is not installed: see benchmarks/llc.py"


def their_chain(weights, loss, steps, n_beta, localization, step_size):
    """The losses of one chain, where `loss(step)` reads `weights`."""
    from devinterp.optim import SGMCMC

    optimizer = SGMCMC.sgld(weights, lr=step_size, nbeta=n_beta, localization=localization)
    losses = []
    for step in range(steps):
        value = loss(step)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.detach())
    return torch.stack(losses)


def their_estimate(case, chains, steps, burn_in=0, **settings):
    def chain():
        at = copy.deepcopy(case.at)
        weights = [w.requires_grad_() for w in (at.values() if isinstance(at, dict) else [at])]
        return their_chain(weights, lambda _: case.loss(at), steps, **settings)[burn_in:]

    mean = torch.stack([chain() for _ in range(chains)]).mean()
    return settings["n_beta"] * float(mean - case.loss(case.at))


def _row(work, theirs, ours, draws):
    return row(work, BASELINE, *(seconds / draws for seconds in race(theirs, ours, rounds=3)), 2)


def _toy(chains=10, steps=200):
    case = CASES["reduced rank (5, 3, 5)"]
    settings = {"n_beta": 145.0, "localization": 1.0, "step_size": 2e-4}
    return _row(
        f"a draw, reduced-rank regression, {chains} chains",
        partial(their_estimate, case, chains, steps, **settings),
        partial(ip.llc, case.loss, case.at, chains=chains, steps=steps, **settings),
        chains * steps,
    )


def _transformer(chains, size, steps=40):
    subject = ip.load("regression-stages")
    data = subject.task.sample(4 * size)
    batches = list(data.split(size))
    settings = {"n_beta": 30.0, "localization": 300.0, "step_size": 1e-4}

    def theirs():
        for _ in range(chains):
            model = copy.deepcopy(subject.model).train()

            def loss(step, model=model):
                batch = batches[step % len(batches)]
                return subject.task.loss(model(batch.inputs), batch).mean()

            their_chain(model.parameters(), loss, steps, **settings)

    ours = partial(ip.llc, subject, data=data, batch_size=size, chains=chains, steps=steps)
    work = f"a draw, 2x32 transformer, {chains} chains, minibatches of {size}"
    return _row(work, theirs, partial(ours, **settings), chains * steps)


def run():
    if importlib.util.find_spec("devinterp") is None:
        return [{"work": "learning coefficient", "baseline": ABSENT}]
    return [_toy(), _transformer(4, 32), _transformer(10, 32), _transformer(10, 8)]


def accuracy():
    """devinterp at the settings of its own accuracy tests, and ours at its defaults."""
    torch.manual_seed(0)
    shared = {"n_beta": 1000 / math.log(1000), "localization": 1.0}
    others = {**shared, "chains": 3, "steps": 2000, "step_size": 6e-4}
    monomials = {**shared, "chains": 10, "steps": 5000, "step_size": 4e-4}
    monomials["n_beta"] *= 4  # its inputs have deviation 2, so its loss is four times ours
    names = ["quadratic, 20 weights, curvatures 0.1 to 10", "monomial (1, 2)", "monomial (1, 3)"]
    errors = {}
    for name in [*names, "reduced rank (5, 3, 5)", "reduced rank (5, 4, 5)"]:
        case, settings = CASES[name], monomials if "monomial" in name else others
        theirs, ours = their_estimate(case, **settings), ip.llc(case.loss, case.at)
        errors[name] = {"devinterp": theirs / case.exact - 1, "ip": float(ours) / case.exact - 1}
    return pd.DataFrame(errors).T


if __name__ == "__main__":
    present = importlib.util.find_spec("devinterp")
    print(accuracy().to_string(float_format="{:+.1%}".format) if present else ABSENT)
