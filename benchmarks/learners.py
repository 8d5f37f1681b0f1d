"""Learners against a loop over prefixes that is batched over prompts, and against scikit-learn."""

import warnings
from functools import partial

import torch
from sklearn import ensemble, linear_model, tree
from sklearn.exceptions import ConvergenceWarning
from torch.testing import assert_close

import interp as ip
from benchmarks.baselines import contest
from benchmarks.cases import DEVICE, Case, measure

SHAPES = [(1280, 41, 20), (128, 41, 20), (1, 41, 20), (4, 1000, 30)]  # prompts, points, d
RATE, PENALTY, ALPHA = 0.02, 0.1, 0.01


def least_squares(x, y, query):
    if x.is_cuda:  # where lstsq assumes full rank
        return query @ torch.linalg.pinv(x) @ y
    return query @ torch.linalg.lstsq(x, y, driver="gelsd").solution


def ridge(x, y, query):
    return query @ torch.linalg.solve(
        x.mT @ x + PENALTY * torch.eye(x.shape[2], device=x.device), x.mT @ y
    )


def descent(steps, x, y, query):
    weights = torch.zeros_like(query.mT)
    for _ in range(steps):
        weights = weights - RATE / x.shape[1] * (x.mT @ (x @ weights - y))
    return query @ weights


def newton(steps, x, y, query):
    second = x.mT @ x
    inverse = second / second.square().sum((1, 2), keepdim=True)
    for _ in range(steps):
        inverse = 2 * inverse - inverse @ second @ inverse
    return query @ (inverse @ (x.mT @ y))


def neighbours(x, y, query):
    nearest = (x - query).square().sum(2).topk(min(3, x.shape[1]), largest=False).indices
    return y[..., 0].gather(1, nearest).mean(1)


def over_prefixes(solve, xs, ys):
    result = torch.zeros_like(ys)
    for k in range(1, xs.shape[1]):
        result[:, k] = solve(xs[:, :k], ys[:, :k, None], xs[:, k, None]).flatten()
    return result


def prompts(n, points=41, d=20, nonzero=None):
    rng = torch.Generator().manual_seed(0)
    xs, weights = torch.randn(n, points, d, generator=rng), torch.randn(n, 1, d, generator=rng)
    return xs.to(DEVICE), (xs * weights)[..., :nonzero].sum(2).to(DEVICE)


def against_loop(learner, solve, shape):
    given = prompts(*shape)
    return contest(
        {"{}, {:,} x {:,} points, d = {}".format(learner.name, *shape): partial(learner, *given)},
        {"loop over prefixes": partial(over_prefixes, solve, *given)},
        # The loop works in float32, which limits how closely the two can agree.
        partial(assert_close, atol=1e-2, rtol=1e-3),
        target=20,
    )


def scikit_learn(regressor, xs, ys):
    result = torch.zeros_like(ys)
    for b, (x, y) in enumerate(zip(xs.numpy(), ys.numpy(), strict=True)):
        for k in range(1, len(x)):
            result[b, k] = regressor.fit(x[:k], y[:k]).predict(x[k : k + 1]).item()
    return result


def against_scikit_learn(learner, regressor, xs, ys, target=None):
    """Agreement is checked on the fit: beyond it, tied splits and early stopping move theirs."""
    x, y = xs[:4].double(), ys[:4].double()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        expected = ip.learners.as_learner(regressor).predict(x, y, x)
        yield from contest(
            {f"{learner.name}, {len(xs)} x 41 points, d = 20": partial(learner, xs, ys)},
            {"scikit-learn loop": partial(scikit_learn, regressor, xs.cpu(), ys.cpu())},
            lambda *_: assert_close(learner.predict(x, y, x), expected, atol=1e-2, rtol=1e-3),
            target,
        )


def alone():
    """Every learner at two sizes, for those that have no baseline and for how the others grow."""
    each = {
        ip.learners.Averaging(): 128,
        ip.learners.OnlineSGD(RATE): 128,
        ip.learners.GDPlusPlus(3, RATE, RATE): 128,
        ip.learners.PreconditionedGD(10, RATE, torch.eye(20)): 128,
        ip.learners.PoolBayes(prompts(1, 256)[0][0], 0.5): 128,
        ip.learners.Lasso(ALPHA): 128,
        ip.learners.GreedyTree(): 13,
        ip.learners.GradientBoosting(trees=10): 3,
        ip.learners.ReLUNetwork(steps=20): 2,
    }
    for learner, n in each.items():
        yield Case(learner.name, "prompts", (n, 10 * n), lambda x, f=learner: f(*x), prompts)
    task, counts = ip.tasks.Dyck(), ip.learners.NGram(3)
    classes, sample = len(task.vocabulary), partial(task.sample, device=DEVICE)

    def fit(batch):
        return counts.fit(batch.inputs, batch.targets, batch.mask, classes)

    ways = {
        "3-gram, fitted and asked": lambda batch: fit(batch)(batch.inputs),
        "3-gram, in context": lambda batch: counts.in_context()(batch.inputs, classes),
    }
    for work, ours in ways.items():
        yield Case(work, "sequences", (128, 1280), ours, sample)


def run():
    loops = {
        ip.learners.OLS(): least_squares,
        ip.learners.Ridge(PENALTY): ridge,
        ip.learners.GD(10, RATE): partial(descent, 10),
        ip.learners.Newton(3): partial(newton, 3),
        ip.learners.Newton(10): partial(newton, 10),
        ip.learners.NearestNeighbours(3): neighbours,
    }
    for learner, solve in loops.items():
        for shape in SHAPES:
            yield from against_loop(learner, solve, shape)
    # A loop over prompts costs the same for each, so a share of them gives the ratio.
    lasso = linear_model.Lasso(ALPHA, fit_intercept=False, max_iter=100_000)
    boosting = ensemble.GradientBoostingRegressor(n_estimators=10)
    yield from against_scikit_learn(ip.learners.Lasso(ALPHA), lasso, *prompts(64, nonzero=3), 5)
    greedy = tree.DecisionTreeRegressor()
    yield from against_scikit_learn(ip.learners.GreedyTree(), greedy, *prompts(64))
    yield from against_scikit_learn(ip.learners.GradientBoosting(10), boosting, *prompts(8))
    yield from measure(alone())
