"""The interface between a problem and every tool."""

import contextlib
import dataclasses
import inspect
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.core.config import Config
from interp.core.limits import require_count, require_memory, unknown
from interp.core.padding import PADDING_ID
from interp.core.seeds import stream
from interp.tasks.batch import NO_TARGET, Batch, Legend, Score, Variable
from interp.tasks.padding_marks import METHODS_THAT_READ_INPUTS, hide_padding_marks
from interp.tasks.pairs import TRIAL, Pairs

MAX_LENGTH = 100_000
Outputs = Float[Tensor, "batch pos d_output"]
Text = str | Sequence[str]


class MissingCapability(NotImplementedError):
    """A tool needs a method that this task does not have.

    >>> from interp.tasks import TreeRegression
    >>> task = TreeRegression()
    >>> task.oracle(task.sample(1))
    Traceback (most recent call last):
    interp.tasks.task.MissingCapability: TreeRegression has no oracle: define `oracle(batch)` on it.
    """

    def __init__(self, task: "Task", method: str, purpose: str) -> None:
        super().__init__(f"{type(task).__name__} has no {purpose}: define `{method}` on it.")


class BadString(ValueError):
    """One of several inputs is not allowed. `Task.read` turns its `row` into a line number.

    `refused` marks every such row, where that is known.
    """

    def __init__(self, row: int, fault: str, refused: Bool[Tensor, " batch"] | None = None) -> None:
        super().__init__(row, fault)
        self.row, self.fault, self.refused = row, fault, refused

    def __str__(self) -> str:
        return f"String {self.row} {self.fault}"


class Task(Config):
    """A distribution over sequences with known answers. Its fields are its settings.

    A subclass defines `draw`, and `vocabulary` if its inputs are tokens. The rest is optional:
    `variables` for probes, `oracle` for exact answers, `annotate` for typed inputs.

    >>> class Copy(Task):
    ...     length: int = 8
    ...     vocabulary = ("a", "b")
    ...     def draw(self, n, rng):
    ...         ids = torch.randint(2, (n, self.length), generator=rng, device=rng.device)
    ...         return Batch(ids, ids)
    >>> Copy().sample(4, seed=0).inputs.shape
    torch.Size([4, 8])
    """

    vocabulary: ClassVar[Sequence[str] | None] = None  # the name of each token id
    classes: ClassVar[Sequence[str] | None] = None  # of each target id, if not the vocabulary
    variables: ClassVar[Mapping[str, Variable]] = {}
    pad_id: ClassVar[int | None] = None  # the token that marks padding, if there is one
    longest: ClassVar[int | None] = None  # the most positions in a batch, if batches differ
    population: ClassVar[int | None] = None  # how many sequences there are, if they are a list
    unused_ids: ClassVar[frozenset[int]] = frozenset()  # in the vocabulary, but never an input
    members_only: ClassVar[bool] = False  # whether `read` leaves out strings labelled false
    accepts_class_ids: ClassVar[bool] = True  # whether a label may be an id instead of a name
    draws_on_host: ClassVar[bool] = False  # whether the CPU should draw for a model on a GPU

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in METHODS_THAT_READ_INPUTS:
            if inspect.isfunction(method := vars(cls).get(name)):
                setattr(cls, name, hide_padding_marks(method))

    @abstractmethod
    def draw(self, n: int, rng: torch.Generator) -> Batch:
        """n training sequences on `rng.device`, with all randomness taken from `rng`."""

    def draw_test(self, n: int, rng: torch.Generator) -> Batch:
        """Sequences for `sample`: at most n, without repeats, if the task has a finite test set."""
        return self.draw(n, rng)

    def annotate(self, inputs: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]) -> Batch:
        """The targets and hidden variables of given inputs; `real` is False on padding."""
        raise MissingCapability(self, "annotate(inputs, real)", "answers for given inputs")

    def oracle(self, batch: Batch) -> Outputs:
        """The outputs of an ideal model: log-probabilities of the classes, or real values."""
        raise MissingCapability(self, "oracle(batch)", "oracle")

    def draw_pairs(self, variable: str, n: int, rng: torch.Generator) -> Pairs:
        """n pairs that differ in one variable and as little else as can be, with both answers."""
        raise MissingCapability(self, "draw_pairs(variable, n, rng)", "minimal pairs")

    def links(self, batch: Batch) -> dict[str, Int[Tensor, "batch pos"]]:
        """By name, the key position that the task's structure gives each query position, or -1."""
        return {}

    def get_example_ids(self, batch: Batch) -> Int[Tensor, "batch pos"] | None:
        """An id from 0 for the example at each position, if sequences share their examples."""
        return None

    def select_probe_data(self, batch: Batch, variable: str | None) -> Batch:
        """The sequences of a sample on which to probe for `variable`: the held-out ones."""
        return batch

    def defines(self, method: str) -> bool:
        """Whether this task has its own version of an optional method, such as "oracle"."""
        return getattr(type(self), method) is not getattr(Task, method)

    def default_model(self) -> dict[str, Any]:
        """The `ModelConfig` fields that suit this task."""
        return {}

    def default_recipe(self) -> dict[str, Any]:
        """The `Recipe` fields that suit this task."""
        return {}

    def easier(self, **settings: int) -> Self:
        """The task at one stage of a curriculum. Its inputs and outputs keep their width."""
        return self.replace(**settings)

    def align_with_stored(self, settings: Mapping[str, Any]) -> Self:
        """This task with the values that a run's stored `settings` imply by omitting them."""
        return self

    @property
    def training_population(self) -> int | None:
        """The number of sequences that `draw` selects from, if they are a list."""
        return self.population

    def loss(self, outputs: Outputs, batch: Batch) -> Score:
        """Cross-entropy for integer targets, squared error for real ones."""
        if batch.targets.is_floating_point():
            errors = outputs - batch.targets.reshape(*batch.mask.shape, -1)
            return Score(errors.where(batch.mask[..., None], 0).square().mean(2), batch.mask)
        targets = batch.targets.long().where(batch.mask, NO_TARGET)
        losses = F.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none")
        return Score(losses.view_as(targets), targets != NO_TARGET)

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Score]:
        """Scores besides the loss, the main one first. By default, accuracy on integer targets."""
        if batch.targets.is_floating_point():
            return {}
        known = batch.mask & (batch.targets != NO_TARGET)
        return {"accuracy": Score(outputs.argmax(2) == batch.targets, known)}

    def divergence(self, outputs: Outputs, batch: Batch) -> Score:
        """KL(oracle ‖ model) in nats at each scored position: the loss that could be avoided."""
        if batch.targets.is_floating_point():
            raise ValueError("A KL divergence needs classes, and this task has real targets.")
        ideal = self.oracle(batch).to(outputs.device).float().log_softmax(2)
        gaps = ideal.exp() * (ideal - outputs.float().log_softmax(2))
        return Score(gaps.where(ideal > -torch.inf, 0).sum(2), batch.mask.to(outputs.device))

    def sample(self, n: int, seed: int = 0, device: torch.device | str = "cpu") -> Batch:
        """n sequences for scoring and analysis, or all of a finite test set that has fewer.

        One seed gives the same ones every time, on every device.
        """
        require_count("n", n)
        self.require_room(n, f"Sampling {n:,} sequences", "Ask for fewer.")
        batch = self.with_legend(self.draw_test(n, stream(seed, "sample")))
        return batch.mark_padding(self.pad_id).to(device)

    def with_legend(self, batch: Batch) -> Batch:
        """The batch with a record of what this task's ids stand for."""
        tokens = self.vocabulary or ()
        return dataclasses.replace(batch, legend=Legend(tokens, self.classes or tokens))

    def require_own(self, batch: Batch, targets: bool = True) -> None:
        """Refuse a batch of another task if an id that it uses means something else in this one."""
        if batch.legend is None:
            return
        tokens = self.vocabulary or ()
        sides = [
            ("token", batch.legend.tokens, tokens, batch.inputs, batch.real),
            ("class", batch.legend.classes, self.classes or tokens, batch.targets, batch.mask),
        ]
        for what, theirs, ours, ids, used in sides[: 1 + targets]:
            if theirs == ours or not ours or ids.is_floating_point():
                continue
            for id_ in ids[used].long().unique().tolist():
                if 0 <= id_ < len(theirs) and (id_ >= len(ours) or theirs[id_] != ours[id_]):
                    here = repr(ours[id_]) if id_ < len(ours) else "nothing"
                    raise ValueError(
                        f"The batch comes from a task with other ids: {what} {id_} is "
                        f"{theirs[id_]!r} there and {here} here. Make it with the run's own task, "
                        "as in run.task.sample(n), run.task.encode(texts) or run.task.read(path)."
                    )

    def require_room(self, n: int, what: str, way_out: str) -> None:
        """Refuse n sequences if the memory cannot hold them."""
        one = self.draw_test(1, stream(0, "size"))
        size = 3.0 * n * sum(tensor.nbytes for tensor in one.tensors().values())
        size *= (self.longest or one.mask.shape[1]) / one.mask.shape[1]
        require_memory(size, torch.device("cpu"), what, way_out)

    def pairs(self, variable: str, n: int = 64, seed: int = 0, length: int | None = None) -> Pairs:
        """n minimal pairs that change one hidden variable. `length` asks for shorter inputs."""
        require_count("n", n)
        if variable not in self.variables:
            raise unknown("variable", variable, self.variables)
        task = self if length is None else self.easier(length=length)
        task.require_room(max(n, TRIAL), f"Drawing {n:,} pairs", "Ask for fewer or shorter ones.")
        drawn = task.draw_pairs(variable, n, stream(seed, "pairs"))
        if not isinstance(drawn, Pairs):
            raise TypeError(
                f"draw_pairs returns a {type(drawn).__name__}, not "
                "ip.Pairs(clean, corrupt, answers, counterfactuals)."
            )
        if drawn.corruption == Pairs.corruption:
            drawn = dataclasses.replace(drawn, corruption=f"a change of {variable}")
        return dataclasses.replace(drawn, redraw=partial(task.pairs, variable))

    def encode(self, texts: str | Iterable[Text], labels: Iterable[Any] | None = None) -> Batch:
        """A batch from typed strings, or from lists of symbols. Short ones are padded.

        Where the task gives each string one class, `labels` replace its own answers.
        """
        from interp.tasks.reading import with_labels

        batch = self.with_legend(self.annotate(*self.to_ids(texts))).mark_padding(self.pad_id)
        return batch if labels is None else with_labels(self, batch, labels)

    def read(
        self,
        path: str | Path,
        symbols: Mapping[str, str] | None = None,
        *,
        text: str | int | None = None,
        label: str | int | None = None,
    ) -> Batch:
        """A batch from a file with a string on each line, a CSV, a JSON list, or a FLaRe folder.

        A line may end in a tab and a label, and Abbadingo files are recognised by their header.
        `symbols` renames the file's space-separated symbols, as in `{"(0": "("}`. `text` and
        `label` name a CSV's columns. Where the task gives each string one class, the file's labels
        become the targets.
        """
        from interp.tasks.reading import read

        return read(self, Path(path).expanduser(), symbols or {}, text, label)

    def to_ids(
        self, texts: str | Iterable[Text]
    ) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        """The padded token ids of some texts, and which positions are not padding."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not texts:
            raise ValueError("There are no strings to encode.")
        rows = []
        for index, text in enumerate(texts):
            try:
                if not isinstance(text, Sequence):
                    raise ValueError(f"it is {text!r:.40}, not a string or a list of symbols.")
                if len(text) > 20 * MAX_LENGTH or len(ids := self.tokenize(text)) > MAX_LENGTH:
                    raise ValueError(f"it has more than {MAX_LENGTH:,} tokens.")
                if not ids:
                    raise ValueError("it is empty, and this task has no start token.")
            except ValueError as error:
                raise BadString(index, f"cannot be encoded: {error}") from None
            rows.append(torch.tensor(ids))
        size, what = 128 * len(rows) * max(map(len, rows)), f"Padding {len(rows):,} strings"
        require_memory(size, torch.device("cpu"), what, "Give the longest ones separately.")
        inputs = pad_sequence(rows, batch_first=True, padding_value=-1)
        return inputs.where(inputs >= 0, self.pad_id or 0), inputs >= 0

    def tokenize(self, text: Text) -> list[int]:
        """The token ids of one text."""
        if self.vocabulary is None:
            raise MissingCapability(self, "vocabulary", "symbols to read text with")
        return symbol_ids(text, {symbol: id_ for id_, symbol in enumerate(self.vocabulary)})

    def labels(self, inputs: Int[Tensor, " pos"] | Float[Tensor, "pos d_input"]) -> list[str]:
        """A name for each position of one sequence, for figures."""
        if self.vocabulary is None:
            return [str(position) for position in range(len(inputs))]
        return ["<pad>" if id_ == PADDING_ID else self.vocabulary[id_] for id_ in inputs.tolist()]


def refuse_faults(
    faults: Mapping[str, Bool[Tensor, "batch pos"]], told: Callable[[int, int, str], str]
) -> None:
    """Raise `BadString` for the first fault, in the words of `told(row, position, fault)`."""
    if (found := torch.stack(list(faults.values()), 2)).any():
        row, position, fault = found.nonzero()[0].tolist()
        raise BadString(row, told(row, position, list(faults)[fault]), found.flatten(1).any(1))


def _split_symbols(text: str | Iterable[Any], ids: Mapping[str, int]) -> list[str]:
    if not isinstance(text, str):
        return list(map(str, text))
    known = sorted(filter(None, ids), key=len, reverse=True)
    return re.findall("|".join([*map(re.escape, known), r"\w{1,30}|[^\s,]"]), text)


def symbol_ids(text: Text, ids: Mapping[str, int]) -> list[int]:
    """Look up a list of symbols, or split a string by longest match, skipping separators.

    Composed and decomposed accents match each other, unless `ids` has the exact spelling.
    """
    symbols = _split_symbols(text, ids)
    with contextlib.suppress(KeyError):
        return [ids[symbol] for symbol in symbols]
    compose = partial(unicodedata.normalize, "NFC")
    ids = {compose(symbol): id_ for symbol, id_ in ids.items()} | dict(ids)
    symbols = _split_symbols(compose(text) if isinstance(text, str) else map(compose, symbols), ids)
    for index, symbol in enumerate(symbols):
        if symbol not in ids:
            after = f" after {' '.join(symbols[max(0, index - 3) : index])!r}" if index else ""
            listed = " ".join(list(ids)[:40]) + (" …" if len(ids) > 40 else "")
            raise ValueError(f"{symbol!r}{after} is not one of the symbols {listed}")
    return [ids[symbol] for symbol in symbols]
