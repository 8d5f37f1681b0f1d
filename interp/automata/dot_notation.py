"""Detect DOT labels that denote something other than one input symbol.

Each would otherwise be read as a symbol, and the machine would have the wrong language.
"""

import re
from collections.abc import Collection, Mapping

from interp.automata.dot_graph import Edge, StateGraph
from interp.automata.dot_labels import looks_like_a_list, plain

_LITERAL_HINT = "If each label is one ordinary symbol, pass separator=''."
_MAX_LABEL_LENGTH = 500  # only this prefix is searched, which bounds the time of backtracking
_EPSILON = re.compile(r"(?i)[εϵɛ𝜀𝜖λ]|\$?[\\@<]?(eps|epsilon|varepsilon|lambda)[>$]?")
_GUARD = re.compile(
    r"^[(\s]*([!~¬]\s*|not\s+)[\w(]|[\w)](\s*(&&?|\|\||[∧∨])\s*|\s+(and|or)\s+|\s*\|\s*(?=[!~¬]))"
    r"[!~¬(\w]|^⊤$"
)
_WILDCARD = re.compile(r"(?i)else|others?|otherwise|default|any|\\?sigma|(?-i:Σ)(\s*[-−∖\\].+)?")
_CHARACTER_RANGE = re.compile(
    r"\[\^.+\]|\[.*\w-\w.*\]|\d\s*(-|–|\.\.\.?)\s*\d+|(?i:[a-z]\s*(-|–|\.\.\.?)\s*[a-z])"
)
_PROBABILITY = re.compile(r"(.*[:(]\s*)?(0\.\d+|1\.0+)\)?")
_REWRITE = re.compile(r"\S\s*(→|->|↦)\s*\S")
_SHORT_SYMBOLS = re.compile(r"(\S|\d+)(\s+(\S|\d+))+|(\w|\d+)(\s*[;+]\s*(\w|\d+))+")
_STACK_CALL = re.compile(r"(?i)\S\s*([/,;:]\s*(push|pop)\s*\(|[/:]\s*(push|pop)\s+\S)")
_STACK_KEYWORD = re.compile(r"(?i)\S\s*[/:]\s*(push|pop)\b")
_TUPLE = re.compile(r"\([^(),]*,[^()]*\)")
# "input, popped / pushed" in its usual spellings, or a Turing machine's "read / write, move".
_STACK_TRIPLE = re.compile(
    r"[^\s,;]+\s*[,;]\s*[^\s,;/|]+\s*(/|→|->|\|)|[^\s,;]+\s*,\s*[^\s,;]+\s*;"
    r"|[^\s,;]+\s*(→|->|;)\s*[^\s,;]+\s*[,/]|[^\s,;]+\s*[,;]\s*(?i:push|pop)\s+\S"
)
_OMEGA_ACCEPTANCE = re.compile(r"\[[^\]]{0,20}(Büchi|Rabin|Streett|parity m)|\b(Inf|Fin)\(")


def check_automaton_class(graph: StateGraph, *, is_separator_set: bool) -> None:
    """Raise `ValueError` if `graph` is an ω-automaton, or its labels operate on a stack or tape."""
    if _OMEGA_ACCEPTANCE.search(graph.caption):
        raise ValueError(
            f"The graph is an ω-automaton (label={graph.caption:.100}): it has Boolean guards and "
            "accepts infinite words. A Machine reads finite words of symbols."
        )
    has_accepting_state = any(node.accepting for node in graph.nodes.values())
    edges = {plain(edge.label)[:_MAX_LABEL_LENGTH]: edge for edge in graph.edges}
    matches = [
        edge
        for label, edge in edges.items()
        if _STACK_CALL.search(label) or (has_accepting_state and _STACK_KEYWORD.search(label))
    ]
    if not is_separator_set:
        triples = [
            edge for label, edge in edges.items() if _STACK_TRIPLE.match(_TUPLE.sub("_", label))
        ]
        # In a Mealy machine, "a,b/x" on some of the edges lists two inputs.
        if has_accepting_state or len(triples) == len(edges):
            matches += triples
    if matches:
        raise ValueError(
            f"{matches[0]} looks like a stack or tape operation, and a Machine has no stack or "
            "tape. If it is a Mealy label, pass kind='mealy', with separator=',' if it lists "
            f"several inputs. {_LITERAL_HINT}"
        )


def check_symbols(graph: StateGraph, symbol_edges: Mapping[str, Edge], *, complete: bool) -> None:
    """Raise `ValueError` for a symbol that is probably a guard, a list or the empty string.

    `symbol_edges` maps each symbol to an edge that has it. `complete` says that every state has a
    transition on each of several symbols, so that they partition the input whatever they denote.
    """
    declared_symbols = set(graph.hint.alphabet) if graph.hint else set()
    # AALpy and LearnLib, which use this marker, write one edge for each state and symbol.
    is_one_edge_per_symbol = complete and graph.start_marker.startswith("__start")
    for symbol, edge in symbol_edges.items():
        if symbol in declared_symbols:
            continue
        text = symbol[:_MAX_LABEL_LENGTH]
        if _EPSILON.fullmatch(text) and not is_one_edge_per_symbol:
            raise ValueError(
                f"{edge} reads no input, so the machine is non-deterministic. {_LITERAL_HINT}"
            )
        if _is_guard(text, graph, symbol_edges):
            if is_one_edge_per_symbol:
                continue
            raise ValueError(
                f"{edge} is a Boolean guard, not a symbol. Write one edge for each assignment of "
                f"the variables, with a name for it as the label. {_LITERAL_HINT}"
            )
        if not complete and (notation := _identify_notation(text, edge, graph)):
            raise ValueError(
                f"{edge} is {notation}, not a symbol. Write one edge for each symbol. "
                + _LITERAL_HINT
            )
        words = text.split()
        if (
            _SHORT_SYMBOLS.fullmatch(text)
            or (looks_like_a_list(symbol) and not is_one_edge_per_symbol)
            or (len(words) > 1 and not complete and any(word in symbol_edges for word in words))
        ):
            separator = next((character for character in ",;|+\n" if character in symbol), " ")
            raise ValueError(
                f"{edge} is ambiguous: it may be one symbol or several. "
                f"Pass separator={separator!r} to split it, or separator='' to keep it."
            )


def _is_guard(symbol: str, graph: StateGraph, alphabet: Collection[str]) -> bool:
    if graph.name == "MONA_DFA":  # MONA writes guards as bit patterns, such as "1X"
        return True
    if symbol == "1":  # Spot, whose start marker is "I", writes true as "1"
        return graph.start_marker == "I" and sum(map(str.isdigit, alphabet)) == 1
    if symbol.lower() == "true":
        return not any(other.lower() == "false" for other in alphabet)
    return _GUARD.search(symbol) is not None


def _identify_notation(symbol: str, edge: Edge, graph: StateGraph) -> str | None:
    """Return the name of the notation that `symbol` is written in, or None."""
    is_only_edge = symbol in ("*", ".", "_") and all(
        e == edge for e in graph.edges if e.source == edge.source
    )
    if _WILDCARD.fullmatch(symbol) or (is_only_edge and edge.source == edge.target):
        return "a wildcard"
    if _CHARACTER_RANGE.fullmatch(symbol):
        return "a character range"
    if _PROBABILITY.fullmatch(symbol):
        return "a transition probability"
    if _REWRITE.search(symbol):
        return "a stack or tape operation"
    return None
