"""A two-layer ReLU network, trained afresh on every prefix of every prompt."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.limits import MAX_REPEATS, require_count
from interp.learners.base import Learner
from interp.learners.checks import check_number
from interp.learners.tensors import Answers, Inputs, Labels, Queries, at_least_single, in_chunks


@dataclass(frozen=True)
class ReLUNetwork(Learner):
    """A d-`hidden`-1 network with biases, fitted by full-batch Adam on the mean squared error.

    Maps [b, n, d], [b, n] to [b, n]. Every fit starts from the same weights, drawn from `seed`
    as `torch.nn.Linear` draws them, so a prediction does not depend on the rest of the batch.

    >>> ReLUNetwork(steps=300)(torch.ones(1, 2, 3), torch.ones(1, 2)).round(decimals=2)
    tensor([[0., 1.]])
    """

    hidden: int = 100
    steps: int = 100
    lr: float = 5e-3
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("hidden", self.hidden, most=MAX_REPEATS)
        require_count("steps", self.steps, least=0, most=MAX_REPEATS)
        check_number("lr", self.lr)
        require_count("seed", self.seed, least=0)

    @property
    def name(self) -> str:
        return "ReLU network"

    def _predict(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        cost = self.hidden * max(*xs.shape[1:], queries.shape[1]) // 2
        parts = (at_least_single(part.detach()) for part in (xs, ys, queries))
        return in_chunks(self._train, *parts, cost=cost)

    def _start(self, d: int) -> list[Float[Tensor, "rows columns"]]:
        """The first layer [d + 1, hidden] with its bias last, the second, and the output's bias."""
        generator = torch.Generator().manual_seed(self.seed)

        def draw(rows: int, columns: int, fan_in: int) -> Tensor:
            values = torch.empty(rows, columns, dtype=torch.float32, device="cpu")
            return values.uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)

        first = torch.cat([draw(self.hidden, d, d), draw(self.hidden, 1, d)], 1).T
        return [first, draw(1, self.hidden, self.hidden), draw(1, 1, self.hidden)]

    def _train(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        """Gradients are written out: one product with the gates gives those of both layers."""
        b, n, d = xs.shape
        weights = [start.to(xs).repeat(b, 1, 1) for start in self._start(d)]
        first, second, bias = weights
        optimiser = torch.optim.Adam(weights, lr=self.lr, fused=True)
        xs, queries = (torch.nn.functional.pad(x, (0, 1), value=1) for x in (xs, queries))
        columns = xs.mT.contiguous()
        for _ in range(self.steps):
            hidden = (xs @ first).relu_()
            errors = (bias - ys[:, None]).baddbmm_(second, hidden.mT).mul_(2 / n)
            gated = (columns * errors) @ hidden.sign_()
            second.grad = (gated * first).sum(1, keepdim=True)
            first.grad = gated.mul_(second)
            bias.grad = errors.sum(2, keepdim=True)
            optimiser.step()
        return (second @ (queries @ first).relu_().mT + bias)[:, 0]
