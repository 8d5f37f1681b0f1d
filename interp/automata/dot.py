"""Read and write DOT files, in the dialects of AALpy and LearnLib."""

from __future__ import annotations

import json
import re
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.automata import build
from interp.automata.dot_graph import HINT_ATTRIBUTE, Edge, Hint, Node, parse_graph
from interp.automata.dot_labels import halves, plain, quote, split
from interp.automata.dot_notation import check_automaton_class, check_symbols
from interp.core.files import read_text

if TYPE_CHECKING:
    from interp.automata.machine import Machine

MAX_BYTES = 100_000_000
_HTML_LAYOUT_TAG = re.compile(r"(?i)<(br\s*/?>|table\b)")


def to_text(machine: Machine) -> str:
    """Write one statement a line, as AALpy's reader needs."""
    hint: dict[str, Any] = {"kind": machine.kind, "alphabet": machine.alphabet}
    if machine.kind in ("moore", "mealy"):
        hint["outputs"] = machine.output_names
    # AALpy takes any line that holds "label" for a state, and "->" for an edge.
    hint_text = json.dumps(hint).replace("label", r"\u006cabel").replace("->", r"-\u003e")
    lines = ["digraph machine {", f'{HINT_ATTRIBUTE}="{quote(hint_text)}";']
    for s, name in enumerate(machine.state_names):
        label, shape = quote(name), "circle"
        if machine.kind == "moore":
            output = machine.output_names[machine.state_outputs[s]]
            label, shape = "|".join(quote(text, "|{}<>") for text in (name, output)), "record"
        elif machine.kind == "dfa" and machine.state_outputs[s]:
            shape = "doublecircle"
        lines.append(f's{s} [label="{label}", shape={shape}];')
    reserved = "/" if machine.kind == "mealy" else ""
    symbols = [quote(symbol, reserved) for symbol in machine.alphabet]
    outputs = [quote(output, reserved) for output in machine.output_names]
    for s, row in enumerate(machine.transitions):
        for a, target in enumerate(row):
            output = f"/{outputs[machine.edge_outputs[s][a]]}" if machine.edge_outputs else ""
            lines.append(f's{s} -> s{target} [label="{symbols[a]}{output}"];')
    lines += ['__start0 [label="", shape=none];', f'__start0 -> s{machine.start} [label=""];', "}"]
    return "\n".join(lines) + "\n"


def read(path: Path, kind: str | None, separator: str | None) -> build.Fields:
    """Return the fields of the machine in a file."""
    if kind not in (None, "semiautomaton", "dfa", "moore", "mealy"):
        raise ValueError(f"kind is 'semiautomaton', 'dfa', 'moore' or 'mealy', not {kind!r}.")
    if len(separator or "") > 1:
        raise ValueError(f"separator is one character, not {separator!r}.")
    graph = parse_graph(read_text(path, MAX_BYTES))
    nodes, edges, hint = graph.nodes, graph.edges, graph.hint or Hint()
    if not edges:
        raise ValueError("The graph has no transitions.")
    label_edges = {edge.label: edge for edge in reversed(edges)}  # the first edge with each label
    for label, edge in reversed(label_edges.items()):
        if not label.strip():
            raise ValueError(f"{edge} has an empty label. Give it a symbol.")
        if not graph.hint and _HTML_LAYOUT_TAG.search(label):
            raise ValueError(f"{edge} is an HTML label. Write it as plain text.")
    if not graph.hint and kind != "mealy" and separator != "":
        check_automaton_class(graph, is_separator_set=separator is not None)
    if hint.kind == "semiautomaton" and any(node.accepting for node in nodes.values()):
        hint.kind = "dfa"  # the file was edited after it was written
    kind = kind or hint.kind or _infer_kind(nodes, edges)
    names, outputs = _name_states(nodes, kind == "moore", allow_empty=graph.hint is not None)

    order = {symbol: i for i, symbol in enumerate(hint.alphabet)}
    spellings = {unicodedata.normalize("NFC", symbol): symbol for symbol in order}
    label_moves: dict[str, list[tuple[str, str]]] = {label: [] for label in label_edges}
    symbol_edges: dict[str, Edge] = {}
    for edge in edges:
        if label_moves[edge.label]:
            continue
        for symbol, output in _moves(edge, kind == "mealy", separator):
            if symbol not in order:
                normalized = unicodedata.normalize("NFC", symbol)
                symbol = spellings.get(normalized, normalized)
            label_moves[edge.label].append((symbol, output))
            symbol_edges.setdefault(symbol, edge)

    table: dict[str, dict[str, str]] = {name: {} for name in names.values()}
    edge_outputs: dict[str, dict[str, str]] = {name: {} for name in names.values()}
    for edge in edges:
        source, target = names[edge.source], names[edge.target]
        for symbol, output in label_moves[edge.label]:
            same_target = table[source].setdefault(symbol, target) == target
            if edge_outputs[source].setdefault(symbol, output) != output or not same_target:
                raise ValueError(
                    f"The machine is non-deterministic: state {source!r} has two different "
                    f"transitions on {symbol!r}."
                )
    if separator != "":
        symbol_count = len(symbol_edges)
        complete = symbol_count > 1 and all(len(row) == symbol_count for row in table.values())
        check_symbols(graph, symbol_edges, complete=complete)

    accepting = [names[key] for key, node in nodes.items() if node.accepting]
    return build.from_table(
        table,
        start=names[graph.start],
        alphabet=sorted(symbol_edges, key=lambda s: (order.get(s, len(order)), _natural(s))),
        accepting=accepting if kind == "dfa" else None,
        outputs=outputs if kind == "moore" else None,
        edge_outputs=edge_outputs if kind == "mealy" else None,
        output_order=hint.outputs if kind == hint.kind else (),
    )


def _infer_kind(nodes: dict[str, Node], edges: list[Edge]) -> str:
    if any(node.shape.endswith("record") and "|" in node.label for node in nodes.values()):
        return "moore"
    slashed = [edge for edge in edges if edge.label.strip() != "/" and halves(edge.label)[1:]]
    accepting = any(node.accepting for node in nodes.values())
    if len(slashed) == len(edges):
        if accepting:
            raise ValueError(
                f"{slashed[0]} is ambiguous: it has an output, but the graph has accepting "
                "states. Pass kind='mealy' or kind='dfa'."
            )
        return "mealy"
    if accepting:
        return "dfa"
    for name, node in nodes.items():
        if _HTML_LAYOUT_TAG.search(node.label):
            raise ValueError(
                f"The state {name} has an HTML label, which may contain an output. Write "
                "'name|output', or pass kind='semiautomaton'."
            )
    if any("|" in node.label or " / " in node.label for node in nodes.values()):
        return "moore"
    if all("/" in node.label for node in nodes.values()):
        return "moore"
    if slashed:
        outputless = min(set(edges) - set(slashed))
        raise ValueError(
            f"{outputless} is ambiguous: it has no output, but other edges do. Write "
            "'input/output', or pass kind= if the slashes belong to the symbols."
        )
    return "semiautomaton"


def _name_states(
    nodes: dict[str, Node], moore: bool, allow_empty: bool
) -> tuple[dict[str, str], list[str]]:
    """Name the states by their labels if these differ, else by their ids; read Moore outputs."""
    names, outputs = {}, []
    for key, node in nodes.items():
        label = node.label
        if moore:
            label = re.sub(r"(?s)^\s*\{(.*)\}\s*$", r"\1", label)
            parts = split(label, "|") if "|" in label else halves(label)
            if len(parts) != 2:
                raise ValueError(
                    f'The state {key} [label="{node.label}"] needs one output: '
                    "write 'name|output', or pass kind= if this is not a Moore machine."
                )
            label = parts[0]
            outputs.append(plain(parts[1]))
        names[key] = plain(label) or ("" if allow_empty else key)
    distinct = len(set(names.values())) == len(names)
    return (names if distinct else {key: key for key in nodes}), outputs


def _moves(edge: Edge, mealy: bool, separator: str | None) -> list[tuple[str, str]]:
    """The (symbol, output) pairs on an edge."""

    def listed(label: str) -> list[str]:
        return split(label.strip(), separator) if separator else [label]

    if not mealy:
        moves = [(plain(symbol), "") for symbol in listed(edge.label)]
    else:
        moves = []
        for item in listed(edge.label) if len(split(edge.label, "/")) > 2 else [edge.label]:
            parts = halves(item)
            if len(parts) != 2:
                raise ValueError(
                    f"{edge} is ambiguous: a Mealy label is 'input/output', with one slash. "
                    r"Write any other slash as '\/', or pass separator=',' if this is a list."
                )
            moves += [(plain(symbol), plain(parts[1])) for symbol in listed(parts[0])]
    if not all(symbol for symbol, _ in moves):
        raise ValueError(f"{edge} has an empty symbol.")
    return moves


def _natural(symbol: str) -> list[str]:
    """A sort key that puts 'i2' before 'i10'."""
    return [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", symbol)]
