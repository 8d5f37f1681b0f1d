"""Figures of measurements over training."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from interp.views.style import COLOURS, FAINT, GREY, INK, canvas, literal

MAX_PANELS = 11  # beside the loss
MAX_LINES = 200  # in one panel; those that move most are drawn
NAMED_LINES = 6


def curves(
    table: pd.DataFrame,
    panels: Mapping[str, Mapping[str, str]],
    losses: Float[Tensor, " step"],
    log: bool | None = None,
    log_y: bool = True,
    ax: Any = None,
) -> Figure:
    """The training loss and then each panel, stacked so that their steps line up."""
    shown, steps = list(panels.items())[:MAX_PANELS], table.index.to_numpy()
    log = bool(np.median(steps) < steps[-1] / 8) if log is None else log
    count = len(shown) + 1
    cols = 2 if count > 5 and ax is None else 1
    rows = -(-count // cols)
    figure, axes = canvas(ax, rows=rows, cols=cols, size=(3.6 + 3.4 * cols, 0.4 + 1.65 * rows))
    for spare in axes[count:]:
        spare.remove()
    _loss(axes[0], losses, log)
    if len(panels) > len(shown):
        note = f"{len(shown)} of {len(panels)} panels; .table has them all"
        axes[0].set_title(note, loc="right", fontsize=8, color=GREY)
    for panel, (title, lines) in zip(axes[1:], shown, strict=False):
        _panel(panel, table, title, lines)
        if log_y:
            _scale(panel, table[list(lines.values())].to_numpy())
    first = max(1, int(steps[steps > 0].min(initial=len(losses))))
    for index, panel in enumerate(axes[:count]):
        if log:  # linear up to the first checkpoint, so that step 0 has a place
            panel.set_xscale("symlog", linthresh=10 ** int(np.log10(first)), linscale=0.4)
        panel.set_xlim(0, max(1, len(losses)))
        panel.grid(axis="x", color=FAINT, linewidth=0.4)
        if index >= count - cols:
            panel.set_xlabel("step")
    return figure


def _loss(panel: Axes, losses: Float[Tensor, " step"], log: bool) -> None:
    """The mean in up to 300 windows, which are equally wide on the axis."""
    steps = np.arange(len(losses))
    places = np.log1p(steps) if log else steps
    frame = pd.DataFrame({"step": steps, "loss": losses.numpy()})
    frame = frame.groupby((300 * places / places.max(initial=1)).astype(int)).mean()
    panel.plot(frame["step"], frame["loss"], color=INK, linewidth=1)
    _title(panel, "training loss")
    _scale(panel, frame["loss"].to_numpy())


def _panel(panel: Axes, table: pd.DataFrame, title: str, lines: Mapping[str, str]) -> None:
    values = table[list(lines.values())].set_axis(list(lines), axis=1)
    values = values.where(np.isfinite(values.to_numpy()))
    moving = (values.max() - values.min()).sort_values(ascending=False, kind="stable").index
    named = [label for label in lines if label in moving[:NAMED_LINES]]
    others = list(moving[NAMED_LINES:MAX_LINES])
    if others:
        panel.plot(values.index, values[others], color=FAINT, linewidth=0.7)
    handles = []
    for label, colour in zip(named, COLOURS, strict=False):
        handles += panel.plot(values.index, values[label], color=colour, marker="o", markersize=2.5)
        if (low := f"{lines[label]} low") in table:
            ends = table[low], table[f"{lines[label]} high"]
            panel.fill_between(table.index, *ends, color=colour, alpha=0.2, linewidth=0)
    if named != [title]:
        labels = [literal(textwrap.fill(label, 28)) for label in named]
        if others:
            handles.append(panel.lines[0])
            labels.append(f"{len(lines) - len(named)} more")
        place: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
        panel.legend(handles, labels, frameon=False, fontsize=8, labelspacing=0.25, **place)
    _title(panel, title)


def _title(panel: Axes, title: str) -> None:
    panel.set_title(literal(title), loc="left", fontsize=10, color=INK)


def _scale(panel: Axes, values: np.ndarray) -> None:
    """Logarithmic for positive values that span a wide range, unless they may be shares."""
    values = values[np.isfinite(values)]
    if len(values) and values.max() > 1.5 and 0 < 100 * values.min() < values.max():
        panel.set_yscale("log")
