"""Fitting learning-rate schedules through the polynomial that they define.

The gain of k steps of GD is a polynomial p of degree k − 1, and the learning rates are the
reciprocals of the roots of 1 − λp(λ). Linear least squares gives the best p. Its cost is a lower
bound for every schedule, and its roots are the best schedule if they are real.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from einops import rearrange
from jaxtyping import Float
from scipy.optimize import leastsq

from interp.analysis.icl.spectrum import (
    PerAxis,
    PerPrompt,
    Schedule,
    SpectralObjective,
    differentiate_descent_gains,
)

MAX_FREE_STEPS = 64  # longer schedules are fitted with one learning rate
MAX_EVALUATIONS = 400  # of the residuals, for each initial schedule
AGREEMENT = 0.1  # the relative difference in cost below which two solutions count as one optimum


@dataclass(frozen=True)
class ScheduleFit:
    """`converged` is true if two initial schedules reached this cost within the tolerance."""

    lr: Schedule
    cost: float
    converged: bool


class PolynomialProblem:
    """An objective with fixed prompt weights, reduced to one small matrix for each kind of prompt.

    The basis is Newton's on weighted Leja nodes, which stays well conditioned at any degree. The
    prompts are `kind_count` equal consecutive groups, mixed in the proportions `kind_weights`.
    """

    def __init__(
        self, objective: SpectralObjective, weights: PerPrompt, steps: int, kind_count: int = 1
    ) -> None:
        self.objective, self.weights = objective, weights
        eigenvalues = objective.eigenvalues
        root_weights = np.sqrt(weights * kind_count / len(weights))[:, None]
        importance = (root_weights * np.linalg.norm(objective.loadings, axis=1)).ravel()
        columns, pivots, self.norms = [], [], np.empty(steps)
        column = np.ones(eigenvalues.size)
        for degree in range(steps):
            pivots.append(np.abs(importance * column).argmax())
            self.norms[degree] = importance[pivots[-1]] * column[pivots[-1]] or 1
            columns.append(column / self.norms[degree])
            column = columns[-1] * (eigenvalues.ravel() - eigenvalues.flat[pivots[-1]])
        basis = np.stack(columns, 1)
        self.basis, self.nodes = basis.reshape(*eigenvalues.shape, steps), eigenvalues.flat[pivots]
        # Maps a polynomial's values at the nodes to its coefficients.
        at_nodes = importance[pivots, None] * basis[pivots]
        self.interpolation = np.linalg.pinv(at_nodes) * importance[pivots]
        design = np.concatenate([objective.loadings @ self.basis, objective.targets[..., None]], 2)
        pattern = "(kind prompt) coordinate column -> kind (prompt coordinate) column"
        design = rearrange(design * root_weights[..., None], pattern, kind=kind_count)
        self.factors = np.linalg.qr(design, mode="r")
        self.noise_costs = (weights * objective.noise_variances).reshape(kind_count, -1).mean(1)
        self.kind_weights = np.full(kind_count, 1 / kind_count)

    def _mix_kinds(self) -> tuple[Float[np.ndarray, "row degree"], Float[np.ndarray, " row"]]:
        stacked = np.concatenate(np.sqrt(self.kind_weights)[:, None, None] * self.factors)
        factor = np.linalg.qr(stacked, mode="r")
        padded = np.zeros((factor.shape[1], factor.shape[1]))
        padded[: len(factor)] = factor
        return padded[:, :-1], padded[:, -1]

    def fit_polynomial(self, steps: int) -> Float[np.ndarray, " degree"]:
        """The coefficients of the globally best gain of degree `steps` − 1."""
        design, targets = self._mix_kinds()
        coefficients = np.linalg.lstsq(design[:, :steps], targets, rcond=None)[0]
        return np.pad(coefficients, (0, len(self.nodes) - steps))

    def to_coefficients(self, lr: Schedule) -> Float[np.ndarray, " degree"]:
        return self.interpolation @ _evaluate_gain(lr, self.nodes)

    def to_gains(self, coefficients: Float[np.ndarray, " degree"]) -> PerAxis:
        return self.basis @ coefficients

    def compute_kind_costs(
        self, coefficients: Float[np.ndarray, " degree"]
    ) -> Float[np.ndarray, " kind"]:
        """The weighted mean squared difference on each kind, less the subject's noise."""
        return np.square(self.factors @ np.append(coefficients, -1)).sum(1) - self.noise_costs

    def _make_root_schedule(self, steps: int) -> Schedule:
        """The reciprocal roots of the best polynomial, with complex pairs moved to the real axis.

        They are the eigenvalues of the inverse of its companion matrix in the Newton basis.
        """
        coefficients = self.fit_polynomial(steps)[:steps]
        # With ψ₀ = 1 and ψⱼ₊₁ = λφⱼ: ψⱼ₊₁ = (λ − shiftⱼ)ψⱼ / normⱼ, and 1 = Σ coefficientⱼ ψⱼ₊₁.
        shifts = np.append(0, self.nodes[: steps - 1])
        recurrence = np.diag(self.norms[:steps]) + np.diag(shifts[1:], -1)
        relation = np.vstack([coefficients, np.eye(steps - 1, steps)])
        reciprocals = np.linalg.eigvals(np.linalg.solve(recurrence.T, relation.T))
        return reciprocals.real + 0.3 * reciprocals.imag

    def _make_chebyshev_schedule(self, steps: int, condition_number: float) -> Schedule:
        largest = self.objective.eigenvalues.max()
        fractions = np.sin((np.arange(steps) + 0.5) * np.pi / (2 * steps)) ** 2
        return 1 / (largest * (fractions + (1 - fractions) / condition_number))

    def fit_schedule(self, steps: int, initial_schedules: Iterable[Schedule] = ()) -> ScheduleFit:
        """The best real schedule, from the polynomial's roots and from other initial schedules."""
        starts = [self._make_root_schedule(steps), self._make_chebyshev_schedule(steps, 4)]
        fits = [self.refine_schedule(lr) for lr in (*starts, *initial_schedules)]
        best, *others = sorted(fits, key=lambda fit: fit.cost)
        confirmed = any(
            fit.converged and fit.cost - best.cost <= AGREEMENT * abs(best.cost) for fit in others
        )
        return ScheduleFit(best.lr, best.cost, confirmed)

    def refine_schedule(self, initial_lr: Schedule) -> ScheduleFit:
        """Levenberg-Marquardt on the learning rates. `converged` refers to this start alone."""
        design, targets = self._mix_kinds()
        design = design @ self.interpolation

        def compute_residuals(lr: Schedule) -> np.ndarray:
            return (design @ _evaluate_gain(lr, self.nodes) - targets).clip(-1e100, 1e100)

        lr, _, info, _, status = leastsq(
            compute_residuals,
            initial_lr,
            Dfun=lambda lr: design @ differentiate_descent_gains(self.nodes, lr),
            full_output=True,
            ftol=1e-4,
            maxfev=MAX_EVALUATIONS,
            diag=np.ones(len(initial_lr)),
        )
        cost = np.square(info["fvec"]).sum() - self.kind_weights @ self.noise_costs
        if not np.isfinite(cost):
            return ScheduleFit(initial_lr, np.inf, converged=False)
        return ScheduleFit(lr, float(cost), converged=status in (1, 2, 3, 4))


def _evaluate_gain(lr: Schedule, nodes: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
    return lr[0] + (1 - nodes[:, None] * lr[:-1]).cumprod(1) @ lr[1:]


def order_for_stability(lr: Schedule, largest_eigenvalue: float) -> Schedule:
    """The same learning rates, in an order that keeps rounding errors small in float32.

    This is Leja's order: each step removes the root at which the residual so far is largest. The
    order has no effect in exact arithmetic.
    """
    roots = 1 / np.maximum(lr, 1 / largest_eigenvalue)
    factors = np.abs(1 - lr[:, None] * roots)
    residuals, remaining, order = roots, list(range(len(lr))), []
    while remaining:
        order.append(remaining.pop(int(residuals[remaining].argmax())))
        residuals = residuals * factors[order[-1]]
    return lr[order]
