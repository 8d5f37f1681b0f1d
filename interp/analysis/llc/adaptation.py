"""Adapting the sampler to the curvature during the burn-in: its step size and preconditioner."""

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.analysis.llc.landscape import Landscape
from interp.core.seeds import stream

Offsets = Float[Tensor, "cell row weight"]
CellValues = Float[Tensor, "cell 1 1"]

MAX_PRECONDITIONER_ENTRIES = 512**2  # summed over cells
MAX_UPDATE_RATIO = 1e3  # the largest factor by which one update lengthens a direction's step
UPDATE_COUNT = 8


class Preconditioner:
    """Coordinates z, with w - w* = R z, in which the target's curvatures are nearly equal.

    R is the identity until the first `update`.
    """

    def __init__(self) -> None:
        self.matrix: Float[Tensor, "cell weight weight"] | None = None

    def transform_step(self, step: Offsets) -> Offsets:
        """Convert a step in z to a step in w."""
        return step if self.matrix is None else step @ self.matrix.mT

    def transform_gradient(self, gradient: Offsets) -> Offsets:
        """Convert a gradient with respect to w to one with respect to z."""
        return gradient if self.matrix is None else gradient @ self.matrix

    def compute_min_scale(self) -> CellValues | float:
        """The smallest eigenvalue of R Rᵀ, which multiplies ε along the stiffest direction."""
        if self.matrix is None:
            return 1.0
        singular_values = torch.linalg.svdvals(self.matrix.cpu().double())
        return singular_values[:, -1, None, None].square().to(self.matrix)

    def update(self, steps: list[Offsets], gradients: list[Offsets]) -> None:
        """Rescale R, given consecutive steps in z and the gradient before each step.

        The curvature A solves A cov(Δz) A = cov(Δgradient). That is exact on a quadratic whether or
        not the chains have mixed, and positive definite on any other loss.
        """
        step_covariance = _compute_second_moment(torch.stack(steps[:-1]))
        gradient_covariance = _compute_second_moment(torch.stack(gradients).diff(dim=0))
        root = _compute_matrix_power(step_covariance, 0.5)
        inverse_root = torch.linalg.inv(root)
        middle = _compute_matrix_power(root @ gradient_covariance @ root, 0.5)
        curvature = inverse_root @ middle @ inverse_root
        factor = _compute_matrix_power(curvature, -0.5, 1 / MAX_UPDATE_RATIO).to(steps[0])
        self.matrix = factor if self.matrix is None else self.matrix @ factor


def _compute_second_moment(
    values: Float[Tensor, "step cell row weight"],
) -> Float[Tensor, "cell weight weight"]:
    """Sum the outer products, in float64. The control row and non-finite values are excluded."""
    samples = rearrange(values[:, :, 1:], "step cell chain weight -> cell (step chain) weight")
    samples = samples.cpu().double().nan_to_num(0, 0, 0)
    samples = (samples / samples.abs().amax((1, 2), keepdim=True)).nan_to_num(0)
    return samples.mT @ samples


def _compute_matrix_power(
    matrix: Float[Tensor, "cell weight weight"], exponent: float, min_eigenvalue: float = 1e-12
) -> Float[Tensor, "cell weight weight"]:
    """Raise a symmetric matrix to `exponent`, after scaling its largest eigenvalue to 1."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    eigenvalues = (eigenvalues / eigenvalues[:, -1:]).nan_to_num(1).clamp(min_eigenvalue, 1)
    return (eigenvectors * eigenvalues[:, None] ** exponent) @ eigenvectors.mT


def plan_preconditioner_updates(shape: torch.Size, burn_in: int) -> tuple[range, int]:
    """Return the steps at which to update, and how many preceding steps each update reads.

    There are no updates if the matrices would be too large or the burn-in is too short.
    """
    cell_count, row_count, weight_count = shape
    window = max(16, 3 * weight_count // (row_count - 1) + 2)
    if weight_count == 1 or cell_count * weight_count**2 > MAX_PRECONDITIONER_ENTRIES:
        return range(0), window
    last_step = burn_in * 4 // 5
    interval = max(window, last_step // UPDATE_COUNT)
    return range(interval, last_step + 1, interval), window


class StepSizeTuner:
    """Moves ε towards 1 / (the largest curvature at any chain), a quarter of the stable limit.

    The curvature is found by power iteration on differences of gradients one noise length apart.
    The Hessian at the centre would not do: at a singular point it may be zero.
    """

    def __init__(
        self, land: Landscape, n_beta: CellValues, localization: CellValues, seed: int
    ) -> None:
        self.land, self.n_beta, self.localization = land, n_beta, localization
        self.generator = stream(seed, "curvature", device=land.start.device)
        self.directions: Offsets | None = None

    def tune(
        self, offsets: Offsets, step_size: CellValues, preconditioner: Preconditioner, rounds: int
    ) -> CellValues:
        """Return the step size after `rounds` power iterations at `offsets`."""
        gradients = self._compute_gradients(offsets)
        random = F.normalize(torch.empty_like(gradients).normal_(generator=self.generator), dim=2)
        directions = random if self.directions is None else self.directions
        for _ in range(rounds):
            step = preconditioner.transform_step(step_size.sqrt() * directions)
            change = self.n_beta * (self._compute_gradients(offsets + step) - gradients)
            change = preconditioner.transform_gradient(change + self.localization * step)
            length = change.norm(dim=2, keepdim=True)
            directions = (change / length).where(length.isfinite() & (length > 0), random)
            ratio = 1 / (length.amax(1, keepdim=True) * step_size.sqrt())
            step_size = step_size * ratio.nan_to_num(0).clamp(1e-4, 1e4).sqrt()
            step_size = step_size.clamp(min=torch.finfo(step_size.dtype).tiny)
        self.directions = directions
        return step_size

    def _compute_gradients(self, offsets: Offsets) -> Offsets:
        return self.land((self.land.start + offsets).flatten(0, 1), 0)[1].view(offsets.shape)
