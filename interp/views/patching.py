"""Figures of patching."""

import numpy as np
import pandas as pd
from einops import rearrange
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from interp.views.interventions import bars, name_rows
from interp.views.style import DIVERGING, canvas, literal

MAX_LABELS = 48


def heat_map(
    effect: np.ndarray,
    axes: list[str],
    labels: list[str],
    title: str,
    legend: str,
    ax: Axes | None = None,
) -> Figure:
    """Effects [layer, column], or [layer, position, unit] with a row for each layer and unit."""
    rows, side = [str(layer) for layer in range(len(effect))], "layer"
    if effect.ndim == 3:
        rows = [f"{layer}.{unit}" for layer in rows for unit in range(effect.shape[2])]
        effect, side = rearrange(effect, "layer pos unit -> (layer unit) pos"), f"layer.{axes[2]}"
    width = effect.shape[1]
    size = (min(10, max(4.2, 2.2 + 0.26 * width)), min(8, max(2.3, 1.4 + 0.24 * len(rows))))
    figure, (panel,) = canvas(ax, size=size)
    reach = max(0.1, np.abs(effect[np.isfinite(effect)]).max(initial=0))
    image = panel.imshow(
        effect, cmap=DIVERGING, vmin=-reach, vmax=reach, aspect="auto", interpolation="nearest"
    )
    figure.colorbar(image, ax=panel, label=legend, aspect=12).outline.set_visible(False)
    step = -(-len(rows) // 32)
    panel.set_yticks(range(0, len(rows), step), rows[::step])
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if axes[1] == "position" and width <= MAX_LABELS:
        turn = 90 if max(map(len, labels)) > 2 else 0
        panel.set_xticks(range(width), [literal(label) for label in labels], rotation=turn)
    panel.set(xlabel=axes[1], ylabel=side)
    panel.set_title(title, fontsize=10, loc="left")
    return figure


def by_site(shares: pd.DataFrame, legend: str, ax: Axes | None = None) -> Figure:
    """A bar for each row, from three columns: its share and the ends of its interval."""
    figure, (panel,) = canvas(ax, size=(6.0, min(12, 1.0 + 0.26 * len(shares))))
    bars(panel, shares, legend)
    name_rows(panel, shares)
    return figure
