"""Newton's iteration for the inverse of XᵀX, as in Fu et al. (2024)."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.limits import require_count
from interp.core.words import counted
from interp.learners.base import LinearLearner
from interp.learners.spectral import spectral_path
from interp.learners.tensors import (
    MANY_PREFIXES,
    Inputs,
    Labels,
    WeightPath,
    at_least_single,
    double,
    in_chunks,
    in_prefix_blocks,
    prefix_mask,
    prefix_moments,
)

# Each step doubles the rounding error, so each precision lasts for only so many.
SINGLE_STEPS = 8
DOUBLE_STEPS = 26
# Up to here, products with vectors cost less than one product of matrices per step.
POLYNOMIAL_STEPS = 14


@dataclass(frozen=True)
class Newton(LinearLearner):
    """Iterative Newton. Maps [b, n, d], [b, n] to [b, n].

    With S = XᵀX: M starts at αS, each step sets M ← 2M − MSM, and w = MXᵀy. Here α = 1/‖S‖_F²,
    which is at most 1/λmax², so the iteration always converges to least squares.

    >>> Newton(steps=1).weights(torch.eye(2)[None], torch.ones(1, 2))
    tensor([[0.7500, 0.7500]])
    """

    steps: int

    def __post_init__(self) -> None:
        require_count("steps", self.steps, least=0)

    @property
    def name(self) -> str:
        return f"Newton ({counted(self.steps, 'step')})"

    def _fit(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        if self.steps > DOUBLE_STEPS:
            return spectral_path(xs, ys, first, self._gain)
        _, n, d = xs.shape
        long = n - first >= MANY_PREFIXES and n > 8 * d  # the polynomial's cost grows as n²
        if self.steps <= POLYNOMIAL_STEPS and not long:
            terms = _chebyshev_terms(self.steps, 1e-12 if xs.dtype == torch.float64 else 1e-7)
            widen = at_least_single if self.steps <= SINGLE_STEPS else double
            return in_prefix_blocks(partial(_by_polynomial, terms), widen(xs), widen(ys), first)
        cost = (n - first + 1) * d * max(n, d)
        return in_chunks(partial(self._by_squaring, first=first), xs, ys, cost=cost)

    def _gain(self, values: Float[Tensor, "batch rank"]) -> Float[Tensor, "batch rank"]:
        """The closed form: along eigenvalue λ, a share (1 − αλ²)^(2^steps) remains unfitted."""
        shares = (values / values[:, :1]) ** 4
        shares = shares / shares.sum(1, keepdim=True)
        return -torch.expm1(2.0 ** min(self.steps, 1000) * torch.log1p(-shares)) / values

    def _by_squaring(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        """A step squares E = I − MS and adds Ew to w, which is one product instead of two."""
        second, cross = prefix_moments(double(xs), double(ys), first)
        second, cross = second.flatten(0, 1), cross.flatten(0, 1)[:, None]
        norm = torch.linalg.matrix_norm(second, keepdim=True)
        norm = norm.where(norm > 0, 1)
        second, cross = second / norm, cross / norm
        weights = cross @ second
        error = torch.eye(xs.shape[2]).to(second) - second @ second
        for step in range(self.steps):
            error = error @ error if step else error
            weights = weights + weights @ error
        return weights.view(len(xs), -1, xs.shape[2])


@cache
def _chebyshev_terms(steps: int, tolerance: float) -> tuple[float, ...]:
    """The Chebyshev series on [0, 1] of (1 − (1 − s²)^(2^steps)) / s, without its negligible tail.

    The polynomial has degree 2^(steps + 1) − 1, but only about 12·2^(steps / 4) terms matter.
    """
    angles = (np.arange(512) + 0.5) * np.pi / 512
    s = np.cos(angles / 2) ** 2
    gains = -np.expm1(2**steps * np.log1p(-s * s)) / s
    terms = np.cos(np.outer(np.arange(512), angles)) @ gains / 256
    terms[0] /= 2
    return tuple(terms[: np.flatnonzero(abs(terms) > tolerance)[-1] + 1].tolist())


def _by_polynomial(terms: tuple[float, ...], xs: Inputs, ys: Labels, first: int) -> WeightPath:
    """Apply the series at S/‖S‖_F to Xᵀy/‖S‖_F, by the three-term recurrence."""
    # A power of two brings the inputs near 1 without rounding them.
    unit = 2 ** xs.detach().abs().amax((1, 2), keepdim=True).frexp().exponent.to(xs)
    xs = xs / unit
    mask = prefix_mask(xs, first).T.to(xs).contiguous()
    squares = ((xs @ xs.mT).square() @ mask * mask).sum(1, keepdim=True)
    shares = mask * squares.where(squares > 0, 1).rsqrt()
    previous = xs.mT @ (shares * ys[..., None])
    current = previous.baddbmm(xs.mT, torch.bmm(xs, previous) * shares, beta=-1, alpha=2)
    weights = terms[0] * previous + terms[1] * current
    for term in terms[2:]:
        fitted = torch.bmm(xs, current).mul_(shares)
        following = previous.add(current, alpha=2).baddbmm_(xs.mT, fitted, beta=-1, alpha=4)
        previous, current = current, following
        weights.add_(current, alpha=term)
    return (weights / unit).mT
