"""Prompts in the eigenbasis of S = XᵀX / k, where GD, GD++ and ridge act on each axis separately.

Each of them predicts x·g(S)Xᵀy / k for a scalar function g, called its gain here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analysis.icl.trials import HUGE, Behaviour, Trial

type PerPrompt = Float[np.ndarray, " prompt"]
type PerAxis = Float[np.ndarray, "prompt axis"]
type Coordinates = Float[np.ndarray, "prompt coordinate"]
type Schedule = Float[np.ndarray, " step"]


@dataclass(frozen=True)
class SpectralObjective:
    """The difference between target predictions and those of any gain, in float64.

    Each prompt's queries are rotated into at most `axis + 1` coordinates, and scaled so that a sum
    of squares over coordinates equals the mean square over queries.
    """

    eigenvalues: PerAxis
    loadings: Float[np.ndarray, "prompt coordinate axis"]  # predictions = loadings @ gains
    targets: Coordinates
    prompt_weights: PerPrompt
    noise_variances: PerPrompt  # the part of any squared difference that is the subject's noise
    min_sizes: PerPrompt | None  # the floor of a relative difference's divisor; None if absolute

    @classmethod
    def from_targets(cls, trial: Trial, targets: Float[Tensor, "prompt query"]) -> Self:
        """The squared error from `targets`."""
        xs, ys, queries = (part.double() for part in trial.parts[:3])
        eigenvalues, axes = torch.linalg.eigh(xs.mT @ xs / trial.examples)
        eigenvalues, axes = eigenvalues[:, -trial.examples :], axes[..., -trial.examples :]
        loadings = queries @ axes * (ys[:, None] @ xs @ axes / trial.examples)
        columns = torch.cat([loadings, targets.double()[..., None]], 2) / queries.shape[1] ** 0.5
        rotated = torch.linalg.qr(columns, mode="r").R.numpy()
        return cls(
            eigenvalues.clamp(min=1e-100).numpy(),
            np.ascontiguousarray(rotated[..., :-1]),
            rotated[..., -1],
            np.ones(len(xs)),
            np.zeros(len(xs)),
            None,
        )

    @classmethod
    def from_behaviours(cls, trials: Sequence[Trial], behaviours: Sequence[Behaviour]) -> Self:
        """The relative distance from a subject, on the concatenated prompts of `trials`."""
        first = torch.cat([behaviour.first for behaviour in behaviours])
        second = torch.cat([behaviour.second for behaviour in behaviours])
        prompt_counts = [len(behaviour.first) for behaviour in behaviours]
        return replace(
            cls.from_targets(Trial.joined(list(trials)), (first + second) / 2),
            noise_variances=((first - second).square().mean(1) / 4).numpy(),
            prompt_weights=np.repeat([behaviour.weight for behaviour in behaviours], prompt_counts),
            min_sizes=np.repeat(
                [float(behaviour.typical) for behaviour in behaviours], prompt_counts
            ),
        )

    @property
    def weights(self) -> PerPrompt:
        """Fixed weights that make the objective quadratic: 1 / the target's size, if relative.

        A prompt on which the subject overflowed has weight 0.
        """
        if self.min_sizes is None:
            return self.prompt_weights
        sizes = np.square(self.targets).sum(1)
        return (
            self.prompt_weights * (sizes < (HUGE / 1000) ** 2) / np.maximum(sizes, self.min_sizes)
        )

    def predict(self, gains: PerAxis) -> Coordinates:
        gains = np.nan_to_num(gains, nan=HUGE**2).clip(-(HUGE**2), HUGE**2)
        return (self.loadings @ gains[..., None])[..., 0]

    def compute_sizes(self, predictions: Coordinates) -> PerPrompt:
        """The divisor of each prompt's squared difference, as in `Behaviour.gaps`."""
        if self.min_sizes is None:
            return np.ones(len(predictions))
        sizes = (np.square(predictions) + np.square(self.targets)).sum(1) / 2
        return np.maximum(sizes, self.min_sizes)

    def compute_residuals(self, gains: PerAxis) -> Coordinates:
        predictions = self.predict(gains)
        scales = np.sqrt(self.prompt_weights / self.compute_sizes(predictions))
        return (predictions - self.targets) * scales[:, None]

    def compute_jacobian(
        self, gains: PerAxis, derivatives: Float[np.ndarray, "prompt axis parameter"]
    ) -> Float[np.ndarray, "prompt coordinate parameter"]:
        """The Jacobian of `compute_residuals`, given that of the gains."""
        predictions = self.predict(gains)
        sizes = self.compute_sizes(predictions)[:, None, None]
        jacobian = self.loadings @ derivatives
        if self.min_sizes is not None:
            above_floor = sizes > self.min_sizes[:, None, None]
            scaled_errors = (predictions - self.targets)[..., None] * above_floor / (2 * sizes)
            jacobian -= scaled_errors * (predictions[:, None] @ jacobian)
        jacobian *= np.sqrt(self.prompt_weights[:, None, None] / sizes)
        return np.nan_to_num(jacobian, copy=False, posinf=0, neginf=0)

    def compute_cost(self, gains: PerAxis) -> float:
        return float(np.square(self.compute_residuals(gains)).sum())


def compute_constant_rate_gains(eigenvalues: PerAxis, lr: float, steps: int) -> PerAxis:
    """(1 − (1 − lr·λ)^steps) / λ, without cancellation for small λ."""
    products = lr * eigenvalues
    logarithms = steps * np.log1p(np.where(products < 1, -products, products - 2))
    sign_flips = (products > 1) & (steps % 2 == 1)
    return np.where(sign_flips, 1 + np.exp(logarithms), -np.expm1(logarithms)) / eigenvalues


def compute_gains(eigenvalues: np.ndarray, lr: Schedule, gamma: Schedule | None = None) -> PerAxis:
    """The gain of GD with a learning rate per step or, given `gamma`, of GD++."""
    gains, residuals = np.zeros_like(eigenvalues), np.ones_like(eigenvalues)
    scales: np.ndarray | float = 1.0  # the square of the factor that GD++ has applied to the inputs
    for step, step_lr in enumerate(lr):
        update = step_lr * scales * residuals
        gains += update
        residuals -= update * eigenvalues
        if gamma is not None:
            scales = scales * np.square(1 - gamma[step] * scales * eigenvalues)
    return gains


def differentiate_descent_gains(
    eigenvalues: np.ndarray, lr: Schedule
) -> Float[np.ndarray, "*eigenvalue step"]:
    """The derivative of GD's gain in each `lr`: the product of the other steps' factors."""
    factors = 1 - eigenvalues[..., None] * lr
    factors[factors == 0] = 1e-30
    return factors.prod(-1, keepdims=True) / factors


def differentiate_plus_gains(
    eigenvalues: PerAxis, lr: Schedule, gamma: Schedule
) -> Float[np.ndarray, "prompt axis parameter"]:
    """The derivatives of GD++'s gain in each `lr` and then each `gamma`, in reverse mode."""
    residuals, scales, states = np.ones_like(eigenvalues), np.ones_like(eigenvalues), []
    for step_lr, step_gamma in zip(lr, gamma, strict=True):
        curvatures = scales * eigenvalues
        lr_factor, gamma_factor = 1 - step_lr * curvatures, 1 - step_gamma * curvatures
        states.append((residuals * scales, residuals, scales, lr_factor, gamma_factor))
        residuals, scales = residuals * lr_factor, scales * np.square(gamma_factor)
    derivatives = np.empty((2, len(lr), *eigenvalues.shape))
    later_factors, scale_adjoint = np.ones_like(eigenvalues), np.zeros_like(eigenvalues)
    for step in reversed(range(len(lr))):
        direction, residuals, scales, lr_factor, gamma_factor = states[step]
        derivatives[0, step] = later_factors * direction
        scale_adjoint = scale_adjoint * gamma_factor
        derivatives[1, step] = -2 * scale_adjoint * np.square(scales) * eigenvalues
        scale_adjoint = scale_adjoint * (3 * gamma_factor - 2)
        scale_adjoint += lr[step] * later_factors * residuals
        later_factors = later_factors * lr_factor
    return np.moveaxis(derivatives.reshape(-1, *eigenvalues.shape), 0, -1)
