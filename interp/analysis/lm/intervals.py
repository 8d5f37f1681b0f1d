"""95% intervals over two crossed samples: draws of demonstrations, and queries."""

import math

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from interp.core.stats import PROPORTION, UNBOUNDED, Support, ratio_interval

Interval = tuple[float, float, float]  # the estimate and its two ends


def crossed_interval(values: Float[Tensor, "draw query"], support: Support = UNBOUNDED) -> Interval:
    """The mean when every draw of demonstrations meets every query. NaNs are left out.

    The margins over queries and over draws, if there are several, add as squares.
    """
    totals, counts = values.nansum(0), (~values.isnan()).sum(0)
    mean, low, high = ratio_interval(totals, counts, support=support).tolist()
    draw_totals, draw_counts = values.nansum(1), (~values.isnan()).sum(1)
    if draw_counts.count_nonzero() > 1:
        bounds = Support(support.lower, support.upper)  # the queries already allow for outliers
        _, draw_low, draw_high = ratio_interval(draw_totals, draw_counts, support=bounds).tolist()
        low = mean - math.hypot(mean - low, mean - draw_low)
        high = mean + math.hypot(high - mean, draw_high - mean)
    return mean, max(low, min(support.lower, mean)), min(high, max(support.upper, mean))


def share_interval(hits: Shaped[Tensor, "*draw query"]) -> Interval:
    """`crossed_interval` for a proportion.

    >>> [round(end, 2) for end in share_interval(torch.ones(10))]
    [1.0, 0.69, 1.0]
    """
    return crossed_interval(torch.atleast_2d(hits).double(), PROPORTION)


def answered(values: Float[Tensor, "draw query"]) -> int:
    """The number of queries that have a value."""
    return int((~values.isnan()).any(0).sum())
