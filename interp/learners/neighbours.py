"""Nearest neighbours, with one distance matrix serving every prefix."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.core.limits import require_count, require_memory
from interp.learners.base import Learner
from interp.learners.tensors import (
    Answers,
    Inputs,
    Labels,
    Queries,
    at_least_single,
    double,
    in_chunks,
)


@dataclass(frozen=True)
class NearestNeighbours(Learner):
    """The mean label of the k nearest inputs, or of all if fewer. Maps [b, n, d], [b, n] to [b, n].

    Distance is Euclidean. Of two inputs at one distance, the earlier is the nearer.

    >>> NearestNeighbours(1)(torch.tensor([[[0.0], [5.0], [4.0]]]), torch.tensor([[1.0, 2.0, 3.0]]))
    tensor([[0., 1., 2.]])
    """

    k: int = 3

    def __post_init__(self) -> None:
        require_count("k", self.k)

    @property
    def name(self) -> str:
        return f"nearest neighbours ({self.k})"

    def _predict(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        seen = torch.full(queries.shape[1:2], xs.shape[1], device=xs.device)
        return self._vote(xs, ys, queries, seen)

    def _prefixes(self, xs: Inputs, ys: Labels, queries: Inputs) -> Labels:
        seen = torch.arange(1, xs.shape[1], device=xs.device)
        later = self._vote(xs[:, :-1], ys[:, :-1], queries[:, 1:], seen)
        return torch.nn.functional.pad(later, (1, 0))

    def _vote(
        self, xs: Inputs, ys: Labels, queries: Queries, seen: Int[Tensor, " queries"]
    ) -> Answers:
        """Query j chooses among the first `seen[j]` points."""
        n, d = xs.shape[1:]
        k = min(self.k, n)
        xs, ys, queries = xs.detach(), at_least_single(ys), queries.detach()
        require_memory(5 * n * len(seen), xs.device, "Comparing these points", "Use fewer.")
        hidden = torch.arange(n, device=xs.device)[:, None] >= seen
        cost = n * max(d, len(seen))
        nearest = in_chunks(lambda x, q: _shortlist(x, q, hidden, k), xs, queries, cost=cost)

        def settle(prompt: Tensor, query: Tensor) -> Tensor:
            distances = (double(xs[prompt]) - double(queries[prompt, query, None])).square().sum(2)
            distances.masked_fill_(hidden.T[query].to(distances.device), torch.inf)
            return distances.argsort(dim=1, stable=True)[:, :k].to(nearest)

        prompts, columns = (nearest[:, 0] < 0).nonzero(as_tuple=True)
        nearest[prompts, :, columns] = in_chunks(settle, prompts, columns, cost=n * d)
        labels = ys.gather(1, nearest.flatten(1).long()).view_as(nearest)
        counted = ~hidden[:k]
        return (labels * counted).sum(1) / counted.sum(0)


def _shortlist(
    xs: Inputs, queries: Queries, hidden: Bool[Tensor, "points queries"], k: int
) -> Int[Tensor, "batch k queries"]:
    """The k nearest points by float32 distances, or −1 first where rounding leaves any doubt.

    Each distance carries its point's index in its lowest bits, so that a plain minimum, which is
    many times faster than `topk`, also says where it was found.
    """
    n, d = xs.shape[1:]
    xs, queries = xs.float(), queries.float()
    low = 2 ** (n - 1).bit_length() - 1
    lengths = torch.linalg.vector_norm(xs, dim=2).square_()
    # The longest query's square stands in for each one's: distances stay positive and in order.
    longest = torch.linalg.vector_norm(queries, dim=2).amax(1, keepdim=True).square_()
    distances = xs.new_empty(n, len(xs), queries.shape[1])
    offsets = lengths.add(longest, alpha=1.01).T[..., None]
    torch.add(offsets, (xs @ queries.mT).transpose(0, 1), alpha=-2, out=distances)
    index = torch.arange(n, device=xs.device, dtype=torch.int32)[:, None]
    marks = index | hidden.int() * (2**31 - 1 - low)
    keys = distances.view(torch.int32).bitwise_and_(~low).bitwise_or_(marks[:, None])
    found = [keys.amin(0)]
    shift = torch.zeros_like(found[0])
    for _ in range(k):
        # Integers wrap around, so this shift sends every key found so far to the top.
        step = (2**31 - 1) - (found[-1] + shift)
        shift += step
        found.append(keys.add_(step).amin(0) - shift)
    gap = found[-1].view(torch.float32) - found[-2].view(torch.float32)
    scale = lengths.amax(1, keepdim=True) + longest
    doubt = 4 * (d + low + 4) * torch.finfo(torch.float32).eps * scale
    sure = ((gap > doubt) | ((~hidden).sum(0) <= k)) & (scale > 1e-25) & (scale < 1e35)
    nearest = torch.stack(found[:k], 1) & low
    nearest[:, 0].masked_fill_(~sure, -1)
    return nearest
