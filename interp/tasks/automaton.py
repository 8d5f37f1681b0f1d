"""Tracking the state or the output of a finite machine."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from pydantic import Field, NonNegativeFloat, ValidationInfo, field_validator, model_validator
from torch import Tensor

from interp.automata import Machine, catalogue
from interp.core.limits import unknown
from interp.tasks import words
from interp.tasks.batch import NO_TARGET, Batch, Variable
from interp.tasks.pairs import Pairs, others, search_pairs
from interp.tasks.task import MAX_LENGTH, BadString, Outputs, Task, Text, symbol_ids

Ids = Int[Tensor, "batch pos"]


class Automaton(Task):
    """Read `length` random symbols and give the machine's state after each.

    `machine` is a `Machine` or a catalogue name. With `predict="output"` the target is the
    machine's output instead, which for a DFA is whether it accepts the prefix. With "membership"
    a sequence is a start token and `min_length` to `length` symbols, with one label at its end.

    `weights` are the odds of the symbols, as a list or by name. For a DFA, `members` is the share
    of strings that are accepted ("membership") or start with an accepted word ("output"). `legal`
    is a DFA that inputs must not lead into a dead state. `scratchpad` puts the state, as a token,
    between each symbol and the next.

    >>> Automaton("parity").encode(["1101"]).targets
    tensor([[1, 0, 0, 1]])
    """

    machine: Machine
    length: int = Field(100, ge=1, le=MAX_LENGTH)
    predict: Literal["state", "output", "membership"] = "state"
    weights: tuple[NonNegativeFloat, ...] | None = None
    scratchpad: bool = False
    legal: Machine | None = None
    members: float = Field(0.5, ge=0, le=1)
    min_length: int = Field(0, ge=0)

    @field_validator("machine", "legal", mode="before")
    @classmethod
    def _by_name(cls, machine: Any) -> Any:
        if isinstance(machine, Path) or (isinstance(machine, str) and machine.endswith(".dot")):
            raise ValueError(f"Read the file first: ip.Machine.read({str(machine)!r:.200}).")
        return catalogue(machine) if isinstance(machine, str) else machine

    @field_validator("weights", mode="before")
    @classmethod
    def _by_symbol(cls, weights: Any, info: ValidationInfo) -> Any:
        if not isinstance(weights, Mapping) or "machine" not in info.data:
            return weights
        alphabet, named = info.data["machine"].alphabet, {str(a): w for a, w in weights.items()}
        for symbol in named.keys() - set(alphabet):
            raise unknown("symbol", symbol, alphabet)
        if missing := [symbol for symbol in alphabet if symbol not in named]:
            raise ValueError(f"Give every symbol a weight: {missing[0]!r} has none.")
        return [named[symbol] for symbol in alphabet]

    @model_validator(mode="after")
    def _check(self) -> Self:
        alphabet, legal, membership = self.machine.alphabet, self.legal, self._membership
        if self.weights is not None and (
            len(self.weights) != len(alphabet) or not any(self.weights)
        ):
            raise ValueError(
                f"weights needs {len(alphabet)} numbers, one per symbol, not all zero."
            )
        if self.scratchpad and self.predict != "state":
            raise ValueError('A scratchpad holds states, so it needs predict="state".')
        if membership and (self.machine.kind != "dfa" or legal is not None):
            raise ValueError('predict="membership" needs a DFA, and takes no `legal`.')
        if legal is not None and (legal.kind != "dfa" or legal.alphabet != alphabet):
            raise ValueError(f"legal must be a DFA over {' '.join(alphabet)}, in that order.")
        if self.min_length > self.length * membership:
            raise ValueError('min_length needs predict="membership", and cannot exceed length.')
        return self

    @property
    def _membership(self) -> bool:
        return self.predict == "membership"

    @property
    def _follows_language(self) -> bool:
        return self.predict != "state" and self.machine.kind == "dfa" and self.legal is None

    @property
    def draws_on_host(self) -> bool:  # type: ignore[override]
        """Words of a language are drawn a symbol at a time, which would leave a GPU idle."""
        return self._follows_language or self.legal is not None

    @property
    def vocabulary(self) -> tuple[str, ...]:  # type: ignore[override]
        alphabet = self.machine.alphabet
        if self.scratchpad:
            return (*alphabet, *(f"[{state}]" for state in self.machine.state_names))
        return (*alphabet, "<s>") if self._membership else alphabet

    @property
    def classes(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.machine.state_names if self.predict == "state" else self.machine.output_names

    @property
    def variables(self) -> dict[str, Variable]:  # type: ignore[override]
        states = self.machine.state_names
        return {
            "state": Variable("class", "The state after the latest symbol", states),
            "previous_state": Variable("class", "The state before it", states),
        }

    def default_model(self) -> dict[str, Any]:
        return {"n_layers": 2, "d_model": 64, "n_heads": 4}

    def default_recipe(self) -> dict[str, Any]:
        return {"steps": 3000, "batch_size": 32, "lr": 1e-2}

    def easier(self, **settings: int) -> Self:
        """A shorter task lowers `min_length` if it no longer fits."""
        fits = self.min_length <= settings.get("length", self.length)
        return self.replace(**(settings if fits else {"min_length": 0, **settings}))

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        if not self._follows_language:
            return self._from_symbols(self._symbols(n, rng))
        member = torch.rand(n, 1, generator=rng, device=rng.device) < self.members
        if not self._membership:
            inside = self._words("accept", n, rng)[0] if self.members else 0
            return self._from_symbols(torch.where(member, inside, self._symbols(n, rng)))
        (inside, size), (outside, other) = (self._words(g, n, rng) for g in ("accept", "reject"))
        near, near_size, use = words.near_misses(self.machine, inside, size, self.min_length, rng)
        use &= torch.rand(n, generator=rng, device=rng.device) < 2 / 3
        symbols = inside.where(member, near.where(use[:, None], outside))
        return self._from_symbols(symbols, size.where(member[:, 0], near_size.where(use, other)))

    def _symbols(self, n: int, rng: torch.Generator) -> Ids:
        shape = (n, self.length)
        if self.legal is not None:
            guide = words.guide(self.legal, "alive", self.weights, self.length)
            if not len(guide.sizes(self.length)):
                raise ValueError(f"No input of {self.length} symbols is legal.")
            return guide.draw(torch.full((n,), self.length), self.length, rng)
        if self.weights is None:
            return torch.randint(
                len(self.machine.alphabet), shape, generator=rng, device=rng.device
            )
        odds = torch.tensor(self.weights).to(rng.device, non_blocking=True)
        return torch.multinomial(odds, n * self.length, True, generator=rng).view(shape)

    def _words(
        self, verdict: str, n: int, rng: torch.Generator, longest: bool = False
    ) -> tuple[Ids, Int[Tensor, " batch"]]:
        """Symbols whose first `size` get this verdict, with all possible sizes equally likely."""
        guide = words.guide(self.machine, verdict, self.weights, self.length)
        if not len(sizes := guide.sizes(self.min_length)):
            raise ValueError(
                f"The machine does not {verdict} any string of {self.min_length} to {self.length} "
                "symbols" + (" with these weights." if self.weights else ".")
            )
        size = words.choose(sizes[-1:] if longest else sizes, n, rng)
        return guide.draw(size, self.length, rng), size

    def _lay_out(self, symbols: Ids) -> Ids:
        """The inputs that present these symbols."""
        first = len(self.machine.alphabet)
        if self.scratchpad:
            return torch.stack([symbols, self.machine.run(symbols) + first], 2).flatten(1)[:, :-1]
        return F.pad(symbols, (1, 0), value=first) if self._membership else symbols

    def _from_symbols(self, symbols: Ids, size: Int[Tensor, " batch"] | None = None) -> Batch:
        inputs = self._lay_out(symbols).contiguous()
        if size is None:
            return self._batch(inputs, torch.ones_like(inputs, dtype=torch.bool))
        real = torch.arange(inputs.shape[1], device=inputs.device) <= size[:, None]
        return self._batch(inputs * real, real)

    def _symbol_places(self) -> slice:
        return slice(int(self._membership), None, 1 + self.scratchpad)

    def annotate(self, inputs: Ids, real: Bool[Tensor, "batch pos"]) -> Batch:
        """With a scratchpad the targets follow from the symbols, whatever the state tokens say."""
        if self.scratchpad or self._membership:
            expected = torch.zeros_like(real)
            expected[:, self._symbol_places()] = True
            wrong = real & ((inputs < len(self.machine.alphabet)) != expected)
            for row, position in wrong.nonzero()[:1].tolist():
                other = "a state token" if self.scratchpad else "the start token"
                needed = "a symbol" if expected[row, position] else other
                raise BadString(row, f"needs {needed} at position {position}.", wrong.any(1))
        return self._batch(inputs.where(real, 0), real)

    def _batch(self, inputs: Ids, real: Bool[Tensor, "batch pos"]) -> Batch:
        machine, symbols, mask = self.machine, inputs[:, self._symbol_places()], real
        states = machine.run(symbols)
        if self._membership:
            states = F.pad(states, (1, 0), value=machine.start)
            mask = real & ~F.pad(real[:, 1:], (0, 1))
            targets = machine.emit(inputs, states)
        else:
            targets = states if self.predict == "state" else machine.emit(symbols, states)
        previous = F.pad(states[:, :-1], (1, 0), value=machine.start)
        if self.scratchpad:
            places = torch.arange(inputs.shape[1], device=inputs.device)
            states, previous = states[:, places // 2], previous[:, places // 2]
            targets, mask = states, real & (places % 2 == 0)
        return Batch(inputs, targets, mask, {"state": states, "previous_state": previous}, real)

    def tokenize(self, text: Text) -> list[int]:
        """Only the symbols are typed. The start token or the scratchpad is filled in."""
        alphabet = self.machine.alphabet
        ids = symbol_ids(text, {symbol: id_ for id_, symbol in enumerate(alphabet)})
        return self._lay_out(torch.tensor([ids], dtype=torch.long))[0].tolist()

    def oracle(self, batch: Batch) -> Outputs:
        known = batch.targets.where(batch.targets != NO_TARGET, 0)
        if self._membership:  # the targets of a file are its author's labels
            known = self.machine.emit(batch.inputs, batch.latents["state"])
        return F.one_hot(known, len(self.classes)).float().log()

    def links(self, batch: Batch) -> dict[str, Ids]:
        """The "last write" is the latest symbol that sets the state, whatever came before."""
        writes = [len(set(column)) == 1 for column in zip(*self.machine.transitions, strict=True)]
        if not any(writes):
            return {}
        writes += [False] * (len(self.vocabulary) - len(writes))
        places = torch.arange(batch.inputs.shape[1], device=batch.inputs.device)
        written = torch.tensor(writes, device=places.device)[batch.inputs]
        return {"last write": places.where(written, -1).cummax(1).values.where(batch.real, -1)}

    def draw_pairs(self, variable: str, n: int, rng: torch.Generator) -> Pairs:
        """One symbol differs, at one position in all pairs, and so do the last state and target."""
        if variable != "state":
            raise unknown("minimal pair for the variable", variable, ["state"])
        if len(self.machine.alphabet) < 2:
            raise ValueError("A machine with one symbol has no two inputs of one length.")
        return search_pairs(self._candidates, 1 if self.scratchpad else self.length, n, rng)

    def _candidates(self, back: int, n: int, rng: torch.Generator) -> tuple[Pairs, Tensor]:
        """Pairs with the symbol `back` before the last changed, and which of them are usable."""
        if self._follows_language:
            clean, size = self._words("accept", n, rng, longest=True)
            clean = clean[:, : max(1, int(size[0]))]
        else:
            clean = self._symbols(n, rng)
        at, count = max(0, clean.shape[1] - 1 - back), len(self.machine.alphabet)
        corrupt = clean.clone()
        corrupt[:, at] = others(clean[:, at], count, rng)
        one, other = self._from_symbols(clean), self._from_symbols(corrupt)
        answers, counterfactuals = one.targets[:, -1], other.targets[:, -1]
        usable = answers != counterfactuals
        usable &= one.latents["state"][:, -1] != other.latents["state"][:, -1]
        if self.weights is not None:
            usable &= torch.tensor(self.weights, device=rng.device)[corrupt[:, at]] > 0
        if self.legal is not None:
            alive = torch.from_numpy(words.alive(self.legal)).to(rng.device)
            usable &= alive[self.legal.run(corrupt)[:, -1]]
        note = f"another symbol at position {range(one.mask.shape[1])[self._symbol_places()][at]}"
        return Pairs(one.inputs, other.inputs, answers, counterfactuals, -1, note), usable

    @torch.no_grad()
    def free_run(self, model: Callable[..., Outputs], batch: Batch) -> Batch:
        """The batch with a causal model's own predictions on the scratchpad, and the true targets.

        So `run.evaluate(task.free_run(run.model, batch))` scores it without teacher forcing.
        """
        if not self.scratchpad:
            raise ValueError("Only a task with scratchpad=True feeds predictions back.")
        inputs, memory = batch.inputs.clone(), dict[Any, Any]()
        for at in range(1, inputs.shape[1], 2):
            outputs = model(inputs[:, max(0, at - 2) : at], memory=memory)
            inputs[:, at] = outputs[:, -1].argmax(1) + len(self.machine.alphabet)
        return self.annotate(inputs, batch.real).mark_padding(None)
