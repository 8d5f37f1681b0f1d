"""A machine's state diagram, laid out by Graphviz."""

import html
import io
import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from interp.automata import Machine
from interp.automata.equivalence import distances
from interp.automata.graphviz import run_graphviz
from interp.views.graph_artist import FONT_FAMILY, POINTS_PER_INCH, GraphArtist, find_font_family
from interp.views.style import COLOURS, FAINT, GREY, INK, PAPER, canvas

SHOWN = (32, 128)  # the most states and arrows that a notebook draws unasked
DRAWN = (128, 400)  # the most that are laid out at all
_LINE = 32  # characters
_LINES = 6
_TINT, _WARNING = "#E3F1FA", "#FBE3D2"
_PICTURE = (7.5, 7.0)  # the most inches across and down
_FIGURE_SCALE = 1.2  # the magnification of a diagram in a figure
_PNG_DPI, _MAX_PNG_INCHES = 120, 30


@dataclass(frozen=True)
class Walk:
    """A path to mark: `states` has one more entry than `symbols`.

    A model that left it at the last symbol gave the answer `wrong`, which may be a `wrong_state`.
    """

    states: list[int]
    symbols: list[int]
    wrong: str | None = None
    wrong_state: int | None = None

    def arrows(self) -> dict[tuple[int, int], list[int]]:
        """The symbols read along each arrow that is taken."""
        taken = defaultdict(set)
        for step, symbol in enumerate(self.symbols):
            taken[self.states[step], self.states[step + 1]].add(symbol)
        return {arrow: sorted(symbols) for arrow, symbols in taken.items()}


def _arrows(machine: Machine) -> dict[tuple[int, int], list[int]]:
    arrows = defaultdict(list)
    for source, row in enumerate(machine.transitions):
        for symbol, target in enumerate(row):
            arrows[source, target].append(symbol)
    return arrows


def fits(machine: Machine, limit: tuple[int, int] = SHOWN) -> bool:
    """Whether the diagram stays within `limit`, a number of states and of arrows."""
    return machine.n_states <= limit[0] and len(_arrows(machine)) <= limit[1]


def _visible(text: str) -> str:
    """Shorten long text, and quote text that would not show."""
    if not text or text != text.strip() or not text.isprintable():
        text = repr(text)
    return text if len(text) <= _LINE else text[: _LINE - 1] + "…"


def _label(*lines: str) -> str:
    """Escape lines so that Graphviz finds no markup, entity or escape in them."""
    return r"\n".join(html.escape(line).replace("\\", "\\\\") for line in lines)


def _format_statement(subject: object, **attributes: object) -> str:
    """Return a DOT statement. `_label` must have escaped any user text in `attributes`."""
    assignments = ", ".join(f'{name}="{value}"' for name, value in attributes.items())
    return f"{subject} [{assignments}];"


def _arrow_label(machine: Machine, source: int, symbols: list[int]) -> str:
    lines = [_visible(machine.alphabet[a]) for a in symbols]
    if machine.kind == "mealy":
        outputs = [machine.output_names[machine.edge_outputs[source][a]] for a in symbols]
        lines = [f"{line} / {_visible(out)}" for line, out in zip(lines, outputs, strict=True)]
    elif sum(map(len, lines)) <= 8 and not any("," in line for line in lines):
        lines = [", ".join(lines)]
    if len(lines) > _LINES:
        lines[_LINES - 1 :] = [f"and {len(lines) - _LINES + 1} more"]
    return _label(*lines)


def draw(machine: Machine, format: str = "svg", walk: Walk | None = None) -> bytes:
    """Render the diagram as "svg", "pdf" or "png".

    An arrow that carries a single symbol has that symbol's colour, if there are few symbols.
    With a `walk`, its arrows are bold and the rest are pale, or left out if they are too many.

    >>> from interp.automata import catalogue
    >>> b"<svg" in draw(catalogue("parity"))
    True
    """
    if format == "svg":  # Graphviz's SVG keeps labels as text, which a browser draws in any script
        return _run_layout(_make_source(machine, walk, "Helvetica"), "svg")
    artist = _make_artist(machine, walk)
    scale = 1 / POINTS_PER_INCH
    if format == "png":
        scale = min(scale, _MAX_PNG_INCHES / max(artist.width, artist.height))
    figure, (ax,) = canvas(size=(artist.width * scale, artist.height * scale))
    figure.set_layout_engine("none")
    ax.set_position((0, 0, 1, 1))
    artist.add_to_axes(ax)
    figure.savefig(buffer := io.BytesIO(), format=format, dpi=_PNG_DPI)
    return buffer.getvalue()


def make_figure_diagram(
    machine: Machine, walk: Walk | None = None
) -> tuple[GraphArtist, float, float]:
    """Return the diagram as a Matplotlib artist, with its width and height in inches."""
    artist = _make_artist(machine, walk)
    max_scale = min(_PICTURE[0] / artist.width, _PICTURE[1] / artist.height)
    scale = min(_FIGURE_SCALE / POINTS_PER_INCH, max_scale)
    return artist, artist.width * scale, artist.height * scale


def _make_artist(machine: Machine, walk: Walk | None) -> GraphArtist:
    source = _make_source(machine, walk, FONT_FAMILY)
    # A character that no installed font contains is drawn as its code point.
    escapes = {ord(c): _label(ascii(c)[1:-1]) for c in set(source) if not find_font_family(c)}
    return GraphArtist(json.loads(_run_layout(source.translate(escapes), "json")))


def _run_layout(source: str, output_format: str) -> bytes:
    process = run_graphviz(source, f"-T{output_format}")
    if not process.stdout or process.returncode not in (0, 1):  # 1 reports a recoverable error
        raise RuntimeError(
            f"Graphviz exited with status {process.returncode} while laying out the diagram: "
            + process.stderr.decode(errors="replace")
        )
    return process.stdout


def _make_source(machine: Machine, walk: Walk | None, font_family: str) -> str:
    """Return the DOT text of the diagram, on one line."""
    whole = walk is None or fits(machine)
    if whole and not fits(machine, DRAWN):
        raise ValueError(
            f"A diagram has at most {DRAWN[0]} states and {DRAWN[1]} arrows, and {machine!r} has "
            "more. Write a .dot file instead."
        )
    states, arrows, distance = list(range(machine.n_states)), _arrows(machine), distances(machine)
    if walk and not whole:
        met = [*walk.states, walk.wrong_state]
        states, arrows = [each for each in dict.fromkeys(met) if each is not None], walk.arrows()
        distance = {state: rank for rank, state in enumerate(states)}
    # Left to right reads best, unless long labels stretch it or a crowded layer makes it tall.
    wordy = max(map(len, machine.alphabet)) > 12
    crowded = max(Counter(distance.values()).values()) > 8
    direction = "TB" if wordy or crowded else "LR"
    pen = {"fontname": font_family, "fontcolor": INK, "color": INK}
    node_size = {"width": 0.42, "height": 0.42, "margin": 0.04}
    statements = [
        _format_statement(
            "graph", bgcolor=PAPER, pad=0.15, rankdir=direction, nodesep=0.2, ranksep=0.3
        ),
        _format_statement("node", **pen, **node_size, fontsize=12, style="filled", fillcolor=PAPER),
        _format_statement("edge", **pen, fontsize=11, arrowsize=0.7),
    ]
    if machine.start in states:
        statements.append(
            _format_statement("start", label="", shape="none", width=0.01, height=0.01, style="")
        )
    round_nodes = max(map(len, machine.state_names)) <= 5
    for state in states:
        lines = [_visible(machine.state_names[state])]
        look: dict[str, Any] = {"shape": "circle" if round_nodes else "ellipse"}
        if machine.kind == "moore":
            lines.append("→ " + _visible(machine.output_names[machine.state_outputs[state]]))
            look = {"shape": "box", "style": "rounded,filled", "margin": "0.1,0.06"}
        elif machine.kind == "dfa" and machine.state_outputs[state]:
            look |= {"peripheries": "2", "fillcolor": _TINT}
        if walk:
            look |= _state_look(walk, state)
        statements.append(_format_statement(state, label=_label(*lines), **look))
    if machine.start in states:
        statements.append(f"start -> {machine.start};")
    taken = walk.arrows() if walk else {}
    for (source, target), symbols in arrows.items():
        coloured = len(symbols) == 1 and len(machine.alphabet) <= 4
        colour = COLOURS[symbols[0]] if coloured else INK
        look = {"color": colour, "fontcolor": colour}
        if (source, target) in taken:
            look = {"color": COLOURS[0], "fontcolor": COLOURS[0], "penwidth": 2.2}
        elif walk:
            look = {"color": FAINT, "fontcolor": GREY}
        look["label"] = _arrow_label(machine, source, symbols)
        statements.append(_format_edge(source, target, distance, **look))
    if walk and walk.wrong is not None:
        statements += _format_departure(machine, walk, walk.wrong, distance)
    return f"digraph machine {{ {' '.join(statements)} }}"


def _format_edge(source: int, target: int, distances: dict[int, int], **attributes: object) -> str:
    if distances.get(source, math.inf) > distances.get(target, math.inf):
        # Laid out in reverse, so that states lie in order of their distance from the start.
        return _format_statement(f"{target} -> {source}", dir="back", **attributes)
    return _format_statement(f"{source} -> {target}", **attributes)


def _state_look(walk: Walk, state: int) -> dict[str, Any]:
    if state == walk.wrong_state:
        return {"color": COLOURS[1], "fillcolor": _WARNING, "penwidth": 1.6}
    if state == walk.states[-1]:
        return {"color": COLOURS[0], "fillcolor": COLOURS[0], "fontcolor": PAPER}
    if state in walk.states:
        return {"color": COLOURS[0], "fillcolor": _TINT, "penwidth": 1.6}
    return {"color": FAINT, "fontcolor": GREY, "fillcolor": PAPER}


def _format_departure(
    machine: Machine, walk: Walk, answer: str, distances: dict[int, int]
) -> list[str]:
    """Return a dashed edge to the state that the model predicts, or to a box with its `answer`."""
    label = _label("model on " + _visible(machine.alphabet[walk.symbols[-1]]))
    style = {"color": COLOURS[1], "fontcolor": COLOURS[1], "style": "dashed", "penwidth": 2}
    source = walk.states[-2]
    if walk.wrong_state is not None:
        return [_format_edge(source, walk.wrong_state, distances, label=label, **style)]
    box_style = {"shape": "box", "color": COLOURS[1], "fillcolor": _WARNING}
    return [
        _format_statement("model", label=_label(_visible(answer)), **box_style),
        _format_statement(f"{source} -> model", label=label, **style),
    ]
