"""From a file of strings to a batch of a task."""

import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from interp.core.files import naming
from interp.tasks.batch import NO_TARGET, Batch
from interp.tasks.corpus import LABEL, entries
from interp.tasks.entries import Entry
from interp.tasks.labels import is_boolean_or_integer, make_class_lookup, normalise_label
from interp.tasks.sheet import Column
from interp.tasks.task import BadString, MissingCapability, Task


def read(
    task: Task, path: Path, symbols: Mapping[str, str], text: Column | None, label: Column | None
) -> Batch:
    """See `Task.read`."""
    if task.vocabulary is None:
        raise MissingCapability(task, "vocabulary", "symbols to read text with")
    with naming(path):
        found = entries(path, text, label)
        if text is None:
            _reject_inline_labels(found, {*task.vocabulary, *symbols})
        symbols = {unicodedata.normalize("NFC", str(name)): new for name, new in symbols.items()}
        found = [_renamed(entry, symbols) for entry in found]
        if not (found := _usable(task, found)):
            raise ValueError("It holds no strings.")
        try:
            batch = task.encode(entry.text for entry in found)
        except BadString as error:
            raise ValueError(f"{found[error.row].location.capitalize()} {error.fault}") from None
        labelled = found[0].label is not None and _classifies(task, batch)
        return _labelled(task, batch, found) if labelled else batch


def with_labels(task: Task, batch: Batch, labels: Iterable[Any]) -> Batch:
    """See `Task.encode`."""
    found = [Entry(f"string {row}", "", normalise_label(label)) for row, label in enumerate(labels)]
    if len(found) != len(batch):
        raise ValueError(f"There are {len(batch):,} strings and {len(found):,} labels.")
    if not _classifies(task, batch):
        raise ValueError(
            f"{type(task).__name__} does not give each string one class, so it takes no labels. "
            "To probe for them, pass them to ip.probe as a tensor, with the batch."
        )
    return _labelled(task, batch, found)


def _reject_inline_labels(corpus: Sequence[Entry], symbols: set[str]) -> None:
    """Raise ValueError for lines such as "0110,1", whose label would be read as a last symbol."""
    if not corpus or corpus[0].label is not None or not corpus[0].location.startswith("line"):
        return
    for separator in ",; ":
        if separator in symbols or any(entry.text.count(separator) != 1 for entry in corpus):
            continue
        rows = [[cell.strip() for cell in str(entry.text).split(separator)] for entry in corpus]
        for text_column, label_column in (0, 1), (1, 0):
            labels = {row[label_column] for row in rows}
            has_strings = any(row[text_column] not in symbols for row in rows)
            are_labels = all(len(name) == 1 or not name.isdecimal() for name in labels)
            if has_strings and are_labels and all(map(is_boolean_or_integer, labels)):
                remedy = f"Pass text={text_column}, label={label_column}."
                if separator == " ":
                    remedy = "Write the string, a tab and the label."
                raise ValueError(
                    f"Every line looks like a string and a label separated by {separator!r}, as "
                    f"in {corpus[0].location}: {corpus[0].text!r:.60}. {remedy} If the lines have "
                    "no labels, put a space between all symbols or between none."
                )


def _get_class_ids(corpus: Sequence[Entry], classes: Sequence[str], accept_ids: bool) -> list[int]:
    lookup, class_ids = make_class_lookup(classes, accept_ids), dict[str | None, int]()
    for entry in corpus:
        if entry.label not in class_ids:
            label = normalise_label(entry.label)
            if (class_id := lookup.get(label, lookup.get(label.lower()))) is None:
                raise ValueError(
                    f"The label of {entry.location} is {entry.label!r:.60}, not one of "
                    f"{', '.join(lookup):.300}. Correct the label or remove the string."
                )
            class_ids[entry.label] = class_id
    return [class_ids[entry.label] for entry in corpus]


def _classifies(task: Task, batch: Batch) -> bool:
    once = all((each.mask.sum(1) == 1).all() for each in (batch, task.sample(8)))
    return once and task.classes is not None


def _renamed(entry: Entry, symbols: Mapping[str, str]) -> Entry:
    if not symbols:
        return entry
    words = entry.text.split() if isinstance(entry.text, str) else entry.text
    renamed = [symbols.get(unicodedata.normalize("NFC", str(word)), word) for word in words]
    return entry._replace(text=renamed)


def _usable(task: Task, found: list[Entry]) -> list[Entry]:
    kept, reason = found, ""
    if task.members_only and found and found[0].label is not None:
        kept = list(compress(found, _get_class_ids(found, ["reject", "accept"], accept_ids=True)))
        reason = "labelled as outside the language"
    elif not task.tokenize(""):
        kept, reason = [entry for entry in found if entry.text], "empty, with no position to score"
    if left_out := len(found) - len(kept):
        warnings.warn(f"Left out {left_out:,} of {len(found):,} strings: {reason}.", stacklevel=4)
    return kept


def _labelled(task: Task, batch: Batch, found: list[Entry]) -> Batch:
    """The labels as targets, and as a variable for probes."""
    labels = torch.tensor(_get_class_ids(found, task.classes or (), task.accepts_class_ids))
    own = batch.targets[batch.mask]
    if len(rows := ((labels != own) & (own != NO_TARGET)).nonzero()):
        warnings.warn(
            f"{len(rows):,} of {len(found):,} labels differ from the answers of {task}, first at "
            f"{found[int(rows[0])].location}. The targets are the labels.",
            stacklevel=4,
        )
    targets = batch.targets.long().masked_scatter(batch.mask, labels)
    latents = batch.latents | {LABEL: labels[:, None].expand_as(targets)}
    return Batch(batch.inputs, targets, batch.mask, latents, batch.real, batch.legend)
