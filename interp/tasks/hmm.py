"""Next-token prediction on a mixture of hidden Markov models."""

import dataclasses
import functools
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from pydantic import Discriminator, Field, Tag, model_validator
from torch import Tensor

from interp.core.limits import require_count, require_memory, unknown
from interp.core.seeds import stream
from interp.tasks import ginc
from interp.tasks.batch import NO_TARGET, Batch, Score, Variable, next_tokens
from interp.tasks.markov import HMM, Mixture, Tokens, require_distribution
from interp.tasks.pairs import Pairs, search_pairs
from interp.tasks.task import MAX_LENGTH, BadString, Outputs, Task, Text

START = "<s>"
SHIFTS = ("standard", "unseen concepts")
MAX_COUNT = 4096  # of concepts, and of symbols
MAX_CHANCES = 2**24  # in all the tables of a mixture
QUERY = 2  # the symbols that the two sides of a pair share
_GENERATED = ("entities", "properties", "noise", "seed", "first_concept")
_COUNT_OR_LIST = Discriminator(lambda value: "list" if hasattr(value, "__iter__") else "count")
_Count = Annotated[int, Field(ge=1, le=MAX_COUNT), Tag("count")]
_HMMs = Annotated[tuple[HMM, ...], Field(min_length=1, max_length=MAX_COUNT), Tag("list")]
_Names = Annotated[tuple[str, ...], Tag("list")]


class HMMMixture(Task):
    """Each sequence is a start token and the symbols of one hidden Markov model, its concept.

    With a number of `concepts`, they are random ones as in Xie et al. (2022). A state is one of the
    `entities` with one of the `properties`, and emits one of the `symbols`, of which the first is
    the delimiter "/". A share `noise` of moves is uniform. `seed` fixes what each state emits and
    an endless list of concepts, which is read from `first_concept`.

    `concepts` can also list your own HMMs, as dicts of `start` [state], `transitions`
    [state, state] and `emissions` [state, symbol]. Then `symbols` names the symbols, and
    `delimiter` the one that parts the examples of a prompt. `prior` weighs the concepts.

    >>> coins = [{"start": [1], "transitions": [[1]], "emissions": [[p, 1 - p]]} for p in (.2, .8)]
    >>> HMMMixture(coins, symbols=["H", "T"]).encode("H").latents["posterior"]
    tensor([[[0.5000, 0.5000],
             [0.2000, 0.8000]]])
    """

    concepts: Annotated[_Count | _HMMs, _COUNT_OR_LIST] = 8
    length: int = Field(128, ge=1, le=MAX_LENGTH)
    symbols: Annotated[_Count | _Names, _COUNT_OR_LIST] | None = None
    prior: tuple[float, ...] | None = None
    delimiter: str | None = None
    entities: int = Field(4, ge=1)
    properties: int = Field(6, ge=2)
    noise: float = Field(0.2, ge=0, le=1)
    seed: int = Field(0, ge=0)
    first_concept: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = self._symbols
        if isinstance(self.concepts, int):
            most = self.entities * (self.properties - 1) + 1
            if not 2 <= len(names) <= most:
                raise ValueError(
                    f"These entities and properties can emit 2 to {most} symbols, not {len(names)}."
                )
            if self.delimiter not in (None, names[0]):
                raise ValueError("The delimiter of random concepts is their first symbol.")
        else:
            for name in _GENERATED:
                if getattr(self, name) != type(self).model_fields[name].default:
                    raise ValueError(f"{name} shapes random concepts, but these are given.")
            for index, hmm in enumerate(self.concepts):
                if (width := len(hmm.emissions[0])) != len(names):
                    raise ValueError(f"Concept {index} emits {width} symbols, not {len(names)}.")
        if len({*names, START, ""}) != len(names) + 2:
            raise ValueError(f"The symbols must differ, and none can be empty or {START}.")
        if self.delimiter is not None and self.delimiter not in names:
            raise unknown("symbol", self.delimiter, names)
        if self.prior is not None:
            require_distribution("prior", self.prior, self._count)
        if (size := self._count * self._states * (self._states + len(names))) > MAX_CHANCES:
            raise ValueError(
                f"{self._count:,} concepts of {self._states:,} states hold {size:,} probabilities, "
                f"and the limit is {MAX_CHANCES:,}."
            )
        return self

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        shown = dict(super().__repr_args__())
        if isinstance(self.concepts, int):
            return list(shown.items())
        shown["concepts"] = f"{self._count} given"
        return [(name, value) for name, value in shown.items() if name not in _GENERATED]

    @property
    def _count(self) -> int:
        return self.concepts if isinstance(self.concepts, int) else len(self.concepts)

    @property
    def _states(self) -> int:
        if isinstance(self.concepts, int):
            return self.entities * self.properties
        return max(len(hmm.start) for hmm in self.concepts)

    @property
    def _symbols(self) -> tuple[str, ...]:
        if isinstance(self.symbols, tuple):
            return self.symbols
        if isinstance(self.concepts, int):
            usual = (self._states - self.entities + 3) // 2  # two states for each letter
            return ginc.names(self.symbols or min(usual, MAX_COUNT))
        return tuple(map(str, range(self.symbols or len(self.concepts[0].emissions[0]))))

    @property
    def vocabulary(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self._symbols, START)

    @property
    def variables(self) -> dict[str, Variable]:  # type: ignore[override]
        concepts = [str(self.first_concept + index) for index in range(self._count)]
        states = [str(state) for state in range(self._states)]
        if isinstance(self.concepts, int):
            states = [f"e{e}p{p}" for e in range(self.entities) for p in range(self.properties)]
        return {
            "concept": Variable("class", "The HMM behind the sequence", concepts, causal=False),
            "posterior": Variable("simplex", "The chance of each concept, so far", concepts),
            "state": Variable("class", "The state that emits next", states, causal=False),
            "belief": Variable("simplex", "The chance of each such state, so far", states),
        }

    def default_model(self) -> dict[str, Any]:
        return {"n_layers": 3, "d_model": 64, "n_heads": 4, "positions": "rotary"}

    def default_recipe(self) -> dict[str, Any]:
        return {"steps": 4400, "batch_size": 24, "lr": 2e-2}

    def mixture(self, device: torch.device | str = "cpu") -> Mixture:
        """The `prior`, `start`, `transitions` and `emissions` as tensors, concept by concept.

        >>> HMMMixture().mixture().transitions.shape
        torch.Size([8, 24, 24])
        """
        return _mixture(self, torch.device(device))

    def unseen(self) -> Self:
        """The task with as many new concepts, whose states emit the same symbols.

        >>> HMMMixture(3).unseen().variables["concept"].classes
        ['3', '4', '5']
        """
        if not isinstance(self.concepts, int):
            raise ValueError(
                "Only random concepts have unseen ones. Make a second HMMMixture with the same "
                "symbols, and use its samples or prompts."
            )
        return self.replace(first_concept=self.first_concept + self.concepts)

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        mixture = self.mixture(rng.device)
        concepts = mixture.concepts(n, rng)
        tokens, states = mixture.walk(concepts, self.length, rng)
        inputs = self._started(tokens[:, :-1])
        return Batch(inputs, tokens, latents=self._hidden(concepts, states) | self._known(inputs))

    def require_room(self, n: int, what: str, way_out: str) -> None:
        """By arithmetic, since even one long sequence takes seconds to draw."""
        each = self.length * (self._count + self._states + len(self._symbols) + 16)
        size = 12.0 * n * (each + 4 * self._count * self._states)
        require_memory(size, torch.device("cpu"), what, way_out)

    def prompts(
        self, n: int, seed: int = 0, shift: str = "standard", *, example_length: int = 5
    ) -> Batch:
        """n few-shot prompts: independent examples of one concept, each ended by the delimiter.

        Only the last symbol of each example is scored. Its target is the true concept's likeliest
        symbol after the example's others, and the latent "examples" counts the examples before it.
        `shift` can be "unseen concepts". The oracle goes on reading a prompt as one sequence.

        >>> batch = HMMMixture(length=12).prompts(1, example_length=3)
        >>> batch.mask[0].nonzero()[:, 0], batch.latents["examples"][batch.mask]
        (tensor([ 2,  6, 10]), tensor([0, 1, 2]))
        """
        require_count("n", n)
        require_count("example_length", example_length, least=2)
        if shift not in SHIFTS:
            raise unknown("shift", shift, SHIFTS)
        if shift != "standard":
            return self.unseen().prompts(n, seed, example_length=example_length)
        if example_length > self.length:
            raise ValueError(f"An example of {example_length} does not fit length={self.length}.")
        self.require_room(n, f"Drawing {n:,} prompts", "Ask for fewer.")
        delimiter, fresh = self._examples()
        rng, period = stream(seed, "prompts"), example_length + 1
        count = (self.length + 1) // period
        concepts = fresh.concepts(n, rng)
        each = concepts.repeat_interleave(count)
        tokens, states = fresh.walk(each, period, rng)
        tokens[:, -1] = delimiter
        labels = fresh.predict(tokens[:, : example_length - 1], each)[:, -1].argmax(1)

        size = count * period - 1  # the last input is the last example's last symbol but one
        inputs, places = self._started(tokens.view(n, -1))[:, :size], torch.arange(size)
        mask = (places % period == example_length - 1).repeat(n, 1)
        targets = torch.full_like(inputs, NO_TARGET).masked_scatter(mask, labels)
        try:
            latents = self.annotate(inputs, torch.ones_like(mask)).latents
        except BadString as error:
            raise ValueError(
                f"Prompt {error.row} {error.fault} Prompts need concepts in which the delimiter "
                "can follow any example, and any example can follow the delimiter."
            ) from None
        latents |= self._hidden(concepts, states.view(n, -1)[:, :size])
        latents["examples"] = (places // period).repeat(n, 1)
        return self.with_legend(Batch(inputs.contiguous(), targets, mask, latents))

    def _examples(self) -> tuple[int, Mixture]:
        """The delimiter's id, and the concepts started in states that emit other symbols."""
        if self.delimiter is None and not isinstance(self.concepts, int):
            raise ValueError("Prompts need a symbol between examples: name it with delimiter=.")
        delimiter, mixture = self._symbols.index(self.delimiter or self._symbols[0]), self.mixture()
        start = mixture.start * (mixture.emissions[..., delimiter] < 1)
        for concept in (start.sum(1) == 0).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"Concept {concept} always starts with the delimiter, and no example can."
            )
        return delimiter, dataclasses.replace(mixture, start=start / start.sum(1, keepdim=True))

    def _started(self, tokens: Tokens) -> Tokens:
        return F.pad(tokens, (1, 0), value=len(self._symbols))

    def _hidden(self, concepts: Int[Tensor, " batch"], states: Tokens) -> dict[str, Tensor]:
        return {"concept": concepts[:, None].repeat(1, states.shape[1]), "state": states}

    def _known(self, inputs: Tokens) -> dict[str, Tensor]:
        posterior, belief = self.mixture(inputs.device).infer(inputs[:, 1:])
        return {"posterior": posterior, "belief": belief}

    def tokenize(self, text: Text) -> list[int]:
        """The start token is filled in."""
        ids, start = super().tokenize(text), len(self._symbols)
        return ids if ids[:1] == [start] else [start, *ids]

    def annotate(self, inputs: Tokens, real: Bool[Tensor, "batch pos"]) -> Batch:
        """Text does not reveal its concept or states, so the latents are the two posteriors."""
        inputs = self._checked(inputs, real)
        latents = self._known(inputs)
        latents = {name: self._possible(value, inputs, real) for name, value in latents.items()}
        return Batch(inputs, next_tokens(inputs, real), real, latents, real)

    def oracle(self, batch: Batch) -> Outputs:
        """The exact posterior predictive under this task's concepts, whatever made the inputs."""
        inputs = self._checked(batch.inputs, batch.real)
        ideal = self.mixture(inputs.device).predict(inputs[:, 1:])
        return F.pad(self._possible(ideal, inputs, batch.real), (0, 1), value=-torch.inf)

    def _checked(self, inputs: Tokens, real: Bool[Tensor, "batch pos"]) -> Tokens:
        """The inputs with zeros for padding."""
        start, first = len(self._symbols), torch.arange(real.shape[1], device=real.device) == 0
        wrong = real & torch.where(first, inputs != start, (inputs < 0) | (inputs >= start))
        for row, position in wrong.nonzero()[:1].tolist():
            needed = "a symbol" if position else "the start token"
            raise BadString(row, f"needs {needed} at position {position}.", wrong.any(1))
        return inputs.where(real, 0)

    def _possible(self, inferred: Tensor, inputs: Tokens, real: Tensor) -> Tensor:
        """What was inferred, with zeros for padding, unless no concept can emit some input."""
        wrong = real & inferred[..., 0].isnan()
        for row, at in wrong.nonzero()[:1].tolist():
            symbol = self.vocabulary[inputs[row, at]]
            fault = f"is impossible: no concept can emit {symbol!r} at position {at}."
            raise BadString(row, fault, wrong.any(1))
        return inferred.masked_fill(~real[..., None], 0)

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Score]:
        """The KL divergence from Bayes in nats, and the accuracy."""
        return {"kl": self.divergence(outputs, batch), **super().metrics(outputs, batch)}

    def draw_pairs(self, variable: str, n: int, rng: torch.Generator) -> Pairs:
        """Sequences of two concepts that end in the same symbols, with Bayes's likeliest next."""
        if variable not in ("concept", "posterior"):
            raise unknown("minimal pair for the variable", variable, ["concept", "posterior"])
        try:
            return search_pairs(self._candidates, 1, n, rng)
        except ValueError:
            raise ValueError(
                f"At length {self.length}, two sequences that end alike almost never point to "
                "different concepts and different next symbols."
            ) from None

    def _candidates(self, _: int, n: int, rng: torch.Generator) -> tuple[Pairs, Tensor]:
        mixture, shared = self.mixture(rng.device), max(0, min(QUERY, self.length - 2))
        concepts = mixture.concepts(2 * n, rng)
        tokens = mixture.walk(concepts, self.length, rng)[0][:, :-1]
        cut = self.length - 1 - shared
        tokens[n:, cut:] = tokens[:n, cut:]
        surest, likeliest = mixture.infer(tokens)[0][:, -1].max(1)
        answers = mixture.predict(tokens)[:, -1].argmax(1)
        usable = ((likeliest == concepts) & (surest > 0.5)).view(2, n).all(0)
        usable &= (concepts[:n] != concepts[n:]) & (answers[:n] != answers[n:])
        note = f"all but the last {shared} symbols come from another concept"
        inputs = self._started(tokens)
        return Pairs(inputs[:n], inputs[n:], answers[:n], answers[n:], -1, note), usable


@functools.lru_cache(maxsize=8)
def _mixture(task: HMMMixture, device: torch.device) -> Mixture:
    if isinstance(task.concepts, int):
        numbers = range(task.first_concept, task.first_concept + task.concepts)
        sizes = task.entities, task.properties, len(task._symbols)
        return Mixture.of(ginc.concepts(numbers, *sizes, task.noise, task.seed), task.prior, device)
    hmms = [(hmm.start, hmm.transitions, hmm.emissions) for hmm in task.concepts]
    return Mixture.of(hmms, task.prior, device)
