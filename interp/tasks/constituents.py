"""Unlabelled constituency trees, as common-ancestor depths and as sets of spans.

`depths[t]` counts the constituents that hold both word t and word t + 1. `spans[t, k]` is about
words t to t + k.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

Depths = Shaped[Tensor, "batch pos"]
Real = Bool[Tensor, "batch pos"]
Spans = Bool[Tensor, "batch start extra"]


def _lowest_between(depths: Depths) -> Float[Tensor, "batch first last"]:
    """The depth of the common ancestor of two words; infinite unless the first comes first."""
    n = depths.shape[1]
    later = torch.ones(n, n, dtype=torch.bool, device=depths.device).triu()
    lowest = depths.float()[:, None].where(later, torch.inf).cummin(2).values
    return F.pad(lowest[..., :-1], (1, 0), value=torch.inf)


def _with_next(real: Real) -> Real:
    return F.pad(real[:, 1:], (0, 1))


def spans_of(depths: Depths, real: Real) -> Spans:
    """The constituents of two or more words: stretches that lie deeper than both their edges.

    Any numbers make a tree, as only their order matters.

    >>> spans_of(torch.tensor([[2, 1, 0]]), torch.ones(1, 3).bool())[0].nonzero().tolist()
    [[0, 1], [0, 2]]
    """
    after = depths.float().where(_with_next(real), -torch.inf)
    before = F.pad(after[:, :-1], (1, 0), value=-torch.inf)
    inner = _lowest_between(after)
    found = ((inner > before[:, :, None]) & (inner > after[:, None])).triu(1)
    places = torch.arange(real.shape[1], device=real.device)
    return F.pad(found, (0, len(places)))[:, places[:, None], places[:, None] + places]


def leaf_distances(depths: Depths, real: Real) -> Float[Tensor, "batch pos pos"]:
    """The number of edges between each two words, which are the tree's leaves.

    >>> leaf_distances(torch.tensor([[2, 1, 0]]), torch.ones(1, 3).bool())[0, 0]
    tensor([0., 2., 3.])
    """
    after = depths.float() * _with_next(real)
    leaves = after.maximum(F.pad(after[:, :-1], (1, 0))) + 1
    upper = (leaves[:, :, None] + leaves[:, None] - 2 * _lowest_between(after)).triu(1)
    return (upper + upper.mT) * real[:, :, None] * real[:, None]


def telling(real: Real) -> Spans:
    """The spans that differ between trees: neither one word nor the whole sentence."""
    places, last = torch.arange(real.shape[1], device=real.device), real.sum(1)[:, None, None] - 1
    return (places > 0) & (places < last) & (places[:, None] + places <= last)


def f1(guess: Spans, truth: Spans, real: Real) -> Float[Tensor, " batch"]:
    """Each sentence's unlabelled F1 on the `telling` spans. NaN if neither tree has any.

    >>> real = torch.ones(1, 4).bool()
    >>> left, both = (spans_of(torch.tensor([d]), real) for d in ([3, 2, 1, 0], [2, 1, 2, 0]))
    >>> f1(left, both, real)
    tensor([0.5000])
    """
    counted = telling(real)
    guess, truth = guess & counted, truth & counted
    return 2 * (guess & truth).sum((1, 2)) / (guess.sum((1, 2)) + truth.sum((1, 2)))


def best_spans(marginals: Float[Tensor, "batch start extra"], real: Real) -> Spans:
    """A tree that suits the chance of each span, as its `telling` spans.

    This is the binary tree with the most right spans in expectation (Goodman 1996). Its least
    likely spans are then dropped while that raises the F1 of the expected counts.
    """
    n = real.shape[1]
    marginals = F.pad(marginals, (0, n - marginals.shape[2])) * telling(real)
    chances = (marginals * _binary_tree(marginals, real.sum(1))).flatten(1)
    ranked, order = chances.topk(n)
    sizes = torch.arange(1, n + 1, device=real.device)
    expected = ranked.cumsum(1) / (sizes + marginals.sum((1, 2))[:, None])
    kept = (sizes <= expected.argmax(1, keepdim=True) + 1) & (ranked > 0)
    return torch.zeros_like(chances, dtype=torch.bool).scatter_(1, order, kept).view(-1, n, n)


def _binary_tree(
    gains: Float[Tensor, "batch start extra"], lengths: Int[Tensor, " batch"]
) -> Spans:
    """The CKY algorithm."""
    n, best, cuts = gains.shape[1], gains.clone(), {}
    places = torch.arange(n, device=gains.device)
    for k in range(1, n):
        start, left = places[: n - k, None], places[:k]
        parts, cuts[k] = (best[:, start, left] + best[:, start + left + 1, k - 1 - left]).max(2)
        best[:, : n - k, k] += parts
    chosen = torch.zeros_like(gains, dtype=torch.bool)
    chosen[:, 0] = places == lengths[:, None] - 1
    for k in range(n - 1, 0, -1):
        row, start = chosen[:, : n - k, k].nonzero().T
        left = cuts[k][row, start]
        chosen[row, start, left] = chosen[row, start + left + 1, k - 1 - left] = True
    return chosen


def bracketed(words: Sequence[str], labels: Mapping[tuple[int, int], str]) -> str:
    """A tree as text. `labels` names each span (start, extra words), and may hold empty names.

    >>> bracketed(["the", "dog", "ran"], {(0, 2): "S", (0, 1): ""})
    '(S (the dog) ran)'
    """
    parts = list(words)
    for start, extra in sorted(labels, key=lambda span: span[1]):
        parts[start] = f"({labels[start, extra]} ".replace("( ", "(") + parts[start]
        parts[start + extra] += ")"
    return " ".join(parts)
