"""From whatever an analysis returns to numbers with names, which curves and sweeps can line up."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from interp.core.result import Result

MAX_NUMBERS = 10_000
VALUE = "value"  # the name of a number that has no other
Name = tuple[str, ...]  # from the outside in: a dict's key, a table's column, its row


class Estimate(NamedTuple):
    """A number and the ends of its interval, which are NaN if it has none.

    >>> Estimate(0.5, 0.4, 0.6).high
    0.6
    """

    value: float
    low: float = math.nan
    high: float = math.nan


def named_numbers(value: Any) -> dict[str, float]:
    """The numbers of `estimates` under flat names, without their intervals.

    >>> named_numbers({"loss": 0.5, "heads": torch.tensor([1.0, 2.0])})
    {'loss': 0.5, 'heads 0': 1.0, 'heads 1': 2.0}
    >>> named_numbers(3)
    {'value': 3.0}
    """
    found = estimates(value)
    return {flat: found[name].value for name, flat in flat_names(found).items()}


def estimates(value: Any) -> dict[Name, Estimate]:
    """Every number in a number, tensor, array, list, dict, Series, DataFrame or `Result`.

    These nest. Two entries or columns whose names end in "low" and "high" are the interval of the
    one just before them. Text beside numbers is left out, and a `Result` gives its `numbers`.

    >>> estimates({"score": 0.5, "low": 0.4, "high": 0.6, "site": "embed"})
    {('score',): Estimate(value=0.5, low=0.4, high=0.6)}
    """
    found: dict[Name, Estimate] = {}
    for name, estimate in _walk(value, ()):
        if name in found:
            raise ValueError(f"Two of the analysis's numbers are both named {_flat(name)!r}.")
        found[name] = estimate
        _require_few(len(found))
    if not found:
        raise TypeError(
            f"The analysis returned {value!r:.60}, which holds no numbers. Return a number, a "
            "tensor, a dict, a Series, a DataFrame or a Result."
        )
    return found


def flat_names(names: Mapping[Name, Any]) -> dict[Name, str]:
    """One string for each name. They are all different."""
    taken: dict[str, Name] = {}
    for name in names:
        if taken.setdefault(_flat(name), name) != name:
            raise ValueError(f"Two of the analysis's numbers are both named {_flat(name)!r}.")
    return {name: flat for flat, name in taken.items()}


def with_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """The columns that have intervals, with those intervals; or the whole table if none has."""
    table = _labelled(table)
    places = [place + shift for place in _estimated(list(table.columns)) for shift in range(3)]
    return table.iloc[:, places] if places else table


def wide(values: pd.Series, level: int) -> pd.DataFrame:
    """One level of the index as columns, with rows and columns in the order of first appearance.

    In pandas 2, `unstack(sort=False)` can put the values under the wrong labels.
    """
    rows, columns = values.droplevel(level).index.unique(), values.index.unique(level)
    return values.unstack(level).reindex(index=rows, columns=columns).rename_axis(columns=None)


def _flat(name: Name) -> str:
    return " ".join(part for part in name if part != VALUE) or VALUE


def _label(key: Any) -> str:
    return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _require_few(count: int) -> None:
    if count > MAX_NUMBERS:
        raise ValueError(
            f"The analysis returned more than {MAX_NUMBERS:,} numbers. Select or average some."
        )


def _estimated(keys: list[Any]) -> list[int]:
    """The places of the keys that are followed by the two ends of an interval."""
    lows = [re.fullmatch(r"(.*[ _]|)low", str(key)) for key in keys]
    return [
        place
        for place, (low, high) in enumerate(zip(lows[1:], keys[2:], strict=False))
        if low and high == f"{low[1]}high"
    ]


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    """Rows that are only counted get their names from the columns of text, if those differ."""
    if any(table.index.names) or not pd.api.types.is_integer_dtype(table.index):
        return table
    text = [name for name, column in table.items() if pd.api.types.is_string_dtype(column)]
    return table.set_index(text) if text and not table.duplicated(text).any() else table


def _walk(value: Any, name: Name) -> Iterator[tuple[Name, Estimate]]:
    if isinstance(value, Result):
        yield from _walk(value.numbers(), name)
    elif isinstance(value, Estimate):
        yield name, Estimate(*map(float, value))
    elif isinstance(value, Real | np.bool_):
        yield name, Estimate(float(value))
    elif isinstance(value, torch.Tensor | np.ndarray):
        _require_few(math.prod(value.shape))
        places = itertools.product(*map(range, value.shape))
        for place, each in zip(places, value.reshape(-1).tolist(), strict=True):
            yield from _walk(each, (*name, _label(place)) if place else name)
    elif isinstance(value, pd.DataFrame):
        yield from _entries(list(_labelled(value).items()), name)
    elif isinstance(value, Mapping | pd.Series):
        yield from _entries(list(value.items()), name)
    elif isinstance(value, list | tuple):
        keys = getattr(value, "_fields", range(len(value)))
        yield from _entries(list(zip(keys, value, strict=True)), name)
    elif isinstance(value, complex):
        raise TypeError("The analysis returned complex numbers. Take their abs or real part.")


def _entries(entries: list[tuple[Any, Any]], name: Name) -> Iterator[tuple[Name, Estimate]]:
    estimated = set(_estimated([key for key, _ in entries]))
    for place, (key, entry) in enumerate(entries):
        if place - 1 in estimated or place - 2 in estimated:
            continue
        here = (*name, _label(key))
        ends = entries[place + 1 : place + 3] if place in estimated else []
        bounds = [dict(_walk(end, here)) for _, end in ends]
        for inner, estimate in _walk(entry, here):
            interval = [bound[inner].value for bound in bounds if inner in bound]
            yield inner, Estimate(estimate.value, *interval) if len(interval) == 2 else estimate
