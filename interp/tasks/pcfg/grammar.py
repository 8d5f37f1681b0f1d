"""Reading a probabilistic context-free grammar in NLTK's notation."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

MASK, PAD = "<mask>", "<pad>"
MAX_CHARACTERS, MAX_RULES, MAX_WORDS, MAX_SYMBOLS = 200_000, 5000, 2000, 256
TOLERANCE = 0.01  # sums this close to 1 are rounding, and are rescaled

_EXAMPLE = "S -> NP VP [0.7] | 'word' [0.3]"
_TOKEN = re.compile(
    r"""(?P<skip>\\[^\S\n]*\n|[^\S\n]+|\#.*)|(?P<end>\n)|(?P<arrow>-+>|→)|(?P<bar>\|)
    |(?P<word>'[^'\n]*'|"[^"\n]*")|(?P<chance>\[[^\]\n]*\])|(?P<start>%\ *start\b)
    # NLTK's names, those of its tree transforms (@NP, S+VP, NP|<DT-NN>), and treebank tags.
    |(?P<name>[\w/@$.,:`-](?:\|<[^\s>]*>|(?!->)[\w\u0300-\u036f/^<>@+$=.,:`-])*)|(?P<other>.)""",
    re.VERBOSE,
)
_CHANCE = re.compile(r"\[\s*((?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*(?:/\s*([1-9]\d*)\s*)?\]")


class Symbol(NamedTuple):
    """A nonterminal, or a word of the sentences. One name may serve as both."""

    name: str
    is_word: bool = False


class Rule(NamedTuple):
    """`parent` becomes `children` with probability `chance`. `line` is where that is written."""

    parent: str
    children: tuple[Symbol, ...]
    chance: float  # NaN while parsing, if the text gives none
    line: int


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


@dataclass(frozen=True)
class Grammar:
    """Checked rules. `nonterminals` begins with the start symbol, and `words` is as first written.

    >>> grammar = Grammar.parse("S -> 'a' S 'b' [0.4] | 'c' [0.6]")
    >>> grammar.nonterminals, grammar.words
    (('S',), ('a', 'b', 'c'))
    """

    rules: tuple[Rule, ...]
    nonterminals: tuple[str, ...]
    words: tuple[str, ...]
    has_start_directive: bool = False

    @classmethod
    def parse(cls, text: str) -> "Grammar":
        """The grammar in a text, or a ValueError that names the line or the symbol at fault."""
        require_at_most("characters", len(text), MAX_CHARACTERS)
        rules: list[Rule] = []
        starts = []
        for tokens in _statements(text):
            if [token.kind for token in tokens] == ["start", "name"]:
                starts.append(tokens[1].text)
            else:
                rules += _rules(tokens)
        if not rules:
            raise ValueError(f"The grammar has no rules. One looks like {_EXAMPLE}")
        rules = _assign_default_probabilities(rules)
        names = tuple(dict.fromkeys([*starts, *(rule.parent for rule in rules)]))
        words = tuple(dict.fromkeys(s.name for r in rules for s in r.children if s.is_word))
        require_at_most("rules", len(rules), MAX_RULES)
        require_at_most("words", len(words), MAX_WORDS)
        require_at_most("nonterminals", len(names), MAX_SYMBOLS)
        _require_defined(rules, starts)
        grammar = cls(_normalised(rules), names, words, bool(starts))
        productive = grammar._productive()
        if stuck := [name for name in names if name not in productive]:
            raise ValueError(
                f"{_listed(stuck)} can never finish: each of the rules leads back to such a "
                "symbol. Add a rule that ends in words."
            )
        return grammar

    def _productive(self) -> set[str]:
        return finishing(
            [(r.parent, [s.name for s in r.children if not s.is_word]) for r in self.rules]
        )

    def unreachable(self) -> list[str]:
        """The nonterminals that no tree holds."""
        edges = [(s.name, [r.parent]) for r in self.rules for s in r.children if not s.is_word]
        reached = finishing([(self.nonterminals[0], []), *edges])
        return [name for name in self.nonterminals if name not in reached]

    def require_unambiguous_start(self) -> None:
        """Raise ValueError if the first rule's symbol is only a part of a larger grammar."""
        if self.has_start_directive:
            return
        start, unreachable = self.nonterminals[0], self.unreachable()
        for rule in self.rules:
            used = {child.name for child in rule.children if not child.is_word}
            if rule.parent in unreachable and (start in used or rule.parent == "S"):
                raise ValueError(
                    f"The first rule makes {start} the start symbol, so no sentence would contain "
                    f"{rule.parent} (line {rule.line}). Add a line that names the start symbol, "
                    f"such as %start {rule.parent} or %start {start}."
                )


def finishing(needs: Sequence[tuple[str, Iterable[str]]]) -> set[str]:
    """The least set that has each name whose needs, in one of its entries, are all in the set."""
    found: set[str] = set()
    while more := {name for name, some in needs if name not in found and found.issuperset(some)}:
        found |= more
    return found


def require_at_most(what: str, count: int, limit: int) -> None:
    """Refuse a grammar that is too large."""
    if count > limit:
        raise ValueError(f"The grammar has {count:,} {what}, and the limit is {limit:,}.")


def _statements(text: str) -> list[list[_Token]]:
    """The tokens of each rule. A bar at the end or start of a line joins it to its neighbour.

    Before the next rule, a bar at the end of a line introduces an empty alternative instead.
    """
    lines: list[list[_Token]] = [[]]
    line = 1
    for match in _TOKEN.finditer("\n".join(text.splitlines())):
        kind = str(match.lastgroup)
        if kind == "end":
            lines.append([])
        elif kind != "skip":
            value = unicodedata.normalize("NFC", match[0]) if kind == "name" else match[0]
            lines[-1].append(_Token(kind, value, line))
        line += match[0].count("\n")
    statements: list[list[_Token]] = []
    for tokens in filter(None, lines):
        kinds = [token.kind for token in tokens[:2]]
        is_statement = kinds in (["name", "arrow"], ["start", "name"])
        if statements and not is_statement and "bar" in (kinds[0], statements[-1][-1].kind):
            statements[-1] += tokens
        else:
            statements.append(tokens)
    return statements


def _fault(token: _Token, problem: str) -> ValueError:
    return ValueError(f"Line {token.line} of the grammar: {problem}")


def _rules(tokens: list[_Token]) -> Iterator[Rule]:
    if [token.kind for token in tokens[:2]] != ["name", "arrow"]:
        start = " ".join(token.text for token in tokens[:6])
        raise _fault(
            tokens[0],
            f"{start[:60]!r} does not start with one nonterminal and an arrow, as in {_EXAMPLE}",
        )
    parent, children, closed = tokens[0].text, list[Symbol](), False
    for token in [*tokens[2:], _Token("bar", "|", tokens[-1].line)]:
        if token.kind == "bar":
            if not closed:
                yield Rule(parent, tuple(children), math.nan, token.line)
            children, closed = [], False
        elif token.kind not in ("name", "word", "chance"):
            raise _fault(
                token,
                f"{token.text!r} is out of place. Write one nonterminal's rules on a line, words "
                "between straight quotes, and probabilities between square brackets.",
            )
        elif closed:
            raise _fault(token, f"{token.text[:60]} follows a probability. Put | between rules.")
        elif token.kind == "chance":
            yield Rule(parent, tuple(children), _chance(token), token.line)
            closed = True
        elif token.kind == "name":
            children.append(Symbol(token.text))
        elif (word := token.text[1:-1]) in (MASK, PAD):
            raise _fault(token, f"{word} is a token of the task, so it cannot be a word.")
        elif word:
            children.append(Symbol(word, is_word=True))


def _chance(token: _Token) -> float:
    match = _CHANCE.fullmatch(token.text)
    if not match or not 0 <= (chance := float(match[1]) / float(match[2] or 1)) <= 1:
        raise _fault(
            token, f"{token.text[:60]} is not a probability from 0 to 1, like [0.25] or [1/4]."
        )
    return chance


def _assign_default_probabilities(rules: list[Rule]) -> list[Rule]:
    """In a grammar with no probabilities, a nonterminal's distinct rules are equally likely."""
    unweighted = [rule for rule in rules if math.isnan(rule.chance)]
    if not unweighted:
        return rules
    if len(unweighted) < len(rules):
        rule = unweighted[0]
        children = " ".join(repr(s.name) if s.is_word else s.name for s in rule.children)
        raise ValueError(
            f"Line {rule.line} of the grammar: {rule.parent} -> {children[:60]} has no "
            "probability, like [0.5]. Give one to every rule, or to none for equally likely rules."
        )
    distinct_rules = {(rule.parent, rule.children): rule for rule in rules}.values()
    rule_counts = Counter(rule.parent for rule in distinct_rules)
    return [rule._replace(chance=1 / rule_counts[rule.parent]) for rule in distinct_rules]


def _require_defined(rules: list[Rule], starts: list[str]) -> None:
    defined = {rule.parent for rule in rules}
    if len(set(starts)) > 1 or not defined.issuperset(starts):
        raise ValueError(f"%start must name one symbol that has rules, not {_listed(starts)}.")
    for rule in rules:
        for name, is_word in rule.children:
            if not is_word and name not in defined:
                raise ValueError(
                    f"Line {rule.line} of the grammar: {name} has no rules. "
                    f"Give it some or, if it is a word, quote it: {name!r}."
                )


def _normalised(rules: list[Rule]) -> tuple[Rule, ...]:
    """The rules that can be used, with each nonterminal's probabilities summing to exactly 1."""
    groups = defaultdict(list)
    for rule in rules:
        groups[rule.parent].append(rule)
    totals = {name: math.fsum(rule.chance for rule in some) for name, some in groups.items()}
    for name, total in totals.items():
        if round(abs(total - 1), 9) > TOLERANCE:
            lines = list(dict.fromkeys(str(rule.line) for rule in groups[name]))
            raise ValueError(
                f"The probabilities of {name} sum to {total:.6g}, not 1 "
                f"(line{'s' * (len(lines) > 1)} {_listed(lines)} of the grammar)."
            )
    return tuple(r._replace(chance=r.chance / totals[r.parent]) for r in rules if r.chance)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + ", …" * (len(names) > 8)
