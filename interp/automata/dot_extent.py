"""How large a graph a DOT text describes, found before Graphviz builds it.

A short text can describe a huge one: `{a b c} -> {d e f}` is nine edges.
"""

import re

from interp.automata.checks import MAX_STATES, check_size

MAX_DEPTH, MAX_CHAIN = 100, 1000  # Graphviz's parser drops the graph somewhere beyond these
_QUOTED = r'"[^"\\]*(?:\\.[^"\\]*)*"?'
_NAME = rf"{_QUOTED}|[\w.\x80-\U0010ffff]+"
_TOKEN = re.compile(
    rf"""(?P<skip>/\*.*?(?:\*/|\Z)|(?://|\#)[^\n]*|\[(?:{_QUOTED}|[^\]"]+)*\]?)
    |(?P<open>(?:subgraph\b\s*(?:(?P<title>{_NAME})\s*)?)?\{{)|(?P<close>\}})
    |(?P<arrow>-[->])|(?P<comma>,)|(?P<name>{_NAME})""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)


def check_extent(text: str) -> None:
    """Raise `ValueError` if the graph is too large or too deeply nested, or text follows it."""
    check_size(1, text.count("->") - 1)
    names: set[str] = set()
    titled: dict[str, int] = {}  # a subgraph that is named again still has its nodes
    outer: list[tuple[int, int, int, str | None]] = []
    edges = sources = group = inside = chain = 0
    before = None
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if before == "close" and not outer and kind != "skip":  # Graphviz would ignore this text
            line_number = text.count("\n", 0, token.start()) + 1
            raise ValueError(
                f"Line {line_number} has text after the graph's closing brace. Remove the extra "
                "brace, or save each graph in its own file."
            )
        if kind in ("name", "open") and before not in ("arrow", "comma"):
            sources = chain = 0
        if kind == "arrow":
            sources, chain = group, chain + 1
        elif kind == "name":
            names.add(token[0])
            group = group + 1 if before == "comma" else 1
            inside, edges = inside + 1, edges + sources
        elif kind == "open":
            outer.append((sources, inside, chain, token["title"]))
            inside = titled.get(token["title"], 0)
        elif kind == "close" and outer:
            group = min(inside, len(names))
            sources, inside, chain, title = outer.pop()
            inside, edges = inside + group, edges + sources * group
            if title in titled:  # its new nodes join the arrows that it already has
                edges += chain * len(names) ** 2
            if title:
                titled[title] = group
        if len(outer) > MAX_DEPTH or chain > MAX_CHAIN:
            raise ValueError(
                f"The graph is nested too deeply: it may have {MAX_DEPTH} levels of braces, and "
                f"{MAX_CHAIN:,} arrows in one statement."
            )
        if edges > MAX_STATES or len(names) > MAX_STATES:
            check_size(len(names) // 2, 1)  # the graph's attributes are names too
            check_size(1, edges - 1)
        before = before if kind == "skip" else kind
