"""Every learner gives on CUDA what it gives on the CPU."""

import pytest
import torch
from torch.testing import assert_close

from interp.learners import OLS, NGram
from tests.learners import conftest

learner, prompts = conftest.learner, conftest.prompts

DEVICE = "cuda"
POINTS = 27 if torch.cuda.is_available() else 6  # a simulation has no rounding of its own to test
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-7}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_learners_agree_with_the_cpu(learner, prompts, dtype):
    xs, ys = prompts(b=6, n=POINTS, dtype=dtype)
    for method, parts in [
        (learner, (xs, ys)),
        (learner, (xs, ys, xs.flip(0))),
        (learner.predict, (xs, ys, xs.flip(0))),
    ]:
        found, tolerance = method(*(part.to(DEVICE) for part in parts)), TOLERANCES[dtype]
        assert_close(found, method(*parts).to(DEVICE), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "distort",
    [
        lambda xs: xs[:, :5],
        lambda xs: xs[:, torch.arange(40) % 6],
        lambda xs: xs[..., torch.arange(8) % 5],
        lambda xs: xs * (torch.arange(8) % 2),
        lambda xs: xs * 0,
    ],
    ids=["underdetermined", "repeated points", "equal columns", "zero columns", "all zero"],
)
def test_rank_deficient_least_squares(prompts, distort, dtype):
    xs, ys = prompts(b=8, n=40, d=8, dtype=dtype)
    xs = distort(xs)
    ys = ys[:, : xs.shape[1]]
    exact = torch.linalg.pinv(xs.double(), rtol=1e-12) @ ys.double()[..., None]
    assert_close(OLS().weights(xs.to(DEVICE), ys.to(DEVICE)), exact[..., 0].to(DEVICE, dtype))
    assert_close(OLS()(xs.to(DEVICE), ys.to(DEVICE)), OLS()(xs, ys).to(DEVICE))


def test_ngram_agrees_with_the_cpu():
    inputs, targets = torch.randint(4, (2, 30, 12), generator=torch.Generator().manual_seed(0))
    parts = inputs, targets, inputs > 0
    on_cpu, on_gpu = NGram().fit(*parts, 4), NGram().fit(*(part.to(DEVICE) for part in parts), 4)
    for fitted in (on_cpu, on_gpu):
        assert_close(fitted(inputs.to(DEVICE)), on_cpu(inputs).to(DEVICE))
