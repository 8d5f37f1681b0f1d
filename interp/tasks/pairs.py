"""Pairs of inputs that differ in one hidden variable."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from interp.core.seeds import stream

TRIAL, _ENOUGH = 512, 16  # a place for the change needs this many usable pairs in a trial


@dataclass(frozen=True)
class _BoundSampler:
    """A `redraw` function, with a hash of the pairs whose distribution it samples."""

    sample: Callable[[int, int], "Pairs"]
    content_hash: bytes

    def __call__(self, n: int, seed: int) -> "Pairs":
        return self.sample(n, seed)


@dataclass(frozen=True, eq=False, repr=False)
class Pairs:
    """Clean inputs and their corrupt counterparts, aligned position by position.

    The two sides of a pair have one length. Different pairs may be padded, on either side.
    `answers` and `counterfactuals` are the right outputs for each side at position `at`: class ids
    or real values. `redraw(n, seed)` samples new pairs from the same distribution, where that is
    possible. Editing or filtering the pairs changes their distribution, and so removes `redraw`.

    >>> len(Pairs(torch.tensor([[0, 1, 1]]), torch.tensor([[0, 0, 1]])))
    1
    """

    clean: Int[Tensor, "pair pos"] | Float[Tensor, "pair pos d_input"]
    corrupt: Int[Tensor, "pair pos"] | Float[Tensor, "pair pos d_input"]
    answers: Shaped[Tensor, " pair"] | None = None
    counterfactuals: Shaped[Tensor, " pair"] | None = None
    at: int = -1
    corruption: str = "given by the user"
    redraw: Callable[[int, int], "Pairs"] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        clean, corrupt = self.clean, self.corrupt
        if not (isinstance(clean, Tensor) and isinstance(corrupt, Tensor)):
            raise TypeError("Pairs takes two tensors of inputs, such as task.encode(texts).inputs.")
        if clean.shape != corrupt.shape:
            raise ValueError(
                "Clean and corrupt inputs must have the same number and length, "
                f"not {list(clean.shape)} and {list(corrupt.shape)}."
            )
        if clean.ndim != 2 + clean.is_floating_point() or not clean.numel():
            raise ValueError(f"Inputs are [pair, pos] or [pair, pos, d], not {list(clean.shape)}.")
        if not -clean.shape[1] <= self.at < clean.shape[1]:
            raise ValueError(f"The inputs have {clean.shape[1]} positions, so none is {self.at}.")
        sides = self.answers, self.counterfactuals
        if not all(each is None or isinstance(each, Tensor) for each in sides):
            raise TypeError("Answers and counterfactuals are tensors of output ids or real values.")
        shapes = {None if each is None else each.shape for each in sides}
        if shapes not in ({None}, {(len(clean),)}):
            raise ValueError(f"Give answers and counterfactuals together, each [{len(clean)}].")
        if self.redraw is not None and not isinstance(self.redraw, _BoundSampler):
            vars(self)["redraw"] = _BoundSampler(self.redraw, self._hash_content())
        elif not self.can_redraw:
            vars(self)["redraw"] = None

    @property
    def can_redraw(self) -> bool:
        """Whether there is a `redraw`, and the pairs are unchanged since they were given it."""
        sampler = self.redraw
        return isinstance(sampler, _BoundSampler) and sampler.content_hash == self._hash_content()

    def _hash_content(self) -> bytes:
        state = hashlib.blake2b(str(self.at).encode())
        for tensor in (self.clean, self.corrupt, self.answers, self.counterfactuals):
            if tensor is not None:
                state.update(tensor.detach().cpu().double().numpy().tobytes())
        return state.digest()

    def __len__(self) -> int:
        return len(self.clean)

    def __repr__(self) -> str:
        return f"Pairs({len(self)} of length {self.clean.shape[1]}, corruption: {self.corruption})"


def subset(pairs: Pairs, rows: Bool[Tensor, " pair"] | Int[Tensor, " row"]) -> Pairs:
    """Some of the pairs, with their answers."""
    tensors = {name: each for name, each in vars(pairs).items() if isinstance(each, Tensor)}
    kept: dict[str, Any] = {name: each[rows.to(each.device)] for name, each in tensors.items()}
    return replace(pairs, **kept)


def others(ids: Int[Tensor, " pair"], count: int, rng: torch.Generator) -> Int[Tensor, " pair"]:
    """For each id, a different one below `count`, uniformly."""
    return (ids + torch.randint(1, count, ids.shape, generator=rng, device=rng.device)) % count


def search_pairs(
    candidates: Callable[[int, int, torch.Generator], tuple[Pairs, Bool[Tensor, " pair"]]],
    length: int,
    n: int,
    rng: torch.Generator,
) -> Pairs:
    """n usable pairs from `candidates(back, n, rng)`, which changes the input `back` from the end.

    The change goes in the middle, else nearer the end, else nearer the start: the first place that
    gives usable pairs often enough. It does not depend on `rng`, so fresh pairs line up with these.
    """
    halves = [length >> shift for shift in range(1, length.bit_length() + 1)]
    for back in dict.fromkeys([*halves, *(length - 1 - half for half in halves)]):
        if candidates(back, TRIAL, stream(0, "trial", device=rng.device))[1].sum() >= _ENOUGH:
            break
    else:
        raise ValueError("Changing one symbol almost never changes the last answer of this task.")
    parts: list[list[Tensor]] = []
    while sum(len(part[0]) for part in parts) < n:
        pairs, usable = candidates(back, TRIAL, rng)
        assert pairs.answers is not None and pairs.counterfactuals is not None
        sides = pairs.clean, pairs.corrupt, pairs.answers, pairs.counterfactuals
        parts.append([side[usable] for side in sides])
    clean, corrupt, answers, twins = (torch.cat(side)[:n] for side in zip(*parts, strict=True))
    return Pairs(clean, corrupt, answers, twins, pairs.at, pairs.corruption)
