"""The figure of a model's Fourier structure."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from interp.views.style import COLOURS, FAINT, GREY, INK, canvas

MAX_LABELS = 12  # of key frequencies
FLOOR = 1e-9  # a smaller loss is drawn here


def spectra(table: pd.DataFrame, losses: pd.DataFrame, ax: Any = None) -> Figure:
    """Shares of variance by frequency, the key ones in colour, and the losses with controls."""
    figure, (*panels, last) = canvas(ax, cols=3, size=(10, 3))
    colours = [COLOURS[0] if key else FAINT for key in table["key"]]
    titles = {"embedding": "embedding", "logits": "logits: cos(2πk(a + b \N{MINUS SIGN} c)/p)"}
    for panel, (column, title) in zip(panels, titles.items(), strict=True):
        panel.bar(table.index, table[column], color=colours)
        panel.plot(table[f"untrained {column}"], "--", color=GREY, linewidth=1, label="untrained")
        named = table[column][table["key"]].nlargest(MAX_LABELS)
        for k, share in zip(named.index, named, strict=True):
            panel.text(k, share, str(k), ha="center", va="bottom", fontsize=8, color=INK)
        panel.set(xlabel="frequency k", ylabel="share of variance")
        panel.set_ylim(0, 1.25 * max(0.05, table[[column, f"untrained {column}"]].max().max()))
        panel.set_title(title, fontsize=10, color=INK)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    panels[0].legend(frameon=False, fontsize=8, loc="upper right")

    rows = np.arange(len(losses))
    styles = ("o", COLOURS[0], 0), ("D", COLOURS[1], -0.15), ("x", GREY, 0.15)
    for column, (marker, colour, shift) in zip(losses.columns, styles, strict=True):
        values = losses[column].clip(lower=FLOOR)
        last.plot(values, rows + shift, marker, color=colour, markersize=5, label=column)
    last.set_yticks(rows, losses.index)
    last.set(xscale="log", xlabel="loss", ylim=(len(rows) - 0.5, -0.5))
    last.grid(axis="y", color=FAINT, linewidth=0.4)
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.4, 1), "ncols": 3}
    last.legend(frameon=False, fontsize=8, handletextpad=0, columnspacing=0.5, **place)
    return figure
