"""Figures of probes and principal components."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from interp.views.style import COLOURS, DIVERGING, GREY, INK, PAPER, SEQUENTIAL, canvas, literal

_CONTROLS: dict[str, dict[str, Any]] = {
    "untrained": {"label": "untrained model", "color": COLOURS[1], "marker": "s", "ls": "--"},
    "token_position": {
        "label": "token and position",
        "color": COLOURS[2],
        "marker": "_",
        "ls": "-.",
    },
    "majority": {"label": "majority or mean", "color": GREY, "marker": "_"},
    "shuffled": {"label": "shuffled labels", "color": GREY, "marker": "x", "ls": ":"},
    "chain": {"label": "left-to-right chain", "color": GREY, "marker": "_"},
    "right_branching": {"label": "right-branching", "color": GREY, "marker": "_"},
    "left_branching": {"label": "left-branching", "color": GREY, "marker": "x", "ls": ":"},
}
_ORACLE = {"label": "inside-outside", "color": INK, "marker": "_", "ls": "--"}
_CONTROL_TASK = {"label": "control task", "color": COLOURS[3], "marker": "^", "ls": ":"}
_DISTINCT = to_rgba_array([*COLOURS, GREY, "#7B3294", "#8C510A", "#E6D800", "#A6D96A"])
MAX_POINTS = 8000  # in one panel


def short(site: str) -> str:
    """'blocks.1.attn.hook_z' as 'L1 z'."""
    return re.sub(r"^blocks\.(\d+)\.(attn\.)?", r"L\1 ", site).replace("hook_", "")


def _name_columns(panel: Axes, names: Sequence[str]) -> None:
    crowded = len(names) * max(map(len, names)) > 56
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    panel.set_xticks(range(len(names)), list(map(literal, names)), **(slant if crowded else {}))


def scores_by_site(table: pd.DataFrame, label: str, ax: Axes | None = None) -> Figure:
    """A probe's score in each row of a table with its interval, above its controls."""
    figure, (panel,) = canvas(ax, size=(min(12, max(6.4, 2.5 + 0.3 * len(table))), 3.2))
    xs = np.arange(len(table))
    panel.vlines(xs, table["low"], table["high"], color=COLOURS[0], zorder=3)
    panel.plot(xs, table["score"], marker="o", label="model", zorder=3)
    for name, style in {
        **_CONTROLS,
        "control_task": _CONTROL_TASK,
        "inside_outside": _ORACLE,
    }.items():
        if name in table:
            panel.plot(xs, table[name], linewidth=1, markersize=4, **style)
    _name_columns(panel, [short(site) for site in table.index])
    panel.set(ylabel=literal(label), ylim=(max(-1, min(0, table["low"].min())) - 0.03, 1.03))
    if table.index.name != "site":
        panel.set_xlabel(str(table.index.name))
    panel.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def score_maps(table: pd.DataFrame, column: str, label: str, ax: Any = None) -> Figure:
    """Scores by hook and by head or position, above their lead over the strongest control."""
    controls = table[[name for name in _CONTROLS if name in table]]
    panels = {
        label: (table["score"], SEQUENTIAL, 0),
        "lead over the strongest control" if controls.shape[1] > 1 else "lead over majority": (
            table["score"] - controls.max(axis=1),
            DIVERGING,
            -1,
        ),
    }
    hooks, places = table["hook"].unique(), table[column].unique()
    size = (min(11, max(5, 2.5 + 0.36 * len(places))), 1.9 + 0.64 * len(hooks))
    figure, axes = canvas(ax, rows=2, size=size, sharex=True)
    for panel, (title, (values, colours, least)) in zip(axes, panels.items(), strict=True):
        grid = table.assign(value=values).pivot(index="hook", columns=column, values="value")
        cells = grid.loc[hooks, places].to_numpy(float)
        image = panel.imshow(cells, colours, vmin=least, vmax=1, aspect="auto")
        for (y, x), value in np.ndenumerate(cells):
            text = "–" if np.isnan(value) else re.sub(r"\b0\.", ".", f"{value:z.2f}")
            ink = INK if abs(np.clip(value, least, 1)) < 0.7 else PAPER
            panel.text(x, y, text, ha="center", va="center", fontsize=8, color=ink)
        panel.set_yticks(range(len(hooks)), [literal(short(hook)) for hook in hooks])
        _name_columns(panel, list(map(str, places)))
        panel.set_title(literal(title), fontsize=10, loc="left")
        figure.colorbar(image, ax=panel, pad=0.02, aspect=8).ax.tick_params(labelsize=8)
    axes[-1].set_xlabel(column)
    return figure


def scatter_by_site(
    clouds: Mapping[str, Mapping[str, Float[np.ndarray, "row 2"]]],
    values: Shaped[np.ndarray, "row ..."],
    kind: str,
    variable: str,
    classes: Sequence[str] | None,
    ax: Any = None,
) -> Figure:
    """A row of panels for each model and a column for each site, coloured by a variable."""
    sites = list(next(iter(clouds.values())))
    size = (min(14, 1.6 + 2.3 * len(sites)), 2.3 * len(clouds))
    figure, axes = canvas(ax, rows=len(clouds), cols=len(sites), size=size)
    colours, key, title = _colours(values, kind, variable, classes)
    shown = np.random.default_rng(0).permutation(len(values))[:MAX_POINTS]
    cells = [(model, site) for model in clouds for site in sites]
    for index, (panel, (model, site)) in enumerate(zip(axes, cells, strict=True)):
        xs, ys = clouds[model][site][shown].T
        panel.scatter(xs, ys, 4, colours[shown], lw=0, rasterized=True)
        panel.set(xticks=[], yticks=[], ylabel=model if site == sites[0] else "")
        panel.set_aspect("equal", adjustable="datalim")
        if index < len(sites):
            panel.set_title(literal(short(site)), fontsize=10)
    if isinstance(key, ScalarMappable):
        figure.colorbar(key, ax=axes, label=literal(title), shrink=0.7)
    else:
        marks = [Line2D([], [], color=colour, marker="o", ls="") for colour in key.values()]
        style: dict[str, Any] = {"title": literal(title), "frameon": False, "fontsize": 9}
        labels = list(map(literal, key))
        if ax is None:
            figure.legend(marks, labels, loc="outside right center", **style)
        else:
            axes[-1].legend(marks, labels, loc="center left", bbox_to_anchor=(1, 0.5), **style)
    return figure


def _colours(
    values: np.ndarray, kind: str, variable: str, classes: Sequence[str] | None
) -> tuple[Float[np.ndarray, "row 4"], ScalarMappable | dict[str, Any], str]:
    """Each row's colour, the key to them, and its title.

    Few classes get a colour each, and probabilities mix those. Numbers get a scale.
    """
    if kind != "real":
        count = values.shape[1] if kind == "simplex" else int(values.max()) + 1
        names = [*(classes or ()), *map(str, range(len(classes or ()), count))][:count]
        counting = kind == "class" and count > 4 and all(map(str.isdigit, names))
        if count <= len(_DISTINCT) and not counting:
            palette = _DISTINCT[:count]
            colours = palette[values] if kind == "class" else (values @ palette).clip(0, 1)
            return colours, dict(zip(names, palette, strict=True)), variable
    values = values.reshape(len(values), -1).astype(float)
    if values.shape[1] > 1:
        centred = values - values.mean(0)
        values = centred @ np.linalg.svd(centred, full_matrices=False).Vh[:1].T
        variable = f"{variable}, first component"
    scale = ScalarMappable(Normalize(values.min(), values.max()), matplotlib.colormaps["viridis"])
    return scale.to_rgba(values[:, 0]), scale, variable
