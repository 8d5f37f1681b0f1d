"""Gradient descent, its relatives and Newton, against their definitions run literally."""

import pytest
import torch
from torch.testing import assert_close

from interp.learners import (
    GD,
    OLS,
    Averaging,
    GDPlusPlus,
    Newton,
    OnlineSGD,
    PreconditionedGD,
)


def autograd_descent(xs, ys, rates, preconditioner):
    weights = torch.zeros_like(xs[:, 0]).requires_grad_()
    for lr in rates:
        loss = ((xs * weights[:, None]).sum(2) - ys).square().mean(1).sum() / 2
        weights = weights - lr * torch.autograd.grad(loss, weights)[0] @ preconditioner.T
    return weights.detach()


@pytest.mark.parametrize("rates", [[], [0.3], [0.2] * 4, [0.1, 0.4, -0.05], [0.02] * 300])
def test_descent_follows_the_gradient(prompts, rates):
    xs, ys = prompts(n=7)
    lr = rates[0] if len(set(rates)) == 1 else rates
    identity = torch.eye(4).double()
    skew = identity + 0.2 * xs[0, :4]
    assert_close(GD(len(rates), lr).weights(xs, ys), autograd_descent(xs, ys, rates, identity))
    assert_close(
        PreconditionedGD(len(rates), lr, skew).weights(xs, ys),
        autograd_descent(xs, ys, rates, skew),
    )


def test_averaging(prompts):
    xs, ys = prompts()
    assert_close(Averaging().weights(xs, ys), (xs * ys[..., None]).mean(1))


def test_online_sgd_matches_scikit_learn(prompts):
    from sklearn.linear_model import SGDRegressor

    xs, ys = prompts()
    model = SGDRegressor(
        penalty=None, fit_intercept=False, shuffle=False, learning_rate="constant", eta0=0.1
    )
    expected = torch.from_numpy(model.partial_fit(xs[0].numpy(), ys[0].numpy()).coef_)
    assert_close(OnlineSGD(0.1).weights(xs, ys)[0], expected)


@pytest.mark.parametrize("steps", range(5))
@pytest.mark.parametrize("k", [2, 8])
def test_gd_plus_plus_equals_the_token_updates(prompts, steps, k):
    xs, ys = prompts(n=k + 1)
    rates, gammas = [0.3, 0.5, 0.2, 0.4][:steps], [0.1, 0.05, 0.2, 0.15][:steps]
    x, y = xs, torch.cat([ys[:, :k], torch.zeros_like(ys[:, k:])], 1)[..., None]
    for lr, gamma in zip(rates, gammas, strict=True):
        scores = x @ x[:, :k].mT / k
        x, y = x - gamma * scores @ x[:, :k], y - lr * scores @ y[:, :k]
    assert_close(GDPlusPlus(steps, rates, gammas)(xs, ys)[:, k], -y[:, k, 0])


def test_gd_plus_plus_without_gamma_is_gd(prompts):
    xs, ys = prompts()
    assert_close(GDPlusPlus(3, 0.2, 0.0)(xs, ys), GD(3, 0.2)(xs, ys))


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 5, 6, 8, 9, 12, 14, 15, 26, 27])
@pytest.mark.parametrize("n", [2, 4, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_newton_equals_the_matrix_iteration(prompts, steps, n, dtype):
    xs, ys = prompts(n=n, dtype=dtype)
    x, y = xs.double(), ys.double()[..., None]
    second = x.mT @ x
    inverse = second / second.square().sum((1, 2), keepdim=True)
    for _ in range(steps):
        inverse = 2 * inverse - inverse @ second @ inverse
    assert_close(Newton(steps).weights(xs, ys), (inverse @ x.mT @ y)[..., 0].to(dtype))


@pytest.mark.parametrize("steps", [60, 5000])
def test_newton_settles_on_least_squares_whatever_the_rank(prompts, steps):
    xs, ys = prompts()
    xs[:, 2] = xs[:, 0]
    xs[0] = 0
    assert_close(Newton(steps)(xs, ys), OLS()(xs, ys))


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("steps", [2, 5, 9])
def test_newton_ignores_the_scale_of_the_inputs(prompts, scale, steps):
    xs, ys = prompts(dtype=torch.float32)
    assert_close(Newton(steps)(xs * scale, ys), Newton(steps)(xs, ys))


@pytest.mark.parametrize("learner", [Newton(3), Newton(10), GDPlusPlus(3, 0.1, 0.02)])
def test_long_prompts_give_what_each_prefix_gives_alone(prompts, learner):
    xs, ys = prompts(n=80)
    found = learner(xs, ys)
    for k in (1, 3, 40, 79):
        assert_close(found[:, k], learner.predict(xs[:, :k], ys[:, :k], xs[:, k : k + 1])[:, 0])
