"""Evidence that no GD schedule is close to a subject, as opposed to a failure to find one."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from interp.analysis.icl.schedules import MAX_FREE_STEPS, PolynomialProblem
from interp.analysis.icl.spectrum import PerPrompt, Schedule, SpectralObjective
from interp.analysis.icl.trials import Behaviour, Trial

LOWER_BOUND, CONVERGED_FIT = "lower bound", "converged fit"
EXCLUDED_FRACTION = 0.01  # of prompts: those with the largest eigenvalues, where GD may diverge
MINIMAX_ITERATIONS = 6


@np.errstate(all="ignore")
def compute_minimum_gaps(
    trials: Mapping[str, Trial], behaviours: Mapping[str, Behaviour], tuned_lr: Schedule
) -> dict[str, torch.Tensor]:
    """Per-prompt squared gaps whose mean no schedule of `len(tuned_lr)` steps beats on every kind.

    All `trials` have one number of examples. Gaps are relative to the subject's predictions, and
    are minimised on these same prompts, which can only underestimate them. `LOWER_BOUND` is the
    global minimum over all polynomial gains. `CONVERGED_FIT` is the minimum over real schedules,
    and is absent unless the optimiser converged.
    """
    objective = SpectralObjective.from_behaviours(
        list(trials.values()), [behaviours[kind] for kind in trials]
    )
    largest = objective.eigenvalues[:, -1].reshape(len(trials), -1)
    included = largest <= np.quantile(largest, 1 - EXCLUDED_FRACTION, axis=1, keepdims=True)
    weights, steps = objective.weights * included.ravel(), len(tuned_lr)

    def mix_kinds(squared_errors: PerPrompt, kind_weights: np.ndarray) -> torch.Tensor:
        gaps = weights * (squared_errors - objective.noise_variances)
        return torch.from_numpy(kind_weights @ gaps.reshape(len(trials), -1))

    if steps > MAX_FREE_STEPS:  # the bound for any gain at all: the part outside the axes' span
        outside_span = np.square(objective.targets[:, objective.eigenvalues.shape[1] :]).sum(1)
        return {LOWER_BOUND: mix_kinds(outside_span, np.full(len(trials), 1 / len(trials)))}

    problem = PolynomialProblem(objective, weights, steps, len(trials))

    def compute_gaps(coefficients: np.ndarray) -> torch.Tensor:
        errors = objective.predict(problem.to_gains(coefficients)) - objective.targets
        return mix_kinds(np.square(errors).sum(1), problem.kind_weights)

    _maximize_over_kinds(problem, lambda: problem.fit_polynomial(steps))
    gaps = {LOWER_BOUND: compute_gaps(problem.fit_polynomial(steps))}
    lr = problem.fit_schedule(steps, [tuned_lr]).lr
    _maximize_over_kinds(problem, lambda: problem.to_coefficients(problem.refine_schedule(lr).lr))
    fit = problem.fit_schedule(steps, [tuned_lr])
    if fit.converged:
        gaps[CONVERGED_FIT] = compute_gaps(problem.to_coefficients(fit.lr))
    return gaps


def _maximize_over_kinds(problem: PolynomialProblem, solve: Callable[[], np.ndarray]) -> None:
    """Set `problem.kind_weights` to the mixture with the largest minimum (Lawson's algorithm).

    The minimum for any mixture is at most a schedule's cost on its worst kind.
    """
    attempts = []
    for _ in range(MINIMAX_ITERATIONS if len(problem.kind_weights) > 1 else 1):
        costs = problem.compute_kind_costs(solve())
        attempts.append((problem.kind_weights @ costs, problem.kind_weights))
        updated = problem.kind_weights * np.sqrt(np.nan_to_num(costs).clip(1e-30, 1e30))
        problem.kind_weights = updated / updated.sum()
    problem.kind_weights = max(attempts, key=lambda attempt: attempt[0])[1]
