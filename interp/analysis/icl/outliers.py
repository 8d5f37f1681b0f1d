"""Means of squared distances that rare divergent prompts cannot dominate.

A sample cannot bound an ordinary mean if one prompt in hundreds has a huge value. The statistic
here is the mean after capping each value at `CAP_RATIO` times the `CAP_QUANTILE` quantile.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.stats import ratio_interval

CAP_QUANTILE = 0.99  # the default 512 prompts include a larger value with probability 99.4%
CAP_RATIO = 4  # leaves the tail of a learner that does not diverge almost unchanged


def cap_outliers(
    values: Float[Tensor, "prompt *rest"], level: float = 0.95
) -> Float[Tensor, "prompt 3 *rest"]:
    """`values` under three caps: the estimated one, and the ends of its interval at `level`.

    The ends are order statistics. The upper one is the maximum, and so caps nothing, unless the
    sample is large enough to show that the largest values are rarer than 1 - `CAP_QUANTILE`.
    """
    from scipy.special import bdtr  # deferred, since the import is slow

    count, tail_probability = len(values), 1 - CAP_QUANTILE
    binomial_cdf = bdtr(np.arange(count + 1), count, tail_probability)
    min_count, max_count = binomial_cdf.searchsorted([(1 - level) / 2, (1 + level) / 2])
    ranks = [int(count * tail_probability), int(max_count), max(int(min_count) - 1, 0)]
    quantiles = values.sort(0, descending=True).values[ranks]
    return values[:, None].minimum(CAP_RATIO * quantiles.clamp(min=0))


def estimate_capped_mean(
    capped: Float[Tensor, "prompt 3 *rest"], level: float = 0.95
) -> Float[Tensor, "3 *rest"]:
    """The mean and the ends of its interval, each under its own cap from `cap_outliers`.

    Noise cancellation can give negative squared distances, so the results are clamped to zero.
    """
    indices = torch.arange(3)
    return ratio_interval(capped, level=level)[indices, indices].clamp(min=0)
