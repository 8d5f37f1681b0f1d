import numpy as np
import pytest
import torch

import interp as ip
from interp import learners
from interp.analysis.icl import spectrum, tuning
from interp.analysis.icl.schedules import PolynomialProblem, order_for_stability
from interp.analysis.icl.trials import Behaviour, Trial
from scripts.calibrate_icl import make_chebyshev_schedule

TASK = ip.tasks.LinearRegression(d=4, points=9)


def make_objective(learner, example_count=8, task=TASK):
    trial = Trial(*(part.double() for part in Trial.draw(task, 64, example_count, 0, "test").parts))
    predictions = trial.ask(learner)
    behaviour = Behaviour(predictions, predictions)
    return spectrum.SpectralObjective.from_behaviours([trial], [behaviour]), trial, behaviour


@pytest.mark.parametrize("example_count", [1, 2, 8])
def test_the_spectral_cost_equals_the_distance_between_learners(example_count):
    task = TASK.replace(noise=0.5, active=3)
    objective, trial, behaviour = make_objective(learners.Ridge(1.0), example_count, task)
    eigenvalues, lr, gamma = objective.eigenvalues, np.array([0.5, 0.2, 0.3]), np.full(3, 0.1)
    gains = {
        learners.GD(3, lr): spectrum.compute_gains(eigenvalues, lr),
        learners.GD(3, 0.7): spectrum.compute_constant_rate_gains(eigenvalues, 0.7, 3),
        learners.GDPlusPlus(3, lr, gamma): spectrum.compute_gains(eigenvalues, lr, gamma),
    }
    for learner, gain in gains.items():
        expected = float(behaviour.gaps(trial.ask(learner)).sum())
        assert objective.compute_cost(gain) == pytest.approx(expected)


def test_the_jacobian_matches_finite_differences():
    objective, _, _ = make_objective(learners.OLS())
    point = np.array([0.5, 0.2, 0.3, 0.1, 0.05, 0.2])

    def compute_gains(point):
        return spectrum.compute_gains(objective.eigenvalues, *point.reshape(2, 3))

    derivatives = spectrum.differentiate_plus_gains(objective.eigenvalues, *point.reshape(2, 3))
    jacobian = objective.compute_jacobian(compute_gains(point), derivatives)
    for index, step in enumerate(1e-6 * np.eye(6)):
        high, low = (objective.compute_residuals(compute_gains(point + s)) for s in (step, -step))
        np.testing.assert_allclose(jacobian[..., index], (high - low) / 2e-6, atol=1e-5)


def test_sixteen_learning_rates_are_recovered():
    lr = make_chebyshev_schedule(16, 0.2, 4)
    (fitted,) = tuning.fit_descents(make_objective(learners.GD(16, lr))[0], [16])
    assert sorted(fitted.lr) == pytest.approx(sorted(lr), rel=1e-3)


def test_no_schedule_beats_the_polynomial():
    objective, _, _ = make_objective(learners.Ridge(1.0))
    problem = PolynomialProblem(objective, objective.weights, 6)
    bound = problem.compute_kind_costs(problem.fit_polynomial(6))[0]
    starts = np.random.default_rng(0).uniform(0, 1, (10, 6))
    costs = [problem.refine_schedule(lr).cost for lr in starts]
    assert 0 < bound <= min(costs)
    assert problem.fit_schedule(6).cost == pytest.approx(min(costs), rel=0.05)


def test_the_stable_order_is_accurate_in_float32():
    lr, trial = make_chebyshev_schedule(24, 0.01, 5), Trial.draw(TASK, 64, 8, 0, "test")
    exact = Trial(*(part.double() for part in trial.parts))
    ordered = learners.GD(24, order_for_stability(lr, 5))
    assert (trial.ask(learners.GD(24, lr)) - exact.ask(ordered)).abs().max() > 0.1
    torch.testing.assert_close(trial.ask(ordered), exact.ask(ordered), atol=1e-3, rtol=0)


def test_best_gd_improves_with_steps_on_held_out_prompts():
    trial = Trial.draw(TASK, 8192, 8, 1, "test")

    def compute_error(steps, **options):
        learner = ip.icl.best_gd(TASK, steps, n=512, **options)
        return float((trial.ask(learner) - trial.answers).square().mean())

    errors = [compute_error(steps, per_step=True) for steps in (4, 8, 12, 16)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < compute_error(64) * 2 < compute_error(16)
