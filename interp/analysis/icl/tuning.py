"""Finding the member of each family of algorithms that comes closest to given predictions."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from einops import reduce
from jaxtyping import Float
from scipy.optimize import leastsq, minimize_scalar
from torch import Tensor

from interp import learners
from interp.analysis.icl.schedules import MAX_FREE_STEPS, PolynomialProblem, order_for_stability
from interp.analysis.icl.spectrum import (
    PerAxis,
    Schedule,
    SpectralObjective,
    compute_constant_rate_gains,
    compute_gains,
    differentiate_descent_gains,
    differentiate_plus_gains,
)
from interp.analysis.icl.subject import regression_task
from interp.analysis.icl.trials import Behaviour, Trial
from interp.core.limits import MAX_REPEATS, require_count
from interp.learners import Learner
from interp.tasks import Regression
from interp.training import Run

RATE_GRID = np.concatenate([[-1, -0.1, -0.01, 0], np.geomspace(1e-3, 2, 14)])  # × 1 / variance
FAR_DISTANCE = 0.2  # beyond this, fixed prompt weights approximate the relative distance poorly
MAX_DESCENT_EVALUATIONS = 8
TAIL_FIT_PROMPTS = 16
MAX_PLUS_EVALUATIONS = 40  # of GD++'s residuals, for each initial point


def minimize_on_grid(compute_cost: Callable[[float], float], grid: np.ndarray) -> float:
    """The best point of an ascending `grid`, refined between its two neighbours."""
    costs = [compute_cost(point) for point in grid]
    index = int(np.argmin(costs))
    low, high = grid[max(index - 1, 0)], grid[min(index + 1, len(grid) - 1)]
    refined = minimize_scalar(
        compute_cost, bounds=(low, high), options={"xatol": 1e-3 * (high - low)}
    )
    return float(refined.x if refined.fun < costs[index] else grid[index])


def _get_rate_unit(objective: SpectralObjective) -> float:
    """One over the median prompt's mean eigenvalue."""
    return 1 / max(float(np.median(objective.eigenvalues.mean(1))), 1e-30)


@np.errstate(all="ignore")
def fit_constant_rate(objective: SpectralObjective, steps: int) -> float:
    def compute_cost(lr: float) -> float:
        return objective.compute_cost(compute_constant_rate_gains(objective.eigenvalues, lr, steps))

    return minimize_on_grid(compute_cost, RATE_GRID * _get_rate_unit(objective))


def _refine_parameters(
    objective: SpectralObjective,
    to_gains: Callable[[np.ndarray], PerAxis],
    to_derivatives: Callable[[np.ndarray], Float[np.ndarray, "prompt axis parameter"]],
    point: np.ndarray,
    max_evaluations: int,
) -> np.ndarray:
    """Levenberg-Marquardt on the objective itself, whose divisors depend on the predictions."""
    if len(point) > objective.targets.size:  # underdetermined, which MINPACK rejects
        return point

    def compute_jacobian(point: np.ndarray) -> np.ndarray:
        jacobian = objective.compute_jacobian(to_gains(point), to_derivatives(point))
        return jacobian.reshape(-1, len(point))

    return leastsq(
        lambda point: objective.compute_residuals(to_gains(point)).ravel(),
        point,
        Dfun=compute_jacobian,
        full_output=True,
        ftol=1e-2 if len(point) > 4 else 1e-4,
        maxfev=max_evaluations,
        diag=np.ones(len(point)),
        factor=0.3,
    )[0]


def _refine_descent(objective: SpectralObjective, initial_lr: Schedule) -> Schedule:
    eigenvalues = objective.eigenvalues
    return _refine_parameters(
        objective,
        lambda lr: compute_gains(eigenvalues, lr),
        lambda lr: differentiate_descent_gains(eigenvalues, lr),
        initial_lr,
        MAX_DESCENT_EVALUATIONS,
    )


@np.errstate(all="ignore")
def fit_descents(objective: SpectralObjective, step_counts: Sequence[int]) -> list[learners.GD]:
    """The closest GD for each of the ascending `step_counts`; none is worse than a shorter one."""
    free_steps = min(step_counts[-1], MAX_FREE_STEPS)
    problem = PolynomialProblem(objective, objective.weights, free_steps)
    eigenvalues, descents, previous = objective.eigenvalues, [], np.zeros(0)
    for steps in step_counts:
        shorter = np.pad(previous, (0, steps - len(previous)))
        options = [shorter]
        if steps <= MAX_FREE_STEPS:
            options.append(problem.fit_schedule(steps, [shorter]).lr)
        # The weighted fit is not robust to prompts on which a schedule diverges; this one is.
        if steps in (1, step_counts[-1]) or steps > MAX_FREE_STEPS:
            options.append(np.full(steps, fit_constant_rate(objective, steps)))
        costs = [objective.compute_cost(compute_gains(eigenvalues, lr)) for lr in options]
        previous = options[int(np.argmin(costs))]
        if steps <= MAX_FREE_STEPS:
            if objective.min_sizes is not None and min(costs) > FAR_DISTANCE**2 * len(eigenvalues):
                previous = _refine_descent(objective, previous)
            previous = order_for_stability(previous, eigenvalues.max())
        descents.append(learners.GD(steps, previous.tolist()))
    return descents


@np.errstate(all="ignore")
def fit_descent_plus(
    objective: SpectralObjective, plain: learners.GD, *, per_step: bool = True
) -> learners.GDPlusPlus:
    """GD++ with as many steps as the tuned GD `plain`, which is its case of gamma = 0."""
    steps, unit, eigenvalues = plain.steps, _get_rate_unit(objective), objective.eigenvalues

    def to_schedules(point: np.ndarray) -> Float[np.ndarray, "2 step"]:
        return np.broadcast_to(point.reshape(2, -1), (2, steps)) * unit

    def to_gains(point: np.ndarray) -> PerAxis:
        return compute_gains(eigenvalues, *to_schedules(point))

    def compute_cost(point: np.ndarray) -> float:
        return objective.compute_cost(to_gains(point))

    def to_derivatives(point: np.ndarray) -> np.ndarray:
        derivatives = differentiate_plus_gains(eigenvalues, *to_schedules(point)) * unit
        if len(point) == 2 * steps:
            return derivatives
        return reduce(derivatives, "... (kind step) -> ... kind", "sum", kind=2)

    def refine(point: np.ndarray) -> np.ndarray:
        return _refine_parameters(objective, to_gains, to_derivatives, point, MAX_PLUS_EVALUATIONS)

    constant_lr = fit_constant_rate(objective, steps) / unit
    starts = [
        np.array([constant_lr * multiple, gamma])
        for multiple in (1, 2, 3)
        for gamma in (0, 0.05, 0.1, 0.2)
    ]
    best = refine(min(starts, key=compute_cost))
    if per_step and steps <= MAX_FREE_STEPS:
        starts = [best.repeat(steps), np.pad(np.divide(plain.lr, unit), (0, steps))]
        best = min(map(refine, starts), key=compute_cost)
    return learners.GDPlusPlus(steps, *to_schedules(best).tolist())


@np.errstate(all="ignore")
def fit_preconditioned(
    trials: Sequence[Trial],
    behaviours: Sequence[Behaviour],
    covariance: Float[Tensor, "d d"],
    steps: int,
) -> learners.PreconditionedGD:
    """GD preconditioned by P = (Σ + cI)⁻¹, the form that is optimal for one step.

    It equals plain GD on inputs multiplied by √P.
    """
    variances, axes = torch.linalg.eigh(covariance.double())
    variances = variances.clamp(min=0) / variances.mean()

    def make_root(log_damping: float) -> Float[Tensor, "d d"]:
        damping = np.exp(log_damping)
        return axes * ((1 + damping) / (variances + damping)).sqrt() @ axes.T

    def make_objective(log_damping: float) -> SpectralObjective:
        root = make_root(log_damping)
        whitened = [
            replace(trial, xs=trial.xs.double() @ root, queries=trial.queries.double() @ root)
            for trial in trials
        ]
        return SpectralObjective.from_behaviours(whitened, behaviours)

    def compute_cost(log_damping: float) -> float:
        objective, free_steps = make_objective(log_damping), min(steps, MAX_FREE_STEPS)
        problem = PolynomialProblem(objective, objective.weights, free_steps)
        return float(problem.compute_kind_costs(problem.fit_polynomial(free_steps))[0])

    log_damping = minimize_on_grid(compute_cost, np.array([-9.0, -4, -2, 0, 2, 5]))
    (descent,) = fit_descents(make_objective(log_damping), [steps])
    return learners.PreconditionedGD(steps, descent.lr, make_root(log_damping).matrix_power(2))


def fit_ridge(objective: SpectralObjective, example_count: int) -> learners.Ridge:
    variance = 1 / _get_rate_unit(objective)

    def compute_cost(log_penalty: float) -> float:
        return objective.compute_cost(1 / (objective.eigenvalues + variance * np.exp(log_penalty)))

    log_penalty = minimize_on_grid(compute_cost, np.arange(-13.0, 8, 2))
    return learners.Ridge(float(example_count * variance * np.exp(log_penalty)))


@np.errstate(all="ignore")
def fit_newton(objective: SpectralObjective) -> learners.Newton:
    """Newton's method leaves the fraction (1 − λ² / Σλ²)^(2^steps) of each axis unfitted."""
    squares = np.square(objective.eigenvalues)
    log_residuals = np.log1p(-squares / squares.sum(1, keepdims=True))

    def compute_cost(steps: int) -> float:
        return objective.compute_cost(-np.expm1(2**steps * log_residuals) / objective.eigenvalues)

    return learners.Newton(min(range(27), key=compute_cost))


def fit_online(trials: Sequence[Trial], behaviours: Sequence[Behaviour]) -> learners.OnlineSGD:
    trial = Trial.joined(list(trials))
    unit = 1 / max(float(trial.xs.square().mean((1, 2)).median()), 1e-30)

    def make_learner(log_lr: float) -> learners.OnlineSGD:
        return learners.OnlineSGD(float(np.exp(log_lr)) * unit)

    def compute_cost(log_lr: float) -> float:
        predictions = trial.ask(make_learner(log_lr)).split([len(part.xs) for part in trials])
        return sum(
            behaviour.weight * float(behaviour.gaps(prediction).sum())
            for behaviour, prediction in zip(behaviours, predictions, strict=True)
        )

    return make_learner(minimize_on_grid(compute_cost, np.arange(-7.0, 0.8, 1.1)))


def get_step_counts(max_steps: int) -> list[int]:
    """Every count up to 8, then about four for each doubling, and `max_steps`."""
    return sorted(
        {*range(1, min(max_steps, 8) + 1), max_steps}
        | {count for i in range(13, 41) if (count := round(2 ** (i / 4))) < max_steps}
    )


def _make_error_objective(trial: Trial) -> SpectralObjective:
    """The squared error on `trial`, and on larger eigenvalues than it happened to sample.

    Those are weighted by an exponential tail fitted to the prompts' largest eigenvalues.
    """
    extended = Trial.joined([trial, trial.extrapolate_tail()])
    objective = SpectralObjective.from_targets(extended, extended.answers)
    sampled, extrapolated = np.split(objective.eigenvalues[:, -1], [len(trial.xs)])
    top = np.sort(sampled)[-TAIL_FIT_PROMPTS:]
    decay_length = max(top.mean() - top[0], 0.02 * top[-1])
    survival = np.exp((top[-1] - extrapolated) / decay_length)
    return replace(objective, prompt_weights=np.append(np.ones(len(sampled)), survival / 2))


def best_gd(
    task: Regression | Run,
    steps: int = 1,
    *,
    plus: bool = False,
    per_step: bool = False,
    n: int = 4096,
    seed: int = 0,
) -> Learner:
    """The GD, or with `plus` the GD++, that has the least error at the task's last point.

    It has one rate for all steps unless `per_step`. A run stands for its task.

    >>> from interp.tasks import LinearRegression
    >>> round(best_gd(LinearRegression(d=10, points=11, distribution="uniform")).lr[0])
    6
    """
    require_count("steps", steps, most=MAX_REPEATS)
    task = regression_task(task.task if isinstance(task, Run) else task)
    trial = Trial.draw(task, n, task.points - 1, seed, "best")
    objective = _make_error_objective(trial)
    if per_step:
        plain = fit_descents(objective, get_step_counts(steps))[-1]
    else:
        plain = learners.GD(steps, [fit_constant_rate(objective, steps)] * steps)
    return fit_descent_plus(objective, plain, per_step=per_step) if plus else plain
