"""Confidence intervals. The sampling unit is always a whole sequence, prompt, pair or chain.

A small sample usually lacks the rare units that dominate a skewed mean, so a bootstrap's interval
is too narrow. `ratio_interval` adds one pseudo-unit beyond the observed range, and takes a quantile
of the mean under uniform Dirichlet weights. On binary units this is the Clopper-Pearson interval.
docs/intervals.md has the measured coverage.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

CHUNK_ELEMENTS = 2**16  # units times columns in each temporary array
MIN_UNITS_FOR_SIGN = 6  # the smallest sample in which equal signs are significant at 95%

# The pseudo-unit's distance has two terms: a multiple of the standard deviation for normal units,
# and of the largest residual for heavy tails. They were tuned on models that the published coverage
# table does not use.
NORMAL_TAIL_FACTOR, NORMAL_TAIL_EXPONENT = 1.8, 1.25
HEAVY_TAIL_FACTOR, HEAVY_TAIL_EXPONENT = 900.0, 3
SATURATION_EXPONENT = 4

Units = Float[np.ndarray, "column unit"]
Columns = Float[np.ndarray, " column"]


class Support(NamedTuple):
    """What is known about a statistic before sampling.

    `outlier` is the least change that one rare position can make to a unit's total. `discrete`
    totals count successes, so units that are all right do not exclude a unit that is all wrong.
    """

    lower: float = -math.inf
    upper: float = math.inf
    outlier: float = 0.0
    discrete: bool = False

    @property
    def difference(self) -> "Support":
        """The support of a paired difference between two such statistics."""
        return self._replace(lower=self.lower - self.upper, upper=self.upper - self.lower)


UNBOUNDED = Support()
NONNEGATIVE = Support(0.0)
AT_MOST_ONE = Support(upper=1.0)  # R² and other explained fractions
CORRELATION = Support(-1.0, 1.0)
PROBABILITY = Support(0.0, 1.0, outlier=1.0)
PROPORTION = Support(0.0, 1.0, outlier=1.0, discrete=True)
LOG_LOSS = Support(0.0, outlier=3.0)  # in nats: one position with 5% on the right answer
DIVERGENCE = Support(0.0, outlier=0.5)  # in nats, from an oracle that is itself uncertain


def ratio_interval(
    totals: Shaped[Tensor, "unit *rest"],
    counts: Shaped[Tensor, "unit *rest"] | None = None,
    level: float = 0.95,
    *,
    support: Support | None = None,
) -> Float[Tensor, "3 *rest"]:
    """Σ totals / Σ counts and the two ends of its interval, in float64 on the CPU.

    Without `counts`, the mean. A unit whose total and count are both zero is left out. Without
    `support`, binary `totals` are a `PROPORTION`, and a column whose units all have one sign keeps
    that sign. Units with identical ratios give zero width unless `support` allows an outlier.

    >>> ratio_interval(torch.ones(10, dtype=torch.bool)).round(decimals=2).tolist()
    [1.0, 0.69, 1.0]
    >>> ratio_interval(torch.tensor([2.0, 4.0]), torch.tensor([1.0, 2.0])).tolist()
    [2.0, 2.0, 2.0]
    """
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level}.")
    totals = totals.detach().cpu()
    if support is None and counts is None and _is_binary(totals):
        support = PROPORTION
    is_quotient = counts is not None and counts.is_floating_point()
    counts = torch.ones(()) if counts is None else counts.detach().cpu()
    shape = (len(totals), math.prod(totals.shape[1:]))
    chunk_size = max(1, CHUNK_ELEMENTS // max(1, len(totals)))
    chunks = (
        tensor.reshape(shape).T.split(chunk_size) for tensor in (totals, counts.expand_as(totals))
    )
    with np.errstate(all="ignore"):  # empty and non-finite columns give NaN
        intervals = [
            _compute_intervals(_to_array(total), _to_array(count), level, support, is_quotient)
            for total, count in zip(*chunks, strict=True)
        ]
    return torch.from_numpy(np.concatenate(intervals, 1)).reshape(3, *totals.shape[1:])


def mean_interval(values: Float[Tensor, "unit *rest"]) -> Float[Tensor, "3 *rest"]:
    """The mean and Student's 95% interval, for nearly normal units such as the means of chains.

    NaNs are left out, and one unit gives infinite ends. The result is float64, on the CPU.

    >>> mean_interval(torch.tensor([1.0, 3.0, torch.nan])).round(decimals=1).tolist()
    [2.0, -10.7, 14.7]
    """
    values = values.detach().cpu().double()
    count, mean = (~values.isnan()).sum(0), values.nanmean(0)
    standard_error = ((values - mean).square().nansum(0) / (count * (count - 1))).sqrt()
    margin = torch.as_tensor(_get_student_quantile(count.numpy(), 0.95)) * standard_error
    margin = margin.where(count > 1, math.inf)
    return torch.stack([mean, mean - margin, mean + margin])


def _is_binary(values: Tensor) -> bool:
    """Whether `values` are 0 or 1. Floats that are all 0 are an exact zero instead."""
    if values.dtype == torch.bool:
        return True
    is_one = values == 1
    return bool(is_one.any() and (is_one | (values == 0)).all())


def _to_array(chunk: Tensor) -> Units:
    return chunk.double().contiguous().numpy()


def _get_student_quantile(unit_count: np.ndarray, level: float) -> np.ndarray:
    from scipy.special import stdtrit  # deferred, since the import is slow

    return stdtrit(unit_count - 1, (1 + level) / 2)


def _compute_intervals(
    totals: Units, counts: Units, level: float, support: Support | None, is_quotient: bool
) -> Float[np.ndarray, "3 column"]:
    """`ratio_interval` for some columns. `is_quotient` says that `counts` are measurements too."""
    lower, upper, outlier, discrete = support or UNBOUNDED
    present = (totals != 0) | (counts != 0)
    unit_count = present.sum(1)
    estimate, mean_count = totals.sum(1) / counts.sum(1), counts.sum(1) / unit_count
    residuals = _compute_residuals(totals, counts, present, estimate)
    variance = np.square(residuals).sum(1) / unit_count
    extremes = {-1: -residuals.min(1, initial=0), 1: residuals.max(1, initial=0)}
    origins = {0.0, *filter(math.isfinite, (lower, upper))}
    tail_weights = np.max(
        [
            _compute_tail_weights((residuals + (estimate - origin)[:, None]) * present, unit_count)
            for origin in origins
        ],
        axis=0,
    )
    # Unequal counts cost degrees of freedom: go halfway to Kish's effective sample size.
    effective_count = np.abs(counts).sum(1) ** 2 / np.square(counts).sum(1)
    student_count = np.maximum((unit_count + effective_count) / 2, 2)
    student_ratio = _get_student_quantile(student_count, 0.95) / 1.96
    deviation = np.sqrt(variance)
    normal_distance = NORMAL_TAIL_FACTOR * student_ratio**NORMAL_TAIL_EXPONENT * deviation
    heavy_factors = HEAVY_TAIL_FACTOR * tail_weights**HEAVY_TAIL_EXPONENT / unit_count
    min_distance = outlier / np.abs(mean_count)
    if discrete:
        saturated = present & ((totals == 0) | (np.abs(totals) == counts))
        saturation = (saturated.sum(1) / unit_count) ** SATURATION_EXPONENT
        min_distance = np.maximum(min_distance, saturation)
    # One unit says nothing about the spread, unless a quotient of measurements is exactly 0 or 1.
    is_exact = is_quotient & (outlier == 0) & ((estimate == 0) | (estimate == 1))
    single_distance = np.where(is_exact, 0, np.inf)
    inflation = _compute_fieller_inflation(counts, present, level)

    ends = []
    for sign, bound, heavy_factor in zip((-1, 1), (lower, upper), heavy_factors, strict=True):
        max_margin = np.maximum(sign * (bound - estimate), 0)
        distance = normal_distance + heavy_factor * np.maximum(extremes[sign], deviation)
        if sign > 0 or math.isfinite(upper):  # a loss has outliers above only
            distance = np.maximum(distance, min_distance)
        distance = np.where(unit_count > 1, distance, single_distance)
        distance = np.maximum(np.minimum(distance, max_margin), extremes[sign])
        margin = _compute_margin(unit_count, variance, distance, extremes[-sign], level)
        margin = np.where(variance > 0, margin * inflation, margin)
        end = estimate + sign * margin
        end = np.where(margin < max_margin, end, np.where(max_margin > 0, bound, estimate))
        if support is None:
            has_one_sign = ((sign * totals <= 0) & (counts >= 0)).all(1)
            end = np.where(
                has_one_sign & (unit_count >= MIN_UNITS_FOR_SIGN) & (sign * end > 0), 0, end
            )
        ends.append(np.where(np.isfinite(estimate), end, np.nan))
    return np.stack([estimate, *ends])


def _compute_residuals(
    totals: Units, counts: Units, present: np.ndarray, estimate: Columns
) -> Units:
    """Each unit's influence on the ratio, centred; zero for a unit that is not `present`.

    Dividing by 1 - leverage, as a jackknife does, corrects for units that dominate `counts`.
    """
    unit_count, magnitudes = present.sum(1, keepdims=True), np.abs(counts)
    leverage = magnitudes / magnitudes.sum(1, keepdims=True)
    residuals = (totals - estimate[:, None] * counts) / np.maximum(1 - leverage, 1e-3)
    residuals *= (unit_count - 1) / counts.sum(1, keepdims=True)
    return (residuals - residuals.sum(1, keepdims=True) / unit_count) * present


def _compute_tail_weights(values: Units, unit_count: np.ndarray) -> Float[np.ndarray, "2 column"]:
    """How heavy the tails below and above zero are, from 0 to 1.

    The weight is 1 - (mean |x|)² / mean x², divided between the signs as x² is: 0.18 each for a
    centred normal, 0.5 above for an exponential, and 0.67 above for a squared normal.
    """
    squares = np.square(values).sum(1)
    dispersion = 1 - np.abs(values).sum(1) ** 2 / (unit_count * squares)
    upper_fraction = np.square(np.maximum(values, 0)).sum(1) / squares
    return np.nan_to_num(dispersion * np.stack([1 - upper_fraction, upper_fraction])).clip(0)


def _compute_fieller_inflation(counts: Units, present: np.ndarray, level: float) -> Columns:
    """The factor on the margin for `counts` of mixed sign: infinite if their mean may be zero."""
    has_mixed_signs = (counts.min(1, initial=0) < 0) & (counts.max(1, initial=0) > 0)
    if not has_mixed_signs.any():
        return np.ones(len(counts))
    unit_count = present.sum(1)
    relative_variance = np.square(counts).sum(1) * unit_count / counts.sum(1) ** 2 - 1
    ratio = _get_student_quantile(unit_count, level) ** 2 * relative_variance / (unit_count - 1)
    return np.where(has_mixed_signs, 1 / np.sqrt(np.maximum(1 - ratio, 0)), 1)


def _compute_margin(
    unit_count: np.ndarray, variance: Columns, distance: Columns, opposite: Columns, level: float
) -> Columns:
    """The upper quantile of the Dirichlet-weighted mean of the residuals and one pseudo-unit.

    That mean lies in [-opposite, distance]. It is approximated by the beta distribution on this
    range that has its first two moments, which is exact when the residuals take two values.
    """
    from scipy.special import betaincinv

    width = distance + opposite
    shift = distance / (unit_count + 1)
    pooled_variance = (unit_count * variance + distance**2) / (unit_count + 1) - shift**2
    mean = (shift + opposite) / width
    concentration = mean * (1 - mean) * width**2 * (unit_count + 2) / pooled_variance - 1
    quantile = betaincinv(mean * concentration, (1 - mean) * concentration, (1 + level) / 2)
    margin = np.maximum(quantile * width - opposite, 0)
    return np.where(np.isfinite(margin), margin, distance)
