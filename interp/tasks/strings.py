"""A user's own labelled strings as a task."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
from jaxtyping import Bool, Int
from pydantic import model_validator
from torch import Tensor

from interp.core.files import naming
from interp.core.seeds import rounds, stream
from interp.core.words import counted
from interp.tasks.batch import NO_TARGET, Batch, Variable
from interp.tasks.brackets import END, PAD, START, Ids
from interp.tasks.corpus import LABEL, entries
from interp.tasks.entries import Entry
from interp.tasks.holdout import HoldoutTask, assign_ids, make_test_mask, select_one_row_per_id
from interp.tasks.labels import (
    find_missing_label,
    is_boolean_or_integer,
    normalise_label,
    require_consistent_spelling,
)
from interp.tasks.sheet import Column
from interp.tasks.task import Text, symbol_ids


@dataclass(frozen=True, eq=False)
class _Encoded:
    data: Batch
    answers: dict[tuple[int, ...], int]  # the class of each sequence of ids


@dataclass(frozen=True, eq=False)
class _Split:
    train_rows: Int[Tensor, " train"]
    test_rows: Int[Tensor, " test"]


class LabelledStrings(HoldoutTask):
    """Give each of some `texts` its label in `targets`.

    The tokens are words if any text has a space, and else characters; `unit` overrides that. A
    sequence is a start token, the text and an end token, and the label is read at its last
    position. `symbols` and `names` fix the tokens and the classes, which are otherwise sorted.

    `test_fraction` of the distinct texts of each class are held out: training never draws them,
    and `sample` returns each of them at most once.

    >>> task = LabelledStrings(["ab", "ba", "aab"], ["sorted", "not", "sorted"])
    >>> task.classes, task.data.targets[task.data.mask]
    (('not', 'sorted'), tensor([1, 0, 1]))
    """

    texts: tuple[str, ...]
    targets: tuple[str, ...]
    unit: Literal["character", "word"] = "character"
    symbols: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    start: bool = True
    end: bool = True
    read_at: Literal["end", "start"] = "end"
    accepts_class_ids = False  # the ids follow from sorting the names, so no file can mean them

    def __init__(self, /, texts: Iterable[str], targets: Iterable[Any], **settings: Any) -> None:
        if isinstance(texts, str):
            raise TypeError("texts is a list of strings. For a file, use from_file(path).")
        texts, targets = list(texts), [normalise_label(label) for label in targets]
        if len(texts) != len(targets) or not texts:
            raise ValueError(f"There are {len(texts):,} texts and {len(targets):,} labels.")
        for row, (text, label) in enumerate(zip(texts, targets, strict=True)):
            if not isinstance(text, str):
                raise ValueError(f"Text {row} is {text!r:.40}, not a string.")
            if not label:
                raise ValueError(f"Text {row}, {text!r:.40}, has no label.")
        class_names = [normalise_label(name) for name in settings.get("names", ())]
        _require_labels(targets, class_names, lambda row: f"text {row}")
        unit = settings["unit"] = settings.get("unit") or _infer_unit(texts)
        settings.setdefault("symbols", sorted({s for text in texts for s in _split(text, unit)}))
        names = class_names or sorted(set(targets), key=_numbers_first)
        settings |= {"texts": texts, "targets": targets, "names": names}
        super().__init__(**settings)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.names) < 2:
            raise ValueError(f"every text has the label {self.targets[0]!r}; two are needed")
        if stray := set(self.targets) - set(self.names):
            raise ValueError(f"the label {min(stray)!r} is not among names={self.names}")
        require_consistent_spelling(self.names, "labels")
        if not self.symbols:
            raise ValueError("every text is empty")
        if taken := {START, END, PAD} & set(self.symbols):
            raise ValueError(f"{min(taken)} is added by the task: leave it out of the texts")
        if self.read_at == "start" and not self.start:
            raise ValueError('read_at="start" needs a start token')
        return self

    @classmethod
    def from_file(
        cls,
        path: str | Path,
        *,
        text: Column | None = None,
        label: Column | None = None,
        **settings: Any,
    ) -> Self:
        """From any labelled file that `Task.read` accepts. `text` and `label` name CSV columns."""
        with naming(path):
            found = entries(Path(path).expanduser(), text, label)
            if not found:
                raise ValueError("It holds no strings.")
            if found[0].label is None:
                raise ValueError(
                    "It has no labels. Put a tab before each, or give the columns of a CSV file as "
                    "text=... and label=..."
                )
            labels = [normalise_label(entry.label) for entry in found]
            class_names = [normalise_label(name) for name in settings.get("names", ())]
            _require_labels(labels, class_names, lambda row: found[row].location)
            if not class_names:
                _reject_stray_label(found, labels)
            if any(len(s) > 1 for e in found if isinstance(e.text, list) for s in map(str, e.text)):
                settings.setdefault("unit", "word")
            return cls([_join_symbols(entry) for entry in found], labels, **settings)

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        sizes = [("texts", len(self.texts)), (f"{self.unit}s", len(self.symbols))]
        scored_on = "training texts"
        if self.test_fraction:
            scored_on = counted(len(self._holdout.test_rows), "held-out text")
        settings = [("classes", self.names), ("read_at", self.read_at), ("scored_on", scored_on)]
        return [*sizes, *settings]

    @property
    def vocabulary(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self.symbols, START, END, PAD)

    @property
    def classes(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.names

    @property
    def pad_id(self) -> int:  # type: ignore[override]
        return len(self.symbols) + 2

    @property
    def population(self) -> int:  # type: ignore[override]
        return len(self.texts)

    @property
    def training_population(self) -> int:
        return len(self._holdout.train_rows)

    @property
    def variables(self) -> dict[str, Variable]:  # type: ignore[override]
        return {LABEL: Variable("class", "The whole string's label", self.names, causal=False)}

    @property
    def data(self) -> Batch:
        """Every string, in the order given."""
        return self.with_legend(self._encoded.data)

    @property
    def train_data(self) -> Batch:
        """The strings that training draws from, duplicates included."""
        return self.data[self._holdout.train_rows]

    @property
    def test_data(self) -> Batch:
        """Each held-out string, once."""
        if not len(self._holdout.test_rows):
            raise ValueError(
                f"No text is held out with test_fraction={self.test_fraction}. A test set needs "
                "test_fraction above 0 and at least two distinct texts."
            )
        return self.data[self._holdout.test_rows]

    def split(self, test: float = 0.2, seed: int = 0) -> tuple[Self, Self]:
        """Two tasks with the same ids and no text in common. Each has its own test set."""
        keys = [tuple(_split(text, self.unit)) for text in self.texts]
        distinct = list(dict.fromkeys(keys))
        if not 0 < (count := round(test * len(distinct))) < len(distinct):
            raise ValueError(
                f"test={test} of {len(distinct):,} distinct texts leaves a side empty."
            )
        order = torch.randperm(len(distinct), generator=stream(seed, "split"))
        held = {distinct[index] for index in order[:count].tolist()}

        def side(tested: bool) -> Any:
            rows = [row for row, key in enumerate(keys) if (key in held) == tested]
            texts, targets = ([both[row] for row in rows] for both in (self.texts, self.targets))
            return self.replace(texts=texts, targets=targets)

        return side(False), side(True)

    def default_model(self) -> dict[str, Any]:
        return {"attention_dir": "bidirectional"} if self.read_at == "start" else {}

    def default_recipe(self) -> dict[str, Any]:
        return {"steps": 1000, "batch_size": 64, "lr": 3e-3}

    def tokenize(self, text: Text) -> list[int]:
        ids = symbol_ids(_split(text, self.unit) if isinstance(text, str) else text, self._ids)
        return [len(self.symbols)] * self.start + ids + [len(self.symbols) + 1] * self.end

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        """No row comes twice before every row has come once."""
        rows = self._holdout.train_rows
        if not len(rows):
            raise ValueError(f"test_fraction={self.test_fraction} leaves no text for training.")
        return self.data[rows[rounds(n, len(rows), rng).cpu()]].to(rng.device)

    def draw_test(self, n: int, rng: torch.Generator) -> Batch:
        rows = self._holdout.test_rows if self.test_fraction else self._holdout.train_rows
        if not len(rows):
            raise ValueError(
                "All texts are equal, so none can be held out. Add texts, or pass test_fraction=0 "
                "to score on the training texts."
            )
        return self.data[rows[rounds(min(n, len(rows)), len(rows), rng).cpu()]].to(rng.device)

    def annotate(self, inputs: Ids, real: Bool[Tensor, "batch pos"]) -> Batch:
        """A string that is not among the texts has no target."""
        labels = [self._encoded.answers.get(key, NO_TARGET) for key in _keys(inputs, real)]
        return self._batch(inputs, real, torch.tensor(labels, device=inputs.device))

    def _batch(self, inputs: Ids, real: Tensor, labels: Int[Tensor, " batch"]) -> Batch:
        at = 0 if self.read_at == "start" else real.sum(1, keepdim=True) - 1
        mask = real & (torch.arange(real.shape[1], device=real.device) == at)
        targets = labels[:, None].repeat(1, real.shape[1])
        return Batch(inputs, targets, mask, {LABEL: targets}, real)

    @functools.cached_property
    def _holdout(self) -> _Split:
        rng = stream(self.split_seed, "holdout")
        text_ids = assign_ids(tuple(_split(text, self.unit)) for text in self.texts)
        distinct_rows = select_one_row_per_id(text_ids, rng)
        is_test = make_test_mask(assign_ids(self.targets)[distinct_rows], self.test_fraction, rng)
        return _Split((~is_test[text_ids]).nonzero()[:, 0], distinct_rows[is_test].sort().values)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {symbol: id_ for id_, symbol in enumerate(self.symbols)}

    @functools.cached_property
    def _encoded(self) -> _Encoded:
        inputs, real = self.to_ids(self.texts)
        ids = {name: id_ for id_, name in enumerate(self.names)}
        labels = [ids[label] for label in self.targets]
        answers = dict(zip(_keys(inputs, real), labels, strict=True))
        return _Encoded(self._batch(inputs, real, torch.tensor(labels)), answers)


def _require_labels(
    labels: Sequence[str], class_names: Sequence[str], get_location: Callable[[int], str]
) -> None:
    if (row := find_missing_label(labels, class_names)) is not None:
        raise ValueError(
            f"The label of {get_location(row)} is {labels[row]!r}, which denotes a missing value. "
            "Correct the label or remove the string. If it is a class, list all in names=[...]."
        )


def _reject_stray_label(corpus: Sequence[Entry], labels: Sequence[str]) -> None:
    """Raise ValueError for a label such as "unsure" that occurs once among numbers or Booleans."""
    counts = Counter(labels)
    named_labels = [label for label in counts if not is_boolean_or_integer(label)]
    if len(counts) - len(named_labels) > 1 and len(named_labels) == 1 == counts[named_labels[0]]:
        entry = corpus[labels.index(named_labels[0])]
        raise ValueError(
            f"The label of {entry.location} is {entry.label!r:.40}, and every other label is an "
            "integer or a Boolean. Correct it or, if it is a class, list all in names=[...]."
        )


def _infer_unit(texts: Sequence[str]) -> str:
    """Words if any text has whitespace, unless that would turn most texts into one token each."""
    spaced_texts = [text for text in texts if len(text.split()) > 1]
    if not spaced_texts:
        return "character"
    words = {word for text in spaced_texts for word in text.split()}
    unspaced_texts = {text for text in texts if len(text.split()) == 1 < len(text)} - words
    if len(unspaced_texts) >= 5 * len(spaced_texts):
        raise ValueError(
            f"Only {len(spaced_texts):,} of {len(texts):,} texts have whitespace, the first being "
            f'{spaced_texts[0]!r:.40}, so the tokens are ambiguous. Pass unit="character" or '
            'unit="word".'
        )
    return "word"


def _join_symbols(entry: Entry) -> str:
    if isinstance(entry.text, str):
        return entry.text
    for symbol in map(str, entry.text):
        if symbol.split() != [symbol]:
            raise ValueError(
                f"The symbol {symbol!r:.40} of {entry.location} is empty or contains whitespace, "
                "which separates symbols. Replace the whitespace, for example with _."
            )
    return " ".join(map(str, entry.text))


def _split(text: str, unit: str) -> list[str]:
    text = unicodedata.normalize("NFC", text)  # so that é is one symbol, however it was typed
    return text.split() if unit == "word" else list(text)


def _keys(inputs: Ids, real: Bool[Tensor, "batch pos"]) -> list[tuple[int, ...]]:
    sizes = real.sum(1).tolist()
    return [tuple(row[:size]) for row, size in zip(inputs.tolist(), sizes, strict=True)]


def _numbers_first(name: str) -> tuple[float, str]:
    return (int(name) if name.removeprefix("-").isdecimal() else float("inf")), name
