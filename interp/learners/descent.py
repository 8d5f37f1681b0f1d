"""First-order learners: gradient descent and its relatives, all starting from w = 0."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.limits import MAX_REPEATS, require_count
from interp.core.words import counted
from interp.learners.base import LinearLearner
from interp.learners.checks import as_schedule, check_number, check_tensor
from interp.learners.tensors import (
    Inputs,
    Labels,
    WeightPath,
    at_least_single,
    in_chunks,
    in_prefix_blocks,
    prefix_means,
    prefix_moments,
)


@dataclass(frozen=True)
class _Stepped(LinearLearner):
    steps: int
    lr: float | Sequence[float]

    def __post_init__(self) -> None:
        require_count("steps", self.steps, least=0, most=MAX_REPEATS)
        object.__setattr__(self, "lr", as_schedule("lr", self.lr, self.steps))

    def _per_step(self, value: float | Sequence[float]) -> Sequence[float]:
        return value if isinstance(value, Sequence) else (value,) * self.steps


@dataclass(frozen=True)
class GD(_Stepped):
    """Gradient descent on (1/2k) Σ (w·x − y)² over k pairs. Maps [b, n, d], [b, n] to [b, n].

    `lr` is one rate, or one per step.

    >>> GD(steps=2, lr=0.5)(torch.ones(1, 2, 1), torch.ones(1, 2))
    tensor([[0.0000, 0.7500]])
    """

    @property
    def name(self) -> str:
        return f"GD ({counted(self.steps, 'step')})"

    def _fit(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        return _descend(xs, ys, first, self._per_step(self.lr))


@dataclass(frozen=True, eq=False)
class PreconditionedGD(_Stepped):
    """`GD` with the update w ← w − lr·P∇, for P [d, d]. Maps [b, n, d], [b, n] to [b, n].

    >>> PreconditionedGD(1, 1.0, torch.eye(1) / 4)(torch.full((1, 2, 1), 2.0), torch.ones(1, 2))
    tensor([[0., 1.]])
    """

    preconditioner: Float[Tensor, "d d"] = field(repr=False)
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        super().__post_init__()
        check_tensor("preconditioner", self.preconditioner, rows=None, columns=None)
        d = len(self.preconditioner)
        check_tensor("preconditioner", self.preconditioner, rows=d, columns=d)

    @property
    def name(self) -> str:
        return f"preconditioned GD ({counted(self.steps, 'step')})"

    def _fit(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        check_tensor("xs", xs, batch=None, points=None, d=len(self.preconditioner))
        return _descend(xs, ys, first, self._per_step(self.lr), self.preconditioner)


@dataclass(frozen=True)
class GDPlusPlus(_Stepped):
    """Von Oswald's GD++, which also whitens the inputs. Maps [b, n, d], [b, n] to [b, n].

    With k pairs, each step sets yⱼ ← yⱼ − (lr/k) Σᵢ yᵢ xᵢ·xⱼ and xⱼ ← xⱼ − (gamma/k) Σᵢ xᵢxᵢᵀxⱼ
    for every token, both from the old tokens. The query starts with label 0, and the prediction
    is minus its final label. `lr` and `gamma` are each one number, or one per step.

    >>> GDPlusPlus(steps=2, lr=0.5, gamma=0.5)(torch.ones(1, 2, 1), torch.ones(1, 2))
    tensor([[0.0000, 0.5625]])
    """

    gamma: float | Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "gamma", as_schedule("gamma", self.gamma, self.steps))

    @property
    def name(self) -> str:
        return f"GD++ ({counted(self.steps, 'step')})"

    def _fit(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        _, n, d = xs.shape
        cost = (n - first + 1) * d * max(n, d)
        return in_chunks(partial(self._transform, first=first), xs, ys, cost=cost)

    def _transform(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        """Follow the moments of the tokens, which is all that the updates depend on."""
        second, cross = prefix_moments(at_least_single(xs), at_least_single(ys), first)
        second, cross = second.flatten(0, 1), cross.flatten(0, 1)[:, None]
        rates, gammas = self._per_step(self.lr), self._per_step(self.gamma)
        identity = torch.eye(xs.shape[2]).to(second)
        stages = []
        for step, (lr, gamma) in enumerate(zip(rates, gammas, strict=True), 1):
            whiten = identity.sub(second, alpha=gamma)
            stages.append((lr * cross, whiten))
            if step < self.steps:
                cross = cross.sub(cross @ second, alpha=lr) @ whiten
            if step < self.steps - 1:
                second = whiten @ second @ whiten
        weights = torch.zeros_like(cross)
        for update, whiten in reversed(stages):
            weights = update + weights @ whiten
        return weights.view(len(xs), -1, xs.shape[2])


@dataclass(frozen=True)
class Averaging(LinearLearner):
    """w = (1/k) Σ yᵢxᵢ, one gradient step at rate 1. Maps [b, n, d], [b, n] to [b, n].

    >>> Averaging()(torch.ones(1, 3, 1), torch.tensor([[2.0, 4.0, 9.0]]))
    tensor([[0., 2., 3.]])
    """

    @property
    def name(self) -> str:
        return "averaging"

    def _fit(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        return _descend(xs, ys, first, [1.0])


@dataclass(frozen=True)
class OnlineSGD(LinearLearner):
    """One pass in order, w ← w − lr (w·x − y) x. Maps [b, n, d], [b, n] to [b, n].

    >>> OnlineSGD(lr=0.5)(torch.ones(1, 3, 1), torch.ones(1, 3))
    tensor([[0.0000, 0.5000, 0.7500]])
    """

    lr: float

    def __post_init__(self) -> None:
        check_number("lr", self.lr, zero=True)

    @property
    def name(self) -> str:
        return f"online SGD ({self.lr:.3g})"

    def _fit(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        xs = at_least_single(xs)
        path = [torch.zeros_like(xs[:, 0])]
        for x, y in zip(xs.unbind(1), ys.unbind(1), strict=True):
            residual = y - torch.linalg.vecdot(path[-1], x)
            path.append(path[-1].addcmul(residual[:, None], x, value=self.lr))
        return torch.stack(path[first:], 1)


def _descend(
    xs: Inputs,
    ys: Labels,
    first: int,
    rates: Sequence[float],
    preconditioner: Float[Tensor, "d d"] | None = None,
) -> WeightPath:
    """Step the weights of all prefixes together, masking the residuals that each may not see."""
    if not rates:
        return xs.new_zeros(len(xs), xs.shape[1] - first + 1, xs.shape[2])

    def descend(xs: Inputs, ys: Labels, first: int) -> WeightPath:
        means = prefix_means(xs, first).T.contiguous()
        directions = xs.mT if preconditioner is None else preconditioner.to(xs) @ xs.mT
        start = directions @ (means * ys[..., None])
        weights = rates[0] * start
        for lr in rates[1:]:
            fitted = torch.bmm(xs, weights).mul_(means)
            weights = weights.add(start, alpha=lr).baddbmm_(directions, fitted, alpha=-lr)
        return weights.mT

    return in_prefix_blocks(descend, at_least_single(xs), at_least_single(ys), first)
