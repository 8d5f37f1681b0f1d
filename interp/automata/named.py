"""The catalogue: machines from the literature, and their families, by name."""

import difflib
import functools
import itertools
import math
import re
from collections.abc import Callable

from interp.automata.checks import MAX_STATES, check_size
from interp.automata.machine import Machine

LIU = (
    "dyck-2-4",
    "gridworld-4",
    "gridworld-9",
    *(f"C{n}" for n in range(2, 9)),
    *("C2xC2", "C2xC2xC2", "D6", "D8", "Q8", "A4", "A5", "S4", "S5"),
)
"""The 19 automata of Liu et al. (2023), in the order of their table."""

_MAX_NAME = 200
_BRACKETS = ("()", "[]", "{}", "<>")


def names() -> list[str]:
    """List the usual names. `catalogue` also takes other sizes, such as "C12" or "gridworld-20".

    >>> "tomita-3" in names()
    True
    """
    others = ["parity", "flipflop", "S3", "S3-all", "S5-all", "balanced-2-3"]
    return [*LIU, *others, *(f"tomita-{n}" for n in range(1, 8))]


def catalogue(name: str) -> Machine:
    """Return the machine of that name, in any letter case.

    >>> catalogue("S5").n_states
    120
    """
    if not isinstance(name, str):
        raise TypeError(f"A catalogue name is a string such as 'parity', not {name!r}.")
    if len(name) > _MAX_NAME:
        raise ValueError(f"The catalogue has no machine with a name as long as {name!r:.40}….")
    key = re.sub(r"[\s_-]+", "-", name.strip().lower()).replace("×", "x")
    for pattern, family in _FAMILIES.items():
        if re.fullmatch(pattern, key):
            try:
                return _member(family, *map(int, re.findall(r"\d+", key)))
            except ValueError as error:
                raise ValueError(f"Cannot build {name!r}. {error}") from None
    spelt = {known.lower(): known for known in names()}
    close = " or ".join(repr(spelt[match]) for match in difflib.get_close_matches(key, spelt))
    hint = f"Did you mean {close}?" if close else f"It has {', '.join(names())}."
    raise ValueError(f"The catalogue has no machine named {name!r}. {hint}")


@functools.lru_cache(maxsize=64)
def _member(family: Callable[..., Machine], *sizes: int) -> Machine:
    if 0 in sizes:
        raise ValueError("Sizes start at 1.")
    check_size(max(sizes, default=1), 1, "It")
    return family(*sizes)


def _cyclic(*orders: int) -> Machine:
    """Symbol 0 does nothing, and symbol i adds one to the i-th counter."""
    check_size(math.prod(orders), len(orders) + 1, "It")
    return Machine.from_step(
        lambda state, a: tuple((x + (a == i + 1)) % orders[i] for i, x in enumerate(state)),
        (0,) * len(orders),
        range(len(orders) + 1),
        states=itertools.product(*map(range, orders)),
        name=lambda state: ",".join(map(str, state)),
    )


def _gridworld(n: int) -> Machine:
    return Machine.from_table([[max(s - 1, 0), min(s + 1, n - 1)] for s in range(n)])


def _flipflop(n: int = 2) -> Machine:
    check_size(n + 1, n + 1, "It")
    return Machine.from_table([[s, *range(1, n + 1)] for s in range(n + 1)])


def _dihedral(order: int) -> Machine:
    if order % 2:
        raise ValueError("A dihedral group is named by its number of elements, which is even.")
    n = order // 2
    return Machine.from_step(
        lambda s, advance: (s[0], (s[1] + s[0]) % n) if advance else (-s[0], s[1]),
        (1, 0),
        [0, 1],
        states=itertools.product((1, -1), range(n)),
        name=lambda s: f"{s[1]}{'+' if s[0] > 0 else '-'}",
    )


def _quaternion(_order: int) -> Machine:
    units = ["1", "i", "j", "k"]
    products = [
        ["1", "i", "j", "k"],
        ["i", "-1", "k", "-j"],
        ["j", "-k", "-1", "i"],
        ["k", "j", "-i", "-1"],
    ]
    table = {
        sign + unit: [(sign + product).removeprefix("--") for product in row]
        for sign in ("", "-")
        for unit, row in zip(units, products, strict=True)
    }
    return Machine.from_table(table, alphabet=units)


def _check_degree(n: int, least: int, index: int) -> None:
    if n < least:
        raise ValueError(f"This family starts at {least} points.")
    check_size(math.factorial(min(n, 20)) // index, 1, "It")


def _symmetric(n: int) -> Machine:
    _check_degree(n, least=2, index=1)
    return Machine.from_generators([range(n), [*range(1, n), 0], [1, 0, *range(2, n)]])


def _symmetric_all(n: int) -> Machine:
    _check_degree(n, least=2, index=1)
    check_size(math.factorial(n), math.factorial(n), "It")
    elements = itertools.permutations(range(n))
    return Machine.from_generators({"".join(map(str, g)): g for g in elements})


def _alternating(n: int) -> Machine:
    _check_degree(n, least=3, index=2)
    cycles = [[{0: 1, 1: x, x: 0}.get(i, i) for i in range(n)] for x in range(2, n)]
    return Machine.from_generators([range(n), *cycles])


def _stack(k: int, depth: int, *, strict: bool = False) -> Machine:
    """The state is the open brackets. If `strict`, an illegal bracket rejects for good.

    Otherwise any closer pops, and a bracket that would overflow or underflow is ignored. (Ignoring
    a mismatched closer too would make the machine unsolvable, which bounded Dyck is not.)
    """
    check_size(sum(k**d for d in range(min(depth, MAX_STATES.bit_length()) + 1)), 2 * k, "It")
    pairs = _BRACKETS[:k] if k <= len(_BRACKETS) else [(f"({i}", f"{i})") for i in range(k)]
    closer = {pair[0]: pair[1] for pair in pairs}

    def step(stack: tuple[str, ...] | None, bracket: str) -> tuple[str, ...] | None:
        if stack is not None and bracket in closer and len(stack) < depth:
            return (*stack, bracket)
        if stack and (bracket == closer[stack[-1]] if strict else bracket not in closer):
            return stack[:-1]
        return None if strict else stack

    return Machine.from_step(
        step,
        (),
        [*closer, *closer.values()],
        accepting=(lambda stack: stack == ()) if strict else None,
        name=lambda stack: "dead" if stack is None else "".join(stack) or "empty",
    )


_TOMITA = {  # for each state its targets on 0 and 1, then the accepting states
    1: ([[1, 0], [1, 1]], [0]),
    2: ([[2, 1], [0, 2], [2, 2]], [0]),
    3: ([[0, 1], [2, 0], [3, 4], [2, 3], [4, 4]], [0, 1, 3]),
    4: ([[1, 0], [2, 0], [3, 0], [3, 3]], [0, 1, 2]),
    5: ([[1, 2], [0, 3], [3, 0], [2, 1]], [0]),
    6: ([[1, 2], [2, 0], [0, 1]], [0]),
    7: ([[0, 1], [2, 1], [2, 3], [4, 3], [4, 4]], [0, 1, 2, 3]),
}


def _tomita(n: int) -> Machine:
    if n not in _TOMITA:
        raise ValueError("The Tomita languages are numbered 1 to 7.")
    table, accepting = _TOMITA[n]
    return Machine.from_table(table, accepting=accepting)


_FAMILIES: dict[str, Callable[..., Machine]] = {
    r"parity": lambda: _cyclic(2),
    r"flip-?flop(-?\d+)?": _flipflop,
    r"gridworld-?\d+": _gridworld,
    r"c-?\d+(-?x-?c-?\d+)*": _cyclic,
    r"d-?\d+": _dihedral,
    r"q-?8": _quaternion,
    r"a-?\d+": _alternating,
    r"s-?\d+": _symmetric,
    r"s-?\d+-all": _symmetric_all,
    r"dyck-?\d+-\d+": _stack,
    r"balanced-?\d+-\d+": functools.partial(_stack, strict=True),
    r"tomita-?\d+": _tomita,
}
