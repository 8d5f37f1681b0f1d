"""Labelled texts, how they are written into a prompt, and how they are split."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from interp.core.config import as_python
from interp.core.limits import require_count
from interp.core.seeds import stream

MOST_QUERIES = 64  # unless more are asked for


class FewShot:
    r"""Labelled texts and the template that writes each as a demonstration.

    The model must say a label's own text, or its entry in `names`. A repeated text is kept once.

    >>> data = FewShot(["Superb.", "Dull."], [1, 0], names={0: "bad", 1: "good"})
    >>> data.prompt("Fine.", [0])
    'Superb.\nLabel: good\n\nFine.\nLabel:'
    """

    def __init__(
        self,
        texts: Iterable[str],
        labels: Iterable[Any],
        *,
        template: str = "{text}\nLabel: {label}",
        separator: str = "\n\n",
        names: Mapping[Any, str] | None = None,
    ) -> None:
        texts, labels = strings("texts", texts), _listed("labels", labels)
        if len(texts) != len(labels):
            raise ValueError(f"There are {len(texts)} texts but {len(labels)} labels.")
        known: dict[str, str] = {}
        for row, (text, label) in enumerate(zip(texts, labels, strict=True)):
            name = _name(row, label, names)
            if known.setdefault(text, name) != name:
                raise ValueError(
                    f"{excerpt(text)} is labelled both {known[text]!r} and {name!r}. Keep one."
                )
        self.texts, self.labels = list(known), list(known.values())
        self.classes = sorted(set(self.labels))
        if len(self.classes) < 2:
            raise ValueError(f"There must be at least two different labels, not {self.classes}.")
        if not isinstance(template, str) or not isinstance(separator, str):
            raise TypeError("The template and the separator must be strings.")
        parts = re.split(r"(\{text\}|\{label\})", template)
        if parts[1::2] != ["{text}", "{label}"]:
            raise ValueError(
                f"The template needs {{text}} and then {{label}}, once each, not {template!r}."
            )
        self.template, self.separator = template, separator
        # A token carries the space before it, so spaces go with what follows them.
        before, between, after = parts[0], parts[2], parts[4] + separator
        self._between, self.ending = between.rstrip(" "), after.rstrip(" ")
        self._before, self._space = (
            after[len(self.ending) :] + before,
            between[len(self._between) :],
        )

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        counts = dict(sorted(Counter(self.labels).items()))
        return f"FewShot({len(self)} texts, labels={counts}, template={self.template!r})"

    @property
    def table(self) -> pd.DataFrame:
        """The texts and labels. Demonstrations are named by these row numbers."""
        return pd.DataFrame({"text": self.texts, "label": self.labels})

    def question(self, text: str) -> str:
        """An example up to its label."""
        return self._before + text + self._between

    def answer(self, label: str) -> str:
        """What follows the question."""
        return self._space + label

    def prompt(self, query: str, demonstrations: Sequence[int] = ()) -> str:
        """What the model reads: these rows with their labels, and then the query."""
        shown = (
            self.question(self.texts[row]) + self.answer(self.labels[row]) + self.ending
            for row in self.rows(demonstrations)
        )
        return "".join(shown) + self.question(*strings("query", [query]))

    def rows(self, given: Iterable[int]) -> list[int]:
        """Row numbers, checked."""
        rows = _listed("demonstrations", given)
        for row in rows:
            require_count("A row number", row, least=0)
            if row >= len(self):
                raise ValueError(f"The rows are 0 to {len(self) - 1}, not {row}.")
        return rows

    def split(self, queries: int | None, shots: int, seed: int) -> tuple[list[int], list[int]]:
        """Rows to ask about, with the labels in proportion, and the rest, at least `shots`."""
        if queries is None:
            queries = max(2, min(MOST_QUERIES, len(self) // 2, len(self) - shots))
        require_count("queries", queries, least=2)
        if queries + shots > len(self):
            raise ValueError(
                f"{queries} queries and {shots} shots need {queries + shots} different texts, "
                f"but there are {len(self)}."
            )
        rows = self.dealt(range(len(self)), stream(seed, "queries"), evenly=False)
        return rows[:queries], rows[queries:]

    def draw(self, pool: Sequence[int], shots: int, seed: int, number: int = 0) -> list[int]:
        """Demonstrations from the pool. The first k of them are the draw for k shots."""
        return self.dealt(pool, stream(seed, "demonstrations", number), evenly=True)[:shots]

    def dealt(self, rows: Sequence[int], rng: torch.Generator, *, evenly: bool) -> list[int]:
        """The rows shuffled so that any first few have the labels evenly, or in proportion."""
        counts, seen, places = Counter(self.labels[row] for row in rows), Counter[str](), {}
        order, jitter = (
            torch.randperm(len(rows), generator=rng),
            torch.rand(len(rows), generator=rng),
        )
        for index, offset in zip(order.tolist(), jitter.tolist(), strict=True):
            label = self.labels[rows[index]]
            places[rows[index]] = (seen[label] + offset) / (1 if evenly else counts[label])
            seen[label] += 1
        return sorted(places, key=places.__getitem__)


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "…")


def strings(what: str, given: Iterable[str]) -> list[str]:
    """A list of texts, none of them blank."""
    texts = _listed(what, given)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"Entry {row} of {what} is {text!r}, not a string.")
        if not text.strip():
            raise ValueError(f"Entry {row} of {what} is blank.")
    return texts


def _listed(what: str, given: Any) -> list[Any]:
    unordered = isinstance(given, Mapping | set | frozenset | pd.DataFrame)
    if unordered or isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{what} must be a list or a column, not a {type(given).__name__}.")
    return list(as_python(given))


def _name(row: int, label: Any, names: Mapping[Any, str] | None) -> str:
    if not pd.api.types.is_scalar(label) or pd.isna(label):
        raise ValueError(f"Text {row} needs one label, but has {label!r}.")
    if names is not None:
        if not isinstance(names, Mapping) or label not in names:
            raise ValueError(f"names must be a dict with an entry for the label {label!r}.")
        label = names[label]
    if not (name := str(label).strip()):
        raise ValueError(f"The label of text {row} is blank.")
    return name
