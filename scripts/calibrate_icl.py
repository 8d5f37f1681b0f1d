"""Give `ip.icl.compare` subjects whose algorithm is known, and print its confusion table.

Usage: python scripts/calibrate_icl.py [--subjects 304] [--seed 0] [--output FILE.csv]

The expected verdict follows from how a subject was constructed. The exception is GD with more
steps than allowed, which a shorter schedule can imitate. `measure_reference_distance`, which shares
no fitting code with `compare`, measures how well. Over the margin, a yes is false. Under it, both
verdicts can be true, and a no is false if its bound exceeds that distance.
"""

import argparse
import random
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.optimize import least_squares

import interp as ip
from interp import learners
from interp.analysis.icl.comparison import build_report
from interp.training.train import fresh_run

YES, NO, UNDECIDED = "gradient descent", "not gradient descent", "undecided"
NO_LEARNING, WITHIN_MARGIN = "learned nothing", "within the margin of GD"
MARGIN, MAX_STEPS = 0.05, 16
TOO_LONG = "GD, 2 to 50 times too many steps"


class Momentum(learners.Learner):
    """Heavy-ball descent. It equals GD with some schedule.

    Its residual polynomials obey a three-term recurrence, so all their roots are real.
    """

    def __init__(self, steps, lr, momentum):
        self.steps, self.lr, self.momentum = steps, lr, momentum

    def _predict(self, xs, ys, queries):
        weights = velocity = torch.zeros_like(xs[:, :1]).mT
        for _ in range(self.steps):
            gradient = xs.mT @ (xs @ weights - ys[..., None]) / xs.shape[1]
            velocity = self.momentum * velocity - self.lr * gradient
            weights = weights + velocity
        return (queries @ weights)[..., 0]


class Disguised(learners.Learner):
    """A learner with output noise and no gradient, so that only its predictions identify it."""

    name = "subject"

    def __init__(self, learner, noise, seed):
        self.learner, self.noise = learners.as_learner(learner), noise
        self.generator = torch.Generator().manual_seed(seed)

    def _add_noise(self, predictions):
        noise = torch.randn(predictions.shape, generator=self.generator)
        return predictions.detach() + self.noise * noise

    def _predict(self, xs, ys, queries):
        return self._add_noise(self.learner.predict(xs, ys, queries))

    def _prefixes(self, xs, ys, queries):
        return self._add_noise(self.learner(xs, ys, None if queries is xs else queries))


def make_chebyshev_schedule(steps, smallest, largest):
    """The optimal learning rates for eigenvalues in [smallest, largest], in descending order."""
    return 1 / (smallest + (largest - smallest) * (np.polynomial.chebyshev.chebpts1(steps) + 1) / 2)


def make_families(rng, task, max_steps):
    """For each family: the expected verdict, and a function that draws one member."""
    d = task.d
    largest = (1 + (d / (task.points - 1)) ** 0.5) ** 2  # a typical largest eigenvalue
    steps = rng.choice([max_steps, max_steps, rng.randint(1, max_steps)])
    scales = torch.tensor([(0.3, 1.5)[i % 2] for i in range(d)])

    def draw_lr(low=0.3, high=1.3):
        return rng.uniform(low, high) / largest

    def make_descent(schedule):
        return learners.GD(steps, list(schedule))

    def make_chebyshev():
        top = largest * rng.uniform(1.5, 2.5)
        schedule = make_chebyshev_schedule(steps, top / rng.uniform(4, 30), top).tolist()
        return make_descent(rng.choice([schedule, schedule[::-1], rng.sample(schedule, steps)]))

    def make_untrained():
        layout = rng.choice(["interleaved", "paired"])
        sizes = {"n_layers": 1, "d_model": 16, "n_heads": 1} if layout == "interleaved" else {}
        run = fresh_run(task.replace(layout=layout), sizes, seed=rng.randrange(1000))
        return ip.icl.ModelLearner(run)

    ramp = np.linspace(draw_lr(0.05, 0.4), draw_lr(0.8, 2.2), steps)
    return {
        "GD, constant": (YES, lambda: learners.GD(steps, draw_lr())),
        "GD, rising": (YES, lambda: make_descent(ramp)),
        "GD, falling": (YES, lambda: make_descent(ramp[::-1])),
        "GD, random": (YES, lambda: make_descent(draw_lr(0.05, 2) for _ in range(steps))),
        "GD, Chebyshev": (YES, make_chebyshev),
        "GD, tuned": (YES, lambda: ip.icl.best_gd(task, steps, per_step=True, n=512)),
        "GD, some negative rates": (
            YES,
            lambda: make_descent(
                -draw_lr(0, 0.3) if i % 4 == 3 else draw_lr() for i in range(steps)
            ),
        ),
        "GD, momentum": (YES, lambda: Momentum(steps, draw_lr(0.3, 0.8), rng.uniform(0.3, 0.9))),
        TOO_LONG: (NO, lambda: learners.GD(max_steps * rng.randint(2, 50), draw_lr(0.5, 0.8))),
        "least squares": (NO, learners.OLS),
        "ridge": (NO, lambda: learners.Ridge(10 ** rng.uniform(-2, 0.5))),
        "Newton": (NO, lambda: learners.Newton(rng.randint(3, 15))),
        "GD++": (NO, lambda: learners.GDPlusPlus(max(2, steps), draw_lr(), draw_lr(0.15, 0.4))),
        "online SGD": (NO, lambda: learners.OnlineSGD(rng.uniform(0.4, 1) / d)),
        "preconditioned GD": (
            NO,
            lambda: learners.PreconditionedGD(steps, draw_lr(0.3, 0.9), scales.diag()),
        ),
        "nearest neighbours": (NO, lambda: learners.NearestNeighbours(rng.randint(1, 4))),
        "untrained or a fixed function": (
            NO,
            rng.choice([make_untrained, lambda: lambda xs, ys: xs.sum(2)]),
        ),
        "Lasso": (NO, lambda: learners.Lasso(10 ** rng.uniform(-2, -0.7))),
        "zero or GD uphill": (
            NO_LEARNING,
            lambda: learners.GD(steps, rng.choice([0, -draw_lr(0.1, 0.5)])),
        ),
    }


def measure_reference_distance(subject, task, steps, prompt_count=512):
    """The distance from `subject` to the closest schedule that direct optimisation finds.

    It is the largest over the kinds of prompt, each of which has `prompt_count` prompts.
    """
    full = task.points - 1
    groups = {
        full: [None, "ill_conditioned", "scale-x=0.5", "scale-y=2"],
        min(task.d, full) // 2: [None],
    }
    return max(
        _fit_reference(subject, task, steps, example_count, shifts, prompt_count)
        for example_count, shifts in groups.items()
    )


def _fit_reference(subject, task, steps, example_count, shifts, prompt_count):
    longer_task = task.replace(points=example_count + 8)
    prompts = [longer_task.prompts(prompt_count, 7919 + i, s) for i, s in enumerate(shifts)]
    inputs = torch.cat([prompt.xs for prompt in prompts]).double()
    xs, queries = inputs[:, :example_count], inputs[:, example_count:]
    ys = torch.cat([prompt.ys for prompt in prompts]).double()[:, :example_count]
    targets = subject.predict(xs, ys, queries).nan_to_num(1e15).clamp(-1e15, 1e15).numpy()
    left, singular_values, right = torch.linalg.svd(xs, full_matrices=False)
    eigenvalues = (singular_values.square() / example_count).numpy()
    solution = ((queries @ right.mT) * (ys[:, None] @ left) / singular_values[:, None]).numpy()
    sizes = np.square(targets).mean(1).reshape(len(shifts), -1)
    scales = np.maximum(sizes, np.median(sizes, 1, keepdims=True)).reshape(-1, 1) ** -0.5

    def compute_residuals(log_lr):
        fitted = 1 - (1 - eigenvalues[..., None] * np.exp(log_lr)).prod(2)
        return (scales * ((solution @ fitted[..., None])[..., 0] - targets)).ravel()

    def compute_jacobian(log_lr):
        factors = 1 - eigenvalues[..., None] * np.exp(log_lr)
        derivatives = factors.prod(2, keepdims=True) / factors * (1 - factors)
        return (scales[..., None] * (solution @ derivatives)).reshape(-1, steps)

    top = eigenvalues.max()
    start = np.log(make_chebyshev_schedule(steps, top / steps**2 / 2, top))
    fit = least_squares(compute_residuals, start, compute_jacobian, ftol=1e-3, max_nfev=60)
    return float(np.sqrt(np.square(fit.fun).reshape(len(shifts), -1).mean(1).max()))


def draw_subject(index, seed):
    """Subject number `index`. Each 304 consecutive ones cover every family at every `max_steps`."""
    rng = random.Random(f"{seed}/{index}")
    d, max_steps = rng.choice([2, 3, 5, 8, 10, 20]), 1 + index % MAX_STEPS
    example_count = rng.choice([d + 2, 2 * d, min(3 * d, 40)])
    task = ip.tasks.LinearRegression(d=d, points=example_count + 1, noise=rng.choice([0, 0, 0.3]))
    families = list(make_families(rng, task, max_steps).items())
    family, (expected, make_learner) = families[index % len(families)]
    noise = rng.choice([0, 0, 0.01, 0.03])
    return family, expected, make_learner(), noise, task, max_steps


def evaluate_subject(index, seed, n=512):
    """The row of results for subject number `index`: `compare`, without its similarity table."""
    family, expected, learner, noise, task, max_steps = draw_subject(index, seed)
    reference_distance = np.nan
    if family == TOO_LONG:
        reference_distance = measure_reference_distance(learner, task, max_steps)
        expected = WITHIN_MARGIN if reference_distance < MARGIN else NO
    start_time = time.process_time()
    subject = Disguised(learner, noise, index)
    report = build_report(subject, task, None, max_steps=max_steps, margin=MARGIN, n=n, seed=index)
    return {
        "index": index,
        "expected": expected,
        "subject": family,
        "verdict": report.verdict,
        "d": task.d,
        "examples": task.points - 1,
        "max_steps": max_steps,
        "noise": noise,
        "reference_distance": reference_distance,
        "bound": report.gd_bounds["low"].max(),
        "cpu_seconds": round(time.process_time() - start_time, 2),
        "explanation": report.explanation,
    }


def print_summary(results):
    """Print the confusion table, and return whether the calibration passed."""
    expected, verdict = results["expected"], results["verdict"]
    table = pd.crosstab([expected, results["subject"]], verdict)
    print(table.reindex(columns=[YES, NO, UNDECIDED], fill_value=0).to_string())
    false_yes = (verdict == YES) & expected.isin([NO, NO_LEARNING])
    false_no = (verdict == NO) & (
        (expected == YES) | (results["bound"] > results["reference_distance"])
    )
    undecided = (verdict == UNDECIDED) & (expected != NO_LEARNING)
    decided_fraction = 1 - undecided.sum() / (expected != NO_LEARNING).sum()
    for name, rows in {
        "False yes": false_yes,
        "False no": false_no,
        "Undecided": undecided,
    }.items():
        print(f"{name}: {results.loc[rows, 'index'].tolist()}")
    print(f"Decided: {decided_fraction:.1%}, not counting zero and GD uphill.")
    return not false_yes.any() and not false_no.any() and decided_fraction >= 0.95


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--subjects", type=int, default=304)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="a CSV file, rewritten after each subject")
    options = parser.parse_args()
    rows = []
    for index in range(options.subjects):
        rows.append(evaluate_subject(index, options.seed))
        if options.output:
            pd.DataFrame(rows).to_csv(options.output, index=False)
    return int(not print_summary(pd.DataFrame(rows)))


if __name__ == "__main__":
    sys.exit(main())
