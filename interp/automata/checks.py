"""What a machine and its inputs must satisfy."""

from __future__ import annotations

import contextlib
import functools
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from interp.automata.machine import Machine

MAX_STATES = 50_000
MAX_TRANSITIONS = 1_000_000


def check_size(n_states: int, n_symbols: int, what: str = "The machine") -> None:
    """Refuse a machine that is known to have at least this many states and symbols."""
    if n_states > MAX_STATES:
        raise ValueError(f"{what} is too large: it has more than {MAX_STATES:,} states.")
    if n_states * n_symbols > MAX_TRANSITIONS:
        raise ValueError(
            f"{what} is too large: it has more than {MAX_TRANSITIONS:,} transitions "
            "(states times symbols)."
        )


def check_fields(machine: Machine) -> None:
    """Refuse names that repeat and tables that do not fit them."""
    n, k = machine.n_states, len(machine.alphabet)
    check_size(n, k)
    for field in ("alphabet", "state_names", "output_names"):
        if not getattr(machine, field):
            raise ValueError(f"{field} is empty.")
        ((name, count),) = Counter(getattr(machine, field)).most_common(1)
        if count > 1:
            raise ValueError(f"{name!r} occurs {count} times in {field}.")
    if "" in machine.alphabet:
        raise ValueError("The alphabet holds an empty symbol.")
    on_states, on_edges = machine.kind in ("dfa", "moore"), machine.kind == "mealy"
    for field, rows, shape, bound in (
        ("start", ((machine.start,),), (1, 1), n),
        ("transitions", machine.transitions, (n, k), n),
        ("state_outputs", (machine.state_outputs,), (1, n * on_states), len(machine.output_names)),
        ("edge_outputs", machine.edge_outputs, (n * on_edges, k), len(machine.output_names)),
    ):
        if len(rows) != shape[0] or any(len(row) != shape[1] for row in rows):
            raise ValueError(
                f"{field} has the wrong shape for a {machine.kind} with {n} states and {k} symbols."
            )
        if any(row and not 0 <= min(row) <= max(row) < bound for row in rows):
            raise ValueError(f"{field} must lie between 0 and {bound - 1}.")


def check_ids(ids: Tensor, n_symbols: int) -> None:
    """Refuse anything but symbol ids, looking at their values only on a CPU."""
    whole = (torch.long, torch.int, torch.short, torch.int8, torch.uint8)
    if not isinstance(ids, Tensor) or ids.dtype not in whole or ids.ndim == 0:
        raise TypeError("ids must be an integer tensor shaped [..., pos].")
    if ids.is_cpu and ids.numel():
        for extreme in (int(ids.numpy().min()), int(ids.numpy().max())):
            if not 0 <= extreme < n_symbols:
                raise ValueError(
                    f"The id {extreme} is outside the alphabet, whose ids are 0 to {n_symbols - 1}."
                )


def symbol_ids(word: str | Iterable[Any], alphabet: tuple[str, ...]) -> list[int]:
    """Look up symbols. A string is split into characters, or at spaces if symbols are longer.

    A symbol matches its composed and decomposed Unicode spellings, unless both are in `alphabet`.
    """
    ids = {symbol: i for i, symbol in enumerate(alphabet)}
    symbols = _split_word(word, ids)
    with contextlib.suppress(KeyError):
        return [ids[symbol] for symbol in symbols]
    normalize = functools.partial(unicodedata.normalize, "NFC")
    normalized_ids = {normalize(symbol): i for symbol, i in ids.items()}
    if isinstance(word, str):
        symbols = _split_word(normalize(word), normalized_ids)
    for position, symbol in enumerate(symbols):
        if normalize(symbol) not in normalized_ids:
            raise ValueError(
                f"The symbol {symbol!r} at position {position} is not in the alphabet "
                f"{reprlib.repr(list(alphabet))}."
            )
    return [ids.get(symbol, normalized_ids[normalize(symbol)]) for symbol in symbols]


def _split_word(word: str | Iterable[Any], alphabet: Collection[str]) -> list[str]:
    if not isinstance(word, str):
        return [str(s) for s in (word.tolist() if isinstance(word, Tensor) else word)]
    if all(len(symbol) == 1 for symbol in alphabet):
        return [s for s in word if s in alphabet or not s.isspace()]
    return [word] if word in alphabet else word.split()
