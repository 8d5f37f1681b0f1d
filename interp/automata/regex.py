"""Compile a regular expression to a DFA. Python's own parser reads the pattern."""

import itertools
import re
from collections.abc import Iterable, Iterator
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from interp.automata import build

MAX_NODES = 5_000
MAX_SYMBOLS = 1_000
MAX_CHARACTERS = 50_000
MAX_WORK = 10**7  # nodes followed while determinising
_UNSUPPORTED = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional",
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
    "AT": "a word boundary or a line anchor",
}
_ANCHORS = {"AT_BEGINNING": "^", "AT_BEGINNING_STRING": "^", "AT_END": "$", "AT_END_STRING": r"\Z"}


class _Nfa:
    """Thompson's construction. Node 0 is the start."""

    def __init__(self) -> None:
        self.jumps: list[list[tuple[int, str]]] = [[]]  # target, and the anchor that must hold
        self.reads: dict[int, tuple[Any, int]] = {}  # node -> atom and flags; it leads to node + 1

    def node(self, *sources: int, anchor: str = "") -> int:
        if len(self.jumps) >= MAX_NODES:
            raise ValueError(
                f"The pattern is too large: written out, it has more than {MAX_NODES:,} parts."
            )
        for source in sources:
            self.jumps[source].append((len(self.jumps), anchor))
        self.jumps.append([])
        return len(self.jumps) - 1

    def add(self, items: Any, at: int, flags: int) -> int:
        """Continue from node `at` with parsed `items`, and return the node where they end."""
        for op, value in items:
            if op.name in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
                self.reads[self.node(at)] = (op, value), flags
                at = self.node()
            elif op.name == "SUBPATTERN":
                _, on, off, inner = value
                at = self.add(inner, at, (flags | on) & ~off)
            elif op.name == "BRANCH":
                at = self.node(*(self.add(branch, at, flags) for branch in value[1]))
            elif op.name in ("MAX_REPEAT", "MIN_REPEAT"):
                at = self.repeat(value, at, flags)
            elif op.name == "AT" and value.name in _ANCHORS and not flags & re.MULTILINE:
                at = self.node(at, anchor=_ANCHORS[value.name])
            else:
                feature = _UNSUPPORTED.get(op.name, "a lookahead or lookbehind")
                raise ValueError(f"The pattern uses {feature}, which is not supported.")
        return at

    def repeat(self, value: Any, at: int, flags: int) -> int:
        least, most, inner = value
        for _ in range(least):
            at = self.add(inner, self.node(at), flags)
        if most == _parser.MAXREPEAT:
            loop = self.node(at)
            end = self.add(inner, loop, flags)
            self.jumps[end].append((loop, ""))
            return self.node(loop)
        exits = [at]
        for _ in range(most - least):
            exits.append(self.add(inner, self.node(exits[-1]), flags))
        return self.node(*exits)

    def closure(self, node: int, *anchors: str) -> int:
        """The nodes within reach of `node` without reading, as bits."""
        seen, stack = {node}, [node]
        while stack:
            for target, anchor in self.jumps[stack.pop()]:
                if target not in seen and (not anchor or anchor in anchors):
                    seen.add(target)
                    stack.append(target)
        return sum(1 << node for node in seen)


def from_regex(pattern: str, alphabet: Iterable[Any] | None) -> build.Fields:
    """Determinise the pattern. A state is the set of nodes that wait for a symbol, as bits."""
    if not isinstance(pattern, str):
        raise TypeError(f"The pattern must be a string, not {pattern!r}.")
    if len(pattern) > MAX_CHARACTERS:
        raise ValueError(f"The pattern is too large: it has over {MAX_CHARACTERS:,} characters.")
    nfa = _Nfa()
    try:
        parsed = _parser.parse(pattern)
        end = nfa.add(parsed, 0, parsed.state.flags)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"The pattern is not a valid regular expression: {error}.") from None
    symbols = _symbols(nfa, alphabet)
    if "\n" in symbols and any(anchor == "$" for jumps in nfa.jumps for _, anchor in jumps):
        raise ValueError(r"With a line break in the alphabet, write \Z in place of $.")

    readers = dict.fromkeys(symbols, 0)
    for node, (atom, flags) in nfa.reads.items():
        single = _parser.SubPattern(_parser.State(), [atom])
        matches = list(filter(_compiler.compile(single, flags).fullmatch, symbols))
        if not matches and atom[0].name == "LITERAL":
            raise ValueError(f"The pattern uses {chr(atom[1])!r}, which is not in the alphabet.")
        for symbol in matches:
            readers[symbol] |= 1 << node
    waiting, accepted = sum(1 << node for node in nfa.reads), 1 << len(nfa.jumps)

    def state_at(node: int, *anchors: str) -> int:
        done = nfa.closure(node, *anchors, "$", r"\Z") >> end & 1
        return nfa.closure(node, *anchors) & waiting | accepted * done

    after = {node: state_at(node + 1) for node in nfa.reads}
    work = 0

    def step(state: int, symbol: str) -> int:
        nonlocal work
        active, result = state & readers[symbol], 0
        if (work := work + active.bit_count()) > MAX_WORK:
            raise ValueError(f"The pattern is too large: its DFA takes over {MAX_WORK:,} steps.")
        while active:
            node = active.bit_length() - 1
            result |= after[node]
            active ^= 1 << node
        return result

    return build.from_step(
        step, state_at(0, "^"), symbols, accepting=lambda state: state & accepted, name=hex
    )


def _symbols(nfa: _Nfa, alphabet: Iterable[Any] | None) -> list[str]:
    if alphabet is None:
        spans = {span for atom in nfa.reads.values() for span in _spelt_out(*atom)}
        alphabet = {chr(code) for span in spans for code in span[: MAX_SYMBOLS + 1]}
    symbols = [str(symbol) for symbol in itertools.islice(build.ordered(alphabet), MAX_SYMBOLS + 1)]
    if not 0 < len(symbols) <= MAX_SYMBOLS:
        raise ValueError(
            f"A pattern needs between 1 and {MAX_SYMBOLS:,} symbols. Pass them as alphabet='ab'."
        )
    for symbol in symbols:
        if len(symbol) != 1:
            raise ValueError(f"A pattern's symbols are single characters, and {symbol!r} is not.")
    return symbols


def _spelt_out(atom: Any, flags: int) -> Iterator[range]:
    for op, value in atom[1] if atom[0].name == "IN" else [atom]:
        if op.name not in ("LITERAL", "RANGE") or flags & re.IGNORECASE:
            raise ValueError(
                r"With '.', '[^...]', a class such as '\d', or '(?i)', the pattern does not "
                "spell out its symbols. Pass them as alphabet='ab'."
            )
        low, high = (value, value) if op.name == "LITERAL" else value
        yield range(low, high + 1)
