"""Next-token prediction that only the earlier part of the same sequence can help with."""

import string
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from pydantic import Field
from torch import Tensor

from interp.core.limits import unknown
from interp.tasks.batch import Batch, Score, Variable, next_tokens
from interp.tasks.pairs import Pairs
from interp.tasks.task import MAX_LENGTH, Outputs, Task, Text, refuse_faults

Ids = Int[Tensor, "batch pos"]
BREAK = "|"
PAIR_SYMBOLS, PAIR_LENGTH = 5, 8  # what "| a b | c d | a" and its twins need


class Induction(Task):
    """Every sequence has its own random permutation, which gives each symbol its successor.

    Position 0 is a break, "|", and each later one is with probability `breaks`. After a break comes
    any symbol, and after a symbol its successor. So a token is predictable only if its predecessor
    has come before, at a distance that varies between sequences and within each: "a b … a" → "b".
    Ids run symbols, break.

    >>> Induction().encode("a b c | b").latents["source"]
    tensor([[0, 0, 0, 0, 0, 3]])
    """

    symbols: int = Field(26, ge=2, le=10_000)
    length: int = Field(64, ge=4, le=MAX_LENGTH)
    breaks: float = Field(0.125, ge=0, lt=0.5)

    @property
    def vocabulary(self) -> list[str]:  # type: ignore[override]
        letters = string.ascii_lowercase
        names = letters if self.symbols <= len(letters) else map(str, range(self.symbols))
        return [*list(names)[: self.symbols], BREAK]

    @property
    def variables(self) -> dict[str, Variable]:  # type: ignore[override]
        names = self.vocabulary
        return {
            "answer": Variable(
                "class", "What followed this symbol before", [*names[:-1], "unknown"]
            ),
            "predictable": Variable("class", "Whether any symbol has", ["no", "yes"]),
            "previous": Variable("class", "The token before this one", names),
            "source": Variable("real", "Where the answer last followed this symbol; 0 if nowhere"),
            "distance": Variable("real", "How far back this symbol then stood; 0 if nowhere"),
        }

    def default_model(self) -> dict[str, Any]:
        return {"n_layers": 2, "d_model": 48, "n_heads": 3, "attn_only": True}

    def default_recipe(self) -> dict[str, Any]:
        return {"steps": 800, "batch_size": 32, "lr": 1e-2}

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        # One more token than the inputs, which is the last target.
        tokens = self._walk(n, self.length + 1, self.symbols, rng)
        inputs = tokens[:, :-1].contiguous()
        return Batch(inputs, tokens[:, 1:].contiguous(), latents=self._latents(inputs))

    def _walk(self, n: int, length: int, symbols: int, rng: torch.Generator) -> Ids:
        """Sequences of the first `symbols` symbols."""
        places = torch.arange(length, device=rng.device)
        dice = torch.rand(n, length, generator=rng, device=rng.device)
        broken = (dice < self.breaks) | (places == 0)
        since = (places * broken).cummax(1).values
        tokens = torch.randint(symbols, (n, length), generator=rng, device=rng.device)
        tokens, steps = tokens.gather(1, since), places - since - 1
        successor = _shuffled(n, symbols, rng)
        for bit in range(length.bit_length()):  # apply it `steps` times, by repeated squaring
            tokens = successor.gather(1, tokens).where((steps & 1 << bit) > 0, tokens)
            successor = successor.gather(1, successor)
        return tokens.masked_fill(broken, self.symbols)

    def _latents(self, inputs: Ids) -> dict[str, Ids]:
        previous = F.pad(inputs[:, :-1], (1, 0), value=self.symbols)
        followed = F.pad(self._joined(inputs)[:, 1:], (0, 1))
        source = _last_copy(inputs, followed) + 1
        places = torch.arange(inputs.shape[1], device=inputs.device)
        return {
            "answer": inputs.gather(1, source).masked_fill(source == 0, self.symbols),
            "predictable": (source > 0).long(),
            "previous": previous,
            "source": source,
            "distance": (places + 1 - source) * (source > 0),
        }

    def _joined(self, inputs: Ids) -> Bool[Tensor, "batch pos"]:
        """Where a symbol comes straight after a symbol."""
        symbol = inputs != self.symbols
        return symbol & F.pad(symbol[:, :-1], (1, 0))

    def tokenize(self, text: Text) -> list[int]:
        """The first break is added if it is missing."""
        ids = super().tokenize(text)
        return ids if ids[:1] == [self.symbols] else [self.symbols, *ids]

    def annotate(self, inputs: Ids, real: Bool[Tensor, "batch pos"]) -> Batch:
        tokens = inputs.where(real, self.symbols)
        latents, joined = self._latents(tokens), self._joined(tokens)
        expected = latents["answer"].roll(1, 1)
        known, first = expected != self.symbols, torch.arange(real.shape[1]).to(real.device) == 0
        faults = {
            f"should be {BREAK!r}": first & (tokens != self.symbols),
            "is not what followed that symbol before": joined & known & (tokens != expected),
            "followed another symbol before": joined & ~known & (_last_copy(tokens, joined) >= 0),
        }
        refuse_faults(
            faults,
            lambda row, at, fault: (
                f"fits no permutation: {self.vocabulary[inputs[row, at]]!r} at position "
                f"{at} {fault}. Any symbol may follow {BREAK!r}."
            ),
        )
        return Batch(inputs, next_tokens(inputs, real), real, latents, real)

    def oracle(self, batch: Batch) -> Outputs:
        """Exact: a successor not yet seen is any symbol that has not yet followed another."""
        inputs, answer = batch.inputs, batch.latents["answer"][..., None]
        ids = torch.arange(self.symbols, device=inputs.device)
        taken = ((inputs[..., None] == ids) & self._joined(inputs)[..., None]).cumsum(1) > 0
        free = ~taken | ((inputs == self.symbols) | ~batch.real)[..., None]
        possible = free.where(answer == self.symbols, answer == ids)
        chances = (1 - self.breaks) * possible / possible.sum(2, keepdim=True)
        return F.pad(chances, (0, 1), value=self.breaks).log()

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Score]:
        """Accuracy on predictable tokens, and the in-context score of Olsson et al. (2022).

        That is the loss in the last quarter of `length` less the same sequence's mean loss in the
        first eighth. Negative is better.
        """
        predictable = batch.mask & (batch.latents["predictable"] > 0)
        losses, scored = self.loss(outputs, batch)
        places = torch.arange(scored.shape[1], device=scored.device)
        total, count = Score(losses, scored & (places < self.length / 8)).per_sequence()
        return {
            "accuracy": Score(
                outputs.argmax(2) == batch.latents["answer"],
                predictable & (batch.targets != self.symbols),
            ),
            "in_context_score": Score(
                losses - (total / count.clamp(min=1))[:, None],
                scored & (places >= 0.75 * self.length),
            ),
        }

    def links(self, batch: Batch) -> dict[str, Ids]:
        """The latest of the earlier copies, and of the symbols that followed one."""
        source, symbol = batch.latents["source"], batch.real & (batch.inputs != self.symbols)
        return {
            "earlier successor": source.where(source > 0, -1),
            "earlier copy": _last_copy(batch.inputs, symbol).where(symbol, -1),
        }

    def draw_pairs(self, variable: str, n: int, rng: torch.Generator) -> Pairs:
        """Both sides hold "| a b |" and "| c d |" among other symbols, and end with "| a".

        For "answer", b becomes an unused symbol. For "source", the earlier a and c change places,
        so that the answer is d: only what a head matches on differs, and not what it copies.
        """
        if variable not in ("answer", "source"):
            raise unknown("minimal pair for the variable", variable, ["answer", "source"])
        if self.symbols <= PAIR_SYMBOLS or self.length < PAIR_LENGTH:
            raise ValueError(f"Pairs need {PAIR_SYMBOLS + 1} symbols and length {PAIR_LENGTH}.")
        a, b, c, d, unused = range(self.symbols - PAIR_SYMBOLS, self.symbols)
        stop, gap = self.symbols, (self.length - PAIR_LENGTH) // 3
        one, other = gap + 1, 2 * gap + 4
        sides = self._walk(n, self.length, a, rng).repeat(2, 1, 1)
        for start, ids in (one, [a, b, stop]), (other, [c, d, stop]), (self.length - 1, [a]):
            sides[..., start - 1 : start + len(ids)] = sides.new_tensor([stop, *ids])
        if variable == "answer":
            sides[1, :, one + 1], twin = unused, unused
            note = f"the symbol that followed the last one, at position {one + 1}, is another"
        else:
            sides[1, :, one], sides[1, :, other], twin = c, a, d
            note = f"the last symbol's earlier copy moves between positions {one} and {other}"
        answers = sides.new_tensor([b, twin])[:, None, None].expand(2, n, 1)
        names = F.pad(_shuffled(n, self.symbols, rng), (0, 1), value=stop).expand(2, -1, -1)
        both = names.gather(2, torch.cat([sides, answers], 2))
        # Half of the pairs run the other way, so that no position stands for the clean answer.
        turned = torch.rand(n, 1, generator=rng, device=rng.device) < 0.5
        clean, corrupt = both.flip(0).where(turned, both)
        return Pairs(clean[:, :-1], corrupt[:, :-1], clean[:, -1], corrupt[:, -1], -1, note)


def _shuffled(n: int, count: int, rng: torch.Generator) -> Int[Tensor, "n count"]:
    return torch.rand(n, count, generator=rng, device=rng.device).argsort(1)


def _last_copy(ids: Ids, counts: Bool[Tensor, "batch pos"]) -> Ids:
    """The latest earlier position that holds the same id and `counts`, or -1."""
    ordered, order = ids.sort(dim=1, stable=True)
    ranks = torch.arange(ids.shape[1], device=ids.device).where(counts.gather(1, order), -1)
    before = F.pad(ranks.cummax(1).values[:, :-1], (1, 0), value=-1)
    same = (before >= 0) & (ordered.gather(1, before.clamp(min=0)) == ordered)
    return torch.empty_like(order).scatter_(
        1, order, order.gather(1, before.clamp(min=0)).where(same, -1)
    )
