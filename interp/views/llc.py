"""Figures of the learning coefficient: the chains' losses, and a sweep of settings."""

import math

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from interp.views.style import COLOURS, GREY, INK, MASKED, SEQUENTIAL, canvas, ink_on

POINTS, SHOWN = 200, 8  # along a trace, and chains that are drawn singly
LARGEST = 1e30  # beyond this, matplotlib's ticks overflow


def loss_traces(
    energies: Float[Tensor, "row step"], burn_in: int, level: float, status: str, ax: Axes | None
) -> Figure:
    """Row 0 is the chain without noise. Long traces are averaged over blocks of steps."""
    figure, (panel,) = canvas(ax, size=(6.5, 3.3))
    length = energies.shape[1]
    values = energies.where(energies.abs() < LARGEST, math.nan).numpy()
    blocks = [block.numpy() for block in torch.arange(length).split(-(-length // POINTS))]
    steps = [block.mean() for block in blocks]
    control, *chains = np.stack([values[:, block].mean(1) for block in blocks], 1)
    panel.axvspan(0, burn_in, color=MASKED, alpha=0.5, linewidth=0, label="burn-in")
    for chain in chains[:SHOWN]:
        panel.plot(steps, chain, color=COLOURS[5], linewidth=0.6, alpha=0.6)
    panel.plot(steps, np.mean(chains, 0), color=COLOURS[0], label=f"mean of {len(chains)} chains")
    panel.plot(steps, control, color=GREY, label="without noise")
    if math.isfinite(level):
        panel.hlines(level, burn_in, length, COLOURS[1], label="mean of draws", zorder=3)
    if status != "ok":
        panel.set_title(status, fontsize=10, loc="right", color=COLOURS[1])
    if status == "diverged":
        panel.set_yscale("symlog")
    panel.set(xlabel="step", ylabel="nβ (L(w) − L(w*))", xlim=(0, length))
    panel.legend(frameon=False, fontsize=8, ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
    return figure


def sweep_grid(table: pd.DataFrame, ax: Axes | list[Axes] | None) -> Figure:
    """A grid of localization by step size for each nβ."""
    betas, pulls, sizes = (table.index.unique(level) for level in range(3))
    size = (max(4.0, 1.4 + 0.85 * len(sizes)), len(betas) * (1.0 + 0.45 * len(pulls)))
    figure, panels = canvas(ax, rows=len(betas), size=size)
    top = table["llc"].max() if table["llc"].max() > 0 else 1
    for panel, beta in zip(panels, betas, strict=True):
        for index, cell in enumerate(table.loc[beta].to_dict("records")):
            (y, x), refused = divmod(index, len(sizes)), math.isnan(cell["llc"])
            colour = MASKED if refused else SEQUENTIAL(0.8 * cell["llc"] / top)
            edge = INK if cell["stable"] else "none"
            corner = x - 0.47, y - 0.44
            panel.add_patch(Rectangle(corner, 0.94, 0.88, fc=colour, ec=edge, linewidth=1.5))
            lines = [] if refused else [f"{cell['llc']:.3g}"]
            if cell["status"] != "ok":
                lines.append(cell["status"].replace("-dependent", "-dep."))
            panel.text(x, y, "\n".join(lines), ha="center", va="center", size=8, c=ink_on(colour))
        panel.set_xticks(range(len(sizes)), [f"{value:.3g}" for value in sizes])
        panel.set_yticks(range(len(pulls)), [f"{value:.4g}" for value in pulls])
        panel.set(xlim=(-0.5, len(sizes) - 0.5), ylim=(-0.5, len(pulls) - 0.5))
        panel.set(xlabel="step size ε", ylabel="localization γ")
        panel.set_title(f"nβ = {beta:.4g}; stable cells are outlined", fontsize=10)
        panel.spines[:].set_visible(False)
    return figure
