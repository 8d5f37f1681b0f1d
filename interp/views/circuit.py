"""The diagram of a circuit: the model from bottom to top, with the circuit's edges on it."""

import io
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch, Rectangle
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from interp.core.words import counted
from interp.views import script
from interp.views.circuit_layout import PORT, PORTS, Box, Layout, Wire
from interp.views.style import (
    COLOURS,
    DIVERGING,
    FAINT,
    GREY,
    INK,
    PAPER,
    canvas,
    literal,
    visible,
)

if TYPE_CHECKING:
    from interp.analysis.circuits import Circuit

MAX_EDGES = 80  # the strongest are drawn
FILLS = {"head": "#E3F1FA", "MLP": "#E2F4EC", "end": "#F0F0F0"}
BAND = "#F8F8F8"
THUMBNAIL, KEY = 0.68, (2.55, 4.5)  # inches
GONE = 0.22  # the opacity of a box that has lost its edges


@dataclass(frozen=True)
class _Part:
    """Something drawn, which fades to `faded` once the threshold passes its `strength`."""

    artist: Artist
    strength: float
    faded: float = 0
    title: str = ""


def diagram(circuit: "Circuit", ax: Axes | None = None, threshold: float = 0) -> Figure:
    """Heads and MLPs by layer. An edge's width is its effect, and its colour the sign."""
    curve = circuit.curve
    if not threshold >= 0:
        raise ValueError(f"threshold is the least size of an effect, so not {threshold}.")
    stop = int(curve["threshold"].searchsorted(threshold))
    drawing = _Drawing(circuit, ax)
    for part in drawing.parts:
        if part.strength < curve["threshold"][stop]:
            part.artist.set(alpha=part.faded, visible=bool(part.faded))
    for index, mark in enumerate(drawing.marks):
        mark.set_visible(index == stop)
    if stop:
        row = curve.iloc[stop]
        drawing.curve_title.set_text(
            f"{counted(int(row['edges']), 'edge')} shown: {row['faithfulness']:z.2f}"
        )
    return drawing.figure


def slider(circuit: "Circuit", frame: str) -> str:
    """JavaScript that fills `element` with `frame`, and puts in its <figure> the live diagram."""
    drawing, svg, curve = _Drawing(circuit, None), io.StringIO(), circuit.curve
    for index, part in enumerate(drawing.parts):
        part.artist.set_gid(f"part-{index}")
    for index, mark in enumerate(drawing.marks):
        mark.set_gid(f"mark-{index}")
    drawing.figure.savefig(svg, format="svg", bbox_inches=None, metadata={"Date": None})
    stops = [
        f"{counted(int(edges), 'edge')}: faithfulness {value:z.2f} ({low:z.2f} to {high:z.2f})"
        + f", effects from {threshold:.2g}" * bool(edges)
        for threshold, edges, value, low, high in curve.to_numpy()
    ]
    parts = [
        [int((curve["threshold"] <= part.strength).sum()), part.faded, part.title]
        for part in drawing.parts
    ]
    view = {"frame": frame, "svg": script.pack(svg.getvalue()), "stops": stops, "parts": parts}
    return script.call("circuit.js", view)


def _width(share: float) -> float:
    return 0.011 + 0.06 * share


class _Drawing:
    """The whole circuit, with the `parts` that a threshold removes and a mark for each stop."""

    def __init__(self, circuit: "Circuit", ax: Axes | None) -> None:
        self.circuit, self.parts = circuit, list[_Part]()
        self.layout = layout = Layout(circuit.graph.sources, circuit.heads)
        left, right = -layout.half - 0.35, layout.half + KEY[0]
        margin = max(0.16, (KEY[1] - layout.spans[-1][1]) / 2)
        low, high = -margin, layout.spans[-1][1] + margin
        self.scale = min(1, 14 / (right - left), 14 / (high - low))
        size = ((right - left) * self.scale, (high - low) * self.scale)
        self.figure, (self.panel,) = canvas(ax, size=size)
        if ax is None:
            self.figure.set_layout_engine("none")
            self.panel.set_position((0, 0, 1, 1))
        else:
            room = self.panel.get_position(original=True).size * self.figure.get_size_inches()
            self.scale = min(room[0] / (right - left), room[1] / (high - low))

        kept = circuit.table[circuit.table["in_circuit"]]
        strongest = kept["effect"].abs().max() or 1
        wires = [
            Wire(source, target, port, effect, _width(abs(effect) / strongest))
            for source, end, effect in kept[["source", "destination", "effect"]].to_numpy()
            for target, _, port in [end.partition(".")]
        ]
        layout.route(wires[:MAX_EDGES])
        self._bands()
        for wire in wires[:MAX_EDGES][::-1]:
            self._wire(wire)
        strengths = {"embed": np.inf, "logits": np.inf}  # of each box and port: its strongest edge
        for wire in wires:
            for name in (wire.source, wire.target, f"{wire.target}.{wire.port}"):
                strengths.setdefault(name, abs(wire.effect))
        for name, box in layout.boxes.items():
            self._node(name, box, strengths)
        x, y = layout.half + 0.35, high - 0.15
        self._controls(x, y)
        self.marks = self._curve(x, y - 1.5)
        self._legend(x, y - 3.2, strongest)
        self.panel.set(xlim=(left, right), ylim=(low, high), aspect="equal")
        self.panel.set_axis_off()

    def _text(self, x: float, y: float, text: str, size: float, **look: Any) -> Any:
        look = {"ha": "center", "va": "center_baseline", "zorder": 6, "color": INK, **look}
        return self.panel.text(x, y, literal(text), size=size * self.scale, **look)

    def _wire(self, wire: Wire) -> None:
        corners = wire.points[:1]
        for (x, y), (x_next, y_next) in itertools.pairwise(wire.points):
            corners += [(x, (y + y_next) / 2), (x_next, (y + y_next) / 2), (x_next, y_next)]
        path = Path(corners, [Path.MOVETO] + [Path.CURVE4] * (len(corners) - 1))
        patch = PathPatch(path, fill=False, linewidth=72 * wire.width * self.scale)
        patch.set(color=COLOURS[int(wire.effect < 0)], alpha=min(0.9, 0.2 + 20 * wire.width))
        end = f"{wire.target}.{wire.port}".rstrip(".")
        title = f"{wire.source} → {end}: {wire.effect:+.3g}"
        self.parts.append(_Part(self.panel.add_artist(patch), abs(wire.effect), 0, title))

    def _bands(self) -> None:
        layers, half = defaultdict[str, list[float]](list), self.layout.half
        for row, span in zip(self.layout.rows[1:-1], self.layout.spans[1:-1], strict=True):
            layers[row[0][1:].removesuffix("MLP").partition("H")[0]] += span
        for layer, (bottom, *_, top) in layers.items():
            corner, size = (-half + 0.1, bottom - 0.15), (2 * half - 0.2, top - bottom + 0.22)
            band = FancyBboxPatch(corner, *size, "round,pad=0.1", color=BAND, zorder=0)
            self.panel.add_artist(band)
            look: Any = {"rotation": 90, "va": "center", "color": GREY}
            self._text(-half - 0.17, (bottom + top) / 2, f"layer {layer}", 9, **look)

    def _node(self, name: str, box: Box, strengths: dict[str, float]) -> None:
        used, portrait = name in strengths, self.circuit.heads.get(name)
        kind = "head" if "H" in name else "MLP" if "MLP" in name else "end"
        shape = (box.x - box.width / 2, box.bottom), box.width, box.height
        outline = FancyBboxPatch(*shape, "round,pad=0,rounding_size=0.07", zorder=3)
        outline.set(facecolor=FILLS[kind] if used else PAPER, edgecolor=INK if used else FAINT)
        outline.set_linewidth(0.9 * self.scale)
        label = self._text(box.x, box.top - 0.14, name, 9.5, color=INK if used else FAINT)
        artists = [self.panel.add_artist(outline), label]
        if portrait:
            artists += self._thumbnail(portrait.pattern.numpy(), box.x, box.top - 0.25)
            share = "" if portrait.share is None else f"\n{portrait.share:.0%}"
            role = " ".join(map(visible, portrait.role.split())) + share
            size = min(7.3, 120 / max(len(portrait.role), 1))
            look: Any = {"va": "center", "linespacing": 1.0}
            artists.append(self._text(box.x, box.bottom + 0.135, role, size, **look))
        self.parts += [_Part(artist, strengths[name], GONE) for artist in artists if used]
        for port, offset in PORTS.items():
            if (strength := strengths.get(f"{name}.{port}")) is not None:
                x, y, size = box.x + offset, box.bottom - 0.8 * PORT, 144 * PORT * self.scale
                (dot,) = self.panel.plot(x, y, "o", color=INK, markersize=size, zorder=4)
                letter = self._text(x, y + 0.012, port, 8, color=PAPER)
                self.parts += [_Part(dot, strength), _Part(letter, strength)]

    def _thumbnail(self, pattern: np.ndarray, x: float, top: float) -> list[Artist]:
        """Queries down and keys across. The square root keeps spread-out attention in sight."""
        corner = x - THUMBNAIL / 2, top - THUMBNAIL
        roots = np.sign(pattern) * np.sqrt(np.abs(pattern))
        reach = np.abs(roots[np.isfinite(roots)]).max(initial=0) or 1
        look: Any = {"vmin": -reach, "vmax": reach, "interpolation": "none", "origin": "upper"}
        extent = (corner[0], corner[0] + THUMBNAIL, corner[1], top)
        image = self.panel.imshow(roots, DIVERGING, extent=extent, zorder=4, **look)
        border = Rectangle(corner, THUMBNAIL, THUMBNAIL, fill=False, ec=GREY, lw=0.4, zorder=5)
        return [image, self.panel.add_artist(border)]

    def _inset(self, x: float, y: float, height: float) -> Axes:
        inset = self.panel.inset_axes(
            (x + 0.62, y - 0.27 - height, 1.35, height), transform=self.panel.transData
        )
        canvas(inset)
        inset.tick_params(labelsize=8.5 * self.scale, labelcolor=INK, length=2)
        return inset

    def _controls(self, x: float, y: float) -> None:
        """Faithfulness against that of random circuits and of the rest of the model."""
        circuit, inset = self.circuit, self._inset(x, y, 0.75)
        title = f"{counted(len(circuit.edges), 'edge')}, faithfulness {circuit.faithfulness:z.2f}"
        self._text(x, y, title, 9.5, ha="left", va="top")
        inset.hlines(2, *circuit.interval, color=COLOURS[0])
        inset.plot(circuit.faithfulness, 2, "o", markersize=6 * self.scale)
        controls, levels = [circuit.knocked_out, *circuit.random], [0] + [1] * len(circuit.random)
        inset.plot(controls, levels, "o", color=GREY, alpha=0.6, markersize=4.5 * self.scale)
        inset.set_yticks([2, 1, 0], ["circuit", "random", "the rest"])
        inset.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        inset.set(xlim=(min(0, *controls) - 0.1, max(1, circuit.faithfulness, *controls) + 0.1))
        inset.set_ylim(-0.6, 2.6)

    def _curve(self, x: float, y: float) -> list[Line2D]:
        """Faithfulness as the weakest edges go, and a ring for each stop."""
        curve, inset = self.circuit.curve, self._inset(x, y, 0.9)
        self.curve_title = self._text(x, y, "as the weakest edges go", 9.5, ha="left", va="top")
        edges, values = curve["edges"], curve["faithfulness"]
        inset.axhline(1, color=FAINT, linewidth=0.6)
        inset.fill_between(edges, curve["low"], curve["high"], color=COLOURS[0], alpha=0.2, lw=0)
        inset.plot(edges, values, ".-", linewidth=self.scale, markersize=4 * self.scale)
        inset.set_yticks([0, 0.5, 1], ["0", "0.5", "1"])
        inset.set(xlim=(1.08 * edges[0], -0.08 * edges[0]))
        inset.set(ylim=(min(0, values.min()) - 0.12, max(1, values.max()) + 0.12))
        inset.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        for axis, label in ((inset.xaxis, "edges left"), (inset.yaxis, "faithfulness")):
            axis.set_label_text(label, size=8.5 * self.scale, color=INK)
        ring: Any = {"markerfacecolor": "none", "color": INK, "markersize": 8 * self.scale}
        return [inset.plot(*point, "o", **ring)[0] for point in zip(edges, values, strict=True)]

    def _legend(self, x: float, y: float, strongest: float) -> None:
        size = 8.5 * self.scale
        handles = [
            Line2D([], [], color=COLOURS[int(share < 0)], lw=72 * _width(abs(share)) * self.scale,
                   label=f"{share * strongest:+.2g}", solid_capstyle="butt", alpha=0.85)
            for share in (1, 0.25, -0.25)
        ]  # fmt: skip
        cut = f"\n(the strongest {MAX_EDGES} edges)" * (len(self.circuit.edges) > MAX_EDGES)
        legend = self.panel.legend(
            handles=handles,
            title=f"share of the gap lost\nwithout the edge{cut}",
            loc="upper left",
            bbox_to_anchor=(x - 0.08, y),
            bbox_transform=self.panel.transData,
            **{"frameon": False, "fontsize": size, "title_fontsize": size, "alignment": "left"},
        )
        legend.set_in_layout(False)
