"""Drawing trees of a grammar, exactly conditioned on a range of lengths.

A sentence's length comes first. Then its widest open span is split, again and again, with each
choice weighted by the chance that the parts have the widths required. Nothing is rejected, so the
work is the same for every batch, and a grammar whose trees may grow for ever is no harder.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.tasks.pcfg.binary import Binary, binary

GRAIN = 2**44  # probabilities are whole multiples of its inverse


class Trees(NamedTuple):
    """Sentences. What `words` and `tags` hold past a sentence's length means nothing."""

    lengths: Int[Tensor, " batch"]
    words: Int[Tensor, "batch pos"]
    tags: Int[Tensor, "batch pos"]
    depths: Int[Tensor, "batch pos"]  # how many constituents hold both this word and the next


@dataclass(frozen=True)
class _Choices:
    """Many distributions in one sorted list, so that one search draws from any mix of them."""

    ends: Int[Tensor, " option"]
    outcomes: Int[Tensor, "option field"]

    @classmethod
    def of(cls, device: torch.device, rows: Tensor, weights: Tensor, *fields: Tensor) -> "_Choices":
        """The arguments broadcast. An option belongs to the distribution that `rows` names."""
        rows, weights, *columns = torch.broadcast_tensors(rows, weights, *fields)
        options = weights.nonzero()
        order = options[rows[options.unbind(1)].argsort(stable=True)].unbind(1)
        rows, weights = rows[order], weights[order]
        counts = (weights / rows.bincount(weights)[rows] * GRAIN).long()
        totals = rows.new_zeros(len(rows.bincount())).index_add_(0, rows, counts)
        short_of_end = totals.cumsum(0)[rows] - counts.cumsum(0)
        outcomes = torch.stack([column[order] for column in columns], 1)
        return cls(((rows + 1) * GRAIN - short_of_end).to(device), outcomes.to(device))

    def draw(self, rows: Int[Tensor, " n"], noise: Int[Tensor, " n"]) -> Int[Tensor, "n field"]:
        found = torch.searchsorted(self.ends, noise.add(rows, alpha=GRAIN), right=True)
        return self.outcomes.index_select(0, found)


def by_width(tables: Binary, most: int) -> Float[Tensor, "2 width symbol"]:
    """The chance of yielding exactly 0 (left out), 1, … words, from a chain's top and its bottom.

    >>> by_width(binary("S -> 'a' S [0.5] | 'a' [0.5]"), 3)[0, :, 0].tolist()
    [0.0, 0.5, 0.25, 0.125]
    """
    (left, right), chains = tables.pairs, tables.chains
    found = chains.new_zeros(2, most + 1, len(chains))
    top, bottom = found
    for width in range(1, most + 1):
        parts = (top[1:width, left] * top[1:width, right].flip(0)).sum(0)
        bottom[width] = tables.splits @ parts if width > 1 else tables.words.sum(1)
        top[width] = chains @ bottom[width]
    return found


class Sampler:
    """Draws sentences of `least` to `most` words. A span's state is width * symbols + symbol.

    >>> sampler("S -> 'a' S [0.5] | 'b' [0.5]", 3, 3, torch.device("cpu")).draw(
    ...     1, torch.Generator()
    ... ).words
    tensor([[0, 0, 1]])
    """

    def __init__(self, tables: Binary, least: int, most: int, device: torch.device) -> None:
        self.most, self.size = most, len(tables.owner)
        size, (top, bottom) = self.size, by_width(tables, most)
        choices = functools.partial(_Choices.of, device)
        widths, symbols = torch.arange(most + 1), torch.arange(size)
        self.lengths = choices(widths[:1], top[least:, 0], widths[least:])

        # From a chain's top to its bottom, and whether that makes the span a constituent.
        both = torch.stack([tables.unnamed, tables.named])
        named, upper, lower = both.nonzero().T
        weights = both[named, upper, lower] * bottom[:, lower]
        self.leaves = choices(upper, weights[1], lower, tables.owner[lower])
        self.words = choices(symbols[:, None], tables.words, torch.arange(tables.words.shape[1]))
        # A single word stays as it is, which lets finished sentences idle.
        weights[1] = (upper == lower).double()
        base = widths[:, None] * size
        self.chains = choices(base + upper, weights, base + lower, named)

        # From a chain's bottom to its two parts: where each starts, and its state.
        parent, pair = tables.splits.nonzero().T
        left, right = tables.pairs[:, pair]
        whole, first = torch.tril_indices(most + 1, most + 1, -1)[..., None]
        weights = tables.splits[parent, pair] * top[first, left] * top[whole - first, right]
        parts = first * 0, first, first * size + left, (whole - first) * size + right
        cuts = torch.broadcast_tensors(whole * size + parent, weights, *parts)
        single, zeros = size + symbols, symbols * 0
        idle = single, torch.ones(size), zeros, zeros, single, single
        pieces = zip(cuts, idle, strict=True)
        self.splits = choices(*(torch.cat([many.flatten(), few]) for many, few in pieces))

    def draw(self, n: int, rng: torch.Generator) -> Trees:
        """n sentences on the generator's device, padded to `most` words."""
        noise = torch.randint(GRAIN, (4, self.most, n), generator=rng, device=rng.device)
        states = noise.new_zeros(n, self.most)
        lengths = self.lengths.draw(states[:, 0], noise[0, -1])[:, 0]
        states[:, 0] = lengths * self.size
        starts, chains = [states.new_zeros(n)], [states.new_full((n, 2), self.size)]
        for chain_noise, split_noise in zip(noise[0, :-1], noise[1], strict=False):
            state, start = states.max(1)
            chain = self.chains.draw(state, chain_noise)
            split = self.splits.draw(chain[:, 0], split_noise)
            states.scatter_(1, split[:, :2] + start[:, None], split[:, 2:])
            starts.append(start)
            chains.append(chain)
        first, (state, named) = torch.stack(starts, 1), torch.stack(chains, 1).unbind(2)
        changes = torch.zeros_like(states).scatter_add_(1, first, named)
        changes.scatter_add_(1, first + state // self.size - 1, -named)
        # Padding copies the first word's symbol, since not every symbol can be one word.
        symbols = states.where(states > 0, states[:, :1]).flatten() - self.size
        bottoms, tags = self.leaves.draw(symbols, noise[2].flatten()).T
        words = self.words.draw(bottoms, noise[3].flatten())
        return Trees(lengths, words.view_as(states), tags.reshape(n, -1), changes.cumsum(1))


@functools.lru_cache(maxsize=16)
def sampler(text: str, least: int, most: int, device: torch.device) -> Sampler:
    """The sampler of the grammar in a text, built once for each device."""
    return Sampler(binary(text), least, most, device)
