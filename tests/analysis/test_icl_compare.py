import numpy as np
import pytest
import torch

import interp as ip
from interp import learners
from interp.analysis.icl import schedules, tuning
from interp.training.train import fresh_run
from scripts.calibrate_icl import Disguised, evaluate_subject, make_chebyshev_schedule

TASK = ip.tasks.LinearRegression(d=4, points=9)
YES, NO, UNDECIDED = "gradient descent", "not gradient descent", "undecided"


def compare(subject, task=TASK, **options):
    return ip.icl.compare(subject, task, **{"n": 128, "max_steps": 2, **options})


@pytest.mark.parametrize("lr", [[0.5], [0.2, 0.2], [0.5, 0.15]])
def test_descent_is_recognised_with_its_rates(lr):
    report = compare(lambda xs, ys: learners.GD(len(lr), lr)(xs, ys))
    assert report.verdict == YES
    assert sorted(report.learners[report.best].lr) == pytest.approx(sorted(lr), abs=0.01)
    assert report.table.loc[report.best, "sensitivity_cosine"] > 0.9999
    assert abs(report.table.loc[report.best, "untrained_sensitivity_cosine"]) < 0.2
    assert report.order_sensitivity < 1e-3


@pytest.mark.parametrize(
    ("subject", "best"),
    [
        (learners.OLS(), "least squares"),
        (learners.Ridge(0.7), "ridge"),
        (learners.Newton(4), "Newton"),
        (learners.OnlineSGD(0.15), "online SGD"),
        (learners.GDPlusPlus(2, 0.7, 0.2), "GD++"),
    ],
)
def test_another_algorithm_is_rejected_and_named(subject, best):
    report = compare(subject)
    assert (report.verdict, report.best) == (NO, best)
    assert f"The closest candidate is {best}" in report.explanation
    assert ("Shuffling" in report.explanation) == (best == "online SGD")


def test_the_limit_on_steps_decides():
    subject = learners.GD(3, [0.3, 0.6, 1.2])
    assert [compare(subject, max_steps=most).verdict for most in (1, 3)] == [NO, YES]


def test_agreement_on_ordinary_prompts_is_not_enough():
    def rescaling(xs, ys):
        size = xs.square().mean((1, 2), keepdim=True)
        return learners.GD(1, 0.5)(xs / size.clamp(max=0.4).sqrt() * 0.4**0.5, ys)

    report = compare(rescaling)
    assert report.verdict == NO
    assert "inputs x0.5" in report.explanation


def test_output_noise_does_not_hide_descent():
    report = compare(Disguised(learners.GD(2, 0.3), 0.1, seed=0), n=512)
    assert report.verdict == YES
    assert report.order_sensitivity < 0.03


def test_candidates_that_cannot_be_told_apart_are_named():
    report = compare(learners.OLS())
    assert "ridge" in report.indistinguishable
    assert "cannot tell least squares apart from ridge" in report.explanation


@pytest.mark.parametrize(
    "subject",
    [
        lambda xs, ys: torch.zeros_like(ys),
        learners.GD(1, 1e-6),
        learners.GD(1, -0.3),
        fresh_run(TASK),
        fresh_run(TASK.replace(layout="paired")),
    ],
    ids=["zero", "tiny step", "uphill", "untrained softmax", "untrained linear"],
)
def test_a_subject_that_learned_nothing_never_passes(subject):
    report = compare(subject)
    assert report.verdict != YES
    assert "learned nothing" in report.explanation


def test_a_gap_at_the_margin_is_undecided():
    def tilted(xs, ys):
        return learners.PreconditionedGD(1, 0.5, torch.tensor([1, 1, 1.1, 1.1]).diag())(xs, ys)

    gap = compare(tilted, max_steps=1).by_prompts.loc["GD (1 step)", "distance"].max()
    verdicts = [compare(tilted, max_steps=1, margin=gap * f).verdict for f in (0.5, 1, 2)]
    assert verdicts == [NO, UNDECIDED, YES]


def test_a_candidate_of_ones_own_can_win():
    mine = learners.Lasso(0.2)
    assert compare(mine, candidates=[mine]).best == mine.name


def test_hand_built_layers_are_their_steps():
    run = ip.built.gradient_descent(TASK, steps=3, lr=[0.2, 0.4, 0.9])
    report = ip.icl.compare(run, n=128)
    assert (report.verdict, report.best) == (YES, "GD (3 steps)")


def test_the_zoo():
    linear, softmax = (ip.icl.compare(ip.load(name)) for name in ("linear-attention", "regression"))
    assert (linear.verdict, linear.best) == (YES, "GD (1 step)")
    assert linear.table.loc[linear.best, "sensitivity_cosine"] >= 0.999
    assert softmax.verdict == NO
    assert softmax.plot().axes


@pytest.mark.parametrize("index", [1, 8, 17, 18, 22, 26, 32, 36])
def test_calibration_subjects_get_the_expected_verdict(index):
    row = evaluate_subject(index, seed=0, n=128)
    assert row["verdict"] == row["expected"] or (row["expected"], row["verdict"]) == (
        "learned nothing",
        UNDECIDED,
    )
    assert not row["bound"] > row["reference_distance"]


@pytest.mark.parametrize(
    "lr",
    [np.linspace(0.05, 0.8, 12), np.full(9, 0.3), make_chebyshev_schedule(16, 0.3, 6)],
    ids=["rising", "constant", "Chebyshev"],
)
def test_long_schedules_are_recognised(lr):
    report = compare(learners.GD(len(lr), lr.tolist()), max_steps=len(lr))
    assert report.verdict == YES
    assert report.gd_bounds["low"].max() < 0.005


def test_amplified_rounding_error_is_not_evidence_against_descent():
    unstable = learners.GD(16, make_chebyshev_schedule(16, 0.02, 7).tolist())
    assert compare(unstable, max_steps=16).verdict != NO


def test_a_failed_fit_is_undecided(monkeypatch):
    def fit_badly(objective, step_counts):
        return [learners.GD(steps, [0.01] * steps) for steps in step_counts]

    monkeypatch.setattr(tuning, "fit_descents", fit_badly)
    report = compare(learners.GD(3, [0.2, 0.4, 0.9]), max_steps=3)
    assert report.verdict == UNDECIDED
    assert "neither a lower bound nor a converged fit" in report.explanation


def test_complex_roots_need_a_converged_fit(monkeypatch):
    def midpoint_step(xs, ys):  # the residual polynomial 1 − hλ + h²λ² / 2 has no real root
        return (learners.GD(1, 0.8)(xs, ys) * 0.5 + learners.GD(2, 0.8)(xs, ys) * 0.5) * 0.7

    report = compare(midpoint_step, margin=0.02)
    assert report.gd_bounds["high"].xs("lower bound", level="method").max() < 1e-3
    assert (report.verdict, "converged fit" in report.explanation) == (NO, True)
    monkeypatch.setattr(schedules, "MAX_EVALUATIONS", 1)
    assert compare(midpoint_step, margin=0.02).verdict == UNDECIDED


def test_an_exact_rival_excludes_descent_that_is_within_the_margin():
    report = compare(learners.Ridge(2.0), max_steps=4, margin=0.3)
    assert (report.verdict, report.best) == (NO, "ridge")
    assert "comes that close" in report.explanation


def test_schedules_too_long_to_fit_are_excluded_only_for_nonlinear_subjects():
    options = {"max_steps": 70, "n": 32, "task": TASK.replace(d=2, points=4)}
    assert compare(learners.NearestNeighbours(1), **options).verdict == NO
    assert compare(learners.GD(70, np.linspace(0, 0.1, 70).tolist()), **options).verdict != NO


def test_preconditioned_descent_is_fitted_at_every_step():
    task = TASK.replace(covariance=(4, 2, 1, 0.25))
    preconditioner = (1 / (torch.tensor(task.covariance) + 0.5)).diag()
    subject = learners.PreconditionedGD(10, np.linspace(0.05, 0.4, 10).tolist(), preconditioner)
    report = compare(subject, task, max_steps=10, n=64)
    assert (report.verdict, report.best) == (NO, "preconditioned GD")
    assert report.table.loc[report.best, "distance"] < 0.01


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_gradients_are_measured_in_any_autograd_mode(context):
    def get_table():
        return ip.icl.compare(fresh_run(TASK, {"n_layers": 1, "d_model": 8}), n=32).table

    with context():
        table = get_table()
    np.testing.assert_allclose(table, get_table(), atol=1e-5)


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        (lambda xs, ys: ys, {}, "the label that it should predict"),
        (learners.OLS(), {"task": None}, "regression task"),
        (learners.OLS(), {"task": ip.tasks.Dyck()}, "regression task"),
        (learners.OLS(), {"max_steps": 0}, "max_steps"),
        (learners.OLS(), {"max_steps": 10**6}, "Unlimited GD"),
        (learners.OLS(), {"margin": 5}, "margin"),
        (fresh_run(TASK.replace(d=3)), {}, "d=3"),
        (fresh_run(TASK.replace(points=4)), {}, "learned only 8"),
    ],
)
def test_bad_requests_name_their_cause(subject, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(subject, **options)
