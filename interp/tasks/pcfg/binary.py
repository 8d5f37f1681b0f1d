"""Any grammar as tables in which a span either is a word or splits in two.

Helper symbols stand for the tails of long rules and for words that have siblings. What remains is
a chain of symbols over one span, through unary rules or past siblings that come out empty. Chains
of every length are summed beforehand, so cycles cost nothing later.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass, fields, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.tasks.pcfg.grammar import MAX_SYMBOLS, Grammar, Symbol, require_at_most

MAX_SPLITS = 1000
Square = Float[Tensor, "symbol symbol"]


@dataclass(frozen=True, eq=False)
class Binary:
    """The symbols are the grammar's nonterminals, in order, and then the helpers."""

    grammar: Grammar
    owner: Int[Tensor, " symbol"]  # the nonterminal whose rules a symbol belongs to
    words: Float[Tensor, "symbol word"]
    pairs: Int[Tensor, "2 pair"]  # each left and right child that some rule has
    splits: Float[Tensor, "symbol pair"]
    named: Square  # the weight of the chains from top to bottom that hold a nonterminal
    unnamed: Square  # and of those that hold helpers alone

    @property
    def chains(self) -> Square:
        return self.named + self.unnamed

    def to(self, device: torch.device) -> "Binary":
        """The tables on a device."""
        moved = {each.name: getattr(self, each.name).to(device) for each in fields(self)[1:]}
        return replace(self, **moved)


@functools.lru_cache(maxsize=16)
def binary(text: str) -> Binary:
    """The tables of the grammar in a text, in float64.

    >>> binary("S -> S [0.5] | 'a' [0.5]").chains
    tensor([[2.]], dtype=torch.float64)
    """
    grammar = Grammar.parse(text)
    owner, rules = _short_rules(grammar)
    pairs = {pair: i for i, pair in enumerate({k[1:]: 0 for k in rules if len(k) == 3})}
    word_ids = {word: id_ for id_, word in enumerate(grammar.words)}
    words, splits, unary, empty = (
        torch.zeros(len(owner), *shape, dtype=torch.float64)
        for shape in ([len(word_ids)], [len(pairs)], [len(owner)], [])
    )
    for (parent, *children), chance in rules.items():
        match children:
            case []:
                empty[parent] = chance
            case [str(word)]:
                words[parent, word_ids[word]] = chance
            case [int(child)]:
                unary[parent, child] = chance
            case _:
                splits[parent, pairs[tuple(children)]] = chance
    sides = torch.tensor(list(pairs), dtype=torch.long).reshape(-1, 2).T
    steps = _steps(empty, unary, splits, sides, words.any(1))
    helper = torch.arange(len(owner)) >= len(grammar.nonterminals)
    unnamed = _closure(steps * helper * helper[:, None]) * helper
    first_named = (torch.eye(len(owner)) + unnamed @ steps) * ~helper
    named = first_named @ _closure(steps)
    return Binary(grammar, torch.tensor(owner), words, sides, splits, named, unnamed)


def _short_rules(grammar: Grammar) -> tuple[list[int], dict[tuple, float]]:
    """Each symbol's owner, and the chance of each (parent, *children), two children at most."""
    ids = {name: id_ for id_, name in enumerate(grammar.nonterminals)}
    owner = list(ids.values())
    helpers: dict[tuple, int] = {}
    rules: dict[tuple, float] = defaultdict(float)

    def helper(*key: int | str) -> int:
        if key not in helpers:
            helpers[key] = len(owner)
            owner.append(int(key[0]))
            rules[helpers[key], *key[1:]] = 1.0
        return helpers[key]

    def alone(symbol: Symbol) -> int | str:
        return symbol.name if symbol.is_word else ids[symbol.name]

    for rule in grammar.rules:
        parent, children = ids[rule.parent], list(map(alone, rule.children))
        if len(children) > 1:
            children = [helper(parent, c) if isinstance(c, str) else c for c in children]
        while len(children) > 2:
            children[-2:] = [helper(parent, *children[-2:])]
        rules[parent, *children] += rule.chance
    cut = "once long rules are cut into pairs"
    require_at_most(f"symbols {cut}", len(owner), MAX_SYMBOLS)
    require_at_most(f"rules of two symbols {cut}", sum(len(k) == 3 for k in rules), MAX_SPLITS)
    return owner, rules


def _steps(
    empty: Float[Tensor, " symbol"],
    unary: Square,
    splits: Float[Tensor, "symbol pair"],
    pairs: Int[Tensor, "2 pair"],
    lexical: Bool[Tensor, " symbol"],
) -> Square:
    """The weight with which a symbol hands all its words to one child."""
    left, right = pairs
    identity = torch.eye(len(empty), dtype=empty.dtype)

    def given(null: Tensor) -> Square:
        beside = unary.index_add(1, left, splits * null[right])
        return beside.index_add_(1, right, splits * null[left])

    def once_more(null: Tensor) -> Tensor:
        return empty + unary @ null + splits @ (null[left] * null[right])

    nullable = empty > 0
    for _ in range(len(empty) * bool(nullable.any())):
        nullable = once_more(nullable.double()) > 0
    # The chance of coming out empty is the least fixed point, which Newton's method nears from 0.
    null = torch.zeros_like(empty)
    for _ in range(100):
        if (gap := once_more(null) - null).abs().le(1e-14 * null).all():
            break
        slope = given(null) * nullable * nullable[:, None]
        null = null + torch.linalg.solve(identity - slope, gap) * nullable
    # A symbol that is always empty has no words to hand on, and its chains need not converge.
    edges, wordy = given(torch.ones_like(null)), lexical
    for _ in empty:
        wordy = lexical | (edges @ wordy.double() > 0)
    return given(null) * wordy


def _closure(steps: Square) -> Square:
    """I + steps + steps² + …, by squaring. Unlike an inverse, that keeps zeros exact."""
    total = torch.eye(len(steps), dtype=steps.dtype)
    for _ in range(64):
        if not steps.any():
            break
        total, steps = total + total @ steps, steps @ steps
    return total
