"""Figures of in-context learning."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from interp.views.style import COLOURS, DIVERGING, FAINT, GREY, INK, SEQUENTIAL, canvas, literal

_FLOOR = 1e-3  # smaller distances are drawn here
_MARKERS = "osD^v<>"
_DASHES = ("--", "-.", ":", (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)), (0, (2, 2)))
_PALETTE = (*COLOURS[1:6], "#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#8C510A", GREY)
# Each of these learners has the colour at its place in the palette, whatever is drawn beside it.
_FAMILIES = (
    *("least squares", "nearest neighbours", "averaging", "ridge", "Lasso", "pool Bayes"),
    *("GD", "GD++", "greedy tree", "ReLU network", "gradient boosting", "Newton"),
)


def distances(by_prompts: pd.DataFrame, margin: float, verdict: str, ax: Any = None) -> Figure:
    """Each candidate's distance on each kind of prompt, against the margin."""
    names, kinds = by_prompts.index.unique(0), by_prompts.index.unique(1)
    figure, (panel,) = canvas(ax, size=(7.6, 1.1 + 0.33 * len(names)))
    panel.axvspan(_FLOOR / 2, margin, color=COLOURS[2], alpha=0.12, linewidth=0, label="margin")
    for index, kind in enumerate(kinds):
        rows = pd.DataFrame(by_prompts.xs(kind, level=1)).clip(lower=_FLOOR)
        ys = np.arange(len(names)) + 0.13 * (index - (len(kinds) - 1) / 2)
        panel.hlines(ys, rows["low"], rows["high"], color=COLOURS[index], linewidth=1)
        panel.plot(rows["distance"], ys, _MARKERS[index], markersize=4, label=kind)
    for line in range(len(names) - 1):
        panel.axhline(line + 0.5, color=GREY, linewidth=0.3)
    panel.set_yticks(range(len(names)), [literal(name) for name in names])
    panel.set(xscale="log", xlim=(_FLOOR / 1.5, 2.2), ylim=(len(names) - 0.5, -0.5))
    panel.set_xticks([_FLOOR, 0.01, 0.1, 1], ["≤ 0.1%", "1%", "10%", "100%"])
    panel.set_xlabel("relative distance from the subject's predictions")
    panel.set_title(f"Verdict: {verdict}", fontsize=11)
    panel.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _places(names: list[str]) -> dict[str, int]:
    """A place in the palette for each line: its family's if it is the first, or else a free one."""
    taken: dict[int, str] = {}
    for name in names:
        if (family := name.split(" (")[0]) in _FAMILIES:
            taken.setdefault(_FAMILIES.index(family), name)
    free = (place for place in itertools.count() if place not in taken)
    own = {name: place for place, name in taken.items()}
    return {name: own[name] if name in own else next(free) for name in names}


def lines(
    table: pd.DataFrame, log_x: bool, log_y: bool, ax: Any = None, *, shared: bool = False
) -> Figure:
    """A panel for each first level of the index, and in it a line for each second level.

    Each panel is scaled to its first line, unless all have one `shared` scale that fits every line.
    """
    titles = table.index.unique(0)
    cols = len(titles) if ax is not None or len(titles) <= 3 else math.ceil(len(titles) ** 0.5)
    rows = math.ceil(len(titles) / cols)
    size = (7.0, 3.2) if len(titles) == 1 else (2.6 * cols + 2, 2.3 * rows + 0.3)
    figure, panels = canvas(ax, rows=rows, cols=cols, size=size, sharey=shared)
    places = table.index.unique(2)
    named = not pd.api.types.is_numeric_dtype(places)
    subject, *others = map(str, table.index.unique(1))
    in_palette = _places(others)
    for index, (panel, title) in enumerate(zip(panels, titles, strict=False)):
        groups = list(pd.DataFrame(table.xs(title)).groupby(level=0, sort=False))
        for rank, (name, line) in enumerate(groups):
            xs = line.index.get_level_values(1)
            xs = pd.Index(places.get_indexer(xs)) if named else xs
            colour = COLOURS[0]
            style: dict[str, Any] = {"linewidth": 2.2}
            if str(name) != subject:
                place = in_palette[str(name)]
                colour = _PALETTE[place % len(_PALETTE)]
                style = {"linewidth": 1.3, "linestyle": _DASHES[place % len(_DASHES)]}
            if name == "oracle":
                colour, style = INK, {"linewidth": 1, "zorder": 3}
            if named or len(xs) == 1:
                style |= {"marker": _MARKERS[rank % len(_MARKERS)], "markersize": 4}
            panel.fill_between(xs, line["low"], line["high"], color=colour, alpha=0.15, linewidth=0)
            panel.plot(xs, line.iloc[:, 0], color=colour, label=literal(str(name)), **style)
        panel.set(xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
        if (
            not log_y and not shared
        ):  # baselines can be far worse than the subject, and would flatten its line
            top = min(2 * groups[0][1].iloc[:, 0].max(), 1.05 * table.xs(title)["high"].max()) or 1
            panel.set_ylim(-0.02 * top, top)
        panel.tick_params(which="minor", color=GREY, labelsize=9)
        if named:
            ticks = range(0, len(places), math.ceil(len(places) / (max(1, 24 // cols))))
            panel.set_xticks(ticks, [literal(str(places[tick])) for tick in ticks])
        elif not log_x:
            panel.locator_params("x", integer=True, nbins=6)
        panel.set_title(literal(title) if len(titles) > 1 else "", fontsize=10)
        panel.set_xlabel(literal(str(table.index.names[2])) if index + cols >= len(titles) else "")
        panel.set_ylabel(literal(table.columns[0]) if index % cols == 0 else "")
    for spare in panels[len(titles) :]:
        spare.remove()
    panels[cols - 1].legend(frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def heat_maps(
    maps: Mapping[str, pd.DataFrame], exceeds_control: Mapping[str, pd.DataFrame], ax: Any = None
) -> Figure:
    """Layers against step counts on one scale, grey where the control is not exceeded.

    A dot marks each layer's best match, if that cell exceeds the control.
    """
    widths = [max(len(each.columns), 12) for each in maps.values()]
    height = 1.3 + 0.3 * len(next(iter(maps.values())))
    figure, panels = canvas(ax, cols=len(maps), size=(9.5, height), width_ratios=widths)
    low = min(each.to_numpy().min() for each in maps.values())
    colormap = SEQUENTIAL.with_extremes(bad=FAINT)
    for panel, (name, values) in zip(panels, maps.items(), strict=True):
        exceeds = exceeds_control[name].to_numpy()
        shown = np.ma.masked_array(values.to_numpy(), ~exceeds)
        image = panel.imshow(shown, colormap, vmin=low, vmax=1, aspect="auto", origin="lower")
        best = values.to_numpy().argmax(1)
        (matched,) = exceeds[np.arange(len(best)), best].nonzero()
        panel.scatter(best[matched], matched, s=45, color="white", edgecolors=INK)
        panel.set_xticks(range(len(values.columns)), values.columns, fontsize=8)
        panel.set_title("grey: no more similar than an untrained model", fontsize=9, color=GREY)
        panel.set(yticks=range(len(values)), xlabel=f"{name} steps", ylabel="layer")
    figure.colorbar(image, ax=panels, label="similarity of errors", pad=0.02)
    return figure


def matrices(named: Mapping[str, Tensor], ax: Any = None) -> Figure:
    """Square matrices over a token's coordinates (x, y), each with its own colour bar."""
    figure, panels = canvas(ax, cols=len(named), size=(3.6 * len(named), 2.9))
    for panel, (title, matrix) in zip(panels, named.items(), strict=True):
        top, last = float(matrix.abs().max()) or 1, len(matrix) - 1
        image = panel.imshow(matrix.numpy(), DIVERGING, vmin=-top, vmax=top)
        for set_ticks in (panel.set_xticks, panel.set_yticks):
            set_ticks([0, last], ["x₁", "y"])
        panel.spines[:].set_visible(True)
        panel.set_title(f"{title}, layer 0", fontsize=10)
        figure.colorbar(image, ax=panel, shrink=0.9)
    return figure
