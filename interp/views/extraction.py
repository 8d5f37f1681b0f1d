"""Figures of extracted machines and of failures."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from interp.automata import Machine
from interp.views import machine_diagram
from interp.views.probes import short
from interp.views.style import GREY, INK, canvas, literal

_PANEL = 3.6  # inches
_LABEL = 28  # characters
_BARS = 30


def machine_and_search(
    machine: Machine | None, table: pd.DataFrame, baseline: float, ax: Any = None
) -> Figure:
    """Two panels: a diagram, and the agreement of each machine tried against its size."""
    diagram, width, height = None, 2.0, 3.0
    if machine is not None and machine_diagram.fits(machine):
        diagram, width, down = machine_diagram.make_figure_diagram(machine)
        height = max(height, down)
    ratios = [width, _PANEL - 0.8]
    figure, (left, right) = canvas(ax, cols=2, size=(width + _PANEL, height), width_ratios=ratios)
    left.set_axis_off()
    if diagram is not None:
        diagram.add_to_axes(left)
    else:
        note = (
            "No reliable machine"
            if machine is None
            else f"{machine.n_states:,} states:\ntoo many to draw"
        )
        left.text(0.5, 0.5, note, ha="center", va="center", color=GREY, transform=left.transAxes)
    if ax is None and height > _PANEL:
        right.set_box_aspect(0.9)

    groups = table.groupby("site", sort=False) if "site" in table else [("machines tried", table)]
    for name, rows in groups:
        label = literal(short(str(name)))
        right.plot(rows["states"], rows["agreement"], "o", markersize=4, alpha=0.8, label=label)
    chosen = table[table["chosen"]]
    ring = {"facecolors": "none", "edgecolors": INK, "s": 110, "label": "chosen"}
    right.scatter(chosen["states"], chosen["agreement"], **ring)  # type: ignore[arg-type]
    right.axhline(baseline, color=GREY, linestyle="--", linewidth=1, label="commonest answer")
    right.set(xscale="log", xlim=(0.8, max(10, 1.5 * table["states"].max())), ylim=(-0.03, 1.06))
    right.set(xlabel="states", ylabel="agreement with the model")
    right.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
    right.xaxis.set_major_formatter("{x:g}")
    right.legend(frameon=False, fontsize=8)
    return figure


def _ending(text: str) -> str:
    return literal(text if len(text) <= _LABEL else "…" + text[1 - _LABEL :]) or "(empty)"


def _failure_bars(margins: Mapping[str, float], failed: bool, ax: Axes | None) -> Figure:
    """A bar for each input, where each is scored only once, as by a classifier."""
    shown = list(margins)[:_BARS]
    figure, (panel,) = canvas(ax, size=(7.6, 1.0 + 0.3 * len(shown)))
    panel.barh(range(len(shown)), [margins[text] for text in shown], height=0.6)
    panel.set_yticks(range(len(shown)), [_ending(text) for text in shown])
    panel.axvline(0, color=GREY, linewidth=1)
    panel.set(xlabel="margin (logits)", ylim=(len(shown) - 0.5, -0.5))
    title = "failures" if failed else "closest call"
    panel.set_title(title + f": the first {_BARS}" * (len(margins) > _BARS), fontsize=10)
    return figure


def failure_traces(
    traces: Mapping[str, tuple[Sequence[int], Sequence[float]]],
    failed: bool,
    ax: Axes | None = None,
) -> Figure:
    """Along each input, the model's lead for what the oracle allows. Below zero is a failure."""
    if all(len(margins) == 1 for _, margins in traces.values()):
        return _failure_bars({text: margin for text, (_, (margin,)) in traces.items()}, failed, ax)
    figure, (panel,) = canvas(ax, size=(7.6, 3.0))
    for text, (positions, margins) in traces.items():
        (line,) = panel.plot(positions, margins, ".-", markersize=3, linewidth=1)
        line.set_label(f"\u200b{_ending(text)}")  # a legend skips labels that start with _
        if failed:
            panel.plot(positions[-1], margins[-1], "X", color=line.get_color())
    panel.axhline(0, color=GREY, linewidth=1)
    panel.set(xlabel="position", ylabel="margin (logits)")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    title = "failures" if failed else "closest call"
    panel.legend(title=title, frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
