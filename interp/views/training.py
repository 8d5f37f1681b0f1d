"""Figures of training and of scores."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from interp.views.style import COLOURS, GREY, canvas, literal


def loss_curve(
    losses: Float[Tensor, " step"],
    promotions: Sequence[int] = (),
    steps: int | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The mean loss in up to 200 windows of steps, with a line at each new curriculum stage."""
    figure, (panel,) = canvas(ax, size=(6, 2.6))
    frame = pd.DataFrame({"step": np.arange(1, len(losses) + 1), "loss": losses.numpy()})
    frame = frame.groupby(frame.index // max(1, len(frame) // 200)).mean()
    for step in promotions:
        panel.axvline(step, color=GREY, linewidth=0.5, alpha=0.5)
    panel.plot(frame["step"], frame["loss"])
    panel.set(xlabel="step", ylabel="training loss", xlim=(0, steps or max(1, len(losses))))
    if 0 < 20 * frame["loss"].min() < frame["loss"].max():
        panel.set_yscale("log")
    return figure


def breakdown(table: pd.DataFrame, ax: Axes | None = None) -> Figure:
    """The first column of a table with its interval, against the index, and the oracle's value."""
    figure, (panel,) = canvas(ax, size=(6, 2.6))
    xs, metric = table.index.to_numpy(), table.columns[0]
    if not pd.api.types.is_numeric_dtype(table.index):
        xs = np.arange(len(table))
        every = -(-len(xs) // 24)
        panel.set_xticks(xs[::every], [literal(name) for name in table.index[::every]])
    panel.fill_between(xs, table["low"], table["high"], color=COLOURS[0], alpha=0.2, linewidth=0)
    panel.plot(xs, table[metric], marker="o", markersize=3, label="model")
    if "oracle" in table:
        panel.plot(xs, table["oracle"], "--", color=GREY, marker="_", label="oracle")
        panel.legend(frameon=False, fontsize=9)
    # The upper end for a small group of heavy-tailed values must not flatten the curve.
    largest = table.filter([metric, "oracle"]).abs().max().max()
    if 1 < 3 * largest < panel.get_ylim()[1]:
        bottom = -3 * largest if table["low"].min() < 0 else 0
        panel.set_ylim(max(panel.get_ylim()[0], bottom), 3 * largest)
    panel.set(xlabel=literal(str(table.index.name)), ylabel=literal(metric))
    return figure
