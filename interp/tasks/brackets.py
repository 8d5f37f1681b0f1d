"""What the bracket tasks share: spellings, depth profiles, and the stack without a loop."""

import functools
import itertools
import string

import torch
from jaxtyping import Bool, Int
from pydantic import Field
from torch import Tensor

from interp.tasks.batch import Batch
from interp.tasks.task import MAX_LENGTH, Task, Text, symbol_ids

START, END, PAD = "<s>", "</s>", "<pad>"
Ids = Int[Tensor, "batch pos"]


class Brackets(Task):
    """A task on k kinds of bracket. Ids run openers, closers, start, end, pad."""

    k: int = Field(8, ge=1, le=702)
    depth: int = Field(10, ge=1, le=1000)
    length: int = Field(128, ge=2, le=MAX_LENGTH)

    @property
    def vocabulary(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*_brackets(self.k), START, END, PAD)

    @property
    def start_id(self) -> int:
        """The token that opens every sequence."""
        return 2 * self.k

    @property
    def end_id(self) -> int:
        """The token that ends a whole string."""
        return 2 * self.k + 1

    @property
    def pad_id(self) -> int:  # type: ignore[override]
        return 2 * self.k + 2

    def tokenize(self, text: Text) -> list[int]:
        ids = symbol_ids(text, _spellings(self.k))
        return ids if ids[:1] == [self.start_id] else [self.start_id, *ids]

    def links(self, batch: Batch) -> dict[str, Ids]:
        """The opener that the next closer must match, and the one that a closer has just closed."""
        inputs, match = batch.inputs, batch.latents["match"]
        match = match.where(batch.real & (match > 0), -1)
        closes = batch.real & (inputs >= self.k) & (inputs < self.start_id)
        return {"matching bracket": match, "closed bracket": match.roll(1, 1).where(closes, -1)}

    def moves(self, inputs: Ids, real: Bool[Tensor, "batch pos"]) -> Ids:
        """1 at an opener, -1 at a closer, and 0 elsewhere."""
        return torch.where(inputs < self.k, 1, -1) * (real & (inputs < self.start_id))

    def random_kinds(self, like: Ids, rng: torch.Generator) -> Ids:
        """A kind of bracket for each position."""
        return torch.randint(self.k, like.shape, generator=rng, device=rng.device)

    def spell(self, depth: Ids, kinds: Ids) -> tuple[Ids, Ids]:
        """The legal tokens with a depth profile, and the position of the innermost open bracket.

        An opener takes its kind from `kinds`. Position 0 is the start token.
        """
        opens = depth.diff(dim=1, prepend=depth[:, :1]) > 0
        match = innermost(depth, opens)
        tokens = torch.where(opens, kinds, kinds.gather(1, match.roll(1, 1)) + self.k)
        tokens[:, 0] = self.start_id
        return tokens, match


def fold(walk: Ids, limit: int | Int[Tensor, "batch 1"]) -> Ids:
    """A free walk folded into [0, limit]: forced to turn at both ends, and fair between them."""
    return limit - (walk % (2 * limit) - limit).abs()


def free_walk(n: int, positions: int, rng: torch.Generator) -> Ids:
    """Fair walks of steps 1 and -1 that are at 0 in position 0."""
    moves = torch.randint(2, (n, positions), generator=rng, device=rng.device) * 2 - 1
    moves[:, 0] = 0
    return moves.cumsum(1)


def bridge(steps: Int[Tensor, "batch 1"], positions: int, rng: torch.Generator) -> Ids:
    """Fair walks that are at 0 in position 0, and again from an even number of `steps` on."""
    places = torch.arange(positions, device=rng.device)
    moving = (places > 0) & (places <= steps)
    keys = torch.rand(moving.shape, generator=rng, device=rng.device).where(moving, 2)
    ups = torch.zeros_like(moving).scatter_(1, keys.argsort(1), places < steps // 2)
    return (torch.where(ups, 1, -1) * moving).cumsum(1)


def innermost(depth: Ids, opens: Bool[Tensor, "batch pos"]) -> Ids:
    """The position of the innermost open bracket after each token, or 0.

    It is the latest opener that led to the present depth. With the positions sorted by depth,
    every run above depth 0 starts with an opener, so a running maximum finds it.
    """
    order = depth.int().sort(dim=1, stable=True).indices
    places = torch.arange(depth.shape[1], device=depth.device)
    latest = (opens.gather(1, order) * places).cummax(1).values
    return torch.empty_like(order).scatter_(1, order, order.gather(1, latest))


def _names(k: int) -> list[str]:
    """a, ..., z, aa, bb, ..."""
    letters = (letter * n for n in itertools.count(1) for letter in string.ascii_lowercase)
    return list(itertools.islice(letters, k))


@functools.cache
def _brackets(k: int) -> tuple[str, ...]:
    """The four brackets of a keyboard, then lettered ones: (e and e), (f and f), ..."""
    names = _names(k)[4:]
    openers = [*"([{<"[:k], *(f"({name}" for name in names)]
    return (*openers, *")]}>"[:k], *(f"{name})" for name in names))


@functools.cache
def _spellings(k: int) -> dict[str, int]:
    """Every way to write each token: ours, Yao's "(a a) END" and FLaRe's "(0 )0"."""
    ours = [*_brackets(k), START, END]
    yao = [f"({name}" for name in _names(k)] + [f"{name})" for name in _names(k)] + ["START", "END"]
    flare = [f"{bracket}{kind}" for bracket in "()" for kind in range(k)]
    return {symbol: id_ for spelling in (ours, yao, flare) for id_, symbol in enumerate(spelling)}
