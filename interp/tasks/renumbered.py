"""A task in the token ids of a model that was trained elsewhere."""

import dataclasses
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import torch
from jaxtyping import Bool, Int
from pydantic import InstanceOf, SerializeAsAny
from torch import Tensor

from interp.core.config import Config
from interp.core.limits import unknown
from interp.core.padding import PADDING_ID
from interp.tasks.batch import NO_TARGET, Batch, Score, Variable
from interp.tasks.brackets import Ids
from interp.tasks.pairs import Pairs
from interp.tasks.task import BadString, Outputs, Task, Text

Names = Mapping[str, int] | Sequence[str | None]  # ids by name, or names in the order of their ids
ABSENT = -1


class Numbering(Config):
    """The model's id for each of a task's tokens and outputs, or -1 where it has none."""

    tokens: tuple[int, ...]
    d_vocab: int
    outputs: tuple[int, ...] | None = None  # None for real values
    d_output: int

    @classmethod
    def of(
        cls, task: Task, ids: Names | None, class_ids: Names | None, d_vocab: int, d_output: int
    ) -> "Numbering":
        """Next-token outputs follow `ids`. What is not given keeps the task's order."""
        if task.vocabulary is None:
            raise ValueError(f"{type(task).__name__} has no tokens, so it takes no ids.")
        tokens = _ids("token", task.vocabulary, ids, d_vocab)
        batch = task.sample(256)
        _require("token", "ids", task.vocabulary, tokens, batch.inputs[batch.real])
        if batch.targets.is_floating_point():
            return cls(tokens=tokens, d_vocab=d_vocab, d_output=d_output)
        names, targets = task.classes or task.vocabulary, batch.targets[batch.mask]
        outputs = [id_ if id_ < d_output else ABSENT for id_ in tokens]
        if task.classes or class_ids is not None:
            outputs = _ids("class", names, class_ids, d_output)
        _require("class", "class_ids", names, outputs, targets[targets != NO_TARGET].long())
        return cls(tokens=tokens, d_vocab=d_vocab, outputs=outputs, d_output=d_output)


def _ids(what: str, names: Sequence[str], given: Names | None, size: int) -> list[int]:
    if given is None:
        return [id_ if id_ < size else ABSENT for id_ in range(len(names))]
    pairs = (
        given.items() if isinstance(given, Mapping) else zip(given, range(len(given)), strict=True)
    )
    found: dict[str, int] = {}
    composed_names = {unicodedata.normalize("NFC", name): name for name in names}
    for name, id_ in (pair for pair in pairs if pair[0] is not None):
        if isinstance(name, str) and name not in names:
            name = composed_names.get(unicodedata.normalize("NFC", name), name)
        if name not in names:
            raise unknown(what, name, names)
        if not isinstance(id_, Integral) or not 0 <= id_ < size:
            raise ValueError(f"The {what} {name!r} has id {id_!r}; the model has 0 to {size - 1}.")
        if name in found or id_ in found.values():
            raise ValueError(f"The {what} {name!r} or its id, {id_}, is given twice.")
        found[name] = int(id_)
    return [found.get(name, ABSENT) for name in names]


def _require(what: str, option: str, names: Sequence[str], ids: list[int], used: Tensor) -> None:
    if lacking := [repr(names[own]) for own in used.unique().tolist() if ids[own] == ABSENT]:
        raise ValueError(
            f"The model has no id for the {what} {', '.join(lacking)}, which the task uses. "
            f"Give it in {option}."
        )


class Renumbered(Task):
    """`task` as a model numbers it. `Run(model, task, ids=...)` makes one.

    Inputs, targets, answers and the oracle are in the model's ids. The task's settings are read
    and replaced as usual. Scores ignore outputs that stand for nothing in the task.

    >>> import interp as ip
    >>> model = ip.Transformer(ip.ModelConfig(d_vocab=2, n_ctx=8))
    >>> task = ip.Run(model, ip.tasks.Automaton("parity", length=8), ids=["1", "0"]).task
    >>> task.encode("110").inputs
    tensor([[0, 0, 1]])
    """

    task: SerializeAsAny[InstanceOf[Task]]
    numbering: Numbering
    draws_on_host = True

    def __getattr__(self, name: str) -> Any:
        if name != "task" and name in type(self.task).model_fields:
            return getattr(self.task, name)
        if name in ("data", "train_data", "test_data"):
            return self.renumber(getattr(self.task, name))
        return super().__getattr__(name)  # type: ignore[misc]

    def __repr__(self) -> str:
        return f"{self.task!r} with the model's ids"

    def replace(self, **changes: Any) -> Self:
        return self._around(self.task.replace(**changes))

    def easier(self, **settings: int) -> Self:
        return self._around(self.task.easier(**settings))

    def _around(self, task: Task) -> Self:
        if (task.vocabulary, task.classes) != (self.task.vocabulary, self.task.classes):
            raise ValueError("That changes the tokens or classes, so the model's ids do not apply.")
        return type(self)(task=task, numbering=self.numbering)

    @property
    def vocabulary(self) -> tuple[str, ...]:  # type: ignore[override]
        return _names(self.task.vocabulary or (), self.numbering.tokens, self.numbering.d_vocab)

    @property
    def classes(self) -> tuple[str, ...] | None:  # type: ignore[override]
        task, numbering = self.task, self.numbering
        if numbering.outputs is None:
            return None
        names = _names(task.classes or task.vocabulary or (), numbering.outputs, numbering.d_output)
        return None if task.classes is None and names == self.vocabulary else names

    @property
    def pad_id(self) -> int | None:  # type: ignore[override]
        id_ = ABSENT if self.task.pad_id is None else self.numbering.tokens[self.task.pad_id]
        return None if id_ == ABSENT else id_

    @property
    def unused_ids(self) -> frozenset[int]:  # type: ignore[override]
        return frozenset(range(self.numbering.d_vocab)) - set(self.numbering.tokens)

    @property
    def variables(self) -> Mapping[str, Variable]:  # type: ignore[override]
        return self.task.variables

    @property
    def longest(self) -> int | None:  # type: ignore[override]
        return self.task.longest

    @property
    def population(self) -> int | None:  # type: ignore[override]
        return self.task.population

    @property
    def training_population(self) -> int | None:
        return self.task.training_population

    def defines(self, method: str) -> bool:
        return self.task.defines(method)

    def default_model(self) -> dict[str, Any]:
        return self.task.default_model()

    def default_recipe(self) -> dict[str, Any]:
        return self.task.default_recipe()

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        return self.renumber(self.task.draw(n, rng))

    def draw_test(self, n: int, rng: torch.Generator) -> Batch:
        return self.renumber(self.task.draw_test(n, rng))

    def sample(self, n: int, seed: int = 0, device: torch.device | str = "cpu") -> Batch:
        return self._renumber_and_mark(self.task.sample(n, seed)).to(device)

    def annotate(self, inputs: Ids, real: Bool[Tensor, "batch pos"]) -> Batch:
        own = self._own_inputs(inputs, real)
        if (stray := own == ABSENT).any():
            row, position = stray.nonzero()[0].tolist()
            fault = f"has id {int(inputs[row, position])}, which is no token of the task."
            raise BadString(row, fault, stray.any(1))
        return self.renumber(self.task.annotate(own, real))

    def encode(self, texts: str | Iterable[Text], labels: Iterable[Any] | None = None) -> Batch:
        return self._renumber_and_mark(self.task.encode(texts, labels))

    def read(self, *args: Any, **kwargs: Any) -> Batch:
        return self._renumber_and_mark(self.task.read(*args, **kwargs))

    def tokenize(self, text: Text) -> list[int]:
        return self._tokens(torch.tensor(self.task.tokenize(text), dtype=torch.long)).tolist()

    def draw_pairs(self, variable: str, n: int, rng: torch.Generator) -> Pairs:
        pairs = self.task.draw_pairs(variable, n, rng)
        changes = {side: self._tokens(getattr(pairs, side)) for side in ("clean", "corrupt")}
        if pairs.answers is not None:
            sides = ("answers", "counterfactuals")
            changes |= {
                side: _lookup(self.numbering.outputs, getattr(pairs, side)) for side in sides
            }
        return dataclasses.replace(pairs, **changes)  # type: ignore[arg-type]

    def links(self, batch: Batch) -> dict[str, Ids]:
        return self.task.links(self._own(batch))

    def get_example_ids(self, batch: Batch) -> Ids | None:
        return self.task.get_example_ids(self._own(batch))

    def select_probe_data(self, batch: Batch, variable: str | None) -> Batch:
        return self.renumber(self.task.select_probe_data(self._own(batch), variable))

    def oracle(self, batch: Batch) -> Outputs:
        return _columns(self.task.oracle(self._own(batch)), self._own_outputs, -torch.inf)

    def loss(self, outputs: Outputs, batch: Batch) -> Score:
        return self.task.loss(_columns(outputs, self.numbering.outputs, -1e9), self._own(batch))

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Score]:
        return self.task.metrics(_columns(outputs, self.numbering.outputs, -1e9), self._own(batch))

    def free_run(self, model: Callable[..., Outputs], batch: Batch) -> Batch:
        """See `Automaton.free_run`."""

        def in_own_ids(inputs: Ids, **options: Any) -> Outputs:
            return _columns(model(self._tokens(inputs), **options), self.numbering.outputs, -1e9)

        return self._renumber_and_mark(self.task.free_run(in_own_ids, self._own(batch)))  # type: ignore[attr-defined]

    def renumber(self, batch: Batch) -> Batch:
        """A batch of the plain task, in the model's ids."""
        self.task.require_own(batch)
        inputs = torch.full_like(batch.inputs, self.pad_id or 0)
        inputs[batch.real] = self._tokens(batch.inputs[batch.real])
        targets = _lookup(self.numbering.outputs, batch.targets)
        return self.with_legend(Batch(inputs, targets, batch.mask, batch.latents, batch.real))

    def _renumber_and_mark(self, batch: Batch) -> Batch:
        return self.renumber(batch).mark_padding(self.pad_id)

    def _tokens(self, own: Int[Tensor, "..."]) -> Int[Tensor, "..."]:
        ids = torch.tensor(self.numbering.tokens, device=own.device)[own]
        is_padding = own == PADDING_ID
        for token in own[(ids == ABSENT) & ~is_padding][:1].tolist():
            raise ValueError(f"The model has no id for {(self.task.vocabulary or ())[token]!r}.")
        return ids.masked_fill(is_padding, PADDING_ID)

    @property
    def _own_outputs(self) -> list[int] | None:
        outputs = self.numbering.outputs
        return None if outputs is None else _inverse(outputs, self.numbering.d_output)

    def _own_inputs(self, inputs: Ids, real: Bool[Tensor, "batch pos"]) -> Ids:
        table = torch.tensor(_inverse(self.numbering.tokens, self.numbering.d_vocab))
        return table.to(inputs.device)[inputs].where(real, self.task.pad_id or 0)

    def _own(self, batch: Batch) -> Batch:
        inputs = self._own_inputs(batch.inputs, batch.real)
        targets = _lookup(self._own_outputs, batch.targets)
        return Batch(inputs, targets, batch.mask, batch.latents, batch.real)


def plain(task: Task) -> Task:
    """The task in its own ids, which has its name, its type and its settings."""
    return task.task if isinstance(task, Renumbered) else task


def name_of(task: Task) -> str:
    """What messages and figures call a task."""
    return type(plain(task)).__name__


def _inverse(ids: Sequence[int], size: int) -> list[int]:
    own = {id_: index for index, id_ in enumerate(ids)}
    return [own.get(id_, ABSENT) for id_ in range(size)]


def _names(names: Sequence[str], ids: Sequence[int], size: int) -> tuple[str, ...]:
    own = _inverse(ids, size)
    return tuple(f"<id {id_}>" if own[id_] == ABSENT else names[own[id_]] for id_ in range(size))


def _lookup(table: Sequence[int] | None, targets: Tensor) -> Tensor:
    """Class ids through a table. One that it lacks becomes unknown; real values stay."""
    if table is None:
        return targets
    found = torch.tensor(table, device=targets.device)[targets.long().clamp(0, len(table) - 1)]
    return found.where((targets >= 0) & (found != ABSENT), NO_TARGET)


def _columns(outputs: Outputs, ids: Sequence[int] | None, absent: float) -> Outputs:
    if ids is None:
        return outputs
    index = torch.tensor(ids, device=outputs.device)
    return outputs[..., index].masked_fill(index == ABSENT, absent)
