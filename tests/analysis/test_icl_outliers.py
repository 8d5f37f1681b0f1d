import pytest
import torch

import interp as ip
from interp.analysis.icl.outliers import cap_outliers, estimate_capped_mean
from scripts.check_intervals import Capped, measure_population

TASK = ip.tasks.LinearRegression(d=4, points=9)


def sample_squared_gaps(count):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, 4, generator=generator).square().mean(1).double()


def make_divergent_descent(period):
    """One step of GD, with predictions times 1,000 on about one prompt in `period`."""

    def predict(xs, ys):
        diverges = (xs[:, :1, 0].abs() * 1e4).long() % period == 0
        return ip.learners.GD(1, 0.5)(xs, ys) * torch.where(diverges, 1000.0, 1.0)

    return predict


def test_values_without_outliers_keep_their_mean():
    values = sample_squared_gaps(512)
    assert estimate_capped_mean(cap_outliers(values))[0] == pytest.approx(values.mean())


@pytest.mark.parametrize("size", [8, 32, 256])
@pytest.mark.parametrize("period", [500, 2000])
def test_intervals_cover_the_capped_mean_despite_rare_outliers(size, period):
    values = sample_squared_gaps(4000)
    values[::period] = 1e6
    assert measure_population(Capped.from_values(values), size, seed=0)["coverage"] >= 0.92


def test_rare_divergence_dominates_only_the_upper_end():
    stable, divergent = (
        ip.icl.compare(subject, TASK, max_steps=1).table.loc["nearest neighbours (3)"]
        for subject in (ip.learners.GD(1, 0.5), make_divergent_descent(200))
    )
    for column in ("prediction_distance", "weight_distance"):
        assert stable[column] < divergent[column] < 1.5 * stable[column]
        assert divergent[f"{column}_high"] > 100 * stable[f"{column}_high"]


@pytest.mark.parametrize(("period", "verdict"), [(200, "undecided"), (10, "not gradient descent")])
def test_capping_does_not_turn_divergence_into_a_match(period, verdict):
    assert ip.icl.compare(make_divergent_descent(period), TASK, max_steps=1).verdict == verdict
