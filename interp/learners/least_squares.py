"""Least squares and ridge, with one factorisation serving every prefix.

Both work in float64. A prompt too ill-conditioned for the shared factorisation is solved prefix
by prefix with a singular value decomposition.
"""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool
from torch import Tensor

from interp.learners.base import LinearLearner
from interp.learners.checks import check_number
from interp.learners.spectral import rounding_level, spectral_path
from interp.learners.tensors import Inputs, Labels, WeightPath, double, in_chunks

BLOCK = 64


@dataclass(frozen=True)
class OLS(LinearLearner):
    """Minimum-norm least squares, w = X⁺y. Maps [b, n, d], [b, n] to [b, n].

    A direction counts as absent when rounding to the dtype of `xs` could have produced it.

    >>> OLS()(torch.tensor([[[1.0], [2.0], [3.0]]]), torch.tensor([[2.0, 4.0, 6.0]]))
    tensor([[0., 4., 6.]])
    """

    @property
    def name(self) -> str:
        return "least squares"

    def _fit(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        return in_chunks(partial(_least_squares, first=first), xs, ys, cost=xs[0].numel())


@dataclass(frozen=True)
class Ridge(LinearLearner):
    """w = (XᵀX + penalty·I)⁻¹Xᵀy. Maps [b, n, d], [b, n] to [b, n]. Penalty 0 is `OLS`.

    >>> Ridge(1.0)(torch.ones(1, 2, 1), torch.tensor([[3.0, 3.0]]))
    tensor([[0.0000, 1.5000]])
    """

    penalty: float

    def __post_init__(self) -> None:
        check_number("penalty", self.penalty, zero=True)

    @property
    def name(self) -> str:
        return f"ridge ({self.penalty:.3g})"

    def _fit(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        if self.penalty == 0:
            return OLS()._fit(xs, ys, first)

        def solve(xs: Inputs, ys: Labels) -> WeightPath:
            path, sound = _ridge_path(double(xs), double(ys), self.penalty, xs.dtype)
            path = path[:, first - 1 :]
            if not sound.all():
                path[~sound] = spectral_path(
                    xs[~sound], ys[~sound], first, lambda s: s / (s * s + self.penalty)
                )
            return path

        return in_chunks(solve, xs, ys, cost=xs[0].numel())

    def _prefixes(self, xs: Inputs, ys: Labels, queries: Inputs) -> Labels:
        if queries is not xs or self.penalty == 0 or xs.shape[1] > BLOCK:
            return super()._prefixes(xs, ys, queries)
        return in_chunks(self._from_innovations, xs, ys, cost=xs.shape[1] * max(xs.shape[1:]))

    def _from_innovations(self, xs: Inputs, ys: Labels) -> Labels:
        """With LLᵀ = XXᵀ + penalty·I, the predictions are L⁻¹y times L without its diagonal."""
        x = double(xs)
        kernel = x @ x.mT
        diagonal = kernel.diagonal(dim1=1, dim2=2)
        sound = _well_conditioned(diagonal.sum(1) / self.penalty, xs.dtype)
        diagonal.add_(self.penalty)
        factor = torch.linalg.cholesky_ex(kernel.mT).L
        innovations = torch.linalg.solve_triangular(factor, double(ys)[..., None], upper=False)
        earlier = torch.ones_like(kernel[0]).triu(1)
        result = (innovations.mT @ (factor.mT * earlier))[:, 0].to(xs)
        if not sound.all():
            rest = xs[~sound]
            result[~sound] = super()._prefixes(rest, ys[~sound], rest).to(xs)
        return result


def _well_conditioned(condition: Tensor, dtype: torch.dtype) -> Bool[Tensor, " batch"]:
    """Whether a float64 Cholesky factor at this condition number is accurate enough for `dtype`."""
    return condition < (1e7 if dtype == torch.float64 else 1e9)


def _ridge_path(
    xs: Inputs, ys: Labels, penalty: float, dtype: torch.dtype
) -> tuple[WeightPath, Bool[Tensor, " batch"]]:
    """Ridge weights after 1, ..., n pairs, and which prompts are accurate enough for `dtype`.

    With LLᵀ = XXᵀ + penalty·I, the factor of a prefix is a corner of L, so pair i adds
    (L⁻¹y)ᵢ (L⁻¹X)ᵢ to the weights. Long prompts go block by block, each starting from the
    posterior that the last one left, which keeps the cost linear in n.
    """
    sound = _well_conditioned(xs.square().sum((1, 2)) / penalty, dtype)
    covariance = torch.eye(xs.shape[2]).to(xs)
    paths: list[Tensor] = []
    for x, y in zip(xs.split(BLOCK, 1), ys[..., None].split(BLOCK, 1), strict=True):
        spread = x @ covariance if paths else x
        residual = y - x @ paths[-1][:, -1:].mT if paths else y
        kernel = spread @ x.mT
        kernel.diagonal(dim1=1, dim2=2).add_(penalty)
        factor = torch.linalg.cholesky_ex(kernel).L
        solved = torch.linalg.solve_triangular(
            factor, torch.cat([spread, residual], 2), upper=False
        )
        gains = solved[..., :-1]
        path = (gains * solved[..., -1:]).cumsum(1)
        paths.append(path + paths[-1][:, -1:] if paths else path)
        if len(paths) * BLOCK < xs.shape[1]:
            covariance = covariance - gains.mT @ gains
    return torch.cat(paths, 1), sound


def _independent_path(
    xs: Inputs, ys: Labels, dtype: torch.dtype
) -> tuple[WeightPath, Bool[Tensor, " batch"]]:
    """Least-squares weights after 1, ..., n pairs, sound if the first d inputs are independent.

    Up to d pairs, each adds a component along its Gram-Schmidt direction. In the coordinates
    u = X[:d]w those pairs then act as a unit ridge penalty centred on y[:d].
    """
    d = xs.shape[2]
    basis, triangle = torch.linalg.qr(xs[:, :d].mT)
    inverse = torch.linalg.solve_triangular(triangle, basis.mT, upper=True)
    steps = torch.linalg.solve_triangular(triangle.mT, ys[:, :d, None], upper=False)
    path = (basis.mT * steps).cumsum(1)
    condition = torch.linalg.matrix_norm(inverse) * torch.linalg.matrix_norm(xs)
    sound = condition * rounding_level(dtype, xs) < 1
    if xs.shape[1] > d:
        start = path[:, -1:]
        residuals = ys[:, d:] - torch.linalg.vecdot(xs[:, d:], start)
        shifts, accurate = _ridge_path(xs[:, d:] @ inverse.mT, residuals, 1.0, dtype)
        path, sound = torch.cat([path, start + shifts @ inverse], 1), sound & accurate
    return path, sound


def _least_squares(xs: Inputs, ys: Labels, first: int) -> WeightPath:
    path, sound = _independent_path(double(xs), double(ys), xs.dtype)
    path = path[:, first - 1 :]
    if not sound.all():
        path[~sound] = _from_later(xs[~sound], ys[~sound], first)
    return path


def _from_later(xs: Inputs, ys: Labels, first: int) -> WeightPath:
    """The path for a prompt whose first d inputs are nearly dependent, as twice as many seldom are.

    A QR decomposition turns those 2d pairs into d with the same effect on every longer prefix.
    """
    each_prefix = partial(spectral_path, gain=torch.reciprocal, denoise=True)
    d, start = xs.shape[2], 2 * xs.shape[2]
    if xs.shape[1] <= max(start, first):
        return each_prefix(xs, ys, first)
    x, y = double(xs), double(ys)
    basis, triangle = torch.linalg.qr(x[:, :start])
    labels = torch.cat([(y[:, None, :start] @ basis)[:, 0], y[:, start:]], 1)
    path, sound = _independent_path(torch.cat([triangle, x[:, start:]], 1), labels, xs.dtype)
    path, known = path[:, max(first, start) - d - 1 :], max(first, start)
    if not sound.all():
        path[~sound] = each_prefix(xs[~sound], ys[~sound], known)
    if first == known:
        return path
    return torch.cat([each_prefix(xs[:, : known - 1], ys[:, : known - 1], first), path], 1)
