"""Greedy regression trees and gradient boosting, grown level by level for all prompts at once."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.core.limits import MAX_REPEATS, require_count
from interp.learners.base import Learner
from interp.learners.checks import check_number
from interp.learners.tensors import Answers, Inputs, Labels, Queries, double, in_chunks

# A node is pure when its labels differ by less than this share of the prompt's largest.
PURE = 1e-12


@dataclass(frozen=True)
class GreedyTree(Learner):
    """A regression tree as scikit-learn grows it. Maps [b, n, d], [b, n] to [b, n].

    Each split lowers the squared error most, halfway between two inputs. Of equally good splits,
    it takes the one with fewest points on the left, then the one on the first feature.

    >>> GreedyTree()(torch.tensor([[[0.0], [4.0], [3.0]]]), torch.tensor([[1.0, 2.0, 3.0]]))
    tensor([[0., 1., 2.]])
    """

    max_depth: int | None = None

    def __post_init__(self) -> None:
        if self.max_depth is not None:
            require_count("max_depth", self.max_depth)

    @property
    def name(self) -> str:
        return "greedy tree" + (f" (depth {self.max_depth})" if self.max_depth else "")

    def _predict(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        return GradientBoosting(1, 1.0, self.max_depth)._predict(xs, ys, queries)


@dataclass(frozen=True)
class GradientBoosting(Learner):
    """The mean label plus `lr` times each of `trees` greedy trees fitted to what remains.

    Maps [b, n, d], [b, n] to [b, n]. The defaults are scikit-learn's.

    >>> GradientBoosting(1, 0.5)(torch.tensor([[[0.0], [4.0], [3.0]]]), torch.tensor([[0.0, 4, 9]]))
    tensor([[0., 0., 3.]])
    """

    trees: int = 100
    lr: float = 0.1
    max_depth: int | None = 3

    def __post_init__(self) -> None:
        require_count("trees", self.trees, most=MAX_REPEATS)
        check_number("lr", self.lr)
        if self.max_depth is not None:
            require_count("max_depth", self.max_depth)

    @property
    def name(self) -> str:
        return "gradient boosting"

    def _predict(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        cost = xs[0].numel() + queries[0].numel()
        return in_chunks(self._boost, xs.detach(), ys.detach(), queries.detach(), cost=cost)

    def _boost(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        n, ys = xs.shape[1], double(ys)
        columns = double(torch.cat([xs, queries], 1)).mT.contiguous()
        order = columns[..., :n].argsort(dim=2, stable=True)
        fitted = ys.mean(1, keepdim=True).repeat(1, columns.shape[2])
        for _ in range(self.trees):
            fitted += self.lr * _grow(columns, order, ys - fitted[:, :n], self.max_depth or n)
        return fitted[:, n:]


def _grow(
    columns: Float[Tensor, "batch d points+queries"],
    order: Int[Tensor, "batch d points"],
    ys: Labels,
    depth: int,
) -> Float[Tensor, "batch points+queries"]:
    """Fit one tree per prompt, and return its value at every point and query.

    Each row of `order` lists the points node by node, and within a node by that row's feature.
    A node is named by the slot at which it starts, which is the same in every row.
    """
    n = ys.shape[1]
    slots = torch.arange(n, device=ys.device).expand_as(ys)
    nodes = torch.zeros_like(columns[:, 0], dtype=torch.long)
    scale = ys.abs().amax(1, keepdim=True).clamp(min=1e-300)
    for level in range(depth + 1):
        own = nodes[:, :n]
        sizes = torch.zeros_like(ys).scatter_add_(1, own, torch.ones_like(ys))
        values = (torch.zeros_like(ys).scatter_add_(1, own, ys) / sizes).gather(1, nodes)
        if level == depth:
            break
        centred = (ys - values[:, :n]) / scale
        starts = own.gather(1, order[:, 0])
        left = slots - starts + 1
        right = sizes.gather(1, starts) - left
        spread = torch.zeros_like(ys).scatter_reduce_(1, own, centred.abs(), "amax")
        open_ = (right > 0) & (spread.gather(1, starts) > PURE)

        # Centred labels sum to zero over each node, so one running sum serves all the nodes.
        ranked = columns.gather(2, order)
        sums = centred[:, None].expand_as(order).gather(2, order).cumsum_(2).abs_()
        sums[..., :-1].masked_fill_(ranked[..., 1:] == ranked[..., :-1], -1)
        # Rounding to float32 makes splits tie that differ only in the order of summation.
        best, features = sums.float().max(1)
        gains = (best * (1 / left.double() + 1 / right).sqrt()).where(open_ & (best >= 0), -1)
        top = torch.full_like(gains, 0).scatter_reduce_(1, starts, gains, "amax").gather(1, starts)
        candidates = slots.where(gains >= top, n - 1)
        cuts = torch.full_like(own, n - 1).scatter_reduce_(1, starts, candidates, "amin")
        if (cuts == n - 1).all():
            break

        cut = cuts.gather(1, nodes)
        feature = features.gather(1, cut)
        below = ranked.flatten(1).gather(1, feature * n + cut)
        above = ranked.flatten(1).gather(1, feature * n + (cut + 1).clamp(max=n - 1))
        own_value = columns.gather(1, feature[:, None])[:, 0]
        goes_right = (own_value - below > above - own_value) & (cut < n - 1)
        nodes = torch.where(goes_right, cut + 1, nodes)
        if level < depth - 1:
            order = _partition(order, goes_right[:, :n], starts, cuts.gather(1, starts))
    return values


def _partition(
    order: Int[Tensor, "batch d points"],
    goes_right: Bool[Tensor, "batch points"],
    starts: Int[Tensor, "batch points"],
    cuts: Int[Tensor, "batch points"],
) -> Int[Tensor, "batch d points"]:
    """Within each node, move the points that go right behind the others, keeping their order."""
    flags = goes_right.long()[:, None].expand_as(order).gather(2, order)
    passed = flags.cumsum(2)
    earlier = (passed[:, 0] - flags[:, 0]).gather(1, starts)
    slots = torch.arange(order.shape[2], device=order.device)
    if_left = (slots + earlier)[:, None] - passed
    if_right = passed.add_((cuts - earlier)[:, None])
    return torch.empty_like(order).scatter_(
        2, if_left.addcmul_(flags, if_right.sub_(if_left)), order
    )
