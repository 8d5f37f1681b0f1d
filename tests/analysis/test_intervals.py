"""Confidence intervals: known answers, coverage, bounds and exact effects."""

import math

import pytest
import torch
from scipy.stats import binomtest

import interp as ip
from interp.core import stats
from interp.core.stats import mean_interval, ratio_interval
from interp.training.evaluation import Evaluation

SAMPLE_COUNT = 500


def sample_normal(shape):
    return torch.randn(shape) + 0.3, None, None, 0.3


def sample_squared_error(shape):
    """A squared normal whose variance is log-normal, like the error of in-context regression."""
    return torch.randn(shape).square() * torch.randn(shape).exp(), None, None, math.exp(0.5)


def sample_rare_errors(shape):
    return torch.rand(shape) < 0.98, None, None, 0.98


def sample_clustered_accuracy(shape):
    """One sequence in 20 is at chance, and the others are perfect. Lengths differ."""
    counts = torch.randint(20, 60, shape)
    accuracy = torch.where(torch.rand(shape) < 0.05, 0.5, 1.0)
    return torch.binomial(counts.float(), accuracy), counts, stats.PROPORTION, 0.975


def sample_confident_loss(shape):
    """One position in 2,000 is a confident error, and dominates the mean."""
    errors = torch.binomial(torch.full(shape, 50.0), torch.tensor(5e-4))
    return 4 * errors + 1e-3 * torch.rand(shape), torch.tensor(50), stats.LOG_LOSS, 2.01e-3


def sample_recovery(shape):
    gaps = torch.randn(shape).square()
    return gaps * (0.7 + 0.3 * torch.randn(shape)), gaps, None, 0.7


@pytest.mark.parametrize(("unit_count", "max_width"), [(8, math.inf), (32, 25), (256, 5)])
@pytest.mark.parametrize(
    "sample",
    [
        sample_normal,
        sample_squared_error,
        sample_rare_errors,
        sample_clustered_accuracy,
        sample_confident_loss,
        sample_recovery,
    ],
)
def test_coverage_and_width(sample, unit_count, max_width):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        totals, counts, support, expected = sample((unit_count, SAMPLE_COUNT))
    estimate, low, high = ratio_interval(totals, counts, support=support)
    assert ((low <= estimate) & (estimate <= high)).all()
    assert ((low <= expected) & (expected <= high)).double().mean() >= 0.92
    oracle_width = estimate.quantile(0.975) - estimate.quantile(0.025)
    assert (high - low).median() < max_width * oracle_width


def test_regression_error_is_covered():
    run = ip.load("regression-pool-64")
    totals, counts = run.evaluate(run.task.sample(1024)).scores["error"].per_sequence()
    indices = torch.randint(1024, (8, SAMPLE_COUNT), generator=torch.Generator().manual_seed(0))
    _, low, high = ratio_interval(totals[indices], counts[indices], support=stats.NONNEGATIVE)
    assert ((low <= totals.mean()) & (totals.mean() <= high)).double().mean() >= 0.92
    assert (low > 0).all()  # so a logarithmic axis can show it


@pytest.mark.parametrize("level", [0.9, 0.95, 0.99])
@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (3, 3), (0, 8), (5, 8), (250, 256)])
def test_binary_units_give_clopper_pearson(successes, trials, level):
    expected = binomtest(successes, trials).proportion_ci(level)
    interval = ratio_interval(torch.arange(trials) < successes, level=level)
    assert interval[1:].tolist() == pytest.approx(list(expected))


def test_many_normal_units_give_nearly_students_interval():
    values = torch.randn(4096, 3, generator=torch.Generator().manual_seed(0))
    margins, expected = (
        interval[1:] - interval[0] for interval in (ratio_interval(values), mean_interval(values))
    )
    torch.testing.assert_close(margins, expected, rtol=0.05, atol=0)


def test_one_unit_gives_the_whole_support():
    value = torch.tensor([0.5])
    assert ratio_interval(value).tolist() == [0.5, -math.inf, math.inf]
    assert mean_interval(value).tolist() == [0.5, -math.inf, math.inf]
    assert ratio_interval(value, support=stats.NONNEGATIVE)[1:].tolist() == pytest.approx(
        [0.0125, math.inf]
    )


@pytest.mark.parametrize("gaps", [[2.0], [1.0, 1.0, 1.0], [3.0, -1.0, 0.5]])
def test_exact_recoveries_have_no_width(gaps):
    gaps = torch.tensor(gaps)
    assert ratio_interval(0 * gaps, gaps).tolist() == [0, 0, 0]
    assert ratio_interval(gaps, gaps).tolist() == [1, 1, 1]


def test_a_denominator_that_may_be_zero_gives_infinite_ends():
    interval = ratio_interval(torch.ones(8), torch.tensor([1.0, -0.9]).repeat(4))
    assert interval[1:].tolist() == [-math.inf, math.inf]


def test_columns_are_independent_and_ignore_empty_units(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    counts = torch.randint(3, (20, 2, 5), generator=generator)
    totals = counts * torch.randn(20, 2, 5, generator=generator)
    monkeypatch.setattr(stats, "CHUNK_ELEMENTS", 60)
    present = counts[:, 1, 3] > 0
    expected = ratio_interval(totals[present, 1, 3], counts[present, 1, 3])
    torch.testing.assert_close(ratio_interval(totals, counts)[:, 1, 3], expected)


def test_an_undefined_mean_has_no_interval():
    for values in ([], [1.0, math.nan], [1.0, math.inf]):
        assert ratio_interval(torch.tensor(values))[1:].isnan().all()
    with pytest.raises(ValueError, match="level must be between 0 and 1, not 95"):
        ratio_interval(torch.ones(3), level=95)


def test_perfect_scores_leave_room_for_errors():
    run = ip.load("gridworld")
    evaluation = run.evaluate(run.task.replace(length=8).sample(4))
    expected = [1, 0.025 ** (1 / 4), 1]
    assert evaluation.table.loc["accuracy"].iloc[:3].tolist() == pytest.approx(expected)
    assert evaluation.by("position").table.iloc[0, :3].tolist() == pytest.approx(expected)
    assert evaluation.table.loc["loss", "high"] > 0.1 > 1e-3 > evaluation.metrics["loss"]


def test_a_divergence_from_an_uncertain_oracle_has_smaller_outliers():
    for model, expected in [("dyck", stats.DIVERGENCE), ("gridworld", stats.LOG_LOSS)]:
        run = ip.load(model)
        evaluation = Evaluation.of(run.task, run.outputs, run.task.sample(2), kl=True)
        assert evaluation.infer_support("kl") == expected


def test_only_an_intervention_without_any_effect_is_exact():
    run = ip.load("dyck")
    run.model.blocks[1].attn.W_O.data[0] = 0
    sites = [ip.Site("blocks.1.attn.hook_z", head=head) for head in (0, 1)]
    table = ip.ablate(run, sites, "zero", run.task.replace(length=8).sample(8)).table
    assert table.iloc[0][["low", "high", "loss_low", "loss_high"]].abs().max() < 1e-6
    assert table["low"].iloc[1] < table["change"].iloc[1] < table["high"].iloc[1]
