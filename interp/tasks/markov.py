"""Mixtures of hidden Markov models: sampling and exact inference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from pydantic import field_validator, model_validator
from torch import Tensor

from interp.core.config import Config, as_python

TOLERANCE = 1e-4  # of a distribution's sum
FLOOR = 1e-12  # a product of two such chances is far from underflow in float32
_NOTHING = 1e-30  # below every such product
_AT_ONCE = 2**20  # numbers held for one block of positions

Tokens = Int[Tensor, "batch pos"]
States = Float[Tensor, "concept batch state"]


class HMM(Config):
    """A hidden Markov model. It starts in a state, and then emits a symbol and moves, in turn.

    `start` is [state], `transitions` [state, next state] and `emissions` [state, symbol], as lists,
    arrays or tensors. Each row sums to 1.

    >>> HMM(start=[1], transitions=[[1]], emissions=[[0.9, 0.1]]).emissions
    ((0.9, 0.1),)
    """

    start: tuple[float, ...]
    transitions: tuple[tuple[float, ...], ...]
    emissions: tuple[tuple[float, ...], ...]

    @field_validator("*", mode="before")
    @classmethod
    def _from_array(cls, value: Any) -> Any:
        return as_python(value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        states = len(self.start)
        require_distribution("start", self.start, states)
        for name, rows in (("transitions", self.transitions), ("emissions", self.emissions)):
            if len(rows) != states:
                raise ValueError(f"start has {states} states, but {name} has {len(rows)} rows.")
            width = states if name == "transitions" else len(rows[0])
            for index, row in enumerate(rows):
                require_distribution(f"Row {index} of {name}", row, width)
        return self


def require_distribution(what: str, chances: Sequence[float], size: int) -> None:
    """Require `size` probabilities that sum to 1."""
    if len(chances) != size:
        raise ValueError(f"{what} needs {size} probabilities, not {len(chances)}.")
    if min(chances, default=0) < 0:
        raise ValueError(f"{what} holds the negative probability {min(chances):g}.")
    if abs(math.fsum(chances) - 1) > TOLERANCE:
        raise ValueError(f"{what} must sum to 1, not {math.fsum(chances):g}.")


@dataclass(frozen=True, eq=False)
class Mixture:
    """HMMs as float64 tensors on one device. Each is a concept.

    In a mixture that `forgets`, any state can follow any other, so no state's chance can dwindle
    and inference multiplies probabilities. Otherwise it adds logarithms, which is slower.
    """

    prior: Float[Tensor, " concept"]
    start: Float[Tensor, "concept state"]
    transitions: Float[Tensor, "concept state state"]
    emissions: Float[Tensor, "concept state symbol"]
    forgets: bool

    @classmethod
    def of(
        cls, hmms: Sequence[Sequence[Any]], prior: Sequence[float] | None, device: torch.device
    ) -> "Mixture":
        """From each HMM's start, transitions and emissions. Small ones get unreachable states."""
        most, forgets, padded = max(len(hmm[0]) for hmm in hmms), True, []
        for hmm in hmms:
            start, moves, emits = (torch.as_tensor(part, dtype=torch.float64) for part in hmm)
            least = min(moves.min(), start[start > 0].min(), emits[emits > 0].min())
            forgets, extra = forgets and bool(least >= FLOOR), most - len(start)
            moves = F.pad(F.pad(moves, (0, extra)), (0, 0, 0, extra), value=1)
            padded.append(
                (F.pad(start, (0, extra)), moves, F.pad(emits, (0, 0, 0, extra), value=1))
            )
        weights = torch.tensor(prior or [1] * len(hmms), dtype=torch.float64)
        parts = weights, *map(torch.stack, zip(*padded, strict=True))
        weights, start, moves, emits = ((p / p.sum(-1, keepdim=True)).to(device) for p in parts)
        return cls(weights, start, moves, emits, forgets)

    def concepts(self, n: int, rng: torch.Generator) -> Int[Tensor, " n"]:
        """n concepts from the prior."""
        dice = torch.rand(n, generator=rng, device=rng.device, dtype=torch.float64)
        return torch.searchsorted(_cumulative(self.prior), dice, right=True)

    def walk(
        self, concepts: Int[Tensor, " batch"], length: int, rng: torch.Generator
    ) -> tuple[Tokens, Int[Tensor, "batch pos"]]:
        """`length` symbols from each concept, and the states that emit them."""
        shape, size = (2, length, len(concepts), 1), self.start.shape[1]
        dice = torch.rand(shape, generator=rng, device=rng.device, dtype=torch.float64)
        table, first = _cumulative(self.transitions).flatten(0, 1), concepts * size
        chances, path = _cumulative(self.start)[concepts], []
        for die in dice[0]:
            path.append(torch.searchsorted(chances, die, right=True).view(-1))
            chances = table.index_select(0, first + path[-1])
        states = torch.stack(path)
        chances = F.embedding(first + states, _cumulative(self.emissions).flatten(0, 1))
        tokens = torch.searchsorted(chances, dice[1], right=True)[..., 0]
        return tokens.T.contiguous(), states.T.contiguous()

    def infer(
        self, tokens: Tokens
    ) -> tuple[Float[Tensor, "batch pos+1 concept"], Float[Tensor, "batch pos+1 state"]]:
        """After each prefix, the empty one first: the posterior over concepts and next states.

        Both are NaN after a prefix that no concept can emit.
        """
        posteriors, beliefs = [], []
        for log_posterior, states in self._filter(tokens):
            posterior = log_posterior.exp().float()
            posterior = posterior.masked_fill(posterior < FLOOR, 0)  # denormal numbers are slow
            chances = states if self.forgets else states.exp().float()
            posteriors.append(rearrange(posterior, "pos concept batch -> batch pos concept"))
            beliefs.append((posterior[..., None] * chances).sum(1).transpose(0, 1))
        return torch.cat(posteriors, 1), torch.cat(beliefs, 1)

    def predict(
        self, tokens: Tokens, concepts: Int[Tensor, " batch"] | None = None
    ) -> Float[Tensor, "batch pos+1 symbol"]:
        """The log-probability of the next symbol after each prefix, given `concepts` if known."""
        parts = []
        for log_posterior, states in self._filter(tokens, concepts):
            if self.forgets:
                each = (states @ self.emissions.float()).log()
            else:
                each = _log_product(states, self.emissions.log()).float()
            parts.append((log_posterior.float()[..., None] + each).logsumexp(1).transpose(0, 1))
        return torch.cat(parts, 1)

    def _filter(
        self, tokens: Tokens, concepts: Tensor | None = None
    ) -> Iterator[tuple[Float[Tensor, "pos concept batch"], Float[Tensor, "pos ..."]]]:
        """The forward algorithm, in blocks of positions: the log posterior, and the `States`.

        Each concept's states are normalised on their own, so a concept that falls thousands of
        nats behind can still come back. They are logarithms unless the mixture `forgets`.
        """
        step, scale = (_step, Tensor.float) if self.forgets else (_log_step, Tensor.log)
        moves, emits = scale(self.transitions), scale(self.emissions).mT.contiguous()
        states = scale(self.start)[:, None].expand(-1, len(tokens), -1)
        prior = self.prior[:, None].expand(-1, len(tokens))
        if concepts is not None:
            prior = torch.zeros_like(prior).scatter(0, concepts[None], 1)
        evidence = prior.log()[None]
        yield evidence, states[None]
        block = max(1, _AT_ONCE // max(1, states.numel()))
        for at in range(0, tokens.shape[1], block):
            history, totals = [], []
            for token in tokens[:, at : at + block].T.contiguous():
                states, total = step(states, emits.index_select(1, token), moves)
                history.append(states)
                totals.append(total)
            gains = torch.stack(totals)[..., 0].double()
            if self.forgets:
                gains = gains.masked_fill(gains < 2 * _NOTHING, 0).log()
            evidence = (evidence[-1] + gains.cumsum(0)).log_softmax(1)
            yield evidence, torch.stack(history)


def _step(states: States, seen: States, moves: Tensor) -> tuple[States, Tensor]:
    """The chances of the next states once a symbol is seen, and the chance of that symbol."""
    joint = seen.mul_(states)
    total = joint.sum(2, keepdim=True).clamp_(min=_NOTHING)
    return joint.bmm(moves).div_(total), total


def _log_step(states: States, seen: States, moves: Tensor) -> tuple[States, Tensor]:
    """`_step` in logarithms."""
    joint = states + seen
    total = joint.logsumexp(2, keepdim=True)
    return _log_product(joint - total.nan_to_num(neginf=0), moves), total


def _log_product(states: Tensor, matrices: Float[Tensor, "concept state column"]) -> Tensor:
    """log(exp(states) @ exp(matrices)) with no underflow, for a few sequences at a time."""
    rows = max(1, _AT_ONCE // (matrices.numel() * states.shape[:-3].numel()))
    parts = [(some[..., None] + matrices[:, None]).logsumexp(-2) for some in states.split(rows, -2)]
    return torch.cat(parts, -2)


def _cumulative(chances: Tensor) -> Tensor:
    sums = chances.cumsum(-1)
    return sums / sums[..., -1:]
