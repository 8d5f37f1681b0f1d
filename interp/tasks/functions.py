"""The function classes of Garg et al. (2022)."""

import functools
from typing import Self

import torch
from jaxtyping import Float
from pydantic import Field, model_validator
from torch import Tensor

from interp import learners
from interp.core.limits import require_memory
from interp.core.seeds import stream
from interp.learners.tensors import Inputs, Labels
from interp.tasks.batch import Batch, Variable
from interp.tasks.regression import Hidden, Regression
from interp.tasks.task import Outputs


def _normal(rng: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=rng, device=rng.device)


class _Linear(Regression):
    @property
    def variables(self) -> dict[str, Variable]:  # type: ignore[override]
        weights = Variable("real", "The true weight vector", causal=False)
        return {"weights": weights, **super().variables}

    def _apply(self, weights: Float[Tensor, "batch d"], xs: Inputs) -> tuple[Labels, Hidden]:
        return torch.linalg.vecdot(xs, weights[:, None]), {"weights": weights}


class LinearRegression(_Linear):
    """y = w·x with w ~ N(0, I), or with w drawn from a fixed `pool` of that many such vectors.

    >>> LinearRegression(d=5, points=11).sample(2).inputs.shape
    torch.Size([2, 22, 5])
    """

    pool: int | None = Field(None, ge=1, le=2**22)
    pool_seed: int = Field(0, ge=0)

    @property
    def error_scale(self) -> float:
        return self.d

    def function(self, xs: Inputs, rng: torch.Generator) -> tuple[Labels, Hidden]:
        if self.pool is None:
            return self._apply(_normal(rng, len(xs), self.d), xs)
        picks = torch.randint(self.pool, (len(xs),), generator=rng, device=rng.device)
        return self._apply(_pool(self.pool, self.d, self.pool_seed, rng.device)[picks], xs)

    def bayes(self) -> learners.Learner:
        """The learner with the least expected error: the posterior mean."""
        if self.pool is None:
            return learners.Ridge(self.noise**2) if self.noise else learners.OLS()
        pool = _pool(self.pool, self.d, self.pool_seed, torch.device("cpu"))
        return learners.PoolBayes(pool, self.noise)

    def baselines(self) -> list[learners.Learner]:
        return [self.bayes()] * bool(self.noise or self.pool) + super().baselines()

    def oracle(self, batch: Batch) -> Outputs:
        return self.outputs_of(self.bayes(), batch)


@functools.lru_cache(maxsize=32)
def _pool(size: int, d: int, seed: int, device: torch.device) -> Float[Tensor, "size d"]:
    require_memory(4 * size * d, torch.device("cpu"), "This pool", "Lower pool or d.")
    return _normal(stream(seed, "pool"), size, d).to(device)


class SparseRegression(_Linear):
    """y = w·x, where w has `nonzero` standard normal entries at random places.

    >>> SparseRegression(d=8, nonzero=3).sample(1).latents["weights"][0, 0].count_nonzero()
    tensor(3)
    """

    nonzero: int = Field(3, ge=1)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.nonzero > self.d:
            raise ValueError(f"nonzero={self.nonzero} is more than d={self.d}")
        return self

    @property
    def error_scale(self) -> float:
        return self.nonzero

    def function(self, xs: Inputs, rng: torch.Generator) -> tuple[Labels, Hidden]:
        weights, active = _normal(rng, len(xs), self.d), self.active or self.d
        support = _normal(rng, len(xs), active).topk(min(self.nonzero, active)).indices
        return self._apply(weights * torch.zeros_like(weights).scatter_(1, support, 1), xs)

    def baselines(self) -> list[learners.Learner]:
        return [learners.Lasso(0.01), *super().baselines()]


class TreeRegression(Regression):
    """A full decision tree. Each node tests the sign of a random coordinate; leaves are N(0, 1).

    >>> len(TreeRegression(depth=1, points=50).prompts(1).ys.unique())
    2
    """

    depth: int = Field(4, ge=1, le=12)

    def function(self, xs: Inputs, rng: torch.Generator) -> Labels:
        leaves = 2**self.depth
        tests = torch.randint(self.d, (len(xs), leaves), generator=rng, device=rng.device)
        node = torch.ones(xs.shape[:2], dtype=torch.long, device=xs.device)
        for _ in range(self.depth):
            node = 2 * node + (xs.gather(2, tests.gather(1, node)[..., None])[..., 0] > 0)
        return _normal(rng, len(xs), leaves).gather(1, node - leaves)

    def baselines(self) -> list[learners.Learner]:
        trees = [learners.GreedyTree(self.depth), learners.GradientBoosting()]
        return [*trees, *super().baselines()[:2]]


class ReLURegression(Regression):
    """y = √(2 / hidden) Σ aᵢ relu(wᵢ·x), with standard normal a and w.

    >>> ReLURegression(d=4, points=20).prompts(2).ys.shape
    torch.Size([2, 20])
    """

    hidden: int = Field(100, ge=1, le=2**14)

    @property
    def error_scale(self) -> float:
        return self.d

    def function(self, xs: Inputs, rng: torch.Generator) -> Labels:
        self._require_floats(2 * len(xs) * (xs.shape[1] + self.d) * self.hidden, rng)
        units = (xs @ _normal(rng, len(xs), self.d, self.hidden)).relu()
        return (units @ _normal(rng, len(xs), self.hidden, 1))[..., 0] * (2 / self.hidden) ** 0.5

    def baselines(self) -> list[learners.Learner]:
        return [learners.ReLUNetwork(), *super().baselines()]
