"""Turn tables, step functions and permutations into the fields of a `Machine`."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from interp.automata.checks import MAX_STATES, MAX_TRANSITIONS, check_size
from interp.core.config import as_python
from interp.core.limits import listed

Fields = dict[str, Any]
Step = Callable[[Any, Any], Hashable]
VERDICTS = ("reject", "accept")
_MAX_NAME = 2_000  # stops a state that grows for ever long before it fills the memory


def from_step(
    step: Step,
    start: Hashable,
    alphabet: Iterable[Any],
    *,
    states: Iterable[Hashable] = (),
    accepting: Callable[[Any], Any] | None = None,
    output: Callable[[Any], Any] | None = None,
    edge_output: Callable[[Any, Any], Any] | None = None,
    name: Callable[[Any], str] = str,
    output_order: Iterable[str] = (),
) -> Fields:
    """Tabulate `step` on `states` and, breadth first, on whatever else it reaches from `start`."""
    if sum(rule is not None for rule in (accepting, output, edge_output)) > 1:
        raise ValueError("Give only one of accepting states, state outputs and edge outputs.")
    symbols = list(islice(ordered(alphabet), MAX_TRANSITIONS + 1))
    found: list[Hashable] = []
    state_names: list[str] = []
    ids: dict[Hashable, int] = {}

    def number(state: Hashable) -> int:
        try:
            known = ids.get(state)
        except TypeError:
            raise ValueError(
                f"The state {state!r} is not hashable: use a number, string or tuple. "
                "A deterministic machine moves to one state, not to a list or set of them."
            ) from None
        if known is not None:
            return known
        check_size(len(found) + 1, len(symbols))
        state_names.append(name(state))
        if len(state_names[-1]) > _MAX_NAME:
            raise ValueError(
                f"A state's name is longer than {_MAX_NAME:,} characters. If the states grow "
                "without end, bound them; otherwise pass a shorter `name`."
            )
        ids[state] = len(found)
        found.append(state)
        return ids[state]

    for state in islice(ordered(states), MAX_STATES + 1):
        number(state)
    fields: Fields = {"alphabet": [str(symbol) for symbol in symbols], "start": number(start)}
    # `found` grows while it is read, which makes it the queue of the search.
    fields["transitions"] = [[number(step(state, a)) for a in symbols] for state in found]
    fields["state_names"] = state_names
    if accepting is not None:
        return fields | {"kind": "dfa", "state_outputs": [int(bool(accepting(s))) for s in found]}
    outputs = {output_name: i for i, output_name in enumerate(output_order)}

    def output_id(value: Any) -> int:
        return outputs.setdefault(str(value), len(outputs))

    if output is not None:
        fields |= {"kind": "moore", "state_outputs": [output_id(output(s)) for s in found]}
    elif edge_output is not None:
        rows = [[output_id(edge_output(s, a)) for a in symbols] for s in found]
        fields |= {"kind": "mealy", "edge_outputs": rows}
    return fields | {"output_names": tuple(outputs)}


def ordered(items: Iterable[Any]) -> Iterable[Any]:
    """A set's order changes from one process to the next, and ids must not."""
    return sorted(items, key=str) if isinstance(items, set | frozenset) else items


def _keyed(items: Any, keys: Sequence[Any] | None = None, what: str = "") -> Mapping[Any, Any]:
    """View a mapping, sequence, array or tensor as a mapping."""
    if isinstance(items, Mapping):
        return items
    items = as_python(items)
    if not isinstance(items, Sequence):
        raise ValueError(f"{what} must be a list or a dict, not {items!r}.")
    items = listed(what, items, MAX_TRANSITIONS)
    if keys is not None and len(items) != len(keys):
        raise ValueError(f"{what} has {len(items)} entries, but needs {len(keys)}.")
    return dict(zip(range(len(items)) if keys is None else keys, items, strict=True))


def from_table(
    table: Any,
    *,
    start: Hashable | None = None,
    alphabet: Iterable[Any] | None = None,
    accepting: Iterable[Hashable] | None = None,
    outputs: Any = None,
    edge_outputs: Any = None,
    output_order: Iterable[str] = (),
) -> Fields:
    """Check `table[state][symbol]`, and complete it where that has only one meaning."""
    symbols = None if alphabet is None else listed("alphabet", ordered(alphabet), MAX_TRANSITIONS)
    rows = {
        state: _keyed(row, symbols, f"The row of state {state!r}")
        for state, row in _keyed(table, what="The table").items()
    }
    if not rows:
        raise ValueError("The table has no states.")
    used = list(dict.fromkeys(symbol for row in rows.values() for symbol in row))
    symbols = used if symbols is None else symbols
    check_size(len(rows), len(symbols))
    if strangers := set(used) - set(symbols):
        raise ValueError(f"The symbol {strangers.pop()!r} is in the table but not in the alphabet.")
    start = next(iter(rows)) if start is None else start
    final = None if accepting is None else set(as_python(accepting))
    for state in (start, *(final or ())):
        if state not in rows:
            raise ValueError(f"The start or accepting state {state!r} has no row in the table.")
    sink, taken = "dead", {str(state) for state in rows}
    while sink in taken:
        sink += "'"

    def step(state: Hashable, symbol: Any) -> Hashable:
        if symbol not in rows.get(state, ()):
            if final is not None:
                return sink
            raise ValueError(
                f"The machine is incomplete: state {state!r:.200} has no transition on "
                f"{symbol!r:.200}. Add one; only in a DFA does a missing transition have a "
                "meaning (reject)."
            )
        target = rows[state][symbol]
        if isinstance(target, list | set):
            raise ValueError(
                f"The machine is non-deterministic: state {state!r} has a collection of targets "
                f"on {symbol!r}. Give one state."
            )
        if target not in rows:
            raise ValueError(f"State {state!r} goes on {symbol!r} to {target!r}, which has no row.")
        return target

    def output(state: Hashable) -> Any:
        if state not in given:
            raise ValueError(f"State {state!r} has no output.")
        return given[state]

    def edge_output(state: Hashable, symbol: Any) -> Any:
        if symbol not in given.get(state, ()):
            raise ValueError(f"State {state!r} has no output on {symbol!r}.")
        return given[state][symbol]

    given: Mapping[Any, Any] = {}
    if outputs is not None:
        given = _keyed(outputs, list(rows), "outputs")
    elif edge_outputs is not None:
        given = {
            state: _keyed(row, symbols, f"The edge outputs of state {state!r}")
            for state, row in _keyed(edge_outputs, list(rows), "edge_outputs").items()
        }
    return from_step(
        step,
        start,
        symbols,
        states=rows,
        accepting=None if final is None else final.__contains__,
        output=None if outputs is None else output,
        edge_output=None if edge_outputs is None else edge_output,
        output_order=output_order,
    )


def from_generators(generators: Any) -> Fields:
    """Tabulate the group that some permutations generate, in lexicographic order."""
    moves = {
        symbol: tuple(_keyed(move, what=f"Generator {symbol!r}").values())
        for symbol, move in _keyed(generators, what="The generators").items()
    }
    if not moves:
        raise ValueError("Give at least one generator.")
    identity = tuple(range(len(next(iter(moves.values())))))
    for symbol, move in moves.items():
        if tuple(sorted(move)) != identity:
            raise ValueError(
                f"Generator {symbol!r} is {list(move)}, which is not a permutation of "
                f"0 to {len(identity) - 1}. List the image of every point, counting from 0."
            )

    def step(state: tuple[int, ...], symbol: Any) -> tuple[int, ...]:
        return tuple([state[i] for i in moves[symbol]])

    elements, queue = {identity}, [identity]
    for element in queue:
        fresh = {step(element, symbol) for symbol in moves} - elements
        elements |= fresh
        queue += fresh
        check_size(len(elements), len(moves), "The group")
    gap = "" if len(identity) <= 10 else " "
    return from_step(
        step, identity, moves, states=sorted(elements), name=lambda s: gap.join(map(str, s))
    )
