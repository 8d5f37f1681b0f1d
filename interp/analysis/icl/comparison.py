"""Is a learner gradient descent? Tune every candidate to it, then measure on other prompts."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp import learners
from interp.analysis.entry import validate_arguments
from interp.analysis.icl import tuning
from interp.analysis.icl.bounds import compute_minimum_gaps
from interp.analysis.icl.measures import Profile
from interp.analysis.icl.outliers import cap_outliers, estimate_capped_mean
from interp.analysis.icl.report import Evidence, Report
from interp.analysis.icl.schedules import MAX_FREE_STEPS
from interp.analysis.icl.spectrum import SpectralObjective
from interp.analysis.icl.subject import ModelLearner, several, subject_and_task
from interp.analysis.icl.trials import TAIL_WEIGHT, Behaviour, Trial, battery, tame
from interp.core.limits import require_count
from interp.core.stats import CORRELATION, ratio_interval
from interp.learners import Learner
from interp.tasks import Regression
from interp.training import Run
from interp.training.train import fresh_run

MAX_STEPS = 1000
MAX_ERROR_RATIO = 4  # caps a prompt's error, so that rare divergence does not hide learning
CALLABLE_STEPS = 3  # the default for a subject that has no layers


@validate_arguments()
@torch.no_grad()
def compare(
    subject: Any,
    task: Regression | None = None,
    *,
    max_steps: int | None = None,
    margin: float = 0.05,
    candidates: Iterable[Any] = (),
    n: int = 512,
    seed: int = 0,
) -> Report:
    """Test whether a run, or any learner, behaves like at most `max_steps` steps of GD.

    `max_steps` is by default the number of layers, or 3 for a learner. The answer is yes only if
    the predictions agree within `margin`, relative to their size, on every kind of prompt, with
    n prompts of each. It is no only with a lower bound or a converged fit that excludes every
    schedule of learning rates. `candidates` adds learners of one's own, which are not tuned.

    >>> from interp.tasks import LinearRegression
    >>> report = compare(learners.GD(1, lr=0.4), LinearRegression(d=2, points=5), max_steps=1, n=32)
    >>> report.verdict, report.best
    ('gradient descent', 'GD (1 step)')
    """
    learner, task = subject_and_task(subject, task)
    is_run = isinstance(subject, Run)
    if max_steps is None:
        max_steps = subject.model.config.n_layers if is_run else CALLABLE_STEPS
    require_count("max_steps", max_steps)
    require_count("n", n, least=32)
    if max_steps > MAX_STEPS:
        raise ValueError(f"max_steps is at most {MAX_STEPS}. Unlimited GD is least squares.")
    if not 0 < margin < 1:
        raise ValueError(f"margin is a share between 0 and 1, not {margin}.")

    control = ModelLearner(subject.untrained() if is_run else fresh_run(task, seed=seed))
    return build_report(
        learner,
        task,
        control,
        max_steps=max_steps,
        margin=margin,
        candidates=candidates,
        n=n,
        seed=seed,
    )


def build_report(
    learner: Learner,
    task: Regression,
    control: Learner | None,
    *,
    max_steps: int,
    margin: float,
    candidates: Iterable[Any] = (),
    n: int,
    seed: int,
) -> Report:
    """`compare` for validated arguments.

    Without a `control`, the table omits the similarity measures, which the verdict does not use.
    """
    tuning_trials = battery(task, max(32, n // 4), seed, "tune")
    tests = battery(task, n, seed, "test")
    _refuse_peeking(learner, tuning_trials["standard"])
    resolution = margin if _is_noisy(learner, tuning_trials["standard"], margin) else None
    watch = partial(Behaviour.of, learner, resolution=resolution)
    fixed = [
        *task.baselines()[:1],
        learners.NearestNeighbours(3),
        *map(learners.as_learner, several(candidates)),
    ]
    seen = {kind: watch(trial) for kind, trial in tests.items()}
    tuned, minimum_gaps = {}, {}
    for size in dict.fromkeys(trial.examples for trial in tests.values()):
        group = {kind: trial for kind, trial in tests.items() if trial.examples == size}
        trials = [tuning_trials[kind] for kind in group]
        tail = Trial.joined(trials).extrapolate_tail()
        behaviours = [*map(watch, trials), replace(watch(tail), weight=TAIL_WEIGHT)]
        tuned[size] = _tune([*trials, tail], behaviours, task, max_steps, fixed)
        longest = tuned[size][learners.GD(max_steps, 0).name]
        assert isinstance(longest, learners.GD)
        for method, gaps in compute_minimum_gaps(group, seen, np.array(longest.lr)).items():
            minimum_gaps[size, method] = gaps

    standard = tests["standard"]
    full = tuned[standard.examples]
    predictions = {
        name: {kind: trial.ask(tuned[trial.examples][name]) for kind, trial in tests.items()}
        for name in full
    }
    own = Profile.of(learner, standard, resolution)
    similarities = pd.DataFrame()
    if control is not None:
        similarities = _similarities(own, Profile.of(control, standard), full, standard, task)
    blank = standard.answers.double().square().mean(1)
    errors = (seen["standard"].first - standard.answers).square().mean(1)
    gains = blank - errors.minimum(MAX_ERROR_RATIO * blank.maximum(blank.median()))
    evidence = Evidence(
        seen,
        predictions,
        minimum_gaps,
        ratio_interval(gains, blank).tolist(),
        _root(own.reordering),
    )
    settings = {"task": task, "max_steps": max_steps, "margin": margin, "prompts": n, "seed": seed}
    return Report(evidence, full, similarities, settings)


def _is_noisy(learner: Learner, trial: Trial, margin: float) -> bool:
    """Whether random output or amplified rounding error reaches 1% of `margin`."""
    predictions = trial.ask(learner)
    gaps = Behaviour(predictions, predictions).gaps(trial.perturb_inputs(0).ask(learner))
    return bool(gaps.mean().sqrt() > margin / 100)


def _refuse_peeking(learner: Learner, trial: Trial) -> None:
    xs, ys = trial.xs[:8], trial.ys[:8]
    first, second = tame(learner(xs, ys)), tame(learner(xs, ys))
    altered = ys.clone()
    altered[:, -1] += 1000 * ys.abs().max()
    moved = (tame(learner(xs, altered)) - first)[:, -1].abs().median()
    if moved > 10 * (first - second).abs().max() + 1e-3 * first.abs().max():
        raise ValueError(
            "The learner's entry i changes with ys[:, i], the label that it should predict. "
            "Entry i may use only the pairs before i."
        )


def _tune(
    trials: list[Trial],
    seen: list[Behaviour],
    task: Regression,
    max_steps: int,
    fixed: list[Learner],
) -> dict[str, Learner]:
    """The closest member of each family, simplest families first."""
    objective = SpectralObjective.from_behaviours(trials, seen)
    descents = tuning.fit_descents(objective, tuning.get_step_counts(max_steps))
    found: dict[str, Learner] = {descent.name: descent for descent in descents}
    found["least squares"] = learners.OLS()
    found["ridge"] = tuning.fit_ridge(objective, trials[0].examples)
    found["Newton"] = tuning.fit_newton(objective)
    found["online SGD"] = tuning.fit_online(trials, seen)
    if task.covariance is not None:
        covariance = torch.tensor(task.covariance)
        covariance = covariance.diag() if covariance.ndim == 1 else covariance
        found["preconditioned GD"] = tuning.fit_preconditioned(trials, seen, covariance, max_steps)
    if max_steps > 1:  # one step of GD++ is one of GD
        plain = [descent for descent in descents if descent.steps <= MAX_FREE_STEPS][-1]
        found["GD++"] = tuning.fit_descent_plus(objective, plain)
    for other in fixed:
        if other not in found.values():
            taken = other.name in found or other.name.startswith("GD (")
            found[f"candidate {len(found)}: {other.name}" if taken else other.name] = other
    return found


def _root(squares: Tensor) -> list[float]:
    return estimate_capped_mean(cap_outliers(squares)).sqrt().tolist()


def _estimate_measure(measure: str, values: Tensor) -> list[float]:
    if measure.endswith("distance"):
        return estimate_capped_mean(cap_outliers(values)).tolist()
    return ratio_interval(values, support=CORRELATION).tolist()


def _similarities(
    own: Profile, untrained: Profile, tuned: dict[str, Learner], trial: Trial, task: Regression
) -> pd.DataFrame:
    rows = {}
    for name, candidate in tuned.items():
        theirs, row = Profile.of(candidate, trial), dict[str, float]()
        controls = untrained.against(theirs, task.error_scale)
        for measure, values in own.against(theirs, task.error_scale).items():
            names = (measure, f"{measure}_low", f"{measure}_high")
            row |= dict(zip(names, _estimate_measure(measure, values), strict=True))
            row[f"untrained_{measure}"] = _estimate_measure(measure, controls[measure])[0]
        rows[name] = {**row, "order_sensitivity": _root(theirs.reordering)[0]}
    return pd.DataFrame.from_dict(rows, orient="index")
