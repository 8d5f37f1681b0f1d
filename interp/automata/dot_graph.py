"""Parse DOT text into the nodes, edges and start state of a state diagram."""

import html
import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from interp.automata.checks import check_size
from interp.automata.dot_extent import check_extent
from interp.automata.dot_labels import plain
from interp.automata.graphviz import run_graphviz

HINT_ATTRIBUTE = "interp"  # stores what DOT cannot express: the kind, and the order of the ids
_MARKER_SHAPES = ("none", "point", "plain", "plaintext")
_MARKER_NAMES = ("", "start", "init", "initial")
# Graphviz has no parse-only mode. Its "nop2" engine keeps given positions, so it does no layout.
_PARSE_ARGUMENTS = ("-Tdot_json", "-Glayout=nop2", "-Npos=0,0", "-Gsplines=none", "-Gcharset=utf8")
_STRICT_KEYWORD = re.compile(r"(?is)\A((?:\s+|/\*.*?\*/|(?://|#)[^\n]*)*+)strict\b")
_FORMATTING_TAG = re.compile(r"(?is)<(b|i|u|font|sub|sup)(?: [^<>]*)?>([^<]*)</\1>")
_MAX_TAG_DEPTH = 4


class Hint(BaseModel):
    """The value of `HINT_ATTRIBUTE`."""

    kind: Literal["semiautomaton", "dfa", "moore", "mealy"] | None = None
    alphabet: list[str] = []
    outputs: list[str] = []


class Node(NamedTuple):
    """A node. `shape` is lower case, and "none" if the node is invisible."""

    label: str
    shape: str
    accepting: bool


class Edge(NamedTuple):
    """An edge, in the direction in which its arrow is drawn."""

    source: str
    target: str
    label: str

    def __str__(self) -> str:
        return f'The edge {self.source} -> {self.target} [label="{self.label:.200}"]'


class StateGraph(NamedTuple):
    """A state diagram without its start marker. `hint` is None unless `write` saved it."""

    name: str
    caption: str
    nodes: dict[str, Node]
    edges: list[Edge]
    start: str
    start_marker: str
    hint: Hint | None


def parse_graph(text: str) -> StateGraph:
    """Parse `text`. Raise `ValueError` unless it is one directed graph with one start state."""
    has_hint = re.search(rf'\b{HINT_ATTRIBUTE}\s*=\s*"', text) is not None
    # Only the names that `write` escaped are exact. Other text is read as Graphviz displays it.
    graph = _load_json_graph(text if has_hint else unicodedata.normalize("NFC", text))
    decode_label: Callable[[str], str] = str if has_hint else _strip_formatting
    objects = graph["objects"]
    nodes = {
        node["name"]: _convert_node(node, decode_label)
        for node in objects[graph["_subgraph_cnt"] :]
    }
    edges: list[Edge] = []
    invisible_edges: list[Edge] = []
    for edge in graph["edges"]:
        source, target = objects[edge["tail"]]["name"], objects[edge["head"]]["name"]
        label, direction = decode_label(edge.get("label", "")), edge.get("dir")
        destination = invisible_edges if "invis" in edge.get("style", "") else edges
        if direction != "back":
            destination.append(Edge(source, target, label))
        if direction in ("back", "both"):
            destination.append(Edge(target, source, label))
    start_edge = _remove_start_markers(nodes, edges, invisible_edges)
    hint = None
    if HINT_ATTRIBUTE in graph:
        try:
            hint = Hint.model_validate_json(plain(graph[HINT_ATTRIBUTE]))
        except ValueError:
            raise ValueError(
                f"The graph attribute {HINT_ATTRIBUTE!r} is damaged. Delete its line."
            ) from None
    caption = graph.get("label", "")
    return StateGraph(
        graph["name"], caption, nodes, edges, start_edge.target, start_edge.source, hint
    )


def _load_json_graph(text: str) -> dict[str, Any]:
    """Return Graphviz's JSON description of the graph in `text`."""
    check_extent(text)
    # A strict graph would silently keep only one of the edges between two states.
    text = _STRICT_KEYWORD.sub(r"\1", text).rstrip("; \t\n")
    process = run_graphviz(text, *_PARSE_ARGUMENTS)
    messages = process.stderr.decode(errors="replace")
    # Other messages concern only the appearance, such as an unknown colour.
    syntax_error = re.search(r"syntax (error|ambiguity).*", messages)
    if syntax_error or not process.stdout:
        cause = syntax_error[0] if syntax_error else messages.strip() or "it has no graph"
        raise ValueError(f"The file is not a valid DOT graph, 'digraph {{ ... }}': {cause:.200}.")
    graph = json.loads(process.stdout, object_pairs_hook=_make_json_object, strict=False)
    if not graph["directed"]:
        raise ValueError("The graph is undirected. Write 'digraph', and '->' for transitions.")
    graph = {"objects": [], "edges": []} | graph
    check_size(len(graph["objects"]) - graph["_subgraph_cnt"] - 1, 1)  # one node marks the start
    check_size(1, len(graph["edges"]) - 1)
    return graph


def _make_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keep Graphviz's own keys where an attribute, such as `name` or `edges`, repeats one."""
    if pairs and pairs[0][0] == "_gvid":  # a node or an edge: its own keys come first
        return dict(reversed(pairs))
    reserved_keys = ("directed", "objects", "edges", "_subgraph_cnt")
    return {k: v for k, v in pairs if k not in reserved_keys or not isinstance(v, str)}


def _convert_node(attributes: dict[str, Any], decode_label: Callable[[str], str]) -> Node:
    shape = (
        "none" if "invis" in attributes.get("style", "") else attributes.get("shape", "").lower()
    )
    accepting = shape.startswith("double") or attributes.get("peripheries") == "2"
    label = attributes.get("label", r"\N")
    return Node(attributes["name"] if label == r"\N" else decode_label(label), shape, accepting)


def _strip_formatting(label: str) -> str:
    """Remove font tags and left justification from `label`, and decode its HTML entities."""
    if "</" in label:
        for _ in range(_MAX_TAG_DEPTH):
            label = _FORMATTING_TAG.sub(r"\2", label)
    if label.endswith(r"\l"):
        label = label.removesuffix(r"\l").replace(r"\l", r"\n")
    if "&" in label:
        label = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), label)
    return label


def _remove_start_markers(
    nodes: dict[str, Node], edges: list[Edge], invisible_edges: list[Edge]
) -> Edge:
    """Remove the nodes that are not states, with their edges, and return the start arrow."""
    targets = {edge.target for edge in edges}
    sources = {edge.source for edge in edges if edge.label.strip()}
    transition_sources = {e.source for e in edges if e.label.strip().lower() not in _MARKER_NAMES}

    def is_marker(name: str, node: Node) -> bool:
        if name.lower().startswith("__start"):
            return True
        if name in targets or name in transition_sources:
            return False
        has_marker_name = name.strip("_ ").lower() in _MARKER_NAMES or not node.label.strip()
        if name in sources:  # the label "start" is a symbol unless the node is a marker
            return node.shape in _MARKER_SHAPES and (node.shape == "point" or has_marker_name)
        return node.shape in _MARKER_SHAPES or has_marker_name

    markers = {name for name, node in nodes.items() if is_marker(name, node)}
    start_edges = [edge for edge in edges if edge.source in markers] or [
        edge for edge in invisible_edges if edge.source in markers
    ]
    starts = {edge.target: edge for edge in start_edges if edge.target not in markers}
    if not starts:
        raise ValueError("No start state is marked. Add a line such as '__start0 -> s0;'.")
    if len(starts) > 1:
        raise ValueError(
            f"The machine is non-deterministic: it has several starts, {sorted(starts)}."
        )
    edges[:] = [edge for edge in edges if edge.source not in markers]
    for edge in edges:
        if edge.target in markers:
            raise ValueError(f"{edge} leads to the start marker, which is not a state.")
    for name in markers:
        del nodes[name]
    return starts.popitem()[1]
