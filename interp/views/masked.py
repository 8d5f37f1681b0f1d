"""The figure of a masked model's distance from the best prediction."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.views.style import COLOURS, GREY, INK, canvas


def distances(table: pd.DataFrame, ax: Axes | None = None) -> Figure:
    """A bar for each predictor's `kl`, with its interval and its value."""
    figure, (panel,) = canvas(ax, size=(6.4, 1 + 0.3 * len(table)))
    places = range(len(table))
    panel.barh(
        places, table["kl"], color=[COLOURS[0] if n == "model" else GREY for n in table.index]
    )
    panel.hlines(places, table["low"], table["high"], color=INK, linewidth=1)
    for place, value, high in zip(places, table["kl"], table["high"], strict=True):
        panel.text(high, place, f"  {value:.3f}", va="center", fontsize=9, color=INK)
    panel.set_yticks(places, list(table.index))
    panel.margins(x=0.12)
    panel.set(xlabel="KL divergence from the oracle (nats)", ylim=(len(table) - 0.4, -0.6))
    return figure
