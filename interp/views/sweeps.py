"""The figure of a sweep."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.views.style import COLOURS, GREY, canvas, literal

MOST_PANELS, MOST_NAMED = 6, 14
MARKERS = "osD^v"


def spread(values: pd.DataFrame, ax: Any = None) -> Figure:
    """A panel for each number, against the first axis; a colour for each setting of the others."""
    if values.empty:
        figure, (panel,) = canvas(ax, size=(4, 1))
        panel.text(0.5, 0.5, "No cell is done.", ha="center")
        panel.set_axis_off()
        return figure
    total, values = values.shape[1], values.iloc[:, :MOST_PANELS]
    count, labels = values.shape[1], values.index.to_frame(index=False)
    rows, cols = (2, count // 2) if count in (4, 6) else (1, count)
    seeds_only = list(labels) == ["seed"]
    labels = labels.astype(str) if seeds_only else labels.drop(columns="seed", errors="ignore")
    axes = list(labels)
    others = labels[axes[1:]].astype(str)
    series = pd.Series([", ".join(row) for row in others.to_numpy()], dtype=str)
    size = 3.6 * cols + 1.2 * (len(axes) > 1), 3.0 * rows
    figure, panels = canvas(ax, rows=rows, cols=cols, size=size)
    for panel, (name, column) in zip(panels, values.items(), strict=True):
        _panel(panel, labels[axes[0]], series, column.reset_index(drop=True))
        if seeds_only:
            panel.lines[-1].remove()  # the mean of each single seed
            panel.lines[0].set(alpha=1, markersize=6)
            panel.axhline(column.mean(), color=COLOURS[0], linewidth=1)
        panel.set(xlabel=literal(str(axes[0])), ylabel=literal(str(name)[:40]))
    if len(axes) > 1 and series.nunique() <= MOST_NAMED:
        title = literal(", ".join(map(str, axes[1:])))
        panels[cols - 1].legend(
            title=title, frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1)
        )
    if total > count and ax is None:
        note = f"The first {count} of {total:,} numbers; .table has them all."
        figure.supxlabel(note, fontsize=9, color=GREY)
    return figure


def _panel(panel: Axes, keys: pd.Series, series: pd.Series, values: pd.Series) -> None:
    ordered = pd.api.types.is_numeric_dtype(keys) and not pd.api.types.is_bool_dtype(keys)
    places, names = pd.factorize(keys, sort=ordered)
    colours, titles = pd.factorize(series)
    for index, title in enumerate(titles):
        own = colours == index
        nudge = (index - (len(titles) - 1) / 2) * (0.2 if ordered else 0.7) / len(titles)
        means = values[own].groupby(places[own]).mean()
        style: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)]}
        style["marker"] = MARKERS[index // len(COLOURS) % len(MARKERS)]
        panel.plot(places[own] + nudge, values[own], ls="", ms=4, alpha=0.5, mew=0, **style)
        style |= {"ms": 0} if ordered and len(means) > 1 else {"ls": "", "marker": "_", "ms": 14}
        panel.plot(means.index + nudge, means, label=literal(title[:40]), **style)
    every = -(-len(names) // 12)
    ticks = [literal(f"{name:.4g}" if ordered else str(name)[:24]) for name in names[::every]]
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(ticks)) > 36 else {}
    panel.set_xticks(np.arange(len(names))[::every], ticks, **slant)
    panel.set_xlim(-0.5, len(names) - 0.5)
    if 0 < 100 * values.min() < values.max():
        panel.set_yscale("log")
