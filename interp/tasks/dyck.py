"""Next-token prediction on bracket strings of bounded depth."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from pydantic import Field, model_validator
from torch import Tensor

from interp.core.limits import require_memory, unknown
from interp.tasks import yao
from interp.tasks.batch import Batch, Score, Variable, next_tokens
from interp.tasks.brackets import Brackets, Ids, bridge, fold, free_walk, innermost
from interp.tasks.pairs import Pairs, others
from interp.tasks.task import Outputs, Text, refuse_faults

CONFIDENCE = 0.8  # the share that the right closer needs among all closers (Yao et al. 2021)
SIZES = 16  # batches of whole strings come in at most this many lengths


class Dyck(Brackets):
    """Dyck-(k, depth): k kinds of bracket, nested at most `depth` deep.

    A sequence is a start token and then brackets, `length` tokens in all. Each bracket opens or
    closes with equal probability where both are allowed. Ids run openers, closers, start, end, pad.

    With `complete`, sequences are whole strings as in Yao et al. (2021): at least `min_length`
    brackets and then the end token, at most `length` tokens in all, padded.

    >>> Dyck(k=3, depth=4).encode(["([]{})"]).latents["depth"]
    tensor([[0, 1, 2, 1, 2, 1, 0]])
    """

    complete: bool = False
    min_length: int = Field(1, ge=0)
    members_only = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.complete and self.min_length != 1:
            raise ValueError("min_length applies to whole strings: pass complete=True.")
        if self.complete and self.min_length > self._most:
            raise ValueError(
                f"length={self.length} holds the start token, the end token and at most "
                f"{self._most} brackets, which is fewer than min_length={self.min_length}."
            )
        return self

    @property
    def _most(self) -> int:
        return (self.length - 2) // 2 * 2

    @property
    def longest(self) -> int:  # type: ignore[override]
        return self.length

    @property
    def variables(self) -> dict[str, Variable]:  # type: ignore[override]
        depths = [str(depth) for depth in range(self.depth + 1)]
        tops = [*self.vocabulary[: self.k], "empty"]
        return {
            "depth": Variable("class", "The number of open brackets", depths),
            "top": Variable("class", "The innermost open bracket", tops),
            "match": Variable("real", "Its position, which the next closer matches; 0 if none"),
            "distance": Variable("real", "How many positions back it lies; 0 if none"),
        }

    def default_model(self) -> dict[str, Any]:
        return {"n_layers": 2, "d_model": 64, "n_heads": 4}

    def default_recipe(self) -> dict[str, Any]:
        return {"steps": 2000, "batch_size": 32, "lr": 1e-2}

    def easier(self, **settings: int) -> Self:
        """A shorter task lowers `min_length` if it no longer fits."""
        if self.complete and self.min_length > settings.get("length", self.length) - 3:
            settings = {"min_length": min(self.min_length, 1), **settings}
        return self.replace(**settings)

    @property
    def draws_on_host(self) -> bool:  # type: ignore[override]
        """The width of a batch of whole strings depends on what was drawn."""
        return self.complete

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        if self.complete:
            return self._draw_whole(n, rng)
        # One more token than the inputs, which is the last target.
        choice = torch.randint(2 * self.k, (n, self.length + 1), generator=rng, device=rng.device)
        moves = (choice & 1) * 2 - 1
        moves[:, 0] = 0
        depth = fold(moves.cumsum(1), self.depth)
        tokens, match = self.spell(depth, choice >> 1)
        latents = self._latents(tokens, depth[:, :-1], match[:, :-1])
        return Batch(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous(), latents=latents)

    def _draw_whole(self, n: int, rng: torch.Generator) -> Batch:
        depth, brackets = yao.whole_strings(n, self.depth, self.min_length, self._most, rng)
        step = max(8, math.ceil(self.length / SIZES))
        width = min(self.length, math.ceil((int(brackets.max()) + 2) / step) * step)
        places = torch.arange(width, device=rng.device)
        depth = F.pad(depth, (0, 2))[:, :width] * (places <= brackets)
        tokens, match = self.spell(depth, self.random_kinds(depth, rng))
        tokens = tokens.where(places <= brackets, self.pad_id).scatter(1, brackets + 1, self.end_id)
        return self._batch(tokens, places <= brackets + 1, self._latents(tokens, depth, match))

    def _latents(self, tokens: Ids, depth: Ids, match: Ids) -> dict[str, Ids]:
        distance = (torch.arange(depth.shape[1], device=depth.device) - match) * (depth > 0)
        top = tokens.gather(1, match).clamp(max=self.k)
        return {"depth": depth, "top": top, "match": match, "distance": distance}

    def _batch(self, inputs: Ids, real: Tensor, latents: dict[str, Ids]) -> Batch:
        return Batch(
            inputs, next_tokens(inputs, real), real & (inputs != self.end_id), latents, real
        )

    def annotate(self, inputs: Ids, real: Bool[Tensor, "batch pos"]) -> Batch:
        moves = self.moves(inputs, real)
        depth = moves.cumsum(1)
        latents = self._latents(inputs, depth, innermost(depth.clamp(min=0), moves > 0))
        first = torch.arange(inputs.shape[1], device=inputs.device) == 0
        ends = real & (inputs == self.end_id) & self.complete
        faults = {
            "should be the start token": first & (inputs != self.start_id),
            "is not a bracket": real & ~first & (moves == 0) & ~ends,
            "comes after the end token": real & ~first & ends.roll(1, 1),
            "ends the string while a bracket is open": ends & (depth > 0),
            "closes when nothing is open": depth < 0,
            f"nests deeper than {self.depth}": depth > self.depth,
            "does not match the innermost open bracket": (moves < 0)
            & (inputs - self.k != latents["top"].roll(1, 1)),
        }
        refuse_faults(
            faults,
            lambda row, at, fault: (
                f"is not in Dyck-({self.k},{self.depth}): "
                f"{self.vocabulary[inputs[row, at]]!r} at position {at} {fault}."
            ),
        )
        return self._batch(inputs, real, latents)

    def tokenize(self, text: Text) -> list[int]:
        """A final end token is dropped unless the task is `complete`."""
        ids = super().tokenize(text)
        return ids[:-1] if ids[-1] == self.end_id and not self.complete else ids

    def oracle(self, batch: Batch) -> Outputs:
        """Exact. A whole string outside the limits on length gets the law without those limits."""
        depth, top = batch.latents["depth"], batch.latents["top"]
        law = yao.free_law(self.depth, self.complete).to(depth.device)[depth]
        if self.complete:
            law = self._within_limits(batch, law)
        chances = law.new_zeros(*depth.shape, len(self.vocabulary))
        chances.scatter_(2, top[..., None] + self.k, law[..., yao.CLOSE, None])
        chances[..., : self.k] = law[..., yao.OPEN, None] / self.k
        chances[..., self.end_id] = law[..., yao.STOP]
        return chances.log()

    def _within_limits(self, batch: Batch, law: Tensor) -> Float[Tensor, "batch pos 3"]:
        depth, inputs = batch.latents["depth"], batch.inputs
        size = 12 * self.length * self.depth
        require_memory(size, torch.device("cpu"), "The oracle", "Lower length or depth.")
        table = yao.exact_law(self.depth, self.min_length, self._most).to(depth.device)
        read = torch.arange(depth.shape[1], device=depth.device)
        going = batch.real & (inputs != self.end_id)
        too_long = going & (read + depth > self._most)
        too_short = batch.real & ~going & (read <= self.min_length)
        fits = ~(too_long | too_short).any(1, keepdim=True)
        return table[read.clamp(max=self._most), depth].where((going & fits)[..., None], law)

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Score]:
        """Close-bracket accuracy, wherever a bracket is open, whatever token comes next.

        Whole strings add Yao's three checks that illegal tokens get under 0.2 in all.
        """
        k, depth, mask = self.k, batch.latents["depth"], batch.mask
        shares = outputs[..., k : 2 * k].float().softmax(2)
        right = shares.gather(2, batch.latents["top"].clamp(max=k - 1)[..., None])[..., 0]
        scores = {"close_accuracy": Score(right > CONFIDENCE, mask & (depth > 0))}
        if self.complete:
            chances = outputs.float().softmax(2)
            for name, illegal, where in (
                ("no_close_when_empty", chances[..., k : 2 * k].sum(2), depth == 0),
                ("no_open_when_full", chances[..., :k].sum(2), depth == self.depth),
                ("no_end_when_open", chances[..., self.end_id], depth > 0),
            ):
                scores[name] = Score(illegal < 1 - CONFIDENCE, mask & where)
        return scores

    def draw_pairs(self, variable: str, n: int, rng: torch.Generator) -> Pairs:
        """One token differs, at one position in all pairs, and a balanced stretch follows it."""
        if variable not in ("top", "depth"):
            raise unknown("minimal pair for the variable", variable, ["top", "depth"])
        return self._top_pairs(n, rng) if variable == "top" else self._depth_pairs(n, rng)

    def _top_pairs(self, n: int, rng: torch.Generator) -> Pairs:
        if self.k < 2:
            raise ValueError("With one kind of bracket, the top of the stack cannot change.")
        odd = self.length % 2  # the least depth before the changed opener
        if self.depth == odd:
            raise ValueError("At depth 1 the stack is empty after an odd length: pass an even one.")
        stretch = self.length // 4 * 2 if self.depth > 1 + odd else 0
        at = self.length - 1 - stretch
        before = fold(free_walk(n, at, rng), max(1, self.depth - 2))
        depth = self._with_stretch(before, before[:, -1:] + 1, stretch, rng)
        clean = self.spell(depth, self.random_kinds(depth, rng))[0]
        corrupt = clean.clone()
        corrupt[:, at] = others(clean[:, at], self.k, rng)
        note = f"the innermost open bracket, at position {at}, is of another kind"
        return Pairs(clean, corrupt, clean[:, at] + self.k, corrupt[:, at] + self.k, -1, note)

    def _depth_pairs(self, n: int, rng: torch.Generator) -> Pairs:
        """Depth 2 against an empty stack, where a closer goes from likeliest to illegal."""
        brackets = (self.length - 1) // 2 * 2  # only an even number can leave the stack empty
        if self.depth < 2 or not brackets:
            raise ValueError("Pairs for depth need a depth of at least 2 and a length of 3.")
        stretch = brackets // 4 * 2 if self.depth > 2 else 0
        at = brackets - stretch
        ones = torch.ones(n, 1, dtype=torch.long, device=rng.device)
        before = fold(bridge(ones * (at - 2), at - 1, rng), self.depth)
        depth = self._with_stretch(torch.cat([before, ones], 1), 2 * ones, stretch, rng)
        clean = self.spell(depth, self.random_kinds(depth, rng))[0]
        # If the two openers were of one kind, either would give the answer.
        outer, corrupt = clean[:, at - 1], clean.clone()
        clean[:, at] = kind = others(outer, self.k, rng) if self.k > 1 else outer
        corrupt[:, at] = outer + self.k
        note = f"the opener at position {at} becomes a closer, so depth 2 becomes depth 0"
        return Pairs(clean, corrupt, kind + self.k, kind.clone(), -1, note)

    def _with_stretch(self, before: Ids, level: Ids, steps: int, rng: torch.Generator) -> Ids:
        """A depth profile that goes on to `level`, and is back there after `steps` more."""
        walk = bridge(torch.full_like(level, steps), steps + 1, rng)
        return torch.cat([before, level + fold(walk, (self.depth - level).clamp(min=1))], 1)
