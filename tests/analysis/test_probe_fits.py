"""The fitting methods, on features whose relation to the target is known."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch.testing import assert_close

from interp.analysis.probes import examples, methods
from interp.analysis.probes.examples import Examples, OnDisk
from interp.analysis.probes.fit import fit_ridge

HELD = torch.arange(3000) >= 2400


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fit(method, kind, x, y, size=None):
    y = F.one_hot(y.long()).float() if kind == "class" else y
    sides = [Examples(x.__getitem__, y.__getitem__, rows.nonzero()[:, 0]) for rows in (~HELD, HELD)]
    return methods.choose(method, size, kind, seed=0)(*sides)


def accuracy(readout, x, y):
    return (readout(x).argmax(1) == y).float().mean()


def test_ridge_recovers_an_affine_map_past_dead_and_repeated_columns():
    x, weight = normal(3000, 6) * torch.logspace(-2, 1, 6) + 3, normal(6, 2, seed=1)
    wide = torch.cat([x, x[:, :1], torch.ones(3000, 1)], 1)
    readout = fit_ridge(wide, x @ weight + 5, HELD)
    assert_close(readout(wide), x @ weight + 5, atol=1e-3, rtol=0)
    assert_close(readout.weight[1:6], weight[1:], atol=1e-3, rtol=0)


def test_ridge_shrinks_noise_away():
    readout = fit_ridge(normal(3000, 200), normal(3000, 1, seed=1), HELD)
    assert readout(normal(500, 200, seed=2)).std() < 0.1  # least squares would give 0.3


def test_held_rows_move_no_scaling():
    x, y = normal(3000, 4), normal(3000, 4) @ normal(4, 1, seed=1)
    moved = torch.where(HELD[:, None], 50 * x + 9, x)
    exact = fit_ridge(moved, moved @ normal(4, 1, seed=1), HELD)
    assert_close(exact.weight, fit_ridge(x, y, HELD).weight)


def test_softmax_recovers_known_probabilities():
    x = normal(3000, 5)
    chances = (x @ normal(5, 3, seed=1) + 1).softmax(1)
    assert_close(fit("linear", "simplex", x, chances)(x).softmax(1), chances, atol=0.02, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_logistic_matches_scikit_learn(seed):
    hidden = normal(13_000, 20, seed=seed)
    y = (hidden @ normal(20, 5, seed=7) + 2 * normal(13_000, 5, seed=8)).argmax(1)
    x = hidden @ normal(20, 20, seed=9) + 10
    theirs = LogisticRegression(max_iter=3000).fit(x[:2400] - 10, y[:2400])
    ours = accuracy(fit("linear", "class", x[:3000], y[:3000]), x[3000:], y[3000:])
    assert ours >= theirs.score(x[3000:] - 10, y[3000:]) - 0.005


def test_a_signal_in_a_tiny_direction_is_found():
    x = normal(3000, 16)
    y = x[:, 0] > 0
    x = (x * torch.tensor([1e-3] + [1.0] * 15)) @ torch.linalg.qr(normal(16, 16, seed=1)).Q
    assert accuracy(fit("linear", "class", x, y), x[HELD], y[HELD]) > 0.98


@pytest.mark.parametrize("method", ["linear", "sparse", "mlp"])
def test_constant_features_give_the_prior(method, monkeypatch):
    monkeypatch.setattr(methods, "MLP_STEPS", 20)
    x, y = torch.full((3000, 3), 0.1), normal(3000, 1) + 2
    assert_close(fit(method, "real", x, y)(x[:1]).item(), 2.0, atol=0.1, rtol=0)
    assert fit(method, "class", x, y[:, 0] > 1)(x[:1]).argmax() == 1


@pytest.mark.parametrize("kind", ["real", "class"])
def test_sparse_finds_the_coordinates_and_skips_a_copy(kind):
    x = normal(3000, 30)
    x[:, 20] = x[:, 3]
    y = x[:, [3]] * 2 - x[:, [11]]
    readout = fit("sparse", kind, x, y if kind == "real" else y[:, 0] > 0, size=2)
    assert readout.weight.any(1).nonzero()[:, 0].tolist() in ([3, 11], [11, 20])


def test_only_nonlinear_probes_read_exclusive_or():
    x = normal(3000, 4) * 5 + 20
    y = (x[:, 0] > 20) ^ (x[:, 1] > 20)
    scores = [
        accuracy(fit(method, "class", x, y), x[HELD], y[HELD])
        for method in ("linear", "mlp", DecisionTreeClassifier())
    ]
    assert scores[0] < 0.65
    assert min(scores[1:]) > 0.95


@pytest.mark.parametrize("method", ["mlp", DecisionTreeRegressor()])
def test_nonlinear_probes_read_a_square_in_any_unit(method):
    x = normal(3000, 2)
    y = 1000 * x[:, :1].square()
    assert (fit(method, "real", x, y)(x[HELD]) - y[HELD]).square().mean() < 0.03 * y.var()


def test_a_sample_of_the_rows_meets_every_position():
    rows = torch.arange(32 * 500)
    column = rows[:, None].__getitem__
    some = Examples(column, column, rows).thinned(1000).rows
    assert len(some) == 1000
    assert (some.diff() > 0).all()
    assert (some % 32).bincount(minlength=32).min() > 15


@pytest.mark.parametrize("kind", ["real", "class"])
def test_streaming_from_disk_gives_the_same_fit(kind, monkeypatch):
    x = normal(3000, 8)
    y = x @ normal(8, 3, seed=1) + normal(3000, 3, seed=2)
    y = y if kind == "real" else y.argmax(1)
    expected = fit("linear", kind, x, y)(x)
    monkeypatch.setattr(examples, "CHUNK", 1000)
    monkeypatch.setattr(examples, "HELD", 5000)
    shelf = OnDisk(3000, 8, x.device)
    for piece in x.split(700):
        shelf.append(piece)
    assert shelf(torch.arange(0, 3000, 7)).equal(x[::7])
    found = fit("linear", kind, type("Rows", (), {"__getitem__": staticmethod(shelf)}), y)(x)
    if kind == "real":
        assert_close(found, expected)
    else:
        assert (found.softmax(1) - expected.softmax(1)).abs().mean() < 0.01


def test_an_mlp_that_gains_nothing_tries_the_next_rate(monkeypatch):
    monkeypatch.setattr(methods, "MLP_RATES", (1e4, 2e-2))
    monkeypatch.setattr(methods, "MLP_STEPS", 100)
    x = normal(3000, 2)
    y = x.prod(1) > 0
    assert accuracy(fit("mlp", "class", x, y), x, y) > 0.9
